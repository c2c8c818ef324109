"""The drop-in for the `to` of tensors, modules and batches."""

from typing import Any, TypeVar, cast

import torch

from .._core import Storage
from ._containers import leaves, moves_itself, parts_of, rebuilt
from ._modules import move_module
from ._move import Target, are_few, is_eager, may_differ, move, move_all
from ._tensors import PLAIN

Movable = TypeVar("Movable")
Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def _torch_dtype(given: Any) -> Any:
    """Turns a name, or NumPy's dtype, into PyTorch's. Whatever is no dtype stays as it is."""
    if given is None or isinstance(given, torch.dtype | bool):
        return given
    try:
        return getattr(torch, Storage(0, given).dtype)
    except (TypeError, ValueError):
        return given


def checked_dtype(dtype: object, kinds: str = "a dtype") -> torch.dtype:
    """Takes PyTorch's names and Tonnage's. "float" is PyTorch's, not NumPy's."""
    named = getattr(torch, dtype, None) if isinstance(dtype, str) else None
    known = named if isinstance(named, torch.dtype) else _torch_dtype(dtype)
    if not isinstance(known, torch.dtype):
        raise ValueError(f'dtype is {kinds} or a name such as "bf16", not {dtype!r}')
    return known


def _parsed(args: Args, kwargs: Kwargs) -> Target:
    """PyTorch's parser takes all but `copy`, which by position follows `non_blocking`."""
    kwargs = dict(kwargs)
    copy = kwargs.pop("copy", False)
    if len(args) > 2 and all(isinstance(each, bool) for each in args[-2:]):
        args, copy = args[:-1], args[-1]
    device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
    return Target(device, dtype, non_blocking, memory_format, copy)


def _move_tensor(x: torch.Tensor, args: Args, kwargs: Kwargs) -> torch.Tensor:
    if type(x) not in PLAIN or not is_eager():
        return x.to(*args, **kwargs)
    target = _parsed(args, kwargs)
    is_quick = are_few([x]) and not may_differ(x, target)
    return x.to(*args, **kwargs) if is_quick else move(x, target)


def _move_object(x: Any, args: Args, kwargs: Kwargs) -> Any:
    if isinstance(x, torch.nn.Module):
        return move_module(x, args, kwargs)
    return x.to(*args, **kwargs)


def _takes_dtype(x: torch.Tensor, dtype: torch.dtype | None) -> bool:
    """A tensor with no axes is a count or a scale: step 301 of an optimizer is 300 in bfloat16."""
    if dtype is None or not x.ndim:
        return False
    return bool(x.is_floating_point() or (x.is_complex() and dtype.is_complex))


def _move_container(container: Any, args: Args, kwargs: Kwargs) -> Any:
    target = _parsed(args, kwargs)
    if (dtype := target.dtype) is not None and not (dtype.is_floating_point or dtype.is_complex):
        raise TypeError(f"weights convert to a float or complex dtype, and {dtype} is neither")
    tensors = [each for each in leaves(container) if isinstance(each, torch.Tensor)]
    moved = move_all((x, target.for_weight(x, _takes_dtype(x, dtype))) for x in tensors)

    def change(leaf: Any) -> Any:
        if id(leaf) in moved:
            return moved[id(leaf)]
        if isinstance(leaf, torch.Tensor):  # Some mappings make a new tensor at each look-up.
            return move(leaf, target.for_weight(leaf, _takes_dtype(leaf, dtype)))
        return _move_object(leaf, args, kwargs)

    return rebuilt(container, change)


def to(x: Movable, *args: Any, **kwargs: Any) -> Movable:
    """Gives what `x.to(*args, **kwargs)` does, and takes containers and the names of dtypes too.

    A module changes in place, by way of its own `to`. A container, such as a state dict or a batch,
    comes back as a copy of the same class, in which only floats that have axes take the dtype.
    Tied weights stay tied, and all new tensors are made before any old one is freed.
    """
    if len(args) > 1:
        args = args[0], _torch_dtype(args[1]), *args[2:]
    if "dtype" in kwargs:
        kwargs["dtype"] = _torch_dtype(kwargs["dtype"])
    if isinstance(x, torch.Tensor):
        result = _move_tensor(x, args, kwargs)
    elif moves_itself(x):
        result = _move_object(x, args, kwargs)
    elif parts_of(x) is not None:
        result = _move_container(x, args, kwargs)
    else:
        raise TypeError(f"to takes a tensor, a module or a container, not {type(x).__name__}")
    return cast(Movable, result)
