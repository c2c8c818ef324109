"""Decides, at each step of one from_pretrained, whether Tonnage or transformers does the work."""

import contextlib
import copy
import dataclasses
import pathlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from transformers import PreTrainedConfig, modeling_utils
from transformers.integrations import is_deepspeed_zero3_enabled

from .._files import Checkpoint
from .._remote import Remote, is_url
from ..torch._scales import find_unused_scales
from ..torch._tensors import as_device
from . import _sources, _weights
from ._head_start import HeadStart
from ._sources import Source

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
    with contextlib.suppress(AttributeError, KeyError):
        cls = cls._model_mapping[type(config)]
    return getattr(cls, "__name__", None) in (config.architectures or ())


def _left_random(names: Iterable[str], model: Any, report: Any) -> list[str]:
    """The weights that a whole checkpoint would have supplied. A new head is not among them."""
    stored = model.state_dict().keys() - report.missing_keys
    report = copy.copy(report)
    model._adjust_missing_and_unexpected_keys(report)  # Some may be absent from any checkpoint.
    state = model.state_dict(keep_vars=True)
    missing = set(report.missing_keys) & state.keys()
    # Tied weights are one object already, or will be made one.
    sources = getattr(model, "all_tied_weights_keys", {})
    tie = {name: id(state.get(sources.get(name), x)) for name, x in state.items()}
    loaded = {tie[name] for name in state.keys() - missing}
    left = sorted(name for name in missing if tie[name] not in loaded)
    saved_by = model.config.architectures or ()
    if type(model).__name__ in saved_by:
        return left
    base = "" if model.base_model is model else f"{model.base_model_prefix}."
    begun = {name.rpartition(".")[0] for name in stored}
    # With no sign that another class saved the file, a head for the vocabulary isn't new.
    is_foreign = saved_by or report.unexpected_keys or not any(x.startswith(base) for x in names)
    own_head = None if is_foreign else model.get_output_embeddings()

    def is_new(name: str) -> bool:
        owner = name.rpartition(".")[0]
        if name.startswith(base) and "pooler" not in owner.split("."):  # Only some heads add one.
            return False
        return owner not in begun and model.get_submodule(owner) is not own_head

    return [name for name in left if not is_new(name)]


def _refuse_codes(
    checkpoints: Iterable[Checkpoint], model: Any, report: Any, quantizer: Any
) -> None:
    """If the config doesn't declare a scheme, transformers takes the codes for the weights."""
    if quantizer.pre_quantized if quantizer else any(x.itemsize == 1 for x in model.parameters()):
        return  # The model decodes them itself.
    # The report has the names as transformers has changed them, which leaves their ends.
    ends = {name.rpartition(".")[2] for name in report.unexpected_keys} - {"weight", "bias"}
    opened = list(checkpoints) if ends else []
    stored = {name: info for each in opened for name, info in each.tensors.items()}
    unused = {name for name in stored if name.rpartition(".")[2] in ends}
    if fault := find_unused_scales(stored, (name for name in stored if name not in unused), unused):
        raise ValueError(f"{opened[0]._path}: {fault}; give dequantize=True")


@dataclasses.dataclass
class Call:
    """The handler of `_hooks.handled_by`. A model made of others takes each step several times."""

    cls: Any
    name: str
    dequantize: bool
    dtype: object = None
    file: str | None = None
    """The file in the folder `name` that holds the weights, if the caller has named one.

    Or the URL of a folder, of which `name` is a local copy without the weights.
    """
    remote: Remote | None = None
    device: torch.device | None = None
    """Where the weights go if transformers has no device map."""
    only_device: torch.device | None = None
    """Set if the caller has chosen one device for all the weights."""
    head_start: HeadStart = dataclasses.field(default_factory=HeadStart)
    _config: Any = None
    """The first model's, unless that is quantised or its class may leave weights unused."""
    _was_quantised: bool = False
    _early: dict[str, Checkpoint] = dataclasses.field(default_factory=dict)
    _opened: dict[str, Source] = dataclasses.field(default_factory=dict)
    _file_counts: dict[str, int] = dataclasses.field(default_factory=dict)
    """These are by the first file that a search has found. transformers may add files after it."""

    def choose_quantizer(self, original: Original, arguments: dict[str, Any]) -> Any:
        if self.dequantize and arguments["gguf_file"] is None:
            self._was_quantised = _drop_quantization(arguments["config"])
        try:
            quantizer, config, _ = result = original(**arguments)
        except ImportError as error:
            if not hasattr(arguments["config"], "quantization_config"):
                raise
            raise ImportError(
                f"{error}\nWith dequantize=True, Tonnage decodes it itself."
            ) from None
        is_first = not self._file_counts and quantizer is None
        self._config = config if is_first and _takes_all_weights(self.cls, config) else None
        return result

    def find_files(self, original: Original, arguments: dict[str, Any]) -> Any:
        if arguments["pretrained_model_name_or_path"] is None or arguments.get("gguf_file"):
            return original(**arguments)
        found = self._find(original, arguments)
        files, metadata = found.as_found() if isinstance(found, Source) else found
        if isinstance(found, Source):
            self._opened[files[0]] = found
        self._file_counts[files[0]] = len(files)
        if self._config is not None and self.only_device is not None:
            opened = found.checkpoint if isinstance(found, Source) else _sources.open_found(*found)
            dtype = self._config.dtype if self.dtype in (None, "auto") else self.dtype
            if opened is not None and isinstance(dtype, torch.dtype | None):
                self._early[files[0]] = opened
                self.head_start.start(opened, self.only_device, dtype)
        return files, metadata

    def warm_up(self, original: Original, arguments: dict[str, Any]) -> None:
        """It would reserve the model's size a second time."""
        if not self.head_start.has_started:
            original(**arguments)

    def _find(self, original: Original, arguments: dict[str, Any]) -> Any:
        """A Source, or else what transformers finds."""
        name = str(arguments["pretrained_model_name_or_path"])
        downloads = arguments["download_kwargs"] or {}
        if self.file is not None and name == self.name:
            variant = arguments["variant"] if is_url(self.file) else None
            return _sources.open_other(self.file, variant, self.dequantize, self.remote)
        try:
            files, metadata = original(**arguments)
        except OSError as theirs:
            folder = pathlib.Path(name, downloads.get("subfolder") or "")
            if arguments["use_safetensors"] is not None or not folder.is_dir():
                raise
            try:
                other = _sources.open_other(str(folder), arguments["variant"], self.dequantize)
            except (OSError, ValueError) as ours:
                raise OSError(f"{theirs} Nor can Tonnage open it: {ours}") from None
            return other._replace(not_found=str(theirs))
        if self.dequantize:
            if not pathlib.Path(name).exists():
                _sources.download_scheme(name, downloads, self._was_quantised)
            if source := _sources.open_decoded(files, metadata, self._was_quantised):
                return source
        return files, metadata

    def load_weights(self, original: Original, arguments: dict[str, Any]) -> Any:
        model, files, options = (arguments[x] for x in ("model", "checkpoint_files", "load_config"))
        is_adapter = arguments["expected_keys"] is not None
        if is_adapter or not files or files[0] not in self._file_counts:
            return original(**arguments)
        if options.device_map is None and self.device is not None:
            options = dataclasses.replace(options, device_map={"": self.device})
        count, source = self._file_counts[files[0]], self._opened.get(files[0])

        def load(state_dict: dict[str, Any]) -> Any:
            for file in files[count:]:
                state_dict |= modeling_utils.load_state_dict(file)
            # Given the files, offloading to a disk would go back to them for the weights.
            ours = {"state_dict": state_dict, "checkpoint_files": None, "load_config": options}
            return original(**arguments | ours)

        quantizer = options.hf_quantizer
        is_distributed = options.device_mesh is not None or is_deepspeed_zero3_enabled()
        device = None if quantizer or is_distributed else _only_device(options.device_map)
        if source is not None:
            if is_distributed or (quantizer and quantizer.pre_quantized):
                flag = " --dequantize" if self.dequantize else ""
                raise ValueError(
                    f"{source.path}: transformers reads a distributed or quantised model itself,"
                    f" and can't read this one; run `tonnage convert{flag}` on it first"
                )
            checkpoint = source.checkpoint
        elif files[0] in self._early:
            checkpoint = self._early.pop(files[0])
        elif device and (opened := _sources.open_found(files[:count], options.sharded_metadata)):
            checkpoint = opened
        else:
            result = original(**arguments)
            _refuse_codes(_sources.open_each(files[:count]), model, result[0], quantizer)
            return result

        with checkpoint:
            if device is None:
                result = _weights.load_one_by_one(load, checkpoint)
            else:
                rules = options.weight_mapping or []
                result = _weights.load_as_one_job(
                    load, checkpoint, model, rules, device, self.head_start
                )
        not_found = source and source.not_found
        if not_found and (left := _left_random(checkpoint, model, result[0])):
            raise OSError(
                f"{not_found} The other file of tensors there lacks {len(left)} of the"
                f" model's weights, such as {left[0]!r}; to load it anyway, give its own path"
            )
        if source is not None and result[0].missing_keys >= model.state_dict().keys():
            raise ValueError(
                f"{source.path} has no weight of {type(model).__name__}, but such as"
                f" {list(checkpoint)[:3]}; give key_mapping=, or for GGUF gguf_file="
            )
        _refuse_codes([checkpoint], model, result[0], quantizer)
        return result
