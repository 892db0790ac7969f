"""The methods through which loops take batches, and how to tell which pipeline a call is for.

They are timed by being replaced while a profile runs, so they cost nothing at other times.
"""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from ..._pipeline.context import PipelineContext, name_of
from ..._queue.queue import Queue, alive
from .trace import Pipeline
from .words import count

MAX_NAME_LENGTH = 80


class Site(NamedTuple):
    """The functions take the call's positional arguments."""

    module: str
    owner: str
    method: str
    key: Callable[..., Any]  # an object that lives as long as the pipeline; None to pass over it
    describe: Callable[..., Pipeline]
    opens: bool = False  # it starts an epoch, and gives no batch
    feeds: bool = False  # it is not timed, but starts work whose spans need the pipeline's number


def _name_of(source: Any) -> str:
    return name_of(source)[:MAX_NAME_LENGTH]


def _loader_name(kind: str, dataset: Any, length: int | None, workers: int) -> str:
    samples = "" if length is None else f", {count(length, 'sample')}"
    return f"{kind}({_name_of(dataset)}{samples}, {count(workers, 'worker')})"


def _length_if_indexed(dataset: Any) -> int | None:
    if isinstance(dataset, sys.modules["torch.utils.data.dataset"].IterableDataset):
        return None
    try:
        return len(dataset)
    except Exception:  # with a sampler of its own, it need have none
        return None


def _runs_in(context: Any, workers: int, usual: Any) -> Any:
    if context.depth == 0 or not (workers or context.reads_ahead):
        return "loop"
    return usual if workers or usual == "native" else "thread"


def _prefetch(context: PipelineContext) -> Pipeline:
    name, has_thread = f"prefetch({context.name[:MAX_NAME_LENGTH]})", context.depth != 0
    runs_in: Any = "thread" if has_thread else "loop"
    return Pipeline(name, "prefetch", runs_in, int(has_thread), tuner=context.tuner)


def _loader(state: Any, context: Any) -> Pipeline:
    workers = state.workers
    name = _loader_name("Loader", state._batching.dataset, state._order().length, workers.count)
    usual = workers.mode if workers.mode in ("native", "thread") else "process"
    runs_in = _runs_in(context, workers.count, usual)
    return Pipeline(name, "Loader", runs_in, workers.count, workers.persistent)


def _iterator(batches: Any) -> Pipeline:
    context, kind = batches._pass[0].context, type(batches).__name__
    if kind == "LoaderIterator":
        return _drop_in(batches._batching.dataset, batches._count, batches._persistent, context)
    return _loader(batches._state, context) if kind == "EpochIterator" else _prefetch(context)


def _drop_in(dataset: Any, workers: int, persistent: bool, context: Any) -> Pipeline:
    name = _loader_name("forebay.torch.DataLoader", dataset, _length_if_indexed(dataset), workers)
    return Pipeline(name, "drop-in", _runs_in(context, workers, "process"), workers, persistent)


def _stock(dataset: Any, workers: int, persistent: bool) -> Pipeline:
    name = _loader_name("DataLoader", dataset, _length_if_indexed(dataset), workers)
    return Pipeline(name, "stock", "process" if workers else "loop", workers, persistent)


def _stock_loader(loader: Any) -> Pipeline:
    return _stock(loader.dataset, loader.num_workers, loader.persistent_workers)


def _queue(queue: Queue, *_arguments: Any) -> Pipeline:
    return Pipeline(f"Queue({queue.device})"[:MAX_NAME_LENGTH], "Queue")


def _watched(watched: Any) -> Pipeline:
    source = watched._watched
    if type(source) is getattr(sys.modules.get(_TORCH), "DataLoader", None):
        return _stock_loader(source)
    return Pipeline(f"watch({_name_of(source)})")


_TORCH = "torch.utils.data.dataloader"

OWN = [
    Site(
        "forebay._prefetch.passes",
        "Passes",
        "iterate",
        lambda self: None if self.loader else self.context,
        lambda self: _prefetch(self.context),
        opens=True,
    ),
    Site(
        "forebay._pipeline.iterator",
        "BatchIterator",
        "__next__",
        lambda self: self._pass[0].context,
        _iterator,
    ),
    Site("forebay._loader.state", "LoaderState", "iterate", lambda _, to: to, _loader, opens=True),
    Site(
        "forebay._integrations.torch.loader",
        "DataLoader",
        "_iterate",
        lambda _, to, _moves: to,
        lambda self, to, _: _drop_in(self.dataset, self.num_workers, self.persistent_workers, to),
        opens=True,
    ),
    # Called once, before a queue's first upload. Replacing `put` would slow every sample.
    Site("forebay._queue.queue", "Queue", "_define", lambda self, *_: self, _queue, feeds=True),
    # Not the `_take` that they share: Ctrl-C could come between its return and theirs.
    Site("forebay._queue.queue", "Queue", "get", lambda self, *_: self, _queue),
    Site("forebay._queue.queue", "Queue", "get_many", lambda self, *_: self, _queue),
    Site(
        "forebay._queue.queue",
        "_Batches",
        "__next__",
        lambda it: it._queue,
        lambda it: _queue(it._queue),
    ),
    Site(
        "forebay._tools.profile.watching",
        "Watched",
        "__iter__",
        lambda it: it,
        _watched,
        opens=True,
    ),
    Site(
        "forebay._tools.profile.watching",
        "WatchedIterator",
        "__next__",
        lambda self: self._origin,
        lambda self: _watched(self._origin),
    ),
]

# The iterator's names are private to torch. Where one is missing, its loaders go unwatched.
STOCK = [
    Site(_TORCH, "DataLoader", "__iter__", lambda self: self, _stock_loader, opens=True),
    Site(
        _TORCH,
        "_BaseDataLoaderIter",
        "__next__",
        lambda self: self,
        lambda self: _stock(self._dataset, self._num_workers, self._persistent_workers),
    ),
]


def queues() -> list[tuple[Queue, Pipeline]]:
    """Those that exist. Their producers may start uploads before any timed method is called."""
    return [(queue, _queue(queue)) for each in alive.copy() if (queue := each()) is not None]


def label_spans(key: Any, subject: int) -> None:
    """If the pipeline is one of Forebay's, has its threads and workers record under that number."""
    if isinstance(key, PipelineContext):
        key.counters.trace_as(subject)
    elif isinstance(key, Queue):
        key._rows.trace_as(subject)
