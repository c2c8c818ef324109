"""Quantised safetensors, decoded on the way to each device."""

import json

import numpy as np
import pytest
import tonnage as tn
from schemes import MODULE, SCHEMES, make
from support import host

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


def same(array, expected):
    return array.shape == expected.shape and array.tobytes() == expected.tobytes()


@each_scheme
def test_a_weight_is_its_float32_value_rounded_once(tmp_path, scheme, device):
    weight = make(scheme)
    weight.save(tmp_path, shard_bytes=1)  # So the scales lie in another shard.
    loaded = tn.load(tmp_path, device, dequantize=True)
    assert loaded.keys() == {weight.name, "model.norm.weight"}
    assert same(loaded[weight.name], weight.expected.astype("bfloat16"))
    assert loaded["model.norm.weight"].dtype == "float32"
    for dtype in "float16", "float32", "float64":
        loaded = tn.load(tmp_path, device, dtype, dequantize=True)
        assert same(loaded[weight.name], weight.expected.astype(dtype))


@each_scheme
def test_slices_rows_and_strided_destinations_get_their_part(tmp_path, scheme, device):
    weight, rng = make(scheme), np.random.default_rng(1)
    checkpoint = tn.open(weight.save(tmp_path), dequantize=True)
    for _ in range(12):
        axis = int(rng.integers(weight.expected.ndim))
        begin, end = sorted(map(int, rng.integers(0, weight.expected.shape[axis] + 1, 2)))
        expected = weight.expected.take(range(begin, end), axis)
        cut = tn.Slice(axis, begin, end)
        assert same(checkpoint.read(weight.name, device, "float32", slice=cut), expected)
        rows = rng.integers(0, len(expected), 5) if len(expected) else []
        assert same(
            checkpoint.read(weight.name, device, "float32", slice=cut, rows=rows), expected[rows]
        )
        turned = tn.to(np.zeros(expected.shape, "float16", order="F"), device)
        checkpoint.read_into([(weight.name, turned, cut)])
        assert np.array_equal(host(turned.contiguous()), expected.astype("float16"))
    backwards = np.zeros(weight.expected.shape, "float32")[::-1, ::-1]
    checkpoint.read_into({weight.name: backwards})
    assert np.array_equal(backwards, weight.expected)


@pytest.mark.parametrize(
    "scheme", ["fp8-block", "mxfp4", "gptq", "gptq-v2-reordered", "awq", "nf4"]
)
def test_a_weight_of_many_tiles_loads_and_converts(tmp_path, scheme, device):
    weight = make(scheme, (2200, 2100))
    folder = weight.save(tmp_path / "m")
    expected = weight.expected.astype("bfloat16")
    told = []
    job = tn.load_async(folder, device, dequantize=True, progress=lambda *x: told.append(x))
    assert same(job.result()[weight.name], expected)
    assert told[-1] == (expected.nbytes + 12,) * 2
    assert same(dict(tn.open(folder).items(device, dequantize=True))[weight.name], expected)
    tn.open(folder, dequantize=True).save(tmp_path / "out")
    assert same(tn.load(tmp_path / "out")[weight.name], expected)
    config = json.loads((tmp_path / "out/config.json").read_text())
    assert config == {"dtype": "bfloat16", "limit": float("inf")}


def test_only_takes_the_names_of_the_decoded_model(tmp_path):
    weight = make("gptq")
    weight.save(tmp_path)
    assert list(tn.load(tmp_path, only="*mlp.weight", dequantize=True)) == [weight.name]
    assert list(tn.open(tmp_path, only="*.qweight").load(dequantize=True)) == [weight.name]
    assert len(tn.load(tmp_path)) == 5


def test_a_decoded_value_that_overflows_is_an_error(tmp_path, device):
    weight = make("fp8-block")
    weight.tensors["weight_scale_inv"][1, 2] = 1e4
    weight.save(tmp_path)
    with pytest.raises(ValueError, match="overflow float16"):
        tn.load(tmp_path, device, "float16", dequantize=True)


def test_the_source_is_replaced_only_with_force(tmp_path):
    weight = make("int4")
    checkpoint = tn.open(weight.save(tmp_path), dequantize=True)
    with pytest.raises(ValueError, match="drop its quantised weights"):
        checkpoint.save(tmp_path)
    checkpoint.save(tmp_path, force=True)
    assert same(tn.load(tmp_path, dequantize=True)[weight.name], weight.expected.astype("bfloat16"))


def refusal(folder):
    with pytest.raises(ValueError, match=str(folder)) as caught:
        tn.open(folder, dequantize=True)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@each_scheme
@pytest.mark.filterwarnings("ignore:.*would say that the new weights are quantised")
def test_a_part_that_is_missing_or_misshapen_is_named(tmp_path, scheme):
    weight = make(scheme)
    optional = {"input_scale", "g_idx", "weight_g_idx"} | (
        {"weight_zero_point"} if scheme == "int8" else set()
    )
    for leaf in weight.tensors.keys() - optional:
        others = {name: x for name, x in weight.tensors.items() if name != leaf}
        assert "missing" in refusal(weight._replace(tensors=others).save(tmp_path))
        if "scale" in leaf or "zero" in leaf or "absmax" in leaf:
            wrong = others | {leaf: np.ones((3, 7), str(weight.tensors[leaf].dtype))}
            assert f"{MODULE}.{leaf}" in refusal(weight._replace(tensors=wrong).save(tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quant_method": "hqq"}, 'the method "hqq"'),
        ({"bits": 4, "group_size": 64}, "no quant_method"),
        ({"quant_method": "gptq", "bits": 3, "group_size": 32}, "GPTQ of 3 bits"),
        ({"quant_method": "awq", "bits": 4, "version": "gemv"}, '"gemv"'),
        ({"quant_method": "fp8", "weight_block_size": "large"}, "malformed"),
        ({"quant_method": "fp8", "weight_block_size": [1e99, 128.5]}, "no whole number"),
        ({"quant_method": "fp8", "weight_block_size": [64, 128]}, "of the shape [3, 3]"),
        (None, "no config.json declares blocks"),
    ],
)
def test_a_scheme_is_never_guessed(tmp_path, config, cause):
    assert cause in refusal(make("fp8-block")._replace(config=config).save(tmp_path))


def test_a_group_that_has_no_scale_is_refused(tmp_path):
    weight = make("gptq")
    weight.tensors["g_idx"][5] = 9
    assert "names group 9" in refusal(weight.save(tmp_path))


def model(width=256):
    rng = np.random.default_rng(0)
    shapes = {
        "embed_tokens.weight": (128, width),
        "layers.0.up.weight": (384, width),
        "layers.0.up.bias": (384,),
        "layers.0.odd.weight": (100, width),
        "layers.0.mlp.gate.weight": (128, width),
        "layers.0.attn.c_attn.weight": (width, 384),
        "lm_head.weight": (128, width),
    }
    return {name: rng.normal(0, 0.02, shape).astype("bfloat16") for name, shape in shapes.items()}


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
@pytest.mark.parametrize("width", [256, 8448])
def test_quantize_scales_by_the_largest_magnitude(tmp_path, scheme, width, device):
    arrays = model(width)
    arrays["layers.0.up.weight"][:128, :128] = 0
    (tmp_path / "config.json").write_text('{"model_type": "x"}')
    sources = {name: tn.to(np.asfortranarray(x), device) for name, x in arrays.items()}
    tn.save_async(tmp_path, sources, quantize=scheme, budget=1 << 20).result()
    saved = {name: host(x) for name, x in tn.load(tmp_path).items()}
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    ignored = {"embed_tokens", "layers.0.mlp.gate", "layers.0.attn.c_attn", "lm_head"}
    weight = arrays["layers.0.up.weight"].astype("float32")
    if scheme == "fp8-block":
        assert set(config["modules_to_not_convert"]) == ignored | {"layers.0.odd"}
        peaks, stored = (
            abs(weight).reshape(3, 128, -1, 128).max((1, 3)),
            saved["layers.0.up.weight_scale_inv"],
        )
        scales = stored.repeat(128, 0).repeat(128, 1)
    else:
        assert {x for x in config["ignore"] if not x.startswith("re:")} == ignored
        peaks, stored = abs(weight).max(1, keepdims=True), saved["layers.0.up.weight_scale"]
        scales = stored.astype("float32")
    assert same(
        stored, np.maximum(peaks / np.float32(448), np.finfo("float32").tiny).astype(stored.dtype)
    )
    codes = (weight / scales).clip(-448, 448).astype("float8_e4m3fn")
    assert same(saved["layers.0.up.weight"], codes)
    assert all(same(saved[f"{name}.weight"], arrays[f"{name}.weight"]) for name in ignored)
    (tmp_path / "config.json").unlink()  # The file declares the scheme too.
    decoded = tn.load(tmp_path, dequantize=True)
    assert decoded.keys() == arrays.keys()
    assert same(decoded["layers.0.up.weight"], codes.astype("float32") * scales)


def test_quantize_refuses_what_it_would_spoil(tmp_path):
    path, arrays = tmp_path / "a.safetensors", model()
    with pytest.raises(ValueError, match="nothing to quantise"):
        tn.save(path, arrays, quantize="fp8-block", keep="*.up.*")
    with pytest.raises(ValueError, match='not "int4"'):
        tn.save(path, arrays, quantize="int4")
    with pytest.raises(ValueError, match="quantised already"):
        tn.open(make("gptq").save(tmp_path / "q")).save(path, quantize="fp8-channel")
    arrays["layers.0.up.weight"][3, 4] = np.nan
    with pytest.raises(ValueError, match=r"up\.weight.*NaN"):
        tn.save(path, arrays, quantize="fp8-channel")
    assert not path.exists()
    tn.save(path, model())
    with pytest.raises(ValueError, match="replace the source and quantise it"):
        tn.open(path).save(path, quantize="fp8-channel")


def test_parameters_that_are_named_like_scales_stay(tmp_path):
    own = {"layers.0.attn.k_scale": np.ones(64, "float32"), "output_scale": np.ones(8, "float32")}
    tn.save(tmp_path / "a.safetensors", model() | own, quantize="fp8-channel")
    assert tn.open(tmp_path / "a.safetensors", dequantize=True).keys() == (model() | own).keys()


def test_a_config_never_silently_misdescribes_the_weights_beside_it(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tn.save(tmp_path, model())
    for path, variant in (tmp_path, "fp8"), (tmp_path / "model.safetensors", None):
        with pytest.raises(ValueError, match="would not say that the new weights are quantised"):
            tn.save(path, model(), quantize="fp8-block", variant=variant)
    tn.save(tmp_path, model(), quantize="fp8-block")
    tn.save(tmp_path, tn.load(tmp_path))
    with pytest.raises(ValueError, match="would say that the new weights are quantised"):
        tn.open(tmp_path, dequantize=True).save(tmp_path, variant="fp32")
    with pytest.warns(UserWarning, match="would say that the new weights are quantised"):
        tn.save(tmp_path, model())
