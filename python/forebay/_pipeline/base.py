"""What `Prefetcher`, `Loader` and `Queue` have in common."""

from typing import TypeVar

from .._frameworks.base import Device
from .._transfer.placement import Placement

_Self = TypeVar("_Self", bound="Pipeline")


class Pipeline:
    """Delivers batches on a device. It is a context manager, which closes it."""

    __slots__ = ()

    def _get_placement(self) -> Placement:
        raise NotImplementedError

    @property
    def device(self) -> Device:
        """Where batches arrive: "cpu", a name such as "cuda:0", a list of them, or a sharding."""
        return self._get_placement().device

    @property
    def framework(self) -> str | None:
        """What arrays arrive as. None until the first batch has decided it."""
        return self._get_placement().framework

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *_exception: object) -> None:
        self.close()

    def __bool__(self) -> bool:
        return True
