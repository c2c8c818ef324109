"""Makes a module's own `to` move its tensors as one batch.

Many models override `to`, to refuse a cast or to change its arguments, so theirs is the one that
runs. It ends in `Module.to`, which hands `_apply` a function that converts one tensor. For that one
call, `_apply` is shadowed on the instance: it moves all the tensors at once, and then lets PyTorch
put the results in place.
"""

import types
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._move import Target, move_all

Convert = Callable[[torch.Tensor], torch.Tensor]


def _target_of(convert: Convert) -> Target | None:
    """What `Module.to` has been asked for, if `convert` comes from it."""
    if getattr(convert, "__qualname__", None) != "Module.to.<locals>.convert":
        return None
    cells = (cell.cell_contents for cell in convert.__closure__ or ())
    asked = dict(zip(convert.__code__.co_freevars, cells, strict=True))
    names = "device", "dtype", "non_blocking", "convert_to_format"
    return Target(*(asked[name] for name in names)) if asked.keys() >= set(names) else None


def _visited(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    """The tensors that `_apply` is sure to convert. One that isn't PyTorch's may skip any."""
    if not module._apply.__module__.startswith("torch."):
        return
    for parameter in module._parameters.values():
        if parameter is not None:
            yield parameter
            if parameter.grad is not None:
                yield parameter.grad
    # Autograd follows the move of a buffer, which a batch under no_grad would hide from it.
    yield from (x for x in module._buffers.values() if x is not None and not x.requires_grad)
    for child in dict.fromkeys(module._modules.values()):  # `children`, but quicker.
        if child is not None:
            yield from _visited(child)


def _apply_in_a_batch(module: torch.nn.Module, convert: Convert, *args: Any, **kwargs: Any) -> Any:
    vars(module).pop("_apply", None)
    if (target := _target_of(convert)) is None:
        return module._apply(convert, *args, **kwargs)
    tensors = list(_visited(module))
    jobs = [(x, target.for_weight(x, x.is_floating_point() or x.is_complex())) for x in tensors]
    with torch.no_grad():
        moved = move_all(jobs, lambda _, tensor: convert(tensor))
    # A tied parameter comes by again once it has changed, and then needs nothing.
    waiting = {(id(x), x.device, x.dtype): moved[id(x)] for x in tensors}

    def replace(tensor: torch.Tensor) -> torch.Tensor:
        result = waiting.get((id(tensor), tensor.device, tensor.dtype))
        return convert(tensor) if result is None else result

    return module._apply(replace, *args, **kwargs)


def move_module(module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if "_apply" in vars(module):
        return module.to(*args, **kwargs)
    vars(module)["_apply"] = types.MethodType(_apply_in_a_batch, module)
    try:
        return module.to(*args, **kwargs)
    finally:
        vars(module).pop("_apply", None)
