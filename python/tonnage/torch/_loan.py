"""Lends an optimizer's tensors to a save, and holds its next step until they have been copied."""

import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from .._jobs import Job
from ._containers import leaves
from ._pickled import Entry
from ._tensors import is_strided

_LEAST_LENT_BYTES = 64 << 10  # A smaller tensor is copied at once, as is a step's count.


def _optimizers(given: Any) -> Iterator[torch.optim.Optimizer]:
    if isinstance(given, list | tuple):
        for each in given:
            yield from _optimizers(each)
    elif hasattr(given, "optimizer"):  # The wrappers of Accelerate and Lightning.
        yield from _optimizers(given.optimizer)
    elif isinstance(given, torch.optim.Optimizer):
        yield given
    elif given is not None:
        raise TypeError(f"optimizer is an optimizer or a list of them, not {type(given).__name__}")


def _tensors_of(optimizer: torch.optim.Optimizer) -> Iterable[torch.Tensor]:
    """Those that only its step changes. A step that a graph replays runs no hook to wait in."""
    if any(group.get("capturable") for group in optimizer.param_groups):
        return ()
    owned = [[group["params"] for group in optimizer.param_groups], list(optimizer.state.values())]
    return filter(is_strided, leaves(owned))


class Loan:
    def __init__(self, optimizer: Any) -> None:
        self._optimizers = list(_optimizers(optimizer))
        self._lent: list[tuple[torch.Tensor, int]] = []
        self._held: list[object] = []
        self._is_over = threading.Event()

    def lend(self, entries: list[Entry]) -> list[Entry]:
        """Marks the entries that are the optimizers' tensors."""
        owned: dict[int, list[torch.Tensor]] = {}
        for x in (x for each in self._optimizers for x in _tensors_of(each)):
            if x.nbytes >= _LEAST_LENT_BYTES and not x.is_inference():
                owned.setdefault(x.untyped_storage().data_ptr(), []).append(x)
        marked = []
        for entry in entries:
            data = entry.data
            tensors = owned.get(data.data_ptr(), []) if isinstance(data, torch.Tensor) else []
            # A storage may also hold tensors that aren't the optimizer's, such as buffers.
            if tensors and sum(x.nbytes for x in tensors) >= len(data):
                self._lent += [(x, x._version) for x in tensors]
                self._held.append(data)
                entry = entry._replace(is_lent=True)
            marked.append(entry)
        return marked

    def end(self) -> None:
        """Runs on the job's thread once the tensors have been copied."""
        changed = [x for x, version in self._lent if x._version != version]
        self._lent, self._held = [], []
        self._is_over.set()
        if changed:
            raise RuntimeError(
                f"{len(changed)} of the optimizer's tensors changed before the save had copied "
                "them, and not by its step; call save_async without the optimizer"
            )

    def hold_steps(self, job: Job[None]) -> None:
        def wait(*_: object) -> None:
            # A job that fails or is cancelled ends no loan.
            while not (self._is_over.wait(0.01) or job.done()):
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
