"""A converted model loads in transformers with every weight, or its conversion is refused.

A sample of the architectures runs by default, and all with TONNAGE_TEST_ALL.
"""

import json
import re
import shutil

import pytest
import tonnage as tn
from architectures import CLASSES, hollow, tiny
from support import RUNS_ALL

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
match = pytest.importorskip("compressed_tensors.utils.match")
from transformers import core_model_loading as loading  # noqa: E402
from transformers.conversion_mapping import get_model_conversion_mapping  # noqa: E402
from transformers.integrations import finegrained_fp8  # noqa: E402
from transformers.quantizers.quantizer_finegrained_fp8 import (  # noqa: E402
    FineGrainedFP8HfQuantizer,
)
from transformers.quantizers.quantizers_utils import should_convert_module  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")

SCHEMES = "fp8-block", "fp8-channel"
ROTARY = {"rope_parameters": {"rope_type": "default", "mrope_section": [8, 12, 12]}}
QWEN_VL = {"text_config": ROTARY, "vision_config": {"deepstack_visual_indexes": [0]}}
LATENT = {"qk_rope_head_dim": 64, "qk_nope_head_dim": 64, "q_lora_rank": 128}
LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}

DENSE = """llama mistral qwen2 qwen3 gemma gemma2 gemma3_text phi phi3 olmo2 cohere granite
    starcoder2 gpt_neox gpt_bigcode gpt2 opt falcon bert distilbert deberta-v2 modernbert nomic_bert
    gte jina_embeddings_v3 t5 longt5 bart whisper vit dinov2 segformer ibert"""
EXPERTS = """mixtral phimoe qwen2_moe qwen3_moe olmoe glm4_moe gpt_oss granitemoe llama4_text
    ernie4_5_moe minimax_m2 jetmoe switch_transformers"""
VISION_LANGUAGE = "llava llava_next paligemma gemma3 mistral3 idefics3 internvl"
# Each model type, and what its config needs besides smaller sizes.
RUNNABLE = {
    **{name: {} for name in f"{DENSE} {EXPERTS} {VISION_LANGUAGE}".split()},
    "bloom": {"hidden_size": 128},
    "mamba": {"time_step_rank": 128},
    "deepseek_v2": LATENT | {"num_experts_per_tok": 4},
    "deepseek_v3": LATENT,
    "qwen3_next": LINEAR_ATTENTION,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "qwen2_vl": {"text_config": ROTARY},
    "qwen2_5_vl": {"text_config": ROTARY},
    "qwen3_vl": QWEN_VL,
    "qwen3_vl_moe": QWEN_VL,
    "swin": {"depths": [1, 1], "num_heads": [2, 2], "embed_dim": 128, "hidden_size": 256},
}
REFUSED = {
    "fp8-block": "dinov2 falcon gpt2 gpt_bigcode gte ibert jina_embeddings_v3 nomic_bert",
    "fp8-channel": "dinov2 gpt2 gpt_bigcode ibert llama4_text",
}


def sample(everything, few):
    return [name for name in (everything if RUNS_ALL else few.split()) if name in CLASSES]


def output_of(model):
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(20, 256, (2, 8), generator=generator)
    shapes = {"pixel_values": (1, 3, 224, 224), "input_features": (1, 80, 3000)}
    name = model.main_input_name
    inputs = {name: tokens}
    if name in shapes:
        inputs = {name: torch.randn(shapes[name], generator=generator).to(model.dtype)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens[: len(inputs[name])]
    with torch.no_grad():
        return model(**inputs)[0].float()


def load_whole(cls, folder, **options):
    model, report = cls.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_close(found, expected, share, what):
    assert (found.float() - expected.float()).norm() <= share * expected.float().norm(), what


def assert_loads_like(original, expected, folder, share):
    """The weights are checked too, as one input doesn't reach all of them."""
    model = load_whole(type(original), folder)
    assert_close(output_of(model), expected, 6 * share, "the output")
    state = model.state_dict()
    for name, weight in original.state_dict().items():
        assert_close(state[name], weight, share, name)


def fp8_linear(x, codes, scales, block_size, bias=None, *_, **__):
    """Stands in for transformers' GPU kernel."""
    weight = codes.float() * torch.kron(scales.float(), torch.ones(tuple(block_size)))
    return torch.nn.functional.linear(x, weight.to(x.dtype), bias)


def choose_route(monkeypatch, *, decodes):
    """transformers decodes blocks as it loads, unless a recent GPU can multiply by the codes."""

    def validate(quantizer, *_, **__):
        quantizer.quantization_config.dequantize = decodes

    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", validate)
    monkeypatch.setattr(finegrained_fp8, "fp8_linear", fp8_linear)


def towers_of(names):
    """The starts of the names, up to the numbers of their layers."""
    return sorted({x[1] for name in names if (x := re.match(r"(.*?\.|)\d+\..*\.weight$", name))})


@pytest.fixture(scope="module", params=sample(RUNNABLE, "mamba phimoe qwen2_5_vl t5"))
def source(request, tmp_path_factory):
    """A model's type, its folder, the model, and its output."""
    folder = tmp_path_factory.mktemp(request.param)
    model = tiny(request.param, **RUNNABLE[request.param])
    model.save_pretrained(folder)
    model = load_whole(type(model), folder)
    yield request.param, folder, model, output_of(model)
    shutil.rmtree(folder)


def test_another_dtype_in_shards_loads(source, tmp_path):
    _, folder, model, expected = source
    assert len(tn.open(folder).save(tmp_path, dtype="fp16", shard_bytes=100_000)) > 2
    assert_loads_like(model, expected, tmp_path, 0.015)


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_model_loads_or_is_refused(source, scheme, tmp_path, monkeypatch):
    model_type, folder, model, expected = source
    checkpoint = tn.open(folder)
    if model_type in REFUSED[scheme].split():
        with pytest.raises(ValueError, match=r"can't load the architecture|nothing to quantise"):
            checkpoint.save(tmp_path / "out", quantize=scheme)
        assert not (tmp_path / "out").exists()
        return
    towers = [x for x in towers_of(checkpoint.tensors) if "vis" in x]
    for keep in [[], [f"{x}*" for x in towers]] if towers else [[]]:
        checkpoint.save(tmp_path, quantize=scheme, keep=keep)
        choose_route(monkeypatch, decodes=True)
        assert_loads_like(model, expected, tmp_path, 0.04)
        if scheme == "fp8-block":
            choose_route(monkeypatch, decodes=False)
            in_fp8 = load_whole(type(model), tmp_path, experts_implementation="eager")
            assert_close(output_of(in_fp8), expected, 0.24, "the output from codes")


def first_ten(named):
    """Without the later layers and experts, which only take time."""
    return {name: x for name, x in named.items() if not re.search(r"\.\d\d", name)}


def shapes_of(module):
    return {(name, x.shape) for name, x in module.named_parameters()}


class Reader:
    """Follows transformers from a file's names to a model's modules, with no weights."""

    def __init__(self, model):
        self.model = model
        state = model.state_dict()
        untied = {name: x for name, x in state.items() if name not in model.all_tied_weights_keys}
        self.stored = first_ten(loading.revert_weight_conversion(model, first_ten(untied)))
        steps = get_model_conversion_mapping(model)
        renamings = [x for x in steps if isinstance(x, loading.WeightRenaming)]
        converters = [x for x in steps if isinstance(x, loading.WeightConverter)]
        # By blocks, such a name is taken for a weight's scales, unless the model has it as it is.
        self.false_scales = {x for x in self.stored if x.endswith(".scale") and x not in state}
        self.splits = [
            x.target_patterns[0].removesuffix(".weight")
            for x in converters
            if len(x.target_patterns) > 1 and x.source_patterns[0].endswith(".weight")
        ]
        self.modules = {}  # Those that each stored matrix goes to.
        for name in (name for name, x in self.stored.items() if x.ndim >= 2):
            key, pattern = loading.rename_source_key(
                name, renamings, converters, model.base_model_prefix, state
            )
            parts = next((x.target_patterns for x in converters if pattern in x.source_patterns), 0)
            keys = [key.replace(parts[0], x) for x in parts] if parts else [key]
            if key not in state and name not in state:
                pytest.skip(f"transformers doesn't find {name}, which it saves")
            self.modules[name] = {x.rpartition(".")[0] for x in (keys if key in state else [name])}

    def write(self, folder, side):
        self.model.config.save_pretrained(folder)
        square = torch.ones(side, side, dtype=torch.bfloat16)
        shapes = {
            name: square.shape if x.ndim == 2 else [1] * x.ndim for name, x in self.stored.items()
        }
        arrays = {name: square if len(x) == 2 else torch.ones(x) for name, x in shapes.items()}
        tn.save(folder, arrays)

    def modules_that_take_scales(self, config):
        modules = first_ten(dict(self.model.named_modules()))
        if config["quant_method"] == "compressed-tensors":
            return {x for x in modules if match.is_match(x, modules[x], "Linear", config["ignore"])}
        quantizer = FineGrainedFP8HfQuantizer(transformers.FineGrainedFP8Config(**config))
        quantizer._normalize_modules_to_not_convert(self.model)
        spared = quantizer.get_modules_to_not_convert(
            self.model,
            quantizer.quantization_config.modules_to_not_convert,
            self.model._keep_in_fp32_modules,
        )
        return {
            name
            for name, x in modules.items()
            if name.endswith(".experts")
            or type(x) is torch.nn.Linear
            or "GroupedLin" in type(x).__name__
            if should_convert_module(name, spared)
        }

    def misbuilt_experts(self, modules):
        """Those whose weights get other shapes, when transformers builds them anew for blocks."""
        config = transformers.FineGrainedFP8Config()
        for name in (x for x in modules if x.endswith(".experts")):
            experts = self.model.get_submodule(name)
            parent = torch.nn.ModuleDict({"mlp": torch.nn.ModuleDict({"experts": experts})})
            parent.config = self.model.config
            built = finegrained_fp8.replace_with_fp8_linear(parent, None, config).mlp.experts
            if not shapes_of(experts) <= shapes_of(built):
                yield name

    def misread_modules(self, folder):
        """Those that lack their scales, and those that would take codes for numbers."""
        config = json.loads((folder / "config.json").read_text())["quantization_config"]
        expected = self.modules_that_take_scales(config)
        tensors = tn.open(folder).tensors
        quantised, plain = set(), set()
        for name, modules in self.modules.items():
            (quantised if tensors[name].dtype.startswith("float8") else plain).update(modules)
        wide = [
            *(self.model._keep_in_fp32_modules or []),
            *(self.model._keep_in_fp32_modules_strict or []),
        ]
        plain |= {x for x in quantised if any(re.search(name, f"{x}.weight") for name in wide)}
        # It can split a matrix together with its scales, but not while it decodes.
        unsplit = set(self.splits)
        if config["quant_method"] == "compressed-tensors":  # It decodes experts as it stacks them.
            expected |= {x for x in quantised if x.endswith(".experts")}
            unsplit = {x for x in unsplit if not any(re.search(x, name) for name in quantised)}
        else:
            expected |= self.false_scales
            expected -= set(self.misbuilt_experts(expected & quantised))
        return (expected ^ quantised) | (quantised & plain) | unsplit


@pytest.mark.parametrize("model_type", sample(CLASSES, "canine granitemoe llava pi0 vit zamba2"))
def test_the_config_declares_exactly_the_quantised_modules(model_type, tmp_path, record_property):
    reader = Reader(hollow(model_type))
    towers = towers_of(reader.modules)
    first_layers = [x for x in reader.modules if re.search(r"(^|\.)0\..*\.weight$", x)]
    keeps = [[], *([f"{x}*"] for x in towers[:4])]
    keeps += [[f"{x}0.*"] for x in towers_of(first_layers)[-1:]]
    keeps += [[x] for x in first_layers[1 :: max(1, len(first_layers) // 3)]]
    misread = []
    for scheme, side in zip(SCHEMES, (128, 2), strict=True):
        reader.write(tmp_path / "in", side)
        for keep in keeps:
            try:
                tn.open(tmp_path / "in").save(tmp_path / "out", quantize=scheme, keep=keep)
            except ValueError as error:
                assert re.search("transformers (can't|renames)|nothing to|already", str(error))
                if not keep:
                    record_property(f"refused {scheme}", str(error))
            else:
                if modules := reader.misread_modules(tmp_path / "out"):
                    misread.append((scheme, keep, sorted(modules)[:3]))
    shutil.rmtree(tmp_path)
    assert not misread
