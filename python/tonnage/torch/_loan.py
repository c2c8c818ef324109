"""Lends an optimizer's tensors to a save, and holds its next step until they have been copied.

No hook sees every other write. The library notices those, by the tensors' CRCs, and fails the save.
"""

import collections
import functools
import operator
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._jobs import Job
from ._containers import leaves
from ._pickled import Entry
from ._sharded import is_sharded
from ._tensors import is_strided

_WRAPPERS = "accelerate", "lightning", "pytorch_lightning"  # Their steps write no tensor.


def _is_within_a_step() -> bool:
    """A closure or a hook may save. No hook of ours could then hold up the rest of that step."""
    step = torch.optim.Optimizer.profile_hook_step(print).__code__
    return any(frame.f_code is step for frame, _ in traceback.walk_stack(None))


def _optimizers(given: Any) -> Iterator[torch.optim.Optimizer]:
    """Leaves out one whose step may write the tensors before it runs a hook of ours."""
    if isinstance(given, list | tuple):
        for each in given:
            yield from _optimizers(each)
    elif hasattr(given, "optimizer"):
        if type(given).__module__.partition(".")[0] in _WRAPPERS:
            yield from _optimizers(given.optimizer)
    elif isinstance(given, torch.optim.Optimizer):
        is_replayed = any(group.get("capturable") for group in given.param_groups)
        if hasattr(given, "_optimizer_step_pre_hooks") and not (is_replayed or _is_within_a_step()):
            yield given
    elif given is not None:
        raise TypeError(f"optimizer is an optimizer or a list of them, not {type(given).__name__}")


def _is_worth_lending(x: torch.Tensor) -> bool:
    """A small tensor is copied in no time, and one on the host has no link to cross."""
    return bool(x.is_cuda and x.nbytes >= 64 << 10)


def _tensors_of(optimizer: torch.optim.Optimizer, only_state: bool) -> Iterator[torch.Tensor]:
    """The plain tensors that hold this process's part of the parameters and the state."""
    parameters = [] if only_state else [group["params"] for group in optimizer.param_groups]
    for x in leaves([parameters, list(optimizer.state.values())]):
        local = x._local_tensor if is_sharded(x) else x
        if is_strided(local) and _is_worth_lending(local) and not x.is_inference():
            yield local


class _HeldState:
    """Stands in for `optimizer.state`. Any use waits, and puts the real dict back."""

    def __init__(self, optimizer: Any, wait: Callable[[], None]) -> None:
        self._optimizer, self._state, self._wait = optimizer, optimizer.state, wait
        optimizer.state = self

    def release(self) -> Any:
        self._wait()
        if self._optimizer.state is self:
            self._optimizer.state = self._state
        return self._state

    def __getattr__(self, name: str) -> Any:
        return getattr(self.release(), name)

    # Python looks special names up in the class, and never asks `__getattr__` for them.
    for _name in (
        *("__class__", "__contains__", "__delitem__", "__eq__", "__getitem__"),
        *("__iter__", "__len__", "__or__", "__reduce_ex__", "__repr__", "__setitem__"),
    ):
        vars()[_name] = property(operator.methodcaller("__getattr__", _name))


class Loan:
    def __init__(self, optimizer: Any, only_state: bool = False) -> None:
        # Only PyTorch's own optimizers are known to reach their state through `state` alone.
        self._optimizers = [
            each
            for each in _optimizers(optimizer)
            if not only_state or type(each).__module__.startswith("torch.optim.")
        ]
        self._only_state = only_state
        self._held: list[tuple[torch.UntypedStorage, int]] = []  # Each with its address.
        self._process = os.getpid()
        self._is_over = threading.Event()

    def lend(self, entries: list[Entry]) -> list[Entry]:
        """Marks the entries that are the optimizers' tensors, and keeps their memory alive."""
        owned: collections.Counter[int] = collections.Counter()
        for x in (x for each in self._optimizers for x in _tensors_of(each, self._only_state)):
            owned[x.untyped_storage().data_ptr()] += x.nbytes
        marked = []
        for entry in entries:
            data = entry.data
            # A storage may also hold tensors that aren't the optimizer's, such as buffers.
            if not isinstance(data, bytes) and owned[data.data_ptr()] >= data.nbytes() > 0:
                self._held.append((data, data.data_ptr()))
                entry = entry._replace(is_lent=True)
            marked.append(entry)
        return marked

    def end(self) -> None:
        """Runs on the job's thread once the tensors have been copied."""
        has_moved = any(storage.data_ptr() != address for storage, address in self._held)
        self._held = []
        self._is_over.set()
        if has_moved:
            raise RuntimeError(
                "the storage of one of the optimizer's tensors was resized before the save had "
                "copied it; leave `optimizer` out"
            )

    def hold_steps(self, job: Job[None]) -> None:
        def wait(*_: object) -> None:
            # A job that fails ends no loan, and a forked child has no job.
            while self._process == os.getpid() and not (self._is_over.wait(0.01) or job.done()):
                pass
            self._held = []

        if self._held:
            _hook_all_steps()
            for optimizer in self._optimizers:
                hold = _HeldState(optimizer, wait).release if self._only_state else wait
                vars(optimizer).setdefault("_tonnage_waits", []).append(hold)


def _wait_before_step(optimizer: Any, *_: object) -> None:
    waits = getattr(optimizer, "_tonnage_waits", [])
    while waits:
        waits[0]()
        del waits[0]


@functools.cache
def _hook_all_steps() -> None:
    """Other hooks are a part of the step and may write, so ours runs before them all."""
    hook: Any = register_optimizer_step_pre_hook(_wait_before_step)
    hook.hooks_dict_ref().move_to_end(hook.id, last=False)
