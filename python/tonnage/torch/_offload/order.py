"""Learns the order in which an offloaded model uses its weights, and predicts what comes next.

A step is one use of weights, such as a module's call. The prediction is the step that last followed
the same two steps, or else the same one. It needs no notion of a pass, so it follows `generate`
from an encoder into a decoder's loop. A wrong prediction costs time, never a wrong result.
"""

from collections.abc import Iterator

_START = -1
# Within a layer, modules often run in another order than that of their definition.
_GUESS_BACK = 16


class Order:
    """The steps from 0 up to `modules` are calls, numbered in the order of definition."""

    def __init__(self, modules: int) -> None:
        self._modules = modules
        self._after_two: dict[tuple[int, int], int] = {}
        self._after_one: dict[int, int] = {}
        self._last_call = 0
        self._before_last = self.last = _START

    def record(self, step: int) -> None:
        self._after_two[self._before_last, self.last] = self._after_one[self.last] = step
        self._before_last, self.last = self.last, step
        if step < self._modules:
            self._last_call = step

    def upcoming(self) -> Iterator[int]:
        """Has no end. Where nothing is known, it guesses the calls that haven't been made yet."""
        before, last = self._before_last, self.last
        nearby = range(max(0, self._last_call - _GUESS_BACK), self._modules)
        guesses = (step for step in nearby if step not in self._after_one and step != self.last)
        guessed: dict[int, int] = {}
        while True:
            step = self._after_two.get((before, last), self._after_one.get(last, guessed.get(last)))
            if step is None:
                step = guessed[last] = next(guesses, self._after_one.get(_START, 0))
            yield step
            before, last = last, step

    def cycle(self) -> list[int]:
        """The steps that are expected to repeat, from the lowest on."""
        places: dict[tuple[int, int], int] = {}
        last, upcoming = self.last, self.upcoming()
        while (pair := (last, next(upcoming))) not in places:
            places[pair] = len(places)
            last = pair[1]
        steps = [step for _, step in places][places[pair] :]
        lowest = steps.index(min(steps))
        return steps[lowest:] + steps[:lowest]
