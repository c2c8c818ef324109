# Written by `make stub`, from the bindings.
# mypy: disable-error-code="no-untyped-def, overload-overlap, override, type-arg"
"""The compiled part of tonnage. Import its names from there."""

from collections.abc import Iterable, Iterator, Sequence
from _typeshed import StrOrBytesPath
from typing_extensions import Self
from typing import Any, SupportsIndex, overload

import tonnage._memory


class OutOfMemoryError(MemoryError):
    """Host, pinned or GPU memory ran out, or a limit was reached."""

class Event:
    """A point in a stream's work, made by Stream.record."""

    def done(self) -> bool:
        """Whether the work before it has ended."""

    def synchronize(self) -> None:
        """Waits for the work before it."""

class Stream:
    """
    A new queue of GPU work, which doesn't synchronise with the default stream.

    It lives while a storage remembers it, or you hold it.
    """

    def __init__(self, device: object | None = None) -> None: ...

    @staticmethod
    def legacy(device: object | None = None) -> Stream:
        """CUDA's default stream, which is PyTorch's and CuPy's too."""

    @staticmethod
    def per_thread(device: object | None = None) -> Stream:
        """The calling thread's own default stream."""

    @property
    def device(self) -> str:
        """Such as "cuda:0"."""

    @property
    def handle(self) -> int:
        """The cudaStream_t, as torch.cuda.ExternalStream takes it."""

    def __cuda_stream__(self) -> tuple[int, int]: ...

    def record(self) -> Event:
        """An Event behind the work that is queued so far."""

    def wait(self, event_or_stream: object) -> None:
        """
        Makes later work wait for an Event, or for what any stream has queued so far.
        """

    def idle(self) -> bool:
        """Whether all the work that is queued has ended."""

    def synchronize(self) -> None:
        """Waits for the work that is queued."""

    def __eq__(self, arg: object | None, /) -> bool: ...

    def __hash__(self) -> int: ...

    def __repr__(self) -> str: ...

def _kept_stream(arg0: object, arg1: object, /) -> Stream: ...

class Storage:
    """
    Elements of one dtype on "cpu", "pinned", "cuda" or "cuda:N".

    Give a size, for elements that are not initialised, or values to copy: any iterable of numbers, or
    any array. Without `dtype`, an array keeps its own, and all else is float32: floats are rounded,
    and any other number that would change is a ValueError. The result is an instance of the typed
    class for its dtype and device, such as FloatStorage, where there is one.

    A call without `stream` is complete when it returns. With one, it is ordered on that stream.
    """

    def __init__(self, size_or_values: object = 0, dtype: object | None = None, device: object | None = 'cpu', *, stream: object | None = None) -> None: ...



    @property
    def dtype(self) -> str:
        """The dtype's name, such as "float32"."""

    @property
    def device(self) -> str:
        """One of "cpu", "pinned" and "cuda:N"."""

    @property
    def nbytes(self) -> int:
        """The size in bytes."""

    @property
    def is_cuda(self) -> bool:
        """Whether it is on a GPU."""

    def is_shared(self) -> bool:
        """Whether it is in shared memory, or in a shared mapping of a file."""

    def data_ptr(self) -> int:
        """The address of the first element. A resize, or sharing, may change it."""

    def tolist(self) -> Any:
        """The values as Python's numbers."""

    def tobytes(self) -> bytes:
        """The bytes, in row-major order."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __bytes__(self) -> bytes: ...

    def fill_(self, value: object, *, stream: object | None = None) -> Self:
        """Sets every element to `value`, converted to the dtype."""

    def copy_(self, src: object, non_blocking: object | None = False, *, stream: object | None = None) -> Self:
        """
        Takes the values of any array or iterable, by the rules of `tonnage.copy`.

        `non_blocking` is there for code written for PyTorch, and changes nothing: give a stream.
        """

    def record_stream(self, stream: object) -> None:
        """
        Declares that your own work on `stream` uses this memory, so that its reuse waits.

        Call it after you have queued the work, if the stream is given as an integer.
        """

    def share_memory_(self) -> Self:
        """
        Moves the elements to shared memory, so that multiprocessing sends them without a copy.

        Raises BufferError while another view or an export uses them.
        """

    def __dlpack__(self, *, stream: object | None = None, max_version: object | None = None, dl_device: object | None = None, copy: object | None = None) -> Any:
        """
        Exports the memory, and makes `stream` wait for the work that is queued on it.
        """

    def __dlpack_device__(self) -> tuple[int, int]: ...

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Reading it waits for queued work, and fixes the address for good."""

    def __array__(self, dtype: object | None = None, copy: object | None = None) -> Any: ...

    def __repr__(self) -> str: ...

    def __reduce_ex__(self, arg: object, /) -> tuple[Any, ...]: ...

    def __copy__(self) -> Self: ...

    def __deepcopy__(self, arg: object, /) -> Self: ...

    @staticmethod
    def from_buffer(obj: object, dtype: object = 'uint8') -> Storage:
        """
        Shares the bytes of a contiguous buffer, as elements of `dtype`.

        It keeps the buffer alive, and is read-only if that is.
        """

    @staticmethod
    def from_file(path: StrOrBytesPath, dtype: object = 'uint8', size: SupportsIndex | None = None, offset: SupportsIndex = 0, shared: bool = False, *, device: object = 'cpu', stream: object | None = None) -> Storage:
        """
        Maps `size` elements of a file, or all of it, from the byte at `offset`.

        Writes stay in memory unless `shared`, which also creates or grows the file. With another device
        than "cpu", the range is loaded there.
        """

    def __len__(self) -> int: ...

    def size(self) -> int:
        """The number of elements."""

    @overload
    def __getitem__(self, arg: slice, /) -> Self:
        """A view of a range."""

    @overload
    def __getitem__(self, index: SupportsIndex, /) -> Any:
        """One value, from any device."""

    def __setitem__(self, arg0: object, arg1: object, /) -> None:
        """Sets one value, fills a range, or copies values into it."""

    def __iter__(self) -> Iterator[Any]: ...

    def element_size(self) -> int:
        """The bytes in one element."""

    def get_device(self) -> int:
        """The GPU's index, or -1 on the host."""

    def is_pinned(self) -> bool:
        """Whether it is in pinned host memory."""

    def is_read_only(self) -> bool:
        """Whether writes are refused."""

    def resizable(self) -> bool:
        """False for views, and for shared, mapped and other objects' memory."""

    def resize_(self, size: SupportsIndex, *, stream: object | None = None) -> Self:
        """
        Changes the number of elements, and keeps the leading ones.

        Raises BufferError, changing nothing, unless it is resizable and no view or export is alive.
        """

    def reserve_(self, max_size: SupportsIndex, *, stream: object | None = None) -> Self:
        """
        Sets addresses aside, so that growth up to `max_size` is allowed with views alive.
        """

    def flush(self) -> None:
        """Returns when a shared mapping's changes are on the disk."""

    def view(self, dtype: object) -> Storage:
        """The same bytes as another dtype."""

    def clone(self, *, stream: object | None = None) -> Self:
        """An independent copy."""

    def to(self, device: object | None = None, dtype: object | None = None, *, non_blocking: object | None = False, stream: object | None = None) -> Storage:
        """
        A converted copy, or this storage itself if it has that device and dtype.
        """

    def cpu(self) -> Storage:
        """A copy on the host, or this storage itself if it is there."""

    def cuda(self, device: object | None = None, non_blocking: object | None = False, *, stream: object | None = None) -> Storage:
        """
        A copy on a GPU, the current one by default, or this storage itself if it is there.
        """

    def pin_memory(self) -> Storage:
        """A copy in pinned memory, or this storage itself if it is there."""

    @overload
    def type(self, dtype: None | None = None) -> str:
        """The name of its class, such as "tonnage.cuda.FloatStorage"."""

    @overload
    def type(self, dtype: object, non_blocking: object | None = False) -> Storage:
        """Converts to a dtype, or to a typed class, given itself or by its name."""

    def double(self) -> Storage:
        """Converts to float64, on the same device."""

    def float(self) -> Storage:
        """Converts to float32, on the same device."""

    def half(self) -> Storage:
        """Converts to float16, on the same device."""

    def long(self) -> Storage:
        """Converts to int64, on the same device."""

    def int(self) -> Storage:
        """Converts to int32, on the same device."""

    def short(self) -> Storage:
        """Converts to int16, on the same device."""

    def char(self) -> Storage:
        """Converts to int8, on the same device."""

    def byte(self) -> Storage:
        """Converts to uint8, on the same device."""

    def bool(self) -> Storage:
        """Converts to bool, on the same device."""

    def bfloat16(self) -> Storage:
        """Converts to bfloat16, on the same device."""

    def complex_double(self) -> Storage:
        """Converts to complex128, on the same device."""

    def complex_float(self) -> Storage:
        """Converts to complex64, on the same device."""

    def float8_e4m3fn(self) -> Storage:
        """Converts to float8_e4m3fn, on the same device."""

    def float8_e5m2(self) -> Storage:
        """Converts to float8_e5m2, on the same device."""

class DoubleStorage(Storage):
    """A Storage of float64 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> DoubleStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> DoubleStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class FloatStorage(Storage):
    """A Storage of float32 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> FloatStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> FloatStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class HalfStorage(Storage):
    """A Storage of float16 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> HalfStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> HalfStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class LongStorage(Storage):
    """A Storage of int64 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> LongStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> LongStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class IntStorage(Storage):
    """A Storage of int32 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> IntStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> IntStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class ShortStorage(Storage):
    """A Storage of int16 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> ShortStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> ShortStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CharStorage(Storage):
    """A Storage of int8 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CharStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CharStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class ByteStorage(Storage):
    """A Storage of uint8 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> ByteStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> ByteStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class BoolStorage(Storage):
    """A Storage of bool on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> BoolStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> BoolStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class BFloat16Storage(Storage):
    """A Storage of bfloat16 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> BFloat16Storage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> BFloat16Storage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class ComplexDoubleStorage(Storage):
    """A Storage of complex128 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> ComplexDoubleStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> ComplexDoubleStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class ComplexFloatStorage(Storage):
    """A Storage of complex64 on the host."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> ComplexFloatStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> ComplexFloatStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaDoubleStorage(Storage):
    """A Storage of float64 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaDoubleStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaDoubleStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaFloatStorage(Storage):
    """A Storage of float32 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaFloatStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaFloatStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaHalfStorage(Storage):
    """A Storage of float16 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaHalfStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaHalfStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaLongStorage(Storage):
    """A Storage of int64 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaLongStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaLongStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaIntStorage(Storage):
    """A Storage of int32 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaIntStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaIntStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaShortStorage(Storage):
    """A Storage of int16 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaShortStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaShortStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaCharStorage(Storage):
    """A Storage of int8 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaCharStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaCharStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaByteStorage(Storage):
    """A Storage of uint8 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaByteStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaByteStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaBoolStorage(Storage):
    """A Storage of bool on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaBoolStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaBoolStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaBFloat16Storage(Storage):
    """A Storage of bfloat16 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaBFloat16Storage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaBFloat16Storage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaComplexDoubleStorage(Storage):
    """A Storage of complex128 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaComplexDoubleStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaComplexDoubleStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class CudaComplexFloatStorage(Storage):
    """A Storage of complex64 on a GPU."""

    def __init__(self, size_or_values: object = 0, *, device: object | None = None, stream: object | None = None) -> None: ...

    @staticmethod
    def from_buffer(obj: object) -> CudaComplexFloatStorage:
        """As Storage.from_buffer, in this dtype."""

    @staticmethod
    def from_file(path: StrOrBytesPath, shared: bool = False, size: SupportsIndex | None = None, *, offset: SupportsIndex = 0, device: object | None = None, stream: object | None = None) -> CudaComplexFloatStorage:
        """
        As Storage.from_file, for this class, with PyTorch's order of arguments.
        """

class Array:
    """
    A view of a whole Storage, with a shape.

    It is row-major, unless `strides`, in bytes, put its axes in another dense order.
    """

    def __init__(self, storage: Storage, shape: Iterable, strides: Iterable | None = None) -> None: ...



    @property
    def dtype(self) -> str:
        """The dtype's name, such as "float32"."""

    @property
    def device(self) -> str:
        """One of "cpu", "pinned" and "cuda:N"."""

    @property
    def nbytes(self) -> int:
        """The size in bytes."""

    @property
    def is_cuda(self) -> bool:
        """Whether it is on a GPU."""

    def is_shared(self) -> bool:
        """Whether it is in shared memory, or in a shared mapping of a file."""

    def data_ptr(self) -> int:
        """The address of the first element. A resize, or sharing, may change it."""

    def tolist(self) -> Any:
        """The values as Python's numbers."""

    def tobytes(self) -> bytes:
        """The bytes, in row-major order."""

    def __buffer__(self, flags: int, /) -> memoryview: ...
    def __bytes__(self) -> bytes: ...

    def fill_(self, value: object, *, stream: object | None = None) -> Array:
        """Sets every element to `value`, converted to the dtype."""

    def copy_(self, src: object, non_blocking: object | None = False, *, stream: object | None = None) -> Array:
        """
        Takes the values of any array or iterable, by the rules of `tonnage.copy`.

        `non_blocking` is there for code written for PyTorch, and changes nothing: give a stream.
        """

    def record_stream(self, stream: object) -> None:
        """
        Declares that your own work on `stream` uses this memory, so that its reuse waits.

        Call it after you have queued the work, if the stream is given as an integer.
        """

    def share_memory_(self) -> Array:
        """
        Moves the elements to shared memory, so that multiprocessing sends them without a copy.

        Raises BufferError while another view or an export uses them.
        """

    def __dlpack__(self, *, stream: object | None = None, max_version: object | None = None, dl_device: object | None = None, copy: object | None = None) -> Any:
        """
        Exports the memory, and makes `stream` wait for the work that is queued on it.
        """

    def __dlpack_device__(self) -> tuple[int, int]: ...

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        """Reading it waits for queued work, and fixes the address for good."""

    def __array__(self, dtype: object | None = None, copy: object | None = None) -> Any: ...

    def __repr__(self) -> str: ...

    def __reduce_ex__(self, arg: object, /) -> tuple[Any, ...]: ...

    def __copy__(self) -> Array: ...

    def __deepcopy__(self, arg: object, /) -> Array: ...

    @staticmethod
    def from_bytes(storage: Storage, dtype: object, shape: Iterable) -> Array:
        """
        Shares bytes that hold an encoding that Tonnage carries, such as "F4" or "q4_k".
        """

    @property
    def storage(self) -> Storage:
        """A view of the elements, in the order of their addresses."""

    @property
    def shape(self) -> tuple[int, ...]:
        """The sizes of the axes."""

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one index to the next, on each axis."""

    @property
    def ndim(self) -> int:
        """The number of axes."""

    @property
    def size(self) -> int:
        """The number of elements."""

    @property
    def opaque(self) -> tuple[str, tuple[int, ...]] | None:
        """
        None, or `encoding` with the shape of the numbers that the bytes stand for.
        """

    @property
    def encoding(self) -> str | None:
        """
        None for plain numbers, or the encoding that the bytes hold, such as "q4_k".
        """

    def is_contiguous(self) -> bool:
        """Whether it is row-major."""

    def contiguous(self, *, stream: object | None = None) -> Array:
        """A row-major copy, or this Array if it is so."""

    def clone(self, *, stream: object | None = None) -> Array:
        """An independent copy."""

    def to(self, device: object | None = None, dtype: object | None = None, *, stream: object | None = None) -> Array:
        """
        A converted copy, or this Array itself if it has that device and dtype.
        """

    def cpu(self) -> Array:
        """A copy on the host, or this Array itself if it is there."""

    def cuda(self, device: object | None = None, *, stream: object | None = None) -> Array:
        """
        A copy on a GPU, the current one by default, or this Array itself if it is there.
        """

class _Encoding:
    """A format's name is empty where it has no such type."""

    @property
    def name(self) -> str: ...

    @property
    def is_plain(self) -> bool: ...

    @property
    def block_numbers(self) -> int: ...

    @property
    def safetensors_name(self) -> str: ...

    @property
    def torch_name(self) -> str: ...

    @property
    def has_codec(self) -> bool: ...

    @staticmethod
    def all() -> list[_Encoding]: ...

def copy(dst: object, src: object, stream: object | None = None) -> None:
    """
    Copies between any two arrays, on any devices, and converts the values.

    Each is ours, or has DLPack, the buffer protocol or the CUDA array interface. Elements pair up
    in row-major order, whatever the strides. Ignoring axes of length 1, one shape must come from the
    other by merging neighbouring axes: (2, 3, 4) pairs with (2, 12) and (24,), but not with (4, 3, 2).
    The copy follows the current stream of the library that owns each array.

    Without `stream` it is complete on return. With one, a copy among pinned and GPU memory is queued,
    and the arrays are kept alive until it has ended.
    """

def _address_of(arg: object, /) -> int: ...

def _fill_new(dsts: object, srcs: object, stream: object | None) -> None: ...

def copy_many(dsts: object, srcs: object, stream: object | None = None) -> None:
    """
    Does many copies as one, so that small ones share transfers and launches.

    Each side is an iterable of arrays, or both are one array. All copies are checked before any is
    done. A destination may not overlap another pair.
    """

def gather(dst: object, src: object, rows: object, stream: object | None = None) -> None:
    """
    Does `dst[i] = src[rows[i]]` for each i, between any two arrays, as `copy` would.

    `rows` is a vector of integers on any device, or an iterable of them. An index that is negative or
    too large is an IndexError, before anything is written.
    """

def scatter(dst: object, rows: object, src: object, stream: object | None = None) -> None:
    """
    Does `dst[rows[i]] = src[i]`, the reverse of `gather`. Of equal indices, the last counts.
    """

def to(x: object, device: object | None = None, dtype: object | None = None, stream: object | None = None) -> Array:
    """
    Any array as an Array on `device`, in `dtype`. It is ordered as `copy` is.

    A dense order of the axes, such as channels_last, is kept; other layouts become row-major. The
    result shares the memory if nothing has to change.
    """

def from_dlpack(x: object) -> Array:
    """
    An Array over the memory of any dense array, which it keeps alive.

    It takes DLPack objects and capsules, buffers, and objects with the CUDA array interface. It is
    read-only unless the owner allows writes. While it lives, don't let the owner move the memory, as a
    tensor's `resize_` and `share_memory_` do.
    """

class _Job:
    def done(self) -> bool: ...

    def cancel(self) -> None: ...

    def progress(self) -> tuple[int, int]: ...

    def wait(self, arg: float, /) -> bool: ...

    def result(self) -> Any: ...

def _copy_async(dsts: object, srcs: object, stream: object | None, **options) -> _Job: ...

def _finish_jobs() -> None: ...

def _lose_save(path: StrOrBytesPath, cause: object) -> None: ...

def _has_lost_a_save() -> bool: ...

class _File:
    def __init__(self, name: object, contents: object) -> None: ...

    @property
    def name(self) -> str: ...

    @property
    def size(self) -> int: ...

    def read(self, offset: int, size: int) -> bytes: ...

class _Sink:
    def __init__(self, name: object, write: object) -> None: ...

class _Checkpoint:
    def __init__(self, source: object | None, **options) -> None: ...

    def tensors(self) -> list[Any]: ...

    def metadata(self) -> dict[str, str]: ...

    def metadata_types(self) -> dict[str, str]: ...

    def left_out(self) -> list[tuple[str, str]]: ...

    def has_metadata(self) -> bool: ...

    def stamp(self) -> str: ...

    def ties(self) -> tuple[int, ...]: ...

    def rearrange(self, sources: dict) -> _Checkpoint: ...

    def read_boxes(self, requests: Iterable) -> None: ...

    def read_small_part(self, tensor: int, index: object | None, make: object) -> object: ...

    def read(self, name: object, device: object | None, dtype: object | None, slice: object | None, rows: object | None, stream: object | None) -> Array: ...

    def read_into(self, arg0: Iterable, /, **kwargs) -> None: ...

    def read_async(self, arg0: Iterable, /, **kwargs) -> _Job: ...

    def save(self, arg0: object, /, **kwargs) -> list[str]: ...

    def load(self, **kwargs) -> dict[str, Any]: ...

    def load_into(self, arg0: object, /, **kwargs) -> None: ...

    def items(self, **kwargs) -> _Items: ...

    def packed_sizes(self) -> dict[str, int]: ...

    def loader(self, arg0: Sequence[int], arg1: list, arg2: object, /, **kwargs) -> _Loader: ...

    def plan_dtypes(self, dtype: object | None, keep: object) -> list[str]: ...

    def map(self, dtypes: list) -> dict[int, Array]: ...

    def require_room(self, tensors: Sequence[int], dtypes: list, device: object) -> None: ...

    def read_share(self, parts: list, dtypes: list, device: object, stream: object | None) -> bytes: ...

    def check(self, tensors: Sequence[int]) -> None: ...

    def check_losses(self, dtypes: list, reads: list, on_overflow: object | None) -> None: ...

class _Source:
    def __init__(self, array: object | None) -> None: ...

class _Items:
    def next(self) -> tuple[Any, ...] | None: ...

class _Loader:
    def load(self) -> None: ...

    def take(self, arg: int, /) -> None: ...

def _load_async(arg0: object, /, **kwargs) -> _Job: ...

def _open_storages(source: object, dtype: object | None, keep: object, remote: object | None) -> tuple[Any, ...]: ...

def _save(arg0: object, arg1: dict, /, **kwargs) -> list[str]: ...

def _save_file(arg0: object, arg1: dict, /, **kwargs) -> None: ...

def _save_file_async(arg0: object, arg1: dict, /, **kwargs) -> _Job: ...

def _save_async(arg0: object, arg1: dict, /, **kwargs) -> _Job: ...

class Packed:
    """
    A quantised weight in memory, as small as it was stored.

    A load with `dequantize="on_use"` gives these, and `tonnage.dequantize` gives their numbers.
    """

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its numbers."""

    @property
    def dtype(self) -> str:
        """The dtype that `dequantize=True` would have given it."""

    @property
    def encoding(self) -> str:
        """Such as "q4_k", "fp8", "int4", "mxfp4" or "nf4"."""

    @property
    def nbytes(self) -> int:
        """The bytes of its codes, scales and zero points."""

    @property
    def _block_bytes(self) -> int: ...

    @property
    def device(self) -> str: ...

    def to(self, device: object, *, stream: object | None = None) -> Packed:
        """The same weight on another device, still packed."""

    def __array__(self, *args: Any, **kwargs: Any) -> None: ...

    def __repr__(self) -> str: ...

def _compress(arrays: Iterable, device: object, scratch_bytes: int) -> list[Packed | None]:
    """
    Encodes bfloat16 arrays losslessly on `device`. None stands for one that stays plain.
    """

def dequantize(array: Packed | Array, device: object = None, dtype: object = None, out: Any = None, rows: object = None, *, stream: object = None) -> Any:
    """
    The numbers of a Packed, or of an Array in one of GGUF's encodings, as an Array.

    They have the bits that `dequantize=True` gives. The defaults are the weight's own device, and a
    Packed's own dtype or else float32. Only the stored bytes cross a link.

    `out`, an array of any library, takes the numbers and is returned. `rows` picks indices on the first
    axis, as `gather` takes them, and only those are decoded.
    """

class _Residency:
    def __init__(self, weights: Iterable, device: object, budget: object | None, pin_share: float) -> None: ...

    def acquire(self, weight: int, stream: int, watches: bool) -> Array: ...

    def release(self, weight: int, stream: int) -> None: ...

    def decode(self, weight: int, dst: object, size: int, stream: int, rows: object | None, count: int) -> None: ...

    def decode_row(self, weight: int, dst: object, size: int, stream: int, row: int) -> None: ...

    def expect(self, chosen: Sequence[int], stream: int) -> None: ...

    def stack(self, weights: Sequence[int], dst: object, size: int, stream: int) -> None: ...

    def packed(self, weight: int, pins: bool) -> Packed: ...

    def was_written(self, weight: int) -> bool: ...

    def discard(self, weight: int) -> None: ...

    def usage(self) -> tuple[int, ...]: ...

def _cut_stack(stack: Packed) -> list[Packed]: ...

def _is_worth_compressing(bytes: int, budget: int, least_budget: int) -> bool: ...

def _save_archives(arg0: object, arg1: list, /, **kwargs) -> list[int]: ...

def _save_archives_async(arg0: object, arg1: list, /, **kwargs) -> _Job: ...

def _open_with_index(path: StrOrBytesPath, index: bytes, remote: object | None) -> _Checkpoint: ...

def _check_archive_path(path: StrOrBytesPath, remote: object | None) -> None: ...

def _save_rank_file(arg0: object, arg1: list, /, **kwargs) -> list[int]: ...

def _commit_rank_files(path: StrOrBytesPath, metadata: bytes, remote: object | None) -> None: ...

def _is_url(arg: object, /) -> bool: ...

def _shown(arg: object, /) -> str: ...

def _open_file(url: object, remote: object | None) -> _File: ...

def _list_folder(url: object, remote: object | None) -> list[str]: ...

class Region:
    """
    GPU memory that can be given back for a while, and returns at the same addresses.

    Within `with region:`, the thread's new arrays on that GPU lie in it. While it sleeps, Tonnage's
    calls refuse them with a RuntimeError, or a resize or a share with a BufferError. Other code
    must not touch them.
    """

    def __init__(self, device: object | None = 'cuda') -> None: ...

    def __enter__(self) -> Region: ...

    def __exit__(self, *args) -> None: ...

    @property
    def device(self) -> str:
        """Such as "cuda:0"."""

    @property
    def is_asleep(self) -> bool:
        """Whether it has slept, and not been woken since."""

    def memory_usage(self) -> tonnage._memory.MemoryUsage:
        """
        Its figures, which `tonnage.memory_usage` leaves out. Asleep, it reserves nothing.
        """

    def sleep(self, keep: bool = True) -> None:
        """
        Waits for the GPU's work, and releases the region's memory.

        With `keep`, the contents go to the host. Without, they are arbitrary after `wake`. After an
        OutOfMemoryError nothing has changed, and the call can be tried again.
        """

    def wake(self) -> None:
        """
        Brings the memory back, and frees the host's copy.

        After an OutOfMemoryError nothing has changed, and the call can be tried again.
        """

    def __repr__(self) -> str: ...

def device_count() -> int:
    """
    The number of GPUs that can be used: 0 without a driver, or in a build without CUDA.
    """

def _pool_usage(device: object, /) -> tonnage._memory.MemoryUsage: ...

def set_memory_limit(device: object, nbytes: SupportsIndex | None) -> None:
    """
    Sets the most that a device's pool may hold, in use or not. None removes the limit.

    A limit below what it holds only stops it from taking more: `trim` gives memory back.
    """

def trim(device: object) -> None:
    """
    Gives the unused memory of a device's pool and regions back. It may wait for queued work.
    """

def _choose_stream_for_regions(device: int, stream: object | None) -> None: ...

def _use_huge_pages(arg: Iterable, /) -> None: ...

def _count_freed_bytes(arg: int, /) -> None: ...

def _spare_host_bytes() -> int: ...

def _open_to_tenants_gpus(arg: object, /) -> None: ...

def _shared_range(arg: Storage, /) -> tuple[Any, ...]: ...

def _open_shared(arg0: int, arg1: int, arg2: object, arg3: int, arg4: int, arg5: int, arg6: int, arg7: object, /) -> Storage: ...

__version__: str

