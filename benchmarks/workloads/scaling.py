"""ten times the batch size, the leaves and the length; and 2, 16 and 64 workers"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice
from typing import Any

import numpy as np

import forebay as fb

from .. import datasets, image_loaders, photos
from ..model import DROP_IN, FOREBAY, Array, Batch, Case, Contender, Inputs, Results, Target
from . import sample_queue

ROWS, WIDTH = 640, 256
EPOCH = 100  # batches
WORKERS = (2, 16, 64)


@dataclass(frozen=True)
class Size:
    batch: int = 32
    leaves: int = 10
    epoch: int = EPOCH


USUAL = Size()
LONG = Size(epoch=10 * EPOCH)
WIDE = Size(leaves=10 * USUAL.leaves)


def make_inputs() -> Inputs:
    """One array for each leaf. An element tells its leaf and its row."""
    rows = np.arange(ROWS, dtype=np.float32)[:, None].repeat(WIDTH, 1)
    return [rows + ROWS * leaf for leaf in range(WIDE.leaves)]


def is_genuine(inputs: Inputs, batch: Batch) -> bool:
    rows = batch[0][:, 0].astype(int)
    return all(np.array_equal(leaf, x[rows]) for leaf, x in zip(batch, inputs, strict=False))


class Samples:
    def __init__(self, size: Size, inputs: Inputs) -> None:
        self.length, self.leaves = size.batch * size.epoch, inputs[: size.leaves]

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[Array, ...]:
        return tuple(leaf[index % ROWS] for leaf in self.leaves)


def whole_batches(size: Size, inputs: Inputs) -> Iterator[tuple[Array, ...]]:
    starts = range(0, ROWS - size.batch + 1, size.batch)
    return cycle([tuple(x[at : at + size.batch] for x in inputs[: size.leaves]) for at in starts])


def prefetched(size: Size) -> Contender:
    return Contender(
        FOREBAY,
        lambda inputs, count: fb.prefetch(islice(whole_batches(size, inputs), count), "cpu"),
    )


def queued(size: Size, producers: int = 1) -> Contender:
    def deliver(inputs: Inputs, count: int) -> Iterator[Batch]:
        batches = whole_batches(size, inputs)
        with fb.Queue(4 * size.batch, "cpu", batch_size=size.batch) as samples:
            yield from sample_queue.exchange(
                lambda: samples.put_many(next(batches)),
                lambda: samples.get_many(size.batch),
                producers,
                count,
            )

    return Contender(FOREBAY, deliver)


def loaded(size: Size, workers: int = 2, mode: str = "process") -> Contender:
    dataset = partial(Samples, size)
    return datasets.forebay(dataset, size.batch, framework="numpy", workers=workers, mode=mode)


def dropped_in(size: Size, workers: int = 2) -> Contender:
    loader = datasets.data_loader(partial(Samples, size), size.batch, workers, name=DROP_IN)
    return replace(loader, name=DROP_IN)


def decoded(threads: int) -> Contender:
    return Contender(FOREBAY, partial(image_loaders.forebay, 8, workers=threads), ("PIL",))


PIPELINES: dict[str, Callable[[Size], Contender]] = {
    "prefetch": prefetched,
    "Queue": queued,
    "Loader": loaded,
    "2 workers": dropped_in,
}


def growth(title: str, grown: dict[str, Size], **settings: Any) -> Case:
    def time(larger: Contender, usual: Contender, results: Results) -> float:
        return larger.share * results[larger.name].against(results[usual.name])

    def memory(larger: Contender, usual: Contender, results: Results) -> float:
        return results[larger.name].peak_bytes / max(results[usual.name].peak_bytes, 1)

    contenders, targets = [], []
    for kind, make in PIPELINES.items():
        usual = make(USUAL)
        contenders.append(usual := replace(usual, name=f"{usual.name}, {kind}"))
        for what, size in grown.items():
            name = f"{usual.name}, 10x the {what}"
            contenders.append(larger := replace(make(size), name=name, share=size.epoch / EPOCH))
            targets += [
                Target(f"{each.__name__} of {name}", partial(each, larger, usual), 10)
                for each in (time, memory)
            ]
    return Case(
        title,
        make_inputs,
        contenders,
        EPOCH,
        targets=targets,
        is_alike=False,
        is_genuine=is_genuine,
        **settings,
    )


def crowd(title: str, noun: str, make: Callable[[int], Contender], **settings: Any) -> Case:
    contenders = []
    for count in WORKERS:
        each = make(count)
        contenders.append(replace(each, name=f"{each.name}, {count} {noun}", is_slow_to_start=True))
    usual: dict[str, Any] = {"make_inputs": make_inputs, "batches": 1300, "is_genuine": is_genuine}
    usual |= {"warm_up": 150, "shows_serial": True}  # 64 workers read 128 batches ahead
    return Case(f"{title} with many {noun}", contenders=contenders, **usual | settings)


CASES = [
    growth(
        f"{USUAL.leaves} leaves of float32 [{USUAL.batch}, {WIDTH}], in steady state",
        {"batch size": Size(batch=10 * USUAL.batch), "leaves": WIDE},
        warm_up=20,
        runs=4,
    ),
    # A cost that follows the length would lie in the start.
    growth(
        f"the same, over one epoch of {EPOCH} batches with its start",
        {"length": LONG},
        warm_up=0,
        runs=4,
    ),
    crowd("Loader", "workers", partial(loaded, LONG)),
    crowd("Loader", "threads", partial(loaded, LONG, mode="thread"), shows_serial=False),
    crowd("the drop-in", "workers", partial(dropped_in, LONG)),
    crowd("Queue", "producers", partial(queued, LONG)),
    crowd(
        "Images, 8 at a time,",
        "threads",
        decoded,
        make_inputs=photos.paths_and_labels,
        batches=200,
        is_genuine=partial(photos.matches_labels, image_loaders.SIZE),
        files=partial(photos.made_up, 48, 500, 375, 1.0),
    ),
]
