import copy
import gc
import io
import itertools
import os
import re
import threading
import time
import weakref

import pytest
import tonnage as tn
import torch_support
from support import slow_work
from tiny_models import ARCHITECTURES, TOKENS, seeded, tokens, transformers
from torch_support import Tied, assert_ordinary, assert_same, describe_all, torch

# isort: split
from tonnage.torch import offload, save_model, weights_of
from tonnage.torch._offload import homes
from tonnage.torch._offload.weights import find_weights

device = torch_support.device
nn = torch.nn
WIDTH = 64
LAYER_BYTES = WIDTH * WIDTH * 4
pinned_or_staged = pytest.mark.parametrize("pin_share", [0.5, 0], ids=["pinned", "staged"])


class Layers(nn.Module):
    """Calls its layers in any order."""

    def __init__(self, count=12, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(count))

    def forward(self, x, order=None):
        for number in range(len(self.layers)) if order is None else order:
            x = x + self.layers[number](x).tanh()
        return x


def with_twin(model, device):
    """The model, and a copy that is wholly on the device."""
    return model, copy.deepcopy(model).to(device)


def rows(device, width=WIDTH):
    return torch.randn(3, width, device=device)


def least_budget(model, device):
    with pytest.raises(ValueError, match="least budget") as raised:
        offload(model, device, 0)
    return int(re.search(r"\d+$", str(raised.value))[0])


def with_ballast(model):
    """Adds a parameter that nothing uses, so that the others can fit while the model doesn't."""
    model.ballast = nn.ParameterList([torch.zeros(128)])
    return model


def streamed(model, device):
    """Offloads a model under the largest budget that it doesn't fit."""
    tensors = itertools.chain(model.parameters(), model.buffers())
    return offload(model, device, sum(-(-x.nbytes // 512) * 512 for x in tensors) - 1)


def snapshot(model):
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    attributes = [set(vars(module)) for module in model.modules()]
    return describe_all(tensors), [id(x) for x in tensors.values()], attributes


# Whole models.


@pytest.mark.parametrize("share", [0, 1 / 3], ids=["least", "third"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_an_architecture_gives_the_same_results(name, share, device):
    model, inputs = ARCHITECTURES[name]()
    model, twin = with_twin(model, device)
    inputs = {key: x.to(device) for key, x in inputs.items()}
    before = snapshot(model)
    budget = max(least_budget(model, device), share * sum(x.nbytes for x in model.parameters()))
    with offload(model, device, budget) as offloaded:
        assert (model.device, model.dtype) == (twin.device, twin.dtype)
        for mode in torch.inference_mode, torch.enable_grad, torch.no_grad:
            with mode():
                assert_same(model(**inputs).logits, twin(**inputs).logits)
        if model.can_generate():
            prompt = next(iter(inputs.values()))
            options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
            assert_same(model.generate(prompt, **options), twin.generate(prompt, **options))
        # Whisper holds a view of its table of positions throughout a pass.
        assert offloaded.usage().peak_bytes <= budget or (name, share) == ("whisper", 0)
    assert snapshot(model) == before


@pytest.mark.parametrize("name", ["Mamba", "Mixtral"])
def test_a_model_that_reads_its_childrens_weights_gives_the_same_results(name, device):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, **TOKENS}
    if name == "Mixtral":
        sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_local_experts": 4}
    config = getattr(transformers, f"{name}Config")(**sizes)
    model, twin = with_twin(seeded(getattr(transformers, f"{name}ForCausalLM"), config), device)
    offload(model, device, least_budget(model, device))
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            ids = tokens(6).to(device)
            torch.testing.assert_close(model(ids).logits, twin(ids).logits)


@pytest.mark.parametrize(
    "build",
    [
        lambda: nn.TransformerEncoderLayer(WIDTH, 2, 128, batch_first=True),
        lambda: nn.LSTM(WIDTH, 8, 2),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, 8)),
        lambda: nn.Sequential(*[nn.Linear(WIDTH, WIDTH), nn.ReLU(inplace=True)] * 2),
        nn.Identity,
    ],
    ids=["attention", "lstm", "weight_norm", "shared", "no_weights"],
)
def test_pytorchs_own_modules_give_the_same_results(build, device):
    model, twin = with_twin(build().eval(), device)
    budget = least_budget(model, device) if list(model.parameters()) else 0
    x = rows(device)[None]
    with offload(model, device, budget) as offloaded:
        for mode in torch.enable_grad, torch.no_grad, torch.inference_mode:
            with mode():
                torch.testing.assert_close(model(x), twin(x), rtol=1e-3, atol=1e-3)
        assert offloaded.usage().peak_bytes <= budget


@pinned_or_staged
def test_results_stay_right_when_the_order_changes(pin_share, device):
    model, twin = with_twin(Layers(), device)
    offloaded = offload(model, device, 5 * LAYER_BYTES, pin_share=pin_share)
    x = rows(device)
    for order in None, None, range(11, -1, -1), [3, 3, 7, 3], [], range(0, 12, 2), None:
        assert_same(model(x, order), twin(x, order))
    assert offloaded.usage().peak_bytes == 5 * LAYER_BYTES


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_within_a_pass_leaves_nothing_held(error, device):
    class Failing(nn.Linear):
        def forward(self, x):
            raise error

    model, twin = with_twin(Layers(), device)
    model.layers.append(Failing(WIDTH, WIDTH, bias=False))
    offloaded, x = offload(model, device, LAYER_BYTES), rows(device)
    with pytest.raises(error):
        model(x, [0, 1, 12, 2])
    assert torch.is_grad_enabled()
    assert_same(model(x, range(12)), twin(x))
    assert offloaded.usage().peak_bytes == LAYER_BYTES


@pytest.mark.parametrize(("fit", "fetched"), [(12, 0), (9, 6), (1, 12)])
def test_what_fits_stays_resident(fit, fetched, device):
    offloaded, x = offload(model := Layers(), device, fit * LAYER_BYTES), rows(device)
    for _ in range(3):
        before = offloaded.usage().fetched_bytes
        model(x)
    assert offloaded.usage().fetched_bytes - before <= fetched * LAYER_BYTES
    assert offloaded.usage().resident_bytes == (12 - fetched) * LAYER_BYTES


def test_views_of_weights_stay_valid_and_count_against_the_budget(device):
    class Lender(nn.Linear):
        def forward(self):
            return self.weight[1:]

    model = Layers()
    model.lender = Lender(WIDTH, WIDTH, bias=False)
    model, twin = with_twin(model, device)
    offloaded, x = offload(model, device, 3 * LAYER_BYTES), rows(device)
    views = model.lender(), model.layers[4].weight.T
    for _ in range(2):
        assert_same(model(x), twin(x))
    assert_same(views, (twin.lender(), twin.layers[4].weight.T))
    assert offloaded.usage().peak_bytes == 3 * LAYER_BYTES
    offloaded.undo()
    assert_same(views, (twin.lender(), twin.layers[4].weight.T))


def test_parameters_describe_themselves_without_a_fetch(device):
    model, twin = with_twin(Tied(), device)
    offloaded = streamed(model, device)

    def facts(x):
        kind = isinstance(x, nn.Parameter), x.requires_grad, x.is_floating_point()
        return x.shape, x.stride(), x.dtype, x.device, x.numel(), len(x), kind

    assert list(map(facts, model.parameters())) == list(map(facts, twin.parameters()))
    assert model.state_dict().keys() == twin.state_dict().keys()
    assert model.head.weight is model.embed.weight
    assert "conv.weight" in repr(model.conv.weight)
    assert offloaded.usage().fetched_bytes == 0
    assert_same(dict(model.to(device).state_dict()), dict(twin.state_dict()))


def test_buffers_keep_what_is_written_to_them(device):
    model, twin = with_twin(Tied(), device)
    ids, mean = torch.tensor([0, 3, 4], device=device), model.norm.running_mean
    with offload(model, device, least_budget(model, device)):
        for _ in range(2):
            assert_same(model(ids), twin(ids))
    assert model.norm.running_mean is mean and model.head.weight is model.embed.weight
    assert_same(model.state_dict(), twin.cpu().state_dict())


def test_parameters_over_the_same_memory_count_once(device):
    model = Layers(2)
    model.layers[1].weight = nn.Parameter(model.layers[0].weight.detach())
    with offload(model, device, 9 * LAYER_BYTES) as offloaded:
        model(rows(device))
        assert offloaded.usage().peak_bytes == LAYER_BYTES
    assert model.layers[0].weight.data_ptr() == model.layers[1].weight.data_ptr()


def test_autocast_keeps_no_weight(device):
    model, twin = with_twin(Layers(), device)
    offloaded, x = offload(model, device, 2 * LAYER_BYTES), rows(device)
    with torch.autocast(x.device.type, torch.bfloat16), torch.no_grad():
        assert_same(model(x), twin(x))
        assert torch.is_autocast_cache_enabled()
    assert offloaded.usage().peak_bytes == 2 * LAYER_BYTES


def test_a_compiled_model_gives_the_same_results(device):
    model, twin = with_twin(Layers(4), device)
    offloaded, x = offload(model, device, 2 * LAYER_BYTES), rows(device)
    compiled = torch.compile(lambda x: model(x) @ model.layers[1].weight, backend="eager")
    with torch.no_grad():
        for _ in range(2):
            assert_same(compiled(x), twin(x) @ twin.layers[1].weight)
    assert offloaded.usage().peak_bytes == 2 * LAYER_BYTES


def test_a_cast_of_the_model_lasts_and_a_copy_of_a_part_is_ordinary(device):
    model, twin = with_twin(Layers(4), device)
    with offload(model, device, 2 * LAYER_BYTES):
        assert_same(model.double()(x := rows(device).double()), twin.double()(x))
        part = copy.deepcopy(model.layers[1])
    assert_same(part(x), twin.layers[1](x))
    assert_same(model.state_dict(), twin.cpu().state_dict())


def test_threads_share_a_model(device):
    model, twin = with_twin(Layers(), device)
    offload(model, device, 4 * LAYER_BYTES)
    x, results = rows(device), []
    threads = [
        threading.Thread(target=lambda: results.extend(model(x) for _ in range(5))) for _ in "ab"
    ]
    for step in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            step(thread)
    assert_same(results, [twin(x)] * 10)


def test_undoing_gives_a_model_that_trains_and_can_be_offloaded_again(device):
    model = Layers()
    before = snapshot(model)
    for _ in range(2):
        with torch.inference_mode(), offload(model, device, 4 * LAYER_BYTES) as offloaded:
            model(rows(device))
            stand_in = model.layers[0].weight
        offloaded.undo()
        assert snapshot(model) == before and offloaded.usage().pinned_bytes == 0
    with pytest.raises(RuntimeError, match="undone"):
        stand_in.sum()
    model(rows("cpu")).sum().backward()
    assert model.layers[0].weight.grad.any()
    assert_ordinary(model.layers[0].weight.detach())


def test_saving_an_offloaded_model_names_the_way_out(tmp_path, device):
    offload(model := Layers(2), device, LAYER_BYTES)
    with pytest.raises(RuntimeError, match="undo"):
        tn.torch.save_model(model, tmp_path / "model.safetensors")
    assert not list(tmp_path.iterdir())


def test_a_dropped_model_is_freed(device):
    offload(model := Layers(), device, 4 * LAYER_BYTES)
    model(rows(device))
    alive = weakref.ref(model.layers[0])
    del model
    deadline = time.monotonic() + 10
    while alive() and time.monotonic() < deadline:  # A running fetch holds it for a moment.
        gc.collect()
    assert alive() is None


@pytest.mark.parametrize("inference", [False, True])
def test_pinning_keeps_to_its_limit_and_frees_the_pageable_copies(inference, monkeypatch, device):
    if device == "cpu":
        monkeypatch.setattr(tn._core, "Storage", lambda size, dtype, _: tn.Storage(size, dtype))
        monkeypatch.setattr(tn._core, "trim", lambda _: None)
    with torch.inference_mode(inference):
        model = Layers(4)
        model.layers[0].weight.data = model.layers[0].weight.data.T
    before, old = snapshot(model), [weakref.ref(x.untyped_storage()) for x in model.parameters()]
    weights = find_weights(model, [])
    homes.pin(weights, 3 * LAYER_BYTES, torch.device("cuda"), 0)
    assert [storage() is None for storage in old] == [True, True, True, False]
    assert device == "cpu" or [x.is_pinned() for x in model.parameters()] == [True] * 3 + [False]
    assert snapshot(model) == before
    homes.unpin(weights, torch.device("cuda"))
    assert all(x.is_inference() == inference for x in model.parameters())
    assert snapshot(model) == before and not any(x.is_pinned() for x in model.parameters())


# Files.


def test_weights_on_meta_are_read_from_their_checkpoint(device, tmp_path):
    save_model(twin := Tied().eval(), path := tmp_path / "model.safetensors")
    with torch.device("meta"):
        model = Tied().eval().double()
    before, twin = snapshot(model), twin.to(device, torch.float64)
    ids, image = torch.tensor([0, 3], device=device), torch.rand(1, 2, 3, 3, device=device).double()
    with offload(model, device, 2560, checkpoint=path):
        for _ in range(2):
            assert_same((model(ids), model.conv(image)), (twin(ids), twin.conv(image)))
    assert snapshot(model) == before


def with_statistics():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
    model.register_buffer("unsaved", torch.ones(2), persistent=False)
    return model


def without_parameters(model):
    """As accelerate's init_empty_weights builds it."""
    for module in model.modules():
        for name, x in list(module.named_parameters(recurse=False)):
            setattr(module, name, nn.Parameter(x.to("meta")))
    return model


def test_saved_buffers_come_from_the_checkpoint_though_they_have_values(device, tmp_path):
    (twin := with_statistics())(rows("cpu") * 3 + 2)
    torch.save(twin.state_dict() | {"unsaved": torch.zeros(2)}, path := tmp_path / "model.pt")
    model = without_parameters(with_statistics()).eval()
    with offload(model, device, 2 * LAYER_BYTES, checkpoint=path):
        assert_same(model(x := rows(device)), twin.eval().to(device)(x))
        assert_same(dict(model.named_buffers()), dict(twin.named_buffers()))


def test_a_saved_buffer_that_the_checkpoint_lacks_gets_a_warning(device, tmp_path):
    torch.save(dict(with_statistics().named_parameters()), path := tmp_path / "model.pt")
    with pytest.warns(match=r"lacks the buffers \['1\.running_mean'"):
        offload(without_parameters(with_statistics()), device, checkpoint=path)


def test_a_checkpoint_whose_values_the_model_would_not_get_is_refused(device, tmp_path):
    path, state = tmp_path / "model.pt", Tied().state_dict()
    codes = state["conv.weight"].to(torch.float8_e4m3fn)
    for home, changes, message in [
        ("cpu", {}, "has other values than in"),
        ("meta", {"head.weight": torch.ones(5, 4)}, "differ, but are tied"),
        ("meta", {"conv.weight": codes, "conv.scale": torch.ones(1)}, "dequantize=True"),
    ]:
        torch.save(state | changes, path)
        with torch.device(home):
            model = Tied()
        with pytest.raises(ValueError, match=message):
            offload(model, device, checkpoint=path)
    torch.save(state, path)
    with offload(model, device, checkpoint=path):
        assert_same(model.head.weight.cpu() + 0, state["head.weight"])


def test_a_parameter_with_values_must_agree_with_the_checkpoint(device, tmp_path):
    save_model(twin := Layers(2), path := tmp_path / "model.safetensors")
    (model := Layers(2)).layers[1].to("meta")
    with offload(model, device, checkpoint=path):
        assert_same(model(x := rows(device)), twin.to(device)(x))
    for each in model, twin:
        each.layers[0].weight.data.zero_()
    with pytest.raises(ValueError, match=r"'layers\.0\.weight' has other values"):
        offload(model, device, checkpoint=path)
    with offload(model, device, checkpoint=tn.open(path, only="layers.1.*")):
        assert_same(model(x), twin(x))
    with pytest.raises(ValueError, match="none of the model's names"):
        offload(nn.Linear(2, 2), device, checkpoint=path)


def test_extra_state_is_loaded_or_refused(device, tmp_path):
    class Stateful(nn.Linear):
        state = None

        def get_extra_state(self):
            return self.state

        def set_extra_state(self, state):
            self.state = state

    source, model = (nn.Sequential(Stateful(2, 2, device=home)) for home in ("cpu", "meta"))
    for source[0].state in {"scale": torch.ones(2)}, 0.5:
        torch.save(source.state_dict(), path := tmp_path / "model.pt")
        with pytest.raises(ValueError, match=r"'0\._extra_state' is no tensor"):
            offload(model, device, checkpoint=path)
    source[0].state = torch.arange(3)
    torch.save(source.state_dict(), path)
    offload(model, device, checkpoint=path)
    assert_same(model[0].state, source[0].state)


def test_mapped_weights_can_stay_in_their_file(device, tmp_path):
    model, twin = with_twin(Layers(), device)
    save_model(model, path := tmp_path / "model.safetensors")
    mapped = {name: torch.from_dlpack(x) for name, x in tn.load(path, mmap=True).items()}
    model.load_state_dict(mapped, assign=True)
    with offload(model, device, 4 * LAYER_BYTES, pin_share=0):
        assert_same(model(x := rows(device)), twin(x))
    assert model.layers[0].weight.data_ptr() == mapped["layers.0.weight"].data_ptr()


def test_a_failed_fetch_is_raised_and_then_tried_again(device, tmp_path):
    class Flaky(io.FileIO):
        is_away = False

        def read(self, size=-1):
            if self.is_away:
                raise OSError("the disk is away")
            return super().read(size)

    save_model(twin := Layers(), path := tmp_path / "model.safetensors")
    model = Layers().to("meta")
    with Flaky(path) as file, offload(model, device, LAYER_BYTES, checkpoint=tn.open(file)):
        file.is_away = True
        with pytest.raises(OSError, match="away"):
            model(x := rows(device))
        file.is_away = False
        assert_same(model(x), twin.to(device)(x))


@pytest.mark.parametrize(
    "change",
    [
        lambda path: path.write_bytes(path.read_bytes()[:9999]),
        lambda path: os.utime(path, ns=(1, 1)),
        lambda path: path.unlink(),
        lambda path: save_model(Layers(), path),
    ],
    ids=["cut", "rewritten", "removed", "replaced"],
)
def test_a_checkpoint_that_changes_is_an_error(change, device, tmp_path):
    save_model(Layers(), path := tmp_path / "model.safetensors")
    model, x = Layers().to("meta"), rows(device)
    offload(model, device, 3 * LAYER_BYTES, checkpoint=path)
    model(x)
    change(path)
    with pytest.raises(ValueError, match=r"model\.safetensors: the file"):
        model(x)


def test_a_model_that_fits_has_ordinary_tensors_whose_changes_last(device, tmp_path):
    model, twin = with_twin(Layers(2), device)
    with offload(model, device, "32KiB") as offloaded:
        assert weights_of(nn.Sequential(model)) is offloaded
        assert {type(x) for x in model.parameters()} == {nn.Parameter}
        for each in model, twin:
            each.layers[0].weight.data.zero_()
        assert_same(copy.deepcopy(model)(x := rows(device)), twin(x))
        assert offloaded.usage() == (2 * LAYER_BYTES, 2 * LAYER_BYTES, 0, 0, 0, 0)
    assert_same(model.state_dict(), twin.cpu().state_dict())
    with pytest.raises(ValueError, match="neither offloaded nor packed"):
        weights_of(model)


# Refusals.


@pytest.mark.parametrize("fit", [2, 12])
def test_a_gradient_for_a_weight_is_refused(fit, device):
    offload(model := Layers(), device, fit * LAYER_BYTES)
    x = rows(device)
    for result in model(x), x @ model.layers[0].weight:
        with pytest.raises(RuntimeError, match=r"'layers.\d+.weight' .* requires_grad_\(False\)"):
            result.sum().backward()
    assert not model.requires_grad_(False)(x).requires_grad


def test_a_small_budget_is_refused_with_the_module_and_the_least_that_works(device):
    model = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 256), nn.BatchNorm1d(256))
    least = 4 * (128 * 256 + 256) + 2 * 1024 + 512
    with pytest.raises(ValueError, match=rf"module '1' .* least budget that works is {least}$"):
        offload(model, device, least - 1)
    offloaded = offload(model, device, least)
    model(rows(device, 128))
    assert offloaded.usage().peak_bytes == least


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.layers[0].weight.data.zero_(),
        lambda model: (model.layers[0].weight[0].zero_(), model.layers[0].weight.sum()),
        lambda model: model.load_state_dict(Layers(2).half().state_dict()),
        lambda model: model.layers[0].weight.set_(model.layers[0].weight * 2),
        lambda model: setattr(model.layers[0].weight, "data", model.layers[1].weight.half()),
        lambda model: model.layers[0].weight.data_ptr(),
        lambda model: copy.deepcopy(model),
        lambda model: tn.to(model.layers[0].weight, "cpu"),
    ],
    ids=["write", "write_to_view", "load", "set", "convert", "address", "copy", "our_copy"],
)
def test_what_would_be_lost_or_stale_is_refused(change, device):
    model, twin = with_twin(Layers(2), device)
    offload(model, device, LAYER_BYTES)
    with torch.no_grad(), pytest.raises(RuntimeError, match="while the model is offloaded"):
        change(model)
    assert_same(model(x := rows(device)), twin(x))


class Writer(nn.Linear):
    def __init__(self):
        super().__init__(WIDTH, WIDTH)
        self.write = None

    def forward(self, x):
        if self.write:
            self.write(self)
        return nn.functional.linear(x, self.weight.data, self.bias)


WRITES = {
    "data": lambda module: module.weight.data.div_(3),
    "view_of_data": lambda module: module.weight.data[1].zero_(),
    "new_data": lambda module: setattr(module.weight, "data", module.weight * 2),
}
UNCOUNTED_WRITES = {
    "row": lambda module: module.weight[1].data.zero_(),
    "rows_swap": lambda module: module.weight[:2].data.copy_(module.weight[[1, 0]]),
    "last_of_weight": lambda module: module.weight[-1, -1:].data.zero_(),
    "last_of_bias": lambda module: module.bias[-1:].data.zero_(),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("name", WRITES)
def test_a_modules_write_to_its_own_weight_is_refused(name, mode, device):
    model, twin = with_twin(with_ballast(Writer()), device)
    streamed(model, device)
    x = rows(device)
    for _ in range(2):
        model.write = WRITES[name]
        with mode(), pytest.raises(RuntimeError, match="while the model is offloaded"):
            model(x)
        model.write = lambda module: setattr(module.weight, "data", module.weight.data.float())
        assert_same(model(x), twin(x))


@pytest.mark.parametrize("name", UNCOUNTED_WRITES)
def test_a_write_that_pytorch_does_not_count_is_reported_before_it_is_missed(name, device):
    model, twin = with_twin(nn.Sequential(Writer(), Writer()), device)
    offloaded, x = offload(model, device, least_budget(model, device)), rows(device)
    for _ in range(3):
        assert_same(model(x), twin(x))
    model[0].write = UNCOUNTED_WRITES[name]
    assert not torch.equal(model(x), twin(x))
    model[0].write = None
    with pytest.raises(RuntimeError, match=r"'0\.\w+' can't be written to"):
        model(x)
    assert_same(model(x), twin(x))
    offloaded.undo()


@pytest.mark.parametrize("write", [UNCOUNTED_WRITES["row"], lambda x: x.weight[1].zero_()])
def test_undo_reports_a_write_that_no_call_has(write, device):
    before = snapshot(model := with_ballast(Writer()))
    with pytest.raises(RuntimeError, match="old values"), streamed(model, device), torch.no_grad():
        write(model)
    assert snapshot(model) == before


def test_a_module_may_give_its_weight_to_a_compiled_function(device):
    model, twin = with_twin(with_ballast(Writer()), device)
    streamed(model, device)
    add, seen = torch.compile(lambda x: x + 1, backend="eager", fullgraph=True), []
    model.write = lambda module: seen.append(add(module.weight))
    model(rows(device))
    assert_same(seen, [twin.weight.detach() + 1])


@pytest.mark.parametrize("sources", ["aa", "ba"], ids=["tie", "swap"])
def test_a_module_may_tie_or_swap_its_parameters(sources, device):
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b = (nn.Parameter(torch.rand(WIDTH, WIDTH)) for _ in range(2))

        def forward(self, x, sources="ab"):
            self.a, self.b = (getattr(self, name) for name in sources)
            return x @ self.a @ self.b

    (model, twin), x = with_twin(with_ballast(Pair()), device), rows(device)
    before = dict(model.named_parameters())
    with streamed(model, device):
        for each in sources, "ab", "ab":
            assert_same(model(x, each), twin(x, each))
    assert model.a is before[sources[0]] and model.b is before[sources[1]]


def test_a_write_by_a_helper_of_pytorchs_forward_is_reported(device):
    class Conv(nn.Conv1d):
        def _conv_forward(self, x, weight, bias):
            weight[0].data.mul_(5)
            return super()._conv_forward(x, weight, bias)

    model = with_ballast(Conv(4, 4, 1))
    with pytest.raises(RuntimeError, match="old values"), streamed(model, device):
        model(torch.ones(4, 2, device=device))


def test_a_parameter_that_a_module_replaces_stays_replaced(device):
    model, twin = with_twin(with_ballast(Writer()), device)
    streamed(model, device)
    model.write = twin.write = lambda x: setattr(x, "weight", nn.Parameter(x.weight * 2))
    for x in [rows(device)] * 3:
        assert_same(model(x), twin(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"budget": "2 litres"}, ValueError, "number of bytes"),
        ({"budget": None}, TypeError, "number of bytes"),
        ({"budget": float("nan")}, ValueError, "number of bytes"),
        ({"pin_share": 2}, ValueError, "from 0 to 1"),
        ({"device": "meta"}, ValueError, "not on meta"),
        ({"checkpoint": None}, ValueError, r"'layers\.1\.weight' is on meta; give checkpoint="),
        ({"checkpoint": "absent"}, FileNotFoundError, "absent"),
        ({"checkpoint": "short.safetensors"}, ValueError, "lacks it"),
        ({"checkpoint": "narrow.safetensors"}, ValueError, r"is \(8, 8\), but \(64, 64\)"),
    ],
)
def test_bad_input_changes_nothing(options, error, message, device, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model(Layers(1), "short.safetensors")
    save_model(Layers(2, 8), "narrow.safetensors")
    model = Layers(2)
    model.layers[1].to("meta")
    before = snapshot(model)
    with pytest.raises(error, match=message):
        offload(model, **{"device": device, **options})
    assert snapshot(model) == before


def test_other_objects_and_a_second_offload_are_refused(device):
    with pytest.raises(TypeError, match="takes a module"):
        offload({}, device)
    with pytest.raises(ValueError, match="no shape yet"):
        offload(nn.LazyLinear(3), device)
    offload((model := Layers(2)).layers[0], device)
    with pytest.raises(ValueError, match="offloaded already"):
        offload(model, device)


# Streams and memory on a GPU.


@pytest.mark.gpu
@pinned_or_staged
def test_an_upload_waits_for_the_work_that_still_reads_its_memory(pin_share):
    model, twin = with_twin(Layers(12, 1024), "cuda")
    offload(model, "cuda", 12 << 20, pin_share=pin_share)
    x = rows("cuda", 1024)
    expected = twin(x)
    for stream in torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.current_stream():
        torch.cuda.synchronize()
        slow_work(stream)
        with torch.cuda.stream(stream), torch.no_grad():
            results = [model(x), model(x)]
        stream.synchronize()
        assert_same(results, [expected] * 2)


@pytest.mark.gpu
@pinned_or_staged
def test_python_runs_ahead_of_the_gpu_within_the_budget(pin_share):
    model, x, budget = Layers(24, 1024), rows("cuda", 1024), 24 << 20
    copy.deepcopy(model).cuda()(x)  # cuBLAS takes its workspace, and the kernels load.
    with offload(model, "cuda", budget, pin_share=pin_share) as offloaded, torch.no_grad():
        assert offloaded.usage().pinned_bytes == (24 << 22 if pin_share else 0)
        model(x)
        slow_work(stream := torch.cuda.current_stream())
        model(x)
        assert not (pin_share and stream.query())
        assert offloaded.usage().peak_bytes == budget


def test_a_file_stays_refused_when_its_time_is_set_back(device, tmp_path):
    save_model(Layers(), path := tmp_path / "model.safetensors")
    model, times = Layers().to("meta"), path.stat()
    offload(model, device, 3 * LAYER_BYTES, checkpoint=path)
    for ns in 1, times.st_mtime_ns:
        os.utime(path, ns=(ns, ns))
        for _ in range(4):
            with pytest.raises(ValueError, match="was rewritten"):
                model(rows(device))


def test_undo_during_a_pass_is_refused(device):
    model = nn.Sequential(Writer(), Writer())
    with offload(model, device, LAYER_BYTES + 512) as offloaded, torch.no_grad():
        model[0].write = lambda *_: offloaded.undo()
        with pytest.raises(RuntimeError, match="the model is running"):
            model(rows(device))
    assert_ordinary(model[0].weight.detach())


def test_save_pretrained_is_refused_before_it_starts_and_until_undo(device):
    class Pretrained(Layers):
        def save_pretrained(self, state_dict=None):
            return "saved"

    inner = Pretrained(2)
    with offload(nn.Sequential(inner), device, LAYER_BYTES):
        for given in None, inner.state_dict():
            with pytest.raises(RuntimeError, match="can't be saved"):
                inner.save_pretrained(state_dict=given)
    assert inner.save_pretrained() == "saved"


def test_an_offloaded_weight_can_be_parametrised(device):
    model, twin = with_twin(Layers(2), device)
    offload(model, device, LAYER_BYTES)
    for each in model, twin:
        nn.utils.parametrize.register_parametrization(each.layers[0], "weight", nn.Tanh())
    with torch.no_grad():
        assert_same(model(x := rows(device)), twin(x))
