"""Reads the weights that transformers asks for, straight to their device and dtype.

transformers gets a state dict of placeholders, renames their keys, and calls `to` on each that the
model has a place for. The answer is an empty tensor, which the model adopts, and one job then fills
them all. So transformers alone decides names and dtypes, and no weight is copied or rounded twice.
Only a tensor that transformers computes with, as when it stacks experts, is read at once.
"""

import copy
import dataclasses
from collections.abc import Callable, Container
from typing import Any

import torch
from transformers import core_model_loading

from .._files import Checkpoint
from ..torch._framework import PyTorch, carried_dtype, checked_device
from ..torch._tensors import DTYPES, converts_alike
from ._head_start import HeadStart

Load = Callable[[dict[str, Any]], Any]
"""transformers' own load of a state dict into the model. Its result begins with the report."""


class _Reader:
    """transformers calls it from several threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        postponed: Container[str] = (),
        stream: Any = None,
        head_start: HeadStart | None = None,
    ) -> None:
        self._checkpoint, self._postponed, self._stream = checkpoint, postponed, stream
        self._stored = checkpoint.tensors
        self._head_start = head_start or HeadStart()
        self.unfilled: dict[str, torch.Tensor] = {}
        self.under_way: set[str] = set()
        """Those of `unfilled` that the head start fills."""

    def state_dict(self) -> dict[str, Any]:
        return {name: _Placeholder(self, name) for name in self._stored}

    def read(self, name: str, device: Any, dtype: torch.dtype | None) -> torch.Tensor:
        stream, stored = self._stream, self._stored[name]
        if stream is not None and stream != torch.cuda.current_stream(stream.device):
            torch.cuda.set_stream(stream)  # This is a worker, which ends with the load.
        if (early := self._head_start.take(name, checked_device(device), dtype)) is not None:
            if name in self._postponed:
                self.unfilled[name] = early
                self.under_way.add(name)
            else:
                self._head_start.wait()
            return early
        framework = PyTorch(device)
        if stored.encoding:
            carried = carried_dtype(name, stored.encoding)
            return self._read_as(name, framework, stored.dtype).view(carried).to(device, dtype)
        if dtype not in DTYPES or not converts_alike(getattr(torch, stored.dtype), dtype):
            return self._read_as(name, framework, stored.dtype).to(device, dtype)
        if name not in self._postponed:
            return self._read_as(name, framework, DTYPES[dtype]).to(device)
        [self.unfilled[name]] = framework.empty([stored.shape], [DTYPES[dtype]])
        return self.unfilled[name]

    def _read_as(self, name: str, framework: PyTorch, dtype: str) -> torch.Tensor:
        [tensor] = framework.empty([self._stored[name].shape], [dtype])
        self._checkpoint.read_into({name: tensor})
        return tensor


@dataclasses.dataclass(frozen=True)
class _Placeholder:
    """All that transformers uses of a state dict's value: `value[...].to(device, dtype)`."""

    reader: _Reader
    name: str

    def __getitem__(self, index: Any) -> Any:
        return self if index is ... else self.to()[index]

    def to(self, device: Any = None, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.reader.read(self.name, device, dtype)


def _only_renamed(checkpoint: Checkpoint, weight_mapping: list[Any]) -> set[str]:
    """The tensors whose values transformers doesn't look at while it loads."""
    names = {name for name in checkpoint if not name.endswith("_extra_state")}
    if not any(isinstance(x, core_model_loading.WeightConverter) for x in weight_mapping):
        return names
    # A rule remembers the keys that it has seen, and goes by their order.
    rules = copy.deepcopy(weight_mapping)
    renamings = [x for x in rules if isinstance(x, core_model_loading.WeightRenaming)]
    converters = [x for x in rules if isinstance(x, core_model_loading.WeightConverter)]
    return {
        name
        for name in sorted(names, key=core_model_loading.dot_natural_key)
        if core_model_loading.rename_source_key(name, renamings, converters)[1] is None
    }


def load_one_by_one(load: Load, checkpoint: Checkpoint, stream: Any = None) -> Any:
    """Each tensor has its values when transformers gets it, whatever it then does with them."""
    return load(_Reader(checkpoint, stream=stream).state_dict())


def load_as_one_job(
    load: Load,
    checkpoint: Checkpoint,
    model: torch.nn.Module,
    weight_mapping: list[Any],
    device: torch.device,
    head_start: HeadStart,
) -> Any:
    stream = PyTorch(device).stream()
    reader = _Reader(checkpoint, _only_renamed(checkpoint, weight_mapping), stream, head_start)
    result = load(reader.state_dict())
    head_start.wait()
    head_start.close()

    held = {x.data_ptr() for x in (*model.parameters(), *model.buffers())}
    mismatched = {shape for _, shape, _ in result[0].mismatched_keys}
    dsts = {name: reader.unfilled.pop(name) for name in checkpoint if name in reader.unfilled}
    if any(x.data_ptr() not in held and x.shape not in mismatched for x in dsts.values()):
        # The model may hold a copy of an empty tensor, which no later read would reach.
        dsts.clear()
        return load_one_by_one(load, checkpoint, stream)
    checkpoint.read_into(
        {n: x for n, x in dsts.items() if x.data_ptr() in held and n not in reader.under_way}
    )
    return result
