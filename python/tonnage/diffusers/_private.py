"""All that the adapter uses of diffusers beyond its public interface. A test checks the list."""

from diffusers.models.model_loading_utils import _TorchStateDict

from .._hooks import Step

StateDict = _TorchStateDict
"""A dict with the `metadata` of its file. diffusers takes one wherever it takes a file's path."""

_MODELS = "diffusers.models.modeling_utils"

# By the name of the handler's attribute. These start the load of one model.
MODEL_STEPS = {"load_model": Step(f"{_MODELS}:ModelMixin", "from_pretrained")}
TRANSFORMERS_STEPS = {
    "load_from_transformers": Step(
        "transformers:PreTrainedModel", "from_pretrained", ("pretrained_model_name_or_path",)
    )
}
# These run within it.
FILE_STEPS = {
    "read_config": Step("diffusers:ConfigMixin", "load_config"),
    "find_file": Step(_MODELS, "_get_model_file"),
    "find_shards": Step(_MODELS, "_get_checkpoint_shard_files", ("index_filename",)),
}
SINGLE_FILE_STEPS = {
    "read_config": FILE_STEPS["read_config"],
    "read_single_file": Step(
        "diffusers.loaders.single_file_utils", "load_state_dict", ("checkpoint_file",)
    ),
}
