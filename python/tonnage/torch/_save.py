"""Drop-ins for torch.save: one that blocks, and one that goes on in the background."""

import errno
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


def _file_to_replace(f: Any, is_zip: bool) -> str | None:
    """None where PyTorch does the writing: to a file object or a device, or in another form."""
    if (
        not isinstance(f, str | os.PathLike)
        or not is_zip
        or serialization._serialization_tls.skip_data
    ):
        return None
    if (path := Path(os.fsdecode(f))).exists():
        if not path.is_file():
            return None
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    return os.path.realpath(path)  # As PyTorch does, it writes through a link.


def _spare_bytes(device: int) -> int:
    """What the GPU has beyond the most that PyTorch has ever held of it."""
    free, total = torch.cuda.mem_get_info(device)
    try:
        stats = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    except RuntimeError:  # A pluggable allocator may not know its peak.
        return 0
    spare: int = min(free + stats["current"], allowed) - stats["peak"] - _GPU_MARGIN_BYTES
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
    `progress` is that of `tonnage.load`. A file object is written by PyTorch itself.
    """
    forms = _use_new_zipfile_serialization, _disable_byteorder_record
    with raising_also(RuntimeError, OSError):  # PyTorch's class for a file that it can't write.
        if path := _file_to_replace(f, _use_new_zipfile_serialization):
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
    next `step` does. Nothing else may change those tensors until then.

    Saves to one path take effect in the order of their calls, and a normal exit waits for them. The
    job's `result` raises its error. A file object is written before the call returns.
    """
    loan = Loan(optimizer)
    if not (path := _file_to_replace(f, True)):
        torch.save(obj, f, pickle_module, pickle_protocol)
        return copy_async([], [])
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
    return job
