"""Makes `save_pretrained` of a packed or offloaded model raise before it has touched the folder.

transformers and diffusers replace config.json before they look at the weights. In the model's own
folder, that would remove the declaration of the scheme that the weights are in.
"""

import weakref
from collections.abc import Iterable
from typing import Any

import torch

from .stand_ins import StandIn


def _stand_in_name(named: Iterable[tuple[str, object]]) -> str | None:
    return next((name for name, x in named if isinstance(x, StandIn)), None)


def needs_guard(module: torch.nn.Module) -> bool:
    """PEFT's wrappers save only their adapters."""
    return (
        hasattr(type(module), "save_pretrained")
        and not any(each.__module__.startswith("peft.") for each in type(module).__mro__)
        and _stand_in_name(module.named_parameters()) is not None
    )


class GuardedSave:
    """It holds the model weakly, so that dropping the model frees its weights at once."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._model = weakref.ref(model)

    def __reduce__(self) -> tuple[Any, ...]:
        return GuardedSave, (self._model(),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._model()
        if model is None:
            raise RuntimeError(
                "a packed or offloaded model saves only an adapter, and only while "
                "a variable holds the model"
            )
        given = kwargs.get("state_dict")
        name = _stand_in_name(model.named_parameters() if given is None else given.items())
        # transformers then saves only the adapter.
        has_adapter = getattr(model, "_hf_peft_config_loaded", False) and hasattr(
            model, "get_adapter_state_dict"
        )
        if name and not has_adapter:
            raise RuntimeError(
                f"the model can't be saved, as {name!r} is packed or offloaded; load it with "
                "dequantize=True and no budget, or undo `offload` first"
            )
        return type(model).save_pretrained(model, *args, **kwargs)
