import ctypes
import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import ml_dtypes  # noqa: F401  (it teaches NumPy the names of bfloat16 and fp8)
import numpy as np
import tonnage as tn

# `make test-all` sets this. `make test` runs a sample of each long sweep.
RUNS_ALL = bool(os.environ.get("TONNAGE_TEST_ALL"))

NUMPY_DTYPES = [
    *("bool", "uint8", "int8", "int16", "uint16", "int32", "uint32", "int64", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
]
DTYPES = [*NUMPY_DTYPES, "bfloat16", "float8_e4m3fn", "float8_e5m2"]
TYPED = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "BFloat16": "bfloat16",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
}


def examples(count):
    """How many of a property's `count` examples this run tries."""
    return count if RUNS_ALL else count // 4


def random_array(shape, dtype="float32", seed=0):
    return (np.random.default_rng(seed).random(shape) * 100).astype(dtype)


def flips(path):
    """Yields with one bit of the file flipped: every bit in turn, or else one of each byte."""
    data = path.read_bytes()
    for at in range(len(data)):
        for bit in range(8) if RUNS_ALL else [at * 3 % 8]:
            path.unlink()  # To overwrite it would wait for the disk.
            path.write_bytes(data[:at] + bytes([data[at] ^ 1 << bit]) + data[at + 1 :])
            yield f"bit {bit} of byte {at}"


def host(x):
    """As a NumPy array, by way of nothing but its bytes."""
    return np.frombuffer(x.tobytes(), x.dtype).reshape(getattr(x, "shape", -1))


def python(folder, code, *arguments, launcher=()):
    """The command that runs `code` as a script, which spawned children can import."""
    script = folder / "script.py"
    script.write_text(textwrap.dedent(code))
    return [*launcher, sys.executable, script, *map(str, arguments)]


def environment():
    paths = [
        Path(tn.__file__).parent.parent,
        Path(__file__).parent,
        os.environ.get("PYTHONPATH", ""),
    ]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths))}


def run(folder, code, *arguments, launcher=()):
    """Returns what a new interpreter prints, and fails unless it exits with 0."""
    command = python(folder, code, *arguments, launcher=launcher)
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=300)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


def manual_blocks(page):
    """The language, the number of lines above, and the text of each block of code."""
    text = page.read_text()
    for found in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        yield found[1], text.count("\n", 0, found.start(2)), found[2]


def dlpack_flags(capsule):
    """Read as the DLPack specification lays them out: after a version and two pointers."""
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    return ctypes.c_uint64.from_address(pointer(capsule, b"dltensor_versioned") + 24).value


def slow_work(stream):
    """Holds a stream up for about a fifth of a second."""
    import torch

    with torch.cuda.stream(
        torch.cuda.ExternalStream(stream) if isinstance(stream, int) else stream
    ):
        torch.cuda._sleep(400_000_000)
