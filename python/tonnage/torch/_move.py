"""Moves and converts tensors, modules and state dicts."""

import copy
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch

from .._core import copy_many
from ._tensors import DTYPES, as_device, as_dtype, empty, is_dense, is_plain, overlapping, reach

Movable = TypeVar("Movable")
Target = tuple[torch.device, torch.dtype]

_REACHED = ("cpu", "cuda")


def _moved_together(
    tensors: list[torch.Tensor], target: Target
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """A destination and a source to copy, and the tensors as views of that destination.

    Several tensors overlap, are in the order of their addresses, and have one dtype and storage.
    """
    device, dtype = target
    first = tensors[0]
    if len(tensors) == 1 and (first.is_contiguous() or not is_dense(first)):
        dst = empty(first.shape, dtype, device)
        return dst, first, [dst]
    offsets = [each.storage_offset() - first.storage_offset() for each in tensors]
    size = max(at + reach(each) for at, each in zip(offsets, tensors, strict=True))
    dst = empty([size], dtype, device)
    views = [
        dst.as_strided(each.shape, each.stride(), at).detach()
        for at, each in zip(offsets, tensors, strict=True)
    ]
    return dst, first.detach().as_strided([size], [1]), views


def _sharing_memory(tensors: Mapping[int, torch.Tensor]) -> Iterator[list[int]]:
    for group in overlapping(tensors):
        kinds: dict[object, list[int]] = {}
        for key in group:
            x = tensors[key]
            kind = (x.dtype, x.untyped_storage().data_ptr()) if len(group) > 1 else None
            kinds.setdefault(kind, []).append(key)
        yield from kinds.values()


def _move_all(jobs: Iterable[tuple[torch.Tensor, Target]]) -> dict[int, torch.Tensor]:
    """By `id`, each tensor on its target, without autograd. Shared memory stays shared."""
    moved: dict[int, torch.Tensor] = {}
    ours: dict[int, torch.Tensor] = {}
    targets: dict[int, Target] = {}
    for tensor, target in jobs:
        device, dtype = targets[id(tensor)] = target
        if (tensor.device, tensor.dtype) == target:
            moved[id(tensor)] = tensor
        elif is_plain(tensor) and tensor.numel() and dtype in DTYPES and device.type in _REACHED:
            ours[id(tensor)] = tensor
        elif id(tensor) not in moved:
            moved[id(tensor)] = tensor.detach().to(device, dtype)
    dsts, srcs = [], []
    for keys in _sharing_memory(ours):
        dst, src, views = _moved_together([ours[key] for key in keys], targets[keys[0]])
        dsts.append(dst)
        srcs.append(src)
        moved.update(zip(keys, views, strict=True))
    # Within one GPU the work is queued, as PyTorch's is.
    devices = {each.device for each in dsts + srcs}
    is_queued = len(devices) == 1 and dsts[0].is_cuda
    copy_many(dsts, srcs, torch.cuda.current_stream(dsts[0].device) if is_queued else None)
    return moved


class _Move(torch.autograd.Function):
    """Puts a move that is already done into the autograd graph."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, moved: list[torch.Tensor]) -> torch.Tensor:
        context.origin = source.device, source.dtype
        return moved[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return to(gradient, *context.origin), None


def _tracked(source: torch.Tensor, moved: torch.Tensor) -> torch.Tensor:
    return _Move.apply(source, [moved]) if source.requires_grad and moved is not source else moved


def _weight_target(
    x: torch.Tensor, device: torch.device | None, dtype: torch.dtype | None
) -> Target:
    """Integers keep their dtype, and complex numbers don't become real."""
    converts = dtype is not None and (
        x.is_floating_point() or (x.is_complex() and dtype.is_complex)
    )
    return device or x.device, dtype if dtype is not None and converts else x.dtype


def _move_module(
    module: torch.nn.Module, device: torch.device | None, dtype: torch.dtype | None
) -> None:
    parameters = list(module.parameters())
    gradients = [each.grad for each in parameters if each.grad is not None]
    tensors = [*parameters, *gradients, *module.buffers()]
    moved = _move_all((each, _weight_target(each, device, dtype)) for each in tensors)

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        # A module may also hold tensors that it doesn't list.
        if id(tensor) in moved:
            return moved[id(tensor)]
        return tensor.to(*_weight_target(tensor, device, dtype))

    module._apply(replace)


def _move_mapping(
    mapping: Mapping[Any, Any], device: torch.device | None, dtype: torch.dtype | None
) -> Mapping[Any, Any]:
    tensors = {id(each): each for each in mapping.values() if isinstance(each, torch.Tensor)}
    moved = _move_all((each, _weight_target(each, device, dtype)) for each in tensors.values())
    results = {key: _tracked(each, moved[key]) for key, each in tensors.items()}
    # A copy keeps the class, and a state dict's record of its modules' versions.
    result = copy.copy(mapping) if isinstance(mapping, dict) else dict(mapping)
    for name, value in mapping.items():
        if isinstance(value, Mapping):
            result[name] = _move_mapping(value, device, dtype)
        elif id(value) in results:
            result[name] = results[id(value)]
    return result


def to(x: Movable, device: Any = None, dtype: Any = None) -> Movable:
    """A tensor, a module or a state dict on `device` and in `dtype`, as its own `to` would give it.

    A module changes in place: it keeps its Parameter objects, their `requires_grad` and their
    gradients. In a module or a state dict only floats take `dtype`, and tied weights stay tied.
    All new tensors are made before any old one is freed.
    """
    if isinstance(device, torch.dtype) and dtype is None:
        device, dtype = None, device
    device = None if device is None else as_device(device)
    dtype = as_dtype(dtype)
    result: Any = x
    if isinstance(x, torch.Tensor):
        target = device or x.device, dtype or x.dtype
        result = _tracked(x, _move_all([(x, target)])[id(x)])
    elif not isinstance(x, torch.nn.Module | Mapping):
        raise TypeError(f"to takes a tensor, a module or a state dict, not {type(x).__name__}")
    elif dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"weights convert to a float or complex dtype, and {dtype} is neither")
    elif isinstance(x, Mapping):
        result = _move_mapping(x, device, dtype)
    else:
        _move_module(x, device, dtype)
    return cast(Movable, result)
