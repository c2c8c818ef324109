"""Where the package keeps what extension authors build with."""

from pathlib import Path

PACKAGE = Path(__file__).absolute().parent


def get_include() -> str:
    """The folder that holds tonnage/python.h and the other headers."""
    return str(PACKAGE / "include")


def get_library() -> str:
    """The shared library that the package runs on. Link an extension to this very file."""
    return str(min((PACKAGE / "lib").glob("libtonnage.so*")))
