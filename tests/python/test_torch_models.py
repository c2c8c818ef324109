"""`load_model` and `save_model`, against those of safetensors."""

import copy

import pytest
import tonnage as tn
import torch_support
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from support import examples
from torch_support import (
    FLOATS,
    Tied,
    assert_ordinary,
    assert_same,
    describe_all,
    ours,
    outcome,
    tensors,
    torch,
)

theirs = pytest.importorskip("safetensors.torch")
SafetensorError = pytest.importorskip("safetensors").SafetensorError
device = torch_support.device

WEIGHT_DTYPES = [*FLOATS, torch.int64, torch.uint8, torch.bool]
WEIGHTS = st.lists(tensors(WEIGHT_DTYPES, any_layout=False), min_size=1, max_size=3)
# Each name picks one of the weights, so some are tied.
NAMES = st.dictionaries(st.sampled_from(["z", "a", "m.z", "m.a"]), st.integers(0, 2), min_size=1)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    return folder / "ours.safetensors", folder / "theirs.safetensors"


def model_of(weights, names, device="cpu", has_hook=False):
    """Floats are parameters with gradients, and the rest are buffers."""
    model = torch.nn.Module()
    model.m = torch.nn.Module()
    held = [x.to(device, copy=True) for x in weights]
    held = [torch.nn.Parameter(x) if x.is_floating_point() else torch.nn.Buffer(x) for x in held]
    for name, index in names.items():
        setattr(model.m if "." in name else model, name[-1], held[index % len(held)])
    for parameter in model.parameters():
        parameter.grad = torch.ones_like(parameter)
    if has_hook:
        model.register_load_state_dict_post_hook(lambda *_: None)
    return model


def versions(model):
    return {name: x._version for name, x in model.state_dict().items()}


@st.composite
def files_for(draw, model):
    """Most tensors fit. Some are missing, have another dtype or shape, or are unknown."""
    stored = {}
    for name, x in model.state_dict().items():
        values = (torch.arange(x.numel()).view(x.shape) * 1.7 - 3).to(
            draw(st.sampled_from([x.dtype, *WEIGHT_DTYPES]))
        )
        if (chosen := draw(st.sampled_from([values] * 5 + [None, None, values[None]]))) is not None:
            stored[name] = chosen
    unknown = draw(st.lists(st.sampled_from(["q", "m.q", "q.a"]), max_size=1))
    return stored | {name: torch.ones(1) for name in unknown}


@settings(max_examples=examples(200))
@given(data=st.data(), weights=WEIGHTS, names=NAMES, strict=st.booleans(), has_hook=st.booleans())
def test_load_model_does_what_safetensors_does(
    paths, device, data, weights, names, strict, has_hook
):
    model, twin = (model_of(weights, names, device, has_hook) for _ in range(2))
    theirs.save_file(data.draw(files_for(model)), paths[0])
    # Only we take a tied weight that is stored twice with the same values.
    assume(not ours._ties.repeats(tn.open(paths[0]), model.state_dict()))
    held = model.state_dict(keep_vars=True)
    before, old_versions = describe_all(held), versions(model)
    actual = outcome(ours.load_model, model, paths[0], strict)
    expected = outcome(theirs.load_model, twin, paths[0], strict)
    assert type(actual) is type(expected), (actual, expected)
    assert all(x is held[name] for name, x in model.state_dict(keep_vars=True).items())
    assert all(x.grad.eq(1).all() and x.is_leaf for x in model.parameters())
    if isinstance(expected, Exception):
        assert str(actual) == str(expected)
    else:
        assert (type(actual[0]), actual[0], sorted(actual[1])) == (
            type(expected[0]),
            expected[0],
            sorted(expected[1]),
        )
    if isinstance(expected, Exception) and not has_hook:  # Safetensors leaves it half loaded.
        assert (describe_all(held), versions(model)) == (before, old_versions)
    else:
        assert describe_all(held) == describe_all(twin.state_dict(keep_vars=True))
        assert versions(model) == versions(twin)


@given(
    weights=WEIGHTS,
    names=NAMES,
    metadata=st.none() | st.dictionaries(st.sampled_from("zk"), st.just("v"), min_size=1),
)
def test_save_model_stores_what_safetensors_stores(paths, device, weights, names, metadata):
    model, results = model_of(weights, names, device), []
    for library, path in zip((ours, theirs), paths, strict=True):
        notes = copy.copy(metadata)
        assert library.save_model(model, str(path), notes) is None
        with theirs.safe_open(path, "pt") as file:
            results.append((dict(describe_all(theirs.load_file(path))), file.metadata(), notes))
    assert results[0] == results[1]


def test_save_model_writes_the_bytes_that_safetensors_writes(paths):
    model = Tied().to(memory_format=torch.contiguous_format)
    ours.save_model(model, paths[0])
    theirs.save_model(model, paths[1])
    assert paths[0].read_bytes() == paths[1].read_bytes()


def test_a_pending_backward_pass_survives_a_refusal_but_not_a_load(paths):
    model = torch.nn.Linear(2, 2)
    loss = model(torch.ones(2, requires_grad=True)).sum()
    ours.save_file({"weight": torch.ones(2, 2)}, paths[0])
    with pytest.raises(RuntimeError, match="Missing"):
        ours.load_model(model, paths[0])
    loss.backward(retain_graph=True)
    ours.load_model(model, paths[0], strict=False)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_malformed_file_is_an_error_of_both_libraries(paths):
    paths[0].write_bytes(b"not a model")
    with pytest.raises(SafetensorError) as caught:
        ours.load_model(Tied(), paths[0])
    assert isinstance(caught.value, ValueError)


def with_views(has_hook=False):
    model = Tied()
    model.rnn = torch.nn.GRU(2, 2)
    model.register_buffer("row", model.embed.weight.detach()[1])
    if has_hook:
        model.register_load_state_dict_post_hook(lambda *_: None)
    return model


@pytest.mark.parametrize("home", ["cpu", "meta"])
@pytest.mark.parametrize("has_hook", [False, True])
def test_tied_names_may_all_be_stored_if_their_values_agree(tmp_path, monkeypatch, has_hook, home):
    monkeypatch.setattr(ours._ties, "_COMPARED_BYTES", 32)
    state = with_views().state_dict()
    state["embed.weight"][0, 0] = torch.nan
    torch.save(state, path := tmp_path / "tied.pt")
    tn.open(path).save(converted := tmp_path / "tied.safetensors")
    for each in path, converted:
        with torch.device(home):
            model = with_views(has_hook)
        assert ours.load_model(model, each) == (set(), [])
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0, equal_nan=True)
        assert model.head.weight is model.embed.weight
    for name in "head.weight", "row":
        (other := state[name].clone()).view(-1)[-1] += 1
        torch.save(state | {name: other}, path)
        with pytest.raises(RuntimeError, match=f'Unexpected key.*: "{name}"$'):
            ours.load_model(with_views(has_hook), path)


def test_save_model_rounds_a_16_bit_models_float32_tensors_only_with_force(tmp_path):
    model, path = torch.nn.Linear(64, 4).bfloat16(), tmp_path / "model.safetensors"
    model.bias.data = model.bias.data.float()
    with pytest.warns(match="bias"):
        ours.save_model(model, path, dtype="bfloat16")
    assert tn.open(path).tensors["bias"].dtype == "float32"
    ours.save_model(model, path, dtype="bfloat16", force=True)
    assert tn.open(path).tensors["bias"].dtype == "bfloat16"


def test_a_file_that_fits_exactly_skips_pytorchs_quadratic_check(tmp_path, monkeypatch):
    ours.save_model(source := Tied(), path := tmp_path / "a.safetensors")
    monkeypatch.delattr(ours._models, "_load_state")
    model = Tied()
    assert ours.load_model(model, path) == (set(), [])
    assert_same(model.state_dict(), source.state_dict())


def test_a_weight_that_the_file_ties_is_read_once(tmp_path, monkeypatch):
    torch.save((source := torch_support.Tied()).state_dict(), path := tmp_path / "tied.pt")
    names, read_into = [], tn.Checkpoint.read_into
    monkeypatch.setattr(tn.Checkpoint, "read_into", lambda *x: (names.extend(x[1]), read_into(*x)))
    ours.load_model(model := torch_support.Tied(), path)
    assert len(names) == len(source.state_dict()) - 1
    assert_same(model.state_dict(), source.state_dict())


@pytest.mark.parametrize("has_hook", [False, True])
def test_a_model_on_meta_is_made_on_the_device_and_loaded(paths, device, has_hook):
    source = with_views().half()
    source.row = source.embed.weight.detach()[1]
    ours.save_model(source, paths[0])
    with torch.device("meta"):
        model = with_views(has_hook)
    model.embed.weight.note = "kept"
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    with torch.inference_mode():
        assert ours.load_model(model, paths[0], device=device) == (set(), [])
    expected = source.float().to(device).state_dict(keep_vars=True)
    assert_same(model.state_dict(), expected)
    assert [x.requires_grad for x in model.parameters()] == [
        x.requires_grad for x in source.parameters()
    ]
    assert (model.head.weight is model.embed.weight, model.head.weight.note) == (True, "kept")
    assert model.row.data_ptr() == model.embed.weight[1].data_ptr()
    assert model.conv.weight.is_contiguous(memory_format=torch.channels_last)
    model.rnn(torch.ones(1, 2, device=device))[0].sum().backward()
    optimizer.step()
    assert not torch.equal(model.rnn.weight_ih_l0, source.rnn.weight_ih_l0)
    assert_ordinary(model.norm.running_mean)


@pytest.mark.parametrize("has_hook", [False, True])
def test_what_a_file_lacks_stays_on_meta_and_a_refusal_leaves_all_there(paths, has_hook):
    ours.save_file({"row": torch.ones(4), "norm.bias": torch.ones(4)}, paths[0])
    with torch.device("meta"):
        model = with_views(has_hook)
    with pytest.raises(RuntimeError, match="Missing"):
        ours.load_model(model, paths[0])
    assert all(x.is_meta for x in model.state_dict().values())
    missing, _ = ours.load_model(model, paths[0], strict=False)
    made = {name: x.tolist() for name, x in model.state_dict().items() if not x.is_meta}
    assert made == {"row": [1] * 4, "norm.bias": [1] * 4, "norm.num_batches_tracked": 0}
    assert missing == model.state_dict().keys() - made.keys() - {"head.weight"}  # It is tied.


def test_a_hook_may_rename_a_weight_that_is_on_meta(paths):
    ours.save_file({"old": torch.ones(2, 2)}, paths[0])
    model = torch.nn.Linear(2, 2, bias=False, device="meta")
    model.register_load_state_dict_pre_hook(
        lambda _, state, *__: state.update(weight=state.pop("old"))
    )
    ours.load_model(model, paths[0])
    assert_same(model.weight.data, torch.ones(2, 2))


def test_ties_survive_a_move_to_meta_and_a_load(paths):
    ours.save_model(source := Tied(), paths[0])
    ours.load_model(model := ours.to(Tied(), "meta"), paths[0])
    assert_same(model.state_dict(), source.state_dict())
    assert model.head.weight.data_ptr() == model.embed.weight.data_ptr()


def test_nothing_stays_on_meta_in_silence(paths):
    class Copying(torch.nn.Linear):
        def _load_from_state_dict(self, state, *_):
            self.weight.data.copy_(state["weight"])

    ours.save_file({"weight": torch.ones(2, 2)}, paths[0])
    with pytest.raises(RuntimeError, match="to_empty"):
        ours.load_model(Copying(2, 2, bias=False, device="meta"), paths[0])
    model = torch.nn.Linear(2, 2, bias=False, device="meta")
    with pytest.raises(ValueError, match="meta holds no values"):
        ours.load_model(model, paths[0], device="meta")
    model.register_buffer("angles", torch.ones(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="angles"):
        ours.load_model(model, paths[0])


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
        ({"norm.bias": None}, 'Missing key.*"norm.bias"'),
        ({"extra": torch.ones(1)}, 'Unexpected key.*"extra"'),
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
    assert (missing, sorted(unexpected)) == ({"weight", "bias"}, ["extra", "old"])
    model.register_load_state_dict_pre_hook(
        lambda _, state, *__: state.update(weight=state.pop("old"))
    )
    assert ours.load_model(model, tmp_path / "a.safetensors", strict=False) == ({"bias"}, ["extra"])
    assert_same(model.weight.data, torch.ones(2, 2))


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
