"""Gives transformers, which reads no URL, a local folder with a remote model's small files."""

import contextlib
import hashlib
import os
import pathlib
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig

from .. import _core
from .._remote import Remote, joined, shown

_MOST_BYTES = 64 << 20


def _fetch(url: str, remote: Remote | None, to: pathlib.Path) -> None:
    file = _core._open_file(url, remote)
    if file.size > _MOST_BYTES:
        raise ValueError(f"{shown(url)} has {file.size} bytes, over the limit of {_MOST_BYTES}")
    to.write_bytes(file.read(0, file.size))


@contextlib.contextmanager
def small_files(url: str, remote: Remote | None, kwargs: Mapping[str, Any]) -> Iterator[str]:
    """A temporary folder with the configs, and with the model's code if the caller trusts that."""
    optional = ["generation_config.json"]
    if kwargs.get("trust_remote_code"):
        listed = _core._list_folder(url, remote)
        optional += [name for name in listed if name.endswith(".py") and "/" not in name]
    with tempfile.TemporaryDirectory(prefix="tonnage-") as temporary:
        # transformers keeps a model's code under the name of its folder.
        folder = pathlib.Path(temporary, "url_" + hashlib.sha256(os.fsencode(url)).hexdigest()[:16])
        folder.mkdir()
        if kwargs.get("config") is None:
            _fetch(joined(url, "config.json"), remote, folder / "config.json")
        for name in optional:
            with contextlib.suppress(FileNotFoundError):
                _fetch(joined(url, name), remote, folder / name)
        yield str(folder)


def rename(model: Any, folder: str, url: str) -> None:
    """Puts the URL in the temporary folder's place, in the model, its parts and their configs."""
    for module in model.modules() if isinstance(model, torch.nn.Module) else ():
        owners: list[Any] = [module, getattr(module, "config", None)]
        for owner in owners:
            is_named = isinstance(owner, torch.nn.Module | PreTrainedConfig)
            if is_named and getattr(owner, "name_or_path", None) == folder:
                owner.name_or_path = shown(url)
