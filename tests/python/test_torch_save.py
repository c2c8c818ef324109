"""tonnage.torch.save and save_async, held to torch.load and to zipfile."""

import argparse
import collections
import copy
import gc
import io
import os
import pickle
import threading
import weakref
import zipfile

import pytest
import tonnage as tn
import torch_support
from hypothesis import given
from support import run, slow_work
from torch_support import assert_same, describe, ours, tensors, torch

device = torch_support.device


def save_and_wait(state, path, **options):
    return ours.save_async(state, path, **options).result()


each_save = pytest.mark.parametrize("save", [ours.save, save_and_wait])


@given(x=tensors())
def test_any_tensor_comes_back_as_from_torch_save(tmp_path_factory, device, x):
    path = tmp_path_factory.getbasetemp() / "x.pt"
    torch.save(x := x.to(device), path)
    expected = describe(torch.load(path))
    ours.save(x, path)
    assert describe(torch.load(path)) == expected


@each_save
def test_a_nested_state_keeps_its_ties_and_its_crcs(tmp_path, device, save):
    base = torch.randn(1500, 1001, device=device)
    state = {
        "tied": collections.OrderedDict(a=base, b=base, row=base[3], turned=base.T),
        "host": [torch.nn.Parameter(torch.ones(3)), torch.empty(0), torch.get_rng_state()],
        "odd": (
            torch.eye(3).to_sparse(),
            torch.ones(2, device="meta"),
            torch.ones(2).mul(1j).conj(),
        ),
        "step": 7,
    }
    save(state, path := tmp_path / "état.pt")
    assert zipfile.ZipFile(path).testzip() is None
    for loaded in torch.load(path), torch.load(path, mmap=True), ours.load(path):
        assert loaded.pop("odd")[0].to_dense().trace() == 3
        assert_same(loaded, {key: x for key, x in state.items() if key != "odd"})
        assert len({x.untyped_storage().data_ptr() for x in loaded["tied"].values()}) == 1
    assert torch.load(path)["odd"][2].tolist() == [-1j, -1j]
    assert tn.load(path, key="tied")["row"].tolist() == base[3].tolist()


def test_other_objects_and_pytorchs_options_work(tmp_path):
    path = tmp_path / "a.pt"
    state = [argparse.Namespace(rate=0.1), torch.nn.Linear(2, 2)]
    for options in {}, {"pickle_protocol": 5}, {"_use_new_zipfile_serialization": False}:
        ours.save(state, path, **options)
        settings, layer = torch.load(path, weights_only=False)
        assert settings == state[0]
        assert_same(layer.state_dict(), state[1].state_dict())
    ours.save(torch.UntypedStorage([1, 2]), path)
    assert torch.load(path)._untyped_storage.tolist() == [1, 2]
    with torch.utils.serialization.config.patch("save.storage_alignment", 4096):
        ours.save([torch.ones(3), torch.ones(3)], path)
    assert [x.data_ptr() % 4096 for x in torch.load(path, mmap=True)] == [0, 0]


def test_more_entries_than_a_plain_zip_counts(tmp_path):
    ours.save([torch.full([1], at) for at in range(66_000)], path := tmp_path / "a.pt")
    assert len(zipfile.ZipFile(path).namelist()) == 66_003
    assert torch._C.PyTorchFileReader(str(path)).get_record("data/65999")[:3] == b"\xcf\x01\x01"


@each_save
def test_file_objects_links_and_devices(tmp_path, save):
    save(torch.ones(2), file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).tolist() == [1, 1]
    (tmp_path / "latest.pt").symlink_to("real.pt")
    save(torch.ones(3), tmp_path / "latest.pt")
    assert torch.load(tmp_path / "real.pt").tolist() == [1, 1, 1]
    save(torch.ones(3), os.devnull)


@each_save
def test_a_refusal_leaves_the_old_file(tmp_path, save):
    save(1, path := tmp_path / "a.pt")
    x = torch.ones(2)
    for state, error in ([x, x.view(torch.int32)], RuntimeError), (threading.Lock(), TypeError):
        with pytest.raises(error):
            save(state, path)
    with pytest.raises(FileNotFoundError, match="absent"):
        save(x, tmp_path / "absent/a.pt")
    assert (torch.load(path), [each.name for each in tmp_path.iterdir()]) == (1, ["a.pt"])


def test_a_full_disk_is_an_error_that_leaves_the_last_checkpoint(tmp_path):
    code = """
        import resource, signal, sys, pytest, torch, tonnage.torch

        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        tonnage.torch.save("old", sys.argv[1])
        with pytest.raises(RuntimeError, match="too large"):
            tonnage.torch.save(torch.ones(1 << 20), sys.argv[1])
        with pytest.raises(OSError, match="too large"):
            tonnage.torch.save_async(torch.ones(1 << 20), sys.argv[1]).result()
        print(torch.load(sys.argv[1]))
    """
    assert run(tmp_path, code, tmp_path / "a.pt") == "old"


@pytest.mark.parametrize("options", [{}, {"budget": 0}, {"budget": 5 << 20}, {"gpu_budget": 0}])
def test_the_file_holds_the_values_of_the_call(tmp_path, device, options):
    state = {"xs": [torch.zeros(1 << 20, device=device) for _ in range(3)], "seen": []}
    jobs = []
    for step in range(4):
        jobs.append(ours.save_async(state, tmp_path / f"{step}.pt", **options))
        jobs.append(ours.save_async(state, tmp_path / "last.pt", **options))
        state["seen"].append(step)
        torch._foreach_add_(state["xs"], 1)
    for job in jobs:
        assert job.result() is None
    for name, step in [*zip("0123", range(4), strict=True), ("last", 3)]:
        saved = torch.load(tmp_path / f"{name}.pt")
        assert (len(saved["seen"]), torch.cat(saved["xs"]).unique().tolist()) == (step, [step])


def test_a_save_keeps_no_tensor_alive(tmp_path, device):
    gc.disable()
    try:
        x = torch.ones(1 << 20, device=device)
        alive = weakref.ref(x.untyped_storage())
        ours.save(x, tmp_path / "a.pt")
        job = ours.save_async(x, tmp_path / "a.pt")
        del x
        assert alive() is None
        job.result()
    finally:
        gc.enable()


@pytest.fixture
def lending_on_the_host(monkeypatch):
    monkeypatch.setattr(ours._loan, "_is_worth_lending", lambda x: x.numel() > 1)


def trained(device):
    model = torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.BatchNorm1d(256)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 0.1)

    def backward():
        model(torch.randn(8, 256, device=device)).exp().mean().backward()

    backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict()}, optimizer, backward


@pytest.mark.parametrize("budget", [None, 0])
def test_only_the_optimizers_step_waits(tmp_path, device, budget, lending_on_the_host):
    state, optimizer, backward = trained(device)
    torch.save(state, tmp_path / "expected.pt")
    main, has_run = threading.current_thread(), threading.Event()

    def hold_the_job(*_):
        return threading.current_thread() is main or has_run.wait(60)

    job = ours.save_async(
        state, tmp_path / "a.pt", optimizer, budget, gpu_budget=0, progress=hold_the_job
    )
    backward()
    assert not job.done()
    has_run.set()
    optimizer.step()
    job.result()
    saved, expected = torch.load(tmp_path / "a.pt"), torch.load(tmp_path / "expected.pt")
    assert_same(saved["model"], expected["model"])
    assert_same(saved["optimizer"]["state"], expected["optimizer"]["state"])


@pytest.mark.parametrize(
    "use",
    [
        lambda optimizer: optimizer.step(),
        lambda optimizer: [x["exp_avg"].zero_() for x in optimizer.state.values()],
        lambda optimizer: optimizer.state_dict()["state"][0]["exp_avg"].zero_(),
        lambda optimizer: optimizer.state[torch.ones(1)].clear(),
        lambda optimizer: copy.deepcopy(optimizer).step(),
        lambda optimizer: copy.copy(optimizer.state).popitem(),
        lambda optimizer: optimizer.state.copy(),
        lambda optimizer: pickle.dumps(optimizer.state),
        lambda optimizer: isinstance(optimizer.state, dict),
    ],
)
def test_where_weights_may_change_any_use_of_the_state_waits(
    tmp_path, device, use, monkeypatch, lending_on_the_host
):
    state, optimizer, _ = trained(device)
    expected, real = copy.deepcopy(state), optimizer.state
    end, may_go_on = ours._loan.Loan.end, threading.Event()
    monkeypatch.setattr(ours._loan.Loan, "end", lambda self: (may_go_on.wait(60), end(self)))
    job = ours.save_async(state, tmp_path / "a.pt", optimizer, weights_may_change=True)
    state["model"]["0.weight"].zero_()
    threading.Timer(0.05, may_go_on.set).start()
    use(optimizer)
    assert may_go_on.is_set() and optimizer.state is real
    job.result()
    saved = torch.load(tmp_path / "a.pt")
    assert_same(saved["model"], expected["model"])
    assert_same(saved["optimizer"]["state"], expected["optimizer"]["state"])


@pytest.mark.parametrize("options", [{}, {"gpu_budget": 1 << 30}, {"budget": 0}])
def test_save_file_async_writes_the_values_of_the_call(tmp_path, device, options):
    reference = pytest.importorskip("safetensors.torch")
    tensors = trained(device)[0]["model"] | {
        "new": torch.nn.Parameter(torch.rand(9, device=device))
    }
    reference.save_file(tensors, tmp_path / "theirs", {"format": "pt"})
    job = ours.save_file_async(tensors, tmp_path / "ours", {"format": "pt"}, **options)
    for x in tensors.values():
        x.data.zero_()
    assert job.result() is None
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()


def save_around(write, state, path, optimizer):
    """Runs `write` once the save has lent the tensors, and before its job can copy them."""
    main, writes = threading.current_thread(), [write]

    def progress(*_):
        if threading.current_thread() is main and writes:
            writes.pop()()

    job = ours.save_async(state, path, optimizer, gpu_budget=0, progress=progress)
    assert not writes
    return job


def swap(a, b):
    kept = a.data.clone()
    a.data.copy_(b.data)
    b.data.copy_(kept)


def step_of_another_optimizer(a, _):
    a.grad = torch.ones_like(a)
    torch.optim.SGD([a], 0.1, fused=True).step()


@pytest.mark.parametrize(
    "write",
    [
        lambda a, _: a.detach().zero_(),
        lambda a, _: a.data[-1, -1].neg_(),
        lambda a, _: a.data.copy_(a.data.flip(0)),
        swap,
        step_of_another_optimizer,
    ],
    ids=["plain", "one bit", "permutation", "swap", "fused step"],
)
def test_another_write_to_a_lent_tensor_fails_the_save(
    tmp_path, device, write, lending_on_the_host
):
    weights = [torch.nn.Parameter(torch.randn(700, 1001, device=device)) for _ in range(2)]
    optimizer = torch.optim.AdamW(weights)
    ours.save("old", path := tmp_path / "a.pt")
    job = save_around(lambda: write(*weights), weights, path, [optimizer])
    with pytest.raises(RuntimeError, match="leave `optimizer` out"):
        job.result()
    optimizer.step()
    assert torch.load(path) == "old"


def test_a_write_that_is_undone_after_the_copy_fails_the_save(
    tmp_path, device, monkeypatch, lending_on_the_host
):
    weight, end = torch.nn.Parameter(torch.ones(1 << 16, device=device)), ours._loan.Loan.end
    monkeypatch.setattr(ours._loan.Loan, "end", lambda self: (weight.data.fill_(1), end(self)))
    job = save_around(weight.data.zero_, weight, tmp_path / "a.pt", torch.optim.SGD([weight]))
    with pytest.raises(RuntimeError, match="leave `optimizer` out"):
        job.result()


@pytest.mark.gpu
def test_freeing_a_lent_storage_fails_the_save(tmp_path):
    weight = torch.nn.Parameter(torch.ones(1 << 20, device="cuda"))
    storage, optimizer = weight.untyped_storage(), torch.optim.SGD([weight])
    ours.save("old", path := tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match="resized before"):
        save_around(lambda: storage.resize_(0), weight, path, optimizer).result()
    assert torch.load(path) == "old"


def test_a_storage_that_moves_during_its_loan_fails_the_save(
    tmp_path, device, monkeypatch, lending_on_the_host
):
    weight, end = torch.nn.Parameter(torch.ones(1 << 16, device=device)), ours._loan.Loan.end
    storage, optimizer = weight.untyped_storage(), torch.optim.SGD([weight])
    monkeypatch.setattr(ours._loan.Loan, "end", lambda self: (storage.resize_(0), end(self)))
    ours.save("old", path := tmp_path / "a.pt")
    with pytest.raises(RuntimeError, match="resized before"):
        ours.save_async(weight, path, optimizer, gpu_budget=0).result()
    optimizer.step()
    assert torch.load(path) == "old"


@pytest.mark.gpu
def test_a_graphs_replay_fails_the_save(tmp_path):
    weight = torch.nn.Parameter(torch.ones(1 << 20, device="cuda"))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 0.1)
    optimizer.step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    with pytest.raises(RuntimeError, match="leave `optimizer` out"):
        save_around(graph.replay, weight, tmp_path / "a.pt", optimizer).result()


@pytest.mark.gpu
@pytest.mark.parametrize("is_default", [True, False])
def test_a_loan_follows_queued_work_and_takes_no_gpu_memory(tmp_path, is_default):
    weight = torch.nn.Parameter(torch.zeros(64 << 20, device="cuda"))
    weight.grad, optimizer = torch.ones_like(weight), torch.optim.SGD([weight], 1, fused=True)
    save_and_wait(weight, path := tmp_path / "a.pt", optimizer=optimizer, gpu_budget=0)
    optimizer.step()
    # PyTorch's first stream takes memory.
    stream = torch.cuda.current_stream() if is_default else torch.cuda.Stream()
    torch.cuda.synchronize()
    free, during = torch.cuda.mem_get_info()[0], []
    with torch.cuda.stream(stream):
        slow_work(torch.cuda.current_stream())
        optimizer.step()
        job = save_around(
            lambda: during.append(torch.cuda.mem_get_info()[0]), weight, path, optimizer
        )
        optimizer.step()
    job.result()
    assert torch.load(path, "cpu").unique().tolist() == [-2]
    assert free - during[0] < weight.nbytes / 8


def test_the_steps_own_hooks_and_closure_fail_no_save(tmp_path, device, lending_on_the_host):
    weights = [torch.nn.Parameter(torch.ones(1 << 20, device=device)) for _ in range(8)]
    optimizer = torch.optim.SGD(weights)
    for_all = ours._loan.register_optimizer_step_pre_hook

    def write(*_):
        weights[-1].data[-1] += 1

    with optimizer.register_step_pre_hook(write), for_all(write):
        job = ours.save_async(weights, tmp_path / "a.pt", optimizer, gpu_budget=0)
        optimizer.step(write)
    job.result()
    assert (weights[-1][-1], torch.load(tmp_path / "a.pt")[-1][-1]) == (4, 1)


def test_a_save_from_within_the_step_is_not_failed_by_it(tmp_path, device, lending_on_the_host):
    weight, jobs = torch.nn.Parameter(torch.ones(1 << 16, device=device)), []
    optimizer, path = torch.optim.SGD([weight]), tmp_path / "a.pt"
    optimizer.step(lambda: jobs.append(save_around(weight.data.zero_, weight, path, optimizer)))
    jobs[0].result()
    assert torch.load(path).unique().tolist() == [1]


def test_wrong_arguments_are_named(tmp_path):
    state, path = {}, tmp_path / "a.pt"
    with pytest.raises(TypeError, match="optimizer"):
        ours.save_async(state, path, 1 << 30)
    with pytest.raises(TypeError, match="the object comes first"):
        ours.save_async(path, state)
    with pytest.raises(TypeError, match="budget is an integer, not 1"):
        ours.save_async(state, path, budget=1.5)


def test_an_unknown_wrapper_lends_nothing(lending_on_the_host):
    state, optimizer, _ = trained("cpu")
    for passed, lent in (optimizer, 12), (argparse.Namespace(optimizer=optimizer), 0):
        entries = ours._loan.Loan(passed).lend(ours._pickled.entries_of(state))
        assert sum(each.is_lent for each in entries) == lent


def save_in_the_old_format(state, path):
    ours.save(state, path, _use_new_zipfile_serialization=False)


@pytest.mark.parametrize("save", [ours.save, ours.save_async, save_in_the_old_format])
def test_the_next_save_is_written_and_then_raises_an_error_that_nobody_asked_for(tmp_path, save):
    ours.save_async(1, tmp_path / "absent/a.pt")
    with pytest.raises(FileNotFoundError, match=r"was written, but an earlier .*absent/a\.pt"):
        save(2, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == 2
    ours.save_async(3, tmp_path / "a.pt")
    save_in_the_old_format(4, tmp_path / "a.pt")
    assert torch.load(tmp_path / "a.pt") == 4


def test_a_save_that_fails_too_does_not_say_that_it_was_written(tmp_path):
    ours.save_async(1, tmp_path / "absent/a.pt")
    with pytest.raises(FileNotFoundError, match="missing") as raised:
        ours.save_async(2, tmp_path / "missing/a.pt")
    assert "was written" not in f"{raised.value} {raised.value.__context__}"
    ours.save(3, tmp_path / "a.pt")


@each_save
def test_a_blob_that_a_hub_caches_models_share_is_not_replaced(tmp_path, save):
    model, blob = tmp_path / "models--a--b", tmp_path / "blobs/0a" / ("0a" * 32)
    for folder in model / "blobs", model / "snapshots/1", blob.parent:
        folder.mkdir(parents=True)
    torch.save("published", blob)
    (model / "blobs/tag").symlink_to(blob)
    (model / "snapshots/1/a.bin").symlink_to("../../blobs/tag")
    for path in model / "snapshots/1/a.bin", model / "blobs/tag", blob:
        with pytest.raises(ValueError, match="Hugging Face cache"):
            save("mine", path)
    assert torch.load(blob) == "published"


def test_what_pytorch_writes_replaces_no_blob_either(tmp_path):
    for folder in "blobs", "snapshots":
        (tmp_path / "models--a--b" / folder).mkdir(parents=True)
    torch.save("published", blob := tmp_path / "models--a--b/blobs/tag")
    (link := tmp_path / "a.bin").symlink_to(blob)
    with pytest.raises(ValueError, match="Hugging Face cache"):
        ours.save("mine", link, _use_new_zipfile_serialization=False)
    for save in ours.save, ours.save_async:
        with torch.serialization.skip_data(), pytest.raises(ValueError, match="Hugging Face cache"):
            save("mine", link)
    assert torch.load(blob) == "published"


def test_a_third_save_to_a_path_waits_for_the_first(tmp_path):
    main, is_late = threading.current_thread(), threading.Event()

    def hold_the_job(*_):
        return threading.current_thread() is main or is_late.wait(60)

    jobs = [ours.save_async(at, tmp_path / "a.pt", progress=hold_the_job) for at in range(2)]
    threading.Timer(0.1, is_late.set).start()
    last = ours.save_async(2, tmp_path / "a.pt")
    assert jobs[0].done()
    last.result()
    assert torch.load(tmp_path / "a.pt") == 2


def test_a_snapshot_takes_gpu_memory_once_the_peak_is_steady(monkeypatch):
    gib, figures = 1 << 30, {"current": 0}
    monkeypatch.setattr(ours._gpu_room, "_peaks", {})
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (10 * gib + gib // 4, 80 * gib))
    monkeypatch.setattr(torch.cuda, "get_per_process_memory_fraction", lambda _: 1.0)
    monkeypatch.setattr(
        torch.cuda, "memory_stats_as_nested_dict", lambda _: {"reserved_bytes": {"all": figures}}
    )

    def room(peak, most=None, is_saving=False):
        figures["peak"] = peak * gib
        return ours._gpu_room.gpu_budgets([0], most, is_saving)[0] / gib

    assert [room(2), room(2, is_saving=True), room(4), room(4)] == [0, 0, 0, 3]
    assert [room(4, is_saving=True), room(1)] == [3, 3]  # The program has reset the peak.
    assert [room(5, "1GiB"), room(6, 9 * gib), room(7), room(11), room(11)] == [1, 4, 0, 0, 0]


@pytest.mark.gpu
def test_a_snapshot_follows_queued_work_and_leaves_the_peak_free(tmp_path, monkeypatch):
    x, side = torch.zeros(64 << 20, device="cuda"), torch.cuda.Stream()
    main, path = threading.current_thread(), tmp_path / "a.pt"
    ours.save(x[:9].clone(), path)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    monkeypatch.setattr(ours._gpu_room, "_peaks", {})

    def takes_gpu_memory(value, **options):
        before, during = torch.cuda.mem_get_info()[0], []

        def note(*_):
            if threading.current_thread() is not main:
                during.append(torch.cuda.mem_get_info()[0])

        with torch.cuda.stream(side):
            slow_work(side)
            job = ours.save_async(x.fill_(value), path, progress=note, **options)
            x.zero_()
        job.result()
        assert torch.load(path, "cpu").unique().tolist() == [value]
        assert before - torch.cuda.mem_get_info()[0] < x.nbytes / 4
        return before - min(during) >= x.nbytes

    assert [takes_gpu_memory(1), takes_gpu_memory(2)] == [False, True]
    ours._gpu_room._peaks.clear()
    assert takes_gpu_memory(3, gpu_budget=1 << 30)
    torch.empty(torch.cuda.mem_get_info()[0] - (400 << 20), dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    assert [takes_gpu_memory(4), takes_gpu_memory(5)] == [False, False]
    torch.cuda.reset_peak_memory_stats()


TRAINING = """
    import os, random, sys, time
    os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"
    import torch, tonnage.torch
    from transformers import GPT2Config, GPT2LMHeadModel

    folder, device, size = sys.argv[1:]
    torch.set_num_threads(1)
    torch.use_deterministic_algorithms(True)
    small = {"n_layer": 2, "n_embd": 64, "n_head": 2, "vocab_size": 500, "n_positions": 32}
    config = GPT2Config(**small) if size == "small" else GPT2Config()
    torch.optim.AdamW([torch.nn.Parameter(torch.ones(1))])  # It imports a lot.

    def train(path, has_saved):
        generator = torch.get_device_module(device) if device != "cpu" else torch
        torch.manual_seed(0)
        with torch.device(device):
            model = GPT2LMHeadModel(config)
        optimizer, first = torch.optim.AdamW(model.parameters(), 1e-3), 0
        if os.path.exists(path):
            state = torch.load(path)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
            generator.set_rng_state(state["random"])
            first = state["step"]
        for step in range(first + 1, 31):
            tokens = torch.randint(500, (2, 32), device=device)
            model(tokens, labels=tokens).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 3 == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                state |= {"random": generator.get_rng_state(), "step": step}
                job = tonnage.torch.save_async(state, path, optimizer if step % 2 else None)
                has_saved(job)
        job.result()

    def run(path, delay=None):
        "Kills the child that long after its first save is whole."
        ready, tell = os.pipe()
        if not (child := os.fork()):
            waits = [True]
            train(path, lambda job: waits and waits.pop() and (job.result(), os.write(tell, b".")))
            os._exit(0)
        os.close(tell)
        if os.read(ready, 1) and delay is not None:
            time.sleep(delay)
            os.kill(child, 9)
        assert os.waitpid(child, 0)[1] in (0, 9)
        return torch.load(path, "cpu", mmap=True)

    expected, steps = run(f"{folder}/straight.pt"), [0]
    random.seed(0)
    while steps[-1] < 30:
        state = run(f"{folder}/killed.pt", random.uniform(0, 0.2) if len(steps) < 4 else None)
        steps.append(state["step"])
    torch.testing.assert_close(state["model"], expected["model"], rtol=0, atol=0)
    print(steps)
"""


def test_training_that_is_killed_resumes_to_the_same_weights(tmp_path, device):
    pytest.importorskip("transformers")
    assert run(tmp_path, TRAINING, tmp_path, device, "small").endswith("30]")
