"""Loads and saves modules, whose weights may be tied."""

import warnings
from collections.abc import Container, Mapping
from typing import Any

import torch

from .._errors import also, safetensor_error
from .._files import (
    AnyPath,
    Checkpoint,
    Dequantize,
    OverflowHandler,
    Patterns,
    TensorInfo,
    refuse_packed,
)
from .._frameworks import check_backend, open_checkpoint
from .._remote import Remote, shown
from .._warnings import warn
from . import _ranks
from ._files import load_file, save_file
from ._framework import checked_device
from ._meta import Placeholders, on_meta
from ._offload import keep_packed
from ._offload.weights import find_packed
from ._scales import find_unused_scales
from ._sharded import is_sharded, read_shards, ties_of
from ._tensors import aliases, converts_alike, is_dense, is_plain, is_strided, overlapping
from ._ties import repeats

Mismatches = tuple[set[str], list[str]]


def save_model(
    model: torch.nn.Module,
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    force_contiguous: bool = True,
    *,
    dtype: object = None,
    keep: Patterns = (),
    shard_bytes: int | None = None,
    variant: str | None = None,
    force: bool = False,
    on_overflow: OverflowHandler | None = None,
    remote: Remote | None = None,
) -> None:
    """Saves a module, as safetensors.torch.save_model does: tied weights are stored once.

    Each name that is left out is added to the metadata, and to the caller's dict of it, with the
    name that is kept. Files are always row-major, so `force_contiguous` changes nothing. The other
    options are those of `save_file`.
    """
    state = model.state_dict()
    tied = aliases(state)
    kept = {name: tensor for name, tensor in state.items() if name not in tied}
    if tied:
        metadata = metadata if isinstance(metadata, dict) else dict(metadata or {})
        metadata.update({name: tied[name] for name in tied if name not in metadata})
    save_file(
        kept,
        filename,
        metadata,
        dtype=dtype,
        keep=keep,
        shard_bytes=shard_bytes,
        variant=variant,
        force=force,
        on_overflow=on_overflow,
        remote=remote,
    )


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
    # Those of fully_shard only keep its own books.
    fsdp = "torch.distributed.fsdp._fully_shard"
    others = [x for each in hooks for x in each.values() if not _home(x).startswith(fsdp)]
    return not others and all(_home(each).startswith("torch.nn.") for each in methods)


def _home(function: object) -> str:
    return getattr(function, "__module__", None) or ""


def _can_read_in_place(state: Mapping[str, torch.Tensor], stored: Mapping[str, TensorInfo]) -> bool:
    tied = aliases(state, stored)
    untied = {name: each for name, each in state.items() if name not in tied and each.numel()}
    return (
        all(len(group) == 1 for group in overlapping(untied))
        and not any(name in stored for name in tied)
        and all(_reads_alike(stored[name], state[name]) for name in state if name in stored)
    )


def _reads_alike(stored: TensorInfo, tensor: torch.Tensor) -> bool:
    return (
        is_plain(tensor.new_empty(0, device="cpu") if tensor.is_meta else tensor)
        and is_dense(tensor)
        and not stored.encoding
        and stored.shape == tensor.shape
        and converts_alike(getattr(torch, stored.dtype), tensor.dtype)
    )


def _load_state(
    model: torch.nn.Module,
    state: Mapping[str, Any],
    tensors: Mapping[str, torch.Tensor],
    strict: bool,
    repeated: Container[str] = (),
) -> Mismatches:
    """A name that is tied to a loaded one isn't missing. With other values, it is unexpected."""
    tied = aliases(state, tensors)
    missing, unexpected = model.load_state_dict(tensors, strict=False)
    unexpected += [name for name in tied if name not in missing and name not in repeated]
    missing = set(missing) - tied.keys()
    if strict and (missing or unexpected):
        # Callers search the message, so it has the form of load_state_dict's.
        lines = [f"Error(s) in loading state_dict for {type(model).__name__}:"]
        for kind, names in ("Missing", missing), ("Unexpected", unexpected):
            if quoted := ", ".join(f'"{name}"' for name in sorted(names)):
                lines.append(f"{kind} key(s) in state_dict: {quoted}")
        raise RuntimeError("\n    ".join(lines))
    return missing, unexpected


def _can_rehearse(model: torch.nn.Module, state: Mapping[str, Any]) -> bool:
    """Whether loading its own tensors into it runs only PyTorch's code, and changes nothing."""
    return all(map(_only_copies, model.modules())) and all(
        type(each) is torch.Tensor and is_strided(each) for each in state.values()
    )


def _rehearse(
    model: torch.nn.Module,
    state: Mapping[str, torch.Tensor],
    stored: Mapping[str, TensorInfo],
    strict: bool,
    ties: Mapping[str, Any] | None = None,
    repeated: Container[str] = (),
) -> Mismatches:
    """Lets PyTorch judge the names and shapes, by loading the model's own tensors into it.

    No value changes, so the version counters are put back, and a pending backward pass still runs.
    """

    def stand_in(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        # load_state_dict takes a vector of one for a scalar.
        fits = name in state and state[name].shape in (shape, () if shape == (1,) else shape)
        return state[name] if fits else torch.empty(shape, device="meta")

    # PyTorch's check takes the time of all names for each of a module's children.
    tied = aliases(ties or state, stored)
    own_shapes = {name: x.shape for name, x in state.items() if name not in tied}
    if own_shapes == {name: info.shape for name, info in stored.items()}:
        return set(), []
    stand_ins = {name: stand_in(name, info.shape) for name, info in stored.items()}
    counted = tuple(each for each in state.values() if not each.is_inference())
    with torch.autograd._unsafe_preserve_version_counter(counted), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* to a meta parameter")
        return _load_state(model, ties or state, stand_ins, strict, repeated)


def _report_meta(model: torch.nn.Module, stored: Mapping[str, object], missing: set[str]) -> None:
    """Tells of the tensors that are still on `meta`, unless the caller gets them as missing."""
    state = model.state_dict()
    tied = aliases(state, stored)
    left = [name for name in on_meta(model) if tied.get(name, name) not in missing]
    if unloaded := [name for name in left if name in stored and name in state]:
        raise RuntimeError(f"can't load {unloaded} on meta; call model.to_empty(device=...) first")
    if left:
        warnings.warn(f"the checkpoint has no values for {left}, which stay on meta", stacklevel=3)


def _warn_of_codes(
    filename: AnyPath, state: Mapping[str, Any], stored: Mapping[str, TensorInfo]
) -> None:
    loaded = [name for name in stored if name in state]
    if fault := find_unused_scales(stored, loaded, stored.keys() - state.keys()):
        way_out = "so it loads without its scales; give dequantize=True"
        warn(f"{shown(filename)}: {fault}, {way_out}")


def _load_sharded(
    model: torch.nn.Module, state: Mapping[str, Any], checkpoint: Checkpoint, strict: bool
) -> Mismatches:
    if empty := list(on_meta(model)):
        raise RuntimeError(f"can't load {empty} on meta; call model.to_empty(device=...) first")
    ties = ties_of(model)
    repeated = repeats(checkpoint, ties)
    if not all(map(_only_copies, model.modules())):
        tensors = read_shards(checkpoint, state, in_place=False)
        return _load_state(model, ties, tensors, strict, repeated)
    mismatches = _rehearse(model, state, checkpoint.tensors, strict, ties, repeated)
    model.load_state_dict(read_shards(checkpoint, state, in_place=True), strict=False)
    return mismatches


def load_model(
    model: torch.nn.Module,
    filename: AnyPath,
    strict: bool = True,
    device: Any = "cpu",
    *,
    variant: str | None = None,
    key: str | None = None,
    dequantize: Dequantize = False,
    group: Any = None,
    backend: str = "pread",
    remote: Remote | None = None,
) -> Mismatches:
    """Loads weights into a module, as safetensors.torch.load_model does.

    They go straight into its tensors, wherever those are, after all names and shapes have been
    checked. Those on `meta` are made on `device`. A module with load hooks of its own gets the
    weights through `load_state_dict`, by way of `device`. `variant`, `key`, `dequantize`, `group`
    and `remote` are those of `load_file`. Of a DTensor, each rank reads only its own slice. The
    file may hold a tied weight under several names, if their values agree. Returns the set of
    missing names and the list of unexpected ones.

    With dequantize="on_use", each quantised weight stays packed in its parameter's place, frozen,
    and is decoded whenever the model uses it.
    """
    check_backend(backend)
    device = checked_device(device)
    if device.type == "meta":
        raise also(ValueError("meta holds no values; load to another device"), safetensor_error())
    state = model.state_dict()
    gpus = (
        each.device for each in state.values() if isinstance(each, torch.Tensor) and each.is_cuda
    )
    home = next(gpus, device)
    opening: Any = {"variant": variant, "key": key, "dequantize": dequantize, "remote": remote}
    if any(map(is_sharded, state.values())):
        refuse_packed(dequantize, "a load into DTensors")
        with _ranks.together(group, home):
            checkpoint = open_checkpoint(filename, **opening)
            _warn_of_codes(filename, state, checkpoint.tensors)
            return _load_sharded(model, state, checkpoint, strict)
    with Placeholders(model, device) as placeholders:
        with _ranks.together(group, home) as facts:
            checkpoint = open_checkpoint(filename, **opening)
            repeated, in_place = repeats(checkpoint, state), False
            stored = {name: x for name, x in checkpoint.tensors.items() if name not in repeated}
            if _can_rehearse(model, state):
                missing, unexpected = _rehearse(model, state, stored, strict)
                # A module may supply what a file lacks, as BatchNorm does its count of batches.
                supplied = state.keys() - stored.keys() - missing - aliases(state, stored).keys()
                in_place = _can_read_in_place(state, stored) and not any(
                    state[name].is_meta for name in supplied
                )
            packed = find_packed(model, checkpoint, stored) if checkpoint._packs else []
            if packed and not in_place:
                raise ValueError(
                    f'{shown(filename)}: dequantize="on_use" needs a model of plain tensors '
                    "that has no load hooks of its own; give dequantize=True"
                )
            if in_place:
                skipped = {each.name for weight in packed for each in weight.holders}
                dsts = {
                    name: state[name] for name in stored if name in state and name not in skipped
                }
                for name in dsts.keys() & placeholders.tensors.keys():
                    placeholders.allocate(placeholders.tensors[name])
                    dsts[name] = placeholders.tensors[name].detach()
                facts += _ranks.facts_of(checkpoint, dsts)
        _warn_of_codes(filename, state, stored)
        if in_place:
            _ranks.read(checkpoint, dsts, group, home)
            if packed:
                keep_packed(model, packed, device)
        else:
            tensors = load_file(
                filename,
                device if group is None else home,
                group=group,
                backend=backend,
                **opening | {"dequantize": bool(dequantize)},
            )
            with placeholders.allocating_on_load():
                missing, unexpected = _load_state(model, state, tensors, strict, repeated)
        if placeholders.tensors:
            _report_meta(model, stored, missing)
    return missing, unexpected
