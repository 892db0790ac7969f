"""`prefetch`: any iterable, brought to the device ahead of need."""

import copy
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, TypeVar

from . import _lifetime, _native
from ._batch import Packer
from ._delivery import Delivery, Underlay, is_prepared_by_accelerate, underlay_of
from ._pacer import USUAL_DEPTH, Pacer
from ._pass import LIVE, OPERATION, Failure, Pass, Shared
from ._receiver import closed_error

# How long closing waits for the batch that the source is making. It may never come.
CLOSE_PATIENCE_S = 0.5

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
            also stops reading ahead if that slows the loop.
        keep_on_host: Paths of leaves to leave on the host, such as "lengths", "meta.id" or "1".
        borrow: A promise that the source never changes an array once it has yielded it. Arrays
            for the host are then not copied, and pinned ones go straight to the GPU.
    """
    return Prefetcher(
        source, device, framework=framework, depth=depth, keep_on_host=keep_on_host, borrow=borrow
    )


class Prefetcher:
    """What `prefetch` returns. It forwards `len()` and other attributes to the source.

    Each `iter()` starts a new pass and ends the one before. Over a one-shot iterator there is only
    one pass, which a second loop continues.
    """

    __slots__ = ("__weakref__", "_closed", "_held", "_pass", "_shared", "_underlay")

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
        if not (_is_iterable(source) or callable(source)):
            raise TypeError(
                f"{OPERATION}: the source is a {type(source).__name__}. Give an iterable of "
                "batches, such as a Queue's batches(), or a generator function."
            )
        self._underlay: Underlay | None = underlay_of(source)
        inner = self._underlay.delivery if self._underlay else None
        delivery = Delivery(OPERATION, device, framework, depth, keep_on_host, over=inner)
        fixed = delivery.depth
        if is_prepared_by_accelerate(source):
            from ._torch.hugging_face import go_beneath

            borrow = go_beneath(source, depth) or borrow
            fixed = 0
        borrow = bool(borrow) or type(source) in (Prefetcher, _Iterator)
        self._shared = Shared(
            source=source,
            delivery=delivery,
            packer=Packer(OPERATION, delivery.placement, delivery.keep, borrow),
            depth=USUAL_DEPTH if fixed is None else fixed,
            pacer=Pacer() if fixed is None else None,
        )
        self._closed = False
        self._pass: Pass | None = None
        self._held: Any = None  # the pass that a bare next(), or a later loop, continues
        delivery.placement.issue_warning(3)

    @property
    def device(self) -> Any:
        """Where batches arrive: "cpu", a name such as "cuda:0", a list of them, or a sharding."""
        return self._shared.delivery.placement.device

    @property
    def framework(self) -> str | None:
        """What arrays arrive as. None until the first batch has decided it."""
        return self._shared.delivery.placement.framework

    def stats(self) -> dict[str, Any]:
        """Totals over all passes so far. The manual explains each."""
        shared, pacer = self._shared, self._shared.pacer
        stats = shared.delivery.counters.read()
        if self._underlay:
            mode = "ahead" if shared.delivery.depth != 0 else "inline"
            return shared.delivery.stats() | {"mode": mode, "gil_contention": False}
        stats["bytes"] += shared.unstaged_bytes
        stats["depth"] = pacer.depth if pacer else shared.depth
        on_demand = pacer is not None and pacer.on_demand
        stats["mode"] = "on_demand" if on_demand else "ahead" if shared.depth else "inline"
        stats["gil_contention"] = pacer is not None and pacer.contended
        return stats

    @_lifetime.unless_finalizing
    def close(self) -> None:
        """Drops what was read ahead and ends the thread. Further use raises `Closed`."""
        self._closed = True
        if self._pass is not None:
            _end(self._pass)
        if self._underlay:
            self._underlay.release(self._shared.delivery)

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[Any]:
        source = self._shared.source
        self._shared.delivery.counters.read()  # a forked child must not touch the source
        if self._closed:
            raise closed_error(OPERATION)
        if self._underlay:
            self._held = None
            return self._underlay.iterate(self._shared.delivery)
        if self._held is not None and is_one_shot(source) and not self._held._pass.exhausted:
            return self._held  # type: ignore[no-any-return]
        self._settle()
        batches = iter(source if _is_iterable(source) else source())
        iterator = _Iterator(Pass(self._shared, batches))
        self._pass = iterator._pass
        if is_one_shot(source):
            self._held = iterator
        if self._closed:  # by another thread, meanwhile
            self._pass.stop()
        self._pass.start()  # last, so that Ctrl-C cannot orphan what it reads
        return iterator

    def __next__(self) -> Any:
        if self._held is None:
            self._held = iter(self)
        # After a call, Python could act on a Ctrl-C and lose the batch; not after a loop's own.
        for batch in self._held:
            return batch
        raise StopIteration

    def _settle(self) -> None:
        """Ends our pass, and waits until no ended pass, of any pipeline, is inside the source."""
        if self._pass is not None:
            self._pass.superseded = True
            self._pass.stop()
        self._held = None
        source = self._shared.source
        for other in _lifetime.running():
            if isinstance(other, Pass) and other.stopped and other.shared.source is source:
                while not other.join(0.05):
                    if self._closed:
                        raise closed_error(OPERATION)

    def __len__(self) -> int:
        return _length_of(self._shared.source)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        source = type(self._shared.source).__name__
        return f"<forebay.Prefetcher of {source}, device={self.device!r}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in Prefetcher.__slots__:
            raise AttributeError(name)
        value = getattr(self._shared.source, name)
        if name == "state_dict":
            return self._state_dict
        return self._load_state_dict if name == "load_state_dict" else value

    def __setattr__(self, name: str, value: Any) -> None:
        if hasattr(type(self), name):
            object.__setattr__(self, name, value)
        else:
            setattr(self._shared.source, name, value)

    def _state_dict(self) -> Any:
        """The source's state at the last delivered batch."""
        state = LIVE if self._pass is None else self._pass.state()
        if isinstance(state, Failure):
            raise state.error
        return self._shared.source.state_dict() if state is LIVE else copy.deepcopy(state)

    def _load_state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """Ends the current pass, and restores the source for the next one."""
        self._settle()
        self._pass = None
        return self._shared.source.load_state_dict(*args, **kwargs)


class _Iterator:
    """One pass, as the user holds it. Dropping it ends the pass."""

    __slots__ = ("_pass",)

    def __init__(self, running: Pass) -> None:
        self._pass = running

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing() and hasattr(self, "_pass"):
            self.close()

    def __iter__(self) -> "_Iterator":
        return self

    def __len__(self) -> int:
        return _length_of(self._pass.shared.source)

    def __bool__(self) -> bool:
        return True

    def __next__(self) -> Any:
        running = self._pass
        try:
            batch = running.take()
        except _native.Closed:
            if _lifetime.exiting and threading.current_thread().daemon:
                raise SystemExit from None  # ends the thread without a traceback
            if running.superseded:
                raise RuntimeError(
                    f"{OPERATION}: this iterator was ended by a newer iter() or load_state_dict(). "
                    "Use one loop at a time, or one prefetch for each."
                ) from None
            raise
        placement = running.shared.delivery.placement
        if placement.warning:
            placement.issue_warning(2)
        return batch

    @_lifetime.unless_finalizing
    def close(self) -> None:
        _end(self._pass)


def _end(running: Pass) -> None:
    running.stop()
    running.join(CLOSE_PATIENCE_S)


def _length_of(source: Any) -> int:
    if not hasattr(type(source), "__len__"):
        raise TypeError(f"{OPERATION}: the source, a {type(source).__name__}, has no len().")
    return len(source)


def _is_iterable(source: Any) -> bool:
    return hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")


def is_one_shot(source: Any) -> bool:
    """Whether `iter()` leaves the source where it is. Some iterators rewind themselves there."""
    if isinstance(source, Prefetcher):
        return is_one_shot(source._shared.source)
    if not isinstance(source, Iterator):
        return False
    code = getattr(type(source).__iter__, "__code__", None)
    return code is None or code.co_code == _Iterator.__iter__.__code__.co_code  # `return self`
