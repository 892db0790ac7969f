"""What a pipeline's user has asked for about its batches' arrival, and what it has delivered."""

from collections.abc import Iterator
from numbers import Integral
from typing import Any, Protocol

from .. import _native
from .._transfer.devices import read_devices
from .._transfer.placement import Placement, can_live
from .._tree.keep_on_host import KeepOnHost
from .depth_tuner import AutoDepth


class PipelineContext:
    """With `over`, it stands in for a loader's own, and keeps what the caller left unsaid."""

    def __init__(
        self,
        operation: str,
        device: Any,
        framework: str | None,
        depth: Any,
        keep_on_host: Any,
        over: "PipelineContext | None" = None,
    ) -> None:
        self.operation = operation
        self.depth = _check_depth(operation, depth)  # None for "auto"
        self.keep = KeepOnHost(operation, keep_on_host)
        self.reads_ahead = over is not None  # even from a loader that has no workers
        if over is not None:
            device, framework = _inherit(operation, device, framework, over.placement)
            self.keep = KeepOnHost(operation, self.keep.paths | over.keep.paths)
            self.depth = over.depth or None if self.depth is None else self.depth
        self.placement: Placement = Placement(operation, device, framework)
        self.placement.transfers.settles = self.depth == 0
        self.counters = _native.Counters(operation)
        self.depth_in_use = self.depth or 0
        self.auto: AutoDepth | None = None  # of a loader's latest pass, if threads ran it
        self.skipped = 0
        self.warned: set[str] = set()

    def open_lane(
        self, depth: int, settle: bool, most_on_device: int | None = None
    ) -> _native.Lane:
        return _native.Lane(self.counters, list(self.placement.gpus), depth, settle, most_on_device)

    def stats(self) -> dict[str, Any]:
        """For a loader."""
        return self.counters.read() | {"depth": self.depth_in_use, "skipped": self.skipped}


def _inherit(
    operation: str, device: Any, framework: str | None, inner: Placement
) -> tuple[Any, str | None]:
    made_as = inner.made_as()
    if isinstance(device, str) and device == "auto" and inner.is_named:
        device = "cpu" if framework == "numpy" else inner.pinned_down()
    if framework is None:
        devices = read_devices(operation, device, made_as)
        if devices.owner is None and can_live(made_as, devices.each[0].kind):
            framework = made_as
    return device, framework


class DirectLoader(Protocol):
    """A loader that can deliver for `prefetch` itself, which then has nothing to copy."""

    context: PipelineContext

    def iterate(self, context: PipelineContext) -> Iterator[Any]: ...

    def release(self, context: PipelineContext) -> None:
        """Ends whatever is running for that delivery."""


def direct_loader_of(source: Any) -> DirectLoader | None:
    # By its type, since wrappers that change the batches may forward attributes.
    hook = getattr(type(source), "_forebay_direct_loader", None)
    return hook(source) if hook else None


def is_prepared_by_accelerate(source: Any) -> bool:
    return any(kind.__name__ == "DataLoaderStateMixin" for kind in type(source).__mro__)


def _check_depth(operation: str, depth: Any) -> int | None:
    if isinstance(depth, str) and depth == "auto":
        return None
    is_integer = isinstance(depth, Integral) and not isinstance(depth, bool)
    if is_integer and 0 <= depth <= _native.MAX_DEPTH:
        return int(depth)
    raise (ValueError if is_integer or isinstance(depth, str) else TypeError)(
        f'{operation}: depth is {depth!r}. Give "auto", or a number of batches from 0 to '
        f"{_native.MAX_DEPTH}."
    )
