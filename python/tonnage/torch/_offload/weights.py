"""Finds a model's weights, and where their values come from."""

import dataclasses
import functools
import sys
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ..._files import Checkpoint
from ..._warnings import warn
from .._scales import find_unused_scales
from .._tensors import extent, is_plain, is_strided
from .._ties import are_equal, same_bits
from .stand_ins import StandIn
from .supply import Lendable

_BLOCK_BYTES = 512  # PyTorch's allocator rounds sizes up to this.


class Holder(NamedTuple):
    """One place in which a model holds a tensor."""

    name: str
    module: torch.nn.Module
    table: dict[str, Any]
    """The module's parameters or its buffers."""
    key: str
    original: torch.Tensor

    @property
    def is_saved_buffer(self) -> bool:
        module = self.module
        return self.table is module._buffers and self.key not in module._non_persistent_buffers_set


def _allocated(nbytes: int) -> int:
    return -(-nbytes // _BLOCK_BYTES) * _BLOCK_BYTES


@dataclasses.dataclass(eq=False)
class Weight:
    """A parameter or a buffer, with all that are tied to it."""

    holders: list[Holder]
    stored: tuple[Checkpoint, str] | None = None
    """Where its values are, if they come from a checkpoint."""
    packed_size: int = 0
    """The bytes that it takes while it is packed, or 0 if it is plain."""
    expert_layer: int | None = None
    """Set if it belongs to an expert, or is a stack of `experts`."""
    experts: int = 0
    is_table: bool = False
    """Whether it is an embedding of which only some rows need to be fetched."""
    may_compress: bool = False
    was_pinned_here: bool = False
    compressed: list[Any] = dataclasses.field(default_factory=list)
    """If it isn't empty, this holds the values, and the model's own tensor has none."""

    def __post_init__(self) -> None:
        self.name, self.tensor = self.holders[0].name, self.holders[0].original
        x = self.tensor
        self.size = _allocated(
            x.numel() * (x._weight.dtype if isinstance(x, StandIn) else x).itemsize
        )

    @functools.cached_property
    def like(self) -> torch.Tensor:
        """A dense tensor on `meta` with its shape, dtype and order of axes."""
        if isinstance(x := self.tensor, StandIn):
            return torch.empty_strided(x.shape, x.stride(), dtype=x._weight.dtype, device="meta")
        return self.empty(torch.device("meta"))

    @property
    def unit_size(self) -> int:
        """The bytes of the numbers that are fetched as one: all of them, or one expert's."""
        return _allocated(self.like.nbytes // self.experts) if self.experts else self.size

    @property
    def stored_unit_size(self) -> int:
        return _allocated(self.packed_size // (self.experts or 1)) or self.unit_size

    @property
    def can_stream(self) -> bool:
        """What a forward pass may write to stays on the device, where the writes last."""
        return self.size > 0 and not any(
            each.table is each.module._buffers
            or isinstance(each.module, torch.nn.RNNBase)  # cuDNN moves them into one block.
            or getattr(each.module, "max_norm", None) is not None
            for each in self.holders
        )

    @property
    def is_held_elsewhere(self) -> bool:
        """Whether more than the model refers to its parameter, as another model may."""
        places = {(id(each.table), each.key) for each in self.holders}
        own = 1 + len(self.holders) + len(places)  # `tensor`, the holders and the modules.
        originals = {id(each.original): each.original for each in self.holders}
        [unheld] = map(sys.getrefcount, {0: object()}.values())
        return sum(count - unheld for count in map(sys.getrefcount, originals.values())) > own

    def empty(self, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):  # It may be used after that mode has ended.
            return torch.empty_like(self.tensor, device=device)

    def lendable(self) -> Lendable:
        x, like = self.tensor, self.like
        return Lendable(
            self.name,
            tuple(like.shape),
            like.stride(),
            like.dtype,
            self.packed_size > 0,
            x._weight.seems_trainable if isinstance(x, StandIn) else x.requires_grad,
            self.expert_layer,
            self.experts > 0,
            self.is_table,
        )

    def on_meta(self) -> "Weight":
        """The same with no memory, for a parameter whose values are about to be replaced."""
        x = torch.nn.Parameter(self.empty(torch.device("meta")), self.tensor.requires_grad)
        vars(x).update(vars(self.tensor))
        return dataclasses.replace(self, holders=[at._replace(original=x) for at in self.holders])


def by_checkpoint(weights: Sequence[Weight]) -> dict[Checkpoint, dict[Weight, str]]:
    """The weights that are stored, with their names there."""
    groups: dict[Checkpoint, dict[Weight, str]] = {}
    for weight in weights:
        if weight.stored:
            groups.setdefault(weight.stored[0], {})[weight] = weight.stored[1]
    return groups


def _holders(model: torch.nn.Module) -> Iterator[Holder]:
    for prefix, module in model.named_modules(remove_duplicate=False):
        tables: tuple[dict[str, Any], ...] = module._parameters, module._buffers
        for table in tables:
            for key, tensor in table.items():
                if tensor is not None:
                    yield Holder(f"{prefix}.{key}".lstrip("."), module, table, key, tensor)


def _identity(x: torch.Tensor) -> object:
    """Tied weights may be several objects over the same memory."""
    return (extent(x), x.dtype, x.shape, x.stride()) if is_strided(x) and x.numel() else id(x)


def check_on_host(weights: Sequence[Weight]) -> None:
    for weight in weights:
        if weight.can_stream and not ((x := weight.tensor).is_cpu or x.is_meta):
            raise ValueError(
                f"{weight.name!r} is on {x.device}; offload takes a model on cpu or meta"
            )


def _check_kind(weight: Weight, is_read: bool) -> None:
    x = weight.tensor
    if not (weight.can_stream or is_read):
        return
    if isinstance(x, StandIn) and x._is_whole and not x._supply.streams and weight.can_stream:
        weight.packed_size = _allocated(x._supply.packed(x._number, False)._block_bytes)
        return
    is_ordinary = type(x) in (torch.Tensor, torch.nn.Parameter)
    if not (is_ordinary and is_plain(x.new_empty(0, device="cpu") if x.is_meta else x)):
        kind = f"{type(x).__name__} of {x.dtype} and {x.layout}"
        raise TypeError(f"offload takes plain tensors, but {weight.name!r} is a {kind}")


def _find_stored(weight: Weight, checkpoint: Checkpoint | None) -> tuple[Checkpoint, str]:
    fault = f"{weight.name!r} is on meta"
    if checkpoint is None:
        raise ValueError(f"{fault}; give checkpoint=, the path of the model's files")
    names = [each.name for each in weight.holders if each.name in checkpoint]
    if not names:
        way_out = "for a buffer, build the model under accelerate.init_empty_weights()"
        raise ValueError(f"{fault}, and {checkpoint._path} lacks it; give it values, or {way_out}")
    name = names[0]
    info, shape = checkpoint.tensors[name], tuple(weight.tensor.shape)
    if info.encoding:
        way_out = "give checkpoint=tonnage.open(path, dequantize=True)"
        raise ValueError(f"{checkpoint._path}: {name!r} holds {info.encoding}; {way_out}")
    if info.shape != shape:
        raise ValueError(f"{checkpoint._path}: {name!r} is {info.shape}, but {shape} in the model")
    for other in names[1:]:
        if not are_equal(checkpoint, name, other):
            raise ValueError(
                f"{checkpoint._path}: {name!r} and {other!r} differ, but are tied in the model"
            )
    return checkpoint, name


def _check_own_values(weight: Weight, checkpoint: Checkpoint) -> None:
    """They may be meant to replace the checkpoint's, or be those that the model was built with."""
    name, values = _find_stored(weight, checkpoint)[1], weight.empty(weight.tensor.device)
    checkpoint.read_into({name: values})
    if not same_bits(values, weight.tensor.detach()):
        raise ValueError(
            f"{weight.name!r} has other values than in {checkpoint._path}; to take those, put it "
            "on meta, and to keep its own, give checkpoint=tonnage.open(path, only=the_other_names)"
        )


def _check_use(checkpoint: Checkpoint, weights: Sequence[Weight]) -> None:
    """The model must not run with other values than the checkpoint's, unnoticed."""
    path, tensors = checkpoint._path, checkpoint.tensors
    held = [weight for weight in weights if any(each.name in tensors for each in weight.holders)]
    if not held:
        raise ValueError(f"{path} has none of the model's names, but such as {list(tensors)[:3]}")
    for weight in held:
        if weight.stored is None and isinstance(weight.tensor, torch.nn.Parameter):
            _check_own_values(weight, checkpoint)
    unused = tensors.keys() - {each.name for weight in weights for each in weight.holders}
    floats = [x.stored[1] for x in held if x.stored and x.tensor.is_floating_point()]
    if fault := find_unused_scales(tensors, floats, unused):
        raise ValueError(f"{path}: {fault}; give checkpoint=tonnage.open(path, dequantize=True)")


def warn_of_lacking_buffers(checkpoint: Checkpoint, weights: Sequence[Weight]) -> None:
    if lacking := [
        weight.name
        for weight in weights
        if weight.stored is None and any(each.is_saved_buffer for each in weight.holders)
    ]:
        warn(
            f"{checkpoint._path} lacks the buffers {lacking}, which keep the values that they have"
        )


def _tied_weights(model: torch.nn.Module) -> list[Weight]:
    tied: dict[object, list[Holder]] = {}
    for holder in _holders(model):
        if torch.nn.parameter.is_lazy(holder.original):
            raise ValueError(f"{holder.name!r} has no shape yet; run the model once before offload")
        tied.setdefault(_identity(holder.original), []).append(holder)
    return [Weight(holders) for holders in tied.values()]


def _mark_packed(weights: Sequence[Weight], checkpoint: Checkpoint) -> None:
    sizes = checkpoint._open().packed_sizes() if checkpoint._packs else {}
    for weight in weights:
        is_float = weight.tensor.is_floating_point() and weight.tensor.itemsize > 1
        if weight.stored and weight.stored[0] is checkpoint and weight.can_stream and is_float:
            weight.packed_size = _allocated(sizes.get(weight.stored[1], 0))


def find_packed(
    model: torch.nn.Module, checkpoint: Checkpoint, names: Container[str]
) -> list[Weight]:
    """The weights that can stay packed, of those that are about to be loaded from `names`."""
    weights = _tied_weights(model)
    for weight in weights:
        weight.stored = next(
            ((checkpoint, x.name) for x in weight.holders if x.name in names), None
        )
    _mark_packed(weights, checkpoint)
    return [weight for weight in weights if weight.packed_size]


def find_weights(model: torch.nn.Module, checkpoints: Sequence[Checkpoint]) -> list[Weight]:
    """Checks that each has values and can be moved, and changes nothing."""
    weights = _tied_weights(model)
    for weight in weights:
        holding = [x for x in checkpoints if any(each.name in x for each in weight.holders)]
        if len(holding) > 1:
            raise ValueError(f"{weight.name!r} is in {holding[0]._path} and in {holding[1]._path}")
        checkpoint = next(iter(holding or checkpoints), None)
        is_read = weight.tensor.is_meta or any(
            checkpoint is not None and each.is_saved_buffer and each.name in checkpoint
            for each in weight.holders
        )
        _check_kind(weight, is_read)
        if is_read:
            weight.stored = _find_stored(weight, checkpoint)
    for checkpoint in checkpoints:
        _check_use(checkpoint, weights)
        _mark_packed(weights, checkpoint)
    return weights


def read_extra_states(model: torch.nn.Module, checkpoint: Checkpoint) -> dict[Any, torch.Tensor]:
    """By module, what `load_state_dict` would give its `set_extra_state`."""
    names = [*checkpoint, *checkpoint.left_out]
    found = {}
    for prefix, module in model.named_modules():
        if type(module).set_extra_state is torch.nn.Module.set_extra_state:
            continue
        name = f"{prefix}._extra_state".lstrip(".")
        if name in checkpoint:
            found[module] = torch.from_dlpack(checkpoint.read(name)).clone()
        elif any(f"{each}.".startswith(f"{name}.") for each in names):
            raise ValueError(
                f"{checkpoint._path}: {name!r} is no tensor, so offload can't load it; call "
                "set_extra_state, and give a checkpoint of the weights alone"
            )
    return found
