"""Decides how much of each GPU a save's snapshot may take without starving training."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._sizes import checked_budget

_MARGIN_BYTES = 256 << 20  # For what CUDA's libraries take past PyTorch's allocator.


class _Peak(NamedTuple):
    """The most that PyTorch was seen to hold of a GPU. Programs reset PyTorch's own figure."""

    nbytes: int
    is_steady: bool


_peaks: dict[int, _Peak] = {}


def _room_on(gpu: int, most: int | None, is_saving: bool) -> int:
    free, total = torch.cuda.mem_get_info(gpu)
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(gpu)["reserved_bytes"]["all"]
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(gpu))
    except RuntimeError:  # A pluggable allocator may not know its peak.
        return 0
    if gpu not in _peaks or stats["peak"] > _peaks[gpu].nbytes:
        _peaks[gpu] = _Peak(stats["peak"], is_steady=False)
    elif not is_saving:  # Or this may be one more file of the same step.
        _peaks[gpu] = _peaks[gpu]._replace(is_steady=True)
    peak = _peaks[gpu]
    spare: int = max(min(free + stats["current"], allowed) - peak.nbytes - _MARGIN_BYTES, 0)
    if most is not None:
        return min(spare, most)
    return spare // 2 if peak.is_steady else 0


def gpu_budgets(gpus: Iterable[int], most: int | str | None, is_saving: bool) -> dict[int, int]:
    """Each save calls this once. `is_saving` says whether an earlier save is still running.

    What a GPU has beyond PyTorch's peak is spare. A caller who gives `most` gets that much of it at
    once. By default a snapshot gets none until the peak is the same at two saves, and then half.
    """
    most = None if most is None else checked_budget(most, "gpu_budget")
    return {gpu: _room_on(gpu, most, is_saving) for gpu in gpus}
