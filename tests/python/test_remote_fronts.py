"""URLs in Python's own layer, the drop-ins, the adapters and the command."""

import argparse
import errno
import io
import json
import os
import pickle
import signal
import subprocess
import threading
import time
import types
from pathlib import Path

import numpy as np
import pytest
import servers
import test_manual
import tonnage as tn
from support import environment, host, run

pytestmark = pytest.mark.filterwarnings(
    "ignore:torch.distributed is", "ignore:Detected an existing"
)

ARRAYS = {"a": np.arange(12, dtype="float32").reshape(3, 4), "b": np.arange(5)}
KEYS = servers.KEY, servers.SECRET


def assert_whole(loaded):
    np.testing.assert_equal({name: host(x) for name, x in loaded.items()}, ARRAYS)


@pytest.fixture
def link(server):
    """A signed link to ARRAYS."""
    tn.save(server.folder / "m.safetensors", ARRAYS)
    return server.sign("m.safetensors")


@pytest.fixture
def stored(bucket, monkeypatch):
    """The URL of ARRAYS in a bucket, for which no variable has the keys."""
    [url] = tn.save(f"{bucket.url}/m.safetensors", ARRAYS)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    return url


@pytest.fixture
def torch():
    pytest.importorskip("tonnage.torch")
    return pytest.importorskip("torch")


@pytest.fixture
def remote(bucket, stored, nowhere, monkeypatch):
    """The only way to `bucket`."""
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    return tn.Remote(endpoint=bucket.endpoint, credentials=lambda: KEYS)


def test_a_remote_is_a_value_that_shows_no_secret():
    headers = {"Authorization": "hunter2"}
    remote = tn.Remote(endpoint="http://me:hunter2@host", headers=headers, connections=3)
    headers.clear()
    assert repr(remote) == (
        "tonnage.Remote(endpoint='http://host', headers={'Authorization': ...}, connections=3)"
    )
    assert repr(tn.Remote(credentials="hunter2".split)) == "tonnage.Remote(credentials=...)"
    assert {pickle.loads(pickle.dumps(remote))} == {remote}
    with pytest.raises(AttributeError):
        remote.connections = 4
    with pytest.raises(TypeError, match=r"lambda: \(key, secret\)"):
        tn.Remote(credentials=KEYS)


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("connections", 0, ValueError),
        ("retries", -1, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "5", TypeError),
        ("max_overread", 0.5, ValueError),
        ("region", 1, TypeError),
    ],
)
def test_a_bad_option_is_named_before_any_request(server, link, name, value, error):
    with pytest.raises(error, match=name):
        tn.open(link, remote=tn.Remote(**{name: value}))
    with pytest.raises(TypeError, match=r"tonnage\.Remote, not dict"):
        tn.open(link, remote={name: value})
    assert not server.requests


def test_a_signed_link_is_kept_and_never_shown(server, link):
    checkpoint = tn.open(link, remote=tn.Remote(headers={"X-Mine": "1"}))
    assert repr(checkpoint) == f"<tonnage.Checkpoint '{server.url}/m.safetensors' of 2 tensors>"
    pickled = pickle.dumps(checkpoint)
    assert_whole(pickle.loads(pickled).load())
    assert {request.headers["X-Mine"] for request in server.requests} == {"1"}
    file = tn.safe_open(link, "np")
    np.testing.assert_equal(file.get_slice("a")[1:, :2], ARRAYS["a"][1:, :2])
    tn.save(server.folder / "m.safetensors", {"a": ARRAYS["b"]})
    for call in (
        lambda: checkpoint["c"],
        lambda: file.get_tensor("c"),
        lambda: pickle.loads(pickled),
    ):
        with pytest.raises((KeyError, ValueError), match=f"{server.url}/m.safetensors") as caught:
            call()
        assert server.signature not in str(caught.value)


@pytest.mark.parametrize("call", [tn.open, tn.load_async])
def test_ctrl_c_ends_an_open(server, link, call):
    times = []

    def interrupt():
        server.stalled.wait()
        times.append(time.monotonic())
        os.kill(os.getpid(), signal.SIGINT)

    server.inject(servers.hang, times=None)
    threading.Thread(target=interrupt, daemon=True).start()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            call(link)
    finally:
        signal.signal(signal.SIGINT, before)
    assert time.monotonic() - times[0] < 5  # A stall would end after 15 s.


def test_credentials_come_in_the_usual_forms(stored):
    key, secret = KEYS
    for given in (
        KEYS,
        [key, secret, None],
        {"AccessKeyId": key, "SecretAccessKey": secret},
        {"aws_access_key_id": key, "aws_secret_access_key": secret},
        types.SimpleNamespace(access_key=key, secret_key=secret, token=None),
    ):
        assert_whole(tn.load(stored, remote=tn.Remote(credentials=lambda given=given: given)))
    with pytest.raises(PermissionError):
        tn.load(stored, remote=tn.Remote(credentials=lambda: None))
    with pytest.raises(TypeError, match="returned a dict with no key and secret") as caught:
        tn.load(stored, remote=tn.Remote(credentials=lambda: {"password": secret}))
    assert secret not in str(caught.value)


def test_the_exception_of_the_credentials_reaches_the_caller(stored):
    remote = tn.Remote(credentials=lambda: 1 / 0)
    for call in (
        lambda: tn.load(stored, remote=remote),
        lambda: tn.load_async(stored, remote=remote).result(),
        lambda: tn.save(stored, ARRAYS, remote=remote),
        lambda: tn.save_async(stored, ARRAYS, remote=remote).result(),
    ):
        with pytest.raises(ZeroDivisionError):
            call()


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Makes these lines the AWS profile in use."""

    def write(*lines):
        (tmp_path / "config").write_text("\n".join(["[profile work]", *lines]))
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
        monkeypatch.setenv("AWS_PROFILE", "work")

    return write


def test_a_profile_gives_what_the_variables_leave_open(
    proxy, stored, nowhere, configure, monkeypatch
):
    keys = f"aws_access_key_id={servers.KEY}", f"aws_secret_access_key={servers.SECRET}"
    configure(*keys, f"endpoint_url={nowhere}", "region=elsewhere")
    assert_whole(tn.load(stored))
    assert "/elsewhere/" not in proxy.requests[-1].headers["Authorization"]

    configure(*keys, f"endpoint_url={proxy.url}", "region=elsewhere")
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.delenv("AWS_REGION")
    monkeypatch.setenv("https_proxy", nowhere)  # Even a wrong endpoint stays on this machine.
    assert tn._remote.settled(stored, None).endpoint == proxy.url
    proxy.inject(servers.status(404), times=None)
    with pytest.raises(FileNotFoundError):
        tn.load(stored)
    assert "/elsewhere/s3/" in proxy.requests[-1].headers["Authorization"]


@pytest.mark.parametrize("kind", ["instance", "container"])
def test_metadata_is_asked_only_on_request(stored, server, configure, monkeypatch, kind):
    role = {"AccessKeyId": servers.KEY, "SecretAccessKey": servers.SECRET, "Token": ""}
    role = json.dumps(role | {"Expiration": "2999-01-01T00:00:00Z"}).encode()
    server.inject(servers.status(200, role), lambda x: x.name.endswith("role"), times=None)
    server.inject(servers.status(200, b"role"), times=None)
    monkeypatch.setenv("AWS_EC2_METADATA_SERVICE_ENDPOINT", server.url)
    if kind == "instance":
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
    else:
        monkeypatch.setenv("AWS_CONTAINER_CREDENTIALS_FULL_URI", f"{server.url}/role")
    with pytest.raises(PermissionError, match='credentials="instance"'):
        tn.load(stored)
    source = "Ec2InstanceMetadata" if kind == "instance" else "EcsContainer"
    configure("role_arn=arn:aws:iam::123456789012:role/x", f"credential_source={source}")
    with pytest.raises(PermissionError, match=r'credential_source.*credentials="instance"'):
        tn.load(stored)
    assert not server.requests

    configure()
    for _ in range(2):
        assert_whole(tn.load(stored, remote=tn.Remote(credentials="instance")))
    assert sum(request.name.endswith("role") for request in server.requests) == 1


def test_botocore_is_optional_and_imported_only_for_need(bucket, link, tmp_path):
    code = """
        import os, sys, tonnage as tn

        def error_of(**options):
            try:
                tn.load(url, **options)
            except Exception as error:
                return error

        [url] = tn.save(sys.argv[2] + "/m.safetensors", tn.load(sys.argv[1]))
        assert "botocore" not in sys.modules
        sys.modules["botocore"] = None
        del os.environ["AWS_ACCESS_KEY_ID"], os.environ["AWS_SECRET_ACCESS_KEY"]
        assert isinstance(error_of(), PermissionError)
        print(error_of(remote=tn.Remote(credentials="instance")))
    """
    assert "pip install 'tonnage[s3]'" in run(tmp_path, code, link, bucket.url)


def test_the_drop_ins_for_safetensors_take_a_remote(torch, bucket, remote):
    from torch_support import Tied, assert_same, ours

    model, url = Tied().eval(), f"{bucket.url}/tied.safetensors"
    ours.save_model(model, url, remote=remote)
    loaded = Tied()
    assert ours.load_model(loaded, url, remote=remote) == (set(), [])
    assert_same(loaded.state_dict(), model.state_dict())
    tensors = ours.load_file(url, remote=remote)
    assert_same(ours.load(url, remote=remote), tensors)
    assert_same(tn.safe_open(url, "pt", backend="mmap", remote=remote).get_tensors(), tensors)
    with torch.device("meta"):
        empty = Tied().eval()
    with ours.offload(empty, "cpu", checkpoint=url, remote=remote), torch.no_grad():
        assert_same(empty(tokens := torch.tensor([1, 3])), model(tokens))
    copies = tn.open(url, remote=remote).save(f"{bucket.url}/copy/", remote=remote)
    assert copies == [f"{bucket.url}/copy/model.safetensors"]


@pytest.mark.parametrize("is_zip", [True, False])
def test_torch_load_takes_from_a_url_what_it_takes_from_a_file(torch, bucket, remote, is_zip):
    from torch_support import assert_same, ours

    url, x = f"{bucket.url}/last.pt", torch.arange(60_000.0)
    state = {"x": x, "view": x[5:9], "sparse": torch.eye(3).to_sparse(), "step": 7}
    ours.save(state, url, _use_new_zipfile_serialization=is_zip, remote=remote)
    assert bucket.get("last.pt").startswith(b"PK") == is_zip
    assert_same(torch.load(io.BytesIO(bucket.get("last.pt"))), state)
    for options in {}, {"mmap": True}, {"weights_only": False, "mmap": True}:
        assert_same(ours.load(url, remote=remote, **options), state)

    ours.save_async({"args": argparse.Namespace(lr=1), "x": x}, url, remote=remote).result()
    with pytest.raises(pickle.UnpicklingError, match="Namespace"):
        ours.load(url, remote=remote)
    assert ours.load(url, weights_only=False, remote=remote)["args"].lr == 1
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert ours.load(url, remote=remote)["args"].lr == 1


def test_a_save_to_http_is_refused_and_makes_no_local_file(torch, server, link, monkeypatch):
    from torch_support import ours

    monkeypatch.chdir(server.folder)
    for save in ours.save, ours.save_async, ours.save_file:
        with pytest.raises(ValueError, match="s3://") as caught:
            save({"x": torch.ones(1)}, link)
        assert server.signature not in str(caught.value)
    assert [path.name for path in server.folder.iterdir()] == ["m.safetensors"]


def test_dcp_saves_to_a_bucket_and_reads_only_what_it_needs(torch, bucket, proxy, tmp_path):
    from test_torch_dcp import assert_same, dcp, ours, state_on

    url = f"{bucket.url}/step"
    dcp.save(state_on("cpu", 0), storage_writer=ours.Writer(url))
    with pytest.raises(dcp.CheckpointException, match="already exists"):
        dcp.save(state_on("cpu", 0), storage_writer=ours.Writer(url, overwrite=False))
    state = state_on("cpu", 1)
    dcp.async_save(state, checkpoint_id=url + "/", storage_writer=ours.Writer(tmp_path)).result()
    assert len(bucket.names()) == 2
    dcp.load(loaded := state_on("cpu", 2), checkpoint_id=url, storage_reader=ours.Reader(tmp_path))
    assert_same(loaded, state)
    dcp.load(loaded := state_on("cpu", 2), checkpoint_id=bucket.download("step/", tmp_path / "a"))
    assert_same(loaded, state)
    before = proxy.sent
    dcp.load(few := {"seed": 0, "scalar": torch.tensor(0)}, storage_reader=ours.Reader(url))
    assert few == {"seed": 1, "scalar": 1}
    assert proxy.sent - before < len(bucket.get(bucket.names()[-1])) / 10


RANKS = """
    import os, sys
    import tonnage as tn, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
    from tonnage.torch.dcp import Reader, Writer
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    def work(rank, folder, url, endpoint, *keys):
        os.environ["GLOO_SOCKET_IFNAME"] = "lo"
        dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
        remote = tn.Remote(endpoint=endpoint, credentials=lambda: keys)
        mesh, whole = init_device_mesh("cpu", [2]), torch.arange(48.0).view(6, 8)
        rows = DTensor.from_local(whole.chunk(2)[rank], mesh, [Shard(0)])
        dcp.save({"w": -rows, "step": 1}, storage_writer=Writer(url, remote=remote))
        dcp.async_save({"w": rows, "step": 2}, storage_writer=Writer(url, remote=remote)).result()
        state = {"w": DTensor.from_local(torch.zeros(6, 4), mesh, [Shard(1)]), "step": 0}
        dcp.load(state, storage_reader=Reader(url, remote=remote))
        assert state["step"] == 2 and state["w"].to_local().equal(whole.chunk(2, 1)[rank])
        dist.destroy_process_group()

    torch.multiprocessing.start_processes(work, sys.argv[1:], 2, start_method="fork")
"""


def test_two_ranks_save_rows_and_load_columns(torch, bucket, remote, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    run(tmp_path, RANKS, tmp_path, url := f"{bucket.url}/step", bucket.endpoint, *KEYS)
    assert len(bucket.names("step/")) == 3
    assert host(tn.open(url, remote=remote)["w"]).ravel().tolist() == list(range(48))


def test_from_pretrained_takes_a_bucket(torch, bucket, remote, tmp_path):
    from tiny_models import llama, transformers
    from tonnage.transformers import from_pretrained

    model, inputs = llama()
    model.generation_config.max_new_tokens = 5
    model.save_pretrained(tmp_path / "saved", max_shard_size="50KB", variant="v")
    url, auto = (
        bucket.upload(tmp_path / "saved", "models/llama/"),
        transformers.AutoModelForCausalLM,
    )
    for name, options in (url, {}), (f"{bucket.url}/models", {"subfolder": "llama"}):
        loaded = from_pretrained(auto, name, "cpu", variant="v", remote=remote, **options)
        assert loaded(**inputs).logits.equal(model(**inputs).logits)
        assert (
            loaded.name_or_path == loaded.config.name_or_path == loaded.model.name_or_path == name
        )
        assert loaded.generation_config.max_new_tokens == 5
    with pytest.raises(FileNotFoundError, match=f"{bucket.url}/none/config.json") as caught:
        from_pretrained(auto, f"{bucket.url}/none", "cpu", remote=remote)
    assert caught.value.errno == errno.ENOENT


def command(*arguments):
    return [Path(tn.__file__).with_name("bin") / "tonnage", *map(str, arguments)]


def test_the_command_takes_urls_and_prints_no_signature(server, link, bucket):
    def output(status, *arguments):
        done = subprocess.run(command(*arguments), capture_output=True, text=True)
        assert done.returncode == status, done.stderr
        assert server.signature not in done.stdout + done.stderr
        return done.stdout + done.stderr

    plain, copy = f"{server.url}/m.safetensors", f"{bucket.url}/copy/"
    for form in [], ["--json"]:
        assert plain in output(0, "inspect", link, *form)
        assert plain in output(0, "load", link, "--connections", 2, *form)
        assert copy in output(0, "convert", link, copy, "--only", "a", "--force", *form)
        assert plain in output(1, "diff", link, copy, *form)
    assert plain in output(1, "inspect", "one", link)
    assert plain in output(1, link)
    assert plain in output(1, "load", link, "--keep", "typo", "--dtype", "fp16")
    assert "s3://" in output(1, "convert", copy, link)
    assert "no variant" in output(1, "convert", copy[:-1], copy, "--variant", "v")
    assert "makes one" in output(0, "convert", link, copy, "--variant", "v")
    assert_whole(tn.load(copy, variant="v"))


@pytest.mark.parametrize("verb", ["convert", "diff"])
def test_ctrl_c_ends_the_command_while_it_waits(server, tmp_path, verb):
    [local] = tn.save(server.folder / "m.safetensors", {"x": np.zeros(4 << 20, "uint8")})
    url = f"{server.url}/m.safetensors"
    server.inject(servers.stall(1 << 20), times=None)
    server.inject(servers.hang, lambda request: request.start > 1 << 20, times=None)
    server.faults.reverse()
    paths = (url, tmp_path / "out.safetensors") if verb == "convert" else (local, url)
    with subprocess.Popen(command(verb, *paths), env=environment()) as child:
        try:
            assert server.stalled.wait(30)
            child.send_signal(signal.SIGTERM)  # A test's child may have SIGINT ignored.
            assert child.wait(5) == -signal.SIGTERM
        finally:
            child.kill()
    assert not list(tmp_path.glob("*out*"))


def test_the_manuals_examples_run(torch, hub, bucket):
    from tiny_models import llama

    llama()[0].save_pretrained(hub.commit(test_manual.HUB_NAME))
    page = test_manual.ROOT / "docs/remote.md"
    code = test_manual.program(page, has_gpu=False).replace("s3://my-bucket", bucket.url)
    exec(compile(code, page, "exec"), {})
    assert {"last.pt", "smol/config.json", "step-1000/.metadata"} <= set(bucket.names())
