"""Spends a budget: chooses the weights that stay on the device as ordinary tensors."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ... import _core
from .roles import mark_roles
from .weights import Weight

# The share of the budget in which chosen experts are stacked for a product.
_STACKING_SHARE = 16


def has_forward(module: torch.nn.Module) -> bool:
    return "forward" in vars(module) or type(module).forward != torch.nn.Module.forward


def _needs(model: torch.nn.Module, streamed: Sequence[Weight]) -> Iterator[tuple[int, str]]:
    """The bytes of plain weights that each call holds, with those of the calls around it."""
    owned: dict[int, dict[int, int]] = {}
    for weight in streamed:
        for holder in weight.holders:
            owned.setdefault(id(holder.module), {})[id(weight)] = weight.size
    held: dict[str, dict[int, int]] = {}
    for name, module in model.named_modules():
        own = owned.get(id(module), {}) if has_forward(module) else {}
        held[name] = held.get(name.rpartition(".")[0], {}) | own
        if own:
            yield sum(held[name].values()), f"module {name or type(module).__name__!r}"
    yield from ((weight.size, f"parameter {weight.name!r}") for weight in streamed)


def _least(model: torch.nn.Module, lent: Sequence[Weight]) -> tuple[int, str]:
    """The least bytes with which these weights stream, and what needs them."""
    needs = []
    for are_experts in False, True:
        kind = [x for x in lent if (x.expert_layer is not None) == are_experts and not x.is_table]
        if whole := [x for x in kind if not (x.packed_size or x.experts)]:
            size, what = max(_needs(model, whole), key=lambda each: each[0])
            needs.append((size, f"{what} needs {size} at once"))
        if others := [x for x in kind if x.packed_size or x.experts]:
            largest = max(others, key=lambda x: x.stored_unit_size)
            size = largest.stored_unit_size
            needs.append((size, f"fetching {largest.name!r} needs {size}"))
    for doing, some in (
        ("decoding", [x for x in lent if x.packed_size and not x.is_table]),
        ("an expert of", [x for x in lent if x.experts]),
    ):
        if some:
            largest = max(some, key=lambda x: x.unit_size)
            needs.append((largest.unit_size, f"{doing} {largest.name!r} needs {largest.unit_size}"))
    return sum(size for size, _ in needs), ", and ".join(what for _, what in needs)


def _whole_size(weights: Sequence[Weight]) -> int:
    decoded = max((x.size for x in weights if x.packed_size), default=0)
    return decoded + sum(x.packed_size or x.size for x in weights)


def all_fit(weights: Sequence[Weight], budget: int | None) -> bool:
    return budget is None or _whole_size(weights) <= budget


def find_adapters(weights: Sequence[Weight]) -> list[Weight]:
    """The parameters that are being trained: those that aren't frozen, if most of the model is."""
    parameters = [x for x in weights if isinstance(x.tensor, torch.nn.Parameter)]
    trained = [x for x in parameters if x.tensor.requires_grad and not (x.stored or x.packed_size)]
    frozen = sum(x.size for x in parameters if not x.tensor.requires_grad)
    return trained if sum(x.size for x in trained) < frozen else []


class Shares(NamedTuple):
    """How a budget is spent."""

    fixed: list[Weight]
    """The weights that stay on the device as ordinary tensors."""
    lent: list[Weight]
    room: int | None = None
    """The bytes for the lent weights. None if they are packed, and all stay on the device."""
    stacking: int = 0
    """The bytes beside those in which chosen experts are stacked."""


def share_out(
    model: torch.nn.Module, weights: Sequence[Weight], budget: int | None, compresses: bool
) -> Shares:
    """Raises ValueError if the budget is too small."""
    if budget is None or all_fit(weights, budget):
        packed = [x for x in weights if x.packed_size]
        return Shares([x for x in weights if not x.packed_size], packed)
    mark_roles(weights)
    # Adapters stay if there is room. Beside experts, so do the weights that every token needs.
    adapters = set(find_adapters(weights))
    dense = {x for x in weights if x.expert_layer is None and not (x.is_table or x.packed_size)}
    has_experts = any(x.expert_layer is not None for x in weights)
    for staying in adapters | dense if has_experts else adapters, adapters, set():
        fixed = [x for x in weights if x in staying or not x.can_stream]
        lent = [x for x in weights if x not in staying and x.can_stream]
        fixed_bytes, (least, needs) = sum(x.size for x in fixed), _least(model, lent)
        if fixed_bytes + least <= budget:
            break
    else:
        buffers = f"{fixed_bytes} for buffers and the like"
        why = (
            f"{needs}, beside {buffers}" if needs and fixed_bytes else needs or f"it has {buffers}"
        )
        raise ValueError(
            f"a budget of {budget} bytes is too small: {why}; "
            f"the least budget that works is {min(fixed_bytes + least, _whole_size(weights))}"
        )
    room, stacks = budget - fixed_bytes, [x for x in lent if x.experts]
    one, whole = (
        max((x.unit_size for x in stacks), default=0),
        max((x.size for x in stacks), default=0),
    )
    stacking = min(max(one, budget // _STACKING_SHARE), whole, one + (room - least) // 2)
    room, least = room - stacking, least - one
    for x in lent if compresses else ():
        is_matrix = x.like.dtype == torch.bfloat16 and x.like.ndim > 1 and not x.is_table
        # A compressed weight's own parameter is left with no elements.
        is_free = is_matrix and (x.stored is not None or not x.is_held_elsewhere)
        x.may_compress = is_free and _core._is_worth_compressing(x.unit_size, room, least)
    return Shares(fixed, lent, room, stacking)
