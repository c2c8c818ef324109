"""Builds the libraries through which bench_allocators calls PyTorch's allocator and RMM's."""

import importlib.util
import shutil
import subprocess
from pathlib import Path

RIVALS = Path(__file__).parent / "rivals"


def package_folder(name: str) -> Path | None:
    spec = importlib.util.find_spec(name)
    return Path(spec.origin).parent if spec and spec.origin else None


def build(name: str, includes: list[Path], libraries: list[Path], folder: Path) -> Path:
    nvcc = shutil.which("nvcc")
    if nvcc is None:
        raise RuntimeError(
            "the rivals' adapters need the CUDA toolkit's headers: put nvcc on the PATH"
        )
    toolkit = Path(nvcc).resolve().parent.parent
    adapter = folder / f"{name}.so"
    command = ["g++", "-O2", "-std=c++20", "-shared", "-fPIC", str(RIVALS / f"{name}.cpp")]
    command += [f"-I{path}" for path in [*includes, toolkit / "include"]]
    command += ["-Wl,--no-as-needed"]
    for library in libraries:
        command += [str(library), f"-Wl,-rpath,{library.parent}"]
    command += [f"-L{toolkit}/lib64", f"-Wl,-rpath,{toolkit}/lib64", "-lcudart"]
    subprocess.run([*command, "-o", str(adapter)], check=True)
    return adapter


def for_pytorch(folder: Path) -> Path | None:
    if not (torch := package_folder("torch")):
        return None
    libraries = [torch / "lib/libc10_cuda.so", torch / "lib/libc10.so"]
    return build("pytorch", [torch / "include"], libraries, folder)


def for_rmm(folder: Path) -> Path | None:
    if not ((rmm := package_folder("librmm")) and (logger := package_folder("rapids_logger"))):
        return None
    includes = [rmm / "include", rmm / "include/rapids", logger / "include"]
    libraries = [rmm / "lib64/librmm.so", logger / "lib64/librapids_logger.so"]
    return build("rmm", includes, libraries, folder)
