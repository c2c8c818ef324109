"""Reads a checkpoint while a library is still building the model, which takes about as long.

What its loader will ask for is only a guess then: each tensor's dtype, and how experts are
stacked. A weight that turns out to be a rearrangement of what was read is copied from that, and
any other is read again.
"""

import contextlib
import re
from collections.abc import Mapping

import torch

from .. import Checkpoint, Job, Joined, Strided, _core
from .._arrangements import Arrangement
from ._lazy import Lazy, can_read_as, join, prepare_read

LEAST_BYTES = 128 << 20  # A smaller checkpoint is read in no time.

_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(gate_proj|up_proj|down_proj|w1|w2|w3)\.weight")


def _with_experts_stacked(tensors: Mapping[str, Lazy]) -> dict[str, Lazy]:
    """As nearly all of transformers' own models have them: `gate_up_proj` and `down_proj`.

    transformers' rules would tell for sure, but it takes long to set them up.
    """
    stacks: dict[str, dict[str, dict[int, str]]] = {}
    for match in filter(None, map(_EXPERT.fullmatch, tensors)):
        name, (module, number, matrix) = match.string, match.groups()
        stack = f"{module}.{'down' if matrix in ('down_proj', 'w2') else 'gate_up'}_proj"
        stacks.setdefault(stack, {}).setdefault(matrix, {})[int(number)] = name
    weights = dict(tensors)
    for stack, matrices in stacks.items():
        halves = [[x[n] for n in sorted(x)] for _, x in sorted(matrices.items())]
        parts = [join([tensors[name] for name in x], 0, is_new_axis=True) for x in halves]
        whole = parts[0] if len(parts) == 1 else join(parts, 1, is_new_axis=False)
        if whole is not None:
            weights[stack] = whole
            for name in (name for half in halves for name in half):
                del weights[name]
    return weights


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
        self._tensors: dict[Arrangement, torch.Tensor] = {}
        self._reading: Job[None] | None = None

    @property
    def has_started(self) -> bool:
        return self._reading is not None

    def start(
        self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, stacks: bool
    ) -> None:
        weights = {}
        for name, info in checkpoint.tensors.items():
            stored = getattr(torch, info.dtype)
            guess = dtype if dtype and stored.is_floating_point else stored
            if not info.encoding and can_read_as(stored, guess, device):
                weights[name] = Lazy.stored(checkpoint, info, guess, device)
        nbytes = sum(x.nbytes for x in weights.values())
        if nbytes < LEAST_BYTES or not _fits_twice(nbytes, device):
            return
        weights = _with_experts_stacked(weights) if stacks else weights
        listing, dsts = prepare_read(checkpoint, device, weights)
        self._tensors = {weights[name].source: dst for name, dst in dsts.items()}
        self._reading = listing.read_async(dsts)

    def take(self, wanted: Mapping[str, Lazy]) -> dict[str, torch.Tensor]:
        """The values of those tensors that need no other read. It ends the head start."""
        if self._reading is None:
            return {}
        self._reading.result()
        taken = {}
        for name, lazy in wanted.items():
            if (values := self._values(lazy.source, lazy)) is not None:
                taken[name] = self._tensors.pop(lazy.source, values)  # No two weights share memory.
        self.close()
        return taken

    def _values(self, source: Arrangement, like: Lazy) -> torch.Tensor | None:
        if (read := self._tensors.get(source)) is not None:
            return read if (read.dtype, read.device) == (like.dtype, like.device) else None
        if isinstance(source, Joined):
            parts = [x for each in source.sources if (x := self._values(each, like)) is not None]
            is_whole = len(parts) == len(source.sources)
            return torch.cat(parts, source.axis).contiguous() if is_whole else None
        if isinstance(source, Strided) and (whole := self._values(source.source, like)) is not None:
            view = whole.as_strided(source.shape, source.strides, source.offset)
            return view.clone(memory_format=torch.contiguous_format)
        return None

    def close(self) -> None:
        """Drops what nobody has taken, and stops the read if it is still running."""
        self._tensors.clear()
        if self._reading is not None:
            self._reading.cancel()
            with contextlib.suppress(Exception):  # `take` has raised it, if it matters.
                self._reading.result()
            self._reading = None
