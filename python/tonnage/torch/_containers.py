"""Takes batches and state dicts apart, and builds them again in their own classes."""

import collections
import copy
import dataclasses
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

# A shallow copy of one of these keeps its class and attributes, and has items of its own.
_DICTS = dict, collections.UserDict
_DICT_SET = set(_DICTS)  # Several times as quick as isinstance with an abstract class.
_LISTS = list, collections.UserList, collections.deque
# These are built from their items.
_TUPLES_AND_SETS = tuple, set, frozenset


def moves_itself(x: object) -> bool:
    """Whether it has a `to` that knows best, as tensors, modules and a PackedSequence do.

    Dicts don't count: the `to` of a tokenizer's batch takes no dtype, and passes lists by.
    """
    return callable(getattr(type(x), "to", None)) and _DICT_SET.isdisjoint(type(x).__mro__)


def _attribute_names(x: Any) -> list[str] | None:
    """Those of a record: a dataclass, a class of attrs or a namespace."""
    if dataclasses.is_dataclass(type(x)):
        fields = dataclasses.fields(x)
    elif isinstance(x, types.SimpleNamespace):
        fields = ()
    elif hasattr(type(x), "__attrs_attrs__"):
        fields = x.__attrs_attrs__
    else:
        return None
    return [*(each.name for each in fields if hasattr(x, each.name)), *getattr(x, "__dict__", ())]


def parts_of(x: Any) -> dict[Any, Any] | None:
    """What a container holds, by key, index or attribute. None for anything else."""
    if moves_itself(x):
        return None
    if isinstance(x, Mapping):
        return dict(x.items())
    if isinstance(x, _LISTS + _TUPLES_AND_SETS):
        return dict(enumerate(x))
    names = _attribute_names(x)
    return None if names is None else {name: getattr(x, name) for name in names}


def _with_parts(x: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(x, _TUPLES_AND_SETS):
        return getattr(type(x), "_make", type(x))(list(parts.values()))
    if isinstance(x, Mapping) and not isinstance(x, _DICTS):
        build: Any = type(x)
        try:
            return build(parts)
        except TypeError:  # Mappings have no common constructor.
            return parts
    result = copy.copy(x)
    for key, part in parts.items():
        if isinstance(x, _DICTS + _LISTS):
            result[key] = part
        else:
            object.__setattr__(result, key, part)  # The record may be frozen.
    if getattr(x, "__dict__", None) is x:  # A dict whose items are its attributes too.
        result.__dict__ = result
    return result


def leaves(x: Any) -> Iterator[Any]:
    """All that moves itself, at any depth."""
    if moves_itself(x):
        yield x
        return
    for part in (parts_of(x) or {}).values():
        yield from leaves(part)


def rebuilt(x: Any, change: Callable[[Any], Any]) -> Any:
    """A copy of nested containers, with `change` applied to their leaves."""
    if moves_itself(x):
        return change(x)
    parts = parts_of(x)
    # Settings travel beside tensors, often in classes that refuse to be copied or changed.
    if parts is None or (type(x) not in (dict, list) and next(leaves(x), None) is None):
        return x
    return _with_parts(x, {key: rebuilt(part, change) for key, part in parts.items()})
