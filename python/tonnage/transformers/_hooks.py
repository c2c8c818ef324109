"""Steps into transformers' own from_pretrained, for the length of one call.

transformers has no hook for loaders. So four of its functions are wrapped while a call of ours
runs, and put back when the last such call ends. The wrappers pass other threads' calls straight on.
"""

import contextlib
import contextvars
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from transformers import modeling_utils


class _Step(NamedTuple):
    owner: Any
    name: str
    parameters: tuple[str, ...]
    """Those that the handler relies on."""


# By the name of the handler's method, in the order in which they run.
_STEPS = {
    "choose_quantizer": _Step(modeling_utils, "get_hf_quantizer", ("config", "gguf_file")),
    "find_files": _Step(
        modeling_utils,
        "_get_resolved_checkpoint_files",
        ("pretrained_model_name_or_path", "variant", "use_safetensors", "download_kwargs"),
    ),
    "load_weights": _Step(
        modeling_utils.PreTrainedModel,
        "_load_pretrained_model",
        ("model", "state_dict", "checkpoint_files", "load_config", "expected_keys"),
    ),
    "warm_up": _Step(modeling_utils, "caching_allocator_warmup", ()),
}

_handler: contextvars.ContextVar[object] = contextvars.ContextVar("handler", default=None)
_lock = threading.Lock()
_running_calls = 0
_originals: dict[_Step, object] = {}


def unknown_steps() -> list[str]:
    """The functions that this release of transformers lacks, or calls in another way."""

    def is_known(step: _Step) -> bool:
        function = getattr(step.owner, step.name, None)
        return callable(function) and {*step.parameters} <= {
            *inspect.signature(function).parameters
        }

    return [step.name for step in _STEPS.values() if not is_known(step)]


def _wrapped(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (handler := _handler.get()) is None:
            return original(*args, **kwargs)
        bound = inspect.signature(original).bind(*args, **kwargs)
        bound.apply_defaults()
        return getattr(handler, method)(original, bound.arguments)

    return wrapper


@contextlib.contextmanager
def handled_by(handler: object) -> Iterator[None]:
    """Each step calls the handler's method, with the original function and a dict of arguments."""
    global _running_calls
    token = _handler.set(handler)
    try:
        with _lock:
            _running_calls += 1
            for method, step in _STEPS.items():
                if step not in _originals:
                    _originals[step] = vars(step.owner)[step.name]
                    wrapper = _wrapped(method, getattr(step.owner, step.name))
                    is_static = isinstance(_originals[step], staticmethod)
                    setattr(step.owner, step.name, staticmethod(wrapper) if is_static else wrapper)
        yield
    finally:
        _handler.reset(token)
        with _lock:
            _running_calls -= 1
            while _originals and not _running_calls:
                step, original = _originals.popitem()
                setattr(step.owner, step.name, original)
