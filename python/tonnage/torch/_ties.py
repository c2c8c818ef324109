"""Tells whether a checkpoint that stores a tied weight under several names fits the model.

A state dict that `torch.save` wrote has every name, and so has its conversion. If their values
differ, the checkpoint is that of an untied model, and loading it would lose one of the weights.
"""

from collections.abc import Mapping
from typing import Any

import torch

from .._files import Checkpoint
from ._tensors import aliases

_COMPARED_BYTES = 16 << 20


def same_bits(a: torch.Tensor, b: torch.Tensor) -> bool:
    return bool(torch.equal(*(x.contiguous().view(-1).view(torch.uint8) for x in (a, b))))


def _empty(checkpoint: Checkpoint, name: str, shape: tuple[int, ...]) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, checkpoint.tensors[name].dtype), device="cpu")


def are_equal(checkpoint: Checkpoint, first: str, second: str) -> bool:
    """Whether two tensors are the same, bit for bit. It reads both, unless the file ties them."""
    ties, numbers = checkpoint._open().ties(), checkpoint._numbers
    if ties[numbers[first]] == ties[numbers[second]]:
        return True
    a, b = checkpoint.tensors[first], checkpoint.tensors[second]
    if (a.dtype, a.encoding, a.shape_of_numbers) != (b.dtype, b.encoding, b.shape_of_numbers):
        return False
    rows = a.shape[0] if a.shape else 1
    step = max(1, _COMPARED_BYTES * rows // max(a.nbytes, 1))
    for begin in range(0, rows, step):
        end = min(begin + step, rows)
        shape, part = ((end - begin, *a.shape[1:]), (0, begin, end)) if a.shape else ((), None)
        x, y = _empty(checkpoint, first, shape), _empty(checkpoint, second, shape)
        checkpoint.read_into([(first, x, part), (second, y, part)])
        if not same_bits(x, y):
            return False
    return True


def _agrees(checkpoint: Checkpoint, state: Mapping[str, Any], name: str, whole: str) -> bool:
    """Whether the stored `name` is the view of the stored `whole` that it is in the model."""
    view, base = state[name], state[whole]
    offset = view.storage_offset() - base.storage_offset()
    if (view.shape, view.stride(), offset) == (base.shape, base.stride(), 0):
        return view.dtype == base.dtype and are_equal(checkpoint, name, whole)
    a, b = checkpoint.tensors[name], checkpoint.tensors[whole]
    is_comparable = (
        view.dtype == base.dtype and a.dtype == b.dtype and not (a.encoding or b.encoding)
    )
    if not is_comparable or (a.shape, b.shape) != (view.shape, base.shape) or offset < 0:
        return False
    part = _empty(checkpoint, name, a.shape)
    values = _empty(checkpoint, whole, b.shape).as_strided(base.shape, base.stride())
    checkpoint.read_into({name: part, whole: values})
    return same_bits(part, values.as_strided(view.shape, view.stride(), offset))


def repeats(checkpoint: Checkpoint, state: Mapping[str, Any]) -> set[str]:
    """The stored names whose values the model gets anyway, from a tensor that they are tied to."""
    stored = checkpoint.tensors
    return {
        name
        for name, whole in aliases(state, stored).items()
        if name in stored and whole in stored and _agrees(checkpoint, state, name, whole)
    }
