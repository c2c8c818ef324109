"""The ways to get a folder of safetensors shards onto a GPU: ours, and each rival's settings."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from figures import FROM_PYTHON, LOAD_FILE, SAFE_OPEN

Loader = Callable[[Any, Path], dict[str, Any]]
"""Takes its package, which is imported before the clock starts, and the folder."""


def shards(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("*.safetensors")))


def pickled(folder: Path) -> Path:
    """The same tensors, from torch.save."""
    return folder / "model.pt"


def with_torch_load(package: Any, folder: Path, mmap: bool = False) -> dict[str, Any]:
    return dict(package.load(pickled(folder), "cuda", weights_only=True, mmap=mmap))


def by_tensor(package: Any, folder: Path) -> dict[str, Any]:
    tensors = {}
    for shard in shards(folder):
        with package.safe_open(shard, "pt", "cuda:0") as file:
            for name in file.offset_keys():
                tensors[name] = file.get_tensor(name)
    return tensors


def with_prefetch(package: Any, folder: Path, threads: int) -> dict[str, Any]:
    files = [package.safe_open(shard, "pt", "cuda:0") for shard in shards(folder)]
    loaders = [file.prefetch(threads=threads) for file in files]
    return {name: tensor for loader in loaders for name, tensor in loader}


def with_fastsafetensors(package: Any, folder: Path, direct: bool, parts: int) -> dict[str, Any]:
    """By default it would pass the page cache by, and read each file with one thread."""
    os.environ["FASTSAFETENSORS_ODIRECT"] = str(int(direct))
    loader = package.SafeTensorsFileLoader(None, "cuda:0", nogds=True)
    loader.add_filenames({0: shards(folder)})
    largest = max(Path(shard).stat().st_size for shard in shards(folder))
    buffers = loader.copy_files_to_device(max_copy_block_size=largest // parts + 1)
    return {name: buffers.get_tensor(name) for name in loader.get_keys()}


def with_instanttensor(package: Any, folder: Path, backend: str) -> dict[str, Any]:
    os.environ["INSTANTTENSOR_BACKEND"] = backend
    with package.safe_open(shards(folder), "pt", 0) as file:
        return dict(file.tensors())


def with_runai(package: Any, folder: Path, threads: int) -> dict[str, Any]:
    os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(threads)
    with package.SafetensorsStreamer() as streamer:
        streamer.stream_files(shards(folder), owned=False)
        return {name: tensor.to("cuda:0") for name, tensor in streamer.get_tensors()}


OURS: dict[str, tuple[str, Loader]] = {
    FROM_PYTHON: ("tonnage", lambda tn, folder: tn.load(folder, "cuda")),
    LOAD_FILE: ("tonnage.torch", lambda package, folder: package.load_file(folder, "cuda")),
}
OURS_BY_TENSOR: dict[str, tuple[str, Loader]] = {
    FROM_PYTHON: ("tonnage", lambda tn, folder: dict(tn.open(folder).items("cuda"))),
    SAFE_OPEN: ("tonnage", by_tensor),
}
OURS_PICKLED: dict[str, tuple[str, Loader]] = {
    FROM_PYTHON: ("tonnage", lambda tn, folder: tn.load(pickled(folder), "cuda")),
    "Tonnage, torch.load": ("tonnage.torch", with_torch_load),
}
RIVALS_PICKLED: dict[str, tuple[str, Loader]] = {
    "PyTorch": ("torch", with_torch_load),
    "PyTorch, mapped": ("torch", functools.partial(with_torch_load, mmap=True)),
}


def rivals(cores: int, cold: bool) -> dict[str, tuple[str, Loader]]:
    """Those that are installed, at the settings that suit so many cores and that cache."""
    ways: dict[str, tuple[str, Loader]] = {"safetensors": ("safetensors", by_tensor)}
    for threads in {max(cores // 4, 1), max(cores // 2, 1)}:
        if has_prefetch():
            load = functools.partial(with_prefetch, threads=threads)
            ways[f"safetensors, prefetch with {threads} threads a file"] = "safetensors", load
        load = functools.partial(with_fastsafetensors, direct=False, parts=threads)
        ways[f"fastsafetensors, {threads} parts a file"] = "fastsafetensors", load
    if cold:
        load = functools.partial(with_fastsafetensors, direct=True, parts=4)
        ways["fastsafetensors, direct"] = "fastsafetensors", load
    for backend in "MMAP", *["URING,AIO"] * cold:
        load = functools.partial(with_instanttensor, backend=backend)
        ways[f"InstantTensor, {backend}"] = "instanttensor", load
    ways["Run:ai"] = "runai_model_streamer", functools.partial(with_runai, threads=cores)
    return {by: way for by, way in ways.items() if importlib.util.find_spec(way[0])}


def has_prefetch() -> bool:
    return bool(importlib.util.find_spec("safetensors")) and hasattr(
        importlib.import_module("safetensors").safe_open, "prefetch"
    )
