"""Each call of the Python package beside the call that it replaces, on inputs of all sizes.

The other programs time what Tonnage was tuned for. This one looks for what is slower than its
rival. It takes optional words, and then runs only the works whose names have one of them.
"""

import gc
import io
import random
import shutil
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import safetensors
import safetensors.torch as st
import tonnage as tn
import tonnage.torch as tt
import torch
import torch.distributed.checkpoint as dcp
from figures import FROM_PYTHON, print_figure
from with_torch import DEVICE, clock

State = dict[str, torch.Tensor]
HALF = torch.float16
SCALE = 1 if DEVICE == "cuda" else 16


class Work(NamedTuple):
    name: str
    ours: Callable[[], Any]
    theirs: Callable[[], Any]
    outcome: Callable[[Any], Any] = lambda result: result
    """Turns either call's result into tensors, on which the two must agree. It isn't timed."""


def layers(count: int, *matrices: tuple[int, int]) -> list[tuple[int, ...]]:
    """Each matrix has a bias."""
    return [x for n, m in matrices * count for x in ((n // SCALE, m), (n // SCALE,))]


def models() -> Iterator[tuple[str, list[tuple[int, ...]]]]:
    yield "2 tiny tensors", [(8, 8), (8,)]
    channels = 3 * (64, 128, 256, 512, 512)
    yield "a small CNN", [x for n in channels for x in [(n // SCALE, n, 3, 3), *[(n,)] * 4]]
    yield "BERT", layers(1, (30522, 768)) + layers(12, *[(768, 768)] * 4, (3072, 768), (768, 3072))
    wide = (1536, 1536), (256, 1536), (8960, 1536), (1536, 8960)
    yield "a wide model", layers(1, (151936, 1536)) + layers(5, *wide)
    pick = random.Random(1).choice
    shapes = [(pick((8, 16, 40, 96)), pick((24, 64, 200))) for _ in range(20_000 // SCALE)]
    yield f"{len(shapes):,} small tensors", [*shapes]


def zeros_like(state: State) -> State:
    return {name: torch.zeros_like(x) for name, x in state.items()}


def module_of(state: State) -> torch.nn.Module:
    root = torch.nn.ModuleDict()
    for name, x in state.items():
        layer, part = name.split(".")
        if layer not in root:
            root[layer] = torch.nn.Module()
        root[layer].register_parameter(part, torch.nn.Parameter(x.clone(), requires_grad=False))
    return root


def sample(result: Any) -> State:
    """Copies of at most 20 of a result's tensors, by their names or places."""
    if isinstance(result, torch.nn.Module):
        result = result.state_dict()
    if not isinstance(result, Mapping):
        result = dict(enumerate(result if isinstance(result, list) else [result]))
    names = sorted(result)[:: len(result) // 20 + 1]
    return {name: torch.from_dlpack(result[name]).clone() for name in names}


def taken(tensors: Any, _: object) -> State:
    """The outcome of a call that fills tensors. It clears them for the next call."""
    filled = sample(tensors)
    torch._foreach_zero_(list(tensors.values()) if isinstance(tensors, Mapping) else tensors)
    return filled


def timed(call: Callable[[], Any], count: int = 1) -> tuple[float, Any]:
    start = clock()
    for _ in range(count):
        result = call()
    return (clock() - start) / count, result


def measure(work: Work) -> None:
    """The first run is checked, and counts only if it is slow. A quick call runs in a loop."""
    samples = []
    for by, call in (FROM_PYTHON, work.ours), ("What it replaces", work.theirs):
        seconds, result = timed(call)
        samples.append(sample(work.outcome(result)))
        runs = [seconds]
        if seconds < 0.25:
            del result
            count = min(300, int(0.003 / timed(call)[0]) + 1)
            runs = [timed(call, count)[0] for _ in range(5)]
            work.outcome(call())  # It clears up.
        print_figure(work.name, by, [1e3 * each for each in runs], "ms")
    torch.testing.assert_close(*samples, rtol=0, atol=0, msg=f"{work.name}: a result was wrong")


def loads(state: State, folder: Path) -> Iterator[Work]:
    tt.save_file(state, path := folder / "model.safetensors")
    tt.save(state, pickled := folder / "model.pt")
    rival = partial(st.load_file, path, DEVICE)
    yield Work("load", partial(tn.load, path, DEVICE), rival)
    yield Work("load_async", lambda: tn.load_async(path, DEVICE).result(), rival)
    yield Work("items", lambda: dict(tn.open(path).items(DEVICE)), rival)
    yield Work("load_file", partial(tt.load_file, path, DEVICE), rival)
    narrowed = partial(tt.load_file, path, DEVICE, dtype=HALF)
    yield Work("load_file as float16", narrowed, lambda: {k: x.half() for k, x in rival().items()})
    theirs = partial(torch.load, pickled, DEVICE, mmap=True)
    yield Work("torch.load", partial(tt.load, pickled, DEVICE), theirs)

    def quarter(axis: int, file: Any, name: str) -> Any:
        part, size = file.get_slice(name), state[name].shape[axis % state[name].ndim] // 4
        rows = slice(size, 2 * size)
        return (part[:, rows] if axis and state[name].ndim > 1 else part[rows]).contiguous()

    def each(get: Callable[[Any, str], Any], names: list[str], safe_open: Any) -> State:
        with safe_open(path, "pt", DEVICE) as file:
            return {name: get(file, name) for name in names}

    whole, shuffled = (
        lambda file, name: file.get_tensor(name),
        random.Random(0).sample(list(state), len(state)),
    )
    for name, read in (
        ("safe_open", partial(each, whole, sorted(state))),
        ("safe_open in a random order", partial(each, whole, shuffled)),
        ("get_slice of rows", partial(each, partial(quarter, 0), sorted(state))),
        ("get_slice of columns", partial(each, partial(quarter, 1), sorted(state))),
    ):
        yield Work(name, partial(read, tn.safe_open), partial(read, safetensors.safe_open))
    model = module_of(zeros_like(state))
    calls = partial(tt.load_model, model, path), partial(st.load_model, model, path)
    yield Work("load_model", *calls, partial(taken, model.state_dict()))


def saves(state: State, folder: Path) -> Iterator[Work]:
    path, pickled = folder / "saved.safetensors", folder / "saved.pt"

    def take(file: Path, _: object) -> Any:
        saved = tt.load_file(file)
        shutil.rmtree(file) if file.is_dir() else file.unlink()
        return saved

    rival = partial(st.save_file, state, path)
    yield Work("save", partial(tn.save, path, state), rival, partial(take, path))
    yield Work("save_file", partial(tt.save_file, state, path), rival, partial(take, path))

    def to_bytes() -> bytes:
        tn.save(file := io.BytesIO(), state)
        return file.getvalue()

    yield Work("save to bytes", to_bytes, partial(st.save, state), tn.load)
    rival, outcome = partial(torch.save, state, pickled), partial(take, pickled)
    yield Work("torch.save", partial(tt.save, state, pickled), rival, outcome)
    yield Work("save_async", lambda: tt.save_async(state, pickled).result(), rival, outcome)
    few, ranks = dict(list(state.items())[:3000]), folder / "ranks"
    yield Work(
        "dcp.save",
        lambda: dcp.save(few, storage_writer=tt.dcp.Writer(ranks)),
        lambda: dcp.save(few, checkpoint_id=ranks),
        partial(take, ranks),
    )
    dcp.save(few, storage_writer=tt.dcp.Writer(ranks))
    dsts = zeros_like(few)
    yield Work(
        "dcp.load",
        lambda: dcp.load(dsts, storage_reader=tt.dcp.Reader(ranks)),
        lambda: dcp.load(dsts, checkpoint_id=ranks),
        partial(taken, dsts),
    )
    shutil.rmtree(ranks)


def moves(state: State, _: Path) -> Iterator[Work]:
    def each_to(tensors: State, target: Any) -> State:
        return {name: x.to(target) for name, x in tensors.items()}

    def each_copy(dsts: list[torch.Tensor], srcs: list[torch.Tensor]) -> None:
        for dst, src in zip(dsts, srcs, strict=True):
            dst.copy_(src)

    host = each_to(state, "cpu")
    ways = [("up", host, DEVICE), ("down", state, "cpu")] * (DEVICE == "cuda")
    for way, tensors, target in *ways, ("as float16", state, HALF):
        moved = partial(each_to, tensors, target)
        yield Work(f"to of a dict, {way}", partial(tt.to, tensors, target), moved)
        dsts, srcs = list(zeros_like(moved()).values()), list(tensors.values())
        copies = partial(tn.copy_many, dsts, srcs), partial(each_copy, dsts, srcs)
        yield Work(f"copy_many, {way}", *copies, partial(taken, dsts))

    def there_and_back(to: Any, there: Any, back: Any) -> Callable[[], Any]:
        model = module_of(state)

        def trip() -> Any:
            first = next(to(model, there).parameters())
            if there not in (first.dtype, first.device.type):
                raise RuntimeError("a module didn't move")
            return to(model, back)

        return trip

    trips = [("down and up", "cpu", DEVICE)] * (DEVICE == "cuda")
    for way, there, back in *trips, ("to float16 and back", HALF, torch.float32):
        ours, theirs = (there_and_back(to, there, back) for to in (tt.to, torch.nn.Module.to))
        yield Work(f"to of a module, {way}", ours, theirs)


def single_arrays(host: torch.Tensor) -> Iterator[Work]:
    gpu, pinned = host.to(DEVICE, copy=True), host.clone()
    stream = None
    if DEVICE == "cuda":
        pinned, stream = host.pin_memory(), torch.cuda.current_stream()
    for way, dst, src, options in (
        ("up", torch.zeros_like(gpu), host, {}),
        ("up from pinned memory", torch.zeros_like(gpu), pinned, {}),
        ("up as float16", torch.zeros_like(gpu, dtype=HALF), host, {}),
        ("down", torch.zeros_like(host), gpu, {}),
        ("as float16, queued", torch.zeros_like(gpu, dtype=HALF), gpu, {"stream": stream}),
    ):
        calls = partial(tn.copy, dst, src, **options), partial(dst.copy_, src)
        yield Work(f"copy {way}", *calls, partial(taken, [dst]))
        if src.device != dst.device or src.dtype != dst.dtype:
            target = dst.device, dst.dtype
            yield Work(f"to {way}", partial(tt.to, src, *target), partial(src.to, *target))
    rows = torch.randperm(len(host))[: len(host) // 2]
    picked = torch.zeros_like(gpu[: len(rows)])
    gather = partial(tn.gather, picked, host, rows)
    yield Work("gather up", gather, lambda: picked.copy_(host[rows]), partial(taken, [picked]))
    batch = {"values": host, "rows": rows, "mask": host > 0.5}
    move = partial(tt.to, batch, DEVICE)
    yield Work("to of a batch, up", move, lambda: {k: x.to(DEVICE) for k, x in batch.items()})


def all_works(folder: Path) -> Iterator[tuple[str, Work]]:
    for model, shapes in models():
        state = {
            f"l{at // 10}.p{at % 10}": torch.rand(x, device=DEVICE) for at, x in enumerate(shapes)
        }
        for works in loads, saves, moves:
            yield from ((model, work) for work in works(state, folder))
    for shape in (8, 32), (200, 300), (1000, 750), (5000, 3000):
        host = torch.rand(shape)
        yield from ((f"{host.nbytes >> 10:,} KiB", work) for work in single_arrays(host))


def main(words: list[str]) -> None:
    warnings.filterwarnings("ignore", "torch.distributed is|Detected an existing checkpoint")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        for subject, work in all_works(Path(folder)):
            name = f"Interface: {work.name}, on {subject}"
            if not words or any(word in name for word in words):
                gc.collect()
                gc.freeze()  # A collection then costs only what the calls have made.
                measure(work._replace(name=name))


if __name__ == "__main__":
    main(sys.argv[1:])
