"""The models of residency.py, and their weights. A weight's values follow from its name."""

import functools
import importlib
import math
import zlib
from collections.abc import Mapping
from typing import Any

import torch
import transformers
from with_torch import DEVICE

DEVIATION = 0.02


def llama_config(small: bool) -> Any:
    settings: dict[str, Any] = {
        "vocab_size": 512 if small else 128256,
        "hidden_size": 256 if small else 3072,
        "intermediate_size": 512 if small else 8192,
        "num_hidden_layers": 4 if small else 28,
        "num_attention_heads": 2 if small else 24,
        "num_key_value_heads": 1 if small else 8,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": True,
    }
    return transformers.LlamaConfig(**settings)


def experts_config(small: bool, whole: bool = False) -> Any:
    """Qwen3-30B-A3B, or 6 of its layers with a smaller vocabulary."""
    settings: dict[str, Any] = {
        "vocab_size": 512 if small else 151936 if whole else 32000,
        "hidden_size": 256 if small else 2048,
        "moe_intermediate_size": 768,
        "num_hidden_layers": 2 if small else 48 if whole else 6,
        "num_attention_heads": 2 if small else 32,
        "num_key_value_heads": 1 if small else 4,
        "head_dim": 128,
        "num_experts": 4 if small else 128,
        "num_experts_per_tok": 2 if small else 8,
        "norm_topk_prob": True,
    }
    return transformers.Qwen3MoeConfig(**settings)


def empty_language_model(config: Any) -> Any:
    """Its parameters are on `meta`, and its buffers on the device."""
    build: Any = transformers.AutoModelForCausalLM.from_config
    with torch.device("meta"):
        model = build(config, dtype=torch.bfloat16)
    model.model.rotary_emb = type(model.model.rotary_emb)(config).to(DEVICE)
    return model.eval()


def empty_flux(small: bool) -> Any:
    cls = importlib.import_module("diffusers").FluxTransformer2DModel
    with torch.device("meta"):
        model = cls(
            num_layers=1 if small else 5,
            num_single_layers=1 if small else 10,
            num_attention_heads=2 if small else 24,
        )
    return torch.nn.Module.to(model, torch.bfloat16).eval()


def shapes_of(model: torch.nn.Module) -> dict[str, torch.Size]:
    """A tied weight is listed once."""
    return {name: x.shape for name, x in model.named_parameters()}


def deviation_of(name: str, shapes: Mapping[str, torch.Size]) -> float:
    """Each layer of seeded attention draws the tokens' states together, until they choose the same
    experts. An embedding that isn't tied is large enough to keep them apart.
    """
    if name == "model.embed_tokens.weight" and "lm_head.weight" in shapes:
        return 2 * math.sqrt(sum("o_proj" in each for each in shapes))
    return DEVIATION


def generator_of(name: str) -> torch.Generator:
    return torch.Generator(DEVICE).manual_seed(zlib.crc32(name.encode()))


def seeded_weight(name: str, shapes: Mapping[str, torch.Size]) -> torch.Tensor:
    is_norm = len(shapes[name]) == 1 and name.endswith("weight")
    values = torch.empty(shapes[name], dtype=torch.bfloat16, device=DEVICE)
    return values.normal_(float(is_norm), deviation_of(name, shapes), generator=generator_of(name))


def seeded_bytes(name: str, *shape: int) -> torch.Tensor:
    draw = functools.partial(torch.randint, generator=generator_of(name), device=DEVICE)
    return draw(256, shape, dtype=torch.uint8)


def seeded(model: Any) -> Any:
    """Gives a model on `meta` its weights, on the device."""
    shapes = shapes_of(model)
    weights = {name: seeded_weight(name, shapes) for name in shapes}
    model.load_state_dict(weights, strict=False, assign=True)
    if hasattr(model, "tie_weights"):
        model.tie_weights()
    return model.requires_grad_(False)
