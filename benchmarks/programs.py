"""Runs the benchmark programs, each in a process of its own, and gathers their figures."""

import gzip
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import adapters
from figures import Figure, link_before, parsed
from rows import TRACES

HERE = Path(__file__).parent

# The rows of `tonnage bench`, by their keys, where other programs measure the same work.
COMMAND_ROWS = {
    "link": ("Link", "cudaMemcpy"),
    "link_down": ("Link, down", "cudaMemcpy"),
    "cuda_upload": ("Upload", "cudaMemcpy"),
    "cuda_download": ("Download into existing memory", "cudaMemcpy"),
    "load": ("Load a cached file (GPU)", "Tonnage"),
    "load_narrow": ("Load a cached file as bfloat16 (GPU)", "Tonnage"),
    "memory": ("Memory", "cudaMemcpy"),
    "gpu_convert_mean": ("Convert, mean (GPU)", "Tonnage"),
    "gpu_convert_worst": ("Convert, worst pair (GPU)", "Tonnage"),
    "gpu_fill": ("Fill (GPU)", "Tonnage"),
    "host": ("Copy (host)", "memcpy, on all threads"),
}


def has(*packages: str) -> bool:
    return all(importlib.util.find_spec(name) for name in packages)


class Programs:
    """A program that fails is noted in `failures`, and the figures that it gave are kept."""

    def __init__(self, folder: Path, mib: int) -> None:
        self.folder, self.mib = folder, mib
        self.figures: list[Figure] = []
        self.failures: list[str] = []
        self.info: dict[str, Any] = json.loads(
            subprocess.check_output([folder / "tonnage", "info", "--json"])
        )

    def output(self, program: str, *arguments: object, **settings: str) -> str:
        command = (
            [sys.executable, HERE / program] if program.endswith(".py") else [self.folder / program]
        )
        words = [str(each) for each in arguments]
        print(program, *words, file=sys.stderr, flush=True)
        done = subprocess.run(
            [*map(str, command), *words], env=os.environ | settings, capture_output=True, text=True
        )
        if done.returncode != 0:
            cause = done.stderr.strip().rpartition("\n")[2] or f"status {done.returncode}"
            self.failures.append(f"{' '.join([program, *words])}: {cause}")
            print(done.stderr, file=sys.stderr)
        return done.stdout

    def run(self, program: str, *arguments: object, **settings: str) -> None:
        output = self.output(program, *arguments, **settings)
        self.figures += parsed(output)
        for line in output.splitlines():
            if line.startswith("Couldn't run"):
                print(line, file=sys.stderr)

    def command(self) -> None:
        output = self.output("tonnage", "bench", "--json", "--mib", self.mib)
        for row in json.loads(output or "{}").get("rows", []):
            where = " (host)" if row["key"].startswith("host") else ""
            work, by = COMMAND_ROWS.get(row["key"], (row["work"] + where, "Tonnage"))
            self.figures.append(
                Figure(work, by, "GB/s", row["gb_per_second"], row["low"], row["high"])
            )
            if by == "Tonnage" and row["ceiling"] == "link":
                link = (row[f"ceiling_{key}"] for key in ("gb_per_second", "low", "high"))
                self.figures.append(Figure(work, link_before(by), "GB/s", *link))

    def files(self) -> None:
        self.run("bench_files", self.mib)
        self.run("diffs.py", self.folder / "tonnage", self.mib)
        if has("torch", "safetensors"):
            self.run("torch_files.py", self.mib)

    def host_conversions(self) -> None:
        self.run("conversions.py", "cpu", max(self.mib // 4, 1), self.info["threads"])

    def layouts(self) -> None:
        self.run("scaling.py")
        self.run("pool_scaling.py", self.folder / "tonnage", "cpu")
        for device in "cpu", *["cuda"] * bool(self.info["gpus"]):
            if has("torch"):
                self.run("layouts.py", self.mib, device)
            for mib in 2 * self.mib // 10, 2 * self.mib:
                self.run("scaling.py", mib, device)

    def decoding(self) -> None:
        if has("torch", "gguf", "transformers", "compressed_tensors"):
            # One of the references has only one thread.
            self.run("decoding.py", self.mib, "cpu", 1, TONNAGE_NUM_THREADS="1")
            if self.info["gpus"]:
                kernels = self.folder / "bench_decode"
                self.run("decoding.py", self.mib, "cuda", self.info["threads"], kernels)

    def host_calls(self) -> None:
        if has("torch", "safetensors"):
            self.run("host_calls.py")

    def interfaces(self) -> None:
        if has("torch", "safetensors"):
            self.run("interfaces.py")

    def stores(self) -> None:
        if has("torch", "safetensors"):
            self.run("stores.py", "--mib", self.mib)

    def transfers(self) -> None:
        self.run("bench_thrust_and_cub", self.mib)
        if has("torch"):
            self.run("torch_transfers.py", self.mib)
        if has("cupy"):
            self.run("cupy_transfers.py", self.mib)

    def first_loads(self) -> None:
        if has("torch"):
            self.run("first_loads.py", self.mib)

    def gpu_conversions(self) -> None:
        self.run("conversions.py", "cuda", self.mib, self.info["threads"])

    def copies(self) -> None:
        self.run("bench_copies", 4 * self.mib)

    def conditions(self) -> None:
        for condition in "callers", *3 * ("first", "first-cuda"):
            self.run("bench_conditions", self.mib, condition)
        cores = os.sched_getaffinity(0)
        try:
            for count in (each for each in (2, 4, 8) if each <= len(cores)):
                os.sched_setaffinity(0, sorted(cores)[:count])
                self.run("bench_conditions", self.mib, "cores", TONNAGE_NUM_THREADS=str(count))
        finally:
            os.sched_setaffinity(0, cores)

    def allocators(self) -> None:
        self.run("python_allocation.py", "pairs")
        self.run("pool_scaling.py", self.folder / "tonnage", "cuda")
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            traces = [folder / f"{trace}.csv" for trace in TRACES]
            for trace in traces:
                trace.write_bytes(gzip.decompress((HERE / f"traces/{trace.name}.gz").read_bytes()))

            def measure(subject: object, by: str, **settings: str) -> None:
                for job in "speed", *traces:
                    self.run("bench_allocators", subject, by, job, **settings)

            measure("tonnage", "Tonnage")
            measure("cudaMallocAsync", "cudaMallocAsync")
            if adapter := self.built(adapters.for_pytorch, folder):
                for by, expands in ("PyTorch", False), ("PyTorch, expandable segments", True):
                    setting = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expands}"}
                    measure(adapter, by, **setting)
                    self.run("python_allocation.py", "growth", by, **setting)
            if adapter := self.built(adapters.for_rmm, folder):
                measure(adapter, "RMM")

    def regions(self) -> None:
        if has("torch"):
            self.run("regions.py", 8 * self.mib)

    def saves(self) -> None:
        if has("torch"):
            self.run("saves.py", 8 * self.mib)

    def models(self) -> None:
        if has("torch", "transformers", "accelerate"):
            self.run("pretrained.py", self.mib)
            self.run("offload.py", self.mib)

    def frameworks(self) -> None:
        if has("torch", "transformers", "accelerate", "diffusers"):
            self.run("pipelines.py", self.mib)
        if has("torch", "transformers", "accelerate", "lightning"):
            self.run("training_saves.py", "--folder", "/dev/shm", *["--small"] * (self.mib < 1024))

    def residency(self) -> None:
        if has("torch", "transformers", "accelerate", "gguf", "diffusers", "peft"):
            self.run("residency.py", *["--small"] * (self.mib < 1024))

    def built(self, build: Callable[[Path], Path | None], folder: Path) -> Path | None:
        try:
            return build(folder)
        except (OSError, RuntimeError, subprocess.CalledProcessError) as error:
            self.failures.append(f"adapters.{build.__name__}: {error}")
            return None


HOST_PARTS = (
    Programs.command,
    Programs.files,
    Programs.host_conversions,
    Programs.layouts,
    Programs.decoding,
    Programs.host_calls,
    Programs.interfaces,
    Programs.stores,
)
GPU_PARTS = (
    Programs.first_loads,
    Programs.transfers,
    Programs.gpu_conversions,
    Programs.copies,
    Programs.conditions,
    Programs.allocators,
    Programs.regions,
    Programs.saves,
    Programs.models,
    Programs.frameworks,
    Programs.residency,
)
