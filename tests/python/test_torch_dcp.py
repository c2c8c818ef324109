"""Our reader and writer for torch.distributed.checkpoint, and models of DTensors."""

import os
import re
import subprocess

import pytest
import tonnage as tn
import torch_support
from support import environment, python, run
from torch_support import assert_same, torch

dcp = pytest.importorskip("torch.distributed.checkpoint")
ours = pytest.importorskip("tonnage.torch.dcp")
pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)

device = torch_support.device


def state_on(device, seed):
    torch.manual_seed(seed)
    flat = torch.randn(700_000, device=device)
    tensors = {"part": flat[9:600_009].view(600, 1000), "turned": flat[:12].view(3, 4).T.clone()}
    tensors |= {
        "tied": tensors["part"],
        "rows": tensors["part"][5:7],
        "half": flat[:7].bfloat16(),
        "none": torch.empty(0, 3),
    }
    return {"model": tensors, "scalar": torch.tensor(seed), "seed": seed}


@pytest.mark.parametrize("writer", [ours.Writer, dcp.FileSystemWriter])
@pytest.mark.parametrize("reader", [ours.Reader, dcp.FileSystemReader])
def test_each_reader_takes_each_writers_files(tmp_path, device, writer, reader):
    dcp.save(state := state_on(device, 1), storage_writer=writer(tmp_path))
    dcp.load(loaded := state_on(device, 2), storage_reader=reader(tmp_path))
    assert_same(loaded, state)
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) < 2.1 * 600_000 * 4
    model = {name: torch.from_dlpack(x) for name, x in tn.load(tmp_path, key="model").items()}
    assert_same(model, {name: x.cpu() for name, x in state["model"].items()})


def test_the_stager_keeps_the_values_of_the_call(tmp_path, device):
    state = state_on(device, 1)
    ours_first = dcp.async_save(state, storage_writer=ours.Writer(tmp_path / "a"))
    ours_first.result()
    theirs = dcp.async_save(state, checkpoint_id=tmp_path / "b", async_stager=ours.Stager())
    state["model"]["part"].zero_()
    state["scalar"].zero_()
    theirs.result()
    for name in "ab":
        dcp.load(loaded := state_on(device, 2), checkpoint_id=tmp_path / name)
        assert_same(loaded, state_on(device, 1))


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs PyTorch's GPU")
def test_kept_pinned_memory_serves_a_later_save_but_never_two_at_once(tmp_path):
    writer = ours.Writer(tmp_path, keep_pinned=True)
    first, second = (writer.stage(state_on("cuda", seed)) for seed in (1, 2))
    assert first["model"]["part"].is_pinned()
    assert torch.equal(first["model"]["part"], state_on("cuda", 1)["model"]["part"].cpu())
    del first, second
    maps = tn.memory_usage("pinned").maps
    dcp.async_save(state := state_on("cuda", 3), storage_writer=writer).result()
    assert tn.memory_usage("pinned").maps == maps
    dcp.load(loaded := state_on("cuda", 4), checkpoint_id=tmp_path)
    assert_same(loaded, state)


def test_the_old_checkpoint_stays_until_the_new_one_is_whole(tmp_path, monkeypatch):
    dcp.save(state_on("cpu", 1), checkpoint_id=tmp_path)
    (tmp_path / "notes.distcp").touch()
    with monkeypatch.context() as patch:
        patch.setattr(ours.Writer, "finish", lambda *_, **__: 1 / 0)
        with pytest.raises(dcp.CheckpointException):
            dcp.save(state_on("cpu", 2), storage_writer=ours.Writer(tmp_path))
    dcp.load(loaded := state_on("cpu", 0), checkpoint_id=tmp_path)
    assert_same(loaded, state_on("cpu", 1))
    for files in 4, 3:  # The failed save's file goes only once no running save can own it.
        dcp.save(state_on("cpu", 3), storage_writer=ours.Writer(tmp_path, thread_count=2))
        dcp.load(loaded, checkpoint_id=tmp_path)
        assert_same(loaded, state_on("cpu", 3))
        assert len(list(tmp_path.iterdir())) == files
        for path in tmp_path.iterdir():
            os.utime(path, (0, 0))


def test_a_save_within_another_leaves_a_whole_checkpoint(tmp_path):
    writer = ours.Writer(tmp_path)
    finish = writer.finish

    def finish_later(**given):
        dcp.save(state_on("cpu", 1), storage_writer=ours.Writer(tmp_path))
        finish(**given)

    writer.finish = finish_later
    dcp.save(state_on("cpu", 2), storage_writer=writer)
    dcp.load(loaded := state_on("cpu", 0), checkpoint_id=tmp_path)
    assert_same(loaded, state_on("cpu", 2))


@pytest.mark.skipif(torch.__version__ < (2, 9), reason="this PyTorch always uses collectives")
def test_a_save_without_collectives_replaces_one_with_them(tmp_path):
    for seed, choice in enumerate([True, False, True]):
        dcp.save(
            state_on("cpu", seed), storage_writer=ours.Writer(tmp_path), use_collectives=choice
        )
        dcp.load(loaded := state_on("cpu", 9), storage_reader=ours.Reader(tmp_path))
        assert_same(loaded, state_on("cpu", seed))
        assert len(list(tmp_path.iterdir())) == 2


def test_new_files_get_the_old_ones_permissions(tmp_path):
    dcp.save(state_on("cpu", 1), checkpoint_id=tmp_path)
    (tmp_path / "__0_0.distcp").chmod(0o660)
    (tmp_path / ".metadata").chmod(0o440)
    for _ in range(2):
        dcp.save(state_on("cpu", 2), storage_writer=ours.Writer(tmp_path))
        assert [path.lstat().st_mode for path in tmp_path.glob("*.distcp")] == [0o100660]
        assert (tmp_path / ".metadata").stat().st_mode == 0o100440


def test_only_a_failed_save_that_nobody_asked_about_fails_the_process(tmp_path):
    code = """
        import resource, signal, sys, pytest, torch, torch.distributed.checkpoint as dcp
        from tonnage.torch.dcp import Writer

        def save(name, size=1 << 20):
            writer = Writer(f"{sys.argv[1]}/{name}")
            return dcp.async_save({"x": torch.ones(size)}, storage_writer=writer)

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        with pytest.raises(dcp.CheckpointException):
            save("raised").result()
        assert save("returned").exception()
        save("written", 1), save("dropped")
        last = save("kept")
    """
    command = python(tmp_path, code, tmp_path)
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=300)
    lost = re.findall(r"(\w+): the save failed, and nobody asked.*too large", done.stderr)
    assert (done.returncode, sorted(lost)) == (1, ["dropped", "kept"]), done.stderr


def test_the_reader_reads_plain_shards_itself_and_leaves_the_rest_to_pytorch(tmp_path, monkeypatch):
    class Halving(dcp.DefaultSavePlanner):
        """It stores another dtype than the one that it declares."""

        def transform_object(self, item, value):
            value = super().transform_object(item, value)
            return value.half() if item.index.fqn == "halved" else value

    state = {"plain": torch.arange(6.0), "scalar": torch.tensor(2), "halved": torch.ones(3)}
    dcp.save(state | {"step": 4}, checkpoint_id=tmp_path, planner=Halving())
    left, read_data = [], dcp.FileSystemReader.read_data

    def note(self, plan, planner):
        left.extend(item.storage_index.fqn for item in plan.items)
        return read_data(self, plan, planner)

    monkeypatch.setattr(dcp.FileSystemReader, "read_data", note)
    loaded = {name: torch.zeros_like(x) for name, x in state.items()} | {"step": 0}
    dcp.load(loaded, storage_reader=ours.Reader(tmp_path))
    assert_same(loaded, state | {"step": 4})
    assert sorted(left) == ["halved", "step"]


def test_a_file_that_is_cut_short_is_named(tmp_path):
    dcp.save({"x": torch.ones(1000)}, storage_writer=ours.Writer(tmp_path))
    [path] = tmp_path.glob("*.distcp")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(dcp.CheckpointException, match=r"\.distcp.*is it complete"):
        dcp.load({"x": torch.ones(1000)}, storage_reader=ours.Reader(tmp_path))


RANKS = """
    import os, sys
    from pathlib import Path
    import pytest, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    import tonnage.torch
    from tonnage.torch.dcp import Reader, Writer

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def build(seed):
        torch.manual_seed(seed)
        layers = [torch.nn.Linear(*sizes) for sizes in [(1001, 1001), (1001, 1001), (1001, 1)]]
        layers[1].weight = layers[0].weight
        return torch.nn.Sequential(*layers[:2], torch.nn.BatchNorm1d(1001), layers[2])

    def sharded(seed):
        model = fully_shard(build(seed), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
        return model, torch.optim.AdamW(model.parameters())

    def whole(x):
        if isinstance(x, dict):
            return {key: whole(part) for key, part in x.items() if key != "param_groups"}
        return x.full_tensor() if hasattr(x, "full_tensor") else x

    def state_of(*both):
        return dict(zip(["model", "optimizer"], get_state_dict(*both)))

    def save(rank, folder):
        model, optimizer = sharded(1)
        model(torch.ones(4, 1001).cumsum(0)).sum().backward()
        optimizer.step()
        state = state_of(model, optimizer)
        expected = whole(state)
        if rank == 0:
            torch.save(expected, folder / "expected.pt")
        dcp.save(state, checkpoint_id=folder / "theirs")
        mesh, grid = init_device_mesh("cpu", (2, 2)), torch.arange(35.0).view(7, 5)
        cuts = {"grid": (grid, [Shard(0), Shard(1)]), "row": (grid[:1], [Shard(0), Shard(0)])}
        cuts["copies"] = grid, [Replicate(), Shard(1)]
        parts = {name: distribute_tensor(x, mesh, by) for name, (x, by) in cuts.items()}
        dcp.save(parts, checkpoint_id=folder / "mesh")
        saving = dcp.async_save(state, storage_writer=Writer(folder / "ours"))
        with torch.no_grad():
            model[0].weight.zero_()
        saving.result()
        writer = Writer(folder / "ours")
        if rank == 2:
            writer.write_data = lambda *_: 1 / 0
        with pytest.raises(dcp.CheckpointException, match="ZeroDivisionError"):
            dcp.save(state, storage_writer=writer)

    def load(rank, folder):
        expected = torch.load(folder / "expected.pt")
        for name, reader in ("ours", Reader), ("theirs", Reader), ("ours", dcp.FileSystemReader):
            state = state_of(*sharded(2))
            dcp.load(state, storage_reader=reader(folder / name))
            torch.testing.assert_close(whole(state), expected, rtol=0, atol=0)
        with pytest.raises(dcp.CheckpointException):
            dcp.load(state, storage_reader=Reader(folder / ("ours" if rank else "absent")))

        path, plain = folder / "model.safetensors", build(3)
        x = torch.ones(2, 1001)
        model = sharded(2)[0].eval()
        model(x)
        tonnage.torch.load_model(model, path)  # The first call also imports.
        before = bytes_read()
        assert tonnage.torch.load_model(model, path, group=dist.group.WORLD) == (set(), [])
        assert bytes_read() - before < 0.6 * path.stat().st_size
        torch.testing.assert_close(model(x), plain.eval()(x))

        layer = torch.nn.Linear(1001, 1001)
        mesh = init_device_mesh("cpu", (2,))
        layer.weight = torch.nn.Parameter(distribute_tensor(layer.weight, mesh, [Shard(1)]))
        by_columns = torch.nn.Sequential(layer)
        with pytest.raises(RuntimeError, match="Unexpected key"):
            tonnage.torch.load_model(by_columns, path)
        assert not torch.equal(layer.bias, plain[0].bias)
        for _ in range(2):
            torch.nn.init.zeros_(layer.weight)
            tonnage.torch.load_model(by_columns, path, strict=False)
            torch.testing.assert_close(whole(layer.state_dict()), plain[0].state_dict())
            layer.register_load_state_dict_post_hook(lambda *_: None)

    def work(rank, ranks, job, folder):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/{ranks}", rank=rank, world_size=ranks)
        job(rank, folder)
        dist.destroy_process_group()

    if __name__ == "__main__":
        torch.set_num_threads(1)
        folder = Path(sys.argv[1])
        tonnage.torch.save_model(build(3), folder / "model.safetensors")
        torch.optim.AdamW(build(0).parameters())  # It imports a lot.
        for ranks, job in (4, save), (2, load):
            arguments = ranks, job, folder
            torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
"""


def test_four_ranks_save_and_two_load(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert run(tmp_path, RANKS, tmp_path) == ""
    format_utils = pytest.importorskip("torch.distributed.checkpoint.format_utils")
    for name in "ours", "theirs", "mesh":
        format_utils.dcp_to_torch_save(tmp_path / name, tmp_path / "joined.pt")
        expected = torch_support.ours.load_file(tmp_path / "joined.pt")
        assert_same(torch_support.ours.load_file(tmp_path / name), expected)
