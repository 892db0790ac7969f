"""Batches of images from native threads, which leave other formats than JPEG to Python threads."""

import contextlib
from typing import Any

from ... import _native
from ..._loader import reader
from ..._pipeline.context import PipelineContext
from ..._pipeline.executor import Feed, count_threads
from ..._pipeline.native import Notes
from ..._pipeline.source_thread import SourceThread
from ..._transfer.batch import BatchError, BatchSpec
from . import pillow
from .source import ImageSource

_Errand = tuple[int, int, bytes]  # its number, the sample's key, and the file


class ImageFeed(Feed):
    """No batch is begun before the lane's limit is raised."""

    def __init__(
        self,
        context: PipelineContext,
        workers: int,
        source: ImageSource,
        schedule: _native.KeyedSampler,
        batch_size: int,
        skips: bool,
    ) -> None:
        self._source, self._count, self._skips = source, schedule.count, skips
        self._notes = Notes(context, source.example)
        self._gatherer: _native.ImageGatherer | None = None
        threads = count_threads(context, workers)
        self._readers = [SourceThread("forebay-pillow") for _ in range(threads)]
        # Threads share each batch, so a few batches keep them all busy.
        super().__init__(context, min(threads, max(2, -(-threads // batch_size))))
        self.lane.set_limit(0)
        self._gatherer = _native.ImageGatherer(
            self.lane, source.native, schedule, threads, skips, self._notes.to_device
        )
        try:
            for reader in self._readers[:1]:
                reader.start(self._await_errands)
        except BaseException:
            self.stop()
            raise

    def _await_errands(self, _settings: object) -> None:
        """The other threads start only if there is any work for them."""
        assert self._gatherer is not None
        if errand := self._gatherer.take_errand():
            with contextlib.suppress(RuntimeError):  # at the limit of threads, or at exit
                for reader in self._readers[1:]:
                    reader.start(self._run_errands)
            self._run(errand)
            del errand
            self._run_errands(None)

    def _run_errands(self, _settings: object) -> None:
        assert self._gatherer is not None
        for errand in iter(self._gatherer.take_errand, None):
            self._run(errand)

    def _run(self, errand: _Errand) -> None:
        assert self._gatherer is not None
        number, key, file = errand
        try:
            self._gatherer.finish_errand(number, pillow.decode(self._source.native, file, key))
        except _native.BadImage as bad:
            self._gatherer.fail_errand(number, *bad.args)
        except Exception as error:  # or its batch would never come
            self._gatherer.fail_errand(number, 0, f"could not be decoded: {error!a}")

    def _front(self) -> tuple[int, BatchSpec | BatchError]:
        gatherer = self._gatherer
        assert gatherer is not None
        while not self.reads_ahead and gatherer.help():
            if errand := gatherer.open_errand():
                self._run(errand)
        ticket: Any = self.lane.front()
        return ticket, self._peek(ticket)

    def _peek(self, ticket: int) -> BatchSpec | BatchError:
        assert self._gatherer is not None
        count, failed = self._count(ticket), self._gatherer.failures(ticket)
        failures = [(each[0], self._source.error(*each)) for each in failed]
        if not failures:
            return self._notes.plain(count)
        if not self._skips:
            return BatchError("error", reader.sample_failed(*failures[0]))
        warnings = [reader.skipped(*failure) for failure in failures]
        if len(failures) == count:
            return BatchError("error", reader.batch_failed(*failures[-1], warnings))
        return self._notes.make(count - len(failures), warnings)

    def stop(self) -> None:
        super().stop()
        if self._gatherer is not None:
            self._gatherer.stop()
