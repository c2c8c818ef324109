"""What programs ask of PyTorch's and CuPy's allocators. It prints each case's outcome as JSON.

It takes "own" or "ours", a folder, and optionally the names of the cases to run.
"""

import gc
import importlib
import json
import os
import sys
import traceback
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"  # Deterministic algorithms need it.

import tonnage as tn
import tonnage.torch
import tonnage.transformers
import torch
import transformers
from support import slow_work

MIB = 1 << 20
CASES = {}


def case(function):
    CASES[function.__name__] = function
    return function


def raised(call, *classes):
    try:
        call()
    except classes:
        return True
    return False


def reserved_mib():
    gc.collect()
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() // MIB


def gpt2(seed=0, **config):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(n_layer=2, loss_type="ForCausalLM", **config)
    with torch.device("cuda"):
        return transformers.GPT2LMHeadModel(config)


def tokens(length=64):
    return torch.arange(2 * length, device="cuda").view(2, length) * 7


def captured(work, pool=None):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool=pool):
        result = work()
    return graph, result


@case
def statistics():
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    kept = [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (1, 32 * MIB)]
    seen = [torch.cuda.memory_allocated() - before, torch.accelerator.memory_allocated() - before]
    assert torch.cuda.memory_reserved() >= torch.cuda.memory_allocated()
    del kept
    torch.cuda.memory_summary()
    return [*seen, torch.cuda.max_memory_allocated() - before, sorted(torch.cuda.memory_stats())]


@case
def profiler():
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True
    ) as profile:
        kept = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda")
    return sum(each.self_device_memory_usage for each in profile.key_averages()) == kept.nbytes


@case
def snapshot():
    torch.cuda.memory._record_memory_history(stacks="python")
    kept = torch.empty(3 * MIB, dtype=torch.uint8, device="cuda")
    taken = torch.cuda.memory._snapshot()
    torch.cuda.memory._record_memory_history(None)
    blocks = [block for segment in taken["segments"] for block in segment["blocks"]]
    (block,) = [each for each in blocks if each["address"] == kept.data_ptr()]
    (entry,) = [each for each in taken["device_traces"][0] if each["action"] == "alloc"]
    return block["state"], block["requested_size"], block["frames"][0]["name"], entry["size"]


@case
def zero_bytes():
    pointers = [torch.cuda.caching_allocator_alloc(0) for _ in range(2)]
    for pointer in pointers:
        torch.cuda.caching_allocator_delete(pointer)
    return pointers


@case
def record_stream_on_other_memory():
    side = torch.cuda.Stream()
    torch.from_dlpack(tn.Storage(32 * MIB, "uint8", "cuda")).record_stream(side)
    side.synchronize()
    tn.memory_usage("cuda")
    slow_work(side)
    first = torch.empty(32 * MIB, dtype=torch.uint8, device="cuda").data_ptr()
    return torch.empty(32 * MIB, dtype=torch.uint8, device="cuda").data_ptr() == first


@case
def out_of_memory():
    told = []
    torch._C._cuda_attach_out_of_memory_observer(lambda *figures: told.append(figures[0]))
    return raised(lambda: torch.empty(1 << 40, device="cuda"), torch.OutOfMemoryError), told[:]


@case
def convolution_under_a_limit():
    total = torch.cuda.get_device_properties(0).total_memory
    limit = (reserved_mib() + 700) * MIB
    torch.cuda.set_per_process_memory_fraction(limit / total)
    try:
        assert abs(torch.cuda.get_per_process_memory_fraction() * total - limit) < MIB
        x = torch.ones(16, 64, 256, 256, device="cuda")
        value = torch.conv2d(x, torch.ones(64, 64, 3, 3, device="cuda"), padding=1)[0, 0, 9, 9]
        return value.item(), raised(lambda: x.repeat(3, 1, 1, 1), torch.OutOfMemoryError)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@case
def cudnn_benchmark():
    with torch.backends.cudnn.flags(enabled=True, benchmark=True):
        x = torch.ones(4, 8, 32, 32, device="cuda")
        return round(torch.conv2d(x, torch.ones(8, 8, 3, 3, device="cuda")).max().item())


@case
def from_pretrained():
    gpt2(vocab_size=1000).save_pretrained(FOLDER)
    model = transformers.AutoModelForCausalLM.from_pretrained(FOLDER, device_map="cuda")
    return model(tokens()).logits.sum().item()


@case
def lightning_monitor():
    from lightning.pytorch.accelerators import CUDAAccelerator

    return sorted(CUDAAccelerator().get_device_stats("cuda:0"))


@case
def training():
    torch.use_deterministic_algorithms(True)
    model, losses = gpt2(), []
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    for length in 32, 128, 64, 96:
        loss = model(tokens(length), labels=tokens(length)).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    torch.use_deterministic_algorithms(False)
    return losses


def chain(x):
    for _ in range(64):
        x = x + 1
    return x


@case
def memory_of_a_chain():
    x = torch.zeros(8 * MIB, device="cuda")
    before = reserved_mib()
    graph, y = captured(lambda: chain(x))
    taken = reserved_mib() - before
    others = [torch.zeros_like(x) for _ in range(3)]
    x.fill_(1)
    graph.replay()
    assert y.min().item() == y.max().item() == 65 and not any(each.any() for each in others)
    del graph, y, others
    return taken


@case
def memory_of_a_shared_pool():
    x, pool = torch.zeros(8 * MIB, device="cuda"), torch.cuda.graph_pool_handle()
    before = reserved_mib()
    graphs = [captured(lambda at=at: chain(x + at).max(), pool) for at in range(8)]
    taken = reserved_mib() - before
    for at, (graph, y) in enumerate(graphs):
        graph.replay()
        assert y.item() == 64 + at
    return taken


@case
def memory_of_a_models_graph():
    model, given = gpt2().eval().requires_grad_(False), tokens(512)
    captured(lambda: model.transformer.h[0].mlp(model.transformer.wte(given)))  # For cuBLAS.
    before = reserved_mib()
    graph, logits = captured(lambda: model(given, use_cache=False).logits)
    taken = reserved_mib() - before
    graph.replay()
    torch.testing.assert_close(logits, model(given, use_cache=False).logits)
    return taken


@case
def mem_pool():
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        x = torch.ones(MIB, device="cuda")
    return x.sum().item(), pool.use_count(), len(pool.snapshot())


@case
def compiled_graphs():
    """The branch makes the tree of graphs go back to an earlier state of its pool."""

    def work(x, is_left):
        y = x * 2 + 1
        torch._dynamo.graph_break()
        return y + 3 if is_left else y * 5

    fast = torch.compile(work, backend="cudagraphs")
    results = []
    for step in range(12):
        torch.compiler.cudagraph_mark_step_begin()
        x = torch.full([MIB], float(step), device="cuda")
        results.append(fast(x, step < 4 or step > 8).max().item())
    manager = torch._inductor.cudagraph_trees.get_container(0).tree_manager
    outcome = results, manager.debug_checkpointing_counter > 0
    torch._dynamo.reset()
    return outcome


@case
def a_model_sleeps():
    with tn.torch.region("model") as region:
        model = gpt2().eval().requires_grad_(False)
    given = tokens()
    graph, logits = captured(lambda: model(given, use_cache=False).logits)
    graph.replay()
    expected = logits.clone()
    size = sum(each.nbytes for each in model.parameters())
    reserved_mib()
    free = torch.cuda.mem_get_info()[0]
    region.sleep()
    assert tn.torch.region("model").is_asleep and torch.cuda.mem_get_info()[0] >= free + size
    assert raised(lambda: tn.to(model.lm_head.weight, "cpu"), RuntimeError)
    other = gpt2(1)
    assert not torch.equal(other(given).logits, expected)

    reserved_mib()
    crowd = torch.empty(torch.cuda.mem_get_info()[0] - size // 2, dtype=torch.uint8, device="cuda")
    assert raised(region.wake, torch.OutOfMemoryError) and region.is_asleep
    del crowd
    region.wake()
    logits.zero_()
    graph.replay()
    is_same = torch.equal(logits, expected)
    model = graph = None
    reserved_mib()
    return is_same, region.memory_usage().reserved_bytes


@case
def regions_nest():
    with tn.torch.region("outer") as outer:
        x = torch.ones(MIB, 16, device="cuda")
        torch.ones(MIB, device="cuda")
        with tn.torch.region("inner") as inner:
            y = (x.T @ x).clone()
            graph, z = captured(lambda: y + 1)
            with torch.cuda.stream(side := torch.cuda.Stream()):
                (x.T @ x).sum().item()
        outer.sleep(keep=False)
        assert raised(lambda: torch.ones(1, device="cuda"), RuntimeError)
        graph.replay()
        assert z[0, 0].item() == MIB + 1
        outer.wake()
    inner.sleep()
    # Neither holds a workspace of cuBLAS's, or the generator's state for graphs.
    value = (x.fill_(2).T @ x)[0, 0].item()
    with torch.cuda.stream(side):
        (x.T @ x).sum().item()
    captured(lambda: torch.rand(9, device="cuda"))[0].replay()
    inner.wake()
    return value, y[0, 0].item()


def train_with_libraries():
    """Uses cuBLAS, cuBLASLt, cuDNN, cuFFT and cuSOLVER, forwards and backwards."""
    x = torch.ones(4, 16, 256, device="cuda")
    layers = [
        torch.nn.Linear(256, 256, device="cuda"),
        torch.nn.Conv1d(16, 16, 3, padding=1, device="cuda"),
        torch.nn.TransformerEncoderLayer(256, 4, device="cuda"),
        torch.nn.LSTM(256, 256, 2, dropout=0.1, device="cuda"),
    ]
    y = torch.nn.Sequential(*layers)(x)[0]
    solved = torch.linalg.solve(torch.eye(16, device="cuda") * 2, y[0])
    (torch.fft.rfft(y).abs().sum() + solved.sum()).backward()
    tall = torch.ones(1 << 16, 64, device="cuda", dtype=torch.float16)  # Its sum is split.
    torch.addmm(tall[0], tall.T, tall / 4096) + tall.T @ (tall / 4096)
    return y.sum().item()


@case
def first_passes_within_a_region():
    """Another model trains while they sleep, and draws the numbers that it would anyway."""

    def reseeded():
        torch.manual_seed(1)
        return train_with_libraries()

    def after_a_compiled_graph():
        torch._inductor.cudagraph_trees.clear_cublass_cache()
        return train_with_libraries()

    def without_autograds_thread():
        with torch.autograd.set_multithreading_enabled(False):
            return train_with_libraries()

    def inferring():
        with torch.inference_mode():
            rnn = torch.nn.GRU(8, 8, 2, dropout=0.5, device="cuda")
            value = rnn(torch.ones(3, 8, device="cuda"))[0].sum().item()
        torch.manual_seed(2)  # Renews the dropout's state: training refuses an inference tensor.
        return value

    importlib.import_module("torch._inductor.cudagraph_trees")
    left = []
    for stream in torch.cuda.current_stream(), torch.cuda.Stream():
        for first in reseeded, after_a_compiled_graph, without_autograds_thread, inferring:
            with torch.cuda.stream(stream):
                torch.manual_seed(0)
                expected = first(), train_with_libraries()
                torch.manual_seed(0)
                torch._C._cuda_clearCublasWorkspaces()
                with tn.torch.region("first passes") as region:
                    value = first()
                reserved_mib()
                left.append(region.memory_usage().live_bytes)
                region.sleep(keep=False)
                torch.testing.assert_close(
                    (value, train_with_libraries()), expected, atol=1e-2, rtol=1e-4
                )
                region.wake()
    assert not any(left), left
    return True


@case
def operations_on_sleeping_tensors_raise():
    x = torch.ones(8, 64, device="cuda", requires_grad=True)
    with tn.torch.region("guarded") as region:
        layer = torch.nn.Linear(64, 64, device="cuda")
    with tn.torch.region("beside") as beside:
        other, pending = torch.ones(9, device="cuda"), x.exp().sum()
    pending = pending.clone()  # Only what its graph has saved sleeps.
    expected, row = layer(x), layer.weight.detach()[3]
    loss = layer(x).sum()
    beside.sleep()
    region.sleep()
    for call in lambda: layer(x), row.cpu, lambda: row * 2, lambda: repr(row), loss.backward:
        assert raised(call, RuntimeError)
    assert x.sum().item() == x.numel()
    region.wake()
    assert raised(other.sum, RuntimeError) and raised(pending.backward, RuntimeError)
    beside.wake()
    return torch.equal(layer(x), expected) and other.sum().item() == 9


@case
def pretrained_models_lie_in_a_region():
    gpt2().save_pretrained(FOLDER)
    sizes = []
    for at, load in enumerate(
        [
            lambda: transformers.GPT2Model.from_pretrained(FOLDER, device_map="cuda"),
            lambda: tonnage.transformers.from_pretrained(transformers.AutoModelForCausalLM, FOLDER),
        ]
    ):
        with tn.torch.region(f"pretrained {at}") as region:
            model = load()
        region.sleep()
        weights = list(model.parameters())
        sizes.append(sum(not raised(lambda x=x: tn.to(x, "cpu"), RuntimeError) for x in weights))
        region.wake()
    return sizes == [0, 0]


@case
def a_mem_pool_with_its_own_allocator():
    allocator = tonnage.torch._allocator.pluggable("tonnage_torch_allocate")
    pool = torch.cuda.MemPool(allocator.allocator())
    before = tn.memory_usage("cuda").live_bytes
    with torch.cuda.use_mem_pool(pool):
        first = torch.ones(8 * MIB, device="cuda").data_ptr()
        is_reused = torch.ones(8 * MIB, device="cuda").data_ptr() == first
    held = tn.memory_usage("cuda").live_bytes - before
    del pool
    return is_reused, held, tn.memory_usage("cuda").live_bytes - before


@case
def nccl_to_the_host():
    tn.torch.save_file({"x": torch.arange(5.0)}, FOLDER / "x.safetensors")
    torch.distributed.init_process_group("nccl", f"file://{FOLDER}/store", rank=0, world_size=1)
    try:
        x = tn.torch.load_file(FOLDER / "x.safetensors", group=torch.distributed.group.WORLD)["x"]
    finally:
        torch.distributed.destroy_process_group()
    return x.device.type, x.tolist()


def get_cupy():
    import cupy
    import tonnage.cupy

    if IS_OURS:
        tonnage.cupy.use_allocator()
    return cupy


@case
def cupy_textures():
    cupy = get_cupy()
    texture, runtime = cupy.cuda.texture, cupy.cuda.runtime
    channel = texture.ChannelFormatDescriptor(32, 0, 0, 0, runtime.cudaChannelFormatKindFloat)
    arrays = [cupy.empty(16, "float32") for _ in range(8)]
    for x in arrays:
        resource = texture.ResourceDescriptor(
            runtime.cudaResourceTypeLinear, arr=x, chDesc=channel, sizeInBytes=x.nbytes
        )
        texture.TextureObject(resource, texture.TextureDescriptor())
    return {x.data.ptr % 512 for x in arrays} == {0}


@case
def cupy_out_of_memory():
    cupy = get_cupy()
    limit = (reserved_mib() * IS_OURS + 300) * MIB
    cupy.get_default_memory_pool().set_limit(limit)
    tn.set_memory_limit("cuda", limit)
    gc.disable()
    try:
        for _ in range(4):
            cycle = [cupy.empty(200 * MIB, "uint8")]
            cycle.append(cycle)
            del cycle
        return raised(lambda: cupy.empty(1 << 40), cupy.cuda.memory.OutOfMemoryError)
    finally:
        gc.enable()
        tn.set_memory_limit("cuda", None)


def outcome(name):
    try:
        return {"value": CASES[name]()}
    except ModuleNotFoundError as error:
        return {"missing": error.name}
    except Exception:
        return {"error": traceback.format_exc()}


if __name__ == "__main__":
    IS_OURS, FOLDER = sys.argv[1] == "ours", Path(sys.argv[2])
    if IS_OURS:
        tn.torch.use_allocator()
    torch.cuda.init()
    for name in sys.argv[3:] or CASES:
        print("OUTCOME", json.dumps([name, outcome(name)]), flush=True)
