"""Models whose weights stay packed, beside diffusers' decoder and bitsandbytes."""

import copy
import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from figures import FROM_PYTHON
from model_files import GGUF_FILE, seeded_blocks, type_of
from model_steps import ROUNDING, Footprint, Step, flux_steps, print_mib, race, seeded_ids, tokens
from seeded_models import empty_flux, empty_language_model, llama_config, seeded_weight, shapes_of
from tonnage.torch import load_model, weights_of
from tonnage.transformers import from_pretrained
from trial import Trial
from with_torch import DEVICE


def loaded(model: Any, path: Path, dequantize: Any) -> Any:
    load_model(model, path, device=DEVICE, dequantize=dequantize)
    return model.requires_grad_(False)


def with_diffusers_decoder(resident: Any) -> Any:
    """A copy whose linear layers hold the file's blocks. An embedding stays decoded."""
    utils = importlib.import_module("diffusers.quantizers.gguf.utils")
    q4_k = importlib.import_module("gguf").GGMLQuantizationType.Q4_K
    model, shapes = copy.deepcopy(resident), shapes_of(resident)
    names = {id(x): name for name, x in model.named_parameters()}
    for path, old in list(model.named_modules()):
        if isinstance(old, torch.nn.Linear):
            name = names[id(old.weight)]
            if type_of(name, shapes[name]) == "Q4_K":
                sizes = old.in_features, old.out_features
                new = utils.GGUFLinear(*sizes, compute_dtype=torch.bfloat16, device="meta")
                blocks = seeded_blocks(name, shapes, "Q4_K")
                new.weight, new.bias = utils.GGUFParameter(blocks, quant_type=q4_k), old.bias
                model.set_submodule(path, new)
    return model


def stay_q4_k(
    trial: Trial,
    work: str,
    path: Path,
    empty: Callable[[], Any],
    steps: Callable[[Any], Step],
    runs: int,
) -> None:
    resident = loaded(empty(), path, True)
    expected = steps(resident)
    if trial.ours:
        with trial.attempt(work):
            expected(0)  # Loads the kernels, which take memory too.
            footprint = Footprint()
            expected(0)
            activations = footprint.peak()
            footprint = Footprint()
            step = steps(model := loaded(empty(), path, "on_use"))
            step(0)
            peak, counted = footprint.peak() - activations, weights_of(model).usage().peak_bytes
            race(work, expected, {FROM_PYTHON: step}, runs, warm=2)
            memory = f"{work}: GPU memory"
            floor = path.stat().st_size + max(x.nbytes for x in resident.parameters())
            print_mib(memory, FROM_PYTHON, peak if DEVICE == "cuda" else counted)
            print_mib(memory, "Tonnage, by its own count", counted)
            print_mib(memory, "Stored bytes and one decoded weight", floor)
    if trial.rivals:
        with trial.attempt(f"{work}, by diffusers"):
            rival = steps(with_diffusers_decoder(resident))
            race(work, expected, {"diffusers": rival}, trial.runs(5), tolerance=ROUNDING)


def flux(trial: Trial) -> None:
    path, empty = trial.inputs / "flux_q4_k" / GGUF_FILE, functools.partial(empty_flux, trial.small)
    steps = functools.partial(flux_steps, small=trial.small)
    stay_q4_k(trial, "A step of Flux that stays Q4_K", path, empty, steps, trial.runs(7))


def llama(trial: Trial) -> None:
    path = trial.inputs / "llama_q4_k" / GGUF_FILE
    empty = functools.partial(empty_language_model, llama_config(trial.small))
    stay_q4_k(trial, "A token of Llama that stays Q4_K", path, empty, tokens, trial.runs(21))


def lora_steps(base: Any, length: int) -> Step:
    """A step gives the gradients of the first layer's adapters, which depend on every weight."""
    peft = importlib.import_module("peft")
    targets = [f"{each}_proj" for each in ("q", "k", "v", "o", "gate", "up", "down")]
    model = peft.get_peft_model(base, peft.LoraConfig(r=16, target_modules=targets)).train()
    adapters = {name: x for name, x in model.named_parameters() if x.requires_grad}
    shapes = {name: x.shape for name, x in adapters.items()}
    for name, adapter in adapters.items():
        adapter.detach().copy_(seeded_weight(name, shapes))
    # With a rate of 0 the work is the same, and every step has the same result.
    optimizer = torch.optim.AdamW(adapters.values(), lr=0, fused=True)
    first = [x for name, x in adapters.items() if ".layers.0." in name]
    ids = seeded_ids(base, length)

    def step(_: int) -> torch.Tensor:
        optimizer.zero_grad()
        model(ids, labels=ids, use_cache=False).loss.backward()
        optimizer.step()
        return torch.cat([x.grad.flatten() for x in first])

    return step


def lora(trial: Trial) -> None:
    work, folder = "A LoRA step on Llama that stays NF4", trial.inputs / "llama_nf4"
    cls: Any = transformers.LlamaForCausalLM
    ours = functools.partial(from_pretrained, cls, folder, DEVICE, torch.bfloat16)
    loaders: dict[str, Callable[[], Any]] = {}
    if trial.ours:
        loaders[FROM_PYTHON] = lambda: ours(dequantize="on_use")
    if trial.rivals:
        loaders["bitsandbytes"] = lambda: cls.from_pretrained(
            folder, device_map=DEVICE, dtype=torch.bfloat16
        )
    length = 8 if trial.small else 2048
    expected = lora_steps(ours(dequantize=True), length)
    for by, load in loaders.items():
        with trial.attempt(f"{work}, by {by}"):
            step = lora_steps(load(), length)
            race(work, expected, {by: step}, trial.runs(5), warm=2, tolerance=ROUNDING)
