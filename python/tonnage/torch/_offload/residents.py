"""Chooses the weights of an offloaded model that stay on the device.

The rest of the budget is the window through which the other weights stream. A very large weight,
such as an embedding, needs a very large window, so it is often cheaper to keep it resident.
"""

import collections
from collections.abc import Collection, Iterator, Sequence

_WINDOW_STEPS = 3  # One runs, one arrives, and one is queued behind it.
_WINDOW_SHARE = (
    8  # Of the budget, at least: the link works on during a long step such as attention.
)
_SMALL_SHARE = 256  # Of the window. Such a weight costs a copy's latency and hardly any room.


def _largest_first(sizes: dict[int, int]) -> Iterator[set[int]]:
    """Growing sets of the largest weights. Each halves the largest size that is left."""
    limit = max(sizes.values())
    while limit:
        yield {weight for weight, size in sizes.items() if size > limit}
        limit = max((size for size in sizes.values() if size <= limit // 2), default=0)


def _spread(sizes: dict[int, int], room: int) -> Iterator[int]:
    """Takes the same share of each stretch of the pass, so that the link is evenly busy."""
    total, credit = sum(sizes.values()), 0
    for weight, size in sizes.items():
        credit += size * room
        if credit >= size * total:
            credit -= size * total
            yield weight


def choose_residents(
    sizes: Sequence[int], steps: Sequence[Collection[int]], budget: int
) -> set[int]:
    """`steps` are those of one pass, in order, each with the weights that it needs at once."""
    uses = collections.Counter(weight for step in steps for weight in step)
    used = {weight: sizes[weight] for weight in uses}
    if sum(used.values()) <= budget:
        return set(used)

    def plan(residents: set[int]) -> tuple[float, int, set[int]]:
        room = budget - sum(used[weight] for weight in residents)
        largest = max(sum(used[w] for w in step if w not in residents) for step in steps)
        depth = min(room / largest, _WINDOW_STEPS)
        window = max(_WINDOW_STEPS * largest, budget // _WINDOW_SHARE)
        room -= window
        for weight in sorted(used.keys() - residents, key=lambda w: (-uses[w], used[w], w)):
            is_worth_more = uses[weight] > 1 or used[weight] <= window // _SMALL_SHARE
            if is_worth_more and used[weight] <= room:
                residents.add(weight)
                room -= used[weight]
        residents.update(_spread({w: used[w] for w in used if w not in residents}, max(room, 0)))
        return depth, sum(used[weight] * uses[weight] for weight in residents), residents

    # Room to prefetch counts first, and then the bytes that needn't cross the link.
    return max(map(plan, _largest_first(used)), key=lambda each: each[:2])[2]
