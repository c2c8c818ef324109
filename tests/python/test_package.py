"""The package as a whole: its import, its command, its stub and its header."""

import ast
import ctypes
import importlib.util
import json
import re
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import tonnage as tn
from support import TYPED, environment, manual_blocks, run

HERE = Path(__file__).parent
ROOT = HERE.parent.parent


def test_imports_and_works_with_no_other_library_and_no_thread(tmp_path):
    code = """
        import os, sys
        sys.modules.update(numpy=None, torch=None, cupy=None, jax=None)
        import tonnage as tn

        assert len(os.listdir("/proc/self/task")) == 1
        print(tn.to(b"ab", dtype=float).tolist(), "libcuda" in open("/proc/self/maps").read())
    """
    assert run(tmp_path, code) == "[97.0, 98.0] False"


def test_the_command_runs():
    def command(*arguments):
        line = [sys.executable, "-m", "tonnage", *arguments]
        return subprocess.run(line, capture_output=True, text=True, env=environment())

    assert tn.__version__ == command("--version").stdout.strip()
    assert " ".join(tn.__doc__.split()).startswith(command("--help").stdout.splitlines()[0] + ".")
    assert json.loads(command("info", "--json").stdout)["threads"] >= 1
    assert command("inspect", "absent").returncode == 1


def test_the_stub_is_that_of_the_bindings():
    pytest.importorskip("nanobind")

    def outline(text):
        nodes = list(ast.walk(ast.parse(text)))
        named = [each for each in nodes if isinstance(each, ast.FunctionDef | ast.ClassDef)]
        words = [(each.name, (ast.get_docstring(each) or "").split()) for each in named]
        return words, [each.arg for each in nodes if isinstance(each, ast.arg)]

    package = Path(tn.__file__).parent
    line = [sys.executable, ROOT / "scripts/write_stub.py", package.parent]
    fresh = subprocess.run(line, capture_output=True, text=True, check=True).stdout
    assert outline(fresh) == outline((package / "_core.pyi").read_text()), "run `make stub`"
    assert (package / "py.typed").exists()


def test_every_public_name_has_a_docstring():
    named = {name: getattr(tn, name) for name in [*tn.__all__, "open"] if name[0] != "_"}
    for owner in tn.Storage, tn.Array, tn.Stream, tn.Event, tn.Checkpoint:
        named |= {f"{owner}.{name}": getattr(owner, name) for name in dir(owner) if name[0] != "_"}
    # nanobind puts a function's signature first.
    bare = [
        n for n, each in named.items() if not re.sub(r"^\w+\(.*", "", each.__doc__ or "").strip()
    ]
    assert bare == []


def build_extension(source, built, *flags):
    flags = ["-std=c99", "-Wall", "-Wextra", "-Werror", "-shared", "-fPIC", "-o", built, *flags]
    includes = [f"-I{tn.get_include()}", "-isystem", sysconfig.get_path("include")]
    subprocess.run(["cc", source, *flags, *includes, tn.get_library()], check=True)


@pytest.fixture(scope="module")
def extension(tmp_path_factory):
    built = tmp_path_factory.mktemp("extension") / "extension.so"
    build_extension(HERE / "extension.c", built)
    spec = importlib.util.spec_from_file_location("extension", built)
    return importlib.util.module_from_spec(spec)


@pytest.mark.parametrize("name", TYPED)
def test_an_extension_tells_the_classes_apart(extension, name, device):
    s = tn.Storage(3, TYPED[name], device)
    assert extension.checks(s) == ("THCP" if s.is_cuda else "THP") + name
    view = extension.fill_and_view(s)
    assert (type(view), view.data_ptr()) == (type(s), s.data_ptr())
    assert s.tolist() == [True if name == "Bool" else 7] * 3


def test_an_extension_refuses_other_objects(extension):
    assert extension.checks([1.0]) == extension.checks(tn.Storage(1, "uint16")) == ""
    with pytest.raises(TypeError, match=r"expected a tonnage\.Storage"):
        extension.fill_and_view([1.0])


@pytest.mark.gpu
def test_the_manuals_extension_runs(tmp_path):
    source, built = tmp_path / "example.c", tmp_path / "example.so"
    blocks = manual_blocks(ROOT / "docs/python.md")
    source.write_text("".join(text for language, _, text in blocks if language == "c"))
    build_extension(source, built, "-Wno-unused-parameter")
    clear = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("clear", ctypes.PyDLL(built)))
    s = tn.cuda.FloatStorage([1, 2])
    clear(None, s)
    assert s.tolist() == [0, 0]
    with pytest.raises(TypeError):
        clear(None, s.cpu())
