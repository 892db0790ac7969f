"""Beneath Accelerate and the Trainer, Forebay changes nothing that the loop can see."""

import copy
import inspect
import os
import pickle
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.state import AcceleratorState, GradientState
from torch.utils.data import TensorDataset

import forebay as fb
from forebay.torch import DataLoader
from ranks import on_two_ranks
from support import eventually
from twins import Made, Stock, Stream, noisy, plain, seed_all

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*pin_memory")


def forget_accelerators():
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


@pytest.fixture(autouse=True)
def _fresh_accelerate():
    environment, threads = dict(os.environ), torch.get_num_threads()
    torch.set_num_threads(1)  # on tiny models, more only spin
    forget_accelerators()
    yield
    torch.set_num_threads(threads)
    forget_accelerators()
    os.environ.clear()
    os.environ.update(environment)


def new_accelerator(**options):
    return Accelerator(
        cpu=True,
        gradient_accumulation_steps=2,
        dataloader_config=DataLoaderConfiguration(**options),
    )


def prefetched(loader):
    return fb.prefetch(loader, "cpu")


def untouched(loader):
    return loader


def row(index):
    return {"index": index, "x": torch.full((3,), float(index))}


def batches_by_forebay(prepared):
    return prepared.base_dataloader.stats()["batches"]


WAYS = {"enable": fb.hf.enable, "prefetch": prefetched}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)

# Each has the loader's arguments, then Accelerate's. No last batch is full.
SHUFFLED = {"dataset": Made(19, row), "shuffle": True}
CASES = {
    "no workers": (SHUFFLED, {}),
    "workers": (SHUFFLED | {"num_workers": 2}, {}),
    "persistent workers": (SHUFFLED | {"num_workers": 2, "persistent_workers": True}, {}),
    "a seedable sampler": (SHUFFLED, {"use_seedable_sampler": True}),
    "split batches": (SHUFFLED, {"split_batches": True}),
    "drop_last": (SHUFFLED | {"drop_last": True}, {}),
    "tensors": ({"dataset": TensorDataset(torch.arange(19)), "shuffle": True}, {}),
    "a dispatched map": (SHUFFLED, {"dispatch_batches": True}),
    "a dispatched stream": ({"dataset": Stream([19], row)}, {}),
    "a dispatched stream in workers": ({"dataset": Stream([12, 7], row), "num_workers": 2}, {}),
    "a sharded stream": ({"dataset": Stream([19], row)}, {"dispatch_batches": False}),
}


def observe(accelerator, loader):
    """All that a loop sees in two epochs."""
    seen, model = [], torch.nn.Identity()
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                flags = accelerator.gradient_state.end_of_dataloader, accelerator.sync_gradients
                seen.append((plain(batch), flags, plain(accelerator.gather_for_metrics(batch))))
    return seen


def run(case, way, kind=Stock):
    """What the loop saw, and the prepared loader."""
    arguments, options = CASES[case]
    seed_all(5)
    accelerator = new_accelerator(**options)
    prepared = accelerator.prepare(kind(batch_size=4, **arguments))
    return observe(accelerator, way(prepared)), prepared


@pytest.mark.parametrize("case", ["no workers", "workers", "a dispatched stream"])
def test_preparing_the_drop_in_gives_the_same_batches(case):
    def kind(**arguments):
        return DataLoader(**arguments, device="cpu", keep_on_host=["index"])

    assert run(case, untouched, kind)[0] == run(case, untouched)[0]


@each_way
@pytest.mark.parametrize("case", CASES)
def test_batches_flags_and_metrics_are_as_before(case, way):
    seen, prepared = run(case, way)
    assert seen == run(case, untouched)[0]
    assert batches_by_forebay(prepared) == len(seen) > 0


@pytest.mark.parametrize("workers", [0, 2])
def test_enabling_keeps_random_augmentation(workers):
    def history(way):
        seed_all(5)
        accelerator = new_accelerator()
        loader = accelerator.prepare(Stock(Made(10, noisy), 4, True, num_workers=workers))
        return observe(accelerator, way(loader)), torch.rand(()).item()

    assert history(fb.hf.enable) == history(untouched)


@pytest.mark.parametrize("workers", [0, 2])
def test_enabling_leaves_each_leaf_its_type(workers):
    def collate(indices):
        return {"array": np.array(indices), "tensor": torch.tensor(indices), "names": ("a", None)}

    loader = new_accelerator().prepare(Stock(range(6), 2, num_workers=workers, collate_fn=collate))
    before = plain(list(loader))
    assert plain(list(fb.hf.enable(loader))) == before


def on_each_rank(_folder):
    results = {}
    for case in CASES:
        results[case] = run(case, untouched)[0]
        for name, way in WAYS.items():
            seen, prepared = run(case, way)
            results[case, name] = seen, batches_by_forebay(prepared)

    read = []
    stream = Stream([19], lambda index: read.append(index) or index)
    list(prefetched(new_accelerator().prepare(Stock(stream, 4))))
    return results | {"read": len(read)}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(on_each_rank, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("way", WAYS)
def test_two_ranks_see_what_they_saw_before(ranks, way):
    for case in CASES:
        for results in ranks:
            assert results[case, way][0] == results[case], case
        assert ranks[0][case, way][1] > 0, case
        assert ranks[0][case] != ranks[1][case], case


@pytest.mark.parametrize("way", WAYS)
def test_metrics_count_each_sample_once_despite_an_uneven_last_batch(ranks, way):
    for results in ranks:
        seen, _ = results["tensors", way]
        gathered = [index for *_, (_, [leaf]) in seen for index in leaf[3]]
        assert sorted(gathered[:19]) == sorted(gathered[19:]) == list(range(19))


def test_only_the_dispatching_rank_reads_its_stream(ranks):
    assert [results["read"] for results in ranks] == [19, 0]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Made, lambda length, make: Stream([length], make)])
def test_prefetch_reads_ahead_beneath_the_loader(tmp_path, kind, workers):
    def make(index):
        (tmp_path / str(index)).touch()
        return index

    accelerator = new_accelerator()
    prepared = accelerator.prepare(Stock(kind(20, make), 1, num_workers=workers))
    with fb.prefetch(prepared, "cpu", depth=4) as batches:
        assert next(batches).tolist() == [0]
        eventually(lambda: len(list(tmp_path.iterdir())) >= 6)  # Accelerate itself holds two
        assert not accelerator.gradient_state.end_of_dataloader


def prefetched_then_inline(loader):
    prefetched(loader)
    return fb.prefetch(loader, "cpu", depth=0)


@pytest.mark.parametrize("way", [fb.hf.enable, prefetched_then_inline])
def test_without_read_ahead_the_dataset_runs_on_the_callers_thread(way):
    loader = new_accelerator().prepare(Stock(Made(4, lambda _: threading.get_native_id()), 2))
    assert torch.cat(list(way(loader))).tolist() == [threading.get_native_id()] * 4


def test_closing_a_prefetcher_ends_the_workers_beneath():
    prepared = new_accelerator().prepare(Stock(Made(99, lambda _: os.getpid()), 1, num_workers=2))
    with prefetched(prepared) as batches:
        pids = {next(batches).item() for _ in range(2)}
    eventually(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))
    assert len(list(prepared)) == 99


@each_way
@pytest.mark.parametrize("workers", [0, 2])
def test_a_samples_error_reaches_the_loop(way, workers):
    loader = Stock(Made(8, lambda index: 1 // (5 - index)), 2, num_workers=workers)
    with pytest.raises(ZeroDivisionError):
        list(way(new_accelerator().prepare(loader)))


@each_way
@pytest.mark.parametrize("dataset", [Made(19, row), Stream([19], row)], ids=["map", "stream"])
def test_skipping_first_batches_gives_the_rest(dataset, way):
    prepared = new_accelerator().prepare(Stock(dataset, 4))
    rest = plain(list(prepared)[2:])
    skipping = skip_first_batches(fb.hf.enable(prepared), 2)
    assert plain(list(skipping)) == rest
    assert plain(list(way(skipping))) == rest
    assert batches_by_forebay(skipping) >= 3


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
@pytest.mark.parametrize("dataset", [Made(19, row), Stream([19], row)], ids=["map", "stream"])
def test_a_copy_of_an_enabled_loader_is_enabled(dataset, clone):
    loader = Stock(dataset, 4, num_workers=1, persistent_workers=True)
    loader = fb.hf.enable(new_accelerator().prepare(loader))
    batches = plain(list(loader))
    twin = clone(loader)
    assert type(twin) is type(loader)
    assert plain(list(twin)) == plain(list(loader)) == batches
    assert batches_by_forebay(twin) == 5


def test_enabling_or_preparing_again_changes_nothing():
    accelerator = new_accelerator()
    loader = accelerator.prepare(Stock(range(4), 2))
    assert fb.hf.enable(loader) is loader
    base = loader.base_dataloader
    assert accelerator.prepare(fb.hf.enable(loader)) is loader
    assert loader.base_dataloader is base
    assert isinstance(loader, Stock)
    assert (len(loader), loader.total_batch_size, loader.total_dataset_length) == (2, 2, 4)


def test_an_enabled_loader_has_stats_and_can_be_closed():
    loader = fb.hf.enable(new_accelerator().prepare(Stock(range(4), 2)))
    assert len(list(loader)) == loader.stats()["batches"] == 2
    loader.close()
    with pytest.raises(fb.Closed):
        list(loader)


def test_a_datapipe_keeps_torchs_own_iterator():
    pipe = torch.utils.data.datapipes.iter.IterableWrapper(range(4))
    loader = fb.hf.enable(new_accelerator().prepare(Stock(pipe, 2)))
    assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]


def test_a_stateful_loader_is_left_as_it_is():
    loader = new_accelerator(use_stateful_dataloader=True).prepare(Stock(range(6), 2))
    base = loader.base_dataloader
    with pytest.warns(UserWarning, match="StatefulDataLoader") as caught:
        assert fb.hf.enable(loader) is loader
    assert caught[0].filename == __file__
    batches = prefetched(loader)
    assert loader.base_dataloader is base
    assert next(batches).tolist() == [0, 1]
    batches.load_state_dict(batches.state_dict())
    assert [batch.tolist() for batch in batches] == [[2, 3], [4, 5]]


class Lookalike:
    def get_train_dataloader(self):
        return self.loader


@pytest.mark.parametrize("wrong", [None, [1], Stock(range(4)), DataLoader(range(4)), Lookalike])
def test_anything_else_is_refused(wrong):
    with pytest.raises(TypeError, match=r"hf\.enable: .* neither a Trainer nor a loader"):
        fb.hf.enable(wrong)


def test_a_trainers_unprepared_loader_is_left_as_it_is():
    trainer = fb.hf.enable(Lookalike())
    trainer.loader = Stock(range(4))
    assert trainer.get_train_dataloader() is trainer.loader


def test_a_copy_of_an_enabled_trainer_builds_its_own_loaders():
    trainer = fb.hf.enable(Lookalike())
    for twin in (copy.deepcopy(trainer), pickle.loads(pickle.dumps(trainer))):
        twin.loader = new_accelerator().prepare(Stock(range(4)))
        assert twin.get_train_dataloader() is twin.loader
        assert [batch.item() for batch in twin.loader] == [0, 1, 2, 3]
        assert twin.loader.stats()["batches"] == 4


def test_the_loader_beneath_has_no_state_however_one_looks_for_it():
    base = fb.hf.enable(new_accelerator().prepare(Stock(range(4)))).base_dataloader
    for name in ("state_dict", "load_state_dict"):
        assert not hasattr(base, name)
        assert inspect.getattr_static(base, name, None) is None
        assert inspect.isfunction(inspect.getattr_static(DataLoader(range(4)), name))


def new_trainer(folder, way, streaming=False, **options):
    """A tiny BERT on sentences of many lengths. `fed` has each batch's type and tokens."""
    # Here, since the ranks have no use for these slow imports.
    import datasets
    import tokenizers
    import transformers

    class Recording(transformers.Trainer):
        def _prepare_inputs(self, inputs):
            self.fed.append((type(inputs).__name__, inputs["input_ids"].tolist()))
            return super()._prepare_inputs(inputs)

    def sentences(count):
        tokens = [[1 + (i + j) % 9 for j in range(2 + i % 5)] for i in range(count)]
        return datasets.Dataset.from_dict(
            {"input_ids": tokens, "label": [i % 2 for i in range(count)]}
        )

    words = tokenizers.models.WordLevel({str(i): i for i in range(10)}, unk_token="1")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(words), pad_token="0"
    )
    seed_all(5)
    config = transformers.BertConfig(
        vocab_size=10,
        hidden_size=8,
        num_hidden_layers=1,
        num_attention_heads=1,
        intermediate_size=8,
        max_position_embeddings=8,
    )
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        learning_rate=0.01,
        num_train_epochs=2,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        gradient_accumulation_steps=2,
        eval_strategy="epoch",
        **{"save_strategy": "no"} | options,
    )
    trainer = Recording(
        transformers.BertForSequenceClassification(config),
        arguments,
        data_collator=transformers.DataCollatorWithPadding(tokenizer),
        train_dataset=sentences(19).to_iterable_dataset(2) if streaming else sentences(19),
        eval_dataset=sentences(7),
        compute_metrics=lambda result: {"sum": float(result.predictions.sum())},
    )
    trainer.fed = []
    return way(trainer)


def outcome(trainer, resume=None):
    loss = trainer.train(resume_from_checkpoint=resume).training_loss
    metrics, predicted = trainer.evaluate(), trainer.predict(trainer.eval_dataset)
    weights = [each.tolist() for each in trainer.model.parameters()]
    scores = loss, metrics["eval_loss"], metrics["eval_sum"], predicted.predictions.tolist()
    return trainer.fed, weights, scores


@pytest.fixture
def stock_iterations(monkeypatch):
    """Loaders that torch's own iterator has served."""
    loaders, original = [], Stock.__iter__
    monkeypatch.setattr(Stock, "__iter__", lambda self: loaders.append(self) or original(self))
    return loaders


TRAININGS = {
    "no workers": {},
    "persistent workers": {"dataloader_num_workers": 2, "dataloader_persistent_workers": True},
    "a stream": {
        "streaming": True,
        "max_steps": 4,
        "accelerator_config": {"dispatch_batches": False},
    },
}


@pytest.mark.parametrize("options", TRAININGS.values(), ids=TRAININGS)
def test_the_trainer_ends_with_the_same_weights_and_metrics(tmp_path, stock_iterations, options):
    def twice(trainer):
        assert fb.hf.enable(fb.hf.enable(trainer)) is trainer
        return trainer

    ours = outcome(new_trainer(tmp_path, twice, **options))
    assert stock_iterations == []
    assert ours == outcome(new_trainer(tmp_path, untouched, **options))
    assert stock_iterations
    assert {kind for kind, _ in ours[0]} == {"BatchEncoding"}


def test_the_trainer_resumes_from_the_middle_of_an_epoch(tmp_path, stock_iterations):
    options = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    saves = {"save_strategy": "steps", "save_steps": 4}
    whole = outcome(new_trainer(tmp_path, fb.hf.enable, **options, **saves))
    checkpoint = str(tmp_path / "checkpoint-4")
    ours = outcome(new_trainer(tmp_path, fb.hf.enable, **options), checkpoint)
    assert stock_iterations == []
    assert ours == outcome(new_trainer(tmp_path, untouched, **options), checkpoint)
    assert ours[0] == whole[0][9:]  # an epoch, its evaluation, and one step of two batches
