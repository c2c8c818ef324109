"""Refuses a gradient for a weight that is frozen because it is offloaded or packed."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch

from .._containers import leaves, rebuilt


def refusing_gradient(name: str) -> Callable[..., NoReturn]:
    def refuse(*_: object) -> NoReturn:
        raise RuntimeError(
            f"{name!r} can't get a gradient, as the model's weights are packed or have a budget; "
            "call requires_grad_(False) on it, or if it is an adapter, give a budget with room "
            "to keep the adapters on the device"
        )

    return torch.utils.hooks.unserializable_hook(refuse)  # type: ignore[no-any-return,no-untyped-call,unused-ignore]


class _NoBackward(torch.autograd.Function):
    """Starts a new graph, which holds no weight, and whose backward pass is an error."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, result: list[torch.Tensor], name: str) -> Any:
        context.weight_name = name
        return result[0].detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        refusing_gradient(context.weight_name)()


def without_backward(result: Any, name: str) -> Any:
    """For what was computed with no graph from the weight `name`, which requires a gradient."""

    def change(x: Any) -> Any:
        is_real = isinstance(x, torch.Tensor) and not hasattr(x, "_supply")
        if is_real and (x.is_floating_point() or x.is_complex()):
            return _NoBackward.apply(torch.empty(0, device=x.device, requires_grad=True), [x], name)
        return x

    return rebuilt(result, change)


def wants_gradients(inputs: Any) -> bool:
    return any(isinstance(x, torch.Tensor) and x.requires_grad for x in leaves(inputs))
