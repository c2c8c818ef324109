"""Splits an index into the part of a tensor to read, and the index to apply to that part."""

import operator
from typing import Any, NamedTuple

Steps = tuple[int, int, int]
"""The first index on an axis, their count, and the step between them."""


class Selection(NamedTuple):
    box: list[Steps]
    """For the first axes. The others are read whole."""
    rows: list[int] | None
    """The indices to read on the first axis, if they are listed."""
    shape: tuple[int, ...]
    """Of what is read."""
    rest: tuple[Any, ...]


def _is_integer(x: Any) -> bool:
    """A bool adds an axis, as None does, and a vector of one keeps its axis."""
    is_bool = isinstance(x, bool) or "bool" in str(getattr(x, "dtype", ""))
    return hasattr(x, "__index__") and getattr(x, "ndim", 0) == 0 and not is_bool


def _in_range(index: int, axis: int, length: int) -> int:
    if not -length <= index < length:
        raise IndexError(f"index {index} is out of range for axis {axis}, of length {length}")
    return index % length


def _listed_rows(x: Any) -> list[int] | None:
    """The integers of a list or a vector of them. PyTorch takes a vector of bytes as a mask."""
    if getattr(x, "ndim", 0) == 1 and str(x.dtype).endswith(("int32", "int64")):
        x = x.tolist()
    return x if isinstance(x, list) and set(map(type, x)) == {int} else None


def select(shape: tuple[int, ...], index: Any) -> Selection:
    """Integers and slices narrow the read, and so does a list of rows that comes first.

    From any other kind of index on, the axes are read whole, and the array's own library does the
    indexing. Raises IndexError, or ValueError for a step that isn't positive.
    """
    parts = list(index) if isinstance(index, tuple) else [index]
    box: list[Steps] = []
    rest: list[Any] = []
    rows = _listed_rows(parts[0]) if parts and shape else None
    if rows is not None:
        if min(rows) < 0 or max(rows) >= shape[0]:
            rows = [_in_range(row, 0, shape[0]) for row in rows]
        box.append((0, shape[0], 1))
        rest.append(slice(None))
    for at in range(len(rest), len(parts)):
        part, axis = parts[at], len(box)
        later = [x for x in parts[at + 1 :] if x is not None]
        if part is ... and all(isinstance(x, slice) or _is_integer(x) for x in later):
            box += [(0, length, 1) for length in shape[axis : max(len(shape) - len(later), 0)]]
        elif isinstance(part, slice) or _is_integer(part):
            if isinstance(part, slice) and (step := part.indices(0)[2]) < 0:
                raise ValueError(f"a slice's step must be positive, and this one is {step}")
            if axis == len(shape):
                raise IndexError(f"too many indices for a tensor with {len(shape)} axes")
            if isinstance(part, slice):
                begin, end, step = part.indices(shape[axis])
                box.append(
                    (max(begin, 0), len(range(begin, end, step)), min(step, shape[axis] + 1))
                )
                part = slice(None)
            else:
                box.append((_in_range(operator.index(part), axis, shape[axis]), 1, 1))
                part = 0
        elif part is not None:
            if rows is not None:  # The library pairs them with the other lists.
                rest[0] = list(range(len(rows)))
            rest += parts[at:]
            break
        rest.append(part)
    read = [*(count for _, count, _ in box), *shape[len(box) :]]
    if rows is not None:
        read[0] = len(rows)
    return Selection(box, rows, tuple(read), tuple(rest))
