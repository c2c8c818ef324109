"""Steps into transformers' own from_pretrained, or Trainer's save, for the length of one call.

transformers has no hooks for those. So some of its functions are wrapped while a call of ours
runs, and put back when the last such call ends. The wrappers pass other threads' calls straight on.
"""

import contextlib
import contextvars
import functools
import inspect
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from ._private import Step

_handler: contextvars.ContextVar[object] = contextvars.ContextVar("handler", default=None)
_lock = threading.Lock()
_running_calls = 0
_originals: dict[Step, object] = {}


def _owner(step: Step) -> Any:
    return pkgutil.resolve_name(step.owner if ":" in step.owner else f"{step.owner}:")


def unknown_steps(steps: Mapping[str, Step]) -> list[str]:
    """Those that this release of transformers lacks, or calls in another way."""

    def is_known(step: Step) -> bool:
        try:
            found = getattr(_owner(step), step.name)
        except (ImportError, AttributeError):
            return False
        return all(name in inspect.signature(found).parameters for name in step.parameters)

    return [step.name for step in steps.values() if not is_known(step)]


def _wrapped(method: str, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(original).parameters  # Its `bind` is slow, for each weight.
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}
    method_of = operator.attrgetter(method)

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (handler := _handler.get()) is None:
            return original(*args, **kwargs)
        arguments = defaults | dict(zip(parameters, args, strict=False)) | kwargs
        return method_of(handler)(original, arguments)

    return wrapper


class _WrappedModule:
    """The handler's attribute has the names that take the place of the module's own."""

    def __init__(self, attribute: str, original: object) -> None:
        self._attribute, self._original = attribute, original

    def __getattr__(self, name: str) -> Any:
        handler = _handler.get()
        replaced = {} if handler is None else operator.attrgetter(self._attribute)(handler)
        return replaced.get(name) or getattr(self._original, name)


def _wrap(attribute: str, step: Step) -> None:
    owner = _owner(step)
    original = getattr(owner, step.name)
    wrapper: Any = (_wrapped if callable(original) else _WrappedModule)(attribute, original)
    _originals[step] = vars(owner)[step.name]
    is_static = isinstance(_originals[step], staticmethod)
    setattr(owner, step.name, staticmethod(wrapper) if is_static else wrapper)


@contextlib.contextmanager
def handled_by(handler: object, steps: Mapping[str, Step]) -> Iterator[None]:
    """Each step calls the handler's method, with the original function and a dict of arguments."""
    global _running_calls
    token = _handler.set(handler)
    try:
        with _lock:
            _running_calls += 1
            for attribute, step in steps.items():
                if step not in _originals:
                    _wrap(attribute, step)
        yield
    finally:
        _handler.reset(token)
        with _lock:
            _running_calls -= 1
            while _originals and not _running_calls:
                step, original = _originals.popitem()
                setattr(_owner(step), step.name, original)
