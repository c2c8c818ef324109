"""A reader, a writer and a stager for torch.distributed.checkpoint, in that engine's own format."""

import collections
import contextlib
import copy
import dataclasses
import io
import os
import pickle
import uuid
from collections.abc import Iterator
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.metadata import (
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.staging import BlockingAsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.distributed.tensor import DTensor
from torch.futures import Future

from .. import _core
from .._remote import Remote, RemoteFile, is_url, joined, open_url, shown
from .._warnings import warn
from ._containers import leaves
from ._dcp_future import watch_future
from ._pickled import Entry, alignment, entries_of
from ._tensors import apart, converts_alike, give_back_when_dropped, is_plain, use_huge_pages

__all__ = ["Reader", "Stager", "Writer"]


def _finished(value: object) -> Any:
    future: Any = Future()
    future.set_result(value)
    return future


class Stager(BlockingAsyncStager):
    """Copies a state to the host for `async_save`, into memory that goes with the save.

    With `keep_pinned`, a GPU's tensors go to pinned memory, which stays for the next save until
    `tonnage.trim("pinned")`. That slows the first save, and later ones copy at the link's speed.
    """

    def __init__(self, keep_pinned: bool = False) -> None:
        super().__init__()
        self._keeps_pinned = keep_pinned

    def stage(self, state_dict: Any) -> Any:
        staged: dict[int, Any] = {}
        dsts, srcs, fresh = [], [], []

        def on_host(x: torch.Tensor) -> Any:
            if not is_plain(x):
                return x.to("cpu", copy=True)
            srcs.append(x)
            if self._keeps_pinned and x.is_cuda and x.numel():
                memory = _core.Storage(x.nbytes, "uint8", "pinned")
                dsts.append(torch.frombuffer(memory, dtype=x.dtype).view(x.shape).detach())
            else:
                dsts.append(torch.empty(x.shape, dtype=x.dtype, device="cpu"))
                fresh.append(dsts[-1])
            return dsts[-1]

        for x in {id(x): x for x in leaves(state_dict) if isinstance(x, torch.Tensor)}.values():
            if isinstance(x, DTensor):
                staged[id(x)] = x.detach()
                staged[id(x)]._local_tensor = on_host(x._local_tensor.detach())
            elif isinstance(x, ShardedTensor):
                staged[id(x)] = BlockingAsyncStager().stage({"": x})[""]
            else:
                staged[id(x)] = on_host(x.detach())
        use_huge_pages(fresh)
        give_back_when_dropped(fresh)
        _core.copy_many(dsts, srcs)
        return copy.deepcopy(state_dict, staged)


class _FileSystem(filesystem.FileSystem):
    """PyTorch's own for a local folder, and the library's stores for a URL."""

    def __init__(self, remote: Remote | None) -> None:
        self.remote = remote

    def init_path(self, path: Any) -> Any:
        return os.fsdecode(path) if is_url(path) else super().init_path(path)

    def concat_path(self, path: Any, suffix: str) -> Any:
        return joined(path, suffix) if is_url(path) else super().concat_path(path, suffix)

    def mkdir(self, path: Any) -> None:
        if is_url(path):  # A bucket has no folders to make, but the URL may take no save.
            _core._check_archive_path(joined(path, ".metadata"), self.remote)
        else:
            super().mkdir(path)

    def exists(self, path: Any) -> bool:
        if not is_url(path):
            return bool(super().exists(path))
        try:
            RemoteFile(path, self.remote).close()
        except FileNotFoundError:
            return False
        return True

    def create_stream(self, path: Any, mode: str) -> Any:
        return open_url(path, self.remote) if is_url(path) else super().create_stream(path, mode)


class _CommittingFileSystem(_FileSystem):
    """Gives the library the metadata that PyTorch would write to a temporary file and rename."""

    _metadata = b""

    @contextlib.contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[Any]:
        with io.BytesIO() as stream:
            yield stream
            self._metadata = stream.getvalue()

    def rm_file(self, path: Any) -> None:
        """PyTorch removes the old metadata before it names the new. A kill would lose both."""

    def rename(self, path: Any, new_path: Any) -> None:
        metadata, self._metadata = self._metadata, b""
        _core._commit_rank_files(new_path, metadata, self.remote)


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

    def __init__(
        self,
        path: str | os.PathLike[str],
        *args: Any,
        remote: Remote | None = None,
        keep_pinned: bool = False,
        **kwargs: Any,
    ) -> None:
        """Takes FileSystemWriter's options. Those that only tune its speed change nothing.

        `path` may start with s3://, and `remote` says how to reach it. `keep_pinned` is the
        Stager's, and `cache_staged_state_dict` means the same.
        """
        super().__init__(path, *args, **kwargs)
        self._stager = Stager(keep_pinned or self.cache_staged_state_dict)
        self.fs = _CommittingFileSystem(remote)
        self.path = self.fs.init_path(path)
        self.sync_files = False  # The library always flushes, and PyTorch would flush every disk.
        if self.transforms.extensions or self.serialization_format.name != "TORCH_SAVE":
            raise ValueError("Tonnage writes only the default format, with no extensions")

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return is_url(checkpoint_id) or super().validate_checkpoint_id(checkpoint_id)

    def stage(self, state_dict: Any) -> Any:
        return self._stager.stage(state_dict)

    def storage_meta(self) -> Any:
        """Each rank calls this first, on the thread that saves."""
        watch_future(shown(self.path))
        return super().storage_meta()

    def write_data(self, plan: Any, planner: Any) -> Any:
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
        sizes = _core._save_rank_file(
            self.fs.concat_path(self.path, name),
            archives,
            alignment=alignment(),
            progress=None,
            on_warning=warn,
            remote=self.fs.remote,
        )
        results, offset = [], 0
        for item, size in zip(plan.items, sizes, strict=True):
            place = filesystem._StorageInfo(name, offset, size)
            results.append(WriteResult(item.index, size, place))
            offset += size
        return _finished(results)


def _shard_of(item: Any) -> tuple[str, tuple[int, ...]]:
    """The name of the value that a read takes from, and the shard's offsets in that."""
    return item.storage_index.fqn, tuple(item.storage_index.offset or ())


class Reader(filesystem.FileSystemReader):
    """In place of FileSystemReader. Each rank reads only its own slices, into its tensors."""

    def __init__(self, path: str | os.PathLike[str], *, remote: Remote | None = None) -> None:
        """`path` may be a URL, and `remote` says how to reach it."""
        super().__init__(path)
        self.fs = _FileSystem(remote)
        self.path = self.fs.init_path(path)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return is_url(checkpoint_id) or super().validate_checkpoint_id(checkpoint_id)

    def set_up_storage_reader(self, metadata: Any, *args: Any, **kwargs: Any) -> None:
        super().set_up_storage_reader(metadata, *args, **kwargs)
        self._shards = {
            (name, tuple(chunk.offsets)): (saved.properties, chunk.sizes)
            for name, saved in metadata.state_dict_metadata.items()
            for chunk in getattr(saved, "chunks", ())
            if 0 not in chunk.sizes
        }

    def read_data(self, plan: Any, planner: Any) -> Any:
        by_file: dict[str, list[Any]] = collections.defaultdict(list)
        others: list[Any] = []
        for item in plan.items:
            place = self.storage_data[item.storage_index]
            is_tensor = _shard_of(item) in self._shards and not place.transform_descriptors
            (by_file[place.relative_path] if is_tensor else others).append(item)
        for name, items in by_file.items():
            others += self._read_file(name, items, planner)
        return super().read_data(dataclasses.replace(plan, items=others), planner)

    def _open_shards(self, filename: str, items: dict[str, Any]) -> _core._Checkpoint:
        """A checkpoint whose tensors are these items' shards, which lie in one file."""
        folder, slash, base = filename.rpartition("/")
        index = Metadata({}, storage_data={})
        for name, item in items.items():
            properties, shape = self._shards[_shard_of(item)]
            whole = ChunkStorageMetadata(torch.Size([0] * len(shape)), torch.Size(shape))
            index.state_dict_metadata[name] = TensorStorageMetadata(
                properties, whole.sizes, [whole]
            )
            place = self.storage_data[item.storage_index]
            stored = filesystem._StorageInfo(base, place.offset, place.length)
            index.storage_data[MetadataIndex(name, whole.offsets)] = stored
        path = self.fs.concat_path(self.path, f"{folder}{slash}.metadata")
        return _core._open_with_index(path, pickle.dumps(index), self.fs.remote)

    def _read_file(self, filename: str, items: list[Any], planner: Any) -> list[Any]:
        """Returns the items that only PyTorch can read."""
        names = ["{}{}".format(*_shard_of(item)) for item in items]
        file = self._open_shards(filename, dict(zip(names, items, strict=True)))
        dtypes = {row[0]: getattr(torch, row[1]) for row in file.tensors() if not row[4]}
        ours = {at: each for at, each in enumerate(names) if each in dtypes}
        dsts = {at: planner.resolve_tensor(items[at]).detach() for at in ours}
        writable, filled, requests = apart(dsts), [], []
        for at, name in ours.items():
            item, dst, dtype = items[at], dsts[at], dtypes[name]
            if dst.shape != item.lengths:
                fault = f"is stored as {tuple(item.lengths)}, and wanted as {tuple(dst.shape)}"
                path = shown(self.fs.concat_path(self.path, filename))
                raise ValueError(f"{path}: {item.storage_index.fqn!r} {fault}")
            is_direct = at in writable and converts_alike(dtype, dst.dtype)
            read = dst if is_direct else torch.empty(dst.shape, dtype=dtype, device="cpu")
            box = [(*each, 1) for each in zip(item.storage_offsets, item.lengths, strict=True)]
            requests.append((name, read, box, None))
            filled.append((item, dst, read))
        file.read_boxes(requests)
        for item, dst, read in filled:
            planner.commit_tensor(item, dst if read is dst else dst.copy_(read))
        return [item for at, item in enumerate(items) if at not in ours]
