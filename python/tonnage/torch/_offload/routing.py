"""Runs the operators by which transformers uses a stack of experts, with only those it chose.

The stack keeps its whole shape, so transformers picks the kernels that it would for a resident
model. An operator here waits for the router's choice, and then sees a smaller stack. Each row of a
result depends on one expert alone, so experts that don't fit at once can take turns.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .supply import Supply

GROUPED = "_grouped_mm", "grouped_mm_fallback"


class _Turn(NamedTuple):
    """Some experts, the rows that they take, and where each one's rows end among those."""

    experts: list[int]
    rows: slice
    ends: torch.Tensor


def _chosen_by(x: Any, choice: torch.Tensor, plan: Callable[[list[int]], tuple[Any, Any]]) -> Any:
    """The plan for the values of `choice`. A layer's stacks share one wait and one fetch."""
    supply: Supply = x._supply
    layer, version = x._weight.expert_layer, None if choice.is_inference() else choice._version
    last_choice, last_version, served, result = supply.routes.get(layer, (None, None, (), None))
    if last_choice is not choice or last_version != version or x._number in served:
        experts, result = plan(choice.flatten().tolist())
        supply.expect(x._number, experts)
        served = ()
    supply.routes[layer] = choice, version, (*served, x._number), result
    return result


def indexed(x: Any, indices: torch.Tensor) -> torch.Tensor:
    """`x[indices]`, for a whole stack."""
    count = x.shape[0]

    def plan(chosen: list[int]) -> tuple[list[int], list[int]]:
        if wrong := [each for each in chosen if not -count <= each < count]:
            raise IndexError(f"index {wrong[0]} is out of bounds for {count} experts")
        experts = [each % count for each in chosen]
        return sorted(set(experts)), experts

    stack = x._supply.stacked(x._number, _chosen_by(x, indices, plan), is_result=True)
    result: torch.Tensor = x._cast(stack).view(*indices.shape, *x.shape[1:])
    return result


def grouped(func: Any, rows: torch.Tensor, x: Any, ends: torch.Tensor, *rest: Any) -> Any:
    """A product in which the rows up to each of `ends` meet one expert of the stand-in `x`."""

    def plan(all_ends: list[int]) -> tuple[list[int], list[_Turn]]:
        begins = [0, *all_ends]
        experts = [at for at, end in enumerate(all_ends) if end > begins[at]] or [0]
        most = x._supply.experts_at_once(x._number)
        groups = [experts[at : at + most] for at in range(0, len(experts), most)]
        # This copy waits for the GPU, so it comes before the fetches are queued.
        own_ends = ends.new_tensor(
            [all_ends[at] - begins[each[0]] for each in groups for at in each]
        )
        parts = own_ends.split(most) if len(groups) > 1 else [own_ends]
        return experts, [
            _Turn(each, slice(begins[each[0]], all_ends[each[-1]]), own)
            for each, own in zip(groups, parts, strict=True)
        ]

    def product(turn: _Turn, some_rows: torch.Tensor) -> Any:
        stack = x._cast(x._supply.stacked(x._number, turn.experts))
        view = stack.as_strided((len(stack), *x.shape[1:]), x.stride(), x.storage_offset())
        return func(some_rows, view, turn.ends, *rest)

    first, *others = _chosen_by(x, ends, plan)
    if not others:
        return product(first, rows)
    part = product(first, rows[first.rows])
    result = part.new_empty((len(rows), part.shape[1]))
    result[first.rows] = part
    for turn in others:
        result[turn.rows] = product(turn, rows[turn.rows])
    return result
