"""Opens the files that transformers has found, and those that only Tonnage reads."""

import contextlib
import json
import pathlib
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from transformers.utils import cached_file

from .._files import Checkpoint, Dequantize
from .._frameworks import open_checkpoint
from .._remote import Remote, shown

_WEIGHT_DTYPES = ("float16", "bfloat16", "float32", "float64")
_SCHEME_FILES = ("hf_quant_config.json", "quantize_config.json", "quant_config.json")


class Found(NamedTuple):
    """A checkpoint that transformers can't read by itself."""

    checkpoint: Checkpoint
    path: str
    not_found: str | None = None
    """transformers' error, if it found no weights in the folder and Tonnage chose this file."""

    def as_found(self) -> tuple[list[str], dict[str, Any]]:
        """The files and an index's metadata, whose dtype saves transformers a look at the files."""
        tensors = self.checkpoint.tensors
        floats = (tensors[name].dtype for name in sorted(tensors))
        dtype = next((each for each in floats if each in _WEIGHT_DTYPES), "float32")
        return [self.path], {"dtype": getattr(torch, dtype)}


def _path_to_open(files: list[str], metadata: Mapping[str, Any] | None) -> str | None:
    """The file, or the index of those shards. A folder may hold several."""
    if metadata is None:
        return files[0]
    for index in sorted(pathlib.Path(files[0]).parent.glob("*.index*.json")):
        try:
            if json.loads(index.read_bytes())["weight_map"] == metadata["weight_map"]:
                return str(index)
        except (OSError, ValueError, KeyError, TypeError):
            continue  # transformers has read the index that is sought, so this is another.
    return None


def open_found(files: list[str], metadata: Mapping[str, Any] | None) -> Checkpoint | None:
    """None if transformers may see more in the files than Tonnage does."""
    if (path := _path_to_open(files, metadata)) is None:
        return None
    try:
        checkpoint = open_checkpoint(path)
    except ValueError:
        if files[0].endswith(".safetensors"):
            raise
        return None  # PyTorch may have been told to allow the pickle's classes.
    return None if checkpoint.left_out else checkpoint


def open_each(files: list[str]) -> Iterator[Checkpoint]:
    """Those of the files that Tonnage can list. transformers has read them all."""
    for file in files:
        with contextlib.suppress(ValueError):
            yield open_checkpoint(file)


def open_other(
    path: str, variant: str | None, dequantize: Dequantize, remote: Remote | None = None
) -> Found:
    checkpoint = open_checkpoint(path, variant=variant, dequantize=dequantize, remote=remote)
    return Found(checkpoint, shown(path))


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


def open_decoded(
    files: list[str], metadata: Mapping[str, Any] | None, dequantize: Dequantize, is_in_config: bool
) -> Found | None:
    """None if there is nothing to decode."""
    if (path := _path_to_open(files, metadata)) is None:
        raise ValueError(f"{files[0]}: dequantize needs the shards beside their index")
    found = open_other(path, None, dequantize)
    if found.checkpoint.tensors != Checkpoint(path).tensors:
        return found
    # Without their scales, codes would pass for weights.
    for name, stored in found.checkpoint.tensors.items() if is_in_config else ():
        is_weight = name.rpartition(".")[2].startswith(("weight", "qweight"))
        if is_weight and len(stored.shape) > 1 and stored.dtype not in _WEIGHT_DTYPES:
            raise ValueError(
                f"{path}: can't decode {name!r}, which holds {stored.dtype}, as the config.json"
                " beside it has no quantization_config at its top level"
            )
    return None
