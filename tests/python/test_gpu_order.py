"""Order and lifetime beside other libraries' streams. Slow work makes a missing wait show."""

import gc
import weakref

import numpy as np
import pytest
import tonnage as tn
from support import run, slow_work

pytestmark = pytest.mark.gpu
torch = pytest.importorskip("torch")
pytest.importorskip("tonnage.torch")
SIZE = 1 << 20


@pytest.fixture(autouse=True)
def warm():
    """A kernel's first launch waits for the whole GPU, which would hide what is tested."""
    tn.Stream()
    x = torch.zeros(SIZE, device="cuda").fill_(1)
    (x.clone() == 1).all().item()
    torch.cuda._sleep(1)
    torch.cuda.synchronize()


def only(x):
    return set(np.unique(np.asarray(tn.to(x, "cpu", "float32"))).tolist())


def test_streams_and_events():
    first, second = tn.Stream(), tn.Stream("cuda:0")
    s = tn.Storage(SIZE, device="cuda", stream=first).fill_(0)
    slow_work(first.handle)
    s.fill_(1, stream=first)
    event = first.record()
    assert (event.done(), first.idle(), second.idle()) == (False, False, True)
    second.wait(event)
    clone = s.clone(stream=second)
    second.synchronize()
    assert (event.done(), only(clone)) == (True, {1})
    assert (
        len({first, second, tn.Stream.legacy(), tn.Stream.legacy(0), tn.Stream.per_thread()}) == 4
    )


@pytest.mark.parametrize("call_stream", [lambda: None, tn.Stream, torch.cuda.Stream])
@pytest.mark.parametrize("current", [torch.cuda.Stream, torch.cuda.default_stream])
@pytest.mark.parametrize("pinned", [False, True])
def test_calls_follow_pytorchs_current_stream(call_stream, current, pinned):
    ones, stream = torch.ones(SIZE, device="cuda"), call_stream()
    x = torch.zeros(SIZE, pin_memory=True) if pinned else torch.zeros_like(ones)
    dst = tn.Storage(SIZE, "float16", "pinned")
    calls = [
        lambda: tn.copy(dst, x, stream) or dst,
        lambda: tn.copy_many([dst[:5], dst[5:]], [x[:5], x[5:]], stream) or dst,
        lambda: tn.to(x, "cuda", "float16", stream),
        lambda: tn.from_dlpack(x).clone(stream=stream),
    ]
    for call in calls:
        x.zero_()
        torch.cuda.synchronize()
        with torch.cuda.stream(current()):
            slow_work(torch.cuda.current_stream())
            x.copy_(ones, non_blocking=True)
            result = call()
        assert only(result) == {1}


def test_calls_follow_cupys_current_stream():
    cupy = pytest.importorskip("cupy")
    x = cupy.zeros(SIZE, "float32")
    x.fill(0)
    for value, stream in enumerate([None, tn.Stream(), cupy.cuda.Stream(non_blocking=True)], 1):
        with cupy.cuda.Stream(non_blocking=True) as current:
            slow_work(current.ptr)
            x.fill(value)
            assert only(tn.to(x, dtype="float16", stream=stream)) == {value}


@pytest.mark.parametrize("where", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_pytorch_source_may_be_dropped_while_its_copy_waits(where):
    stream, dst = tn.Stream(), tn.Storage(SIZE, device="cuda").fill_(0)
    src = torch.ones(SIZE, **where)
    alive = weakref.ref(src.untyped_storage())
    slow_work(stream.handle)
    tn.copy(dst, src, stream)
    assert not stream.idle()
    del src
    twos = [torch.full([SIZE], 2.0, **where) for _ in range(2)]
    stream.synchronize()
    assert (only(dst), only(twos[0]), alive()) == ({1}, {2}, None)


def test_our_pinned_source_may_be_dropped_while_its_copy_waits():
    stream, dst = tn.Stream(), tn.Storage(SIZE, device="cuda")
    src = tn.Storage(SIZE, device="pinned").fill_(1)
    slow_work(stream.handle)
    dst.copy_(src, stream=stream)
    del src
    tn.Storage(SIZE, device="pinned").fill_(2)
    assert only(dst) == {1}


def read_with_torch(s):
    with torch.cuda.stream(torch.cuda.Stream()):
        return torch.from_dlpack(s).cpu()


def read_with_cupy(s):
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        return cupy.from_dlpack(s).get()


def read_by_interface(s):
    with torch.cuda.stream(torch.cuda.Stream()):
        return torch.as_tensor(s, device="cuda").cpu()


@pytest.mark.parametrize(
    ("device", "read"),
    [
        *(("cuda", read) for read in (read_with_torch, read_with_cupy, read_by_interface)),
        *(("pinned", read) for read in (np.array, lambda s: np.from_dlpack(s).copy())),
    ],
)
def test_an_export_follows_the_work_on_its_storage(device, read):
    stream, s = tn.Stream(), tn.Storage(SIZE, device=device).fill_(0)
    read(s)
    slow_work(stream.handle)
    s.fill_(1, stream=stream)
    assert only(read(s)) == {1}


def test_exported_memory_is_not_reused_before_the_consumers_work_ends():
    stream, side = tn.Stream(), torch.cuda.Stream()
    with torch.cuda.stream(side):
        result = torch.empty(SIZE, device="cuda")
        x = torch.from_dlpack(tn.Storage(SIZE, device="cuda", stream=stream).fill_(1))
        slow_work(side)
        result.copy_(x)
        del x
    tn.Storage(SIZE, device="cuda", stream=stream).fill_(2, stream=stream)
    side.synchronize()
    assert only(result) == {1}


def test_a_callers_stream_may_be_destroyed_at_once():
    cupy = pytest.importorskip("cupy")
    kept = []
    for value in range(3):
        handle = cupy.cuda.runtime.streamCreateWithFlags(1)
        slow_work(handle)
        kept.append(tn.Storage(SIZE, device="cuda", stream=handle).fill_(value, stream=handle))
        cupy.cuda.runtime.streamDestroy(handle)
        with cupy.cuda.Stream(non_blocking=True) as stream:
            kept.append(kept[-1].clone().fill_(value, stream=stream))
            cupy.from_dlpack(kept[-1])
        alive = weakref.ref(stream)
        del stream
    assert [only(each) for each in kept] == [{0}, {0}, {1}, {1}, {2}, {2}]
    del kept
    tn.trim("cuda")
    gc.collect()
    assert alive() is None


def test_a_copy_joins_pytorchs_graph_and_a_wait_is_refused():
    src, dst = torch.zeros(8, pin_memory=True), torch.zeros(8, dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        tn.copy(dst, src, torch.cuda.current_stream())
        with pytest.raises(RuntimeError, match="captured"):
            tn.copy(dst, src)
    for value in 1, 2:
        src.fill_(value)
        graph.replay()
        assert dst.tolist() == [value] * 8


def test_pytorch_runs_on_our_pool(tmp_path):
    code = """
        import torch, tonnage as tn, tonnage.torch
        from support import slow_work

        tn.torch.use_allocator()
        tn.torch.use_allocator()
        x = torch.ones(1 << 24, device="cuda")
        assert tn.memory_usage("cuda").live_bytes == x.nbytes
        assert torch.empty(0, device="cuda").sum().item() == 0

        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            slow_work(side)
            y = x.clone()
        x.record_stream(side)
        del x
        twos = torch.full([1 << 24], 2.0, device="cuda")
        side.synchronize()
        assert y.max().item() == 1

        try:
            torch.empty(1 << 40, device="cuda")
            raise AssertionError("it fit")
        except RuntimeError as error:
            assert str(error).startswith("CUDA out of memory. cuda:0: can't allocate 4.0 TiB")

        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            z = (y + 1) * 3
        y.fill_(4)
        others = [torch.zeros_like(y) for _ in range(3)]
        graph.replay()
        assert z.min().item() == 15 and not any(each.any() for each in others)

        del y, z, twos, others
        before = tn.memory_usage("cuda").reserved_bytes
        torch.cuda.empty_cache()
        print(tn.memory_usage("cuda").reserved_bytes < before)
    """
    assert run(tmp_path, code) == "True"
    with pytest.raises(RuntimeError, match="before the first use of a GPU"):
        tn.torch.use_allocator()


def test_cupy_runs_on_our_pool():
    cupy = pytest.importorskip("cupy")
    pytest.importorskip("tonnage.cupy")
    default = cupy.cuda.get_allocator()
    tn.trim("cuda")
    before = tn.memory_usage("cuda").live_bytes
    tn.cupy.use_allocator()
    try:
        with cupy.cuda.Stream(non_blocking=True):
            x = cupy.arange(SIZE, dtype="int32")
            assert tn.memory_usage("cuda").live_bytes - before == x.nbytes
            assert (int(x.max()), cupy.empty(0).size) == (SIZE - 1, 0)
        with pytest.raises(MemoryError, match="can't allocate"):
            cupy.empty(1 << 40)
    finally:
        cupy.cuda.set_allocator(default)
    del x
    assert tn.memory_usage("cuda").live_bytes == before
