"""The guard on sleeping tensors, on the host. allocator_cases.py has it in real regions."""

import io

import pytest
import tonnage as tn
from torch_support import assert_same, ours, torch


def sleepers_of(*tensors):
    asleep = set()
    sleepers = ours._sleepers.Sleepers(torch.device("cpu"), asleep.__contains__)
    with sleepers.locking():
        asleep.update(x.untyped_storage().data_ptr() for x in tensors)
    return sleepers


def test_operations_raise_until_the_tensors_wake(tmp_path):
    torch.manual_seed(0)
    layer, x = torch.nn.Linear(4, 4), torch.ones(2, 4, requires_grad=True)
    expected = layer(x)
    expected.sum().backward()
    loss, row = layer(x).sum(), layer.weight.detach()[1]
    sparse = torch.eye(3).to_sparse()
    sleepers = sleepers_of(layer.weight, layer.bias.grad, sparse._values())
    for call in (
        lambda: layer(x),
        lambda: row + 1,
        lambda: row.zero_(),
        lambda: layer.bias.grad * 2,
        lambda: sparse.to_dense(),
        lambda: loss.backward(retain_graph=True),
        lambda: torch.save(layer.state_dict(), io.BytesIO()),
        lambda: tn.to(row, "cpu"),
        lambda: tn.copy(row, torch.ones(4)),
        lambda: ours.to(layer, torch.float16),
        lambda: ours.save(layer.state_dict(), tmp_path / "a.pt"),
        lambda: ours.save_model(layer, tmp_path / "a.safetensors"),
    ):
        with pytest.raises(RuntimeError, match="asleep"):
            call()
    assert layer.weight.shape == (4, 4) and (x + layer.bias).shape == (2, 4)
    with sleepers.locking():  # A second sleep.
        assert not ours._allocator.is_asleep(x.data_ptr())
    sleepers.unlock()
    assert_same(layer(x), expected)
    assert_same(sparse.to_dense(), torch.eye(3))


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        context.save_for_backward(torch.full_like(x, 2))
        return x * 2

    @staticmethod
    def backward(context, gradient):
        return gradient * context.saved_tensors[0]


@pytest.mark.parametrize(
    "activate",
    [torch.exp, Doubling.apply, lambda x: x[torch.tensor([1, 0])]],
    ids=["result", "function", "list"],
)
def test_a_backward_pass_raises_while_its_activations_sleep(activate):
    x = torch.ones(2, requires_grad=True)
    (spent := activate(x).sum()).backward()
    loss, awake = activate(x).sum(), {x.data_ptr(), x.grad.data_ptr(), spent.data_ptr()}
    awake.add(loss.data_ptr())
    has_slept = []
    sleepers = ours._sleepers.Sleepers(x.device, lambda at: bool(has_slept) and at not in awake)
    with sleepers.locking():
        has_slept.append(True)
    try:
        with pytest.raises(RuntimeError, match="asleep"):
            loss.backward(retain_graph=True)
    finally:
        sleepers.unlock()
    assert_same(torch.autograd.grad(loss, x)[0], x.grad)


def test_a_sleeping_tensor_can_be_freed():
    x = torch.ones(9)
    storage, sleepers = (
        torch.multiprocessing.reductions.StorageWeakRef(x.untyped_storage()),
        sleepers_of(x),
    )
    del x
    assert storage.expired()
    del storage
    sleepers.unlock()


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_tensors_without_memory_are_passed_over():
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)
    others = [fake, torch.ones(3, device="meta"), torch.nn.UninitializedParameter()]
    others += [torch.ones(3).to_mkldnn(), torch.nested.as_nested_tensor([torch.ones(2)])]
    x = torch.ones(3)
    sleepers = sleepers_of(x)
    with pytest.raises(RuntimeError, match="asleep"):
        x.sum()
    sleepers.unlock()
    assert x.sum() == 3
