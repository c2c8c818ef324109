"""Finds a model's weights, and keeps them while it is offloaded: on the host, or in their files."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._arrangements import Strided
from ..._files import Checkpoint
from ..._warnings import warn
from .._scales import find_unused_scales
from .._tensors import (
    DTYPES,
    extent,
    give_back_when_dropped,
    is_plain,
    is_strided,
    overlapping,
    use_huge_pages,
)
from .._ties import are_equal, same_bits
from .stand_ins import StandIn
from .supply import Lendable

_BLOCK_BYTES = 512  # PyTorch's allocator rounds sizes up to this.
_TRIM_BYTES = 1 << 30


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
    was_pinned_here: bool = False

    def __post_init__(self) -> None:
        self.name, self.tensor = self.holders[0].name, self.holders[0].original
        self.size = _allocated(self.tensor.numel() * self._dtype.itemsize)

    @property
    def _dtype(self) -> torch.dtype:
        return self.tensor._weight.dtype if isinstance(self.tensor, StandIn) else self.tensor.dtype

    @property
    def can_stream(self) -> bool:
        """What a forward pass may write to stays on the device, where the writes last."""
        return self.size > 0 and not any(
            each.table is each.module._buffers
            or isinstance(each.module, torch.nn.RNNBase)  # cuDNN moves them into one block.
            or getattr(each.module, "max_norm", None) is not None
            for each in self.holders
        )

    def empty(self, device: torch.device) -> torch.Tensor:
        with torch.inference_mode(False):  # It may be used after that mode has ended.
            return torch.empty_like(self.tensor, device=device)

    def lendable(self) -> Lendable:
        x = self.tensor
        if isinstance(x, StandIn):
            return dataclasses.replace(x._weight, name=self.name)
        strides = self.empty(torch.device("meta")).stride()
        return Lendable(
            self.name, tuple(x.shape), strides, x.dtype, self.packed_size > 0, x.requires_grad
        )

    def home(self) -> tuple[str, object, str, bool]:
        """For the library, which sees the axes in the order in which they lie in memory."""
        x, dtype = self.tensor, DTYPES[self._dtype]
        if isinstance(x, StandIn):
            return self.name, x._supply.packed(x._number, False), dtype, True
        like = self.empty(torch.device("meta"))
        order = sorted(range(x.ndim), key=like.stride, reverse=True)
        if self.stored is None:
            return self.name, x.detach().permute(order), dtype, False
        checkpoint, name = self.stored
        if not like.is_contiguous():
            view = torch.empty(x.shape, device="meta").permute(order)
            checkpoint = checkpoint.rearrange({name: Strided(name, view.shape, view.stride())})
        return name, checkpoint._open(), dtype, self.packed_size > 0

    def on_meta(self) -> "Weight":
        """The same with no memory, for a parameter whose values are about to be replaced."""
        x = torch.nn.Parameter(self.empty(torch.device("meta")), self.tensor.requires_grad)
        vars(x).update(vars(self.tensor))
        return dataclasses.replace(self, holders=[at._replace(original=x) for at in self.holders])

    def move(self, allocate_like: Callable[[torch.Tensor], torch.Tensor]) -> None:
        """The model's own tensors get new memory on the host, and let go of what they had."""
        with torch.inference_mode(self.tensor.is_inference()):  # `data` must keep its kind.
            _core.copy(memory := allocate_like(self.tensor), self.tensor.detach())
            for holder in self.holders:
                holder.original.data = memory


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
    floats = [x.stored[1] for x in weights if x.stored and x.tensor.is_floating_point()]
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
        if weight.stored and weight.can_stream and is_float:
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


def find_weights(model: torch.nn.Module, checkpoint: Checkpoint | None) -> list[Weight]:
    """Checks that each has values and can be moved, and changes nothing."""
    weights = _tied_weights(model)
    for weight in weights:
        is_read = weight.tensor.is_meta or any(
            checkpoint is not None and each.is_saved_buffer and each.name in checkpoint
            for each in weight.holders
        )
        _check_kind(weight, is_read)
        if is_read:
            weight.stored = _find_stored(weight, checkpoint)
    if checkpoint is not None:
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


def _pinned_like(x: torch.Tensor) -> torch.Tensor:
    storage = _core.Storage(x.nbytes, "uint8", "pinned")
    strides = torch.empty_like(x, device="meta").stride()
    return torch.frombuffer(storage, dtype=x.dtype).as_strided(x.shape, strides).detach()


def _pageable_like(x: torch.Tensor) -> torch.Tensor:
    use_huge_pages([memory := torch.empty_like(x)])
    return memory


def pin(weights: Sequence[Weight], limit: int) -> int:
    """Moves up to `limit` bytes to pinned memory, a weight at a time, freeing what each had.

    Returns what is left of the limit.
    """
    on_host = {x: x.tensor for x in weights if not (x.stored or x.packed_size)}
    # Parameters that share only a part of their memory would stop sharing it.
    movable = {group[0] for group in overlapping(on_host) if len(group) == 1}
    for weight in weights:
        x = weight.tensor
        if isinstance(x, StandIn) and weight.packed_size <= limit:
            x._supply.packed(x._number, True)
            limit -= weight.packed_size
        elif weight in movable and not x.is_pinned() and x.nbytes <= limit:
            give_back_when_dropped([x])
            try:
                weight.move(_pinned_like)
            except _core.OutOfMemoryError:  # The rest is staged.
                return 0
            weight.was_pinned_here = True
            limit -= x.nbytes
    return limit


def unpin(weights: Sequence[Weight]) -> None:
    """Moves what `pin` moved back to PyTorch's own memory."""
    pinned, freed = [weight for weight in weights if weight.was_pinned_here], 0
    for weight in pinned:
        weight.move(_pageable_like)
        weight.was_pinned_here = False
        freed += weight.size
        if freed >= _TRIM_BYTES or weight is pinned[-1]:
            _core.trim("pinned")
            freed = 0
