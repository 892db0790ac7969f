"""Listens to the pipelines, and times the loops' calls, for as long as any profile is running."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import weakref
from collections import defaultdict
from collections.abc import Callable
from types import ModuleType
from typing import TypeVar

from ... import _native
from ..._base import events
from ..._base.events import Describe, Description, PendingCall, Subject
from ..._frameworks import load
from ..._sampling.ranks import find_shard
from . import batches, stock
from .imports import ImportWatch
from .trace import Pipeline

MAX_PIPELINES = 48  # that are told apart; later ones go by their kind alone

_T = TypeVar("_T")
_Place = tuple[_native.Probe, int, int]  # with the loop's GPU, or -1, and its stream

_numbers = itertools.count(1)  # never reused, since a pipeline keeps its number after a profile


@dataclasses.dataclass(slots=True)
class _Known:
    pipeline: Pipeline
    probe: _native.Probe
    looks: int = 0
    reason: Callable[[], str | None] | None = None


class Hooks:
    """The pipelines that the running profiles have met, and where their loops' work goes."""

    def __init__(self) -> None:
        self.meter = _native.StepMeter()
        self._number_of: dict[str, int] = defaultdict(_numbers.__next__)  # by name
        self._by_number: dict[int, _Known] = {}
        self._by_key: dict[int, tuple[_Known, object]] = {}  # by id, with a weak reference
        self._gpu = -1
        self._stream_of: Callable[[int], int] = int
        self._shard = 0, 1
        self._watch: ImportWatch | None = None
        self._replaced: list[tuple[type, str, _native.TimedMethod]] = []

    def install(self, times_stock_torch: bool) -> None:
        """May be repeated."""
        if events.listener is None:
            listener = events.listener = _Listener(self)
            for reference, description in events.announced.copy().items():
                if subject := reference():
                    listener.on_announce(subject, description)
        if times_stock_torch and not self._watch:
            self._watch = ImportWatch([stock.MODULE], self._replace_stock_methods)

    def remove(self) -> None:
        events.listener = None
        if self._watch:
            self._watch.close()
            self._watch = None
        while self._replaced:
            owner, name, timed = self._replaced.pop()
            if vars(owner).get(name) is timed:  # or something else has wrapped it since
                setattr(owner, name, timed.__wrapped__)
        self._by_key.clear()

    def pipelines(self) -> dict[int, Pipeline]:
        return {
            number: dataclasses.replace(
                each.pipeline, reason=each.reason() if each.reason else None
            )
            for number, each in self._by_number.copy().items()
        }

    def shard(self) -> tuple[int, int]:
        """The rank and the world size, also once the process group is gone."""
        if self._shard == (0, 1):
            with contextlib.suppress(Exception):
                self._shard = find_shard()
        return self._shard

    def timed(
        self, call: Callable[..., object], locate: Callable[..., _Place | None], starts_pass: bool
    ) -> _native.TimedMethod:
        return _native.TimedMethod(call, locate, self._look, starts_pass, self.meter)

    def locate(self, key: object, describe: Describe) -> _Place | None:
        """`key` lives as long as its pipeline."""
        try:
            known = (self._by_key.get(id(key)) or self._meet(key, describe()))[0]
            if type(key) is Subject:
                known.reason = key.reason
            gpu = self._gpu
            return known.probe, gpu, 0 if gpu < 0 else self._stream_of(gpu)
        except Exception:  # the call itself will say, if anything is wrong
            return None

    def label_spans(self, key: object, name: str) -> None:
        if type(key) is Subject and key.trace_as:
            key.trace_as(self._number_of[name])

    def _replace_stock_methods(self, module: ModuleType) -> None:
        for method in stock.METHODS:
            owner = getattr(module, method.owner, None)
            if owner and method.name in vars(owner):
                locate = functools.partial(self._locate_stock, method)
                timed = self.timed(vars(owner)[method.name], locate, method.starts_pass)
                self._replaced.append((owner, method.name, timed))
                setattr(owner, method.name, timed)

    def _locate_stock(self, method: stock.Method, instance: object) -> _Place | None:
        return self.locate(instance, lambda: method.describe(instance))

    def _meet(self, key: object, description: Description) -> tuple[_Known, object]:
        pipeline = Pipeline.of(description)
        is_new = self._number_of.get(pipeline.name) not in self._by_number
        if is_new and len(self._by_number) >= MAX_PIPELINES:
            pipeline.name = f"further pipelines ({pipeline.kind})"
        number = self._number_of[pipeline.name]
        known = self._by_number.setdefault(number, _Known(pipeline, _native.Probe(number)))
        self.label_spans(key, pipeline.name)
        self.shard()
        by_key, address = self._by_key, id(key)
        found = by_key[address] = known, weakref.ref(key, lambda _: by_key.pop(address, None))
        return found

    def _look(self, number: int, batch: object) -> None:
        """For the first few batches, and then now and again."""
        with contextlib.suppress(Exception):  # a loader that is not ours may yield anything
            known = self._by_number[number]
            leaves, gpu = batches.look_into(batch)
            known.pipeline.leaves = batches.averaged(known.pipeline.leaves, leaves, known.looks)
            known.looks += 1
            if gpu is None and self._gpu < 0:
                gpu = batches.gpu_in_use()
            if gpu is not None:
                self._stream_of, self._gpu = load(gpu[0]).current_stream, gpu[1]


class _Call(functools.partial[object]):
    __slots__ = ("place",)
    place: _Place | None


class _Listener:
    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        place_of = operator.attrgetter("place")
        self._time_start = hooks.timed(_Call.__call__, place_of, starts_pass=True)
        self._time_next = hooks.timed(_Call.__call__, place_of, starts_pass=False)

    def on_start(self, subject: Subject, describe: Describe, call: Callable[[], _T]) -> _T:
        located = _Call(call)
        located.place = self._hooks.locate(subject, describe)
        started: _T = self._time_start(located)
        return started

    def on_next(
        self, subject: Subject, describe: Describe, call: Callable[..., _T], *arguments: object
    ) -> PendingCall[_T]:
        located = _Call(call, *arguments)
        located.place = self._hooks.locate(subject, describe)
        return PendingCall(self._time_next, located)

    def on_announce(self, subject: Subject, description: Description) -> None:
        """It is not met yet, since it may stay idle."""
        with contextlib.suppress(Exception):  # it is a parent process's
            self._hooks.label_spans(subject, Pipeline.of(description).name)
