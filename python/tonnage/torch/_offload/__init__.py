"""Runs a model whose weights don't fit the GPU, by streaming them or by keeping them packed."""

import numbers
import os
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from ..._files import AnyPath, Checkpoint
from ..._remote import Remote
from ..._sizes import checked_budget
from .._framework import checked_device
from .budget import all_fit
from .placing import Offload, Pinning, place, placing
from .placing import weights_of as weights_of
from .weights import (
    Weight,
    check_on_host,
    find_weights,
    read_extra_states,
    warn_of_lacking_buffers,
)

_offloaded: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


def _checked(model: object, device: Any, pin_share: object) -> torch.device:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"offload takes a module, not {type(model).__name__}")
    if not isinstance(pin_share, numbers.Real) or not 0 <= float(pin_share) <= 1:
        raise ValueError(
            f"pin_share is a share of the host's memory from 0 to 1, not {pin_share!r}"
        )
    if any(module in _offloaded for module in model.modules()):
        raise ValueError("the model, or a part of it, is offloaded already; undo that first")
    if (chosen := checked_device(device)).type not in ("cuda", "cpu"):
        raise ValueError(f'offload runs a model on "cuda" or "cpu", not on {chosen}')
    return chosen


def _offload(
    model: torch.nn.Module,
    weights: list[Weight],
    checkpoints: Sequence[Checkpoint],
    device: torch.device,
    budget: int | None,
    pinning: Pinning,
) -> Offload:
    states = [x for each in checkpoints for x in read_extra_states(model, each).items()]
    with placing(model) as handle:
        place(handle, model, weights, device, budget, pinning)
        for module, state in states:
            module.set_extra_state(state)
        if budget is not None:
            _offloaded.update(modules := [each.module for x in weights for each in x.holders])
            handle._changes.callback(_offloaded.difference_update, modules)
    return handle


def offload(
    model: torch.nn.Module,
    device: Any = "cuda",
    budget: float | str = 2 << 30,
    *,
    checkpoint: AnyPath | Checkpoint | None = None,
    pin_share: float = 0.5,
    compress: bool = True,
    remote: Remote | None = None,
) -> Offload:
    """Makes a model run on `device`, with at most `budget` bytes of its weights there at a time.

    The model changes in place. Its weights stay on the host, packed if they are, and those on
    `meta` are read from `checkpoint`, a path or an open checkpoint, whenever they are needed. Each
    is fetched ahead of its use, in the order of the last pass, and what fits stays on the device.
    The buffers that a state dict holds are loaded from `checkpoint` too, on `meta` or not. A
    parameter that has values, and is in `checkpoint`, must have the same ones there. `remote` is
    for a `checkpoint` that is a URL.

    The weights get no gradients. If most of them are frozen, the others stay on the device as far
    as the budget allows, and can be trained.

    For a GPU, weights on the host move to pinned memory, up to `pin_share` of what is free within
    the cgroup, divided among the host's ranks. With `compress`, those in bfloat16 are kept there in
    a lossless encoding of about 11 bits. Of a mixture of experts, only the experts that the router
    chooses are fetched. The result has `undo`.
    """
    device, most = _checked(model, device, pin_share), checked_budget(budget)
    if not (checkpoint is None or isinstance(checkpoint, Checkpoint)):
        checkpoint = Checkpoint(os.fsdecode(checkpoint), remote=remote)
    checkpoints = [] if checkpoint is None else [checkpoint]
    weights = find_weights(model, checkpoints)
    check_on_host(weights)
    if checkpoint is not None:
        warn_of_lacking_buffers(checkpoint, weights)
    return _offload(model, weights, checkpoints, device, most, Pinning(pin_share, compress))


def attach(
    model: torch.nn.Module,
    checkpoint: Checkpoint | list[Checkpoint],
    device: Any = "cuda",
    budget: float | str | None = None,
    pin_share: float = 0.5,
    *,
    compress: bool = True,
) -> Offload:
    """Gives a model's tensors on `meta` their values from an open checkpoint, and runs it there.

    It is `offload` for a loader. With no budget, all weights go to `device`, and the plain ones are
    ordinary parameters. With one, the checkpoint's weights go straight to pinned memory up to
    `pin_share`, and the rest stay in their files. Weights stay packed if the checkpoint was opened
    with dequantize="on_use". Buffers that it lacks keep their values. A list of checkpoints, each
    with other names of the model, shares the one budget.
    """
    device = _checked(model, device, pin_share)
    most = None if budget is None else checked_budget(budget)
    checkpoints = checkpoint if isinstance(checkpoint, list) else [checkpoint]
    for each in checkpoints:
        if not isinstance(each, Checkpoint):
            raise TypeError(f"attach takes what tonnage.open gives, not {type(each).__name__}")
    weights = find_weights(model, checkpoints)
    if not all_fit(weights, most):
        check_on_host(weights)
    return _offload(model, weights, checkpoints, device, most, Pinning(pin_share, compress, True))


def keep_packed(model: torch.nn.Module, weights: Iterable[Weight], device: torch.device) -> None:
    """Each weight stays packed where its parameter is, or on `device` if that is on `meta`."""
    by_device: dict[torch.device, list[Weight]] = {}
    for weight in weights:
        home = device if weight.tensor.is_meta else weight.tensor.device
        by_device.setdefault(home, []).append(weight.on_meta())
    with placing(model) as handle:
        for home, some in by_device.items():
            place(handle, model, some, home, None, Pinning())
    handle._is_final = True  # The parameters that it has replaced are gone.
