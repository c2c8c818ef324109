"""Sleeps and wakes tensors of 64 MiB, beside torch_memory_saver. Takes their MiB in all.

Each way runs in a new process, and its first sleep and wake count like the later ones.
"""

import functools
import importlib
import importlib.util
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from figures import FROM_PYTHON, link_before, print_figure
from first_loads import in_new_process
from with_torch import link_speeds

Way = tuple[Any, Callable[[], object], Callable[[], object]]
"""A context to allocate in, and the calls that sleep and wake."""


def ours() -> Way:
    region = importlib.import_module("tonnage.torch").region("weights")
    return region, region.sleep, region.wake


def theirs(backend: str) -> Way:
    saver = importlib.import_module("torch_memory_saver").torch_memory_saver
    saver.hook_mode = "torch"
    region = saver.region(enable_cpu_backup=True, cpu_backup_backend=backend)
    return region, saver.pause, saver.resume


def measure(way: Callable[[], Way], mib: int, rounds: int) -> tuple[list[float], ...]:
    def values(seed: int) -> torch.Tensor:
        generator = torch.Generator("cuda").manual_seed(seed)
        return torch.rand(64 << 18, device="cuda", generator=generator)

    region, sleep, wake = way()
    with region:
        tensors = [values(seed) for seed in range(mib // 64)]
    speeds: tuple[list[float], ...] = [], []
    for _ in range(rounds):
        for call, each in zip((sleep, wake), speeds, strict=True):
            torch.cuda.synchronize()
            start = time.perf_counter()
            call()
            torch.cuda.synchronize()
            each.append(sum(x.nbytes for x in tensors) / (time.perf_counter() - start) / 1e9)
    if not all(torch.equal(x, values(seed)) for seed, x in enumerate(tensors)):
        raise RuntimeError("a result was wrong")
    return *speeds, link_speeds(values(0).repeat(4))


def main() -> None:
    mib = max(int(sys.argv[1]) // 64, 1) * 64
    gigabytes = (mib << 20) / 1e9
    ways: dict[str, Callable[[], Way]] = {FROM_PYTHON: ours}
    for backend in ("pinned", "mmap") if importlib.util.find_spec("torch_memory_saver") else ():
        ways[f"torch_memory_saver, {backend}"] = functools.partial(theirs, backend)
    for by, way in ways.items():
        rounds = 3 if by == FROM_PYTHON else 1
        *speeds, link = in_new_process(functools.partial(measure, way, mib, rounds))
        seconds = [gigabytes / down + gigabytes / up for down, up in zip(*speeds, strict=True)]
        print_figure("Sleep and wake", by, seconds, "s")
        for work, values in zip(("Sleep", "Wake"), speeds, strict=True):
            print_figure(work, by, values)
            if by == FROM_PYTHON:
                print_figure(work, link_before(by), link)


if __name__ == "__main__":
    main()
