"""Loads models onto NVIDIA GPUs at the speed of the link, runs those that don't fit, and saves them
while training goes on.

A dtype is a name such as "bfloat16", or NumPy's or PyTorch's own. A device is "cpu", "pinned",
"cuda", "cuda:N", a GPU's index, or PyTorch's or CuPy's own. A stream is a Stream, PyTorch's,
CuPy's, or the integer of a cudaStream_t on the current GPU.
"""

from . import _sharing, cuda
from ._arrangements import Joined, Strided
from ._core import (
    Array,
    BFloat16Storage,
    BoolStorage,
    ByteStorage,
    CharStorage,
    ComplexDoubleStorage,
    ComplexFloatStorage,
    DoubleStorage,
    Event,
    FloatStorage,
    HalfStorage,
    IntStorage,
    LongStorage,
    OutOfMemoryError,
    Packed,
    Region,
    ShortStorage,
    Storage,
    Stream,
    __version__,
    copy,
    copy_many,
    dequantize,
    from_dlpack,
    gather,
    scatter,
    set_memory_limit,
    to,
    trim,
)
from ._files import Checkpoint, Slice, TensorInfo, load, load_async, save, save_async
from ._files import open as open
from ._jobs import Job, JobProgress, copy_async
from ._memory import MemoryUsage, memory_usage
from ._paths import get_include, get_library
from ._remote import Remote
from ._safe_open import safe_open

# `open` is left out, so that `import *` doesn't hide Python's.
__all__ = [
    "Array",
    "BFloat16Storage",
    "BoolStorage",
    "ByteStorage",
    "CharStorage",
    "Checkpoint",
    "ComplexDoubleStorage",
    "ComplexFloatStorage",
    "DoubleStorage",
    "Event",
    "FloatStorage",
    "HalfStorage",
    "IntStorage",
    "Job",
    "JobProgress",
    "Joined",
    "LongStorage",
    "MemoryUsage",
    "OutOfMemoryError",
    "Packed",
    "Region",
    "Remote",
    "ShortStorage",
    "Slice",
    "Storage",
    "Stream",
    "Strided",
    "TensorInfo",
    "__version__",
    "copy",
    "copy_async",
    "copy_many",
    "cuda",
    "dequantize",
    "from_dlpack",
    "gather",
    "get_include",
    "get_library",
    "load",
    "load_async",
    "memory_usage",
    "safe_open",
    "save",
    "save_async",
    "scatter",
    "set_memory_limit",
    "to",
    "trim",
]

for _name in __all__:
    if isinstance(globals()[_name], type):
        globals()[_name].__module__ = __name__

_sharing.register([Array, Storage, *Storage.__subclasses__()])
