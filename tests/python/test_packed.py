"""Weights that stay packed, and are decoded when they are asked for."""

import json
import pickle

import numpy as np
import pytest
import tonnage as tn
from schemes import SCHEMES, make, same
from support import host
from test_gguf import Type, blocks, numbers, write
from test_gguf import same as same_or_nan


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_packed_weight_decodes_to_the_bits_of_a_decoded_load(tmp_path, scheme, device):
    weight = make(scheme)
    loaded = tn.load(weight.save(tmp_path, shard_bytes=1), device, dequantize="on_use")
    packed, expected = loaded[weight.name], weight.expected
    assert loaded.keys() == {weight.name, "model.norm.weight"}
    assert (type(packed), type(loaded["model.norm.weight"])) == (tn.Packed, tn.Array)
    assert (packed.shape, packed.dtype, packed.device) == (expected.shape, "bfloat16", device)
    stored = sum(x.nbytes for x in weight.tensors.values())
    assert 0.8 * stored < packed.nbytes <= 1.05 * stored
    assert same(tn.dequantize(packed), expected.astype("bfloat16"))
    for dtype in "float16", "float32", "float64":
        assert same(tn.dequantize(packed, dtype=dtype), expected.astype(dtype))
    rows = [len(expected) - 1, 0, 1, 1]
    assert same(tn.dequantize(packed, dtype="float32", rows=rows), expected[rows])
    turned = np.full(expected.shape[::-1], np.nan, "float32")
    assert tn.dequantize(packed, out=(out := turned.T)) is out and same(out, expected)


@pytest.mark.parametrize("scheme", ["gptq", "nvfp4-experts", "nf4"])
def test_it_goes_packed_from_any_device_to_any_other(tmp_path, scheme, device, other_device):
    weight = make(scheme)
    packed = tn.load(weight.save(tmp_path), device, "float32", dequantize="on_use")[weight.name]
    assert packed.to(other_device).device == other_device
    for decoded in tn.dequantize(packed, other_device), tn.dequantize(packed.to(other_device)):
        assert decoded.device == other_device and same(decoded, weight.expected)
    assert same(tn.dequantize(packed, other_device, rows=[1, 0]), weight.expected[[1, 0]])


@pytest.mark.parametrize(
    ("scheme", "encoding"),
    [
        *((name, name) for name in ("int8", "int4", "mxfp4", "nvfp4", "nf4")),
        *[("fp8-block", "fp8"), ("awq", "int4"), ("gptq8", "int8"), ("nvfp4-comfy", "nvfp4")],
    ],
)
def test_it_names_its_encoding(tmp_path, scheme, encoding):
    weight = make(scheme)
    packed = tn.load(weight.save(tmp_path), dequantize="on_use")[weight.name]
    assert packed.encoding == encoding and encoding in repr(packed)


def test_ggufs_blocks_stay_as_they_are_stored(tmp_path, device):
    data, kind = blocks(Type.Q4_K)
    path, expected = write(tmp_path / "a.gguf", {"w": (data, kind)}), numbers(data, kind)
    packed = tn.load(path, device, dequantize="on_use")["w"]
    assert (packed.encoding, packed.nbytes, packed.dtype) == ("q4_k", data.nbytes, "float32")
    for weight in packed, tn.load(path, device)["w"]:
        assert same_or_nan(tn.dequantize(weight), expected)
        assert same_or_nan(tn.dequantize(weight, rows=[2, 0]), expected[[2, 0]])


def test_a_weight_of_gpt2_that_bitsandbytes_has_turned_stays_small(tmp_path, device):
    weight = make("nf4", (256, 512))
    config = {"model_type": "gpt2", "quantization_config": weight.config}
    (tmp_path / "config.json").write_text(json.dumps(config))
    tn.save(tmp_path, {f"h.0.mlp.c_fc.{leaf}": x for leaf, x in weight.tensors.items()})
    packed = tn.load(tmp_path, device, dequantize="on_use")["h.0.mlp.c_fc.weight"]
    assert packed.nbytes < 0.6 * weight.expected.size
    assert same(tn.dequantize(packed), weight.expected.T)
    assert same(tn.dequantize(packed, rows=[300]), weight.expected.T[[300]])


def test_every_load_gives_packed_weights(tmp_path, device):
    weight = make("int4")
    folder = weight.save(tmp_path)
    plain, opened = tn.open(folder), tn.open(folder, dequantize="on_use")
    for loaded in (
        plain.load(device, "float16", dequantize="on_use"),
        dict(plain.items(device, "float16", dequantize="on_use")),
        tn.load_async(folder, device, "float16", dequantize="on_use").result(),
        pickle.loads(pickle.dumps(opened)).load(device, "float16", only="*", mmap=device == "cpu"),
    ):
        assert same(tn.dequantize(loaded[weight.name]), weight.expected.astype("float16"))
        assert loaded["model.norm.weight"].dtype == "float16"
    assert opened.tensors == tn.open(folder, dequantize=True).tensors
    for decoded in opened.read(weight.name), opened.load(dequantize=True)[weight.name]:
        assert same(decoded, weight.expected.astype("bfloat16"))


@pytest.mark.parametrize("value", ["on-use", "", None, 1, "True"])
def test_any_other_value_of_dequantize_is_refused(tmp_path, value):
    folder = make("int4").save(tmp_path)
    for call in tn.open, tn.load, tn.load_async, lambda _, **x: tn.open(folder).items(**x):
        with pytest.raises(ValueError, match='False, True or "on_use"'):
            call(folder, dequantize=value)


def test_what_would_take_the_codes_for_numbers_is_refused(tmp_path):
    weight = make("int4")
    loaded = tn.load(weight.save(tmp_path / "in"), dequantize="on_use")
    for call in (
        lambda: tn.save(tmp_path / "out.safetensors", loaded),
        lambda: pickle.dumps(loaded),
        lambda: tn.to(loaded[weight.name], "cpu"),
        lambda: np.asarray(loaded[weight.name]),
    ):
        with pytest.raises(TypeError, match="Packed"):
            call()
    with pytest.raises(ValueError, match="can't take"):
        tn.open(tmp_path / "in").load_into(print, dequantize="on_use")
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("scheme", ["int4", "int4-experts"])
def test_a_wrong_destination_or_row_writes_nothing(tmp_path, scheme, device):
    weight = make(scheme)
    packed = tn.load(weight.save(tmp_path), device, dequantize="on_use")[weight.name]
    out = tn.to(np.zeros((2, *packed.shape[1:]), "float32"), device)
    for options, error in [
        ({}, ValueError),
        ({"rows": [0, packed.shape[0]]}, IndexError),
        ({"rows": [0, -1]}, IndexError),
        ({"rows": [0, 1], "dtype": "float16"}, ValueError),
    ]:
        with pytest.raises(error):
            tn.dequantize(packed, out=out, **options)
    assert not host(out).any()
    with pytest.raises(TypeError, match="float dtype"):
        tn.dequantize(packed, out=np.zeros(packed.shape, "int32"))
    assert tn.dequantize(packed, rows=[]).shape == (0, *packed.shape[1:])
