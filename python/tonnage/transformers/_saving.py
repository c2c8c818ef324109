"""Makes `save_pretrained` of a packed or offloaded model raise before it has touched the folder.

transformers replaces config.json before it looks at the weights. In the model's own folder, that
would remove the declaration of the scheme that the weights are in.
"""

import weakref
from typing import Any

import torch

from . import _private


def _stand_in_name(model: torch.nn.Module) -> str | None:
    named = model.named_parameters()
    return next((name for name, x in named if type(x) is not torch.nn.Parameter), None)


class _GuardedSave:
    """It holds the model weakly, so that dropping the model frees its weights at once."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return _GuardedSave, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise RuntimeError(
                "a packed or offloaded model saves only an adapter, and only while "
                "a variable holds the model"
            )
        saves_weights = kwargs.get("state_dict") is None and not _private.has_adapter(model)
        if saves_weights and (name := _stand_in_name(model)):
            raise RuntimeError(
                f"the model can't be saved, as {name!r} is packed or offloaded; load it with "
                "dequantize=True and no budget, or run `tonnage convert` on its files"
            )
        return type(model).save_pretrained(model, *args, **kwargs)


def guard(model: torch.nn.Module) -> None:
    if _stand_in_name(model):
        vars(model)["save_pretrained"] = _GuardedSave(model)
