"""Makes PyTorch's operations raise on a sleeping tensor, where their kernels would fault.

Every operation asks its tensors' storages for their addresses, and a storage has a flag that turns
the question into an error. The flag is set while the region sleeps. That covers each view of the
storage, those that autograd has saved too, and costs awake tensors nothing.

PyTorch keeps no list of storages, so they are found among the objects of Python's collector, and in
autograd's graphs.
"""

import contextlib
import ctypes
import functools
import gc
import itertools
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .._warnings import warn
from ._compile import CompileError, compiled

_MESSAGE = "this tensor's region is asleep; wake it first"
_one_at_a_time = threading.RLock()  # So that no region takes the storages of another for its own.


class _Flag(NamedTuple):
    """Both take the address of a storage's C++ object."""

    set: Callable[[int], object]
    clear: Callable[[int], object]


@functools.cache
def _flag() -> _Flag | None:
    if hasattr(torch._C, "_clear_storage_data_ptr_access_error_msg"):
        return _Flag(
            lambda storage: torch._C._set_storage_data_ptr_access_error_msg(storage, _MESSAGE),
            torch._C._clear_storage_data_ptr_access_error_msg,
        )
    try:
        adapter = compiled("_sleepers.cpp", "-fno-access-control")
    except CompileError as error:
        warn(
            f"the adapter that guards sleeping tensors can't be built: {error}. Regions work "
            "without it, but an operation on a sleeping tensor then ends CUDA for the process"
        )
        return None
    return _Flag(
        lambda storage: adapter.tonnage_lock(ctypes.c_void_p(storage), _MESSAGE.encode()),
        lambda storage: adapter.tonnage_unlock(ctypes.c_void_p(storage)),
    )


def _instances(base: type) -> list[Any]:
    classes = [base]
    for each in classes:
        classes.extend(type.__subclasses__(each))
    objects = gc.get_objects()  # Often a million, so no Python code runs for each.
    return list(itertools.compress(objects, map(set(classes).__contains__, map(type, objects))))


def _with_saved(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Adds what their graphs have saved for a backward pass, which may have no Python object."""
    nodes, seen = [], {None}
    saved: list[object] = []
    for tensor in tensors:
        with contextlib.suppress(RuntimeError):  # Autograd has given up on some views.
            nodes.append(tensor.grad_fn)
    for node in nodes:
        if node not in seen:
            seen.add(node)
            nodes.extend(each for each, _ in node.next_functions)
            for name in (each for each in dir(node) if each.startswith("_raw_saved_")):
                with contextlib.suppress(RuntimeError):  # A backward pass has freed it.
                    slots = getattr(node, name)
                    saved += slots if isinstance(slots, tuple) else [slots]
    values = (getattr(each, "data", None) for each in saved)
    return tensors + [each for each in values if isinstance(each, torch.Tensor)]


def _storages(tensor: torch.Tensor) -> Iterator[torch.UntypedStorage]:
    """A gradient, or a sparse tensor's values, may have no Python object."""
    if torch._C._has_storage(tensor):
        yield tensor.untyped_storage()
    elif tensor.layout != torch.strided:
        yield (tensor._values() if tensor.is_sparse else tensor.values()).untyped_storage()
    if tensor.is_leaf and tensor.grad is not None:
        yield from _storages(tensor.grad)


class Sleepers:
    """The storages of one region, while it sleeps. It keeps none of them alive."""

    def __init__(self, device: torch.device, is_asleep: Callable[[int], bool]) -> None:
        self._device = device
        self._is_asleep = is_asleep
        self._flag = _flag()
        self._locked: list[StorageWeakRef] = []

    def _awake(self) -> dict[StorageWeakRef, int]:
        """The device's storages that are awake, with their addresses."""
        found = {}
        with torch._C.DisableTorchFunction():
            for tensor in _with_saved(_instances(torch.Tensor)):
                # A wrapper has no address, and a locked storage doesn't give it.
                with contextlib.suppress(RuntimeError):
                    for storage in _storages(tensor):
                        if storage.device == self._device:
                            found[StorageWeakRef(storage)] = storage.data_ptr()
        return {each: at for each, at in found.items() if not self._is_asleep(at)}

    @contextlib.contextmanager
    def locking(self) -> Iterator[None]:
        """Locks the storages that fall asleep within the block."""
        with _one_at_a_time:
            awake = self._awake() if self._flag else {}
            try:
                yield
            finally:
                for storage, address in awake.items():
                    if self._flag and self._is_asleep(address):
                        self._locked.append(storage)
                        self._flag.set(storage.cdata)  # A weak reference keeps the C++ object.

    def unlock(self) -> None:
        with _one_at_a_time:
            while self._flag and self._locked:
                storage = self._locked.pop()
                self._flag.clear(storage.cdata)
