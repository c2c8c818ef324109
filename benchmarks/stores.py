"""A model's load from a bucket, and a save to one, beside the rivals. The servers are on loopback.

Each run is the first call of a new process, which has imported its client and started CUDA. Its
peak is how far resident memory grows beyond the tensors. Tonnage and each job's fastest rival run
several times, and the other settings once. A load is compared with the files; a save is compared
whole on MinIO, and by a sample of every MiB on the throttled store.
"""

import argparse
import contextlib
import importlib
import itertools
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import report
import safetensors.torch
import torch
from figures import FROM_PYTHON, Figure, print_figure, resident_mib
from first_loads import llama
from rows import outcomes
from store_clients import LOADS, MODEL, SAVED, SAVES, Tensors, Work, listed
from store_servers import KEY, REGION, SECRET, Minio, Throttled

Server = Throttled | Minio
JOBS = {"load": LOADS, "save": SAVES}


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    peak_mib: float


class RunError(Exception):
    """The client failed, or isn't installed."""


def write_model(folder: Path, mib: int) -> None:
    """Four shards and their index, by safetensors."""
    shapes, generator = llama(mib), torch.Generator().manual_seed(0)
    total, done, files = sum(map(math.prod, shapes.values())), 0, {}
    for name, shape in shapes.items():
        files[name] = f"model-{1 + 4 * done // total:05}-of-00004.safetensors"
        done += math.prod(shape)
    for file in dict.fromkeys(files.values()):
        names = (name for name in shapes if files[name] == file)
        shard = {n: torch.randn(shapes[n], generator=generator).bfloat16() for n in names}
        safetensors.torch.save_file(shard, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


class State:
    """What a save writes: 8 times `mib`, in tensors of 64 MiB that differ in their low bits."""

    def __init__(self, mib: int) -> None:
        numbers = torch.randn(8192, 4096, generator=torch.Generator().manual_seed(0))
        self.bits = numbers.bfloat16().view(torch.int16)
        self.masks = {f"layers.{at:03}.weight": at for at in range(max(mib // 8, 1))}

    def tensors(self, device: str) -> Tensors:
        bits = self.bits.to(device)
        return {name: (bits ^ mask).view(torch.bfloat16) for name, mask in self.masks.items()}

    def is_in(self, samples: Iterator[tuple[int, bytes]]) -> bool:
        """Takes what a server's `take` gives."""
        _, head = sample = next(samples)
        entries = list(listed(lambda start, stop: head[start:stop]))
        if {x[0]: tuple(x[1]) for x in entries} != dict.fromkeys(self.masks, self.bits.shape):
            return False
        bits = self.bits.numpy().reshape(-1)
        for offset, data in itertools.chain([sample], samples):
            for name, _, start, stop in entries:
                low, high = max(offset, start) - start, min(offset + len(data), stop) - start
                if low < high:
                    expected = (bits[low // 2 : (high + 1) // 2] ^ self.masks[name]).tobytes()
                    found = data[start + low - offset : start + high - offset]
                    if found != expected[low % 2 :][: high - low]:
                        return False
        return offset == max(stop for *_, stop in entries)


def is_the_model(loaded: Tensors, folder: Path) -> bool:
    for shard in folder.glob("*.safetensors"):
        for name, x in safetensors.torch.load_file(shard).items():
            if not torch.equal(torch.from_dlpack(loaded.pop(name)).cpu(), x):
                return False
    return not loaded


def measure_here(job: str, by: str, folder: str, mib: int, device: str) -> Measured:
    way, is_load = JOBS[job][by], job == "load"
    package = importlib.import_module(way.package)
    shards = sorted(MODEL + path.name for path in Path(folder).glob("*.safetensors"))
    state = {} if is_load else State(mib).tensors(device)
    work = Work(os.environ["AWS_ENDPOINT_URL"], device, shards, state)
    torch.zeros(1, device=device).item()
    # A virtual machine's host takes back free pages, and giving them again can outlast the job.
    torch.ones((8 * mib + 2048 if is_load else 2048) << 20, dtype=torch.uint8)
    resident = resident_mib("VmRSS")
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    start, cpu = time.perf_counter(), time.process_time()
    loaded = way.run(package, work)
    if device != "cpu":
        torch.cuda.synchronize()
    seconds, cpu = time.perf_counter() - start, time.process_time() - cpu
    peak = resident_mib("VmHWM") - resident
    if is_load and device == "cpu":
        peak -= sum(x.nbytes for x in loaded.values()) / 2**20
    if is_load and not is_the_model(loaded, Path(folder)):
        raise RuntimeError("a result was wrong")
    return Measured(seconds, cpu, peak)


def measure(server: Server, job: str, by: str, folder: Path, args: Any) -> Measured:
    settings = {name: value for name, value in os.environ.items() if not name.startswith("AWS_")}
    settings |= {
        "AWS_ENDPOINT_URL": server.url,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_REGION": REGION,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
        "no_proxy": "127.0.0.1",
    }
    run = json.dumps([job, by, str(folder), args.mib, args.device])
    command = [sys.executable, __file__, "--run", run]
    try:
        done = subprocess.run(command, env=settings, capture_output=True, text=True, timeout=600)
    except subprocess.TimeoutExpired as error:
        raise RunError(f"it took over {error.timeout:.0f} s") from None
    if done.returncode != 0:
        raise RunError(done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}")
    if job == "save" and not State(args.mib).is_in(server.take(SAVED)):
        raise RunError("a result was wrong")
    return Measured(*json.loads(done.stdout.splitlines()[-1]))


def compare(server: Server, job: str, folder: Path, args: Any) -> Iterator[Figure]:
    work = f"Load a model from {server.title}" if job == "load" else f"Save to {server.title}"
    runs: dict[str, list[Measured]] = {}

    def run(by: str) -> None:
        try:
            measured = measure(server, job, by, folder, args)
        except RunError as error:
            if by == FROM_PYTHON:
                raise
            print(f"Couldn't run {by} ({work}): {error}", flush=True)
        else:
            print(f"{work}: {by}: {measured.seconds:.2f} s", file=sys.stderr)
            runs.setdefault(by, []).append(measured)

    for by in JOBS[job]:
        if not args.by or by.startswith(tuple(args.by)):
            run(by)
    rivals = sorted(runs.keys() - {FROM_PYTHON}, key=lambda by: runs[by][0].seconds)
    for by in [*runs.keys() & {FROM_PYTHON}, *rivals[:1]] * (args.runs - 1):
        run(by)
    for by, measured in runs.items():
        columns = zip(
            ("", ": CPU", ": peak"), ("s", "s", "MiB"), zip(*measured, strict=True), strict=True
        )
        for part, unit, values in columns:
            print_figure(work + part, by, values, unit)
            yield Figure(work + part, by, unit, statistics.median(values), min(values), max(values))


def summary(figures: list[Figure]) -> Iterator[str]:
    rows = (
        (
            wall.work,
            wall.by,
            *map(report.number, (wall.median, wall.low, wall.high, cpu.median, peak.median)),
        )
        for wall, cpu, peak in zip(*(figures[at::3] for at in range(3)), strict=True)
    )
    yield from report.table(("Work", "By", "s", "Least", "Most", "CPU s", "Peak MiB"), rows)
    yield from report.targets([each for each in outcomes(figures) if each.value is not None])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--mib", type=int, default=1024, help="1024 loads a Llama of 6.4 GB, and saves 8 GiB"
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", nargs="+", choices=list(JOBS), default=list(JOBS))
    servers = ["throttled", "minio"]
    parser.add_argument("--servers", nargs="+", choices=servers, default=servers)
    parser.add_argument("--by", nargs="+", help="only the clients whose names begin so")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--run", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.run:
        print(json.dumps(measure_here(*json.loads(args.run))))
        return

    figures: list[Figure] = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if "load" in args.jobs:
            write_model(folder, args.mib)
        files = {MODEL + path.name: path for path in sorted(folder.iterdir())}
        for kind in args.servers:
            try:
                server = Throttled(files) if kind == "throttled" else Minio(files, folder / kind)
            except (ImportError, FileNotFoundError) as error:
                print(f"Couldn't run MinIO: {error}", flush=True)
                continue
            with contextlib.closing(server):
                for job in args.jobs:
                    figures += compare(server, job, folder, args)
    print(*summary(figures), sep="\n")


if __name__ == "__main__":
    main()
