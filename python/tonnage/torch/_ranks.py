"""Reads a checkpoint once among the ranks of a process group."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from .._files import Checkpoint, Slice, TensorInfo

Request = tuple[str, torch.Tensor, Slice | None]

_RELAYED_BYTES = 64 << 20


class Part(NamedTuple):
    """A contiguous range of a tensor's elements, and the rank that reads it."""

    rank: int
    name: str
    slice: Slice | None
    begin: int
    end: int


def plan(tensors: Sequence[TensorInfo], ranks: int) -> list[Part]:
    """Cuts the files into one even run of bytes for each rank, between whole rows."""
    total = sum(info.nbytes for info in tensors)
    parts = []
    start = 0
    for info in (each for each in tensors if each.nbytes):
        axis = next((axis for axis, size in enumerate(info.shape) if size > 1), None)
        rows = 1 if axis is None else info.shape[axis]
        row_bytes, row_size = info.nbytes // rows, math.prod(info.shape) // rows
        row = 0
        while row < rows:
            rank = (start + row * row_bytes) * ranks // total
            next_share = -(-(rank + 1) * total // ranks)
            end = min(rows, -(-(next_share - start) // row_bytes))
            rows_read = None if axis is None else Slice(axis, row, end)
            parts.append(Part(rank, info.name, rows_read, row * row_size, end * row_size))
            row = end
        start += info.nbytes
    return parts


def from_all(value: object, group: Any, device: torch.device) -> list[Any]:
    """The value that each rank gave."""
    values: list[Any] = [None] * dist.get_world_size(group)
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        dist.all_gather_object(values, value, group)
    return values


@contextlib.contextmanager
def together(group: Any, device: torch.device) -> Iterator[list[object]]:
    """If any rank fails within this, all raise at its end, and none is left waiting.

    They also raise unless they have all put the same facts in the list that it gives.
    """
    facts: list[object] = []
    if group is None:
        yield facts
        return
    if dist.get_rank(group) < 0:
        raise ValueError("this rank is not in the group; only its members make the call")

    def exchange(failure: str | None) -> list[Any]:
        return from_all((failure, hashlib.sha256(repr(facts).encode()).digest()), group, device)

    try:
        yield facts
    except Exception as error:
        exchange(str(error))
        raise
    outcomes = exchange(None)
    for rank, (failure, _) in enumerate(outcomes):
        if failure is not None:
            raise RuntimeError(f"rank {rank} couldn't read its share: {failure}")
    if len({digest for _, digest in outcomes}) > 1:
        raise ValueError("the ranks' checkpoints, or the dtypes that they ask for, differ")


def facts_of(checkpoint: Checkpoint, dsts: Mapping[str, torch.Tensor]) -> list[object]:
    return [checkpoint.tensors, checkpoint.metadata, [(n, x.dtype) for n, x in dsts.items()]]


def _broadcast(piece: torch.Tensor, rank: int, group: Any) -> Any:
    source = dist.get_global_rank(group, rank)
    piece = piece.view(torch.uint8)  # The engines lack some dtypes.
    if not piece.is_cpu or "cpu:" in dist.get_backend_config(group):
        return dist.broadcast(piece, source, group, async_op=True)
    for run in piece.split(_RELAYED_BYTES):  # NCCL carries only a GPU's memory.
        is_source = rank == dist.get_rank(group)
        on_gpu = run.cuda() if is_source else torch.empty_like(run, device="cuda")
        send = dist.broadcast(on_gpu, source, group, async_op=True)
        send.wait()
        if not is_source:
            run.copy_(on_gpu)
    return send


def read(
    checkpoint: Checkpoint,
    dsts: Mapping[str, torch.Tensor],
    group: Any,
    device: torch.device,
    read_share: Callable[[list[Request]], None] | None = None,
) -> None:
    """Fills the destinations, which are in the order of the files.

    Each rank reads its share: with `read_share`, or else with `read_into`.
    """
    if group is None:
        checkpoint.read_into(dsts)
        return
    with together(group, device):
        parts = plan([checkpoint.tensors[name] for name in dsts], dist.get_world_size(group))
        rows = {name: dst.contiguous() for name, dst in dsts.items()}
        pieces = [rows[part.name].view(-1)[part.begin : part.end] for part in parts]
        (read_share or checkpoint.read_into)(
            [
                (part.name, piece, part.slice)
                for part, piece in zip(parts, pieces, strict=True)
                if part.rank == dist.get_rank(group)
            ]
        )
        # The rank that has a tensor's start checks its CRC, as no rank may have read all of it.
        begun = {x.name for x in parts if x.rank == dist.get_rank(group) and x.begin == 0}
        checkpoint._open().check([n for n, name in enumerate(checkpoint) if name in begun])
    sends = [_broadcast(piece, part.rank, group) for part, piece in zip(parts, pieces, strict=True)]
    for send in sends:
        send.wait()
    for name, dst in dsts.items():
        if rows[name] is not dst:
            dst.copy_(rows[name])
        torch.autograd.graph.increment_version(dst)  # A broadcast doesn't tell autograd.
