"""Describes tensors that are made of a checkpoint's tensors, for `Checkpoint.rearrange`."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

Arrangement: TypeAlias = "str | Strided | Joined"
"""A tensor's name, or one of the two classes. They nest up to 64 deep."""


@dataclasses.dataclass(frozen=True)
class Strided:
    """A view, as `as_strided` gives it. It counts its source's elements in row-major order."""

    source: Arrangement
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int = 0


@dataclasses.dataclass(frozen=True)
class Joined:
    """Tensors of one dtype end to end on an axis, as `cat` gives them."""

    sources: Sequence[Arrangement]
    axis: int = 0
