"""Finds the weights of which a pass needs only a part: experts, and large embedding tables."""

import re
from collections.abc import Sequence

import torch

from ... import _core
from .stand_ins import StandIn
from .weights import Weight

# As in "mlp.experts.3.up_proj.weight". What comes before the number names the layer.
_IN_AN_EXPERT = re.compile(r"((?:.*\.)?\w*experts)\.(?:expert_)?\d+\.")
# The ways of running transformers' experts that use only PyTorch's operators on their weights.
_PLAIN_IMPLEMENTATIONS = None, "eager", "auto", "batched_mm", "grouped_mm"
_LEAST_TABLE_BYTES, _LEAST_TABLE_ROWS = 1 << 20, 1024


def _is_stack(weight: Weight) -> bool:
    """Whether it holds a matrix for each expert, in a module that has transformers' hook."""
    module, x = weight.holders[0].module, weight.tensor
    has_hook = hasattr(module, "is_transposed") and hasattr(module, "has_gate")
    if not (has_hook and x.ndim == 3 and getattr(module, "num_experts", None) == len(x)):
        return False
    config = getattr(module, "config", None)
    if getattr(config, "_experts_implementation", None) not in _PLAIN_IMPLEMENTATIONS:
        return False
    can_be_cut = not isinstance(x, StandIn) or _core._cut_stack(x._supply.packed(x._number, False))
    return bool(can_be_cut) and all(each.module is module for each in weight.holders)


def _is_table(weight: Weight) -> bool:
    is_large = weight.size >= _LEAST_TABLE_BYTES and weight.tensor.shape[0] >= _LEAST_TABLE_ROWS
    return is_large and all(
        isinstance(each.module, torch.nn.Embedding) and each.key == "weight"
        for each in weight.holders
    )


def mark_roles(weights: Sequence[Weight]) -> None:
    layers: dict[object, int] = {}
    for weight in weights:
        if not (weight.can_stream and weight.tensor.ndim):
            continue
        if weight.tensor.is_contiguous() and _is_stack(weight):
            weight.experts = len(weight.tensor)
            weight.expert_layer = layers.setdefault(weight.holders[0].module, len(layers))
        elif found := _IN_AN_EXPERT.match(weight.name):
            weight.expert_layer = layers.setdefault(found[1], len(layers))
        else:
            weight.is_table = weight.tensor.is_contiguous() and _is_table(weight)
