"""Builds C++ against the installed PyTorch, once for each release of it."""

import contextlib
import ctypes
import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

_HERE = Path(__file__).parent
_TORCH = Path(torch.__file__).parent


class CompileError(Exception):
    """Says in one line why there is no library."""


def _cuda_includes() -> list[Path]:
    """Those that came with PyTorch go first. They lack one folder, which Triton brings."""
    packages = _TORCH.parent
    return [
        *sorted(packages.glob("nvidia/cu[0-9]*/include")),
        packages / "nvidia/cuda_runtime/include",
        packages / "triton/backends/nvidia/include",
        Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "include"),
    ]


def _command(source: Path, flags: tuple[str, ...]) -> list[str]:
    return [
        *shlex.split(os.environ.get("CXX", "c++")),
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-w", str(source)),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch._C._GLIBCXX_USE_CXX11_ABI)}",
        *(f"-I{path}" for path in (_TORCH / "include", *_cuda_includes())),
        *("-idirafter", f"{sys.prefix}/include"),  # Where conda puts PyTorch's headers.
        *(f"-L{_TORCH / 'lib'}", "-lc10", *flags),
    ]


def _build(command: list[str], library: Path) -> None:
    try:
        done = subprocess.run([*command, "-o", library], capture_output=True, text=True)
    except OSError as error:
        raise CompileError(f"there is no C++ compiler ({error}); install one, or set CXX") from None
    if done.returncode != 0:
        faults = [line for line in done.stderr.splitlines() if "error" in line]
        raise CompileError(faults[0] if faults else f"{command[0]} exited with {done.returncode}")


def compiled(name: str, *flags: str) -> ctypes.CDLL:
    """A source file of this folder as a library, from the user's cache if it is there."""
    command = _command(_HERE / name, flags)
    sources = [path.read_text() for path in sorted(_HERE.glob("*.[ch]pp"))]
    key = repr((sources, torch.__version__, torch.version.git_version, str(_TORCH)))
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "tonnage")  # noqa: PTH111
    library = cache / f"{Path(name).stem}-{hashlib.sha256(key.encode()).hexdigest()[:20]}.so"
    with contextlib.suppress(OSError):
        return ctypes.CDLL(str(library))
    try:
        cache.mkdir(parents=True, exist_ok=True)
        folder = tempfile.TemporaryDirectory(dir=cache)
    except OSError:  # The home is read-only, so each process builds its own.
        folder = tempfile.TemporaryDirectory()
    with folder:
        fresh = Path(folder.name, library.name)
        _build(command, fresh)
        try:
            loaded = ctypes.CDLL(str(fresh))
        except OSError as error:
            raise CompileError(str(error)) from None
        if fresh.parent.parent == cache:
            fresh.replace(library)  # In one step, as other ranks may be building it too.
    return loaded
