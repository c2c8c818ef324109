"""Quantised safetensors, decoded on the way to each device."""

import json

import numpy as np
import pytest
import tonnage as tn
from schemes import MODULE, SCHEMES, compressed, json_bytes, make, same
from support import host

each_scheme = pytest.mark.parametrize("scheme", SCHEMES)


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
    "scheme",
    [
        "fp8-block",
        "fp8-experts",
        "mxfp4",
        "nvfp4-comfy",
        "gptq",
        "gptq-v2-reordered",
        "gptq8",
        "gptq8-v2-reordered",
        "awq",
        "nf4",
    ],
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
    optional = {
        "input_scale",
        "qscale_act",
        "g_idx",
        "weight_g_idx",
        "weight_format",
        "comfy_quant",
    }
    optional |= {"weight_zero_point"} if scheme == "int8" else set()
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
        ({"quant_method": "awq", "bits": 8, "group_size": 32}, "AWQ of 8 bits"),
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


def save_modules(folder, config, weights, more=None, **options):
    """`weights` has a Weight for each module's name."""
    arrays = {f"{m}.{leaf}": x for m, w in weights.items() for leaf, x in w.tensors.items()}
    tn.save(folder / "model.safetensors", arrays | (more or {}), **options)
    if config is not None:
        (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_decodes(path, weights):
    checkpoint = tn.open(path, dequantize=True)
    loaded = checkpoint.load(dtype="float32")
    assert loaded.keys() == {f"{module}.weight" for module in weights}
    assert all(same(loaded[f"{module}.weight"], x.expected) for module, x in weights.items())
    assert not any("quant" in key for key in checkpoint.metadata)


def test_each_module_has_the_group_that_targets_it(tmp_path):
    # 40 columns have two scales in groups of 32, and in groups of 24.
    weights = {"a.0.up": make("int4", (8, 40)), "a.1.up": make("int4", (8, 40), 1)}
    weights |= {"a.0.down": make("int8-zeros"), "head": make("nvfp4")}
    other = weights["a.1.up"]
    scales = other.tensors["weight_scale"].astype("float32")
    codes = np.round(other.expected / scales[:, np.arange(40) // 32])
    weights["a.1.up"] = other._replace(
        config=compressed("int", 4, "group", group_size=24),
        expected=codes * scales[:, np.arange(40) // 24],
    )
    targets = {"a.0.up": r"re:.*\.up$", "a.1.up": "a.1.up", "a.0.down": "Linear", "head": "head"}
    groups = {
        module: x.config["config_groups"]["a"] | {"targets": [targets[module]]}
        for module, x in weights.items()
    }
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    assert_decodes(save_modules(tmp_path, {"quantization_config": config}, weights), weights)
    groups["a.1.up"]["targets"] = groups["a.0.up"]["targets"] = ["Linear"]
    del weights["a.0.down"], groups["a.0.down"]
    save_modules(tmp_path, {"quantization_config": config}, weights, force=True)
    assert "fit two of the config's groups" in refusal(tmp_path)


def test_gptq_gives_each_module_a_width_that_its_config_declares(tmp_path):
    weights = {"a.up": make("gptq"), "a.down": make("gptq8")}

    def save(**fields):
        config = {"quantization_config": weights["a.up"].config | fields}
        return save_modules(tmp_path, config, weights, force=True)

    assert_decodes(save(dynamic={"+:.*down": {"bits": 8}, "-:head": {}}), weights)
    assert_decodes(save(bits=8, dynamic={"+:.*up": {"bits": 4}}), weights)
    assert "has weights of 8 bits by the shapes" in refusal(save())
    assert "has weights of 4 bits by the shapes" in refusal(save(bits=8))
    assert "weights of -8 bits" in refusal(save(dynamic={"+:.*down": {"bits": -8}}))
    weights["a.down"].tensors["qzeros"] = np.zeros((9, 9), "int32")
    assert "2 bits, which Tonnage can't" in refusal(save(dynamic={"+:.*down": {"bits": 2}}))
    weights["a.down"] = make("gptq8", (4, 64))  # Four zero points take a word in either width.
    assert "of 4 and of 8 bits" in refusal(save(dynamic={"+:.*down": {"bits": 8}}))


@pytest.mark.parametrize("scheme", ["gptq", "gptq8", "gptq8-sym-rows"])
def test_gptq_needs_g_idx_only_if_its_groups_are_reordered(tmp_path, scheme):
    weight = make(scheme)
    del weight.tensors["g_idx"]
    assert_decodes(
        save_modules(tmp_path, {"quantization_config": weight.config}, {"a": weight}), {"a": weight}
    )
    if weight.config["group_size"] != -1:
        weight.config["desc_act"] = True
        assert 'g_idx" is missing' in refusal(weight.save(tmp_path / "reordered"))


@pytest.mark.parametrize("scheme", ["gptq", "gptqmodel", "gptq8", "gptqmodel8"])
def test_gptqs_rows_may_start_and_end_within_a_word_of_zero_points(tmp_path, scheme, device):
    weight = make(scheme, (40, 76))
    checkpoint = tn.open(weight.save(tmp_path), dequantize=True)
    for begin in range(9):
        for end in begin + 1, begin + 13, begin + 24:
            part = checkpoint.read(weight.name, device, "float32", slice=(0, begin, end))
            assert same(part, weight.expected[begin:end])


def test_modelopt_names_each_layers_algorithm(tmp_path):
    weights = {"mlp.experts.3.up": make("nvfp4-modelopt"), "attn.q": make("fp8-tensor")}
    layers = {"mlp.experts": {"quant_algo": "W4A16_NVFP4"}, "attn.q": {"quant_algo": "FP8"}}
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    assert_decodes(save_modules(tmp_path, None, weights), weights)
    layers["attn.q"]["quant_algo"] = "W4A8_AWQ"
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    assert "w4a8_awq" in refusal(tmp_path)


def test_mistrals_own_file_goes_by_its_own_config(tmp_path):
    weights = {"layers.0.attention.wq": make("fp8-mistral")}
    save_modules(tmp_path, {"quantization_config": make("fp8-block").config}, weights)
    (tmp_path / "params.json").write_text('{"quantization": {"qformat_weight": "fp8_e4m3"}}')
    path = (tmp_path / "model.safetensors").rename(tmp_path / "consolidated.safetensors")
    assert_decodes(path, weights)


def test_comfyui_may_declare_its_formats_in_the_metadata_or_by_one_tensor(tmp_path):
    weight = make("nvfp4-comfy", (128, 64))
    del weight.tensors["comfy_quant"]
    weights = {"model.diffusion_model.fc": weight}
    assert "neither a config nor a marker" in refusal(save_modules(tmp_path, None, weights))
    layers = json.dumps({"format_version": "1.0", "layers": {"fc": {"format": "nvfp4"}}})
    save_modules(tmp_path, None, weights, metadata={"_quantization_metadata": layers})
    assert_decodes(tmp_path, weights)

    weight = make("fp8-tensor")
    codes, scale = weight.tensors["weight"], weight.tensors["weight_scale"]
    weights = {"fc": weight._replace(tensors={"weight": codes, "scale_weight": scale})}
    save_modules(tmp_path, None, weights, {"scaled_fp8": np.zeros(0, "float8_e4m3fn")})
    assert_decodes(tmp_path, weights)


@pytest.mark.parametrize("scheme", ["nf4", "llm-int8", "gptq", "gptq8", "awq"])
def test_gpt2s_layers_get_their_own_shape_back(tmp_path, scheme):
    weight, module = make(scheme), "transformer.h.0.attn.c_attn"
    for model_type, expected in ("gpt2", weight.expected.T), ("gpt_bigcode", weight.expected):
        config = {"model_type": model_type, "quantization_config": weight.config}
        save_modules(tmp_path, config, {module: weight}, force=True)
        assert_decodes(tmp_path, {module: weight._replace(expected=expected)})
    save_modules(tmp_path, {"quantization_config": weight.config}, {module: weight}, force=True)
    assert "may be stored transposed" in refusal(tmp_path)


@each_scheme
@pytest.mark.parametrize("leaf", ["pre_quant_scale", "weight_rotation", "weight.smooth", "lora_A"])
def test_a_sibling_that_is_not_understood_is_named(tmp_path, scheme, leaf):
    weight = make(scheme, (32, 64))
    if weight.leaf != "weight":
        leaf = f"{weight.leaf}_{leaf}"
    weight.tensors[leaf] = np.full(64, 2, "float32")
    assert f'"{MODULE}.{leaf}" beside it' in refusal(weight.save(tmp_path))


@pytest.mark.parametrize("config", [None, {"quantization_config": {"quant_method": "fp8"}}])
@pytest.mark.parametrize("name", ["a.b.factor", "a.b_scale", "a.b.meta.scale", "scales.a.b.weight"])
def test_scales_under_an_unknown_name_never_leave_raw_codes(tmp_path, config, name):
    arrays = {"a.b.weight": np.ones((4, 4), "float8_e4m3fn"), name: np.ones(1, "float32")}
    cause = refusal(save_modules(tmp_path, config, {}, arrays))
    assert name in cause or "a name that Tonnage doesn't know" in cause


@pytest.mark.parametrize(("name", "dtype"), [("a.w13", "uint8"), ("a.w13_packed", "int32")])
def test_codes_under_an_unknown_name_are_never_left_raw(tmp_path, name, dtype):
    arrays = {name: np.ones((2, 4, 4), dtype), "a.w13_sf": np.ones((2, 4, 1), "float32")}
    config = {"quantization_config": {"quant_method": "fp8"}}
    assert "a.w13_sf" in refusal(save_modules(tmp_path, config, {}, arrays))


def test_another_writers_metadata_excuses_no_sibling(tmp_path):
    weight = make("fp8-block")
    metadata = {"quantization_config": json.dumps(weight.config)}
    more = {"a.smooth_scale": np.full(283, 2, "float32")}
    save_modules(tmp_path, None, {"a": weight}, more, metadata=metadata)
    assert "a.smooth_scale" in refusal(tmp_path)


def test_an_embedding_has_one_scale_whatever_the_blocks(tmp_path):
    weights = {"embedding": make("fp8-tensor")}
    config = {"quantization_config": make("fp8-block").config}
    assert_decodes(save_modules(tmp_path, config, weights), weights)


@pytest.mark.parametrize(("rows", "bias_rows"), [(128, 128), (48, 40), (48, 48)])
def test_nvfp4_that_modelopt_may_have_rearranged_is_refused(tmp_path, rows, bias_rows):
    weight = make("nvfp4-modelopt", (rows, 64))
    config = json.dumps(weight.config | {"producer": {"name": "modelopt"}})
    bias = {"a.bias": np.zeros(bias_rows, "float32")}
    save_modules(tmp_path, None, {"a": weight}, bias, metadata={"quantization_config": config})
    if bias_rows == 48:
        assert same(tn.load(tmp_path, dequantize=True)["a.weight"], weight.expected)
    else:
        assert "swizzled or padded" in refusal(tmp_path)


def test_a_model_that_was_merely_cast_to_fp8_opens_as_it_is(tmp_path):
    arrays = {name: np.ones((4, 4), "float8_e4m3fn") for name in ("a.weight", "a.bias", "a.table")}
    tn.save(tmp_path, arrays)
    assert tn.open(tmp_path, dequantize=True).keys() == arrays.keys()


@pytest.mark.parametrize(
    ("scheme", "fields", "cause"),
    [
        (
            "int4",
            {"transform_config": {"config_groups": {"r": {"type": "hadamard"}}}},
            '"transform_config"',
        ),
        ("int4", {"sparsity_config": {"format": "sparse-24-bitmask"}}, '"sparse-24-bitmask"'),
        ("int4", {"format": "marlin-24"}, '"marlin-24"'),
        ("int4", compressed("int", 4, "group", group_size=32, bias=1), 'the field "bias"'),
        ("gptq", {"rotation": "hadamard"}, '"rotation"'),
        ("gptq", {"adapter": {"name": "lora"}}, '"adapter"'),
        ("gptq", {"pack_dtype": "int16"}, '"int16"'),
        ("gptq", {"checkpoint_format": "marlin"}, '"marlin"'),
        ("awq", {"backend": "llm-awq"}, "llm-awq"),
        ("fp8-block", {"scale_fmt": "ue4m3"}, '"ue4m3"'),
        ("fp8-mistral", {"qformat_weight": "int8"}, '"int8"'),
        ("nvfp4-modelopt", {"config_groups": {"a": {"targets": ["Conv3d"]}}}, "Conv3d"),
    ],
)
def test_a_field_that_changes_the_weights_is_named(tmp_path, scheme, fields, cause):
    weight = make(scheme, (32, 64))
    assert cause in refusal(weight._replace(config=weight.config | fields).save(tmp_path))


@pytest.mark.parametrize(
    ("marker", "cause"),
    [({"format": "svdquant"}, '"svdquant"'), ({"format": "nvfp4", "convrot": True}, '"convrot"')],
)
def test_a_marker_that_is_not_understood_is_named(tmp_path, marker, cause):
    weight = make("nvfp4-comfy", (128, 64))
    weight.tensors["comfy_quant"] = json_bytes(marker)
    assert cause in refusal(weight.save(tmp_path))


@each_scheme
def test_notes_and_the_settings_of_activations_are_no_obstacle(tmp_path, scheme):
    weight = make(scheme, (32, 64))
    notes = {"damp_percent": 0.1, "kv_cache_scheme": {"num_bits": 8}, "activation_scheme": "static"}
    notes["transform_config"] = {"config_groups": {}}
    weight.tensors["input_scale" if weight.leaf == "weight" else "k_scale"] = np.ones(1, "float32")
    weight._replace(config=weight.config and weight.config | notes).save(tmp_path)
    loaded = tn.load(tmp_path, dtype="float32", dequantize=True)
    assert loaded.keys() == {weight.name, "model.norm.weight"}
    assert same(loaded[weight.name], weight.expected)
