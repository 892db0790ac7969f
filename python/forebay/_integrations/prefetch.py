"""`prefetch`, which makes a `Prefetcher` and fits it to the loaders of torch and Accelerate."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal

from .._frameworks.base import Device
from .._prefetch.prefetcher import Prefetcher, is_prepared_by_accelerate


def prefetch(
    source: Iterable[object] | Callable[[], Iterable[object]],
    device: Device = "auto",
    *,
    framework: str | None = None,
    depth: int | Literal["auto"] = "auto",
    keep_on_host: Iterable[str | int] = (),
    borrow: bool = False,
) -> Prefetcher:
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
    kind = Prefetcher
    # By its type: a loader that Accelerate has prepared only claims to be a DataLoader.
    if issubclass(type(source), getattr(sys.modules.get("torch.utils.data"), "DataLoader", ())):
        from .torch.prefetched import class_for

        kind = class_for(source, options)  # type: ignore[arg-type]
    prefetcher = object.__new__(kind)
    Prefetcher.__init__(prefetcher, source, **options)
    if is_prepared_by_accelerate(source):
        from .accelerate import go_beneath

        prefetcher._passes.context.borrow |= go_beneath(source, depth)
    return prefetcher
