import copy
import json

import pytest
import tonnage as tn
from support import DTYPES, run

torch = pytest.importorskip("torch")
theirs = pytest.importorskip("safetensors.torch")
ours = pytest.importorskip("tonnage.torch")


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    torch.manual_seed(0)
    return request.param


class Tied(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(5, 4)
        self.norm = torch.nn.BatchNorm1d(4)
        self.conv = torch.nn.Conv2d(2, 3, 2).to(memory_format=torch.channels_last)
        self.head = torch.nn.Linear(4, 5, bias=False)
        self.head.weight = self.embed.weight
        self.norm.bias.requires_grad_(False)

    def forward(self, tokens):
        return self.head(self.norm(self.embed(tokens)))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_tensors_share_memory_both_ways(dtype, device):
    x = (torch.rand(2, 3, 4, 5) * 9).to(getattr(torch, dtype)).to(device).permute(0, 3, 1, 2)
    a = tn.from_dlpack(x)
    assert (a.dtype, a.device, a.data_ptr(), a.tolist()) == (
        dtype,
        device,
        x.data_ptr(),
        x.tolist(),
    )
    back = torch.from_dlpack(a)
    assert (back.dtype, back.data_ptr(), back.stride()) == (x.dtype, x.data_ptr(), x.stride())
    assert tn.Storage(0, x.dtype, x.device).type() == a.storage.type()


def test_copies_between_memory_formats(device):
    x = torch.rand(2, 3, 4, 5)
    dst = torch.empty(
        x.shape, dtype=torch.bfloat16, device=device, memory_format=torch.channels_last
    )
    tn.copy(dst, torch.nn.Parameter(x))
    assert_same(dst.cpu(), x.bfloat16())
    assert torch.from_dlpack(tn.to(dst, "cpu", torch.float64)).stride() == dst.stride()


def test_lazy_views_give_their_values_and_take_none(device):
    z = torch.tensor([1 + 2j], device=device)
    assert (tn.to(z.conj()).tolist(), tn.to(z.conj().imag).tolist()) == ([1 - 2j], [-2])
    for call in lambda: tn.copy(z.conj().imag, b"a"), lambda: tn.from_dlpack(z.conj()):
        with pytest.raises(ValueError, match="resolve_conj"):
            call()


def test_tensors_without_plain_memory_are_refused():
    for x, words in (
        (torch.eye(2).to_sparse(), "sparse"),
        (torch.empty(1, device="meta"), "on meta"),
    ):
        with pytest.raises(ValueError, match=words):
            tn.to(x)


def test_autograd_learns_of_a_write():
    x, factor = torch.ones(1, requires_grad=True), torch.ones(1)
    y = x * factor
    tn.copy(factor, b"\x02")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()
    with torch.inference_mode():
        tn.copy(fresh := torch.ones(1), factor)
    assert fresh.item() == 2


def test_to_moves_a_tensor_as_pytorch_does(device):
    whole = torch.rand(4, 3, 6, 5)
    turned = whole.to(memory_format=torch.channels_last)
    others = [whole[:0], whole[0, 0, 0, 0], whole[1:, :, ::2], whole[:1].expand(2, -1, -1, -1)]
    for x in whole, turned, whole[2:], *others, torch.eye(2).to_sparse():
        moved = ours.to(x, device, "float16")
        assert_same(moved, x.to(device, torch.float16))
        assert_same(ours.to(ours.to(moved, torch.float64), "cpu"), x.half().double())
    assert ours.to(turned, device, torch.float64).stride() == turned.stride()
    assert ours.to(whole, "cpu", torch.float32) is whole


def test_to_moves_a_large_tensor_without_a_cast(device):
    x = torch.rand(3, 1 << 20).T
    assert_same(ours.to(ours.to(x, device), "cpu"), x)


def test_to_passes_gradients_back(device):
    x = torch.rand(3, requires_grad=True)
    moved = ours.to(x, device, torch.float64)
    moved.mul_(3).sum().backward()
    assert_same(x.grad, torch.full([3], 3.0))


def test_to_keeps_a_modules_parameters_ties_and_gradients(device):
    model = Tied()
    model(torch.tensor([1, 2])).square().sum().backward()
    model.conv.register_parameter("row", torch.nn.Parameter(model.embed.weight.data[1]))
    expected = copy.deepcopy(model).to(device, torch.bfloat16)
    before = [(each, each.requires_grad, each.grad) for each in model.parameters()]
    assert ours.to(model, device, torch.bfloat16) is model
    assert_same(model.state_dict(), expected.state_dict())
    for (old, requires_grad, grad), new in zip(before, model.parameters(), strict=True):
        assert (new is old, new.requires_grad, new.is_leaf) == (True, requires_grad, True)
        assert grad is None or (new.grad.dtype, new.grad.device) == (new.dtype, new.device)
    assert model.head.weight is model.embed.weight
    assert model.conv.row.data_ptr() == model.embed.weight[1].data_ptr()
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    model(torch.tensor([1, 2], device=device)).sum().backward()


def test_to_keeps_a_state_dicts_ties(device):
    state = Tied().state_dict()
    moved = ours.to({"model": state, "step": 3}, device, torch.float16)
    assert (moved["step"], moved["model"]._metadata) == (3, state._metadata)
    moved = moved["model"]
    assert moved["head.weight"].data_ptr() == moved["embed.weight"].data_ptr()
    assert_same(
        moved, {n: (x.half() if x.is_floating_point() else x).to(device) for n, x in state.items()}
    )
    with pytest.raises(TypeError, match="float or complex"):
        ours.to(state, dtype=torch.int8)


def test_files_are_those_of_safetensors(tmp_path, device):
    names = [*DTYPES, "float8_e8m0fnu", "float8_e4m3fnuz", "float4_e2m1fn_x2"]
    names.remove("complex128")
    tensors = {
        n: torch.randint(0, 2, (3, 16), dtype=torch.uint8).view(getattr(torch, n)) for n in names
    }
    tensors |= {"scalar": torch.tensor(1.5), "empty": torch.empty(0, 2)}
    tensors = {name: x.to(device) for name, x in tensors.items()}
    for save, load in (ours.save_file, theirs.load_file), (theirs.save_file, ours.load_file):
        save(tensors, tmp_path / "a.safetensors", metadata={"format": "pt"})
        loaded = load(tmp_path / "a.safetensors", device=device)
        assert loaded.keys() == tensors.keys()
        for name, x in tensors.items():
            assert (loaded[name].dtype, loaded[name].shape) == (x.dtype, x.shape)
            assert_same(loaded[name].reshape(-1).view(torch.uint8), x.reshape(-1).view(torch.uint8))
    narrow = ours.load_file(tmp_path / "a.safetensors", device, dtype=torch.bfloat16, keep="*64")
    assert [narrow[n].dtype for n in ("float32", "float64", "int32")] == [
        *(torch.bfloat16, torch.float64, torch.int32)
    ]


def test_save_file_refuses_tied_tensors(tmp_path):
    with pytest.raises(RuntimeError, match=r"'head\.weight' with 'embed\.weight'.*save_model"):
        ours.save_file(Tied().state_dict(), tmp_path / "a.safetensors")


def test_models_are_those_of_safetensors(tmp_path, device):
    for save, load in (ours.save_model, theirs.load_model), (theirs.save_model, ours.load_model):
        source, model = Tied().to(device), Tied().to(device, torch.float64)
        source.conv.weight.data = source.conv.weight.data.contiguous()
        if load is theirs.load_model:  # It fails on a model with channels_last.
            model.conv.weight.data = model.conv.weight.data.contiguous()
        save(source, tmp_path / "a.safetensors")
        assert not any(load(model, tmp_path / "a.safetensors"))
        assert_same(model.state_dict(), source.double().state_dict())
        assert model.head.weight is model.embed.weight
        assert tn.open(tmp_path / "a.safetensors").metadata == {"head.weight": "embed.weight"}


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"norm.bias": None}, "Missing key.*'norm.bias'"),
        ({"extra": torch.ones(1)}, "Unexpected key.*'extra'"),
        ({"norm.bias": torch.ones(2, 2)}, "size mismatch for norm.bias"),
    ],
)
def test_a_model_is_unchanged_if_the_file_doesnt_fit(tmp_path, change, words):
    stored = {**Tied().state_dict(), "head.weight": None, **change}
    ours.save_file({n: x for n, x in stored.items() if x is not None}, tmp_path / "a.safetensors")
    model = Tied()
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=words):
        ours.load_model(model, tmp_path / "a.safetensors")
    assert_same(model.state_dict(), before)


def test_a_lenient_load_returns_the_names_and_runs_hooks(tmp_path):
    ours.save_file({"old": torch.ones(2, 2), "extra": torch.ones(1)}, tmp_path / "a.safetensors")
    model = torch.nn.Linear(2, 2)
    missing, unexpected = ours.load_model(model, tmp_path / "a.safetensors", strict=False)
    assert (missing, sorted(unexpected)) == (["weight", "bias"], ["extra", "old"])
    model.register_load_state_dict_pre_hook(
        lambda _, state, *__: state.update(weight=state.pop("old"))
    )
    assert ours.load_model(model, tmp_path / "a.safetensors", strict=False) == (["bias"], ["extra"])
    assert_same(model.weight.data, torch.ones(2, 2))


RANKS = """
    import json, multiprocessing, os, sys
    from pathlib import Path
    import pytest, safetensors.torch, torch, torch.distributed as dist
    import tonnage.torch

    def bytes_read():
        return int(Path("/proc/self/io").read_text().split()[1])

    def work(rank, folder, engine, device, ranks):
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        dist.init_process_group(engine, f"file://{folder}/meeting", rank=rank, world_size=ranks)
        path, group = folder / "a.safetensors", dist.group.WORLD
        expected = {name: x.to(device) for name, x in safetensors.torch.load_file(path).items()}
        tonnage.torch.load_file(path, device, group=group)  # The first call also imports.
        before = bytes_read()
        loaded = tonnage.torch.load_file(path, device, dtype="bfloat16", group=group)
        report = {"read": bytes_read() - before}
        narrow = {n: x.bfloat16() if x.is_floating_point() else x for n, x in expected.items()}
        torch.testing.assert_close(loaded, narrow, rtol=0, atol=0)

        model = torch.nn.Conv2d(300, 1001, 2).to(device, memory_format=torch.channels_last)
        tonnage.torch.load_model(model, path, strict=False, group=group)
        assert torch.equal(model.weight, expected["weight"])
        first = dist.new_group([0])
        if rank:
            with pytest.raises(ValueError, match="not in the group"):
                tonnage.torch.load_file(path, device, group=first)
        try:
            tonnage.torch.load_file(path if rank else folder / "absent", device, group=group)
        except Exception as error:
            report["error"] = f"{type(error).__name__}: {error}"
        (folder / f"{rank}.json").write_text(json.dumps(report))
        dist.destroy_process_group()

    if __name__ == "__main__":
        ranks = int(sys.argv[4])
        arguments = Path(sys.argv[1]), sys.argv[2], sys.argv[3], ranks
        torch.multiprocessing.start_processes(work, arguments, ranks, start_method="fork")
"""


@pytest.mark.parametrize(
    ("engine", "place", "ranks"),
    [
        ("gloo", "cpu", 2),
        pytest.param("gloo", "cuda", 3, marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),  # It takes one rank for each GPU.
    ],
)
def test_ranks_read_each_byte_once_and_all_get_the_whole(tmp_path, engine, place, ranks):
    tensors = {
        "weight": torch.rand(1001, 300, 2, 2),
        "wide": torch.rand(1, 100_001),
        "steps": torch.arange(7),
        "scalar": torch.tensor(True),
        "empty": torch.empty(0, 3),
    }
    theirs.save_file(tensors, tmp_path / "a.safetensors")
    run(tmp_path, RANKS, tmp_path, engine, place, ranks)
    reports = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(ranks)]
    share = (tmp_path / "a.safetensors").stat().st_size / ranks
    assert [report["read"] for report in reports] == pytest.approx([share] * ranks, rel=0.02)
    assert reports[0]["error"].startswith("FileNotFoundError")
    assert all("rank 0 couldn't read its share" in report["error"] for report in reports[1:])


def test_dtypes_equal_pytorchs():
    dtype = tn.HalfStorage().dtype
    assert (dtype == torch.float16, dtype != torch.float16, dtype == torch.int8) == (
        True,
        False,
        False,
    )
    assert tn.IntStorage().type("torch.HalfStorage").type(None) == "tonnage.HalfStorage"


def test_a_write_that_autograd_would_miss_is_refused():
    y = torch.ones(1, requires_grad=True) * 2
    with pytest.raises(ValueError, match="no_grad"):
        tn.copy(y, b"a")
    with torch.no_grad():
        tn.copy(y, b"a")
    assert y.item() == 97


def test_a_tensor_whose_memory_was_freed_is_refused():
    whole = torch.ones(1000)
    tail = whole[500:]
    whole.untyped_storage().resize_(0)
    for x in whole, tail:
        with pytest.raises(ValueError, match=r"freed|null pointer"):
            tn.to(x, dtype="float16")


def test_to_reaches_and_ties_all_of_a_nested_dict(device):
    w = torch.rand(2)
    moved = ours.to({"a": {"w": w}, "b": [(w.detach(), "text")]}, device, torch.float16)
    assert (moved["b"][0][0].data_ptr(), moved["b"][0][1]) == (moved["a"]["w"].data_ptr(), "text")
    assert_same(moved["a"]["w"], w.half().to(device))


def test_to_leaves_what_it_cant_do_to_pytorch():
    assert ours.to(torch.nn.LazyLinear(2), dtype=torch.float64).weight.dtype == torch.float64
    x = torch.rand(3)

    def widen(x):
        return ours.to(x, torch.float64, non_blocking=True)

    assert_same(torch.vmap(widen)(x), x.double())
    with torch.autograd.forward_ad.dual_level():
        dual = widen(torch.autograd.forward_ad.make_dual(x, 2 * x))
        assert_same(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * x.double())
    cut = torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last)[:, :, ::2]
    assert widen(cut).stride() == cut.double().stride()


@pytest.mark.gpu
def test_a_cast_on_the_gpu_frees_the_old_weights_at_once():
    before = torch.cuda.memory_allocated()
    model = torch.nn.Linear(1024, 1024, bias=False, device="cuda")
    torch.cuda._sleep(100_000_000)
    ours.to(model, dtype=torch.float16)
    assert torch.cuda.memory_allocated() - before == model.weight.nbytes == 2 << 20


class Scaled(torch.nn.Module):
    scale = 1.0

    def get_extra_state(self):
        return torch.tensor([self.scale])

    def set_extra_state(self, state):
        self.scale = state.item()


def test_loads_what_only_load_state_dict_can_under_any_name(tmp_path):
    ours.save_file({"_extra_state": torch.tensor([42.0])}, tmp_path / "a.ckpt")
    ours.load_model(model := Scaled(), tmp_path / "a.ckpt")
    ours.save_file({"0": torch.tensor([7.0])}, tmp_path / "a.bin")
    ours.load_model(scalar := torch.nn.ParameterList([torch.tensor(0.0)]), tmp_path / "a.bin")
    assert (model.scale, scalar[0].item()) == (42, 7)
