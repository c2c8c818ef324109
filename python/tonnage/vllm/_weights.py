"""Streams the tensors of a model's files to a worker's device, in bounded memory.

Each tensor has memory of its own, so vLLM may keep it. Most models copy a tensor into a parameter
and drop it, but some first collect them all. Once vLLM holds more than a limit, the remaining
tensors stay on the host, mapped if their files are local, as those of vLLM's default loader are.
"""

import math
import re
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from .. import Remote, cuda, safe_open

_HELD_BYTES = 1 << 30
"""What vLLM may hold, besides the largest tensor."""
_READ_AHEAD_BYTES = 256 << 20
_HOST = torch.device("cpu")


def device_of(model: torch.nn.Module) -> torch.device:
    """The GPU that has all of a model's parameters, or else the host."""
    devices = {x.device for x in model.parameters() if not x.is_meta}
    device = devices.pop() if len(devices) == 1 else _HOST
    return device if device.type == "cuda" and cuda.is_available() else _HOST


def _bytes_of(file: safe_open, name: str) -> int:
    tensor = file.get_slice(name)
    bits = re.search(r"\d+", tensor.get_dtype())  # Only BOOL has no digits.
    return math.prod(tensor.get_shape()) * (int(bits[0]) if bits else 8) // 8


def _has_room(device: torch.device, size: int) -> bool:
    return device.type != "cuda" or int(torch.cuda.mem_get_info(device)[0]) >= size


class _Held:
    """Counts the bytes of the tensors that are alive, themselves or through a view."""

    def __init__(self) -> None:
        self.bytes = 0

    def add(self, tensor: torch.Tensor) -> torch.Tensor:
        self.bytes += tensor.nbytes
        weakref.finalize(tensor.untyped_storage(), self._remove, tensor.nbytes)
        return tensor

    def _remove(self, size: int) -> None:
        self.bytes -= size


def stream(
    paths: Sequence[str],
    device: torch.device,
    is_wanted: Callable[[str], bool],
    remote: Remote | None = None,
) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives the wanted tensors as they are stored, file by file.

    The order within a file is safetensors' (by name) or PyTorch's (as saved). All the files are
    opened first, so a file that is replaced during the load is never read in its new version.
    """

    def open_all(device: torch.device, backend: str) -> list[safe_open]:
        with ThreadPoolExecutor(8) as pool:
            return list(
                pool.map(
                    lambda x: safe_open(x, "pt", device, backend=backend, remote=remote), paths
                )
            )

    def names_in(path: str, file: safe_open) -> list[str]:
        names = file.keys() if path.endswith(".safetensors") else file.offset_keys()
        return list(filter(is_wanted, names))

    on_device = open_all(device, "pread")
    is_local = not any("://" in path for path in paths)
    on_host = open_all(_HOST, "mmap" if is_local else "pread")
    names = list(map(names_in, paths, on_host))
    sizes = (_bytes_of(file, x) for file, own in zip(on_host, names, strict=True) for x in own)
    largest = max(sizes, default=0)
    held, limit = _Held(), _HELD_BYTES + largest
    # At the peak, one more tensor has been given out, and another is being read ahead.
    is_direct = _has_room(device, limit + largest + max(largest, _READ_AHEAD_BYTES))
    for own in names:
        with on_device.pop(0) as direct, on_host.pop(0) as spare:
            for name in own:
                is_direct = is_direct and held.bytes <= limit
                yield (
                    name,
                    held.add(direct.get_tensor(name)) if is_direct else spare.get_tensor(name),
                )
