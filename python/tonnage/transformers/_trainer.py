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
import types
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
_REMOVAL = {"rmtree": lambda folder, **_: _folders.remove(Path(folder))}
_REMOVER = types.SimpleNamespace(rotation=_REMOVAL, clean_up=_REMOVAL)
"""Trainer chooses which checkpoints go, but would remove them file by file."""


class _Replacement(functools.partial[Any]):
    """Takes the place of one of a trainer's methods."""


def _ends_with_super(method: Any) -> bool:
    """Whether an override's last statement calls the method that it overrides.

    Nothing else tells it from one that needs the files. In any doubt the answer is no, which costs
    only time.
    """
    try:
        function: Any = ast.parse(textwrap.dedent(inspect.getsource(method))).body[0]
        calls = [x for x in ast.walk(function) if getattr(x, "attr", "") == function.name]
        is_wrapped = hasattr(method, "__wrapped__")  # Then the source is the inner function's.
        return calls == [function.body[-1].value.func] and not is_wrapped
    except (OSError, TypeError, SyntaxError, AttributeError):
        return False


def _overrider(trainer: Any, names: tuple[str, ...]) -> str | None:
    """An override of these methods that goes on after Trainer's own, and so may use its files."""
    classes = type(trainer).__mro__
    for owner in trainer, *classes[: classes.index(transformers.Trainer)]:
        for name in names:
            method = vars(owner).get(name)
            if method and not (isinstance(method, _Replacement) or _ends_with_super(method)):
                return f"{type(trainer).__name__}.{name}"
    return None


def _reader(trainer: Any) -> str | None:
    """The name of what may read a checkpoint as soon as it is saved."""
    callbacks = (x for x in trainer.callback_handler.callbacks if not _private.is_idle(x))
    names = (f"{type(x).__name__}.on_save" for x in callbacks)
    return _overrider(trainer, _private.SAVE_CHECKPOINT) or next(names, None)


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


class _Save:
    """One checkpoint. Its public methods handle the steps within Trainer's own save."""

    def __init__(self, trainer: Any, run: str, scratch: Path, saver: "_Saver") -> None:
        self._warn_once = saver.warn_once
        self.save_checkpoint = functools.partial(saver.stage, self)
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

    def write(self, original: Any, arguments: Arguments) -> None:
        self._is_staging = self.was_staged = True
        try:
            original(**arguments)
        except Exception:
            self._finish_writes()  # If one of them has failed, that came first.
            raise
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
        tensors, path, trainer = arguments["tensors"], arguments["filename"], self._trainer
        is_plain = all(type(x) in (torch.Tensor, torch.nn.Parameter) for x in tensors.values())
        if not (self._is_ours(path) and is_plain):
            original(**arguments)
            return
        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        method = getattr(model, "save_pretrained", transformers.PreTrainedModel.save_pretrained)
        reader = _overrider(trainer, _private.SAVE_MODEL)
        if not reader and method.__module__.partition(".")[0] not in ("transformers", "peft"):
            reader = f"{type(model).__name__}.save_pretrained"
        if reader:
            self._warn_once(f"training waits for the weights, as {reader} may read them")
            tonnage.torch.save_file(tensors, path, arguments["metadata"])
        else:
            job = tonnage.torch.save_file_async(tensors, path, arguments["metadata"])
            self._writes.append(job.result)

    save_adapter = save_module = save_weights

    def _save_object(self, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_ours(f) or Path(f).name != "optimizer.pt" or args or kwargs:
            torch.save(obj, f, *args, **kwargs)
        elif reader := _overrider(self._trainer, _private.SAVE_OPTIMIZER):
            self._warn_once(f"training waits for the optimizer's state, as {reader} may read it")
            tonnage.torch.save(obj, f)
        else:
            optimizer = self._trainer.optimizer
            lent = optimizer if isinstance(optimizer, torch.optim.Optimizer) else None
            job = tonnage.torch.save_async(obj, f, lent, weights_may_change=True)
            self._writes.append(job.result)

    def save_shards(self, original: Any, arguments: Arguments) -> Any:
        writer = arguments["storage_writer"]
        path = getattr(writer, "path", None)
        if not self._is_ours(path) or _overrider(self._trainer, _private.SAVE_OPTIMIZER):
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
                with handled_by(_REMOVER, _private.ROTATION_STEPS):
                    trainer_utils.rotate_checkpoints(self._run, limit, best, use_mtime=True)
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
        self._is_training = False
        self.warn_once = functools.cache(self._warn)

    def _warn(self, message: str) -> None:
        if self._trainer.is_world_process_zero():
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
            self.warn_once(f"with {unserved}, {_AS_BEFORE}")
            original(model, trial, **kwargs)
            return
        save = _Save(trainer, run, scratch, self)
        steps = _private.TRAINER_STEPS | (_private.PEFT_STEPS if "peft" in sys.modules else {})
        if trainer.is_fsdp_enabled:
            steps |= _private.FSDP_STEPS
        with handled_by(save, steps):
            original(model, trial, **kwargs)
        if not save.was_staged:
            save.abandon()
            self.warn_once(f"{type(trainer).__name__} makes its own checkpoints, so {_AS_BEFORE}")

    def stage(self, save: _Save, original: Any, arguments: Arguments) -> None:
        """Runs in place of Trainer's own method, so within that of a subclass."""
        trainer = self._trainer
        # Whoever has made the folder, such as the handler of SIGTERM, expects the files in it.
        is_awaited = save.folder.exists() or not self._is_training
        try:
            save.write(original, arguments)
            if reader := _reader(trainer):
                self.warn_once(f"training waits for each checkpoint, as {reader} may read it")
            # After this exchange, every rank has written its small files.
            is_awaited = any(self._from_all(is_awaited or bool(reader)))
            kept = trainer.args.save_total_limit, trainer.state.best_model_checkpoint
            if save.shards and self._group is None:
                self._group = dist.new_group(backend="gloo")
        except BaseException:
            save.abandon()
            raise
        # From here on the thread alone may touch the save, even if Ctrl-C comes.
        threading.Thread(None, save.commit, "tonnage checkpoint", (*kept, self._group)).start()
        self._pending = save
        if is_awaited:
            self._wait()

    def train(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._is_training = True
        try:
            return original(*args, **kwargs)
        finally:
            self._is_training = False
            if error := self._take_error():  # Training has failed, maybe on this rank alone.
                raise error

    def finalize(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        self._wait()
        with handled_by(_REMOVER, _private.CLEAN_UP_STEPS):
            return original(*args, **kwargs)


def _call(trainer: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Looks the method up at each call, as it may be wrapped by then."""
    return getattr(type(trainer), name)(trainer, *args, **kwargs)


def attach(trainer: Any) -> None:
    if not isinstance(trainer, transformers.Trainer):
        raise TypeError(f"save_in_background takes a Trainer, not {type(trainer).__name__}")
    if "_tonnage_saver" in vars(trainer):
        return
    removals = _private.ROTATION_STEPS | _private.CLEAN_UP_STEPS
    if unknown := unknown_steps(_private.TRAINER_STEPS | _private.TRAINER_METHODS | removals):
        warn(f"save_in_background: this transformers has another {unknown[0]}, so {_AS_BEFORE}")
        return
    saver = vars(trainer)["_tonnage_saver"] = _Saver(trainer)
    for handler, step in _private.TRAINER_METHODS.items():
        original = vars(trainer).get(step.name) or functools.partial(_call, trainer, step.name)
        setattr(trainer, step.name, _Replacement(getattr(saver, handler), original))
