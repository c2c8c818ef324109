"""What the programs that use PyTorch's tensors share."""

import itertools
import time
from collections.abc import Callable, Mapping
from typing import TypeVar

import figures
import torch

T = TypeVar("T")
# Unlike `is_available`, this doesn't start CUDA, which would keep a forked child from using it.
DEVICE = "cuda" if torch.cuda.device_count() else "cpu"


def random_weights(mib: int) -> torch.Tensor:
    return torch.rand(mib << 18, generator=torch.Generator().manual_seed(0))


def as_layers(weights: torch.Tensor) -> dict[str, torch.Tensor]:
    """With the mix of sizes that cli/synthetic.cpp has."""
    layers: dict[str, torch.Tensor] = {}
    rest = weights.view(-1, 1024)
    sizes = itertools.cycle((1, 3 * 1024, 3, 1024, 1, 1, 4 * 1024, 4, 4 * 1024, 1))
    while len(rest):
        rows = next(sizes)
        layers[str(len(layers))], rest = rest[:rows].clone(), rest[rows:]
    return layers


def equal(got: torch.Tensor, source: torch.Tensor) -> bool:
    return bool(torch.equal(got.to(DEVICE), source.to(DEVICE).to(got.dtype)))


def all_equal(got: Mapping[str, torch.Tensor], layers: Mapping[str, torch.Tensor]) -> bool:
    return all(equal(got[name], layer) for name, layer in layers.items())


def finished(result: T) -> T:
    if DEVICE == "cuda":
        torch.cuda.current_stream().synchronize()
    return result


def speeds(
    nbytes: int,
    work: Callable[[], T],
    is_right: Callable[[T], bool],
    prepare: Callable[[], object] = lambda: None,
    runs: int = 7,
) -> list[float]:
    """As in `figures`, with waits for the current stream."""
    return figures.speeds(
        nbytes, lambda: finished(work()), is_right, lambda: finished(prepare()), runs
    )


def link_speeds(source: torch.Tensor) -> list[float]:
    """From pinned memory, a copy is a cudaMemcpy."""
    pinned = torch.empty(source.shape, pin_memory=True).copy_(source)
    gpu = torch.zeros_like(pinned, device="cuda")
    return speeds(pinned.nbytes, lambda: gpu.copy_(pinned), lambda got: equal(got, pinned))


def print_link(work: str, source: torch.Tensor) -> None:
    """For the figure of ours that is measured next."""
    figures.print_figure(work, figures.link_before(figures.FROM_PYTHON), link_speeds(source))


def clock() -> float:
    """Waits for all streams, so a pass also pays for what it fetches for the next one."""
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()
