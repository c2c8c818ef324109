"""Lets `torch.compile` trace packed weights that stay on their device.

The compiler sees such a weight as its anchor, a tensor of one byte, and each decoding as an
operator that finds the weight by the anchor's address. So a graph holds nothing of any one weight,
and layers of one shape share their compiled code.
"""

import dataclasses
import weakref
from typing import Any

import torch

from .stand_ins import StandIn, as_plain_tensors, call_function
from .supply import Lendable, Supply

_by_anchor: dict[int, tuple["weakref.ref[Supply]", int]] = {}


def _find(anchor: torch.Tensor) -> tuple[Supply, int]:
    reference, number = _by_anchor.get(anchor.data_ptr(), (None, 0))
    if reference is None or (supply := reference()) is None:
        raise RuntimeError("a compiled graph has copied a packed weight, or has outlived its model")
    return supply, number


def _decode(anchor: torch.Tensor, *_: object) -> torch.Tensor:
    supply, number = _find(anchor)
    return supply.decoded(number)


def _look_up(anchor: torch.Tensor, indices: torch.Tensor, *_: object) -> torch.Tensor:
    supply, number = _find(anchor)
    return supply.looked_up(number, indices)


# `backward` keeps the compiler from saving a forward pass's decoded weight for the backward.
_library = torch.library.Library("tonnage", "FRAGMENT")
_library.define(
    "decode(Tensor anchor, int[] shape, int[] strides, ScalarType dtype, bool backward) -> Tensor"
)
_library.define("look_up(Tensor anchor, Tensor indices, int columns, ScalarType dtype) -> Tensor")
_library.impl("decode", _decode, "CompositeExplicitAutograd")
_library.impl("look_up", _look_up, "CompositeExplicitAutograd")
_library.impl(
    "decode",
    lambda anchor, shape, strides, dtype, _: anchor.new_empty_strided(shape, strides, dtype=dtype),
    "Meta",
)
_library.impl(
    "look_up",
    lambda anchor, rows, columns, dtype: anchor.new_empty((*rows.shape, columns), dtype=dtype),
    "Meta",
)


@dataclasses.dataclass
class _Traced:
    """Takes the place of a Supply, for one weight, while the compiler traces."""

    weights: list[Lendable]
    anchor: torch.Tensor
    device: torch.device

    def decoded(self, number: int) -> Any:
        weight, is_backward = self.weights[number], torch._C._current_graph_task_id() != -1
        return torch.ops.tonnage.decode(
            self.anchor, weight.shape, weight.strides, weight.dtype, is_backward
        )

    def decoded_row(self, number: int, row: int) -> Any:
        return self.decoded(number)[row].clone()

    def looked_up(self, number: int, indices: torch.Tensor) -> Any:
        weight = self.weights[number]
        return torch.ops.tonnage.look_up(self.anchor, indices, weight.shape[1], weight.dtype)


class Compilable(StandIn):
    @classmethod
    def anchored(cls, supply: Supply, number: int) -> Any:
        anchor = torch.empty(1, dtype=torch.uint8, device=supply.device)
        _by_anchor[anchor.data_ptr()] = weakref.ref(supply), number
        forget = weakref.finalize(anchor.untyped_storage(), _by_anchor.pop, anchor.data_ptr(), None)
        forget.atexit = False
        return cls.of(supply, number, anchor=anchor)

    def __tensor_flatten__(self) -> tuple[list[str], tuple[Any, ...]]:
        weight = self._weight
        with as_plain_tensors():
            offset = self.storage_offset()
        return ["_anchor"], (weight.shape, weight.strides, weight.dtype, self._casts, offset)

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Any], facts: Any, shape: Any, strides: Any) -> Any:
        anchor, (*layout, dtype, casts, offset) = inner["_anchor"], facts
        supply: Any
        if type(anchor) is torch.Tensor and not anchor.is_meta:
            supply, number = _find(anchor)
        else:
            weight = Lendable("a weight", layout[0], layout[1], dtype, True, False)
            supply, number = _Traced([weight], anchor, anchor.device), 0
        return Compilable.of(supply, number, casts, (shape, strides, offset), anchor)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            torch.compiler.is_dynamo_compiling()
            or torch._C._len_torch_dispatch_stack()
            # The compiler tells tensors apart by their storages, and doesn't read them.
            or (func is torch.Tensor.untyped_storage and torch._guards.CompileContext.try_get())
        ):
            with as_plain_tensors():
                return func(*args, **kwargs or {})
        return call_function(func, args, kwargs or {})
