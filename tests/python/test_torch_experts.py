"""Under a budget, only the experts and the embedding's rows that a pass needs are fetched."""

import copy
import re

import pytest
import tonnage as tn
import torch_support
from schemes import make
from test_dequantize import save_modules
from tiny_models import TOKENS, seeded, tokens, transformers
from torch_support import assert_same, torch

# isort: split
from tonnage.torch import attach, offload, save_model

device = torch_support.device
nn = torch.nn
LAYERS, EXPERTS, CHOSEN, WIDTH = 2, 16, 2, 64
EXPERT_NUMBERS = 3 * WIDTH * WIDTH
each_implementation = pytest.mark.parametrize("way", ["eager", "batched_mm", "grouped_mm"])


def qwen(way, dtype=torch.bfloat16):
    sizes = {"hidden_size": WIDTH, "moe_intermediate_size": WIDTH, "num_hidden_layers": LAYERS}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
    routing = {"num_experts": EXPERTS, "num_experts_per_tok": CHOSEN, "experts_implementation": way}
    config = transformers.Qwen3MoeConfig(**sizes, **heads, **routing, **TOKENS)
    return seeded(transformers.Qwen3MoeForCausalLM, config).to(dtype)


def with_room_for(experts, model):
    dense = [x for name, x in model.named_parameters() if "experts" not in name]
    sizes = (-(-x.nbytes // 512) * 512 for x in (*dense, *model.buffers()))
    return sum(sizes) + experts * EXPERT_NUMBERS * dense[0].itemsize


def least_budget(call):
    with pytest.raises(ValueError, match="least budget") as raised:
        call(0)
    return int(re.search(r"\d+$", str(raised.value))[0])


@pytest.mark.parametrize("home", ["pinned", "compressed", "pageable", "file"])
@each_implementation
def test_a_token_fetches_only_its_experts_and_then_finds_them(way, home, device, tmp_path):
    model = qwen(way)
    twin, budget = copy.deepcopy(model).to(device), with_room_for(10, model)
    options = {"compress": home == "compressed", "pin_share": 0 if home == "pageable" else 0.5}
    if home == "file":
        save_model(model, path := tmp_path / "model.safetensors")
        options["checkpoint"] = path
        for layer in model.model.layers:
            layer.to("meta")
    offloaded, token = offload(model, device, budget, **options), tokens(1)[:1].to(device)
    uses, plain = 2 * LAYERS * CHOSEN, LAYERS * CHOSEN * EXPERT_NUMBERS * 2
    with torch.no_grad():
        for hits in 0, uses:
            assert_same(model(token).logits, twin(token).logits)
            usage = offloaded.usage()
            assert (usage.expert_hits, usage.expert_misses) == (hits, uses)
            assert (
                usage.fetched_bytes < 0.8 * plain
                if options["compress"]
                else usage.fetched_bytes == plain
            )
    assert usage.peak_bytes <= budget


@pytest.mark.parametrize("room", ["least", 3, 24])
@each_implementation
def test_prompts_and_generation_give_the_same_bits_in_any_budget(way, room, device):
    model = qwen(way)
    twin, ids = copy.deepcopy(model).to(device), tokens(24).to(device)
    least = least_budget(lambda budget: offload(model, device, budget))
    assert least < EXPERTS * EXPERT_NUMBERS * 2 // 3
    budget = least if room == "least" else with_room_for(room, model)
    before = copy.deepcopy(model.state_dict())
    with offload(model, device, budget) as offloaded:
        for mode in torch.no_grad, torch.inference_mode, torch.enable_grad:
            with mode():
                assert_same(model(ids).logits, twin(ids).logits)
        options = {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
        assert_same(model.generate(ids, **options), twin.generate(ids, **options))
        assert offloaded.usage().peak_bytes <= budget
    assert_same(model.state_dict(), before)


@each_implementation
def test_gradients_flow_through_the_chosen_experts(way, device):
    model = qwen(way).requires_grad_(False)
    twin, gradients = copy.deepcopy(model).to(device), []
    offloaded = offload(model, device, budget := with_room_for(3, model))
    for each in model, twin:
        x = each.get_input_embeddings()(tokens(9).to(device)).requires_grad_()
        each(inputs_embeds=x).logits.square().sum().backward()
        gradients.append(x.grad)
    torch.testing.assert_close(*gradients)
    assert offloaded.usage().peak_bytes <= budget
    model.model.layers[0].mlp.experts.down_proj.requires_grad_()
    with pytest.raises(RuntimeError, match=r"down_proj' can't get a gradient"):
        model(tokens(2).to(device)).logits.sum().backward()


def test_a_stack_acts_as_a_whole_tensor_too(device):
    model = qwen("eager")
    expected = model.model.layers[0].mlp.experts.down_proj.detach().clone().to(device)
    offload(model, device, with_room_for(3, model))
    stack, some = model.model.layers[0].mlp.experts.down_proj, torch.tensor([[3, -1], [3, 0]])
    with torch.no_grad():
        for use in torch.clone, lambda x: x[some], lambda x: x.mT[some], lambda x: x[:, some] * 1:
            assert_same(use(stack), use(expected))
        with pytest.raises(IndexError):
            stack[torch.tensor([EXPERTS], device=device)]
        for write in lambda: stack[2].zero_(), lambda: stack.mul_(2):
            with pytest.raises(RuntimeError, match="can't be written to"):
                write()


def packed_qwen(way, scheme, folder):
    """The model without its experts, and the checkpoint that has those, one matrix at a time."""
    names = [f"l{at}.e{n}.{x}" for at in range(LAYERS) for n in range(EXPERTS) for x in "gud"]
    weights = {name: make(scheme, (WIDTH, WIDTH), seed) for seed, name in enumerate(names)}
    save_modules(folder, {"quantization_config": weights[names[0]].config}, weights)

    def stack(at, kinds):
        matrices = (tn.Joined([f"l{at}.e{n}.{x}.weight" for x in kinds]) for n in range(EXPERTS))
        shape = (1, len(kinds) * WIDTH, WIDTH)
        return tn.Joined([tn.Strided(x, shape, (0, WIDTH, 1)) for x in matrices])

    model, stacks = qwen(way), {}
    for at, layer in enumerate(model.model.layers):
        layer.mlp.experts.to("meta")
        stacks[f"model.layers.{at}.mlp.experts.gate_up_proj"] = stack(at, "gu")
        stacks[f"model.layers.{at}.mlp.experts.down_proj"] = stack(at, "d")
    return model, lambda dequantize: tn.open(folder, dequantize=dequantize).rearrange(stacks)


@pytest.mark.parametrize("home", ["pinned", "file", "packed model"])
@pytest.mark.parametrize("way", ["eager", "grouped_mm"])
def test_packed_experts_come_alone_and_packed(way, home, device, tmp_path):
    model, opened = packed_qwen(way, "nvfp4", tmp_path)
    attach(twin := copy.deepcopy(model), opened(True), device)
    budget = with_room_for(4, model)
    if home == "packed model":
        attach(model, opened("on_use"), "cpu")
        offloaded = offload(model, device, budget)
    else:
        offloaded = attach(model, opened("on_use"), device, budget, 0 if home == "file" else 0.5)
    with torch.no_grad():
        assert_same(model(token := tokens(1)[:1].to(device)).logits, twin(token).logits)
        assert 0 < offloaded.usage().fetched_bytes < 0.6 * LAYERS * CHOSEN * EXPERT_NUMBERS
        assert_same(model(ids := tokens(24).to(device)).logits, twin(ids).logits)
    assert offloaded.usage().peak_bytes <= budget


class OwnModules(nn.Module):
    """A layer that calls every expert, with the rows that chose it."""

    def __init__(self):
        super().__init__()
        self.router = nn.Linear(WIDTH, EXPERTS)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(EXPERTS))

    def forward(self, x):
        choice, result = self.router(x).argmax(-1), x.clone()
        for number, expert in enumerate(self.experts):
            result[choice == number] += expert(x[choice == number])
        return result


def test_experts_that_are_modules_are_fetched_when_they_are_chosen(device):
    model = nn.Sequential(*(OwnModules() for _ in range(3)))
    twin, x = copy.deepcopy(model).to(device), torch.randn(500, WIDTH, device=device)
    offloaded = offload(model, device, budget := 12 * WIDTH * WIDTH * 4)
    with torch.no_grad():
        for hits in 0, 3:
            assert_same(model(x[:1]), twin(x[:1]))
            assert offloaded.usage()[2] == 3 * WIDTH * WIDTH * 4
            assert offloaded.usage()[4:] == (hits, 3)
        assert_same(model(x), twin(x))
    assert_same(model(x), twin(x))
    assert offloaded.usage().peak_bytes <= budget


@pytest.mark.parametrize("home", ["pinned", "pageable", "file"])
def test_a_large_table_sends_only_its_rows(home, device, tmp_path):
    model = nn.Sequential(nn.Embedding(8192, WIDTH), nn.Linear(WIDTH, WIDTH, bias=False))
    twin, options = copy.deepcopy(model).to(device), {"pin_share": 0.5 * (home == "pinned")}
    if home == "file":
        save_model(model, path := tmp_path / "model.safetensors")
        model, options = model.to("meta"), {"checkpoint": path}
    ids, layer = torch.randint(8192, (2, 5), device=device), WIDTH * WIDTH * 4
    offloaded = offload(model, device, layer, **options)
    for mode in torch.no_grad, torch.enable_grad:
        with mode():
            assert_same(model(ids), twin(ids))
    assert offloaded.usage()[1:3] == (layer, layer + 2 * 10 * WIDTH * 4)
    assert_same(model[0].weight * 1, twin[0].weight)
