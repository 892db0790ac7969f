"""Under Lightning the drop-in trains as torch's does, survives being rebuilt, and resumes."""

import functools
import os
import pickle
from pathlib import Path

import lightning
import pytest
import torch
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.utils.data import DistributedSampler, TensorDataset, get_worker_info

from forebay.torch import DataLoader
from ranks import on_two_ranks
from support import eventually
from twins import Made, Stock, Stream, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:This DataLoader will create")

SAMPLES = 24
OPTIONS = {"device": "cpu", "keep_on_host": ["0"]}
WORKERS = {
    "no workers": {},
    "a worker": {"num_workers": 1},
    "persistent workers": {"num_workers": 2, "persistent_workers": True},
}
each_staffing = pytest.mark.parametrize("workers", WORKERS.values(), ids=WORKERS)


def sample(index):
    return index, torch.tensor([index / SAMPLES, 1.0]), os.getpid() if get_worker_info() else 0


def augmented(index):
    index, features, pid = sample(index)
    return index, features + torch.rand(2), pid


def shuffled(kind=DataLoader, make=sample, **options):
    return kind(Made(SAMPLES, make), 4, shuffle=True, **options)


class Model(lightning.LightningModule):
    """`seen` has each training batch's epoch, number and indices."""

    def __init__(self, make_loader=None):
        super().__init__()
        self.layer = torch.nn.Linear(2, 1)
        self.make_loader, self.seen, self.pids = make_loader, [], set()

    def training_step(self, batch, number):
        self.seen.append((self.current_epoch, number, batch[0].tolist()))
        self.pids |= set(batch[2].tolist()) - {0}
        return self.layer(batch[1]).square().mean()

    def validation_step(self, batch):
        self.pids |= set(batch[2].tolist()) - {0}

    def predict_step(self, batch):
        self.loader = self.trainer.predict_dataloaders
        return batch[0].tolist()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

    def train_dataloader(self):
        return self.make_loader()

    def predict_dataloader(self):
        return self.make_loader()

    def weights(self):
        return [each.tolist() for each in self.parameters()]


def new_trainer(*callbacks, **options):
    if torch.distributed.is_initialized():
        options |= {"strategy": "ddp", "devices": 2}
    return lightning.Trainer(
        accelerator="cpu",
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, ModelCheckpoint) for each in callbacks),
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        max_epochs=3,
        num_sanity_val_steps=0,
        plugins=[LightningEnvironment()],  # so that it looks for no cluster
        **options,
    )


def fit(make_loader, *callbacks, validation=None, resume=None, **options):
    seed_all(6 if resume else 5)
    model, trainer = Model(make_loader), new_trainer(*callbacks, **options)
    trainer.fit(model, val_dataloaders=validation, ckpt_path=resume)
    return model


def saving(folder, **when):
    return ModelCheckpoint(folder, "{step}", save_top_k=-1, auto_insert_metric_name=False, **when)


def broken_and_unbroken(folder, make_loader, step, when, **options):
    """What follows `step`, resumed from a checkpoint and in the run that wrote it."""
    whole = fit(make_loader, saving(folder, **when), **options)
    rest = fit(make_loader, resume=folder / f"{step}.ckpt", **options)
    return (rest.seen, rest.weights()), (whole.seen[step:], whole.weights())


@each_staffing
def test_fit_ends_with_the_weights_that_torchs_loader_gives(workers):
    theirs, ours = (
        fit(
            functools.partial(shuffled, kind, augmented, **workers),
            validation=kind(Made(6, sample), 4, **workers),
        )
        for kind in (Stock, DataLoader)
    )
    assert len(ours.seen) == 18
    assert (ours.seen, ours.weights()) == (theirs.seen, theirs.weights())


@pytest.mark.parametrize(("persistent", "limit"), [(False, 2), (True, None)])
def test_no_worker_outlives_fit(persistent, limit):
    loader, validation = (shuffled(num_workers=2, persistent_workers=persistent) for _ in range(2))
    model = fit(
        lambda: loader, validation=validation, limit_train_batches=limit, limit_val_batches=limit
    )
    assert len(model.pids) == (4 if persistent else 12)
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in model.pids))


class Indices(BasePredictionWriter):
    def __init__(self):
        super().__init__("batch")
        self.seen = []

    def write_on_batch_end(self, _trainer, _model, _prediction, indices, *_rest):
        self.seen.append(indices)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Made(10, sample), TensorDataset(torch.arange(10))])
def test_predict_gives_every_sample_with_its_index(dataset, workers):
    indices, loader = Indices(), DataLoader(dataset, 4, num_workers=workers, drop_last=True)
    predictions = new_trainer(indices).predict(Model(), loader)
    assert predictions == indices.seen == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]


class Bare(DataLoader):
    pass


class Forwarding(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)


class Tagged(DataLoader):
    def __init__(self, tag, dataset, **kwargs):
        super().__init__(dataset, **kwargs)
        self.tag = tag


class TaggedAgain(Tagged):
    def __init__(self, dataset, tag="default", **kwargs):
        super().__init__(tag, dataset, **kwargs)


class Naming(DataLoader):
    def __init__(self, dataset, device=None, **kwargs):
        super().__init__(dataset, device=device, **kwargs)


class FixedDevice(DataLoader):
    def __init__(self, dataset, **kwargs):
        super().__init__(dataset, device="cpu", **kwargs)


class FixedOptions(DataLoader):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **OPTIONS, **kwargs)


DATA = Made(8, sample)
BUILDS = {
    "the drop-in": lambda: DataLoader(DATA, batch_size=2, **OPTIONS),
    "paths from an iterator": lambda: DataLoader(
        DATA, batch_size=2, device="cpu", keep_on_host=iter(["0"])
    ),
    "no constructor": lambda: Bare(DATA, batch_size=2, **OPTIONS),
    "*args and **kwargs": lambda: Forwarding(DATA, batch_size=2, **OPTIONS),
    "an argument of its own": lambda: Tagged("tag", DATA, batch_size=2, **OPTIONS),
    "a subclass of a subclass": lambda: TaggedAgain(DATA, "tag", batch_size=2, **OPTIONS),
    "device by position": lambda: Naming(DATA, "cpu", batch_size=2, keep_on_host=["0"]),
    "a fixed device": lambda: FixedDevice(DATA, batch_size=2, keep_on_host=["0"]),
    "fixed options": lambda: FixedOptions(DATA, batch_size=2),
}


def settings(loader):
    return type(loader), loader.device, loader.keep_on_host, getattr(loader, "tag", None)


@pytest.mark.parametrize("in_hook", [True, False], ids=["in a hook", "outside"])
@pytest.mark.parametrize("build", BUILDS.values(), ids=BUILDS)
def test_class_and_options_survive_rebuilding(build, in_hook):
    model = Model(build)
    predictions = new_trainer().predict(model, None if in_hook else build())
    assert predictions == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert model.loader.batch_size is None  # it was rebuilt around a batch sampler
    assert settings(model.loader) == settings(build())
    assert (model.loader.device, model.loader.keep_on_host) == ("cpu", ["0"])


def test_one_instances_options_do_not_reach_the_next():
    Forwarding(DATA, 2, **OPTIONS)
    model = Model()
    new_trainer().predict(model, Forwarding(DATA, 2))
    assert settings(model.loader) == (Forwarding, None, (), None)


CHECKPOINTS = {
    "after an epoch's last batch": (6, {"every_n_train_steps": 6}),
    "in a later epoch": (8, {"every_n_train_steps": 8}),
    "at an epoch's end, from which Lightning loads no loader": (6, {}),
}


@each_staffing
@pytest.mark.parametrize(("step", "when"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_a_checkpoint_resumes_with_exactly_the_rest(tmp_path, step, when, workers):
    make = functools.partial(shuffled, **workers)
    resumed, unbroken = broken_and_unbroken(tmp_path, make, step, when)
    assert resumed == unbroken


def test_torchs_loader_resumes_from_the_drop_ins_end_of_epoch_checkpoint(tmp_path):
    fit(shuffled, saving(tmp_path))
    assert len(fit(functools.partial(shuffled, Stock), resume=tmp_path / "6.ckpt").seen) == 12


@pytest.mark.parametrize("batches", [6, 4])
def test_with_max_steps_it_resumes_with_as_many_steps_as_torchs_loader(tmp_path, batches):
    """Lightning then does load the state."""
    steps, options = [], {"max_steps": 99, "limit_train_batches": batches}
    for kind in (Stock, DataLoader):
        folder, make = tmp_path / str(len(steps)), functools.partial(shuffled, kind)
        (seen, _), _ = broken_and_unbroken(folder, make, batches, {}, **options)
        steps.append([each[:2] for each in seen])
    assert steps[0] == steps[1]


@pytest.mark.parametrize("batches", [6, 4])
def test_whole_epochs_follow_one_that_lightning_ended(tmp_path, batches):
    def make():
        return shuffled(generator=torch.Generator().manual_seed(1))

    when, options = {"every_n_train_steps": batches}, {"limit_train_batches": batches}
    resumed, unbroken = broken_and_unbroken(tmp_path, make, batches, when, **options)
    assert resumed == unbroken


@pytest.mark.parametrize(("step", "when"), [(6, {}), (9, {"val_check_interval": 3})])
def test_a_checkpoint_written_after_validation_resumes_with_the_rest(tmp_path, step, when):
    """Lightning may validate again, or open an epoch twice, so later orders are other ones."""
    (resumed, _), (unbroken, _) = broken_and_unbroken(
        tmp_path,
        shuffled,
        step,
        {"save_on_train_epoch_end": False},
        validation=DataLoader(DATA, 4),
        **when,
    )
    assert [each[:2] for each in resumed] == [each[:2] for each in unbroken]
    assert resumed[: -step % 6] == unbroken[: -step % 6]
    for epoch in (resumed[-6:], resumed[-12:-6] if step == 6 else resumed[-6:]):
        assert sorted(index for *_, batch in epoch for index in batch) == list(range(SAMPLES))


@pytest.mark.parametrize(
    ("step", "when", "options"),
    [
        (2, {"every_n_train_steps": 1}, {}),  # Lightning is a batch ahead, and has seen the end
        (4, {"every_n_train_steps": 4}, {}),
        (3, {}, {}),
        (3, {}, {"max_steps": 9}),
        (2, {"every_n_train_steps": 2}, {"limit_train_batches": 2, "max_steps": 6}),
    ],
)
def test_an_iterable_dataset_resumes_with_the_rest(tmp_path, step, when, options):
    def make():
        return DataLoader(Stream([12], sample), 4)

    resumed, unbroken = broken_and_unbroken(tmp_path, make, step, when, **options)
    assert [batch for *_, batch in resumed[0]] == [batch for *_, batch in unbroken[0]]


def test_a_trainer_pickles_with_its_callback():
    callbacks = new_trainer().callbacks
    assert "ForebayLoaderStates" in [type(each).__name__ for each in callbacks]
    assert list(map(type, pickle.loads(pickle.dumps(callbacks)))) == list(map(type, callbacks))


DDP_CHECKPOINTS = {
    "after an epoch's last batch": (3, {"every_n_train_steps": 3}),
    "mid-epoch": (4, {"every_n_train_steps": 4}),
}
DDP_WORKERS = {"no workers": {}, "workers": {"num_workers": 1, "persistent_workers": True}}


def under_ddp(folder):
    results = {}
    for staffing, workers in DDP_WORKERS.items():
        for kind in (Stock, DataLoader):
            model = fit(functools.partial(shuffled, kind, augmented, **workers))
            results[staffing, kind is Stock] = model.seen, model.weights()
        for name, (step, when) in DDP_CHECKPOINTS.items():
            make = functools.partial(shuffled, **workers)
            results[staffing, name] = broken_and_unbroken(
                folder / f"{staffing} {step}", make, step, when
            )
    results["at an epoch's end"] = broken_and_unbroken(folder / "end", shuffled, 3, {})

    def seeded_by_rank():
        generator = torch.Generator().manual_seed(torch.distributed.get_rank())
        return shuffled(generator=generator)

    results["seeded by rank"] = broken_and_unbroken(
        folder / "seeded",
        seeded_by_rank,
        8,
        {"every_n_train_steps": 8},
        use_distributed_sampler=False,
    )
    for name, build in BUILDS.items():
        for in_hook in (True, False):
            trainer = new_trainer(max_steps=1)
            trainer.fit(Model(build), None if in_hook else build())
            loader = trainer.train_dataloader
            results[name, in_hook] = type(loader.sampler), settings(loader)
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(under_ddp, tmp_path_factory.mktemp("ddp"))


@pytest.mark.parametrize("staffing", DDP_WORKERS)
def test_ddp_shards_and_reshuffles_as_with_torchs_loader(ranks, staffing):
    for rank, results in enumerate(ranks):
        assert results[staffing, False] == results[staffing, True]
        sampler = DistributedSampler(range(SAMPLES), 2, rank)
        seen, _ = results[staffing, False]
        for epoch in range(3):
            sampler.set_epoch(epoch)
            assert [i for at, _, batch in seen if at == epoch for i in batch] == list(sampler)


@pytest.mark.parametrize("staffing", DDP_WORKERS)
@pytest.mark.parametrize("checkpoint", DDP_CHECKPOINTS)
def test_every_rank_resumes_with_the_rest_of_its_share(ranks, checkpoint, staffing):
    for results in ranks:
        resumed, unbroken = results[staffing, checkpoint]
        assert resumed == unbroken


def test_ranks_that_are_seeded_apart_resume_each_in_its_own_order(ranks):
    for results in ranks:
        resumed, unbroken = results["seeded by rank"]
        assert resumed == unbroken


def test_every_rank_runs_whole_epochs_after_an_end_of_epoch_checkpoint(ranks):
    for results in ranks:
        resumed, unbroken = results["at an epoch's end"]
        assert resumed == unbroken


def test_class_and_options_survive_the_injection_of_a_sampler(ranks):
    for results in ranks:
        for name, build in BUILDS.items():
            expected = DistributedSampler, settings(build())
            assert results[name, True] == results[name, False] == expected, name
