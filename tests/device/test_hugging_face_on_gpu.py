"""Beneath Accelerate, tensors reach its GPU with no race, and all else stays where it was."""

import numpy as np
import pytest
import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.state import AcceleratorState, GradientState
from steps import noise, saw, step

import forebay as fb
import standin
from twins import Made, Stock, Stream

SIZE, BATCHES = 100_000, 8

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()


def pixels(index):
    return noise(index, SIZE)


def mixed(samples):
    stacked = np.stack(samples)
    return {"tensor": torch.tensor(stacked), "array": stacked[:, :9].copy(), "name": "text"}


def expected(number):
    return np.stack([pixels(2 * number), pixels(2 * number + 1)])


def assert_right(tickets):
    assert len(tickets) == BATCHES
    assert all(saw(ticket, expected(number)) for number, ticket in enumerate(tickets))


@pytest.mark.parametrize("way", [fb.hf.enable, fb.prefetch])
@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("workers", [0, 2])
def test_forebay_uploads_every_batch_with_no_race(accelerator, way, workers, pin_memory):
    dataset = Made(2 * BATCHES, pixels)
    prepared = accelerator.prepare(Stock(dataset, 2, num_workers=workers, pin_memory=pin_memory))
    loader = way(prepared)
    for stream in (None, torch.cuda.Stream()):
        before, tickets = standin.count("h2d_bytes"), []
        with torch.cuda.stream(stream):
            for batch in loader:
                assert batch.device == torch.device("cuda", 0)
                tickets.append(step(batch))
                assert accelerator.gradient_state.end_of_dataloader == (len(tickets) == BATCHES)
        assert_right(tickets)
        assert standin.count("h2d_bytes") - before < 1.1 * len(dataset) * SIZE  # once each
        standin.schedule_random(workers)
    assert next(iter(prepared.base_dataloader)).is_cuda  # before Accelerate could move it


@pytest.mark.parametrize("workers", [0, 2])
def test_numpy_leaves_stay_numpy(accelerator, workers):
    loader = Stock(Made(2 * BATCHES, pixels), 2, num_workers=workers, collate_fn=mixed)
    tickets = []
    for number, batch in enumerate(fb.hf.enable(accelerator.prepare(loader))):
        assert (type(batch["array"]), batch["name"]) == (np.ndarray, "text")
        assert np.array_equal(batch["array"], expected(number)[:, :9])
        tickets.append(step(batch["tensor"]))
    assert_right(tickets)


def test_batches_stay_on_the_host_where_accelerate_would_leave_them(accelerator):
    loader = accelerator.prepare_data_loader(Stock(range(4), 2), device_placement=False)
    assert [batch.device.type for batch in fb.hf.enable(loader)] == ["cpu", "cpu"]


def test_a_dispatching_loader_gets_host_batches_to_join(accelerator):
    loader = fb.hf.enable(accelerator.prepare(Stock(Stream([2 * BATCHES], pixels), 2)))
    assert_right([step(batch) for batch in loader])
    assert not next(iter(loader.base_dataloader)).is_cuda
