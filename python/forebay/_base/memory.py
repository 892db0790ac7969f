"""The memory that all pipelines share."""

from numbers import Real

from .. import _native


def memory_stats() -> dict[str, int]:
    """Returns the bytes that this process's pipelines hold, in use or kept for reuse.

    `host_bytes` includes `idle_host_bytes` and `pinned_bytes`. `device_bytes` is over all GPUs, and
    leaves out delivered batches, which are the framework's. `host_allocations` counts the blocks
    ever mapped, and is flat in steady state. Never starts CUDA.
    """
    return _native.memory_stats()


def set_pinned_limit(size: int | str) -> None:
    """Bounds pinned memory to `size`: bytes, or a string such as `"2GiB"`. Zero pins nothing.

    Past the limit, uploads are slower but as correct. Idle blocks above it are unpinned at once,
    and those in use as soon as their batch is uploaded.
    """
    _native.set_pinned_limit(parse_size("set_pinned_limit", size))


def parse_size(operation: str, size: object) -> int:
    if isinstance(size, bool) or not isinstance(size, str | Real):
        raise TypeError(
            f'{operation}: {size!r} is not a size. Give a number of bytes, or a string like "2GiB".'
        )
    if isinstance(size, float) and 0 < size < 1:
        raise ValueError(
            f"{operation}: {size!r} is less than a byte. Give bytes, not a share, or a "
            'string like "2GiB".'
        )
    return _native.parse_size(operation, str(size))
