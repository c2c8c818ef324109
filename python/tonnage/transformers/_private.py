"""All that the adapter uses of transformers beyond its public interface. A test checks the list."""

import contextlib
import copy
from typing import Any, NamedTuple

from transformers.core_model_loading import WeightConverter as WeightConverter
from transformers.modeling_utils import load_state_dict as load_state_dict


class Step(NamedTuple):
    """A function that transformers calls during from_pretrained, or a module that it uses."""

    owner: str
    """A module, or a class as MODULE:CLASS."""
    name: str
    parameters: tuple[str, ...] = ()
    """Those that the handler relies on."""


_MODELS = "transformers.modeling_utils"
_LOADING = "transformers.core_model_loading"

# By the name of the handler's attribute, in the order in which they run.
STEPS = {
    "choose_quantizer": Step(
        _MODELS, "get_hf_quantizer", ("config", "quantization_config", "gguf_file")
    ),
    "find_files": Step(
        _MODELS,
        "_get_resolved_checkpoint_files",
        (
            *("pretrained_model_name_or_path", "variant", "use_safetensors", "download_kwargs"),
            *("gguf_file", "transformers_explicit_filename"),
        ),
    ),
    "load_weights": Step(
        f"{_MODELS}:PreTrainedModel",
        "_load_pretrained_model",
        ("model", "state_dict", "checkpoint_files", "load_config", "expected_keys"),
    ),
    "warm_up": Step(_MODELS, "caching_allocator_warmup"),
    "copy_converter": Step(_LOADING, "deepcopy", ("x",)),
    "materialize": Step(_LOADING, "spawn_materialize", ("thread_pool", "tensor", "device")),
    "finalize": Step(
        f"{_MODELS}:PreTrainedModel", "_finalize_model_loading", ("model", "load_config")
    ),
}
GGUF_STEPS = {
    "gguf.reader": Step("gguf", "GGUFReader", ("path",)),
    "gguf.name_map": Step("gguf", "get_tensor_name_map"),
    "gguf.state_dict": Step(
        "transformers.quantizers.quantizer_gguf:GgufHfQuantizer",
        "get_state_dict",
        ("self", "checkpoint_file"),
    ),
    "gguf.functions": Step("transformers.modeling_gguf_pytorch_utils", "torch"),
}


def class_for(cls: Any, config: Any) -> Any:
    """An Auto class's choice, or else the class itself."""
    with contextlib.suppress(AttributeError, KeyError):
        return cls._model_mapping[type(config)]
    return cls


def final_report(model: Any, report: Any) -> Any:
    """A copy of the report, without the keys that any checkpoint may lack or add."""
    report = copy.copy(report)
    model._adjust_missing_and_unexpected_keys(report)
    return report


def is_unused(converter: Any) -> bool:
    """Whether a converter is still waiting for its first tensor."""
    return not converter.layer_targets


def block_names(quantizer: Any) -> set[str] | None:
    """The tensors that GGUF's quantiser expects as blocks, to decode or keep by itself.

    That is so for a few architectures. For the others it is None, and the quantiser calls `gguf`.
    """
    return {x.name for x in quantizer.header.tensors} if quantizer.supported else None


def expect_no_blocks(quantizer: Any) -> None:
    quantizer.quantized = {}
