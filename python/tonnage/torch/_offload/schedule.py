"""Decides when each weight of an offloaded model comes to the device, and when it leaves.

Weights are fetched in the predicted order, as far ahead as the budget allows. A weight leaves only
when its room is needed, and never while it is in use. Nothing here touches a tensor or a device.
"""

import collections
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

from .order import Order
from .residents import choose_residents


class Step(NamedTuple):
    """A module's call, or a read of one weight from outside its module."""

    weights: tuple[int, ...]
    needs: tuple[int, ...]
    """These weights, and those of the modules whose calls enclose this one."""


class Memory(Protocol):
    def fetch(self, weight: int) -> None: ...

    def drop(self, weight: int) -> None: ...

    def is_in_use(self, weight: int) -> bool:
        """Whether something still refers to it, such as a view that outlived its step."""


class Schedule:
    """The first `modules` of the steps are calls, in the order of their definition."""

    def __init__(
        self, sizes: Sequence[int], steps: Sequence[Step], modules: int, budget: int, memory: Memory
    ) -> None:
        self._sizes, self._steps, self._budget, self._memory = sizes, steps, budget, memory
        self._modules = modules
        self._order = Order(modules)
        self._present: set[int] = set()
        # Those of the present weights that aren't residents. The first is the next to leave.
        self._passing: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._running: list[int] = []
        self._ahead: collections.deque[int] = collections.deque()  # Steps that have been fetched.
        self._awaited = [0] * len(sizes)  # For each weight, how many of those steps use it.
        self._next = 0  # The step that is predicted after them.
        self.present_bytes = self.peak_bytes = self.fetched_bytes = 0
        self._predict()
        self._plan()

    def enter(self, step: int) -> None:
        """Fetches what the step lacks. Call `leave` afterwards, even if this fails."""
        self._running.append(step)
        if step != self._order.last:
            self._follow(step)
        if missing := self._missing(step):
            # Only weights that are in use can make this exceed the budget.
            leaving, _ = self._to_drop(missing, self._all_by_worth(), step)
            if any(self._awaited[weight] for weight in leaving):
                self._predict()
            self._exchange(leaving, missing)

    def leave(self, step: int) -> None:
        self._running.remove(step)
        for weight in self._steps[step].weights:
            if weight in self._passing:  # In a cycle, what was used last is needed last.
                self._passing.move_to_end(weight, last=False)

    def prefetch(self) -> None:
        while len(self._ahead) < len(self._steps):
            step = self._next
            if missing := self._missing(step):
                idle = (weight for weight in self._passing if not self._awaited[weight])
                leaving, fits = self._to_drop(missing, idle, step)
                if not fits:
                    return
                self._exchange(leaving, missing)
            self._ahead.append(step)
            for weight in self._steps[step].weights:
                self._awaited[weight] += 1
            self._next = next(self._upcoming)

    def forget(self, weight: int) -> None:
        """Drops a weight whose copy on the device can't be trusted."""
        if weight in self._present:
            self._exchange([weight], [])
            self._predict()

    def _follow(self, step: int) -> None:
        self._order.record(step)
        if self._ahead and self._ahead[0] == step:
            for weight in self._steps[self._ahead.popleft()].weights:
                self._awaited[weight] -= 1
        elif not self._ahead and self._next == step:
            self._next = next(self._upcoming)
        else:
            self._has_changed = True
            self._predict()
        self._since_plan += 1
        if self._has_changed and self._since_plan >= self._modules:
            self._plan()

    def _predict(self) -> None:
        self._ahead.clear()
        self._awaited = [0] * len(self._sizes)
        self._upcoming = self._order.upcoming()
        self._next = next(self._upcoming)

    def _plan(self) -> None:
        """Moves nothing: a new resident just stays after its next use."""
        cycle = [self._steps[step].needs for step in self._order.cycle() if self._steps]
        self.residents = choose_residents(self._sizes, cycle, self._budget)
        self._passing = collections.OrderedDict.fromkeys(sorted(self._present - self.residents))
        self._since_plan, self._has_changed = 0, False

    def _missing(self, step: int) -> list[int]:
        return [weight for weight in self._steps[step].weights if weight not in self._present]

    def _all_by_worth(self) -> Iterable[int]:
        yield from (weight for weight in self._passing if not self._awaited[weight])
        yield from (weight for weight in reversed(self._passing) if self._awaited[weight])
        yield from self._present & self.residents

    def _to_drop(
        self, missing: list[int], candidates: Iterable[int], step: int
    ) -> tuple[list[int], bool]:
        """The first candidates that make room for the missing weights, and whether they do."""
        excess = self.present_bytes + sum(self._sizes[w] for w in missing) - self._budget
        kept = set(itertools.chain(*(self._steps[each].weights for each in (*self._running, step))))
        leaving = []
        for weight in candidates:
            if excess <= 0:
                break
            if weight not in kept and not self._memory.is_in_use(weight):
                leaving.append(weight)
                excess -= self._sizes[weight]
        return leaving, excess <= 0

    def _exchange(self, leaving: list[int], coming: list[int]) -> None:
        for weight in leaving:
            self._present.remove(weight)
            self._passing.pop(weight, None)
            self.present_bytes -= self._sizes[weight]
            self._memory.drop(weight)
        for weight in coming:
            self._memory.fetch(weight)
            self._present.add(weight)
            if weight not in self.residents:
                self._passing[weight] = None
            self.present_bytes += self._sizes[weight]
            self.fetched_bytes += self._sizes[weight]
            self.peak_bytes = max(self.peak_bytes, self.present_bytes)
