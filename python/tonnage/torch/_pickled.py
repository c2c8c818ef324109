"""Turns an object into the entries of the zip archive that torch.save would write."""

import io
import pickle
import sys
from typing import Any, NamedTuple

import torch
from torch import serialization

_ROOT = "archive/"
_STORAGES = torch.storage.TypedStorage, torch.UntypedStorage


class Entry(NamedTuple):
    """An empty name stands for bytes outside any archive."""

    name: str
    data: bytes | torch.UntypedStorage
    is_lent: bool = False


def alignment() -> int:
    return int(serialization._get_storage_alignment())


def _within_reach(storage: torch.UntypedStorage) -> torch.UntypedStorage:
    return storage if storage.device.type in ("cpu", "cuda") else storage.cpu()


class _Storages:
    """Numbers the storages that a pickle refers to, so that tied tensors stay tied."""

    def __init__(self) -> None:
        self.found: dict[int, tuple[str, torch.UntypedStorage]] = {}
        self._dtypes: dict[int, torch.dtype] = {}

    def persistent_id(self, x: Any) -> tuple[Any, ...] | None:
        if not isinstance(x, _STORAGES):
            return None
        if isinstance(x, torch.storage.TypedStorage):
            storage, dtype, count = x._untyped_storage, x.dtype, x._size()
            kind = getattr(torch, x._pickle_storage_type())
        else:
            storage, dtype, count, kind = x, torch.uint8, x.nbytes(), torch.UntypedStorage
        address = storage.data_ptr()
        if address and self._dtypes.setdefault(address, dtype) != dtype:
            raise RuntimeError(
                f"tensors of {self._dtypes[address]} and {dtype} view the same data as different "
                "types, which PyTorch's files can't hold; clone one of them"
            )
        key, _ = self.found.setdefault(storage._cdata, (str(len(self.found)), storage))
        return "storage", kind, key, serialization.location_tag(storage), count


def entries_of(
    x: object,
    pickle_module: Any = pickle,
    protocol: int = serialization.DEFAULT_PROTOCOL,
    has_byteorder: bool = True,
) -> list[Entry]:
    """The storages' entries share their memory. All else is as it is at this moment."""
    storages = _Storages()
    # Pickle's own class takes no attribute on an instance.
    members = {"persistent_id": staticmethod(storages.persistent_id)}
    type("Pickler", (pickle_module.Pickler,), members)(
        pickled := io.BytesIO(), protocol=protocol
    ).dump(x)
    found = storages.found
    vars(storages).clear()  # The class holds it until the next collection.
    return [
        Entry(_ROOT + "data.pkl", pickled.getvalue()),
        *[Entry(_ROOT + "byteorder", sys.byteorder.encode())] * has_byteorder,
        *(Entry(f"{_ROOT}data/{key}", _within_reach(storage)) for key, storage in found.values()),
        Entry(_ROOT + "version", b"3\n"),
    ]
