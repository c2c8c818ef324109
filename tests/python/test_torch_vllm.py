"""vLLM's loader. Only the last tests need vLLM; tests/peers/check_vllm.py runs its server."""

import importlib.util
import json
import types
from pathlib import Path

import pytest
import tonnage as tn
from support import run
from torch_support import device, torch  # noqa: F401

safetensors = pytest.importorskip("safetensors.torch")

from tonnage.vllm import _mirror, _weights  # noqa: E402

needs_vllm = pytest.mark.skipif(not importlib.util.find_spec("vllm"), reason="vLLM isn't installed")
HOST = torch.device("cpu")


def tensors(seed=0, prefix=""):
    torch.manual_seed(seed)
    state = {
        "b.weight": torch.randn(64, 64).bfloat16(),
        "a.weight": torch.randn(8, 8).to(torch.float8_e4m3fn),
        "a.weight_scale": torch.rand(()),
        "c.qweight": torch.randint(1 << 30, (4, 4), dtype=torch.int32),
        "mask": torch.rand(3) > 0.5,
        "empty": torch.zeros(0, 2),
    }
    return {prefix + name: x for name, x in state.items()}


def described(pairs):
    return [
        (name, x.dtype, x.shape, x.cpu().contiguous().flatten().view(torch.uint8).tolist())
        for name, x in pairs
    ]


def everything(name):
    return True


def files_in(folder):
    paths = (x for x in Path(folder).rglob("*") if x.is_file())
    return {str(x.relative_to(folder)): x.read_bytes() for x in paths}


def is_mapped(tensor, path):
    lines = [x for x in Path("/proc/self/maps").read_text().splitlines() if str(path) in x]
    ranges = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return any(start <= tensor.data_ptr() < stop for start, stop in ranges)


def test_the_entry_point_imports_neither_tonnage_nor_vllm(tmp_path):
    tomllib = pytest.importorskip("tomllib")
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    code = """
        import importlib.metadata, logging, sys
        entry = importlib.metadata.EntryPoint("tonnage", sys.argv[1], "vllm.general_plugins")
        before = set(sys.modules)
        entry.load()()
        print(*set(sys.modules) - before)
    """
    entry = project["entry-points"]["vllm.general_plugins"]["tonnage"]
    assert run(tmp_path, code, entry) == "_tonnage_vllm"


@pytest.mark.parametrize("is_imported_first", [False, True])
def test_a_vllm_without_the_hooks_still_imports(tmp_path, is_imported_first):
    for name in "model_executor/model_loader.py", "engine/arg_utils.py":
        (path := tmp_path / "vllm" / name).parent.mkdir(parents=True)
        path.write_text("value = 7")
    (tmp_path / "vllm/__init__.py").touch()
    code = f"""
        import logging, sys, _tonnage_vllm
        sys.path.insert(0, {str(tmp_path)!r})
        logging.basicConfig(stream=sys.stdout)
        if {is_imported_first}:
            import vllm.engine.arg_utils, vllm.model_executor.model_loader
        _tonnage_vllm.register()
        _tonnage_vllm.register()
        import vllm.engine.arg_utils, vllm.model_executor.model_loader
        print(vllm.engine.arg_utils.value + vllm.model_executor.model_loader.value)
    """
    *warnings, value = run(tmp_path, code).splitlines()
    assert value == "14"
    assert ["doesn't fit this release of vLLM" in x for x in warnings] == [True, True]


def test_tensors_come_as_stored_and_in_order_and_may_be_kept(tmp_path, device):  # noqa: F811
    first, second = tensors(), tensors(1, "x.")
    second |= {"tied": second["x.b.weight"], "turned": second["x.b.weight"].T}
    paths = [str(tmp_path / "model-00001-of-00002.safetensors"), str(tmp_path / "model.bin")]
    safetensors.save_file(first, paths[0])
    torch.save(second, paths[1])
    found = list(_weights.stream(paths, torch.device(device), lambda name: name != "mask"))
    del first["mask"]
    assert described(found) == described([*sorted(first.items()), *second.items()])
    assert {x.device for _, x in found} == {torch.device(device)}


@pytest.mark.parametrize("keeps", [False, True])
def test_tensors_are_mapped_once_too_many_are_kept(tmp_path, device, monkeypatch, keeps):  # noqa: F811
    monkeypatch.setattr(_weights, "_HELD_BYTES", 2 * 4096)
    state = {f"w{n}": torch.full((1024,), float(n)) for n in range(8)}
    safetensors.save_file(state, path := tmp_path / "model.safetensors")
    kept, mapped = [], []
    for name, x in _weights.stream([str(path)], torch.device(device), everything):
        assert torch.equal(x.cpu(), state[name])
        mapped.append(is_mapped(x, path))
        kept += [x[:1].detach()] if keeps else []
    assert mapped == [False] * 4 + [keeps] * 4


@pytest.mark.gpu
def test_tensors_stay_on_the_host_if_the_gpu_lacks_room(tmp_path, monkeypatch):
    monkeypatch.setattr(_weights, "_HELD_BYTES", 1 << 50)
    safetensors.save_file(tensors(), path := tmp_path / "model.safetensors")
    found = _weights.stream([str(path)], torch.device("cuda:0"), everything)
    assert {x.device for _, x in found} == {HOST}


def test_the_device_is_the_one_that_has_all_the_parameters(device):  # noqa: F811
    model = torch.nn.Sequential(*(torch.nn.Linear(1, 1, device=x) for x in (device, "meta")))
    assert _weights.device_of(model) == torch.device(device)
    assert _weights.device_of(model.append(torch.nn.Linear(1, 1))) == HOST


def test_a_shard_that_is_replaced_during_the_load_is_refused(bucket):
    def shard(seed):
        return safetensors.save({"w": torch.full((1 << 20,), seed)})

    urls = [bucket.put(f"{name}.safetensors", shard(0)) for name in "ab"]
    found = _weights.stream(urls, HOST, everything)
    next(found)
    bucket.put("b.safetensors", shard(1))
    with pytest.raises(ValueError, match=r"b\.safetensors.*changed"):
        next(found)


def test_a_mirror_has_the_small_files_and_only_the_headers_of_weights(
    bucket, tmp_path, monkeypatch
):
    monkeypatch.setattr(_mirror, "_SMALL_BYTES", 1000)
    large, small = safetensors.save(tensors()), safetensors.save({"w": torch.ones(2)})
    whole = {"config.json": b"{}", "a b+#?%.txt": b"", "2_Dense/model.safetensors": small}
    weights = {"model.safetensors": small, "sub/model.safetensors": large}
    unused = {"model.onnx": large, ".git/HEAD": b"", "checkpoint-1/x": b"", "sub/deep/x": b""}
    for name, data in (whole | weights | unused | {"pytorch_model.bin": small}).items():
        bucket.put(f"m/{name}", data)
    folder = _mirror.mirror(f"{bucket.url}/m", tn.Remote(), tmp_path)
    headers = {name: x[: 8 + int.from_bytes(x[:8], "little")] for name, x in weights.items()}
    assert files_in(folder) == whole | headers | {"pytorch_model.bin": b""}
    assert _mirror.origin_of(folder) == f"{bucket.url}/m/"
    with pytest.raises(Exception, match="not fully covered"):
        safetensors.load_file(f"{folder}/model.safetensors")


def test_a_mirror_follows_the_bucket_and_leaves_an_older_one_alone(bucket, tmp_path):
    bucket.put("config.json", b"1")
    old, same = (_mirror.mirror(bucket.url, tn.Remote(), tmp_path) for _ in range(2))
    bucket.put("config.json", b"2")
    new = _mirror.mirror(bucket.url, tn.Remote(), tmp_path)
    assert old == same
    assert (files_in(old), files_in(new)) == ({"config.json": b"1"}, {"config.json": b"2"})


def test_a_bad_bucket_is_named_and_leaves_no_mirror(bucket, tmp_path):
    bucket.put("cut/config.json", b"{}")
    bucket.put("cut/model.safetensors", safetensors.save(tensors())[:20])
    with pytest.raises(ValueError, match=r"cut/model\.safetensors has no whole"):
        _mirror.mirror(f"{bucket.url}/cut", tn.Remote(), tmp_path)
    with pytest.raises(FileNotFoundError, match="absent/ holds no files"):
        _mirror.mirror(f"{bucket.url}/absent", tn.Remote(), tmp_path)
    with pytest.raises(PermissionError):
        _mirror.mirror(f"{bucket.url}/cut", tn.Remote(credentials=lambda: None), tmp_path)
    assert files_in(tmp_path) == {}


def test_an_ordinary_folder_is_no_mirror(tmp_path):
    (tmp_path / "model.url").write_text("s3://other/")
    assert _mirror.origin_of(str(tmp_path / "model")) is None
    assert _mirror.origin_of("org/name") is None


def loader_of(load_format, **options):
    import _tonnage_vllm
    from vllm.config import LoadConfig

    _tonnage_vllm.register()
    from vllm.model_executor.model_loader import get_model_loader

    return get_model_loader(LoadConfig(load_format=load_format, **options))


SHARDS = ["model-2-of-10.safetensors", "model-10-of-10.safetensors"]
FOLDERS = {
    "shards": [*SHARDS, "stale.safetensors", "pytorch_model.bin"],
    "mistral": [*SHARDS, "consolidated.safetensors"],
    "pickled": ["pytorch_model.bin", "training_args.bin"],
}


@needs_vllm
@pytest.mark.parametrize("is_remote", [False, True])
@pytest.mark.parametrize("kind", FOLDERS)
def test_vllm_gets_what_its_default_loader_gives(bucket, tmp_path, kind, is_remote):
    head = "head.safetensors" if kind == "mistral" else "head.pt"
    (folder := tmp_path / "model").joinpath("sub").mkdir(parents=True)
    for seed, name in enumerate([*FOLDERS[kind], f"sub/{head}"]):
        save = safetensors.save_file if name.endswith(".safetensors") else torch.save
        save(tensors(seed, f"mlp.experts.{seed}."), folder / name)
    index = {"weight_map": {x: file for n, file in enumerate(SHARDS) for x in tensors(n, f"{n}.")}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))

    def weights(load_format, path):
        loader, model = loader_of(load_format), torch.nn.Module()
        loader.local_expert_ids = {0, 2}
        model.secondary_weights = [loader.Source(path, None, "sub", "head.", True, [head])]
        config = types.SimpleNamespace(model=path, revision=None)
        return described(loader.get_all_weights(config, model))

    path = _mirror.mirror(bucket.upload(folder), tn.Remote(), tmp_path) if is_remote else folder
    expected = weights("auto", str(folder))
    assert len(expected) >= 10
    assert weights("tonnage", str(path)) == expected


@needs_vllm
def test_vllm_finds_a_missing_weight_and_refuses_an_unknown_option(tmp_path):
    from vllm.config import VllmConfig, set_current_vllm_config

    safetensors.save_file({"weight": torch.ones(1, 1)}, tmp_path / "model.safetensors")
    model = torch.nn.Linear(1, 1)
    model.load_weights = lambda weights: {name for name, _ in weights}
    unset = dict.fromkeys(["revision", "quantization", "is_moe", "multimodal_config"])
    config = types.SimpleNamespace(model=str(tmp_path), **unset)
    with set_current_vllm_config(VllmConfig()), pytest.raises(ValueError, match=r"not init.*bias"):
        loader_of("tonnage").load_weights(model, config)
    with pytest.raises(ValueError, match="has no option 'num_threads'"):
        loader_of("tonnage", model_loader_extra_config={"num_threads": 2})


@needs_vllm
def test_vllm_sees_a_buckets_config_and_headers(bucket, tmp_path):
    import _tonnage_vllm
    from vllm import EngineArgs

    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"]}
    bucket.put("config.json", json.dumps(config | {"tie_word_embeddings": True}).encode())
    bucket.put("model.safetensors", safetensors.save({"lm_head.weight": torch.ones(1).bfloat16()}))
    _tonnage_vllm.register()
    args = EngineArgs(bucket.url, load_format="tonnage", download_dir=str(tmp_path))
    model = args.create_engine_config().model_config
    assert model.served_model_name == bucket.url
    assert Path(model.model).is_relative_to(tmp_path)
    assert (model.dtype, model.hf_config.tie_word_embeddings) == (torch.bfloat16, False)
