"""Keeps the memory that PyTorch shares among all models out of regions.

PyTorch makes three such things at their first use, and keeps them for the process: cuBLAS's and
cuBLASLt's workspaces, for each thread and stream; a generator's state for graphs; and cuDNN's state
for the dropout in RNNs. If one of them slept with a region, another model's pass would fault.

A region takes only the tensors of the thread that entered it, on one stream. So the workspaces of
other streams, and of autograd's threads, never lie in it.
"""

import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

Outside = Callable[[], AbstractContextManager[list[torch.cuda.Stream]]]
"""Leaves the thread's regions for a while, and gives their streams."""


@functools.cache
def _keep_random_state(device: int) -> object:
    """A generator makes tensors for its first graph, which later graphs use. This is that graph."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device), torch.inference_mode(False):
        graph.register_generator_state(torch.cuda.default_generators[device])
    return graph


def make(stream: torch.cuda.Stream) -> None:
    """Makes what can be made ahead, for this thread, which must be outside its regions."""
    _keep_random_state(stream.device.index)
    with torch.cuda.stream(stream):
        for dtype in torch.float32, torch.float16:
            x = torch.ones(16, 16, dtype=dtype, device=stream.device)
            torch.addmm(x[0], x @ x, x)  # The product takes cuBLAS, and the sum cuBLASLt.


def _remake_when_cleared(outside: Outside) -> None:
    """torch.compile frees all of cuBLAS's workspaces whenever it records a graph."""
    clear = torch._C._cuda_clearCublasWorkspaces

    def clear_and_remake() -> None:
        clear()
        with outside() as streams:
            if streams and not torch.cuda.is_current_stream_capturing():
                for stream in streams:
                    make(stream)

    torch._C._cuda_clearCublasWorkspaces = clear_and_remake


def _divert_dropout_state(outside: Outside) -> torch.library.Library:
    """This state can't be made ahead: that would draw a random number, and each seed renews it."""
    operator = torch.ops.aten._cudnn_init_dropout_state.default

    def make_outside(*args: Any, **kwargs: Any) -> Any:
        on_gpu = torch._C.DispatchKeySet(torch._C.DispatchKey.CUDA)
        with outside():
            return operator.redispatch(on_gpu, *args, **kwargs)

    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        library.impl(operator, make_outside, "BackendSelect")
    return library


@functools.cache
def keep_outside(outside: Outside) -> object:
    """Covers what PyTorch makes after a region is entered. The cache keeps the hook alive."""
    _remake_when_cleared(outside)
    return _divert_dropout_state(outside)
