"""Figures of the memory pools, and regions."""

import dataclasses

from . import _core


@dataclasses.dataclass(frozen=True)
class MemoryUsage:
    """What a device's pool holds."""

    live_bytes: int
    """In storages, and in freed ones that a graph or other streams still use."""
    reserved_bytes: int
    """Taken from the system, in use or not."""
    peak_reserved_bytes: int
    maps: int
    """The times that it took memory from the system."""
    unmaps: int
    """The times that it gave some back."""


def memory_usage(device: object) -> MemoryUsage:
    """The figures of a device's pool. Shared, mapped and other libraries' memory isn't in it."""
    return MemoryUsage(*_core._pool_usage(device))


class Region:
    """GPU memory that can be given back for a while, and returns at the same addresses.

    Within `with region:`, the thread's new arrays on that GPU lie in it. While it sleeps, Tonnage's
    calls refuse them with a RuntimeError, or a resize or a share with a BufferError. Other code
    must not touch them.
    """

    def __init__(self, device: object = "cuda") -> None:
        self._region = _core._Region(device)

    def __enter__(self) -> "Region":
        self._region.enter()
        return self

    def __exit__(self, *_: object) -> None:
        self._region.leave()

    @property
    def device(self) -> str:
        """Such as "cuda:0"."""
        return self._region.device()

    @property
    def is_asleep(self) -> bool:
        """Whether it has slept, and not been woken since."""
        return self._region.is_asleep()

    def memory_usage(self) -> MemoryUsage:
        """Its figures, which `tonnage.memory_usage` leaves out. Asleep, it reserves nothing."""
        return MemoryUsage(*self._region.usage())

    def sleep(self, keep: bool = True) -> None:
        """Waits for the GPU's work, and releases the region's memory.

        With `keep`, the contents go to the host. Without, they are arbitrary after `wake`. After an
        OutOfMemoryError nothing has changed, and the call can be tried again.
        """
        self._region.sleep(bool(keep))

    def wake(self) -> None:
        """Brings the memory back, and frees the host's copy.

        After an OutOfMemoryError nothing has changed, and the call can be tried again.
        """
        self._region.wake()

    def __repr__(self) -> str:
        return f"<tonnage.Region on {self.device}, {'asleep' if self.is_asleep else 'awake'}>"
