import os

import hypothesis
import pytest
import tonnage as tn
from support import examples

os.environ["HF_HUB_OFFLINE"] = "1"  # bitsandbytes would fetch a kernel when it is imported.

hypothesis.settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=examples(100)
)
hypothesis.settings.load_profile("seeded")

DEVICES = ["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("pinned", "cuda:0"))]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not tn.cuda.is_available():
        pytest.skip("there is no GPU")


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    return request.param


@pytest.fixture(params=DEVICES, scope="session")
def other_device(request):
    return request.param
