"""Tensors that are renamed, viewed and joined in a checkpoint's list, against NumPy."""

import math

import numpy as np
import pytest
import tonnage as tn
from hypothesis import given, settings
from hypothesis import strategies as st
from schemes import make, same
from support import examples, random_array
from test_dequantize import save_modules
from test_gguf import Type, blocks, numbers, write
from test_gguf import same as same_or_nan


def viewed(source, values, change):
    """Applies a change that gives a view of a row-major array, to an arrangement too."""
    values = np.ascontiguousarray(values)
    view = change(values)
    offset = (view.ctypes.data - values.ctypes.data) // values.itemsize if view.size else 0
    strides = [step // values.itemsize for step in view.strides]
    return tn.Strided(source, view.shape, strides, offset), view


def arranged(draw, tensors, depth):
    """A random arrangement, and its values."""
    if depth == 0:
        name = draw(st.sampled_from(sorted(tensors)))
        return name, tensors[name]
    source, values = arranged(draw, tensors, depth - 1)
    axis = draw(st.integers(0, values.ndim - 1))
    kind = draw(st.sampled_from(["permute", "slice", "reshape", "repeat", "join"]))
    if kind == "permute":
        order = draw(st.permutations(range(values.ndim)))
        return viewed(source, values, lambda x: x.transpose(order))
    if kind == "slice":
        index = (slice(None),) * axis + (draw(st.slices(values.shape[axis])),)
        return viewed(source, values, lambda x: x[index] if (index[-1].step or 1) > 0 else x)
    if kind == "reshape":
        rows = math.gcd(values.size, draw(st.integers(1, 64)))
        return viewed(source, values, lambda x: x.reshape(rows, x.size // rows))
    if kind == "repeat":
        return viewed(source, values, lambda x: np.broadcast_to(x, (2, *x.shape)))
    part, some = viewed(source, values, lambda x: x[(slice(None),) * axis + (slice(1, None),)])
    return tn.Joined([part, source], axis), np.concatenate([some, values], axis)


@pytest.fixture(scope="module")
def checkpoints(tmp_path_factory):
    """Each with the values of its tensors."""
    folder = tmp_path_factory.mktemp("rearrange")
    plain = {"a": random_array((6, 4, 10)), "b": random_array((12, 8), seed=1)}
    tn.save(folder / "plain.safetensors", plain)
    np.savez(folder / "turned.npz", a=np.asfortranarray(plain["a"]), b=plain["b"])
    found = [(tn.open(folder / name), plain) for name in ("plain.safetensors", "turned.npz")]
    for scheme in "awq", "nf4", "nvfp4-experts":
        weight = make(scheme, (16, 64))
        opened = tn.open(weight.save(folder / scheme), dequantize="on_use")
        found.append((opened, {weight.name: weight.expected}))
    return found


@settings(max_examples=examples(150))
@given(data=st.data())
def test_any_arrangement_reads_loads_and_saves_its_values(
    data, checkpoints, device, tmp_path_factory
):
    checkpoint, tensors = data.draw(st.sampled_from(checkpoints))
    source, expected = arranged(data.draw, tensors, data.draw(st.integers(0, 4)))
    rearranged = checkpoint.rearrange({"x": source})
    assert list(rearranged) == ["x"] and same(rearranged.read("x", device, "float32"), expected)
    if isinstance(loaded := rearranged.load(device, "float32")["x"], tn.Packed):
        if len(expected):
            assert same(tn.dequantize(loaded, rows=[len(expected) - 1]), expected[-1:])
        loaded = tn.dequantize(loaded)
    assert same(loaded, expected)
    path = tmp_path_factory.getbasetemp() / "rearranged.safetensors"
    rearranged.save(path, dtype="float32")
    assert same(tn.load(path)["x"], expected)


def test_stacked_experts_stay_packed_and_one_decodes_alone(tmp_path, device):
    weights = {f"e{n}": make("gptq", (64, 128), seed=n) for n in range(6)}
    save_modules(tmp_path, {"quantization_config": weights["e0"].config}, weights)
    pairs = [tn.Joined([f"e{n}.weight", f"e{n + 3}.weight"]) for n in range(3)]
    stack = tn.Joined([tn.Strided(x, (1, 128, 128), (0, 128, 1)) for x in pairs])
    values = [x.expected for x in weights.values()]
    expected = np.stack([np.concatenate([values[n], values[n + 3]]) for n in range(3)])
    opened = tn.open(tmp_path, dequantize="on_use").rearrange({"stack": stack})
    packed = opened.load(device, "float32")["stack"]
    assert packed.encoding == "int4" and packed.nbytes < 0.7 * expected.size
    assert same(tn.dequantize(packed), expected)
    assert same(tn.dequantize(packed, rows=[2, 0]), expected[[2, 0]])


def test_rows_of_blocks_are_permuted_and_joined_as_they_are_read(tmp_path, device):
    q4, q6 = blocks(Type.Q4_K, (24,)), blocks(Type.Q6_K, (24,))
    opened = tn.open(write(tmp_path / "a.gguf", {"q4": q4, "q6": q6}), dequantize="on_use")
    rope = viewed("q4", numbers(*q4), lambda x: x.reshape(3, 4, 2, -1).swapaxes(1, 2))
    rope = viewed(*rope, lambda x: x.reshape(24, -1))
    tensors = {"rope": tn.Joined([rope[0], "q4"]), "mixed": tn.Joined(["q4", "q6"])}
    loaded = opened.rearrange(tensors).load(device)
    assert (loaded["rope"].encoding, loaded["rope"].nbytes) == ("q4_k", 2 * q4[0].nbytes)
    assert same_or_nan(tn.dequantize(loaded["rope"]), np.concatenate([rope[1], numbers(*q4)]))
    assert loaded["mixed"].encoding == "mixed"
    assert same_or_nan(tn.dequantize(loaded["mixed"]), np.concatenate([numbers(*q4), numbers(*q6)]))


def nested(depth):
    return "a" if depth == 0 else tn.Joined([nested(depth - 1)])


@pytest.mark.parametrize(
    ("source", "error", "message"),
    [
        ("absent", ValueError, 'no tensor "absent"'),
        (tn.Strided("a", (7,), (1,)), ValueError, "outside its source's 6"),
        (tn.Strided("a", (2,), (2**62,)), ValueError, "outside"),
        (tn.Strided("a", (), (), 6), ValueError, "outside"),
        (tn.Strided("a", (2**62, 8), (0, 0)), ValueError, "too large"),
        (tn.Strided("a", (2,), (-1,), 3), ValueError, "a stride"),
        (tn.Strided("a", (2, 3), (1,)), ValueError, "one stride for each"),
        (tn.Joined([]), ValueError, "at least one"),
        (tn.Joined(["a"], 2), ValueError, "no axis 2"),
        (tn.Joined(["a", tn.Strided("a", (6,), (1,))]), ValueError, "can't be joined"),
        (tn.Joined(["a", "half"]), ValueError, "can't be joined"),
        (nested(70), ValueError, "64 deep"),
        (3, TypeError, "names, Strided and Joined"),
    ],
)
def test_an_arrangement_that_does_not_fit_is_refused(tmp_path, source, error, message):
    path = tmp_path / "a.safetensors"
    tn.save(path, {"a": np.ones((2, 3), "float32"), "half": np.ones((2, 3), "float16")})
    with pytest.raises(error, match=message):
        tn.open(path).rearrange({"x": source})


def test_blocks_that_are_only_carried_can_be_renamed_but_not_viewed(tmp_path):
    opened = tn.open(write(tmp_path / "a.gguf", {"w": blocks(Type.Q4_K)}))
    assert opened.rearrange({"x": "w"})["x"].tobytes() == opened["w"].tobytes()
    with pytest.raises(TypeError, match="q4_k"):
        opened.rearrange({"x": tn.Joined(["w"])})
