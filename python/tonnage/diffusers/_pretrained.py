"""The call that stands for diffusers' from_pretrained and from_single_file."""

import contextlib
import dataclasses
import errno
import importlib
import importlib.util
import itertools
import os
import pathlib
import threading
from collections.abc import Iterator, Mapping
from typing import Any

import diffusers
import torch

from .. import _hooks
from .._files import Dequantize, checked_dequantize
from .._remote import is_url, shown
from .._sizes import checked_budget
from ..torch import to
from ..torch._framework import checked_device
from ..torch._lazy_models import attach_to_files, read_into_place
from ..torch._to import checked_dtype
from . import _private
from ._model import ModelFiles, Original

# With any of these, diffusers would choose the devices or read the files in a way of its own.
_REFUSED = ("device_map", "max_memory", "offload_folder", "parallel_config", "use_flashpack")
_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "token")
_FILE_ENDINGS = (".gguf", ".safetensors", ".ckpt", ".pt", ".pth", ".bin")

_one_load = threading.RLock()
"""diffusers changes torch.nn.Module and the default dtype for all threads as it builds a model."""


def _is_single_file(value: object) -> bool:
    if not isinstance(value, str | os.PathLike) or pathlib.Path(value).is_dir():
        return False
    return os.fspath(value).endswith(_FILE_ENDINGS)


@contextlib.contextmanager
def _handled_by(handler: object, steps: Mapping[str, _hooks.Step]) -> Iterator[None]:
    if unknown := _hooks.unknown_steps(steps):
        raise RuntimeError(
            f"Tonnage doesn't know {', '.join(unknown)} of diffusers {diffusers.__version__}; "
            "install Tonnage with its extra [diffusers]"
        )
    with _one_load, _hooks.handled_by(handler, steps):
        yield


@dataclasses.dataclass
class _Call:
    """The handler of `_private.MODEL_STEPS` and `TRANSFORMERS_STEPS`, for each model in turn.

    Under a budget, each model stays on the host or in its files, until all are offloaded as one.
    """

    device: torch.device
    dequantize: Dequantize
    has_budget: bool

    def _load(
        self, load: Original, steps: Mapping[str, _hooks.Step], name: str, options: dict[str, Any]
    ) -> Any:
        files = ModelFiles(self.device, self.dequantize, self.has_budget, options)
        with _handled_by(files, steps), contextlib.closing(files.head_start):
            result = load(**options)
            model = result[0] if isinstance(result, tuple) else result
            files.check(model, name)
            if not files.stays_small:
                read_into_place(model, files.head_start, self.device)
            elif not self.has_budget:
                attach_to_files(model, self.device, None, 0, compress=False)
        return result

    def load_model(self, original: Original, arguments: dict[str, Any]) -> Any:
        name = str(arguments["pretrained_model_name_or_path"])
        return self._load(original, _private.FILE_STEPS, name, arguments)

    def load_single_file(self, cls: Any, path: str, options: dict[str, Any]) -> Any:
        if not hasattr(cls, "from_single_file") or not issubclass(cls, diffusers.ModelMixin):
            raise TypeError(
                f"a single file is for one of diffusers' models, not {cls.__name__}; give a "
                "pipeline its folder, and the file as a component, such as transformer=FILE"
            )
        if not is_url(path) and not pathlib.Path(path).exists():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), path)
        if options.get("variant") is not None:
            raise ValueError(f"{shown(path)} is a single file, which has no variants")
        if isinstance(options.get("config"), os.PathLike):
            options["config"] = os.fspath(options["config"])
        options["pretrained_model_link_or_path_or_dict"] = path
        try:
            return self._load(
                cls.from_single_file, _private.SINGLE_FILE_STEPS, shown(path), options
            )
        except LookupError as error:  # diffusers' rules for the names take the model for granted.
            raise ValueError(f"is {shown(path)} a {cls.__name__}? It gave {error!r}") from error

    def load_from_transformers(self, _: Original, arguments: dict[str, Any]) -> Any:
        load = importlib.import_module("tonnage.transformers").from_pretrained
        cls, name = arguments.pop("cls"), arguments.pop("pretrained_model_name_or_path")
        device = "cpu" if self.has_budget else self.device
        with _hooks.handled_by(None, {}):
            return load(cls, name, device, dequantize=self.dequantize, **arguments)


def _load_file_components(call: _Call, name: str, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The components that are given as files. Their classes and configs are the pipeline's."""
    if not (files := {key: os.fspath(x) for key, x in kwargs.items() if _is_single_file(x)}):
        return {}
    if kwargs.get("quantization_config") is not None:
        raise ValueError("a component's file can't be combined with a quantization_config")
    hub = {key: kwargs[key] for key in _HUB_OPTIONS if key in kwargs}
    index, dtype = diffusers.DiffusionPipeline.load_config(name, **hub), kwargs.get("dtype")
    models = {}
    for key, path in files.items():
        library, class_name = index[key] if isinstance(index.get(key), list) else ("", "")
        if library != "diffusers":
            raise ValueError(
                f"{name} has no model of diffusers called {key!r}, so that can't be a file; "
                "load the model first, and give that"
            )
        options = hub | {"config": name, "subfolder": key}
        options["config_revision"] = options.pop("revision", None)
        options["dtype"] = (
            dtype.get(key, dtype.get("default")) if isinstance(dtype, dict) else dtype
        )
        models[key] = call.load_single_file(getattr(diffusers, class_name), path, options)
    return models


def _checked_options(call: _Call, dtype: object, kwargs: dict[str, Any]) -> dict[str, Any]:
    if refused := [key for key in _REFUSED if kwargs.get(key) not in (None, False)]:
        raise ValueError(f"Tonnage places the weights by `device` and `budget`; drop {refused[0]}")
    if (call.dequantize or call.has_budget) and kwargs.get("quantization_config") is not None:
        raise ValueError("dequantize and a budget can't be combined with a quantization_config")
    if call.dequantize == "on_use" and kwargs.get("low_cpu_mem_usage") is False:
        raise ValueError(
            "with low_cpu_mem_usage=False no weight stays packed; give dequantize=True"
        )
    if (alias := kwargs.pop("torch_dtype", None)) is not None and dtype is not None:
        raise ValueError("give dtype or torch_dtype, not both")
    if isinstance(dtype := alias if dtype is None else dtype, dict):
        return kwargs | {"dtype": {key: checked_dtype(each) for key, each in dtype.items()}}
    return kwargs if dtype is None else kwargs | {"dtype": checked_dtype(dtype)}


def _is_elsewhere(model: torch.nn.Module, device: torch.device) -> bool:
    return any(x.device != device for x in itertools.chain(model.parameters(), model.buffers()))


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
    **kwargs: Any,
) -> Any:
    """Gives what `cls.from_pretrained(name_or_path, dtype=dtype).to(device)` does.

    `cls` is the class of a model or a pipeline, or an Auto class, and `name_or_path` a folder or a
    name on the hub. The other arguments, such as `variant`, `subfolder` and a pipeline's
    components, go to diffusers. Those that would place the weights, as `device_map`, are refused.

    A model may be a single file, such as GGUF or ComfyUI's, with the arguments of its
    `from_single_file`. So may a pipeline's component: transformer="flux1-dev-Q4_K_S.gguf".

    `dequantize=True` decodes quantised weights, and gives ordinary models. With "on_use" they stay
    packed, and each is decoded when a layer needs it.

    `budget`, such as "8GiB", bounds what the weights of all the models take on `device` together.
    The rest are pinned, up to `pin_share` of the host's free memory, and are copied at each use.
    Beyond that share, diffusers' models stay in their files, and the others in the host's memory.
    `compress` keeps pinned bfloat16 weights in a lossless encoding, as `offload` does.
    """
    wrong_class = f"the first argument is the class of a model or a pipeline, not {cls!r}"
    if not isinstance(cls, type) or not hasattr(cls, "from_pretrained"):
        raise TypeError(wrong_class)
    if not isinstance(name_or_path, str | os.PathLike):
        raise TypeError(f"name_or_path is a name on the hub or a path, not {name_or_path!r}")
    name, most = os.fspath(name_or_path), None if budget is None else checked_budget(budget)
    call = _Call(checked_device(device), checked_dequantize(dequantize), most is not None)
    if call.device.type not in ("cuda", "cpu"):
        raise ValueError(f'device is a GPU or "cpu", not {call.device}')
    kwargs = _checked_options(call, dtype, kwargs)
    is_model = issubclass(cls, torch.nn.Module)
    if is_model and isinstance(kwargs.get("dtype"), dict):
        raise ValueError("a dict of dtypes is for the components of a pipeline")

    if _is_single_file(name):
        result = call.load_single_file(cls, name, kwargs)
    elif is_url(name):
        raise ValueError(f"diffusers takes a folder or a name on the hub, not {shown(name)}")
    else:
        steps = dict(_private.MODEL_STEPS)
        if not issubclass(cls, diffusers.ModelMixin) and importlib.util.find_spec("transformers"):
            steps |= _private.TRANSFORMERS_STEPS
        kwargs |= {} if is_model else _load_file_components(call, name, kwargs)
        with _handled_by(call, steps):
            result = cls.from_pretrained(name, **kwargs)

    loaded = result[0] if isinstance(result, tuple) else result
    if isinstance(loaded, torch.nn.Module):  # It comes first, as pipelines take long to import.
        models, whole = [loaded], loaded
    elif isinstance(loaded, diffusers.DiffusionPipeline):
        parts = {key: x for key, x in loaded.components.items() if isinstance(x, torch.nn.Module)}
        models, whole = list(parts.values()), torch.nn.ModuleDict(parts)
    else:
        raise TypeError(wrong_class)
    if call.has_budget:
        attach_to_files(whole, call.device, most, pin_share, compress)
    else:
        # Left are the buffers that no file holds, what diffusers has read, and the caller's models.
        for model in models:
            if _is_elsewhere(model, call.device):
                to(model, call.device)
    return result
