"""A drop-in for torch.load.

The library finds the file's storages and fills them. PyTorch's own weights-only unpickler then
rebuilds the saved object around them, so it accepts and refuses what torch.load does.
"""

import contextlib
import io
import os
import pickle
import re
from collections.abc import Iterator
from mmap import MAP_SHARED
from typing import Any

import torch
from torch import _weights_only_unpickler, serialization

from .. import _core
from .._errors import also, raising_also
from .._files import OverflowHandler, Patterns, Progress
from .._frameworks import Results
from .._remote import Remote, is_url, open_url, shown
from .._sources import file_source
from ._files import load_file
from ._framework import PyTorch

# The library's refusals of files that may be sound. PyTorch takes some damaged files too, but then
# gives wrong values or uninitialised memory.
_MAY_BE_SOUND = re.compile("limit of|unknown class|no known PyTorch writes")


class _Storages:
    """Those of one file, on the devices that `map_location` gives them."""

    def __init__(self, files: _core._Checkpoint, columns: list[Any], map_location: Any) -> None:
        self._files, self._rows = files, files.tensors()
        keys, self._locations, self._dtypes = columns
        self._numbers = {key: number for number, key in enumerate(keys)}
        self._restore = serialization._get_restore_location(map_location)
        self._asks_function = callable(map_location)
        self._filled: dict[int, Any] = {}
        self._sizes: dict[int, int] = {}

    def converts(self) -> bool:
        return bool(self._dtypes != [row[1] for row in self._rows])

    def fill(
        self, mmap: bool, progress: Progress | None, on_overflow: OverflowHandler | None
    ) -> None:
        # An empty storage shows where PyTorch would put one, and raises its errors.
        devices = {
            location: torch.device("cpu")
            if self._asks_function
            else self._restore(torch.UntypedStorage(0), location).device
            for location in set(self._locations)
        }
        for device in set(devices.values()):
            numbers = [
                n for n, location in enumerate(self._locations) if devices[location] == device
            ]
            for number, x in self._read(numbers, device, mmap, progress, on_overflow).items():
                storage = x.untyped_storage()
                if self._asks_function or storage.device != device:
                    storage = self._restore(storage, self._locations[number])
                self._filled[number], self._sizes[number] = storage, storage.nbytes()

    def check_sizes(self, file: object) -> None:
        """A tensor that lies outside its storage has made PyTorch grow that, with no values."""
        for number, storage in self._filled.items():
            if storage.nbytes() != self._sizes[number] and storage.device.type != "meta":
                fault = (
                    f"{file}: a tensor lies outside its storage: it needs {storage.nbytes()} "
                    f"bytes, but storage {self._rows[number][0]!r} has {self._sizes[number]}"
                )
                raise also(ValueError(fault), RuntimeError)

    def _read(
        self,
        numbers: list[int],
        device: torch.device,
        mmap: bool,
        progress: Progress | None,
        on_overflow: OverflowHandler | None,
    ) -> dict[int, Any]:
        if device.type == "meta":
            return {
                n: torch.empty(
                    self._rows[n][2], dtype=getattr(torch, self._dtypes[n]), device=device
                )
                for n in numbers
            }
        framework = PyTorch(device)
        results = Results(framework, self._rows, self._dtypes)
        if mmap and device.type == "cpu":
            mapped = self._files.map(self._dtypes)
            results.arrays = {n: framework.share(mapped[n]) for n in numbers if n in mapped}
        unread = [number for number in numbers if number not in results.arrays]
        results.loader(self._files, unread, progress, on_overflow).load()
        return results.arrays

    def persistent_load(self, saved: tuple[Any, ...]) -> Any:
        _, kind, key, _, _, *view = saved
        key = key.decode(errors="surrogateescape") if isinstance(key, bytes) else key
        number = self._numbers[key]
        dtype = torch.uint8 if kind is torch.UntypedStorage else kind.dtype
        if self._dtypes[number] != self._rows[number][1]:
            dtype = getattr(torch, self._dtypes[number])
        storage = self._filled[number]
        if view and view[0] is not None:  # Only the oldest files have a view of a storage.
            _, first, count = view[0]
            storage = storage[first * dtype.itemsize : (first + count) * dtype.itemsize]
        return torch.storage.TypedStorage(wrap_storage=storage, dtype=dtype, _internal=True)


def _is_whole_file(f: Any) -> bool:
    return isinstance(getattr(f, "raw", f), io.FileIO) and f.tell() == 0


@contextlib.contextmanager
def _restoring_to(map_location: Any) -> Iterator[None]:
    """Tells the tensors that have a device apart from any storage's, as wrapper subclasses do."""
    state = serialization._serialization_tls
    before, state.map_location = state.map_location, map_location
    try:
        yield
    finally:
        state.map_location = before


def _is_special_mode(weights_only: bool | None, maps: bool | None) -> bool:
    """Whether torch.load would run the file's code, read no values, or write through to it."""
    forced = os.environ.get("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "").lower() in (
        "1",
        "y",
        "yes",
        "true",
    )
    return (
        (forced if weights_only is None else not weights_only)
        or bool(maps and serialization.get_default_mmap_options() == MAP_SHARED)
        or serialization._serialization_tls.skip_data
        or torch._guards.detect_fake_mode(None) is not None
    )


def _are_allowed(names: list[str]) -> bool:
    unpickler: Any = _weights_only_unpickler
    allowed = unpickler._get_allowed_globals() | unpickler._get_user_allowed_globals()
    return all(name in allowed for name in names)


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    dtype: object = None,
    keep: Patterns = (),
    progress: Progress | None = None,
    on_overflow: OverflowHandler | None = None,
    remote: Remote | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Loads a path, a URL or a file object, as torch.load does with `weights_only=True`.

    `dtype`, `keep`, `progress`, `on_overflow` and `remote` are those of `tonnage.load`. A storage
    is converted only if all the tensors that share it are. With `weights_only=False` or a
    `pickle_module`, which run the file's code, this is torch.load itself.
    """

    is_path = isinstance(f, str | bytes | os.PathLike)
    start = 0 if is_path or not hasattr(f, "tell") else f.tell()

    def by_pytorch() -> Any:
        if not is_path and hasattr(f, "seek"):
            f.seek(start)
        options: Any = {"weights_only": weights_only, "mmap": mmap, **pickle_load_args}
        if is_url(f):
            with open_url(f, remote) as file:
                return torch.load(file, map_location, pickle_module, **options | {"mmap": False})
        return torch.load(f, map_location, pickle_module, **options)

    is_safetensors = is_path and shown(f).endswith(".safetensors")
    runs_in_pytorch = pickle_module is not None or _is_special_mode(weights_only, mmap)
    # PyTorch knows safetensors only by a local file's name.
    if runs_in_pytorch and not (is_safetensors and is_url(f)):
        if dtype is not None:
            raise ValueError("dtype needs weights_only=True, and tensors with values of their own")
        return by_pytorch()
    if is_safetensors:
        options: Any = {"keep": keep, "progress": progress, "on_overflow": on_overflow}
        return load_file(f, map_location, dtype=dtype, remote=remote, **options)
    if not (is_path or _is_whole_file(f)) and dtype is None:
        return by_pytorch()  # It also takes a file in which other data follows.

    try:
        source = os.fsdecode(f) if is_path else file_source(f, whole_at_end=False)
        files, pickled, names, end, is_zip, *columns = _core._open_storages(
            source, dtype, keep, remote
        )
    except ValueError as error:
        # PyTorch may take the file. If not, it gives the error's class.
        try:
            result = by_pytorch()
        except (RuntimeError, pickle.UnpicklingError, EOFError, OSError) as theirs:
            raise also(error, type(theirs)) from None
        if not _MAY_BE_SOUND.search(str(error)):
            raise also(error, RuntimeError) from None
        if dtype is not None:
            raise
        return result
    if not _are_allowed(names):
        # PyTorch words the refusal, and knows the old names that some allowed globals have.
        result = by_pytorch()
        if dtype is None:
            return result
    storages = _Storages(files, columns, map_location)
    if "torch._utils._rebuild_wrapper_subclass" in names and storages.converts():
        raise ValueError(
            "dtype can't convert a file that holds a wrapper subclass, such as a DTensor, which "
            "declares a dtype of its own; load it without dtype, and give it to tonnage.torch.to"
        )
    with raising_also(RuntimeError, ValueError):
        storages.fill(bool(mmap), progress, on_overflow)
    options = {"encoding": "utf-8", **pickle_load_args}
    unpickler: Any = _weights_only_unpickler.Unpickler(io.BytesIO(pickled), **options)
    unpickler.persistent_load = storages.persistent_load
    with _restoring_to(map_location if is_zip else None):  # torch.load does so only for a zip.
        result = unpickler.load()
    torch._utils._validate_loaded_sparse_tensors()
    storages.check_sizes(shown(f) if is_path else getattr(f, "name", "the file"))
    if not is_path:
        f.seek(start + end)
    return result
