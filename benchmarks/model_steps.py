"""How the parts of residency.py time a model's steps, check them, and measure its memory."""

import gc
import statistics
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import tonnage as tn
import torch
from figures import RESIDENT, print_figure
from with_torch import DEVICE, clock

Step = Callable[[int], torch.Tensor]
"""Takes the step's number, from 0."""

# Another decoder's rounding, or another order of sums, grows through a seeded model's layers. A
# result that is unrelated to the right one differs by 1 or more.
ROUNDING = 0.3


def check(got: torch.Tensor, expected: torch.Tensor, tolerance: float, what: str) -> None:
    """`tolerance` bounds the difference's norm, over the expected result's."""
    error = ((got.float() - expected.float()).norm() / expected.float().norm()).item()
    if not error <= tolerance:  # A NaN fails too.
        raise RuntimeError(f"{what} was wrong by {error:.2g}")


def race(
    work: str,
    resident: Step,
    ways: Mapping[str, Step],
    runs: int,
    warm: int = 1,
    tolerance: float = 0,
    when_warm: Iterable[Callable[[], None]] = (),
) -> dict[str, list[float]]:
    """Prints and returns each way's seconds for a step.

    The ways take each step in turn with the resident model, so that a noisy host slows all alike.
    Every result is held against the resident model's, whose seconds are printed beside ours only.
    """
    steps = {RESIDENT: resident, **ways}
    seconds: dict[str, list[float]] = {by: [] for by in steps}
    results: dict[str, list[torch.Tensor]] = {by: [] for by in steps}
    for number in range(warm + runs):
        for call in when_warm if number == warm else ():
            call()
        for by, step in steps.items():
            start = clock()
            results[by].append(step(number))
            if number >= warm:
                seconds[by].append(clock() - start)
            else:
                clock()
    medians = ", ".join(f"{by} {statistics.median(x):.3g} s" for by, x in seconds.items())
    for by in ways:
        for got, expected in zip(results[by], results[RESIDENT], strict=True):
            check(got, expected, tolerance, f"{work} ({medians}): a result of {by}")
    for by in steps if any(by.startswith("Tonnage") for by in ways) else ways:
        print_figure(work, by, seconds[by], "s")
    return seconds


def seeded_ids(model: Any, count: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (1, count), generator=generator).to(DEVICE)


def tokens(model: Any) -> Step:
    """Decodes at batch 1, with random inputs."""
    cuda: Any = torch.backends.cuda
    cuda.enable_cudnn_sdp(False)  # It would plan anew for each length.
    ids, cache = seeded_ids(model, 256).split(1, dim=1), None

    def step(number: int) -> Any:
        nonlocal cache
        with torch.no_grad():
            output = model(ids[number], past_key_values=cache if number else None, use_cache=True)
        cache = output.past_key_values
        return output.logits

    return step


def passes(model: Any, length: int) -> Step:
    ids = seeded_ids(model, length)

    def step(_: int) -> Any:
        with torch.no_grad():
            return model(ids, use_cache=False, logits_to_keep=1).logits

    return step


def flux_steps(model: Any, small: bool) -> Step:
    generator = torch.Generator(DEVICE).manual_seed(0)
    image, text = (16, 4) if small else (4096, 512)
    shapes = {
        "hidden_states": (1, image, 64),
        "encoder_hidden_states": (1, text, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (image, 3),
        "txt_ids": (text, 3),
    }
    inputs = {
        name: torch.randn(shape, generator=generator, device=DEVICE, dtype=torch.bfloat16)
        for name, shape in shapes.items()
    }

    def step(_: int) -> Any:
        with torch.no_grad():
            return model(**inputs).sample

    return step


class Footprint:
    """The GPU memory that this process takes from now on, while the other processes wait.

    PyTorch doesn't see Tonnage's pool, so the driver is asked too. On the host, all figures are 0.
    """

    def __init__(self) -> None:
        gc.collect()
        if DEVICE == "cuda":
            clock()
            tn.trim(DEVICE)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
        self._start = self._now()

    @staticmethod
    def _now() -> tuple[int, int]:
        if DEVICE != "cuda":
            return 0, 0
        clock()
        free, total = torch.cuda.mem_get_info()
        outside_pytorch = total - free - torch.cuda.memory_reserved()
        return total - free, outside_pytorch + torch.cuda.max_memory_allocated()

    def by_driver(self) -> int:
        """All that the driver has given out, PyTorch's cache included."""
        return self._now()[0] - self._start[0]

    def peak(self) -> int:
        """The peak of PyTorch's tensors, and all that the driver has given to others."""
        return self._now()[1] - self._start[1]


def print_mib(work: str, by: str, nbytes: float) -> None:
    print_figure(work, by, [nbytes / (1 << 20)], "MiB")
