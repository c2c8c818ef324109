"""Gives an offloaded model its weights at the moment that it uses them.

Between uses, each parameter is a stand-in: a tensor with the weight's shape, dtype and device, and
no memory. A module's `forward` runs with real tensors in the place of its own stand-ins, so any
kernel can take them. An operation on a stand-in, as when a module reads its child's weight, gets
the real tensor for that one operation.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from .._containers import leaves, rebuilt
from .memory import DeviceMemory
from .schedule import Schedule, Step
from .weights import Holder, Weight

# What a stand-in does, by the name of the function or the property.
_PROPERTIES_WITH_VALUES = {"T", "mT", "H", "mH", "real", "imag"}
_WITHOUT_VALUES = {
    *("size", "stride", "dim", "ndimension", "numel", "nelement", "element_size", "__len__"),
    *("is_floating_point", "is_complex", "is_contiguous", "is_conj", "is_neg", "is_inference"),
    *("is_signed", "storage_offset", "get_device", "requires_grad_", "__hash__", "__dir__"),
    "_has_compatible_shallow_copy_type",
}
_NEEDING_AN_ADDRESS = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage"),
    *("share_memory_", "__cuda_array_interface__"),
}


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} while the model is offloaded; call undo() on offload's result first"
    )


class _NoBackward(torch.autograd.Function):
    """Starts a new graph, which holds no weight, and whose backward pass is an error."""

    @staticmethod
    def forward(context: Any, leaf: torch.Tensor, result: list[torch.Tensor]) -> torch.Tensor:
        return result[0].detach()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> None:
        _refuse("offload is for inference: a backward pass can't run")


def _without_backward(x: Any) -> Any:
    is_real = isinstance(x, torch.Tensor) and not isinstance(x, StandIn)
    if is_real and (x.is_floating_point() or x.is_complex()):
        return _NoBackward.apply(torch.empty(0, device=x.device, requires_grad=True), [x])
    return x


def _wants_gradients(inputs: Any) -> bool:
    return torch.is_grad_enabled() and any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in leaves(inputs)
    )


class Supply:
    """Lends out the weights of one model. Any thread may use it."""

    def __init__(
        self,
        weights: Sequence[Weight],
        calls: Sequence[Step],
        device: torch.device,
        budget: int,
    ) -> None:
        self.weights, self.device = weights, device
        self.first_read = len(calls)
        self._steps = [*calls, *(Step((number,), (number,)) for number in range(len(weights)))]
        self._memory = DeviceMemory(weights, device)
        sizes = [weight.size for weight in weights]
        self.schedule = Schedule(sizes, self._steps, len(calls), budget, self._memory)
        self._lock = threading.RLock()
        self.is_closed = False

    @contextlib.contextmanager
    def lending(self, step: int, is_watched: bool = True) -> Iterator[dict[int, torch.Tensor]]:
        """Gives the step's weights, by number. Take only aliases of them out of the block.

        `is_watched` must be set if the block may write to them without PyTorch's counting it.
        """
        if self.is_closed:
            raise RuntimeError("this weight was part of an offload that has been undone")
        if self.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            _refuse("a CUDA graph can't be captured")
        numbers = self._steps[step].weights
        lent: dict[int, torch.Tensor] = {}
        was_caching = torch.is_autocast_cache_enabled()
        try:
            torch.set_autocast_cache_enabled(False)  # It would keep a cast of every weight.
            with self._lock:
                self.schedule.enter(step)
                self._refuse_writes(numbers)
                self.schedule.prefetch()
                lent.update((number, self._take(number, is_watched)) for number in numbers)
            yield lent
        finally:
            torch.set_autocast_cache_enabled(was_caching)
            lent.clear()
            with self._lock:
                self.schedule.leave(step)
        with self._lock:
            self._refuse_writes(numbers)
            self.schedule.prefetch()

    def _take(self, number: int, is_watched: bool) -> torch.Tensor:
        try:
            return self._memory.take(number, is_watched)
        except Exception:
            self.schedule.forget(number)  # The next call tries again.
            raise

    def _refuse_writes(self, numbers: Sequence[int]) -> None:
        if written := [number for number in numbers if self._memory.was_written(number)]:
            for number in written:
                self.schedule.forget(number)
            _refuse(f"{self.weights[written[0]].name!r} can't be written to")

    def close(self) -> None:
        with self._lock:
            self.is_closed = True
            if written := self._memory.close():
                raise RuntimeError(
                    f"{self.weights[written[0]].name!r} was written to while the model was "
                    "offloaded, and has its old values again; write to it before offload, or after"
                )


class StandIn(torch.Tensor):
    """An offloaded weight."""

    _supply: Supply
    _number: int

    @staticmethod
    def of(supply: Supply, number: int, requires_grad: bool = False) -> "StandIn":
        like = supply.weights[number].empty(torch.device("meta"))
        with torch.inference_mode(False):
            made: StandIn = torch.Tensor._make_wrapper_subclass(
                StandIn,
                like.shape,
                strides=like.stride(),
                dtype=like.dtype,
                device=supply.device,
                requires_grad=requires_grad,
            )
        made._supply, made._number = supply, number
        return made

    @property
    def _name(self) -> str:
        return self._supply.weights[self._number].name

    def __repr__(self, **_: object) -> str:
        return f"<offloaded {self._name!r}: {tuple(self.shape)}, {self.dtype}, {self.device}>"

    def _refuse_copy(self, *_: object) -> NoReturn:
        _refuse(f"{self._name!r} can't be saved or copied")

    __reduce_ex__ = __deepcopy__ = _refuse_copy

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(cls.__torch_function__)(func, types, args, kwargs)
        name = access = getattr(func, "__name__", "")
        is_property = access in ("__get__", "__set__", "__delete__")
        if is_property:
            name = getattr(func.__self__, "fget", func.__self__).__name__
        first = args[0] if args else None
        if isinstance(first, StandIn):
            if name in _NEEDING_AN_ADDRESS:
                _refuse(f"{first._name!r} has no address outside its module's call")
            if (name, access) == ("data", "__set__"):
                if args[1] is not first:  # As `model.to` sets it, where there is nothing to do.
                    _refuse(f"{first._name!r} can't be moved, converted or replaced")
                return None
            if name in ("data", "detach"):  # So `state_dict` fetches nothing.
                return StandIn.of(first._supply, first._number)
        with torch._C.DisableTorchFunctionSubclass():
            if name in _WITHOUT_VALUES or (is_property and name not in _PROPERTIES_WITH_VALUES):
                return func(*args, **kwargs or {})
        return _run(func, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """For the operations that C++ code starts."""
        if torch.Tag.inplace_view in func.tags and isinstance(args[0], StandIn):  # Such as `set_`.
            _refuse(f"{args[0]._name!r} can't be moved, converted or replaced")
        with torch.no_grad():
            return _run(func, args, kwargs or {})


def _run(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Calls a function with real tensors in the place of the stand-ins among its arguments."""
    stand_ins = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, StandIn)}
    wants_gradients = _wants_gradients((args, kwargs))
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        real = {}
        for key, x in stand_ins.items():
            lending = x._supply.lending(x._supply.first_read + x._number)
            real[key] = stack.enter_context(lending)[x._number].detach()
            real[key].requires_grad_(x.requires_grad)  # PyTorch's choice of kernels depends on it.
        args, kwargs = tree_map_only(StandIn, lambda x: real[id(x)], (args, kwargs))
        result = func(*args, **kwargs)
        # A `to` that has nothing to do gives the tensor itself. `contiguous` precedes a kernel.
        if getattr(func, "__name__", "") != "contiguous":
            result = next((stand_ins[key] for key in real if real[key] is result), result)
        del args, kwargs  # The weights may leave only once nothing refers to them.
        real.clear()
    return rebuilt(result, _without_backward) if wants_gradients else result


class _Lent(torch.nn.Parameter):
    """A weight within its module's call. A write through its `data` counts like any other."""

    _stand_in: StandIn

    @property
    def data(self) -> torch.Tensor:
        return self.detach()

    @data.setter
    def data(self, other: torch.Tensor) -> None:
        if (other.dtype, other.device) != (self.dtype, self.device) or not self.is_set_to(other):
            _refuse("a weight's data can't be replaced")


class Forward:
    """Takes the place of a module's `forward`."""

    def __init__(
        self,
        module: torch.nn.Module,
        supply: Supply,
        step: int,
        places: Sequence[tuple[Holder, StandIn]],
    ) -> None:
        forward = module.forward
        functools.update_wrapper(self, forward, updated=())  # `generate` reads the signature.
        self._forward, self._supply, self._step, self._places = forward, supply, step, places
        # PyTorch's own modules count every write, unless a method of theirs has been replaced.
        code = type(module), forward, *filter(callable, vars(module).values())
        homes = (getattr(each, "__module__", None) or "" for each in code)
        self._is_watched = not all(home.startswith("torch.nn.modules.") for home in homes)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # A graph would keep one copy of each weight.
            return torch.compiler.disable(Forward.__call__)(self, *args, **kwargs)
        if self._supply.is_closed:  # Another library has wrapped it since, and still calls it.
            return self._forward(*args, **kwargs)
        if not torch.is_grad_enabled():
            return self._call(args, kwargs)
        wants_gradients = _wants_gradients((args, kwargs, [x for _, x in self._places]))
        with torch.no_grad():  # A graph would keep every weight on the device.
            result = self._call(args, kwargs)
        return rebuilt(result, _without_backward) if wants_gradients else result

    def _call(self, args: Any, kwargs: Any) -> Any:
        with self._supply.lending(self._step, self._is_watched) as lent:
            # A parameter that has been replaced, before the call or within it, is left alone.
            places = [(at, x) for at, x in self._places if at.table.get(at.key) is x]
            try:
                for at, x in places:
                    at.table[at.key] = as_parameter(lent[x._number], at.original, _Lent)
                    at.table[at.key]._stand_in = x
                return self._forward(*args, **kwargs)
            finally:
                for at, _ in places:  # The call may have tied or swapped them.
                    if hasattr(at.table.get(at.key), "_stand_in"):
                        at.table[at.key] = at.table[at.key]._stand_in

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        _refuse("a module can't be saved or copied")


def as_parameter(
    values: torch.Tensor, like: torch.Tensor, cls: Any = torch.nn.Parameter
) -> torch.Tensor:
    parameter: torch.Tensor = cls(values, like.requires_grad)
    vars(parameter).update(vars(like))
    return parameter
