"""Reads a checkpoint while transformers is still building the model, which takes about as long.

The dtype that transformers will ask for is only a guess then. A tensor for which the guess is wrong
is read again.
"""

import contextlib

import torch

from .. import _core
from .._files import Checkpoint
from .._jobs import Job
from ..torch._framework import PyTorch
from ..torch._tensors import DTYPES, converts_alike

LEAST_BYTES = 128 << 20  # A smaller checkpoint is read in no time.


def _guesses(checkpoint: Checkpoint, dtype: torch.dtype | None) -> dict[str, torch.dtype]:
    stored = {n: getattr(torch, x.dtype) for n, x in checkpoint.tensors.items() if not x.encoding}
    guesses = {n: dtype if dtype and x.is_floating_point else x for n, x in stored.items()}
    return {n: x for n, x in guesses.items() if x in DTYPES and converts_alike(stored[n], x)}


def _fits_twice(nbytes: int, device: torch.device) -> bool:
    """So that wrong guesses can't make a load fail."""
    if device.type == "cpu":
        return 2 * nbytes <= _core._spare_host_bytes()
    free, total = torch.cuda.mem_get_info(device)
    allowed = total * torch.cuda.get_per_process_memory_fraction(device)
    return bool(2 * nbytes <= min(free, allowed - torch.cuda.memory_reserved(device)))


class HeadStart:
    """Without `start`, it has no tensors."""

    def __init__(self) -> None:
        self._tensors: dict[str, torch.Tensor] = {}
        self._reading: Job[None] | None = None

    @property
    def has_started(self) -> bool:
        return self._reading is not None

    def start(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None
    ) -> None:
        guesses, stored = _guesses(checkpoint, dtype), checkpoint.tensors
        sizes = [torch.Size(stored[n].shape).numel() * x.itemsize for n, x in guesses.items()]
        if sum(sizes) < LEAST_BYTES or not _fits_twice(sum(sizes), device):
            return
        if device.type == "cuda":
            # PyTorch cuts the tensors from this block, and spares a cudaMalloc for each.
            torch.empty(sum(sizes) + 512 * len(sizes), dtype=torch.uint8, device=device)
        shapes, names = [stored[n].shape for n in guesses], [DTYPES[x] for x in guesses.values()]
        self._tensors = dict(zip(guesses, PyTorch(device).empty(shapes, names), strict=True))
        self._reading = checkpoint.read_async(self._tensors)

    def take(
        self, name: str, device: torch.device, dtype: torch.dtype | None
    ) -> torch.Tensor | None:
        """It has its values after `wait`."""
        tensor = self._tensors.pop(name, None)
        fits = tensor is not None and (tensor.device, tensor.dtype) == (device, dtype)
        return tensor if fits else None

    def wait(self) -> None:
        if self._reading is not None:
            self._reading.result()

    def close(self) -> None:
        """Drops what nobody has taken, and stops the read if it is still running."""
        self._tensors.clear()
        if self._reading is not None:
            self._reading.cancel()
            with contextlib.suppress(Exception):  # Whoever needs the values has called `wait`.
                self._reading.result()
