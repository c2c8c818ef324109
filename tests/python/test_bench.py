"""`make bench`: its verdicts, and a small run. No test asserts a speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import tonnage as tn
from support import environment

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
sys.path.append(str(BENCHMARKS))

from chart import bars, draw  # noqa: E402
from figures import Figure, merged, parsed, speeds  # noqa: E402
from programs import has  # noqa: E402
from rows import outcomes  # noqa: E402


def figure(work, by, value, unit="GB/s"):
    return Figure(work, by, unit, value, value, value)


def judged(*figures):
    return [
        (each.number, pytest.approx(each.value), each.verdict)
        for each in outcomes(figures)
        if each.value is not None
    ]


def test_every_row_is_listed_though_nothing_was_measured():
    rows = {(each.number, each.verdict) for each in outcomes([])}
    assert rows == {(number, "not measured") for number in range(1, 55) if number != 34}


@pytest.mark.parametrize(("speed", "verdict"), [(42, "FALLS SHORT"), (43, "met"), (49, "aim met")])
def test_a_transfer_is_held_against_the_link_of_its_moment(speed, verdict):
    links = figure("Link", "cudaMemcpy", 30), figure("Upload", "Link, before Tonnage", 50)
    assert judged(*links, figure("Upload", "Tonnage", speed)) == [(1, speed / 50, verdict)]


def test_a_rival_counts_at_its_best_setting():
    times = {"Tonnage": 10, "PyTorch": 600, "PyTorch, expandable segments": 190}
    figures = [figure("Grow to 8 GiB", by, time, "ms") for by, time in times.items()]
    assert judged(*figures) == [(15, 19, "FALLS SHORT")]


def test_a_store_is_held_against_the_rivals_defaults_and_their_best():
    times = {"Tonnage, from Python": 2, "a": 9, "b": 6, "a, tuned": 1}
    figures = [figure("Save to a store", by, time, "s") for by, time in times.items()]
    assert judged(*figures) == [(48, 3, "met"), (48, 0.5, "FALLS SHORT")]


def test_the_worst_size_of_copy_decides():
    times = {("4 B", "Tonnage"): 10, ("4 B", "cudaMemcpy"): 8}
    times |= {("1 GiB", "Tonnage"): 20, ("1 GiB", "cudaMemcpy"): 100}
    figures = [figure(f"One upload of {size}", by, us, "us") for (size, by), us in times.items()]
    assert judged(*figures) == [(11, 0.8, "FALLS SHORT")]


def test_less_memory_is_better():
    peaks = {"Tonnage": 1.07, "PyTorch, expandable segments": 1.05, "Tonnage, under a limit": 1.01}
    figures = [figure("gpt2-train: peak reserved", by, x, "of live") for by, x in peaks.items()]
    assert judged(*figures) == [
        (14, 0.02, "FALLS SHORT"),
        (14, 1.07, "aim missed"),
        (14, 1.01, "met"),
    ]


def test_repeats_give_their_median_and_whole_range():
    assert merged(figure("a", "b", x) for x in (9, 1, 2)) == [Figure("a", "b", "GB/s", 2, 1, 9)]


def test_a_wrong_result_gives_no_figure():
    with pytest.raises(RuntimeError, match="wrong"):
        speeds(1, lambda: 1, lambda result: result == 2)


def test_the_chart_sets_our_drop_in_beside_each_rivals_best_setting(tmp_path):
    times = {"Tonnage, from Python": 0.3, "Tonnage, other": 0.1, "Link": 0.2}
    times |= {"saver, slow": 9, "saver, quick": 4}
    figures = [
        figure("from_pretrained of a model", by, seconds, "s") for by, seconds in times.items()
    ]
    assert bars(figures, "from_pretrained of a model", "Tonnage, from Python") == {
        "Tonnage": 0.3,
        "saver": 4,
    }
    assert draw(figures, "a GPU", tmp_path / "bench.svg")
    assert "4.00 s" in (tmp_path / "bench.svg").read_text()


def test_a_run_writes_json_and_a_table(tmp_path):
    programs = Path(tn.__file__).parent / "bin"
    parts = ["--mib", "1", "--only", "command", "files", "host_conversions", "layouts", "decoding"]
    command = [sys.executable, BENCHMARKS / "bench.py", programs, tmp_path, *parts]
    done = subprocess.run(command, capture_output=True, text=True, env=environment(), timeout=600)
    assert done.returncode == 0, done.stderr
    run = json.loads((tmp_path / "bench.json").read_text())
    assert all(0 < each["low"] <= each["median"] <= each["high"] for each in run["figures"])
    assert {"Copy (host)", "Convert, mean (host)"} <= {each["work"] for each in run["figures"]}
    assert "| Convert, mean (host)" in (tmp_path / "bench.md").read_text()


@pytest.mark.skipif(
    not has("torch", "transformers", "accelerate", "gguf", "diffusers", "peft", "bitsandbytes"),
    reason="needs the models' libraries and the rivals",
)
def test_small_models_give_checked_figures_for_the_rows_of_residency(tmp_path):
    numbers = set(range(37, 48))
    command = [sys.executable, BENCHMARKS / "residency.py", "--small", "--inputs", tmp_path]
    command += "--rows", *map(str, numbers)
    settings = environment() | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, capture_output=True, text=True, env=settings, timeout=600)
    assert done.returncode == 0, done.stderr
    rows = outcomes(merged(parsed(done.stdout)))
    assert {each.number for each in rows if each.value is not None} == numbers
