"""Tonnage's pool as CuPy's allocator."""

from typing import Any

import cupy

from . import _core

__all__ = ["use_allocator"]


def _allocate(nbytes: int) -> Any:
    theirs = cupy.cuda.get_current_stream()
    storage = _core.Storage(nbytes, "uint8", "cuda", stream=_core._kept_stream(theirs.ptr, theirs))
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), nbytes, storage, storage.get_device())
    return cupy.cuda.MemoryPointer(memory, 0)


def use_allocator() -> None:
    """Makes CuPy take GPU memory from Tonnage's pool from now on."""
    cupy.cuda.set_allocator(_allocate)
