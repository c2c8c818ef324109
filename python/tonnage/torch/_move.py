"""Moves and converts tensors, modules and state dicts."""

import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeVar, cast

import torch

from .. import _core
from ._tensors import DTYPES, as_device, as_dtype, empty, is_plain, overlapping, reach

Movable = TypeVar("Movable")
Target = tuple[torch.device, torch.dtype]

_REACHED = ("cpu", "cuda")
_SMALL_BYTES = 4 << 20  # Up to here, PyTorch makes a plain move as fast as we do.


def _moved_together(
    tensors: list[torch.Tensor], target: Target
) -> tuple[torch.Tensor, torch.Tensor, list[torch.Tensor]]:
    """A destination and a source to copy, and the tensors as views of that destination.

    Several tensors overlap, are in the order of their addresses, and have one dtype and storage.
    """
    device, dtype = target
    first = tensors[0]
    if len(tensors) == 1 and first.is_contiguous():
        dst = empty(first.shape, dtype, device)
        return dst, first, [dst]
    if len(tensors) == 1:
        strides = torch.empty_like(first, device="meta").stride()
        dst = empty([first.numel()], dtype, device).as_strided(first.shape, strides).detach()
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


def _is_eager() -> bool:
    """False under the transforms that must see every operation."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch.autograd.forward_ad._current_level >= 0
    )


def _move_all(jobs: Iterable[tuple[torch.Tensor, Target]]) -> dict[int, torch.Tensor]:
    """By `id`, each tensor on its target. Shared memory stays shared."""
    moved: dict[int, torch.Tensor] = {}
    ours: dict[int, torch.Tensor] = {}
    targets: dict[int, Target] = {}
    is_eager = _is_eager()
    for tensor, target in jobs:
        device, dtype = targets[id(tensor)] = target
        is_reached = dtype in DTYPES and device.type in _REACHED
        if (tensor.device, tensor.dtype) == target:
            moved[id(tensor)] = tensor
        elif is_eager and is_reached and is_plain(tensor) and tensor.numel():
            ours[id(tensor)] = tensor
        elif id(tensor) not in moved:
            moved[id(tensor)] = tensor.to(device, dtype)
    dsts, srcs = [], []
    for keys in _sharing_memory(ours):
        dst, src, views = _moved_together([ours[key] for key in keys], targets[keys[0]])
        dsts.append(dst)
        srcs.append(src)
        moved.update(zip(keys, views, strict=True))
    if len({each.device for each in dsts + srcs}) == 1 and dsts[0].is_cuda:
        # Queued as PyTorch's own work is, so that its allocator gets the sources back at once.
        _core._copy_many_unheld(dsts, srcs, torch.cuda.current_stream(dsts[0].device))
    else:
        _core.copy_many(dsts, srcs)
    moved.update({key: _tracked(source, moved[key]) for key, source in ours.items()})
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
    return (
        _Move.apply(source, [moved]) if source.requires_grad and torch.is_grad_enabled() else moved
    )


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
    with torch.no_grad():
        moved = _move_all((each, _weight_target(each, device, dtype)) for each in tensors)

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        # A module may also hold tensors that it doesn't list.
        if id(tensor) in moved:
            return moved[id(tensor)]
        return tensor.to(*_weight_target(tensor, device, dtype))

    module._apply(replace)


def _rebuilt(tree: Any, change: Callable[[torch.Tensor], object]) -> Any:
    """A copy of nested mappings, lists and tuples, with each tensor changed."""
    if isinstance(tree, torch.Tensor):
        return change(tree)
    if isinstance(tree, Mapping):
        # A copy keeps the class, and a state dict's record of its modules' versions.
        result = copy.copy(tree) if isinstance(tree, dict) else {}
        for name, value in tree.items():
            result[name] = _rebuilt(value, change)
        return result
    if type(tree) in (list, tuple):
        return type(tree)(_rebuilt(each, change) for each in tree)
    return tree


def _move_tree(tree: Any, device: torch.device | None, dtype: torch.dtype | None) -> Any:
    tensors: list[torch.Tensor] = []
    _rebuilt(tree, tensors.append)
    moved = _move_all((each, _weight_target(each, device, dtype)) for each in tensors)
    return _rebuilt(tree, lambda each: moved[id(each)])


def to(x: Movable, device: Any = None, dtype: Any = None, non_blocking: bool = False) -> Movable:
    """A tensor, a module or a state dict on `device` and in `dtype`, as its own `to` would give it.

    A module changes in place: it keeps its Parameter objects, their `requires_grad` and their
    gradients. In a module or a state dict only floats take `dtype`, and tied weights stay tied.
    All new tensors are made before any old one is freed. `non_blocking` changes nothing.
    """
    if isinstance(device, torch.dtype) and dtype is None:
        device, dtype = None, device
    device = None if device is None else as_device(device)
    dtype = as_dtype(dtype)
    result: Any = x
    if isinstance(x, torch.Tensor):
        target = device or x.device, dtype or x.dtype
        is_small = target[1] == x.dtype and x.numel() * x.element_size() <= _SMALL_BYTES
        result = x.to(target[0]) if is_small else _move_all([(x, target)])[id(x)]
    elif not isinstance(x, torch.nn.Module | Mapping):
        raise TypeError(f"to takes a tensor, a module or a state dict, not {type(x).__name__}")
    elif dtype is not None and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"weights convert to a float or complex dtype, and {dtype} is neither")
    elif isinstance(x, Mapping):
        result = _move_tree(x, device, dtype)
    else:
        _move_module(x, device, dtype)
    return cast(Movable, result)
