"""PyTorch and CuPy can't tell our pool from their own allocators."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import environment, run

pytestmark = pytest.mark.gpu
pytest.importorskip("torch")
pytest.importorskip("transformers")

SCRIPT = Path(__file__).with_name("allocator_cases.py")
CASES = re.findall(r"@case\ndef (\w+)", SCRIPT.read_text())


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """By allocator and case. They run in turn, as one case fills the GPU."""
    found = {}
    for allocator in "own", "ours":
        command = [sys.executable, SCRIPT, allocator, tmp_path_factory.mktemp(allocator)]
        done = subprocess.run(command, capture_output=True, text=True, env=environment())
        assert done.returncode == 0, done.stdout + done.stderr
        assert "can't be built" not in done.stderr
        found[allocator] = dict(map(json.loads, re.findall("^OUTCOME (.*)", done.stdout, re.M)))
    return found


@pytest.mark.parametrize("name", CASES)
def test_the_outcome_is_the_same(outcomes, name):
    own, ours = outcomes["own"][name], outcomes["ours"][name]
    if "missing" in own:
        pytest.skip(f"{own['missing']} is not installed")
    for each in own, ours:
        assert "error" not in each, each["error"]
        assert each["value"] is not False
    if name.startswith("memory_of"):
        assert ours["value"] <= 1.2 * own["value"]
    else:
        assert ours == own


def test_without_a_compiler_the_pool_serves_with_a_warning(tmp_path):
    code = """
        import os, sys, warnings
        os.environ.update(CXX="absent", XDG_CACHE_HOME=sys.argv[1])
        import torch, tonnage as tn, tonnage.torch

        with warnings.catch_warnings(record=True) as told:
            tn.torch.use_allocator()
        assert "no C++ compiler" in str(told[0].message)
        x = torch.ones(1 << 22, device="cuda")
        assert tn.memory_usage("cuda").live_bytes == x.nbytes
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            y = x
            for _ in range(20):
                y = y + 1
        assert tn.memory_usage("cuda").live_bytes < 4 * x.nbytes
        with tn.torch.region() as region:
            z = x * 3
        region.sleep()
        region.wake()
        graph.replay()
        print((y + z).max().item())
    """
    assert run(tmp_path, code, tmp_path) == "24.0"
