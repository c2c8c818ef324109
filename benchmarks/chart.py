"""Draws the whole jobs of a run: Tonnage's drop-in, beside each rival at its best setting."""

from collections.abc import Iterable
from pathlib import Path

from figures import FROM_PYTHON, LOAD_FILE, Figure

JOBS = {
    "load_file of a Llama, 6.4 GB": ("First load of a model: time", LOAD_FILE),
    "torch.load of it": ("First load of a model from torch.save: time", "Tonnage, torch.load"),
    "Sleep and wake 8 GiB": ("Sleep and wake", FROM_PYTHON),
    "from_pretrained of the Llama": ("from_pretrained of a model", FROM_PYTHON),
    "The same from GGUF": ("from_pretrained of Llama from Q4_K_M", FROM_PYTHON),
    "from_pretrained of Flux": ("from_pretrained of Flux", FROM_PYTHON),
    "A token of Llama in 1.5 GiB": ("A token of Llama in 1.5 GiB", FROM_PYTHON),
    "A token of 7.7 GB of experts in 3 GiB": ("A token of Experts in 3 GiB", FROM_PYTHON),
    "Trainer saves 8 GiB": ("A checkpoint of 8 GiB in Trainer", FROM_PYTHON),
}
"""For each title, the work, and which of our figures stands for Tonnage."""
NO_RIVALS = "Tonnage", "Link", "Resident"
COLUMNS, MOST_BARS = 3, 3


def bars(figures: Iterable[Figure], work: str, ours: str) -> dict[str, float]:
    """Seconds by name: ours first, and then the fastest rivals. Empty if ours is missing."""
    times = {each.by: each.median for each in figures if each.work == work}
    if ours not in times:
        return {}
    found = {"Tonnage": times[ours]}
    for by, seconds in sorted(times.items(), key=lambda item: item[1]):
        if not by.startswith(NO_RIVALS) and len(found) < MOST_BARS:
            found.setdefault(by.partition(",")[0], seconds)
    return found


def draw(figures: list[Figure], hardware: str, path: Path) -> bool:
    """False if the run has none of the jobs, all of which need a GPU."""
    jobs = {title: found for title, job in JOBS.items() if (found := bars(figures, *job))}
    if not jobs:
        return False
    import matplotlib
    import matplotlib.figure

    lines = -(-len(jobs) // COLUMNS)
    chart = matplotlib.figure.Figure(figsize=(11, 0.3 + 1.2 * lines), layout="constrained")
    for place, (title, times) in enumerate(jobs.items(), 1):
        axes = chart.add_subplot(lines, COLUMNS, place)
        colours = ["#1f6fb2" if by == "Tonnage" else "#b4b9bf" for by in times]
        drawn = axes.barh(list(times), list(times.values()), color=colours)
        axes.bar_label(
            drawn, [f"{seconds:.{2 + (seconds < 0.1)}f} s" for seconds in times.values()], padding=3
        )
        axes.set_title(title, loc="left", weight="bold", size=10)
        axes.set(ylim=(MOST_BARS - 0.5, -0.5), xticks=[], xmargin=0.35)
        axes.tick_params(length=0)
        axes.spines[:].set_visible(False)
    chart.supxlabel(f"Shorter is better. {hardware}", size=9, color="#555555")
    with matplotlib.rc_context({"svg.hashsalt": "", "svg.fonttype": "none"}):
        chart.savefig(path, metadata={"Date": None, "Creator": None})
    return True
