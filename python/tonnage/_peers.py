"""What Tonnage knows of other libraries' dtypes, devices, streams and arrays.

Only `to_numpy` imports any. If a program has one of their objects, it has loaded the library.
"""

import contextlib
import importlib
import operator
import sys
from typing import Any, NamedTuple

_LEGACY_STREAM = 1
_ON_A_GPU = (2, 13)  # DLPack's types for CUDA's device memory and its managed memory.
_PYTHON_TYPES = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_ML_DTYPES = {"bfloat16": "uint16", "float8_e4m3fn": "uint8", "float8_e5m2": "uint8"}
_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}
_ARRAY_PROTOCOLS = ("__dlpack__", "__cuda_array_interface__", "__array__")
# Their libraries rely on the values never changing, whatever their exports say.
_IMMUTABLE = (("jax", "Array"), ("tensorflow", "Tensor"), ("pyarrow", "Array"))
_BIG_ENDIAN = "this is big-endian; convert it first, as with x.astype(x.dtype.newbyteorder('<'))"


def _is(x: object, library: str, kind: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(library), kind, ()))


def dtype_name(dtype: Any) -> str:
    if _is(dtype, "torch", "dtype"):
        return str(dtype).removeprefix("torch.")
    if isinstance(dtype, type):
        if dtype in _PYTHON_TYPES:
            return _PYTHON_TYPES[dtype]
        if "numpy" in sys.modules:  # Its scalar types, and those of JAX and ml_dtypes.
            dtype = sys.modules["numpy"].dtype(dtype)
    if _is(dtype, "numpy", "dtype") and dtype.kind != "O":
        if not dtype.isnative:
            raise ValueError(_BIG_ENDIAN)
        return str(dtype.name)
    raise TypeError(
        f"a dtype is a name such as \"float32\", or NumPy's or PyTorch's, not {dtype!r}"
    )


class DType(str):
    """A dtype's name, which also equals NumPy's and PyTorch's dtype of that name."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        try:
            return str(self) == (str(other) if isinstance(other, str) else dtype_name(other))
        except (TypeError, ValueError):
            return False

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __reduce__(self) -> tuple[type, tuple[str]]:
        return str, (str(self),)


def device_name(device: Any) -> str:
    if _is(device, "torch", "device"):
        return "cpu" if device.type == "cpu" else str(device)
    if _is(device, "cupy.cuda", "Device"):
        return f"cuda:{device.id}"
    if hasattr(device, "__index__") and not isinstance(device, bool):
        return f"cuda:{operator.index(device)}"
    hint = "; give a dtype as dtype=" if type(device).__name__ in ("dtype", "type") else ""
    raise TypeError(f'a device is a name such as "cuda:0", or an index, not {device!r}{hint}')


def _lasting_torch(stream: Any) -> object:
    """PyTorch never destroys its own streams. An external one has its handle for an id."""
    return True if stream.stream_id != stream.cuda_stream else None


def _lasting_cupy(stream: Any) -> object:
    return stream if _is(stream, "cupy.cuda", "Stream") else None


def describe_stream(stream: Any) -> tuple[int, int | None, object]:
    """Its handle, its GPU if it says, and what keeps it alive: True for ever, None for nothing."""
    if _is(stream, "torch", "Stream") and stream.device.type == "cuda":
        cuda = sys.modules["torch"].cuda
        if not isinstance(stream, cuda.Stream):
            names = ("stream_id", "device_index", "device_type")
            stream = cuda.Stream(**{name: getattr(stream, name) for name in names})
        return stream.cuda_stream, stream.device_index, _lasting_torch(stream)
    if _is(stream, "cupy.cuda", "Stream") or _is(stream, "cupy.cuda", "ExternalStream"):
        device = stream.device_id
        return stream.ptr, device if device >= 0 else None, _lasting_cupy(stream)
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1], None, None
    if hasattr(stream, "__index__") and not isinstance(stream, bool):
        return operator.index(stream), None, None
    raise TypeError(f"a stream is Tonnage's, PyTorch's, CuPy's or an integer, not {stream!r}")


def stream_owner(handle: int, device: int) -> object:
    """An object that keeps a bare handle's stream alive, if it is a library's current stream."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if cupy:
        stream = cupy.cuda.get_current_stream(device)
        if stream.ptr == handle and _lasting_cupy(stream):
            return stream
    if torch and torch.cuda.is_initialized():
        stream = torch.cuda.current_stream(device)
        if stream.cuda_stream == handle:
            return _lasting_torch(stream)
    return None


class Pointer(NamedTuple):
    """An array in memory that CUDA knows."""

    address: int
    is_read_only: bool
    shape: tuple[int, ...]
    strides: tuple[int, ...] | None


Described = tuple[object, str | None, int | None, bool | None]
"""A DLPack capsule, a Pointer or a buffer; its dtype; its stream; and whether it may be written.

The second and the last are None where the first says them.
"""


def _is_torch_storage(x: object) -> bool:
    return _is(x, "torch", "TypedStorage") or _is(x, "torch", "UntypedStorage")


def _tensor_over(torch: Any, storage: Any) -> Any:
    is_typed = isinstance(storage, torch.TypedStorage)
    untyped = storage._untyped_storage if is_typed else storage  # `untyped()` would warn.
    dtype = storage.dtype if is_typed else torch.uint8
    tensor = torch.empty(0, dtype=dtype, device=untyped.device)
    _refuse_torch(torch, tensor)
    return tensor.set_(untyped)


def _refuse_torch(torch: Any, x: Any) -> None:
    if x.layout != torch.strided or x.is_nested or x.is_quantized:
        raise ValueError("this tensor is sparse, nested or quantised; make it a plain one first")
    if not x.is_cuda and not x.is_cpu:
        raise ValueError(f"this tensor is on {x.device}, which is neither the host nor a CUDA GPU")
    if x.numel() and not x.untyped_storage().nbytes():
        raise ValueError("this tensor's memory has been freed: its storage was resized to 0")


def _describe_torch(torch: Any, x: Any, is_written: bool, is_shared: bool) -> Described:
    if type(x).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        if hasattr(x, "_refuse_copy"):  # An offloaded weight knows the way out.
            x._refuse_copy()
        raise TypeError(f"a {type(x).__name__} only stands for its values; give a plain tensor")
    if x.is_conj() or x.is_neg():  # Its memory doesn't hold its values.
        if is_written or is_shared:
            raise ValueError("this tensor is a lazy view; call resolve_conj() and resolve_neg()")
        x = x.resolve_conj().resolve_neg()
    # PyTorch 2.8 exports no fp8, so it travels as bytes.
    dtype = dtype_name(x.dtype) if x.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) else None
    try:
        # A tensor of our own holds the memory even if the caller's is given other memory.
        capsule = torch.utils.dlpack.to_dlpack(
            x.detach().view(torch.uint8) if dtype else x.detach()
        )
    except (BufferError, RuntimeError):
        _refuse_torch(torch, x)
        raise
    if x.storage_offset():
        _refuse_torch(torch, x)
    if is_written and x.grad_fn is not None and torch.is_grad_enabled():
        raise ValueError("autograd can't follow a write to this tensor; use torch.no_grad()")
    if x.is_cuda:
        return capsule, dtype, torch._C._cuda_getCurrentRawStream(x.get_device()), True
    if torch.cuda.is_initialized() and x.is_pinned():
        return capsule, dtype, torch.cuda.current_stream().cuda_stream, True
    return capsule, dtype, None, True


def _is_plain_numpy(dtype: Any) -> bool:
    return dtype.char in "?bBhHiIlLqQefdFD" and dtype.isbuiltin != 2


def _describe_numpy(x: Any) -> Described:
    if _is(x, "numpy.ma", "MaskedArray"):
        raise ValueError("this array has a mask; give x.filled(value) or x.data")
    if x.dtype.name in _ML_DTYPES:  # These have no format in a buffer.
        return x.view(_ML_DTYPES[x.dtype.name]), dtype_name(x.dtype), None, None
    if not _is_plain_numpy(x.dtype):
        raise TypeError(f"{x.dtype} is none of Tonnage's dtypes; view it as one")
    return x, None, None, None


def _describe_cuda_interface(interface: dict[str, Any]) -> Described:
    if interface.get("mask") is not None:
        raise ValueError("this array has a mask; fill in its masked elements first")
    order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
    if kind not in _KINDS:
        raise TypeError(f"type {interface['typestr']!r} is none of Tonnage's dtypes")
    if order == ">" and size != "1":
        raise ValueError(_BIG_ENDIAN)
    address, is_read_only = interface["data"]
    pointer = Pointer(
        address or 0, bool(is_read_only), interface["shape"], interface.get("strides")
    )
    dtype = "bool" if kind == "b" else f"{_KINDS[kind]}{8 * int(size)}"
    return pointer, dtype, interface.get("stream"), None


def _describe_dlpack(x: Any, in_place: bool) -> Described:
    stream = _LEGACY_STREAM if x.__dlpack_device__()[0] in _ON_A_GPU else None
    copy = {"copy": False} if in_place else {}
    try:
        capsule = x.__dlpack__(stream=stream, max_version=(1, 1), **copy)
    except TypeError:  # It speaks only the old protocol.
        capsule = x.__dlpack__(stream=stream)
    return capsule, None, stream, False if any(_is(x, *kind) for kind in _IMMUTABLE) else None


def says_writable(x: Any) -> bool:
    """Whether its buffer or its CUDA array interface allows writes."""
    refusals = (AttributeError, BufferError, RuntimeError, TypeError, ValueError)
    with contextlib.suppress(*refusals), memoryview(x) as view:
        return not view.readonly
    with contextlib.suppress(*refusals):
        return not x.__cuda_array_interface__["data"][1]
    return False


def count_writes(arrays: list[object]) -> None:
    """Tells autograd that a call has written to those of these arrays that are tensors."""
    if torch := sys.modules.get("torch"):
        torch.autograd.graph.increment_version([x for x in arrays if isinstance(x, torch.Tensor)])


def name_of_scalars(kind: type) -> str | None:
    """The dtype of NumPy's arrays of that scalar type, if Tonnage has it."""
    dtype = sys.modules["numpy"].dtype(kind)
    return dtype.name if _is_plain_numpy(dtype) or dtype.name in _ML_DTYPES else None


def torch_parts() -> tuple[object, ...] | None:
    """What the extension needs to borrow PyTorch's memory without running Python code."""
    if not (torch := sys.modules.get("torch")):
        return None
    classes = torch.Tensor, torch.nn.Parameter, torch.UntypedStorage
    exchange = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)  # From PyTorch 2.10 on.
    current_stream = getattr(torch._C, "_cuda_getCurrentRawStream", None)  # -1: the current GPU.
    return *classes, exchange, torch.cuda.is_initialized, current_stream


def is_array(x: object) -> bool:
    """Whether `describe_array` takes an object that has no buffer."""
    return any(hasattr(x, name) for name in _ARRAY_PROTOCOLS) or _is_torch_storage(x)


def describe_array(x: Any, is_written: bool, is_shared: bool) -> Described:
    if (torch := sys.modules.get("torch")) and isinstance(x, torch.Tensor):
        return _describe_torch(torch, x, is_written, is_shared)
    if _is(x, "cupy", "ndarray"):
        stream = sys.modules["cupy"].cuda.get_current_stream(x.data.device_id).ptr
        return Pointer(x.data.ptr, False, x.shape, x.strides), dtype_name(x.dtype), stream, None
    if _is(x, "numpy", "ndarray") or _is(x, "numpy", "generic"):
        return _describe_numpy(x)
    if torch and _is_torch_storage(x):
        return _describe_torch(torch, _tensor_over(torch, x), is_written, is_shared)
    if hasattr(x, "__dlpack__"):
        return _describe_dlpack(x, is_written or is_shared)
    if (interface := getattr(x, "__cuda_array_interface__", None)) is not None:
        return _describe_cuda_interface(interface)
    if type(x).__name__ == "PyCapsule":
        return x, None, None, None
    with contextlib.suppress(TypeError):
        return memoryview(x), None, None, None
    if hasattr(x, "__array__"):  # It may give a copy, to which a write would be lost.
        return (*_describe_numpy(x.__array__())[:3], False)
    raise TypeError(
        f"{type(x).__name__} is no array: it has neither DLPack, a buffer nor the CUDA array "
        "interface; Storage(values) takes numbers"
    )


def to_numpy(x: Any, dtype: object, copy: bool | None) -> Any:
    if x.is_cuda:
        raise TypeError("NumPy can't reach GPU memory; copy it to the host with .cpu()")
    numpy = importlib.import_module("numpy")
    if x.dtype in _ML_DTYPES:
        importlib.import_module("ml_dtypes")  # It teaches NumPy the name.
    storage = getattr(x, "storage", x)
    flat = numpy.frombuffer(storage.view("uint8"), x.dtype)
    if storage is not x:
        flat = numpy.ndarray(x.shape, flat.dtype, flat, strides=x.strides)
    if copy is False and dtype is not None and flat.dtype != dtype:
        raise ValueError(f"{x.dtype} can't become {dtype} without a copy")
    return flat.astype(flat.dtype if dtype is None else dtype, copy=bool(copy))
