"""Any of transformers' architectures, built from its default config with the sizes cut down.

Importing it skips the tests if transformers is missing.
"""

import copy
from typing import Any

import pytest
from tiny_models import seeded

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from transformers.models.auto import modeling_auto  # noqa: E402

Settings = dict[str, Any]

FEW_LAYERS: Settings = {
    **dict.fromkeys("num_hidden_layers num_layers n_layer n_layers depth".split(), 2),
    **dict.fromkeys("encoder_layers decoder_layers num_decoder_layers".split(), 2),
    **dict.fromkeys("num_experts num_local_experts n_routed_experts moe_num_experts".split(), 4),
}
# The matrices' sides are whole blocks of fp8-block.
SMALL: Settings = {
    **FEW_LAYERS,
    **dict.fromkeys("hidden_size d_model n_embd dim embed_dim out_hidden_size".split(), 128),
    **dict.fromkeys("intermediate_size ffn_dim d_ff hidden_dim ffn_hidden_size".split(), 256),
    **dict.fromkeys("encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp".split(), 256),
    **dict.fromkeys("moe_intermediate_size shared_expert_intermediate_size".split(), 128),
    **dict.fromkeys("shared_intermediate_size word_embed_proj_dim projection_dim".split(), 128),
    **dict.fromkeys("num_attention_heads num_key_value_heads num_heads n_head n_heads".split(), 2),
    **dict.fromkeys("encoder_attention_heads decoder_attention_heads num_kv_heads".split(), 2),
    **dict.fromkeys("head_dim d_kv q_lora_rank kv_lora_rank v_head_dim".split(), 64),
    **dict.fromkeys("n_group topk_group first_k_dense_replace".split(), 1),
    **dict.fromkeys("num_experts_per_tok moe_k".split(), 4),  # No rounding changes the choice.
    "vocab_size": 256,
    "max_position_embeddings": 128,
}

HEADS = "hunyuan_v1_dense hunyuan_v1_moe ministral"
RESNET = {"backbone_config": {"model_type": "resnet", "out_features": ["stage3", "stage4"]}}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}}
# What some default configs leave open.
COMPLETIONS: dict[str, Settings] = {
    **{name: {"head_dim": 64} for name in HEADS.split()},
    **dict.fromkeys("detr conditional_detr dab-detr deformable_detr".split(), RESNET),
    "table-transformer": RESNET,
    "beit": {"out_indices": [1, 2, 3, 4]},
    "chameleon": VOCABULARY_MAP,
    "emu3": VOCABULARY_MAP,
    "esm": {"vocab_size": 33},
    "nemotron": {"num_key_value_heads": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "hunyuan_vl": {"text_config": {"head_dim": 64}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "aya_vision": {"vision_config": {"model_type": "siglip_vision_model"}},
}


def model_classes() -> dict[str, str]:
    """For each model type, the name of its class that has the most parts."""
    tasks = "MULTIMODAL_LM IMAGE_TEXT_TO_TEXT SEQ_TO_SEQ_CAUSAL_LM SPEECH_SEQ_2_SEQ MASKED_LM"
    tasks += " CAUSAL_LM OBJECT_DETECTION IMAGE_CLASSIFICATION"
    tables = [f"MODEL_FOR_{task}_MAPPING_NAMES" for task in tasks.split()] + ["MODEL_MAPPING_NAMES"]
    tables += [name for name in vars(modeling_auto) if name.endswith("_MAPPING_NAMES")]
    classes: dict[str, str] = {}
    for table in (x for x in tables if x.startswith("MODEL_")):
        for model_type, names in getattr(modeling_auto, table, {}).items():
            classes.setdefault(model_type, names if isinstance(names, str) else names[0])
    return classes


CLASSES = model_classes()


def cut_down(settings: Settings, sizes: Settings) -> Settings:
    layers = settings.get("num_hidden_layers", settings.get("num_layers"))
    result = dict(settings)
    for key, value in settings.items():
        if isinstance(value, dict) and key.endswith("config"):
            result[key] = cut_down(value, sizes)
        elif type(value) is int and key in sizes:
            result[key] = min(value, sizes[key])
        elif isinstance(value, list) and key.endswith("_types") and len(value) == layers:
            result[key] = [value[0], value[-1]][:layers]
        elif type(value) is int and "token_i" in key and value >= sizes.get("vocab_size", 1 << 30):
            result[key] = 3 + value % 13
    return result


def merged(settings: Settings, changes: Settings) -> Settings:
    return settings | {
        key: merged(settings[key], value) if isinstance(settings.get(key), dict) else value
        for key, value in changes.items()
    }


def config_of(model_type: str, sizes: Settings, changes: Settings) -> Any:
    default = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(COMPLETIONS.get(model_type, {}))
    )
    if not sizes:
        return default
    return type(default).from_dict(merged(cut_down(default.to_dict(), sizes), changes))


def tiny(model_type: str, **changes: Any) -> Any:
    """In bfloat16, on the host, and the same at every call."""
    cls = getattr(transformers, CLASSES[model_type])
    return seeded(cls, config_of(model_type, SMALL, changes)).bfloat16()


def hollow(model_type: str) -> Any:
    """The model on the meta device. Skips the test if its default config can't be built."""
    for sizes in FEW_LAYERS | {"first_k_dense_replace": 1}, {}:
        try:
            with torch.device("meta"):
                return getattr(transformers, CLASSES[model_type])(config_of(model_type, sizes, {}))
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error).strip()[:60]}"
    return pytest.skip(f"{model_type} can't be built from its default config: {failure}")
