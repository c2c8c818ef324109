"""A drop-in for torch.save, and the saves of tensors that go on in the background."""

import errno
import io
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import serialization

from .. import _core
from .._errors import raising_also
from .._files import AnyPath, Progress, options_of
from .._jobs import Job, copy_async, start, wait
from .._remote import Remote, is_url, shown
from ._files import sources_to_save
from ._gpu_room import gpu_budgets
from ._loan import Loan
from ._pickled import Entry, alignment, entries_of

_running: list[tuple[str, Job[None]]] = []
"""The saves in the background, until a later save has seen them end."""
os.register_at_fork(after_in_child=_running.clear)


def _take_turn(path: str, beside: int) -> None:
    """Waits until at most `beside` saves of the path are running."""
    same = [job for each, job in _running if each == path and not job.done()]
    for job in same[: max(len(same) - beside, 0)]:
        wait(job._job)


def _mark_as_earlier(error: Exception, path: str) -> None:
    start = f"this save was written, but an earlier save_async to {shown(path)} had failed"
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{start}: {error.strerror}"
        error.args = error.errno, error.strerror  # A copy of the error is made from these.
    else:
        error.args = (f"{start}: {error}",)


def _raise_earlier_error(own: Job[None] | None = None) -> None:
    """Raises an earlier save's error that nobody has asked for, or a loop would never see it.

    The caller then gets no job, so this first waits until `own` is written.
    """
    for path, job in [each for each in _running if each[1] is not own and each[1].done()]:
        try:
            _running.remove((path, job))
        except ValueError:  # Another thread has taken it.
            continue
        try:
            if not job._is_settled:
                job.result()
        except Exception as error:
            if own is not None:
                own.result()  # If this fails too, the earlier error is its context.
            _mark_as_earlier(error, path)
            raise


def _file_to_replace(f: Any, remote: Remote | None) -> str | None:
    """None where PyTorch does the writing or refuses it: to a file object, a device or a folder."""
    if is_url(f):
        _core._check_archive_path(f, remote)
        return os.fsdecode(f)
    if not isinstance(f, str | os.PathLike) or os.fsdecode(f).endswith("/"):
        return None
    if (path := Path(os.fsdecode(f))).exists():
        if not path.is_file():
            return None
        if not os.access(path, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(path))
    real = os.path.realpath(path)  # As PyTorch does, it writes through a link.
    _core._check_archive_path(real, None)  # PyTorch may be the one that writes it.
    return real


def _skips_data() -> bool:
    return bool(serialization._serialization_tls.skip_data)


def _pytorchs_file(obj: object, *options: Any) -> list[Entry]:
    """The bytes that torch.save writes, for a URL, which PyTorch can't write to."""
    torch.save(obj, file := io.BytesIO(), *options)
    return [Entry("", file.getvalue())]


def _room_for(saved: Iterable[object], most: int | str | None) -> dict[int, int]:
    devices = (x.device for x in saved if isinstance(x, torch.Tensor | torch.UntypedStorage))
    gpus = {device.index for device in devices if device.type == "cuda"}
    return gpu_budgets(gpus, most, is_saving=not all(job.done() for _, job in _running))


def save(
    obj: object,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = serialization.DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
    *,
    force: bool = False,
    progress: Progress | None = None,
    remote: Remote | None = None,
) -> None:
    """Saves an object as torch.save does, in PyTorch's own format.

    Whatever goes wrong, the path holds the old file until the new one is whole and on the disk.
    `progress` and `remote`, for an s3:// path, are those of `tonnage.save`. A file object, and a
    local file in the format from before zip, are written by PyTorch itself, without that promise. A
    mount that can't rename, such as a bucket's, can't keep it either, so only `force` replaces a
    file there.
    """
    options = options_of(locals(), alignment=alignment())
    forms = _use_new_zipfile_serialization, _disable_byteorder_record
    with raising_also(RuntimeError, OSError):  # PyTorch's class for a file that it can't write.
        if path := _file_to_replace(f, remote):
            _take_turn(path, beside=0)
        entries = None
        if path and _use_new_zipfile_serialization and not _skips_data():
            entries = entries_of(obj, pickle_module, pickle_protocol, not _disable_byteorder_record)
        elif is_url(path):
            entries = _pytorchs_file(obj, pickle_module, pickle_protocol, *forms)
        if entries:
            _core._save_archives(path, [entries], **options)
    if not entries:
        torch.save(obj, f, pickle_module, pickle_protocol, *forms)
    with raising_also(RuntimeError, OSError):
        _raise_earlier_error()


def save_async(
    obj: object,
    f: Any,
    optimizer: Any = None,
    budget: int | str | None = None,
    *,
    gpu_budget: int | str | None = None,
    weights_may_change: bool = False,
    pickle_module: Any = pickle,
    pickle_protocol: int = serialization.DEFAULT_PROTOCOL,
    force: bool = False,
    progress: Progress | None = None,
    remote: Remote | None = None,
) -> Job[None]:
    """Does `save` in the background. The file holds the values of the moment of the call.

    It takes a snapshot of at most `budget` bytes, and writes what doesn't fit before it returns.
    The snapshot goes first into GPU memory that PyTorch hasn't needed even at its peak: up to
    `gpu_budget` on each GPU, or by default half, once the peak is the same at two saves. The rest
    goes into the host's memory: by default a quarter of what is free, divided among local ranks.

    Given an optimizer, or a list of them, it doesn't wait for their parameters and state: their
    next `step` does. If anything else changes or resizes them before they are copied, the save
    fails and replaces nothing. Memory that a resize frees must stay in PyTorch's cache until then.
    With `weights_may_change` the call waits for the parameters, and leaves only the state of
    PyTorch's own optimizers for later. Any use of `optimizer.state` then waits as `step` does.

    Saves to one path take effect in the order of their calls, and a third waits for the first. A
    normal exit waits for all. The job's `result` raises its error. If nobody has asked, the next
    save does, once its own file is written, or else the process exits with status 1. A file object
    is written before the call returns.
    """
    options = options_of(locals(), alignment=alignment())
    if isinstance(f, dict):  # As `tonnage.save_async` would take it.
        raise TypeError("as with torch.save, the object comes first, and the path second")
    loan = Loan(optimizer, only_state=weights_may_change)
    if not (path := _file_to_replace(f, remote)) or _skips_data():
        save(obj, f, pickle_module, pickle_protocol, force=force, remote=remote)
        return copy_async([], [])
    _take_turn(path, beside=1)  # Each holds a snapshot, so a slow disk must hold the loop up.
    entries = loan.lend(entries_of(obj, pickle_module, pickle_protocol))
    options["gpu_budgets"] = _room_for((each.data for each in entries), gpu_budget)
    options["on_copied"] = loan.end if any(each.is_lent for each in entries) else None
    job: Job[None] = start(_core._save_archives_async, path, [entries], **options)
    loan.hold_steps(job)
    _running.append((path, job))
    _raise_earlier_error(job)
    return job


def save_file_async(
    tensors: Mapping[str, torch.Tensor],
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    budget: int | str | None = None,
    gpu_budget: int | str | None = None,
    force: bool = False,
    progress: Progress | None = None,
    remote: Remote | None = None,
) -> Job[None]:
    """Does `save_file` in the background, with the snapshot and the promises of `save_async`."""
    options = options_of(locals(), dtype=None, keep=(), shard_bytes=None, on_overflow=None)
    sources, path = sources_to_save(tensors), os.fsdecode(filename)
    _take_turn(path, beside=1)
    room = _room_for(tensors.values(), gpu_budget)
    job: Job[None] = start(
        _core._save_file_async, path, sources, gpu_budgets=room, stream=None, **options
    )
    _running.append((path, job))
    _raise_earlier_error(job)
    return job
