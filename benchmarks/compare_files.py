"""Run the file benchmark on Tonnage, and the same load and save with safetensors."""

import argparse
import importlib
import itertools
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

SIZE = 1 << 28
WIDTH = 1024
ROWS = (1, 3 * 1024, 3, 1024, 1, 1, 4 * 1024, 4, 4 * 1024, 1)  # As in cli/synthetic.cpp.


def measure(title: str, work: Callable[[], object], prepare: Callable[[], object]) -> None:
    speeds = []
    for _ in range(4):
        prepare()
        start = time.perf_counter()
        work()
        speeds.append(4 * SIZE / (time.perf_counter() - start) / 1e9)
    warm = speeds[1:]
    print(f"  {title:40} {statistics.median(warm):6.2f} GB/s ({min(warm):.2f} to {max(warm):.2f})")


def run_safetensors() -> None:
    torch = importlib.import_module("torch")
    files = importlib.import_module("safetensors.torch")
    version = importlib.import_module("safetensors").__version__
    print(f"safetensors {version} with PyTorch {torch.__version__}")
    layers = {}
    rows_left = SIZE // WIDTH
    for index, rows in enumerate(itertools.cycle(ROWS)):
        if rows_left <= 0:
            break
        layers[str(index)] = torch.rand(min(rows, rows_left), WIDTH, device="cuda")
        rows_left -= rows
    torch.cuda.synchronize()
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder) / "model.safetensors"
        loaded = {}

        def load() -> None:
            loaded.update(files.load_file(path, device="cuda"))
            torch.cuda.synchronize()

        measure(
            "save to tmpfs",
            lambda: files.save_file(layers, path),
            lambda: path.unlink(missing_ok=True),
        )
        measure("load, cached", load, loaded.clear)
    if not all(torch.equal(loaded[name], layer) for name, layer in layers.items()):
        raise SystemExit("safetensors gave wrong values")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bench_files", help="the program of that name in the build")
    subprocess.run([parser.parse_args().bench_files], check=True)
    run_safetensors()


if __name__ == "__main__":
    main()
