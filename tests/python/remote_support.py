"""What the tests of URLs share: checkpoints that other tools wrote, and ways to compare them."""

import json
import traceback

import numpy as np
import pytest
import safetensors.numpy
from support import host


def weights(seed=0, rows=1024, count=3):
    """`count` matrices with rows of 4 KiB, and two tiny tensors."""
    random = np.random.default_rng(seed).random
    matrices = {f"w{at}": random((rows, 1024), np.float32) for at in range(count)}
    return matrices | {"small": np.arange(5) + seed, "none": np.zeros((0, 3))}


SMALL, LARGE = weights(rows=8), weights()
SMALL_FILE, LARGE_FILE = safetensors.numpy.save(SMALL), safetensors.numpy.save(LARGE)
INDEX = "model.safetensors.index.json"


def holds(loaded, arrays):
    def contents(x):
        x = x if isinstance(x, np.ndarray) else host(x) if x.nbytes else np.zeros(x.shape, x.dtype)
        return x.dtype, x.shape, x.tobytes()

    return set(loaded) == set(arrays) and all(
        contents(loaded[name]) == contents(x) for name, x in arrays.items()
    )


def put(server, data, name="model.safetensors"):
    """Replaces the file in one step, and returns its URL."""
    (server.folder / "new").write_bytes(data)
    (server.folder / "new").rename(server.folder / name)
    return f"{server.url}/{name}"


def write_shards(folder, arrays):
    """One for each tensor, named as transformers names them."""
    folder.mkdir(parents=True, exist_ok=True)
    files = {
        name: f"model-{at:05}-of-{len(arrays):05}.safetensors" for at, name in enumerate(arrays, 1)
    }
    for name, file in files.items():
        safetensors.numpy.save_file({name: arrays[name]}, folder / file)
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": files}))
    return folder


def is_past_the_header(request):
    return request.command == "GET" and request.start > 0


def error_of(kind, call, *arguments, **options):
    """All that Python would print of the exception and its causes, without the lines of code."""
    with pytest.raises(kind) as caught:
        call(*arguments, **options)
    error, lines = caught.value, []
    while error:
        lines += [*traceback.format_exception_only(error), repr(error.args)]
        error = error.__cause__ or error.__context__
    return "\n".join(lines)
