import errno
import os
import signal
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import tonnage as tn
from support import host, random_array

WEIGHTS = {
    "wte": random_array((6, 4)),
    "steps": np.arange(3),
    "norm.scale": random_array(4, "float64"),
    "naïve/名": np.zeros((0, 2), "float16"),
}


@pytest.fixture
def path(tmp_path):
    safetensors.numpy.save_file(WEIGHTS, tmp_path / "model.safetensors", {"format": "np"})
    return tmp_path / "model.safetensors"


def test_loads_floats_in_the_dtype_asked_for(path, device):
    loaded = tn.load(path, device, "bfloat16", keep=["*scale"])
    assert list(loaded) == list(tn.open(path))
    for name, x in WEIGHTS.items():
        expected = x if name in ("steps", "norm.scale") else x.astype("bfloat16")
        assert loaded[name].device == device
        np.testing.assert_array_equal(host(loaded[name]), expected, strict=True)
    assert tn.load(path.parent, dtype=np.float16, keep="wte")["wte"].dtype == "float32"


def test_saves_any_array_from_any_device(tmp_path, device):
    x = WEIGHTS["wte"]
    arrays = {
        "t": tn.to(x.T, device),
        "gaps": x[::2, ::-1],
        "flat": tn.IntStorage([1]),
        "one": x[0, 0],
    }
    assert tn.save(tmp_path / "a.safetensors", arrays, {"k": "v"}) == [
        str(tmp_path / "a.safetensors")
    ]
    saved = safetensors.numpy.load_file(tmp_path / "a.safetensors")
    for name, expected in {
        "t": x.T,
        "gaps": x[::2, ::-1],
        "flat": np.int32([1]),
        "one": x[0, 0],
    }.items():
        np.testing.assert_array_equal(saved[name], expected, strict=True)
    assert tn.open(tmp_path / "a.safetensors").metadata == {"k": "v"}


def test_npy_and_shards(tmp_path):
    tn.save(tmp_path / "x.npy", {"x": WEIGHTS["wte"]}, dtype="float16")
    np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), WEIGHTS["wte"].astype("float16"))
    files = tn.save(tmp_path / "out", WEIGHTS, shard_bytes=64)
    assert len(files) > 2
    assert {n: a.tolist() for n, a in tn.load(files[-1]).items()} == {
        n: x.tolist() for n, x in WEIGHTS.items()
    }


def test_a_checkpoint_lists_first_and_reads_on_request(path, device):
    x = WEIGHTS["wte"]
    with tn.open(path) as checkpoint:
        assert (len(checkpoint), "wte" in checkpoint, checkpoint.metadata) == (
            4,
            True,
            {"format": "np"},
        )
        assert checkpoint.tensors["wte"] == tn.TensorInfo("wte", "float32", (6, 4), 96, None)
        assert checkpoint["steps"].tolist() == [0, 1, 2]
        columns = checkpoint.read("wte", device, "float64", slice=tn.Slice(1, 1, 3))
        np.testing.assert_array_equal(host(columns), x[:, 1:3])
        turned, padded = tn.to(np.zeros((4, 6)).T, device), np.zeros((2, 9))
        checkpoint.read_into([("wte", turned), ("wte", padded[:, :4], tn.Slice(0, 4, 6))])
        np.testing.assert_array_equal(host(turned), x)
        np.testing.assert_array_equal(padded, np.pad(x[4:], [(0, 0), (0, 5)]))
        for read in lambda: checkpoint["absent"], lambda: checkpoint.read_into({"absent": x}):
            with pytest.raises(KeyError, match="absent"):
                read()
        with pytest.raises(ValueError, match="merging neighbouring axes"):
            checkpoint.read_into({"wte": np.zeros((4, 6))})
        with pytest.raises(IndexError, match="no range 0 to 7"):
            checkpoint.read("wte", slice=tn.Slice(0, 0, 7))
        checkpoint.save(path, {"more": "text"}, dtype="float16")
    with pytest.raises(ValueError, match="closed"):
        checkpoint.load()
    assert tn.open(path).metadata == {"format": "np", "more": "text"}
    assert tn.open(path).tensors["wte"].dtype == "float16"


def test_carries_dtypes_that_it_doesnt_convert(tmp_path):
    packed = tn.Array.from_bytes(tn.ByteStorage([1, 2, 3, 4]), "F4", (2, 4))
    tn.save(tmp_path / "a.safetensors", {"w": packed})
    for loaded in (
        tn.load(tmp_path / "a.safetensors")["w"],
        tn.open(tmp_path / "a.safetensors")["w"],
    ):
        assert (loaded.opaque, loaded.tolist()) == (("F4", (2, 4)), [[1, 2], [3, 4]])
        with pytest.raises(TypeError, match="holds F4"):
            loaded.to(dtype="float32")


def test_reports_progress_and_overflow(tmp_path):
    reports, overflows = [], []
    tn.save(tmp_path / "a.safetensors", {"big": np.array([1e6]), "small": np.array([1.0])})
    tn.load(
        tmp_path / "a.safetensors",
        dtype="float16",
        progress=lambda *report: reports.append(report),
        on_overflow=overflows.append,
    )
    assert (reports[0], reports[-1], overflows) == ((0, 16), (16, 16), ["big"])


def test_a_dtype_that_damages_a_tensor_is_an_error_unless_accepted(tmp_path, device):
    tn.save(tmp_path, {"big": np.float32([1e5]), "step": np.float32(301)})
    with pytest.raises(ValueError, match='"big" has values that overflow float16'):
        tn.load(tmp_path, device, "fp16")
    assert tn.load(tmp_path, device, "fp16", on_overflow=print)["big"].tolist() == [np.inf]
    assert tn.load(tmp_path, device, "bf16")["step"].tolist() == 301
    assert tn.open(tmp_path).read("big", device, "fp16").tolist() == [np.inf]


def test_variants_and_warnings(path):
    folder = path.parent
    tn.save(folder, {"half": np.ones(2)}, dtype="fp16", variant="fp16", shard_bytes=2)
    assert list(tn.load(folder, variant="fp16")) == ["half"]
    assert len(tn.load(folder)) == len(WEIGHTS)
    with pytest.raises(ValueError, match="matches no tensor"):
        tn.open(folder).save(folder, keep="typo")
    with pytest.warns(UserWarning, match="matches no tensor") as caught:
        tn.open(folder).save(folder, keep="typo", force=True)
    assert caught[0].filename == __file__


def test_an_os_error_has_its_path(path):
    index = tn.save(path.parent / "parts", WEIGHTS, shard_bytes=64)
    Path(index[0]).unlink()
    absent = str(path.parent / "absent/a.safetensors")
    for call, name in (
        (lambda: tn.load(absent), absent),
        (lambda: tn.load(index[-1]), index[0]),
        (lambda: tn.save(absent, WEIGHTS), str(path.parent / "absent") + "/"),
        (lambda: tn.Storage.from_file(absent, "uint8", size=1, shared=True), absent),
    ):
        with pytest.raises(FileNotFoundError) as caught:
            call()
        assert caught.value.filename == name


@pytest.fixture
def ctrl_c():
    """A shell's background jobs start with the signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.mark.usefixtures("ctrl_c")
@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"progress": lambda done, total: done < total}, RuntimeError),
        ({"progress": lambda done, total: 1 / (total - done)}, ZeroDivisionError),
        ({"progress": lambda *_: signal.raise_signal(signal.SIGINT)}, KeyboardInterrupt),
        ({"on_overflow": lambda name: 1 / 0, "dtype": "float16"}, ZeroDivisionError),
        ({"metadata": {"steps": 1}}, TypeError),
        ({"dtype": "int8"}, TypeError),
    ],
)
def test_a_save_that_stops_leaves_the_old_file(path, options, error):
    before = path.read_bytes()
    with pytest.raises(error):
        tn.save(path, {"big": np.array([1e6])}, **options)
    assert (path.read_bytes(), list(path.parent.iterdir())) == (before, [path])


def test_errors_are_pythons_own(path):
    with pytest.raises(TypeError, match="can't save 'step': int is no array"):
        tn.save(path, {"step": 3})
    with pytest.raises(FileNotFoundError, match="absent") as caught:
        tn.load(path.with_name("absent"))
    assert caught.value.errno == errno.ENOENT
    odd = Path(os.fsdecode(os.fsencode(path.parent) + b"/\xff.safetensors"))
    odd.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(ValueError, match="is the download complete"):
        tn.load(odd)
