"""All that the adapter uses of transformers beyond its public interface. A test checks the list."""

import contextlib
import copy
from typing import Any

from transformers.core_model_loading import WeightConverter as WeightConverter
from transformers.modeling_utils import load_state_dict as load_state_dict

from .._hooks import Step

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

_TRAINER = "transformers.trainer:Trainer"
_SAVE_FILE = "tensors", "filename", "metadata"

# A subclass that overrides one of these may use the files as soon as Trainer's own has returned.
SAVE_CHECKPOINT = "_save_checkpoint", "_maybe_log_save_evaluate"
SAVE_MODEL = "save_model", "_save"
SAVE_OPTIMIZER = ("_save_optimizer_and_scheduler",)

# Replaced on one trainer, for good.
TRAINER_METHODS = {
    "train": Step(_TRAINER, "train"),
    "save_checkpoint": Step(_TRAINER, "_save_checkpoint", ("model", "trial")),
    "finalize": Step(_TRAINER, "_finalize_training"),
}
# Wrapped while a trainer makes a checkpoint.
TRAINER_STEPS = {
    "save_checkpoint": TRAINER_METHODS["save_checkpoint"],
    "output_dir": Step(_TRAINER, "_get_output_dir", ("trial",)),
    "save_weights": Step(_MODELS, "safe_save_file", _SAVE_FILE),
    "save_module": Step("safetensors.torch", "save_file", _SAVE_FILE),
    "torch": Step("transformers.trainer", "torch"),
    "save_state": Step("transformers.trainer_callback:TrainerState", "save_to_json"),
}
# Wrapped while Trainer removes old checkpoints: after a save, and at the end of training.
ROTATION_STEPS = {"rotation": Step("transformers.trainer_utils", "shutil")}
CLEAN_UP_STEPS = {"clean_up": Step("transformers.trainer", "shutil")}
PEFT_STEPS = {"save_adapter": Step("peft.peft_model", "safe_save_file", _SAVE_FILE)}
FSDP_STEPS = {
    "save_shards": Step(
        "torch.distributed.checkpoint", "save", ("state_dict", "storage_writer", "process_group")
    )
}


def chooses_folder(trainer: Any) -> bool:
    return bool(getattr(trainer._get_output_dir, "__module__", "") != "transformers.trainer")


def output_dir(trainer: Any, trial: Any) -> str:
    return str(trainer._get_output_dir(trial=trial))


def is_split(trainer: Any) -> bool:
    """Whether ranks hold different parts of the model, by other means than FSDP and DeepSpeed."""
    return bool(
        getattr(trainer.accelerator, "parallelism_config", None)
        or getattr(trainer.model, "_device_mesh", None) is not None
        or getattr(trainer, "is_distributed_loading_by_transformers", False)
    )


# The setting with which each of transformers' reporters uploads checkpoints.
UPLOADS = {
    "ClearMLCallback": ("_log_model", True),
    "DVCLiveCallback": ("_log_model", "all"),
    "MLflowCallback": ("_log_artifacts", True),
    "WandbCallback": ("_log_model", "checkpoint"),
}


def is_idle(callback: Any) -> bool:
    """Whether its `on_save` is empty, or a reporter's that is set to upload no checkpoints."""
    if (code := getattr(callback.on_save, "__code__", None)) is None:
        return False
    if callback.on_save.__module__ == "transformers.integrations.integration_utils" and (
        upload := UPLOADS.get(type(callback).__name__)
    ):
        return bool(getattr(callback, *upload) != upload[1])
    return not (code.co_names or code.co_freevars)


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
