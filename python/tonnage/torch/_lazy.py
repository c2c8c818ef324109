"""A tensor that hasn't been read yet, and knows which ranges of a checkpoint it is made of.

A library's loader renames, splits, transposes and stacks weights with PyTorch's operations. On a
lazy tensor, an operation that only moves or casts numbers gives another lazy tensor, and costs no
memory. Any other operation reads its operands, and gives an ordinary tensor. So a lazy tensor
behaves like the real one, and the finished weights can be read straight into place in one job.
"""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .. import Checkpoint, Joined, Strided, TensorInfo
from .._arrangements import Arrangement
from ._framework import PyTorch
from ._tensors import DTYPES, as_device, converts_alike

aten = torch.ops.aten

_MOST_RUNS = 1024  # An index with more runs of consecutive numbers is applied to the real tensor.


@dataclasses.dataclass
class _Memory:
    """The row-major array that a lazy tensor shares with its views."""

    checkpoint: Checkpoint
    source: Arrangement
    shape: tuple[int, ...]
    stored: torch.dtype
    """The dtype that the checkpoint lists."""
    values: torch.Tensor | None = None
    """Set by the first write to the array, after which `source` no longer describes it."""


def can_read_as(stored: torch.dtype, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether a read gives what PyTorch's `to` would."""
    return device.type in ("cpu", "cuda") and dtype in DTYPES and converts_alike(stored, dtype)


class Lazy(torch.Tensor):
    """Its shape and strides are those of a view of `memory`."""

    memory: _Memory
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def of(memory: _Memory, dtype: torch.dtype, device: torch.device, *view: Any) -> "Lazy":
        """`view` is a shape, strides and an offset. The default is all of the memory."""
        layout = view or (memory.shape,)
        lazy: Lazy = torch.Tensor._make_wrapper_subclass(Lazy, *layout, dtype=dtype, device=device)
        lazy.memory = memory
        return lazy

    @staticmethod
    def stored(
        checkpoint: Checkpoint, info: TensorInfo, dtype: torch.dtype, device: torch.device
    ) -> "Lazy":
        memory = _Memory(checkpoint, info.name, info.shape, getattr(torch, info.dtype))
        return Lazy.of(memory, dtype, device)

    @property
    def is_unread(self) -> bool:
        return self.memory.values is None

    @property
    def source(self) -> Arrangement:
        """Where an unread tensor's numbers lie."""
        if self.shape == self.memory.shape and self.is_contiguous():
            return self.memory.source
        offset = int(self.storage_offset())
        return Strided(self.memory.source, tuple(self.shape), self.stride(), offset)

    def on(self, device: torch.device) -> "Lazy":
        """An unread tensor that is to be read to that device."""
        if device == self.device:
            return self
        memory = dataclasses.replace(self.memory, source=self.source, shape=tuple(self.shape))
        return Lazy.of(memory, self.dtype, device)

    def read(self) -> torch.Tensor:
        """An ordinary tensor with the same values."""
        if self.memory.values is None:
            name = self.source if isinstance(self.source, str) else "weight"
            return read_all({name: self})[name]
        return self.memory.values.as_strided(self.shape, self.stride(), self.storage_offset())

    def writable(self) -> torch.Tensor:
        """An ordinary tensor that shares its memory with this one and with its views."""
        if self.memory.values is None:
            self.memory.values = Lazy.of(self.memory, self.dtype, self.device).read()
        return self.read()

    # These go to a tensor's memory without passing through __torch_dispatch__.
    def data_ptr(self) -> int:
        return int(self.writable().data_ptr())

    def numpy(self, *, force: bool = False) -> Any:
        return self.writable().numpy(force=force)

    def tolist(self) -> Any:
        return self.read().tolist()

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        if not isinstance(value, Lazy):
            values = value.detach().clone(memory_format=torch.contiguous_format)
            memory = dataclasses.replace(self.memory, shape=tuple(value.shape), values=values)
            value = Lazy.of(memory, value.dtype, value.device)
        torch._C.TensorBase.data.__set__(self, value)
        self.memory = value.memory

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _: object, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if op in _TRACED and (traced := _TRACED[op](*args, **kwargs)) is not None:
            return traced
        # In inference mode, PyTorch leaves operations such as `reshape` in one piece.
        if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        if op is aten._unsafe_view.default or (op.is_view and op not in _REINTERPRETING):
            return _view(op, *args, **kwargs)
        if torch.Tag.inplace_view in op.tags and op.overloadpacket not in (aten.set_, aten.resize_):
            with torch._C._DisableTorchDispatch():  # It changes only the shape and the strides.
                return op(*args, **kwargs)
        return _compute(op, args, kwargs)


def read_all(tensors: Mapping[str, Lazy]) -> dict[str, torch.Tensor]:
    """Does `read` for each tensor, in one job for each checkpoint and device."""
    jobs: dict[tuple[Checkpoint, torch.device], dict[str, Lazy]] = {}
    results = {name: lazy.read() for name, lazy in tensors.items() if not lazy.is_unread}
    for name, lazy in tensors.items():
        if lazy.is_unread:
            jobs.setdefault((lazy.memory.checkpoint, lazy.device), {})[name] = lazy
    for (checkpoint, device), job in jobs.items():
        listing, dsts = prepare_read(checkpoint, device, job)
        listing.read_into(dsts)
        results |= dsts
    return results


def prepare_read(
    checkpoint: Checkpoint, device: torch.device, tensors: Mapping[str, Lazy]
) -> tuple[Checkpoint, dict[str, torch.Tensor]]:
    """A checkpoint that lists the tensors under those names, and an empty tensor for each."""
    sources = {name: lazy.source for name, lazy in tensors.items()}
    is_listed = all(name == source for name, source in sources.items())
    listing = checkpoint if is_listed else checkpoint.rearrange(sources)
    shapes = [tuple(lazy.shape) for lazy in tensors.values()]
    dsts = PyTorch(device).empty(shapes, [DTYPES[lazy.dtype] for lazy in tensors.values()])
    return listing, dict(zip(tensors, dsts, strict=True))


def _compute(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Runs the operation on ordinary tensors."""
    schema = op._schema.arguments
    given = dict(zip((each.name for each in schema), args, strict=False), **kwargs)
    written = [given.get(x.name) for x in schema if x.alias_info and x.alias_info.is_write]
    for lazy in tree_leaves(written):
        if isinstance(lazy, Lazy):
            lazy.writable()
    real_args, real_kwargs = tree_map_only(Lazy, Lazy.read, (args, kwargs))
    result = op(*real_args, **real_kwargs)
    return written[0] if len(written) == len(op._schema.returns) == 1 else result


def _view(op: Any, x: Lazy, *args: Any, **kwargs: Any) -> Any:
    """PyTorch works out the views' strides on the meta device."""

    def as_lazy(view: torch.Tensor) -> Lazy:
        return Lazy.of(
            x.memory, x.dtype, x.device, view.shape, view.stride(), view.storage_offset()
        )

    whole = torch.empty(x.memory.shape, dtype=x.dtype, device="meta")
    views = op(whole.as_strided(x.shape, x.stride(), x.storage_offset()), *args, **kwargs)
    return as_lazy(views) if isinstance(views, torch.Tensor) else list(map(as_lazy, views))


# Each of the following gives None if its result isn't a rearrangement of a checkpoint's numbers.


def _copy(x: Lazy, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> Lazy | None:
    stored, dtype = x.memory.stored, dtype or x.dtype
    device = x.device if device is None else as_device(device)
    # A read rounds once, so a second cast must start from the stored numbers.
    is_widened = stored.is_floating_point and x.is_floating_point() and x.itemsize > stored.itemsize
    rounds_once = x.dtype in (stored, dtype) or is_widened
    if not (x.is_unread and rounds_once and can_read_as(stored, dtype, device)):
        return None
    return Lazy.of(_Memory(x.memory.checkpoint, x.source, tuple(x.shape), stored), dtype, device)


def join(parts: Sequence[Any], axis: int, *, is_new_axis: bool) -> Lazy | None:
    """Does `stack` or `cat`."""
    if not all(isinstance(x, Lazy) and x.is_unread and x.numel() for x in parts):
        return None
    first, ndim = parts[0], parts[0].ndim + is_new_axis
    if not -ndim <= axis < ndim:
        return None
    axis %= ndim
    shapes, sources = [x.shape for x in parts], [x.source for x in parts]
    kinds = {(x.memory.checkpoint, x.memory.stored, x.dtype, x.device) for x in parts}
    if is_new_axis:
        if len(set(shapes)) > 1:
            return None
        shapes = [(*first.shape[:axis], 1, *first.shape[axis:])] * len(parts)
        strides = tuple(math.prod(shapes[0][n + 1 :]) for n in range(ndim))
        sources = [Strided(source, shapes[0], strides) for source in sources]
    if len(kinds) > 1 or len({(len(x), x[:axis], x[axis + 1 :]) for x in set(shapes)}) > 1:
        return None
    shape = (*shapes[0][:axis], sum(x[axis] for x in shapes), *shapes[0][axis + 1 :])
    source = Joined(tuple(sources), axis)
    memory = _Memory(first.memory.checkpoint, source, shape, first.memory.stored)
    return Lazy.of(memory, first.dtype, first.device)


def _index(x: torch.Tensor, indices: Sequence[torch.Tensor | None]) -> Lazy | None:
    """Follows a list of indices on one axis, such as a permutation of attention heads."""
    *skipped, index = indices
    if not isinstance(x, Lazy) or index is None or any(each is not None for each in skipped):
        return None
    axis = len(skipped)
    if index.ndim != 1 or index.dtype != torch.int64 or not (numbers := index.tolist()):
        return None
    starts = [n for n in range(len(numbers)) if n == 0 or numbers[n] != numbers[n - 1] + 1]
    if len(starts) > _MOST_RUNS or min(numbers) < 0 or max(numbers) >= x.shape[axis]:
        return None
    runs = itertools.pairwise([*starts, len(numbers)])
    parts = [_view(aten.narrow.default, x, axis, numbers[a], b - a) for a, b in runs]
    return join(parts, axis, is_new_axis=False)


_TRACED: dict[Any, Callable[..., Lazy | None]] = {
    aten._to_copy.default: _copy,
    aten.clone.default: _copy,
    aten.cat.default: lambda parts, dim=0: join(parts, dim, is_new_axis=False),
    aten.stack.default: lambda parts, dim=0: join(parts, dim, is_new_axis=True),
    aten.index.Tensor: _index,
}
# The views that give the same bytes another meaning.
_REINTERPRETING = {
    *(aten.view.dtype, aten.view_as_real.default, aten.view_as_complex.default),
    *(aten._conj.default, aten._neg_view.default),
}
