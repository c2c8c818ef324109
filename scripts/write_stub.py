"""Prints the stub of tonnage._core. Usage: write_stub.py FOLDER_THAT_HOLDS_THE_PACKAGE"""

import importlib
import re
import sys
import types

from nanobind.stubgen import StubGen

# The package's __init__ moves the classes to their public modules, so it must not run.
package = types.ModuleType("tonnage")
package.__path__ = [f"{sys.argv[1]}/tonnage"]
sys.modules["tonnage"] = package
core = importlib.import_module("tonnage._core")

generator = StubGen(core, include_private=True)
generator.put(core)
stub = generator.get()


def with_arguments_of_new(found: re.Match[str]) -> str:
    """Our __init__ takes anything, and the generator leaves __new__ out."""
    arguments = re.findall(r"cls: object(.*)\) ->", getattr(core, found[1]).__new__.__doc__)
    if not arguments:
        return found[0]
    local = re.sub(r"tonnage\._core\.|collections\.abc\.", "", arguments[0])
    return found[0].replace(", *args, **kwargs", local)


stub = re.sub(r"(?ms)^class (\w+)\b.*?(?=^class |\Z)", with_arguments_of_new, stub)

# Python makes the buffer methods only from 3.12.
stub = re.sub(r'    def __(release_)?buffer__.*\n +"""\n.*\n +"""\n', "", stub)
buffer = "    def __buffer__(self, flags: int, /) -> memoryview: ...\n"
stub = stub.replace("    def __bytes__", buffer + "    def __bytes__")
stub = stub.replace("_C_FUNCTIONS: PyCapsule = ...", "__version__: str")

# The bindings take any object, so that they can name a fault themselves.
stub = re.sub(r"\b(size|max_size|offset|nbytes): object", r"\1: SupportsIndex", stub)
stub = stub.replace("path: object", "path: StrOrBytesPath")
same_class = "clone|copy_|fill_|resize_|reserve_|share_memory_|__copy__|__deepcopy__|__getitem__"
stub = re.sub(rf"(def (?:{same_class})\(.*) -> Storage:", r"\1 -> Self:", stub)
stub = re.sub(
    r"(?s)class (\w+)\(Storage\):.*?(?=\nclass )",
    lambda found: found[0].replace("-> Storage:", f"-> {found[1]}:"),
    stub,
)
imports = "from _typeshed import StrOrBytesPath\nfrom typing_extensions import Self\n"
stub = stub.replace("from typing import", imports + "from typing import", 1)
print("# Written by `make stub`, from the bindings.")
print('# mypy: disable-error-code="no-untyped-def, overload-overlap, override, type-arg"')
print(stub)
