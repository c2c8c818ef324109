"""Reads values out in pieces, so that a GPU isn't asked for each one."""

from collections.abc import Iterator
from typing import Any

from ._core import Array, Storage

_PIECE = 4096
_SHOWN = 8


def values(storage: Storage) -> Iterator[Any]:
    done = 0
    while piece := storage[done : done + _PIECE].tolist():
        yield from piece
        done += len(piece)


def _shown(storage: Storage) -> str:
    def texts(part: Storage) -> list[str]:
        return [f"{x:.8g}" if isinstance(x, float | complex) else str(x) for x in part.tolist()]

    if len(storage) <= _SHOWN:
        return ", ".join(texts(storage))
    return ", ".join([*texts(storage[:3]), "...", *texts(storage[-3:])])


def describe(x: Storage | Array) -> str:
    kind = f"dtype={x.dtype!r}, device={x.device!r}"
    if isinstance(x, Array):
        strides = "" if x.is_contiguous() else f", strides={x.strides}"
        opaque = f", opaque={x.opaque}" if x.opaque else ""
        return f"tonnage.Array(shape={x.shape}{strides}, {kind}{opaque})"
    try:
        shown = _shown(x)
    except RuntimeError:  # After a fork, or during a graph capture, the GPU can't be asked.
        shown = "..."
    return f"{x.type()}([{shown}], size={len(x)}, {kind})"
