"""Tonnage for PyTorch: drop-ins for its loads, saves and moves, an allocator, and offloading."""

import importlib
from typing import Any

from ._allocator import use_allocator
from ._files import load_file, save_file
from ._load import load
from ._models import load_model, save_model
from ._offload import attach, offload, weights_of
from ._region import region
from ._save import save, save_async, save_file_async
from ._to import to

__all__ = [
    "attach",
    "load",
    "load_file",
    "load_model",
    "offload",
    "region",
    "save",
    "save_async",
    "save_file",
    "save_file_async",
    "save_model",
    "to",
    "use_allocator",
    "weights_of",
]


def __getattr__(name: str) -> Any:
    if name == "dcp":  # torch.distributed.checkpoint takes a second to import.
        return importlib.import_module(".dcp", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
