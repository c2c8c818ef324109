"""Decides, at each step of one from_pretrained, whether Tonnage or transformers does the work."""

import copy
import dataclasses
import functools
import gc
import pathlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import GgufConfig, PreTrainedConfig
from transformers.integrations import is_deepspeed_zero3_enabled

from .. import Remote
from .._files import Dequantize
from .._frameworks import open_checkpoint
from .._remote import is_url
from ..torch._head_start import HeadStart
from ..torch._lazy import Lazy
from ..torch._lazy_models import attach_to_files, read_into_place
from ..torch._tensors import as_device
from . import _checks, _gguf, _private, _sources, _weights
from ._sources import Found

Original = Callable[..., Any]


def _drop_quantization(config: Any) -> bool:
    """Makes it the config of the unquantised model, and tells whether it was another."""
    parts = [x for x in vars(config).values() if isinstance(x, PreTrainedConfig)]
    dropped = [_drop_quantization(part) for part in parts]
    return vars(config).pop("quantization_config", None) is not None or any(dropped)


def _only_device(device_map: Mapping[str, Any] | None) -> torch.device | None:
    """The host or the GPU that gets all the weights, if there is one."""
    places = set((device_map or {"": "cpu"}).values())
    kinds = {x.type if isinstance(x, torch.device) else str(x).partition(":")[0] for x in places}
    is_index = torch.cuda.is_available() and all(kind.isdigit() for kind in kinds)
    if not (is_index or kinds <= {"cpu", "cuda"}):
        return None
    devices = set(map(as_device, places))
    return devices.pop() if len(devices) == 1 else None


def _takes_all_weights(cls: Any, config: Any) -> bool:
    """Whether the class, or an Auto class's choice, is the one that saved the model."""
    return getattr(_private.class_for(cls, config), "__name__", "") in (config.architectures or ())


@dataclasses.dataclass
class Call:
    """The handler of `_private.STEPS`. A model made of others takes each step several times."""

    cls: Any
    name: str
    dequantize: Dequantize
    budget: int | str | None
    pin_share: float
    compress: bool
    remote: Remote | None
    dtype: object = None
    file: str | None = None
    """The file in the folder `name` that holds the weights, if the caller has named one.

    Or the URL of a folder, of which `name` is a local copy without the weights.
    """
    device: torch.device | None = None
    """Where the weights go if transformers has no device map."""
    only_device: torch.device | None = None
    """Set if the caller has chosen one device for all the weights."""
    head_start: HeadStart = dataclasses.field(default_factory=HeadStart)
    is_attached: bool = False
    """Whether the model has been made a packed or an offloaded one."""
    _config: Any = None
    """The first model's, unless that is quantised or its class may leave weights unused."""
    _was_quantised: bool = False
    _found: dict[str, Found] = dataclasses.field(default_factory=dict)
    """By the first file that a search has found."""
    _attach_on: torch.device | None = None
    """Set from `load_weights` up to `finalize`, if the weights stay lazy for that long."""
    _converters: dict[Any, Any] = dataclasses.field(default_factory=dict)
    """The latest copy of each."""
    _has_paused_gc: bool = False

    def close(self) -> None:
        if self._has_paused_gc:
            gc.enable()
        self.head_start.close()

    def _pause_gc(self) -> None:
        """Thousands of lazy tensors would set off a full collection, which outlasts the read."""
        self._has_paused_gc |= gc.isenabled()
        gc.disable()

    @functools.cached_property
    def gguf(self) -> _gguf.Steps:
        return _gguf.Steps(self.dequantize, has_budget=self.budget is not None)

    @property
    def _stays_small(self) -> bool:
        return self.budget is not None or self.dequantize == "on_use"

    def _refusal(self, obstacle: str) -> ValueError:
        option = 'dequantize="on_use"' if self.budget is None else "a budget"
        return ValueError(f"{option} can't be combined with {obstacle}")

    def choose_quantizer(self, original: Original, arguments: dict[str, Any]) -> Any:
        config, asked = arguments["config"], arguments["quantization_config"]
        if self._stays_small and not isinstance(asked, GgufConfig | None):
            raise self._refusal("a quantization_config; load a model that is already quantised")
        if self.dequantize and arguments["gguf_file"] is not None and asked is None:
            arguments["quantization_config"] = GgufConfig(dequantize=True)
        elif self.dequantize and isinstance(asked, GgufConfig):
            arguments["quantization_config"] = GgufConfig(**asked.to_dict() | {"dequantize": True})
        elif self.dequantize:
            self._was_quantised = _drop_quantization(config)
        elif self.budget is not None and _drop_quantization(copy.deepcopy(config)):
            raise self._refusal('a quantiser of transformers; give dequantize="on_use"')
        try:
            quantizer, config, _ = result = original(**arguments)
        except ImportError as error:
            if not hasattr(config, "quantization_config"):
                raise
            raise ImportError(
                f"{error}\nWith dequantize=True, Tonnage decodes it itself."
            ) from None
        is_first = not self._found and quantizer is None
        self._config = config if is_first and _takes_all_weights(self.cls, config) else None
        return result

    def find_files(self, original: Original, arguments: dict[str, Any]) -> Any:
        has_no_name = arguments["pretrained_model_name_or_path"] is None
        is_adapter = (arguments["transformers_explicit_filename"] or "").startswith("adapter_")
        if has_no_name or is_adapter or arguments["gguf_file"]:
            return original(**arguments)
        found = self._find(original, arguments)
        self._found[found.files[0]] = found
        is_packed = found.is_ours and self.dequantize == "on_use"
        if self._config is not None and self.only_device and self.budget is None and not is_packed:
            dtype = self._config.dtype if self.dtype in (None, "auto") else self.dtype
            if found.checkpoint is not None and isinstance(dtype, torch.dtype | None):
                is_built_in = type(self._config).__module__.startswith("transformers.")
                self._pause_gc()
                self.head_start.start(found.checkpoint, self.only_device, dtype, stacks=is_built_in)
        return list(found.files), found.metadata  # transformers may add files to the list.

    def _find(self, original: Original, arguments: dict[str, Any]) -> Found:
        name = str(arguments["pretrained_model_name_or_path"])
        downloads = arguments["download_kwargs"] or {}
        open_other = functools.partial(open_checkpoint, dequantize=self.dequantize)
        if self.file is not None and name == self.name:
            variant = arguments["variant"] if is_url(self.file) else None
            return _sources.as_ours(open_other(self.file, variant=variant, remote=self.remote))
        try:
            found = Found(*original(**arguments))
        except OSError as theirs:
            folder = pathlib.Path(name, downloads.get("subfolder") or "")
            if arguments["use_safetensors"] is not None or not folder.is_dir():
                raise
            try:
                return _sources.as_ours(
                    open_other(folder, variant=arguments["variant"]), str(theirs)
                )
            except (OSError, ValueError) as ours:
                raise OSError(f"{theirs} Nor can Tonnage open it: {ours}") from None
        if self.dequantize:
            if not pathlib.Path(name).exists():
                _sources.download_scheme(name, downloads, self._was_quantised)
            return _sources.decoded(found, self.dequantize, self._was_quantised)
        return found

    def load_weights(self, original: Original, arguments: dict[str, Any]) -> Any:
        model, files, options = (arguments[x] for x in ("model", "checkpoint_files", "load_config"))
        is_adapter = arguments["expected_keys"] is not None
        if is_adapter or not files:
            return original(**arguments)
        if options.device_map is None and self.device is not None:
            options = dataclasses.replace(options, device_map={"": self.device})
        is_distributed = options.device_mesh is not None or is_deepspeed_zero3_enabled()
        device = None if is_distributed else _only_device(options.device_map)
        if device is None and self._stays_small:
            raise self._refusal("a model that isn't on one GPU or on the host")
        arguments["load_config"] = self._on_the_host_if_offloaded(options)
        found, quantizer = self._found.get(files[0]), options.hf_quantizer
        is_ours, is_gguf = found is not None and found.is_ours, self.gguf.has_opened(files[0])
        if self.budget is not None or (self.dequantize == "on_use" and (is_ours or is_gguf)):
            self._attach_on = device

        def load(state_dict: Mapping[str, Any]) -> Any:
            # Given the files, offloading to a disk would go back to them for the weights.
            result = original(**arguments | {"state_dict": state_dict, "checkpoint_files": None})
            if self._attach_on is None:
                read_into_place(model, self.head_start)
            return result

        if is_gguf:
            state_dict = arguments["state_dict"]
            return load(state_dict if device else _weights.read_now(state_dict))
        if found is None:
            return original(**arguments)
        if is_ours and (is_distributed or (quantizer and quantizer.pre_quantized)):
            flag = " --dequantize" if self.dequantize else ""
            raise ValueError(
                f"{files[0]}: transformers reads a distributed or quantised model itself,"
                f" and can't read this one; run `tonnage convert{flag}` on it first"
            )
        is_lazy = device is not None and quantizer is None
        if (checkpoint := found.checkpoint if is_ours or is_lazy else None) is None:
            result = original(**arguments)
            _checks.refuse_codes(_sources.open_each(found.files), model, result[0], quantizer)
            return result
        if is_lazy:
            self._pause_gc()
        state_dict = {name: _weights.Placeholder(checkpoint, name, is_lazy) for name in checkpoint}
        for file in files[len(found.files) :]:
            state_dict |= _private.load_state_dict(file)
        result = load(state_dict)
        if is_ours:
            _checks.refuse_other_model(checkpoint, found.not_found, model, result[0])
        _checks.refuse_codes([checkpoint], model, result[0], quantizer)
        return result

    def _on_the_host_if_offloaded(self, options: Any) -> Any:
        """Under a budget, what transformers computes or initialises must not fill the GPU."""
        host = {"": torch.device("cpu")}
        return options if self.budget is None else dataclasses.replace(options, device_map=host)

    def warm_up(self, original: Original, arguments: dict[str, Any]) -> None:
        """It reserves the plain model's size on the GPU, as the head start has done already."""
        if not (self.head_start.has_started or self._attach_on or self.is_attached):
            original(**arguments)

    def copy_converter(self, original: Original, arguments: dict[str, Any]) -> Any:
        """transformers makes a slow copy for each expert, and keeps only one for each stack."""
        if not isinstance(converter := arguments["x"], _private.WeightConverter):
            return original(converter)
        if converter not in self._converters or not _private.is_unused(self._converters[converter]):
            self._converters[converter] = original(converter)
        return self._converters[converter]

    def materialize(self, original: Original, arguments: dict[str, Any]) -> Any:
        """A lazy tensor needs no worker thread, which wouldn't be on the caller's stream."""
        tensor = arguments["tensor"]
        is_lazy = isinstance(tensor, _weights.Placeholder) and tensor.is_lazy
        if is_lazy or isinstance(tensor, Lazy):
            arguments["thread_pool"] = None
        if isinstance(tensor, Lazy) and tensor.ndim == 1 and self._attach_on is not None:
            # GGUF's converters take logarithms, whose last bit must not depend on the budget.
            arguments["device"] = self._attach_on
        return original(**arguments)

    def finalize(self, original: Original, arguments: dict[str, Any]) -> Any:
        """It initialises the missing weights and ties the others, so the model is then whole."""
        model, options = arguments["model"], arguments["load_config"]
        if self.budget is not None and self.is_attached:
            raise self._refusal("a class that loads several models")
        report = original(**arguments | {"load_config": self._on_the_host_if_offloaded(options)})
        if self._attach_on is not None:
            if self.budget is not None:
                _weights.keep_trainable(model, report.missing_and_mismatched())
            attach_to_files(model, self._attach_on, self.budget, self.pin_share, self.compress)
            self._attach_on, self.is_attached = None, True
        return report
