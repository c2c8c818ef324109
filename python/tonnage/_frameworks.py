"""What the drop-ins for safetensors need of PyTorch and of NumPy, whose arrays they fill."""

import abc
import contextlib
import functools
import importlib
import operator
import os
import pathlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from . import _core
from ._core import Array
from ._errors import also, raising_also, safetensor_error
from ._files import AnyPath, Checkpoint, OverflowHandler, Progress, Row
from ._remote import is_url


def check_backend(backend: str) -> None:
    if backend not in ("mmap", "pread"):
        fault = ValueError(f'backend is "mmap" or "pread", not {backend!r}')
        raise also(fault, safetensor_error())


def open_checkpoint(filename: AnyPath, **options: Any) -> Checkpoint:
    """Its errors also have the classes of safetensors' own."""
    try:
        return Checkpoint(os.fsdecode(filename), **options)
    except NotADirectoryError as error:
        raise also(error, FileNotFoundError) from None
    except ValueError as error:
        is_folder = not is_url(filename) and pathlib.Path(os.fsdecode(filename)).is_dir()
        raise also(error, OSError if is_folder else safetensor_error()) from None


class Framework(abc.ABC):
    """Makes a library's arrays on one device. Those of a carried dtype are filled as bytes."""

    device: Any = "cpu"
    """Where the arrays are filled."""

    @abc.abstractmethod
    def make(self, shapes: list[tuple[int, ...]], dtypes: list[str]) -> list[Any]:
        """New, contiguous arrays."""

    def empty(self, shapes: list[tuple[int, ...]], dtypes: list[str]) -> list[Any]:
        """The same for a read, which doesn't know that they are new, as a loader does."""
        return self.make(shapes, dtypes)

    @abc.abstractmethod
    def maker(self, dtype: str) -> Callable[[tuple[int, ...]], Any] | None:
        """The quickest function from a shape to a small, finished array. None if it has none."""

    @abc.abstractmethod
    def address(self, array: Any) -> int: ...

    @abc.abstractmethod
    def share(self, array: Array) -> Any: ...

    @abc.abstractmethod
    def finished(self, array: Any, row: Row) -> Any:
        """A filled array as the caller gets it."""

    def as_index(self, index: Any) -> Any:
        """What safetensors takes an index to mean."""
        return index

    def index(self, array: Any, index: Any) -> Any:
        return array[index]

    def stream(self) -> object:
        """The one that new arrays belong to."""
        return None

    def context(self) -> Hashable:
        """Changes when arrays that were made earlier would differ from new ones."""
        return None


class NumPy(Framework):
    def __init__(self, device: object) -> None:
        with raising_also(safetensor_error(), ValueError):
            if device not in (None, "cpu"):
                raise ValueError(f"NumPy has no arrays on the device {device!r}")
        self._numpy = importlib.import_module("numpy")
        with contextlib.suppress(ImportError):
            importlib.import_module("ml_dtypes")  # It teaches NumPy bfloat16 and fp8.

    def make(self, shapes: list[tuple[int, ...]], dtypes: list[str]) -> list[Any]:
        return [self._numpy.empty(*each) for each in zip(shapes, map(str, dtypes), strict=True)]

    def address(self, array: Any) -> int:
        return _core._address_of(array)

    def maker(self, dtype: str) -> Callable[[tuple[int, ...]], Any]:
        return functools.partial(self._numpy.empty, dtype=str(dtype))

    def share(self, array: Array) -> Any:
        return self._numpy.frombuffer(array.storage.view("uint8"), str(array.dtype)).reshape(
            array.shape
        )

    def finished(self, array: Any, row: Row) -> Any:
        if encoded := row[4]:
            fault = f"tensor {row[0]!r} holds {encoded[0]}, which NumPy has no dtype for"
            raise also(TypeError(f"{fault}; tonnage.load gives its bytes"), AttributeError)
        return array

    def as_index(self, index: Any) -> Any:
        """All that can be an integer is one, even True."""

        def as_integer(part: Any) -> Any:
            with contextlib.suppress(TypeError):
                return operator.index(part)
            return part

        return tuple(map(as_integer, index if isinstance(index, tuple) else (index,)))

    def index(self, array: Any, index: Any) -> Any:
        """One element is an array too."""
        return self._numpy.asarray(array[index])


class Results:
    """The arrays of one load, by their tensors' numbers."""

    def __init__(self, framework: Framework, rows: list[Row], dtypes: list[str]) -> None:
        self._framework, self._rows, self._dtypes = framework, rows, dtypes
        self.arrays: dict[int, Any] = {}

    def loader(
        self,
        files: _core._Checkpoint,
        numbers: Sequence[int],
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
    ) -> _core._Loader:
        """Loads those tensors into `arrays`, by way of `allocate` and `drop`."""
        return files.loader(
            numbers,
            self._dtypes,
            self,
            device=self._framework.device,
            stream=self._framework.stream(),
            progress=progress,
            on_overflow=on_overflow,
        )

    def drop(self, numbers: list[int]) -> None:
        for number in numbers:
            del self.arrays[number]

    def allocate(self, numbers: list[int]) -> list[int]:
        """Makes and keeps those tensors' arrays, and gives their addresses."""
        shapes, dtypes = [self._rows[n][2] for n in numbers], [self._dtypes[n] for n in numbers]
        made = self._framework.make(shapes, dtypes)
        self.arrays.update(zip(numbers, made, strict=True))
        return list(map(self._framework.address, made))
