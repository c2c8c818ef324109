"""Writes the inputs of residency.py, each in a folder of its own.

Quantised weights are random codes, under scales that give them the plain weights' deviation.
"""

import functools
import importlib
import json
import math
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tonnage as tn
import torch
from seeded_models import (
    DEVIATION,
    deviation_of,
    empty_flux,
    empty_language_model,
    experts_config,
    llama_config,
    seeded_bytes,
    seeded_weight,
    shapes_of,
)
from with_torch import DEVICE

GGUF_FILE = "model.gguf"
BLOCK = 256
Shapes = Mapping[str, torch.Size]


class BlockType(NamedTuple):
    nbytes: int
    scales_offset: int
    scales: tuple[float, ...]
    """They give random codes a mean of 0 and a deviation of 1."""


BLOCK_TYPES = {
    "Q4_K": BlockType(144, 0, (1 / 258, 7.5 / 258)),
    "Q6_K": BlockType(210, 208, (1 / 1366,)),
}


def type_of(name: str, shape: torch.Size) -> str:
    """Like llama.cpp, this leaves norms and routers plain."""
    is_plain = len(shape) == 1 or shape[-1] % BLOCK or name.endswith("mlp.gate.weight")
    return "F32" if is_plain else "Q4_K"


def type_in_q4_k_m(name: str, shape: torch.Size, layers: int) -> str:
    """llama.cpp's mix, for a model whose embedding is tied."""
    if "v_proj" in name or "down_proj" in name:
        layer, first = int(name.split(".")[2]), layers // 8
        if layer < first or layer >= 7 * layers // 8 or (layer - first) % 3 == 2:
            return "Q6_K"
    return "Q6_K" if "embed_tokens" in name else type_of(name, shape)


def seeded_blocks(name: str, shapes: Shapes, kind: str) -> torch.Tensor:
    """The stored bytes, with a row for each row of the weight."""
    *rows, columns = shapes[name]
    nbytes, offset, scales = BLOCK_TYPES[kind]
    blocks = seeded_bytes(name, *rows, columns // BLOCK, nbytes)
    halves = (torch.tensor(scales) * deviation_of(name, shapes)).half().view(torch.uint8)
    blocks[..., offset : offset + len(halves)] = halves.to(DEVICE)
    return blocks.flatten(-2)


def write_gguf(
    folder: Path,
    shapes: Shapes,
    architecture: str = "plain",
    settings: Mapping[str, float] | None = None,
    rename: Callable[[str], str] = str,
    choose_type: Callable[[str, torch.Size], str] = type_of,
) -> None:
    """gguf writes the header, and Tonnage's threads fill the rest through a mapping."""
    gguf = importlib.import_module("gguf")
    writer = gguf.GGUFWriter(path := folder / GGUF_FILE, architecture)
    writer.add_name("seeded")
    for key, value in (settings or {}).items():
        add = writer.add_uint32 if isinstance(value, int) else writer.add_float32
        add(f"{architecture}.{key}", value)
    pad = functools.partial(writer.ggml_pad, n=writer.data_alignment)
    places, size = {}, 0
    for name, shape in shapes.items():
        kind = gguf.GGMLQuantizationType[choose_type(name, shape)]
        numbers, block_bytes = gguf.GGML_QUANT_SIZES[kind]
        nbytes = math.prod(shape) // numbers * block_bytes
        writer.add_tensor_info(rename(name), shape, np.dtype(np.float32), nbytes, kind)
        places[name] = kind.name, slice(size, size + nbytes)
        size += pad(nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    data = np.memmap(path, np.uint8, "r+", pad(path.stat().st_size), size)
    for name, (kind, place) in places.items():
        if kind in BLOCK_TYPES:
            stored = seeded_blocks(name, shapes, kind)
        else:
            stored = seeded_weight(name, shapes).float().view(torch.uint8)
        tn.copy(np.asarray(data[place]), stored.flatten())


def write_as_llama_cpp(
    folder: Path, config: Any, architecture: str, settings: Mapping[str, float], **options: Any
) -> None:
    """The file has llama.cpp's names, and no vocabulary."""
    gguf = importlib.import_module("gguf")
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    shapes: dict[str, torch.Size] = {}
    for name, shape in shapes_of(empty_language_model(config)).items():
        if name.endswith("gate_up_proj"):
            half = torch.Size((shape[0], shape[1] // 2, shape[2]))
            shapes |= {name.replace("gate_up", part): half for part in ("gate", "up")}
        else:
            shapes[name] = shape
    common = {
        "vocab_size": config.vocab_size,
        "context_length": config.max_position_embeddings,
        "block_count": config.num_hidden_layers,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": config.head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.dimension_count": config.head_dim,
        "rope.freq_base": 1e6,
    }

    def rename(name: str) -> str:
        return f"{names.get_name(name.removesuffix('.weight'))}.weight"

    write_gguf(folder, shapes, architecture, common | dict(settings), rename, **options)


def flux_q4_k(folder: Path, small: bool) -> None:
    write_gguf(folder, shapes_of(empty_flux(small)))


def llama_q4_k(folder: Path, small: bool) -> None:
    write_gguf(folder, shapes_of(empty_language_model(llama_config(small))))


def llama_q4_k_m(folder: Path, small: bool) -> None:
    config = llama_config(small)
    mix = functools.partial(type_in_q4_k_m, layers=config.num_hidden_layers)
    write_as_llama_cpp(folder, config, "llama", {}, choose_type=mix)


def experts_q4_k(folder: Path, small: bool, whole: bool = False) -> None:
    config = experts_config(small, whole)
    settings = {
        "expert_count": config.num_experts,
        "expert_used_count": config.num_experts_per_tok,
        "expert_feed_forward_length": config.moe_intermediate_size,
    }
    write_as_llama_cpp(folder, config, "qwen3moe", settings)


def whole_q4_k(folder: Path, small: bool) -> None:
    experts_q4_k(folder, small, whole=True)


def write_pretrained(folder: Path, config: Any, tensors: Mapping[str, torch.Tensor]) -> None:
    config.dtype = torch.bfloat16
    config.save_pretrained(folder)
    tn.save(folder, tensors, shard_bytes=2 << 30)


def experts(folder: Path, small: bool) -> None:
    """Each expert has tensors of its own, as on the hub."""
    config, tensors = experts_config(small), {}
    for name in (shapes := shapes_of(empty_language_model(config))):
        weight, (module, _, leaf) = seeded_weight(name, shapes), name.rpartition(".")
        if not module.endswith("experts"):
            tensors[name] = weight
            continue
        parts = leaf.removesuffix("_proj").split("_")
        for number, expert in enumerate(weight):
            for part, values in zip(parts, expert.chunk(len(parts)), strict=True):
                tensors[f"{module}.{number}.{part}_proj.weight"] = values
    write_pretrained(folder, config, tensors)


def nf4_levels() -> torch.Tensor:
    """QLoRA's rule: quantiles of the normal distribution, scaled to end at 1."""
    quantile = torch.distributions.Normal(0, 1).icdf
    above, below = (quantile(torch.linspace(0.9677083, 0.5, n)[:-1]) for n in (9, 8))
    return torch.cat([-below, torch.zeros(1), above.flip(0)]) / above[0]


def llama_nf4(folder: Path, small: bool) -> None:
    """The scales aren't nested, which is bitsandbytes' faster form."""
    config, tensors, levels = llama_config(small), {}, nf4_levels()
    for name, shape in (shapes := shapes_of(empty_language_model(config))).items():
        if "_proj" not in name:
            tensors[name] = seeded_weight(name, shapes)
            continue
        state = {"quant_type": "nf4", "blocksize": 64, "dtype": "bfloat16", "shape": shape}
        codes = seeded_bytes(name, shape.numel() // 2, 1)
        # The levels' mean isn't 0, so half of the blocks get the opposite sign.
        signs = seeded_bytes(f"{name}.absmax", shape.numel() // 64) % 2 * 2.0 - 1
        tensors |= {
            name: codes,
            f"{name}.absmax": signs * DEVIATION / levels.std().item(),
            f"{name}.quant_map": levels.clone(),
            f"{name}.quant_state.bitsandbytes__nf4": torch.tensor(
                list(json.dumps(state).encode()), dtype=torch.uint8
            ),
        }
    config.quantization_config = {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_compute_dtype": "bfloat16",
    }
    write_pretrained(folder, config, tensors)


WRITERS: dict[str, Callable[[Path, bool], None]] = {
    each.__name__: each
    for each in (flux_q4_k, llama_q4_k, llama_q4_k_m, llama_nf4, experts, experts_q4_k, whole_q4_k)
}


def write(folder: Path, small: bool) -> None:
    """Writes the input that the folder is named after. The folder appears only when it is whole."""
    draft = folder.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    WRITERS[folder.name](draft, small)
    draft.rename(folder)
