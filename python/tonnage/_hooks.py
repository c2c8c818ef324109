"""Steps into another library's own load or save, for the length of one call.

transformers and diffusers have no hooks for those. So some functions are wrapped while a call of
ours runs, and put back when the last such call ends. Other threads' calls pass straight through.
"""

import contextlib
import contextvars
import functools
import inspect
import operator
import pkgutil
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple


class Step(NamedTuple):
    """A function that a library calls during a load or a save, or a module that it uses."""

    owner: str
    """A module, or a class as MODULE:CLASS."""
    name: str
    parameters: tuple[str, ...] = ()
    """Those that the handler relies on."""


# The handler's attribute for each step of the innermost call.
_handlers: contextvars.ContextVar[Mapping[Step, Any]] = contextvars.ContextVar("steps")
_lock = threading.Lock()
_running_calls = 0
_originals: dict[Step, object] = {}


def _owner(step: Step) -> Any:
    return pkgutil.resolve_name(step.owner if ":" in step.owner else f"{step.owner}:")


def unknown_steps(steps: Mapping[str, Step]) -> list[str]:
    """Those that this release of the library lacks, or calls in another way."""

    def is_known(step: Step) -> bool:
        try:
            found = getattr(_owner(step), step.name)
        except (ImportError, AttributeError):
            return False
        return all(name in inspect.signature(found).parameters for name in step.parameters)

    return [step.name for step in steps.values() if not is_known(step)]


def _wrapped(step: Step, original: Callable[..., Any]) -> Callable[..., Any]:
    parameters = inspect.signature(original).parameters  # Its `bind` is slow, for each weight.
    defaults = {name: x.default for name, x in parameters.items() if x.default is not x.empty}

    @functools.wraps(original, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        if (handler := _handlers.get({}).get(step)) is None:
            return original(*args, **kwargs)
        arguments = defaults | dict(zip(parameters, args, strict=False)) | kwargs
        return handler(original, arguments)

    return wrapper


class _WrappedModule:
    """The handler's attribute has the names that take the place of the module's own."""

    def __init__(self, step: Step, original: object) -> None:
        self._step, self._original = step, original

    def __getattr__(self, name: str) -> Any:
        replaced = _handlers.get({}).get(self._step, {})
        return replaced.get(name) or getattr(self._original, name)


def _wrap(step: Step) -> None:
    owner = _owner(step)
    _originals[step] = found = vars(owner)[step.name]
    wrapper: Any
    if isinstance(found, staticmethod | classmethod):
        wrapper = type(found)(_wrapped(step, found.__func__))
    else:
        wrapper = (_wrapped if callable(found) else _WrappedModule)(step, found)
    setattr(owner, step.name, wrapper)


@contextlib.contextmanager
def handled_by(handler: object, steps: Mapping[str, Step]) -> Iterator[None]:
    """Each step calls the handler's method, with the original function and a dict of arguments.

    Within another such block, the outer one's steps are left to the library.
    """
    global _running_calls
    token = _handlers.set({x: operator.attrgetter(name)(handler) for name, x in steps.items()})
    try:
        with _lock:
            _running_calls += 1
            for step in steps.values():
                if step not in _originals:
                    _wrap(step)
        yield
    finally:
        _handlers.reset(token)
        with _lock:
            _running_calls -= 1
            while _originals and not _running_calls:
                step, original = _originals.popitem()
                setattr(_owner(step), step.name, original)
