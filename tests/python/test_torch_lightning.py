"""tonnage.lightning.CheckpointIO, against Lightning's own saving."""

import copy
import errno
import os
import pickle
import random
import resource
import shutil
import signal
import threading
import time
from pathlib import Path

import pytest
import servers
import torch_support
from support import run
from torch_support import assert_same, torch

lightning = pytest.importorskip("lightning")

import fsspec  # noqa: E402
import tonnage as tn  # noqa: E402
import tonnage.lightning as adapter  # noqa: E402
from lightning.pytorch.callbacks import (  # noqa: E402
    LambdaCallback,
    ModelCheckpoint,
    WeightAveraging,
)
from lightning.pytorch.loggers import CSVLogger  # noqa: E402
from lightning.pytorch.strategies import SingleDeviceStrategy  # noqa: E402
from tonnage.lightning import CheckpointIO  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "error:CheckpointIO")
device = torch_support.device
SCORES = [5.0, 3.0, 4.0, 6.0, 2.0, 1.0]


class Model(lightning.LightningModule):
    def __init__(self, width=8):
        super().__init__()
        torch.manual_seed(0)
        self.layer = torch.nn.Linear(width, width)

    def training_step(self, batch, index):
        self.log("score", SCORES[self.global_step % len(SCORES)])
        random = torch.Generator().manual_seed(self.global_step * 2 + self.global_rank)
        inputs = torch.randn(2, self.layer.in_features, generator=random)
        return self.layer(inputs.to(self.device)).square().mean()

    def validation_step(self, batch, index):
        pass

    def train_dataloader(self):
        return [0]

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def trainer_of(*callbacks, plugin=True, steps=6, **options):
    """An epoch has one step."""
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(
        accelerator=options.pop("accelerator", "cpu"),
        max_epochs=steps,
        limit_val_batches=options.pop("limit_val_batches", 0),
        callbacks=list(callbacks),
        enable_checkpointing=bool(callbacks),
        plugins=[CheckpointIO()] if plugin is True else [plugin] if plugin else [],
        **quiet | options,
    )


def fit(*callbacks, resume=None, width=8, **options):
    trainer = trainer_of(*callbacks, **options)
    trainer.fit(Model(width), ckpt_path=resume)
    return trainer


def saver(folder, **options):
    return ModelCheckpoint(folder, **{"filename": "{step}"} | options)


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def step_of(path):
    return torch.load(path)["global_step"]


def assert_same_weights(trainer, expected):
    assert_same(trainer.lightning_module.state_dict(), expected.lightning_module.state_dict())


@pytest.fixture(autouse=True)
def in_folder(tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path_factory.mktemp("root"))


class SlowDisk:
    """Writes no background save until training waits for one. `fails` picks saves that fail."""

    def __init__(self, monkeypatch):
        self.started, self.fails = [], lambda path, step: False
        self.gates = []
        monkeypatch.setattr(adapter, "save_async", self.save_async)
        disk = self

        class Thread(adapter.ThreadPoolExecutor):
            def submit(self, action):
                future = super().submit(action)
                result, gates = future.result, list(disk.gates)
                future.result = lambda: ([gate.set() for gate in gates], result())[1]
                return future

        monkeypatch.setattr(adapter, "ThreadPoolExecutor", Thread)

    def save_async(self, checkpoint, path, optimizers, **options):
        disk, gate, snapshot = self, threading.Event(), copy.deepcopy(checkpoint)
        self.started.append(Path(path).name)
        self.gates.append(gate)

        class Job:
            def result(self):
                gate.wait()
                if disk.fails(Path(path).name, snapshot["global_step"]):
                    raise OSError(errno.ENOSPC, "No space left on device", path)
                tn.torch.save_async(snapshot, path, **options).result()

        return Job()


@pytest.fixture
def slow_disk(monkeypatch):
    disk = SlowDisk(monkeypatch)
    yield disk
    for gate in disk.gates:
        gate.set()


def test_the_private_names_exist():
    assert ModelCheckpoint._save_checkpoint.__code__.co_varnames[0] == "self"
    assert lightning.Trainer._teardown.__code__.co_varnames[0] == "self"
    link = getattr(ModelCheckpoint, adapter._LINK_METHOD)
    assert link.__code__.co_varnames[:3] == ("trainer", "filepath", "linkpath")


SET_UPS = {
    "newest": {},
    "all": {"save_top_k": -1},
    "top 2 and last": {"save_top_k": 2, "monitor": "score", "save_last": True},
    "one name": {"save_top_k": 3, "monitor": "score", "filename": "best"},
    "one name for all": {"save_top_k": -1, "filename": "all", "save_last": "link"},
    "link": {"save_last": "link", "every_n_train_steps": 2},
    "top 2 and link": {"save_top_k": 2, "monitor": "score", "save_last": "link"},
    "only last": {"save_top_k": 0, "save_last": True, "every_n_train_steps": 1},
    "weights": {"save_weights_only": True},
}


@pytest.mark.parametrize("is_slow", [False, True])
@pytest.mark.parametrize("options", SET_UPS.values(), ids=SET_UPS)
def test_the_files_are_lightnings_own(tmp_path, request, options, is_slow):
    def contents(plugin):
        callback = saver(tmp_path / "run", **options)
        trainer = fit(callback, plugin=plugin)
        assert trainer.callbacks == [callback]
        assert not {"file_exists", adapter._LINK_METHOD} & vars(callback).keys()
        found = {}
        for path in (tmp_path / "run").iterdir():
            state = torch.load(path)
            tensors = state.pop("state_dict"), state.pop("optimizer_states", None)
            found[path.name] = (path.is_symlink() and path.readlink(), repr(state)), tensors
        shutil.rmtree(tmp_path / "run")
        return found

    disk = is_slow and request.getfixturevalue("slow_disk")
    ours, theirs = contents(True), contents(False)
    assert ours and ours.keys() == theirs.keys()
    assert not disk or disk.started
    for name, (facts, (weights, optimizers)) in theirs.items():
        assert ours[name][0] == facts
        assert_same(ours[name][1][0], weights)
        if optimizers:
            assert_same(ours[name][1][1][0]["state"], optimizers[0]["state"])


def test_plain_lightning_resumes_to_the_same_bits(tmp_path, device, monkeypatch):
    """After each save, a callback changes the weights and the moments, and EMA swaps weights in."""
    if device == "cpu":
        monkeypatch.setattr(tn.torch._loan, "_is_worth_lending", lambda x: x.numel() > 1)
    monkeypatch.setattr(tn.torch._gpu_room, "_peaks", {})

    def change(trainer, model):
        for weight in model.parameters():
            weight.data.mul_(0.5)
            for x in trainer.optimizers[0].state[weight].values():
                x.mul_(2)

    def train(name, **options):
        callbacks = [WeightAveraging(), LambdaCallback(on_train_epoch_start=change)]
        callbacks.append(saver(tmp_path / name, save_top_k=-1, save_last=True))
        return fit(*callbacks, width=512, accelerator=device.split(":")[0], devices=1, **options)

    ours, theirs = train("ours"), train("theirs", plugin=False)
    assert_same_weights(ours, theirs)
    for name in names(tmp_path / "theirs"):
        found, wanted = (torch.load(tmp_path / each / name) for each in ("ours", "theirs"))
        for key in "state_dict", "current_model_state":
            assert_same(found[key], wanted[key])
        assert_same(found["optimizer_states"][0]["state"], wanted["optimizer_states"][0]["state"])
    assert_same_weights(train("resumed", resume=tmp_path / "ours/step=3.ckpt", plugin=False), ours)


def test_the_old_file_and_its_link_stay_while_training_goes_on(tmp_path, slow_disk):
    seen = []

    def look(trainer, *_):
        if trainer.global_step > 1:
            seen.append((trainer.global_step, names(tmp_path), step_of(tmp_path / "last.ckpt")))

    fit(saver(tmp_path, save_last="link"), LambdaCallback(on_train_batch_start=look))
    assert seen == [(at, ["last.ckpt", f"step={at - 1}.ckpt"], at - 1) for at in range(2, 6)]
    assert names(tmp_path) == ["last.ckpt", "step=6.ckpt"]


def test_the_link_moves_before_the_old_file_goes(tmp_path, monkeypatch):
    remove, seen = adapter.TorchCheckpointIO.remove_checkpoint, []

    def remove_and_look(self, path):
        remove(self, path)
        seen.append(step_of(tmp_path / "last.ckpt"))

    monkeypatch.setattr(adapter.TorchCheckpointIO, "remove_checkpoint", remove_and_look)
    fit(saver(tmp_path, save_last="link"))
    assert seen == [2, 3, 4, 5, 6]


def test_a_load_and_the_end_of_training_wait(tmp_path, slow_disk):
    seen = []

    def load(trainer, _):
        if trainer.global_step == 3:
            assert not (tmp_path / "step=3.ckpt").exists()
            seen.append(trainer.strategy.load_checkpoint(tmp_path / "step=3.ckpt")["global_step"])

    def read(trainer, _):
        seen.append(step_of(trainer.checkpoint_callback.best_model_path))

    trainer = fit(saver(tmp_path), LambdaCallback(on_train_epoch_start=load, on_train_end=read))
    assert seen == [3, 6]
    trainer.validate(dataloaders=[0], ckpt_path="best")
    assert trainer.ckpt_path == str(tmp_path / "step=6.ckpt")


def test_a_first_save_at_the_end_of_training_is_there_for_the_module(tmp_path, slow_disk):
    class Reader(Model):
        def on_train_end(self):
            self.seen = step_of(tmp_path / "last.ckpt")

    trainer_of(saver(tmp_path, save_last=True, every_n_train_steps=100)).fit(model := Reader())
    assert model.seen == 6


def test_an_error_in_training_waits_for_the_save(tmp_path, slow_disk):
    def fail(trainer, _):
        if trainer.global_step == 3:
            raise KeyError("training")

    with pytest.raises(KeyError, match="training"):
        fit(saver(tmp_path), LambdaCallback(on_train_epoch_start=fail))
    assert names(tmp_path) == ["step=3.ckpt"]


@pytest.mark.parametrize("save_last", [None, "link"])
@pytest.mark.parametrize(("failing", "stops_at"), [(3, 4), (6, 6)])
def test_a_failed_save_stops_training_and_removes_nothing(
    tmp_path, slow_disk, save_last, failing, stops_at
):
    slow_disk.fails = lambda name, step: step == failing
    trainer = trainer_of(saver(tmp_path, save_last=save_last))
    with pytest.raises(OSError, match="No space left"):
        trainer.fit(Model())
    assert trainer.global_step == stops_at
    assert names(tmp_path) == ["last.ckpt"] * bool(save_last) + [f"step={failing - 1}.ckpt"]
    assert {step_of(path) for path in tmp_path.iterdir()} == {failing - 1}


def test_a_failed_save_is_raised_beside_an_error_in_training(tmp_path, slow_disk):
    def fail(trainer, *_):
        if trainer.global_step == 3:
            raise KeyError("training")

    slow_disk.fails = lambda name, step: step == 3
    with pytest.raises(OSError, match="No space left") as caught:
        fit(saver(tmp_path), LambdaCallback(on_train_epoch_start=fail))
    assert isinstance(caught.value.__context__, KeyError)


def test_a_direct_save_is_written_when_it_returns(tmp_path, slow_disk):
    seen = []

    def save(trainer, _):
        trainer.save_checkpoint("mine.ckpt")
        seen.append(step_of("mine.ckpt"))

    trainer = fit(saver(tmp_path), LambdaCallback(on_train_epoch_start=save), steps=3)
    assert seen == [0, 1, 2]
    trainer.save_checkpoint(tmp_path / "new" / "end.ckpt")
    loaded = Model.load_from_checkpoint(tmp_path / "new" / "end.ckpt")
    assert_same(loaded.state_dict(), trainer.lightning_module.state_dict())
    with pytest.raises(TypeError, match="storage_options"):
        trainer.save_checkpoint("other.ckpt", storage_options={})


@pytest.mark.parametrize("kind", ["logger", "subclass"])
def test_what_may_read_each_file_finds_it(tmp_path, slow_disk, kind):
    seen = []

    class Uploader(CSVLogger):
        def after_save_checkpoint(self, callback):
            seen.append(step_of(callback.best_model_path))

    class Copier(ModelCheckpoint):
        def on_train_epoch_end(self, *arguments):
            super().on_train_epoch_end(*arguments)
            seen.append(step_of(self.best_model_path))

    with pytest.warns(UserWarning, match="may read each file") as caught:
        if kind == "logger":
            fit(saver(tmp_path), logger=Uploader("logs"))
        else:
            fit(Copier(tmp_path))
    assert seen == [1, 2, 3, 4, 5, 6]
    assert sum("CheckpointIO" in str(each.message) for each in caught) == 1


def test_the_default_logger_and_folder_save_in_the_background(slow_disk):
    trainer = fit(LambdaCallback(), logger=True, steps=2)
    assert len(slow_disk.started) == 2
    assert step_of(trainer.checkpoint_callback.best_model_path) == 2


@pytest.mark.parametrize("name", ["TensorBoardLogger", "WandbLogger", "MLFlowLogger"])
def test_lightnings_loggers_hold_training_up_only_if_they_upload(slow_disk, name):
    """A real one needs its service, so CSVLogger borrows its method."""
    cls = getattr(lightning.pytorch.loggers, name)
    members = {"after_save_checkpoint": cls.after_save_checkpoint, "_log_model": False}
    logger = type(name, (CSVLogger,), members)("logs")
    fit(LambdaCallback(), logger=logger, steps=2)
    assert len(slow_disk.started) == 2
    if name != "TensorBoardLogger":
        logger._log_model, logger._scan_and_log_checkpoints = "all", lambda _: None
        with pytest.warns(UserWarning, match=f"{name} may read each file"):
            fit(LambdaCallback(), logger=logger, steps=2)
        assert len(slow_disk.started) == 2


def test_ctrl_c_waits_for_the_save(tmp_path, slow_disk):
    def interrupt(trainer, _):
        if trainer.global_step == 3:
            raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    with pytest.raises(SystemExit):
        fit(saver(tmp_path, save_last="link"), LambdaCallback(on_train_epoch_start=interrupt))
    signal.signal(signal.SIGINT, handler)  # Lightning has turned it off.
    assert names(tmp_path) == ["last.ckpt", "step=3.ckpt"]
    assert step_of(tmp_path / "last.ckpt") == 3


def test_a_full_disk_leaves_the_last_checkpoint(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def fill(trainer, _):
        if trainer.global_step == 2:
            trainer.strategy.checkpoint_io.wait()
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))

    callbacks = saver(tmp_path, save_last=True), LambdaCallback(on_train_epoch_start=fill)
    try:
        with pytest.raises(OSError, match="too large"):
            fit(*callbacks, width=256)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {x.name: step_of(x) for x in tmp_path.iterdir()} == {"last.ckpt": 2, "step=2.ckpt": 2}


def test_other_strategies_and_file_systems_save_as_before(tmp_path, slow_disk):
    class Other(SingleDeviceStrategy):
        pass

    with pytest.warns(UserWarning, match="with Other, Lightning saves as usual"):
        fit(saver(tmp_path), strategy=Other())
    with pytest.warns(UserWarning, match="nor s3://, Lightning saves as usual"):
        fit(saver(f"memory://{tmp_path.name}"))
    assert names(tmp_path) == ["step=6.ckpt"]
    with fsspec.open(f"memory://{tmp_path.name}/step=6.ckpt") as file:
        assert step_of(file) == 6
    assert not slow_disk.started


def test_a_save_to_an_earlier_runs_link_leaves_its_target(tmp_path):
    fit(saver(tmp_path, save_last="link"), steps=2)
    fit(saver(tmp_path, save_last=True, enable_version_counter=False), steps=1)
    assert (step_of(tmp_path / "last.ckpt"), step_of(tmp_path / "step=2.ckpt")) == (1, 2)


def test_a_trainer_can_be_pickled_during_a_save_and_fit_again(tmp_path, slow_disk):
    trainer = fit(saver(tmp_path, save_last="link"), steps=2)
    copies = []
    copy_it = LambdaCallback(
        on_train_batch_start=lambda *_: copies.append(pickle.dumps(trainer.checkpoint_callback))
    )
    trainer.callbacks.append(copy_it)
    trainer.fit_loop.max_epochs = 4
    trainer.fit(trainer.lightning_module)
    assert pickle.loads(copies[-1]).best_model_path == str(tmp_path / "step=3.ckpt")
    assert len(slow_disk.started) == 4
    assert step_of(tmp_path / "last.ckpt") == 4


@pytest.fixture
def s3fs():
    """Lightning itself needs it for s3://. Its cached instances remember their server."""
    module = pytest.importorskip("s3fs")
    module.S3FileSystem.clear_instance_cache()
    yield
    module.S3FileSystem.clear_instance_cache()


def test_a_bucket_gets_lightnings_own_files(s3fs, bucket):
    options = {"save_top_k": 2, "monitor": "score", "save_last": True, "filename": "best"}
    for folder, plugin in ("ours", True), ("theirs", False):
        for steps in 1, 5:  # The second run lists the folder, and s3fs caches that.
            fit(saver(f"{bucket.url}/{folder}", **options), steps=steps, plugin=plugin)
    ours, theirs = (
        {path.name: step_of(path) for path in bucket.download(f"{each}/", Path(each)).iterdir()}
        for each in ("ours", "theirs")
    )
    assert ours == theirs and sorted(ours.values()) == [1, 1, 2, 5, 5]
    expected = fit(plugin=False, steps=7)
    for plugin in False, True:
        resumed = fit(resume=f"{bucket.url}/ours/last-v1.ckpt", plugin=plugin, steps=7)
        assert_same_weights(resumed, expected)


def is_upload_of(step):
    return lambda request: request.command in ("PUT", "POST") and f"s{step}.ckpt" in request.path


def in_bucket(bucket):
    return saver(f"{bucket.url}/run", filename="s{step}", auto_insert_metric_name=False)


def test_training_goes_on_during_an_upload(s3fs, bucket, proxy):
    seen = []

    def look(trainer, *_):
        if trainer.global_step == 2:
            seen.append([name for name in bucket.names() if name.endswith(".ckpt")])
            proxy.released.set()

    proxy.inject(lambda request: proxy.released.wait(), is_upload_of(2))
    fit(in_bucket(bucket), LambdaCallback(on_before_backward=look), steps=3)
    assert seen == [["run/s1.ckpt"]]
    assert bucket.names() == ["run/s3.ckpt"]


def test_a_refused_upload_stops_training_and_removes_nothing(s3fs, bucket, proxy):
    proxy.inject(servers.status(403), is_upload_of(2), times=None)
    trainer = trainer_of(in_bucket(bucket))
    with pytest.raises(PermissionError, match=r"s2\.ckpt"):
        trainer.fit(Model())
    assert trainer.global_step == 3
    assert bucket.names() == ["run/s1.ckpt"]


def test_fsspecs_own_settings_need_a_remote(s3fs, bucket, slow_disk, nowhere, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    monkeypatch.setitem(fsspec.config.conf, "s3", {"endpoint_url": bucket.endpoint})
    with pytest.warns(UserWarning, match="fsspec has settings"):
        fit(saver(f"{bucket.url}/a"), steps=1)
    plugin = CheckpointIO(remote=tn.Remote(endpoint=bucket.endpoint))
    fit(saver(f"{bucket.url}/b"), steps=2, plugin=plugin)
    assert slow_disk.started == ["step=1.ckpt", "step=2.ckpt"]
    assert bucket.names() == ["a/step=1.ckpt", "b/step=2.ckpt"]


def kill_at_random_moments(root, rounds):
    """Forks each run, so that Lightning is imported once."""
    moments = random.Random(0)
    torch.optim.Adam(Model().parameters())  # It imports much.
    for at in range(rounds):
        folder = Path(root, str(at))
        if not (child := os.fork()):
            try:
                fit(saver(folder, save_last=[True, "link"][at % 2]), steps=10**6, width=256)
            finally:
                os._exit(1)
        while not ((folder / "last.ckpt").exists() and any(folder.glob("step=*.ckpt"))):
            assert os.waitpid(child, os.WNOHANG) == (0, 0)
            time.sleep(0.002)
        time.sleep(moments.uniform(0, 0.1))
        os.kill(child, 9)
        assert os.waitpid(child, 0)[1] == 9


def train_on_two_ranks(root):
    """Rank 0's disk is slow, and each rank reads the newest file as soon as `fit` has waited."""

    def read(trainer, model):
        state = torch.load(Path(root, "run", "last.ckpt"))
        assert state["global_step"] == 6
        assert_same(state["state_dict"], model.state_dict())
        Path(root, f"rank {trainer.global_rank}").touch()

    def delay(job, path, finish=adapter._finish_save):
        time.sleep(0.1)
        finish(job, path)

    adapter._finish_save = delay
    torch.optim.Adam(Model().parameters())
    options = {"strategy": "ddp_fork", "devices": 2}
    callback = saver(Path(root, "run"), save_top_k=2, monitor="score", save_last="link")
    ours = fit(callback, LambdaCallback(on_fit_end=read), **options)
    resumed = fit(resume=Path(root, "run", "step=5.ckpt"), plugin=False, **options)
    assert_same_weights(resumed, ours)

    def fail(job, path):
        job.result()
        raise OSError(errno.ENOSPC, "No space left on device", path)

    def note(trainer, model, error):
        Path(root, f"error {trainer.global_rank}").write_text(str(error))

    adapter._finish_save = fail
    with pytest.raises(torch.multiprocessing.ProcessRaisedException):
        fit(saver(Path(root, "failing")), LambdaCallback(on_exception=note), steps=1, **options)


def run_here(folder, call, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The process forks.
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    run(folder, f"import {Path(__file__).stem} as tests; tests.{call}")


def test_a_kill_leaves_whole_checkpoints(tmp_path, monkeypatch):
    rounds = 8
    run_here(tmp_path, f"kill_at_random_moments({str(tmp_path)!r}, {rounds})", monkeypatch)
    left = []
    for folder in (tmp_path / str(at) for at in range(rounds)):
        assert any(folder.glob("step=*.ckpt"))
        left += map(torch.load, {folder / "last.ckpt", *folder.glob("*.ckpt")})
    weights = {}

    def record(trainer, model):
        weights[trainer.global_step] = copy.deepcopy(model.state_dict())

    steps = max(state["global_step"] for state in left)
    plain = trainer_of(LambdaCallback(on_train_epoch_end=record), plugin=False, steps=steps)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        plain.fit(Model(256))
    finally:
        torch.set_num_threads(threads)
    for state in left:
        assert_same(state["state_dict"], weights[state["global_step"]])


def test_ddp_saves_and_every_rank_waits(tmp_path, monkeypatch):
    run_here(tmp_path, f"train_on_two_ranks({str(tmp_path)!r})", monkeypatch)
    assert {"rank 0", "rank 1"} <= set(names(tmp_path))
    assert "No space left" in (tmp_path / "error 0").read_text()
    assert names(tmp_path / "run") == ["last.ckpt", "step=5.ckpt", "step=6.ckpt"]
