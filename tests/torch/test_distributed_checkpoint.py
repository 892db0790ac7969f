"""torch.distributed.checkpoint and Lightning find each loader's state, save it and restore it.

Both look for the methods through a run-time protocol, which is stricter from Python 3.12, so
`make test-newer` runs this file there too.
"""

import itertools

import lightning
import pytest
import torch
import torch.distributed.checkpoint as dcp
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import LightningEnvironment
from torch.distributed.checkpoint.stateful import Stateful

import forebay as fb
from forebay.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:torch.distributed is")

BARE = {
    "Loader": lambda: fb.Loader(fb.Arrays(torch.arange(24)), 4, shuffle=True),
    "drop-in": lambda: DataLoader(
        torch.utils.data.TensorDataset(torch.arange(24)),
        4,
        shuffle=True,
        generator=torch.Generator().manual_seed(1),
    ),
}
LOADERS = BARE | {
    f"prefetched {name}": lambda make=make: fb.prefetch(make()) for name, make in BARE.items()
}
each_loader = pytest.mark.parametrize("make", LOADERS.values(), ids=LOADERS)


def rows(batches):
    return [batch[0].tolist() for batch in batches]


@each_loader
@pytest.mark.parametrize(("epochs", "taken"), [(0, 0), (0, 2), (1, 0), (1, 5)])
def test_a_distributed_checkpoint_resumes_at_the_next_batch(tmp_path, make, epochs, taken):
    saved, restored = make(), make()
    for _ in range(epochs):
        list(saved)
    rest = iter(saved) if taken else saved
    for _ in range(taken):
        next(rest)
    dcp.save({"loader": saved}, checkpoint_id=tmp_path)
    dcp.load({"loader": restored}, checkpoint_id=tmp_path)
    assert rows(restored) == rows(rest)
    assert rows(restored) == rows(saved)


def test_a_prefetcher_is_stateful_only_if_its_source_is():
    class Counter:
        at = 0

        def __iter__(self):
            return self

        def __next__(self):
            self.at += 1
            return self.at

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    assert isinstance(fb.prefetch(Counter()), Stateful)
    assert not isinstance(fb.prefetch(itertools.count()), Stateful)
    assert not isinstance(fb.prefetch(torch.utils.data.DataLoader(range(4))), Stateful)


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(())), []

    def training_step(self, batch):
        self.seen.append(batch[0].tolist())
        return self.weight * batch[0].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(loader, folder, resume=None):
    model = Model()
    lightning.Trainer(
        accelerator="cpu",
        callbacks=[ModelCheckpoint(folder, "{step}", save_top_k=-1, every_n_train_steps=8)],
        enable_model_summary=False,
        enable_progress_bar=False,
        logger=False,
        max_epochs=3,
        plugins=[LightningEnvironment()],  # so that it looks for no cluster
    ).fit(model, loader, ckpt_path=resume)
    return model.seen


@each_loader
def test_lightning_saves_the_position_and_resumes_there(tmp_path, make):
    whole = fit(make(), tmp_path)
    assert fit(make(), tmp_path / "again", tmp_path / "step=8.ckpt") == whole[8:]
