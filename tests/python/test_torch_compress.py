"""Offloaded bfloat16 weights are kept, and cross, in a lossless encoding."""

import copy
import weakref

import pytest
import tonnage as tn
import torch_support
from test_torch_offload import UNCOUNTED_WRITES, WRITES, Layers, Writer
from torch_support import assert_ordinary, assert_same, bytes_of, torch

# isort: split
from tonnage.torch import attach, offload, save_model

device = torch_support.device
WIDTH = 256
LAYER_BYTES = WIDTH * WIDTH * 2


def layers():
    model = Layers(12, WIDTH).bfloat16()
    for x in model.parameters():
        torch.nn.init.normal_(x, std=0.02)
    return model


def rows(device, width=WIDTH):
    return torch.randn(3, width, device=device, dtype=torch.bfloat16)


def fetched_in_a_pass(model, twin, offloaded, device):
    with torch.no_grad():
        for _ in range(3):
            before = offloaded.usage().fetched_bytes
            assert_same(model(x := rows(device)), twin(x))
    return offloaded.usage().fetched_bytes - before


@pytest.mark.parametrize("compress", [True, False])
def test_fewer_bytes_are_kept_and_fetched_and_undo_gives_the_same_bits(compress, device):
    model = layers()
    model.layers[3].weight.data = model.layers[3].weight.data.T
    twin, plain = copy.deepcopy(model).to(device), 12 * LAYER_BYTES
    old = [weakref.ref(x.untyped_storage()) for x in model.parameters()]
    with offload(model, device, 3 * LAYER_BYTES, compress=compress) as offloaded:
        fetched, usage = fetched_in_a_pass(model, twin, offloaded, device), offloaded.usage()
        assert fetched < 0.72 * plain if compress else fetched == plain
        assert usage.peak_bytes <= 3 * LAYER_BYTES
        assert device == "cpu" or usage.pinned_bytes == fetched
        assert not compress or not any(storage() for storage in old)
    assert_same(model.state_dict(), twin.cpu().state_dict())
    assert model.layers[3].weight.stride() == (1, WIDTH)
    assert_ordinary(model.layers[0].weight.detach())


def test_every_bit_pattern_survives_and_noise_stays_plain(device):
    model = layers()
    patterns = torch.arange(1 << 16).to(torch.int16).view(torch.bfloat16)
    model.layers[0].weight.data = patterns.view(WIDTH, WIDTH).clone()
    for number in range(8):  # So few odd numbers leave it worth compressing.
        model.layers[number + 1].weight.data.view(-1)[::8] = patterns[number::8]
    before = [bytes_of(x) for x in model.parameters()]
    with offload(model, device, 4 * LAYER_BYTES), torch.no_grad():
        assert [bytes_of(x.cpu().clone()) for x in model.parameters()] == before
    assert [bytes_of(x) for x in model.parameters()] == before


@pytest.mark.parametrize("fit", [1, 2, 2.99, 11.9])
def test_any_budget_that_works_plain_is_kept(fit, device):
    model = layers()
    twin = copy.deepcopy(model).to(device)
    offloaded = offload(model, device, fit * LAYER_BYTES)
    assert (fetched_in_a_pass(model, twin, offloaded, device) == 0) == (fit > 11)
    assert offloaded.usage().peak_bytes <= fit * LAYER_BYTES


def test_a_view_of_a_decoded_weight_stays_valid_and_counts(device):
    model = layers()
    twin = copy.deepcopy(model).to(device)
    offloaded = offload(model, device, 4 * LAYER_BYTES)
    with torch.no_grad():
        views = [model.layers[number].weight[1:] for number in (2, 5)]
    fetched_in_a_pass(model, twin, offloaded, device)
    assert offloaded.usage().peak_bytes <= 4 * LAYER_BYTES
    offloaded.undo()
    assert_same(views, [twin.layers[number].weight[1:] for number in (2, 5)])


@pytest.mark.parametrize("write", [WRITES["data"], UNCOUNTED_WRITES["row"]])
def test_a_write_to_a_decoded_weight_is_reported(write, device):
    model = torch.nn.Sequential(*(Writer() for _ in range(8))).bfloat16()
    twin, x = copy.deepcopy(model).to(device), rows(device, 64)
    offloaded = offload(model, device, 5 * 64 * 64 * 2)
    assert not next(iter(vars(model[0])["forward"]._places))[0].original.numel()
    model[0].write = write
    with pytest.raises(RuntimeError, match=r"'0\.weight' can't be written to"):
        model(x)
        model[0].write = None
        model(x)
    model[0].write = None
    assert_same(model(x), twin(x))
    offloaded.undo()


@pytest.mark.gpu
@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float32])
def test_weights_go_from_their_file_straight_to_compressed_pinned_memory(stored, tmp_path):
    save_model((twin := layers()).to(stored), path := tmp_path / "model.safetensors")
    offloaded = attach(model := layers().to("meta"), tn.open(path), "cuda", 3 * LAYER_BYTES)
    path.unlink()
    fetched = fetched_in_a_pass(model, twin.to("cuda", torch.bfloat16), offloaded, "cuda")
    assert offloaded.usage().pinned_bytes == fetched < 0.72 * 12 * LAYER_BYTES


def test_a_parameter_that_another_model_shares_keeps_its_values(device):
    model, other = layers(), layers()
    other.layers[0].weight = model.layers[0].weight
    model.layers[2].weight = model.layers[1].weight
    expected, tied = other.layers[0].weight.detach().clone(), weakref.ref(model.layers[1].weight)
    offload(model, device, 4 * LAYER_BYTES)
    assert_same(other.layers[0].weight.detach(), expected)
    assert tied().numel() == 0  # What the model alone holds is compressed.
