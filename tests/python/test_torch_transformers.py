"""tonnage.transformers.from_pretrained, against transformers' own."""

import functools
import gc
import json
import pathlib
import threading

import pretrained_support
import pytest
import tonnage as tn
import torch_support
from pretrained_support import CausalLM, assert_same_model, compare, from_pretrained
from tiny_models import ARCHITECTURES, LAYERS, SIZES, TOKENS, seeded, tokens, transformers
from torch_support import assert_same, ours, torch

device, reads = torch_support.device, pretrained_support.reads
AUTO_CLASSES = {
    "gpt2": CausalLM,
    "bert": transformers.AutoModelForMaskedLM,
    "t5": transformers.AutoModelForSeq2SeqLM,
    "whisper": transformers.AutoModelForSpeechSeq2Seq,
    "vit": transformers.AutoModelForImageClassification,
    "llama": CausalLM,
}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Gives the folder of an architecture, which a test must not change."""

    @functools.cache
    def folder_of(name):
        model, _ = ARCHITECTURES[name]()
        if model.can_generate():
            model.generation_config.max_length = 11
        model.save_pretrained(folder := tmp_path_factory.mktemp(name))
        return folder

    return folder_of


@pytest.fixture(params=[False, True], ids=["small", "large"])
def either_size(request, monkeypatch):
    """A large model is read while transformers builds it."""
    if request.param:
        monkeypatch.setattr("tonnage.torch._head_start.LEAST_BYTES", 0)
    return request.param


def save_weights(folder, config, tensors):
    config.save_pretrained(folder)
    ours.save_file({name: x.clone() for name, x in tensors.items()}, folder / "model.safetensors")


@pytest.mark.parametrize("dtype", [None, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_gives_transformers_model_and_outputs_from_one_job(saved, reads, device, name, dtype):
    cls = AUTO_CLASSES[name]
    model, _ = compare(cls, saved(name), device, dtype=dtype)
    assert len(reads) == 1
    inputs = ours.to(ARCHITECTURES[name]()[1], device, dtype)
    expected = cls.from_pretrained(saved(name), device_map=device, dtype=dtype)
    assert_same(model(**inputs).logits, expected(**inputs).logits)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_a_large_model_is_read_before_it_is_built(saved, reads, device, name, monkeypatch):
    monkeypatch.setattr("tonnage.torch._head_start.LEAST_BYTES", 0)
    head_start = tn.torch._head_start.HeadStart
    under_way, take = [], head_start.take

    def spy(*arguments):
        under_way.append(len(reads))
        return take(*arguments)

    monkeypatch.setattr(head_start, "take", spy)
    compare(AUTO_CLASSES[name], saved(name), device, dtype=torch.bfloat16)
    assert set(under_way) == {1} and len(reads) == 1


def test_a_float32_module_never_passes_through_float16(saved, device, either_size):
    original, _ = ARCHITECTURES["t5"]()
    model = from_pretrained(type(original), saved("t5"), device, "fp16")
    name = "encoder.block.0.layer.1.DenseReluDense.wo.weight"
    assert model.shared.weight.dtype == torch.float16
    assert_same(model.get_parameter(name).cpu(), original.get_parameter(name))


@pytest.mark.parametrize("stored", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("dtype", [None, "auto", "float16"])
def test_without_a_dtype_in_the_config_the_weights_give_it(
    tmp_path, device, stored, dtype, either_size
):
    model, _ = ARCHITECTURES["llama"]()
    save_weights(tmp_path, model.config, model.to(stored).state_dict())
    loaded, _ = compare(CausalLM, tmp_path, device, dtype=dtype)
    assert loaded.dtype == (torch.float16 if dtype == "float16" else stored)


def test_an_overflow_becomes_infinite_as_in_transformers(tmp_path, device):
    model, _ = ARCHITECTURES["llama"]()
    save_weights(tmp_path, model.config, {n: 1e9 * x for n, x in model.state_dict().items()})
    loaded, _ = compare(CausalLM, tmp_path, device, dtype=torch.float16)
    assert loaded.model.norm.weight.isinf().all()


def test_renames_old_keys(tmp_path, reads, device):
    model, _ = ARCHITECTURES["bert"]()
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): x
        for name, x in model.state_dict().items()
    }
    save_weights(tmp_path, model.config, old)
    _, report = compare(type(model), tmp_path, device)
    assert not report["missing_keys"] and len(reads) == 1


def test_reports_keys_and_reads_only_those_that_the_model_takes(saved, reads, device):
    cls = transformers.AutoModelForSequenceClassification
    _, report = compare(cls, saved("bert"), device, num_labels=3)
    assert "classifier.weight" in report["missing_keys"]
    assert report["unexpected_keys"] and report["unexpected_keys"].isdisjoint(*reads)


def test_a_wrong_shape_is_an_error_unless_it_is_ignored(saved, reads, device, either_size):
    cls = AUTO_CLASSES["vit"]
    _, report = compare(cls, saved("vit"), device, num_labels=2, ignore_mismatched_sizes=True)
    assert len(report["mismatched_keys"]) == 2 and len(reads) == 1
    with pytest.raises(RuntimeError, match="ignore_mismatched_sizes"):
        from_pretrained(cls, saved("vit"), device, num_labels=2)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_reads_experts_into_their_stacks_in_the_one_job(
    tmp_path, reads, device, dtype, either_size
):
    config = transformers.MixtralConfig(
        num_local_experts=3, num_key_value_heads=1, **SIZES, **TOKENS
    )
    seeded(transformers.MixtralForCausalLM, config).save_pretrained(tmp_path)
    compare(CausalLM, tmp_path, device, dtype=dtype)
    assert len(reads) == 1 and len(reads[0]) < len(tn.open(tmp_path))


def test_a_conversion_that_computes_gets_the_values(saved, reads, device, either_size, monkeypatch):
    loading = transformers.core_model_loading

    class Negate(loading.ConversionOps):
        def convert(self, tensors, source_patterns, target_patterns, **_):
            return {target_patterns[0]: -tensors[source_patterns[0]][0]}

    folder = saved("llama")
    transformers.conversion_mapping.get_checkpoint_conversion_mapping("llama")
    rules = transformers.conversion_mapping._checkpoint_conversion_mapping_cache
    rule = loading.WeightConverter("up_proj.weight", "up_proj.weight", [Negate()])
    monkeypatch.setitem(rules, "llama", [rule])
    compare(CausalLM, folder, device)
    assert len(reads) == 1 + LAYERS


def test_the_garbage_collector_is_left_as_it_was(saved, either_size):
    folder = saved("llama")
    with pytest.raises(RuntimeError, match="mismatch"):
        from_pretrained(CausalLM, folder, "cpu", vocab_size=7)
    assert gc.isenabled()
    gc.disable()
    try:
        from_pretrained(CausalLM, folder, "cpu")
        assert not gc.isenabled()
    finally:
        gc.enable()


def test_a_module_that_copies_its_weight_gets_the_values(saved, device, monkeypatch, either_size):
    def set_copy(module, name, value):
        value = torch.nn.Parameter(value.clone()) if name == "weight" else value
        torch.nn.Module.__setattr__(module, name, value)
        if name == "weight":
            value._is_hf_initialized = True

    monkeypatch.setattr(torch.nn.Embedding, "__setattr__", set_copy)
    compare(CausalLM, saved("llama"), device)


def test_passes_other_arguments_on(saved, device):
    generation = transformers.GenerationConfig(max_length=5)
    options = {"attn_implementation": "eager", "generation_config": generation}
    model, _ = compare(CausalLM, saved("llama"), device, rms_norm_eps=0.5, **options)
    assert (model.config._attn_implementation, model.config.rms_norm_eps) == ("eager", 0.5)
    with pytest.raises(TypeError, match="no_such_option"):
        from_pretrained(CausalLM, saved("llama"), device, no_such_option=1)


def test_picks_the_files_that_transformers_picks(tmp_path, reads, device):
    model, _ = ARCHITECTURES["gpt2"]()
    folder = tmp_path / "inner"
    for variant in None, "other":
        model.transformer.wpe.weight.data += 1
        model.save_pretrained(tmp_path / "new", max_shard_size="40kB", variant=variant)
        folder.mkdir(exist_ok=True)
        for file in list((tmp_path / "new").iterdir()):
            file.replace(folder / file.name)
    model.transformer.wpe.weight.data += 1
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    for options in {}, {"variant": "other"}, {"use_safetensors": False}:
        compare(CausalLM, tmp_path, device, subfolder="inner", **options)
    assert len(reads) == 3


def test_leaves_a_pickle_with_other_values_to_transformers(tmp_path, reads, device):
    model, _ = ARCHITECTURES["llama"]()
    model.config.save_pretrained(tmp_path)
    torch.save(model.state_dict() | {"step": 7}, tmp_path / "pytorch_model.bin")
    _, report = compare(CausalLM, tmp_path, device, dtype=torch.float32)
    assert report["unexpected_keys"] == {"step"} and not reads


@pytest.mark.parametrize("by_file", [False, True])
@pytest.mark.parametrize("filename", ["weights.npz", "last.pt", "mine.safetensors"])
def test_opens_what_only_tonnage_does(tmp_path, device, filename, by_file):
    model, _ = ARCHITECTURES["llama"]()
    save_weights(tmp_path, model.config, state := model.half().state_dict())
    expected = CausalLM.from_pretrained(tmp_path, device_map=device)
    (tmp_path / "model.safetensors").unlink()
    if (path := tmp_path / filename).suffix == ".npz":
        pytest.importorskip("numpy").savez(path, **state)
    elif path.suffix == ".pt":
        torch.save(state, path)
    else:
        ours.save_file(state, path)
    assert_same_model(from_pretrained(CausalLM, path if by_file else tmp_path, device), expected)


@pytest.mark.parametrize("name", AUTO_CLASSES)
def test_another_file_in_a_folder_must_hold_the_whole_model(saved, tmp_path, name):
    cls, state = AUTO_CLASSES[name], ours.load_file(saved(name))  # Tied weights are there once.
    (expected := cls.from_pretrained(saved(name))).config.save_pretrained(tmp_path)
    ours.save_file(state, path := tmp_path / "other.safetensors")
    assert_same(from_pretrained(cls, tmp_path, "cpu").state_dict(), expected.state_dict())
    del state[max(state)]
    ours.save_file(state, path)
    with pytest.raises(OSError, match=r"no file named model\.safetensors.* lacks \d+ of"):
        from_pretrained(cls, tmp_path, "cpu")
    assert from_pretrained(cls, path, "cpu", output_loading_info=True)[1]["missing_keys"]


def test_another_file_in_a_folder_may_lack_a_new_head(saved, tmp_path):
    transformers.AutoConfig.from_pretrained(saved("llama")).save_pretrained(tmp_path)
    torch.save(ours.load_file(saved("llama")), tmp_path / "last.pt")
    cls = transformers.AutoModelForSequenceClassification
    _, report = from_pretrained(cls, tmp_path, "cpu", output_loading_info=True)
    assert report["missing_keys"] == {"score.weight"}


def test_a_new_head_needs_no_architectures_and_may_bring_a_pooler(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2, "vocab_size": 9}
    config = transformers.BertConfig(**sizes, num_hidden_layers=1, tie_word_embeddings=False)
    state, path = transformers.BertForMaskedLM(config).state_dict(), tmp_path / "last.pt"
    config.save_pretrained(tmp_path)
    torch.save(state, path)
    for cls in transformers.AutoModelForSequenceClassification, transformers.AutoModel:
        _, report = from_pretrained(cls, tmp_path, "cpu", output_loading_info=True)
        assert any("pooler" in name for name in report["missing_keys"])
    for part in "bert.encoder.layer.0.output", "cls.", "cls.predictions.transform.dense.bias":
        torch.save({name: x for name, x in state.items() if not name.startswith(part)}, path)
        with pytest.raises(OSError, match=r"lacks \d+ of"):
            from_pretrained(transformers.AutoModelForMaskedLM, tmp_path, "cpu")


def test_the_allowed_releases_are_the_tested_ones():
    releases = pytest.importorskip("tonnage.transformers._releases")
    (major, oldest), (_, newest) = releases.OLDEST, releases.NEWEST
    root = pathlib.Path(__file__).parents[2]
    allowed = f'"transformers>={major}.{oldest},<{major}.{newest + 1}"'
    assert allowed in (root / "pyproject.toml").read_text()
    assert allowed.strip('"') in (root / "tests/python/requirements.txt").read_text()
    assert f"{major}.{oldest} to {major}.{newest}" in (root / "docs/limits.md").read_text()
    for version in "4.57.1", f"{major}.{oldest - 1}.0":
        with pytest.raises(ImportError, match=f"not {version}; upgrade it"):
            releases.check_release(version)
    with pytest.warns(match="is tested with"):
        releases.check_release(f"{major}.{newest + 1}.0.dev0")


@pytest.fixture(scope="module")
def quantised(saved, tmp_path_factory):
    """A sharded fp8 Llama, and its weights as PyTorch decodes them to float32."""
    folder = tmp_path_factory.mktemp("quantised")
    tn.open(saved("llama")).save(folder, quantize="fp8-channel", shard_bytes=20_000)
    stored = ours.load_file(folder)
    weights = {name: x for name, x in stored.items() if not name.endswith("_scale")}
    assert len(weights) < len(stored)
    return folder, {name: x.float() * stored.get(f"{name}_scale", 1) for name, x in weights.items()}


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_dequantize_gives_an_ordinary_model(saved, quantised, reads, device, dtype):
    folder, weights = quantised
    expected = CausalLM.from_pretrained(saved("llama"), device_map=device, dtype=dtype)
    expected.load_state_dict(weights)
    assert_same_model(from_pretrained(CausalLM, folder, device, dtype, dequantize=True), expected)
    assert len(reads) == 1


def test_dequantize_rounds_once_whatever_the_configs_dtype(
    quantised, tmp_path, device, either_size
):
    folder, weights = quantised
    tn.open(folder).save(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    for dtype in torch.float32, torch.float16:
        model = from_pretrained(CausalLM, tmp_path, device, dtype, dequantize=True)
        assert_same(model.state_dict(), ours.to(weights, device, dtype))


def test_dequantize_changes_nothing_in_an_ordinary_model(saved, device):
    model = from_pretrained(CausalLM, saved("gpt2"), device, dequantize=True)
    assert_same_model(model, CausalLM.from_pretrained(saved("gpt2"), device_map=device))


def test_dequantize_refuses_a_scheme_that_the_files_dont_declare(saved, quantised, tmp_path):
    folder, _ = quantised
    plain = transformers.AutoConfig.from_pretrained(saved("llama"))
    stored = ours.load_file(folder)
    save_weights(tmp_path, plain, {n: x for n, x in stored.items() if "_scale" not in n})
    config = transformers.AutoConfig.from_pretrained(folder)
    with pytest.raises(ValueError, match=r"can't decode .* float8_e4m3fn"):
        from_pretrained(CausalLM, tmp_path, "cpu", config=config, dequantize=True)


def test_without_dequantize_transformers_loads_a_quantised_model(quantised, reads):
    pytest.importorskip("compressed_tensors")
    folder, _ = quantised
    model = from_pretrained(CausalLM, folder, "cpu")
    assert_same(model.state_dict(), CausalLM.from_pretrained(folder).state_dict())
    assert not reads


@pytest.mark.parametrize("filename", ["model.safetensors", "other.safetensors"])
def test_codes_never_pass_for_weights(saved, tmp_path, filename):
    tn.open(saved("llama")).save(tmp_path / filename, quantize="fp8-channel")
    transformers.AutoConfig.from_pretrained(saved("llama")).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"no place for .*weight_scale'; give dequantize=True"):
        from_pretrained(CausalLM, tmp_path, "cpu")
    model = from_pretrained(CausalLM, tmp_path, "cpu", dequantize=True)
    expected = CausalLM.from_pretrained(saved("llama")).state_dict()
    torch.testing.assert_close(model.state_dict(), expected, rtol=1 / 16, atol=1e-4)


def test_codes_never_pass_for_weights_that_transformers_reads(saved, tmp_path):
    pytest.importorskip("accelerate")
    tn.open(saved("llama")).save(tmp_path, quantize="fp8-channel", shard_bytes=20_000)
    transformers.AutoConfig.from_pretrained(saved("llama")).save_pretrained(tmp_path)
    places = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ValueError, match=r"no place for .*weight_scale'; give dequantize=True"):
        from_pretrained(CausalLM, tmp_path, device_map=places, offload_folder=tmp_path / "o")


def test_a_missing_quantisation_library_points_to_dequantize(quantised, monkeypatch):
    def refuse(*_, **__):
        raise ImportError("install compressed-tensors")

    monkeypatch.setattr("transformers.quantizers.auto.AutoHfQuantizer.from_config", refuse)
    with pytest.raises(ImportError, match=r".\nWith dequantize=True"):
        from_pretrained(CausalLM, quantised[0], "cpu")


@pytest.mark.parametrize("dequantize", [False, True])
def test_a_device_map_may_offload(saved, quantised, tmp_path, device, dequantize):
    folder = quantised[0] if dequantize else saved("llama")
    resident = "model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"
    device_map = dict.fromkeys(resident, device) | {"model.layers": "disk"}
    options = {"device_map": device_map, "offload_folder": tmp_path}
    model = from_pretrained(CausalLM, folder, dequantize=dequantize, **options)
    whole = from_pretrained(CausalLM, folder, device, dequantize=dequantize)
    assert model.hf_device_map == device_map
    assert_same(model(tokens(4).to(device)).logits, whole(tokens(4).to(device)).logits)


def test_finds_a_name_in_the_hubs_cache(quantised, tmp_path, device):
    folder, weights = quantised
    repository, commit = tmp_path / "models--someone--tiny", "1" * 40
    for part in "blobs", "refs", f"snapshots/{commit}":
        (repository / part).mkdir(parents=True)
    (repository / "refs/second").write_text(commit)
    for number, file in enumerate(folder.iterdir()):
        (blob := repository / f"blobs/{number}").write_bytes(file.read_bytes())
        (repository / "snapshots" / commit / file.name).symlink_to(blob)
    options = {"revision": "second", "cache_dir": tmp_path, "local_files_only": True}
    model = from_pretrained(CausalLM, "someone/tiny", device, dequantize=True, **options)
    assert model.name_or_path == "someone/tiny"
    assert_same(model.state_dict(), ours.to(weights, device))


def test_needs_no_accelerate(saved, reads, device, monkeypatch):
    expected = CausalLM.from_pretrained(saved("llama"), device_map=device)
    for module in "tonnage.transformers._pretrained", "transformers.integrations.accelerate":
        monkeypatch.setattr(f"{module}.is_accelerate_available", lambda: False)
    assert_same_model(from_pretrained(CausalLM, saved("llama"), device), expected)
    assert len(reads) == 1


def test_leaves_transformers_as_it_was_and_other_threads_alone(saved, reads, tmp_path):
    def functions():
        owners = transformers.modeling_utils, transformers.PreTrainedModel
        return [dict(vars(owner)) for owner in owners]

    class Waiting(transformers.LlamaForCausalLM):
        @classmethod
        def from_pretrained(cls, path, **options):
            thread = threading.Thread(target=CausalLM.from_pretrained, args=[path])
            thread.start()
            thread.join()
            assert not reads
            return super().from_pretrained(path, **options)

    before = functions()
    from_pretrained(Waiting, saved("llama"), "cpu")
    transformers.LlamaConfig().save_pretrained(tmp_path)
    with pytest.raises(OSError, match=r"no file named model\.safetensors"):
        from_pretrained(CausalLM, tmp_path, "cpu")
    assert functions() == before and len(reads) == 1


def test_transformers_has_the_private_names_that_the_adapter_uses():
    private, hooks = tn.transformers._private, tn._hooks
    assert not hooks.unknown_steps(private.STEPS | private.GGUF_STEPS)
    assert callable(transformers.PreTrainedModel._adjust_missing_and_unexpected_keys)
    assert transformers.PreTrainedModel._hf_peft_config_loaded is False
    assert private.class_for(CausalLM, transformers.GPT2Config()) is transformers.GPT2LMHeadModel
    converter = transformers.conversion_mapping.get_checkpoint_conversion_mapping("mixtral")[-1]
    assert private.is_unused(converter)
    converter.add_tensor("target", "source", "pattern", None)
    assert not private.is_unused(converter)
    quantizer = transformers.quantizers.AutoHfQuantizer.from_config(transformers.GgufConfig())
    assert private.block_names(quantizer) is None and {"header", "quantized"} < {*vars(quantizer)}


def test_an_unknown_release_of_transformers_loads_by_itself(saved, reads, monkeypatch):
    original = transformers.modeling_utils.get_hf_quantizer
    changed = lambda *args, **kwargs: original(*args, **kwargs)  # noqa: E731
    monkeypatch.setattr(transformers.modeling_utils, "get_hf_quantizer", changed)
    with pytest.warns(UserWarning, match="at its own speed"):
        compare(CausalLM, saved("llama"), "cpu")
    with pytest.raises(RuntimeError, match="get_hf_quantizer"):
        from_pretrained(CausalLM, saved("llama"), "cpu", dequantize=True)
    assert not reads


def test_bad_input_is_named(saved, tmp_path):
    for cls in "gpt2", transformers.AutoConfig:
        with pytest.raises(TypeError, match="first argument is a model's class"):
            from_pretrained(cls, saved("llama"), "cpu")
    with pytest.raises(ValueError, match="device_map='auto'"):
        from_pretrained(CausalLM, saved("llama"), "auto")
    with pytest.raises(FileNotFoundError, match="absent"):
        from_pretrained(CausalLM, tmp_path / "absent", "cpu")
    with pytest.raises(TypeError, match="name_or_path"):
        from_pretrained(CausalLM, None, "cpu")
    with pytest.raises(RuntimeError, match="gpu7"):
        from_pretrained(CausalLM, saved("llama"), "gpu7")
    with pytest.raises(ValueError, match="float17"):
        from_pretrained(CausalLM, saved("llama"), "cpu", "float17")

    model, _ = ARCHITECTURES["llama"]()
    torch.save({"state_dict": model.state_dict()}, path := tmp_path / "last.pt")
    with pytest.raises(FileNotFoundError, match=r"no config\.json"):
        from_pretrained(CausalLM, path, "cpu")
    model.config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no weight of LlamaForCausalLM"):
        from_pretrained(CausalLM, path, "cpu")
    mapped = from_pretrained(CausalLM, path, "cpu", key_mapping={r"^state_dict\.": ""})
    assert_same(mapped.state_dict(), model.state_dict())

    whole = (saved("llama") / "model.safetensors").read_bytes()
    (tmp_path / "model.safetensors").write_bytes(whole[:-9])
    with pytest.raises(ValueError, match="is the download complete"):
        from_pretrained(CausalLM, tmp_path, "cpu", torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_the_gpu_never_holds_a_second_copy(tmp_path, dtype):
    sizes = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 4}
    with torch.device("cuda"):
        config = transformers.LlamaConfig(**sizes, **TOKENS)
        transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_reserved()
    model = from_pretrained(CausalLM, tmp_path, "cuda", dtype)
    assert torch.cuda.max_memory_reserved() - before < 1.3 * model.get_memory_footprint()


@pytest.mark.gpu
def test_loads_on_the_callers_stream(saved, either_size):
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        compare(CausalLM, saved("llama"), "cuda:0", dtype=torch.bfloat16)
        assert torch.cuda.current_stream() == stream
