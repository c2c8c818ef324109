"""Figures of the memory pools and of regions."""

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


# Unlike the core's functions, this can be pickled, so a pool of processes can be asked to call it.
def memory_usage(device: object) -> MemoryUsage:
    """The figures of a device's pool. Shared, mapped and other libraries' memory isn't in it."""
    return _core._pool_usage(device)
