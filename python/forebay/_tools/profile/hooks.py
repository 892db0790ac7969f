"""Times the loops' calls for as long as any profile is running."""

import contextlib
import copy
import dataclasses
import functools
import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

from ... import _native
from ..._frameworks import load
from ..._sampling.ranks import find_shard
from . import batches, sites
from .imports import ImportWatch
from .trace import Pipeline
from .words import printable

MAX_PIPELINES = 48  # that are told apart; later ones go by their kind alone

_subjects = itertools.count(1)  # never reused, since a pipeline keeps its number after a profile


@dataclasses.dataclass(slots=True)
class _Known:
    subject: int
    pipeline: Pipeline
    probe: _native.Probe
    looks: int = 0


class Hooks:
    def __init__(self) -> None:
        self.meter = _native.StepMeter()
        self._subject_of: dict[str, int] = defaultdict(_subjects.__next__)  # by name
        self._by_name: dict[str, _Known] = {}
        self._by_subject: dict[int, _Known] = {}
        self._by_key: dict[int, tuple[_native.Probe, object]] = {}  # by id, with a weak reference
        self._gpu = -1
        self._stream_of: Callable[[int], int] = int
        self._shard = 0, 1
        self._watches: dict[int, ImportWatch] = {}
        self._replaced: list[tuple[type, str, _native.TimedMethod]] = []

    def install(self, wanted: Sequence[sites.Site]) -> None:
        """May be repeated."""
        if id(wanted) not in self._watches:
            modules = {site.module for site in wanted}
            replace = functools.partial(self._replace, wanted)
            self._watches[id(wanted)] = ImportWatch(modules, replace)
            for queue, pipeline in sites.queues():  # not met yet, since they may stay idle
                with contextlib.suppress(Exception):  # it is a parent process's
                    sites.label_spans(queue, self._subject_of[printable(pipeline.name)])

    def remove(self) -> None:
        while self._watches:
            self._watches.popitem()[1].close()
        while self._replaced:
            owner, name, timed = self._replaced.pop()
            if vars(owner).get(name) is timed:  # or something else has wrapped it since
                setattr(owner, name, timed.__wrapped__)
        self._by_key.clear()

    def pipelines(self) -> dict[int, Pipeline]:
        known = list(self._by_subject.values())
        return {
            each.subject: dataclasses.replace(each.pipeline, tuner=copy.copy(each.pipeline.tuner))
            for each in known
        }

    def shard(self) -> tuple[int, int]:
        """The rank and the world size, also once the process group is gone."""
        if self._shard == (0, 1):
            with contextlib.suppress(Exception):
                self._shard = find_shard()
        return self._shard

    def _replace(self, wanted: Sequence[sites.Site], module: ModuleType) -> None:
        for site in wanted:
            owner: Any = getattr(module, site.owner, None)
            if site.module == module.__name__ and owner and site.method in vars(owner):
                method, locate = vars(owner)[site.method], self._locator(site)
                timed = _native.TimedMethod(method, locate, self._look, site.opens, self.meter)
                self._replaced.append((owner, site.method, timed))
                setattr(owner, site.method, timed)

    def _locator(self, site: sites.Site) -> Callable[..., tuple[_native.Probe, int, int] | None]:
        key_of, by_key, feeds = site.key, self._by_key, site.feeds

        def locate(*arguments: Any) -> tuple[_native.Probe, int, int] | None:
            try:
                key = key_of(*arguments)
                if key is None:
                    return None
                found = by_key.get(id(key)) or self._meet(key, site.describe(*arguments))
                if feeds:
                    return None
                gpu = self._gpu
                return found[0], gpu, 0 if gpu < 0 else self._stream_of(gpu)
            except Exception:  # the call itself will say, if anything is wrong
                return None

        return locate

    def _meet(self, key: Any, pipeline: Pipeline) -> tuple[_native.Probe, object]:
        pipeline.name = printable(pipeline.name)
        if pipeline.name not in self._by_name and len(self._by_name) >= MAX_PIPELINES:
            pipeline.name = f"further pipelines ({pipeline.kind})"
        subject = self._subject_of[pipeline.name]
        known = self._by_name.setdefault(
            pipeline.name, _Known(subject, pipeline, _native.Probe(subject))
        )
        self._by_subject[known.subject] = known
        known.pipeline.tuner = pipeline.tuner
        sites.label_spans(key, known.subject)
        self.shard()
        by_key, number = self._by_key, id(key)
        found = by_key[number] = known.probe, weakref.ref(key, lambda _: by_key.pop(number, None))
        return found

    def _look(self, subject: int, batch: Any) -> None:
        """For the first few batches, and then now and again."""
        with contextlib.suppress(Exception):  # a loader that is not ours may yield anything
            known = self._by_subject[subject]
            leaves, gpu = batches.look_into(batch)
            known.pipeline.leaves = batches.averaged(known.pipeline.leaves, leaves, known.looks)
            known.looks += 1
            if gpu is None and self._gpu < 0:
                gpu = batches.gpu_in_use()
            if gpu is not None:
                self._stream_of, self._gpu = load(gpu[0]).current_stream, gpu[1]
