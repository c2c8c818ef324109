"""The manual's examples in Python and for the command, and its links. tests/docs has C and C++."""

import re
import shlex
import warnings
from pathlib import Path

import numpy as np
import pytest
import tonnage as tn
from support import environment, manual_blocks, run

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
HUB_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
NEEDS_A_GPU = "# Needs a GPU."


def as_python(line):
    """Other programs, such as make, pip and vllm, are left to tests/package and tests/peers."""
    if not line.startswith("tonnage "):
        return ""
    command = f"[__import__('sys').executable, '-m', *{shlex.split(line, comments=True)}]"
    return f"__import__('subprocess').run({command}, check=True)"


def program(page, has_gpu=True):
    """The page's examples in their order, with the page's own line numbers."""
    lines = []
    for language, first, text in manual_blocks(page):
        lines += [""] * (first - len(lines))
        if language == "sh":
            lines += map(as_python, text.splitlines())
        elif language == "python" and (has_gpu or NEEDS_A_GPU not in text):
            lines += text.splitlines()
    code = "\n".join(lines).rstrip()
    return code if has_gpu else re.sub(r"""(["'])cuda\1""", '"cpu"', code)


def uses_torch(page):
    return bool(re.search(r"torch|transformers|smol", program(page)))


def make_downloads():
    """Small stand-ins for the files that a reader would have."""
    from tiny_models import llama, torch, transformers

    gguf, tokenizers = pytest.importorskip("gguf"), pytest.importorskip("tokenizers")
    model, _ = llama()
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 3}, unk_token="?"))
    for folder in HUB_NAME, "smol":
        model.save_pretrained(folder)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    torch.save({"state_dict": model.state_dict(), "epoch": 1}, "last.ckpt")
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "torch.distributed is")
        dcp.save({"model": model.state_dict(), "step": 1000}, checkpoint_id="step-1000")
    writer = gguf.GGUFWriter("smol-Q4_K_M.gguf", "llama")
    writer.add_tensor("w", np.ones((2, 144), "uint8"), raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make_pipelines():
    import tiny_pipelines
    from test_torch_diffusers import as_gguf

    tiny_pipelines.stable_diffusion().save_pretrained("stable-diffusion-v1-5/stable-diffusion-v1-5")
    flux = tiny_pipelines.flux()
    for folder in "black-forest-labs/FLUX.1-dev", "flux":
        flux.save_pretrained(folder)
    weights = {name: x.numpy() for name, x in flux.transformer.state_dict().items()}
    as_gguf(Path("flux1-dev-Q4_K_S.gguf"), weights)


@pytest.fixture
def in_folder(page, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", environment()["PYTHONPATH"])
    monkeypatch.chdir(tmp_path)
    matrix = tn.Array(tn.Storage(64 * 64).fill_(0.5), [64, 64])
    tn.save("model.safetensors", dict.fromkeys(["q", "k", "v", "out"], matrix))
    for language, _, text in manual_blocks(page):
        if language == "text" and text.startswith("op,id,bytes"):
            Path("trace.csv").write_text(text)
    if "smol" in program(page).lower():
        make_downloads()
    if "flux" in program(page):
        make_pipelines()


def pages(is_wanted):
    return pytest.mark.parametrize("page", list(filter(is_wanted, PAGES)), ids=lambda x: x.name)


def runs_here(page):
    """test_remote_fronts.py runs the examples that need servers."""
    return page.name != "remote.md"


@pytest.mark.gpu
@pages(lambda page: program(page) and not uses_torch(page))
def test_examples_run(page, in_folder):
    exec(compile(program(page), page, "exec"), {})


@pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")
@pages(lambda page: runs_here(page) and uses_torch(page) and program(page, has_gpu=False))
def test_examples_with_pytorch_run_on_the_host(page, in_folder):
    pytest.importorskip("torch")
    exec(compile(program(page, has_gpu=False), page, "exec"), {})


@pytest.mark.gpu
@pages(lambda page: runs_here(page) and uses_torch(page))
def test_examples_with_pytorch_run_on_a_real_gpu(page, tmp_path, request):
    if not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("PyTorch has no GPU")
    request.getfixturevalue("in_folder")
    run(tmp_path, program(page))  # One of them replaces PyTorch's allocator.


@pages(bool)
def test_no_example_escapes_the_tests(page):
    """A kernel belongs in examples/, where it is built."""
    assert not re.search(r"^ +```", page.read_text(), re.MULTILINE)
    languages = {language for language, _, _ in manual_blocks(page)}
    assert languages <= {"python", "cpp", "c", "sh", "cmake", "text"}


@pages(bool)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]
