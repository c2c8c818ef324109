"""Loads and saves modules, whose weights may be tied."""

from collections.abc import Mapping
from typing import Any

import torch

from .._files import AnyPath, Checkpoint, Patterns, TensorInfo
from . import _ranks
from ._files import check_backend, load_file, save_file
from ._tensors import DTYPES, aliases, as_device, is_dense, is_plain, overlapping

Mismatches = tuple[list[str], list[str]]


def save_model(
    model: torch.nn.Module,
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
    *,
    dtype: object = None,
    keep: Patterns = (),
    shard_bytes: int | None = None,
) -> None:
    """Saves a module, as safetensors.torch.save_model does: tied weights are stored once.

    The metadata maps each name that was left out to the one that was kept. Files are always
    row-major, so `force_contiguous` changes nothing.
    """
    state = model.state_dict()
    tied = aliases(state)
    kept = {name: tensor for name, tensor in state.items() if name not in tied}
    notes = {**tied, **(metadata or {})}
    save_file(kept, filename, notes, dtype=dtype, keep=keep, shard_bytes=shard_bytes)


def _only_copies(module: torch.nn.Module) -> bool:
    """Whether its own part of `state_dict` and `load_state_dict` does nothing but copy."""
    hooks = (
        module._state_dict_hooks,
        module._load_state_dict_pre_hooks,
        module._load_state_dict_post_hooks,
    )
    methods = (
        module.state_dict,
        module.load_state_dict,
        module._save_to_state_dict,
        module._load_from_state_dict,
        module.get_extra_state,
        module.set_extra_state,
    )
    return not any(hooks) and all(each.__module__.startswith("torch.nn.") for each in methods)


def _can_read_in_place(
    model: torch.nn.Module, state: Mapping[str, Any], stored: Mapping[str, TensorInfo]
) -> bool:
    if not all(is_plain(each) and is_dense(each) for each in state.values()):
        return False
    tied = aliases(state, stored)
    untied = {name: each for name, each in state.items() if name not in tied and each.numel()}
    return (
        all(map(_only_copies, model.modules()))
        and all(len(group) == 1 for group in overlapping(untied))
        and not any(name in stored for name in tied)
        and not any(info.opaque for info in stored.values())
        and all(_reads_alike(stored[name], state[name]) for name in state if name in stored)
    )


def _reads_alike(stored: TensorInfo, tensor: torch.Tensor) -> bool:
    """PyTorch casts to integers in its own way, and takes a vector of one for a scalar."""
    converts_alike = stored.dtype == DTYPES[tensor.dtype] or tensor.is_floating_point()
    return bool(converts_alike and (tensor.ndim or not stored.shape))


def _load_state(
    model: torch.nn.Module, tensors: Mapping[str, torch.Tensor], strict: bool
) -> Mismatches:
    tied = aliases(model.state_dict(), tensors)
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    unexpected += [name for name in tied if name not in missing]
    missing = [name for name in missing if name not in tied]
    if strict and (missing or unexpected):
        faults = [
            f"{kind} key(s) in state_dict: {', '.join(map(repr, sorted(names)))}"
            for kind, names in (("Missing", missing), ("Unexpected", unexpected))
            if names
        ]
        raise RuntimeError(f"can't load {type(model).__name__}: {'; '.join(faults)}")
    return missing, unexpected


def load_model(
    model: torch.nn.Module,
    filename: AnyPath,
    strict: bool = True,
    device: Any = "cpu",
    *,
    group: Any = None,
    backend: str = "pread",
) -> Mismatches:
    """Loads weights into a module, as safetensors.torch.load_model does.

    They go straight into its tensors, wherever those are, after all names and shapes have been
    checked. A module with load hooks of its own gets them through `load_state_dict`, by way of
    `device`. `group` is that of `load_file`. Returns the missing and the unexpected names.
    """
    check_backend(backend)
    state = model.state_dict()
    gpus = (
        each.device for each in state.values() if isinstance(each, torch.Tensor) and each.is_cuda
    )
    home = next(gpus, as_device(device))
    with _ranks.together(group, home) as facts:
        checkpoint = Checkpoint(filename)
        in_place = _can_read_in_place(model, state, checkpoint.tensors)
        if in_place:
            infos = checkpoint.tensors.items()
            dsts = {
                name: state[name]
                for name, info in infos
                if name in state and state[name].shape == info.shape
            }
            # Loading its own tensors changes nothing, and lets PyTorch judge the names and shapes.
            others = {n: torch.empty(i.shape, device="meta") for n, i in infos if n not in dsts}
            mismatches = _load_state(model, {**dsts, **others}, strict)
            facts += _ranks.facts_of(checkpoint, dsts)
    if not in_place:
        return _load_state(
            model, load_file(filename, device if group is None else home, group=group), strict
        )
    _ranks.read(checkpoint, dsts, group, home)
    return mismatches
