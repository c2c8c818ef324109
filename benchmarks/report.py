"""Writes a run as JSON, a table and a chart. Given a run's JSON, it writes the three again.

Given files with what programs have printed, it prints their table.
"""

import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from chart import draw
from figures import Figure, merged, parsed
from rows import Outcome, outcomes


@dataclasses.dataclass
class Run:
    machine: dict[str, Any]
    figures: list[Figure]
    failures: list[str]


def number(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def table(head: Iterable[str], rows: Iterable[Iterable[object]]) -> Iterator[str]:
    cells = [list(head), *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    for row in cells:
        yield "| " + " | ".join(map(str.ljust, row, widths)) + " |"


def by_work(figures: Iterable[Figure]) -> dict[str, list[Figure]]:
    groups: dict[str, list[Figure]] = {}
    for figure in figures:
        groups.setdefault(figure.work, []).append(figure)
    return groups


def targets(judged: list[Outcome]) -> Iterator[str]:
    measured = [
        (
            each.number,
            each.title,
            f"{number(each.value)} {each.unit}",
            number(each.must_reach),
            number(each.aim),
            each.verdict,
        )
        for each in judged
        if each.value is not None
    ]
    if measured:
        yield ""
        yield from table(("Row", "Work", "Measured", "Must reach", "Aim", "Verdict"), measured)
    if missing := sorted({each.number for each in judged if each.value is None}):
        yield from ("", f"Not measured, in whole or in part: rows {', '.join(map(str, missing))}.")
        yield "All but rows 9, 19, 31, 48 and 54 need a GPU, and each needs its rival."


def markdown(run: Run) -> Iterator[str]:
    yield from ("# Benchmarks", "")
    yield from (f"- {key}: {value}" for key, value in run.machine.items())
    yield from ("", "## Figures", "")
    yield from table(
        ("Work", "By", "Median", "Range", "Unit"),
        (
            (
                "" if index else work,
                each.by,
                number(each.median),
                f"{number(each.low)} to {number(each.high)}" if each.low < each.high else "",
                each.unit,
            )
            for work, group in by_work(run.figures).items()
            for index, each in enumerate(group)
        ),
    )
    yield from ("", "## Targets")
    yield from targets(outcomes(run.figures))
    if run.failures:
        yield from ("", "## Failures", "", *(f"- {failure}" for failure in run.failures))


def write_json(run: Run, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    rows = [dataclasses.asdict(each) for each in outcomes(run.figures)]
    (folder / "bench.json").write_text(
        json.dumps(dataclasses.asdict(run) | {"rows": rows}, indent=1)
    )


def write(run: Run, folder: Path) -> None:
    write_json(run, folder)
    text = "\n".join(markdown(run)) + "\n"
    (folder / "bench.md").write_text(text)
    print(text)
    has_chart = draw(run.figures, run.machine["hardware"], folder / "bench.svg")
    print(f"Wrote bench.json, bench.md{', bench.svg' * has_chart} in {folder}")


def main() -> None:
    source = Path(sys.argv[1])
    if source.suffix == ".json":
        saved = json.loads(source.read_text())
        figures = [Figure(**each) for each in saved["figures"]]
        write(Run(saved["machine"], figures, saved["failures"]), source.parent)
    else:
        figures = parsed("\n".join(Path(each).read_text() for each in sys.argv[1:]))
        print("\n".join(markdown(Run({}, merged(figures), []))))


if __name__ == "__main__":
    main()
