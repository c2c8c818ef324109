"""The targets, and how the figures of one run are held against them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator

from figures import (
    BLOCKING,
    FROM_PYTHON,
    KEEP_PINNED,
    LOAD_FILE,
    RESIDENT,
    SAFE_OPEN,
    UNCOMPRESSED,
    Figure,
    link_before,
)

OURS = "Tonnage"
TRACES = "gpt2-train", "llama-generate"


class Figures:
    """A question about a figure that was not measured raises KeyError."""

    def __init__(self, figures: Iterable[Figure]) -> None:
        self._by_name = {(each.work, each.by): each for each in figures}

    def __call__(self, work: str, by: str = OURS) -> float:
        return self._by_name[work, by].median

    def gain(self, work: str, rival: str, by: str = OURS) -> float:
        """How many times as fast as the best setting of the rival."""
        ours = self._by_name[work, by]
        theirs = [
            each.median
            for each in self._by_name.values()
            if each.work == work and each.by.partition(",")[0] == rival
        ]
        if not theirs:
            raise KeyError(rival)
        return ours.median / max(theirs) if ours.unit == "GB/s" else min(theirs) / ours.median

    def gain_on_best(self, work: str, by: str) -> float:
        """How many times as fast as the fastest rival."""
        names = {name.partition(",")[0] for each, name in self._by_name if each == work}
        if not (rivals := names - {OURS, "Link"}):
            raise KeyError(work)
        return min(self.gain(work, rival, by) for rival in rivals)

    def gain_on_defaults(self, work: str, by: str) -> float:
        """How many times as fast as the fastest rival with no setting, of figures in seconds."""
        names = [name for each, name in self._by_name if each == work and "," not in name]
        if not names:
            raise KeyError(work)
        return min(self(work, name) for name in names) / self(work, by)

    def least_gain(self, works_begin: str, rival: str | None, by: str = OURS) -> float:
        """With no rival, each work is held against its fastest."""
        works = {work for work, _ in self._by_name if work.startswith(works_begin)}
        if not works:
            raise KeyError(works_begin)
        return min(self.gain(x, rival, by) if rival else self.gain_on_best(x, by) for x in works)


@dataclasses.dataclass(frozen=True)
class Row:
    number: int
    title: str
    unit: str
    value: Callable[[Figures], float]
    must_reach: float | None
    aim: float | None = None
    less_is_better: bool = False


@dataclasses.dataclass(frozen=True)
class Outcome:
    number: int
    title: str
    unit: str
    value: float | None
    must_reach: float | None
    aim: float | None
    verdict: str


def titled(work: str, by: str) -> str:
    return work if by == OURS else work + by.removeprefix(OURS)


def of_link(number: int, work: str, must_reach: float, aim: float, by: str = OURS) -> Row:
    return Row(
        number,
        titled(work, by),
        "of link",
        lambda f: f(work, by) / f(work, link_before(OURS if by == OURS else FROM_PYTHON)),
        must_reach,
        aim,
    )


def of_memory(number: int, work: str, must_reach: float, aim: float, by: str = OURS) -> Row:
    return Row(
        number,
        titled(work, by),
        "of memory",
        lambda f: f(work, by) / f("Memory", "cudaMemcpy"),
        must_reach,
        aim,
    )


def beside(
    number: int, work: str, rival: str, must_reach: float | None, aim: float | None, by: str = OURS
) -> Row:
    return Row(
        number,
        titled(work, by),
        f"times {rival}",
        lambda f: f.gain(work, rival, by),
        must_reach,
        aim,
    )


def over_times(
    number: int,
    work: str,
    floors: list[str],
    must_reach: float | None,
    aim: float | None,
    by: str = FROM_PYTHON,
) -> Row:
    """Our seconds over the longest of some others'."""
    return Row(
        number,
        titled(work, by),
        f"times the {' or the '.join(floors).lower()} time",
        lambda f: f(work, by) / max(f(work, floor) for floor in floors),
        must_reach,
        aim,
        less_is_better=True,
    )


def trace_rows(trace: str) -> Iterator[Row]:
    work = f"{trace}: peak reserved"
    yield Row(
        14,
        work,
        "of live, over PyTorch's expandable segments",
        lambda f: f(work) - f(work, "PyTorch, expandable segments"),
        0.01,
        less_is_better=True,
    )
    yield Row(14, f"{work}, with no limit", "of live", lambda f: f(work), None, 1.01, True)
    limited = "Tonnage, under a limit"
    yield Row(14, f"{work}, under a limit", "of live", lambda f: f(work, limited), 1.02, None, True)


def layout_rows() -> Iterator[Row]:
    yield of_memory(18, "Transpose (GPU)", 0.75, 0.9, FROM_PYTHON)
    yield Row(
        19,
        titled("Transpose (host)", FROM_PYTHON),
        "of a plain copy",
        lambda f: f("Transpose (host)", FROM_PYTHON) / f("Copy a matrix (host)", FROM_PYTHON),
        0.4,
        0.7,
    )
    yield of_link(20, "Upload transposed", 0.8, 0.97, FROM_PYTHON)
    yield of_memory(21, "Images to planes of bfloat16 (GPU)", 0.55, 0.85, FROM_PYTHON)
    yield of_link(21, "Upload images as planes of bfloat16", 0.55, 0.85, FROM_PYTHON)
    for size in 512, 4096:
        yield of_link(22, f"Gather rows of {size} B to the GPU", 0.55, 0.85, FROM_PYTHON)


def load_rows() -> Iterator[Row]:
    for number, work, must_reach, aim in (
        (23, "First load of a model", 0.82, 0.95),
        (24, "First load of a model, 4 of the cores", 0.4, 0.9),
        (24, "First load of a model, 1 of the cores", 0.4, 0.9),
        (25, "First load of small tensors", 0.55, 0.85),
        (26, "A model, tensor by tensor", 0.7, 0.9),
        (26, "Small tensors, tensor by tensor", 0.3, 0.7),
    ):
        yield of_link(number, work, must_reach, aim, FROM_PYTHON)
        if number == 26:
            yield of_link(number, work, must_reach, aim, SAFE_OPEN)
    cold = "First load of a model that isn't cached"
    # Level, within a disk's noise.
    yield Row(27, cold, "times the best", lambda f: f.gain_on_best(cold, FROM_PYTHON), 0.95)
    yield Row(27, f"{cold}: CPU", "s", lambda f: f(f"{cold}: CPU", FROM_PYTHON), 4, None, True)


def format_rows() -> Iterator[Row]:
    yield of_link(28, "First load of a model from torch.save", 0.75, 0.95, FROM_PYTHON)
    for scheme in "block fp8", "MXFP4", "NVFP4", "GPTQ", "Q8_0", "Q4_K", "Q6_K":
        yield of_link(29, f"Load and decode {scheme}", 0.7, 0.95, FROM_PYTHON)
        yield of_memory(30, f"Decode {scheme} (GPU)", 0.7, 0.9)
        yield beside(31, f"Decode {scheme} (host)", "Reference", 10, None, FROM_PYTHON)


def program_rows() -> Iterator[Row]:
    yield of_link(32, "Sleep", 0.45, 0.9, FROM_PYTHON)
    yield of_link(32, "Wake", 0.7, 0.9, FROM_PYTHON)
    full, spare = "no GPU memory to spare", "room for the state on the GPU"
    yield over_times(33, f"Stall of a save, {full}", ["Link"], 2.2, None)
    yield over_times(33, f"Stall of a save, {spare}", ["Link"], 0.5, None)
    given = "Tonnage, given the optimizer"
    yield over_times(33, f"Stall of a save, {full}", ["Link"], None, 0.1, given)
    yield beside(35, "from_pretrained of a model", "transformers", 3.5, 6, FROM_PYTHON)
    for tokens in "1,024", "16,384":
        yield over_times(36, f"Offloaded pass of {tokens} tokens", ["Link", "Resident"], 1.4, 1.05)


def ratio(
    number: int,
    work: str,
    to: str,
    must_reach: float | None = None,
    aim: float | None = None,
    less_is_better: bool = True,
) -> Row:
    """Our figure over another of the same work."""
    unit = f"times {to.removeprefix(f'{OURS}, ').lower()}"
    return Row(
        number,
        work,
        unit,
        lambda f: f(work, FROM_PYTHON) / f(work, to),
        must_reach,
        aim,
        less_is_better,
    )


def reported(number: int, work: str, unit: str, by: str = FROM_PYTHON) -> Row:
    return Row(number, f"{work}, {by}", unit, lambda f: f(work, by), None)


def packed_rows() -> Iterator[Row]:
    step, token = "A step of Flux that stays Q4_K", "A token of Llama that stays Q4_K"
    for number, work, must_reach, aim in (37, step, 1.15, 1.05), (38, token, 1.3, 1.0):
        yield ratio(number, work, RESIDENT, must_reach, aim)
        yield beside(number, work, "diffusers", None, None, FROM_PYTHON)
    for work in step, token:
        yield ratio(39, f"{work}: GPU memory", "Stored bytes and one decoded weight", 1.1, 1.0)
    yield beside(40, "from_pretrained of Llama from Q4_K_M", "transformers", 10, 40, FROM_PYTHON)
    # Level, within the noise.
    yield beside(41, "A LoRA step on Llama that stays NF4", "bitsandbytes", 0.95, 1.3, FROM_PYTHON)


def budget_rows() -> Iterator[Row]:
    yield ratio(42, "A token of Llama under a budget that it fits", RESIDENT, 1.05, 1.0)
    yield beside(43, "from_pretrained of Experts", "transformers", 5, 8, FROM_PYTHON)

    work = "A token of Experts in 3 GiB"
    yield ratio(44, work, RESIDENT, 1.8, 1.2)
    yield beside(44, work, "accelerate", None, None, FROM_PYTHON)
    yield reported(44, f"{work}: hit rate", "of the experts chosen")
    yield ratio(44, "A prompt of 4,096 tokens for Experts in 3 GiB", "Link")
    work = "A token of Experts that stay Q4_K in 1.5 GiB"
    yield ratio(45, work, RESIDENT, 1.6, 1.1)
    yield reported(45, f"{work}: hit rate", "of the experts chosen")
    work = "A token of Qwen3-30B-A3B's shape in Q4_K in 6 GiB"
    unit = "tokens/s (seeded routers choose more evenly than trained ones)"
    yield Row(45, work, unit, lambda f: 1 / f(work, FROM_PYTHON), None)
    yield reported(45, f"{work}: hit rate", "of the experts chosen")

    token = "A token of Llama in 1.5 GiB"
    yield ratio(46, f"{token}: plain bytes that arrive", "Link", 1.22, 1.42, less_is_better=False)
    yield ratio(46, f"{token}: pinned memory", "Plain bytes", 0.75, 0.69)
    yield beside(46, token, "accelerate", None, None, FROM_PYTHON)
    yield ratio(46, "Setting up Llama in 1.5 GiB", UNCOMPRESSED, 1.25)
    yield ratio(46, "A pass of 16,384 tokens for Llama in 1.5 GiB", UNCOMPRESSED, 1.03)

    step = "A step of Flux in 512 MiB"
    yield beside(47, step, "diffusers", 1.4, 1.8, FROM_PYTHON)
    for by in FROM_PYTHON, "diffusers, by leaves", "diffusers, by blocks":
        yield reported(47, f"{step}: GPU peak", "MiB", by)


def store_rows(work: str) -> Iterator[Row]:
    yield Row(48, work, "times the defaults", lambda f: f.gain_on_defaults(work, FROM_PYTHON), 2)
    # Level, within the noise.
    yield Row(48, work, "times the best", lambda f: f.gain_on_best(work, FROM_PYTHON), 0.95, 2)
    peak = f"{work}: peak"
    yield Row(48, peak, "MiB", lambda f: f(peak, FROM_PYTHON), 256, less_is_better=True)


def adapter_rows() -> Iterator[Row]:
    yield beside(49, "from_pretrained of Flux", "diffusers", 3.5, 6, FROM_PYTHON)
    for host in "Trainer", "Lightning":
        yield beside(50, f"A checkpoint of 8 GiB in {host}", host, 15, 100, FROM_PYTHON)


def neighbour_rows() -> Iterator[Row]:
    full = "no GPU memory to spare"
    for case in full, f"{full}, to a disk":
        yield ratio(51, f"Until a save is whole, {case}", BLOCKING, 1.2, 1.0)
    # Level, within the noise.
    yield beside(51, f"Stall of a save, {full}", "dcp.async_save", 0.95, None, KEEP_PINNED)
    yield of_link(52, "First load of 12,000 tensors", 0.6, 0.85, FROM_PYTHON)
    yield of_link(52, "First load of 12,000 tensors", 0.4, 0.85, LOAD_FILE)
    yield of_link(53, "First load of Experts", 0.8, 0.9, LOAD_FILE)
    yield of_link(53, "First load and decoding of Q4_K", 0.5, 0.8, FROM_PYTHON)
    work, unit = "The call on the host that gains least", "times the CPU time of what it replaces"
    yield Row(
        54, work, unit, lambda f: 1 / f.least_gain("Host call: ", None, FROM_PYTHON), 1.5, 0.5, True
    )


def all_rows() -> Iterator[Row]:
    for number, work, must_reach, aim in (
        (1, "Upload", 0.85, 0.97),
        (2, "Upload float32 as bfloat16", 1.15, 1.8),
        (3, "Upload bfloat16 as float32", 1.6, 1.9),
        (4, "Download into existing memory", 0.8, 0.97),
        (5, "Download into new memory, first time", 0.45, 0.8),
        (6, "Load a cached file (GPU)", 0.75, 0.95),
    ):
        yield of_link(number, work, must_reach, aim)
        yield of_link(number, work, must_reach, aim, FROM_PYTHON)
    yield of_memory(7, "Convert, mean (GPU)", 0.95, 0.95)
    yield of_memory(7, "Convert, worst pair (GPU)", 0.85, 0.95)
    yield beside(8, "Fill (GPU)", "PyTorch", 0.99, None, FROM_PYTHON)  # Level, within the noise.
    yield beside(9, "Convert, mean (host)", "PyTorch", 1.3, 2, FROM_PYTHON)
    yield Row(
        9,
        "Convert, the pair that gains least (host)",
        "times PyTorch",
        lambda f: f.least_gain("Least gain (host)", "PyTorch", FROM_PYTHON),
        0.9,
    )
    yield beside(10, "2,000 uploads of 16 KiB", "cudaMemcpyBatchAsync", 5, 9)
    title = "One copy, the size that gains least"
    yield Row(11, title, "times cudaMemcpy", lambda f: f.least_gain("One ", "cudaMemcpy"), 0.9, 1)
    for way in "Upload", "Download":
        for cores in 2, 4, 8:
            yield beside(11, f"{way}, {cores} cores", "cudaMemcpy", 1, None)
    yield beside(12, "Allocate and free 1 MiB, 1 thread", "PyTorch", 5, 15)
    work = "Allocate and free from Python"
    yield Row(13, work, "times torch.empty", lambda f: f(work, "PyTorch") / f(work), 4, 10)
    for trace in TRACES:
        yield from trace_rows(trace)
    yield beside(15, "Grow to 8 GiB", "PyTorch", 20, 100)
    peak = "Grow to 8 GiB: peak reserved"
    yield Row(15, peak, "GiB", lambda f: f(peak), 8.2, less_is_better=True)
    for by in OURS, FROM_PYTHON:
        yield beside(16, "Save to tmpfs (GPU)", "safetensors", 3, 10, by)
    for way in "up", "down":
        yield of_link(17, f"8,192 pinned blocks of 32 KiB, {way}", 0.7, 0.95)
    yield from layout_rows()
    yield from load_rows()
    yield from sorted(format_rows(), key=lambda row: row.number)
    yield from program_rows()
    yield from packed_rows()
    yield from budget_rows()
    for work in "Load a model from a store", "Save to a store":
        yield from store_rows(work)
    yield from adapter_rows()
    yield from neighbour_rows()


def judge(row: Row, figures: Figures) -> Outcome:
    try:
        value = row.value(figures)
    except KeyError:
        return Outcome(
            row.number, row.title, row.unit, None, row.must_reach, row.aim, "not measured"
        )

    def reaches(target: float | None) -> bool:
        return target is None or (value <= target if row.less_is_better else value >= target)

    if not reaches(row.must_reach):
        verdict = "FALLS SHORT"
    elif row.must_reach is None and row.aim is None:
        verdict = "no target"
    elif row.aim is not None and reaches(row.aim):
        verdict = "aim met"
    else:
        verdict = "aim missed" if row.must_reach is None else "met"
    return Outcome(row.number, row.title, row.unit, value, row.must_reach, row.aim, verdict)


def outcomes(figures: Iterable[Figure]) -> list[Outcome]:
    measured = Figures(figures)
    return [judge(row, measured) for row in all_rows()]
