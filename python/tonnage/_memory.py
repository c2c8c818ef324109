"""Figures of the memory pools and of regions."""

import dataclasses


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
