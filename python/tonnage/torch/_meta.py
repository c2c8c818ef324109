"""Gives memory to a module's tensors on `meta`, so that a load can fill them."""

import contextlib
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from ._tensors import extent, is_dense, is_strided, use_huge_pages


def on_meta(model: torch.nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    """The parameters and buffers that have no memory, under each of their names."""
    named = itertools.chain(
        model.named_parameters(recurse=recurse, remove_duplicate=False),
        model.named_buffers(recurse=recurse, remove_duplicate=False),
    )
    return {name: tensor for name, tensor in named if tensor.is_meta}


class Placeholders:
    """A module's tensors on `meta`. If the `with` block fails, they all go back there.

    Each stays the same Python object, so that ties, attributes and optimizers still hold. Only a
    tensor that is about to be filled gets memory: none is left with arbitrary values.
    """

    def __init__(self, model: torch.nn.Module, device: torch.device) -> None:
        self.tensors = on_meta(model)
        self._model = model
        self._device = device
        self._waiting: dict[object, dict[int, torch.Tensor]] = {}  # By storage, then by `id`.
        self._storages: dict[object, torch.UntypedStorage] = {}
        self._swapped: list[tuple[torch.Tensor, torch.Tensor]] = []
        for tensor in filter(is_strided, self.tensors.values()):
            self._waiting.setdefault(extent(tensor).space, {})[id(tensor)] = tensor

    def __enter__(self) -> "Placeholders":
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is not None:
            for pair in self._swapped:
                torch._C._swap_tensor_impl(*pair)

    def allocate(self, tensor: torch.Tensor) -> None:
        """Gives memory to a tensor, and to its views, whose values come with its own."""
        if not (tensor.is_meta and is_strided(tensor)):
            return
        filled, has_gaps = extent(tensor), not is_dense(tensor)
        waiting = self._waiting.get(filled.space, {})
        for each in list(waiting.values()):
            if each is tensor or (not has_gaps and filled.covers(extent(each))):
                with torch.inference_mode(False):  # The model stays fit for training.
                    self._swap_in(waiting.pop(id(each)))

    def _swap_in(self, tensor: torch.Tensor) -> None:
        space = extent(tensor).space
        if space not in self._storages:
            size = tensor.untyped_storage().nbytes()
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            use_huge_pages([memory])
            self._storages[space] = memory.untyped_storage()
        real = torch.empty(0, dtype=tensor.dtype, device=self._device)
        real.set_(self._storages[space], tensor.storage_offset(), tensor.shape, tensor.stride())
        # torch.utils.swap_tensors would take the attributes too, and refuses an RNN's weights.
        torch._C._swap_tensor_impl(tensor, real.requires_grad_(tensor.requires_grad))
        self._swapped.append((tensor, real))

    @contextlib.contextmanager
    def allocating_on_load(self) -> Iterator[None]:
        """Allocates during `load_state_dict`, once the model's hooks have settled the names."""

        def hook(module: torch.nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
            for name, tensor in on_meta(module, recurse=False).items():
                if prefix + name in state and name not in module._non_persistent_buffers_set:
                    self.allocate(tensor)

        with contextlib.ExitStack() as hooks:
            for module in self._model.modules():
                if self.tensors and on_meta(module, recurse=False):
                    hooks.enter_context(module.register_load_state_dict_pre_hook(hook))
            yield
