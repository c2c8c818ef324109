"""Runs transformers' own rules for GGUF on lazy tensors.

For most architectures, transformers reads the file with the package `gguf`, and turns llama.cpp's
tensors into the model's with NumPy. It gets a reader of ours instead, whose arrays wrap lazy
tensors. What only rearranges an array stays lazy, and anything else reads that array.

For a few architectures, transformers has converters that work on PyTorch's tensors. Those get the
lazy tensors themselves.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from .. import Checkpoint
from .._files import Dequantize
from ..torch._lazy import Lazy
from . import _private

_HOST = torch.device("cpu")
_FLOAT32_TENSOR = 0  # ggml's number for that type.
_VALUE_TYPES = {int: 11, float: 12, bool: 7, str: 8}  # GGUF's numbers for types of metadata.
_VOCABULARY = "tokenizer.ggml.tokens"
# The long lists that only a tokenizer needs. The config needs just the vocabulary's length.
_TOKENIZER_LISTS = {f"tokenizer.ggml.{x}" for x in ("merges", "scores", "token_type")}


class _Array(np.lib.mixins.NDArrayOperatorsMixin):
    """A lazy tensor that behaves like an array of NumPy's."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.tensor, self.shape, self.ndim = tensor, tuple(tensor.shape), tensor.ndim

    def view(self, dtype: Any) -> Any:
        return self if np.dtype(dtype) == np.float32 else np.asarray(self).view(dtype)

    def reshape(self, *shape: Any) -> "_Array":
        return _Array(self.tensor.reshape(*shape))

    def flatten(self) -> "_Array":
        return _Array(self.tensor.flatten().clone())

    def swapaxes(self, first: int, second: int) -> "_Array":
        return _Array(self.tensor.swapaxes(first, second))

    @property
    def T(self) -> "_Array":
        return _Array(self.tensor.permute(*reversed(range(self.ndim))))

    def __getitem__(self, index: Any) -> Any:
        return np.asarray(self)[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(np.asarray(self), name)

    def __array__(self, dtype: Any = None, copy: object = None) -> Any:
        return np.asarray(self.tensor.clone().numpy(), dtype)

    def __array_function__(self, function: Any, _: object, args: Any, kwargs: Any) -> Any:
        if function not in _TRACED:
            args, kwargs = tree_map_only(_Array, np.asarray, (args, kwargs))
            return function(*args, **kwargs)
        args = tree_map_only(_Array, lambda array: array.tensor, args)
        return tree_map_only(torch.Tensor, _Array, _TRACED[function](*args, **kwargs))


_TRACED: dict[Any, Callable[..., Any]] = {
    np.copy: torch.clone,
    np.expand_dims: lambda x, axis: x.unsqueeze(axis),
    np.array_split: lambda x, parts, axis=0: x.tensor_split(parts, axis),
    np.stack: lambda parts, axis=0: torch.stack(parts, axis),
}


def _field(key: str, value: Any) -> Any:
    """In the form of `gguf.ReaderField`, whose first part is the length of the key."""
    values = value if isinstance(value, list) else [value]
    if key == _VOCABULARY:
        parts: list[Any] = [(0,)] * len(values)
        kind: type = int
    else:
        parts = [x.encode() if isinstance(x, str) else (x,) for x in values]
        kind = type(values[0]) if values else int
    return types.SimpleNamespace(
        parts=[np.array([len(key)], np.uint64), *parts],
        data=range(1, 1 + len(parts)),
        types=[_VALUE_TYPES[kind]],
    )


class _Tensor:
    """In the form of `gguf.ReaderTensor`. It holds float32, which leaves nothing to decode."""

    tensor_type = _FLOAT32_TENSOR

    def __init__(self, checkpoint: Checkpoint, name: str) -> None:
        self._checkpoint, self.name = checkpoint, name

    @property
    def data(self) -> _Array:
        info = self._checkpoint.tensors[self.name]
        return _Array(Lazy.stored(self._checkpoint, info, torch.float32, _HOST))


class _Reader:
    """Stands for `gguf.GGUFReader`, which takes seconds to parse a vocabulary."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tensors = [_Tensor(checkpoint, name) for name in checkpoint]

    @functools.cached_property
    def fields(self) -> dict[str, Any]:
        metadata = self.checkpoint.metadata.items()
        return {key: _field(key, x) for key, x in metadata if key not in _TOKENIZER_LISTS}


class _Zeros:
    """The tensor in which transformers joins experts, by a `narrow(...).copy_(part)` for each."""

    def __init__(self, shape: list[int], dtype: torch.dtype) -> None:
        self._shape, self._dtype = shape, dtype
        self._parts: dict[tuple[int, int, int], torch.Tensor] = {}

    def narrow(self, axis: int, start: int, length: int) -> Any:
        keep = functools.partial(self._parts.__setitem__, (axis, start, length))
        return types.SimpleNamespace(copy_=keep)

    def filled(self) -> torch.Tensor:
        places = sorted(self._parts)
        axis, end = places[0][0], 0
        for place in places:
            if place == (axis, end, self._parts[place].shape[axis]):
                end += place[2]
        if end == self._shape[axis] == sum(length for _, _, length in places):
            return torch.cat([self._parts[place] for place in places], axis).to(self._dtype)
        whole = torch.zeros(self._shape, dtype=self._dtype)
        for place, part in self._parts.items():
            whole.narrow(*place).copy_(part)
        return whole


def _from_numpy(array: Any) -> torch.Tensor:
    return array.tensor if isinstance(array, _Array) else torch.from_numpy(array)


class Steps:
    """The handler of `_private.GGUF_STEPS`."""

    def __init__(self, dequantize: Dequantize, *, has_budget: bool) -> None:
        self._dequantize, self._has_budget = dequantize, has_budget
        self._readers: dict[str, _Reader] = {}
        self._name_maps: dict[object, Any] = {}
        self.functions = {"from_numpy": _from_numpy, "zeros": _Zeros}
        """What transformers' rules get in place of PyTorch's functions."""

    def has_opened(self, path: str) -> bool:
        """Whether transformers gets lazy tensors of that file."""
        return str(path) in self._readers

    def _open(self, path: str) -> _Reader:
        if path not in self._readers:
            self._readers[path] = _Reader(Checkpoint(path, dequantize=self._dequantize or True))
        return self._readers[path]

    def reader(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        try:
            return self._open(str(arguments["path"]))
        except (ValueError, TypeError):
            if self._dequantize or self._has_budget:
                raise
        return original(**arguments)  # The package may read more files than Tonnage does.

    def name_map(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        """transformers builds the same table for each module, which would take seconds."""
        if (key := tuple(arguments.values())) not in self._name_maps:
            self._name_maps[key] = original(**arguments)
        return self._name_maps[key]

    def state_dict(self, original: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        quantizer, path = arguments["self"], str(arguments["checkpoint_file"])
        if (names := _private.block_names(quantizer)) is None:
            tensors = original(**arguments).items()
            return {name: x.filled() if isinstance(x, _Zeros) else x for name, x in tensors}
        if not self._dequantize:
            if self._has_budget:
                way_out = 'give dequantize="on_use"'
                raise ValueError(f"transformers would read {path} in no budget; {way_out}")
            return original(**arguments)
        checkpoint = self._open(path).checkpoint
        if names != checkpoint.keys():
            raise ValueError(f"{path}: transformers needs this architecture in a single file")
        _private.expect_no_blocks(quantizer)
        infos = checkpoint.tensors.values()
        return {x.name: Lazy.stored(checkpoint, x, getattr(torch, x.dtype), _HOST) for x in infos}
