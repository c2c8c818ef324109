"""Puts a model's weights where they go, and notes how to undo each change."""

import contextlib
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import _core
from .._move import Target, move
from .._tensors import is_plain, use_huge_pages
from .budget import find_adapters, has_forward, share_out
from .calls import Forward
from .compiled import Compilable
from .gradients import refusing_gradient
from .homes import homes_of, pin, unpin
from .saving import GuardedSave, needs_guard
from .stand_ins import StandIn
from .supply import Supply
from .weights import Holder, Weight, by_checkpoint

_HANDLE = "_tonnage_weights"


class OffloadUsage(NamedTuple):
    """The sizes are in bytes of weights and buffers."""

    resident_bytes: int
    """Chosen to stay on the device."""
    peak_bytes: int
    """The most that were on the device at once, a packed weight's decoded numbers included."""
    fetched_bytes: int
    """All that have crossed to the device so far, as small as they crossed."""
    pinned_bytes: int
    """In pinned memory on the host."""
    expert_hits: int
    """The uses of an expert's matrix that found it on the device."""
    expert_misses: int
    """Those for which it was fetched."""


class Offload:
    """The weights of a model that is offloaded or packed.

    Dropping it changes nothing, and `with` undoes it.
    """

    def __init__(self) -> None:
        self._supplies: list[Supply] = []
        self._fixed_bytes = 0
        self._changes = contextlib.ExitStack()
        self._is_final = False

    def usage(self) -> OffloadUsage:
        """Its figures so far."""
        fixed = self._fixed_bytes, self._fixed_bytes, 0, 0, 0, 0
        return OffloadUsage(
            *map(sum, zip(fixed, *(x.usage() for x in self._supplies), strict=True))
        )

    def undo(self) -> None:
        """Gives the model its own tensors back, on the host or on `meta`, and frees the rest.

        Having done so, it raises RuntimeError for a write to a weight that no call has reported.
        """
        if self._is_final:
            raise RuntimeError("packed weights can't be undone; load them with dequantize=True")
        if any(x.is_lending for x in self._supplies):
            raise RuntimeError("the model is running, so undo must wait until its pass has ended")
        with torch.inference_mode(False), torch.no_grad():
            self._changes.close()

    def __enter__(self) -> "Offload":
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # A model that can be copied has only ordinary tensors.


def _handle_in(model: torch.nn.Module) -> Offload | None:
    handles = (vars(module).get(_HANDLE) for module in model.modules())
    return next((each for each in handles if isinstance(each, Offload)), None)


def weights_of(model: Any) -> Offload:
    """What `offload` returns, for any model that is offloaded or packed, or that holds one.

    For a pipeline of diffusers, it stands for all such models among the components.
    """
    if isinstance(model, torch.nn.Module):
        parts = [model]
    elif isinstance(components := getattr(model, "components", None), dict):
        parts = [each for each in components.values() if isinstance(each, torch.nn.Module)]
    else:
        raise TypeError(f"weights_of takes a module or a pipeline, not {type(model).__name__}")
    handles = list(dict.fromkeys(filter(None, map(_handle_in, parts))))
    if not handles:
        raise ValueError(f"this {type(model).__name__} is neither offloaded nor packed")
    if len(handles) == 1:
        return handles[0]
    joined = Offload()
    for each in handles:
        joined._supplies += each._supplies
        joined._fixed_bytes += each._fixed_bytes
        joined._is_final |= each._is_final
        joined._changes.callback(each.undo)
    return joined


def _set_until_undone(handle: Offload, module: torch.nn.Module, name: str, value: object) -> None:
    """It holds the module weakly, so that dropping the model frees its weights at once."""
    before, alive = vars(module).get(name), weakref.ref(module)

    def restore() -> None:
        if (found := alive()) is not None:
            vars(found).pop(name, None)
            vars(found).update({name: before} if before else {})

    vars(module)[name] = value
    handle._changes.callback(restore)


@contextlib.contextmanager
def placing(model: torch.nn.Module) -> Iterator[Offload]:
    """Gives a handle for `place`. If the block fails, the model is left as it was."""
    handle = Offload()
    with torch.inference_mode(False), torch.no_grad():
        try:
            yield handle
        except BaseException:
            handle._changes.close()
            raise
    # The models of a list or a dict are used by themselves, and may outlive it.
    is_container = isinstance(model, torch.nn.ModuleList | torch.nn.ModuleDict)
    for module in (model, *model.children()) if is_container else (model,):
        _set_until_undone(handle, module, _HANDLE, handle)
    for module in filter(needs_guard, model.modules()):
        _set_until_undone(handle, module, "save_pretrained", GuardedSave(module))


def _on_device(weights: Sequence[Weight], device: torch.device) -> list[torch.Tensor]:
    """Those that come from one checkpoint are read as one job."""
    stored = [x for x in weights if x.stored is not None]
    if device.type == "cuda":  # PyTorch cuts the tensors from this, and spares a cudaMalloc each.
        torch.empty(
            sum(x.size for x in weights if not x.tensor.is_cuda), dtype=torch.uint8, device=device
        )
    read = {x: x.empty(device) for x in stored}
    use_huge_pages(read.values())
    for checkpoint, names in by_checkpoint(stored).items():
        checkpoint.read_into([(name, read[x]) for x, name in names.items()])
    return [
        read[x] if x in read else move(x.tensor.detach(), Target(device, None)) for x in weights
    ]


@contextlib.contextmanager
def _keeping(weight: Weight, values: torch.Tensor, is_frozen: bool) -> Iterator[None]:
    """Leaves a tensor on the device, and in the end takes back what the model has written to it."""
    placed, is_buffer = values, not isinstance(weight.tensor, torch.nn.Parameter)
    if not is_buffer:
        placed = torch.nn.Parameter(values, values.is_floating_point() or values.is_complex())
        if is_frozen and placed.requires_grad:
            placed.register_hook(refusing_gradient(weight.name))  # type: ignore[no-untyped-call,unused-ignore]
        vars(placed.requires_grad_(weight.tensor.requires_grad)).update(vars(weight.tensor))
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
def _training(weight: Weight, values: torch.Tensor) -> Iterator[None]:
    """Moves the parameters themselves, which an optimizer may hold already."""

    def move_to(data: torch.Tensor) -> None:
        for x in {id(each.original): each.original for each in weight.holders}.values():
            gradient, x.grad, x.data = x.grad, None, data
            x.grad = None if gradient is None else gradient.to(data.device)

    home = weight.tensor.device
    move_to(values)
    del values
    yield
    move_to(weight.tensor.detach().to(home))


@contextlib.contextmanager
def _replacing(table: dict[str, Any], key: str, value: object, before: object) -> Iterator[None]:
    """What somebody else puts there later stays."""
    table[key] = value
    yield
    if table.get(key) is value:
        table[key] = before
        if before is None:
            del table[key]


def _restore_moved(supply: Supply, weights: Sequence[Weight]) -> None:
    """A stand-in that the model has put in another place becomes its weight there."""
    tables = {id(each.table): each.table for weight in weights for each in weight.holders}
    for table in tables.values():
        for key, x in table.items():
            if isinstance(x, StandIn) and x._supply is supply:
                table[key] = weights[x._number].tensor


def _keep_changes(stand_ins: Sequence[StandIn], weights: Sequence[Weight]) -> None:
    """Gives the model's own tensors the casts and the freezing that their stand-ins have had."""
    for x, weight in zip(stand_ins, weights, strict=False):
        for own in {id(each.original): each.original for each in weight.holders}.values():
            with torch.inference_mode(own.is_inference()):
                if x._casts and own.dtype != x.dtype:
                    own.data = x._cast(own.data)
                if not weight.packed_size:
                    own.requires_grad_(x.requires_grad)


def _install(
    supply: Supply, weights: Sequence[Weight], made: list[StandIn], changes: contextlib.ExitStack
) -> None:
    changes.callback(_restore_moved, supply, weights)
    places: dict[torch.nn.Module, list[tuple[Holder, StandIn]]] = {}
    for number, weight in enumerate(weights):
        x = StandIn.of(supply, number) if supply.streams else Compilable.anchored(supply, number)
        if isinstance(weight.tensor, StandIn) and (casts := weight.tensor._casts):
            x = x.of(supply, number, casts, anchor=x._anchor)
        x.requires_grad_(weight.tensor.requires_grad and not weight.packed_size)
        # It counts as a Parameter.
        vars(x).update({**vars(weight.tensor), **vars(x)}, _is_param=True)
        made.append(x)
        # A module with several names holds its weights only once.
        for holder in {(id(each.table), each.key): each for each in weight.holders}.values():
            changes.enter_context(_replacing(holder.table, holder.key, x, holder.original))
            if not x._weight.is_made_anew and not weight.is_table and has_forward(holder.module):
                places.setdefault(holder.module, []).append((holder, x))
    for module, own in places.items():
        forward, before = Forward(module, supply, own), vars(module).get("forward")
        changes.enter_context(_replacing(vars(module), "forward", forward, before))


class Pinning(NamedTuple):
    """How weights that don't fit are kept on the host."""

    share: float = 0
    compresses: bool = False
    takes_files: bool = False
    """Whether weights in files are read into pinned memory too."""


def place(
    handle: Offload,
    model: torch.nn.Module,
    weights: Sequence[Weight],
    device: torch.device,
    budget: int | None,
    pinning: Pinning,
) -> None:
    """Makes the weights usable on the device, within the budget if there is one."""
    adapters, changes = set(find_adapters(weights)), handle._changes
    fixed, lent, room, stacking = share_out(model, weights, budget, pinning.compresses)
    fixed_bytes, lendables = sum(x.size for x in fixed), [x.lendable() for x in lent]
    stand_ins: list[StandIn] = []
    changes.callback(_keep_changes, stand_ins, lent)
    changes.callback(unpin, lent, device)
    share = 0.0
    if room is not None:
        unused = pin(lent, int(pinning.share * _core._spare_host_bytes()), device, room)
        share = min(1, unused / max(_core._spare_host_bytes(), 1)) if pinning.takes_files else 0
    if lent:
        supply = Supply(lendables, list(homes_of(lent)), device, room, share, stacking, model)
        handle._supplies.append(supply)
        changes.callback(supply.close)
    on_device = _on_device(fixed, device)
    if lent:
        _install(supply, lent, stand_ins, changes)
    for weight, values in zip(fixed, on_device, strict=True):
        is_trained = weight in adapters
        changes.enter_context(
            _training(weight, values)
            if is_trained
            else _keeping(weight, values, budget is not None)
        )
    handle._fixed_bytes += fixed_bytes
