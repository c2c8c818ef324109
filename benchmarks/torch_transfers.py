"""Transfers of PyTorch's tensors, beside PyTorch and its best workarounds. Takes a size in MiB."""

import concurrent.futures
import sys
import threading
import time
from collections.abc import Callable

import tonnage as tn
import tonnage.torch
import torch
from figures import FROM_PYTHON, print_figure
from with_torch import all_equal, as_layers, equal, print_link, random_weights, speeds

Copy = Callable[[torch.Tensor, torch.Tensor], object]


def compare(work: str, dst: torch.Tensor, src: torch.Tensor, workarounds: dict[str, Copy]) -> None:
    def timed(copy: Copy) -> list[float]:
        dst.zero_()
        return speeds(4 * src.numel(), lambda: copy(dst, src), lambda _: equal(dst, src), runs=5)

    ways: dict[str, Copy] = {FROM_PYTHON: tn.copy, "PyTorch": torch.Tensor.copy_} | workarounds
    print_link(work, src)
    for by, copy in ways.items():
        print_figure(work, by, timed(copy))


def compare_copies(host: torch.Tensor, gpu: torch.Tensor) -> None:
    pinned = torch.empty_like(host, pin_memory=True)
    kept = "PyTorch, a kept pinned buffer"

    def through(buffer: torch.Tensor) -> Copy:
        return lambda dst, src: dst.copy_(buffer.copy_(src))

    halves = pinned.view(torch.bfloat16)[: len(host)]
    compare(
        "Upload",
        torch.empty_like(gpu),
        host,
        {
            "PyTorch, pin_memory": lambda dst, src: dst.copy_(src.pin_memory()),
            kept: through(pinned),
        },
    )
    compare("Upload float32 as bfloat16", gpu.bfloat16(), host, {kept: through(halves)})
    compare(
        "Upload bfloat16 as float32",
        torch.empty_like(gpu),
        host.bfloat16(),
        {
            "PyTorch, move and then cast": lambda dst, src: dst.copy_(src.cuda()),
            kept: lambda dst, src: dst.copy_(halves.copy_(src).cuda()),
        },
    )
    compare("Download into existing memory", torch.empty_like(host), gpu, {kept: through(pinned)})


def compare_new_memory(host: torch.Tensor, gpu: torch.Tensor) -> None:
    downloads = {FROM_PYTHON: lambda: tn.torch.to(gpu, "cpu"), "PyTorch": gpu.cpu}
    work = "Download into new memory, first time"
    print_link(work, gpu)
    for by, download in downloads.items():
        values = speeds(
            host.nbytes, download, lambda got: equal(got, gpu), lambda: tn.trim("cpu"), 5
        )
        print_figure(work, by, values)
    layers, expected = as_layers(host), as_layers(gpu)
    moves = {
        FROM_PYTHON: lambda: tn.torch.to(layers, "cuda", torch.bfloat16),
        "PyTorch": lambda: {name: x.to("cuda", torch.bfloat16) for name, x in layers.items()},
    }
    for by, move in moves.items():
        values = speeds(host.nbytes, move, lambda got: all_equal(got, expected))
        print_figure("Move a state dict, as bfloat16", by, values)


def compare_fills(size: int) -> None:
    """Each queues several fills for one wait."""
    storage = tn.Storage(size, "float32", "cuda")
    tensor, stream, repeats = torch.from_dlpack(storage), tn.Stream.legacy(), 8
    fills = {
        FROM_PYTHON: lambda: [storage.fill_(0.3, stream=stream) for _ in range(repeats)],
        "PyTorch": lambda: [tensor.fill_(0.3) for _ in range(repeats)],
    }
    for by, fill in fills.items():
        tensor.zero_()
        values = speeds(repeats * storage.nbytes, fill, lambda _: bool((tensor == 0.3).all()))
        print_figure("Fill (GPU)", by, values)


def multiply_until(stop: threading.Event) -> float:
    """Keeps a stream of its own busy with products of matrices. Returns their TFLOP/s."""
    side, count = 8192, 0
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        matrix = torch.rand(side, side, dtype=torch.bfloat16, device="cuda")
        product = matrix @ matrix
        stream.synchronize()
        start = time.perf_counter()
        while not (count and stop.is_set()):
            for _ in range(8):
                torch.mm(matrix, matrix, out=product)
                count += 1
            stream.synchronize()
    return 2 * side**3 * count / (time.perf_counter() - start) / 1e12


def compare_beside_compute(host: torch.Tensor, gpu: torch.Tensor) -> None:
    dst = torch.empty_like(gpu)

    def is_right(_: object) -> bool:
        return equal(dst, gpu)

    def beside(by: str, copy: Copy | None) -> None:
        stop = threading.Event()
        dst.zero_()
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            products = pool.submit(multiply_until, stop)
            try:
                if copy is None:
                    time.sleep(2)
                else:
                    values = speeds(host.nbytes, lambda: copy(dst, host), is_right, runs=15)
                    print_figure("Upload beside a busy stream", by, values)
            finally:
                stop.set()
        print_figure("That stream's products of matrices", by, [products.result()], "TFLOP/s")

    beside("No upload", None)
    beside(FROM_PYTHON, tn.copy)
    beside("PyTorch", torch.Tensor.copy_)


def main() -> None:
    host = random_weights(int(sys.argv[1]))
    gpu = host.cuda()
    compare_copies(host, gpu)
    compare_new_memory(host, gpu)
    compare_fills(len(host))
    compare_beside_compute(host, gpu)


if __name__ == "__main__":
    main()
