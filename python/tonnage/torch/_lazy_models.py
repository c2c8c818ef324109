"""Gives a model's lazy tensors their values, or leaves them packed or in their files."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import Checkpoint
from .._arrangements import Arrangement
from ._head_start import HeadStart
from ._lazy import Lazy, read_all
from ._offload import attach


def lazy_tensors(model: torch.nn.Module) -> dict[str, Lazy]:
    """Tied tensors appear once."""
    named = (*model.named_parameters(), *model.named_buffers())
    return {name: x for name, x in named if isinstance(x, Lazy)}


def _replace(model: torch.nn.Module, old: Mapping[str, Lazy], new: Mapping[str, Any]) -> None:
    """Puts each new tensor in all the places of the old one, with the marks of its loader."""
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


def read_into_place(
    model: torch.nn.Module, head_start: HeadStart, device: torch.device | None = None
) -> None:
    """Makes the model's lazy tensors ordinary ones, on `device` or else on their own."""
    lazy = lazy_tensors(model)
    unread = {name: x.on(device or x.device) for name, x in lazy.items() if x.is_unread}
    values = head_start.take(unread)
    values |= read_all({name: x for name, x in (lazy | unread).items() if name not in values})
    _replace(model, lazy, values)


def attach_to_files(
    model: torch.nn.Module,
    device: torch.device,
    budget: int | str | None,
    pin_share: float,
    compress: bool,
) -> None:
    """Makes the model's lazy parameters packed or offloaded, and reads its lazy buffers."""
    lazy = lazy_tensors(model)
    weights = {n: x for n, x in lazy.items() if x.is_unread and isinstance(x, torch.nn.Parameter)}
    values = read_all({name: x for name, x in lazy.items() if name not in weights})
    values |= {n: torch.empty(x.shape, dtype=x.dtype, device="meta") for n, x in weights.items()}
    _replace(model, lazy, values)
    if budget is not None:
        for computed in (x for x in model.parameters() if x.is_cuda):
            computed.data = computed.data.cpu()
    sources: dict[Checkpoint, dict[str, Arrangement]] = {}
    for name, x in weights.items():
        sources.setdefault(x.memory.checkpoint, {})[name] = x.source
    if sources or budget is not None:
        listings = [checkpoint.rearrange(named) for checkpoint, named in sources.items()]
        attach(model, listings, device, budget, pin_share, compress=compress)
