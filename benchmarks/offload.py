"""A forward pass of a model that is kept on the host, beside accelerate's. Takes MiB.

At 1024 MiB the model is a Llama of 3B parameters, and the budget is 1.5 GiB.
"""

import statistics
import sys
from typing import Any

import torch
import transformers
from figures import FROM_PYTHON, print_figure
from first_loads import llama
from programs import has
from tonnage.torch import offload, to
from with_torch import DEVICE, clock, link_speeds

TOKENS = 1024, 16384


def random_llama(mib: int) -> Any:
    shapes = llama(mib)
    vocabulary, width = shapes["model.embed_tokens.weight"]
    layers = sum(name.endswith("up_proj.weight") for name in shapes)
    settings: dict[str, Any] = {
        "vocab_size": vocabulary,
        "hidden_size": width,
        "intermediate_size": 8192,
        "num_hidden_layers": max(layers, 1),
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "max_position_embeddings": max(TOKENS),
        "tie_word_embeddings": True,
    }
    build: Any = transformers.AutoModelForCausalLM.from_config
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return build(transformers.LlamaConfig(**settings), dtype=torch.bfloat16).eval()


def logits(model: Any, ids: torch.Tensor) -> Any:
    with torch.no_grad():
        return model(ids, use_cache=False, logits_to_keep=1).logits


def seconds(model: Any, ids: torch.Tensor, expected: torch.Tensor, runs: int) -> list[float]:
    values = []
    for _ in range(runs):
        start = clock()
        result = logits(model, ids)
        values.append(clock() - start)
        if not torch.equal(result, expected):
            raise RuntimeError("a result was wrong")
    return values


def nbytes(module: torch.nn.Module) -> int:
    return sum(x.nbytes for x in module.parameters())


def dispatch(model: Any, budget: int) -> None:
    """The same budget for accelerate: the embedding, room for one layer, and those that fit."""
    import accelerate

    layers, device = model.model.layers, 0 if DEVICE == "cuda" else "cpu"
    fit = (budget - nbytes(model.lm_head)) // nbytes(layers[0]) - 1
    places: dict[str, Any] = {
        f"model.layers.{n}": device if n < fit else "cpu" for n in range(len(layers))
    }
    others = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"
    accelerate.dispatch_model(model, places | dict.fromkeys(others, device), main_device=device)


def main() -> None:
    mib = int(sys.argv[1])
    model = random_llama(mib)
    budget = max(3 * mib << 19, nbytes(model.lm_head) + nbytes(model.model.layers[0]))
    passes = {}
    for tokens in TOKENS:
        ids = torch.randint(model.config.vocab_size, (1, tokens), device=DEVICE)
        passes[f"Offloaded pass of {tokens:,} tokens"] = ids, logits(model, ids)
    for work, case in passes.items():
        print_figure(work, "Resident", seconds(model, *case, 5), "s")
    to(model, "cpu")
    torch.cuda.empty_cache()

    start = clock()
    with offload(model, DEVICE, budget):
        print_figure("Setting up an offloaded model", FROM_PYTHON, [clock() - start], "s")
        first = seconds(model, *next(iter(passes.values())), 1)
        print_figure(f"First offloaded pass of {TOKENS[0]:,} tokens", FROM_PYTHON, first, "s")
        for work, case in passes.items():
            print_figure(work, FROM_PYTHON, seconds(model, *case, 6)[1:], "s")
    if DEVICE == "cuda":
        link = statistics.median(link_speeds(torch.rand(64 << 20, device="cuda")))
        for work in passes:
            print_figure(work, "Link", [nbytes(model) / link / 1e9], "s")
        if has("accelerate"):
            dispatch(model, budget)
            for work, case in passes.items():
                print_figure(work, "accelerate", seconds(model, *case, 3)[1:], "s")


if __name__ == "__main__":
    main()
