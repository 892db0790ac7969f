from typing import Any

BIG_LEAF_BYTES: int
MOST_DEPTH: int
KERNELS: str

class Closed(RuntimeError): ...  # noqa: N818

class Memory:
    """A writable buffer that holds a lease on a pooled block."""

    read_only: bool

    def __buffer__(self, flags: int, /) -> memoryview: ...

class Counters:
    def __init__(self, operation: str) -> None: ...
    def read(self) -> dict[str, Any]: ...

class Lane:
    """An ordered stream of batches to one device, with one producer and one consumer."""

    def __init__(self, counters: Counters, gpu: int | None, depth: int, inline: bool) -> None: ...
    def claim(self) -> int:
        """Waits for room, and returns the same ticket until `put`, `fail` or `finish` ends it."""

    def put(self, arrays: list[Any], modes: list[tuple[int, bool]], borrow: bool, /) -> None:
        """A mode is (swap unit, to the device?). If it raises, the ticket stays open."""

    def fail(self) -> None: ...
    def finish(self) -> None: ...
    def stop_clocks(self) -> None:
        """Stops counting time against the open ticket, until the next `claim`."""

    def needs_batch(self) -> bool: ...
    def front(self) -> int | None:
        """Waits for the oldest ticket; None at the end. A failed one is popped already."""

    def share(self, index: int, /) -> Memory: ...
    def hand_over(self, targets: list[Any], stream: int, /) -> None:
        """Copies each leaf of the front batch to an array or an address, or skips it for None."""

    def pop(self, ticket: int, /) -> None: ...
    def popped(self) -> int: ...
    def set_depth(self, depth: int, /) -> None: ...
    def close(self) -> None: ...

class Filling:
    """Reserved rows, for one `with` block. Unless that ends well, they are abandoned.

    Entering returns the lender's `lend(memories)`. Leaving calls its `finish(succeeded)` and, if
    the commit is then refused, its `undo()`.
    """

    def __enter__(self) -> Any: ...
    def __exit__(self, kind: object, error: object, traceback: object, /) -> None: ...

class Claim:
    """Rows that a get has taken. Dropping it gives them back."""

    delivered: bool  # set it to commit

    @property
    def rows(self) -> int: ...
    def host_block(self, column: int, /) -> tuple[Memory, bool]:
        """A block for the column, and whether the rows are in it already."""

    def hand_over(self, targets: list[Any], stream: int, /) -> None: ...
    def give_back(self) -> None: ...

class Queue:
    def __init__(self, capacity: int, gpu: int | None, batch_size: int, resident: bool) -> None: ...
    def define(
        self, operation: str, fields: list[tuple[int, tuple[int, ...], str, bool]], /
    ) -> None:
        """Each field is (item size, shape, name, to the device?)."""

    def set_pattern(self, spec: Any) -> None: ...
    def try_put(self, sample: Any, timeout: float | None) -> bool:
        """False, with nothing done, unless the sample is just like the pattern."""

    def put(
        self, leaves: list[tuple[Any, int]], batched: bool, timeout: float | None, stored: list[int]
    ) -> None:
        """Appends to `stored` how many samples went in, however it ends."""

    def reserve(self, count: int, timeout: float | None, lender: object) -> Filling: ...
    def claim(
        self, operation: str, most: int, least: int, takes_rest: bool, timeout: float | None
    ) -> Claim: ...
    def close(self, cancel: bool, /) -> None: ...
    def size(self) -> int: ...
    def stats(self) -> dict[str, Any]: ...

def set_main_thread(identifier: int, /) -> None: ...
def memory_stats() -> dict[str, int]: ...
def set_pinned_limit(size: int, /) -> None: ...
def parse_size(operation: str, text: str, /) -> int: ...
def require_gpu(operation: str, index: int, /) -> None: ...
