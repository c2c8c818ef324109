"""Allocation on the GPU from Python. Takes "pairs", or "growth" and the name to report."""

import importlib.util
import sys
import time
import timeit

import tonnage as tn
from figures import print_figure


def time_pairs() -> None:
    names: dict[str, object] = {"tn": tn, "stream": tn.Stream()}
    statements = {
        "Tonnage": "tn.Storage(1 << 20, 'uint8', 'cuda')",
        "Tonnage, on a tn.Stream": "tn.Storage(1 << 20, 'uint8', 'cuda', stream=stream)",
    }
    if importlib.util.find_spec("torch"):
        import torch

        names |= {"torch": torch, "uint8": torch.uint8, "gpu": torch.device("cuda")}
        names["theirs"] = torch.cuda.Stream()
        statements |= {
            "Tonnage, on PyTorch's stream": "tn.Storage(1 << 20, 'uint8', 'cuda', stream=theirs)",
            "PyTorch": "torch.empty(1 << 20, dtype=uint8, device=gpu)",
            "PyTorch, UntypedStorage": "torch.UntypedStorage(1 << 20, device=gpu)",
        }
    if importlib.util.find_spec("cupy"):
        names["cupy"] = importlib.import_module("cupy")
        statements["CuPy"] = "cupy.empty(1 << 20, cupy.uint8)"
    for by, statement in statements.items():
        totals = timeit.repeat(statement, number=10_000, repeat=8, globals=names)[1:]
        print_figure("Allocate and free from Python", by, [1e5 * each for each in totals], "ns")


def time_pytorch_growth(by: str) -> None:
    import torch

    step = 128 << 20
    storage = torch.UntypedStorage(step, device="cuda").fill_(7)
    torch.cuda.synchronize()
    start = time.perf_counter()
    for steps in range(2, 65):
        storage.resize_(steps * step)
    torch.cuda.synchronize()
    milliseconds = 1e3 * (time.perf_counter() - start)
    if storage[step - 1] != 7:
        raise RuntimeError("the storage lost its data as it grew")
    print_figure("Grow to 8 GiB", by, [milliseconds], "ms")
    reserved = torch.cuda.max_memory_reserved() / 2**30
    print_figure("Grow to 8 GiB: peak reserved", by, [reserved], "GiB")


if __name__ == "__main__":
    if sys.argv[1] == "pairs":
        time_pairs()
    else:
        time_pytorch_growth(sys.argv[2])
