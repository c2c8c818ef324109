"""Notices a load that would take a quantised weight's codes for its values."""

from collections.abc import Iterable, Mapping

from .._files import TensorInfo


def find_unused_scales(
    stored: Mapping[str, TensorInfo], loaded: Iterable[str], unused: Iterable[str]
) -> str | None:
    """Describes a matrix of codes among the `loaded` names that has an `unused` one beside it.

    Scales go by many names, so any will do. Packed codes need no check: their shapes don't fit.
    """
    beside = {name.rpartition(".")[0]: name for name in sorted(unused)}
    for name in loaded:
        info, other = stored[name], beside.get(name.rpartition(".")[0]) or beside.get(name)
        if other and len(info.shape) > 1 and info.dtype.startswith(("float8", "int8")):
            return f"{name!r} holds {info.dtype}, and the model has no place for {other!r}"
    return None
