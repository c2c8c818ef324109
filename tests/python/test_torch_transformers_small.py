"""from_pretrained of a model that stays packed, or that runs in a budget.

A sample of the architectures and schemes runs by default, and all with TONNAGE_TEST_ALL.
"""

import json
import os
import re
import shutil

import pretrained_support
import pytest
import schemes
import tonnage as tn
import torch_support
from architectures import CLASSES, tiny
from pretrained_support import (
    CausalLM,
    assert_same_small_model,
    compare,
    from_pretrained,
    is_ordinary,
    least_budget,
    outputs_of,
)
from support import RUNS_ALL
from tiny_models import ARCHITECTURES, SIZES, TOKENS, seeded, tokens, transformers
from torch_support import assert_same, ours, torch

pytestmark = pytest.mark.filterwarnings("ignore")
device, reads = torch_support.device, pretrained_support.reads

DENSE = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 cohere granite
    starcoder2 gpt_neox gpt_bigcode gpt2 opt falcon bert distilbert deberta-v2 modernbert nomic_bert
    gte jina_embeddings_v3 t5 longt5 bart whisper vit dinov2 segformer"""
EXPERTS = """mixtral phimoe qwen2_moe qwen3_moe olmoe glm4_moe gpt_oss granitemoe llama4_text
    ernie4_5_moe minimax_m2 jetmoe"""
VISION_LANGUAGE = "llava paligemma gemma3 mistral3 internvl"
LATENT = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "q_lora_rank": 128}
QWEN_VL = {
    "text_config": {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}},
    "vision_config": {"deepstack_visual_indexes": [0]},
}
# Each model type, and what its config needs besides smaller sizes.
MODEL_TYPES = {
    **{name: {} for name in f"{DENSE} {EXPERTS} {VISION_LANGUAGE}".split()},
    "bloom": {"hidden_size": 128},
    "switch_transformers": {"router_dtype": "bfloat16"},  # Or each pass would convert the router.
    "mamba": {"time_step_rank": 128},
    "deepseek_v2": LATENT | {"num_experts_per_tok": 4},
    "deepseek_v3": LATENT,
    "qwen3_next": {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL,
}
SAMPLE = ["bert", "t5", "qwen3_moe", "gpt_oss", "nomic_bert"]


@pytest.fixture(scope="module", params=MODEL_TYPES if RUNS_ALL else SAMPLE)
def any_model(request, tmp_path_factory):
    """A model's class and its folder."""
    if request.param not in CLASSES:
        pytest.skip("this release of transformers lacks the architecture")
    model = tiny(request.param, **MODEL_TYPES[request.param])
    if model.can_generate():
        model.generation_config.update(repetition_penalty=1.5, decoder_start_token_id=1)
    model.save_pretrained(folder := tmp_path_factory.mktemp(request.param), max_shard_size="1MB")
    yield type(model), folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    ARCHITECTURES["llama"]()[0].save_pretrained(folder := tmp_path_factory.mktemp("llama"))
    return folder


@pytest.fixture(scope="module")
def quantised(llama, tmp_path_factory):
    tn.open(llama).save(folder := tmp_path_factory.mktemp("fp8"), quantize="fp8-channel")
    return folder


def test_any_model_is_transformers_own_from_one_job(any_model, reads, device):
    compare(*any_model, device)
    assert len(reads) == 1


def test_the_head_start_of_any_model_reads_twice_only_what_stays_in_float32(
    any_model, reads, device, monkeypatch
):
    monkeypatch.setattr("tonnage.torch._head_start.LEAST_BYTES", 0)
    model, _ = compare(*any_model, device)
    state = model.state_dict()
    assert all(state[name].dtype == torch.float32 for job in reads[1:] for name in job)
    assert not any(re.search(r"experts\.\d", name) for name in reads[0])


@pytest.mark.parametrize("pin_share", [0, 0.5])
def test_any_model_runs_in_the_least_budget(any_model, device, pin_share):
    cls, folder = any_model
    expected, budget = (
        cls.from_pretrained(folder, device_map=device),
        least_budget(*any_model, device),
    )
    model = from_pretrained(cls, folder, device, budget=budget, pin_share=pin_share)
    assert_same_small_model(model, expected)
    assert budget < expected.get_memory_footprint()


def test_a_budget_bounds_the_weights_and_the_load_reads_none_that_stay_in_files(
    llama, reads, device
):
    budget = least_budget(CausalLM, llama, device)
    model = from_pretrained(CausalLM, llama, device, budget=f"{budget}B", pin_share=0)
    assert not reads and model.device == torch.device(device)
    outputs_of(model)
    assert 0 < ours.weights_of(model).usage().peak_bytes <= budget


def test_a_model_that_fits_its_budget_is_an_ordinary_one(llama, device):
    model = from_pretrained(CausalLM, llama, device, "bf16", budget="1GiB")
    expected = CausalLM.from_pretrained(llama, device_map=device, dtype=torch.bfloat16)
    assert_same_small_model(model, expected)
    assert all(map(is_ordinary, model.parameters()))


def test_a_new_head_is_initialised_and_reported_under_a_budget(llama, device):
    cls, options = transformers.AutoModelForSequenceClassification, {"output_loading_info": True}
    budget = least_budget(cls, llama, device)
    torch.manual_seed(0)
    expected, their_report = cls.from_pretrained(llama, **options)
    torch.manual_seed(0)
    model, report = from_pretrained(cls, llama, device, budget=budget, **options)
    assert report == their_report and report["missing_keys"] == {"score.weight"}
    assert_same_small_model(model, expected.to(device))


@pytest.mark.parametrize("offset", [0, 1], ids=["equal", "different"])
def test_weights_that_the_file_holds_twice_are_tied_as_in_transformers(tmp_path, device, offset):
    model, _ = ARCHITECTURES["gpt2"]()
    model.config.save_pretrained(tmp_path)
    state = model.state_dict() | {"lm_head.weight": model.lm_head.weight.detach() + offset}
    ours.save_file(state, tmp_path / "model.safetensors")
    budget = least_budget(CausalLM, tmp_path, device)
    model = from_pretrained(CausalLM, tmp_path, device, budget=budget)
    assert_same_small_model(model, CausalLM.from_pretrained(tmp_path, device_map=device))


def test_a_pickle_that_transformers_reads_keeps_to_the_budget(llama, tmp_path, device):
    expected = CausalLM.from_pretrained(llama)
    expected.config.save_pretrained(tmp_path)
    torch.save(expected.state_dict() | {"step": 7}, tmp_path / "pytorch_model.bin")
    budget = expected.get_memory_footprint() // 2
    model = from_pretrained(CausalLM, tmp_path, device, budget=budget)
    assert_same(outputs_of(model), outputs_of(expected.to(device)))
    assert ours.weights_of(model).usage().peak_bytes <= budget


def test_weights_that_pytorch_rounds_twice_are_offloaded_from_the_host(tmp_path, device):
    ARCHITECTURES["llama"]()[0].double().save_pretrained(tmp_path)
    budget = least_budget(CausalLM, tmp_path, device, dtype=torch.bfloat16)
    model = from_pretrained(CausalLM, tmp_path, device, "bf16", budget=budget)
    expected = CausalLM.from_pretrained(tmp_path, device_map=device, dtype=torch.bfloat16)
    assert_same_small_model(model, expected)


def test_a_budget_needs_no_accelerate(llama, device, monkeypatch):
    expected = CausalLM.from_pretrained(llama, device_map=device)
    for module in "tonnage.transformers._pretrained", "transformers.integrations.accelerate":
        monkeypatch.setattr(f"{module}.is_accelerate_available", lambda: False)
    budget = least_budget(CausalLM, llama, device)
    assert_same_small_model(from_pretrained(CausalLM, llama, device, budget=budget), expected)


def test_what_a_budget_or_packed_weights_cant_be_combined_with_is_named(llama, quantised):
    def refusal(folder, **options):
        with pytest.raises(ValueError) as error:
            from_pretrained(CausalLM, folder, "cpu", **options)
        return str(error.value)

    assert "device_map" in refusal(llama, budget="1GiB", device_map="auto")
    assert "tp_plan" in refusal(llama, budget="1GiB", tp_plan="auto")
    assert 'give dequantize="on_use"' in refusal(quantised, budget="1GiB")
    assert "plenty" in refusal(llama, budget="plenty")
    assert "on_use" in refusal(llama, dequantize="later")
    fp8 = transformers.FineGrainedFP8Config()
    for small in {"budget": "1GiB"}, {"dequantize": "on_use"}:
        assert "quantization_config" in refusal(llama, quantization_config=fp8, **small)
    spread = {"model": "cpu", "lm_head": "meta"}
    assert "isn't on one GPU" in refusal(quantised, dequantize="on_use", device_map=spread)


def save_quantised(folder, scheme):
    """A model with a dense layer and one of experts. Gives the weights that are in the scheme."""
    example = schemes.make(scheme, (64, 128))
    is_stacked, count = example.expected.ndim == 3, min(len(example.expected), 3)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "moe_intermediate_size": 32}
    layers = {"num_hidden_layers": 2, "mlp_only_layers": [0], "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    config = transformers.Qwen3MoeConfig(num_experts=count, **sizes, **layers, **heads, **TOKENS)
    model = seeded(transformers.Qwen3MoeForCausalLM, config)
    model.save_pretrained(folder, save_original_format=not is_stacked)
    tensors, decoded = ours.load_file(folder), {}
    for name, plain in list(tensors.items()):
        if ".mlp." in name and "_proj" in name and (plain.ndim == 3) == is_stacked:
            shape = plain.shape[-2:][:: -1 if scheme == "mxfp4" else 1]
            weight = schemes.make(scheme, tuple(shape), seed=len(decoded))
            del tensors[name]
            module, _, leaf = name.rpartition(".")
            for part, x in weight.tensors.items():
                tensors[f"{module}.{part.replace(weight.leaf, leaf, 1)}"] = x
            decoded[name] = torch.from_numpy(weight.expected)
    plain = ours.load_file(folder) | decoded
    tn.save(folder, tensors)
    config = json.loads((folder / "config.json").read_text())
    config |= {"quantization_config": example.config} if example.config else {}
    (folder / "config.json").write_text(json.dumps(config))
    return type(model).from_pretrained(None, config=model.config, state_dict=plain)


FEW_SCHEMES = ["fp8-block", "mxfp4", "gptq", "nf4"]


@pytest.mark.parametrize("scheme", schemes.SCHEMES if RUNS_ALL else FEW_SCHEMES)
def test_a_packed_model_equals_the_decoded_one(tmp_path, device, scheme):
    expected = save_quantised(tmp_path, scheme).state_dict()
    for dtype in torch.float32, torch.bfloat16:
        decoded = from_pretrained(CausalLM, tmp_path, device, dtype, dequantize=True)
        assert_same(decoded.state_dict(), ours.to(expected, device, dtype))
        options = {"dtype": dtype, "dequantize": "on_use"}
        least = least_budget(CausalLM, tmp_path, device, **options)
        for small in {}, {"budget": least}, {"budget": least, "pin_share": 0}:
            packed = from_pretrained(CausalLM, tmp_path, device, **options, **small)
            assert_same_small_model(packed, decoded)
            assert not is_ordinary(packed.model.layers[1].mlp.experts.gate_up_proj)


def test_on_use_changes_nothing_in_an_ordinary_model(llama, device):
    model = from_pretrained(CausalLM, llama, device, dequantize="on_use")
    pretrained_support.assert_same_model(model, CausalLM.from_pretrained(llama, device_map=device))


def small_options(kind, folder, device):
    options = {"dequantize": True if kind == "offloaded" else "on_use"}
    if kind != "packed":
        options |= {"budget": 2 * least_budget(CausalLM, folder, device, **options), "pin_share": 0}
    return options


each_kind = pytest.mark.parametrize("kind", ["packed", "offloaded", "both"])


@each_kind
def test_saving_raises_before_it_touches_the_folder(quantised, tmp_path, device, kind):
    model = from_pretrained(CausalLM, quantised, device, **small_options(kind, quantised, device))
    with pytest.raises(RuntimeError, match="is packed or offloaded; load it with dequantize=True"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())
    decoded = from_pretrained(CausalLM, quantised, device, dequantize=True)
    model.save_pretrained(tmp_path, state_dict={n: x.clone() for n, x in model.named_parameters()})
    assert_same_small_model(CausalLM.from_pretrained(tmp_path, device_map=device), decoded)


@each_kind
def test_the_model_may_be_on_a_server(quantised, server, tmp_path, device, kind):
    shutil.copytree(quantised, tmp_path / "served/model")
    options = small_options(kind, quantised, device)
    model = from_pretrained(CausalLM, f"{server.url}/model", device, **options)
    assert_same_small_model(model, from_pretrained(CausalLM, quantised, device, dequantize=True))


def test_a_file_that_shrinks_under_a_model_is_named(llama, tmp_path, device):
    shutil.copytree(llama, tmp_path, dirs_exist_ok=True)
    budget = least_budget(CausalLM, tmp_path, device)
    model = from_pretrained(CausalLM, tmp_path, device, budget=budget, pin_share=0)
    os.truncate(tmp_path / "model.safetensors", 5000)
    with pytest.raises(ValueError, match=r"model\.safetensors: the file shrank"):
        outputs_of(model)


def with_lora(model, **options):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def trained(model):
    """The adapter's weights after two steps."""
    adapter = {name: x for name, x in model.train().named_parameters() if x.requires_grad}
    optimizer, batch = torch.optim.SGD(adapter.values(), 0.1), tokens(8).to(model.device)
    for _ in range(2):
        optimizer.zero_grad()
        model(batch, labels=batch).loss.backward()
        optimizer.step()
    assert all("lora" in name and x.grad.any() for name, x in adapter.items())
    return adapter


@each_kind
@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_trains_as_on_the_decoded_model(quantised, device, kind, checkpointing):
    adapters = []
    for options in small_options(kind, quantised, device), {"dequantize": True}:
        model = from_pretrained(CausalLM, quantised, device, **options)
        if checkpointing:
            model.gradient_checkpointing_enable()
        adapters.append(trained(with_lora(model)))
    torch.testing.assert_close(*adapters)


@each_kind
def test_an_adapters_folder_loads_onto_its_base(quantised, tmp_path, device, kind):
    expected = with_lora(from_pretrained(CausalLM, quantised, device, dequantize=True)).eval()
    expected.save_pretrained(tmp_path)
    model = from_pretrained(CausalLM, tmp_path, device, **small_options(kind, quantised, device))
    assert_same(outputs_of(model), outputs_of(expected))
    assert not is_ordinary(model.model.layers[0].mlp.up_proj.base_layer.weight)
    model.save_pretrained(tmp_path / "again")
    saved = [
        ours.load_file(x / "adapter_model.safetensors") for x in (tmp_path / "again", tmp_path)
    ]
    assert_same(*saved)


@each_kind
def test_a_new_head_trains_beside_lora(quantised, device, kind):
    gradients, batch = [], tokens(8).to(device)
    for options in small_options(kind, quantised, device), {"dequantize": True}:
        cls = transformers.AutoModelForSequenceClassification
        model = from_pretrained(cls, quantised, device, **options)
        torch.nn.init.eye_(model.score.weight)
        model = with_lora(model, task_type="SEQ_CLS")
        model(batch, labels=batch[:, 0] % 2).loss.backward()
        gradients.append({n: x.grad for n, x in model.named_parameters() if x.requires_grad})
    assert any("score" in name for name in gradients[0])
    torch.testing.assert_close(*gradients)


@pytest.mark.gpu
def test_the_load_never_puts_more_than_the_budget_on_the_gpu(tmp_path):
    sizes = SIZES | {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 8}
    config = transformers.MixtralConfig(
        num_local_experts=2, num_key_value_heads=1, **sizes, **TOKENS
    )
    transformers.MixtralForCausalLM(config).save_pretrained(tmp_path)
    torch.cuda.reset_peak_memory_stats()
    before, budget = torch.cuda.memory_allocated(), 64 << 20
    model = from_pretrained(CausalLM, tmp_path, "cuda", budget=budget)
    assert torch.cuda.max_memory_allocated() - before <= budget < model.get_memory_footprint() / 4
