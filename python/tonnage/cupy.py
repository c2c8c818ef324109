"""Tonnage's pool as CuPy's allocator."""

import functools
import gc
from typing import Any

import cupy

from . import _core

__all__ = ["use_allocator"]


class OutOfMemoryError(_core.OutOfMemoryError, cupy.cuda.memory.OutOfMemoryError):
    """CuPy falls back to slower ways after an error of its own class."""

    def __init__(self, message: str) -> None:
        MemoryError.__init__(self, message)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args


_open_to_other_gpus = functools.cache(_core._open_to_tenants_gpus)


def _allocate(nbytes: int) -> Any:
    theirs = cupy.cuda.get_current_stream()
    stream = _core._kept_stream(theirs.ptr, theirs)
    _open_to_other_gpus(cupy.cuda.runtime.getDevice())
    try:
        storage = _core.Storage(nbytes, "uint8", "cuda", stream=stream)
    except _core.OutOfMemoryError:
        gc.collect()  # Arrays in cycles may hold what is missing.
        try:
            storage = _core.Storage(nbytes, "uint8", "cuda", stream=stream)
        except _core.OutOfMemoryError as error:
            raise OutOfMemoryError(str(error)) from None
    memory = cupy.cuda.UnownedMemory(storage.data_ptr(), nbytes, storage, storage.get_device())
    return cupy.cuda.MemoryPointer(memory, 0)


def use_allocator() -> None:
    """Makes CuPy take GPU memory from Tonnage's pool from now on."""
    cupy.cuda.set_allocator(_allocate)
