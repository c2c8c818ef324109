"""Runs a model that is larger than the GPU's memory, by streaming its weights."""

import contextlib
import numbers
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._files import AnyPath, Checkpoint
from ..._remote import Remote
from .._framework import checked_device
from .._move import Target, move
from .._tensors import is_plain
from .calls import Forward, StandIn, Supply, as_parameter
from .schedule import Step
from .weights import Holder, Weight, find_weights, pin, read_extra_states, unpin

_offloaded: "weakref.WeakSet[torch.nn.Module]" = weakref.WeakSet()


class _Call(NamedTuple):
    name: str
    module: torch.nn.Module
    step: Step


def _calls(model: torch.nn.Module, weights: Sequence[Weight]) -> list[_Call]:
    """The modules that have weights of their own and a `forward`, in the order of definition."""
    owned: dict[int, dict[int, None]] = {}
    for number, weight in enumerate(weights):
        for holder in weight.holders:
            owned.setdefault(id(holder.module), {})[number] = None
    calls: dict[int, _Call] = {}
    needs: dict[str, dict[int, None]] = {}
    for name, module in model.named_modules():
        has_forward = "forward" in vars(module) or type(module).forward != torch.nn.Module.forward
        own = owned.get(id(module), {}) if has_forward else {}
        needs[name] = needs.get(name.rpartition(".")[0], {}) | own
        if own:
            calls[id(module)] = _Call(name, module, Step(tuple(own), tuple(needs[name])))
    return list(calls.values())


def _check_budget(
    budget: int, weights: Sequence[Weight], calls: Sequence[_Call], fixed_bytes: int
) -> None:
    needs = [
        (sum(weights[n].size for n in step.needs), f"module {name or type(module).__name__!r}")
        for name, module, step in calls
    ]
    needs += [(weight.size, f"parameter {weight.name!r}") for weight in weights]
    size, what = max(needs, key=lambda each: each[0], default=(0, "the model"))
    if budget < size + fixed_bytes:
        buffers = f", beside {fixed_bytes} for buffers and the like" if fixed_bytes else ""
        raise ValueError(
            f"a budget of {budget} bytes is too small: {what} needs {size} at once{buffers}; "
            f"the least budget that works is {size + fixed_bytes}"
        )


def _on_device(weight: Weight, device: torch.device) -> torch.Tensor:
    if weight.stored is None:
        return move(weight.tensor.detach(), Target(device, None))
    weight.read_into(values := weight.empty(device))
    return values


@contextlib.contextmanager
def _keeping(weight: Weight, values: torch.Tensor) -> Iterator[None]:
    """Leaves a tensor on the device, and in the end takes back what the model has written to it."""
    is_buffer = not isinstance(weight.tensor, torch.nn.Parameter)
    placed: torch.Tensor = values if is_buffer else as_parameter(values, weight.tensor)
    for holder in weight.holders:
        holder.table[holder.key] = placed
    yield
    for _, _, table, key, original in weight.holders:
        now = table.get(key)
        if now is None:
            continue
        if now is placed:
            table[key] = original
            if is_plain(original) and not torch.equal(back := placed.to(original.device), original):
                with torch.inference_mode(original.is_inference()):
                    original.data = back.detach().clone()
        elif is_buffer and not original.is_meta:
            table[key] = now.to(original.device)


@contextlib.contextmanager
def _replacing(table: dict[str, Any], key: str, value: object) -> Iterator[None]:
    """What somebody else puts there later stays."""
    before = table.get(key)
    table[key] = value
    yield
    if table.get(key) is value:
        table[key] = before
        if before is None:
            del table[key]


def _stand_ins(supply: Supply) -> Iterator[tuple[Holder, StandIn]]:
    for number, weight in enumerate(supply.weights):
        stand_in = StandIn.of(supply, number, weight.tensor.requires_grad)
        stand_in.__dict__.update(vars(weight.tensor), _is_param=True)  # It counts as a Parameter.
        # A module with several names holds its weights only once.
        for holder in {(id(each.table), each.key): each for each in weight.holders}.values():
            yield holder, stand_in


class OffloadUsage(NamedTuple):
    """In bytes of weights and buffers."""

    resident_bytes: int
    """Chosen to stay on the device."""
    peak_bytes: int
    """The most that were on the device at once."""
    fetched_bytes: int
    """All that were streamed to the device so far."""
    pinned_bytes: int
    """In pinned memory on the host."""


class Offload:
    """What `offload` has done to a model. Dropping it changes nothing, and `with` undoes it."""

    def __init__(self, supply: Supply, fixed_bytes: int, changes: contextlib.ExitStack) -> None:
        self._supply, self._fixed_bytes, self._changes = supply, fixed_bytes, changes

    def usage(self) -> OffloadUsage:
        """Its figures so far."""
        schedule, weights = self._supply.schedule, self._supply.weights
        return OffloadUsage(
            self._fixed_bytes + sum(weights[number].size for number in schedule.residents),
            self._fixed_bytes + schedule.peak_bytes,
            schedule.fetched_bytes,
            sum(weight.tensor.nbytes for weight in weights if weight.is_pinned),
        )

    def undo(self) -> None:
        """Gives the model its own tensors back, on the host or on `meta`, and frees the rest.

        Having done so, it raises RuntimeError for a write to a weight that no call has reported.
        """
        with torch.inference_mode(False), torch.no_grad():
            self._changes.close()

    def __enter__(self) -> "Offload":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()


def _check_arguments(model: object, budget: object, pin_share: object) -> None:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"offload takes a module, not {type(model).__name__}")
    if not isinstance(budget, numbers.Real) or isinstance(budget, bool):
        raise TypeError(f"budget is a number of bytes, not {budget!r}")
    if not 0 <= float(budget) < float("inf"):
        raise ValueError(f"budget is a number of bytes, not {budget!r}")
    if not isinstance(pin_share, numbers.Real) or not 0 <= float(pin_share) <= 1:
        raise ValueError(
            f"pin_share is a share of the host's memory from 0 to 1, not {pin_share!r}"
        )
    if any(module in _offloaded for module in model.modules()):
        raise ValueError("the model, or a part of it, is offloaded already; undo that first")


def offload(
    model: torch.nn.Module,
    device: Any = "cuda",
    budget: float = 2 << 30,
    *,
    checkpoint: AnyPath | Checkpoint | None = None,
    pin_share: float = 0.5,
    remote: Remote | None = None,
) -> Offload:
    """Makes a model run on `device`, with at most `budget` bytes of its weights there at a time.

    The model changes in place, for inference only. Its weights stay on the host, and those on
    `meta` are read from `checkpoint`, a path or an open checkpoint, whenever they are needed. Each
    is fetched ahead of its use, in the order of the last pass, and what fits stays on the device.
    The buffers that a state dict holds are loaded from `checkpoint` too, on `meta` or not. A
    parameter that has values, and is in `checkpoint`, must have the same ones there. `remote` is
    for a `checkpoint` that is a URL.

    For a GPU, weights on the host move to pinned memory, up to `pin_share` of what is free within
    the cgroup, divided among the host's ranks. The result has `undo`.
    """
    _check_arguments(model, budget, pin_share)
    device = checked_device(device)
    if device.type not in ("cuda", "cpu"):
        raise ValueError(f'offload runs a model on "cuda" or "cpu", not on {device}')
    if not (checkpoint is None or isinstance(checkpoint, Checkpoint)):
        checkpoint = Checkpoint(os.fsdecode(checkpoint), remote=remote)
    weights = find_weights(model, checkpoint)
    streamed = [weight for weight in weights if weight.can_stream]
    fixed = [weight for weight in weights if not weight.can_stream]
    fixed_bytes = sum(weight.size for weight in fixed)
    calls = _calls(model, streamed)
    _check_budget(int(budget), streamed, calls, fixed_bytes)
    if checkpoint is not None:
        for module, state in read_extra_states(model, checkpoint).items():
            module.set_extra_state(state)

    changes = contextlib.ExitStack()
    with torch.inference_mode(False), torch.no_grad():
        try:
            on_device = [_on_device(weight, device) for weight in fixed]
            changes.callback(unpin, streamed)
            if device.type == "cuda":
                pin(streamed, int(pin_share * _core._spare_host_bytes()))
            steps = [call.step for call in calls]
            supply = Supply(streamed, steps, device, int(budget) - fixed_bytes)
            changes.callback(supply.close)
            for weight, values in zip(fixed, on_device, strict=True):
                changes.enter_context(_keeping(weight, values))
            _install(supply, calls, changes)
            _offloaded.update(modules := [each.module for x in weights for each in x.holders])
            changes.callback(_offloaded.difference_update, modules)
        except BaseException:
            changes.close()
            raise
    return Offload(supply, fixed_bytes, changes)


def _restore_moved(supply: Supply) -> None:
    """A stand-in that the model has put in another place becomes its weight there."""
    tables = {id(each.table): each.table for weight in supply.weights for each in weight.holders}
    for table in tables.values():
        for key, x in table.items():
            if isinstance(x, StandIn) and x._supply is supply:
                table[key] = supply.weights[x._number].tensor


def _install(supply: Supply, calls: Sequence[_Call], changes: contextlib.ExitStack) -> None:
    changes.callback(_restore_moved, supply)
    places: dict[int, list[tuple[Holder, StandIn]]] = {}
    for holder, stand_in in _stand_ins(supply):
        changes.enter_context(_replacing(holder.table, holder.key, stand_in))
        places.setdefault(id(holder.module), []).append((holder, stand_in))
    for step, (_, module, _) in enumerate(calls):
        forward = Forward(module, supply, step, places[id(module)])
        changes.enter_context(_replacing(vars(module), "forward", forward))
