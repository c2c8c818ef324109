"""A plug-in that lets ModelCheckpoint's files be written in the background.

ModelCheckpoint takes a file to be there once it has asked for it: it removes the old one, links to
the new one, and looks at the folder to choose the next name. So removals and links go into a queue
behind the saves, and are dropped if a save fails. A look at a name waits for that name's turn.
"""

import functools
import inspect
import os
import shutil
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import FrameType
from typing import Any

import fsspec
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from torch.optim import Optimizer

from . import Job, Remote
from ._warnings import warn
from .torch import save, save_async

__all__ = ["CheckpointIO"]

_STRATEGIES = SingleDeviceStrategy, DDPStrategy
"""Others, such as FSDP's, may never call `teardown`, which is where `fit` waits."""


# Lightning's private names stand here, up to `_Queue`. Lightning gives a plug-in a dict and a path,
# and doesn't say who asks. Only ModelCheckpoint is known not to need the file at once, so the
# plug-in looks for its caller on the stack.
_LINK_METHOD = "_link_checkpoint"


def _frame_of(method: Callable[..., Any]) -> FrameType | None:
    frame = inspect.currentframe()
    while frame and frame.f_code is not method.__code__:
        frame = frame.f_back
    return frame


def _who_saves() -> tuple[Any, Any]:
    """The Trainer that is saving, and the ModelCheckpoint that asked it to. Each may be None."""
    if not (frame := _frame_of(Trainer.save_checkpoint)):
        return None, None
    caller = frame.f_back
    if caller and caller.f_code is ModelCheckpoint._save_checkpoint.__code__:
        return frame.f_locals["self"], caller.f_locals["self"]
    return frame.f_locals["self"], None


def _who_tears_down() -> Any:
    """The Trainer whose run is ending, or None."""
    frame = _frame_of(Trainer._teardown)
    return frame.f_locals["self"] if frame else None


def _reads_checkpoints(logger: Any) -> bool:
    """Lightning's own loggers do so only with `log_model`."""
    is_known = logger.after_save_checkpoint.__module__.startswith("lightning.pytorch.loggers.")
    return not is_known or bool(getattr(logger, "_log_model", False))


class _Queue:
    """Runs actions in order on a thread. After an error it drops those that depend on a save."""

    def __init__(self) -> None:
        self._thread: ThreadPoolExecutor | None = None
        self._error: BaseException | None = None
        self.pending: dict[str, Future[None]] = {}
        """Each path's last action."""

    def add(self, path: str, action: Callable[[], object], even_after_error: bool = False) -> None:
        def run() -> None:
            try:
                if even_after_error or self._error is None:
                    action()
            except BaseException as error:
                self._error = self._error or error

        self._thread = self._thread or ThreadPoolExecutor(1, "tonnage lightning")
        self.pending[path] = self._thread.submit(run)

    def finish(self) -> None:
        """Waits for all actions, and raises the first error, once."""
        for future in list(self.pending.values()):
            future.result()
        if self._thread:
            self._thread.shutdown()
        error, self._error, self._thread, self.pending = self._error, None, None, {}
        if error:
            raise error


class _WaitAtTrainEnd(Callback):
    """Stands before the other callbacks, whose `on_train_end` may read the files."""

    def __init__(self, plugin: "CheckpointIO") -> None:
        self.plugin = plugin
        self.has_ended = False

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self.has_ended = True
        self.plugin.wait()


def _filesystem(path: str) -> Any:
    return fsspec.core.url_to_fs(path)[0]


def _check_visible(path: str) -> None:
    """Lightning sees a bucket through s3fs, which caches listings and has settings of its own."""
    filesystem = _filesystem(path)
    filesystem.invalidate_cache()
    if not filesystem.exists(path):
        raise FileNotFoundError(
            f"{path} was saved, but Lightning can't find it; do fsspec and Tonnage use one server?"
        )


def _finish_save(job: Job[None], path: str) -> None:
    job.result()
    _check_visible(path)


def _make_folder_of(path: str) -> None:
    folder = os.path.dirname(path)  # noqa: PTH120 (pathlib would drop a slash of "://")
    _filesystem(path).makedirs(folder, exist_ok=True)


def _replace_link(target: Path, link: Path) -> None:
    """Lightning's own removes the old link first, so a kill could leave none."""
    if target.absolute() == link.absolute() or not target.exists():
        return
    new = link.with_name(f".{link.name}.new")
    new.unlink(missing_ok=True)
    try:
        new.symlink_to(os.path.relpath(target, link.parent))
    except OSError:  # As in Lightning, a file system without links gets a copy.
        shutil.copy(target, new)
    if link.is_dir() and not link.is_symlink():
        shutil.rmtree(link)
    new.replace(link)


class CheckpointIO(TorchCheckpointIO):
    """Writes ModelCheckpoint's files in the background: `Trainer(plugins=[CheckpointIO()])`.

    A checkpoint is always whole, and an old one goes only once the newer one is. A save waits for
    those of earlier steps, and raises their error. So do a load, `wait` and the end of training.
    Any other save, such as `trainer.save_checkpoint`, is written before it returns.

    The options are those of `tonnage.torch.save_async`.
    """

    def __init__(
        self,
        *,
        budget: int | str | None = None,
        gpu_budget: int | str | None = None,
        force: bool = False,
        remote: Remote | None = None,
    ) -> None:
        super().__init__()
        self._budgets: dict[str, Any] = {"budget": budget, "gpu_budget": gpu_budget}
        self._options: dict[str, Any] = {"force": force, "remote": remote}
        self._queue = _Queue()
        self._step: int | None = None  # Of the saves in the queue.
        self._expects_link = False
        self._held_removals: list[str] = []  # The link may still lead to these.
        self._trainer: Any = None
        self._train_end = _WaitAtTrainEnd(self)
        self._warn_once = functools.cache(warn)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), **self._budgets, **self._options), ()

    def wait(self) -> None:
        """Waits until this process's checkpoints are written, and raises a failed one's error."""
        self._release_removals()
        paths = list(self._queue.pending)
        try:
            self._queue.finish()
        finally:
            for path in paths:
                _filesystem(path).invalidate_cache()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None
    ) -> None:
        path = os.fspath(path)
        trainer, callback = _who_saves()
        is_ours = storage_options is None and self._can_write(trainer, path)
        if is_ours and self._can_go_on(trainer, callback):
            self._start_save(checkpoint, path, trainer, callback)
            return
        try:
            self.wait()
        finally:  # This may be the run's last chance to save.
            if is_ours:
                _make_folder_of(path)
                save(checkpoint, path, **self._options)
                _check_visible(path)
            else:
                super().save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        self.wait()
        checkpoint: dict[str, Any] = super().load_checkpoint(path, *args, **kwargs)
        return checkpoint

    def remove_checkpoint(self, path: Any) -> None:
        path = os.fspath(path)
        if self._expects_link:
            self._held_removals.append(path)
        elif self._queue.pending:
            self._queue.add(path, functools.partial(super().remove_checkpoint, path))
        else:
            super().remove_checkpoint(path)

    def teardown(self) -> None:
        try:
            self.wait()
        finally:
            self._detach()
        # Only rank 0 writes, and the others may read the files as soon as `fit` returns.
        trainer = _who_tears_down()
        if trainer and type(trainer.strategy) in _STRATEGIES and not trainer.interrupted:
            trainer.strategy.barrier()

    def _can_write(self, trainer: Any, path: str) -> bool:
        """Whether Tonnage writes the file, and not Lightning."""
        if trainer is None or Path(path).is_symlink():  # Tonnage would write through the link.
            return False
        if type(trainer.strategy) not in _STRATEGIES:
            reason = f"with {type(trainer.strategy).__name__}"
        elif path.startswith("s3://"):
            if self._options["remote"] or not _filesystem(path).storage_options:
                return True
            reason = "where fsspec has settings for s3:// and CheckpointIO has no `remote`"
        elif "://" in path or "::" in path or path.startswith(("~", "file:", "local:")):
            reason = "to a path that is neither a plain local one nor s3://"
        else:
            return True
        self._warn_once(f"CheckpointIO: {reason}, Lightning saves as usual, and training waits")
        return False

    def _is_ending(self, trainer: Any) -> bool:
        is_last_save = _frame_of(ModelCheckpoint.on_train_end) is not None
        return is_last_save or self._train_end.has_ended or trainer.state.stopped

    def _can_go_on(self, trainer: Any, callback: Any) -> bool:
        """Whether nothing needs the file as soon as the save returns."""
        if callback is None or self._is_ending(trainer):
            return False
        readers = [logger for logger in trainer.loggers if _reads_checkpoints(logger)]
        if type(callback) is not ModelCheckpoint:
            readers.append(callback)
        for reader in readers:
            self._warn_once(
                f"CheckpointIO: {type(reader).__name__} may read each file, so training waits"
            )
        return not readers

    def _start_save(
        self, checkpoint: dict[str, Any], path: str, trainer: Any, callback: Any
    ) -> None:
        if trainer.global_step != self._step:
            self.wait()
        self._wait_for(path)
        self._attach(trainer)
        _make_folder_of(path)
        optimizers = [each for each in trainer.optimizers if isinstance(each, Optimizer)]
        options = self._budgets | self._options
        job = save_async(checkpoint, path, optimizers, weights_may_change=True, **options)
        self._queue.add(path, functools.partial(_finish_save, job, path), even_after_error=True)
        self._step = trainer.global_step
        self._expects_link = callback.save_last == "link"

    def _release_removals(self) -> None:
        paths, self._held_removals, self._expects_link = self._held_removals, [], False
        for path in paths:
            self.remove_checkpoint(path)

    def _wait_for(self, path: str) -> None:
        if path in self._held_removals:
            self._release_removals()
        if future := self._queue.pending.get(path):
            future.result()

    def _file_exists(self, callback: Any, filepath: Any, trainer: Any) -> Any:
        self._wait_for(os.fspath(filepath))
        _filesystem(os.fspath(filepath)).invalidate_cache()  # Each thread may have its own cache.
        return type(callback).file_exists(callback, filepath, trainer)

    def _link(self, trainer: Any, filepath: str, linkpath: str) -> None:
        self._queue.add(linkpath, functools.partial(_replace_link, Path(filepath), Path(linkpath)))
        self._release_removals()
        if self._is_ending(trainer):
            self.wait()
        trainer.strategy.barrier()  # The other ranks run Lightning's own method, which has one.

    def _attach(self, trainer: Any) -> None:
        if self._trainer is trainer:
            return
        self._detach()
        self._trainer = trainer
        trainer.callbacks = [self._train_end, *trainer.callbacks]  # The old list is being iterated.
        for callback in trainer.callbacks:
            if isinstance(callback, ModelCheckpoint):
                vars(callback)["file_exists"] = functools.partial(self._file_exists, callback)
            if type(callback) is ModelCheckpoint:
                vars(callback)[_LINK_METHOD] = self._link

    def _detach(self) -> None:
        trainer, self._trainer = self._trainer, None
        self._train_end.has_ended = False
        if trainer is None:
            return
        trainer.callbacks = [each for each in trainer.callbacks if each is not self._train_end]
        for callback in trainer.callbacks:
            if isinstance(callback, ModelCheckpoint):
                vars(callback).pop("file_exists", None)
                vars(callback).pop(_LINK_METHOD, None)
