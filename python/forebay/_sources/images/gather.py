"""Batches of images from native threads, which leave other formats than JPEG to Python threads."""

from collections.abc import Callable, Sequence

from ... import _native
from ..source import Gather
from . import pillow

_FallbackDecode = tuple[int, int, bytes]  # its number, the sample's key, and the file


class ImageGather(Gather):
    uses_python = True

    def __init__(
        self,
        gatherer: _native.ImageGatherer,
        images: _native.ImageSet,
        error: Callable[[int, int, str], Exception],
        has_threads: bool,
    ) -> None:
        self._gatherer, self._images, self._error = gatherer, images, error
        self._has_threads = has_threads

    def help(self) -> None:
        while not self._has_threads and self._gatherer.help():
            if fallback := self._gatherer.open_fallback():
                self._decode(fallback)

    def failures(self, ticket: int) -> Sequence[tuple[int, Exception]]:
        return [(each[0], self._error(*each)) for each in self._gatherer.failures(ticket)]

    def serve(self, on_first_use: Callable[[], None]) -> None:
        for number, fallback in enumerate(iter(self._gatherer.take_fallback, None)):
            if number == 0:
                on_first_use()
            self._decode(fallback)

    def stop(self) -> None:
        self._gatherer.stop()

    def _decode(self, fallback: _FallbackDecode) -> None:
        number, key, file = fallback
        try:
            self._gatherer.finish_fallback(number, pillow.decode(self._images, file, key))
        except _native.BadImage as bad:
            self._gatherer.fail_fallback(number, *bad.args)
        except Exception as error:  # or its batch would never come
            self._gatherer.fail_fallback(number, 0, f"could not be decoded: {error!a}")
