"""Trainers shard, rebuild and seed a prefetched DataLoader as they do a bare one."""

import copy
import functools
import gc
import pickle
import threading
from pathlib import Path

import lightning
import pytest
from accelerate import Accelerator
from lightning.fabric.plugins.environments import LightningEnvironment
from torchdata.stateful_dataloader import StatefulDataLoader

import forebay as fb
import forebay.pyg
from forebay.torch import DataLoader
from ranks import on_two_ranks
from support import eventually
from test_lightning import BUILDS, Indices, Model, broken_and_unbroken, new_trainer, sample
from twins import Made, Stock, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:This DataLoader will create")

SAMPLES = 16


class Doubling(Stock):
    def __init__(self, factor, dataset, **options):
        super().__init__(dataset, **options)
        self.factor = factor

    def __iter__(self):
        return ([index * self.factor, *rest] for index, *rest in super().__iter__())


def pygs(*args, **options):
    from torch_geometric.loader import DataLoader  # which needs forebay.pyg under this torch

    return DataLoader(*args, **options)


KINDS = {
    "torch's": Stock,
    "the drop-in": DataLoader,
    "a subclass": functools.partial(Doubling, 2),
    "torchdata's": StatefulDataLoader,
    "PyG's": pygs,
}


def prefetched(loader):
    return fb.prefetch(loader, "cpu", depth=3, keep_on_host=iter(["0"]))


def bare(loader):
    return loader


def is_prefetched(loader):
    return isinstance(loader, fb.Prefetcher) and loader.stats()["depth"] == 3


def test_it_is_both_and_forwards_attributes():
    loader = Doubling(2, Made(8, sample), batch_size=4)
    batches = prefetched(loader)
    assert isinstance(batches, fb.Prefetcher)
    assert isinstance(batches, Stock)
    assert (len(batches), batches.batch_size, batches.sampler) == (2, 4, loader.sampler)
    batches.factor, batches.num_workers, batches.multiprocessing_context = 3, 1, "fork"
    assert (loader.factor, loader.multiprocessing_context.get_start_method()) == (3, "fork")
    loader.num_workers = 0
    assert batches.num_workers == vars(batches)["num_workers"] == 0
    loader.multiprocessing_context = None
    assert next(batches._get_iterator())[0].tolist() == [0, 3, 6, 9]
    del batches.factor
    assert not hasattr(loader, "factor")
    with pytest.raises(ValueError, match="should not be set"):
        batches.batch_size = 8


def test_dropping_it_ends_its_thread_and_workers_without_a_collection():
    before = set(threading.enumerate())
    gc.disable()
    try:
        batches = prefetched(Stock(Made(99, sample), num_workers=1))
        pid = next(batches)[2].item()
        del batches
        eventually(lambda: not Path(f"/proc/{pid}").exists())
        eventually(lambda: set(threading.enumerate()) <= before)
    finally:
        gc.enable()


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("kind", [Stock, DataLoader])
def test_it_can_be_sent_to_a_spawned_rank(kind, clone):
    batches = clone(prefetched(kind(Made(4, sample), 2)))
    assert [batch[0].tolist() for batch in batches] == [[0, 1], [2, 3]]
    assert is_prefetched(batches)


@pytest.mark.parametrize("in_hook", [True, False], ids=["in a hook", "outside"])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_the_loaders_own_options_survive_rebuilding(build, in_hook):
    def make():
        batches = prefetched(build())
        batches.timeout = 0.0
        return batches

    model, indices = Model(make), Indices()
    predictions = new_trainer(indices).predict(model, None if in_hook else make())
    assert predictions == indices.seen == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert is_prefetched(model.loader)
    assert model.loader.batch_size is None  # it was rebuilt around a batch sampler
    assert (vars(model.loader)["device"], model.loader.keep_on_host) == ("cpu", ["0"])
    assert type(model.loader.timeout) is float


class Watcher(Model):
    """`seen` also has the batches of validation."""

    def val_dataloader(self):
        return self.make_loader(shuffle=False)

    def predict_dataloader(self):
        return self.make_loader(shuffle=False)

    def validation_step(self, batch):
        self.seen.append(batch[0].tolist())


def with_lightning(make, in_hook):
    seed_all(5)
    model, trainer = Watcher(make), new_trainer(max_steps=4)
    if in_hook:
        trainer.fit(model)
    else:
        model.train_dataloader = model.val_dataloader = model.predict_dataloader = None
        trainer.fit(model, make(), make(shuffle=False))
    loaders = [trainer.train_dataloader, trainer.val_dataloaders]
    trainer.validate(model, None if in_hook else make(shuffle=False), verbose=False)
    loaders.append(trainer.val_dataloaders)
    predictions = trainer.predict(model, None if in_hook else make(shuffle=False))
    return (model.seen, predictions), [*loaders, model.loader]


def two_epochs(loader):
    return [[batch[0].tolist() for batch in loader] for _ in range(2)]


def with_fabric(make, in_function):
    seed_all(5)
    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp", devices=2, plugins=[LightningEnvironment()]
    )
    made = fabric.launch(lambda _: make()) if in_function else fabric.launch() or make()
    loader = fabric.setup_dataloaders(made)
    return (two_epochs(loader), len(loader.dataset)), [loader._dataloader]


def with_accelerate(make):
    seed_all(5)
    return two_epochs(Accelerator(cpu=True).prepare(make())), []


TRAINERS = {
    "Lightning, in hooks": functools.partial(with_lightning, in_hook=True),
    "Lightning": functools.partial(with_lightning, in_hook=False),
    "Fabric, in its function": functools.partial(with_fabric, in_function=True),
    "Fabric": functools.partial(with_fabric, in_function=False),
    "Accelerate": with_accelerate,
}
CHECKPOINTS = {"mid-epoch": (3, {"every_n_train_steps": 3}), "at an epoch's end": (2, {})}


def loader_of(kind, wrap, shuffle=True):
    return wrap(kind(Made(SAMPLES, sample), batch_size=4, shuffle=shuffle))


def on_each_rank(folder):
    results = {}
    for name, kind in KINDS.items():
        for trainer, run in TRAINERS.items():
            expected, _ = run(functools.partial(loader_of, kind, bare))
            seen, loaders = run(functools.partial(loader_of, kind, prefetched))
            results[name, trainer] = seen, expected, all(map(is_prefetched, loaders))
    for number, kind in enumerate((Stock, DataLoader)):
        for name, (step, when) in CHECKPOINTS.items():
            results[kind, name] = [
                broken_and_unbroken(
                    folder / f"{number} {step} {wrap.__name__}",
                    functools.partial(loader_of, kind, wrap),
                    step,
                    when,
                )
                for wrap in (bare, fb.prefetch)
            ]
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(on_each_rank, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("trainer", TRAINERS)
@pytest.mark.parametrize("kind", KINDS)
def test_each_rank_gets_the_batches_that_the_bare_loader_gives_it(ranks, kind, trainer):
    for results in ranks:
        seen, expected, still_prefetched = results[kind, trainer]
        assert seen == expected
        assert still_prefetched
    assert ranks[0][kind, trainer] != ranks[1][kind, trainer]


@pytest.mark.parametrize("checkpoint", CHECKPOINTS)
@pytest.mark.parametrize("kind", [Stock, DataLoader], ids=["torch's", "the drop-in"])
def test_a_resumed_rank_reads_nothing_before_its_sampler_has_the_epoch(ranks, kind, checkpoint):
    for results in ranks:
        expected, seen = results[kind, checkpoint]
        assert seen == expected
