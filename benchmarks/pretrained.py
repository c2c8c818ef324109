"""from_pretrained of a model to the GPU, beside transformers' own. Takes MiB.

Each is the first call in a new process that has started CUDA and imported the model's class. The
imports take far longer than the loads, so all the processes start together, and then take turns.
"""

import functools
import importlib
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from figures import FROM_PYTHON, print_figure
from first_loads import Model, in_new_process, llama
from turns import Job, take_turns

WORK, RIVAL = "from_pretrained of a model", "transformers"
RUNS = (FROM_PYTHON, RIVAL) * 3
HEAD_WIDTH = 128


def config_of(shapes: dict[str, tuple[int, ...]]) -> dict[str, object]:
    vocabulary, width = shapes["model.embed_tokens.weight"]
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": shapes["model.layers.0.mlp.up_proj.weight"][0],
        "num_hidden_layers": sum(name.endswith("up_proj.weight") for name in shapes),
        "num_attention_heads": width // HEAD_WIDTH,
        "num_key_value_heads": shapes["model.layers.0.self_attn.k_proj.weight"][0] // HEAD_WIDTH,
        "tie_word_embeddings": True,
    }


def imported_loader(by: str) -> Callable[[Path], Any]:
    cls = importlib.import_module("transformers").LlamaForCausalLM
    importlib.import_module("transformers.utils.logging").disable_progress_bar()
    if by == RIVAL:
        return functools.partial(cls.from_pretrained, device_map="cuda")
    return functools.partial(importlib.import_module("tonnage.transformers").from_pretrained, cls)


def seconds_of(model: Model, load: Callable[[Path], Any]) -> float:
    start = time.perf_counter()
    loaded = load(model.folder)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - start
    model.check(loaded.state_dict())
    if loaded.lm_head.weight is not loaded.model.embed_tokens.weight:
        raise RuntimeError("a result was wrong")
    return seconds


def prepare(model: Model, by: str) -> Callable[[], None]:
    torch.zeros(1, device="cuda").item()
    load = imported_loader(by)
    return lambda: print_figure(WORK, by, [seconds_of(model, load)], "s")


def main() -> None:
    shapes = llama(max(int(sys.argv[1]), 64))  # A model needs a layer.
    shapes["model.norm.weight"] = shapes["model.embed_tokens.weight"][1:]
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder), shapes)
        in_new_process(model.write)
        (model.folder / "config.json").write_text(json.dumps(config_of(shapes)))
        model.set_cached(True)
        jobs = [Job(by, functools.partial(prepare, model, by)) for by in RUNS]
        if failed := take_turns(jobs, timeout=300):
            sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
