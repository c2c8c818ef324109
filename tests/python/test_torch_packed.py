"""Models whose weights stay packed, against the same models decoded at their load."""

import copy
import gc
import re
import weakref

import numpy as np
import pytest
import tonnage as tn
import torch_support
from schemes import SCHEMES, make
from test_gguf import DECODED, Type, gguf, write
from torch_support import assert_same, torch

# isort: split
from tonnage.torch import load_file, load_model, offload, save_model, weights_of

device = torch_support.device
nn = torch.nn
MODES = torch.no_grad, torch.inference_mode, torch.enable_grad


class Net(nn.Module):
    """An embedding, some layers with biases, and a head that is tied to the embedding."""

    def __init__(self, words=96, width=64, layers=4):
        super().__init__()
        self.embed = nn.Embedding(words, width)
        self.layers = nn.ModuleList(nn.Linear(width, width) for _ in range(layers))
        self.head = nn.Linear(width, words, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens):
        x = self.embed(tokens)
        for layer in self.layers:
            x = x + layer(x).tanh()
        return self.head(x[:, -2:])


def save_net(path):
    rng, kind = np.random.default_rng(0), Type.Q8_0
    tensors = {}
    for name, x in Net().named_parameters():
        values = rng.normal(0, 0.2, x.shape).astype("float32")
        tensors[name] = (gguf.quantize(values, kind), kind) if x.ndim == 2 else (values, None)
    return write(path, tensors)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_net(tmp_path_factory.mktemp("packed") / "net.gguf")


def loaded(path, device, dequantize, build=Net, dtype=torch.float32):
    with torch.device("meta"):
        model = build().to(dtype)
    load_model(model, path, strict=False, device=device, dequantize=dequantize)
    return model


def with_twin(path, device, **options):
    return loaded(path, device, "on_use", **options), loaded(path, device, True, **options)


def tokens(device):
    return torch.randint(96, (3, 5), device=device)


def nest(name, parameter):
    """A model that has one parameter, of that name."""
    module = root = nn.Module()
    *parents, leaf = name.split(".")
    for parent in parents:
        module.add_module(parent, module := nn.Module())
    module.register_parameter(leaf, parameter)
    return root


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_acts_as(weight, expected):
    x = torch.randn(2, expected.shape[-1], dtype=expected.dtype, device=expected.device)
    rows = torch.tensor([[len(expected) - 1, 0], [1, 1]], device=expected.device)
    uses = [lambda w: w.clone(), lambda w: w[1] * 1, lambda w: x @ w.mT, lambda w: w[rows]]
    if expected.ndim == 2:
        uses += [lambda w: nn.functional.embedding(rows, w), lambda w: nn.functional.linear(x, w)]
    for mode in MODES:
        with mode():
            for use in uses:
                assert_same_bits(use(weight), use(expected))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_each_scheme_acts_as_its_decoded_weight(tmp_path, scheme, device):
    weight = make(scheme)
    expected = torch.from_numpy(weight.expected.copy()).to(device, torch.bfloat16)
    model = nest(weight.name, nn.Parameter(torch.empty_like(expected)))
    load_model(model, weight.save(tmp_path), strict=False, dequantize="on_use")
    assert_acts_as(model.get_parameter(weight.name), expected)
    assert weights_of(model).usage().resident_bytes < 0.7 * expected.nbytes


@pytest.mark.parametrize("name", DECODED.split())
def test_each_type_of_gguf_acts_as_its_decoded_weight(tmp_path, name, device):
    size = gguf.GGML_QUANT_SIZES[Type[name]][1]
    data = np.random.default_rng(0).integers(0, 256, (37, 3 * size), "uint8")
    path = write(tmp_path / "a.gguf", {"w": (data, Type[name])})
    expected = load_file(path, device, dequantize=True)["w"]
    model = nest("w", nn.Parameter(torch.empty_like(expected)))
    load_model(model, path, dequantize="on_use")
    assert_acts_as(model.w, expected)


def test_rows_of_bitsandbytes_one_long_row_are_looked_up(tmp_path, device):
    weight = make("nf4", (50, 72))
    expected = torch.from_numpy(weight.expected).to(device)
    model = nest(weight.name, nn.Parameter(torch.empty_like(expected)))
    load_model(model, weight.save(tmp_path), strict=False, dequantize="on_use")
    assert_acts_as(model.get_parameter(weight.name), expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_a_model_gives_the_same_bits_in_every_mode(path, dtype, device):
    (model, twin), ids = with_twin(path, device, dtype=dtype), tokens(device)
    for is_frozen in False, True:
        for each in model, twin:
            each.to(device).requires_grad_(False) if is_frozen else each.to(device)
        for mode in MODES[: 3 if is_frozen else 2]:
            with mode():
                assert_same(model(ids), twin(ids))
    with torch.autocast(ids.device.type, torch.bfloat16):
        assert_same(model(ids), twin(ids))


def test_a_packed_parameter_describes_itself(path, device):
    model, twin = with_twin(path, device)
    weight = model.embed.weight
    assert isinstance(weight, nn.Parameter) and model.head.weight is weight
    assert (weight.shape, weight.dtype, weight.device) == (
        (96, 64),
        torch.float32,
        twin.head.weight.device,
    )
    assert not weight.requires_grad and model.layers[0].bias.requires_grad
    assert "packed 'embed.weight'" in repr(weight)
    assert weight.tolist() == twin.embed.weight.tolist()
    assert_same(dict(model.state_dict()), dict(twin.state_dict()))


def test_an_embedding_decodes_only_its_rows(path, device, monkeypatch):
    model, twin = with_twin(path, device)
    monkeypatch.setattr(type(model.embed.weight._supply), "decoded", None)
    for ids in tokens(device), tokens(device).T.int(), tokens(device)[:0], tokens(device)[0, 0]:
        assert_same(model.embed(ids), twin.embed(ids))
    if device == "cpu":  # On a GPU, PyTorch's check would end the process.
        with pytest.raises(IndexError):
            model.embed(torch.tensor([96]))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    "write_to",
    [
        lambda w: w.zero_(),
        lambda w: w.data.mul_(2),
        lambda w: w[1].zero_(),
        lambda w: w.T[2:].copy_(w.T[:-2] * 2),
        lambda w: w.view_as(w * 1).fill_(1),
        lambda w: w.__setitem__(0, 1),
        lambda w: torch.add(w, 1, out=w),
        lambda w: nn.init.normal_(w),
        lambda w: w.set_(w * 2),
        lambda w: w.unsqueeze_(0),
        lambda w: setattr(w, "data", w * 2),
        lambda w: nn.functional.embedding(w.new_zeros(1).long(), w, max_norm=1e-3),
    ],
)
def test_a_write_is_refused(path, write_to, mode, device):
    model, twin = with_twin(path, device)
    with mode(), pytest.raises(RuntimeError, match=r"'embed\.weight' .* while it is packed"):
        write_to(model.embed.weight)
    assert_same(model.embed.weight.clone(), twin.embed.weight.detach())


@pytest.mark.parametrize(
    "save",
    [
        save_model,
        torch.save,
        lambda model, file: torch.save(model.state_dict(), file),
        lambda model, file: tn.torch.save(model.state_dict(), file),
        lambda model, file: tn.save(file, model.state_dict()),
        lambda model, _: copy.deepcopy(model),
    ],
)
def test_saving_is_refused(path, save, tmp_path, device):
    with pytest.raises((RuntimeError, TypeError), match="packed"):
        save(loaded(path, device, "on_use"), tmp_path / "saved.safetensors")


def test_a_cast_of_the_model_stays_packed(path, device):
    (model, twin), ids = with_twin(path, device), tokens(device)
    for each in model, twin:
        each.to(torch.bfloat16)
        for x in each.parameters():
            x.data = x.data.to(torch.float32)
    with torch.no_grad():
        assert_same(model(ids), twin(ids))
    assert "packed" in repr(model.head.weight)


def test_a_dropped_model_frees_its_weights_at_once(path, device):
    model = loaded(path, device, "on_use")
    model(tokens(device))
    gc.collect()
    alive = weakref.ref(model.embed.weight._supply)
    del model
    assert alive() is None


def test_a_failed_load_leaves_the_parameters(path, device):
    model = Net(layers=3).to(device)
    before = list(model.parameters())
    with pytest.raises(RuntimeError, match="Unexpected key"):
        load_model(model, path, dequantize="on_use")
    model.register_load_state_dict_pre_hook(lambda *_: None)
    with pytest.raises(ValueError, match="no load hooks"):
        load_model(model, path, strict=False, dequantize="on_use")
    assert all(a is b for a, b in zip(before, model.parameters(), strict=True))
    with pytest.raises(ValueError, match="load_model"):
        load_file(path, dequantize="on_use")


# Under a budget.


def least_budget(model, device, **options):
    with pytest.raises(ValueError, match=r"decoding 'embed\.weight'") as raised:
        offload(model, device, 0, **options)
    return int(re.search(r"\d+$", str(raised.value))[0])


@pytest.mark.parametrize("pin_share", [0, 0.5])
@pytest.mark.parametrize("home", ["memory", "file"])
def test_packed_weights_cross_packed_within_the_budget(path, home, pin_share, device):
    twin, ids = loaded(path, device, True), tokens(device)
    if home == "file":
        with torch.device("meta"):
            model, options = Net(), {"checkpoint": tn.open(path, dequantize="on_use")}
    else:
        model, options = loaded(path, "cpu", "on_use"), {}
    budget = least_budget(model, device, **options)
    with offload(model, device, budget, pin_share=pin_share, **options) as offloaded:
        assert weights_of(model) is offloaded
        for mode in MODES[:2]:
            with mode():
                before = offloaded.usage().fetched_bytes
                assert_same(model(ids), twin(ids))
        assert offloaded.usage().peak_bytes <= budget
        plain = sum(x.nbytes for x in twin.parameters())
        assert 0 < offloaded.usage().fetched_bytes - before < 0.5 * plain
    if home == "memory":
        with torch.no_grad():
            assert_same(model(ids.cpu()), loaded(path, "cpu", True)(ids.cpu()))


# Compilers and graphs.


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_it_compiles_with_no_graph_break(path, backend, device):
    torch._dynamo.reset()
    model, twin = with_twin(path, device)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with torch.no_grad():
        for ids in tokens(device), tokens(device)[:2, :4]:
            torch.testing.assert_close(compiled(ids), twin(ids))
    for each in compiled, twin:
        each(ids).sum().backward()
    torch.testing.assert_close(model.layers[0].bias.grad, twin.layers[0].bias.grad)


def test_layers_of_one_shape_share_their_compiled_code(path, device):
    torch._dynamo.reset()
    (model, twin), graphs = with_twin(path, device), []
    layer = torch.compile(lambda module, x: module(x), backend=lambda g, _: graphs.append(g) or g)
    x = torch.randn(2, 64, device=device)
    with torch.no_grad():
        assert_same([layer(each, x) for each in model.layers], [each(x) for each in twin.layers])
    assert len(graphs) == 1


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_inductor_compiles_it(path, mode):
    torch._dynamo.reset()
    model, twin = with_twin(path, "cuda")
    compiled = torch.compile(model, mode=mode, fullgraph=True)
    with torch.no_grad():
        for _ in range(4):
            torch.testing.assert_close(
                compiled(ids := tokens("cuda")), twin(ids), rtol=1e-3, atol=1e-3
            )


@pytest.mark.gpu
def test_a_cuda_graph_captures_it(path):
    (model, twin), ids, graph = with_twin(path, "cuda"), tokens("cuda"), torch.cuda.CUDAGraph()
    with torch.no_grad():
        twin(ids)  # cuBLAS starts.
        with torch.cuda.graph(graph):
            result = model(ids)
        for _ in range(2):
            ids.copy_(tokens("cuda"))
            graph.replay()
            assert_same(result, twin(ids))


def test_undo_is_refused_as_there_is_nothing_to_go_back_to(path, device):
    (model, twin), ids = with_twin(path, device), tokens(device)
    with pytest.raises(RuntimeError, match="can't be undone"):
        weights_of(model).undo()
    with torch.no_grad():
        assert_same(model(ids), twin(ids))
