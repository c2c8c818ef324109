"""`tonnage diff` of two cached files, beside cmp and NumPy. Takes the command's path and MiB."""

import functools
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors
import tonnage as tn
from figures import print_figure, speeds


def succeeds(*command: object) -> bool:
    return subprocess.run([*map(str, command)], stdout=subprocess.DEVNULL).returncode == 0


def agree_in_numpy(a: Path, b: Path, tolerance: float) -> bool:
    with safetensors.safe_open(a, "np") as first, safetensors.safe_open(b, "np") as second:
        pairs = ((first.get_tensor(x), second.get_tensor(x)) for x in sorted(first.keys()))
        if tolerance == 0:
            return all(np.array_equal(x, y) for x, y in pairs)
        return all(np.abs(x - y).max() <= tolerance for x, y in pairs)


def main() -> None:
    command, mib = sys.argv[1], int(sys.argv[2])
    weights = np.random.default_rng(0).random((16, mib * 16, 1024), np.float32)
    layers = {f"layers.{at}.weight": each for at, each in enumerate(weights)}
    with tempfile.TemporaryDirectory() as folder:
        model, copy, half = (Path(folder) / f"{x}.safetensors" for x in ("model", "copy", "half"))
        for path, dtype in (model, None), (copy, None), (half, "float16"):
            tn.save(path, layers, dtype=dtype)
        for work, other, tolerance in (
            ("equal files", copy, 0),
            ("float32 with float16", half, 1e-3),
        ):
            flags = ["--tolerance", tolerance] if tolerance else []
            ways = {
                "Tonnage": functools.partial(succeeds, command, "diff", model, other, *flags),
                "safetensors and NumPy": functools.partial(agree_in_numpy, model, other, tolerance),
            }
            if other == copy:
                ways["cmp"] = functools.partial(succeeds, "cmp", model, copy)
            nbytes = model.stat().st_size + other.stat().st_size
            for by, way in ways.items():
                print_figure(f"Compare {work} (host)", by, speeds(nbytes, way, bool, runs=3))


if __name__ == "__main__":
    main()
