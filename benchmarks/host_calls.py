"""Calls on the host, in CPU time, beside the calls that they replace.

The inputs are many and small, so that the cost of each call and each tensor shows. It takes
optional words, and then runs only the works whose names have one of them.
"""

import gc
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import tonnage as tn
import tonnage.torch as tt
import torch
from figures import FROM_PYTHON, print_figure, resident_mib

PREFIX = "Host call: "
MANY = 20_000
RUNS = 3
SAVES = {FROM_PYTHON: tt.save, "PyTorch": torch.save}


class Work(NamedTuple):
    name: str
    rival: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    expected: Any
    outcome: Callable[[Any], Any] = lambda result: result
    """Turns a call's result into what must equal `expected`. It isn't timed."""


def same(a: Any, b: Any) -> bool:
    if isinstance(b, dict):
        return a.keys() == b.keys() and all(same(a[key], b[key]) for key in b)
    if isinstance(b, list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(b, torch.Tensor):
        return bool(torch.equal(a, b))
    return bool(np.array_equal(a, b) if isinstance(b, np.ndarray) else a == b)


def measure(work: Work) -> None:
    """The two calls take turns. The first run of each is checked, and not counted."""
    calls = {FROM_PYTHON: work.ours, work.rival: work.theirs}
    seconds: dict[str, list[float]] = {by: [] for by in calls}
    for run in range(RUNS + 1):
        for by, call in calls.items():
            gc.collect()
            start = time.process_time()
            result = call()
            seconds[by].append(time.process_time() - start)
            if run == 0 and not same(work.outcome(result), work.expected):
                raise RuntimeError(f"{work.name}: the result of {by} was wrong")
            del result
    for by, values in seconds.items():
        print_figure(PREFIX + work.name, by, values[1:], "s")


def small_tensors(count: int) -> dict[str, torch.Tensor]:
    values = torch.rand((count, 16, 16), generator=torch.Generator().manual_seed(0))
    return {f"layers.{at // 10}.part{at % 10}.weight": x.clone() for at, x in enumerate(values)}


def through_safe_open(
    name: str, path: Path, framework: str, use: Callable[[Any], Any], expected: Any
) -> Work:
    def call(safe_open: Any) -> Any:
        with safe_open(path, framework) as file:
            return use(file)

    calls = partial(call, tn.safe_open), partial(call, safetensors.safe_open)
    return Work(name, "safetensors", *calls, expected)


def touched(array: Any) -> Any:
    """safetensors maps PyTorch's tensors, and so reads nothing until they are used."""
    if isinstance(array, torch.Tensor):
        array.sum()
    return array


def rows_of_a_table(folder: Path) -> Iterator[Work]:
    table = torch.rand((500_000, 64), generator=torch.Generator().manual_seed(0))
    tt.save_file({"table": table}, path := folder / "table.safetensors")
    rows = np.random.default_rng(0).integers(len(table), size=200_000).tolist()
    yield through_safe_open(
        "get_slice of 200,000 random rows",
        path,
        "pt",
        lambda file: file.get_slice("table")[rows],
        table[rows],
    )

    def one_by_one(file: Any) -> list[Any]:
        part = file.get_slice("table")
        return [touched(part[row]) for row in rows[:MANY]]

    for framework, whole in ("pt", table), ("np", table.numpy()):
        name = f"get_slice of 20,000 single rows, for {framework}"
        yield through_safe_open(name, path, framework, one_by_one, [whole[x] for x in rows[:MANY]])


def many_tensors(folder: Path) -> Iterator[Work]:
    tensors = small_tensors(MANY)
    arrays = {name: x.numpy() for name, x in tensors.items()}
    tt.save_file(tensors, path := folder / "many.safetensors")

    def each(file: Any) -> dict[str, Any]:
        return {name: touched(file.get_tensor(name)) for name in file.keys()}  # noqa: SIM118

    for framework, expected in ("pt", tensors), ("np", arrays):
        name = f"safe_open over 20,000 small tensors, for {framework}"
        yield through_safe_open(name, path, framework, each, expected)

    def load(load_file: Any) -> dict[str, Any]:
        return {name: touched(x) for name, x in load_file(path).items()}

    loads = partial(load, tt.load_file), partial(load, safetensors.torch.load_file)
    yield Work("load_file of 20,000 small tensors", "safetensors", *loads, tensors)

    patterns = [f"layers.{at}.*" for at in range(0, MANY // 10, 2)]
    wanted = {name: x for name, x in arrays.items() if int(name.split(".")[1]) % 2 == 0}

    def by_prefixes() -> dict[str, Any]:
        prefixes = tuple(pattern[:-1] for pattern in patterns)
        with safetensors.safe_open(path, "np") as file:
            return {x: file.get_tensor(x) for x in file.keys() if x.startswith(prefixes)}  # noqa: SIM118

    only = partial(tn.load, path, only=patterns)
    yield Work("only= with 1,000 patterns", "safetensors", only, by_prefixes, wanted)

    saved = folder / "saved"
    saves = (
        partial(tt.save_file, tensors, saved),
        partial(safetensors.torch.save_file, tensors, saved),
    )
    name = "save_file of 20,000 small tensors"
    yield Work(name, "safetensors", *saves, tensors, lambda _: safetensors.torch.load_file(saved))


def pytorchs_files(folder: Path) -> Iterator[Work]:
    tensors = small_tensors(MANY // 4)
    torch.save(tensors, path := folder / "many.pt")
    loads = partial(tt.load, path), partial(torch.load, path)
    yield Work("torch.load of 5,000 small tensors", "PyTorch", *loads, tensors)
    saves = partial(tt.save, tensors, path), partial(torch.save, tensors, path)
    name = "torch.save of 5,000 small tensors"
    yield Work(name, "PyTorch", *saves, tensors, lambda _: torch.load(path))


def metadata(folder: Path) -> Iterator[Work]:
    pairs = {f"key.{at}": f"value {at}" for at in range(200_000)}
    tt.save_file({"x": torch.ones(1)}, path := folder / "metadata.safetensors", pairs)
    yield through_safe_open("200,000 metadata keys", path, "np", lambda x: x.metadata(), pairs)


def copies(_: Path) -> Iterator[Work]:
    def one_by_one(dsts: list[Any], srcs: list[Any]) -> None:
        for dst, src in zip(dsts, srcs, strict=True):
            np.copyto(dst, src)

    def taken(dsts: list[Any], _: None) -> list[Any]:
        """Clears the destinations, so that the next call must fill them again."""
        filled = [x + 0 for x in dsts]
        for x in dsts:
            x[...] = 0
        return filled

    tensors = list(small_tensors(MANY).values())
    for rival, kind, srcs, copy in (
        ("NumPy", "arrays", [x.numpy() for x in tensors], one_by_one),
        ("PyTorch", "tensors", tensors, torch._foreach_copy_),
    ):
        dsts = [x * 0 for x in srcs]
        calls = partial(tn.copy_many, dsts, srcs), partial(copy, dsts, srcs)
        yield Work(f"copy_many of 20,000 tiny {kind}", rival, *calls, srcs, partial(taken, dsts))


def memory_of_a_save(by: str, path: str) -> None:
    """Needs a new process, whose heap has no free room."""
    tensors = small_tensors(MANY)
    SAVES[by]({"first": torch.ones(1)}, path)
    Path("/proc/self/clear_refs").write_text("5")  # It resets the peak.
    before = resident_mib("VmRSS")
    SAVES[by](tensors, path)
    peak = resident_mib("VmHWM") - before
    if not same(tt.load(path), tensors):
        raise RuntimeError("a saved file was wrong")
    print_figure(f"{PREFIX}torch.save of 20,000 small tensors: peak memory", by, [peak], "MiB")


def main(words: list[str]) -> None:
    def is_wanted(name: str) -> bool:
        return not words or any(word in name for word in words)

    torch.set_num_threads(1)  # Its idle threads spin, which would count against it.
    with tempfile.TemporaryDirectory() as folder:
        for works in rows_of_a_table, many_tensors, pytorchs_files, metadata, copies:
            for work in works(Path(folder)):
                if is_wanted(work.name):
                    gc.freeze()  # A collection then costs only what the calls have made.
                    measure(work)
        for by in SAVES if is_wanted("peak memory") else ():
            subprocess.run([sys.executable, __file__, "--memory", by, f"{folder}/x"], check=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--memory"]:
        memory_of_a_save(*sys.argv[2:])
    else:
        main(sys.argv[1:])
