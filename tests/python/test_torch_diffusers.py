"""tonnage.diffusers.from_pretrained, against diffusers' own loaders."""

import json
import re
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import schemes
import tiny_pipelines
import tonnage as tn
import torch_support
from test_gguf import gguf, write
from tiny_pipelines import diffusers, image, seeded
from torch_support import assert_same, ours, torch

from tonnage import _hooks  # isort: skip
from tonnage.diffusers import _private, from_pretrained  # isort: skip

device = torch_support.device
Pipeline, Flux = diffusers.DiffusionPipeline, diffusers.FluxTransformer2DModel
BF16, WEIGHTS = torch.bfloat16, "diffusion_pytorch_model.safetensors"
BUDGET = 300_000


@pytest.fixture(scope="module")
def flux(tmp_path_factory):
    """In shards, with a variant of other values."""
    folder = tmp_path_factory.mktemp("flux")
    for variant, dtype in ("fp16", torch.float16), (None, torch.float32):
        pipeline = tiny_pipelines.flux().to(dtype)
        pipeline.save_pretrained(folder, variant=variant, max_shard_size="400KB")
    return folder


@pytest.fixture(scope="module")
def stable_diffusion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stable_diffusion")
    tiny_pipelines.stable_diffusion().save_pretrained(folder)
    return folder


@pytest.fixture(params=["flux", "stable_diffusion"])
def folder(request):
    return request.getfixturevalue(request.param)


def models_of(pipeline):
    return {n: x for n, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}


def assert_same_model(actual, expected):
    assert (type(actual), actual.training) == (type(expected), expected.training)
    assert actual.config == expected.config
    states = [dict(x.named_parameters()) | dict(x.named_buffers()) for x in (actual, expected)]
    assert_same(*states)
    kinds = [[(type(x), x.requires_grad, x.stride()) for x in each.values()] for each in states]
    assert kinds[0] == kinds[1]


def assert_same_pipeline(actual, expected):
    assert (type(actual), actual.config) == (type(expected), expected.config)
    assert (actual.device, actual._execution_device) == (expected.device,) * 2
    assert models_of(actual).keys() == models_of(expected).keys()
    for name, model in models_of(actual).items():
        assert_same_model(model, models_of(expected)[name])


def packed_names(model):
    return {name for name, x in model.named_parameters() if repr(x).startswith("<packed")}


def test_diffusers_has_the_private_names():
    for steps in "MODEL_STEPS", "TRANSFORMERS_STEPS", "FILE_STEPS", "SINGLE_FILE_STEPS":
        assert not _hooks.unknown_steps(getattr(_private, steps))
    assert _private.StateDict({}, {"a": "b"}).metadata == {"a": "b"}


@pytest.mark.parametrize("dtype", [None, BF16])
def test_a_pipeline_is_diffusers_own(folder, device, dtype, monkeypatch):
    expected = Pipeline.from_pretrained(str(folder), dtype=dtype).to(device)
    monkeypatch.setattr("safetensors.safe_open", None)  # Tonnage reads all the weights.
    if dtype:
        monkeypatch.setattr("tonnage.torch._head_start.LEAST_BYTES", 0)
    actual = from_pretrained(Pipeline, folder, device, dtype)
    assert_same_pipeline(actual, expected)
    assert_same(image(actual), image(expected))


def test_a_variant_and_a_dtype_for_each_component(flux, device):
    cls, dtype = diffusers.AutoPipelineForText2Image, {"vae": torch.float32, "default": torch.half}
    expected = cls.from_pretrained(str(flux), variant="fp16", dtype=dtype).to(device)
    actual = from_pretrained(cls, flux, device, dtype | {"default": "fp16"}, variant="fp16")
    assert_same_pipeline(actual, expected)


def test_loads_in_two_threads_keep_their_own_dtypes(flux, monkeypatch):
    build, defaults, dtypes = Flux.from_config, [], [BF16, torch.half]

    def slow_build(*args, **kwargs):
        time.sleep(0.3)
        defaults.append(torch.get_default_dtype())
        return build(*args, **kwargs)

    monkeypatch.setattr(Flux, "from_config", slow_build)
    with ThreadPoolExecutor(2) as pool:
        models = pool.map(lambda x: from_pretrained(Flux, flux / "transformer", "cpu", x), dtypes)
    assert [x.dtype for x in models] == dtypes
    assert set(defaults) == set(dtypes)
    assert (torch.get_default_dtype(), torch.nn.Linear(1, 1).weight.is_meta) == (torch.float, False)


def test_the_callers_components_are_used_and_moved(flux, device):
    vae = tiny_pipelines.vae()
    pipeline = from_pretrained(diffusers.FluxPipeline, flux, device, vae=vae, text_encoder_2=None)
    assert (pipeline.vae, pipeline.text_encoder_2) == (vae, None)
    assert vae.device == torch.device(device)


@pytest.mark.parametrize("cls", [Flux, diffusers.AutoModel])
@pytest.mark.parametrize("options", [{}, {"variant": "fp16"}, {"low_cpu_mem_usage": False}])
def test_a_model_in_a_subfolder(flux, device, cls, options):
    options = options | {"subfolder": "transformer", "torch_dtype": BF16}
    expected = cls.from_pretrained(str(flux), **options).to(device)
    assert_same_model(from_pretrained(cls, flux, device, **options), expected)


def test_a_name_on_the_hub_is_found_in_the_cache(flux, tmp_path):
    repository, commit = tmp_path / "models--org--flux", "1" * 40
    shutil.copytree(flux, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    options = {"cache_dir": tmp_path, "local_files_only": True}
    expected = Pipeline.from_pretrained("org/flux", **options)
    assert_same_pipeline(from_pretrained(Pipeline, "org/flux", "cpu", **options), expected)
    model = from_pretrained(Flux, "org/flux", "cpu", subfolder="transformer", **options)
    assert_same(model.state_dict(), expected.transformer.state_dict())
    ours.save_model(model, file := tmp_path / "flux.safetensors")
    pipeline = from_pretrained(Pipeline, "org/flux", "cpu", transformer=file, **options)
    assert_same(pipeline.transformer.state_dict(), model.state_dict())


@pytest.mark.parametrize("budget", [None, BUDGET])
def test_some_modules_stay_in_float32(tmp_path, device, budget, monkeypatch):
    cls, sizes = diffusers.WanTransformer3DModel, {"text_dim": 32, "ffn_dim": 32, "freq_dim": 32}
    model = seeded(cls, num_attention_heads=2, attention_head_dim=12, num_layers=12, **sizes)
    model.save_pretrained(tmp_path)
    monkeypatch.setattr("tonnage.torch._head_start.LEAST_BYTES", 0)
    expected = cls.from_pretrained(tmp_path, dtype=BF16).to(device).state_dict()
    assert {x.dtype for x in expected.values()} == {BF16, torch.float32}
    actual = from_pretrained(cls, tmp_path, device, BF16, budget=budget).state_dict()
    assert_same({name: x.clone() for name, x in actual.items()}, dict(expected))


def test_a_pickle_with_deprecated_attention_names(tmp_path, device):
    vae, old = tiny_pipelines.vae(), {"to_q": "query", "to_k": "key", "to_out.0": "proj_attn"}
    vae.save_config(tmp_path)
    state = {re.sub("|".join(old), lambda x: old[x[0]], n): x for n, x in vae.state_dict().items()}
    assert state.keys() != vae.state_dict().keys()
    torch.save(state, tmp_path / "diffusion_pytorch_model.bin")
    model, report = from_pretrained(type(vae), tmp_path, device, output_loading_info=True)
    assert not any(report.values())
    assert_same(model.state_dict(), vae.to(device).state_dict())


@pytest.mark.parametrize("pin_share", [0, 0.5])
def test_all_the_models_share_one_budget(folder, device, pin_share):
    expected = Pipeline.from_pretrained(folder, dtype=BF16).to(device)
    vae = diffusers.AutoencoderKL.from_pretrained(folder / "vae", dtype=BF16)
    options = {"budget": BUDGET, "pin_share": pin_share} | ({"vae": vae} if pin_share else {})
    actual = from_pretrained(Pipeline, folder, device, BF16, **options)
    assert (actual.device, actual._execution_device) == (expected.device,) * 2
    assert_same([image(actual), image(actual.to(device))], [image(expected)] * 2)
    handle = ours.weights_of(actual)
    assert all(ours.weights_of(x) is handle for x in models_of(actual).values())
    assert handle.usage().peak_bytes <= BUDGET < handle.usage().fetched_bytes / 4


def as_gguf(path, weights):
    """Writes the matrices in Q8_0, and gives the values that the package gguf decodes."""
    kinds = gguf.GGMLQuantizationType
    stored = {}
    for name, x in weights.items():
        kind = kinds.Q8_0 if x.ndim == 2 and x.shape[1] % 32 == 0 else kinds.F32
        stored[name] = gguf.quantize(x, kind), kind
    write(path, stored)
    return {name: torch.tensor(gguf.dequantize(*x)) for name, x in stored.items()}


def as_comfy(path, weights, scheme):
    """Writes random codes for the matrices, and gives the values that the scheme's rule does."""
    stored, values = dict(weights), dict(weights)
    for seed, (name, x) in enumerate(weights.items()):
        if x.ndim == 2:
            made = schemes.make(scheme, x.shape, seed)
            leaves, values[name] = made.tensors, made.expected
            if scheme == "fp8-tensor":
                leaves = {"weight": leaves["weight"], "scale_weight": leaves["weight_scale"]}
                stored["model.diffusion_model.scaled_fp8"] = np.zeros(0, "float8_e4m3fn")
            stored |= {name.removesuffix("weight") + leaf: y for leaf, y in leaves.items()}
    tn.save(path, stored)
    return {name: torch.tensor(x) for name, x in values.items()}


@pytest.mark.parametrize("scheme", ["gguf", "fp8-tensor", "nvfp4-comfy"])
def test_a_single_file_with_the_original_names(tmp_path, device, scheme):
    cls, original = diffusers.SD3Transformer2DModel, tiny_pipelines.sd3_original_weights()
    tiny_pipelines.sd3_transformer().save_config(tmp_path)
    weights = {f"model.diffusion_model.{name}": x for name, x in original.items()}
    path = tmp_path / ("sd3.gguf" if scheme == "gguf" else "sd3.safetensors")
    values = as_gguf(path, weights) if scheme == "gguf" else as_comfy(path, weights, scheme)
    expected = cls.from_single_file(values, config=str(tmp_path), dtype=BF16).to(device)

    def load(**options):
        return from_pretrained(cls, path, device, BF16, config=tmp_path, **options)

    assert_same_model(load(dequantize=True), expected)
    packed = load(dequantize="on_use")
    assert packed_names(packed) == {n for n, x in expected.named_parameters() if x.ndim == 2}
    assert_same({n: x.clone() for n, x in packed.state_dict().items()}, dict(expected.state_dict()))
    with pytest.raises(ValueError, match='give dequantize="on_use"'):
        load()


@pytest.fixture(scope="module")
def flux_gguf(flux, tmp_path_factory):
    """The transformer's file, and its decoded values."""
    path = tmp_path_factory.mktemp("gguf") / "flux.gguf"
    state = Flux.from_pretrained(flux / "transformer").state_dict()
    return path, as_gguf(path, {name: x.numpy() for name, x in state.items()})


@pytest.fixture(scope="module")
def lora(flux):
    """For the transformer and for a text encoder."""
    pytest.importorskip("peft")
    generator, state = torch.Generator().manual_seed(1), {}
    for component, model in models_of(Pipeline.from_pretrained(flux)).items():
        for name, x in model.named_modules():
            if component != "vae" and name.endswith(("to_q", "proj_mlp", "q_proj")):
                for half, shape in ("A", (4, x.in_features)), ("B", (x.out_features, 4)):
                    values = torch.randn(shape, generator=generator) / 3
                    state[f"{component}.{name}.lora_{half}.weight"] = values
    return state


@pytest.mark.parametrize("budget", [None, BUDGET])
@pytest.mark.parametrize("dequantize", [True, "on_use"])
def test_a_gguf_transformer_takes_a_lora(flux, flux_gguf, lora, device, dequantize, budget):
    path, values = flux_gguf
    expected = Pipeline.from_pretrained(flux, dtype=BF16).to(device)
    expected.transformer.load_state_dict(values)
    options = {"dequantize": dequantize, "budget": budget, "transformer": path}
    actual = from_pretrained(Pipeline, flux, device, BF16, **options)
    assert bool(packed_names(actual.transformer)) == (dequantize == "on_use")
    assert_same(image(actual), plain := image(expected))
    for each in actual, expected:
        each.load_lora_weights(dict(lora))
    assert_same(image(actual), adapted := image(expected))
    assert not torch.equal(adapted, plain)
    actual.unload_lora_weights()
    assert_same(image(actual), plain)
    if budget or dequantize == "on_use":
        whole = sum(x.nbytes for x in expected.transformer.parameters())
        assert 0 < ours.weights_of(actual.transformer).usage().peak_bytes <= (budget or 0.7 * whole)


def test_diffusers_own_quantiser_reads_the_file_itself(flux, flux_gguf, device):
    options = {"config": str(flux / "transformer"), "dtype": BF16}
    options["quantization_config"] = diffusers.GGUFQuantizationConfig(compute_dtype=BF16)
    expected = Flux.from_single_file(str(flux_gguf[0]), **options).to(device)
    actual = from_pretrained(Flux, flux_gguf[0], device, **options)
    assert actual.is_quantized
    for mine, theirs in zip(actual.parameters(), expected.parameters(), strict=True):
        assert type(mine) is type(theirs)
        assert torch.equal(mine, theirs)


def test_a_file_of_another_model_is_named(flux, stable_diffusion):
    with pytest.raises(ValueError, match=f"is .*vae/{WEIGHTS} a FluxTransformer2DModel"):
        from_pretrained(Pipeline, flux, "cpu", transformer=stable_diffusion / "vae" / WEIGHTS)


def test_checkpoints_that_share_a_budget_may_not_share_a_name(tmp_path):
    ours.save_model(torch.nn.Linear(2, 2), path := tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=r"'weight' is in .* and in "):
        ours.attach(torch.nn.Linear(2, 2, device="meta"), [tn.open(path), tn.open(path)], "cpu")


def quantise(path):
    """Makes a model's matrices NF4, as bitsandbytes stores them, and gives their values."""
    stored, values = {name: np.array(x) for name, x in tn.load(path).items()}, {}
    for name, x in list(stored.items()):
        if name.endswith(("to_q.weight", "q_proj.weight")):
            made = schemes.make("nf4", x.shape)
            stored |= {name.removesuffix("weight") + leaf: y for leaf, y in made.tensors.items()}
            values[name] = torch.tensor(made.expected)
    tn.save(path, stored, {"format": "pt"})
    config = path.with_name("config.json")
    declared = json.loads(config.read_text()) | {"quantization_config": made.config}
    config.write_text(json.dumps(declared))
    return values


@pytest.mark.parametrize("budget", [None, BUDGET, "1GiB"])
def test_the_quantised_models_of_a_folder_stay_packed(stable_diffusion, tmp_path, device, budget):
    folder = shutil.copytree(stable_diffusion, tmp_path / "nf4")
    expected = Pipeline.from_pretrained(folder, dtype=BF16).to(device)
    decoded = {
        name: quantise(folder / name / file)
        for name, file in (("unet", WEIGHTS), ("text_encoder", "model.safetensors"))
    }
    actual = from_pretrained(Pipeline, folder, device, BF16, dequantize="on_use", budget=budget)
    for name, values in decoded.items():
        assert not getattr(expected, name).load_state_dict(values, strict=False).unexpected_keys
        assert packed_names(getattr(actual, name)) == values.keys()
    assert_same(image(actual), image(expected))
    handles = {ours.weights_of(getattr(actual, name)) for name in decoded}
    assert ours.weights_of(actual).usage().peak_bytes == sum(x.usage().peak_bytes for x in handles)
    with pytest.raises(ValueError, match="can't be combined with diffusers' quantiser"):
        from_pretrained(diffusers.AutoModel, folder / "unet", device, budget=BUDGET)


def test_weights_that_would_be_wrong_are_refused(tmp_path):
    vae, name = tiny_pipelines.vae(), "encoder.mid_block.attentions.0.to_q.weight"
    vae.save_config(tmp_path)
    state = vae.state_dict()
    scaled = {name: state[name].to(torch.float8_e4m3fn), f"{name}_factor": torch.ones(1)}
    ours.save_file(state | scaled, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"holds float8_e4m3fn.*no place for '{name}_factor'"):
        from_pretrained(type(vae), tmp_path, "cpu")
    del state[name]
    ours.save_file(state, tmp_path / WEIGHTS)
    with pytest.raises(ValueError, match=f"lacks 1 weights of AutoencoderKL, such as '{name}'"):
        from_pretrained(type(vae), tmp_path, "cpu")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device_map": "balanced"}, ValueError, "drop device_map"),
        ({"dtype": "auto"}, ValueError, "dtype is a dtype"),
        ({"dtype": BF16, "torch_dtype": BF16}, ValueError, "not both"),
        ({"device": "meta"}, ValueError, "device is a GPU"),
        ({"dequantize": "yes"}, ValueError, "dequantize"),
        ({"dequantize": "on_use", "low_cpu_mem_usage": False}, ValueError, "stays packed"),
        ({"budget": 1000}, ValueError, "the least budget that works"),
        ({"budget": BUDGET, "quantization_config": {}}, ValueError, "quantization_config"),
        ({"transformer": "absent.gguf"}, FileNotFoundError, "absent.gguf"),
        ({"text_encoder_2": "t5.gguf"}, ValueError, "load the model first"),
        ({"name_or_path": "flux.gguf"}, TypeError, "transformer=FILE"),
        ({"name_or_path": "s3://bucket/flux/"}, ValueError, "a folder or a name on the hub"),
        ({"cls": "FluxPipeline"}, TypeError, "the class of a model or a pipeline"),
    ],
)
def test_a_bad_argument_is_named_and_diffusers_is_left_as_it_was(flux, options, error, message):
    before = dict(vars(diffusers.ModelMixin))
    with pytest.raises(error, match=message):
        from_pretrained(**{"cls": Pipeline, "name_or_path": flux, "device": "cpu"} | options)
    assert dict(vars(diffusers.ModelMixin)) == before
