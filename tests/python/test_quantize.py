"""Saves that quantise."""

import json

import numpy as np
import pytest
import tonnage as tn
from schemes import make, same
from support import host


def model(width=256):
    rng = np.random.default_rng(0)
    shapes = {
        "embed_tokens.weight": (128, width),
        "layers.0.up.weight": (384, width),
        "layers.0.up.bias": (384,),
        "layers.0.odd.weight": (100, width),
        "layers.0.mlp.gate.weight": (128, width),
        "layers.0.attn.c_attn.weight": (width, 384),
        "lm_head.weight": (128, width),
    }
    return {name: rng.normal(0, 0.02, shape).astype("bfloat16") for name, shape in shapes.items()}


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
@pytest.mark.parametrize("width", [256, 8448])
def test_quantize_scales_by_the_largest_magnitude(tmp_path, scheme, width, device):
    arrays = model(width)
    arrays["layers.0.up.weight"][:128, :128] = 0
    (tmp_path / "config.json").write_text('{"model_type": "x"}')
    sources = {name: tn.to(np.asfortranarray(x), device) for name, x in arrays.items()}
    tn.save_async(tmp_path, sources, quantize=scheme, budget=1 << 20).result()
    saved = {name: host(x) for name, x in tn.load(tmp_path).items()}
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    ignored = {"embed_tokens", "layers.0.mlp.gate", "layers.0.attn.c_attn", "lm_head"}
    weight = arrays["layers.0.up.weight"].astype("float32")
    if scheme == "fp8-block":
        assert set(config["modules_to_not_convert"]) == ignored | {"layers.0.odd"}
        peaks, stored = (
            abs(weight).reshape(3, 128, -1, 128).max((1, 3)),
            saved["layers.0.up.weight_scale_inv"],
        )
        scales = stored.repeat(128, 0).repeat(128, 1)
    else:
        assert {x for x in config["ignore"] if not x.startswith("re:")} == ignored
        peaks, stored = abs(weight).max(1, keepdims=True), saved["layers.0.up.weight_scale"]
        scales = stored.astype("float32")
    assert same(
        stored, np.maximum(peaks / np.float32(448), np.finfo("float32").tiny).astype(stored.dtype)
    )
    codes = (weight / scales).clip(-448, 448).astype("float8_e4m3fn")
    assert same(saved["layers.0.up.weight"], codes)
    assert all(same(saved[f"{name}.weight"], arrays[f"{name}.weight"]) for name in ignored)
    (tmp_path / "config.json").unlink()  # The file declares the scheme too.
    decoded = tn.load(tmp_path, dequantize=True)
    assert decoded.keys() == arrays.keys()
    assert same(decoded["layers.0.up.weight"], codes.astype("float32") * scales)


@pytest.mark.parametrize("scheme", ["fp8-block", "fp8-channel"])
def test_quantize_gives_the_same_file_however_the_source_lies(tmp_path, scheme):
    torch = pytest.importorskip("torch")
    whole = torch.randn(256, 2048, generator=torch.Generator().manual_seed(0))
    views = {f"layers.{n}.up.weight": part for n, part in enumerate(whole.split(128, 1))}
    torch.save(views, tmp_path / "views.pt")
    tn.save(tmp_path / "coded.safetensors", views, quantize="fp8-block")
    for name in "views.pt", "coded.safetensors":
        source = tn.open(tmp_path / name, dequantize=name != "views.pt")
        source.save(tmp_path / "direct.safetensors", quantize=scheme)
        tn.save(tmp_path / "loaded.safetensors", source.load(), quantize=scheme)
        direct, loaded = (tn.load(tmp_path / f"{x}.safetensors") for x in ("direct", "loaded"))
        assert len(direct) == 2 * len(views)
        assert all(direct[key].tobytes() == loaded[key].tobytes() for key in loaded)


def test_quantize_refuses_what_it_would_spoil(tmp_path):
    path, arrays = tmp_path / "a.safetensors", model()
    with pytest.raises(ValueError, match="nothing to quantise"):
        tn.save(path, arrays, quantize="fp8-block", keep="*.up.*")
    with pytest.raises(ValueError, match='not "int4"'):
        tn.save(path, arrays, quantize="int4")
    with pytest.raises(ValueError, match="quantised already"):
        tn.open(make("gptq").save(tmp_path / "q")).save(path, quantize="fp8-channel")
    arrays["layers.0.up.weight"][3, 4] = np.nan
    with pytest.raises(ValueError, match=r"up\.weight.*NaN"):
        tn.save(path, arrays, quantize="fp8-channel")
    assert not path.exists()
    tn.save(path, model())
    with pytest.raises(ValueError, match="replace the source and quantise it"):
        tn.open(path).save(path, quantize="fp8-channel")


def test_parameters_that_are_named_like_scales_stay(tmp_path):
    own = {"layers.0.attn.k_scale": np.ones(64, "float32"), "output_scale": np.ones(8, "float32")}
    tn.save(tmp_path / "a.safetensors", model() | own, quantize="fp8-channel")
    assert tn.open(tmp_path / "a.safetensors", dequantize=True).keys() == (model() | own).keys()


def test_a_config_never_silently_misdescribes_the_weights_beside_it(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    tn.save(tmp_path, model())
    for path, variant in (tmp_path, "fp8"), (tmp_path / "model.safetensors", None):
        with pytest.raises(ValueError, match="would not say that the new weights are quantised"):
            tn.save(path, model(), quantize="fp8-block", variant=variant)
    tn.save(tmp_path, model(), quantize="fp8-block")
    tn.save(tmp_path, tn.load(tmp_path))
    with pytest.raises(ValueError, match="would say that the new weights are quantised"):
        tn.open(tmp_path, dequantize=True).save(tmp_path, variant="fp32")
    with pytest.warns(UserWarning, match="would say that the new weights are quantised"):
        tn.save(tmp_path, model())
