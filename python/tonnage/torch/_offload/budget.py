"""Checks a budget, and chooses the weights that stay on the device as ordinary tensors."""

import numbers
from collections.abc import Iterator, Sequence

import torch

from ..._sizes import parse_size
from .weights import Weight


def checked_budget(budget: object) -> int:
    if isinstance(budget, str):
        return parse_size(budget, "budget")
    fault = f'budget is a number of bytes, or text such as "8GiB", not {budget!r}'
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(fault)
    if not 0 <= float(budget) < float("inf"):
        raise ValueError(fault)
    return int(budget)  # type: ignore[call-overload,no-any-return,unused-ignore]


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


def _shortfall(
    model: torch.nn.Module, lent: Sequence[Weight], fixed_bytes: int, budget: int
) -> str | None:
    plain, packed = [x for x in lent if not x.packed_size], [x for x in lent if x.packed_size]
    size, what = max(_needs(model, plain), key=lambda each: each[0], default=(0, "the model"))
    needs = [f"{what} needs {size} at once"] if plain or not packed else []
    if packed:
        largest = max(packed, key=lambda x: x.size)
        decoding = largest.size + max(x.packed_size for x in packed)
        needs.append(f"decoding {largest.name!r} needs {decoding}")
        size += decoding
    if budget >= size + fixed_bytes:
        return None
    buffers = f", beside {fixed_bytes} for buffers and the like" if fixed_bytes else ""
    return (
        f"a budget of {budget} bytes is too small: {' and '.join(needs)}{buffers}; "
        f"the least budget that works is {size + fixed_bytes}"
    )


def all_fit(weights: Sequence[Weight], budget: int | None) -> bool:
    decoded = max((x.size for x in weights if x.packed_size), default=0)
    return budget is None or decoded + sum(x.packed_size or x.size for x in weights) <= budget


def find_adapters(weights: Sequence[Weight]) -> list[Weight]:
    """The parameters that are being trained: those that aren't frozen, if most of the model is."""
    parameters = [x for x in weights if isinstance(x.tensor, torch.nn.Parameter)]
    trained = [x for x in parameters if x.tensor.requires_grad and not (x.stored or x.packed_size)]
    frozen = sum(x.size for x in parameters if not x.tensor.requires_grad)
    return trained if sum(x.size for x in trained) < frozen else []


def choose_fixed(
    model: torch.nn.Module,
    weights: Sequence[Weight],
    adapters: Sequence[Weight],
    budget: int | None,
) -> list[Weight]:
    """Raises ValueError if the budget is too small. Adapters stay only if there is room."""
    if budget is None or all_fit(weights, budget):
        return [x for x in weights if not x.packed_size]
    for staying in set(adapters), set():
        fixed = [x for x in weights if x in staying or not x.can_stream]
        lent = [x for x in weights if x not in staying and x.can_stream]
        if not (fault := _shortfall(model, lent, sum(x.size for x in fixed), budget)):
            return fixed
    raise ValueError(fault)
