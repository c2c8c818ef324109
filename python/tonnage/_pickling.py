"""Pickles of storages, arrays and open checkpoints.

Stored pickles name this module and its `restore` functions, so those stay for good. The first
argument of each is the version of the format. In version 1 a storage is its dtype's name, its
device's name and its little-endian bytes, and an array is a storage, a shape, strides in bytes,
and None or an opaque dtype's name and shape. A checkpoint is its absolute path or its URL, the
keywords that it was opened with, and its files' sizes and times of change.
"""

import pickle
from typing import Any

from ._core import Array, Storage
from ._remote import shown

VERSION = 1


def reduce(x: Storage | Array, protocol: int) -> tuple[Any, ...]:
    if isinstance(x, Array):
        return restore_array, (VERSION, x.storage, x.shape, x.strides, x.opaque)
    data = pickle.PickleBuffer(x.cpu().view("uint8")) if protocol >= 5 else x.tobytes()
    return restore_storage, (VERSION, str(x.dtype), x.device, data)


def _check(version: int) -> None:
    if version != VERSION:
        raise ValueError(
            f"this pickle has version {version} of Tonnage's format, and this release reads only "
            f"version {VERSION}; upgrade Tonnage"
        )


def restore_storage(version: int, *parts: Any) -> Storage:
    _check(version)
    dtype, device, data = parts
    source = Storage.from_buffer(data)  # As bytes, because it needn't be aligned.
    storage = Storage(len(source) // Storage(0, dtype).element_size(), dtype, device)
    storage.view("uint8").copy_(source)
    return storage


def restore_array(version: int, *parts: Any) -> Array:
    _check(version)
    storage, shape, strides, opaque = parts
    return Array.from_bytes(storage, *opaque) if opaque else Array(storage, shape, strides)


def restore_checkpoint(version: int, *parts: Any) -> Any:
    from ._files import Checkpoint  # That module imports this one.

    _check(version)
    path, options, stamp = parts
    checkpoint = Checkpoint(path, **options)
    if checkpoint._open().stamp() != stamp:
        fault = "its files have changed since it was pickled; open it again"
        raise ValueError(f"{shown(path)}: {fault}")
    return checkpoint
