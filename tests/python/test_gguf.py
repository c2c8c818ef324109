"""GGUF, against the gguf package's writer and decoders."""

import json
import pickle
import struct
import subprocess
import sys

import gguf
import numpy as np
import pytest
import tonnage as tn
from support import host

Type = gguf.GGMLQuantizationType
DECODED = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4"
LOW_BIT = "IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 Q1_0"
DECODED += f" {LOW_BIT}"


def finish(writer, tensors):
    for name, (data, kind) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write(path, tensors, prepare=lambda writer: None, **options):
    writer = gguf.GGUFWriter(path, "llama", **options)
    prepare(writer)
    finish(writer, tensors)
    return path


def blocks(kind, rows=(3, 70), count=3):
    """Any bytes are blocks, some with scales that are subnormal, infinite or NaN."""
    size = gguf.GGML_QUANT_SIZES[kind][1]
    return np.random.default_rng(kind).integers(0, 256, (*rows, count * size), "uint8"), kind


def numbers(data, kind):
    if kind == Type.Q1_0:  # The package has no decoder. In ggml, a bit picks the scale's sign.
        each = data.reshape(*data.shape[:-1], -1, 18)
        scales = each[..., :2].view("float16").astype("float32")
        bits = np.unpackbits(each[..., 2:], axis=-1, bitorder="little")
        return np.where(bits, scales, -scales).reshape(*data.shape[:-1], -1)
    with np.errstate(all="ignore"):
        return gguf.quants.dequantize(data, kind).astype("float32")


def same(array, expected):
    """One NaN is as good as another."""
    actual = host(array)
    with np.errstate(all="ignore"):
        expected = expected.astype(actual.dtype)
        a, b = (np.where(np.isnan(x), np.nan, x.astype("float32")) for x in (actual, expected))
    return a.shape == b.shape and a.tobytes() == b.tobytes()


@pytest.mark.parametrize("name", DECODED.split())
def test_each_type_decodes_as_ggml_does(tmp_path, name, device):
    data, kind = blocks(Type[name])
    path, expected = write(tmp_path / "a.gguf", {"w": (data, kind)}), numbers(data, kind)
    decoded = tn.open(path, dequantize=True)
    assert (decoded.tensors["w"].dtype, decoded.tensors["w"].encoding) == ("float32", None)
    assert same(decoded.load(device)["w"], expected)
    assert same(decoded.read("w", device, "bfloat16", slice=(2, 5, 77)), expected[..., 5:77])
    assert same(decoded.read("w", device, slice=(1, 9, 11), rows=[2, 0]), expected[[2, 0], 9:11])

    array = tn.load(path, device)["w"]
    assert (array.encoding, array.tobytes()) == (name.lower(), data.tobytes())
    assert same(tn.dequantize(array), expected)
    assert same(tn.dequantize(array, dtype="float64"), expected)
    assert same(tn.dequantize(array, "cpu", "float16"), expected)
    assert same(tn.dequantize(pickle.loads(pickle.dumps(array.cpu())), device), expected)
    assert same(tn.dequantize(tn.open(path).read("w", slice=(1, 3, 9))), expected[:, 3:9])


@pytest.mark.parametrize("name", LOW_BIT.split())
def test_every_point_of_a_codebook_decodes_and_zeros_keep_their_signs(tmp_path, name, device):
    data, kind = blocks(Type[name], (2000,), 1)  # It picks each of 2048 points about 30 times.
    scale = {"IQ1_M": slice(49, 56, 2), "TQ1_0": slice(52, 54), "TQ2_0": slice(64, 66)}
    scales = data[:100, scale.get(name, slice(2))]
    scales[:, :-1] = 0
    scales[:, -1] &= 0x80
    expected = numbers(data, kind)
    assert not expected[:100].any()
    path = write(tmp_path / "a.gguf", {"w": (data, kind)})
    assert same(tn.load(path, device, dequantize=True)["w"], expected)


def test_a_tensor_of_many_chunks_decodes(tmp_path, device):
    data, kind = blocks(Type.Q6_K, (1500,), 16)
    path = write(tmp_path / "a.gguf", {"w": (data, kind)})
    assert same(tn.load(path, device, dequantize=True)["w"], numbers(data, kind))


@pytest.mark.parametrize("skipped", [0, 1])
def test_a_destination_beyond_the_cache_gets_its_numbers_at_any_alignment(tmp_path, skipped):
    data, kind = blocks(Type.Q4_K, (1100,), 16)
    expected = numbers(data, kind)
    memory = np.from_dlpack(tn.to(np.zeros(expected.size + 2, "float32"), "cpu"))
    dst = memory[skipped : skipped + expected.size].reshape(expected.shape)
    tn.open(write(tmp_path / "a.gguf", {"w": (data, kind)}), dequantize=True).read_into({"w": dst})
    assert same(tn.to(dst, "cpu"), expected)
    assert not memory[:skipped].any() and not memory[skipped + expected.size :].any()


def test_every_other_type_is_carried_and_named(tmp_path):
    # The package's size for Q8_1, which no file holds, is not ggml's.
    others = [
        x for x in Type if gguf.GGML_QUANT_SIZES[x][0] > 1 and x.name not in f"{DECODED} Q8_1"
    ]
    tensors = {kind.name.lower(): blocks(kind) for kind in others}
    path = write(tmp_path / "a.gguf", {"plain": (np.ones(3, "float16"), None), **tensors})
    for name, (data, _) in tensors.items():
        array = tn.open(path).read(name)
        assert (array.encoding, array.tobytes()) == (name, data.tobytes())
        with pytest.raises(TypeError, match=name):
            tn.dequantize(array)
        with pytest.raises(TypeError, match=f"is {name}, which Tonnage carries"):
            tn.load(path, only=name, dequantize=True)
    assert tn.load(path, only="plain", dequantize=True)["plain"].dtype == "float16"


def test_no_error_advises_decoding_a_type_that_has_no_decoder(tmp_path):
    path = write(tmp_path / "a.gguf", {"w": blocks(Type.Q8_K)})
    for refused in (
        lambda: tn.load(path)["w"].to(dtype="float32"),
        lambda: tn.open(path).save(tmp_path / "b.safetensors"),
        lambda: tn.open(path, dequantize=True).save(tmp_path / "b.safetensors"),
    ):
        with pytest.raises(TypeError, match="q8_k") as caught:
            refused()
        assert "dequantize" not in str(caught.value)


@pytest.mark.parametrize("name", ["NVFP4", "Q4_K", "IQ2_XS"])
@pytest.mark.parametrize("scale", [[3e-4], [1e-4, 2e-4, 5e-4]])
def test_a_weight_is_multiplied_by_its_scale_or_by_each_experts(tmp_path, name, scale, device):
    data, kind = blocks(Type[name])
    scale = np.array(scale, "float32")
    tensors = {"up.weight": (data, kind), "up.scale": (scale, None)}
    tensors["up.input_scale"] = scale, None
    checkpoint = tn.open(write(tmp_path / "a.gguf", tensors), dequantize=True)
    with np.errstate(all="ignore"):
        expected = numbers(data, kind) * scale[:, None, None]
    assert list(checkpoint) == ["up.weight"]
    assert same(checkpoint.load(device)["up.weight"], expected)
    assert same(checkpoint.read("up.weight", device, slice=(1, 9, 11)), expected[:, 9:11])


def test_a_scale_beside_a_plain_weight_is_refused_and_a_models_own_tensors_stay(tmp_path):
    one, plain = (np.full(1, 2, "float32"), None), (np.ones((4, 8), "float16"), None)
    tensors = {"a.weight": blocks(Type.Q8_0), "a.input_max": one}
    tensors |= {"b.weight.lora_a": blocks(Type.Q8_0), "b.weight.lora_b": plain}
    assert tn.open(write(tmp_path / "a.gguf", tensors), dequantize=True).keys() == tensors.keys()
    with pytest.raises(ValueError, match=r'"c\.scale" belongs to a quantised weight'):
        tn.open(write(tmp_path / "b.gguf", {"c.weight": plain, "c.scale": one}), dequantize=True)


@pytest.mark.parametrize("shape", [(10, 7, 3, 96), (70, 32, 3, 3)])
def test_a_tensor_that_was_reshaped_for_its_blocks_gets_its_shape_back(tmp_path, shape, device):
    def prepare(writer):
        writer.add_file_type(7)
        writer.add_array("comfy.gguf.orig_shape.w", shape)
        writer.add_array("comfy.gguf.orig_shape.plain", [2, 3])

    data, kind = blocks(Type.Q8_0)
    tensors = {"w": (data, kind), "plain": (np.arange(6, dtype="float32"), None)}
    checkpoint = tn.open(write(tmp_path / "a.gguf", tensors, prepare), dequantize=True)
    expected = numbers(data, kind).reshape(shape)
    assert checkpoint.metadata == {"general.architecture": "llama"}
    assert checkpoint.read("plain").tolist() == [[0, 1, 2], [3, 4, 5]]
    assert same(checkpoint.read("w", device), expected)
    assert same(checkpoint.read("w", device, slice=(1, 2, 5)), expected[:, 2:5])
    tensors["w"] = blocks(Type.Q8_0, count=2)
    with pytest.raises(ValueError, match=r"can't be reshaped.*orig_shape\.w"):
        tn.open(write(tmp_path / "b.gguf", tensors, prepare), dequantize=True)


def test_only_dequantize_gives_numbers(tmp_path):
    path = write(tmp_path / "a.gguf", {"w": blocks(Type.Q8_0)})
    array = tn.load(path, dtype="float16")["w"]
    for refused in (
        lambda: array.to(dtype="float32"),
        lambda: tn.save(tmp_path / "b.safetensors", {"w": array}),
        lambda: tn.open(path).save(tmp_path / "b.npy"),
    ):
        with pytest.raises(TypeError, match="dequantize"):
            refused()


def test_metadata_keeps_its_types(tmp_path):
    def prepare(writer):
        writer.add_custom_alignment(256)
        writer.add_int8("small", -3)
        writer.add_uint64("large", 2**64 - 1)
        writer.add_float32("share", 0.1)
        writer.add_float64("limit", float("-inf"))
        writer.add_bool("flag", True)
        writer.add_string("digits", "12")
        writer.add_array("tokens", ['"', "größe\n", ""])
        writer.add_array("nested", [[1], [2, 3]])

    path = write(tmp_path / "model", {"w": (np.arange(6.0).reshape(2, 3), None)}, prepare)
    expected = {
        "general.architecture": "llama",
        "general.alignment": 256,
        "small": -3,
        "large": 2**64 - 1,
        "share": float(np.float32(0.1)),
        "limit": float("-inf"),
        "flag": True,
        "digits": "12",
        "tokens": ['"', "größe\n", ""],
        "nested": [[1], [2, 3]],
    }
    assert tn.open(path).metadata == expected
    assert np.array_equal(tn.load(path, mmap=True)["w"], [[0, 1, 2], [3, 4, 5]])
    command = [sys.executable, "-m", "tonnage", "inspect", "--json", path]
    report = json.loads(subprocess.check_output(command))
    assert report["metadata"] == expected | {"limit": "-Infinity"}
    assert report["metadata_types"]["tokens"] == "string[]"


def test_any_split_opens_the_whole_model(tmp_path):
    tensors = {name: (np.full(4, at, "float32"), None) for at, name in enumerate("abc")}
    write(tmp_path / "m.gguf", tensors, split_max_tensors=2, small_first_shard=True)
    splits = sorted(tmp_path.iterdir())
    assert len(splits) == 3
    for path in tmp_path, *splits:
        assert {name: x.tolist()[0] for name, x in tn.load(path).items()} == {
            "a": 0,
            "b": 1,
            "c": 2,
        }
    splits[2].write_bytes(splits[1].read_bytes())
    with pytest.raises(ValueError, match="is not split 3"):
        tn.open(tmp_path)
    splits[0].unlink()
    with pytest.raises(ValueError, match=f"{splits[0].name}.* is missing"):
        tn.open(tmp_path)
    with pytest.raises(ValueError, match="unless its name ends"):
        tn.open(splits[1].rename(tmp_path / "renamed.gguf"))


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    whole = write(tmp_path / "a.gguf", {"w": (np.ones(8, "float32"), None)}).read_bytes()
    for size in range(len(whole)):
        (tmp_path / "a.gguf").write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"a\.gguf: .*is the download complete"):
            tn.open(tmp_path / "a.gguf")


KEY = struct.pack("<Qc", 1, b"k")


@pytest.mark.parametrize(
    ("version", "counts", "rest", "cause"),
    [
        (3, (1 << 60, 0), b"", "claims 1152921504606846976 tensors"),
        (3, (0, 1 << 40), b"", "keys of metadata"),
        (3, (0, 1), KEY + struct.pack("<IIQ", 9, 8, 1 << 32), "items in an array"),
        (3, (0, 1), KEY + struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 99, "nested"),
        (3, (0, 2), (KEY + struct.pack("<IB", 0, 0)) * 2, 'the name "k" twice'),
        (3, (1, 0), KEY + struct.pack("<IQIQ", 1, 32, 99, 0), "unknown type 99"),
        (3, (1, 0), KEY + struct.pack("<IQIQ", 1, 33, 2, 0), "blocks of 32"),
        (3, (1, 0), KEY + struct.pack("<IQQIQ", 2, 1 << 40, 1 << 40, 0, 0), "overflows"),
        (1, (0, 0), b"", "version 1"),
        (3 << 24, (0, 0), b"", "big-endian"),
    ],
)
def test_a_bad_header_names_its_fault(tmp_path, version, counts, rest, cause):
    (tmp_path / "a").write_bytes(b"GGUF" + struct.pack("<IQQ", version, *counts) + rest + bytes(99))
    with pytest.raises(ValueError, match=cause):
        tn.open(tmp_path / "a")
