"""Loads and saves checkpoints."""

import dataclasses
import functools
import json
import os
import types
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping
from typing import Any, Literal, NamedTuple, TypeVar

from . import _core, _pickling
from ._arrangements import Arrangement
from ._core import Array
from ._jobs import Job, start
from ._remote import Remote, is_url, shown
from ._sinks import Writable, path_or_sink
from ._sources import AnyPath as AnyPath
from ._sources import AnySource, source_of
from ._warnings import warn

Patterns = str | Iterable[str]
Progress = Callable[[int, int], object] | bool
OverflowHandler = Callable[[str], object]
Dequantize = bool | Literal["on_use"]
Loaded = Array | Any
"""An Array, or with dequantize="on_use" a Packed."""
T = TypeVar("T")


def options_of(arguments: dict[str, Any], **changes: object) -> dict[str, Any]:
    """A call's `locals()` as the keywords for the core, which picks those that it needs."""
    options = {**arguments, "on_warning": warn, **changes}
    options.pop("self", None)
    return options


def checked_dequantize(value: object) -> Dequantize:
    if isinstance(value, bool):
        return value
    if isinstance(value, str) and value == "on_use":
        return "on_use"
    raise ValueError(f'dequantize is False, True or "on_use", not {value!r}')


def refuse_packed(value: object, call: str) -> bool:
    """`dequantize` for a call that fills other libraries' arrays, which can't stay packed."""
    if checked_dequantize(value) == "on_use":
        raise ValueError(
            f'{call} gives plain tensors, so it can\'t take dequantize="on_use"; use tonnage.load, '
            "or for a model tonnage.torch.load_model"
        )
    return bool(value)


@dataclasses.dataclass(frozen=True)
class TensorInfo:
    """A tensor in a checkpoint."""

    name: str
    dtype: str
    shape: tuple[int, ...]
    nbytes: int
    opaque: tuple[str, tuple[int, ...]] | None
    """For a dtype that Tonnage only carries, its name and shape. The rest describes its bytes."""

    @property
    def encoding(self) -> str | None:
        """None for plain numbers, or the encoding that the bytes hold, such as "q4_k"."""
        return self.opaque[0] if self.opaque else None

    @property
    def shape_of_numbers(self) -> tuple[int, ...]:
        """The shape that the file gives it, which is `shape` unless it has an `encoding`."""
        return self.opaque[1] if self.opaque else self.shape


class Slice(NamedTuple):
    """The indices from `begin` up to `end` on one axis, and all of the other axes."""

    axis: int
    begin: int
    end: int


_OptionalSlice = tuple[int, int, int] | None
Request = (
    tuple[str, object]
    | tuple[str, object, _OptionalSlice]
    | tuple[str, object, _OptionalSlice, object]
)
Row = tuple[str, str, tuple[int, ...], int, tuple[str, tuple[int, ...]] | None]
"""The fields of a TensorInfo, which are quicker to make."""


class Checkpoint:
    """An open checkpoint, of which only the headers have been read. Any thread may use it.

    A pickle of it holds its path and its `remote`, and opens the files again, unless they have
    changed.
    """

    def __init__(
        self,
        path: AnySource,
        *,
        variant: str | None = None,
        only: Patterns | None = None,
        key: str | None = None,
        dequantize: Dequantize = False,
        skip_objects: bool = False,
        remote: Remote | None = None,
    ) -> None:
        source = source_of(path)
        self._path = shown(source) if isinstance(source, str) else source.name
        options = {
            "variant": variant,
            "only": only if only is None or isinstance(only, str) else list(only),
            "key": key,
            "dequantize": checked_dequantize(dequantize),
            "skip_objects": skip_objects,
            "remote": remote,
        }
        self._take(_core._Checkpoint(source, on_warning=warn, **options), dequantize == "on_use")
        self._opened_by = None
        if isinstance(source, str):
            # On Ubuntu 24.04, making a Path imports a module, which fails while Python exits.
            folder = "" if source.startswith("/") or is_url(source) else os.getcwd()  # noqa: PTH109
            self._opened_by = os.path.join(folder, source), options  # noqa: PTH118

    def _take(self, files: _core._Checkpoint, packs: bool) -> None:
        self._files: _core._Checkpoint | None = files
        self._packs = packs
        self._left_out = dict(files.left_out())

    def _decoding(self, dequantize: object) -> dict[str, bool]:
        """A load's options for its own `dequantize`, which goes before that of the open."""
        mode = checked_dequantize(dequantize)
        return {"dequantize": bool(mode), "packs": mode == "on_use" or (self._packs and not mode)}

    def __reduce__(self) -> tuple[object, ...]:
        if self._opened_by is None:
            raise TypeError(f"can't pickle the checkpoint {self._path}, as it has no path")
        return _pickling.restore_checkpoint, (
            _pickling.VERSION,
            *self._opened_by,
            self._open().stamp(),
        )

    @functools.cached_property
    def _rows(self) -> list[Row]:
        return self._open().tensors()

    @functools.cached_property
    def _metadata(self) -> tuple[dict[str, str], dict[str, str]]:
        """The texts, and their types."""
        return self._open().metadata(), self._open().metadata_types()

    @functools.cached_property
    def _numbers(self) -> dict[str, int]:
        return {row[0]: number for number, row in enumerate(self._rows)}

    @functools.cached_property
    def _tensors(self) -> dict[str, TensorInfo]:
        return {row[0]: TensorInfo(*row) for row in self._rows}

    @property
    def tensors(self) -> Mapping[str, TensorInfo]:
        """By name, in the order of their data in the files."""
        return types.MappingProxyType(self._tensors)

    @property
    def metadata(self) -> dict[str, Any]:
        """What was saved with the tensors: strings, and in GGUF also numbers, bools and lists."""
        texts, types = self._metadata
        return {
            key: text if types.get(key, "string") == "string" else json.loads(text)
            for key, text in texts.items()
        }

    @property
    def left_out(self) -> dict[str, str]:
        """The names of what the files hold besides tensors, each with what it is."""
        return dict(self._left_out)

    def keys(self) -> KeysView[str]:
        """The tensors' names."""
        return self._numbers.keys()

    def __len__(self) -> int:
        return len(self._rows)

    def __iter__(self) -> Iterator[str]:
        return iter(self._numbers)

    def __contains__(self, name: object) -> bool:
        return name in self._numbers

    def __getitem__(self, name: str) -> Array:
        return self.read(name)

    def __repr__(self) -> str:
        return f"<tonnage.Checkpoint {self._path!r} of {len(self)} tensors>"

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Closes the files, once running calls have ended. Arrays that were read stay valid."""
        if self._files is not None:
            self._rows, self._metadata = self._rows, self._metadata  # These outlast the files.
        self._files = None

    def _open(self) -> _core._Checkpoint:
        if (files := self._files) is None:
            raise ValueError(f"{self._path}: this checkpoint has been closed")
        return files

    def _known(self, name: str) -> str:
        if name not in self._numbers:
            if name in self._left_out:
                fault = f"{name!r} can't be read as a tensor, as it is {self._left_out[name]}"
                raise ValueError(f"{self._path}: {fault}")
            raise KeyError(f"{self._path} has no tensor {name!r}")
        return name

    def rearrange(self, tensors: Mapping[str, Arrangement]) -> "Checkpoint":
        """A checkpoint of the same files with only these tensors, renamed, viewed or joined.

        Each value is a tensor's name, a Strided or a Joined. Nothing is read: a later read takes
        each range of the files straight to its place.
        """
        other = object.__new__(Checkpoint)
        other._path, other._opened_by = self._path, None
        other._take(self._open().rearrange(dict(tensors)), self._packs)
        return other

    def load(
        self,
        device: object = "cpu",
        dtype: object = None,
        keep: Patterns = (),
        *,
        only: Patterns | None = None,
        mmap: bool = False,
        dequantize: Dequantize = False,
        stream: object = None,
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
        direct_io: bool = False,
    ) -> dict[str, Loaded]:
        """Loads the tensors, as `tonnage.load` does."""
        return self._open().load(**options_of(locals(), **self._decoding(dequantize)))

    def load_into(
        self,
        allocate: Callable[[TensorInfo], T],
        device: object = "cpu",
        dtype: object = None,
        keep: Patterns = (),
        *,
        only: Patterns | None = None,
        dequantize: bool = False,
        stream: object = None,
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
        direct_io: bool = False,
    ) -> dict[str, T]:
        """Does `load` into arrays of any library, and returns them.

        `allocate` gets each tensor as the options make it, and gives a new array of that dtype and
        shape on `device`. The first tensors are read while the later ones are being allocated.
        """
        options = options_of(
            locals(), mmap=False, dequantize=refuse_packed(dequantize, "load_into")
        )
        arrays: dict[str, T] = {}
        self._open().load_into(
            lambda row: arrays.setdefault(row[0], allocate(TensorInfo(*row))), **options
        )
        return arrays

    def items(
        self,
        device: object = "cpu",
        dtype: object = None,
        keep: Patterns = (),
        *,
        only: Patterns | None = None,
        mmap: bool = False,
        dequantize: Dequantize = False,
        stream: object = None,
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
        direct_io: bool = False,
    ) -> Iterator[tuple[str, Loaded]]:
        """Gives what `load` would, a name and an array at a time, in the order of the files.

        It reads ahead, by at most 256 MiB or one tensor, until the iterator is dropped.
        """
        items = self._open().items(**options_of(locals(), **self._decoding(dequantize)))

        def one_by_one() -> Iterator[tuple[str, Loaded]]:
            """A generator refuses a second thread while one waits in it."""
            while (item := items.next()) is not None:
                yield item[0], item[1]

        return one_by_one()

    def read(
        self,
        name: str,
        device: object = "cpu",
        dtype: object = None,
        *,
        slice: Slice | tuple[int, int, int] | None = None,
        rows: object = None,
        stream: object = None,
    ) -> Array:
        """Reads one tensor or a part of it, converted to `dtype` whatever its own is.

        `rows` picks indices on the first axis of the tensor or its slice, as `gather` takes them.
        """
        return self._open().read(self._known(name), device, dtype, slice, rows, stream)

    def _requests(self, requests: Mapping[str, object] | Iterable[Request]) -> list[Any]:
        listed = requests.items() if isinstance(requests, Mapping) else requests
        whole = [(self._known(name), *rest) for name, *rest in listed]
        if any(not 2 <= len(request) <= 4 for request in whole):
            raise ValueError("a request is a name, a destination, and optionally a slice and rows")
        return [(*request, None, None) for request in whole]

    def read_into(
        self,
        requests: Mapping[str, object] | Iterable[Request],
        *,
        stream: object = None,
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
        on_read: Callable[[int], object] | None = None,
        direct_io: bool = False,
    ) -> None:
        """Reads tensors into arrays of any library, converted to their dtypes, as one job.

        A request is a name, a destination of the same shape or with some axes merged, and
        optionally a Slice or None, and then `rows`. All are checked before anything is written. An
        overflow is no error. `on_read` gets the index of each request, in order, once its
        destination is filled.
        """
        self._open().read_into(self._requests(requests), **options_of(locals()))

    def read_async(
        self,
        requests: Mapping[str, object] | Iterable[Request],
        *,
        stream: object = None,
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
        on_read: Callable[[int], object] | None = None,
        direct_io: bool = False,
    ) -> Job[None]:
        """Does `read_into` in the background, once it has checked the requests.

        A destination may be used once the job is done, or `on_read` has had its request's index.
        The callbacks run in another thread.
        """
        return start(self._open().read_async, self._requests(requests), **options_of(locals()))

    def save(
        self,
        path: AnyPath | Writable,
        metadata: Mapping[str, str] | None = None,
        *,
        dtype: object = None,
        keep: Patterns = (),
        quantize: str | None = None,
        shard_bytes: int | str | None = None,
        variant: str | None = None,
        force: bool = False,
        progress: Progress | None = None,
        on_overflow: OverflowHandler | None = None,
        remote: Remote | None = None,
    ) -> list[str]:
        """Streams the tensors to `path`, which may be their own, as `tonnage.save` does.

        `metadata` adds to the checkpoint's. From a model's folder to a folder, the config and the
        tokenizer go along. A pattern in `keep` must match a tensor, and a save that would replace
        its source with less than it held is refused; `force` allows both. `remote` is for `path`
        alone: the one that opened the checkpoint is not used.
        """
        with path_or_sink(path) as target:
            return self._open().save(target, **options_of(locals(), stream=None))


def open(
    path: AnySource,
    *,
    variant: str | None = None,
    only: Patterns | None = None,
    key: str | None = None,
    dequantize: Dequantize = False,
    skip_objects: bool = False,
    remote: Remote | None = None,
) -> Checkpoint:
    """Opens a model's folder, an index, or a file of safetensors, PyTorch, GGUF, .npy or .npz.

    A diffusers pipeline's folder lists its tensors as "component.name", and `key` picks one.

    The path may start with https://, http://, s3:// or hf://, and `remote` says how to reach it. In
    place of a path, one such file may be its bytes, or a binary file that can seek.

    `variant`, such as "fp16", picks the files that transformers and diffusers name so. With `key`,
    the checkpoint is what lies under that key, such as "state_dict". With `only`, it has just the
    tensors whose names match one of those shell patterns.

    With `dequantize`, it lists each quantised weight as the unquantised model has it, and reads
    decode. If that is "on_use", `load`, `items` and models keep such weights packed.

    A PyTorch file with other classes' objects is refused, unless `key` avoids them or you give
    `skip_objects`. No code in a file is ever run.
    """
    return Checkpoint(**locals())


def load(
    path: AnySource,
    device: object = "cpu",
    dtype: object = None,
    keep: Patterns = (),
    *,
    variant: str | None = None,
    only: Patterns | None = None,
    key: str | None = None,
    mmap: bool = False,
    dequantize: Dequantize = False,
    stream: object = None,
    progress: Progress | None = None,
    on_overflow: OverflowHandler | None = None,
    direct_io: bool = False,
    remote: Remote | None = None,
) -> dict[str, Loaded]:
    """Loads every tensor of anything that `open` takes. It is complete on return.

    `dtype` is a float dtype for the float16, bfloat16, float32 and float64 tensors. It leaves alone
    scalars, quantised weights with their scales, vectors if it is fp8, and those whose names match
    a shell pattern in `keep`. The arrays belong to `stream`.

    If a value is too large for `dtype`, or a tensor becomes all zeros, the call raises ValueError.
    To accept that, give `on_overflow`, which is called with each such tensor's name.

    `dequantize` decodes quantised weights, to `dtype`, or else to the config's dtype or float32.
    With "on_use", each is a Packed, which stays small until `tonnage.dequantize` decodes it.
    `key` picks a subtree of a PyTorch file, such as "state_dict".

    `only` takes names or shell patterns, and no other tensor is read. `mmap` gives arrays on "cpu"
    that share the page cache. Writes to them never reach the file, but they change or fault if it
    is rewritten in place.

    `progress(done, total)` counts bytes, up to 20 times a second; returning False cancels the call
    with a RuntimeError. True draws a bar. `direct_io` reads files that aren't cached past the
    page cache.
    """
    return Checkpoint(
        path, variant=variant, only=only, key=key, dequantize=dequantize, remote=remote
    ).load(
        device,
        dtype,
        keep,
        mmap=mmap,
        stream=stream,
        progress=progress,
        on_overflow=on_overflow,
        direct_io=direct_io,
    )


def load_async(
    path: AnySource,
    device: object = "cpu",
    dtype: object = None,
    keep: Patterns = (),
    *,
    variant: str | None = None,
    only: Patterns | None = None,
    key: str | None = None,
    mmap: bool = False,
    dequantize: Dequantize = False,
    stream: object = None,
    progress: Progress | None = None,
    on_overflow: OverflowHandler | None = None,
    direct_io: bool = False,
    remote: Remote | None = None,
) -> Job[dict[str, Loaded]]:
    """Does `load` in the background, once it has opened the files and allocated the arrays.

    The callbacks run in another thread.
    """
    options = options_of(locals(), packs=checked_dequantize(dequantize) == "on_use")
    return start(_core._load_async, source_of(path), **options)


def sources_of(arrays: Mapping[str, object]) -> dict[str, _core._Source]:
    if not isinstance(arrays, Mapping):
        raise TypeError(f"save takes a mapping of names to arrays, not {type(arrays).__name__}")
    sources = {}
    for name, array in arrays.items():
        try:
            sources[name] = _core._Source(array)
        except (TypeError, ValueError) as error:
            kind = TypeError if isinstance(error, TypeError) else ValueError
            raise kind(f"can't save {name!r}: {error}") from None
    return sources


def save(
    path: AnyPath | Writable,
    arrays: Mapping[str, object],
    metadata: Mapping[str, str] | None = None,
    *,
    dtype: object = None,
    keep: Patterns = (),
    quantize: str | None = None,
    shard_bytes: int | str | None = None,
    variant: str | None = None,
    force: bool = False,
    stream: object = None,
    progress: Progress | None = None,
    on_overflow: OverflowHandler | None = None,
    remote: Remote | None = None,
) -> list[str]:
    """Writes arrays of any library and device as safetensors, or one as .npy if `path` ends so.

    A file's path replaces that file alone, and a folder the whole checkpoint in it. With
    `shard_bytes` it writes shards and their index. `quantize`, "fp8-block" or "fp8-channel", writes
    the linear layers' weights as fp8 with scales. The other options are those of `load`, but if the
    arrays are mostly in 16 bits or fewer, only `force` lets `dtype` round wider ones to 16 bits.

    Whatever goes wrong, `path` opens the old checkpoint until the new one is whole. Returns the
    files that it wrote; the last is the one to open. `path` may start with s3://, and `remote` says
    how to reach it.

    `path` may also be a binary file, which needn't seek. It gets safetensors, in order and on this
    thread, and the result is empty. After an error it has less than the whole checkpoint.
    """
    with path_or_sink(path) as target:
        return _core._save(target, sources_of(arrays), **options_of(locals()))


def save_async(
    path: AnyPath,
    arrays: Mapping[str, object],
    metadata: Mapping[str, str] | None = None,
    *,
    dtype: object = None,
    keep: Patterns = (),
    quantize: str | None = None,
    shard_bytes: int | str | None = None,
    variant: str | None = None,
    force: bool = False,
    budget: int | str | None = None,
    stream: object = None,
    progress: Progress | None = None,
    on_overflow: OverflowHandler | None = None,
    remote: Remote | None = None,
) -> Job[list[str]]:
    """Does `save` in the background. The file holds the values of the moment of the call.

    Once it returns, the arrays may change. It copies them to the host's memory, up to `budget`
    bytes, by default a quarter of what is free divided among the host's ranks, and writes the
    others before it returns. Saves to one path take effect in the order of their calls, and a
    normal exit waits for them.
    """
    return start(_core._save_async, path, sources_of(arrays), **options_of(locals()))
