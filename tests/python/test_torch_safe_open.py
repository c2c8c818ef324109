"""`safe_open`, against that of safetensors."""

import concurrent.futures
import multiprocessing
import os
import random

import numpy as np
import pytest
import tonnage as tn
import torch_support
from hypothesis import given, settings
from hypothesis import strategies as st
from support import examples
from torch_support import ALL_DTYPES, assert_ordinary, bytes_of, outcome, tensors, torch

safetensors = pytest.importorskip("safetensors")
save_file = pytest.importorskip("safetensors.torch").save_file
device = torch_support.device

STORED = [x for x in ALL_DTYPES if x != torch.complex128] + [torch.float8_e8m0fnu]
TEXT = st.text("ab.B_0é", max_size=3)
BACKENDS = st.sampled_from(["mmap", "pread"])
BOUNDS = st.none() | st.integers(-5, 5)
ROWS = st.lists(st.integers(-3, 3), max_size=3)
PARTS = st.one_of(
    st.integers(-4, 4),
    st.builds(slice, BOUNDS, BOUNDS, st.none() | st.integers(-1, 3)),
    st.builds(slice, st.integers(0, 1), st.integers(1, 3)),
    st.sampled_from([..., None, True, np.int64(1), torch.tensor(1), 1.5, "a"]),
    st.sampled_from([torch.tensor([True, False, True]), torch.tensor([[0, 1]]), np.array([2, 0])]),
    ROWS,
    ROWS.map(lambda rows: torch.tensor(rows, dtype=torch.int64)),
)
INDICES = PARTS | st.lists(PARTS, max_size=4).map(tuple)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("safe_open") / "a.safetensors"


def seen(x):
    if isinstance(x, np.ndarray):
        return type(x), x.dtype, x.shape, x.flags.writeable, x.tobytes()
    return type(x), x.dtype, x.shape, x.device, bytes_of(x)


@given(
    state=st.dictionaries(TEXT, tensors(STORED, any_layout=False), min_size=1, max_size=5),
    metadata=st.none() | st.dictionaries(TEXT, TEXT),
    backend=BACKENDS,
)
def test_it_lists_and_reads_what_safetensors_does(path, device, state, metadata, backend):
    save_file(state, path, metadata)
    ours = tn.safe_open(path, "pt", device, backend=backend)
    with ours as actual, safetensors.safe_open(path, "pt", device) as expected:
        assert (actual.keys(), actual.metadata()) == (expected.keys(), expected.metadata())
        # Empty tensors at one offset come from safetensors in no fixed order.
        orders = [[n for n in x.offset_keys() if state[n].numel()] for x in (actual, expected)]
        assert orders[0] == orders[1]
        everything = actual.get_tensors()
        assert list(everything) == actual.offset_keys()
        for name in expected.keys():  # noqa: SIM118
            tensor, part, theirs = (
                actual.get_tensor(name),
                actual.get_slice(name),
                expected.get_slice(name),
            )
            assert seen(tensor) == seen(everything[name]) == seen(expected.get_tensor(name))
            assert (part.get_shape(), part.get_dtype()) == (theirs.get_shape(), theirs.get_dtype())
            if backend == "pread":
                assert_ordinary(tensor)


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@pytest.mark.parametrize("framework", ["pt", "np"])
@settings(max_examples=examples(600))
@given(
    shape=st.sampled_from([(3, 4, 5), (3, 3), (3,), (), (0, 3)]), index=INDICES, backend=BACKENDS
)
def test_a_slice_takes_every_index_that_safetensors_does(
    path, device, framework, shape, index, backend
):
    whole = torch.arange(np.prod(shape), dtype=torch.float32).view(shape)
    path = path.with_name(f"{shape}.safetensors")
    if not path.exists():
        save_file({"x": whole}, path)
    place = device if framework == "pt" else "cpu"
    theirs = safetensors.safe_open(path, framework).get_slice("x")
    try:
        expected = theirs[index]
    except BaseException as error:  # For NumPy, safetensors panics on some empty slices.
        expected = error if isinstance(error, Exception) else RuntimeError(error)
    if place != "cpu" and isinstance(expected, Exception):
        return  # A bad index in a GPU's kernel would end the context.
    actual = outcome(
        tn.safe_open(path, framework, place, backend=backend).get_slice("x").__getitem__, index
    )
    if isinstance(actual, IndexError) and isinstance(expected, torch.Tensor):
        # PyTorch doesn't check a list of rows if the result is empty.
        rows = index[0] if isinstance(index, tuple) else index
        assert expected.numel() == 0
        assert any(not -shape[0] <= row < shape[0] for row in rows)
    elif not isinstance(expected, Exception):
        assert seen(actual) == seen(expected if framework == "np" else expected.to(place))
    elif framework == "pt":  # Of several faults, either may be named.
        single = not isinstance(index, tuple)
        assert isinstance(actual, type(expected) if single else Exception)
    elif isinstance(actual, Exception):
        assert isinstance(actual, safetensors.SafetensorError)
    else:  # It accepts more than safetensors does, and then indexes as NumPy does.
        parts = index if isinstance(index, tuple) else (index,)
        is_one = [x is True or (torch.is_tensor(x) and x.numel() == 1) for x in parts]
        parts = tuple(int(x) if one else x for x, one in zip(parts, is_one, strict=True))
        assert seen(actual) == seen(np.asarray(whole.numpy()[parts]))


def closed(file):
    with file:
        return file


@pytest.mark.parametrize(
    "fail",
    [
        lambda call, path: call(path.parent / "absent", "pt"),
        lambda call, path: call(path.parent, "pt"),
        lambda call, path: call(__file__, "pt"),
        lambda call, path: call(3, "pt"),
        lambda call, path: call(path),
        lambda call, path: call(path, 1),
        lambda call, path: call(path, "other"),
        lambda call, path: call(path, "pt", "other"),
        lambda call, path: call(path, "np", "cuda"),
        lambda call, path: call(path, "pt", backend="other"),
        lambda call, path: call(path, "pt").get_tensor("absent"),
        lambda call, path: call(path, "pt").get_slice("absent"),
        lambda call, path: call(path, "pt").get_tensor(1),
        lambda call, path: call(path, "np").get_tensor("scale"),
        lambda call, path: closed(call(path, "pt")).keys(),
        lambda call, path: closed(call(path, "pt")).get_tensor("x"),
    ],
)
def test_errors_have_the_classes_of_safetensors(tmp_path, fail):
    for name in "a.safetensors", "b.safetensors":
        save_file({"x": torch.ones(2), "scale": torch.ones(2).to(STORED[-1])}, tmp_path / name)
    expected = outcome(fail, safetensors.safe_open, tmp_path / name)
    assert isinstance(expected, Exception)
    assert isinstance(outcome(fail, tn.safe_open, tmp_path / name), type(expected))


@pytest.fixture
def many(tmp_path):
    """The orders of its names and of its data differ."""
    dtypes = torch.float32, torch.int16
    state = {f"t{at}": torch.full((50_000,), at, dtype=dtypes[at % 2]) for at in range(200)}
    save_file(state, tmp_path / "many.safetensors")
    return tmp_path / "many.safetensors"


def is_right(file, name):
    return bool((file.get_tensor(name) == int(name[1:])).all())


@pytest.mark.parametrize("order", ["keys", "offset_keys"])
def test_it_reads_ahead_of_a_program_that_reads_in_order(many, device, order):
    file = tn.safe_open(many, "pt", device)
    names = getattr(file, order)()
    assert all(is_right(file, name) for name in (10 * names)[:-1])
    os.truncate(many, 0)
    assert is_right(file, names[-1])  # It has been read already.
    with pytest.raises(safetensors.SafetensorError, match="shrank"):
        file.get_tensor(names[0])


def test_any_order_and_any_threads_get_tensors_of_their_own(many, device):
    file, draw = tn.safe_open(many, "pt", device), random.Random(0)
    names = [name for _ in range(40) for name in file.keys()[draw.randrange(200) :][:9]]
    for name in names:
        assert file.get_tensor(name).add_(1)[-1] == int(name[1:]) + 1
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        assert all(threads.map(lambda name: is_right(file, name), file.keys() + names))


def test_tensors_that_were_read_ahead_follow_the_mode_of_their_own_call(many):
    file = tn.safe_open(many, "pt")
    with torch.inference_mode():
        assert all(file.get_tensor(name).is_inference() for name in file.keys()[:5])
    assert not file.get_tensor(file.keys()[5]).is_inference()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_worker_goes_on_where_its_parent_was_reading(many):
    file = tn.safe_open(many, "np")
    assert all(is_right(file, name) for name in file.keys()[:5])

    def work():
        assert all(is_right(file, name) for name in file.keys()[5:])

    worker = multiprocessing.get_context("fork").Process(target=work)
    worker.start()
    worker.join(60)
    assert worker.exitcode == 0


def test_a_slice_outlasts_its_file_and_reads_only_its_part(many):
    with tn.safe_open(many, "pt") as file:
        part = file.get_slice("t4")
    for index in slice(10, 20), list(range(10)):
        assert part[index].untyped_storage().nbytes() == 40
