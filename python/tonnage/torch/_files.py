"""Loads and saves dicts of tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _core
from .._files import AnyPath, Checkpoint, Patterns, row_major
from .._peers import dtype_name
from . import _ranks
from ._tensors import aliases, as_device, empty

# The dtypes that Tonnage only carries: PyTorch's name, and the values in one of its elements.
_CARRIED = {
    "F4": ("float4_e2m1fn_x2", 2),
    "F8_E8M0": ("float8_e8m0fnu", 1),
    "F8_E4M3FNUZ": ("float8_e4m3fnuz", 1),
    "F8_E5M2FNUZ": ("float8_e5m2fnuz", 1),
}


def _carried_dtype(tensor: str, carried: str) -> torch.dtype:
    name, _ = _CARRIED.get(carried, ("", 0))
    if not hasattr(torch, name):
        raise TypeError(
            f"tensor {tensor!r} holds {carried}, which this PyTorch has no dtype for; "
            "tonnage.load gives its bytes"
        )
    return getattr(torch, name)


def _as_saved(tensor: torch.Tensor) -> object:
    own = dtype_name(tensor.dtype)
    for carried, (name, count) in _CARRIED.items():
        if name == own:
            storage = _core.to(tensor.detach().view(torch.uint8)).contiguous().storage
            shape = [*tensor.shape[:-1], *(count * size for size in tensor.shape[-1:])]
            return _core.Array.from_bytes(storage, carried, shape)
    return tensor


def check_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        raise ValueError(f'backend is "mmap" or "pread", not {backend!r}')


def load_file(
    filename: AnyPath,
    device: Any = "cpu",
    *,
    dtype: object = None,
    keep: Patterns = (),
    group: Any = None,
    backend: str = "pread",
) -> dict[str, torch.Tensor]:
    """Loads anything that `tonnage.open` takes, as safetensors.torch.load_file does a file.

    `dtype` and `keep` are those of `tonnage.load`. With a torch.distributed `group`, all its ranks
    make this call; each reads a share of the bytes, and all get the whole. `backend` is there for
    code written for safetensors, and changes nothing.
    """
    check_backend(backend)
    device = as_device(device)
    reached = device if device.type == "cuda" else torch.device("cpu")
    with _ranks.together(group, reached) as facts:
        checkpoint = Checkpoint(filename)
        files, rows = checkpoint._open(), checkpoint._rows
        carried = {name: _carried_dtype(name, opaque[0]) for name, *_, opaque in rows if opaque}
        dtypes = files.loaded_dtypes(dtype, keep)
        tensors = {
            name: empty(shape, getattr(torch, loaded), reached)
            for (name, _, shape, _, _), loaded in zip(rows, dtypes, strict=True)
        }
        if group is not None:
            facts += _ranks.facts_of(checkpoint, tensors)
    if group is None:  # The tensors are new and plain, so their addresses say all.
        stream = torch.cuda.current_stream(reached) if reached.type == "cuda" else None
        files.load_at([x.data_ptr() for x in tensors.values()], dtypes, reached, stream)
    else:
        _ranks.read(checkpoint, tensors, group, reached)
    tensors.update({name: tensors[name].view(each) for name, each in carried.items()})
    return tensors if device == reached else {name: x.to(device) for name, x in tensors.items()}


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    dtype: object = None,
    keep: Patterns = (),
    shard_bytes: int | None = None,
) -> None:
    """Saves tensors of any device and layout, as safetensors.torch.save_file does.

    Tied tensors would come back untied, and are refused: use `save_model`. The other options are
    those of `tonnage.save`.
    """
    if not isinstance(tensors, Mapping):
        raise ValueError(f"save_file takes a dict of tensors, not {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is no tensor, but {type(tensor).__name__}")
    if tied := aliases(tensors):
        pairs = ", ".join(f"{name!r} with {kept!r}" for name, kept in tied.items())
        raise RuntimeError(f"some tensors share memory: {pairs}; clone them, or use save_model")
    arrays = {name: _as_saved(tensor) for name, tensor in tensors.items()}
    _core._save(
        filename,
        row_major(arrays, None),
        metadata=metadata or {},
        dtype=dtype,
        keep=keep,
        shard_bytes=shard_bytes,
        any_name=True,
        stream=None,
        progress=None,
        on_overflow=None,
    )
