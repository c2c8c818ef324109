"""from_pretrained of Flux to the GPU, beside diffusers' own. Takes MiB; under 1024, Flux is tiny.

Each is the first call in a new process that has started CUDA and imported the model's class. The
imports take far longer than the loads, so all the processes start together, and then take turns.
"""

import functools
import importlib
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from figures import FROM_PYTHON, print_figure
from seeded_models import empty_flux, seeded_weight, shapes_of
from turns import Job, take_turns
from with_torch import DEVICE, clock

WORK = "from_pretrained of Flux"
THEN_TO, DEVICE_MAP, PARALLEL = "diffusers, then to", "diffusers, device_map", "diffusers, parallel"
RUNS = (FROM_PYTHON, DEVICE_MAP, PARALLEL, THEN_TO, FROM_PYTHON, DEVICE_MAP, PARALLEL, FROM_PYTHON)
SHARDS = 4  # For the threads of diffusers' parallel loading.
WEIGHTS = "diffusion_pytorch_model.safetensors"


def imported_loader(by: str) -> Callable[[Path], Any]:
    os.environ["HF_ENABLE_PARALLEL_LOADING"] = "yes" if by == PARALLEL else "no"
    cls = importlib.import_module("diffusers").FluxTransformer2DModel
    importlib.import_module("diffusers.utils.logging").disable_progress_bar()
    if by == FROM_PYTHON:
        ours = importlib.import_module("tonnage.diffusers").from_pretrained
        return lambda folder: ours(cls, folder, DEVICE, torch.bfloat16)
    if by == THEN_TO:
        return lambda folder: cls.from_pretrained(folder, dtype=torch.bfloat16).to(DEVICE)
    return lambda folder: cls.from_pretrained(folder, dtype=torch.bfloat16, device_map=DEVICE)


def write(folder: Path, small: bool) -> None:
    model = empty_flux(small)
    model.save_config(folder)
    shapes = shapes_of(model)
    weights = {name: seeded_weight(name, shapes) for name in shapes}
    shard_bytes = int(sum(x.nbytes for x in weights.values()) / (SHARDS - 0.2))
    save = importlib.import_module("tonnage").save
    save(folder / WEIGHTS, weights, {"format": "pt"}, shard_bytes=shard_bytes)
    for shard in folder.glob("*.safetensors"):  # So that it is in the page cache.
        with shard.open("rb", buffering=0) as file:
            while file.read(16 << 20):
                pass


def measure(folder: Path, small: bool, by: str, load: Callable[[Path], Any]) -> None:
    start = clock()
    model = load(folder)
    seconds = clock() - start
    shapes = shapes_of(empty_flux(small))
    for name in shapes:
        weight = model.get_parameter(name)
        if weight.dtype != torch.bfloat16 or not torch.equal(weight, seeded_weight(name, shapes)):
            raise RuntimeError("a result was wrong")
    print_figure(WORK, by, [seconds], "s")


def prepare(folder: Path, small: bool, by: str) -> Callable[[], None]:
    torch.zeros(1, device=DEVICE).item()
    return functools.partial(measure, folder, small, by, imported_loader(by))


def main() -> None:
    small = int(sys.argv[1]) < 1024
    os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would look for a kernel on the hub.
    with tempfile.TemporaryDirectory() as name:
        folder, runs = Path(name), dict.fromkeys(RUNS) if small else RUNS
        jobs = [Job("writing", functools.partial(write, folder, small))]
        jobs += [Job(by, functools.partial(prepare, folder, small, by)) for by in runs]
        if failed := take_turns(jobs, timeout=300):
            sys.exit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
