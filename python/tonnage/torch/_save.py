"""Drop-ins for torch.save: one that blocks, and one that goes on in the background."""

import contextlib
import errno
import math
import os
import pickle
from pathlib import Path
from typing import Any

import torch
from torch import serialization

from .. import _core
from .._errors import raising_also
from .._files import Progress
from .._jobs import Job, copy_async, start
from .._warnings import warn
from ._loan import Loan
from ._pickled import Entry, alignment, entries_of

_GPU_MARGIN_BYTES = 256 << 20  # For what CUDA's libraries take past PyTorch's allocator.

_peaks: dict[int, int] = {}
"""The most that PyTorch was seen to hold of each GPU. Programs reset its own figure."""
_running: list[tuple[str, Job[None]]] = []
os.register_at_fork(after_in_child=_running.clear)


def _take_turn(path: str, beside: int) -> None:
    """Waits until at most `beside` saves of the path are running.

    Raises the error of an earlier save that nobody has asked for, or a loop would never see it.
    """
    same = [job for each, job in _running if each == path and not job.done()]
    for job in same[: max(len(same) - beside, 0)]:
        job._job.wait(math.inf)
    for entry in [each for each in _running if each[1].done()]:
        with contextlib.suppress(ValueError):  # Another thread may have taken it.
            _running.remove(entry)
        if not entry[1]._is_settled:
            entry[1].result()


def _file_to_replace(f: Any) -> str | None:
    """None where PyTorch does the writing or refuses it: to a file object, a device or a folder."""
    if not isinstance(f, str | os.PathLike) or os.fsdecode(f).endswith("/"):
        return None
    if (path := Path(os.fsdecode(f))).exists():
        if not path.is_file():
            return None
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    return os.path.realpath(path)  # As PyTorch does, it writes through a link.


def _skips_data() -> bool:
    return bool(serialization._serialization_tls.skip_data)


def _spare_bytes(device: int) -> int:
    """What the GPU has beyond the most that PyTorch has ever held of it."""
    free, total = torch.cuda.mem_get_info(device)
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    except RuntimeError:  # A pluggable allocator may not know its peak.
        return 0
    peak = _peaks[device] = max(_peaks.get(device, 0), stats["peak"])
    spare: int = min(free + stats["current"], allowed) - peak - _GPU_MARGIN_BYTES
    return max(spare, 0)


def _gpu_budgets(entries: list[Entry], most: int | None) -> dict[int, int]:
    tensors = (each.data for each in entries if isinstance(each.data, torch.Tensor))
    spare = {gpu: _spare_bytes(gpu) for gpu in {x.get_device() for x in tensors if x.is_cuda}}
    return {gpu: each if most is None else min(each, most) for gpu, each in spare.items()}


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = serialization.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    progress: Progress | None = None,
) -> None:
    """Saves an object as torch.save does, in PyTorch's own format.

    Whatever goes wrong, the path holds the old file until the new one is whole and on the disk.
    `progress` is that of `tonnage.load`. A file object, and the format from before zip, are written
    by PyTorch itself, without that promise.
    """
    forms = _use_new_zipfile_serialization, _disable_byteorder_record
    with raising_also(RuntimeError, OSError):  # PyTorch's class for a file that it can't write.
        if path := _file_to_replace(f):
            _take_turn(path, beside=0)
        if path and _use_new_zipfile_serialization and not _skips_data():
            entries = entries_of(obj, pickle_module, pickle_protocol, not _disable_byteorder_record)
            _core._save_archives(
                path, [entries], alignment=alignment(), progress=progress, on_warning=warn
            )
            return
    torch.save(obj, f, pickle_module, pickle_protocol, *forms)


def save_async(
    obj: object,
    f: Any,
    optimizer: Any = None,
    budget: int | None = None,
    *,
    gpu_budget: int | None = None,
    pickle_module: Any = pickle,
    pickle_protocol: int = serialization.DEFAULT_PROTOCOL,
    progress: Progress | None = None,
) -> Job[None]:
    """Does `save` in the background. The file holds the values of the moment of the call.

    It takes a snapshot of at most `budget` bytes, and writes what doesn't fit before it returns.
    The snapshot goes first into GPU memory that PyTorch hasn't needed even at its peak, up to
    `gpu_budget` on each GPU, and then into the host's: by default a quarter of what is free.

    Given an optimizer, or a list of them, it doesn't wait for their parameters and state: their
    next `step` does. Nothing else may change, move or free those tensors until then.

    Saves to one path take effect in the order of their calls, and a third waits for the first. A
    normal exit waits for all. The job's `result` raises its error, and if nobody has asked, the
    next save does. A file object is written before the call returns.
    """
    if isinstance(f, dict):  # As `tonnage.save_async` would take it.
        raise TypeError("as with torch.save, the object comes first, and the path second")
    loan = Loan(optimizer)
    if not (path := _file_to_replace(f)) or _skips_data():
        torch.save(obj, f, pickle_module, pickle_protocol)
        return copy_async([], [])
    _take_turn(path, beside=1)  # Each holds a snapshot, so a slow disk must hold the loop up.
    entries = loan.lend(entries_of(obj, pickle_module, pickle_protocol))
    job: Job[None] = start(
        _core._save_archives_async,
        path,
        [entries],
        alignment=alignment(),
        budget=budget,
        gpu_budgets=_gpu_budgets(entries, gpu_budget),
        on_copied=loan.end if any(each.is_lent for each in entries) else None,
        progress=progress,
    )
    loan.hold_steps(job)
    _running.append((path, job))
    return job
