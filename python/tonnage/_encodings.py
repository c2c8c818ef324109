"""The library's table of encodings."""

from typing import NamedTuple

from . import _core


class Encoding(NamedTuple):
    """One row. A format's name is empty where that format has no such type."""

    name: str
    is_plain: bool
    block_numbers: int
    safetensors_name: str
    torch_name: str
    has_codec: bool


ENCODINGS = {row[0]: Encoding(*row) for row in _core._encodings()}
