"""Reads each rank's slices of a model whose tensors are DTensors."""

import sys
from collections.abc import Mapping
from typing import Any

import torch

from .._files import Checkpoint
from ._framework import decoding_advice
from ._tensors import apart, converts_alike


def is_sharded(x: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(x, module.DTensor)


def ties_of(model: torch.nn.Module) -> dict[str, Any]:
    """Its state, with a stand-in for each DTensor that shares memory where the model ties them.

    A rank's own shards can't show that, as they may be empty.
    """
    stand_ins: dict[int, torch.Tensor] = {}
    return {
        name: stand_ins.setdefault(id(x), torch.empty(1, device="meta")) if is_sharded(x) else x
        for name, x in model.state_dict(keep_vars=True).items()
    }


def read_shards(
    checkpoint: Checkpoint, state: Mapping[str, Any], in_place: bool
) -> dict[str, torch.Tensor]:
    """The checkpoint's tensors, each sharded as the state's tensor of its name and shape is.

    With `in_place` they are the state's own where they can be, and no other is read.
    """
    tensors = {}
    requests: list[tuple[str, torch.Tensor, list[Any], None]] = []
    own = {name: x.to_local() for name, x in state.items() if is_sharded(x) and name in checkpoint}
    writable = apart(own) if in_place else set()
    for name, info in checkpoint.tensors.items():
        if in_place and name not in state:
            continue
        if info.encoding:
            advice = decoding_advice(info.encoding)
            raise TypeError(f"tensor {name!r} holds {info.encoding}; {advice}")
        like, dtype = state.get(name), getattr(torch, info.dtype)
        if not is_sharded(like) or like is None or like.shape != info.shape:
            tensors[name] = torch.empty(info.shape, dtype=dtype, device="cpu")
            requests.append((name, tensors[name], [], None))
            continue
        is_direct = name in writable and converts_alike(dtype, like.dtype)
        tensors[name] = like if is_direct else torch.empty_like(like, dtype=dtype)
        if own[name].numel():
            (chunk,) = like.__create_chunk_list__()
            box = [(*each, 1) for each in zip(chunk.offsets, chunk.sizes, strict=True)]
            requests.append((name, tensors[name].to_local(), box, None))
    checkpoint._open().read_boxes(requests)
    return tensors
