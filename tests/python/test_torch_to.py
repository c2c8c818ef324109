"""`tonnage.torch.to` of tensors and modules, against their own `to`."""

import copy

import numpy as np
import pytest
import torch_support
from hypothesis import given, settings
from hypothesis import strategies as st
from support import examples
from torch_support import (
    ALL_DTYPES,
    FLOATS,
    Tied,
    assert_ordinary,
    assert_same,
    describe,
    describe_all,
    ours,
    outcome,
    tensors,
    torch,
)

device, way_of_moving = torch_support.device, torch_support.way_of_moving
pytestmark = pytest.mark.filterwarnings("ignore:Casting complex", "ignore:Complex modules")

FORMATS = [
    torch.preserve_format,
    torch.contiguous_format,
    torch.channels_last,
    torch.channels_last_3d,
]


@st.composite
def calls(draw, device, dtypes):
    """The arguments of `to` in each of its three forms, some by position and the rest by name."""
    place = draw(st.sampled_from([device, torch.device(device), None, "meta"]))
    dtype = draw(st.sampled_from(dtypes))
    named = draw(
        st.sampled_from(
            [
                {"device": place, "dtype": dtype},
                {"device": place, "dtype": None},
                {"dtype": dtype},
                {"tensor": torch.empty(1, dtype=dtype, device=place)},
            ]
        )
    )
    for flag in ["non_blocking", "copy"][: draw(st.integers(0, 2))]:
        named[flag] = draw(st.booleans())
    args = [named.pop(name) for name in list(named)[: draw(st.integers(0, len(named)))]]
    return args, named | draw(
        st.fixed_dictionaries({}, optional={"memory_format": st.sampled_from(FORMATS)})
    )


@settings(max_examples=examples(400))
@given(data=st.data(), x=tensors(), requires_grad=st.booleans())
def test_a_tensor_becomes_what_its_own_to_gives(device, data, x, requires_grad):
    args, kwargs = data.draw(calls(device, ALL_DTYPES))
    x = x.to(data.draw(st.sampled_from(["cpu", device])))
    x = x.detach().requires_grad_(requires_grad and x.dtype in [*FLOATS, torch.complex64])
    actual, expected = outcome(ours.to, x, *args, **kwargs), outcome(x.to, *args, **kwargs)
    assert type(actual) is type(expected), (actual, expected)
    if isinstance(expected, Exception):
        return
    if device != "cpu":
        torch.cuda.synchronize()
    assert describe(actual) == describe(expected)
    assert (actual is x, actual.is_leaf, actual._version) == (
        expected is x,
        expected.is_leaf,
        expected._version,
    )
    if expected is x or expected.is_meta:
        return
    assert (actual._base, actual.storage_offset()) == (None, 0)
    if expected.requires_grad:
        grads = [torch.autograd.grad(y, x, expected.detach())[0] for y in (actual, expected)]
        assert_same(*grads)
    assert_ordinary(actual.detach())


@pytest.mark.parametrize(
    ("value", "src", "dst"),
    [
        (63343.99805, torch.float64, torch.float16),
        (1 + 2**-8 + 2**-40, torch.float64, torch.bfloat16),
        (2**30 + 2**22 + 1, torch.int32, torch.bfloat16),
        (-1, torch.float32, torch.uint8),
        (300, torch.float32, torch.int8),
    ],
)
def test_values_are_pytorchs_where_tonnages_rules_differ(value, src, dst):
    x = torch.full([64], value, dtype=src)
    assert_same(ours.to(x, dst), x.to(dst))


def test_a_float_that_is_too_large_for_fp8_saturates_in_a_tensor_of_any_size(device):
    for size in 1, 3 << 20:
        x = torch.full([size], -1e6, device=device)
        for moved in ours.to(x, torch.float8_e4m3fn), ours.to([x], torch.float8_e4m3fn)[0]:
            assert moved.float().eq(-448).all()


def test_losing_an_imaginary_part_is_left_to_pytorch_which_warns():
    torch.set_warn_always(True)
    try:
        with pytest.warns(UserWarning, match="imaginary"):
            assert ours.to(torch.tensor([1 + 2j]), torch.float32).item() == 1
    finally:
        torch.set_warn_always(False)


@pytest.mark.parametrize(
    "args", [("nowhere",), ("cpu", "cpu"), ([],), ("cpu", 7), (torch.half, "x")]
)
def test_bad_arguments_raise_what_pytorch_raises(args):
    for x in torch.ones(1), torch.nn.Linear(1, 1):
        with pytest.raises(type(outcome(x.to, *args))):
            ours.to(x, *args)


def test_dtypes_may_be_names_or_numpys():
    x = torch.ones(1)
    for moved in ours.to(x, None, "float16"), ours.to(x=x, device="cpu", dtype=np.float16):
        assert moved.dtype == torch.float16
    assert ours.to(torch.nn.Linear(1, 1), "cpu", "bfloat16").weight.dtype == torch.bfloat16


def test_a_large_result_on_the_host_is_an_ordinary_tensor():
    moved = ours.to(torch.ones(3 << 20), torch.float16)
    assert moved.resize_(4 << 20).share_memory_()[: 3 << 20].eq(1).all()


@pytest.mark.gpu
def test_non_blocking_moves_use_pinned_memory_as_pytorchs_do():
    for size in 3, 3 << 20:
        x = torch.rand(size).pin_memory()
        back = ours.to(ours.to(x, "cuda", non_blocking=True), "cpu", non_blocking=True)
        assert back.is_pinned()
        assert_same(back, x)


class Marked(torch.Tensor):
    def to(self, device=None, *, dtype=None):
        if dtype == torch.float16:
            raise ValueError("too narrow")
        return super().to(device, dtype)


def test_a_subclass_is_moved_by_its_own_to():
    x = torch.ones(2).as_subclass(Marked)
    assert type(ours.to([x], "meta", torch.float64)[0]) is Marked
    for each in x, {"x": x}:
        with pytest.raises(ValueError, match="too narrow"):
            ours.to(each, dtype=torch.float16)


def trained():
    torch.manual_seed(0)
    model = Tied()
    model.rnn = torch.nn.GRU(2, 2)
    model.scale = torch.nn.Parameter(torch.tensor(301.0))
    model.register_buffer("phase", torch.tensor([1 + 2j]))
    model.register_buffer("tracked", torch.ones(2, requires_grad=True))
    model.norm.register_buffer("shared", model.norm.running_mean)
    model(torch.tensor([1, 2])).square().sum().backward()
    return model


def held_by(model):
    parameters = dict(model.named_parameters(remove_duplicate=False))
    grads = {f"{name}.grad": x.grad for name, x in parameters.items() if x.grad is not None}
    return parameters | grads | dict(model.named_buffers(remove_duplicate=False))


@settings(max_examples=examples(100))
@given(data=st.data(), mode=st.sampled_from([None, None, "swap", "overwrite"]))
def test_a_module_becomes_what_its_own_to_makes_it(device, data, mode):
    args, kwargs = data.draw(calls(device, [*FLOATS, torch.complex64, torch.int8]))
    model, twin = trained(), trained()
    old, twins_old = list(model.parameters()), list(twin.parameters())
    switch = getattr(torch.__future__, f"set_{mode}_module_params_on_conversion", bool)
    switch(True)
    try:
        actual, expected = (
            outcome(ours.to, model, *args, **kwargs),
            outcome(twin.to, *args, **kwargs),
        )
    finally:
        switch(False)
    assert type(actual) is type(expected), (actual, expected)
    assert vars(model).keys() == vars(twin).keys()
    if isinstance(expected, Exception):
        return
    assert actual is model
    assert describe_all(held_by(model)) == describe_all(held_by(twin))
    assert [(a is b, a._version) for a, b in zip(model.parameters(), old, strict=False)] == [
        (a is b, a._version) for a, b in zip(twin.parameters(), twins_old, strict=False)
    ]


def test_a_module_that_cant_be_moved_is_unchanged():
    model = Tied()
    before = describe_all(model.state_dict())
    with pytest.raises(RuntimeError, match="rank 5"):
        ours.to(model, torch.float16, memory_format=torch.channels_last_3d)
    assert describe_all(model.state_dict()) == before


class Guarded(Tied):
    def to(self, dtype, *, force=False):
        if not force:
            raise ValueError("it is quantised")
        super().to(torch.float64 if dtype == torch.float16 else dtype)
        self.norm.float()
        return "moved"


def test_a_modules_own_to_may_refuse_or_do_otherwise():
    model = Guarded()
    model.register_buffer("row", model.embed.weight.data[1])
    with pytest.raises(ValueError, match="quantised"):
        ours.to(model, torch.float16)
    assert model.embed.weight.dtype == torch.float32
    assert ours.to(model, torch.float16, force=True) == "moved"
    assert (model.embed.weight.dtype, model.norm.weight.dtype) == (torch.float64, torch.float32)
    assert model.row.data_ptr() == model.embed.weight[1].data_ptr()  # Only a batch keeps a view.


def test_a_part_whose_apply_declines_is_left_alone():
    class Staying(torch.nn.Linear):
        def _apply(self, *_):
            return self

    model = ours.to(torch.nn.Sequential(Staying(1, 1), torch.nn.Linear(1, 1)), torch.float16)
    assert [each.weight.dtype for each in model] == [torch.float32, torch.float16]


def test_a_model_of_transformers_moves_as_a_batch_unless_it_refuses():
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    model = transformers.GPT2LMHeadModel(config)
    model.register_buffer("row", model.lm_head.weight.data[1])
    assert ours.to(model, torch.bfloat16).dtype == torch.bfloat16
    assert model.row.data_ptr() == model.lm_head.weight[1].data_ptr()
    model.quantization_method = "bitsandbytes"
    with pytest.raises(ValueError, match="bitsandbytes"):
        ours.to(model, torch.float16)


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
