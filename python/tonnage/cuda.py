"""The typed classes of storages on a GPU."""

from . import _core
from ._core import device_count

BFloat16Storage = _core.CudaBFloat16Storage
BoolStorage = _core.CudaBoolStorage
ByteStorage = _core.CudaByteStorage
CharStorage = _core.CudaCharStorage
ComplexDoubleStorage = _core.CudaComplexDoubleStorage
ComplexFloatStorage = _core.CudaComplexFloatStorage
DoubleStorage = _core.CudaDoubleStorage
FloatStorage = _core.CudaFloatStorage
HalfStorage = _core.CudaHalfStorage
IntStorage = _core.CudaIntStorage
LongStorage = _core.CudaLongStorage
ShortStorage = _core.CudaShortStorage


def is_available() -> bool:
    """Whether there is a GPU that can be used."""
    return device_count() > 0


__all__ = [
    "BFloat16Storage",
    "BoolStorage",
    "ByteStorage",
    "CharStorage",
    "ComplexDoubleStorage",
    "ComplexFloatStorage",
    "DoubleStorage",
    "FloatStorage",
    "HalfStorage",
    "IntStorage",
    "LongStorage",
    "ShortStorage",
    "device_count",
    "is_available",
]

for _name in __all__:
    if isinstance(_class := globals()[_name], type):
        _class.__module__ = __name__
        _class.__name__ = _class.__qualname__ = _name
