"""`save_in_background`, against the real Trainer. A plain Trainer's checkpoints are the oracle."""

import functools
import inspect
import itertools
import json
import os
import random
import resource
import shutil
import signal
import sys
import threading
import traceback
import types
import warnings
from pathlib import Path

import pytest
from support import run
from tiny_models import gpt2, torch, transformers

pytest.importorskip("accelerate")

import accelerate
import safetensors.torch
import tonnage.torch
import torch_support
from tonnage import _hooks
from tonnage.transformers import _folders, _private, save_in_background

device = torch_support.device
ROWS = torch.randint(3, 96, (16, 8), generator=torch.Generator().manual_seed(3))
DATA = [{"input_ids": row, "labels": row} for row in ROWS]
BEST = {"eval_strategy": "steps", "eval_steps": 2, "metric_for_best_model": "loss"}


def language_model():
    return gpt2()[0]


def in_bfloat16():
    return language_model().bfloat16()


def lora():
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True)
    return peft.get_peft_model(language_model(), config)


class Module(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table = torch.nn.Embedding(96, 96)

    def forward(self, input_ids, labels):
        return {"loss": torch.nn.functional.cross_entropy(self.table(input_ids).mT, labels)}


def trainer_for(folder, make=Module, cls=transformers.Trainer, is_plain=False, **options):
    defaults = {"max_steps": 6, "save_steps": 2, "per_device_train_batch_size": 2}
    quiet = {"use_cpu": True, "disable_tqdm": True, "report_to": [], "learning_rate": 0.01}
    args = transformers.TrainingArguments(str(folder), **defaults | quiet | options)
    trainer = cls(make(), args, train_dataset=DATA, eval_dataset=DATA[:2])
    trainer.remove_callback(transformers.PrinterCallback)
    if not is_plain:
        save_in_background(trainer)
    return trainer


def on(trainer, event, call):
    def method(self, args, state, control, **_):
        call(state.global_step)

    trainer.add_callback(type("Watcher", (transformers.TrainerCallback,), {event: method}))


def names(folder):
    return sorted(x.name for x in folder.iterdir())


def checkpoints(folder):
    return sorted(int(x.name.partition("-")[2]) for x in folder.glob("checkpoint-*"))


def assert_equal(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def assert_same_checkpoint(ours, theirs):
    assert names(ours) == names(theirs)
    for path in theirs.glob("*.safetensors"):
        assert_equal(*(safetensors.torch.load_file(x / path.name) for x in (ours, theirs)))
    if (theirs / "optimizer.pt").exists():
        assert_equal(*(torch.load(x / "optimizer.pt")["state"] for x in (ours, theirs)))
    found, wanted = (json.loads((x / "trainer_state.json").read_text()) for x in (ours, theirs))
    if best := wanted["best_model_checkpoint"]:
        best = str(ours.parent / Path(best).name)
    assert (found["global_step"], found["best_model_checkpoint"]) == (wanted["global_step"], best)


def assert_same_run(ours, theirs):
    assert names(ours) == names(theirs) != []
    for name in names(theirs):
        assert_same_checkpoint(ours / name, theirs / name)


@pytest.fixture
def background(monkeypatch):
    """The names of the files that are saved in the background."""
    saved = []

    def watch(name):
        def save(obj, path, *args, **options):
            job = original(obj, path, *args, **options)
            saved.append(Path(path).name)
            return job

        original = getattr(tonnage.torch, name)
        monkeypatch.setattr(tonnage.torch, name, save)

    watch("save_file_async")
    watch("save_async")
    return saved


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plain")
    trainer_for(folder, is_plain=True).train()
    return folder


@pytest.mark.parametrize(
    ("make", "weights"),
    [(language_model, "model"), (in_bfloat16, "model"), (lora, "adapter_model"), (Module, "model")],
)
def test_a_plain_trainer_resumes_to_the_same_bits(tmp_path, background, make, weights):
    theirs = trainer_for(tmp_path / "theirs", make, is_plain=True)
    theirs.train()
    trainer_for(tmp_path / "ours", make).train()
    assert background == [f"{weights}.safetensors", "optimizer.pt"] * 3
    assert_same_run(tmp_path / "ours", tmp_path / "theirs")
    resumed = trainer_for(tmp_path / "resumed", make, is_plain=True)
    resumed.train(str(tmp_path / "ours/checkpoint-2"))
    assert_equal(resumed.model.state_dict(), theirs.model.state_dict())


class Wide(Module):
    """Its tensors are large enough to be lent."""

    def __init__(self):
        super().__init__()
        self.factors = torch.nn.Parameter(torch.rand(1 << 12, 96))

    def forward(self, input_ids, labels):
        logits = self.table.weight.sum(0) * self.factors[: input_ids.numel()]
        return {"loss": (logits - input_ids.view(-1, 1)).square().mean()}


def test_a_callback_may_change_the_weights_and_moments_after_a_save(tmp_path, device, monkeypatch):
    """On a GPU, the first snapshot goes to the host, and later ones to the GPU's spare memory."""
    if device == "cpu":
        monkeypatch.setattr(tonnage.torch._loan, "_is_worth_lending", lambda x: x.numel() > 1)
    monkeypatch.setattr(tonnage.torch._gpu_room, "_peaks", {})

    def train(name, resume=None):
        def change(_):
            for weight in trainer.model.parameters():
                weight.data.mul_(0.5)
                for x in trainer.optimizer.state.get(weight, {}).values():
                    x.mul_(2)

        trainer = trainer_for(
            tmp_path / name, Wide, is_plain=name != "ours", use_cpu=device == "cpu", max_steps=8
        )
        on(trainer, "on_step_begin", change)
        trainer.train(resume and str(tmp_path / resume))
        return trainer.model.state_dict()

    assert_equal(train("ours"), expected := train("theirs"))
    assert_same_run(tmp_path / "ours", tmp_path / "theirs")
    assert_equal(train("resumed", "ours/checkpoint-6"), expected)


def test_a_model_in_shards_is_saved(tmp_path, background, monkeypatch):
    save = transformers.PreTrainedModel.save_pretrained
    defaults = inspect.signature(save).parameters["max_shard_size"].default
    changed = tuple("50KB" if x == defaults else x for x in save.__defaults__)
    monkeypatch.setattr(save, "__defaults__", changed)
    for name in "ours", "theirs":
        trainer_for(tmp_path / name, language_model, is_plain=name == "theirs", max_steps=2).train()
    assert sum("-of-" in name for name in background) > 1
    assert_same_run(tmp_path / "ours", tmp_path / "theirs")


@pytest.mark.parametrize(
    "options",
    [
        {"save_total_limit": 2},
        {"save_total_limit": 1, "save_only_model": True},
        {"save_strategy": "epoch", "max_steps": 10},
        BEST | {"save_total_limit": 1, "greater_is_better": True},
        BEST | {"save_total_limit": 1, "greater_is_better": True, "load_best_model_at_end": True},
        BEST | {"save_total_limit": 2, "greater_is_better": True, "load_best_model_at_end": True},
        BEST | {"save_total_limit": 1, "load_best_model_at_end": True},
        BEST | {"save_strategy": "best"},
        BEST | {"eval_strategy": "epoch", "max_steps": 10},  # The best is found after its save.
    ],
)
def test_the_same_checkpoints_and_model_remain(tmp_path, options):
    ours = trainer_for(tmp_path / "ours", **options)
    ours.train()
    theirs = trainer_for(tmp_path / "theirs", is_plain=True, **options)
    theirs.train()
    assert_same_run(tmp_path / "ours", tmp_path / "theirs")
    assert_equal(ours.model.state_dict(), theirs.model.state_dict())


def test_training_goes_on_and_the_old_checkpoint_stays_meanwhile(tmp_path, monkeypatch, plain):
    gate, seen, publish = threading.Event(), [], _folders.publish

    def held(staged, folder):
        assert folder.name != "checkpoint-4" or gate.wait(60)
        publish(staged, folder)

    def look(step):
        if step == 5:
            seen.append(checkpoints(tmp_path))
            gate.set()

    monkeypatch.setattr(_folders, "publish", held)
    trainer = trainer_for(tmp_path, save_total_limit=1)
    save_in_background(trainer)  # A second call changes nothing.
    on(trainer, "on_step_end", look)
    on(trainer, "on_train_end", lambda _: seen.append(checkpoints(tmp_path)))
    trainer.train()
    assert seen == [[2], [6]]
    assert_same_checkpoint(tmp_path / "checkpoint-6", plain / "checkpoint-6")


def test_a_callback_finds_the_files(tmp_path, plain):
    trainer, seen = trainer_for(tmp_path), []
    on(trainer, "on_save", lambda step: seen.append(names(tmp_path / f"checkpoint-{step}")))
    with pytest.warns(UserWarning, match="Watcher.on_save may read it") as said:
        trainer.train()
    assert seen == [names(plain / "checkpoint-2")] * 3
    assert sum("save_in_background" in str(x.message) for x in said) == 1


def test_the_checkpoint_for_sigterm_is_whole_at_once(tmp_path, plain):
    from transformers.trainer_jit_checkpoint import CheckpointManager

    def save(step):
        if step == 2:
            CheckpointManager(trainer).execute_jit_checkpoint()
            assert_same_checkpoint(tmp_path / "checkpoint-2", plain / "checkpoint-2")

    trainer = trainer_for(tmp_path, save_strategy="no")
    on(trainer, "on_step_end", save)
    trainer.train()
    assert names(tmp_path) == ["checkpoint-2"]


class Prepares(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        self.has_prepared = True
        super()._save_checkpoint(model, trial)


class AddsToCheckpoint(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        super()._save_checkpoint(model, trial)
        folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
        shutil.copy(folder / "model.safetensors", folder / "copy.safetensors")


class AddsToModel(transformers.Trainer):
    def _save(self, output_dir=None, state_dict=None):
        super()._save(output_dir, state_dict)
        shutil.copy(f"{output_dir}/model.safetensors", f"{output_dir}/copy.safetensors")


class AddsToOptimizer(transformers.Trainer):
    def _save_optimizer_and_scheduler(self, output_dir):
        super()._save_optimizer_and_scheduler(output_dir)
        shutil.copy(f"{output_dir}/optimizer.pt", f"{output_dir}/copy.pt")


def then_copy(method):
    @functools.wraps(method)
    def wrapper(self, *args, **kwargs):
        method(self, *args, **kwargs)
        if self.state.global_step % 2 == 0:
            folder = Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")
            shutil.copy(folder / "model.safetensors", folder / "copy.safetensors")

    return wrapper


class AddsAfterLogging(transformers.Trainer):
    _maybe_log_save_evaluate = then_copy(transformers.Trainer._maybe_log_save_evaluate)


class IsWrapped(Prepares):
    _save_checkpoint = then_copy(Prepares._save_checkpoint)


class SavesByItself(transformers.Trainer):
    def _save_checkpoint(self, model, trial):
        folder = f"{self._get_output_dir(trial)}/checkpoint-{self.state.global_step}"
        self.save_model(folder)
        self.state.save_to_json(f"{folder}/trainer_state.json")


@pytest.mark.parametrize(
    ("cls", "files", "messages"),
    [
        *((cls, 6, 1) for cls in (AddsToCheckpoint, AddsAfterLogging, IsWrapped)),
        *((cls, 3, 1) for cls in (AddsToModel, AddsToOptimizer)),
        (Prepares, 6, 0),
        (SavesByItself, 0, 1),
    ],
)
def test_a_subclass_saves_what_it_did(tmp_path, background, cls, files, messages):
    trainer_for(tmp_path / "theirs", cls=cls, is_plain=True).train()
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer_for(tmp_path / "ours", cls=cls).train()
    assert_same_run(tmp_path / "ours", tmp_path / "theirs")
    assert len(background) == files
    assert sum("save_in_background" in str(x.message) for x in said) == messages


def test_a_method_that_is_replaced_on_the_trainer_finds_the_files(tmp_path):
    trainer = trainer_for(tmp_path)
    ours = trainer._save_checkpoint
    trainer._save_checkpoint = types.MethodType(then_copy(lambda _, *x: ours(*x)), trainer)
    with pytest.warns(UserWarning, match="_save_checkpoint may read it"):
        trainer.train()
    assert len(list(tmp_path.glob("*/copy.safetensors"))) == 3


@pytest.mark.parametrize("can_exchange", [True, False])
def test_a_folder_that_exists_keeps_its_other_files(tmp_path, plain, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(_folders, "ctypes", None)
    trainer_for(tmp_path, learning_rate=0.5).train()
    (note := tmp_path / "checkpoint-4/note.txt").write_text("mine")
    trainer_for(tmp_path).train()
    assert note.read_text() == "mine"
    note.unlink()
    assert_same_run(tmp_path, plain)


def fail_at(step, patch):
    """The job that writes the optimizer's state at this step ends with an error."""
    save = tonnage.torch.save_async

    def full():
        raise OSError("the disk is full")

    def failing(obj, path, *args, **options):
        job = save(obj, path, *args, **options)
        if f"checkpoint-{step}" not in path:
            return job
        return types.SimpleNamespace(result=lambda: (job.result(), full()))

    patch(tonnage.torch, "save_async", failing)


@pytest.mark.parametrize(("step", "left"), [(2, []), (6, ["checkpoint-4"])])
def test_an_error_stops_training_at_the_next_save_or_the_end(tmp_path, monkeypatch, step, left):
    fail_at(step, monkeypatch.setattr)
    trainer = trainer_for(tmp_path, save_total_limit=1)
    with pytest.raises(OSError, match="the disk is full"):
        trainer.train()
    assert trainer.state.global_step == min(step + 2, 6)
    assert names(tmp_path) == left


def test_training_that_fails_finishes_its_checkpoint_or_reports_it(tmp_path, monkeypatch):
    def train(folder):
        trainer = trainer_for(folder)
        on(trainer, "on_step_end", lambda step: 1 / (step - 3))
        trainer.train()

    with pytest.raises(ZeroDivisionError):
        train(tmp_path / "a")
    assert names(tmp_path / "a") == ["checkpoint-2"]
    fail_at(2, monkeypatch.setattr)
    with pytest.raises(OSError, match="the disk is full"):
        train(tmp_path / "b")


@pytest.mark.parametrize("optim", ["sgd", "adamw_torch"])
def test_a_full_disk_is_the_error_and_leaves_the_last_checkpoint(tmp_path, optim):
    """The weights don't fit, and SGD's state does."""
    trainer, limits = trainer_for(tmp_path, optim=optim), resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(step):
        if step == 3:
            trainer._tonnage_saver._wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, limits[1]))

    on(trainer, "on_step_end", fill)
    try:
        with pytest.raises(OSError, match="too large") as caught:
            trainer.train()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "was written" not in str(caught.value)
    assert names(tmp_path) == ["checkpoint-2"]


@pytest.mark.parametrize(
    ("owner", "name", "left"),
    [(transformers.Trainer, "_save_rng_state", []), (threading.Thread, "start", ["checkpoint-2"])],
)
def test_ctrl_c_leaves_a_whole_checkpoint_or_none(tmp_path, plain, monkeypatch, owner, name, left):
    original, threads = getattr(owner, name), []

    def interrupted(self, *args):
        original(self, *args)
        if getattr(self, "name", None) == "tonnage checkpoint":
            threads.append(self)
        elif owner is threading.Thread:
            return
        raise KeyboardInterrupt

    monkeypatch.setattr(owner, name, interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer_for(tmp_path).train()
    for thread in threads:
        thread.join()
    assert names(tmp_path) == left
    for each in left:
        assert_same_checkpoint(tmp_path / each, plain / each)


@pytest.mark.parametrize("cause", ["save_on_each_node", "can't be renamed"])
def test_another_set_up_saves_as_before_and_says_so_once(
    tmp_path, plain, background, monkeypatch, cause
):
    monkeypatch.setattr(_folders, "can_rename_in", lambda _: False)
    with pytest.warns(UserWarning, match=cause) as said:
        trainer_for(tmp_path, save_on_each_node=cause == "save_on_each_node").train()
    assert sum("save_in_background" in str(x.message) for x in said) == 1
    assert not background
    assert_same_run(tmp_path, plain)


def test_only_a_trainer_is_taken():
    with pytest.raises(TypeError, match="takes a Trainer, not Module"):
        save_in_background(Module())


def test_transformers_has_the_private_names_that_the_adapter_uses():
    pytest.importorskip("peft")
    assert not _hooks.unknown_steps(_private.TRAINER_STEPS | _private.PEFT_STEPS)
    assert not _hooks.unknown_steps(_private.TRAINER_METHODS | _private.FSDP_STEPS)
    assert not _hooks.unknown_steps(_private.ROTATION_STEPS | _private.CLEAN_UP_STEPS)
    overridden = _private.SAVE_CHECKPOINT + _private.SAVE_MODEL + _private.SAVE_OPTIMIZER
    assert set(overridden) <= set(vars(transformers.Trainer))


def test_only_reporters_that_upload_checkpoints_hold_training_up():
    for name, (setting, uploads) in _private.UPLOADS.items():
        cls = getattr(transformers.integrations, name)
        assert f"self.{setting}" in inspect.getsource(cls.on_save)
        callback = object.__new__(cls)
        for value in False, uploads:
            vars(callback).update({setting: value, "_auto_end_run": False})
            assert _private.is_idle(callback) == (not value)
    assert _private.is_idle(object.__new__(transformers.integrations.TrackioCallback))


def in_child(call, *args):
    """A fork spares each child the seconds that Trainer takes to import."""
    if child := os.fork():
        return child
    signal.alarm(60)  # A rank may wait for one that has failed.
    try:
        call(*args)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def train_until_killed(folder, count):
    """Dies at the count-th call that opens, renames or removes something, on any thread."""

    events, calls = ("open", "os.rename", "os.remove", "os.rmdir", "os.mkdir"), itertools.count()

    def hook(event, _):
        if event in events and next(calls) == count:
            os.kill(os.getpid(), 9)

    def arm(step):
        if step == 3:
            sys.addaudithook(hook)

    trainer = trainer_for(folder, max_steps=12, save_steps=1, save_total_limit=1)
    on(trainer, "on_step_end", arm)
    trainer.train()


def kill_at_random(folder):

    def train_plainly():
        trainer_for(folder / "plain", is_plain=True, max_steps=12, save_steps=1).train()

    def resume(killed):
        trainer_for(killed, max_steps=12, save_steps=1, save_total_limit=1).train(True)

    assert os.waitpid(in_child(train_plainly), 0)[1] == 0
    for count in random.Random(0).sample(range(20, 120), 8):
        killed = folder / str(count)
        assert os.waitpid(in_child(train_until_killed, killed, count), 0)[1] == 9
        assert checkpoints(killed)
        for path in killed.glob("checkpoint-*"):
            assert_same_checkpoint(path, folder / "plain" / path.name)
    assert os.waitpid(in_child(resume, killed), 0)[1] == 0
    assert names(killed) == ["checkpoint-12"]
    assert_same_checkpoint(killed / "checkpoint-12", folder / "plain/checkpoint-12")


def join_ranks(folder, rank):
    ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
    os.environ.update({name: str(x) for name, x in ranks.items()})
    os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"  # Trainer 5.17 can't resume on "cpu:0".
    torch.distributed.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)


def train_with_ddp(folder, rank):
    join_ranks(folder, rank)
    options = BEST | {"load_best_model_at_end": True, "save_total_limit": 2}
    theirs = trainer_for(folder / "theirs", is_plain=True, **options)
    theirs.train()
    ours = trainer_for(folder / "ours", **options)
    ours.train()
    assert isinstance(ours.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    assert_same_run(folder / "ours", folder / "theirs")
    assert_equal(ours.model.state_dict(), theirs.model.state_dict())
    resumed = trainer_for(folder / "resumed", is_plain=True)
    resumed.train(str(folder / "ours/checkpoint-4"))
    wanted = safetensors.torch.load_file(folder / "theirs/checkpoint-6/model.safetensors")
    assert_equal(dict(resumed.model.state_dict()), wanted)
    fail_at(4, setattr)
    with pytest.raises(RuntimeError if rank else OSError, match="the disk is full"):
        trainer_for(folder / "failed").train()
    assert names(folder / "failed") == ["checkpoint-2"]


def allow_fsdp_on_the_host():
    """Accelerate turns FSDP on only for accelerators, though PyTorch runs it on gloo."""
    start = accelerate.state.AcceleratorState.__init__

    def with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        start(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin:
            self.distributed_type, self.fsdp_plugin = accelerate.DistributedType.FSDP, fsdp_plugin

    accelerate.state.AcceleratorState.__init__ = with_fsdp


def train_with_fsdp(folder, rank):
    join_ranks(folder, rank)
    allow_fsdp_on_the_host()

    def sharded(name, **options):
        config = {
            "version": 2,
            "state_dict_type": "SHARDED_STATE_DICT",
            "cpu_ram_efficient_loading": False,
        }
        return trainer_for(folder / name, language_model, fsdp=True, fsdp_config=config, **options)

    def shards(trainer):
        return {name: x.to_local() for name, x in trainer.model.named_parameters()}

    theirs = sharded("theirs", is_plain=True, save_total_limit=2)
    theirs.train()
    ours, threads = sharded("ours", save_total_limit=2), []
    write = tonnage.torch.dcp.Writer.write_data

    def watched(writer, *args):
        threads.append(threading.current_thread().name)
        if rank == 1 and "failed" in str(writer.path) and "checkpoint-4" in str(writer.path):
            raise OSError("the disk is full")
        return write(writer, *args)

    tonnage.torch.dcp.Writer.write_data = watched
    ours.train()
    assert threads == ["tonnage checkpoint"] * 6
    assert names(folder / "ours") == ["checkpoint-4", "checkpoint-6"]
    assert names(folder / "ours/checkpoint-4") == names(folder / "theirs/checkpoint-4")
    resumed = sharded("resumed", is_plain=True)
    resumed.train(str(folder / "ours/checkpoint-4"))
    assert_equal(shards(resumed), shards(theirs))
    with pytest.raises(torch.distributed.checkpoint.CheckpointException, match="the disk is full"):
        sharded("failed").train()
    assert names(folder / "failed") == ["checkpoint-2"]


def on_two_ranks(folder):
    for train in train_with_ddp, train_with_fsdp:
        (own := folder / train.__name__).mkdir()
        children = [in_child(train, own, rank) for rank in range(2)]
        assert [os.waitpid(child, 0)[1] for child in children] == [0, 0]


@pytest.mark.parametrize("case", ["kill_at_random", "on_two_ranks"])
def test_checkpoints_are_whole_in_other_processes(tmp_path, monkeypatch, case):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(tmp_path, f"import test_torch_trainer as t; t.{case}(t.Path({str(tmp_path)!r}))")
