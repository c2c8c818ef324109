"""Gives a model's weights as real tensors, from the library's Residency.

The library decides what is on the device, fetches ahead, and decodes. This adds what only PyTorch
knows: its streams, its memory for decoded weights, and its count of writes.

A write to a streamed weight's copy would be lost with the copy, so each must be reported. PyTorch
counts most writes, but not those of a module's own kernel or of NumPy. The library takes checksums
of a copy that such code has had.
"""

import contextlib
import dataclasses
import itertools
import math
import threading
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, NoReturn

import torch

from ... import _core

_AS_IT_IS = contextlib.nullcontext()


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} while the model is offloaded; load it with no budget, or undo `offload` first"
    )


def outside_inference_mode() -> Any:
    """A tensor that is made within may be used in any mode, and counts its writes."""
    return torch._C._InferenceMode(False) if torch.is_inference_mode_enabled() else _AS_IT_IS


@contextlib.contextmanager
def without_autocast_cache() -> Iterator[None]:
    """It would keep a cast of every weight."""
    was_caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)


@dataclasses.dataclass
class Lendable:
    """What a supply knows of a weight. It holds no module, so a dropped model is freed at once."""

    name: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    is_packed: bool
    seems_trainable: bool
    """Whether the model's parameter would require a gradient if it weren't packed.

    PyTorch's choice of kernels depends on that, and so do the last bits of the results.
    """

    expert_layer: int | None = None
    is_stack: bool = False
    """Whether each index on its first axis is an expert, which is fetched alone."""
    is_table: bool = False

    def __post_init__(self) -> None:
        self.is_made_anew = self.is_packed or self.is_stack
        """Whether each use gets new memory, and not the copy that is kept on the device."""
        self.size = math.prod(self.shape)
        rows = (math.prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))
        axes = zip(self.shape, self.strides, rows, strict=True)
        self.is_contiguous = all(length == 1 or stride == row for length, stride, row in axes)

    def refuse(self, what: str) -> NoReturn:
        if not self.is_packed:
            refuse(f"{self.name!r} {what}")
        raise RuntimeError(
            f"{self.name!r} {what} while it is packed; load the model with dequantize=True for that"
        )


class _Loan:
    """One tensor over a weight's copy. The copy stays while the tensor or a view of it is alive."""

    def __init__(self, number: int, tensor: torch.Tensor) -> None:
        self.number, self.tensor, self._version = number, tensor, tensor._version
        self._storage = tensor.untyped_storage()
        self._own_references = self._references()

    def _references(self) -> int:
        return int(torch._C._storage_Use_Count(self._storage._cdata))

    def has_views(self) -> bool:
        return self._references() > self._own_references

    def was_written(self) -> bool:
        return bool(self.tensor._version != self._version)


class Supply:
    """Lends out the weights of one model on one device. Any thread may use it."""

    def __init__(
        self,
        weights: Sequence[Lendable],
        homes: Sequence[Any],
        device: torch.device,
        budget: int | None,
        pin_share: float,
        stacking_bytes: int,
        model: torch.nn.Module,
    ) -> None:
        """`homes` are what `_core._Residency` takes. Without a budget, all weights are packed."""
        self.weights, self.device, self.streams = weights, device, budget is not None
        self._residency: Any = _core._Residency(homes, device, budget, pin_share)
        self.model = weakref.ref(model)
        self.routes: dict[int | None, Any] = {}  # Each layer's latest choice of experts.
        # The library's number for each weight, or for the first expert of a stack.
        counts = (x.shape[0] if x.is_stack else 1 for x in weights)
        self._units = list(itertools.accumulate(counts, initial=0))
        self._stacks: dict[int | None, list[int]] = {}
        for number, weight in enumerate(weights):
            if weight.is_stack:
                self._stacks.setdefault(weight.expert_layer, []).append(number)
        self._stacking_bytes, self._stacked_peak = stacking_bytes, 0
        self._last_usage: tuple[int, ...] = ()
        self._gpu = device.index if device.type == "cuda" else None
        self._lock = threading.RLock()
        self._outliving: list[_Loan] = []  # Those that had views at the end of their use.
        self._written: set[int] = set()
        self._watched: set[int] = set()
        self._lendings: set[int] = set()

    @property
    def is_closed(self) -> bool:
        return self._residency is None

    @property
    def is_lending(self) -> bool:
        return bool(self._lendings)

    def usage(self) -> tuple[int, ...]:
        if self.is_closed:
            return self._last_usage
        resident, peak, *rest = self._residency.usage()
        return resident, peak + self._stacked_peak, *rest

    def packed(self, number: int, pins: bool) -> Any:
        return self._open().packed(self._units[number], pins)

    def _open(self) -> Any:
        if (residency := self._residency) is None:
            raise RuntimeError("this weight was part of an offload that has been undone")
        if self.streams and self._gpu is not None and torch.cuda.is_current_stream_capturing():
            refuse("a CUDA graph can't be captured")
        return residency

    def _stream(self) -> int:
        return 0 if self._gpu is None else int(torch._C._cuda_getCurrentRawStream(self._gpu))

    def decoded(self, number: int, requires_grad: bool = False) -> torch.Tensor:
        """The numbers of a packed weight or of a stack, in a new tensor."""
        if requires_grad and torch.is_inference_mode_enabled():
            with outside_inference_mode():  # Or else its views wouldn't require a gradient.
                return self.decoded(number, requires_grad)
        weight = self.weights[number]
        if weight.is_stack:
            return self.stacked(number, range(weight.shape[0]))
        values = torch.empty_strided(
            weight.shape,
            weight.strides,
            dtype=weight.dtype,
            device=self.device,
            requires_grad=requires_grad,
        )
        self._open().decode(
            self._units[number], values.data_ptr(), weight.size, self._stream(), None, 0
        )
        return values

    def decoded_row(self, number: int, row: int) -> torch.Tensor:
        """One index on the first axis of a packed, contiguous weight, such as an expert."""
        weight = self.weights[number]
        if weight.is_stack:
            return self.stacked(number, [row])[0]
        values = torch.empty(weight.shape[1:], dtype=weight.dtype, device=self.device)
        unit = self._units[number]
        self._open().decode_row(unit, values.data_ptr(), values.numel(), self._stream(), row)
        return values

    def expect(self, number: int, experts: Sequence[int]) -> None:
        """Starts to fetch these experts of a stack, and of the other stacks of its layer."""
        others = (x for x in self._stacks[self.weights[number].expert_layer] if x != number)
        units = [
            self._units[x] + at
            for x in (number, *others)
            for at in experts
            if at < self.weights[x].shape[0]
        ]
        self._open().expect(units, self._stream())

    def experts_at_once(self, number: int) -> int:
        """How many experts of any stack in that one's layer may be stacked."""
        stacks = (self.weights[x] for x in self._stacks[self.weights[number].expert_layer])
        return max(
            1, self._stacking_bytes // max(x.size // x.shape[0] * x.dtype.itemsize for x in stacks)
        )

    def stacked(self, number: int, experts: Sequence[int], is_result: bool = False) -> torch.Tensor:
        """A smaller stack of those experts. A result, such as any model makes, isn't counted."""
        weight, first = self.weights[number], self._units[number]
        values = torch.empty(
            (len(experts), *weight.shape[1:]), dtype=weight.dtype, device=self.device
        )
        self._stacked_peak = max(self._stacked_peak, 0 if is_result else values.nbytes)
        units = [first + at for at in experts]
        self._open().stack(units, values.data_ptr(), values.numel(), self._stream())
        return values

    def looked_up(self, number: int, indices: torch.Tensor) -> torch.Tensor:
        """What `embedding` gives for a packed weight or a table. It takes only those rows."""
        weight = self.weights[number]
        # PyTorch's own look-up checks the indices with no wait for the GPU, and makes them int64.
        all_rows = torch.arange(weight.shape[0], device=self.device).unsqueeze(1)
        rows = torch.embedding(all_rows, indices).contiguous()
        values = rows.new_empty((*indices.shape, weight.shape[1]), dtype=weight.dtype)
        self._open().decode(
            self._units[number],
            values.data_ptr(),
            values.numel(),
            self._stream(),
            rows.data_ptr(),
            rows.numel(),
        )
        return values

    @contextlib.contextmanager
    def lending(
        self, numbers: Sequence[int], is_watched: bool
    ) -> Iterator[dict[int, torch.Tensor]]:
        """Gives plain weights, by number. Take only aliases of them out of the block.

        `is_watched` must be set if the block may write to them without PyTorch's counting it.
        """
        residency, stream = self._open(), self._stream()
        lent: dict[int, torch.Tensor] = {}
        loans: list[_Loan] = []
        try:
            self._lendings.add(id(lent))
            self._end_outliving()
            for number in numbers:
                loans.append(self._borrow(residency, number, stream, is_watched))
                lent[number] = loans[-1].tensor
            self._refuse_writes(numbers)
            yield lent
        finally:
            self._lendings.discard(id(lent))
            lent.clear()
            while loans:
                residency.release(self._units[self._end(loans.pop())], stream)
        self._refuse_writes(numbers)

    def _borrow(self, residency: Any, number: int, stream: int, is_watched: bool) -> _Loan:
        weight = self.weights[number]
        if number in self._watched and residency.was_written(self._units[number]):
            self._written.add(number)
        array = residency.acquire(self._units[number], stream, is_watched)
        if is_watched:
            self._watched.add(number)
        with outside_inference_mode():
            raw = torch.from_dlpack(array.__dlpack__(stream=None if self._gpu is None else -1))
            values = raw.view(weight.dtype).as_strided(weight.shape, weight.strides).data
        del raw
        return _Loan(number, values)

    def _end(self, loan: _Loan) -> int:
        with self._lock:
            if loan.was_written():
                self._written.add(loan.number)
            elif loan.has_views():
                self._outliving.append(loan)
        return loan.number

    def _end_outliving(self) -> None:
        if self._outliving:
            with self._lock:
                loans, self._outliving = self._outliving, []
                while loans:
                    self._end(loans.pop())

    def _discard(self, number: int) -> bool:
        """Makes the weight's next use fetch it anew. Tells whether its checksum had changed."""
        self._residency.discard(self._units[number])
        return bool(self._residency.was_written(self._units[number]))

    def _refuse_writes(self, numbers: Sequence[int]) -> None:
        if self._written and (written := [n for n in numbers if n in self._written]):
            for number in written:
                self._written.discard(number)
                self._discard(number)
            self.weights[written[0]].refuse("can't be written to")

    def close(self) -> None:
        with self._lock:
            self._end_outliving()
            self._outliving.clear()
            written = self._written | {n for n in self._watched if self._discard(n)}
            self._last_usage = (*self.usage()[:3], 0, *self.usage()[4:])
            self._residency = None
            self.routes.clear()
        if written:
            raise RuntimeError(
                f"{self.weights[min(written)].name!r} was written to while the model was "
                "offloaded, and has its old values again; write to it before offload, or after"
            )
