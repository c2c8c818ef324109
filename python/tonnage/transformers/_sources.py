"""Opens the files that transformers has found, and those that only Tonnage reads."""

import contextlib
import dataclasses
import functools
import json
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers.utils import cached_file

from .._files import Checkpoint, Dequantize
from .._frameworks import open_checkpoint

_WEIGHT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_SCHEME_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


@dataclasses.dataclass
class Found:
    """The files of one model's weights, and their index's metadata."""

    files: list[str]
    metadata: Mapping[str, Any] | None
    is_ours: bool = False
    """Whether transformers can't read them by itself."""
    not_found: str | None = None
    """transformers' error, if it found no weights in the folder and Tonnage chose this file."""

    def path_to_open(self) -> str | None:
        """The file, or the index of the shards. A folder may hold several."""
        if self.metadata is None:
            return self.files[0]
        for index in sorted(pathlib.Path(self.files[0]).parent.glob("*.index*.json")):
            try:
                if json.loads(index.read_bytes())["weight_map"] == self.metadata["weight_map"]:
                    return str(index)
            except (OSError, ValueError, KeyError, TypeError):
                continue  # transformers has read the index that is sought, so this is another.
        return None

    @functools.cached_property
    def checkpoint(self) -> Checkpoint | None:
        """None if transformers may see more in the files than Tonnage does."""
        if (path := self.path_to_open()) is None:
            return None
        try:
            checkpoint = open_checkpoint(path)
        except ValueError:
            if self.files[0].endswith(".safetensors"):
                raise
            return None  # PyTorch may have been told to allow the pickle's classes.
        return None if checkpoint.left_out else checkpoint


def open_each(files: list[str]) -> Iterator[Checkpoint]:
    """Those of the files that Tonnage can list. transformers has read them all."""
    for file in files:
        with contextlib.suppress(ValueError):
            yield open_checkpoint(file)


def as_ours(checkpoint: Checkpoint, not_found: str | None = None) -> Found:
    """The dtype in its metadata saves transformers a look at the files."""
    floats = (checkpoint.tensors[name].dtype for name in sorted(checkpoint))
    dtype = next((each for each in floats if each in _WEIGHT_DTYPES), "float32")
    found = Found([checkpoint._path], {"dtype": getattr(torch, dtype)}, True, not_found)
    found.checkpoint = checkpoint
    return found


def download_scheme(name: str, download_kwargs: Mapping[str, Any], is_in_config: bool) -> None:
    """Brings the files that may declare a quantisation to the weights' side."""
    for filename in "config.json", *(() if is_in_config else _SCHEME_FILES):
        cached_file(
            name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **download_kwargs,
        )


def decoded(found: Found, dequantize: Dequantize, is_in_config: bool) -> Found:
    """The same if there is nothing to decode."""
    if (path := found.path_to_open()) is None:
        raise ValueError(f"{found.files[0]}: dequantize needs the shards beside their index")
    checkpoint = open_checkpoint(path, dequantize=dequantize)
    if checkpoint.tensors != Checkpoint(path).tensors:
        return as_ours(checkpoint)
    # Without their scales, codes would pass for weights.
    for name, stored in checkpoint.tensors.items() if is_in_config else ():
        is_weight = name.rpartition(".")[2].startswith(("weight", "qweight"))
        if is_weight and len(stored.shape) > 1 and stored.dtype not in _WEIGHT_DTYPES:
            raise ValueError(
                f"{path}: can't decode {name!r}, which holds {stored.dtype}, as the config.json"
                " beside it has no quantization_config at its top level"
            )
    return found
