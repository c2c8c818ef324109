"""Loads and saves dicts of tensors."""

from collections.abc import Mapping
from typing import Any

import torch

from .. import _core
from .._errors import also, raising_also, safetensor_error
from .._files import (
    AnyPath,
    Checkpoint,
    OverflowHandler,
    Patterns,
    Progress,
    options_of,
    refuse_packed,
    sources_of,
)
from .._frameworks import Results, check_backend, open_checkpoint
from .._peers import dtype_name
from .._remote import Remote
from . import _ranks
from ._framework import CARRIED, PyTorch, carried_dtype, checked_device
from ._tensors import DTYPES, aliases, use_huge_pages


def _check_tensors(tensors: Mapping[str, torch.Tensor]) -> None:
    if not isinstance(tensors, Mapping):
        raise ValueError(f"save_file takes a dict of tensors, not {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise ValueError(f"{name!r} is no tensor, but {type(tensor).__name__}")
        if tensor.is_meta:
            raise also(ValueError(f"{name!r} is on meta, and has no values"), NotImplementedError)
        is_known = tensor.dtype in DTYPES or dtype_name(tensor.dtype) in CARRIED
        if not is_known or tensor.dtype == torch.complex128:
            fault = f"{name!r} holds {tensor.dtype}, which safetensors lacks; convert it first"
            raise also(also(TypeError(fault), ValueError), KeyError)
    if tied := aliases(tensors):
        pairs = ", ".join(f"{name!r} with {kept!r}" for name, kept in tied.items())
        raise RuntimeError(f"Some tensors share memory: {pairs}; clone them, or use save_model")


def _as_saved(tensor: torch.Tensor) -> object:
    if not (tensor.is_cpu or tensor.is_cuda):
        tensor = tensor.cpu()
    if encoding := CARRIED.get(dtype_name(tensor.dtype)):
        storage = _core.to(tensor.detach().view(torch.uint8)).contiguous().storage
        shape = [*tensor.shape[:-1], *(encoding.block_numbers * n for n in tensor.shape[-1:])]
        return _core.Array.from_bytes(storage, encoding.name, shape)
    return tensor


def sources_to_save(tensors: Mapping[str, torch.Tensor]) -> dict[str, _core._Source]:
    _check_tensors(tensors)
    with raising_also(safetensor_error(), ValueError, OSError):
        return sources_of({name: _as_saved(tensor) for name, tensor in tensors.items()})


def _read_together(
    checkpoint: Checkpoint,
    dsts: Mapping[str, torch.Tensor],
    dtypes: list[str],
    group: Any,
    framework: PyTorch,
    on_overflow: OverflowHandler | None,
) -> None:
    """The tensors are new and plain, so their addresses say all."""
    files, device, losses = checkpoint._open(), framework.device, []

    def read_share(share: list[_ranks.Request]) -> None:
        parts = [(checkpoint._numbers[name], x.data_ptr(), len(x), rows) for name, x, rows in share]
        losses.append(files.read_share(parts, dtypes, device, framework.stream()))

    _ranks.read(checkpoint, dsts, group, device, read_share)
    files.check_losses(dtypes, _ranks.from_all(losses[0], group, device), on_overflow)


def load_file(
    filename: AnyPath,
    device: Any = "cpu",
    *,
    dtype: object = None,
    keep: Patterns = (),
    variant: str | None = None,
    only: Patterns | None = None,
    key: str | None = None,
    dequantize: bool = False,
    progress: Progress | None = None,
    on_overflow: OverflowHandler | None = None,
    group: Any = None,
    backend: str = "pread",
    remote: Remote | None = None,
) -> dict[str, torch.Tensor]:
    """Loads anything that `tonnage.open` takes, as safetensors.torch.load_file does a file.

    `dtype`, `keep`, `variant`, `only`, `key`, `dequantize`, `progress`, `on_overflow` and `remote`
    are those of `tonnage.load`, and on the host `backend="mmap"` is its `mmap`. On "meta" only the
    headers are read.

    With a torch.distributed `group`, all its ranks make this call; each reads a share of the bytes,
    and all get the whole. They map nothing, and report no progress.
    """
    check_backend(backend)
    refuse_packed(dequantize, "load_file")
    device = checked_device(device)
    framework = PyTorch(device)
    with _ranks.together(group, framework.device) as facts:
        checkpoint = open_checkpoint(
            filename, variant=variant, only=only, key=key, dequantize=dequantize, remote=remote
        )
        files, rows = checkpoint._open(), checkpoint._rows
        carried = {name: carried_dtype(name, encoded[0]) for name, *_, encoded in rows if encoded}
        dtypes = files.plan_dtypes(dtype, keep)
        if device.type == "meta":
            return {
                name: torch.empty(shape, dtype=carried.get(name, getattr(torch, x)), device=device)
                for (name, _, shape, _, _), x in zip(rows, dtypes, strict=True)
            }
        results, numbers = Results(framework, rows, dtypes), list(range(len(rows)))
        if group is not None:
            files.require_room(numbers, dtypes, framework.device)
            results.allocate(numbers)
            use_huge_pages(results.arrays.values())
            dsts = {row[0]: results.arrays[number] for number, row in enumerate(rows)}
            facts += _ranks.facts_of(checkpoint, dsts)
    if group is not None:
        _read_together(checkpoint, dsts, dtypes, group, framework, on_overflow)
    else:
        if backend == "mmap" and device.type == "cpu":
            results.arrays = {n: framework.share(x) for n, x in files.map(dtypes).items()}
            numbers = [number for number in numbers if number not in results.arrays]
        results.loader(files, numbers, progress, on_overflow).load()
    return {row[0]: framework.finished(results.arrays.pop(n), row) for n, row in enumerate(rows)}


def save_file(
    tensors: Mapping[str, torch.Tensor],
    filename: AnyPath,
    metadata: Mapping[str, str] | None = None,
    *,
    dtype: object = None,
    keep: Patterns = (),
    shard_bytes: int | None = None,
    variant: str | None = None,
    force: bool = False,
    on_overflow: OverflowHandler | None = None,
    remote: Remote | None = None,
) -> None:
    """Saves tensors of any device and layout, as safetensors.torch.save_file does.

    Tied tensors would come back untied, and are refused: use `save_model`. The other options are
    those of `tonnage.save`.
    """
    options = options_of(locals(), stream=None, progress=None)
    sources = sources_to_save(tensors)
    with raising_also(safetensor_error(), ValueError, OSError):
        _core._save_file(filename, sources, **options)
