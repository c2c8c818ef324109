"""What a save of its state costs a training loop. Takes the state's MiB, and "ours" for no rivals.

The state is a stack of 4,096 x 4,096 float32 layers and AdamW's moments. It goes to tmpfs, and once
to a disk.
A stall is all that the steps lose from the call until the file is whole. Each way's first save
counts like its later ones, except where later ones gain from it: by kept buffers, or by room.
"""

import concurrent.futures
import functools
import importlib
import shutil
import statistics
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import tonnage as tn
import tonnage.torch
import torch
from figures import BLOCKING, FROM_PYTHON, KEEP_PINNED, print_figure
from with_torch import link_speeds

WIDTH = 4096
WAITER = concurrent.futures.ThreadPoolExecutor(1)
FULL, SPARE = "no GPU memory to spare", "room for the state on the GPU"
DISK = f"{FULL}, to a disk"
Start = Callable[[dict[str, Any], Path], Any]
"""Returns a job or a future, or None if the file is whole."""


class Training:
    def __init__(self, mib: int) -> None:
        torch.manual_seed(0)
        with torch.device("cuda"):
            layers = [torch.nn.Linear(WIDTH, WIDTH) for _ in range(max(mib // 192, 1))]
            self.batch = torch.randn(8 * WIDTH, WIDTH, dtype=torch.bfloat16)
        self.model = torch.nn.ModuleList(layers)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True)
        self.step()
        self.nbytes = 3 * sum(x.nbytes for x in self.model.parameters())

    def step(self) -> float:
        start, x = time.perf_counter(), self.batch
        with torch.autocast("cuda", torch.bfloat16):
            for layer in self.model:
                x = x + layer(x).tanh()
        loss = x.square().mean()
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        loss.item()
        return time.perf_counter() - start

    def state(self) -> dict[str, Any]:
        return {"model": self.model.state_dict(), "optimizer": self.optimizer.state_dict()}

    def measure(self, start: Start, path: Path) -> tuple[float, float]:
        """The stall, and the seconds until the file is whole."""
        usual = statistics.median(self.step() for _ in range(3))
        expected = self.model[-1].weight.detach().cpu()
        begin, steps = time.perf_counter(), 0
        job = start(self.state(), path)
        ended = [time.perf_counter()]
        if job is not None:
            waiting = WAITER.submit(lambda: (job.result(), time.perf_counter())[1])
            while not waiting.done():
                self.step()
                steps += 1
            ended.append(waiting.result())
        stall = time.perf_counter() - begin - steps * usual
        if path.is_file():
            saved = torch.load(path, "cpu", mmap=True)["model"][f"{len(self.model) - 1}.weight"]
            if not torch.equal(saved, expected):
                raise RuntimeError("a result was wrong")
        shutil.rmtree(path) if path.is_dir() else path.unlink()
        return stall, ended[-1] - begin


def report(
    training: Training,
    case: str,
    by: str,
    start: Start,
    runs: int,
    first: int = 0,
    parent: str | None = "/dev/shm",
) -> None:
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        results = [training.measure(start, Path(folder, "state")) for _ in range(runs)][first:]
    print_figure(f"Stall of a save, {case}", by, [stall for stall, _ in results], "s")
    print_figure(f"Until a save is whole, {case}", by, [whole for _, whole in results], "s")


def through_dcp(training: Training, has_rivals: bool) -> None:
    dcp = importlib.import_module("torch.distributed.checkpoint")
    ours = importlib.import_module("tonnage.torch.dcp")
    warnings.simplefilter("ignore")

    def using(writer: Any) -> Start:
        return lambda state, path: dcp.async_save(state, checkpoint_id=path, storage_writer=writer)

    report(training, FULL, "Tonnage, as dcp's writer", using(ours.Writer("")), 1)
    report(training, FULL, KEEP_PINNED, using(ours.Writer("", keep_pinned=True)), 4, first=1)
    tn.trim("pinned")
    if has_rivals:
        kept = dcp.FileSystemWriter("", thread_count=8, cache_staged_state_dict=True)
        report(training, FULL, "dcp.async_save, with kept pinned buffers", using(kept), 4, first=1)


def main() -> None:
    mib, has_rivals = int(sys.argv[1]), sys.argv[2:] != ["ours"]
    training = Training(mib)
    link = statistics.median(link_speeds(torch.rand(64 << 20, device="cuda")))
    with_optimizer = functools.partial(tonnage.torch.save_async, optimizer=training.optimizer)
    training.step()
    # A snapshot takes half of what is spare, once two saves have seen the same peak.
    for room, spare, first in (SPARE, (2 * mib + 512) << 20, 2), (FULL, 0, 0):
        ballast = tn.Storage(torch.cuda.mem_get_info()[0] - spare - (128 << 20), "uint8", "cuda")
        print_figure(f"Stall of a save, {room}", "Link", [training.nbytes / link / 1e9], "s")
        report(training, room, FROM_PYTHON, tonnage.torch.save_async, first + 3, first)
        if room == FULL:
            report(training, room, "Tonnage, given the optimizer", with_optimizer, 3)
            report(training, room, BLOCKING, tonnage.torch.save, 3)
            report(training, DISK, FROM_PYTHON, tonnage.torch.save_async, 1, parent=None)
            report(training, DISK, BLOCKING, tonnage.torch.save, 1, parent=None)
        del ballast
        tn.trim("cuda")
    through_dcp(training, has_rivals)
    if has_rivals:
        report(training, FULL, "torch.save", torch.save, 1)


if __name__ == "__main__":
    main()
