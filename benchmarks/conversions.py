"""Every pair of dtypes, beside PyTorch and NumPy or CuPy. Takes a device, MiB and threads."""

import importlib
import importlib.util
import itertools
import os
import random
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator

import tonnage as tn
from figures import FROM_PYTHON, print_figure, speeds

DTYPES = (
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float8_e4m3fn", "float8_e5m2", "float16", "bfloat16", "float32", "float64"),
    *("complex64", "complex128"),
)

Pair = tuple[str, str]
# Gives a conversion that is complete when it returns, or None for dtypes that it lacks.
Converter = Callable[[tn.Storage, tn.Storage], Callable[[], object] | None]


def with_pytorch(dst: tn.Storage, src: tn.Storage) -> Callable[[], object]:
    torch = importlib.import_module("torch")
    to, source = torch.from_dlpack(dst), torch.from_dlpack(src)
    wait = torch.cuda.synchronize if dst.is_cuda else lambda: None
    return lambda: (to.copy_(source), wait())


def with_numpy_or_cupy(dst: tn.Storage, src: tn.Storage) -> Callable[[], object] | None:
    if any(each.dtype.startswith(("bfloat", "float8")) for each in (dst, src)):
        return None
    module = importlib.import_module("cupy" if dst.is_cuda else "numpy")
    to, source = module.asarray(dst), module.asarray(src)
    wait = module.cuda.runtime.deviceSynchronize if dst.is_cuda else lambda: None
    return lambda: (module.copyto(to, source, casting="unsafe"), wait())


def converters(device: str, threads: int) -> dict[str, Converter]:
    found: dict[str, Converter] = {FROM_PYTHON: lambda dst, src: lambda: dst.copy_(src)}
    if importlib.util.find_spec("torch"):
        importlib.import_module("torch").set_num_threads(threads)
        found["PyTorch"] = with_pytorch
    if device == "cpu" and importlib.util.find_spec("numpy"):
        found["NumPy, one thread, its own dtypes"] = with_numpy_or_cupy
    if device == "cuda" and importlib.util.find_spec("cupy"):
        found["CuPy, its own dtypes"] = with_numpy_or_cupy
    return found


def fill_randomly(storage: tn.Storage) -> None:
    """With values that every dtype can hold, so that the libraries' rules agree."""
    draw = random.Random(0)
    values = tn.Storage([max(0, draw.uniform(-20, 100)) for _ in range(65_537)])
    filled = min(len(values), len(storage))
    storage[:filled].copy_(values[:filled])
    while more := min(filled, len(storage) - filled):
        storage[filled : filled + more].copy_(storage[:more])
        filled += more


def time_pair(dst: tn.Storage, src: tn.Storage, convert: Callable[[], object], runs: int) -> float:
    ends = slice(4096), slice(-4096, None)

    def is_right(_: object) -> bool:
        return all(dst[end].tobytes() == src[end].to("cpu", dst.dtype).tobytes() for end in ends)

    for end in ends:
        dst[end].fill_(0)
    return statistics.median(speeds(dst.nbytes + src.nbytes, convert, is_right, runs=runs))


class Timer:
    """The libraries take turns on each pair, in the same memory."""

    def __init__(self, device: str, nbytes: int, ways: dict[str, Converter]) -> None:
        self.inputs, self.outputs = (tn.Storage(nbytes, "uint8", device).fill_(0) for _ in range(2))
        self.ways = ways
        self.filled_as = ""

    def speed(self, pair: Pair, by: str) -> float | None:
        src, dst = self.inputs.view(pair[0]), self.outputs.view(pair[1])
        if self.filled_as != pair[0]:
            fill_randomly(src)
            self.filled_as = pair[0]
        size = min(len(src), len(dst))
        if (convert := self.ways[by](dst[:size], src[:size])) is None:
            return None
        return time_pair(dst[:size], src[:size], convert, 1 if by.startswith("NumPy") else 5)


def least_gains(timer: Timer, gains: dict[Pair, float]) -> Iterator[tuple[Pair, str, list[float]]]:
    """The least of 272 ratios is mostly noise, so a pair in the last five gets seven more turns."""
    turns: dict[Pair, dict[str, list[float]]] = {}
    while not turns.keys() >= set(least := sorted(gains, key=gains.__getitem__)[:5]):
        pair = next(each for each in least if each not in turns)
        got = turns[pair] = {FROM_PYTHON: [], "PyTorch": []}
        for by in 7 * list(got):
            got[by].append(timer.speed(pair, by) or 0)
        gains[pair] = statistics.median(got[FROM_PYTHON]) / statistics.median(got["PyTorch"])
    return ((pair, by, values) for pair in least for by, values in turns[pair].items())


def main() -> None:
    device, mib, threads = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    warnings.filterwarnings("ignore", "Casting complex values to real")
    # LLVM's OpenMP threads would spin for 200 ms after PyTorch's turn, on the next library's cores.
    os.environ["KMP_BLOCKTIME"] = "1"
    timer = Timer(device, mib << 20, converters(device, threads))
    results: dict[str, dict[Pair, float]] = {by: {} for by in timer.ways}
    for pair, by in itertools.product(itertools.product(DTYPES, DTYPES), results):
        if pair[0] != pair[1] and (speed := timer.speed(pair, by)):
            results[by][pair] = speed
    where = "host" if device == "cpu" else "GPU"
    for by, pairs in results.items():
        print_figure(f"Convert, mean ({where})", by, [statistics.geometric_mean(pairs.values())])
        print_figure(f"Convert, worst pair ({where})", by, [min(pairs.values())])
    gains = {pair: results[FROM_PYTHON][pair] / x for pair, x in results.get("PyTorch", {}).items()}
    for pair, by, values in least_gains(timer, gains):
        print_figure(f"Least gain ({where}): {pair[0]} to {pair[1]}", by, values)


if __name__ == "__main__":
    main()
