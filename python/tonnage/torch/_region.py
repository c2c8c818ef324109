"""Regions of PyTorch's tensors, which can sleep."""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .. import _core
from .._core import OutOfMemoryError
from .._errors import raising_also
from . import _allocator, _workspaces
from ._framework import checked_device
from ._sleepers import Sleepers

_SERIAL_LOADS = "HF_DEACTIVATE_ASYNC_LOAD"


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


@contextlib.contextmanager
def _loading_in_this_thread() -> Iterator[None]:
    """transformers would make a model's weights in threads that are in no region."""
    was_set = _SERIAL_LOADS in os.environ
    os.environ.setdefault(_SERIAL_LOADS, "1")
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop(_SERIAL_LOADS, None)


class _Routing(threading.local):
    """The GPU and the stream of each region that a thread is in, and its routes to them."""

    def __init__(self) -> None:
        self.entries: list[tuple[int, torch.cuda.Stream]] = []
        self._routes = contextlib.ExitStack()

    @contextlib.contextmanager
    def renewed(self) -> Iterator[None]:
        """A pool's cached blocks belong to one region, so each change of region gets new pools."""
        self._routes.close()
        try:
            yield
        finally:
            for device, stream in dict(self.entries).items():
                _core._choose_stream_for_regions(device, stream.cuda_stream)
                self._routes.callback(_core._choose_stream_for_regions, device, None)
                self._routes.enter_context(_loading_in_this_thread())
                if not _allocator.is_in_use():
                    self._routes.enter_context(_caching_segments(device))


_routing = _Routing()


@contextlib.contextmanager
def _outside_regions() -> Iterator[list[torch.cuda.Stream]]:
    """Gives the streams whose tensors would otherwise lie in this thread's regions."""
    with _routing.renewed():
        yield [stream for _, stream in _routing.entries]


def _refuse_capture(what: str) -> None:
    if torch.cuda.is_current_stream_capturing():
        raise RuntimeError(f"a region can't {what} while a CUDA graph is being captured")


class Region(_core.Region):
    """Within `with`, the new tensors of the thread and its current stream lie in it.

    `tonnage.Region` describes the rest.
    """

    def __init__(self, device: object = "cuda") -> None:
        super().__init__(device)
        self._sleepers = Sleepers(torch.device(self.device), _allocator.is_asleep)
        _workspaces.keep_outside(_outside_regions)

    def __enter__(self) -> "Region":
        _refuse_capture("be entered")
        index = torch.device(self.device).index
        stream = torch.cuda.current_stream(index)
        with _routing.renewed():
            _workspaces.make(stream)
            if not _allocator.is_in_use():
                torch.cuda.empty_cache()  # PyTorch can't do that within, when memory runs out.
            super().__enter__()
            _routing.entries.append((index, stream))
        return self

    def __exit__(self, *details: object) -> None:
        with _routing.renewed():
            super().__exit__(*details)
            _routing.entries.pop()

    def sleep(self, keep: bool = True) -> None:
        _refuse_capture("sleep")
        with _routing.renewed(), raising_also(torch.OutOfMemoryError, OutOfMemoryError):
            torch.cuda.empty_cache()
            with self._sleepers.locking():
                super().sleep(keep)

    def wake(self) -> None:
        _refuse_capture("wake")
        with _routing.renewed(), raising_also(torch.OutOfMemoryError, OutOfMemoryError):
            try:
                super().wake()
            except OutOfMemoryError:
                torch.cuda.empty_cache()
                super().wake()
            self._sleepers.unlock()


_named: dict[tuple[str, torch.device], Region] = {}


def region(name: str = "default", device: Any = "cuda") -> Region:
    """The region of that name on a GPU, which is made at the first call.

    Tensors that are made within `with region(name):` lie in it, under either allocator. Its `sleep`
    gives their memory back, and `wake` returns it at the same addresses, so tensors and captured
    graphs stay valid. In between, PyTorch's operations on those tensors raise RuntimeError, and a
    graph that uses them must not be replayed.
    """
    key = name, checked_device(device)
    return _named.get(key) or _named.setdefault(key, Region(key[1]))
