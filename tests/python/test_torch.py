"""PyTorch's tensors as arguments of Tonnage's own calls."""

import pytest
import tonnage as tn
import torch_support
from support import DTYPES
from torch_support import assert_same, torch

device = torch_support.device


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
    if dtype.startswith("float8") and torch.__version__ < (2, 9):
        pytest.skip("this PyTorch takes no fp8 by DLPack")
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


def read_into(path, dst, src):
    tn.save(path, {"x": src})
    tn.open(path).read_into({"x": dst})


WRITES = {
    "copy": lambda _, dst, src: tn.copy(dst, src),
    "copy_many": lambda _, dst, src: tn.copy_many([dst, torch.ones(2)], [torch.ones(2), src]),
    "copy_async": lambda _, dst, src: tn.copy_async(iter([dst]), [src]).result(),
    "gather": lambda _, dst, src: tn.gather(dst, src, [0, 1]),
    "scatter": lambda _, dst, src: tn.scatter(dst, [0, 1], src),
    "read_into": read_into,
}


@pytest.mark.parametrize("name", WRITES)
def test_a_call_that_is_refused_counts_as_no_write(name, tmp_path):
    x, factor = torch.ones(2, requires_grad=True), torch.ones(2)
    y, path = (x * factor).sum(), tmp_path / "x.safetensors"
    for wrong in torch.ones(1), torch.ones(2, 3), None:
        with pytest.raises((ValueError, IndexError, TypeError)):
            WRITES[name](path, factor, wrong)
    y.backward(retain_graph=True)
    WRITES[name](path, factor, torch.ones(2))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward()


def test_a_read_that_fails_on_the_way_counts_as_a_write(tmp_path):
    tn.save(path := tmp_path / "x.safetensors", {"x": (dst := torch.ones(9))})
    with tn.open(path) as checkpoint, pytest.raises(ValueError, match=r"shrank|ends"):
        path.write_bytes(path.read_bytes()[:-4])
        checkpoint.read_into({"x": dst})
    assert dst._version == 1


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
