"""Makes tensors, and finds those that share memory."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import torch

from .._core import Storage

Key = TypeVar("Key")

DTYPES = {
    getattr(torch, name): name
    for name in (
        *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
        *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
        *("complex64", "complex128"),
    )
}


def as_device(device: Any) -> torch.device:
    """A GPU gets its index."""
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def as_dtype(dtype: object) -> torch.dtype | None:
    if dtype is None or isinstance(dtype, torch.dtype):
        return dtype
    return getattr(torch, Storage(0, dtype).dtype)


def is_plain(tensor: object) -> bool:
    """Whether it is elements in memory that Tonnage can reach and convert, and nothing more."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and isinstance(tensor, torch.Tensor)
        and tensor.layout == torch.strided
        and tensor.dtype in DTYPES
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_nested or tensor.is_conj() or tensor.is_neg())
    )


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """On a GPU the memory is PyTorch's own. On the host it is ours, whose pages fill faster."""
    if device.type != "cpu" or 0 in shape:
        return torch.empty(size=shape, dtype=dtype, device=device)
    return torch.from_dlpack(Storage(math.prod(shape), DTYPES[dtype])).view(shape).detach()


def reach(tensor: torch.Tensor) -> int:
    """The elements from its first to its last, with any gaps."""
    if tensor.is_contiguous():
        return int(tensor.numel())
    return 1 + sum(
        (size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )


def is_dense(tensor: torch.Tensor) -> bool:
    if tensor.is_contiguous():
        return True
    return bool(tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous())


def _end(tensor: torch.Tensor) -> int:
    return int(tensor.data_ptr() + reach(tensor) * tensor.element_size())


def overlapping(tensors: Mapping[Key, torch.Tensor]) -> list[list[Key]]:
    """Puts each tensor in one group, with those whose ranges of addresses meet its own.

    The tensors are plain, and not empty.
    """
    groups: list[list[Key]] = []
    placed = [(x.get_device(), x.data_ptr(), _end(x), key) for key, x in tensors.items()]
    last_device, last_end = None, 0
    for device, begin, end, key in sorted(placed, key=lambda each: each[:2]):
        if device != last_device or begin >= last_end:
            groups.append([])
            last_device, last_end = device, end
        groups[-1].append(key)
        last_end = max(last_end, end)
    return groups


def aliases(tensors: Mapping[str, torch.Tensor], preferred: Any = ()) -> dict[str, str]:
    """Maps each name that needn't be stored to the name of a tensor that holds all its memory."""
    found = {}
    for group in overlapping({n: x for n, x in tensors.items() if is_plain(x) and x.numel()}):
        if len(group) > 1:
            begin, end = tensors[group[0]].data_ptr(), max(_end(tensors[name]) for name in group)
            whole = [
                name
                for name in group
                if is_dense(x := tensors[name]) and (x.data_ptr(), _end(x)) == (begin, end)
            ]
            if whole:
                kept = min(whole, key=lambda name: (name not in preferred, name))
                found.update({name: kept for name in group if name != kept})
    return found
