"""Tiny GGUF files with random weights, for the architectures that transformers reads."""

import re

import numpy as np
import pytest
from test_gguf import finish
from tiny_models import torch, transformers

gguf = pytest.importorskip("gguf")
from transformers import modeling_gguf_pytorch_utils as their_rules  # noqa: E402
from transformers.integrations.gguf import GGUF_CONFIG_ARCHS  # noqa: E402

Type = gguf.GGMLQuantizationType
SIZES = {
    "context_length": 64,
    "block_count": 2,
    "embedding_length": 64,
    "feed_forward_length": 128,
    "rope.dimension_count": 32,
    "rope.freq_base": 5000.0,
    "attention.head_count": 2,
    "attention.head_count_kv": 1,
    "attention.key_length": 32,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.layer_norm_epsilon": 1e-5,
}
EXPERTS = {"expert_count": 3, "expert_used_count": 2, "expert_feed_forward_length": 32}
STATES = {
    "ssm.conv_kernel": 4,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 4,
    "ssm.inner_size": 128,
}
QWEN35 = STATES | {
    "ssm.group_count": 2,
    "full_attention_interval": 2,
    "rope.dimension_sections": [6, 5, 5, 0],
}
PLAIN = "llama qwen2 qwen3 phi3 falcon bloom stablelm gpt2 starcoder2 nemotron gemma2 gemma3"
# Each architecture, and its metadata besides SIZES.
METADATA = {
    **{name: {} for name in PLAIN.split()},
    "t5": {"attention.head_count_kv": 2, "decoder_start_token_id": 0},
    "mamba": STATES,
    "qwen2moe": EXPERTS,
    "qwen3moe": EXPERTS,
    "minimax-m2": EXPERTS,
    "lfm2": {"attention.head_count_kv": [0, 1], "shortconv.l_cache": 3},
    "qwen35": QWEN35,
    "qwen35moe": QWEN35 | EXPERTS | {"expert_shared_feed_forward_length": 32},
}
if "qwen35moe" not in GGUF_CONFIG_ARCHS:
    del METADATA["qwen35moe"]
# The sizes that transformers doesn't take from the file, and whose defaults are large.
OPTIONS = {
    "qwen2moe": {"moe_intermediate_size": 32, "shared_expert_intermediate_size": 32},
    "qwen3moe": {"moe_intermediate_size": 32},
}
# The names that the package gguf doesn't derive.
OTHER_NAMES = {
    "linear_attn.A_log": ["ssm_a"],
    "linear_attn.dt_bias": ["ssm_dt.bias"],
    "post_attention_layernorm.weight": ["post_attention_norm.weight"],
    "mlp.experts.gate_up_proj": ["ffn_gate_exps.weight", "ffn_up_exps.weight"],
    "mlp.experts.down_proj": ["ffn_down_exps.weight"],
}


def class_of(architecture):
    is_t5 = architecture == "t5"
    return transformers.AutoModelForSeq2SeqLM if is_t5 else transformers.AutoModelForCausalLM


def _write(path, architecture, tensors, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    for key, value in (SIZES | METADATA[architecture]).items():
        add = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
        add[type(value)](f"{architecture}.{key}", value)
    writer.add_token_list([f"t{number}" for number in range(96)])
    writer.add_token_merges(["t 1"])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(2)
    writer.add_pad_token_id(0)
    finish(writer, tensors)


def _stored_names(model, architecture):
    """The model's name for each of the file's."""
    is_qwen35 = architecture.startswith("qwen35")
    processor = their_rules.TENSOR_PROCESSORS.get(architecture, their_rules.TensorProcessor)()
    names = their_rules.get_gguf_hf_weights_map(
        model, processor, architecture if is_qwen35 else None
    )
    for name in model.state_dict():
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
        if layer and layer[2] in OTHER_NAMES and (is_qwen35 or "experts" in name):
            names = {stored: x for stored, x in names.items() if x != name}
            names |= {f"blk.{layer[1]}.{stored}": name for stored in OTHER_NAMES[layer[2]]}
    return {stored: x for stored, x in names.items() if x not in model.all_tied_weights_keys}


def _stored_shape(architecture, name, shape):
    if re.search("ffn_(gate|up)_exps", name):
        return shape[0], shape[1] // 2, shape[2]
    if architecture == "gpt2" and name.startswith("blk"):
        return shape[::-1]
    return tuple(length for length in shape if length > 1)


def write(folder, architecture, *, is_tied=False, **options):
    """Writes model.gguf, with matrices in Q8_0 and some in other types."""
    path, rng = folder / "model.gguf", np.random.default_rng(0)
    hints = ["blk.0.ffn_norm.weight"] + ([] if is_tied else ["output.weight"])
    _write(path, architecture, dict.fromkeys(hints, (np.ones(1, "float32"), Type.F32)))
    sizes = OPTIONS.get(architecture, {})
    config = transformers.AutoConfig.from_pretrained(folder, gguf_file=path.name, **sizes)
    with torch.device("meta"):
        model = class_of(architecture).from_config(config)
    state, tensors = model.state_dict(), {}
    for stored, name in _stored_names(model, architecture).items():
        shape = _stored_shape(architecture, stored, state[name].shape)
        values = rng.normal("norm.weight" in stored, 0.1, shape).astype("float32")
        values = -np.exp(values) if stored.endswith("ssm_a") else values
        kind = Type.Q8_0 if len(shape) > 1 and shape[-1] % 32 == 0 else Type.F32
        if kind == Type.Q8_0 and "attn_v" in stored:
            kind = Type.F16
        elif kind == Type.Q8_0 and architecture not in GGUF_CONFIG_ARCHS and "_up" in stored:
            kind = Type.Q4_1
        tensors[stored] = gguf.quantize(values, kind), kind
    path.unlink()
    _write(path, architecture, tensors, **options)
    return {"gguf_file": path.name, **sizes}
