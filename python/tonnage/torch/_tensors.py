"""Tells which tensors Tonnage can handle, and which share memory."""

import weakref
from collections.abc import Container, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar

import torch

from .. import _core
from .._encodings import ENCODINGS

Key = TypeVar("Key")

DTYPES = {getattr(torch, name): name for name, row in ENCODINGS.items() if row.is_plain}

PLAIN = torch.Tensor, torch.nn.Parameter
"""The classes that add nothing to their elements."""

_WIDER_THAN_FLOAT32 = {
    *(torch.int32, torch.uint32, torch.int64, torch.uint64, torch.float64, torch.complex128)
}


def as_device(device: Any) -> torch.device:
    """A GPU gets its index."""
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type == "cuda" and chosen.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu") if chosen.type == "cpu" else chosen


def converts_alike(src: torch.dtype, dst: torch.dtype) -> bool:
    """Whether Tonnage's conversion gives what PyTorch's does."""
    if src == dst or dst.is_complex or dst == torch.bool:
        return True
    if src.is_complex:  # PyTorch warns that the imaginary part is lost.
        return False
    if dst.is_floating_point:  # PyTorch rounds twice, by way of float32.
        return dst.itemsize >= 4 or src not in _WIDER_THAN_FLOAT32
    return not src.is_floating_point  # PyTorch doesn't saturate.


def _has_strides(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested and torch._C._has_storage(tensor)


def is_strided(tensor: object) -> bool:
    """Whether it is a storage seen through a shape and strides, on whatever device."""
    return (
        isinstance(tensor, torch.Tensor)
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and not torch.nn.parameter.is_lazy(tensor)
        and _has_strides(tensor)
    )


def is_plain(tensor: Any) -> bool:
    """Whether it is elements in memory that Tonnage can reach and convert, and nothing more."""
    return (
        type(tensor) in PLAIN
        and _has_strides(tensor)
        and tensor.dtype in DTYPES
        and (tensor.is_cuda or tensor.is_cpu)
        and not (tensor.is_conj() or tensor.is_neg() or any(getattr(tensor, "names", ())))
    )


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements lie without gaps or repeats, in any order of the axes."""
    if tensor.is_contiguous():
        return True
    return bool(tensor.permute(sorted(range(tensor.ndim), key=tensor.stride)[::-1]).is_contiguous())


class Extent(NamedTuple):
    """The addresses from a tensor's first byte up to its last, with any gaps."""

    space: tuple[str, int]
    """Its device. On `meta`, each storage has addresses of its own."""
    begin: int
    end: int

    def covers(self, other: "Extent") -> bool:
        return self.space == other.space and self.begin <= other.begin and other.end <= self.end


def extent(tensor: torch.Tensor) -> Extent:
    size = tensor.nbytes
    if not tensor.is_contiguous():
        axes = zip(tensor.shape, tensor.stride(), strict=True)
        size = (1 + sum((length - 1) * stride for length, stride in axes)) * tensor.itemsize
    if tensor.is_meta:
        index, begin = tensor.untyped_storage()._cdata, tensor.storage_offset() * tensor.itemsize
    else:
        index, begin = tensor.get_device(), tensor.data_ptr()
    return Extent((tensor.device.type, index), begin, begin + size)


def overlapping(tensors: Mapping[Key, torch.Tensor]) -> list[list[Key]]:
    """Puts each tensor in one group, with those whose extents meet its own, in order of address.

    The tensors are strided, and not empty.
    """
    groups: list[list[Key]] = []
    extents = {key: extent(tensor) for key, tensor in tensors.items()}
    last_space, last_end = None, 0
    for key, (space, begin, end) in sorted(extents.items(), key=lambda each: each[1]):
        if space != last_space or begin >= last_end:
            groups.append([])
            last_space, last_end = space, end
        groups[-1].append(key)
        last_end = max(last_end, end)
    return groups


def apart(tensors: Mapping[Key, torch.Tensor]) -> set[Key]:
    """Plain tensors that one batch can write: of those whose extents meet, only the first."""
    plain = {key: x for key, x in tensors.items() if is_plain(x) and x.numel()}
    return {group[0] for group in overlapping(plain)}


def aliases(tensors: Mapping[str, Any], preferred: Container[str] = ()) -> dict[str, str]:
    """Maps each name that needn't be stored to the name of a tensor that holds all its memory."""
    found = {}
    for group in overlapping({n: x for n, x in tensors.items() if is_strided(x) and x.numel()}):
        if len(group) > 1:
            extents = {name: extent(tensors[name]) for name in group}
            span = extents[group[0]]._replace(end=max(each.end for each in extents.values()))
            if whole := [n for n in group if extents[n] == span and is_dense(tensors[n])]:
                kept = min(whole, key=lambda name: (name not in preferred, name))
                found.update({name: kept for name in sorted(group) if name != kept})
    return found


def use_huge_pages(fresh: Iterable[torch.Tensor]) -> None:
    """Takes all the new dense tensors of a call at once, so that neighbours share pages."""
    if blocks := [(x.data_ptr(), x.nbytes) for x in fresh if x.is_cpu]:
        _core._use_huge_pages(blocks)


def give_back_when_dropped(loaded: Iterable[torch.Tensor]) -> None:
    """Makes malloc return its free pages as these tensors die, as a mapped file's would go."""
    for x in loaded:
        if x.is_cpu and x.nbytes >= 64 << 10:  # A smaller one isn't worth a finalizer.
            weakref.finalize(x.untyped_storage(), _core._count_freed_bytes, x.nbytes).atexit = False
