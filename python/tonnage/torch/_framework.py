"""Makes the tensors that a load fills."""

import contextlib
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import torch

from .._core import Array
from .._encodings import ENCODINGS
from .._errors import also, raising_also, safetensor_error
from .._files import Row
from .._frameworks import Framework
from ._tensors import DTYPES, as_device, give_back_when_dropped, use_huge_pages

# The encodings that Tonnage only carries and PyTorch has a dtype for, by that dtype's name.
CARRIED = {x.torch_name: x for x in ENCODINGS.values() if x.torch_name and not x.is_plain}

_BY_NAME = {name: dtype for dtype, name in DTYPES.items()}


def decoding_advice(carried: str, way_out: str = "give dequantize=True") -> str:
    """`way_out`, unless decoding can't help a tensor of that encoding."""
    if ENCODINGS[carried].has_codec or ENCODINGS[carried].torch_name:
        return way_out
    return "Tonnage can't decode it, but tonnage.load gives its bytes"


def carried_dtype(tensor: str, carried: str) -> torch.dtype:
    name = ENCODINGS[carried].torch_name
    if not hasattr(torch, name):
        fault = f"tensor {tensor!r} holds {carried}, which this PyTorch has no dtype for"
        advice = "tonnage.load gives its bytes" if name else decoding_advice(carried)
        raise also(TypeError(f"{fault}; {advice}"), safetensor_error())
    return getattr(torch, name)


def checked_device(device: Any) -> torch.device:
    with raising_also(safetensor_error(), ValueError, TypeError, RuntimeError):
        if not isinstance(device, int):
            device = torch.device("cpu" if device is None else device)
    with raising_also(RuntimeError, AssertionError):  # As a PyTorch without CUDA raises.
        if isinstance(device, int) or device.type == "cuda":
            torch.cuda.init()
    return as_device(device)


def _shared_blocks(shapes: list[tuple[int, ...]], dtypes: list[torch.dtype]) -> dict[int, int]:
    """The sizes of blocks to put into PyTorch's cache, by the first tensor that each is for.

    PyTorch cuts the tensors from such a block, where it would ask the driver for every few of them.
    It gives a block back only whole, so none is large. Tensors of up to 1 MiB never come from one.
    """
    groups: list[tuple[int, list[int]]] = []
    room = 0
    for at, (shape, dtype) in enumerate(zip(shapes, dtypes, strict=True)):
        if (size := -(-math.prod(shape) * dtype.itemsize // 512) * 512) > 1 << 20:
            if size > room:
                groups.append((at, []))
                room = 256 << 20
            groups[-1][1].append(size)
            room -= size
    return {first: sum(sizes) for first, sizes in groups if len(sizes) > 1}


class PyTorch(Framework):
    """Tensors for a device that Tonnage can't reach go by way of the host."""

    def __init__(self, device: Any) -> None:
        self._asked = checked_device(device)
        self._is_gpu = self._asked.type == "cuda"
        self.device = self._asked if self._is_gpu else torch.device("cpu")
        self._moves_on = self._asked != self.device

    def make(self, shapes: list[tuple[int, ...]], dtypes: list[str]) -> list[Any]:
        kinds = [_BY_NAME[dtype] for dtype in dtypes]
        blocks = _shared_blocks(shapes, kinds) if self._is_gpu and len(shapes) > 1 else {}
        made, device = [], self.device
        for at, (shape, kind) in enumerate(zip(shapes, kinds, strict=True)):
            if at in blocks:
                with contextlib.suppress(torch.OutOfMemoryError):  # The tensors may fit apart.
                    torch.empty(blocks[at], dtype=torch.uint8, device=device)
            made.append(torch.empty(shape, dtype=kind, device=device))
        if not self._is_gpu:
            give_back_when_dropped(made)
        return made

    def empty(self, shapes: list[tuple[int, ...]], dtypes: list[str]) -> list[Any]:
        use_huge_pages(made := self.make(shapes, dtypes))
        return made

    def maker(self, dtype: str) -> Callable[[tuple[int, ...]], Any] | None:
        if self._moves_on:
            return None
        return functools.partial(torch.empty, dtype=_BY_NAME[dtype], device=self.device)

    def address(self, array: Any) -> int:
        return int(array.data_ptr())

    def share(self, array: Array) -> Any:
        flat = torch.frombuffer(array.storage.view("uint8"), dtype=_BY_NAME[array.dtype])
        return flat.view(array.shape).detach()

    def finished(self, array: Any, row: Row) -> Any:
        if encoded := row[4]:
            array = array.view(carried_dtype(row[0], encoded[0]))
        return array.to(self._asked) if self._moves_on else array

    def stream(self) -> object:
        return torch.cuda.current_stream(self.device) if self._is_gpu else None

    def context(self) -> Hashable:
        stream = self._is_gpu and torch._C._cuda_getCurrentRawStream(self.device.index)
        return stream, torch.is_inference_mode_enabled()
