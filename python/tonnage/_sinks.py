"""A binary file object as the target of a save."""

import contextlib
import errno
import functools
import io
import operator
import os
from collections.abc import Iterator
from typing import Any, Protocol, SupportsIndex

from . import _core
from ._remote import shown


class Writable(Protocol):
    def write(self, data: bytes, /) -> object: ...


def _write_all(file: Any, name: str, data: bytes) -> None:
    """A raw file may take a part of the bytes, or none if it doesn't block."""
    rest: bytes | memoryview = data
    while rest:
        count = file.write(rest)
        if count is None and isinstance(file, io.RawIOBase):
            raise BlockingIOError(errno.EAGAIN, f"{name}: a save needs a file that blocks")
        if hasattr(count, "__await__"):
            getattr(count, "close", bool)()  # Or Python warns that nobody awaited it.
            raise TypeError(f"{name}: a save needs a file whose write isn't async")
        if isinstance(count, bool) or not isinstance(count, SupportsIndex):
            return  # Many writers take everything, and count nothing.
        count = operator.index(count)
        if not 0 < count <= len(rest):
            raise OSError(errno.EIO, f"{name}: a write of {len(rest)} bytes returned {count}")
        rest = memoryview(rest)[count:]


@contextlib.contextmanager
def path_or_sink(target: Any) -> Iterator[Any]:
    """Gives what the library saves to. A file object is flushed afterwards, and stays open."""
    if isinstance(target, str | bytes | os.PathLike) or not hasattr(target, "write"):
        yield target
        return
    name = getattr(target, "name", None)
    name = shown(name) if isinstance(name, str) else f"<{type(target).__name__}>"
    if isinstance(target, io.TextIOBase):
        raise TypeError(f"{name}: a save needs a binary file; open it with 'wb'")
    yield _core._Sink(name, functools.partial(_write_all, target, name))
    if hasattr(target, "flush"):
        target.flush()
