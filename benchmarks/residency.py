"""Rows 37 to 47: models that stay packed or run under a budget, beside their rivals.

Each part has a process of its own, so a failure costs only its rows. The row "whole" is all of
Qwen3-30B-A3B's shape, whose check needs 70 GB on the GPU. All the inputs take 35 GB.
"""

import argparse
import dataclasses
import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from trial import Trial
from turns import Job, take_turns
from with_torch import DEVICE


class Part(NamedTuple):
    function: str
    """Its module is imported only after the fork, as an import may start CUDA."""
    rows: tuple[str, ...]
    input: str | None
    imports: tuple[str, ...]
    has_rival: bool = True
    first_loads: tuple[int, int] | None = None
    """How many new processes Tonnage gets, and how many the rival."""


FLUX = "diffusers.models.transformers.transformer_flux"
LLAMA = "transformers.models.llama.modeling_llama"
EXPERTS = "transformers.models.qwen3_moe.modeling_qwen3_moe"
DECODER = "diffusers.quantizers.gguf.utils"
PARTS = (
    Part("packed_models.flux", ("37", "39"), "flux_q4_k", (FLUX, DECODER)),
    Part("packed_models.llama", ("38", "39"), "llama_q4_k", (LLAMA, DECODER)),
    Part("packed_models.lora", ("41",), "llama_nf4", (LLAMA, "peft")),
    Part("budgets.llama", ("42", "46"), None, (LLAMA, "accelerate")),
    Part("budgets.experts", ("44",), "experts", (EXPERTS, "accelerate")),
    Part("budgets.experts_q4_k", ("45",), "experts_q4_k", (EXPERTS, "gguf"), has_rival=False),
    Part("budgets.flux", ("47",), None, (FLUX,)),
    Part("model_loads.experts", ("43",), "experts", (EXPERTS, "accelerate"), first_loads=(3, 2)),
    Part("budgets.whole", ("whole",), "whole_q4_k", (EXPERTS, "gguf"), has_rival=False),
    Part("model_loads.llama", ("40",), "llama_q4_k_m", (LLAMA, "gguf"), first_loads=(2, 1)),
)
ROWS = sorted({row for part in PARTS for row in part.rows})


def imported(part: Part) -> Callable[[Trial], None]:
    for name in part.imports:
        importlib.import_module(name)
    importlib.import_module("transformers.utils.logging").disable_progress_bar()
    module, _, name = part.function.partition(".")
    function: Callable[[Trial], None] = getattr(importlib.import_module(module), name)
    return function


def prepare(part: Part, trial: Trial) -> Callable[[], None]:
    function = imported(part)
    ones = torch.ones(8, 8, dtype=torch.bfloat16, device=DEVICE)
    (ones @ ones).sum().item()  # Starts CUDA and cuBLAS.

    def work() -> None:
        with trial.attempt(part.function):
            function(trial)
        sys.exit(trial.failed)

    return work


def write_input(folder: Path, small: bool) -> None:
    importlib.import_module("model_files").write(folder, small)


def trials_of(part: Part, trial: Trial) -> list[Trial]:
    """One for each of the part's processes."""
    if part.first_loads is None:
        return [trial]
    ours, theirs = map(trial.runs, part.first_loads)
    return [
        *[dataclasses.replace(trial, rivals=False)] * ours * trial.ours,
        *[dataclasses.replace(trial, ours=False)] * theirs * trial.rivals,
    ]


def jobs(parts: list[Part], trial: Trial) -> Iterator[Job]:
    for name in dict.fromkeys(part.input for part in parts):
        if name and not (folder := trial.inputs / name).exists():
            yield Job(f"writing {name}", functools.partial(write_input, folder, trial.small))
    for part in parts:
        for each in trials_of(part, trial):
            yield Job(part.function, functools.partial(prepare, part, each))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--rivals", choices=("too", "no", "only"), default="too")
    parser.add_argument("--inputs", type=Path, help="a folder that keeps the inputs, best on tmpfs")
    parser.add_argument("--small", action="store_true", help="tiny models, to test the programs")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each process")
    args = parser.parse_args()

    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for a kernel on the hub.
    ours, rivals = args.rivals != "only", args.rivals != "no"
    with tempfile.TemporaryDirectory() as temporary:
        inputs = (args.inputs or Path(temporary)).absolute() / ("small" if args.small else "full")
        trial = Trial(inputs, args.small, frozenset(args.rows), ours, rivals)
        parts = [x for x in PARTS if trial.wants(*x.rows) and (ours or x.has_rival)]
        if DEVICE == "cpu":  # With no CUDA to start, the processes can share their imports.
            torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
            for part in parts:
                imported(part)
        if failed := take_turns(list(jobs(parts, trial)), args.timeout):
            sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
