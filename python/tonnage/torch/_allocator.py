"""Tonnage's pool as PyTorch's allocator."""

import ctypes
import functools
from typing import Any

import torch

from .. import _core
from .._warnings import warn
from ._compile import CompileError, compiled

_hooks = ctypes.CDLL(_core.__file__)
_hooks.tonnage_torch_is_asleep.restype = ctypes.c_bool


def pluggable(allocate: str) -> Any:
    return torch.cuda.memory.CUDAPluggableAllocator(_core.__file__, allocate, "tonnage_torch_free")


def _use_plain_allocator() -> None:
    def address(name: str) -> int | None:
        return ctypes.cast(_hooks[name], ctypes.c_void_p).value

    allocator = pluggable("tonnage_torch_allocate")
    allocator.allocator().set_record_stream_fn(address("tonnage_torch_record_stream"))
    allocator.allocator().set_reset_fn(address("tonnage_torch_empty_cache"))
    torch.cuda.memory.change_current_allocator(allocator)


@functools.cache
def use_allocator() -> None:
    """Makes PyTorch take GPU memory from Tonnage's pool. Call it before PyTorch starts CUDA.

    The first call for each release of PyTorch compiles a small adapter, which takes some seconds.
    Without a C++ compiler it warns, and PyTorch then turns off what the warning names.
    """
    if not torch.backends.cuda.is_built():
        raise RuntimeError("this build of PyTorch has no CUDA, so it has no allocator to replace")
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "PyTorch has started CUDA with its own allocator; call use_allocator() before the "
            "first use of a GPU"
        )
    try:
        adapter = compiled("_allocator.cpp", "-lc10_cuda", "-ltorch_cuda")
    except CompileError as error:
        warn(
            f"the adapter for PyTorch's allocator can't be built: {error}. Tonnage's pool works "
            "without it, but PyTorch then has no memory statistics (from_pretrained with a "
            "device_map needs them), torch.OutOfMemoryError, cudnn.benchmark, memory fraction, "
            "pools that graphs share, or CUDA graphs in torch.compile"
        )
        _use_plain_allocator()
    else:
        _hooks.tonnage_torch_hooks.restype = ctypes.c_void_p
        adapter.tonnage_install(ctypes.c_void_p(_hooks.tonnage_torch_hooks()))


def is_asleep(address: int) -> bool:
    """Whether the address lies in a region that is asleep."""
    return bool(_hooks.tonnage_torch_is_asleep(ctypes.c_void_p(address)))


def is_in_use() -> bool:
    return use_allocator.cache_info().currsize != 0
