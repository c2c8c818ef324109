"""Holds the copies of an offloaded model's weights on the device, and fills them ahead of need.

A copy is an ordinary tensor, allocated on the stream that computes. So PyTorch keeps it alive for
any view, and gives its memory only to later work on that stream. Each upload first waits for the
work that the stream had queued at the allocation, which includes all that used the memory before.
However far Python runs ahead of the GPU, no more memory is needed than Python itself holds.

A write to a copy would be lost with the copy, so each must be reported. PyTorch counts most writes,
but not those of a module's own kernel or of NumPy. A copy that such code has had is therefore
summed when it leaves, and the sums are compared before the weight's next use: a pass later, so
that the comparison seldom waits for the GPU.
"""

import concurrent.futures
import contextlib
import queue
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from ... import _core
from .weights import Weight

_WORKERS = 2  # One starts a weight while the other finishes one.
_SUMS = 1021  # A prime, so that rows which change places change the sums.


class _HostLink:
    """With "cpu" as the device there are no streams, and all work is done when its call returns."""

    def stream(self) -> Any:
        return None

    def on(self, stream: Any) -> Any:
        return contextlib.nullcontext()

    def mark(self, stream: Any) -> Any:
        return None

    def stage(self, weight: Weight, dst: torch.Tensor, allocated: Any) -> None:
        weight.read_into(dst)

    def finish(self) -> None:
        pass


class _GpuLink:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._uploads = torch.cuda.Stream(device)
        self._lanes: queue.SimpleQueue[tuple[Any, _core.Stream]] = queue.SimpleQueue()
        for _ in range(_WORKERS):
            self._lanes.put((torch.cuda.Stream(device), _core.Stream(device)))

    def stream(self) -> Any:
        return torch.cuda.current_stream(self._device)

    def on(self, stream: Any) -> Any:
        return torch.cuda.stream(stream)

    def mark(self, stream: Any) -> Any:
        return stream.record_event(torch.cuda.Event(blocking=True))

    def queue(self, weight: Weight, dst: torch.Tensor, stream: Any) -> Any:
        """Uploads from pinned memory, and returns the event of the upload's end."""
        self._uploads.wait_stream(stream)
        with torch.cuda.stream(self._uploads):
            dst.copy_(weight.tensor.detach(), non_blocking=True)
        return self._uploads.record_event()

    def stage(self, weight: Weight, dst: torch.Tensor, allocated: Any) -> None:
        """Runs in a worker, and is complete on return."""
        allocated.synchronize()
        idle, own = lane = self._lanes.get_nowait()
        try:
            # Tonnage follows PyTorch's current stream, and the default one is busy computing.
            with torch.cuda.stream(idle):
                weight.read_into(dst, own)
        finally:
            own.synchronize()
            self._lanes.put(lane)

    def finish(self) -> None:
        self._uploads.synchronize()


class _Checksum:
    """Sums a dense tensor's words, and sends the result to the host, in order on a stream."""

    def __init__(self, tensor: torch.Tensor, link: Any, stream: Any) -> None:
        with link.on(stream):
            raw = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)
            end = len(raw) - len(raw) % (8 * _SUMS)
            sums = raw[:end].view(torch.int64).view(-1, _SUMS).sum(0)
            self._bytes = torch.cat([sums.view(torch.uint8), raw[end:]]).to(
                "cpu", non_blocking=True
            )
        self._arrived = link.mark(stream)

    def result(self) -> torch.Tensor:
        if self._arrived is not None:
            self._arrived.synchronize()
        return self._bytes


class _Copy:
    def __init__(self, tensor: torch.Tensor, stream: Any) -> None:
        self.tensor, self.stream = tensor, stream
        self._storage = tensor.untyped_storage()
        self._own_references = self._references()
        self.staging: concurrent.futures.Future[None] | None = None
        self.uploaded: Any = None
        self.readers: list[Any] = []  # The streams that have waited for the upload.
        self.version: int | None = None  # PyTorch's count of writes, from the first use on.
        self.is_watched = False
        self.last_reader = stream

    def _references(self) -> int:
        return int(torch._C._storage_Use_Count(self._storage._cdata))

    def has_views(self) -> bool:
        return self.version is not None and self._references() > self._own_references

    def was_written(self) -> bool:
        return self.version is not None and self.tensor._version != self.version


class DeviceMemory:
    def __init__(self, weights: Sequence[Weight], device: torch.device) -> None:
        self._weights, self._device = weights, device
        self._copies: dict[int, _Copy] = {}
        # Of the weights that are watched: before their first use, and when a copy last left.
        self._first_sums: dict[int, _Checksum] = {}
        self._last_sums: dict[int, _Checksum] = {}
        self._link: Any = _GpuLink(device) if device.type == "cuda" else _HostLink()
        self._workers = concurrent.futures.ThreadPoolExecutor(_WORKERS, "tonnage offload")
        # If the model is just dropped, the queued uploads must end before their memory is freed.
        self._finish = weakref.finalize(self, self._link.finish)
        self._finish.atexit = False

    def fetch(self, number: int) -> None:
        weight, link = self._weights[number], self._link
        stream = link.stream()
        copy = self._copies[number] = _Copy(weight.empty(self._device), stream)
        if weight.is_pinned:
            copy.uploaded = link.queue(weight, copy.tensor, stream)
        else:
            # The worker takes the tensor out, so that it holds nothing once it has answered.
            dst, allocated = [copy.tensor], link.mark(stream)
            copy.staging = self._workers.submit(lambda: link.stage(weight, dst.pop(), allocated))
            copy.staging.add_done_callback(lambda _: dst.clear())

    def take(self, number: int, is_watched: bool) -> torch.Tensor:
        """The copy, ready for the current stream. Raises the error of a failed fetch."""
        copy, stream = self._copies[number], self._link.stream()
        if copy.staging is not None:
            copy.staging.result()
            copy.staging = None
        if stream not in copy.readers:
            if copy.uploaded is not None:
                stream.wait_event(copy.uploaded)
            if stream != copy.stream:
                copy.tensor.record_stream(stream)
            copy.readers.append(stream)
        if copy.version is None:
            copy.version = copy.tensor._version
        copy.is_watched, copy.last_reader = copy.is_watched or is_watched, stream
        if is_watched and number not in self._first_sums:
            self._first_sums[number] = _Checksum(copy.tensor, self._link, stream)
        return copy.tensor

    def drop(self, number: int) -> None:
        copy = self._copies[number]
        if copy.staging is not None and not copy.staging.cancel():
            copy.staging.exception()  # It waits. Nobody needs the values, so no error matters.
        if copy.uploaded is not None and copy.stream not in copy.readers:
            copy.stream.wait_event(copy.uploaded)
        if copy.is_watched and not copy.was_written():
            self._last_sums[number] = _Checksum(copy.tensor, self._link, copy.last_reader)
        del self._copies[number]

    def is_in_use(self, number: int) -> bool:
        """A copy that was written to stays too, so that its next use can report the write."""
        copy = self._copies[number]
        return copy.has_views() or copy.was_written()

    def was_written(self, number: int) -> bool:
        """Tells of a write to the weight's copy, and once of a write to the copy before that."""
        last = self._last_sums.pop(number, None)
        if last is not None and not torch.equal(last.result(), self._first_sums[number].result()):
            return True
        return number in self._copies and self._copies[number].was_written()

    def close(self) -> list[int]:
        """Returns the weights with writes that haven't been reported."""
        self._workers.shutdown(cancel_futures=True)
        self._finish()
        written = [number for number in range(len(self._weights)) if self.was_written(number)]
        for number in list(self._copies):
            self.drop(number)
        return written + [number for number in list(self._last_sums) if self.was_written(number)]
