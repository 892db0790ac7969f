"""`prefetch`: any iterable, brought to the device ahead of need."""

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from .._base import lifetime
from .._pipeline.context import PipelineContext, direct_loader_of, is_prepared_by_accelerate
from .._pipeline.depth_tuner import USUAL_DEPTH, DepthTuner
from .._sources.saved_state import GETTERS, SETTERS
from .._transfer.batch import Packer
from . import OPERATION
from .passes import Passes, PassIterator, is_iterable, length_of, name_of
from .reading import Shared

_Self = TypeVar("_Self", bound="Prefetcher")


def prefetch(
    source: Iterable[Any] | Callable[[], Iterable[Any]],
    device: Any = "auto",
    *,
    framework: str | None = None,
    depth: int | Literal["auto"] = "auto",
    keep_on_host: Iterable[str | int] = (),
    borrow: bool = False,
) -> "Prefetcher":
    """Reads `source` on another thread, and delivers its batches on `device`.

    A batch is any nest of containers. Its arrays are moved, and all else passes through.

    Args:
        source: An iterable, or a function that returns one for each pass.
        device: "auto", "cpu", "cuda", "cuda:1", a framework's own device, a JAX sharding or a
            nest of them. "auto" is the framework's current GPU if it has one; batches of NumPy
            arrays alone stay on the host. A list splits each batch into a list of batches.
        framework: "numpy", "torch", "jax", "tensorflow" or "cupy". With None, each array arrives
            as the kind it was, and NumPy's as the kind of the batch's other arrays.
        depth: How many batches to read ahead. With 0, everything happens inside `next()`. "auto"
            also stops reading ahead if that would change the results, or slow the loop.
        keep_on_host: Paths of leaves to leave on the host, such as "lengths", "meta.id" or "1".
        borrow: A promise that the source never changes an array once it has yielded it. Arrays
            for the host are then not copied, and pinned ones go straight to the GPU.
    """
    options: dict[str, Any] = {
        "device": device,
        "framework": framework,
        "depth": depth,
        "keep_on_host": list(keep_on_host) if isinstance(keep_on_host, Iterator) else keep_on_host,
        "borrow": borrow,
    }
    prefetcher = object.__new__(_class_for(source, options))
    Prefetcher.__init__(prefetcher, source, **options)
    return prefetcher


def _class_for(source: Any, options: dict[str, Any]) -> type["Prefetcher"]:
    # By its type: a loader that Accelerate has prepared only claims to be a DataLoader.
    if issubclass(type(source), getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        from .._integrations.torch.prefetched import class_for

        return class_for(source, options)
    return Prefetcher


class Prefetcher:
    """What `prefetch` returns. It forwards `len()` and other attributes to the source.

    Each `iter()` starts a new pass and ends the one before. Over an iterator that goes on from
    where it was, a second loop continues the first.
    """

    _passes: Passes

    def __init__(
        self,
        source: Iterable[Any] | Callable[[], Iterable[Any]],
        device: Any = "auto",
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
        fixed = context.depth
        if is_prepared_by_accelerate(source):
            from .._integrations.accelerate import go_beneath

            borrow = go_beneath(source, depth) or borrow
            fixed = 0
        borrow = bool(borrow) or _gives_new_batches(source)
        shared = Shared(
            source_name=name_of(source),
            context=context,
            packer=Packer(OPERATION, context.placement, context.keep, borrow),
            depth=USUAL_DEPTH if fixed is None else fixed,
            tuner=DepthTuner() if fixed is None else None,
        )
        passes = vars(self)["_passes"] = Passes(source, shared, loader)
        # Real attributes, since run-time protocols do not look behind __getattr__.
        for names, method in ((GETTERS, passes.state), (SETTERS, passes.restore)):
            for name in names:
                if callable(getattr(source, name, None)):
                    vars(self)[name] = functools.partial(method, name)
        context.placement.issue_warning(3)

    @property
    def device(self) -> Any:
        """Where batches arrive: "cpu", a name such as "cuda:0", a list of them, or a sharding."""
        return self._passes.device()

    @property
    def framework(self) -> str | None:
        """What arrays arrive as. None until the first batch has decided it."""
        return self._passes.shared.context.placement.framework

    def stats(self) -> dict[str, Any]:
        """Totals over all passes so far. The manual explains each."""
        passes = self._passes
        context, depth = passes.shared.context, passes.shared.depth
        if passes.loader:
            stats, auto = context.stats(), context.auto
        else:
            stats, auto = context.counters.read(), passes.latest.auto if passes.latest else None
            stats["bytes"] += passes.shared.unstaged_bytes
            stats["depth"] = auto.depth if auto else depth
        reason = auto.reason() if auto else None
        return stats | {
            "mode": "on_demand" if reason else "ahead" if depth else "inline",
            "reason": reason,
            "gil_contention": bool(auto and auto.tuner and auto.tuner.contended),
        }

    @lifetime.unless_finalizing
    def close(self) -> None:
        """Ends the thread, and the current pass. Further use raises `Closed`."""
        self._passes.close()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        return self._passes.iterate()

    def __next__(self) -> Any:
        # After a call, Python could act on a Ctrl-C and lose the batch; not after a loop's own.
        for batch in self._passes.current():
            return batch
        raise StopIteration

    def __len__(self) -> int:
        return length_of(self._passes.source)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        source = self._passes.shared.source_name
        return f"<forebay.Prefetcher of {source}, device={self.device!r}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_passes":
            raise AttributeError(name)
        return getattr(self._passes.source, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._passes.source, name, value)


def _gives_new_batches(source: object) -> bool:
    """Whether it is one of our own, which never changes a batch that it has delivered."""
    return getattr(type(source), "__iter__", None) in (Prefetcher.__iter__, PassIterator.__iter__)
