"""Loads of some tensors, tensor by tensor and by mapping; pickled checkpoints; the progress bar."""

import mmap
import multiprocessing
import os
import pickle
import threading
import weakref
from pathlib import Path

import numpy as np
import pytest
import tonnage as tn
from support import host, random_array, run

WEIGHTS = {
    f"layer.{at}.{part}": random_array((at + 1, 3), seed=at)
    for at in range(4)
    for part in ("attn", "mlp")
}


@pytest.fixture
def path(tmp_path):
    tn.save(tmp_path, WEIGHTS, shard_bytes=100)
    return tmp_path


def values(arrays):
    return {name: host(array).tolist() for name, array in dict(arrays).items()}


def expected(*parts):
    return {name: x.tolist() for name, x in WEIGHTS.items() if any(p in name for p in parts)}


@pytest.mark.parametrize(
    "load",
    [
        tn.load,
        lambda path, device, only: tn.load_async(path, device, only=only).result(),
        lambda path, device, only: tn.open(path, only=only).load(device),
        lambda path, device, only: tn.open(path).items(device, only=only),
    ],
)
def test_only_takes_patterns_and_names(path, device, load):
    assert values(load(path, device, only="*.mlp")) == expected("mlp")
    assert values(load(path, device, only=iter(["*.0.*", "layer.3.attn"]))) == expected("0", "3.a")
    assert values(load(path, device, only=[])) == {}
    with pytest.warns(UserWarning, match='"mlp" to select matches no tensor'):
        assert values(load(path, device, only=["mlp", "*.1.*"])) == expected("1")


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_only_reads_nothing_else(tmp_path):
    tn.save(tmp_path, {name: np.ones(1 << 20) for name in ("a", "b[0]", "b0")})
    before = bytes_read()
    assert list(tn.load(tmp_path, only="b[0]")) == ["b[0]"]
    assert 8 << 20 <= bytes_read() - before < (8 << 20) + 100_000


def test_an_empty_selection_replaces_nothing(path):
    with pytest.raises(ValueError, match="nothing to save"):
        tn.open(path, only=[]).save(path, force=True)
    assert values(tn.load(path)) == expected("layer")


def test_a_selected_scale_is_known_by_the_weight_that_is_left_out(tmp_path):
    tn.save(tmp_path, {"a.weight": np.ones(4, "int8"), "a.scale": np.ones(4, "float32")})
    assert tn.load(tmp_path, dtype="bf16", only="a.scale")["a.scale"].dtype == "float32"
    tn.open(tmp_path, only="a.scale").save(tmp_path / "part.safetensors", dtype="bf16")
    assert tn.load(tmp_path / "part.safetensors")["a.scale"].dtype == "float32"


def test_a_load_fills_the_arrays_that_the_caller_makes(path, device):
    asked = []

    def allocate(tensor):
        asked.append((tensor.name, tensor.dtype, tensor.nbytes))
        return tn.to(np.zeros(tensor.shape, str(tensor.dtype)), device)

    loaded = tn.open(path).load_into(allocate, device, "float64", "*.0.*", only="*.[01].mlp")
    assert values(loaded) == expected("0.mlp", "1.mlp")
    assert asked == [("layer.0.mlp", "float32", 12), ("layer.1.mlp", "float64", 48)]


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="none here")
def test_the_callers_new_host_memory_gets_huge_pages(tmp_path):
    tn.save(tmp_path, {"w": np.ones(4 << 20, "uint8")})
    memory = mmap.mmap(-1, 4 << 20, mmap.MAP_PRIVATE)
    loaded = tn.open(tmp_path).load_into(lambda _: np.frombuffer(memory, "uint8"))["w"]
    mapping = Path("/proc/self/smaps").read_text().partition(f"\n{loaded.ctypes.data:x}-")[2]
    assert "hg" in mapping.partition("VmFlags:")[2].partition("\n")[0].split()


def test_a_load_into_the_callers_arrays_has_the_errors_of_a_load_and_the_callers_own(tmp_path):
    tn.save(tmp_path, {"a": np.full((2, 3), 1e9)})
    load_into = tn.open(tmp_path).load_into
    turned = load_into(lambda tensor: np.empty(tensor.shape[::-1]).T)
    assert turned["a"].tolist() == [[1e9] * 3] * 2
    with pytest.raises(ValueError, match='"a" has values that overflow'):
        load_into(lambda tensor: np.empty(tensor.shape, "float16"), dtype="fp16")
    with pytest.raises(ValueError, match="loaded as float64 to cpu, but allocate gave int8"):
        load_into(lambda tensor: np.empty(tensor.shape, "int8"))
    with pytest.raises(TypeError, match="NoneType"):
        load_into(lambda tensor: None)
    with pytest.raises(ZeroDivisionError):
        load_into(lambda tensor: 1 / 0)


def test_a_read_in_the_background_reports_each_request_once_it_is_filled(tmp_path):
    tn.save(tmp_path, {"w": np.arange(2, dtype="int8").repeat(5 << 20).reshape(2, -1) + 1})
    rows, seen = np.zeros((2, 5 << 20)), []  # They are too large for one step.
    job = tn.open(tmp_path).read_async(
        [("w", rows[at], tn.Slice(0, at, at + 1)) for at in range(2)],
        on_read=lambda request: seen.append((request, rows[:, -1].tolist())),
    )
    assert job.result() is None and job.progress == (10 << 20, 10 << 20)
    assert seen == [(0, [1, 0]), (1, [1, 2])]


def test_a_read_in_the_background_holds_its_arrays_until_it_ends(path):
    may_go_on, dst = threading.Event(), np.zeros(3)
    alive = weakref.ref(dst)
    job = tn.open(path).read_async({"layer.0.mlp": dst}, progress=lambda *_: may_go_on.wait())
    del dst
    assert alive() is not None
    job.cancel()
    may_go_on.set()
    with pytest.raises(RuntimeError, match="cancelled"):
        job.result()
    assert alive() is None


def test_a_read_in_the_background_is_checked_at_once_and_keeps_a_callbacks_error(path):
    checkpoint, dst = tn.open(path), np.zeros(3)
    with pytest.raises(ValueError, match="overlaps"):
        checkpoint.read_async({"layer.0.mlp": dst, "layer.0.attn": dst}, on_read=print)
    with pytest.raises(ZeroDivisionError):
        checkpoint.read_async({"layer.0.mlp": dst}, on_read=lambda index: 1 / index).result()


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
@pytest.mark.parametrize(("taken", "skipped"), [(69, 1), (1, 1), (5, 700), (1, 9), (9, 1), (3, 7)])
def test_safe_open_in_order_reads_each_byte_once_whatever_it_skips(tmp_path, order, taken, skipped):
    # The narrower dtype lies last, so the order of the data isn't that of the names.
    dtypes = np.random.default_rng(0).choice(["float32", "int16"], 1500)
    arrays = {f"w{n:04}": np.full(1024, n, dtype) for n, dtype in enumerate(dtypes)}
    tn.save(tmp_path, arrays)
    with tn.safe_open(tmp_path, "np") as file:
        before = bytes_read()
        for at, name in enumerate(getattr(file, order)()):
            if at % (taken + skipped) < taken:
                assert file.get_tensor(name)[-1] == int(name[1:])
    assert bytes_read() - before < sum(x.nbytes for x in arrays.values()) + 1000


def test_items_give_what_a_load_does_in_its_order(path, device):
    checkpoint = tn.open(path)
    loaded, items = (
        checkpoint.load(device, "fp16", "*.0.*"),
        checkpoint.items(device, "fp16", "*.0.*"),
    )
    checkpoint.close()
    pairs = list(items)
    assert [(n, x.dtype, x.device) for n, x in pairs] == [
        (n, x.dtype, x.device) for n, x in loaded.items()
    ]
    assert values(pairs) == values(loaded)


def test_items_stop_at_the_tensor_that_is_damaged(tmp_path):
    tn.save(tmp_path, {"a": np.ones(2), "b": np.full(2, 1e9), "c": np.ones(2)})
    items = tn.open(tmp_path).items(dtype="fp16")
    assert next(items)[0] == "a"
    with pytest.raises(ValueError, match='"b" has values that overflow'):
        next(items)
    damaged = []
    assert len(list(tn.open(tmp_path).items(dtype="fp16", on_overflow=damaged.append))) == 3
    assert damaged == ["b"]


def test_items_hold_a_bounded_part_of_the_checkpoint(tmp_path):
    tn.save(tmp_path, dict.fromkeys(map(str, range(100)), np.ones(1 << 20, "float16")))
    before = tn.memory_usage("cpu").live_bytes
    held = [
        tn.memory_usage("cpu").live_bytes - before for _ in tn.open(tmp_path).items(dtype="float64")
    ]
    assert 64 << 20 < max(held) <= (256 + 16) << 20


def test_items_read_ahead_beside_a_large_tensor(tmp_path):
    tn.save(tmp_path, dict.fromkeys("ab", np.ones(17 << 20, "float16")))
    before = tn.memory_usage("cpu").live_bytes
    items = tn.open(tmp_path).items(dtype="float64")
    _, first = next(items)
    assert tn.memory_usage("cpu").live_bytes - before >= 2 * first.nbytes


def test_items_go_on_in_an_exit_handler_but_not_in_a_forked_child(path):
    code = """
        import atexit, os, sys
        atexit.register(lambda: print(len(list(items))))
        import tonnage

        items = tonnage.open(sys.argv[1]).items()
        next(items)
        if os.fork() == 0:
            try:
                next(items)
            except RuntimeError as error:
                print("forked" in str(error), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run(path, code, path).split() == ["True", "7"]


def test_a_process_may_exit_while_it_reads_ahead(path):
    code = "import sys, tonnage; items = tonnage.open(sys.argv[1]).items(); print(next(items)[0])"
    assert run(path, code, path) == "layer.0.attn"


def test_mapped_arrays_share_the_file_but_never_write_to_it(path):
    def mapped_files():
        return Path("/proc/self/maps").read_text().count(str(path))

    arrays = tn.load(path, mmap=True)
    assert values(arrays) == expected("layer")
    assert mapped_files() == len(list(path.glob("*.safetensors")))
    arrays["layer.0.mlp"].storage.fill_(7)
    assert values(tn.load(path, mmap=True)) == values(tn.load(path)) == expected("layer")
    tn.save(path, {"other": np.zeros(1)})
    assert values(arrays)["layer.3.mlp"] == WEIGHTS["layer.3.mlp"].tolist()
    del arrays
    assert mapped_files() == 0


def test_what_cant_be_mapped_is_read(path):
    assert values(tn.load(path, dtype="float64", keep="*.mlp", mmap=True)) == expected("layer")
    assert values(tn.open(path).items(dtype="float64", keep="*.mlp", mmap=True)) == expected(
        "layer"
    )
    for array in np.asfortranarray(WEIGHTS["layer.3.mlp"]), np.arange(3, dtype=">i4"), np.ones(0):
        np.save(path / "x.npy", array)
        assert values(tn.load(path / "x.npy", mmap=True)) == {"x": array.tolist()}


@pytest.mark.gpu
def test_only_the_host_maps(path):
    with pytest.raises(ValueError, match="mmap gives arrays on cpu"):
        tn.load(path, "cuda", mmap=True)


def test_a_checkpoint_travels_to_a_worker(path, monkeypatch):
    monkeypatch.chdir(path)
    checkpoint = tn.open(".", only="*.mlp")
    monkeypatch.chdir("/")
    with multiprocessing.get_context("spawn").Pool(1) as workers:
        assert values(workers.apply(tn.Checkpoint.load, [checkpoint])) == expected("mlp")


def test_a_pickle_of_a_checkpoint_never_opens_other_values(path):
    stored = pickle.dumps(tn.open(path))
    assert list(pickle.loads(stored)) == list(tn.open(path))
    os.utime(next(path.glob("*.safetensors")), (1, 1))
    with pytest.raises(ValueError, match="changed since it was pickled"):
        pickle.loads(stored)


def test_progress_true_draws_one_line(path, capsys):
    for call in (
        lambda: tn.load(path, progress=True),
        lambda: list(tn.open(path).items(progress=True)),
        lambda: tn.save_async(path, WEIGHTS, progress=True).result(),
    ):
        call()
        out, drawn = capsys.readouterr()
        assert (out, drawn.count("\n")) == ("", 1)
        assert drawn.rpartition("\r")[2].startswith(f"100% [{'#' * 30}]")
    tn.load(path, progress=False)
    assert capsys.readouterr() == ("", "")
