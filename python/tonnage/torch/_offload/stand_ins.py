"""Tensors that stand in for streamed and packed weights.

A stand-in has its weight's shape, dtype and device, and no memory. An operation on it gets the real
tensor for that one operation.

Where autograd would save the weight for a backward pass, it saves the stand-in, and the backward
pass fetches or decodes the weight again. For that, the operation goes through PyTorch's dispatcher,
which calls `__torch_dispatch__` below autograd. There a view or a cast of a stand-in is another
stand-in. Other operations take the quicker way through `__torch_function__`.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
from torch.utils._python_dispatch import _disable_current_modes

from .._ties import same_bits
from . import routing
from .gradients import without_backward
from .supply import Lendable, Supply, outside_inference_mode, without_autocast_cache

aten = torch.ops.aten
# Within this, a stand-in's shape and the like are read as any tensor's, with no call into Python.
as_plain_tensors = torch._C.DisableTorchFunctionSubclass

# What a stand-in does, by the name of the function or the property.
_PROPERTIES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag"}
_WITHOUT_VALUES = {
    *("size", "stride", "dim", "ndimension", "numel", "nelement", "element_size", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference"),
    *("is_signed", "storage_offset", "get_device", "requires_grad_", "__hash__", "__dir__"),
    *("_has_compatible_shallow_copy_type", "_is_view", "register_hook"),
}
_NEEDING_AN_ADDRESS = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage"),
    *("share_memory_", "__cuda_array_interface__"),
}
_CASTS = "to", "type_as", "float", "double", "half", "bfloat16"
_NEEDING_NOT_ALL_VALUES = {
    *("T", "mT", "t", "transpose", "permute", "view", "reshape", "flatten", "unflatten", "expand"),
    *("squeeze", "unsqueeze", "select", "narrow", "chunk", "split", "unbind", "__getitem__"),
    *("embedding", *_CASTS),
}


_FETCHING_A_PART = {"embedding", "grouped_mm", *routing.GROUPED}


class StandIn(torch.Tensor):
    """A weight, a cast of it, or a view of either."""

    _supply: Supply
    _number: int
    _weight: Lendable
    _casts: tuple[torch.dtype, ...]
    """The dtypes that the weight goes through, in turn."""
    _is_whole: bool
    """Whether it has the weight's own shape and strides."""
    _anchor: torch.Tensor | None
    """What a compiled graph knows the weight by, if it can take it."""
    _is_of_parameter = False
    """Set for a view of a parameter, as against a view of its `data`."""

    @classmethod
    def of(
        cls,
        supply: Supply,
        number: int,
        casts: tuple[torch.dtype, ...] = (),
        view: tuple[Any, Any, Any] | None = None,
        anchor: torch.Tensor | None = None,
    ) -> Any:
        """`view` is a shape, strides and an offset."""
        weight = supply.weights[number]
        whole = weight.shape, weight.strides, 0
        shape, strides, offset = view or whole
        dtype = casts[-1] if casts else weight.dtype
        with outside_inference_mode():
            made = torch.Tensor._make_wrapper_subclass(
                cls, shape, strides, offset, dtype=dtype, device=supply.device
            )
        vars(made).update(
            _supply=supply,
            _number=number,
            _weight=weight,
            _casts=casts,
            _is_whole=view is None or view == whole,
            _anchor=anchor,
        )
        return made

    def _viewed_as(self, other: torch.Tensor) -> Any:
        return self._viewed(other.shape, other.stride(), other.storage_offset())

    def _viewed(self, *view: Any) -> Any:
        made = self.of(self._supply, self._number, self._casts, view, self._anchor)
        made._is_of_parameter = self._follows_parameter()
        return made

    def _detached(self) -> Any:
        made = self._viewed_as(self)
        made._is_of_parameter = False
        return made

    def _follows_parameter(self) -> bool:
        return self._is_of_parameter or "_is_param" in vars(self)

    def _seems_trainable(self) -> bool:
        return self._weight.seems_trainable and self._follows_parameter()

    def _cast(self, values: torch.Tensor) -> torch.Tensor:
        for dtype in self._casts:
            values = values.to(dtype)
        return values

    def _values_in(self, values: torch.Tensor, first: int = 0) -> torch.Tensor:
        """Its values, given those of the weight from the element `first` on."""
        if self._is_whole and not first and values.shape == self.shape:
            return self._cast(values)
        return self._cast(values).as_strided(
            self.shape, self.stride(), self.storage_offset() - first
        )

    def _decoded(self) -> torch.Tensor:
        """Its values in new memory. Of a stack, it takes one matrix if that will do."""
        weight = self._weight
        if len(weight.shape) > 2 and weight.is_contiguous and not self._is_whole and self.numel():
            step, first = weight.size // weight.shape[0], self.storage_offset()
            last = first + sum((n - 1) * x for n, x in zip(self.shape, self.stride(), strict=True))
            if (row := first // step) == last // step:
                return self._values_in(self._supply.decoded_row(self._number, row), row * step)
        return self._values_in(self._supply.decoded(self._number))

    def _refuse(self, what: str) -> NoReturn:
        self._weight.refuse(what)

    def __repr__(self, **_: object) -> str:
        kind = "packed" if self._weight.is_packed else "offloaded"
        return f"<{kind} {self._weight.name!r}: {tuple(self.shape)}, {self.dtype}, {self.device}>"

    def _refuse_copy(self, *_: object) -> NoReturn:
        self._refuse("can't be saved or copied")

    __reduce_ex__ = _refuse_copy

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        """A part of the model gets an ordinary tensor. The whole wouldn't fit."""
        if id(self._supply.model()) in memo:
            self._refuse_copy()
        with torch.no_grad():
            values = self.clone()
        is_parameter = "_is_param" in vars(self)
        return torch.nn.Parameter(values, self.requires_grad) if is_parameter else values

    def _set_data(self, other: Any) -> None:
        """As `model.to` sets it. It may become only a cast of itself."""
        if other is self:
            return
        if type(other) is torch.Tensor and self._is_whole and other.is_floating_point():
            is_alike = (other.shape, other.device) == (self.shape, self.device)
            casts = self._casts if other.dtype == self.dtype else (*self._casts, other.dtype)
            cast = self.of(self._supply, self._number, casts, anchor=self._anchor)
            other = (
                cast
                if is_alike and same_bits(other, _dispatch(aten.clone.default, [cast], {}))
                else other
            )
        if not (isinstance(other, StandIn) and other._weight is self._weight and other._is_whole):
            self._refuse("can't be moved, converted or replaced")
        self.data, self._casts, self._is_whole = other, other._casts, True

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A graph would keep one copy of each weight.
            return torch.compiler.disable(call_function)(func, args, kwargs or {})
        return call_function(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with as_plain_tensors():
            return _dispatch(func, args, kwargs or {})


def _can_skip_dispatcher() -> bool:
    return not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())


def _is_quick_linear(x: object, weight: object, bias: object = None) -> bool:
    return (
        isinstance(weight, StandIn)
        and weight._weight.is_packed
        and weight._is_whole
        and not weight._weight.is_stack
        and not (weight._casts or isinstance(x, StandIn) or isinstance(bias, StandIn))
        and _can_skip_dispatcher()
    )


def call_function(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one of PyTorch's functions that has stand-ins among its arguments."""
    if func is torch.nn.functional.linear and not kwargs and _is_quick_linear(*args):
        x, weight, *bias = args  # By far the commonest use, so it has as little Python as can be.
        if weight._weight.expert_layer is not None and not x.numel():  # No token chose it.
            return x.new_empty((*x.shape[:-1], weight._weight.shape[0]))
        return func(x, weight._supply.decoded(weight._number, weight._seems_trainable()), *bias)
    name = access = getattr(func, "__name__", "")
    is_property = access in ("__get__", "__set__", "__delete__")
    if is_property:
        name = getattr(func.__self__, "fget", func.__self__).__name__
    with as_plain_tensors():
        if args and isinstance(first := args[0], StandIn):
            if name in _NEEDING_AN_ADDRESS:
                first._refuse("can't be saved, or give a kernel an address except by contiguous(),")
            if (name, access) == ("data", "__set__"):
                return first._set_data(args[1])
            if name in ("data", "detach"):  # So `state_dict` fetches nothing.
                return first._detached()
            sets_flag = name == "requires_grad_" or (name, access) == ("requires_grad", "__set__")
            if sets_flag and "_is_param" in vars(first):
                first._weight.seems_trainable = bool((*args, *kwargs.values(), True)[1])
        if name in _WITHOUT_VALUES or (is_property and name not in _PROPERTIES_WITH_VALUES):
            return func(*args, **kwargs)
        if name == "_grouped_mm" and len(args) == 2 and _can_skip_dispatcher():
            rest = [kwargs.get(key) for key in ("offs", "bias", "out_dtype")]
            if _is_routed(*args, *rest):
                return routing.grouped(func, *args, *rest)
        tensors = list(_tensors_in((args, kwargs)))
        stand_ins = {id(x): x for x in tensors if isinstance(x, StandIn)}
        has_graph, weights = torch.is_grad_enabled(), [x._weight for x in stand_ins.values()]
        is_partial = (name in _NEEDING_NOT_ALL_VALUES and all(x.is_made_anew for x in weights)) or (
            name in _FETCHING_A_PART and any(x.is_stack or x.is_table for x in weights)
        )
        for x in stand_ins.values() if has_graph else ():
            if x.requires_grad:
                is_partial &= (
                    name not in _CASTS
                )  # A view goes on requiring one, and a cast doesn't.
                with torch.no_grad():
                    result = (
                        func(*args, **kwargs) if is_partial else _run(func, args, kwargs, stand_ins)
                    )
                return without_backward(result, x._weight.name)
        is_saved = name in _NEEDING_NOT_ALL_VALUES or any(x.requires_grad for x in tensors)
        if is_partial or (has_graph and is_saved):
            return func(*args, **kwargs)
        return _run(func, args, kwargs, stand_ins)


def _run(func: Any, args: Any, kwargs: dict[str, Any], stand_ins: dict[int, StandIn]) -> Any:
    """Calls a function with real tensors in the place of the stand-ins among its arguments."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(without_autocast_cache())
        real = {}
        for key, x in stand_ins.items():
            with outside_inference_mode():
                real[key] = _values_of(x, stack, is_watched=True).detach()
            # PyTorch's choice of kernels depends on it.
            real[key].requires_grad_(
                x._seems_trainable() if x._weight.is_packed else x.requires_grad
            )
        versions = {key: x._version for key, x in real.items()}
        with torch.no_grad():
            args, kwargs = _with_tensors((args, kwargs), lambda x: real.get(id(x), x))
            result = func(*args, **kwargs)
        for key, x in stand_ins.items():
            if real[key]._version != versions[key] and (x._weight.is_made_anew or x._casts):
                x._refuse("can't be written to")
            result = _as_result(getattr(func, "__name__", ""), result, x, real[key])
        del args, kwargs  # The weights may leave only once nothing refers to them.
        real.clear()
    return result


def _as_result(name: str, result: Any, stand_in: StandIn, real: torch.Tensor) -> Any:
    """Gives out nothing through which a write to a decoded weight could be lost."""
    if name == "contiguous":  # It precedes a kernel.
        return result.detach() if stand_in._weight.is_made_anew else result
    if result is real:  # As a `to` that has nothing to do gives it.
        return stand_in
    if not stand_in._weight.is_made_anew:
        return result
    if name in ("numpy", "__array__"):
        result.flags.writeable = False
    shift = stand_in.storage_offset() - real.storage_offset()

    def change(x: torch.Tensor) -> Any:
        if (
            type(x) is not torch.Tensor
            or x.dtype != real.dtype
            or not torch._C._is_alias_of(x, real)
        ):
            return x
        return stand_in._viewed(x.shape, x.stride(), x.storage_offset() + shift)

    return _with_tensors(result, change)


def _values_of(x: StandIn, stack: contextlib.ExitStack, is_watched: bool) -> torch.Tensor:
    if x._weight.is_made_anew:
        return x._decoded()
    return x._values_in(stack.enter_context(x._supply.lending([x._number], is_watched))[x._number])


def _dispatch(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs an operator below autograd."""
    is_first = args and isinstance(args[0], StandIn)
    if is_first and (result := _without_all_values(func, args[0], args[1:], kwargs)) is not None:
        return result
    if func._opname in routing.GROUPED and _is_routed(*args):
        return routing.grouped(functools.partial(func, **kwargs), *args)
    if func._schema.is_mutable:
        for at, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                for x in _tensors_in(args[at] if at < len(args) else kwargs.get(parameter.name)):
                    if isinstance(x, StandIn):
                        x._refuse("can't be written to")
    with contextlib.ExitStack() as stack:

        def real(x: torch.Tensor) -> torch.Tensor:
            return _values_of(x, stack, is_watched=False) if isinstance(x, StandIn) else x

        return func(*_with_tensors(args, real), **_with_tensors(kwargs, real))


def _is_routed(rows: Any, x: Any, ends: Any = None, bias: Any = None, *_: object) -> bool:
    """Whether a grouped product takes each expert of a stack, or the same view of each."""
    if not isinstance(x, StandIn) or isinstance(rows, StandIn) or ends is None or bias is not None:
        return False
    weight = x._weight
    step = weight.size // weight.shape[0]
    last = x.storage_offset() + sum(
        (n - 1) * y for n, y in zip(x.shape[1:], x.stride()[1:], strict=True)
    )
    is_by_experts = x.ndim == 3 and (len(x), x.stride(0)) == (weight.shape[0], step) and last < step
    return weight.is_stack and rows.ndim == 2 and is_by_experts


def _without_all_values(func: Any, x: StandIn, rest: Any, kwargs: dict[str, Any]) -> Any:
    """The result of a view, a cast or a look-up. None for any other operator."""
    weight = x._weight
    if func is aten.t.default:
        return x._viewed(x.shape[::-1], x.stride()[::-1], x.storage_offset())
    if func is aten.transpose.int and x.ndim and all(-x.ndim <= at < x.ndim for at in rest):
        shape, strides, (a, b) = list(x.shape), list(x.stride()), rest
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
        return x._viewed(tuple(shape), tuple(strides), x.storage_offset())
    if func is aten.set_.source_Tensor and rest[0] is x:  # As a parametrisation begins.
        return x
    if func is aten.detach.default:
        return x._detached()
    has_rows = (weight.is_packed or weight.is_table) and weight.is_contiguous and x._is_whole
    if func is aten.embedding.default and has_rows and len(weight.shape) == 2:
        return x._cast(x._supply.looked_up(x._number, rest[0]))
    if func is aten.index.Tensor and weight.is_stack and x._is_whole:
        indices, *others = rest[0]
        if not others and indices.dtype in (torch.int64, torch.int32):
            return routing.indexed(x, indices)
    if not (func.is_view or func is aten._to_copy.default):
        return None
    if isinstance(kwargs.get("device"), torch.device) and kwargs["device"] != x.device:
        return None
    if any(isinstance(each, torch.Tensor | torch.device | torch.SymInt) for each in _flat(rest)):
        return None
    # PyTorch works out the shapes and strides, on a tensor that has no memory either.
    with _disable_current_modes():
        whole = torch.empty_strided(weight.shape, weight.strides, dtype=x.dtype, device="meta")
        own = whole.as_strided(x.shape, x.stride(), x.storage_offset())
        result = func(
            own, *rest, **{**kwargs, "device": own.device} if "device" in kwargs else kwargs
        )
        views = list(_tensors_in(result))
        are_views = all(
            each.dtype == x.dtype and torch._C._is_alias_of(each, own) for each in views
        )
    if are_views:
        return _with_tensors(result, x._viewed_as)
    is_cast = "to" in func._opname.split("_") and result.dtype != x.dtype
    is_all = x.numel() == weight.size and result.stride() == x.stride()
    if is_cast and is_all and result.is_floating_point():
        view = x.shape, x.stride(), x.storage_offset()
        return x.of(x._supply, x._number, (*x._casts, result.dtype), view, x._anchor)
    return None


def _flat(x: Any) -> Iterator[Any]:
    if isinstance(x, tuple | list | dict):
        for each in x.values() if isinstance(x, dict) else x:
            yield from _flat(each)
    else:
        yield x


def _tensors_in(x: Any) -> Iterator[torch.Tensor]:
    return (each for each in _flat(x) if isinstance(each, torch.Tensor))


def _with_tensors(x: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(x, torch.Tensor):
        return change(x)
    if type(x) in (tuple, list):
        return type(x)([_with_tensors(each, change) for each in x])
    return {key: _with_tensors(each, change) for key, each in x.items()} if type(x) is dict else x
