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

# Python makes the buffer methods only from 3.12, and __init__ has the signature of __new__.
stub = re.sub(r'    def __(release_)?buffer__.*\n +"""\n.*\n +"""\n', "", stub)
stub = re.sub(r"    @staticmethod\n    def __new__.*\n", "", stub)
buffer = "    def __buffer__(self, flags: int, /) -> memoryview: ...\n"
stub = stub.replace("    def __bytes__", buffer + "    def __bytes__")
stub = stub.replace("_C_FUNCTIONS: PyCapsule = ...", "__version__: str")
print("# Written by `make stub`, from the bindings.")
print('# mypy: disable-error-code="no-untyped-def, type-arg"')
print(stub)
