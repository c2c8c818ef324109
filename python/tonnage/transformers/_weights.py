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
from ..torch import attach, offload
from ..torch._framework import PyTorch, carried_dtype, checked_device
from ..torch._tensors import DTYPES
from ._head_start import HeadStart
from ._lazy import Lazy, can_read_as, read_all


@dataclasses.dataclass(frozen=True)
class Placeholder:
    """All that transformers uses of a state dict's value: `value[...].to(device, dtype)`."""

    checkpoint: Checkpoint
    name: str
    is_lazy: bool
    """Otherwise `to` reads, as a quantiser's kernels and offloading to a disk need."""

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self.to()[index]

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        info = self.checkpoint.tensors[self.name]
        stored = getattr(torch, info.dtype)
        if not isinstance(device, torch.device) or (device.index is None) != (device.type == "cpu"):
            device = checked_device(device)  # It is slow, for thousands of experts.
        if info.encoding:
            carried = carried_dtype(self.name, info.encoding)
            return self._read(device, stored).view(carried).to(device, dtype)
        if dtype is None or not can_read_as(stored, dtype, device):
            return self._read(device, stored).to(device, dtype)
        if self.is_lazy and not self.name.endswith("_extra_state"):  # That may be kept anywhere.
            return Lazy.stored(self.checkpoint, info, dtype, device)
        return self._read(device, dtype)

    def _read(self, device: torch.device, dtype: torch.dtype) -> torch.Tensor:
        shape = self.checkpoint.tensors[self.name].shape
        [tensor] = PyTorch(device).empty([shape], [DTYPES[dtype]])
        self.checkpoint.read_into({self.name: tensor})
        return tensor


def read_now(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """The same state dict with no lazy tensor."""
    lazy = {name: x for name, x in state_dict.items() if isinstance(x, Lazy)}
    return {**state_dict, **read_all(lazy)}


def _lazy_tensors(model: torch.nn.Module) -> dict[str, Lazy]:
    """Tied tensors appear once."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: x for name, x in named if isinstance(x, Lazy)}


def _replace(model: torch.nn.Module, old: Mapping[str, Lazy], new: Mapping[str, Any]) -> None:
    """Puts each new tensor in all the places of the old one, with the marks of transformers."""
    by_id = {}
    for name, tensor in new.items():
        lazy = old[name]
        if isinstance(lazy, torch.nn.Parameter):
            tensor = torch.nn.Parameter(tensor, lazy.requires_grad)
        marks = {key: x for key, x in vars(lazy).items() if key not in ("memory", "_is_param")}
        vars(tensor).update(marks)
        by_id[id(lazy)] = tensor
    for module in model.modules():
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            table.update({key: by_id[id(x)] for key, x in table.items() if id(x) in by_id})


def read_into_place(model: torch.nn.Module, head_start: HeadStart) -> None:
    """Makes the model's lazy tensors ordinary ones."""
    lazy = _lazy_tensors(model)
    values = head_start.take({name: x for name, x in lazy.items() if x.is_unread})
    values |= read_all({name: x for name, x in lazy.items() if name not in values})
    _replace(model, lazy, values)


def keep_trainable(model: torch.nn.Module, new: Set[str]) -> None:
    """Freezes all but the new parameters, if there are any. Then those stay on the device."""
    named = dict(model.named_parameters())
    for name in named.keys() - new if named.keys() & new else ():
        named[name].requires_grad_(False)


def attach_to_files(
    model: torch.nn.Module,
    device: torch.device,
    budget: int | str | None,
    pin_share: float,
    compress: bool,
) -> None:
    """Makes the model's lazy parameters packed or offloaded, and reads its lazy buffers."""
    lazy = _lazy_tensors(model)
    weights = {n: x for n, x in lazy.items() if x.is_unread and isinstance(x, torch.nn.Parameter)}
    values = read_all({name: x for name, x in lazy.items() if name not in weights})
    values |= {n: torch.empty(x.shape, dtype=x.dtype, device="meta") for n, x in weights.items()}
    _replace(model, lazy, values)
    if budget is not None:
        for computed in (x for x in model.parameters() if x.is_cuda):
            computed.data = computed.data.cpu()
    if weights:
        [checkpoint] = {x.memory.checkpoint for x in weights.values()}
        listing = checkpoint.rearrange({name: x.source for name, x in weights.items()})
        attach(model, listing, device, budget, pin_share, compress=compress)
    elif budget is not None:  # transformers has read or computed every weight, on the host.
        offload(model, device, budget, pin_share=pin_share, compress=compress)
