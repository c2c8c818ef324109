"""Keeps a model's weights while it is offloaded: pinned, compressed, or in their files.

The library takes each weight with its axes in the order in which they lie in memory, and a stack of
experts as one weight for each expert.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from ... import _core
from ..._arrangements import Arrangement, Strided
from .._tensors import DTYPES, give_back_when_dropped, overlapping, use_huge_pages
from .stand_ins import StandIn
from .weights import Weight, by_checkpoint

_TRIM_BYTES = 1 << 30
_BATCH_BYTES = 256 << 20


class Home(NamedTuple):
    """The fields of the library's Weight."""

    name: str
    home: object
    dtype: str
    stays_packed: bool
    expert_layer: int | None
    is_table: bool
    may_compress: bool


def _parts(weight: Weight, values: torch.Tensor) -> Sequence[torch.Tensor]:
    if weight.experts:
        return list(values.unbind())
    return [values.permute(sorted(range(values.ndim), key=weight.like.stride, reverse=True))]


def _in_files(weight: Weight, name: str) -> dict[str, Arrangement]:
    if weight.like.is_contiguous() and not weight.experts:
        return {name: name}
    views = _parts(weight, torch.empty(weight.like.shape, device="meta"))
    return {
        f"{name}[{at}]": Strided(name, x.shape, x.stride(), int(x.storage_offset()))
        for at, x in enumerate(views)
    }


def homes_of(weights: Sequence[Weight]) -> Iterator[Home]:
    in_files: dict[Weight, list[tuple[str, Any]]] = {}
    for checkpoint, names in by_checkpoint(weights).items():
        sources = {x: _in_files(x, name) for x, name in names.items()}
        listed = {name: source for each in sources.values() for name, source in each.items()}
        files = checkpoint.rearrange(listed)._open()
        in_files |= {x: [(name, files) for name in each] for x, each in sources.items()}
    for weight in weights:
        x = weight.tensor
        named: list[tuple[str, Any]]
        if weight.stored:
            named = in_files[weight]
        elif isinstance(x, StandIn):
            packed = x._supply.packed(x._number, False)
            named = [
                (weight.name, y) for y in (_core._cut_stack(packed) if weight.experts else [packed])
            ]
        else:
            named = [(weight.name, y) for y in weight.compressed or _parts(weight, x.detach())]
        facts = weight.packed_size > 0, weight.expert_layer, weight.is_table, weight.may_compress
        yield from (Home(name, home, DTYPES[weight.like.dtype], *facts) for name, home in named)


def _replace_memory(weight: Weight, make: Callable[[], torch.Tensor]) -> None:
    """The model's own tensors get new memory on the host, and let go of what they had."""
    with torch.inference_mode(weight.tensor.is_inference()):  # `data` must keep its kind.
        memory = make()
        for holder in weight.holders:
            holder.original.data = memory


def _pinned_copy(weight: Weight) -> torch.Tensor:
    like = weight.like
    storage = _core.Storage(like.nbytes, "uint8", "pinned")
    memory = torch.frombuffer(storage, dtype=like.dtype).as_strided(like.shape, like.stride())
    _core.copy(memory := memory.detach(), weight.tensor.detach())
    return memory


def _pageable_copy(weight: Weight) -> torch.Tensor:
    use_huge_pages([memory := torch.empty_like(weight.like, device="cpu")])
    stored = weight.compressed or _parts(weight, weight.tensor.detach())
    for dst, src in zip(_parts(weight, memory), stored, strict=True):
        _core.dequantize(src, out=dst) if isinstance(src, _core.Packed) else _core.copy(dst, src)
    return memory


def _compress(batch: Sequence[Weight], device: torch.device, scratch_bytes: int) -> int:
    """Returns the bytes that the weights then take. Those that wouldn't shrink stay as they are."""
    parts = [_parts(weight, weight.tensor.detach()) for weight in batch]
    results = iter(_core._compress([x for each in parts for x in each], device, scratch_bytes))
    for weight, plain in zip(batch, parts, strict=True):
        if any(packed := [next(results) for _ in plain]):
            weight.compressed = [new or old.clone() for new, old in zip(packed, plain, strict=True)]
            _replace_memory(weight, lambda: torch.empty(0, dtype=torch.bfloat16, device="cpu"))
    return sum(x.nbytes for weight in batch for x in weight.compressed)


def _batches(weights: Sequence[Weight]) -> Iterator[list[Weight]]:
    batch: list[Weight] = []
    for weight in weights:
        batch.append(weight)
        if sum(x.size for x in batch) >= _BATCH_BYTES or weight is weights[-1]:
            yield batch
            batch = []


def pin(weights: Sequence[Weight], limit: int, device: torch.device, budget: int) -> int:
    """Compresses and pins up to `limit` bytes, a few weights at a time, freeing what each had.

    For "cpu" it only compresses. Returns what is left of the limit.
    """
    on_host = {x: x.tensor for x in weights if not (x.stored or x.packed_size)}
    # Parameters that share only a part of their memory would stop sharing it.
    alone = {group[0] for group in overlapping(on_host) if len(group) == 1}
    is_gpu = device.type == "cuda"
    movable = [x for x in weights if x in alone and not (is_gpu and x.tensor.is_pinned())]
    give_back_when_dropped(x.tensor for x in movable)
    for batch in _batches([x for x in movable if x.may_compress]):
        sums = (sum(x.size for x in batch[: at + 1]) for at in range(len(batch)))
        if fitting := [x for x, size in zip(batch, sums, strict=True) if size <= limit]:
            limit -= _compress(fitting, device, min(budget, _BATCH_BYTES))
    for weight in weights if is_gpu else ():
        if isinstance(x := weight.tensor, StandIn) and weight.packed_size <= limit:
            x._supply.packed(x._number, True)
            limit -= weight.packed_size
    for weight in movable if is_gpu else ():
        if not weight.compressed and weight.like.nbytes <= limit:
            try:
                _replace_memory(weight, functools.partial(_pinned_copy, weight))
            except _core.OutOfMemoryError:  # The rest is staged.
                return 0
            weight.was_pinned_here = True
            limit -= weight.like.nbytes
    return limit


def unpin(weights: Sequence[Weight], device: torch.device) -> None:
    """Moves what `pin` moved back to PyTorch's own memory."""
    moved, freed = [x for x in weights if x.was_pinned_here or x.compressed], 0
    for weight in moved:
        _replace_memory(weight, functools.partial(_pageable_copy, weight))
        weight.was_pinned_here, weight.compressed = False, []
        freed += weight.size
        if freed >= _TRIM_BYTES or weight is moved[-1]:
            _core.trim("pinned" if device.type == "cuda" else "cpu")
            freed = 0
