"""Training over weights that are packed, offloaded or both."""

import pytest
import tonnage as tn
import torch_support
from test_torch_packed import Net, loaded, save_net, tokens
from torch_support import assert_same, torch

# isort: split
import peft
from tonnage.torch import offload, weights_of
from torch.utils.checkpoint import checkpoint

device = torch_support.device
BUDGETS = {"packed": None, "offloaded": 56 << 10, "both": 40 << 10}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return save_net(tmp_path_factory.mktemp("training") / "net.gguf")


def with_twin(path, kind, device):
    if kind == "packed":
        return loaded(path, device, "on_use"), loaded(path, device, True)
    with torch.device("meta"):
        model = Net()
    opened = tn.open(path, dequantize="on_use" if kind == "both" else True)
    offload(model, device, BUDGETS[kind], checkpoint=opened)
    return model, loaded(path, device, True)


def with_lora(model):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=2, target_modules=r"layers\.\d", init_lora_weights=False)
    return peft.get_peft_model(model, config)


def train(model, ids, optimizer=None):
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer, losses = optimizer or torch.optim.SGD(trained, lr=0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        losses.append(model(ids).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0]
    return losses, trained


@pytest.mark.parametrize("checkpointing", [None, "reentrant", "saving"])
@pytest.mark.parametrize("kind", BUDGETS)
def test_lora_trains_to_the_same_bits(path, kind, checkpointing, device):
    ids, results = tokens(device), []
    for model in map(with_lora, with_twin(path, kind, device)):
        model.embed.register_forward_hook(lambda _, __, x: x.requires_grad_())
        for layer in model.layers if checkpointing else ():
            layer.forward = lambda x, forward=layer.forward: checkpoint(
                forward, x, use_reentrant=checkpointing == "reentrant"
            )
        results.append((train(model, ids), model))
    assert_same(results[0][0], results[1][0])
    assert weights_of(results[0][1]).usage().peak_bytes <= (BUDGETS[kind] or 1 << 20)


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("kind", BUDGETS)
def test_the_inputs_get_gradients_and_the_graph_keeps_no_weight(path, kind, autocast, device):
    gradients, kept = [], []
    for model in with_twin(path, kind, device)[::-1]:
        model.requires_grad_(False)
        x, kept[:] = torch.ones(2, 64, device=device, requires_grad=True), []
        noting = torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x) or x, lambda x: x
        )
        with noting, torch.autocast(x.device.type, torch.bfloat16, autocast):
            y = model.head(model.layers[0](x) @ model.layers[1].weight.T)
        y.float().square().sum().backward()
        gradients.append(x.grad)
    assert_same(*gradients)
    assert len(kept) == 3 and all(hasattr(x, "_supply") for x in kept)


@pytest.mark.parametrize("kind", BUDGETS)
def test_a_frozen_weight_that_is_asked_for_a_gradient_raises(path, kind, device):
    model = with_twin(path, kind, device)[0].requires_grad_(False)
    model.layers[2].weight.requires_grad_()
    with pytest.raises(RuntimeError, match=r"'layers\.2\.weight' can't get a gradient"):
        model(tokens(device)).sum().backward()


@pytest.mark.parametrize("dequantize", [True, "on_use"])
def test_adapters_that_were_there_before_offload_train_in_place(path, dequantize, device):
    model, twin = with_lora(loaded(path, "cpu", dequantize)), with_lora(loaded(path, "cpu", True))
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], lr=0.01)
    with offload(model, device, 45 << 10) as offloaded:
        losses, trained = train(model, ids := tokens(device), optimizer)
        assert offloaded.usage().fetched_bytes > 0
    expected_losses, expected = train(twin.to(device), ids)
    assert_same((losses, trained), (expected_losses, [x.cpu() for x in expected]))
