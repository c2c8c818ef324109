"""Time transfers, loads and allocation from Python, on PyTorch's tensors, beside PyTorch."""

import argparse
import dataclasses
import itertools
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path

import safetensors.torch
import tonnage as tn
import tonnage.torch
import torch

WIDTH = 1024
ROWS = (1, 3 * 1024, 3, 1024, 1, 1, 4 * 1024, 4, 4 * 1024, 1)  # As in cli/synthetic.cpp.


@dataclasses.dataclass
class Row:
    work: str
    ours: list[float]
    theirs: list[float]
    target: float | None = None


def seconds(
    work: Callable[[], object],
    is_right: Callable[..., bool],
    prepare: Callable[[], object] = lambda: None,
) -> list[float]:
    """Of 7 warm runs, each with a wait for the GPU. The last one's result is checked."""
    times = []
    for _ in range(8):
        result = None
        prepare()
        torch.cuda.synchronize()
        start = time.perf_counter()
        result = work()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    if not is_right(result):
        raise SystemExit("a result was wrong")
    return times[1:]


def copy_row(work: str, dst: torch.Tensor, src: torch.Tensor, target: float) -> Row:
    expected = src.cuda().to(dst.dtype)

    def timed(copy: Callable[[], object]) -> list[float]:
        dst.zero_()
        return seconds(copy, lambda _: torch.equal(dst.cuda(), expected))

    return Row(work, timed(lambda: tn.copy(dst, src)), timed(lambda: dst.copy_(src)), target)


def layers_of(weights: torch.Tensor) -> dict[str, torch.Tensor]:
    layers: dict[str, torch.Tensor] = {}
    rest = weights.view(-1, WIDTH)
    for index, rows in enumerate(itertools.cycle(ROWS)):
        if not len(rest):
            return layers
        layers[str(index)], rest = rest[:rows].clone(), rest[rows:]
    raise AssertionError


def transfer_rows(host: torch.Tensor) -> Iterator[Row]:
    gpu = host.cuda()
    yield copy_row("Upload", torch.empty_like(gpu), host, 0.85)
    yield copy_row("Upload float32 as bfloat16", gpu.bfloat16(), host, 1.15)
    yield copy_row("Upload bfloat16 as float32", torch.empty_like(gpu), host.bfloat16(), 1.6)
    yield copy_row("Download into existing memory", torch.empty_like(host), gpu, 0.8)

    def equals_host(result: torch.Tensor) -> bool:
        return bool(torch.equal(result, host))

    yield Row(
        "Download into new memory, first time",
        seconds(lambda: tn.torch.to(gpu, "cpu"), equals_host, lambda: tn.trim("cpu")),
        seconds(gpu.cpu, equals_host),
        0.45,
    )
    layers, expected = layers_of(host), layers_of(gpu)

    def equals_layers(result: dict[str, torch.Tensor]) -> bool:
        return all(
            torch.equal(result[name], each.to(result[name].dtype))
            for name, each in expected.items()
        )

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "model.safetensors"
        tn.torch.save_file(layers, path)
        path.read_bytes()
        yield Row(
            "Load a cached safetensors file",
            seconds(lambda: tn.torch.load_file(path, "cuda"), equals_layers),
            seconds(lambda: safetensors.torch.load_file(path, "cuda"), equals_layers),
            0.75,
        )
        yield Row(
            "Load it as Arrays",
            seconds(
                lambda: tn.load(path, "cuda"),
                lambda result: equals_layers({n: torch.from_dlpack(x) for n, x in result.items()}),
            ),
            seconds(lambda: safetensors.torch.load_file(path, "cuda"), equals_layers),
            0.75,
        )
    yield Row(
        "Move a state dict, as bfloat16",
        seconds(lambda: tn.torch.to(layers, "cuda", torch.bfloat16), equals_layers),
        seconds(
            lambda: {n: x.to("cuda", torch.bfloat16) for n, x in layers.items()}, equals_layers
        ),
    )


def allocation_times() -> dict[str, list[float]]:
    """Nanoseconds to allocate and free 1 MiB."""
    names = {"tn": tn, "torch": torch, "stream": tn.Stream(), "theirs": torch.cuda.Stream()}
    names |= {"uint8": torch.uint8, "gpu": torch.device("cuda")}
    statements = [
        "torch.empty(1 << 20, dtype=uint8, device=gpu)",
        "torch.UntypedStorage(1 << 20, device=gpu)",
        "tn.Storage(1 << 20, 'uint8', 'cuda')",
        "tn.Storage(1 << 20, 'uint8', 'cuda', stream=stream)",
        "tn.Storage(1 << 20, 'uint8', 'cuda', stream=theirs)",
    ]
    return {
        each: [
            1e5 * total for total in timeit.repeat(each, number=10_000, repeat=8, globals=names)[1:]
        ]
        for each in statements
    }


def spread(values: list[float]) -> str:
    return f"{statistics.median(values):7.1f} ({min(values):.1f} to {max(values):.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mib", type=int, default=1024, help="the targets are for 1024")
    host = torch.rand(parser.parse_args().mib << 18)
    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")

    def speeds(times: list[float]) -> list[float]:
        return [host.nbytes / each / 1e9 for each in times]

    pinned, gpu = host.pin_memory(), torch.empty_like(host, device="cuda")
    link = speeds(seconds(lambda: gpu.copy_(pinned), lambda _: torch.equal(gpu.cpu(), host)))
    print(f"GB/s of float32 bytes. Link: {spread(link)}")
    for row in transfer_rows(host):
        ratio = statistics.median(speeds(row.ours)) / statistics.median(link)
        short = f", SHORT of {row.target}" if row.target and ratio < row.target else ""
        print(
            f"{row.work:38}{spread(speeds(row.ours)):26}{ratio:.2f} of link{short}"
            f"   rival {spread(speeds(row.theirs))}"
        )
    times = allocation_times()
    rival = statistics.median(next(iter(times.values())))
    print("Nanoseconds to allocate and free. The target is 4 times the speed of torch.empty.")
    for statement, each in times.items():
        print(f"{statement:54}{spread(each):30}{rival / statistics.median(each):.1f} times")


if __name__ == "__main__":
    main()
