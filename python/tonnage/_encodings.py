"""The library's table of encodings."""

from . import _core

ENCODINGS = {row.name: row for row in _core._Encoding.all()}
