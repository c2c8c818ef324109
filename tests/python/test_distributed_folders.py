"""Folders of torch.distributed.checkpoint, opened as checkpoints. PyTorch's join is the oracle."""

import io
import itertools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import pytest
import tonnage as tn
from support import environment, run
from torch_support import ALL_DTYPES, assert_same, ours, torch

dcp = pytest.importorskip("torch.distributed.checkpoint")
Writer = pytest.importorskip("tonnage.torch.dcp").Writer
format_utils = pytest.importorskip("torch.distributed.checkpoint.format_utils")
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def save_shards(writer, tensors, ranks=4):
    """Writes as that many ranks would. Each tensor comes with where it is cut on each axis."""
    from torch.distributed.checkpoint import default_planner, metadata, planner

    items, data = [[] for _ in range(ranks)], {}
    for name, (x, cuts) in tensors.items():
        edges = [itertools.pairwise([0, *at, size]) for at, size in zip(cuts, x.shape, strict=True)]
        for at, box in enumerate(itertools.product(*edges)):
            corner = torch.Size(begin for begin, _ in box)
            shard = x[tuple(slice(*each) for each in box)].clone()
            if at % 2 and x.ndim > 1:
                shard = shard.mT.contiguous().mT
            chunk = metadata.ChunkStorageMetadata(corner, shard.shape)
            described = planner.TensorWriteData(chunk, metadata.TensorProperties(x.dtype), x.shape)
            index = metadata.MetadataIndex(name, corner)
            items[at % ranks].append(
                planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=described)
            )
            data[index] = shard
    plans, index = default_planner.create_default_global_save_plan(
        [planner.SavePlan(each) for each in items]
    )
    writer.set_up_storage_writer(True)
    plans = writer.prepare_global_plan([writer.prepare_local_plan(plan) for plan in plans])
    source = SimpleNamespace(resolve_data=lambda item: data[item.index])
    writer.finish(index, [writer.write_data(plan, source).wait() for plan in plans])


def sharded_state():
    torch.manual_seed(0)
    state = {
        "model.rows": (torch.randn(11, 5), [[4, 8], []]),
        "model.grid": (torch.randn(900, 700), [[300, 301], [256, 699]]),
        "model.few": (torch.randn(1, 6), [[1], [3]]),  # Two ranks have no row.
        "model.cube": (torch.randn(4, 5, 6), [[], [2], [1, 5]]),
        "model.replicated": (torch.randn(3, 2), [[], []]),
        "model.none": (torch.empty(0, 4), [[], [2]]),
        "optimizer.step": (torch.tensor(7.0), []),
    }
    return state | {
        f"optimizer.{str(dtype)[6:]}": ((torch.rand(5, 3) * 9).to(dtype), [[2], [1]])
        for dtype in ALL_DTYPES
    }


def joined_by_pytorch(folder):
    format_utils.dcp_to_torch_save(folder, path := folder.with_suffix(".pt"))
    return path


def contents_of(arrays):
    tensors = {name: torch.from_dlpack(x).contiguous() for name, x in arrays.items()}
    return {
        name: (x.dtype, x.shape, x.view(-1).view(torch.uint8).numpy().tobytes())
        for name, x in tensors.items()
    }


def command(*arguments):
    words = [sys.executable, "-m", "tonnage", *map(str, arguments)]
    return subprocess.run(words, capture_output=True, text=True, env=environment(), check=False)


@pytest.fixture(scope="module", params=[dcp.FileSystemWriter, Writer])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved") / "step"
    save_shards(request.param(folder), sharded_state())
    return folder, torch.load(joined_by_pytorch(folder))


def test_every_load_joins_as_pytorch_does(saved):
    folder, expected = saved
    loads = tn.load(folder), tn.load(folder, mmap=True), dict(tn.open(folder).items())
    for arrays in loads:
        assert contents_of(arrays) == contents_of(expected)


def test_slices_rows_and_steps(saved):
    folder, expected = saved
    grid = expected["model.grid"]
    with tn.open(folder / ".metadata", key="model") as checkpoint:
        part = checkpoint.read("grid", dtype="float16", slice=(1, 200, 700), rows=[899, 0, 300])
    assert_same(torch.from_dlpack(part), grid[[899, 0, 300], 200:].half())
    with tn.safe_open(folder, "pt") as file:
        assert_same(file.get_slice("model.grid")[1:850:7, 3::4], grid[1:850:7, 3::4])
        assert_same(file.get_slice("model.cube")[:, 3, ::2], expected["model.cube"][:, 3, ::2])


def test_the_command_converts_one_key(saved, tmp_path):
    folder, expected = saved
    done = command("convert", folder, f"{tmp_path}/model/", "--key", "model", "--dtype", "bf16")
    assert (done.returncode, done.stderr) == (0, "")
    assert [path.name for path in (tmp_path / "model").iterdir()] == ["model.safetensors"]
    assert_same(
        ours.load_file(tmp_path / "model/model.safetensors"),
        {name[6:]: x.bfloat16() for name, x in expected.items() if name.startswith("model.")},
    )


def test_diff_compares_the_shards_with_the_joined_model(saved, tmp_path):
    folder, expected = saved
    assert command("diff", folder, folder.with_suffix(".pt")).returncode == 0
    model = {name[6:]: x.clone() for name, x in expected.items() if name.startswith("model.")}
    model["grid"][300, 699] += 1
    ours.save_file(model, exported := tmp_path / "model.safetensors")
    done = command("diff", folder, exported, "--key-a", "model")
    assert done.returncode == 1
    assert "grid  1 of 630000 unequal; largest difference 1 at [300, 699]" in done.stdout
    assert "6 tensors: 5 identical, 1 different" in done.stdout


def test_quantising_and_side_files(tmp_path):
    weight = {"model.layers.0.mlp.up_proj.weight": (torch.randn(256, 384), [[100], [200]])}
    save_shards(dcp.FileSystemWriter(folder := tmp_path / "step"), weight | sharded_state(), 9)
    (folder / "config.json").write_text("{}")
    for source, name in (joined_by_pytorch(folder), "a"), (folder, "b"):
        with tn.open(source, key="model") as checkpoint:
            checkpoint.save(tmp_path / f"{name}.safetensors", quantize="fp8-block")
    assert (tmp_path / "a.safetensors").read_bytes() == (tmp_path / "b.safetensors").read_bytes()
    tn.open(folder, key="model").save(tmp_path / "model")
    assert {path.name for path in tmp_path.glob("model/*")} == {"config.json", "model.safetensors"}


def test_nested_keys_and_other_values_are_as_in_a_pytorch_file(tmp_path):
    state = {
        "model": {"layers": [{"w": torch.ones(2, 3).T}, {"w": torch.arange(4)}]},
        "optimizer": {"state": {0: {"step": torch.tensor(3)}}, "betas": (0.9, 0.99)},
        "pair": (torch.zeros(2), 5),
        "step": 7,
        "loader": io.BytesIO(b"state"),
    }
    dcp.save(state, checkpoint_id=(folder := tmp_path / "step"))
    with pytest.raises(ValueError, match=r'"loader" .*BytesIO.*key or skip_objects'):
        tn.open(folder)
    assert list(tn.open(folder, key="pair")) == ["0"]
    del state["loader"]
    dcp.save(state, checkpoint_id=(folder := tmp_path / "plain"))
    expected = tn.load(joined_by_pytorch(folder))
    assert contents_of(tn.load(folder)) == contents_of(expected)
    assert len(expected) == 4
    assert set(tn.open(folder).left_out) == {"optimizer.betas", "pair.1", "step"}


def test_a_data_file_alone_names_its_folder(tmp_path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    with pytest.raises(ValueError, match=f'open its folder, "{tmp_path}"'):
        tn.open(tmp_path / "__0_0.distcp")
    (tmp_path / ".metadata").unlink()
    with pytest.raises(ValueError, match=r"but no \.metadata"):
        tn.open(tmp_path)


def test_a_selection_avoids_a_missing_file(tmp_path):
    tensors = {"whole": (torch.ones(3), [[]]), "cut": (torch.ones(4), [[2]])}
    save_shards(dcp.FileSystemWriter(folder := tmp_path / "step"), tensors, 2)
    (folder / "__1_0.distcp").unlink()
    for words in ["load", folder], ["convert", folder, tmp_path / "out.safetensors"]:
        assert '"__1_0.distcp": No such file' in command(*words, "--only", "cut").stderr
        assert command(*words, "--only", "whole").returncode == 0
    assert_same(ours.load_file(tmp_path / "out.safetensors"), {"whole": torch.ones(3)})


def test_other_serializations_are_refused_by_name(tmp_path):
    from torch.distributed.checkpoint import filesystem

    form = filesystem.SerializationFormat.SAFETENSORS
    for count in 1, 3:
        writer = dcp.FileSystemWriter(tmp_path / str(count), serialization_format=form)
        dcp.save({str(at): torch.ones(9) for at in range(count)}, storage_writer=writer)
        with pytest.raises(ValueError, match="SAFETENSORS"):
            tn.open(tmp_path / str(count))
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    index = pickle.loads((tmp_path / ".metadata").read_bytes())
    for place in index.storage_data.values():
        place.transform_descriptors = ["stream.zstd/1"]
    (tmp_path / ".metadata").write_bytes(pickle.dumps(index, 2))
    with pytest.raises(ValueError, match=r"stream\.zstd/1"):
        tn.open(tmp_path)


def test_ranks_that_saved_apart_are_not_joined(tmp_path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    (tmp_path / ".metadata").rename(tmp_path / "__0.metadata")
    (tmp_path / "__1.metadata").touch()
    with pytest.raises(ValueError, match="use_collectives=False"):
        tn.open(tmp_path)
    assert list(tn.open(tmp_path / "__0.metadata")) == ["x"]


def test_the_folder_wins_over_a_pickle_beside_it_but_not_over_a_model(tmp_path):
    dcp.save({"x": torch.ones(1)}, checkpoint_id=tmp_path)
    torch.save({"y": torch.ones(1)}, tmp_path / "meta.pt")
    assert list(tn.open(tmp_path)) == ["x"]
    tn.save(tmp_path / "model.safetensors", {"z": torch.ones(1)})
    with pytest.warns(UserWarning, match=r'not "\.metadata" beside it'):
        assert list(tn.open(tmp_path)) == ["z"]


def test_the_limit_on_open_files_is_named_and_pytorch_is_not_needed(tmp_path):
    save_shards(
        dcp.FileSystemWriter(tmp_path / "step"), {"x": (torch.ones(40), [range(1, 40)])}, 40
    )
    code = """
        import resource, sys, tonnage

        assert tonnage.load(sys.argv[1])["x"].shape == (40,) and "torch" not in sys.modules
        resource.setrlimit(resource.RLIMIT_NOFILE, (30, 30))
        try:
            tonnage.open(sys.argv[1])
        except OSError as error:
            print(error)
    """
    assert "its 40 files open; raise the limit" in run(tmp_path, code, tmp_path / "step")
