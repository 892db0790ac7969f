"""`Prefetcher`: any iterable, brought to the device ahead of need."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from .._base import lifetime
from .._base.types import Stats
from .._frameworks.base import Device
from .._pipeline.base import Pipeline
from .._pipeline.context import PipelineContext, direct_loader_of, name_of
from .._sources.saved_state import GETTERS, SETTERS
from .._transfer.placement import Placement
from .._tree.types import Nest
from . import OPERATION
from .passes import Passes, PassIterator, is_iterable, length_of


class Prefetcher(Pipeline):
    """What `prefetch` returns. It forwards `len()` and other attributes to the source.

    Each `iter()` starts a new pass and ends the one before. Over an iterator that goes on from
    where it was, a second loop continues the first.
    """

    _passes: Passes

    def __init__(
        self,
        source: Iterable[object] | Callable[[], Iterable[object]],
        device: Device = "auto",
        *,
        framework: str | None = None,
        depth: int | Literal["auto"] = "auto",
        keep_on_host: Iterable[str | int] = (),
        borrow: bool = False,
    ) -> None:
        if not (is_iterable(source) or callable(source)):
            raise TypeError(
                f"{OPERATION}: the source is a {type(source).__name__}. Give an iterable of "
                "batches, such as a Queue's batches(), or a generator function."
            )
        loader = direct_loader_of(source)
        inner = loader.context if loader else None
        context = PipelineContext(OPERATION, device, framework, depth, keep_on_host, over=inner)
        context.reads_ahead, context.name = True, name_of(source)
        context.borrow = not loader and (bool(borrow) or _gives_new_batches(source))
        if is_prepared_by_accelerate(source):  # which flags its last batch as it yields it
            context.depth = 0
        passes = vars(self)["_passes"] = Passes(source, context, loader)
        # Real attributes, since run-time protocols do not look behind __getattr__.
        for names, method in ((GETTERS, passes.state), (SETTERS, passes.restore)):
            for name in names:
                if callable(getattr(source, name, None)):
                    vars(self)[name] = functools.partial(method, name)
        context.placement.issue_warning()

    def _get_placement(self) -> Placement:
        return self._passes.context.placement

    def stats(self) -> Stats:
        """Totals over all passes so far. The manual explains each."""
        context = self._passes.context
        stats = context.stats()
        if not self._passes.loader:
            del stats["skipped"]
        return stats | {
            "mode": "on_demand" if stats["reason"] else "inline" if context.depth == 0 else "ahead",
            "gil_contention": context.tuner.contended,
        }

    @lifetime.unless_finalizing
    def close(self) -> None:
        """Ends the thread, and the current pass. Further use raises `Closed`."""
        self._passes.close()

    def __iter__(self) -> Iterator[Nest]:
        return self._passes.iterate()

    def __next__(self) -> Nest:
        # After a call, Python could act on a Ctrl-C and lose the batch; not after a loop's own.
        for batch in self._passes.current():
            return batch
        raise StopIteration

    def __len__(self) -> int:
        return length_of(self._passes.source)

    def __repr__(self) -> str:
        source = self._passes.context.name
        return f"<forebay.Prefetcher of {source}, device={self.device!r}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_passes":
            raise AttributeError(name)
        return getattr(self._passes.source, name)

    def __setattr__(self, name: str, value: object) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._passes.source, name, value)


def _gives_new_batches(source: object) -> bool:
    """Whether it is one of our own, which never changes a batch that it has delivered."""
    return getattr(type(source), "__iter__", None) in (Prefetcher.__iter__, PassIterator.__iter__)


def is_prepared_by_accelerate(source: object) -> bool:
    return any(kind.__name__ == "DataLoaderStateMixin" for kind in type(source).__mro__)
