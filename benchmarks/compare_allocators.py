"""Run the allocator benchmark on Tonnage's pool, and on each rival that is installed."""

import argparse
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

RIVALS = Path(__file__).parent / "rivals"

PYTORCH_GROWTH = """
import time, torch
step = 128 << 20
storage = torch.UntypedStorage(step, device="cuda")
torch.cuda.synchronize()
start = time.perf_counter()
for steps in range(2, 65):
    storage.resize_(steps * step)
torch.cuda.synchronize()
time_ms = 1e3 * (time.perf_counter() - start)
reserved = torch.cuda.max_memory_reserved() / 2**30
print(f"  grow to 8 GiB, reserving {reserved:.2f} GiB: {time_ms:.1f} ms")
"""


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def build_adapter(name: str, includes: list[Path], libraries: list[Path], folder: Path) -> Path:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        sys.exit("The rivals' adapters need the CUDA toolkit's headers: put nvcc on the PATH.")
    toolkit = Path(nvcc).resolve().parent.parent
    adapter = folder / f"{name}.so"
    command = ["g++", "-O2", "-std=c++20", "-shared", "-fPIC", str(RIVALS / f"{name}.cpp")]
    command += [f"-I{path}" for path in [*includes, toolkit / "include"]]
    command += ["-Wl,--no-as-needed"]
    for library in libraries:
        command += [str(library), f"-Wl,-rpath,{library.parent}"]
    command += [f"-L{toolkit}/lib64", f"-Wl,-rpath,{toolkit}/lib64", "-lcudart"]
    subprocess.run([*command, "-o", str(adapter)], check=True)
    return adapter


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench_allocators", help="the program of that name in the build")
    parser.add_argument("traces", nargs="*", help="CSV files, as for `tonnage replay`")
    args = parser.parse_args()

    def run(title: str, subject: str | Path, **settings: str) -> None:
        print(title, flush=True)
        for trace in [[], *([path] for path in args.traces)]:
            command = [args.bench_allocators, str(subject), *trace]
            subprocess.run(command, env=os.environ | settings, check=False)

    run("Tonnage", "tonnage")
    run("cudaMallocAsync, keeping freed memory", "cudaMallocAsync")
    with tempfile.TemporaryDirectory() as folder:
        if torch := package_folder("torch"):
            libraries = [torch / "lib/libc10_cuda.so", torch / "lib/libc10.so"]
            adapter = build_adapter("pytorch", [torch / "include"], libraries, Path(folder))
            for expandable in (False, True):
                setting = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
                version = importlib.metadata.version("torch")
                run(f"PyTorch {version}, expandable segments {expandable}", adapter, **setting)
                command = [sys.executable, "-c", PYTORCH_GROWTH]
                subprocess.run(command, env=os.environ | setting, check=False)
        if (rmm := package_folder("librmm")) and (logger := package_folder("rapids_logger")):
            includes = [rmm / "include", rmm / "include/rapids", logger / "include"]
            libraries = [rmm / "lib64/librmm.so", logger / "lib64/librapids_logger.so"]
            adapter = build_adapter("rmm", includes, libraries, Path(folder))
            run(f"RMM {(rmm / 'VERSION').read_text().strip()}'s pool", adapter)


if __name__ == "__main__":
    main()
