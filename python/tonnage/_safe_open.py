"""A drop-in for safetensors.safe_open."""

import importlib
import threading
from collections.abc import Hashable
from typing import Any, NamedTuple

from . import _core
from ._encodings import ENCODINGS
from ._errors import also, raising_also, safetensor_error
from ._files import AnyPath, TensorInfo
from ._frameworks import Framework, NumPy, Results, check_backend, open_checkpoint
from ._indexing import Selection, select
from ._remote import Remote

_ALL = slice(None)


def _framework(name: str, device: object) -> Framework:
    if not isinstance(name, str):
        raise TypeError(f"framework is a name, not {type(name).__name__}")
    if name in ("np", "numpy"):
        return NumPy(device)
    if name in ("pt", "torch", "pytorch"):
        made: Framework = importlib.import_module("tonnage.torch._framework").PyTorch(device)
        return made
    fault = f'framework is "pt" or "np", not {name!r}; others can take tonnage.load\'s arrays'
    raise also(ValueError(fault), safetensor_error())


class _Loading(NamedTuple):
    loader: _core._Loader
    results: Results
    context: Hashable
    """The state of the framework that its arrays are made for."""


class _Tensors:
    """What an open file and its slices share. Slices outlast the file's `with` block."""

    def __init__(
        self, filename: AnyPath, framework: Framework, maps: bool, remote: Remote | None
    ) -> None:
        checkpoint = open_checkpoint(filename, remote=remote)
        self.path, self.files, self.rows = checkpoint._path, checkpoint._open(), checkpoint._rows
        self.numbers = checkpoint._numbers
        self.dtypes = [row[1] for row in self.rows]
        self.framework = framework
        self.mapped = self.files.map(self.dtypes) if maps else {}
        self.makers = {} if maps else {x: framework.maker(x) for x in set(self.dtypes)}
        self._loading: _Loading | None = None
        # A program that keeps changing its stream would spend its time on making loaders.
        self._loaders_left = 0 if maps else 16
        self._turn = threading.Lock()

    def number_of(self, name: str) -> int:
        if not isinstance(name, str):
            raise TypeError(f"a tensor's name is a str, not {type(name).__name__}")
        if (number := self.numbers.get(name)) is None:
            fault = f"{self.path}: File does not contain tensor {name}"
            raise also(ValueError(fault), safetensor_error())
        return number

    def stop_reading_ahead(self) -> None:
        self._loaders_left, self._loading = 0, None

    def _take(self, number: int) -> Any:
        """The filled array of that tensor, or None if the caller must read it."""
        context, loading = self.framework.context(), self._loading
        if loading is None or loading.context != context:
            self._loading = None
            if self._loaders_left <= 0:
                return None
            self._loaders_left -= 1
            results = Results(self.framework, self.rows, self.dtypes)
            loader = results.loader(self.files, range(len(self.rows)))
            self._loading = loading = _Loading(loader, results, context)
        try:
            loading.loader.take(number)
        except BaseException as error:
            self._loading = None
            if not isinstance(error, Exception):
                raise
            return None  # The cause may be a fork or a later tensor. If not, the caller meets it.
        return loading.results.arrays.pop(number)

    def whole(self, number: int) -> Any:
        array = None
        if number in self.mapped:
            array = self.framework.share(self.mapped[number])
        elif self._turn.acquire(False):
            try:
                array = self._take(number)
            finally:
                self._turn.release()
        if array is None:
            array = self._read(number, Selection([], None, self.rows[number][2], ()))
        return self.framework.finished(array, self.rows[number])

    def part(self, number: int, index: Any) -> Any:
        row = self.rows[number]
        index = self.framework.as_index(index)
        with raising_also(safetensor_error(), IndexError, ValueError, TypeError):
            selection = select(row[2], index)
        if number in self.mapped:
            array, rest = self.whole(number), index
        elif selection.rows is None and selection.shape == row[2]:
            array, rest = self.whole(number), selection.rest
        else:
            array = self.framework.finished(self._read(number, selection), row)
            rest = selection.rest
        if isinstance(index, list) and selection.rows is None:  # PyTorch may take it as a tuple.
            rest = index
        with raising_also(safetensor_error(), IndexError, ValueError, TypeError):
            return self.framework.index(array, rest)

    def _read(self, number: int, selection: Selection) -> Any:
        [array] = self.framework.empty([selection.shape], [self.dtypes[number]])
        with raising_also(safetensor_error(), ValueError):
            self.files.read_boxes([(self.rows[number][0], array, selection.box, selection.rows)])
        return array


class TensorSlice:
    """A tensor that hasn't been read. Indexing it reads the part that is asked for."""

    def __init__(self, tensors: _Tensors, number: int) -> None:
        self._tensors, self._number = tensors, number

    def get_shape(self) -> list[int]:
        """As the file gives it."""
        return list(TensorInfo(*self._tensors.rows[self._number]).shape_of_numbers)

    def get_dtype(self) -> str:
        """As safetensors names it, such as "BF16"."""
        _, dtype, _, _, encoded = self._tensors.rows[self._number]
        return ENCODINGS[encoded[0] if encoded else str(dtype)].safetensors_name

    def __getitem__(self, index: Any) -> Any:
        tensors, number = self._tensors, self._number
        if index is ... or (type(index) is slice and index == _ALL and tensors.rows[number][2]):
            return tensors.whole(number)
        if make := tensors.makers.get(tensors.dtypes[number]):
            try:
                if (array := tensors.files.read_small_part(number, index, make)) is not None:
                    return array
            except ValueError as error:
                raise also(error, safetensor_error()) from None
        return tensors.part(number, index)


class safe_open:
    """Opens anything that `tonnage.open` takes, as safetensors.safe_open does a file.

    `framework` is "pt" or "np". While tensors are asked for in the order of `keys` or of
    `offset_keys`, and few are skipped, it reads ahead by at most 256 MiB. Any thread may use it.

    Results have memory of their own, unless `backend` is "mmap" and `device` the host.
    """

    def __init__(
        self,
        filename: AnyPath,
        framework: str,
        device: object = "cpu",
        *,
        backend: str = "pread",
        remote: Remote | None = None,
    ) -> None:
        check_backend(backend)
        library = _framework(framework, device)
        maps = backend == "mmap" and str(library.device) == "cpu"
        self._tensors: _Tensors | None = _Tensors(filename, library, maps, remote)

    def __enter__(self) -> "safe_open":
        return self

    def __exit__(self, *_: object) -> None:
        if self._tensors is not None:
            self._tensors.stop_reading_ahead()
        self._tensors = None

    def _open(self) -> _Tensors:
        if (tensors := self._tensors) is None:
            raise also(ValueError("File is closed"), safetensor_error())
        return tensors

    def keys(self) -> list[str]:
        """The tensors' names, sorted."""
        return sorted(self._open().numbers)

    def offset_keys(self) -> list[str]:
        """The tensors' names, in the order of their data."""
        return list(self._open().numbers)

    def metadata(self) -> dict[str, str] | None:
        """The text that was saved with the tensors. None if the header has no entry for it."""
        files = self._open().files
        return files.metadata() if files.has_metadata() else None

    def get_tensor(self, name: str) -> Any:
        """Reads one tensor."""
        tensors = self._open()
        return tensors.whole(tensors.number_of(name))

    def get_slice(self, name: str) -> TensorSlice:
        """Gives an object to index as the tensor itself, which then reads only that part."""
        tensors = self._open()
        return TensorSlice(tensors, tensors.number_of(name))

    def get_tensors(self) -> dict[str, Any]:
        """Reads all the tensors, in the order of `offset_keys`."""
        tensors = self._open()
        framework, rows = tensors.framework, tensors.rows
        results = Results(framework, rows, tensors.dtypes)
        results.arrays = {number: framework.share(x) for number, x in tensors.mapped.items()}
        numbers = [number for number in range(len(rows)) if number not in results.arrays]
        with raising_also(safetensor_error(), ValueError):
            results.loader(tensors.files, numbers).load()
        return {row[0]: framework.finished(results.arrays[n], row) for n, row in enumerate(rows)}
