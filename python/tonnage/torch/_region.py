"""Regions of PyTorch's tensors, which can sleep."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .. import _memory
from .._core import OutOfMemoryError
from .._errors import raising_also
from . import _allocator
from ._framework import checked_device


@functools.cache
def _segments() -> Any:
    return _allocator.pluggable("tonnage_torch_allocate_segment").allocator()


@contextlib.contextmanager
def _caching_segments(device: int) -> Iterator[None]:
    """Makes PyTorch's own allocator take this thread's new segments from its current region.

    PyTorch gives a MemPool's cache back only once the pool is released, but aborts if a MemPool is
    destroyed during any capture or within another pool. So the pool is released by hand, and its
    small object is never destroyed.
    """
    with torch.cuda.device(device):
        pool = torch.cuda.MemPool(_segments())
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(pool))
    try:
        with torch.cuda.use_mem_pool(pool, device):
            yield
    finally:
        torch._C._cuda_releasePool(device, pool.id)


class _Routing(threading.local):
    """The GPUs of the regions that a thread is in, and its pools for them."""

    def __init__(self) -> None:
        self.devices: list[int] = []
        self._pools = contextlib.ExitStack()

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        """A pool's cached blocks belong to one region, so each change of region gets new pools."""
        self._pools.close()
        try:
            yield
        finally:
            if not _allocator.is_in_use():
                for device in set(self.devices):
                    self._pools.enter_context(_caching_segments(device))


_routing = _Routing()


def _refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a region can't {what} while a CUDA graph is being captured")


def _make_workspaces(device: int) -> None:
    """cuBLAS keeps these for the whole process, so they must not go to sleep with a region."""
    for dtype in torch.float32, torch.float16:
        x = torch.ones(16, 16, dtype=dtype, device=device)
        torch.addmm(x[0], x @ x, x)


class Region(_memory.Region):
    """Within `with`, the thread's new tensors on its GPU lie in it. See `tonnage.Region`."""

    def __enter__(self) -> "Region":
        _refuse_capture("be entered")
        index = torch.device(self.device).index
        with _routing.renewed():
            if index not in _routing.devices:
                _make_workspaces(index)
            if not _allocator.is_in_use():
                torch.cuda.empty_cache()  # PyTorch can't do that within, when memory runs out.
            super().__enter__()
            _routing.devices.append(index)
        return self

    def __exit__(self, *details: object) -> None:
        with _routing.renewed():
            super().__exit__(*details)
            _routing.devices.remove(torch.device(self.device).index)

    def sleep(self, keep: bool = True) -> None:
        _refuse_capture("sleep")
        with _routing.renewed(), raising_also(torch.OutOfMemoryError, OutOfMemoryError):
            torch.cuda.empty_cache()
            super().sleep(keep)

    def wake(self) -> None:
        _refuse_capture("wake")
        with _routing.renewed(), raising_also(torch.OutOfMemoryError, OutOfMemoryError):
            try:
                super().wake()
            except OutOfMemoryError:
                torch.cuda.empty_cache()
                super().wake()


_named: dict[tuple[str, torch.device], Region] = {}


def region(name: str = "default", device: Any = "cuda") -> Region:
    """The region of that name on a GPU, which is made at the first call.

    Tensors that are made within `with region(name):` lie in it, under either allocator. Its `sleep`
    gives their memory back, and `wake` returns it at the same addresses, so tensors and captured
    graphs stay valid. PyTorch's operations must not touch them in between.
    """
    key = name, checked_device(device)
    return _named.get(key) or _named.setdefault(key, Region(key[1]))
