"""`Loader`, bare and prefetched, shards and resumes under Lightning, Fabric and Accelerate."""

import functools

import lightning
import pytest
import torch
from accelerate import Accelerator
from lightning.fabric.plugins.environments import LightningEnvironment

import forebay as fb
from ranks import on_two_ranks
from test_lightning import Model, new_trainer, saving

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

SAMPLES = 24
DATA = fb.Arrays(torch.arange(SAMPLES), torch.ones(SAMPLES, 2), torch.zeros(SAMPLES, dtype=int))


def bare(shuffle=True, **options):
    return fb.Loader(DATA, 4, shuffle=shuffle, **{"shard": "auto"} | options)


def prefetched(shuffle=True, **options):
    return fb.prefetch(bare(shuffle, **options))


each_form = pytest.mark.parametrize("make", [bare, prefetched])


def rows(batches):
    return [batch[0].tolist() for batch in batches]


def fit(make, *callbacks, resume=None, validates=False, **options):
    model, trainer = Model(make), new_trainer(*callbacks, **options)
    trainer.num_sanity_val_steps = 2 if validates else 0
    trainer.fit(model, val_dataloaders=make(False) if validates else None, ckpt_path=resume)
    return model.seen


def resumed_and_unbroken(folder, make, step, when, **options):
    whole = fit(make, saving(folder, **when), **options)
    return fit(make, resume=folder / f"{step}.ckpt", **options), whole[step:]


# The step to resume from, when Lightning saves, and the trainer's options.
CHECKPOINTS = {
    "in the first epoch": (1, {"every_n_train_steps": 1}, {}),
    "in a later epoch": (8, {"every_n_train_steps": 8}, {}),
    "after an epoch's last batch": (6, {"every_n_train_steps": 6}, {}),
    "at an epoch's end": (6, {}, {}),
    "after a short epoch's last batch": (2, {"every_n_train_steps": 2}, {"limit_train_batches": 2}),
    "in a later short epoch": (3, {"every_n_train_steps": 3}, {"limit_train_batches": 2}),
    "at a short epoch's end": (2, {}, {"limit_train_batches": 2}),
    "after an epoch of one batch": (1, {}, {"limit_train_batches": 1}),
    "after validation": (6, {"save_on_train_epoch_end": False}, {"validates": True}),
    "after validation in mid-epoch": (
        8,
        {"save_on_train_epoch_end": False},
        {"validates": True, "val_check_interval": 2},
    ),
    "with a new loader for each epoch": (
        8,
        {"every_n_train_steps": 8},
        {"reload_dataloaders_every_n_epochs": 1},
    ),
}


@each_form
@pytest.mark.parametrize("options", [{}, {"validates": True}], ids=["alone", "with a sanity check"])
def test_lightnings_epochs_are_the_plain_loops(make, options):
    loader = bare()
    assert [batch for *_, batch in fit(make, **options)] == rows([*loader, *loader, *loader])


@each_form
@pytest.mark.parametrize("validates", [False, True], ids=["alone", "with a sanity check"])
@pytest.mark.parametrize(("step", "when", "options"), CHECKPOINTS.values(), ids=CHECKPOINTS)
def test_lightning_resumes_with_the_unbroken_runs_batches(
    tmp_path, make, step, when, options, validates
):
    options = {"validates": validates} | options
    resumed, unbroken = resumed_and_unbroken(tmp_path, make, step, when, **options)
    assert resumed == unbroken


@each_form
def test_validate_and_predict_see_every_sample(make):
    trainer, model = new_trainer(), Model()
    trainer.validate(model, make(False), verbose=False)
    assert trainer.predict(model, make(False)) == rows(bare(False))


def through_fabric(folder, saved, restored):
    fabric = lightning.Fabric(
        accelerator="cpu", strategy="ddp", devices=2, plugins=[LightningEnvironment()]
    )
    fabric.launch()
    fabric.save(folder / "fabric.ckpt", {"loader": saved})
    fabric.load(folder / "fabric.ckpt", {"loader": restored})


def through_accelerate(folder, saved, restored):
    writer, reader = Accelerator(cpu=True), Accelerator(cpu=True)
    writer.register_for_checkpointing(writer.prepare(saved))
    writer.save_state(folder / "accelerate")
    writer.wait_for_everyone()
    reader.register_for_checkpointing(reader.prepare(restored))
    reader.load_state(folder / "accelerate")


def rest_after(through, folder, make):
    saved, restored = make(), make()
    list(saved)
    rest = iter(saved)
    next(rest), next(rest)
    through(folder, saved, restored)
    return rows([*restored, *restored]), rows([*rest, *saved])


ON_RANKS = ("in a later epoch", "at an epoch's end", "after a short epoch's last batch")


def on_each_rank(folder):
    results = {}
    for make in (bare, prefetched):
        name = make.__name__
        results[name, "Lightning"] = [batch for *_, batch in fit(make)]
        loader = Accelerator(cpu=True).prepare(make())
        results[name, "Accelerate"] = rows([*loader, *loader, *loader])
        for each in ON_RANKS:
            step, when, options = CHECKPOINTS[each]
            results[name, each] = resumed_and_unbroken(
                folder / name / each, make, step, when, **options
            )
        for through in (through_fabric, through_accelerate):
            results[name, through.__name__] = rest_after(through, folder / name, make)
    with pytest.raises(ValueError, match="shard"):
        fit(functools.partial(fb.Loader, DATA, 4, shuffle=True))
    return results


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return on_two_ranks(on_each_rank, tmp_path_factory.mktemp("ranks"))


@each_form
@pytest.mark.parametrize("trainer", ["Lightning", "Accelerate"])
def test_two_ranks_share_out_each_epoch(ranks, make, trainer):
    for rank, results in enumerate(ranks):
        loader = bare(shard=(rank, 2))
        assert results[make.__name__, trainer] == rows([*loader, *loader, *loader])


@each_form
@pytest.mark.parametrize("checkpoint", [*ON_RANKS, "through_fabric", "through_accelerate"])
def test_every_rank_resumes_from_the_first_ranks_state(ranks, make, checkpoint):
    for results in ranks:
        resumed, unbroken = results[make.__name__, checkpoint]
        assert resumed == unbroken
        assert resumed
