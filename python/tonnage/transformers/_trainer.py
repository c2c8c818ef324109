"""Lets Trainer go on while its checkpoint is written.

Trainer's own code makes each checkpoint, but in a scratch folder, and its calls that write the
weights and the optimizer's state only take snapshots. A thread waits for those files, renames the
folder, and then removes old checkpoints. One checkpoint is under way at a time.
"""

import ast
import contextlib
import functools
import inspect
import logging
import os
import sys
import textwrap
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from transformers import trainer_utils

import tonnage.torch

from .._hooks import handled_by, unknown_steps
from .._warnings import warn
from . import _folders, _private

Arguments = dict[str, Any]
_AS_BEFORE = "Trainer saves as it does without Tonnage"


def _ends_with_super(method: Any) -> bool:
    """Whether an override's last statement calls the method that it overrides."""
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
        calls = [x for x in ast.walk(function) if getattr(x, "attr", "") == function.name]
        return calls == [function.body[-1].value.func] and not function.decorator_list
    except (OSError, TypeError, SyntaxError, AttributeError):
        return False


def _may_use_files(trainer: Any, name: str) -> bool:
    """Whether a subclass does more after Trainer's method, and so may expect its files."""
    classes = type(trainer).__mro__
    overrides = (vars(x).get(name) for x in classes[: classes.index(transformers.Trainer)])
    return not all(_ends_with_super(method) for method in overrides if method)


def _reader(trainer: Any) -> str | None:
    """The name of what may read a checkpoint as soon as it is saved."""
    if _may_use_files(trainer, _private.SAVE_CHECKPOINT):
        return f"{type(trainer).__name__}.{_private.SAVE_CHECKPOINT}"
    for callback in trainer.callback_handler.callbacks:
        on_save = getattr(callback.on_save, "__func__", None)
        if on_save is not transformers.TrainerCallback.on_save and not _private.is_idle(callback):
            return f"{type(callback).__name__}.on_save"
    return None


def _unserved(trainer: Any, trial: Any) -> str | None:
    """The part of the set-up that a background save can't serve. All ranks find the same."""
    args, kind = trainer.args, trainer.accelerator.distributed_type.value
    fsdp = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    parts = {
        "DeepSpeed": trainer.is_deepspeed_enabled,
        "version 1 of FSDP": fsdp and fsdp.fsdp_version != 2,
        "FSDP's full checkpoints": fsdp and "SHARDED" not in str(fsdp.state_dict_type),
        kind: kind not in ("NO", "MULTI_CPU", "MULTI_GPU", "FSDP"),
        f"the device {args.device.type}": args.device.type not in ("cpu", "cuda"),
        "a model that is split among ranks": _private.is_split(trainer),
        "a subclass that chooses the folder": _private.chooses_folder(trainer),
        "push_to_hub": args.push_to_hub,
        "save_on_each_node": args.save_on_each_node,
        "a search for hyperparameters": trial is not None,
    }
    return next((name for name, is_used in parts.items() if is_used), None)


def _rotate(run: Path, limit: int | None, best: str | None) -> None:
    """Keeps those that Trainer keeps: the newest and the best, and others up to the limit."""
    if limit is not None and limit > 0:
        folders = [Path(x) for x in trainer_utils.sort_checkpoints(str(run), use_mtime=True)]
        kept = {folders[-1], *([Path(best)] if best else [])}
        excess = max(len(folders) - max(limit, len(kept)), 0)
        for folder in [x for x in folders if x not in kept][:excess]:
            _folders.remove(folder)


class _Save:
    """One checkpoint. Its public methods handle the steps within Trainer's own save."""

    def __init__(self, trainer: Any, run: str, scratch: Path, stage: Callable[..., None]) -> None:
        self._stage = stage
        self._trainer, self._run, self._scratch = trainer, run, scratch
        self._name = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{trainer.state.global_step}"
        self.folder = Path(run, self._name)
        self.was_staged = False
        self.error: BaseException | None = None
        self.has_ended = threading.Event()
        self.shards: list[Callable[..., object]] = []  # Saves that all ranks make together.
        self._is_staging = self._is_redirected = False
        self._writes: list[Callable[[], object]] = []
        self.torch = {"save": self._save_object}

    def save_checkpoint(self, original: Any, arguments: Arguments) -> None:
        self._stage(self, original, arguments)

    def write(self, original: Any, arguments: Arguments) -> None:
        self._is_staging = self.was_staged = True
        try:
            original(**arguments)
        finally:
            self._is_staging = False
            self._name_best()

    def output_dir(self, original: Any, arguments: Arguments) -> Any:
        """The first call is Trainer's own. A subclass's later call gets the real folder."""
        if not self._is_staging or self._is_redirected:
            return original(**arguments)
        self._is_redirected = True
        return str(self._scratch)

    def save_state(self, original: Any, arguments: Arguments) -> None:
        self._name_best()
        original(**arguments)

    def _name_best(self) -> None:
        """Trainer has looked for the best checkpoint in the scratch folder."""
        state = self._trainer.state
        name = f"{trainer_utils.PREFIX_CHECKPOINT_DIR}-{state.best_global_step}"
        is_older = self._trainer.args.save_strategy != "no" and Path(self._run, name).exists()
        if is_older or state.best_model_checkpoint == str(self._scratch / name):
            state.best_model_checkpoint = os.path.join(self._run, name)  # noqa: PTH118

    def _is_ours(self, path: Any) -> bool:
        is_path = isinstance(path, str | os.PathLike)
        return self._is_staging and is_path and Path(path).is_relative_to(self._scratch)

    def save_weights(self, original: Any, arguments: Arguments) -> None:
        tensors, path = arguments["tensors"], arguments["filename"]
        model = self._trainer.accelerator.unwrap_model(
            self._trainer.model, keep_torch_compile=False
        )
        saver = getattr(model, "save_pretrained", transformers.PreTrainedModel.save_pretrained)
        if (
            self._is_ours(path)
            and saver.__module__.partition(".")[0] in ("transformers", "peft")
            and not any(_may_use_files(self._trainer, x) for x in _private.SAVE_MODEL)
            and all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors.values())
        ):
            with contextlib.suppress(TypeError, ValueError, BufferError):  # A rare dtype or layout.
                job = tonnage.torch.save_file_async(tensors, path, arguments["metadata"])
                self._writes.append(job.result)
                return
        original(**arguments)

    save_adapter = save_module = save_weights

    def _save_object(self, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        is_optimizer = self._is_ours(f) and Path(f).name == "optimizer.pt" and not (args or kwargs)
        if not is_optimizer or _may_use_files(self._trainer, _private.SAVE_OPTIMIZER):
            torch.save(obj, f, *args, **kwargs)
            return
        job = tonnage.torch.save_async(obj, f, self._trainer.optimizer, weights_may_change=True)
        self._writes.append(job.result)

    def save_shards(self, original: Any, arguments: Arguments) -> Any:
        writer = arguments["storage_writer"]
        path = getattr(writer, "path", None)
        if not self._is_ours(path) or _may_use_files(self._trainer, _private.SAVE_OPTIMIZER):
            return original(**arguments)
        if arguments["state_dict"].keys() not in ({"model"}, {"optimizer"}):  # Not accelerate's.
            return original(**arguments)
        writer = tonnage.torch.dcp.Writer(writer.path)
        ours = {"state_dict": writer.stage(arguments["state_dict"]), "storage_writer": writer}
        self.shards.append(functools.partial(original, **arguments | ours))
        return None

    def _finish_writes(self) -> None:
        """Waits for all, even if one fails, so that nothing writes to a folder that is removed."""
        with contextlib.ExitStack() as stack:
            while self._writes:
                stack.callback(self._writes.pop())

    def abandon(self) -> None:
        self.shards.clear()
        with contextlib.suppress(Exception):  # The caller raises the error that stopped the save.
            self._finish_writes()
        if self._trainer.args.should_save:
            _folders.clear_scratch(self.folder.parent)

    def commit(self, limit: int | None, best: str | None, group: Any) -> None:
        try:
            while self.shards:
                self.shards.pop(0)(process_group=group)
            self._finish_writes()
            if self._trainer.args.should_save and self.was_staged:
                _folders.publish(self._scratch / self._name, self.folder)
                _rotate(self.folder.parent, limit, best)
        except BaseException as error:
            self.error = error
            logging.getLogger("tonnage").error("the save of %s failed: %s", self.folder, error)
        finally:
            try:
                self.abandon()
            finally:
                self.has_ended.set()


class _Saver:
    """Stands in for some of one trainer's methods."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self._pending: _Save | None = None
        self._group: Any = None  # The thread's own, as training uses the default one meanwhile.
        self._said: set[str] = set()
        self._is_training = self._is_ending = False

    def _say_once(self, message: str) -> None:
        if message not in self._said and self._trainer.is_world_process_zero():
            self._said.add(message)
            warn(f"save_in_background: {message}")

    def _from_all(self, value: Any) -> list[Any]:
        if self._trainer.args.world_size == 1 or not dist.is_initialized():
            return [value]
        values = [None] * dist.get_world_size()
        dist.all_gather_object(values, value)
        return values

    def _take_error(self) -> BaseException | None:
        """Waits for this rank's part of the checkpoint that is under way."""
        if (save := self._pending) is None:
            return None
        save.has_ended.wait()
        self._pending = None
        return save.error

    def _wait(self) -> None:
        """All ranks call this together, and all raise if one has failed."""
        if (save := self._pending) is None:
            return
        error = self._take_error()
        faults = self._from_all(error and repr(error))
        if error:
            raise error
        for rank, fault in enumerate(faults):
            if fault:
                raise RuntimeError(f"the save of {save.folder} failed on rank {rank}: {fault}")

    def _shared_scratch(self, run: Path) -> Path | None:
        """A new folder that all ranks see, and that can be renamed."""
        scratch = None
        if is_first := self._trainer.args.should_save:
            _folders.clear_scratch(run)
            scratch = _folders.new_scratch(run)
        own = scratch.name if scratch and _folders.can_rename_in(scratch) else ""
        name = self._from_all(own)[0]
        if name and all(self._from_all((run / name).is_dir())):
            return Path(run, name)
        if is_first:
            _folders.clear_scratch(run)
        return None

    def save_checkpoint(self, original: Any, model: Any, trial: Any, **kwargs: Any) -> None:
        trainer = self._trainer
        self._wait()
        run = _private.output_dir(trainer, trial)
        unserved = _unserved(trainer, trial)
        if unserved or not (scratch := self._shared_scratch(Path(run))):
            unserved = unserved or "a folder that can't be renamed, or that some ranks don't see"
            self._say_once(f"with {unserved}, {_AS_BEFORE}")
            original(model, trial, **kwargs)
            return
        save = _Save(trainer, run, scratch, self._stage)
        steps = _private.TRAINER_STEPS | (_private.PEFT_STEPS if "peft" in sys.modules else {})
        if trainer.is_fsdp_enabled:
            steps |= _private.FSDP_STEPS
        with handled_by(save, steps):
            original(model, trial, **kwargs)
        if not save.was_staged:
            save.abandon()
            self._say_once(f"{type(trainer).__name__} makes its own checkpoints, so {_AS_BEFORE}")

    def _stage(self, save: _Save, original: Any, arguments: Arguments) -> None:
        """Runs in place of Trainer's own method, so within that of a subclass."""
        trainer = self._trainer
        # Whoever has made the folder, such as the handler of SIGTERM, expects the files in it.
        is_awaited = save.folder.exists() or not self._is_training
        try:
            save.write(original, arguments)
            if reader := _reader(trainer):
                self._say_once(f"training waits for each checkpoint, as {reader} may read it")
            # After this exchange, every rank has written its small files.
            is_awaited = any(self._from_all(is_awaited or bool(reader)))
            kept = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
            if save.shards and self._group is None:
                self._group = dist.new_group(backend="gloo")
            threading.Thread(None, save.commit, "tonnage checkpoint", (*kept, self._group)).start()
        except BaseException:
            save.abandon()
            raise
        self._pending = save
        if is_awaited:
            self._wait()

    def train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_training = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_training = self._is_ending = False
            if error := self._take_error():  # Training has failed, maybe on this rank alone.
                raise error

    def finalize(self, original: Any, trial: Any, *args: Any, **kwargs: Any) -> Any:
        self._wait()
        self._is_ending = trial is None
        if not self._trainer.args.load_best_model_at_end:
            self._keep_only_best()
        return original(trial, *args, **kwargs)

    def load_best(self, original: Any) -> None:
        self._wait()
        original()
        self._keep_only_best()

    def _keep_only_best(self) -> None:
        """Trainer does this next, but file by file."""
        args, best = self._trainer.args, self._trainer.state.best_model_checkpoint
        if self._is_ending and args.should_save and best and args.save_total_limit == 1:
            for folder in trainer_utils.sort_checkpoints(_private.output_dir(self._trainer, None)):
                if not Path(folder).samefile(best):
                    _folders.remove(Path(folder))


def _call(trainer: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looks the method up at each call, as it may be wrapped by then."""
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def attach(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"save_in_background takes a Trainer, not {type(trainer).__name__}")
    if "_tonnage_saver" in vars(trainer):
        return
    if unknown := unknown_steps(_private.TRAINER_STEPS | _private.TRAINER_METHODS):
        warn(f"save_in_background: this transformers has another {unknown[0]}, so {_AS_BEFORE}")
        return
    saver = vars(trainer)["_tonnage_saver"] = _Saver(trainer)
    for handler, step in _private.TRAINER_METHODS.items():
        original = vars(trainer).get(step.name) or functools.partial(_call, trainer, step.name)
        setattr(trainer, step.name, functools.partial(getattr(saver, handler), original))
