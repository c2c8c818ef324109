"""A model's first load in a process, beside the rivals. Takes MiB, and optionally some parts.

At 1024 MiB the model is a Llama of 3B parameters. Each load runs in a new process, which is forked
before CUDA starts and before the loader is imported, and does both before its clock starts.
"""

import contextlib
import functools
import importlib
import importlib.util
import math
import multiprocessing
import os
import pickle
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import loaders
import torch
from figures import FROM_PYTHON, link_before, print_figure, resident_mib
from loaders import Loader
from with_torch import link_speeds

PARTS = {"model", "cores", "small", "many", "q4", "busy", "cold", "torch", "rivals"}
T = TypeVar("T")
Ways = Mapping[str, tuple[str, Loader]]


class Model(NamedTuple):
    folder: Path
    shapes: dict[str, tuple[int, ...]]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weights(self) -> torch.Tensor:
        """All the tensors' values, in order."""
        generator = torch.Generator("cuda").manual_seed(0)
        return torch.randn(self.size, dtype=torch.bfloat16, device="cuda", generator=generator)

    def write(self) -> None:
        parts = self.weights().split([math.prod(shape) for shape in self.shapes.values()])
        tensors = {
            n: x.view(shape) for (n, shape), x in zip(self.shapes.items(), parts, strict=True)
        }
        shard_bytes = int(2 * self.size / 3.8)
        importlib.import_module("tonnage").save(self.folder, tensors, shard_bytes=shard_bytes)

    def check(self, loaded: Mapping[str, Any]) -> None:
        flat = torch.cat([torch.from_dlpack(loaded[name]).reshape(-1) for name in self.shapes])
        if not torch.equal(flat, self.weights()):
            raise RuntimeError("a result was wrong")

    def set_cached(self, cached: bool) -> None:
        for shard in loaders.shards(self.folder):
            with Path(shard).open("rb", buffering=0) as file:
                if not cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
                while cached and file.read(16 << 20):
                    pass


def llama(mib: int) -> dict[str, tuple[int, ...]]:
    width, hidden, shared = 3072, 8192, 1024
    layer = {
        "input_layernorm": (width,),
        "mlp.down_proj": (width, hidden),
        "mlp.gate_proj": (hidden, width),
        "mlp.up_proj": (hidden, width),
        "post_attention_layernorm": (width,),
        "self_attn.k_proj": (shared, width),
        "self_attn.o_proj": (width, width),
        "self_attn.q_proj": (width, width),
        "self_attn.v_proj": (shared, width),
    }
    return {"model.embed_tokens.weight": (128256 * mib // 1024, width)} | {
        f"model.layers.{number}.{name}.weight": shape
        for number in range(28 * mib // 1024)
        for name, shape in layer.items()
    }


def alike(count: int, *shape: int) -> dict[str, tuple[int, ...]]:
    names = (f"model.layers.{at // 256}.experts.{at % 256}.weight" for at in range(count))
    return dict.fromkeys(names, shape)


def experts(mib: int) -> dict[str, tuple[int, ...]]:
    """The sizes of the matrices in six layers of Qwen3-30B-A3B, with a vocabulary of 32,000."""
    rows = {"q": 4096, "k": 512, "v": 512, "o": 4096, "router": 128}
    shared = {f"{layer}.{x}": (n, 2048) for layer in range(6) for x, n in rows.items()}
    table = {"embed_tokens": (32000, 2048), "lm_head": (32000, 2048)}
    return table | shared | alike(6 * 128 * 3 * mib // 1024, 768, 2048)


def in_new_process(work: Callable[[], T], cores: int | None = None) -> T:
    with tempfile.TemporaryDirectory() as folder:
        outcome = Path(folder) / "outcome"

        def run() -> None:
            os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:cores])
            torch.zeros(1, device="cuda").item()
            outcome.write_bytes(pickle.dumps(work()))

        process = multiprocessing.get_context("fork").Process(target=run)
        process.start()
        process.join()
        if process.exitcode != 0:
            raise RuntimeError(f"a load's process ended with {process.exitcode}")
        result: T = pickle.loads(outcome.read_bytes())
    return result


class Measured(NamedTuple):
    speed: float
    cpu_seconds: float
    peak_mib: float
    link: float


def measure(model: Model, package: str, load: Loader) -> Measured:
    module = importlib.import_module(package)
    if package == "tonnage":
        importlib.import_module("tonnage.torch")
    resident = resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start, cpu = time.perf_counter(), time.process_time()
    loaded = load(module, model.folder)
    torch.cuda.synchronize()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = resident_mib("VmHWM") - resident
    model.check(loaded)
    link = link_speeds(torch.rand(64 << 20, device="cuda")) if "tonnage" in package else [0.0]
    return Measured(2 * model.size / seconds / 1e9, cpu, peak, statistics.median(link))


def compare(
    work: str, model: Model, ours: Ways, rivals: Ways, cores: int | None = None, cold: bool = False
) -> None:
    """Ours and the fastest rival run three times, and the other rivals once."""
    ways = {**ours, **rivals}

    def run(by: str) -> Measured:
        if cold:
            model.set_cached(False)
        return in_new_process(lambda: measure(model, *ways[by]), cores)

    runs = {by: [run(by)] for by in ways}
    for by in *ours, *sorted(rivals, key=lambda by: runs[by][0].speed)[-1:]:
        runs[by] += run(by), run(by)
    print_figure(work, link_before(FROM_PYTHON), [x.link for by in ours for x in runs[by]])
    for by, each in runs.items():
        print_figure(work, by, [x.speed for x in each])
        print_figure(f"{work}: time", by, [2 * model.size / x.speed / 1e9 for x in each], "s")
        print_figure(f"{work}: CPU", by, [x.cpu_seconds for x in each], "s")
        print_figure(f"{work}: peak host memory", by, [x.peak_mib for x in each], "MiB")


def lost_by_busy_thread(model: Model) -> float:
    """The milliseconds by which a load delays a thread that multiplies matrices without a pause."""
    tonnage = importlib.import_module("tonnage")
    matrix = torch.randn(4096, 4096, dtype=torch.bfloat16, device="cuda")
    ends: list[float] = []
    stop = threading.Event()

    def multiply() -> None:
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            while not stop.is_set():
                for _ in range(8):
                    matrix @ matrix
                stream.synchronize()
                ends.append(time.perf_counter())

    thread = threading.Thread(target=multiply)
    thread.start()
    while len(ends) < 300 and thread.is_alive():
        time.sleep(0.01)
    first = len(ends) - 1
    loaded = tonnage.load(model.folder, "cuda")
    time.sleep(0.01)
    stop.set()
    thread.join()
    model.check(loaded)
    usual = (ends[first] - ends[first - 100]) / 100
    return (ends[-1] - ends[first] - usual * (len(ends) - 1 - first)) * 1e3


def first_decoding(mib: int) -> None:
    decoding = functools.partial(importlib.import_module, "decoding")

    def case() -> Any:
        torch.manual_seed(0)
        torch.set_num_threads(1)  # OpenMP's threads don't survive a fork.
        return decoding().in_gguf("Q4_K", 4096)

    def timed(folder: Path, count: int) -> tuple[float, float]:
        tonnage, start = importlib.import_module("tonnage"), time.perf_counter()
        loaded = tonnage.load(folder, "cuda", "bfloat16", dequantize=True)
        seconds, stored = time.perf_counter() - start, case()
        if not decoding().checker(stored)(loaded.popitem()[1]):
            raise RuntimeError("a result was wrong")
        link = statistics.median(link_speeds(torch.rand(64 << 20, device="cuda")))
        return count * stored.stored_bytes / seconds / 1e9, link

    count, work = max(mib // 10, 1), "First load and decoding of Q4_K"
    with tempfile.TemporaryDirectory() as name:
        in_new_process(lambda: case().write(Path(name), count))
        runs = [in_new_process(lambda: timed(Path(name), count)) for _ in range(3)]
    print_figure(work, FROM_PYTHON, [speed for speed, _ in runs])
    print_figure(work, link_before(FROM_PYTHON), [link for _, link in runs])


@contextlib.contextmanager
def cached(shapes: dict[str, tuple[int, ...]]) -> Iterator[Model]:
    with tempfile.TemporaryDirectory() as folder:
        model = Model(Path(folder), shapes)
        in_new_process(model.write)
        model.set_cached(True)
        yield model


def main() -> None:
    mib, all_cores = int(sys.argv[1]), len(os.sched_getaffinity(0))
    parts = set(sys.argv[2:]) or PARTS

    def rivals(cores: int = all_cores, cold: bool = False) -> Ways:
        return loaders.rivals(cores, cold) if "rivals" in parts else {}

    by_tensor = {by: way for by, way in rivals().items() if by == "safetensors"}
    load = {FROM_PYTHON: loaders.OURS[FROM_PYTHON]}
    with cached(llama(mib)) as model:
        if "model" in parts:
            compare("First load of a model", model, loaders.OURS, rivals())
            compare("A model, tensor by tensor", model, loaders.OURS_BY_TENSOR, by_tensor)
        for cores in (4, 1) if "cores" in parts else ():
            work = f"First load of a model, {cores} of the cores"
            compare(work, model, load, rivals(cores), cores)
        for cores in (all_cores, 4) if "busy" in parts else ():
            lost = [in_new_process(lambda: lost_by_busy_thread(model), cores) for _ in range(3)]
            print_figure(f"A busy GPU's delay by a load, {cores} cores", FROM_PYTHON, lost, "ms")
        if "torch" in parts:
            in_new_process(
                lambda: torch.save(
                    importlib.import_module("tonnage.torch").load_file(model.folder),
                    loaders.pickled(model.folder),
                )
            )
            compare(
                "First load of a model from torch.save",
                model,
                loaders.OURS_PICKLED,
                loaders.RIVALS_PICKLED,
            )
            loaders.pickled(model.folder).unlink()
        if "cold" in parts:
            work = "First load of a model that isn't cached"
            compare(work, model, load, rivals(cold=True), cold=True)
            model.set_cached(False)
            in_new_process(lambda: measure(model, *load[FROM_PYTHON]))
            compare("The load after that", model, load, {})
    if "small" in parts:
        with cached(alike(16 * mib, 384, 512)) as model:
            compare("First load of small tensors", model, loaders.OURS, rivals())
            compare("Small tensors, tensor by tensor", model, loaders.OURS_BY_TENSOR, by_tensor)
    if "many" in parts:
        with cached(alike(12000 * mib // 1024, 300, 512)) as model:
            compare("First load of 12,000 tensors", model, loaders.OURS, {})
        with cached(experts(mib)) as model:
            compare("First load of Experts", model, loaders.OURS, {})
    if "q4" in parts and importlib.util.find_spec("gguf"):
        first_decoding(mib)


if __name__ == "__main__":
    main()
