"""Takes a nest's arrays as they are now, and sends them on their way to the host."""

import functools
import threading
from collections.abc import Callable
from typing import Any

from .. import _native
from .._frameworks import Framework, Unsupported
from .._frameworks.gpu_sharing import release_caches
from .._tree import walker
from . import dispatcher
from .future import Part, Readback, finished
from .libraries import taker_for

# Gives one leaf on the host, once every transfer is done. It may be called again.
Arrival = Callable[[], Any]
Layout = tuple[Framework, Any, Any]  # the result's adapter, shape and dtype


class _Walk(walker._Walk):
    """Also takes out the arrays that have no DLPack, such as variables and keys."""

    __slots__ = ()

    def visit(self, node: Any) -> walker.TreeSpec:
        if taker_for(type(node)) is None:  # type: ignore[arg-type]
            return super().visit(node)
        self.arrays.append(node)
        return None


class _Stream:
    """The leaves that Forebay itself brings from one stream."""

    __slots__ = ("download", "leaves")
    download: _native.Download

    def __init__(self) -> None:
        self.leaves: list[tuple[int, int, bool]] = []

    def receive(self, index: int, layout: Layout) -> Any:
        adapter, shape, dtype = layout
        if self.leaves[index][1] >= _native.BIG_LEAF_BYTES:
            return adapter.wrap(self.download.share(index), shape, dtype, False)
        array, destination = adapter.empty(shape, dtype, None, False)
        self.download.copy_out(index, destination)
        return array


class _Fetch:
    """The leaves that their framework brings from one device."""

    def __init__(self) -> None:
        self.transfers: list[Callable[[], Any]] = []
        self._arrays: list[Any] = []
        self._error: Exception | None = None
        ended = threading.Event()
        self.done, self.wait, self._end = ended.is_set, ended.wait, ended.set

    def run(self, future: Readback) -> None:
        try:
            self._arrays = [transfer() for transfer in self.transfers]
        except Exception as error:
            self._error = error
        self.transfers.clear()
        self._end()
        future._advance()

    def receive(self, index: int) -> Any:
        if self._error is not None:
            raise self._error
        return self._arrays[index]


class Snapshot:
    """Each library's `take(array, snapshot)` copies an array, or asks for a transfer."""

    __slots__ = ("_arrays", "_arrivals", "_fetches", "_streams", "_tree", "held", "must_wait")

    def __init__(self, tree: Any) -> None:
        self._streams: dict[tuple[int, int], _Stream] = {}
        self._fetches: dict[object, _Fetch] = {}
        self._arrivals: list[Arrival] = []
        self.held: list[Any] = []  # until the transfers are done
        self.must_wait = False  # or the user's array could change before it has been read
        if taker_for(type(tree)) is not None:  # type: ignore[arg-type]
            self._arrays, self._tree = [tree], None
        else:
            walk = _Walk("readback")
            self._arrays, self._tree = walk.arrays, walk.visit(tree)
        try:
            for array in self._arrays:
                take: Any = taker_for(type(array))  # type: ignore[arg-type]
                self._arrivals.append(take(array, self))
        except Unsupported as problem:
            raise TypeError(self._about(problem)) from None
        except MemoryError as problem:
            remedy = "Free some memory, or read it back in parts."
            raise MemoryError(self._about(f"has no room for its snapshot. {remedy}")) from problem

    def _about(self, problem: object) -> str:
        path = walker.array_paths(self._tree)[len(self._arrivals)]
        return f"readback: {walker.describe(path)} {problem}"

    def download(
        self,
        place: tuple[int, int],
        address: int | None,
        size: int,
        layout: Layout,
        copy: Callable[[], tuple[Any, int]],
    ) -> Arrival:
        """For an array on an NVIDIA GPU, whose `place` is that GPU and its current stream.

        `address` is None unless the array is row-major. `copy` makes one that is, on that stream,
        and gives it with its address, or raises MemoryError.
        """
        stays = address is None or size >= _native.BIG_LEAF_BYTES
        if stays:  # the framework's allocator has the memory for these, and the kernels
            _native.prepare_download(*place)
            try:
                held, address = copy()
                self.held.append(held)
            except MemoryError:
                if address is None:
                    raise
                self.must_wait = True
        assert address is not None
        stream = self._streams.get(place) or self._streams.setdefault(place, _Stream())
        stream.leaves.append((address, size, stays))
        return functools.partial(stream.receive, len(stream.leaves) - 1, layout)

    def fetch(self, device: object, transfer: Callable[[], Any]) -> Arrival:
        """Runs a framework's own blocking transfer, of a private copy, on that device's thread."""
        if device not in self._fetches:
            dispatcher.current.fetcher(device).await_room()
            self._fetches[device] = _Fetch()
        fetch = self._fetches[device]
        fetch.transfers.append(transfer)
        return functools.partial(fetch.receive, len(fetch.transfers) - 1)

    def send(self) -> Readback:
        if not (self._streams or self._fetches):
            return finished(_assemble(self._tree, self._arrivals))
        here = dispatcher.current
        future = Readback()
        future._held = self.held, self._arrays
        parts: list[Part] = []
        for (gpu, handle), stream in self._streams.items():
            self.must_wait |= not here.watch_downloads()
            stream.download = here.downloads.start(gpu, handle, stream.leaves, future)
            self.must_wait |= stream.download.in_place
            parts.append(stream.download)
        for device, fetch in self._fetches.items():
            here.fetcher(device).submit(functools.partial(fetch.run, future))
            parts.append(fetch)
        if self.must_wait:
            for part in parts:
                part.wait(None)
            for (gpu, _), stream in self._streams.items():
                if stream.download.in_place:  # so that the next snapshot has room
                    release_caches(gpu)
        future._held = self.held
        future._expect(parts, functools.partial(_assemble, self._tree, self._arrivals))
        return future


def _assemble(tree: walker.TreeSpec, arrivals: list[Arrival]) -> Any:
    if tree is None:
        return arrivals[0]()
    return walker.unflatten(tree, iter([arrival() for arrival in arrivals]))
