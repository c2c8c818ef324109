"""What the tests of tonnage.torch share. Importing it skips them if PyTorch is missing."""

import copy
import io
import math

import pytest
from hypothesis import strategies as st
from support import DTYPES

torch = pytest.importorskip("torch")
ours = pytest.importorskip("tonnage.torch")

DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]
ALL_DTYPES = [getattr(torch, name) for name in DTYPES]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(params=DEVICES, scope="module")
def device(request):
    torch.manual_seed(0)
    return request.param


@pytest.fixture(params=["as chosen", "always in a batch"], scope="module", autouse=True)
def way_of_moving(request):
    """`to` leaves small tensors to PyTorch, so without this they would test no batch."""
    with pytest.MonkeyPatch.context() as patch:
        if request.param != "as chosen":
            patch.setattr("tonnage.torch._move._FEW_TENSORS", 0)
            patch.setattr("tonnage.torch._move._gains", lambda *_: True)
        yield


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


def bytes_of(x):
    rows = torch.empty(x.shape, dtype=x.dtype).copy_(x.detach())
    return rows.view(-1).view(torch.uint8).tolist()


def describe(x):
    """All that a program sees of a tensor, in a form that `==` compares."""
    values = None if x.is_meta else bytes_of(x)
    strides = [step for step, size in zip(x.stride(), x.shape, strict=True) if size > 1]
    return type(x), x.device, x.dtype, x.shape, x.numel() and strides, x.requires_grad, values


def describe_all(tensors):
    return [(name, describe(x)) for name, x in tensors.items()]


def outcome(call, *args, **kwargs):
    """What a call returns, or the error that it raises."""
    try:
        return call(*args, **kwargs)
    except Exception as error:
        return error


def assert_ordinary(x):
    """PyTorch can do with it all that it can with a tensor that it has made."""
    before = bytes_of(x)
    torch.save(x, file := io.BytesIO())
    assert bytes_of(torch.load(io.BytesIO(file.getvalue()))) == before
    assert bytes_of(copy.deepcopy(x)) == before
    assert x.resize_(x.untyped_storage().nbytes() + 9).share_memory_().is_shared()


@st.composite
def tensors(draw, dtypes=ALL_DTYPES, any_layout=True):
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 4, 2, 3, 0]), max_size=5))
    dtype = draw(st.sampled_from(dtypes))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 9)))
    values = torch.rand(math.prod(shape), dtype=torch.float64, generator=generator) * 100
    x = values.to(dtype).reshape(shape).clone()
    if any_layout and shape:
        x = x.permute(draw(st.permutations(range(len(shape)))))
        x = draw(st.sampled_from([x, x, x[..., ::2], x[1:], x[:1].expand(x.shape)]))
    return x
