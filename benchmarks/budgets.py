"""Models under a budget, beside accelerate and diffusers' group offloading."""

import copy
import functools
import importlib
import statistics
from collections.abc import Callable
from typing import Any

import torch
import transformers
from figures import FROM_PYTHON, UNCOMPRESSED, print_figure
from model_files import GGUF_FILE
from model_steps import ROUNDING, Footprint, Step, flux_steps, passes, print_mib, race, tokens
from offload import dispatch, nbytes
from seeded_models import empty_flux, empty_language_model, llama_config, seeded
from tonnage.torch import offload, to, weights_of
from tonnage.transformers import from_pretrained
from trial import Trial
from with_torch import DEVICE, clock, link_speeds

MIB = 1 << 20
GROUPINGS: dict[str, dict[str, object]] = {
    "diffusers, by leaves": {"offload_type": "leaf_level"},
    "diffusers, by blocks": {"offload_type": "block_level", "num_blocks_per_group": 1},
}


def on_host(resident: Any) -> Any:
    to(model := copy.deepcopy(resident), "cpu")
    return model


def link() -> list[float]:
    """GB/s. The host has no link."""
    return link_speeds(torch.rand(64 << 20, device=DEVICE)) if DEVICE == "cuda" else []


class Traffic:
    """What a model fetches from the call of `start` on."""

    def __init__(self, model: Any) -> None:
        self._usage = weights_of(model).usage
        self.start()

    def start(self) -> None:
        self._before = self._usage()

    def of(self, field: str) -> int:
        return int(getattr(self._usage(), field) - getattr(self._before, field))


def by_accelerate(trial: Trial, work: str, resident: Any, budget: int) -> None:
    if trial.rivals:
        with trial.attempt(f"{work}, by accelerate"):
            dispatch(model := on_host(resident), budget)
            race(work, tokens(resident), {"accelerate": tokens(model)}, 2, tolerance=ROUNDING)


def llama_that_fits(trial: Trial, resident: Any) -> None:
    offload(model := on_host(resident), DEVICE, 2 * nbytes(resident))
    work = "A token of Llama under a budget that it fits"
    race(work, tokens(resident), {FROM_PYTHON: tokens(model)}, trial.runs(31), warm=3)


def set_up_both_ways(trial: Trial, resident: Any, budget: int) -> dict[str, Any]:
    """A set-up of one layer goes first, to bear what a process pays once."""
    offload(on_host(resident.model.layers[0]), DEVICE, nbytes(resident.model.layers[0]) * 3 // 4)
    models, kept = {}, []
    for by in (FROM_PYTHON, UNCOMPRESSED, UNCOMPRESSED, FROM_PYTHON)[: 2 if trial.small else 4]:
        models[by] = on_host(resident)
        kept.append(models[by])  # No set-up reuses another's pinned memory.
        options: Any = {"compress": False} if by == UNCOMPRESSED else {}
        start = clock()
        offload(models[by], DEVICE, budget, **options)
        print_figure("Setting up Llama in 1.5 GiB", by, [clock() - start], "s")
    return models


def print_arrivals(work: str, by: str, size: float, seconds: list[float]) -> None:
    print_figure(f"{work}: plain bytes that arrive", by, [size / x / 1e9 for x in seconds])


def streamed_llama(trial: Trial, work: str, resident: Any, budget: int) -> None:
    models, runs = set_up_both_ways(trial, resident, budget), trial.runs(7)
    traffic = {by: Traffic(model) for by, model in models.items()}
    ways = {by: tokens(model) for by, model in models.items()}
    seconds = race(
        work, tokens(resident), ways, runs, 2, when_warm=[x.start for x in traffic.values()]
    )
    crossed = {by: each.of("fetched_bytes") / runs for by, each in traffic.items()}
    pinned = {by: weights_of(model).usage().pinned_bytes for by, model in models.items()}
    for by in models:
        print_mib(f"{work}: bytes that cross", by, crossed[by])
        print_mib(f"{work}: pinned memory", by, pinned[by])
    print_mib(f"{work}: pinned memory", "Plain bytes", nbytes(resident))
    if speeds := link():
        # Weights that are compressed may also stay on the GPU in greater number. They don't arrive.
        shrinking = nbytes(resident) / pinned[FROM_PYTHON]
        arrived = min(crossed[FROM_PYTHON] * shrinking, crossed[UNCOMPRESSED])
        print_arrivals(work, FROM_PYTHON, arrived, seconds[FROM_PYTHON])
        print_arrivals(work, UNCOMPRESSED, crossed[UNCOMPRESSED], seconds[UNCOMPRESSED])
        print_figure(f"{work}: plain bytes that arrive", "Link", speeds)

    length = 32 if trial.small else 16384
    ways = {by: passes(model, length) for by, model in models.items()}
    race(
        "A pass of 16,384 tokens for Llama in 1.5 GiB",
        passes(resident, length),
        ways,
        trial.runs(3),
    )


def llama(trial: Trial) -> None:
    resident = seeded(empty_language_model(llama_config(trial.small)))
    if trial.wants("42") and trial.ours:
        with trial.attempt("Llama under a budget that it fits"):
            llama_that_fits(trial, resident)
    if trial.wants("46"):
        work, budget = "A token of Llama in 1.5 GiB", (2 if trial.small else 1536) * MIB
        if trial.ours:
            with trial.attempt(work):
                streamed_llama(trial, work, resident, budget)
        by_accelerate(trial, work, resident, budget)


def routed(trial: Trial, work: str, resident: Any, load: Callable[[], Any], runs: int) -> Any:
    """Returns the model that `load` gives. The first tokens fill its cache of experts."""
    start = clock()
    traffic = Traffic(model := load())
    print_figure(f"{work}: set-up", FROM_PYTHON, [clock() - start], "s")
    runs, ways = trial.runs(runs), {FROM_PYTHON: tokens(model)}
    race(work, tokens(resident), ways, runs, trial.runs(12), when_warm=[traffic.start])
    print_mib(f"{work}: bytes that cross", FROM_PYTHON, traffic.of("fetched_bytes") / runs)
    print_mib(f"{work}: weights' peak", FROM_PYTHON, weights_of(model).usage().peak_bytes)
    with trial.attempt(f"{work}: hit rate"):
        hits, misses = traffic.of("expert_hits"), traffic.of("expert_misses")
        print_figure(f"{work}: hits", FROM_PYTHON, [hits / runs], "experts")
        print_figure(f"{work}: misses", FROM_PYTHON, [misses / runs], "experts")
        print_figure(f"{work}: hit rate", FROM_PYTHON, [hits / (hits + misses)], "of the chosen")
    return model


def experts_loader(trial: Trial, name: str, **options: Any) -> Callable[..., Any]:
    cls, folder = transformers.Qwen3MoeForCausalLM, trial.inputs / name
    return functools.partial(from_pretrained, cls, folder, DEVICE, torch.bfloat16, **options)


def long_prompt(trial: Trial, resident: Any, model: Any) -> None:
    work, length = "A prompt of 4,096 tokens for Experts in 3 GiB", 32 if trial.small else 4096
    ways = {FROM_PYTHON: passes(model, length)}
    # A layer whose chosen experts don't all fit is right within rounding.
    race(work, passes(resident, length), ways, trial.runs(3), warm=2, tolerance=0.01)
    if speeds := link():
        print_figure(work, "Link", [nbytes(resident) / statistics.median(speeds) / 1e9], "s")


def experts(trial: Trial) -> None:
    work, budget = "A token of Experts in 3 GiB", (9 if trial.small else 3072) * MIB
    load = experts_loader(trial, "experts")
    resident = load()
    if trial.ours:
        with trial.attempt(work):
            model = routed(trial, work, resident, lambda: load(budget=budget), 31)
            long_prompt(trial, resident, model)
    by_accelerate(trial, work, resident, budget)


def packed_experts(trial: Trial, work: str, name: str, mib: int, runs: int) -> None:
    load = experts_loader(trial, name, gguf_file=GGUF_FILE)
    packed = functools.partial(load, dequantize="on_use", budget=(3 if trial.small else mib) * MIB)
    routed(trial, work, load(dequantize=True), packed, runs)


def experts_q4_k(trial: Trial) -> None:
    packed_experts(trial, "A token of Experts that stay Q4_K in 1.5 GiB", "experts_q4_k", 1536, 31)


def whole(trial: Trial) -> None:
    work = "A token of Qwen3-30B-A3B's shape in Q4_K in 6 GiB"
    packed_experts(trial, work, "whole_q4_k", 6144, 15)


def in_groups(model: Any, **grouping: object) -> None:
    on_gpu = DEVICE == "cuda"
    importlib.import_module("diffusers.hooks").apply_group_offloading(
        model, DEVICE, use_stream=on_gpu, record_stream=on_gpu, non_blocking=on_gpu, **grouping
    )


def offloaded_flux(
    trial: Trial, work: str, by: str, resident: Any, expected: Step, set_up: Callable[[Any], object]
) -> None:
    """The peaks include the activations."""
    model = on_host(resident)
    footprint = Footprint()
    set_up(model)
    step = flux_steps(model, trial.small)
    for number in range(2):  # The first step finds the order in which to fetch.
        step(number)
    print_mib(f"{work}: GPU peak", by, footprint.peak())
    print_mib(f"{work}: GPU memory, by the driver", by, footprint.by_driver())
    race(work, expected, {by: step}, trial.runs(5), 0, 0 if by == FROM_PYTHON else ROUNDING)


def flux(trial: Trial) -> None:
    work, resident = "A step of Flux in 512 MiB", seeded(empty_flux(trial.small))
    (expected := flux_steps(resident, trial.small))(0)
    ways: dict[str, Callable[[Any], object]] = {}
    if trial.ours:
        ways[FROM_PYTHON] = lambda x: offload(x, DEVICE, (5 if trial.small else 512) * MIB)
    if trial.rivals:
        ways |= {by: functools.partial(in_groups, **each) for by, each in GROUPINGS.items()}
    for by, set_up in ways.items():
        with trial.attempt(f"{work}, by {by}"):
            offloaded_flux(trial, work, by, resident, expected, set_up)
