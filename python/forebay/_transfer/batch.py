"""Puts a batch into a lane, and takes it out again as the framework's own arrays."""

import contextlib
import copy
import functools
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import _native
from .._frameworks import Unsupported, kind_of, load, owner_of
from .._frameworks.deferred_rows import gathered
from .._tree.buffers import capture
from .._tree.keep_on_host import KeepOnHost
from .._tree.walker import TreeSpec, array_paths, describe, flatten, unflatten
from .movable import CANNOT_SPLIT, Movable, is_movable, move, torch_device
from .placement import Placement
from .plan import Mode, Refused, Sent, TransferPlan
from .routing import target_of
from .splitting import scatter

MAX_SKIP_WARNINGS = 20

BatchWarning = tuple[str, str]  # "warning" or "skip", and the text, for the consumer to pass on
Packed = tuple[Any, list[Mode], Any]  # what to put, its modes, and the batch's note


@dataclass(slots=True)
class BatchSpec:
    """All of a batch that is not in the lane. From a worker process, the nest is a pickle."""

    plan: TransferPlan
    tree: TreeSpec
    warnings: Sequence[BatchWarning] = ()
    skeleton: bytes | None = None
    moves: bool = False  # whether a Movable is among the arrays

    def build(self, arrays: list[Any] | Sent) -> Any:
        """The batch, of what the route received or sent. A failure would come again."""
        plan = self.plan
        if plan.sends:
            try:
                arrays = (arrays if callable(arrays) else plan.send(arrays))()
            except Refused as refusal:
                raise self.explain(refusal) from None
        if self.moves:
            arrays = [move(a.value, a.device) if type(a) is Movable else a for a in arrays]  # type: ignore[union-attr]
        if plan.placement.shares:
            return scatter(self._fill, arrays, plan.placement)  # type: ignore[arg-type]
        if self.tree is None and self.skeleton is None:
            return arrays[0]  # type: ignore[index]
        return self._fill(arrays)

    def _fill(self, arrays: Any) -> Any:
        if self.skeleton is None:
            return unflatten(self.tree, iter(arrays))
        return pickle.loads(self.skeleton, buffers=arrays)

    def explain(self, refusal: Refused, count: int = 0) -> Exception:
        """`count` is how many arrays the batch has, if the route lacks some."""
        operation = self.plan.placement.operation
        path = self._path_of(refusal.index, max(count, len(self.plan.leaves)))
        return refusal.kind(f"{operation}: {describe(path)} {refusal.text}")

    def blame(self, error: MemoryError) -> MemoryError:
        index, shape = self.plan.largest()
        path = describe(self._path_of(index, len(self.plan.leaves)))
        return MemoryError(f"{error} The largest part is {path}, of shape {shape}.")

    def _path_of(self, index: int, count: int) -> str:
        if self.skeleton is None:
            return array_paths(self.tree)[index]
        stand_ins = [np.empty(0) for _ in range(count)]
        with contextlib.suppress(Exception):
            arrays, tree = flatten("", self._fill(stand_ins))
            return array_paths(tree)[list(map(id, arrays)).index(id(stand_ins[index]))]
        return ""


class EmptyBatch(Exception):  # noqa: N818
    """The cause of the error for a batch whose every sample was skipped, which may be left out.

    Its arguments are how many they were, and the warnings for the first.
    """


@dataclass(slots=True)
class BatchError:
    """In place of a batch: the error that making it raised."""

    error: BaseException | None

    @property
    def warnings(self) -> Sequence[BatchWarning]:
        """One for each of its samples, if all were skipped."""
        cause = self.error.__cause__ if self.error else None
        count, first = cause.args if isinstance(cause, EmptyBatch) else (0, ())
        return [*first, *first[-1:] * (count - len(first))]

    def restore_cause(self) -> None:
        """For an error that the user is to see."""
        if self.error and isinstance(self.error.__cause__, EmptyBatch):
            self.error.__cause__ = self.error.__cause__.__cause__

    def take(self) -> BaseException:
        """Gives the error up, or its traceback would keep it alive through the raising frame."""
        error, self.error = self.error, None
        assert error is not None
        return error


class LostWorker(BatchError):  # noqa: N818
    """In place of any further batch: a worker process has died."""

    __slots__ = ()


class EndOfStream:
    """In place of a batch: the source, or one worker's copy of it, has no more."""


END_OF_STREAM = EndOfStream()


class Unpacker:
    """Takes a lane's batches out. A framework's own transfer is started one batch ahead."""

    __slots__ = ("_early", "_lane", "looks_ahead")

    def __init__(self, lane: _native.Lane) -> None:
        self._lane = lane
        self._early: tuple[int, Sent] | None = None
        self.looks_ahead = False

    def receive(self, ticket: int, spec: BatchSpec) -> list[Any] | Sent:
        """For `note.build`. May be repeated after a failure."""
        plan = spec.plan
        try:
            if plan.sends:
                self.looks_ahead = True
                if (early := self._early) is not None and early[0] == ticket:
                    plan.check_consumer()
                    return early[1]
            return plan.receive(self._lane)
        except Refused as refusal:
            raise spec.explain(refusal) from None

    def look_ahead(self, peek: Callable[[int], object]) -> None:
        """For just after a pop. `peek` gives the front ticket's note. Pops nothing."""
        ticket = self._lane.popped()
        if self._early is not None and self._early[0] == ticket:
            return
        self._early = None
        try:
            self._send_early(ticket, peek)
        except Exception:
            try:
                self._send_early(ticket, peek)
            except Exception:  # the batch's own error, which comes again in its turn
                return
            raise  # it came only once, as a signal handler's does

    def _send_early(self, ticket: int, peek: Callable[[int], object]) -> None:
        spec = peek(ticket) if self._lane.has_batch() else None
        if isinstance(spec, BatchSpec) and spec.plan.can_go_ahead():
            self._early = ticket, spec.plan.send(spec.plan.receive(self._lane))

    def drop(self) -> None:
        self._early = None


class Packer:
    """Takes one pipeline's batches apart, for one producer at a time."""

    def __init__(
        self, operation: str, placement: Placement, keep: KeepOnHost, borrow: bool
    ) -> None:
        self.borrow, self.keep = borrow, keep
        self.all_to_gpu = placement.expects_uploads() and not keep.paths
        self._operation, self._placement = operation, placement
        self._replace = functools.partial(_take_object, placement, borrow)
        self._latest: tuple[list[Any], list[bool] | None, TransferPlan] | None = None

    def pack(self, batch: Any, warnings: Sequence[BatchWarning] = ()) -> Packed:
        arrays, tree = flatten(self._operation, batch, self._replace)
        # Working out a route is most of the cost of a small batch, and the next is usually alike.
        signature: list[Any] = []
        exposed = []
        for array in arrays:
            if type(array) is np.ndarray:
                signature.append((array.shape, array.dtype))
                exposed.append(array)
            elif owner_of(type(array)) == "torch" and (view := _expose_usual(array)):
                signature.append(("torch", view[2], array.dtype))
                exposed.append(view)
            else:
                return self._plan(arrays, tree, None, warnings)
        if self._latest is not None and self._latest[0] == signature:
            _, kept, plan = self._latest
            if kept is None or kept == self.keep.select(tree):
                return exposed, plan.modes, BatchSpec(plan, tree, tuple(warnings))
        return self._plan(arrays, tree, signature, warnings)

    def _plan(
        self,
        arrays: list[Any],
        tree: TreeSpec,
        signature: list[Any] | None,
        warnings: Sequence[BatchWarning],
    ) -> Packed:
        placement = self._placement
        moves = Movable in map(type, arrays)
        kinds = ["torch" if type(each) is Movable else kind_of(type(each)) for each in arrays]
        base = placement.choose(kinds) if arrays else "numpy"
        usual = placement.usual_place(base)
        kept = self.keep.select(tree) if self.keep.paths or usual.gpus or usual.devices else None
        paths = array_paths(tree) if placement.by_path else None
        plan = TransferPlan(placement)
        staged: list[Any] = []
        try:
            for index, array in enumerate(arrays):
                if type(array) is Movable:
                    plan.hold(self._keep_or_move(array, bool(kept and kept[index])))
                    continue
                if placement.tensors_only and kinds[index] != "torch":
                    plan.hold(copy.copy(gathered(array)))
                    continue
                target = target_of(placement.requested, kinds[index], base)
                stays, path = bool(kept and kept[index]), paths[index] if paths else ""
                plan.add(array, target, stays, path, self.borrow, staged)
        except Unsupported as problem:
            raise BatchSpec(plan, tree).explain(Refused(len(plan.leaves), problem)) from None
        if signature is None or len(staged) < len(arrays) or self.borrow or paths:
            self._latest = None
        else:
            self._latest = signature, kept, plan
        return staged, plan.modes, BatchSpec(plan, tree, tuple(warnings), moves=moves)

    def _keep_or_move(self, movable: Movable, stays: bool) -> Any:
        if not stays and (self._placement.shares or 1) > 1:
            raise Unsupported(CANNOT_SPLIT)
        return movable.value if stays else movable


def _take_object(placement: Placement, borrow: bool, value: Any, is_data: bool) -> Any:
    value = value if borrow else capture(value, is_data)
    device = torch_device(placement) if is_movable(value) else None
    return value if device is None else Movable(value, device)


def _expose_usual(tensor: Any) -> Any:
    """None unless its shape and dtype alone decide its route."""
    torch: Any = load("torch")
    if not (torch.is_plain(tensor) and tensor.is_contiguous()):
        return None
    return torch.expose(tensor, False)[0]
