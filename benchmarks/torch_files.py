"""Loads and saves of PyTorch's tensors, beside safetensors and fastsafetensors. Takes MiB."""

import importlib.util
import os
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import tonnage as tn
import tonnage.torch
import torch
from figures import FROM_PYTHON, print_figure
from with_torch import DEVICE, all_equal, as_layers, print_link, random_weights, speeds

Layers = dict[str, torch.Tensor]
WHERE = "GPU" if DEVICE == "cuda" else "host"


def load_with_safetensors(path: Path) -> Layers:
    layers: Layers = safetensors.torch.load_file(path, DEVICE)
    # On the host it only maps the file, and reads nothing.
    return layers if DEVICE == "cuda" else {name: each.clone() for name, each in layers.items()}


def load_with_fastsafetensors(path: Path, opened: list[Any]) -> Layers:
    """The tensors lie in buffers, which go into `opened` to be closed later.

    By default it would pass the page cache by, and read the file with one thread.
    """
    from fastsafetensors import SafeTensorsFileLoader

    os.environ["FASTSAFETENSORS_ODIRECT"] = "0"
    loader = SafeTensorsFileLoader(None, "cuda:0" if DEVICE == "cuda" else DEVICE, nogds=True)
    loader.add_filenames({0: [str(path)]})
    buffers = loader.copy_files_to_device(max_copy_block_size=path.stat().st_size // 16 + 1)
    opened += [buffers, loader]
    return {name: buffers.get_tensor(name) for name in loader.get_keys()}


def compare_saves(layers: Layers, nbytes: int) -> None:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        path = Path(folder) / "model.safetensors"

        def timed(save: Callable[[Layers, Path], object]) -> list[float]:
            return speeds(
                nbytes,
                lambda: save(layers, path),
                lambda _: all_equal(safetensors.torch.load_file(path), layers),
                lambda: path.unlink(missing_ok=True),
                runs=3,
            )

        print_figure(f"Save to tmpfs ({WHERE})", FROM_PYTHON, timed(tn.torch.save_file))
        print_figure(f"Save to tmpfs ({WHERE})", "safetensors", timed(safetensors.torch.save_file))


def compare_loads(layers: Layers, weights: torch.Tensor) -> None:
    opened: list[Any] = []

    def close() -> None:
        while opened:
            opened.pop(0).close()

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        tn.torch.save_file(layers, path)
        path.read_bytes()
        loads = {
            FROM_PYTHON: lambda: tn.torch.load_file(path, DEVICE),
            "safetensors": lambda: load_with_safetensors(path),
        }
        if importlib.util.find_spec("fastsafetensors"):
            loads["fastsafetensors"] = lambda: load_with_fastsafetensors(path, opened)
        work = f"Load a cached file ({WHERE})"
        if DEVICE == "cuda":
            print_link(work, weights)
        for by, load in loads.items():
            values = speeds(weights.nbytes, load, lambda got: all_equal(got, layers), close)
            print_figure(work, by, values)
        close()


def main() -> None:
    weights = random_weights(int(sys.argv[1])).to(DEVICE)
    layers = as_layers(weights)
    compare_saves(layers, weights.nbytes)
    compare_loads(layers, weights)


if __name__ == "__main__":
    main()
