"""Models that each quantiser wrote itself, against what it reads back."""

import copy

import pytest
from support import RUNS_ALL
from tiny_models import seeded, torch, transformers

tt = pytest.importorskip("tonnage.torch")
quantization = pytest.importorskip("compressed_tensors.quantization")

DECODED = "FP8_BLOCK W4A16_ASYM W4AFP8 NVFP4 MXFP4 MXFP8"
DECODED += " FP8 FP8_DYNAMIC W8A8 W8A16 W4A16 W4A8 W4A4 NVFP4A16 MXFP4A16 MXFP4XFP8 MXFP8A16"
REFUSED = "W3A16 W2A16 W5A16 W6A8 W7A16"


def llama():
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=64, **sizes)
    return seeded(transformers.LlamaForCausalLM, config)


def gpt2():
    sizes = {"n_embd": 64, "n_layer": 1, "n_head": 2, "bos_token_id": 1, "eos_token_id": 2}
    return seeded(transformers.GPT2LMHeadModel, transformers.GPT2Config(vocab_size=64, **sizes))


def calibrate(module):
    """Gives it random scales that suit its weights. Any serve, as only decoding is tested."""
    for name, parameter in module.named_parameters():
        values = torch.rand(parameter.shape) + 0.5
        if name.endswith("global_scale"):
            parameter.data = 1000 * values
        elif name.endswith("_scale"):
            is_second = hasattr(module, "weight_global_scale")
            is_exponent = module.quantization_scheme.weights.group_size == 32
            values = (20 * values).to(torch.float8_e4m3fn).float() if is_second else values / 64
            parameter.data = values.log2().round().exp2() if is_exponent else values
        elif name == "weight_zero_point" and not module.quantization_scheme.weights.symmetric:
            parameter.data = torch.randint_like(parameter, -8, 8)


def compress(folder, targets):
    """`targets` has those of each preset. Returns the weights that the tool decodes."""
    from compressed_tensors.compressors import ModelCompressor

    model = llama()
    names = model.state_dict().keys()
    torch.manual_seed(0)
    config = quantization.QuantizationConfig(config_groups=targets, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return {name: model.state_dict()[name] for name in names}


def assert_decodes(folder, expected):
    """Some tools decode only to bfloat16, and round twice on the way."""
    decoded = tt.load_file(folder, dtype=torch.float32, dequantize=True)
    assert decoded.keys() == expected.keys()
    for name, weight in expected.items():
        error = 0 if weight.dtype == torch.float32 else 2**-7
        torch.testing.assert_close(decoded[name], weight.float(), rtol=error, atol=0)


@pytest.mark.parametrize("preset", DECODED.split()[: None if RUNS_ALL else 6])
def test_a_preset_of_compressed_tensors_decodes(tmp_path, preset):
    assert_decodes(tmp_path, compress(tmp_path, {preset: ["Linear"]}))


@pytest.mark.parametrize("preset", REFUSED.split()[: None if RUNS_ALL else 1])
def test_a_preset_of_other_bits_is_refused(tmp_path, preset):
    compress(tmp_path, {preset: ["Linear"]})
    with pytest.raises(ValueError, match=f"weights of {preset[1]} bits"):
        tt.load_file(tmp_path, dequantize=True)


def test_several_presets_of_compressed_tensors_decode_in_one_model(tmp_path):
    targets = {
        "W8A16": ["Linear"],
        "W4A16_ASYM": ["re:.*(q|k)_proj$"],
        "NVFP4A16": ["re:.*mlp.*"],
        "FP8_BLOCK": ["model.layers.0.mlp.down_proj"],
    }
    assert_decodes(tmp_path, compress(tmp_path, targets))


@pytest.mark.parametrize("make", [llama, gpt2])
@pytest.mark.parametrize(
    "options",
    [
        {"load_in_8bit": True},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4"},
        {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True},
    ],
)
def test_bitsandbytes_models_decode_to_the_plain_models_shapes(tmp_path, make, options):
    functional = pytest.importorskip("bitsandbytes.functional")
    plain = make()
    plain.save_pretrained(tmp_path / "plain")
    config = transformers.BitsAndBytesConfig(**options)
    model = type(plain).from_pretrained(
        tmp_path / "plain", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(tmp_path / "small")
    expected = {}
    for name, weight in model.named_parameters():
        if hasattr(weight, "SCB"):
            values = functional.int8_vectorwise_dequant(weight.data, weight.SCB)
        elif hasattr(weight, "quant_state"):
            values = functional.dequantize_4bit(weight.data, copy.copy(weight.quant_state))
        else:
            expected[name] = weight.data
            continue
        expected[name] = values.T if make is gpt2 else values
        assert (expected[name] - plain.get_parameter(name)).abs().max() < 0.04
    assert_decodes(tmp_path / "small", expected)
