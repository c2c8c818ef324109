"""A reader, a writer and a stager for torch.distributed.checkpoint, in that engine's own format."""

import collections
import copy
import dataclasses
import io
import os
import re
import uuid
from pathlib import Path
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import LoadItemType
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from .. import _core
from .._warnings import warn
from ._containers import leaves
from ._pages import give_back_when_dropped, use_huge_pages
from ._pickled import Entry, alignment, entries_of
from ._tensors import converts_alike, is_plain

__all__ = ["Reader", "Stager", "Writer"]


def _finished(value: object) -> Any:
    future: Any = Future()
    future.set_result(value)
    return future


def _local_folder(path: Any) -> Any:
    if "://" in os.fspath(path):
        raise ValueError(f"{path}: Tonnage takes a folder's path, not a URL")
    return path


class Stager(BlockingAsyncStager):
    """Copies a state to the host for `async_save`, at the link's speed and without pinning it."""

    def __init__(self) -> None:
        super().__init__()

    def stage(self, state_dict: Any) -> Any:
        staged: dict[int, Any] = {}
        dsts, srcs = [], []

        def on_host(x: torch.Tensor) -> Any:
            if not is_plain(x):
                return x.to("cpu", copy=True)
            srcs.append(x)
            dsts.append(torch.empty(x.shape, dtype=x.dtype, device="cpu"))
            return dsts[-1]

        for x in {id(x): x for x in leaves(state_dict) if isinstance(x, torch.Tensor)}.values():
            if isinstance(x, DTensor):
                staged[id(x)] = x.detach()
                staged[id(x)]._local_tensor = on_host(x._local_tensor.detach())
            elif isinstance(x, ShardedTensor):
                staged[id(x)] = BlockingAsyncStager().stage({"": x})[""]
            else:
                staged[id(x)] = on_host(x.detach())
        use_huge_pages(dsts)
        give_back_when_dropped(dsts)
        _core.copy_many(dsts, srcs)
        return copy.deepcopy(state_dict, staged)


class _ReplacingFileSystem(filesystem.FileSystem):
    """PyTorch removes the old metadata before it names the new. A kill in between loses both."""

    def rm_file(self, path: Any) -> None:
        pass

    def rename(self, path: Any, new_path: Any) -> None:
        Path(path).replace(new_path)
        folder = os.open(Path(new_path).parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def _alone(x: torch.Tensor) -> torch.Tensor:
    """The same values in a storage that holds nothing else, with no copy if they lie so."""
    if not is_plain(x):
        return x.to("cpu", copy=True)
    x = x.contiguous()
    begin = x.storage_offset() * x.itemsize
    if x.untyped_storage().nbytes() == x.nbytes:
        return x
    return x.new_empty(0).set_(x.untyped_storage()[begin : begin + x.nbytes], 0, x.shape)


class Writer(filesystem.FileSystemWriter):
    """In place of FileSystemWriter. It is also the stager of an `async_save` that is given it.

    An old checkpoint in the folder stays whole until all ranks have written the new one.
    """

    def __init__(self, path: str | os.PathLike[str], *, overwrite: bool = True) -> None:
        super().__init__(_local_folder(path), overwrite=overwrite)
        self.fs = _ReplacingFileSystem()

    def stage(self, state_dict: Any) -> Any:
        return Stager().stage(state_dict)

    def write_data(self, plan: Any, planner: Any) -> Any:
        name = f"{plan.storage_data.prefix}0.distcp"
        if Path(self.path, name).exists():
            name = f"{plan.storage_data.prefix}0_{uuid.uuid4().hex[:12]}.distcp"
        archives = []
        for item in plan.items:
            data = planner.resolve_data(item)
            is_bytes = isinstance(data, io.BytesIO)
            archives.append(
                [Entry("", data.getvalue())] if is_bytes else entries_of(_alone(data.detach()))
            )
        if not archives:
            return _finished([])
        sizes = _core._save_archives(
            Path(self.path, name), archives, alignment=alignment(), progress=None, on_warning=warn
        )
        results, offset = [], 0
        for item, size in zip(plan.items, sizes, strict=True):
            place = filesystem._StorageInfo(name, offset, size)
            results.append(WriteResult(item.index, size, place))
            offset += size
        return _finished(results)

    def finish(self, metadata: Any, results: Any) -> None:
        super().finish(metadata, results)
        # The old checkpoint's files go, and failed saves', unless other metadata may list them.
        is_whole = getattr(self, "use_collectives", True)
        if any(Path(self.path).glob("__*.metadata" if is_whole else ".metadata")):
            return
        kept = {each.storage_data.relative_path for of_rank in results for each in of_rank}
        ranks = "[0-9]+" if is_whole else self.rank
        own = re.compile(rf"__{ranks}_[0-9]+(_[0-9a-f]{{12}})?\.distcp")
        for path in Path(self.path).iterdir():
            if own.fullmatch(path.name) and path.name not in kept:
                path.unlink(missing_ok=True)


class Reader(filesystem.FileSystemReader):
    """In place of FileSystemReader. Each rank reads only its own slices, into its tensors."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(_local_folder(path))

    def read_data(self, plan: Any, planner: Any) -> Any:
        by_file, others = collections.defaultdict(list), []
        for item in plan.items:
            place = self.storage_data[item.storage_index]
            is_tensor = item.type != LoadItemType.BYTE_IO and not place.transform_descriptors
            (by_file[place.relative_path] if is_tensor else others).append(item)
        for name, items in by_file.items():
            others += self._read_file(Path(self.path, name), items, planner)
        return super().read_data(dataclasses.replace(plan, items=others), planner)

    def _read_file(self, path: Path, items: list[Any], planner: Any) -> list[Any]:
        """Returns the items that only PyTorch can read."""
        places = [self.storage_data[item.storage_index] for item in items]
        file = _core._open_embedded(path, sorted({(each.offset, each.length) for each in places}))
        dtypes = {row[0]: getattr(torch, row[1]) for row in file.tensors() if not row[4]}
        others, filled, requests = [], [], []
        taken: set[int] = set()
        for item, place in zip(items, places, strict=True):
            if (dtype := dtypes.get(str(place.offset))) is None:
                others.append(item)
                continue
            dst = planner.resolve_tensor(item).detach()
            if dst.shape != item.lengths:
                fault = f"is stored as {tuple(item.lengths)}, and wanted as {tuple(dst.shape)}"
                raise ValueError(f"{path}: {item.storage_index.fqn!r} {fault}")
            # Tied weights come twice, and one batch writes no memory twice.
            is_direct = is_plain(dst) and converts_alike(dtype, dst.dtype)
            is_direct = is_direct and dst.data_ptr() not in taken
            taken.add(dst.data_ptr() if is_direct else 0)
            read = dst if is_direct else torch.empty(dst.shape, dtype=dtype, device="cpu")
            box = [(*each, 1) for each in zip(item.storage_offsets, item.lengths, strict=True)]
            requests.append((str(place.offset), read, box, None))
            filled.append((item, dst, read))
        file.read_boxes(requests)
        for item, dst, read in filled:
            planner.commit_tensor(item, dst if read is dst else dst.copy_(read))
        return others
