"""Moves and converts many tensors as one batch, into what `Tensor.to` would give for each."""

import collections
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from .. import _core
from ._tensors import (
    DTYPES,
    PLAIN,
    as_device,
    converts_alike,
    is_dense,
    is_plain,
    overlapping,
    use_huge_pages,
)

Pair = tuple[torch.Tensor, torch.Tensor]
Jobs = Mapping[int, tuple[torch.Tensor, "Target"]]

# Up to so many tensors and bytes in all, PyTorch has moved them before a batch would have begun.
_FEW_TENSORS = 8
_FEW_BYTES = 4 << 20
# Among more tensors, the same holds for one of this size that stays on the host.
_SMALL_HOST_BYTES = 128 << 10
_HOST = torch.device("cpu")


class Target(NamedTuple):
    """The arguments of `Tensor.to`. None keeps what a tensor has."""

    device: torch.device | None
    dtype: torch.dtype | None
    non_blocking: bool = False
    memory_format: torch.memory_format | None = None
    copy: bool = False

    def for_weight(self, tensor: torch.Tensor, converts: bool) -> "Target":
        """Among many tensors, a memory format is meant for those with four or five axes."""
        if self.memory_format is None and (converts or self.dtype is None):
            return self
        has_format = self.memory_format is not None and tensor.ndim in (4, 5)
        return Target(
            self.device,
            self.dtype if converts else None,
            self.non_blocking,
            self.memory_format if has_format else None,
            self.copy,
        )

    def left_to(self, tensor: torch.Tensor) -> torch.Tensor:
        """Calls the tensor's own `to`, without the defaults, which a subclass may not take."""
        if type(tensor) is torch.Tensor and self.memory_format is None:
            return tensor.to(self.device, self.dtype, self.non_blocking, self.copy)
        given = {name: value for name, value in self._asdict().items() if value not in _DEFAULTS}
        device = [given.pop("device")] if "device" in given else []
        return tensor.to(*device, **given)


_DEFAULTS = None, False


def is_eager() -> bool:
    """False under the transforms and modes that must see every operation."""
    return not (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch.autograd.forward_ad._current_level >= 0
    )


def are_few(tensors: Collection[torch.Tensor]) -> bool:
    return (
        len(tensors) <= _FEW_TENSORS and sum(x.numel() * x.itemsize for x in tensors) <= _FEW_BYTES
    )


def may_differ(tensor: torch.Tensor, target: Target) -> bool:
    """Whether PyTorch may give NaN where we saturate, or return before a download has ended."""
    return target.dtype is torch.float8_e4m3fn or (target.non_blocking and tensor.is_cuda)


def _in_full(target: Target, device: torch.device, dtype: torch.dtype) -> Target | None:
    """The target without its Nones, or None if such a tensor has no part in a batch."""
    new_device = device if target.device is None else as_device(target.device)
    new_dtype = target.dtype or dtype
    if new_device.type not in ("cpu", "cuda", "meta") or new_dtype not in DTYPES:
        return None
    if (new_device, new_dtype) == (device, dtype) and not target.copy:
        return None
    layout = torch.preserve_format if target.memory_format is None else target.memory_format
    return Target(new_device, new_dtype, target.non_blocking, layout, target.copy)


def _gains(tensor: torch.Tensor, target: Target) -> bool:
    """Whether a batch of many moves it faster than PyTorch. The target is in full."""
    if target.device != tensor.device:
        return True
    if tensor.is_cuda:  # PyTorch's plain casts are bound by the GPU's memory too.
        return target.memory_format is not torch.preserve_format
    return bool(tensor.nbytes > _SMALL_HOST_BYTES)


def _choose_batch(jobs: Jobs) -> tuple[Jobs, set[int]]:
    """The jobs that a batch does, with their targets in full, and those that share a storage."""
    stored = {
        key: x for key, (x, _) in jobs.items() if type(x) in PLAIN and torch._C._has_storage(x)
    }
    storages = list(map(torch._C._storage_address, stored.values()))
    sharing = set()
    if len(set(storages)) < len(storages):
        users = collections.Counter(storages)
        sharing = {key for key, storage in zip(stored, storages, strict=True) if users[storage] > 1}
    needed = sharing.union(key for key in stored if may_differ(*jobs[key]))
    if not needed and are_few(stored.values()):
        return {}, sharing
    batch, in_full = {}, functools.cache(_in_full)
    for key, x in stored.items():
        target = in_full(jobs[key][1], x.device, x.dtype)
        if target and (key in needed or _gains(x, target)) and is_plain(x) and x.numel():
            batch[key] = x, target
    return batch, sharing


def _keeps_strides(tensor: torch.Tensor, target: Target) -> bool:
    if target.memory_format == torch.preserve_format:
        return is_dense(tensor)
    return bool(tensor.is_contiguous(memory_format=target.memory_format))


def _tied_groups(jobs: Jobs, sharing: set[int]) -> Iterator[list[int]]:
    """The tensors of a group share memory, and can go on doing so with the strides they have."""
    dense = {key: job[0] for key, job in jobs.items() if key in sharing and _keeps_strides(*job)}
    yield from ([key] for key in jobs if key not in dense)
    for group in overlapping(dense):
        kinds: dict[object, list[int]] = {}
        for key in group:
            x, target = jobs[key]
            kind = (x.dtype, target.dtype, x.untyped_storage()._cdata) if len(group) > 1 else None
            kinds.setdefault(kind, []).append(key)
        yield from kinds.values()


def _allocate(tensors: list[torch.Tensor], target: Target) -> tuple[Pair, list[torch.Tensor]]:
    """For a tied group: a destination and a source to copy, and the results in that destination."""
    src = first = tensors[0]
    if len(tensors) > 1:
        offsets = [each.storage_offset() - first.storage_offset() for each in tensors]
        size = max(at + each.numel() for at, each in zip(offsets, tensors, strict=True))
        src = first.detach().as_strided([size], [1])
    dst = torch.empty_like(
        src,
        device=target.device,
        dtype=target.dtype,
        memory_format=target.memory_format if src is first else torch.contiguous_format,
        pin_memory=target.non_blocking and src.is_cuda and target.device == _HOST,
    )
    if src is first:
        return (dst, src), [dst]
    return (dst, src), [
        dst.as_strided(each.shape, each.stride(), at).detach()
        for at, each in zip(offsets, tensors, strict=True)
    ]


def _copy(pairs: list[Pair], non_blocking: bool) -> None:
    dsts, srcs = [], []
    for dst, src in pairs:
        if dst.is_meta:
            continue
        # Only PyTorch can tell its pinned allocator how long a queued upload needs the source.
        is_queued = non_blocking and dst.is_cuda and src.is_cpu and src.is_pinned()
        if is_queued or not converts_alike(src.dtype, dst.dtype):
            # A write through `data` leaves the version counter at 0.
            dst.data.copy_(src.detach(), non_blocking=is_queued)
        else:
            dsts.append(dst)
            srcs.append(src)
    if dsts:
        gpu = dsts[0].get_device()
        # Queued as PyTorch's own work is, so that its allocator gets the sources back at once.
        is_queued = gpu >= 0 and all(each.get_device() == gpu for each in srcs + dsts)
        _core._fill_new(dsts, srcs, torch.cuda.current_stream(gpu) if is_queued else None)


def move_all(
    jobs: Iterable[tuple[torch.Tensor, Target]],
    otherwise: Callable[[Target, torch.Tensor], torch.Tensor] = Target.left_to,
) -> dict[int, torch.Tensor]:
    """By `id`, each tensor on its target. `otherwise` moves those that have no part in a batch."""
    by_id = {id(job[0]): job for job in jobs}
    batch, sharing = _choose_batch(by_id if is_eager() else {})
    moved = {key: otherwise(target, x) for key, (x, target) in by_id.items() if key not in batch}
    if not batch:
        return moved
    pairs = []
    for keys in _tied_groups(batch, sharing):
        pair, results = _allocate([batch[key][0] for key in keys], batch[keys[0]][1])
        pairs.append(pair)
        moved.update(zip(keys, results, strict=True))
    non_blocking = any(target.non_blocking for _, target in batch.values())
    use_huge_pages(dst for dst, src in pairs if not (non_blocking and src.is_cuda))  # Not pinned.
    _copy(pairs, non_blocking)
    for key, (tensor, _) in batch.items():
        if tensor.requires_grad and torch.is_grad_enabled():
            moved[key] = _Move.apply(tensor, [moved[key]])
    return moved


def move(tensor: torch.Tensor, target: Target) -> torch.Tensor:
    return move_all([(tensor, target)])[id(tensor)]


class _Move(torch.autograd.Function):
    """Puts a move that is already done into the autograd graph."""

    @staticmethod
    def forward(context: Any, source: torch.Tensor, moved: list[torch.Tensor]) -> torch.Tensor:
        context.origin = Target(source.device, source.dtype)
        return moved[0]

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        if gradient.is_complex() and not context.origin.dtype.is_complex:
            gradient = gradient.real
        return move(gradient, context.origin), None
