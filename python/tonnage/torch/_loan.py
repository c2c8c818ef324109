"""Lends an optimizer's tensors to a save, and holds its next step until they have been copied."""

import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from .._jobs import Job
from ._containers import leaves
from ._pickled import Entry
from ._sharded import is_sharded
from ._tensors import is_strided

_WRAPPERS = "accelerate", "lightning", "pytorch_lightning"  # Their steps write no tensor.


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
        if hasattr(given, "_optimizer_step_pre_hooks") and not is_replayed:
            yield given
    elif given is not None:
        raise TypeError(f"optimizer is an optimizer or a list of them, not {type(given).__name__}")


def _is_worth_lending(x: torch.Tensor) -> bool:
    """A small tensor is copied in no time, and one on the host has no link to cross."""
    return bool(x.is_cuda and x.nbytes >= 64 << 10)


def _tensors_of(optimizer: torch.optim.Optimizer) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """Each with the plain tensor that holds this process's part of it."""
    owned = [[group["params"] for group in optimizer.param_groups], list(optimizer.state.values())]
    for x in leaves(owned):
        local = x._local_tensor if is_sharded(x) else x
        if is_strided(local) and _is_worth_lending(local) and not x.is_inference():
            yield x, local


class Loan:
    def __init__(self, optimizer: Any) -> None:
        self._optimizers = list(_optimizers(optimizer))
        self._lent: list[tuple[torch.Tensor, int]] = []
        self._held: list[tuple[torch.UntypedStorage, int]] = []
        self._process = os.getpid()
        self._is_over = threading.Event()

    def lend(self, entries: list[Entry]) -> list[Entry]:
        """Marks the entries that are the optimizers' tensors."""
        owned: dict[int, list[tuple[torch.Tensor, torch.Tensor]]] = {}
        for x, local in (pair for each in self._optimizers for pair in _tensors_of(each)):
            owned.setdefault(local.untyped_storage().data_ptr(), []).append((x, local))
        marked = []
        for entry in entries:
            data = entry.data
            pairs = owned.get(data.data_ptr(), []) if isinstance(data, torch.Tensor) else []
            # A storage may also hold tensors that aren't the optimizer's, such as buffers.
            if pairs and sum(local.nbytes for _, local in pairs) >= len(data):
                self._lent += [(x, x._version) for x, _ in pairs]
                storage = pairs[0][1].untyped_storage()
                self._held.append((storage, storage.data_ptr()))
                entry = entry._replace(is_lent=True)
            marked.append(entry)
        return marked

    def end(self) -> None:
        """Runs on the job's thread once the tensors have been copied."""
        changed = sum(x._version != version for x, version in self._lent)
        changed += sum(storage.data_ptr() != address for storage, address in self._held)
        self._lent, self._held = [], []
        self._is_over.set()
        if changed:
            raise RuntimeError(
                f"{changed} of the optimizer's tensors changed before the save had copied "
                "them, and not by its step; call save_async without the optimizer"
            )

    def hold_steps(self, job: Job[None]) -> None:
        def wait(*_: object) -> None:
            # A job that fails ends no loan, and a forked child has no job.
            while self._process == os.getpid() and not (self._is_over.wait(0.01) or job.done()):
                pass
            self._lent, self._held = [], []

        if self._lent:
            for optimizer in self._optimizers:
                _waits_of(optimizer).append(wait)


def _wait_before_step(optimizer: Any, *_: object) -> None:
    waits = _waits_of(optimizer)
    while waits:
        waits[0]()
        del waits[0]


def _waits_of(optimizer: Any) -> list[Any]:
    """A hook can't remove itself while the hooks run, so each optimizer keeps one for good."""
    if "_tonnage_waits" not in vars(optimizer):
        optimizer._tonnage_waits = []
        optimizer.register_step_pre_hook(_wait_before_step)
    waits: list[Any] = optimizer._tonnage_waits
    return waits
