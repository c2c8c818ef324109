"""`tonnage diff`, against NumPy and exact arithmetic."""

import json
import math
import struct
import subprocess
from fractions import Fraction
from pathlib import Path

import gguf
import numpy as np
import pytest
import tonnage as tn
from support import DTYPES, run
from test_gguf import Type, write

COMMAND = Path(tn.__file__).parent / "bin" / "tonnage"
NAN, INF = math.nan, math.inf
BATCH_BYTES = 12 << 20


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def diff(*arguments):
    return subprocess.run([COMMAND, "diff", *arguments], capture_output=True, text=True)


def report(*arguments):
    """Its `differences` are by name, in their order."""
    done = diff(*arguments, "--json")
    assert done.returncode in (0, 1), done.stderr
    found = json.loads(done.stdout, parse_constant=pytest.fail)
    assert found["agree"] == (done.returncode == 0)
    return found | {"differences": {each["name"]: each for each in found["differences"]}}


def compared(a, b, *flags):
    tn.save("a", a)
    tn.save("b", b)
    return report("a", "b", *flags)


def refusal(*arguments):
    done = diff(*arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1), done.stderr
    return done.stderr


def check(found, a, b, tolerance=0, relative=0):
    """For finite numbers that a complex128 holds."""
    wide = "complex128" if "c" in (a.dtype.kind, b.dtype.kind) else "float64"
    x, y = a.astype(wide), b.astype(wide)
    distances = abs(x - y)
    allowed = tolerance + (relative and relative * np.maximum(abs(x), abs(y)))
    assert found["dtypes"] == [a.dtype.name, b.dtype.name]
    assert (found["elements"], found["unequal"]) == (a.size, np.count_nonzero(distances))
    assert found["beyond_tolerance"] == np.count_nonzero(distances > allowed)
    index = np.unravel_index(distances.argmax(), a.shape)
    assert found["largest"]["difference"] == pytest.approx(distances[index], rel=1e-15)
    assert found["largest"]["index"] == list(index)
    values = [complex(*np.atleast_1d(each)) for each in found["largest"]["values"]]
    assert values == [x[index], y[index]]


def test_the_text_lists_names_shapes_dtypes_and_the_largest_differences():
    one, ones = np.float32(1), np.ones((2, 3), "float32")
    common = {"same": ones, "empty": ones[:0]}
    a = dict.fromkeys(["small", "large", "half", "turned", "old\n\x1b€"], ones)
    b = {"small": ones + np.float32([0, 0.25, 0]), "large": ones * 3, "turned": ones.T}
    found = compared(
        a | common, b | common | {"half": ones.astype("float16"), "new": np.array(one)}
    )
    assert found["only_in_a"] == [{"name": "old\n\x1b€", "dtype": "float32", "shape": [2, 3]}]
    assert found["only_in_b"] == [{"name": "new", "dtype": "float32", "shape": []}]
    assert found["differences"]["turned"]["shapes"] == [[2, 3], [3, 2]]
    assert found["differences"]["turned"]["compared"] is None
    assert diff("a", "b").stdout.splitlines() == [
        r"only in a: old\x0a\x1b€  float32 [2, 3]",
        "only in b: new  float32 []",
        "differs: turned  shapes [2, 3] and [3, 2]",
        "differs: large  6 of 6 unequal; largest difference 2 at [0, 0]: 1 and 3",
        "differs: small  2 of 6 unequal; largest difference 0.25 at [0, 1]: 1 and 1.25",
        "differs: half  float32 and float16; equal numbers",
        "8 tensors: 2 identical, 4 different, 2 on one side only",
    ]
    done = diff("a", "a")
    assert (done.returncode, done.stdout, done.stderr) == (0, "7 tensors: 7 identical\n", "")
    # No tolerance makes up for a name or a shape.
    for name, status in ("large", 0), ("new", 1), ("turned", 1):
        assert diff("a", "b", "--tolerance", "2", "--only", name).returncode == status


def test_every_pair_of_dtypes_is_measured_as_numpy_does():
    rng = np.random.default_rng(0)

    def numbers(dtype):
        real, imaginary = rng.random((2, 3, 7)) * 20
        return (real + 1j * imaginary if "complex" in dtype else real).astype(dtype)

    # An .npz holds complex128, and safetensors the floats that NumPy lacks.
    for dtypes, save in (
        ([x for x in DTYPES if x != "complex128"], tn.save),
        (["complex128", "int64", "float32"], lambda path, arrays: np.savez(path, **arrays)),
    ):
        pairs = {f"{x} {y}": (numbers(x), numbers(y)) for x in dtypes for y in dtypes}
        pairs["bool bool"] = np.array([True, False, True]), np.array([True, True, False])
        paths = ["a", "b"] if save is tn.save else ["a.npz", "b.npz"]
        for side, path in enumerate(paths):
            save(path, {name: pair[side] for name, pair in pairs.items()})
        found = report(*paths, "--tolerance", "3", "--relative-tolerance", "0.25")["differences"]
        for name, (a, b) in pairs.items():
            check(found[name], a, b, 3, 0.25 if "float" in name or "complex" in name else 0)


def test_a_conversion_agrees_only_within_a_tolerance():
    rng = np.random.default_rng(0)
    a = {f"w{at}": rng.normal(0, 2**at, (50, 101)).astype("float32") for at in range(7)}
    b = {name: each.astype("bfloat16") for name, each in a.items()}
    found = compared(a, b)
    assert (found["different"], list(found["differences"])) == (7, list(a)[::-1])
    for name in a:
        check(found["differences"][name], a[name], b[name])
    largest = found["differences"]["w6"]["largest"]["difference"]
    assert report("a", "b", "--tolerance", repr(largest))["within_tolerance"] == 7
    assert report("a", "b", "--tolerance", repr(math.nextafter(largest, 0)))["different"] == 1
    assert not report("a", "b", "--relative-tolerance", str(2**-9))["agree"]
    assert diff("a", "b", "--relative-tolerance", str(2**-8)).stdout.splitlines()[5:] == [
        "within tolerance: 2 more tensors, of float32 and bfloat16",
        "7 tensors: 0 identical, 7 within tolerance",
    ]


@pytest.mark.parametrize("dtype", ["float16", "float64", "complex64"])
def test_nans_infinities_and_zeros(dtype):
    equal = {"nans": (NAN, -NAN), "zeros": (0.0, -0.0)}
    apart = {"nan": (NAN, 1), "inf": (1, INF), "signs": (INF, -INF), "kinds": (INF, NAN)}
    a, b = (
        {name: np.array([NAN, -INF, x[side]], dtype) for name, x in (equal | apart).items()}
        for side in range(2)
    )
    assert compared(a, b)["different"] == 6
    assert report("a", "a")["identical"] == 6
    found = report("a", "b", "--tolerance", "1e308", "--relative-tolerance", "1e308")["differences"]
    assert all(found[name]["agrees"] and found[name]["unequal"] == 0 for name in equal)
    for name, values in apart.items():
        largest = found[name]["largest"]
        assert (found[name]["agrees"], found[name]["unequal"]) == (False, 1)
        assert (largest["difference"], largest["index"]) == ("Infinity", [2])
        np.testing.assert_equal([float(np.ravel(x)[0]) for x in largest["values"]], values)


def test_wide_integers_are_compared_exactly():
    cases = {
        "odd": (np.int64(2**53), np.int64(2**53 + 1)),
        "top": (np.uint64(2**64 - 1), np.uint64(2**64 - 3)),
        "ends": (np.int64(-(2**63)), np.int64(2**63 - 1)),
        "same bits": (np.int64(-1), np.uint64(2**64 - 1)),
        "float": (np.int64(2**63 - 1), np.float64(2**63)),
    }
    a, b = ({name: np.array([x[side]]) for name, x in cases.items()} for side in range(2))
    a["beside a NaN"], b["beside a NaN"] = np.int64([0, 2**53 + 1]), np.float64([NAN, 2**53])
    found = compared(a, b, "--tolerance", "1")["differences"]
    assert found["beside a NaN"]["unequal"] == 2
    for name, (x, y) in cases.items():
        distance = abs(Fraction(x.item()) - Fraction(y.item()))
        assert found[name]["largest"]["values"] == [x.item(), y.item()]
        assert found[name]["largest"]["difference"] == float(distance)
        assert found[name]["agrees"] == (distance <= 1)


def test_bools_and_empty_tensors_differ_in_bits_or_dtype_but_not_in_numbers():
    a = {"flags": np.uint8([0, 1]).view(bool), "none": np.zeros((0, 3), "int8")}
    b = {"flags": np.uint8([0, 2]).view(bool), "none": np.zeros((0, 3), "float32")}
    assert compared(a, b)["different"] == 2
    assert report("a", "b", "--tolerance", "0")["within_tolerance"] == 2
    assert not compared(a, a | {"none": np.zeros((3, 0), "int8")}, "--tolerance", "0")["agree"]
    assert compared({}, {})["agree"]


def test_encodings_are_compared_as_bytes_unless_they_are_decoded():
    weight = np.random.default_rng(0).normal(size=(4, 64)).astype("float32")
    codes = gguf.quants.quantize(weight, Type.Q8_0)
    carried = np.ones((2, gguf.GGML_QUANT_SIZES[Type.Q8_K][1]), "uint8")
    write("plain", {"w": (weight, Type.F32), "carried": (carried, Type.Q8_K)})
    write("q8", {"w": (codes, Type.Q8_0), "carried": (carried, Type.Q8_K)})
    found = report("plain", "q8", "--tolerance", "1000")["differences"]["w"]
    assert (found["agrees"], found["compared"], found["dtypes"][1]) == (False, None, "q8_0")
    assert "--dequantize" in diff("plain", "q8").stdout
    found = report("plain", "q8", "--tolerance", "0.1", "--dequantize")
    assert (found["agree"], found["identical"]) == (True, 1)
    check(found["differences"]["w"], weight, gguf.quants.dequantize(codes, Type.Q8_0), 0.1)

    carried[1, 5] += 1
    write("other", {"w": (codes, Type.Q8_0), "carried": (carried, Type.Q8_K)})
    for flags in [], ["--dequantize"]:
        (found,) = report("q8", "other", "--tolerance", "1000", *flags)["differences"].values()
        assert (found["agrees"], found["compared"], found["unequal"]) == (False, "bytes", 1)
        assert (found["name"], found["largest"]) == ("carried", None)


def test_a_large_quantised_weight_is_decoded_in_pieces():
    block = gguf.quants.quantize(np.arange(32, dtype="float32"), Type.Q8_0)
    codes = np.tile(block, (3, 50_001))
    codes[2, -40] += 1
    write("q8", {"w": (codes, Type.Q8_0)})
    weight = np.tile(gguf.quants.dequantize(block, Type.Q8_0), (3, 50_001))
    tn.save("plain", {"w": weight})
    assert weight.nbytes > BATCH_BYTES
    found = report("q8", "plain", "--dequantize")["differences"]["w"]
    check(found, gguf.quants.dequantize(codes, Type.Q8_0), weight)


def test_a_large_encoded_tensor_is_cut_within_its_blocks():
    codes = np.ones((5, 40_001 * gguf.GGML_QUANT_SIZES[Type.IQ2_XXS][1]), "uint8")
    assert codes.nbytes > BATCH_BYTES
    write("a", {"w": (codes, Type.IQ2_XXS)})
    codes[[0, 4], [BATCH_BYTES // 5, -1]] = 0
    write("b", {"w": (codes, Type.IQ2_XXS)})
    assert report("a", "b")["differences"]["w"]["unequal"] == 2


def test_a_key_or_a_variant_applies_to_both_sides_or_to_one():
    w = np.ones(3, "float32")
    tn.save("training", {"model.w": w, "ema.w": w * 2})
    tn.save("folder/", {"w": w})
    tn.save("folder/model.ema.safetensors", {"w": w * 2})
    assert report("training", "folder", "--key-a", "model")["identical"] == 1
    assert report("folder", "training", "--key-b", "ema")["different"] == 1
    assert report("folder", "training", "--key-b", "ema", "--variant-a", "ema")["agree"]
    assert report("training", "training", "--key", "ema")["identical"] == 1
    assert not report("training", "training", "--key", "ema", "--key-b", "model")["agree"]
    assert report("folder", "folder", "--variant", "ema")["agree"]
    assert not report("folder", "folder", "--variant-b", "ema")["agree"]
    assert "--key-a" in refusal("training", "folder", "--key", "model")


def test_an_array_without_a_name_pairs_with_a_lone_tensor():
    w = np.ones(3)
    np.save("old.npy", w)
    np.save("new.npy", w * 2)
    check(report("old.npy", "new.npy")["differences"]["old"], w, w * 2)
    for path, names in ("v.safetensors", "v"), ("w.safetensors", "w"), ("two", "vw"):
        tn.save(path, dict.fromkeys(names, w))
    assert report("w.safetensors", "old.npy")["agree"]
    assert not report("w.safetensors", "v.safetensors")["agree"]
    assert not report("two", "old.npy")["agree"]


def test_what_is_left_out_is_listed_as_not_compared():
    for path in "a.npz", "b.npz":
        np.savez(path, w=np.ones(3), note=np.array(path))
    found = report("a.npz", "b.npz")
    assert [each["name"] for each in found["left_out_of_b"]] == ["note"]
    assert 'not compared in a.npz: "note"' in diff("a.npz", "b.npz").stdout
    assert report("a.npz", "b.npz", "--only", "w")["left_out_of_a"] == []
    np.savez("text.npz", note=np.array("text"))
    assert "tensor" in refusal("text.npz", "text.npz")


def test_an_error_exits_with_2():
    tn.save("a", {"w": np.ones(3)})
    Path("short").write_bytes(Path("a").read_bytes()[:-1])
    assert "B is required" in refusal("a")
    assert "--dtype" in refusal("a", "a", "--dtype", "bf16")
    assert "gone: No such file" in refusal("a", "gone")
    assert "is the download complete?" in refusal("short", "a")
    assert '"typo*" matches no tensor' in refusal("a", "a", "--only", "w", "--only", "typo*")
    for tolerance in "-1", "nan", "inf", "much", "":
        assert "tolerance" in refusal("a", "a", "--tolerance", tolerance)
    with Path("/dev/full").open("w") as full:
        assert subprocess.run([COMMAND, "diff", "a", "a"], stdout=full).returncode == 2
    np.savez("damaged.npz", w=np.ones(3))
    Path("damaged.npz").write_bytes(Path("damaged.npz").read_bytes().replace(b"\xf0?", b"\xf1?"))
    assert "CRC" in refusal("a", "damaged.npz")


def sparse_file(path, shape, changes):
    """One float64 tensor of zeros, but for `changes`, which has values by their indices."""
    nbytes = 8 * math.prod(shape)
    header = json.dumps({"w": {"dtype": "F64", "shape": shape, "data_offsets": [0, nbytes]}})
    with Path(path).open("wb") as file:
        start = file.write(struct.pack("<Q", len(header)) + header.encode())
        file.truncate(start + nbytes)
        for index, value in changes.items():
            file.seek(start + 8 * np.ravel_multi_index(index, shape))
            file.write(struct.pack("<d", value))


@pytest.mark.parametrize(
    "shape",
    [(4_000_001,), (3001, 1001), (1, 4_000_001), (3, 5, 300_001), (2, 1, 2_000_001), (2,) * 23],
    ids=str,
)
def test_a_large_tensor_is_compared_in_pieces(shape):
    size = math.prod(shape)
    assert 8 * size > BATCH_BYTES
    places = {0, size - 1, *np.random.default_rng(0).integers(0, size, 200).tolist()}
    # The later half ties for the largest difference.
    changes = {np.unravel_index(at, shape): 1 + (at > size * 0.6) for at in places}
    sparse_file("a", shape, {})
    sparse_file("b", shape, changes)
    found = report("a", "b")["differences"]["w"]
    first = min(index for index, value in changes.items() if value == 2)
    assert found["unequal"] == len(changes)
    assert found["largest"] == {"difference": 2, "index": list(first), "values": [0, 2]}


def test_a_deflated_array_in_fortran_order_is_compared_in_pieces():
    a = np.arange(2003 * 1009, dtype="float64").reshape(2003, 1009) % 251
    b = a.copy(order="F")
    b[[3, 1900], [1000, 7]] += [1, 2]
    tn.save("a", {"w": a})
    np.savez_compressed("b.npz", w=b)
    check(report("a", "b.npz")["differences"]["w"], a, b)


@pytest.mark.parametrize("shape", [(1, 3 << 23), (2,) * 25], ids=["a row", "short axes"])
def test_memory_does_not_grow_with_a_tensor(tmp_path, shape):
    sparse_file("a", shape, {})
    sparse_file("b", shape, {tuple(length - 1 for length in shape): 1})
    # A child's peak starts at its parent's size, so the parent is a new, small process.
    code = """
        import resource, subprocess, sys
        assert subprocess.run([sys.argv[1], "diff", "a", "b"], capture_output=True).returncode == 1
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    assert 1024 * int(run(tmp_path, code, COMMAND)) < 8 * BATCH_BYTES


def test_many_small_tensors_pair_by_name_across_orders_and_shards():
    values = np.arange(5000, dtype="int32")
    tn.save("a", {str(at): values[at : at + 1] for at in range(5000)})
    values[[17, 4999]] = 0
    tn.save("b/", {str(at): values[at : at + 1] for at in range(5000)[::-1]}, shard_bytes=8000)
    found = report("a", "b")
    assert (found["identical"], list(found["differences"])) == (4998, ["4999", "17"])
