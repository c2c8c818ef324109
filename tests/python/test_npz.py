"""NumPy's archives, stored and deflated."""

import io
import struct
import zipfile

import numpy as np
import pytest
import tonnage as tn
from support import flips, host, random_array

ARRAYS = {
    "large": random_array((1200, 1100)),
    "turned": np.asfortranarray(random_array((900, 700), seed=1)),
    "a/big-endian": random_array(5, ">i4"),
    "größe": np.float16(3),
    "empty": np.zeros((0, 2)),
}
each_writer = pytest.mark.parametrize("save", [np.savez, np.savez_compressed])


def native(x):
    return np.asarray(x, x.dtype.newbyteorder("="))


@each_writer
def test_an_archive_loads_slices_and_converts(tmp_path, save, device):
    save(tmp_path / "a.npz", **ARRAYS)
    checkpoint = tn.open(tmp_path)
    checkpoint.save(tmp_path / "b.safetensors")
    for loaded in (
        checkpoint.load(device),
        checkpoint.load(mmap=True),
        dict(checkpoint.items(device)),
        tn.load(tmp_path / "b.safetensors"),
    ):
        assert loaded.keys() == ARRAYS.keys()
        for name, x in ARRAYS.items():
            np.testing.assert_array_equal(host(loaded[name]), native(x), strict=True)
    for name in "large", "turned":
        part = checkpoint.read(name, device, "float64", slice=(1, 30, 40), rows=[800, 2, 2])
        assert np.array_equal(host(part), ARRAYS[name][[800, 2, 2], 30:40])


@each_writer
def test_the_fields_of_zip64_and_a_comment_are_read(tmp_path, save, monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)  # As if each entry were over 4 GiB.
    save(tmp_path / "a.npz", a=np.ones(3), b=np.arange(2))
    with zipfile.ZipFile(tmp_path / "a.npz", "a") as file:
        file.comment = b"x" * 65535
    assert [x.tolist() for x in tn.load(tmp_path / "a.npz").values()] == [[1, 1, 1], [0, 1]]


def test_an_archive_may_be_empty(tmp_path):
    np.savez(tmp_path / "a.npz")
    assert tn.load(tmp_path / "a.npz") == {}


@each_writer
def test_an_entry_without_numbers_is_an_error_only_when_it_is_selected(tmp_path, save):
    path = tmp_path / "a.npz"
    save(path, w=np.ones(2), title="x", extra={"a": 1}, rows=np.zeros(2, "i4,f4"))
    with pytest.warns(UserWarning, match=r'left out "title" \(an array of text\), "extra"'):
        checkpoint = tn.open(path)
    assert (list(checkpoint), list(checkpoint.left_out)) == (["w"], ["title", "extra", "rows"])
    assert list(tn.load(path, only="w")) == ["w"]
    with pytest.raises(ValueError, match="an object array"):
        checkpoint.read("extra")
    with pytest.raises(ValueError, match="a structured array"):
        tn.load(path, only=["w", "r*"])


def archive(path, data, method=zipfile.ZIP_DEFLATED, name="w.npy"):
    with zipfile.ZipFile(path, "w", method) as file:
        file.writestr(name, data)
    return path


def npy(array):
    np.save(stream := io.BytesIO(), array)
    return stream.getvalue()


def declare(path, field, value):
    """Changes the CRC or the size of the one entry, in both of its records."""
    data = bytearray(path.read_bytes())
    for at in field, data.rfind(b"PK\1\2") + field + 2:
        struct.pack_into("<I", data, at, value)
    path.write_bytes(data)
    return path


def test_a_damaged_entry_is_refused_even_for_a_slice(tmp_path):
    path, data, crc, size = tmp_path / "a.npz", npy(np.zeros(1000)), 14, 22
    for cause, damage in {
        "beyond its declared size": lambda: declare(
            archive(path, data + bytes(1 << 24)), size, len(data)
        ),
        "less than its declared size": lambda: declare(archive(path, data), size, len(data) + 1),
        "which its .* can't hold": lambda: declare(archive(path, data), size, 1 << 30),
        "CRC is wrong": lambda: declare(archive(path, data), crc, 1),
        "the array ends at byte": lambda: archive(path, data[:-1]),
        "only deflate is known": lambda: archive(path, data, zipfile.ZIP_BZIP2),
        "neither PyTorch's nor an .npz": lambda: archive(path, data, name="model.h5"),
    }.items():
        with pytest.raises(ValueError, match=rf"a\.npz: .*{cause}"):
            tn.open(damage()).read("w", slice=(0, 0, 1))


def test_an_archive_that_is_cut_anywhere_is_refused(tmp_path):
    whole = archive(tmp_path / "a.npz", npy(np.ones(4))).read_bytes()
    for size in range(len(whole)):
        (tmp_path / "a.npz").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"a\.npz: "):
            tn.load(tmp_path / "a.npz")


def flip_in(path, entry, offset):
    """Flips a bit of an entry's data, and checks that NumPy notices."""
    data = bytearray(path.read_bytes())
    data[data.index(b"\x93NUMPY", data.index(f"{entry}.npy".encode())) + offset] ^= 1
    path.write_bytes(data)
    with np.load(path) as theirs, pytest.raises(zipfile.BadZipFile, match="Bad CRC"):
        theirs[entry]
    return path


def in_halves(checkpoint, name, device):
    rows = checkpoint.tensors[name].shape[0]
    return [checkpoint.read(name, device, slice=(0, *x)) for x in ((0, 2), (2, rows))]


WHOLE_READS = {
    "load": lambda x, name, device: x.load(device),
    "converted": lambda x, name, device: x.load(device, "float16"),
    "mapped": lambda x, name, device: x.load(mmap=True),
    "direct": lambda x, name, device: x.load(device, direct_io=True),
    "items": lambda x, name, device: list(x.items(device)),
    "read": lambda x, name, device: x.read(name, device),
    "rows": lambda x, name, device: x.read(name, device, rows=[*range(x.tensors[name].shape[0])]),
    "halves": in_halves,
    "into": lambda x, name, device: x.read_into({name: np.empty_like(ARRAYS[name], order="C")}),
}


@pytest.mark.parametrize("name", ["large", "turned"])
def test_every_whole_read_of_a_stored_entry_checks_its_crc(tmp_path, name, device):
    np.savez(path := tmp_path / "a.npz", **ARRAYS)
    flip_in(path, name, 2_000_000)
    reads = [
        *(lambda read=read: read(tn.open(path), name, device) for read in WHOLE_READS.values()),
        lambda: tn.load_async(path, device).result(),
        lambda: tn.safe_open(path, "np").get_tensor(name),
        lambda: tn.safe_open(path, "np", backend="mmap").get_tensor(name),
        lambda: tn.safe_open(path, "np").get_slice(name)[:],
        lambda: tn.safe_open(path, "np").get_tensors(),
        lambda: tn.open(path).save(tmp_path / "b.safetensors"),
        lambda: tn.open(path, only=name).save(tmp_path / "b.npy", dtype="float16"),
    ]
    for read in reads:
        with pytest.raises(ValueError, match=rf'a\.npz: the entry "{name}.npy" .* CRC is wrong'):
            read()
    assert list(tmp_path.iterdir()) == [path]


def test_a_damaged_entry_spares_the_others_and_a_slice_reads_only_itself(tmp_path):
    np.savez(path := tmp_path / "a.npz", **ARRAYS)
    checkpoint = tn.open(flip_in(path, "large", 2_000_000))
    assert np.array_equal(host(checkpoint.read("large", slice=(0, 0, 2))), ARRAYS["large"][:2])
    assert np.array_equal(host(checkpoint.read("turned")), ARRAYS["turned"])
    with tn.safe_open(path, "np") as file:
        for name in sorted(ARRAYS.keys() - {"large"}):
            assert np.array_equal(file.get_tensor(name), ARRAYS[name])
    tn.open(path, only="turned").save(tmp_path / "b.npy")
    assert np.array_equal(np.load(tmp_path / "b.npy"), ARRAYS["turned"])


@each_writer
def test_a_flipped_bit_is_refused_unless_numpy_reads_the_file_as_it_was(tmp_path, save):
    arrays = {name: np.arange(4, dtype="f4") for name in "aé"}
    save(path := tmp_path / "a.npz", **arrays)
    expected = {name: x.tolist() for name, x in arrays.items()}
    for flip in flips(path):
        try:
            ours = tn.load(path)
        except ValueError:
            continue
        for loaded in ours, np.load(io.BytesIO(path.read_bytes())):
            assert {n: x.tolist() for n, x in loaded.items()} == expected, flip


@each_writer
def test_an_archive_whose_end_is_zeros_is_refused(tmp_path, save):
    save(path := tmp_path / "a.npz", w=np.ones(2))
    whole = path.read_bytes()
    for count in range(1 + len(whole) - len(whole.rstrip(b"\0")), 100):
        path.write_bytes(whole[:-count] + bytes(count))
        with pytest.raises(ValueError, match=r"a\.npz: "):
            tn.load(path)
