"""Any of transformers' architectures, built from its default config with the sizes cut down.

Importing it skips the tests if transformers is missing.
"""

import copy
from typing import Any
from unittest import mock

import pytest
from tiny_models import seeded

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from transformers.models.auto import modeling_auto  # noqa: E402

Settings = dict[str, Any]


def each(keys: str, value: Any) -> Settings:
    return dict.fromkeys(keys.split(), value)


FEW_LAYERS: Settings = {
    **each("num_hidden_layers num_layers n_layer n_layers depth", 2),
    **each("encoder_layers decoder_layers num_decoder_layers", 2),
    **each("num_experts num_local_experts n_routed_experts moe_num_experts", 4),
}
# The matrices' sides are whole blocks of fp8-block.
SMALL: Settings = {
    **FEW_LAYERS,
    **each("hidden_size d_model n_embd dim embed_dim out_hidden_size", 128),
    **each("intermediate_size ffn_dim d_ff hidden_dim ffn_hidden_size", 256),
    **each("encoder_ffn_dim decoder_ffn_dim intermediate_size_mlp", 256),
    **each("moe_intermediate_size shared_expert_intermediate_size", 128),
    **each("shared_intermediate_size word_embed_proj_dim projection_dim", 128),
    **each("num_attention_heads num_key_value_heads num_heads n_head n_heads", 2),
    **each("encoder_attention_heads decoder_attention_heads num_kv_heads", 2),
    **each("head_dim d_kv q_lora_rank kv_lora_rank v_head_dim", 64),
    **each("n_group topk_group first_k_dense_replace", 1),
    **each("num_experts_per_tok moe_k", 4),  # No rounding changes the choice.
    "vocab_size": 256,
    "max_position_embeddings": 128,
}

RESNET = {"backbone_config": {"model_type": "resnet", "out_features": ["stage3", "stage4"]}}
VOCABULARY_MAP = {"vocabulary_map": {"<image>": 3, "<|extra_200|>": 4}}
INDEXER = each("indexer_n_heads indexer_head_dim indexer_budget indexer_compress_ratio", 256) | {
    "indexer_kv_heads": 1
}
# What some default configs leave open.
COMPLETIONS: dict[str, Settings] = {
    **each("hunyuan_v1_dense hunyuan_v1_moe hunyuan_vl_text ministral", {"head_dim": 64}),
    **each("autoformer informer time_series_transformer", {"prediction_length": 4}),
    **each("detr conditional_detr dab-detr deformable_detr", RESNET),
    "table-transformer": RESNET,
    "beit": {"out_indices": [1, 2, 3, 4]},
    "chameleon": VOCABULARY_MAP,
    "emu3": VOCABULARY_MAP,
    "esm": {"vocab_size": 33},
    "nemotron": {"num_key_value_heads": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "first_k_dense_replace": 1},
    "hunyuan_vl": {"text_config": {"head_dim": 64}},
    "lfm2_moe": {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2},
    "deepseek_ocr2": {"text_config": {"mlp_layer_types": ["dense"] + ["sparse"] * 31}},
    "diffusion_gemma": {"text_config": each("num_experts top_k_experts moe_intermediate_size", 4)},
    "qwen3_omni_moe": {
        "talker_config": {
            "spatial_merge_size": 2,
            "text_config": {"shared_expert_intermediate_size": 128},
        }
    },
    "qwen4_exp": {"text_config": INDEXER},
    "qwen4_exp_text": INDEXER,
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
        if key in ("per_layer_config", "out_features", "out_indices") and sizes is SMALL:
            del result[key]
        elif isinstance(value, dict) and key.endswith("config"):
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


@mock.patch("huggingface_hub.constants.HF_HUB_OFFLINE", True)  # A default may name a hub model.
def hollow(model_type: str) -> Any:
    """The model on the meta device. Skips the test if its default config can't be built."""
    for sizes in FEW_LAYERS | {"first_k_dense_replace": 1}, {}:
        try:
            with torch.device("meta"):
                return getattr(transformers, CLASSES[model_type])(config_of(model_type, sizes, {}))
        except Exception as error:
            failure = f"{type(error).__name__}: {str(error).strip()[:60]}"
    return pytest.skip(f"{model_type} can't be built from its default config: {failure}")
