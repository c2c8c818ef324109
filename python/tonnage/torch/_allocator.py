"""Tonnage's pool as PyTorch's allocator."""

import ctypes
import functools

import torch

from .. import _core


@functools.cache
def use_allocator() -> None:
    """Makes PyTorch take GPU memory from Tonnage's pool. Call it before PyTorch starts CUDA.

    PyTorch then turns off its memory statistics and snapshots, `cudnn.benchmark`, the sending of
    GPU tensors to other processes, and `torch.compile`'s CUDA graphs. Running out of memory is a
    plain RuntimeError.
    """
    if not torch.backends.cuda.is_built():
        raise RuntimeError("this build of PyTorch has no CUDA, so it has no allocator to replace")
    if torch.cuda.is_initialized():
        raise RuntimeError(
            "PyTorch has started CUDA with its own allocator; call use_allocator() before the "
            "first use of a GPU"
        )
    hooks = ctypes.CDLL(_core.__file__)

    def address(name: str) -> int | None:
        return ctypes.cast(hooks[name], ctypes.c_void_p).value

    allocator = torch.cuda.memory.CUDAPluggableAllocator(
        _core.__file__, "tonnage_torch_allocate", "tonnage_torch_free"
    )
    allocator.allocator().set_record_stream_fn(address("tonnage_torch_record_stream"))
    allocator.allocator().set_reset_fn(address("tonnage_torch_empty_cache"))
    torch.cuda.memory.change_current_allocator(allocator)
