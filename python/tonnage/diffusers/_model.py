"""Gives diffusers lazy tensors in the place of one model's files.

diffusers finds the files, builds the model, and renames, splits and casts the tensors as it always
does. So it alone decides names and dtypes, and each weight is then read straight into its place.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from .. import Checkpoint, Joined, Strided
from .._arrangements import Arrangement
from .._files import Dequantize
from .._frameworks import open_checkpoint
from ..torch._head_start import HeadStart
from ..torch._lazy import Lazy
from ..torch._lazy_models import lazy_tensors
from ..torch._scales import find_unused_scales
from ._private import StateDict

Original = Callable[..., Any]

_HOST = torch.device("cpu")
_WAY_OUT = 'give dequantize="on_use" to keep it packed, or True to decode it'


def _names_in(source: Arrangement) -> Iterator[str]:
    if isinstance(source, Strided):
        yield from _names_in(source.source)
    elif isinstance(source, Joined):
        yield from (name for each in source.sources for name in _names_in(each))
    else:
        yield source


@dataclasses.dataclass
class ModelFiles:
    """The handler of `_private.FILE_STEPS` and `SINGLE_FILE_STEPS`."""

    device: torch.device
    dequantize: Dequantize
    has_budget: bool
    options: Mapping[str, Any]
    """The arguments of diffusers' call."""
    head_start: HeadStart = dataclasses.field(default_factory=HeadStart)
    _checkpoint: Checkpoint | None = None
    _declares_scheme: bool = False
    """Whether the model's config says that its files are quantised."""
    _is_quantised: bool = False
    """Whether Tonnage has found weights to decode."""

    @property
    def stays_small(self) -> bool:
        return self.has_budget or (self.dequantize == "on_use" and self._is_quantised)

    def read_config(self, original: Original, arguments: dict[str, Any]) -> Any:
        # from_single_file doesn't pass these on for the config.
        hub = {key: self.options[key] for key in ("cache_dir", "proxies") if key in self.options}
        result = original(**hub | arguments)
        config = result[0] if isinstance(result, tuple) else result
        self._declares_scheme = config.get("quantization_config") is not None
        if self.dequantize:
            config.pop("quantization_config", None)
            config.pop("_pre_quantization_dtype", None)
        elif self._declares_scheme and self.has_budget:
            raise ValueError(f"a budget can't be combined with diffusers' quantiser; {_WAY_OUT}")
        return result

    def find_file(self, original: Original, arguments: dict[str, Any]) -> Any:
        path = original(**arguments)
        return self._opened_early(str(path)) or path

    def find_shards(self, original: Original, arguments: dict[str, Any]) -> Any:
        """All the shards become one."""
        files, metadata = original(**arguments)
        if not (state := self._opened_early(str(arguments["index_filename"]))):
            return files, metadata
        return [state], metadata | {"all_checkpoint_keys": list(state)}

    def read_single_file(self, original: Original, arguments: dict[str, Any]) -> Any:
        path = str(arguments["checkpoint_file"])
        state = self._opened(path)
        if self._checkpoint is None:
            return original(**arguments)
        # diffusers would drop the scales that its rules for the names don't know.
        if not self.dequantize and Checkpoint(path, dequantize=True).keys() != state.keys():
            raise ValueError(f"{path} is quantised; {_WAY_OUT}")
        return state

    def _opened(self, path: str) -> Any:
        """A state dict of lazy tensors, or None if diffusers is to read the file."""
        has_quantizer = self._declares_scheme or self.options.get("quantization_config") is not None
        if has_quantizer and not self.dequantize:
            return None
        is_pickle = not any(kind in path.rpartition("/")[2] for kind in (".safetensors", ".gguf"))
        try:
            checkpoint = open_checkpoint(path, dequantize=self.dequantize)
        except ValueError:
            if self.dequantize or not is_pickle:
                raise
            return None  # PyTorch may have been told to allow the pickle's classes.
        # Tonnage leaves out a pickle's objects, and flattens its dicts, as the one in a .ckpt.
        if is_pickle and (
            checkpoint.left_out or any(x.startswith("state_dict.") for x in checkpoint)
        ):
            return None
        tensors = {}
        for name, info in checkpoint.tensors.items():
            if info.encoding:
                raise ValueError(f"{path}: {name!r} holds {info.encoding}; {_WAY_OUT}")
            tensors[name] = Lazy.stored(checkpoint, info, getattr(torch, info.dtype), _HOST)
        self._checkpoint = checkpoint
        self._is_quantised = (
            bool(self.dequantize) and Checkpoint(path).tensors != checkpoint.tensors
        )
        return StateDict(tensors, checkpoint.metadata)

    def _opened_early(self, path: str) -> Any:
        """Also begins to read the weights, while diffusers builds the model."""
        state = self._opened(path)
        if self.dequantize and self._declares_scheme and not self._is_quantised:
            raise ValueError(
                f"{path}: its config declares a quantisation that Tonnage doesn't find"
            )
        if self._checkpoint is not None and not self.stays_small:
            given = self.options.get("dtype") or self.options.get("torch_dtype")
            dtype = given or torch.get_default_dtype()
            self.head_start.start(self._checkpoint, self.device, dtype, stacks=False)
        return state

    def check(self, model: torch.nn.Module, name: str) -> None:
        """Refuses a model that would run with wrong weights, or not at all."""
        if missing := [key for key, x in model.named_parameters() if x.is_meta]:
            raise ValueError(
                f"{name} lacks {len(missing)} weights of {type(model).__name__}, such as "
                f"{missing[0]!r}; to initialise them anew, give low_cpu_mem_usage=False"
            )
        if self._checkpoint is not None:
            stored = self._checkpoint.tensors
            used = {key for x in lazy_tensors(model).values() for key in _names_in(x.source)}
            if fault := find_unused_scales(stored, used, stored.keys() - used):
                raise ValueError(f"{name}: {fault}" + ("" if self.dequantize else f"; {_WAY_OUT}"))
