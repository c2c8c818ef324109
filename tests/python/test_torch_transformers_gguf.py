"""from_pretrained of a GGUF file, against transformers' own."""

from unittest import mock

import gguf_models
import pretrained_support
import pytest
import torch_support
from pretrained_support import (
    CausalLM,
    assert_same_model,
    assert_same_small_model,
    compare,
    from_pretrained,
    is_ordinary,
    least_budget,
    outputs_of,
)
from support import RUNS_ALL
from tiny_models import transformers
from torch_support import assert_same, torch

device, reads = torch_support.device, pretrained_support.reads
SAMPLE = ["llama", "gpt2", "mamba", "qwen3moe", "qwen35"]


@pytest.fixture(scope="module", params=gguf_models.METADATA if RUNS_ALL else SAMPLE)
def stored(request, tmp_path_factory):
    """A model's class, its folder, and the options that load it."""
    folder = tmp_path_factory.mktemp(request.param)
    return gguf_models.class_of(request.param), folder, gguf_models.write(folder, request.param)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    gguf_models.write(folder := tmp_path_factory.mktemp("tied"), "llama", is_tied=True)
    return folder


def decoded_by_transformers(cls, folder, device, **options):
    decoding = transformers.GgufConfig(dequantize=True)
    return cls.from_pretrained(folder, device_map=device, quantization_config=decoding, **options)


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_gives_transformers_model(stored, device, dtype):
    cls, folder, options = stored
    _, report = compare(cls, folder, device, dtype=dtype, **options)
    assert not report["missing_keys"]


def test_dequantize_gives_transformers_ordinary_model(stored, device):
    cls, folder, options = stored
    model = from_pretrained(cls, folder, device, dequantize=True, **options)
    assert_same_model(model, decoded_by_transformers(cls, folder, device, **options))


@pytest.mark.parametrize("dtype", [None, torch.bfloat16], ids=str)
def test_a_packed_model_equals_the_decoded_one(stored, device, dtype):
    cls, folder, options = stored
    packed = from_pretrained(cls, folder, device, dtype, dequantize="on_use", **options)
    decoded = from_pretrained(cls, folder, device, dtype, dequantize=True, **options)
    assert_same_small_model(packed, decoded)
    matrices = [x for x in packed.parameters() if x.ndim > 1]
    assert sum(x.numel() for x in matrices if is_ordinary(x)) < sum(map(torch.numel, matrices)) / 8


def test_a_packed_model_runs_from_its_file_in_the_least_budget(stored, device):
    cls, folder, options = stored
    decoded = from_pretrained(cls, folder, device, dequantize=True, **options)
    options = options | {"dequantize": "on_use", "pin_share": 0}
    budget = least_budget(cls, folder, device, **options)
    assert_same_small_model(from_pretrained(cls, folder, device, budget=budget, **options), decoded)


def test_llama_is_one_job_and_needs_none_of_the_slow_reader(llama, reads, device, monkeypatch):
    expected = CausalLM.from_pretrained(llama, gguf_file="model.gguf", device_map=device)
    monkeypatch.setattr("gguf.GGUFReader._build_fields", None)
    name_map = mock.Mock(wraps=gguf_models.gguf.TensorNameMap)
    monkeypatch.setattr("gguf.tensor_mapping.TensorNameMap", name_map)
    assert_same_model(from_pretrained(CausalLM, llama, device, gguf_file="model.gguf"), expected)
    assert len(reads) == name_map.call_count == 1 and isinstance(gguf_models.gguf.GGUFReader, type)


def test_a_budget_needs_no_dequantize(llama, device):
    options = {"gguf_file": "model.gguf"}
    budget = least_budget(CausalLM, llama, device, **options)
    model = from_pretrained(CausalLM, llama, device, budget=budget, **options)
    assert_same_small_model(model, CausalLM.from_pretrained(llama, device_map=device, **options))


def test_a_device_map_may_spread_the_model(llama, device):
    places = {"model": device, "lm_head": "meta" if device == "cpu" else "cpu"}
    options = {"gguf_file": "model.gguf", "device_map": places}
    options |= {"tie_word_embeddings": False, "use_kernels": False}
    model = from_pretrained(CausalLM, llama, **options)
    expected = CausalLM.from_pretrained(llama, **options)
    assert_same(model.model.state_dict(), expected.model.state_dict())
    with pytest.raises(ValueError, match="isn't on one GPU"):
        from_pretrained(CausalLM, llama, dequantize="on_use", **options)


def test_a_split_model_loads_whole(tmp_path):
    (whole := tmp_path / "whole").mkdir()
    expected = decoded_by_transformers(CausalLM, whole, "cpu", **gguf_models.write(whole, "llama"))
    gguf_models.write(tmp_path, "llama", split_max_tensors=8)
    first = "model-00001-of-00003.gguf"
    model = from_pretrained(CausalLM, tmp_path, "cpu", gguf_file=first, dequantize=True)
    assert_same_model(model, expected)


def test_a_decoded_model_saves_as_an_ordinary_one(llama, tmp_path):
    model = from_pretrained(CausalLM, llama, "cpu", gguf_file="model.gguf", dequantize=True)
    model.save_pretrained(tmp_path)
    assert_same(outputs_of(CausalLM.from_pretrained(tmp_path)), outputs_of(model))


def test_a_budget_is_refused_where_transformers_reads_the_blocks(tmp_path):
    options = gguf_models.write(tmp_path, "qwen35")
    with pytest.raises(ValueError, match='give dequantize="on_use"'):
        from_pretrained(CausalLM, tmp_path, "cpu", budget="1GiB", **options)


def test_a_short_file_is_named(llama, tmp_path):
    (tmp_path / "model.gguf").write_bytes((llama / "model.gguf").read_bytes()[:-999])
    with pytest.raises(ValueError, match=r"model\.gguf.*is the download complete"):
        from_pretrained(CausalLM, tmp_path, "cpu", gguf_file="model.gguf", dequantize="on_use")
