"""What Tonnage writes to a model's folder, as transformers, diffusers and PEFT then load it."""

import json
import subprocess
import sys
import types
from functools import partial

import architectures
import pytest
import tonnage as tn

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
from tonnage.torch import load_file, load_model, save_file, save_model  # noqa: E402


def tiny(seed):
    torch.manual_seed(seed)
    config = transformers.GPT2Config(
        vocab_size=4, n_positions=8, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    )
    return transformers.GPT2LMHeadModel(config).eval()


def logits(model):
    return model(torch.tensor([[1, 2, 3]])).logits


def is_near(found, expected, share):
    return (found.float() - expected.float()).norm() <= share * expected.float().norm()


def reloaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    """With one, transformers would fetch a kernel to run fp8."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


@pytest.fixture
def folder(tmp_path):
    tiny(0).save_pretrained(tmp_path / "m", max_shard_size="10KB")
    return tmp_path / "m"


def test_convert_gives_a_folder_that_loads_as_it_is(folder):
    vocabulary = {"<|endoftext|>": 0, "a": 1, "b": 2, "ab": 3}
    (folder / "vocab.json").write_text(json.dumps(vocabulary))
    (folder / "merges.txt").write_text("#version: 0.2\na b\n")
    torch.save(tiny(1).state_dict(), folder / "pytorch_model.bin")
    out = folder.with_name("out")
    command = [sys.executable, "-m", "tonnage", "convert", folder, out, "--dtype", "bf16"]
    subprocess.run(command, check=True)
    model = reloaded(out, dtype="auto")
    assert model.dtype == torch.bfloat16
    assert torch.equal(logits(model), logits(tiny(0).bfloat16()))
    assert transformers.AutoTokenizer.from_pretrained(out)("aba").input_ids == [3, 1]
    assert not (out / "pytorch_model.bin").exists()


@pytest.mark.parametrize("variant", [None, "fp16"])
def test_shards_over_shards_have_transformers_own_names(folder, variant):
    tiny(0).save_pretrained(folder, max_shard_size="10KB", variant=variant)
    for seed in 1, 2:
        expected = folder.with_name(str(seed))
        tiny(seed).save_pretrained(expected, max_shard_size="10KB", variant=variant)
        arrays = tn.load(expected)
        files = tn.save(folder, arrays, {"format": "pt"}, shard_bytes=10_000, variant=variant)
        assert torch.equal(logits(reloaded(folder, variant=variant)), logits(tiny(seed)))
        stem, count = f"model.{variant}" if variant else "model", len(files) - 1
        assert files[0] == str(folder / f"{stem}-00001-of-{count:05}.safetensors")
    assert torch.equal(logits(reloaded(folder)), logits(tiny(0 if variant else 2)))


def tiny_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    return transformers.LlamaForCausalLM(config).bfloat16().eval()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
def test_a_quantised_folder_runs_and_decodes_to_an_ordinary_one(tmp_path, scheme):
    tiny_llama().save_pretrained(tmp_path / "m", max_shard_size="150KB")
    convert = [sys.executable, "-m", "tonnage", "convert"]
    subprocess.run([*convert, tmp_path / "m", tmp_path / "q", "--quantize", scheme], check=True)
    subprocess.run([*convert, tmp_path / "q", tmp_path / "d", "--dequantize"], check=True)
    expected = logits(tiny_llama())
    for name in "qd":
        model, report = reloaded(tmp_path / name, output_loading_info=True)
        assert not any(report.values())
        assert 0 < (logits(model) - expected).norm() < 0.1 * expected.norm()
    assert not hasattr(model.config, "quantization_config")
    assert tn.open(tmp_path / "d").tensors == tn.open(tmp_path / "m").tensors
    indexes = [(tmp_path / x / "model.safetensors.index.json").read_text() for x in "mqd"]
    source, quantised, decoded = (json.loads(x)["weight_map"] for x in indexes)
    assert source == decoded == {name: quantised[name] for name in source}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
def test_a_tied_head_under_another_name_is_not_taken_for_quantised(tmp_path, scheme):
    sizes = {"vocab_size": 32, "dim": 128, "hidden_dim": 128, "n_layers": 1, "n_heads": 2}
    original = transformers.DistilBertForMaskedLM(transformers.DistilBertConfig(**sizes)).eval()
    original.save_pretrained(tmp_path / "m")
    tn.open(tmp_path / "m").save(tmp_path / "q", quantize=scheme)
    model = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "q")
    assert (logits(model) - logits(original)).norm() < 0.1 * logits(original).norm()


def test_pytorch_weights_keep_their_config_and_codes_are_not_loaded_silently(tmp_path):
    model = tiny_llama()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="no longer describe the source's own weights"):
        tn.open(tmp_path).save(tmp_path, quantize="fp8-channel")
    tn.open(tmp_path).save(tmp_path / "q", quantize="fp8-channel")
    with pytest.warns(UserWarning, match="without its scales"):
        load_model(model, tmp_path / "q", strict=False)
    assert load_model(model, tmp_path / "q", dequantize=True) == (set(), [])


def test_a_kept_vision_tower_runs_though_transformers_renames_it(tmp_path):
    images = {"image_token_id": 200, "video_token_id": 201, "vision_start_token_id": 202}
    rotary = {"rope_parameters": {"mrope_section": [8, 12, 12]}}
    original = architectures.tiny("qwen2_5_vl", text_config=rotary, **images)
    original.save_pretrained(tmp_path / "m")
    tn.open(tmp_path / "m").save(tmp_path / "q", quantize="fp8-channel", keep="visual*")
    model, report = type(original).from_pretrained(tmp_path / "q", output_loading_info=True)
    assert not any(report.values())
    inputs = {
        "input_ids": torch.tensor([[30, 202, 200, 31]]),
        "pixel_values": torch.linspace(-1, 1, 4 * 1176).reshape(4, -1).bfloat16(),
        "image_grid_thw": torch.tensor([[1, 2, 2]]),
    }
    assert is_near(model(**inputs).logits, original(**inputs).logits, 0.15)


def test_a_routers_float32_bias_stays_in_every_save_to_16_bits(tmp_path):
    bias, name = 4 + torch.arange(256) / 4096, "layers.0.mlp.gate.e_score_correction_bias"
    state = {name: bias, "layers.0.mlp.up_proj.weight": torch.ones(128, 128).bfloat16()}
    tn.save(f"{tmp_path}/m/", state)
    tn.save(f"{tmp_path}/q/", state, quantize="fp8-block")
    out = tmp_path / "out.safetensors"
    for save in (
        lambda **options: tn.save(out, state, **options),
        partial(save_file, state, out),
        partial(save_model, types.SimpleNamespace(state_dict=lambda: state), out),
        lambda **options: tn.save_async(out, state, **options).result(),
        partial(tn.open(tmp_path / "m").save, out),
        partial(tn.open(tmp_path / "m", only=name).save, out),
        partial(tn.open(tmp_path / "q", dequantize=True).save, out),
    ):
        with pytest.warns(UserWarning, match="e_score_correction_bias. stays float32:"):
            save(dtype="fp16")
        saved = load_file(out)
        assert torch.equal(saved.pop(name), bias)
        assert all(x.dtype == torch.float16 for x in saved.values())
        save(dtype="fp16", force=True)
        assert load_file(out)[name].dtype == torch.float16


@pytest.mark.filterwarnings("ignore")
def test_a_diffusers_model_loads_or_is_refused(tmp_path):
    cls = pytest.importorskip("diffusers").DiTTransformer2DModel
    torch.manual_seed(0)
    original = cls(2, 64, num_layers=1, sample_size=4, num_embeds_ada_norm=4).eval()
    original.save_pretrained(tmp_path / "m", max_shard_size="500KB")
    checkpoint = tn.open(tmp_path / "m")
    choices = {}, {"dtype": "bf16", "shard_bytes": 100_000}, {"dtype": "fp16", "variant": "fp16"}
    for at, options in enumerate(choices):
        checkpoint.save(tmp_path / str(at), **options)
        variant = options.get("variant")
        model, report = cls.from_pretrained(
            tmp_path / str(at), variant=variant, output_loading_info=True
        )
        assert not any(report.values())
        assert all(
            is_near(model.state_dict()[k], x, 0.01) for k, x in original.state_dict().items()
        )
    for scheme in "fp8-block", "fp8-channel":
        with pytest.raises(ValueError, match="diffusers couldn't load"):
            checkpoint.save(tmp_path / "q", quantize=scheme)
    assert not (tmp_path / "q").exists()
    checkpoint.save(tmp_path / "q.safetensors", quantize="fp8-channel")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("as_safetensors", [True, False])
def test_an_adapter_loads_or_is_refused(tmp_path, as_safetensors):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(
        r=4, target_modules=["q_proj"], modules_to_save=["o_proj"], init_lora_weights=False
    )
    original = peft.get_peft_model(tiny_llama(), config)
    original.save_pretrained(tmp_path / "m", safe_serialization=as_safetensors)
    checkpoint = tn.open(tmp_path / "m")
    checkpoint.save(tmp_path / "half", dtype="fp16", force=True)
    model = peft.PeftModel.from_pretrained(tiny_llama(), tmp_path / "half")
    assert is_near(logits(model), logits(original), 0.02)
    assert not is_near(logits(model), logits(tiny_llama()), 0.02)
    for options in {"shard_bytes": 2000}, {"variant": "fp16"}, {"quantize": "fp8-channel"}:
        with pytest.raises(ValueError, match=r"PEFT (loads|couldn't)"):
            checkpoint.save(tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_a_config_that_names_its_weights_file_stays_true(tmp_path):
    folder = tmp_path / "m"
    tiny_llama().save_pretrained(folder)
    (folder / "model.safetensors").rename(folder / "own.safetensors")
    config = json.loads((folder / "config.json").read_text())
    config["transformers_weights"] = "own.safetensors"
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="only from a single file"):
        tn.open(folder).save(folder, shard_bytes=100_000)
    for out in tmp_path / "out", folder:
        tn.open(folder).save(out, dtype="fp32")
        assert is_near(logits(reloaded(out)), logits(tiny_llama()), 0.02)


@pytest.mark.parametrize("states_dtype", [True, False])
def test_a_folder_in_plain_fp8_loads(tmp_path, states_dtype):
    tiny_llama().save_pretrained(tmp_path / "m")
    config = json.loads((tmp_path / "m/config.json").read_text())
    if not states_dtype:
        del config["dtype"]
    (tmp_path / "m/config.json").write_text(json.dumps(config))
    tn.open(tmp_path / "m").save(tmp_path / "q", dtype="float8_e4m3fn")
    assert is_near(logits(reloaded(tmp_path / "q")), logits(tiny_llama()), 0.15)


def test_a_config_that_links_out_of_the_folder_stops_the_conversion(folder):
    (folder / "config.json").rename(folder.with_name("private.json"))
    (folder / "config.json").symlink_to("../private.json")
    with pytest.raises(ValueError, match=r"config\.json is a link.*wouldn't load"):
        tn.open(folder).save(folder.with_name("out"), dtype="fp16")
    assert not folder.with_name("out").exists()


def test_an_open_clip_folder_keeps_the_names_that_open_clip_looks_for(tmp_path):
    (tmp_path / "m").mkdir()
    (tmp_path / "m/open_clip_config.json").write_text("{}")
    torch.save({"proj": torch.ones(2, 2)}, tmp_path / "m/open_clip_pytorch_model.bin")
    tn.open(tmp_path / "m").save(tmp_path / "out", dtype="fp16")
    names = {x.name for x in (tmp_path / "out").iterdir()}
    assert names == {"open_clip_config.json", "open_clip_model.safetensors"}
