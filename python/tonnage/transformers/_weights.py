"""Gives transformers a checkpoint's tensors, and then gives the model their values.

transformers gets a state dict of placeholders, renames their keys, and calls `to` on each that the
model has a place for. The answer is a lazy tensor, which transformers rearranges and puts in the
model. So transformers alone decides names and dtypes, and no weight is copied or rounded twice.
"""

import dataclasses
from collections.abc import Mapping, Set
from typing import Any

import torch

from .. import Checkpoint
from ..torch._framework import carried_dtype
from ..torch._lazy import Lazy, can_read_as, read_all
from ..torch._tensors import as_device


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """All that transformers uses of a state dict's value: `value[...].to(device, dtype)`."""

    checkpoint: Checkpoint
    name: str
    is_lazy: bool
    """Otherwise `to` reads, as a quantiser's kernels and offloading to a disk need."""

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self.to()[index]

    def to(self, device: Any = "cpu", dtype: torch.dtype | None = None) -> torch.Tensor:
        info = self.checkpoint.tensors[self.name]
        stored, device = getattr(torch, info.dtype), as_device(device)
        if info.encoding or dtype is None or not can_read_as(stored, dtype, device):
            kind = carried_dtype(self.name, info.encoding) if info.encoding else stored
            values = Lazy.stored(self.checkpoint, info, stored, device).read()
            return values.view(kind).to(device, dtype)
        lazy = Lazy.stored(self.checkpoint, info, dtype, device)
        is_extra = self.name.endswith("_extra_state")  # That may be kept anywhere.
        return lazy if self.is_lazy and not is_extra else lazy.read()


def read_now(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The same state dict with no lazy tensor."""
    lazy = {name: x for name, x in state_dict.items() if isinstance(x, Lazy)}
    return {**state_dict, **read_all(lazy)}


def keep_trainable(model: torch.nn.Module, new: Set[str]) -> None:
    """Freezes all but the new parameters, if there are any. Then those stay on the device."""
    named = dict(model.named_parameters())
    for name in named.keys() - new if named.keys() & new else ():
        named[name].requires_grad_(False)
