"""The call that stands for transformers' from_pretrained."""

import contextlib
import errno
import importlib.util
import os
import pathlib
from typing import Any

import torch
import transformers
from transformers.integrations import is_deepspeed_zero3_enabled
from transformers.utils import is_accelerate_available

from .. import _hooks
from .._files import Dequantize, checked_dequantize
from .._remote import Remote, is_url, joined
from .._warnings import warn
from ..torch._framework import checked_device
from ..torch._to import checked_dtype
from . import _bucket, _private
from ._call import Call

# With any of these, transformers chooses the devices.
_PLACING = ("device_map", "tp_plan", "tp_size", "distributed_config", "device_mesh")


def _checked_dtype(dtype: object) -> object:
    is_theirs = isinstance(dtype, dict) or (isinstance(dtype, str) and dtype == "auto")
    return dtype if is_theirs else checked_dtype(dtype, '"auto", a dtype')


def _run(cls: Any, call: Call, kwargs: dict[str, Any]) -> Any:
    steps = _private.STEPS | (_private.GGUF_STEPS if kwargs.get("gguf_file") else {})
    if importlib.util.find_spec("gguf") is None:  # transformers says so, if it needs the package.
        steps = {name: step for name, step in steps.items() if step.owner != "gguf"}
    if unknown := _hooks.unknown_steps(steps):
        fault = f"Tonnage doesn't know {', '.join(unknown)} of transformers"
        if call.dequantize or call.file or call.budget is not None:
            raise RuntimeError(f"{fault} {transformers.__version__}; use `tonnage convert` first")
        warn(f"{fault} {transformers.__version__}, which loads the model at its own speed")
        return cls.from_pretrained(call.name, **kwargs)
    with _hooks.handled_by(call, steps), contextlib.closing(call):
        return cls.from_pretrained(call.name, **kwargs)


def _run_on_url(cls: Any, call: Call, kwargs: dict[str, Any]) -> Any:
    if kwargs.get("gguf_file"):
        raise ValueError("transformers reads a gguf_file itself, and only from a disk or the hub")
    url, subfolder = call.name, (kwargs.pop("subfolder", None) or "").strip("/")
    call.file = joined(joined(url, subfolder), "")
    with _bucket.small_files(call.file, call.remote, kwargs) as call.name:
        result = _run(cls, call, kwargs)
    _bucket.rename(result[0] if isinstance(result, tuple) else result, call.name, url)
    return result


def from_pretrained(
    cls: Any,
    name_or_path: str | os.PathLike[str],
    device: Any = "cuda",
    dtype: object = None,
    *,
    dequantize: Dequantize = False,
    budget: int | str | None = None,
    pin_share: float = 0.5,
    compress: bool = True,
    remote: Remote | None = None,
    **kwargs: Any,
) -> Any:
    """Gives what `cls.from_pretrained(name_or_path, device_map=device, dtype=dtype)` does.

    `cls` is a model's class or an Auto class, and `name_or_path` a name on the hub, a folder, or a
    file of weights beside its config.json. The other arguments go to transformers. A `device_map`
    or a plan for several ranks among them takes the place of `device`.

    The folder may be a URL, such as s3://bucket/model/, and `remote` says how to reach it. Its
    weights touch no disk.

    `dequantize=True` decodes a quantised checkpoint or a `gguf_file`, and gives an ordinary model.
    With "on_use" the weights stay packed, and each is decoded when a layer needs it. Without
    either, the result is transformers' own quantised model.

    `budget`, such as "8GiB", bounds what the weights take on `device`. The rest are pinned, up to
    `pin_share` of the host's free memory, or stay in their files, and are copied at each use.
    `compress` keeps pinned bfloat16 weights in a lossless encoding, as `offload` does.
    """
    wrong_class = f"the first argument is a model's class, such as AutoModel, not {cls!r}"
    if not callable(getattr(cls, "from_pretrained", None)):
        raise TypeError(wrong_class)
    if device in ("auto", "balanced", "balanced_low_0", "sequential"):
        raise ValueError(f"device is one device; to spread the model, give device_map={device!r}")
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"name_or_path is a name on the hub or a path, not {name_or_path!r}")
    placing = [x for x in _PLACING if kwargs.get(x) is not None]
    placing += ["DeepSpeed's ZeRO-3"] if is_deepspeed_zero3_enabled() else []
    if placing and budget is not None:
        raise ValueError(f"a budget is for one `device`, and can't be combined with {placing[0]}")
    dequantize = checked_dequantize(dequantize)
    call = Call(cls, os.fspath(name_or_path), dequantize, budget, pin_share, compress, remote)
    if not is_url(call.name) and (path := pathlib.Path(call.name)).is_file():
        call.file = call.name
        if path.with_name("config.json").is_file():
            call.name = str(path.parent)
        elif kwargs.get("config") is None:
            ways = "give config=, or for GGUF its folder and gguf_file="
            raise FileNotFoundError(f"{path} has no config.json beside it; {ways}")
    elif call.name.startswith(("/", "./", "../")) and not path.exists():
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), call.name)
    if dtype is not None:
        kwargs["dtype"] = _checked_dtype(dtype)
    call.dtype = kwargs.get("dtype", kwargs.get("torch_dtype"))

    if not placing:
        chosen = checked_device(device)
        call.only_device = chosen if chosen.type in ("cpu", "cuda") else None
        if is_accelerate_available():
            kwargs["device_map"] = chosen
        else:  # transformers would refuse a device map.
            call.device = chosen
    result = (_run_on_url if is_url(call.name) else _run)(cls, call, kwargs)
    if not isinstance(model := result[0] if isinstance(result, tuple) else result, torch.nn.Module):
        raise TypeError(wrong_class)
    if budget is not None and not call.is_attached:
        raise ValueError(
            f"{call.name} is loaded in a way that keeps to no budget; convert it first"
        )
    if call.device is not None and not call.is_attached:
        # Buffers, missing weights and all that transformers has read itself are on the host.
        model.to(call.device)
    return result
