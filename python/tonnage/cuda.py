"""The typed classes of storages on a GPU."""

from . import _core
from ._core import device_count as device_count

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


for _name, _class in list(globals().items()):
    if isinstance(_class, type):
        _class.__module__ = __name__
        _class.__name__ = _class.__qualname__ = _name
