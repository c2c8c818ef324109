"""Checkpoints from bytes and file objects, and sources that are read once."""

import gc
import gzip
import io
import pickle
import tarfile
import tempfile
import threading
import weakref
import zipfile

import numpy as np
import pytest
import safetensors.numpy
import tonnage as tn
from support import host, random_array, run

ARRAYS = {"large": random_array((1100, 900)), "small": np.arange(5), "none": np.zeros((0, 3))}
BYTES = safetensors.numpy.save(ARRAYS)


class Plain:
    """The least that a file needs. It gives short reads, and counts their bytes."""

    name = "bucket/model.safetensors"

    def __init__(self, data, on_read=None):
        self.inner = io.BytesIO(data)
        self.seek, self.tell = self.inner.seek, self.inner.tell
        self.on_read = on_read
        self.count = 0

    def read(self, size):
        if self.on_read:
            self.on_read(self.inner)
        data = self.inner.read(min(size, 300_001))
        self.count += len(data)
        return data


def assert_holds(loaded, arrays=ARRAYS):
    assert loaded.keys() == arrays.keys()
    for name, x in arrays.items():
        np.testing.assert_array_equal(host(loaded[name]), x, strict=True)


def npz(save):
    save(file := io.BytesIO(), **ARRAYS)
    return file.getvalue()


@pytest.mark.parametrize("kind", [bytes, bytearray, memoryview, io.BytesIO, Plain])
def test_each_kind_of_source_loads_each_way(kind, device, tmp_path):
    for data in BYTES, npz(np.savez), npz(np.savez_compressed):
        source = kind(data)
        assert_holds(tn.load(source, device))
        assert_holds(tn.load_async(source, device).result())
        assert_holds(tn.load(source, mmap=True))
        with tn.open(source) as checkpoint:
            assert_holds(dict(checkpoint.items(device)))
            part = checkpoint.read("large", device, "float64", slice=(1, 3, 9))
            np.testing.assert_array_equal(host(part), ARRAYS["large"][:, 3:9])
            checkpoint.save(tmp_path / "copy.safetensors")
        assert_holds(safetensors.numpy.load_file(tmp_path / "copy.safetensors"))


def test_files_of_the_standard_library_load(tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_bytes(BYTES)
    with tarfile.open(tmp_path / "a.tar", "w") as tar:
        tar.add(path, "inner")
    with (
        tarfile.open(tmp_path / "a.tar") as tar,
        path.open("rb") as buffered,
        path.open("rb", buffering=0) as raw,
        gzip.open(io.BytesIO(gzip.compress(BYTES, 1))) as packed,
    ):
        for file in tar.extractfile("inner"), buffered, raw, packed:
            assert_holds(tn.load(file))
            assert file.tell() == 0
        checkpoint = tn.open(buffered)
    assert_holds(checkpoint.load())  # A local file needn't stay open.


@pytest.mark.parametrize("kind", [io.BytesIO, Plain])
def test_a_file_is_read_from_its_position_or_whole_from_its_end(kind):
    np.save(both := io.BytesIO(), np.arange(3))
    second = both.tell()
    np.save(both, np.arange(4))
    file = kind(both.getvalue())
    for position, size in (0, 3), (second, 4), (both.tell(), 3):
        file.seek(position)
        [array] = tn.load(file).values()
        assert (host(array).tolist(), file.tell()) == (list(range(size)), position)
    file.seek(2)
    with pytest.raises(ValueError, match="from its position, byte 2"):
        tn.load(file)
    assert file.tell() == 2
    assert list(tn.load(both.getvalue())) == ["array"]


def test_only_the_bytes_that_are_needed_are_read():
    file = Plain(BYTES)
    assert_holds(tn.load(file, only="small"), {"small": ARRAYS["small"]})
    assert file.count < 1000
    tn.load(file)
    assert file.count < len(BYTES) + 2000


def test_threads_can_share_a_file():
    file, results = Plain(BYTES), []
    threads = [threading.Thread(target=lambda: results.append(tn.load(file))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert len(results) == 4
    for loaded in results:
        assert_holds(loaded)


class OwnError(Exception):
    pass


CALLS = {
    "load": tn.load,
    "in the background": lambda file, device: tn.load_async(file, device).result(),
    "items": lambda file, device: list(tn.open(file).items(device)),
    "read": lambda file, device: tn.open(file).read("large", device),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
@pytest.mark.parametrize("after", [-1, 2_000_000])
def test_a_files_own_exception_reaches_the_caller(call, after, device):
    def fail(inner):
        if inner.tell() > after:
            raise OwnError(inner.tell())

    file = Plain(BYTES, fail)
    with pytest.raises(OwnError):
        call(file, device)
    assert file.tell() == 0
    is_alive = weakref.ref(file)
    del file
    tn.load(BYTES)  # A call lets go of what other threads have dropped.
    gc.collect()
    assert is_alive() is None


def test_a_cancelled_load_leaves_the_position_where_it_was():
    jobs, has_job = [], threading.Event()

    def cancel(inner):
        if inner.tell() > 1_000_000 and has_job.wait(10):
            jobs[0].cancel()

    data = safetensors.numpy.save({"w": np.zeros(1 << 23, "float32")})
    file = Plain(data, cancel)
    jobs.append(tn.load_async(file))
    has_job.set()
    with pytest.raises(RuntimeError, match="cancelled"):
        jobs[0].result()
    assert file.count < len(data)
    assert file.tell() == 0


def test_a_failed_save_leaves_its_source_where_it_was():
    class Full(io.BytesIO):
        def write(self, data):
            if self.tell() + len(data) > 1_000_000:
                raise OwnError
            return super().write(data)

    file = Plain(BYTES)
    with pytest.raises(OwnError):
        tn.open(file).save(Full())
    assert file.tell() == 0
    assert_holds(tn.load(file))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda inner: inner.truncate(2_500_000), "is gone"),
        (lambda inner: inner.seek(-8, io.SEEK_CUR), "moved the file"),
    ],
)
def test_a_file_that_changes_in_the_middle_is_an_error_that_names_it(change, message):
    file = Plain(BYTES, lambda inner: inner.tell() > 2_000_000 and change(inner))
    with pytest.raises(ValueError, match=f"bucket/model.safetensors: .*{message}"):
        tn.load(file)


def test_a_file_that_changes_after_the_open_is_an_error_that_names_it(tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_bytes(b"12" + BYTES)
    with path.open("rb") as file:
        file.seek(2)
        checkpoint = tn.open(file)
        path.write_bytes(b"123" + BYTES)
        with pytest.raises(ValueError, match=r"a\.safetensors .*changed after it was opened"):
            checkpoint.load()


def test_what_is_no_source_is_refused(tmp_path):
    path = tmp_path / "a.safetensors"
    path.write_bytes(BYTES)
    with path.open() as text, path.open("ab") as output:
        for source, kind, message in [
            (text, TypeError, "open as text"),
            (output, ValueError, "isn't open for reading"),
            (io.RawIOBase(), ValueError, "can't seek"),
            (3, TypeError, "a path, bytes or a binary file"),
            (bytes(path), ValueError, "if they are a path"),
            (BYTES[:-1], ValueError, "<bytes>: .*is the download complete"),
            (b"", ValueError, "<bytes>"),
        ]:
            with pytest.raises(kind, match=message):
                tn.load(source)
    with pytest.raises(ValueError, match="no variants"):
        tn.load(BYTES, variant="fp16")
    with pytest.raises(TypeError, match="has no path"):
        pickle.dumps(tn.open(BYTES))
    assert tn.safe_open(bytes(path), "np").keys() == sorted(ARRAYS)


def test_an_index_or_a_split_needs_its_path(tmp_path):
    index = tn.save(tmp_path / "m", ARRAYS, shard_bytes=100)[-1]
    with io.FileIO(index) as file, pytest.raises(ValueError, match="give its path"):
        tn.load(file)


def test_python_exits_while_a_file_is_read_ahead(tmp_path):
    (tmp_path / "a.gz").write_bytes(gzip.compress(BYTES, 1))
    code = "import gzip, sys, tonnage; next(items := tonnage.open(gzip.open(sys.argv[1])).items())"
    assert run(tmp_path, code + "; print('read')", tmp_path / "a.gz") == "read"


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_interleaved_views_are_read_once(torch, device, tmp_path):
    whole = torch.arange(6 * 4000 * 100, dtype=torch.float32).view(6, 4000, 100)
    views = {f"c{i}": x for i, x in enumerate(whole[..., :90].unbind(2))}
    views |= {"turned": whole[1:, :, 90:95].permute(2, 1, 0), "pairs": whole[:, ::3, 95:]}
    torch.save(views, data := io.BytesIO())
    file = Plain(data.getvalue())
    arrays = {name: x.numpy() for name, x in views.items()}
    assert_holds(tn.load(file, device), arrays)
    assert file.count < 1.1 * data.tell()
    tn.open(file).save(tmp_path / "a.safetensors")
    assert_holds(safetensors.numpy.load_file(tmp_path / "a.safetensors"), arrays)
    assert file.count < 2.2 * data.tell()
    tn.open(file).save(in_order := io.BytesIO())
    assert_holds(safetensors.numpy.load(in_order.getvalue()), arrays)


def test_views_of_a_deflated_buffer_inflate_it_twice_at_most(torch):
    whole = torch.arange(40 * 10_000).view(40, -1)
    torch.save({f"w{i}": x for i, x in enumerate(whole)}, data := io.BytesIO())
    packed = io.BytesIO()
    with zipfile.ZipFile(data) as old, zipfile.ZipFile(packed, "w", 8, compresslevel=1) as new:
        for name in old.namelist():
            new.writestr(name, old.read(name))
    checkpoint = tn.open(file := Plain(packed.getvalue()))
    file.count = 0
    for i in reversed(range(40)):
        np.testing.assert_array_equal(host(checkpoint[f"w{i}"]), whole[i])
    assert file.count <= 2 * packed.tell()


def test_a_forked_child_never_reads_through_its_parents_position(tmp_path):
    code = """
        import gzip, os, sys, numpy as np, tonnage as tn
        with gzip.open(sys.argv[1], "wb") as file:
            tn.save(file, {"w": np.arange(5)})
        checkpoint = tn.open(gzip.open(sys.argv[1]))
        if os.fork() == 0:
            try:
                checkpoint["w"]
            except RuntimeError as error:
                os._exit(7 if "before a fork" in str(error) else 1)
            os._exit(0)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7
        assert checkpoint["w"].shape == (5,)
    """
    run(tmp_path, code, tmp_path / "w.gz")


def test_temporary_files_are_guarded_and_stay_where_they_are():
    with tempfile.NamedTemporaryFile(suffix=".safetensors") as file:
        file.write(BYTES)
        with pytest.raises(ValueError, match="force"):
            tn.open(file, only="small").save(file.name)
    with tempfile.SpooledTemporaryFile() as file:
        file.write(BYTES)
        assert_holds(tn.load(file))
        assert file.name is None  # It is still in memory.
