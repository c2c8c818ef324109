"""What the tests of tonnage.transformers share. Importing it skips them if they can't run."""

import contextlib
import re
import warnings

import pytest
import tonnage as tn
from tiny_models import transformers
from torch_support import assert_same, torch

pytest.importorskip("accelerate")  # transformers needs it for a device map.
from_pretrained = pytest.importorskip("tonnage.transformers").from_pretrained
CausalLM = transformers.AutoModelForCausalLM


@pytest.fixture
def reads(monkeypatch):
    """The names of the tensors in each of Tonnage's jobs."""
    jobs = []

    def spying_on(read):
        def spy(checkpoint, requests, **options):
            jobs.extend([list(requests)] if requests else [])
            return read(checkpoint, requests, **options)

        return spy

    for name in "read_into", "read_async":
        monkeypatch.setattr(tn.Checkpoint, name, spying_on(getattr(tn.Checkpoint, name)))
    return jobs


def tensors_of(model):
    return dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers())


def facts_of(model):
    return (
        type(model),
        model.config.to_dict() | {"_name_or_path": ""},
        model.can_generate() and model.generation_config.to_dict(),
        [each.training for each in model.modules()],
        [name for name, _ in model.named_parameters()],  # Shows the ties.
        hasattr(model, "hf_quantizer"),
    )


def assert_same_model(actual, expected):
    def kinds(model):
        return [(type(x), x.requires_grad) for x in tensors_of(model).values()]

    assert facts_of(actual) == facts_of(expected) and kinds(actual) == kinds(expected)
    assert_same(tensors_of(actual), tensors_of(expected))


def compare(cls, path, device, **options):
    """Loads both ways, with the same seed for missing weights. Gives our model and report."""
    options["output_loading_info"] = True
    torch.manual_seed(0)
    expected, their_report = cls.from_pretrained(path, **{"device_map": device} | options)
    torch.manual_seed(0)
    actual, report = from_pretrained(cls, path, device, **options)
    assert_same_model(actual, expected)
    assert (actual.name_or_path, report) == (expected.name_or_path, their_report)
    return actual, report


def is_ordinary(parameter):
    return type(parameter) is torch.nn.Parameter


@contextlib.contextmanager
def repeatably():
    """On a GPU, some models add their experts' results in any order."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*[dD]eterministic")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


@repeatably()
def outputs_of(model):
    """The result of one pass, and the tokens that the model generates if it can."""
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(20, 90, (2, 8), generator=generator).to(model.device)
    shapes = {"pixel_values": (2, 3, 224, 224), "input_features": (2, 80, 3000)}
    inputs = {model.main_input_name: tokens}
    if shape := shapes.get(model.main_input_name):
        signal = torch.randn(shape, generator=generator).to(model.device, model.dtype)
        inputs = {model.main_input_name: signal}
    answer = {"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
    with torch.no_grad():
        outputs = {"pass": model(**inputs, **answer)[0]}
    if model.can_generate():
        outputs["tokens"] = model.generate(**inputs, **answer, max_new_tokens=3, do_sample=False)
    return outputs


def least_budget(cls, path, device, **options):
    with pytest.raises(ValueError, match="budget") as refusal:
        from_pretrained(cls, path, device, budget=1, **options)
    return int(re.search(r"the least budget that works is (\d+)", str(refusal.value))[1])


def assert_same_small_model(actual, expected):
    """`actual` is packed or offloaded, so its weights may be frozen."""
    assert facts_of(actual) == facts_of(expected)
    assert_same(outputs_of(actual), outputs_of(expected))
    assert_same({name: x.clone() for name, x in tensors_of(actual).items()}, tensors_of(expected))
