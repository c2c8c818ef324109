"""PyTorch's files: as checkpoints, and through the drop-in for torch.load."""

import argparse
import collections
import gzip
import io
import json
import mmap
import os
import pickle
import subprocess
import sys
import unittest.mock
import zipfile

import pytest
import tonnage as tn
from support import flips

torch = pytest.importorskip("torch")
from tonnage.torch import load, load_model  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")


def recompressed(path, change=lambda name, data: data):
    with zipfile.ZipFile(path) as old:
        entries = {name: change(name, old.read(name)) for name in old.namelist()}
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new:
        for name, data in entries.items():
            new.writestr(name, data)
    return path


@pytest.fixture(params=["zip", "old", "deflated"])
def saved(request, tmp_path):
    def save(value, **options):
        path = tmp_path / "a.pt"
        torch.save(value, path, _use_new_zipfile_serialization=request.param != "old", **options)
        return recompressed(path) if request.param == "deflated" else path

    return save


def state():
    torch.manual_seed(0)
    base = torch.randn(6, 8)
    model = collections.OrderedDict(tied=base, again=base, turned=base.T, part=base[1:5:2, 3:])
    model |= {"repeated": torch.arange(3).expand(2, 3), "learned": torch.nn.Parameter(base + 1)}
    return {
        "model": model,
        "moments": {0: [torch.tensor(2.5), (torch.ones(0, 2, dtype=torch.bfloat16), "text")]},
        "step": 7,
        "other": [b"\xff", 1j, torch.Size([2]), torch.float16, torch.device("cpu"), None],
    }


def flat(value, path=()):
    if isinstance(value, torch.Tensor):
        return {".".join(map(str, path)): value}
    members = (
        value.items()
        if isinstance(value, dict)
        else enumerate(value)
        if type(value) in (list, tuple)
        else ()
    )
    return {name: x for key, member in members for name, x in flat(member, (*path, key)).items()}


def bytes_of(tensor):
    return bytes(
        tensor.detach().cpu().clone(memory_format=torch.contiguous_format).untyped_storage()
    )


def described(value, storages):
    """All that a program can see of it, with the sharing of its storages."""
    if isinstance(value, torch.Tensor):
        storage = value.untyped_storage()
        number = storages.setdefault(storage.data_ptr(), len(storages))
        layout = value.shape, value.stride(), value.storage_offset(), number
        data = None if value.is_meta else (storage.nbytes(), bytes_of(value))
        return type(value), value.dtype, value.device, value.requires_grad, layout, data
    if isinstance(value, dict):
        return type(value), [(key, described(x, storages)) for key, x in value.items()]
    if type(value) in (list, tuple):
        return type(value), [described(x, storages) for x in value]
    return type(value), value


def command(*arguments):
    line = [sys.executable, "-m", "tonnage", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize("protocol", [2, 4])
def test_tensors_are_listed_by_their_paths(saved, protocol, device):
    expected, path = flat(state()), saved(state(), pickle_protocol=protocol)
    loaded = tn.load(path, device)
    assert list(loaded) == list(expected)
    for name, tensor in expected.items():
        assert (loaded[name].shape, loaded[name].tobytes()) == (tensor.shape, bytes_of(tensor))
    assert loaded["model.tied"].data_ptr() == loaded["model.again"].data_ptr()
    checkpoint = tn.open(path, key="model")
    assert list(checkpoint) == list(state()["model"])
    part = checkpoint.read("turned", device, slice=(1, 2, 5), rows=[7, 0])
    assert part.tobytes() == bytes_of(expected["model.turned"][[7, 0], 2:5])
    assert tn.open(path).left_out == {"moments.0.1.1": "a str", "step": "an int", "other": "a list"}
    with pytest.raises(ValueError, match=r'under the key "mode"; one is named "model\.tied"'):
        tn.open(path, key="mode")


@pytest.mark.parametrize(
    ("dtype", "encoding"),
    [
        *((x, None) for x in ("bool", "uint16", "float8_e4m3fn", "float64", "complex128")),
        ("float8_e8m0fnu", "F8_E8M0"),
        ("float4_e2m1fn_x2", "F4"),
    ],
)
def test_a_bare_tensor_of_any_dtype_is_named_after_its_file(tmp_path, dtype, encoding):
    tensor = torch.ones(2, 32, dtype=torch.uint8).view(getattr(torch, dtype))
    torch.save(tensor, tmp_path / "x.bin")
    array = tn.load(tmp_path / "x.bin")["x"]
    assert (array.encoding, array.shape, array.tobytes()) == (encoding, tensor.shape, b"\1" * 64)
    assert load(tmp_path / "x.bin").dtype == tensor.dtype


def test_a_big_endian_file_is_swapped(tmp_path):
    torch.save(torch.tensor([1, 2], dtype=torch.int16), tmp_path / "a.pt")
    path = recompressed(
        tmp_path / "a.pt", lambda name, data: b"big" if "byteorder" in name else data
    )
    assert (
        tn.load(path)["a"].tolist()
        == load(path).tolist()
        == torch.load(path).tolist()
        == [256, 512]
    )


@pytest.mark.parametrize(
    "where", [None, "cpu", "meta", {"cuda:0": "cpu"}, lambda storage, _: storage.clone()]
)
def test_the_drop_in_gives_what_torch_load_gives(saved, where):
    path = saved(state())
    expected = torch.load(path, where)
    assert described(load(path, where), {}) == described(expected, {})


def test_the_drop_in_loads_to_a_device(saved, device):
    path, device = saved(state()), "cpu" if device == "pinned" else device
    assert described(load(path, device), {}) == described(torch.load(path, device), {})


def test_the_drop_in_takes_file_objects_and_maps(saved):
    path = saved(state())
    expected, data = described(torch.load(path), {}), path.read_bytes()
    with path.open("rb") as file, gzip.open(io.BytesIO(gzip.compress(data))) as zipped:
        assert (described(load(file), {}), file.tell()) == (expected, len(data))
        assert described(load(zipped), {}) == expected
    moved = io.BytesIO(b"abc" + data)
    moved.seek(3)
    assert torch.equal(load(moved, dtype="fp16")["model"]["tied"], state()["model"]["tied"].half())
    assert moved.tell() == len(data) + 3
    mapped = load(path, mmap=True)
    assert described(mapped, {}) == expected
    mapped["model"]["tied"].zero_()
    assert path.read_bytes() == data


def test_dtype_converts_a_storage_if_it_applies_to_all_its_tensors(saved):
    base = torch.arange(4.0)
    path = saved({**state(), "vector": base, "scalar": base[1], "large": torch.tensor([1e9])})
    loaded = load(path, dtype=torch.float16, keep="large")
    model = loaded["model"]
    assert torch.equal(model["part"], state()["model"]["part"].half())
    assert model["turned"].data_ptr() == model["tied"].data_ptr()
    assert {loaded[name].dtype for name in ("vector", "scalar", "large")} == {torch.float32}
    with pytest.raises(ValueError, match='"large" has values that overflow'):
        load(path, dtype=torch.float16)


class Runs:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def test_other_globals_are_refused_and_never_run(saved, tmp_path):
    settings = argparse.Namespace(rate=1)
    settings.owner = settings
    path = saved(
        {"state_dict": {"w": torch.ones(2)}, "settings": settings, "x": Runs(tmp_path / "ran")}
    )
    with pytest.raises(pickle.UnpicklingError, match=r"argparse\.Namespace"):
        load(path)
    with pytest.raises(ValueError, match=r'a\.pt: .*"settings" .*argparse\.Namespace'):
        tn.load(path)
    assert list(tn.load(path, key="state_dict")) == ["w"]
    report = json.loads(command("inspect", "--json", path).stdout)
    assert [each["name"] for each in report["left_out"]] == ["settings", "x"]
    done = command("convert", path, tmp_path / "b.safetensors")
    assert (done.returncode, "posix.mkdir" in done.stderr) == (0, True)
    assert list(tn.load(tmp_path / "b.safetensors")) == ["state_dict.w"]
    refused = command("inspect", saved(Runs(tmp_path / "ran")))
    assert (refused.returncode, refused.stderr.count("\n")) == (1, 1)
    assert not (tmp_path / "ran").exists()
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert load(saved(argparse.Namespace(w=torch.ones(1)))).w.tolist() == [1]


def test_a_pickled_module_has_the_names_of_its_state_dict(saved):
    module = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    with pytest.warns(UserWarning, match="Sequential"):
        assert tn.open(saved(module), skip_objects=True).keys() == module.state_dict().keys()


def test_tensors_that_are_no_plain_views_load_only_through_the_drop_in(saved):
    for tensor in torch.eye(2).to_sparse(), torch.tensor([1j]).conj():
        path = saved({"odd": tensor, "w": torch.ones(1)})
        with pytest.raises(ValueError, match='holds "odd"'):
            tn.load(path)
        assert torch.equal(load(path)["odd"].to_dense(), tensor.to_dense())


def test_a_folder_of_pytorch_shards_opens(tmp_path):
    model, shards = torch.nn.Linear(2, 3), {}
    for at, (name, tensor) in enumerate(model.state_dict().items()):
        shards[name] = f"pytorch_model-0000{at + 1}-of-00002.bin"
        torch.save({name: tensor}, tmp_path / shards[name])
    with pytest.raises(ValueError, match="but no index"):
        tn.open(tmp_path)
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": shards}))
    tn.save(tmp_path / "adapter_model.safetensors", {"other": torch.ones(1)})
    load_model(other := torch.nn.Linear(2, 3), tmp_path)
    assert torch.equal(other.weight, model.weight)
    before = set(tmp_path.iterdir())
    assert tn.open(tmp_path).save(tmp_path)[-1].endswith("model.safetensors.index.json")
    assert before < set(tmp_path.iterdir())
    assert tn.open(tmp_path).metadata == {"format": "pt"}


def test_a_file_that_is_cut_anywhere_is_refused(saved):
    path = saved({"w": torch.ones(2)})
    whole = path.read_bytes()
    for size in range(len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(ValueError, match=r"a\.pt: "):
            tn.load(path)
    with pytest.raises(RuntimeError):
        load(path)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda data: data.replace(b"K\x06K\x07\x86", b"K\x07K\x07\x86"), "outside its storage"),
        (lambda data: data.replace(b"QK\x00", b"QK\x01"), "outside its storage"),
        (lambda data: data.replace(b"K\x2a", b"K\x2b"), "but its entry has"),
        (lambda data: data[:-1] + b"\x85" * 100_000 + b".", "nested more than 200"),
        (lambda data: data[:-1] + b"\x85" * 3_000_000 + b".", "limit of 2000000 containers"),
        (lambda data: data[:-1] + b"N" * 9_000_000 + b".", "limit of 8000000 values"),
        (lambda data: data[:-1] + b"q\xffh\xff\x86" * 60 + b".", "limit of"),
        (lambda _: b"\x80\x02Nr\xff\xff\xff\x7f.", "out of order"),
        (lambda _: b"\x80\x02X\xff\xff\xff\x7f.", "limit of 100 MB"),
    ],
)
def test_a_bad_pickle_names_its_fault(tmp_path, change, cause):
    torch.save(torch.ones(6, 7), tmp_path / "a.pt")
    recompressed(
        tmp_path / "a.pt", lambda name, data: change(data) if name.endswith(".pkl") else data
    )
    with pytest.raises(ValueError, match=rf"a\.pt: .*{cause}"):
        tn.open(tmp_path / "a.pt")


def test_names_that_collide_and_tensors_that_repeat_without_end_are_refused(saved):
    with pytest.raises(ValueError, match=r'the name "a\.b" twice'):
        tn.open(saved({"a.b": torch.ones(1), "a": {"b": torch.ones(1)}}))
    with pytest.raises(ValueError, match="repeat their storages"):
        tn.open(path := saved(torch.ones(1).expand(1 << 40)))
    assert load(path).shape == (1 << 40,)


def test_a_key_avoids_a_collision_and_nothing_goes_unlisted(saved):
    weight = torch.nn.Parameter(torch.ones(1))
    weight.extra = torch.ones(2)
    path = saved({"model": {"w": weight}, "other": {1: torch.ones(1), "1": torch.ones(1)}})
    assert list(tn.open(path, key="model")) == ["w", "w.extra"]
    assert load(path, dtype="fp16")["other"]["1"].dtype == torch.float16
    assert tn.open(saved({"a": 1})).left_out == {"a": "an int"}


def test_the_drop_in_follows_pytorchs_modes(tmp_path, monkeypatch):
    torch.save(torch.ones(2), path := tmp_path / "a.pt")
    with torch._subclasses.FakeTensorMode():
        assert load(path).shape == (2,)
    with torch.serialization.set_default_mmap_options(mmap.MAP_SHARED):
        load(path, mmap=True).zero_()
    assert load(path).tolist() == [0, 0]
    torch.save(argparse.Namespace(a=1), path)
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    with pytest.warns(UserWarning, match="forcing weights_only=False"):
        assert load(path).a == 1


def test_a_tensor_that_exceeds_its_storage_is_refused(saved, device):
    freed = torch.ones(1000)
    freed.untyped_storage().resize_(0)  # As FSDP frees a parameter.
    path, device = saved({"w": freed}), "cpu" if device == "pinned" else device
    with pytest.raises(RuntimeError):
        torch.load(path)
    for options in {}, {"dtype": torch.float64}, {"mmap": True}:
        with pytest.raises(RuntimeError):
            load(path, device, **options)
    with pytest.raises(ValueError, match="outside its storage"):
        tn.load(path, device)


@pytest.mark.parametrize("fault", ["twice", "not UTF-8", "outside its storage"])
def test_a_faulty_tensor_is_an_error_only_if_it_is_selected(saved, fault):
    w, freed = torch.ones(2), torch.ones(100)
    freed.untyped_storage().resize_(0)
    odd = {"twice": {0: w, "0": w + 1}, "not UTF-8": {"\ud800": w}}.get(fault, freed)
    path = saved({"model": {"w": w}, "x": odd})
    assert list(tn.open(path, key="model")) == ["w"]
    assert list(tn.load(path, only="model.*")) == ["model.w"]
    for options in {}, {"skip_objects": True}, {"only": "x*"}, {"only": "*", "skip_objects": True}:
        with pytest.raises(ValueError, match=fault):
            tn.open(path, **options)
    with pytest.raises(ValueError, match=fault):  # It may be a scale.
        tn.open(path, only="model.*", dequantize=True)
    convert = [sys.executable, "-m", "tonnage", "convert", path, path.with_name("b.safetensors")]
    assert fault in subprocess.run(convert, capture_output=True, text=True, check=False).stderr
    subprocess.run([*convert, "--only", "model.*"], check=True)
    assert list(tn.open(convert[-1])) == ["model.w"]


def test_dtype_leaves_no_wrapper_subclass_half_converted(tmp_path):
    from torch.testing._internal.two_tensor import TwoTensor

    torch.save({"w": TwoTensor(torch.ones(3, 3), torch.ones(3, 3))}, path := tmp_path / "a.pt")
    with torch.serialization.safe_globals([TwoTensor]):
        assert load(path, dtype=torch.float32)["w"].a.dtype == torch.float32
        with pytest.raises(ValueError, match="wrapper subclass"):
            load(path, dtype=torch.float16)


def test_a_storage_that_an_old_file_never_fills_is_refused(tmp_path):
    torch.save(torch.ones(2), path := tmp_path / "a.pt", _use_new_zipfile_serialization=False)
    whole = path.read_bytes()
    path.write_bytes(whole[: whole.rindex(b"\x80\x02]")] + pickle.dumps([], 2))
    with pytest.raises(RuntimeError, match="lacks data"):
        load(path)


def values_or_none(function, path):
    try:
        return {name: (x.shape, x.tobytes()) for name, x in function(path).items()}
    except Exception:  # PyTorch's errors are of any class.
        return None


@pytest.mark.filterwarnings("ignore")
def test_a_flipped_bit_never_gives_other_values_than_pytorchs(saved):
    path = saved({"w": torch.arange(6.0).view(2, 3)})
    readers = [
        lambda path, load=each: {n: x.numpy() for n, x in flat(load(path)).items()}
        for each in (torch.load, load)
    ]
    good = values_or_none(readers[0], path)
    assert good == values_or_none(tn.load, path) == values_or_none(readers[1], path) is not None
    for flip in flips(path):
        for reader in tn.load, readers[1]:
            ours = values_or_none(reader, path)
            assert ours in (None, good) or ours == values_or_none(readers[0], path), flip


def test_the_drop_in_leaves_to_pytorch_a_file_past_a_limit_but_no_damaged_one(tmp_path):
    torch.save(torch.ones(2), path := tmp_path / "a.pt")
    whole = path.read_bytes()
    at = whole.index(b"a/data/0") - 4  # The name's length, by which PyTorch finds the data.
    path.write_bytes(whole[:at] + b"\x09" + whole[at + 1 :])
    with zipfile.ZipFile(path) as archive, pytest.raises(zipfile.BadZipFile):
        archive.read("a/data/0")
    with pytest.raises(RuntimeError, match="is damaged"):
        load(path)
    long = type("N" * 1001, (), {"__module__": __name__})
    with (
        unittest.mock.patch.dict(globals(), {long.__name__: long}),
        torch.serialization.safe_globals([long]),
    ):
        torch.save(long(), path)
        assert type(load(path)) is long


def test_a_conversion_checks_the_crcs_that_were_written(tmp_path):
    path, out, values = tmp_path / "a.pt", tmp_path / "b.safetensors", torch.ones(300_000)
    torch.save({"part": values[:2], "other": torch.zeros(2)}, path)
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    with zipfile.ZipFile(path) as archive:
        assert archive.testzip() == "a/data/0"
    assert tn.load(path)["part"].tolist() == torch.load(path)["part"].tolist()
    done = command("convert", path, out)
    assert (done.returncode, out.exists()) == (1, False)
    assert 'the entry "a/data/0" is damaged: its CRC is wrong' in done.stderr
    tn.open(path, only="other").save(out)
    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": values}, path)
    finally:
        torch.serialization.set_crc32_options(True)
    tn.open(path).save(out)
    assert tn.load(out)["w"].tobytes() == bytes_of(values)


def test_a_cycle_blocks_nothing(saved):
    config = {"child": {"scale": torch.ones(1)}, "empty": {}}
    config["child"]["parent"] = config["empty"]["parent"] = config
    path = saved({"config": config, "state_dict": {"w": torch.ones(2)}})
    assert list(tn.load(path)) == ["config.child.scale", "state_dict.w"]
    assert list(tn.load(path, key="state_dict")) == ["w"]


def test_an_odd_tensor_blocks_only_a_selection_that_has_it(saved):
    for odd in (
        torch.zeros((), dtype=torch.uint8).view(torch.float4_e2m1fn_x2),
        torch.zeros(2, dtype=torch.int16).view(torch.bits16),
        torch.ones([1] * 65),
        torch.ones(1).expand(1 << 40),
        torch.ones(2, device="meta"),
        torch.eye(2).to_sparse(),
    ):
        path = saved({"odd": odd, "model": {"w": torch.ones(2)}})
        for only in None, "o*":
            with pytest.raises(ValueError, match='holds "odd"'):
                tn.load(path, only=only)
        assert list(tn.load(path, key="model")) == ["w"]
        assert list(tn.load(path, only="model.*")) == ["model.w"]
        with pytest.warns(UserWarning, match='left out "odd"'):
            assert list(tn.open(path, skip_objects=True)) == ["model.w"]


@pytest.mark.parametrize("protocol", [2, 4])
def test_a_pickled_module_under_a_key_converts_to_its_state_dict(saved, tmp_path, protocol):
    norm, head = torch.nn.BatchNorm1d(2), torch.nn.LSTM(2, 2)
    ema = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), norm, head, norm).half()
    head.register_buffer("grid", torch.ones(3), persistent=False)
    head.stride = ema.stride = torch.tensor([8.0])
    head.owners = [ema]
    ema.early = [norm]
    norm.weight.mask = torch.ones(2)
    path = saved({"ema": ema, "model": None}, pickle_protocol=protocol)
    with pytest.warns(UserWarning, match=r'"2\.grid" \(a tensor outside its module'):
        checkpoint = tn.open(path, key="ema", skip_objects=True)
    assert list(checkpoint) == list(ema.state_dict())
    checkpoint.save(tmp_path / "b.safetensors")
    converted = {name: x.tobytes() for name, x in tn.load(tmp_path / "b.safetensors").items()}
    assert converted == {name: bytes_of(x) for name, x in ema.state_dict().items()}


class FromXla:
    """Pickles as a tensor on that device does."""

    def __reduce__(self):
        arguments = torch.ones(3), torch.float32, "xla:0", False
        return torch._utils._rebuild_device_tensor_from_cpu_tensor, arguments


def test_map_location_reaches_tensors_that_have_a_device_of_their_own(tmp_path, device):
    from torch.testing._internal.two_tensor import TwoTensor

    path, device = tmp_path / "a.pt", "meta" if device == "pinned" else device
    torch.save([TwoTensor(torch.ones(3), torch.ones(3)), FromXla()], path)
    with torch.serialization.safe_globals([TwoTensor]):
        for where in device, "meta", {"cpu": device, "xla:0": device}:
            ours, theirs = (
                [x.device for x in (wrapper, wrapper.a, moved)]
                for wrapper, moved in (load(path, where), torch.load(path, where))
            )
            assert ours == theirs


def test_diff_skips_objects_only_if_asked_and_lists_them(saved, tmp_path):
    w, exported = torch.arange(6.0).reshape(2, 3), tmp_path / "b.safetensors"
    path = saved({"model": {"w": w.T}, "step": 3, "settings": argparse.Namespace()})
    tn.save(exported, {"w": w.T.contiguous()})
    assert command("diff", path, exported, "--key-a", "model").returncode == 0
    assert command("diff", path, path).returncode == 2
    report = json.loads(command("diff", path, path, "--skip-objects", "--json").stdout)
    assert report["identical"] == 1
    assert [each["name"] for each in report["left_out_of_a"]] == ["step", "settings"]


def test_the_command_counts_tied_bytes_once(saved):
    weight = torch.ones(10, 4)
    path = saved({"embed": weight, "head": weight.detach(), "bias": torch.ones(4)})
    report = json.loads(command("inspect", "--json", path).stdout)
    assert [each.get("tied_to") for each in report["tensors"]] == [None, "embed", None]
    assert report["bytes"] == json.loads(command("load", "--json", path).stdout)["bytes"] == 176


def test_items_read_the_columns_of_one_storage_together(tmp_path):
    matrix = torch.arange(3 << 20, dtype=torch.int32).view(-1, 12)
    torch.save({f"c{at:02}": column for at, column in enumerate(matrix.T)}, tmp_path / "a.pt")
    items = tn.open(tmp_path / "a.pt").items()
    next(items)
    os.truncate(tmp_path / "a.pt", 0)  # The first job has read them all.
    assert torch.equal(torch.from_dlpack(dict(items)["c11"]), matrix[:, 11])
