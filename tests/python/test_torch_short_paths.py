"""Small calls on the host, which skip the usual steps, against NumPy, PyTorch and fnmatch."""

import fnmatch
import os
import sys
import zipfile

import numpy as np
import pytest
import tonnage as tn
from hypothesis import given
from hypothesis import strategies as st
from support import host, random_array
from torch_support import DEVICES, assert_same, ours, torch

ml_dtypes = pytest.importorskip("ml_dtypes")


@pytest.mark.parametrize("kind", [bool, np.longlong, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_a_batch_mixes_plain_arrays_with_all_others(kind):
    values = np.arange(6).reshape(2, 3).astype(kind)
    tensor = torch.arange(8.0)[2:].view(2, 3)
    srcs = [values, values.T, tensor, torch._neg_view(tensor), (tensor * 1j).conj(), tensor.T]
    dsts = [np.zeros(tuple(x.shape), np.complex64) for x in srcs]
    tn.copy_many(dsts, srcs)
    plain = np.arange(2, 8).reshape(2, 3)
    numbers = values.astype(np.complex64)
    for dst, expected in zip(
        dsts, [numbers, numbers.T, plain, -plain, plain * -1j, plain.T], strict=True
    ):
        assert np.array_equal(dst, expected)


def test_plain_arrays_are_taken_without_running_python_for_each():
    sources = [np.ones(4, "f4"), torch.ones(4), torch.nn.Parameter(torch.ones(4))]
    sources = sources[: 3 if hasattr(torch.Tensor, "__dlpack_c_exchange_api__") else 1]
    srcs = [*sources, torch.ones(4, dtype=torch.uint8).untyped_storage()]
    dsts, calls = [np.zeros(4) for _ in srcs], []
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_name))
    try:
        tn.copy_many(dsts, srcs)
    finally:
        sys.setprofile(None)
    assert "describe_array" not in calls
    assert np.array_equal(dsts, np.ones((len(srcs), 4)))


@pytest.mark.parametrize("device", DEVICES)
def test_a_tensor_of_any_strides_is_held_without_running_python(device):
    if not hasattr(torch.Tensor, "__dlpack_c_exchange_api__"):
        pytest.skip("this PyTorch has no table of C functions for DLPack")
    tensor, calls = torch.arange(1 << 18, device=device).view(2, -1).T, []
    expected = tensor.tolist()
    sys.setprofile(lambda frame, *_: calls.append(frame.f_code.co_name))
    try:
        shared = tn.from_dlpack(tensor)
    finally:
        sys.setprofile(None)
    assert "describe_array" not in calls
    tensor.set_(torch.zeros(1, dtype=tensor.dtype, device=device))
    torch.zeros(1 << 18, dtype=tensor.dtype, device=device)  # It would get the freed memory.
    assert np.asarray(shared.cpu()).tolist() == expected


def freed():
    whole = torch.ones(8)
    part = whole[2:6]
    whole.untyped_storage().resize_(0)
    return part


@pytest.mark.parametrize("copy", [tn.copy, lambda dst, src: tn.copy_many([dst], [src])])
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: np.frombuffer(bytes(16), "f4"), "read-only"),
        (lambda: np.zeros(4, ">f4"), "big-endian"),
        (lambda: np.zeros(4, "M8[s]"), "none of Tonnage's dtypes"),
        (lambda: np.zeros(4, "U1"), "none of Tonnage's dtypes"),
        (lambda: np.zeros(17, "u1")[1:].view("f4"), "aligned"),
        (lambda: torch.ones(4, requires_grad=True) * 2, "autograd"),
        (lambda: torch.ones(4).to_sparse(), "sparse"),
        (lambda: torch.ones(4, device="meta"), "meta"),
        (freed, "freed"),
    ],
)
def test_an_unusual_destination_is_refused(copy, make, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        copy(make(), np.ones(4, "f4"))


def test_a_batch_counts_as_a_write_to_each_tensor():
    with torch.inference_mode():
        without_a_count = torch.zeros(2)
    dsts = [torch.zeros(2), torch.nn.Parameter(torch.zeros(2)), without_a_count]
    tn.copy_many(dsts, [torch.ones(2)] * 3)
    assert [x._version for x in dsts[:2]] == [1, 1]
    assert [x.tolist() for x in dsts] == [[1, 1]] * 3


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("columns", "count"), [(1, 5000), (7, 50), (300, 20_000)])
def test_rows_of_a_file_come_in_the_order_that_was_asked(tmp_path, dtype, columns, count):
    table = random_array((2000, columns)).astype("float32")
    tn.save(path := tmp_path / "a.safetensors", {"x": table})
    rows = np.random.default_rng(0).integers(len(table), size=count)
    assert np.array_equal(tn.open(path).read("x", dtype=dtype, rows=rows), table[rows])
    assert np.array_equal(tn.safe_open(path, "np").get_slice("x")[rows.tolist()], table[rows])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("shape", [(900,), (900, 5), (40, 70, 300)])
def test_rows_come_in_order_whatever_the_layout_of_the_file(tmp_path, device, save, shape):
    table = random_array(shape).astype("f2")
    save(path := tmp_path / "a.npz", turned=np.asfortranarray(table), swapped=table.astype(">f2"))
    rows = np.random.default_rng(0).integers(len(table), size=2 * len(table))
    with tn.open(path) as file:
        for name in file:
            dst = np.zeros((*shape[1:], len(rows)), "f4")
            file.read_into([(name, np.moveaxis(dst, -1, 0)[::-1], None, rows)])
            assert np.array_equal(np.moveaxis(dst, -1, 0)[::-1], table[rows])
            assert np.array_equal(host(file.read(name, device, rows=rows)), table[rows])


@pytest.mark.parametrize(("size", "cause"), [(100, "shrank"), (100_000, "rewritten")])
def test_a_row_of_a_file_that_has_changed_is_an_error(tmp_path, size, cause):
    tn.save(path := tmp_path / "a.safetensors", {"x": np.ones((100, 8))})
    part = tn.safe_open(path, "np").get_slice("x")
    assert part[99].tolist() == [1] * 8
    os.truncate(path, size)
    with pytest.raises(ValueError, match=cause):
        part[99]


NAMES = ["a", "ab", "a.b", "b.a.b", "abab", "ba", "a]", "b-a", "bb.aa", "é.a"]
PIECES = st.sampled_from(["a", "b", ".", "ab", "*", "*", "[ab]", "[!a]", "[]]", "]", "é"])


@pytest.mark.filterwarnings("ignore:.*matches no tensor")
@given(patterns=st.lists(st.lists(PIECES, max_size=4).map("".join), max_size=6))
def test_many_patterns_select_what_each_does_alone(tmp_path_factory, patterns):
    names = NAMES if not any("[!" in each for each in patterns) else NAMES[:-1]  # Of one byte.
    path = tmp_path_factory.getbasetemp() / f"{len(names)}.safetensors"
    if not path.exists():
        tn.save(path, {name: np.ones(1) for name in names})
    expected = {name for each in patterns for name in fnmatch.filter(names, each)}
    assert set(tn.open(path, only=patterns)) == expected


def test_small_and_large_tensors_in_turn_are_saved_with_their_crcs(tmp_path):
    sizes = [0, 1, 16_384, 16_385, 3, 700_000, 0, *[9_000] * 100]
    state = {str(at): torch.randn(size) for at, size in enumerate(sizes)}
    ours.save(state, path := tmp_path / "a.pt")
    assert zipfile.ZipFile(path).testzip() is None
    assert_same(torch.load(path), state)
