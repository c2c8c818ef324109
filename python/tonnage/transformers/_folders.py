"""Makes a checkpoint's folder appear and disappear in one step, by renaming it.

A checkpoint is written inside a scratch folder beside the others, and an old one is deleted inside
one. Trainer looks only at folders called checkpoint-N, and pushes none that starts with "_".
"""

import contextlib
import ctypes
import fnmatch
import os
import shutil
import uuid
from pathlib import Path

_SCRATCH = "_tonnage-"
_WEIGHTS = "model*.safetensors*"


def new_scratch(run: Path) -> Path:
    scratch = run / f"{_SCRATCH}{uuid.uuid4().hex[:12]}"
    scratch.mkdir(parents=True)
    return scratch


def clear_scratch(run: Path) -> None:
    """Also removes what a killed process has left."""
    for scratch in run.glob(f"{_SCRATCH}*"):
        shutil.rmtree(scratch, ignore_errors=True)


def can_rename_in(scratch: Path) -> bool:
    (scratch / "a").mkdir()
    try:
        (scratch / "a").rename(scratch / "b")
    except OSError:
        return False
    return True


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _keep_other_files(old: Path, new: Path) -> None:
    """Trainer writes into a folder that exists, so what else is there stays."""
    for path in old.iterdir():
        if os.path.lexists(kept := new / path.name) or fnmatch.fnmatch(path.name, _WEIGHTS):
            continue
        if path.is_dir() and not path.is_symlink():
            shutil.copytree(path, kept, symlinks=True)
        else:
            shutil.copy2(path, kept, follow_symlinks=False)


def _replace(new: Path, old: Path) -> None:
    """Exchanges the folders, or renames twice where the system can't, as on NFS."""
    here, exchange = -100, 2  # AT_FDCWD and RENAME_EXCHANGE.
    with contextlib.suppress(AttributeError):
        if ctypes.CDLL(None).renameat2(here, bytes(new), here, bytes(old), exchange) == 0:
            return
    aside = old.rename(new.with_name("replaced"))
    try:
        new.rename(old)
    except OSError:
        aside.rename(old)
        raise


def publish(staged: Path, folder: Path) -> None:
    """Gives `staged` its final name, once all of its files are on the disk."""
    if exists := folder.exists():
        _keep_other_files(folder, staged)
    for path in [*staged.rglob("*"), staged]:
        if not path.is_symlink():
            _flush(path)
    if exists:
        _replace(staged, folder)
    else:
        staged.rename(folder)
    _flush(folder.parent)


def remove(folder: Path) -> None:
    """Like Trainer, it leaves a link, and a folder that can't be removed."""
    if not folder.is_symlink():
        with contextlib.suppress(OSError):
            scratch = new_scratch(folder.parent)
            folder.rename(scratch / "removed")
            shutil.rmtree(scratch)
