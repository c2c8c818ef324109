"""Saves to files that can't seek, and to mounts that write only in order."""

import concurrent.futures
import io
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import tonnage as tn
from support import random_array, run

safetensors = pytest.importorskip("safetensors.numpy")


class Raw(io.RawIOBase):
    """Takes at most `most` bytes in a write, as a socket may."""

    def __init__(self, most):
        self.most, self.data = most, bytearray()

    def write(self, data):
        self.data += data[: self.most]
        return min(len(data), self.most)


def test_a_pipe_gets_the_bytes_that_safetensors_writes():
    arrays = {"a": np.arange(5_000_001, dtype="f4"), "b": random_array((1001, 701), "int16").T}
    arrays |= {"c": np.array(True), "none": np.zeros((0, 2), "f8")}
    reading, writing = os.pipe()
    with concurrent.futures.ThreadPoolExecutor() as pool, os.fdopen(reading, "rb") as out:
        received = pool.submit(out.read)
        with os.fdopen(writing, "wb") as pipe:
            assert tn.save(pipe, arrays, {"k": "v"}) == []
            assert not pipe.closed
    expected = safetensors.save({k: x.copy() for k, x in arrays.items()}, {"k": "v"})
    assert (received.result() == expected) is True


def test_a_checkpoint_converts_into_a_raw_file_that_takes_a_part_of_each_write(tmp_path):
    np.save(tmp_path / "x.npy", x := np.asfortranarray(random_array((300, 7))))
    tn.open(tmp_path / "x.npy").save(file := Raw(1000), dtype="float16")
    assert file.data == safetensors.save({"x": x.astype("f2", order="C")})


def test_a_writer_may_keep_the_bytes_and_count_nothing():
    class Pieces(list):
        write = list.append

    tn.save(pieces := Pieces(), arrays := {"x": random_array(9)})
    assert b"".join(pieces) == safetensors.save(arrays)


def test_a_count_of_any_integer_type_is_obeyed_and_an_async_write_is_refused():
    class Counting(io.BytesIO):
        def write(self, data):
            return np.int64(super().write(data[:100_000]))

    class Async:
        async def write(self, data):
            return len(data)

    arrays = {"w": np.arange(100_000)}
    tn.save(short := Counting(), arrays)
    tn.save(whole := io.BytesIO(), arrays)
    assert short.getvalue() == whole.getvalue()
    with pytest.raises(TypeError, match="async"):
        tn.save(Async(), arrays)


@pytest.mark.parametrize("successes", [0, 1, 3])
def test_the_files_own_exception_reaches_the_caller(successes):
    error, results = KeyError("full"), [None] * successes

    class Failing:
        def write(self, _):
            if not results:
                raise error
            results.pop()

    with pytest.raises(KeyError) as caught:
        tn.save(Failing(), {"x": np.zeros(5 << 20, "u1")})
    assert caught.value is error


def test_files_and_options_that_cant_work_are_refused():
    class Busy(io.RawIOBase):
        def write(self, _):
            return None

    arrays = {"x": random_array(9)}
    with pytest.raises(BlockingIOError, match="<Busy>"):
        tn.save(Busy(), arrays)
    with pytest.raises(OSError, match="returned 0"):
        tn.save(Raw(0), arrays)
    with pytest.raises(TypeError, match="binary"):
        tn.save(io.StringIO(), arrays)
    for option, value in ("shard_bytes", 8), ("variant", "fp16"):
        with pytest.raises(ValueError, match=f"<BytesIO>: {option} needs a folder"):
            tn.save(file := io.BytesIO(), arrays, **{option: value})
        assert not file.getvalue()


@pytest.fixture(scope="module")
def mounted(tmp_path_factory):
    """Starts a command for which each folder named "bucket" is a mounted bucket."""
    library = tmp_path_factory.mktemp("mount") / "mount.so"
    source = Path(__file__).with_name("mounted_bucket.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", library], check=True)
    return "env", f"LD_PRELOAD={library} {os.environ.get('LD_PRELOAD', '')}"


def test_a_mount_that_cant_rename_takes_new_files_and_replaces_only_by_force(tmp_path, mounted):
    code = """
        import os, sys, numpy as np, pytest, safetensors.numpy, tonnage as tn

        os.mkdir(folder := sys.argv[1] + "/bucket")
        path = folder + "/model.safetensors"
        x = np.arange(900_000, dtype="f4").reshape(900, 1000)
        arrays = {"a": x.T, "b": np.arange(9), "c": x}

        def check(found):
            assert list(found) and all((found[k] == arrays[k]).all() for k in arrays)

        with pytest.raises(ValueError, match="float16"):
            tn.save(path, arrays, dtype="float16")
        assert os.listdir(folder) == []
        tn.save(path, arrays)
        for replace in tn.save, tn.save_async:
            with pytest.raises(ValueError, match="in one step.*give force"):
                replace(path, {"other": x})
        with pytest.raises(ValueError, match="the source would be gone"):
            tn.open(path).save(path, force=True)
        check(safetensors.numpy.load_file(path))

        for budget in 0, 100, x.nbytes, None:
            copies = {k: v.copy() for k, v in arrays.items()}
            job = tn.save_async(path, copies, budget=budget, force=True)
            for each in copies.values():
                each[:] = 0
            job.result()
            check(safetensors.numpy.load_file(path))

        for shard_bytes, count in (1, 4), (1, 4), (None, 1):
            files = tn.save(folder, arrays, shard_bytes=shard_bytes, force=True)
            assert len(os.listdir(folder)) == len(files) == count
            check({k: np.from_dlpack(v) for k, v in tn.load(folder).items()})

        for name in "fuse", "fuse-log":  # Both can rename, so only a trial tells them apart.
            [path] = tn.save(f"{sys.argv[1]}/{name}/", arrays)
            check(safetensors.numpy.load_file(path))
            assert os.listdir(os.path.dirname(path)) == ["model.safetensors"]
        tn.save(sys.argv[1] + "/fuse", arrays)
        with pytest.raises(ValueError, match="give force"):
            tn.save(sys.argv[1] + "/fuse-log", arrays)
    """
    run(tmp_path, code, tmp_path, launcher=mounted)


def test_pytorchs_files_on_such_a_mount_and_the_order_of_a_distributed_commit(tmp_path, mounted):
    pytest.importorskip("torch.distributed.checkpoint")
    code = """
        import os, sys, zipfile, pytest, torch, torch.distributed.checkpoint as dcp
        import tonnage.torch as tt
        from tonnage.torch.dcp import Writer

        os.chdir(sys.argv[1])
        os.mkdir("bucket")
        state = {"w": torch.nn.Parameter(torch.arange(7e5)), "b": torch.ones(3), "step": 4}
        optimizer = torch.optim.SGD([state["w"]])
        tt.save(state, "bucket/x.pt")
        with pytest.raises(ValueError, match="give force"):
            tt.save({}, "bucket/x.pt")
        for replace in (
            lambda: tt.save(state, "bucket/x.pt", force=True),
            lambda: tt.save_async(state, "bucket/x.pt", optimizer, force=True).result(),
            lambda: tt.save_async(state, "bucket/x.pt", optimizer, 20, force=True).result(),
        ):
            replace()
            assert zipfile.ZipFile("bucket/x.pt").testzip() is None
            torch.testing.assert_close(torch.load("bucket/x.pt"), state)

        dcp.save({"b": torch.ones(3)}, storage_writer=Writer("bucket/step"))
        with pytest.raises(dcp.CheckpointException, match="save to a new folder"):
            dcp.save({"b": torch.zeros(3)}, storage_writer=Writer("bucket/step"))
        dcp.load(loaded := {"b": torch.zeros(3)}, checkpoint_id="bucket/step")
        assert loaded["b"].tolist() == [1, 1, 1]

        dcp.save(state, checkpoint_id="unwatched")
        os.rename("unwatched", "watched")
        dcp.save(state, storage_writer=Writer("watched", sync_files=False))
    """
    steps = run(tmp_path, code, tmp_path, launcher=mounted).splitlines()
    # The metadata is on the disk before the old data goes.
    expected = ["flush file", "name .metadata", "flush folder", "remove __0_0.distcp"]
    assert steps[3:] == [*expected, "flush folder"]
