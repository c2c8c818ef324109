"""A pipeline's folder as one checkpoint, against what diffusers loads from it."""

import shutil
import subprocess
from pathlib import Path

import pytest
import tonnage as tn
from tiny_pipelines import diffusers, flux, image, seeded, stable_diffusion, torch


def convert(*arguments):
    command = [Path(tn.__file__).with_name("bin") / "tonnage", "convert", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stderr


def from_pretrained(folder, **options):
    return diffusers.DiffusionPipeline.from_pretrained(folder, **options)


def models(pipeline):
    return {name: x for name, x in pipeline.components.items() if isinstance(x, torch.nn.Module)}


def rounded(pipeline):
    for model in models(pipeline).values():
        for parameter in model.parameters():
            parameter.data = parameter.data.half().float()
    return pipeline


def files(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*") if x.is_file()}


def contents(source, **options):
    return {name: x.tobytes() for name, x in tn.load(source, **options).items()}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Sharded, and with a variant of one component."""
    folder, pipeline = tmp_path_factory.mktemp("flux"), flux()
    pipeline.save_pretrained(folder, max_shard_size="600KB")
    pipeline.vae.half().save_pretrained(folder / "vae", variant="fp16")
    assert list(folder.glob("transformer/*.index.json"))
    return folder


def test_the_tensors_are_those_of_diffusers_models(saved):
    for variant in None, "fp16":
        arrays = tn.load(saved, variant=variant)
        state = torch.nn.ModuleDict(models(from_pretrained(saved, variant=variant))).state_dict()
        assert set(state) - set(arrays) == {"text_encoder_2.encoder.embed_tokens.weight"}  # Tied.
        for name, array in arrays.items():
            assert torch.equal(torch.from_dlpack(array).float(), state[name])
    assert contents(saved, key="vae") == contents(saved / "vae")


@pytest.mark.parametrize("variant", [None, "half"])
def test_diffusers_draws_the_same_image_from_a_conversion(saved, tmp_path, variant):
    convert(saved, tmp_path, "--dtype", "fp16", *(["--variant", variant] if variant else []))
    assert {str(x.dtype) for x in tn.load(tmp_path, variant=variant).values()} == {"float16"}
    result = from_pretrained(tmp_path, variant=variant, dtype=torch.float32)
    assert torch.equal(image(result), image(rounded(from_pretrained(saved))))


def test_a_folder_gives_back_what_was_saved_beside_the_index(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "flux")
    tn.save(folder, {"mine": torch.ones(1)})
    with pytest.warns(UserWarning, match="not the pipeline beside it; for that, name model_index"):
        assert list(tn.load(folder)) == ["mine"]
    with pytest.warns(UserWarning, match='and not "model.safetensors" beside it'):
        assert contents(folder / "model_index.json") == contents(saved)


def test_each_of_several_controlnets_is_converted(tmp_path):
    sizes = {"block_out_channels": (32,), "layers_per_block": 1, "cross_attention_dim": 32}
    sizes |= {"down_block_types": ("DownBlock2D",), "conditioning_embedding_out_channels": (16,)}
    nets = [seeded(diffusers.ControlNetModel, **sizes) for _ in range(3)]
    parts = stable_diffusion().components | {"controlnet": nets, "requires_safety_checker": False}
    diffusers.StableDiffusionControlNetPipeline(**parts).save_pretrained(old := tmp_path / "old")
    assert convert(old, tmp_path / "new", "--dtype", "fp16") == ""
    assert len(from_pretrained(tmp_path / "new").controlnet.nets) == 3
    assert str(tn.load(tmp_path / "new")["controlnet_2.conv_in.weight"].dtype) == "float16"


def test_pickles_become_safetensors_under_the_names_that_diffusers_writes(tmp_path):
    pipeline = stable_diffusion()
    pipeline.save_pretrained(tmp_path / "expected")
    shutil.copytree(tmp_path / "expected", source := tmp_path / "source")
    for name, stem in ("unet", "diffusion_pytorch_model"), ("text_encoder", "pytorch_model"):
        torch.save(models(pipeline)[name].state_dict(), source / name / f"{stem}.bin")
        next((source / name).glob("*.safetensors")).unlink()
    torch.save({"stale": torch.ones(1)}, source / "vae/diffusion_pytorch_model.bin")
    assert convert(source, tmp_path / "result") == ""
    assert files(tmp_path / "result").keys() == files(tmp_path / "expected").keys()
    assert torch.equal(image(from_pretrained(tmp_path / "result")), image(pipeline))


def test_each_component_is_decoded_by_its_own_config(saved, tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    # diffusers asks for a GPU, though bitsandbytes quantises without one.
    quantiser = diffusers.quantizers.bitsandbytes.BnB4BitDiffusersQuantizer
    monkeypatch.setattr(quantiser, "validate_environment", lambda *_, **__: None)
    shutil.copytree(saved, source := tmp_path / "source")
    config = diffusers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = diffusers.FluxTransformer2DModel.from_pretrained(
        saved / "transformer", quantization_config=config, dtype=torch.float32, device_map="cpu"
    )
    for name in "transformer", "text_encoder":
        shutil.rmtree(source / name)
    model.save_pretrained(source / "transformer")
    tn.open(saved, key="text_encoder").save(source / "text_encoder", quantize="fp8-channel")

    whole = contents(source, dequantize=True)
    assert whole.keys() == contents(saved).keys() != contents(source).keys()
    for name in "transformer", "text_encoder":
        alone = {f"{name}.{k}": x for k, x in contents(source / name, dequantize=True).items()}
        assert contents(source, dequantize=True, only=[f"{name}.*"]) == alone
    packed = tn.load(source, dequantize="on_use")
    assert {x.encoding for x in packed.values() if isinstance(x, tn.Packed)} == {"nf4", "fp8"}

    convert(source, tmp_path / "kept", "--dtype", "bf16")
    scales = {"only": ["*.absmax", "*.weight_scale"]}
    assert contents(tmp_path / "kept", **scales) == contents(source, **scales)
    convert(source, tmp_path / "plain", "--dequantize")
    result = from_pretrained(tmp_path / "plain", dtype=torch.float32)
    assert contents(tmp_path / "plain") == whole
    assert not getattr(result.transformer, "is_quantized", False)
    image(result)


def test_a_snapshots_links_become_files(saved, tmp_path):
    repository = tmp_path / "models--org--flux"
    (repository / "blobs").mkdir(parents=True)
    for number, (name, data) in enumerate(files(saved).items()):
        (blob := repository / "blobs" / str(number)).write_bytes(data)
        (link := repository / "snapshots/abc" / name).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(blob)
    assert convert(repository, tmp_path / "linked") == ""
    convert(saved, tmp_path / "plain")
    assert files(tmp_path / "linked") == files(tmp_path / "plain")


def test_a_pipeline_comes_from_any_url_and_goes_to_a_bucket(saved, server, hub, bucket, tmp_path):
    shutil.copytree(saved, server.folder / "flux")
    shutil.copytree(saved, hub.commit("org/flux"), dirs_exist_ok=True)
    convert(saved, expected := tmp_path / "expected")
    for number, url in enumerate([f"{server.url}/flux/", "hf://org/flux", bucket.upload(saved)]):
        assert contents(url, variant="fp16") == contents(saved, variant="fp16")
        convert(url, tmp_path / str(number))
        assert files(tmp_path / str(number)) == files(expected)
    tn.open(saved).save(f"{bucket.url}/copy/")
    assert files(bucket.download("copy/", tmp_path / "copy")) == files(expected)
    tn.open(saved).save(f"{bucket.url}/copy/", dtype="float16")
    assert contents(f"{bucket.url}/copy/") == contents(saved, dtype="float16")
