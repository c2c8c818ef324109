"""What the benchmark programs report, and how those in Python measure it."""

import dataclasses
import json
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
FROM_PYTHON = "Tonnage, from Python"
UNCOMPRESSED = "Tonnage, compress=False"
BLOCKING = "Tonnage, blocking"
KEEP_PINNED = "Tonnage, as dcp's writer with keep_pinned"
LOAD_FILE = "Tonnage, load_file"
RESIDENT = "Resident"
SAFE_OPEN = "Tonnage, safe_open"


@dataclasses.dataclass(frozen=True)
class Figure:
    work: str
    by: str
    unit: str
    median: float
    low: float
    high: float


def link_before(by: str) -> str:
    """The `by` of cudaMemcpy from pinned memory, measured just before a figure of ours."""
    return f"Link, before {by}"


def print_figure(work: str, by: str, values: Sequence[float], unit: str = "GB/s") -> None:
    """One line of JSON, as figure.cpp writes it."""
    figure = Figure(work, by, unit, statistics.median(values), min(values), max(values))
    print(json.dumps(dataclasses.asdict(figure)), flush=True)


def parsed(output: str) -> list[Figure]:
    """The figures among the lines that a program has printed."""
    return [Figure(**json.loads(line)) for line in output.splitlines() if line.startswith("{")]


def merged(figures: Iterable[Figure]) -> list[Figure]:
    """What was measured more than once gets the median of its medians, and the whole range."""
    groups: dict[tuple[str, str], list[Figure]] = {}
    for figure in figures:
        groups.setdefault((figure.work, figure.by), []).append(figure)
    return [
        dataclasses.replace(
            group[0],
            median=statistics.median(each.median for each in group),
            low=min(each.low for each in group),
            high=max(each.high for each in group),
        )
        for group in groups.values()
    ]


def resident_mib(key: str) -> float:
    """A line of the process's status, such as "VmRSS"."""
    status = dict(x.split(":", 1) for x in Path("/proc/self/status").read_text().splitlines())
    return int(status[key].split()[0]) / 1024


def speeds(
    nbytes: int,
    work: Callable[[], T],
    is_right: Callable[[T], bool],
    prepare: Callable[[], object] = lambda: None,
    runs: int = 7,
) -> list[float]:
    """GB/s of warm runs of `work`, which must wait for its own end.

    The last result is checked, and the first, whose memory can't hold it from the run before.
    """
    values = []
    for run in range(runs + 1):
        prepare()
        start = time.perf_counter()
        result = work()
        values.append(nbytes / (time.perf_counter() - start) / 1e9)
        if run in (0, runs) and not is_right(result):
            raise RuntimeError("a result was wrong")
        del result
    return values[1:]
