"""Refuses the loads after which a model would run with wrong weights."""

from collections.abc import Iterable
from typing import Any

from .. import Checkpoint
from ..torch._scales import find_unused_scales
from . import _private


def _left_random(names: Iterable[str], model: Any, report: Any) -> list[str]:
    """The weights that a whole checkpoint would have supplied. A new head is not among them."""
    stored = model.state_dict().keys() - report.missing_keys
    report = _private.final_report(model, report)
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


def refuse_other_model(
    checkpoint: Checkpoint, not_found: str | None, model: Any, report: Any
) -> None:
    """A file that only Tonnage reads may hold anything."""
    if not_found and (left := _left_random(checkpoint, model, report)):
        raise OSError(
            f"{not_found} The other file of tensors there lacks {len(left)} of the"
            f" model's weights, such as {left[0]!r}; to load it anyway, give its own path"
        )
    if report.missing_keys >= model.state_dict().keys():
        raise ValueError(
            f"{checkpoint._path} has no weight of {type(model).__name__}, but such as"
            f" {list(checkpoint)[:3]}; give key_mapping=, or for GGUF gguf_file="
        )


def refuse_codes(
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
