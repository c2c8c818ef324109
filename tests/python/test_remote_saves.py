"""Saves to s3://. boto3 fetches what they wrote, and other tools read it."""

import base64
import io
import itertools
import json
import pathlib
import signal
import subprocess
import threading
import zlib

import numpy as np
import pytest
import safetensors.numpy
import servers
import tonnage as tn
from remote_support import INDEX, LARGE, SMALL, SMALL_FILE, error_of, holds, weights, write_shards
from support import RUNS_ALL, environment, host, python

LOCK = "m/.tonnage-lock"
ONCE = tn.Remote(retries=0)
HUGE = weights(2, count=6)  # Several parts.
ERROR = b"<Error><Code>InternalError</Code><Message>Try again.</Message></Error>"
STEPS = {
    "start": lambda request: request.command == "POST" and "uploads" in request.query,
    "part": lambda request: request.query.get("partNumber") == "2",
    "completion": lambda request: request.command == "POST" and "uploadId" in request.query,
}


def stored(bucket, prefix="m/"):
    """The tensors that transformers would find: it prefers a single file to an index."""
    files = ["model.safetensors"]
    if prefix + files[0] not in bucket.names(prefix):
        files = set(json.loads(bucket.get(prefix + INDEX))["weight_map"].values())
    shards = [safetensors.numpy.load(bucket.get(prefix + file)) for file in files]
    return {name: x for shard in shards for name, x in shard.items()}


def contents(bucket):
    return {key: bucket.get(key) for key in bucket.names()}


def is_write(request):
    return request.command not in ("GET", "HEAD")


@pytest.mark.parametrize("arrays", [SMALL, HUGE], ids=["small", "in parts"])
def test_a_save_has_the_bytes_of_a_local_one_and_sends_checksums(
    arrays, bucket, proxy, device, tmp_path
):
    sums = []

    def check(request):
        crc = base64.b64encode(zlib.crc32(request.body).to_bytes(4, "big")).decode()
        sums.append(request.headers["x-amz-checksum-crc32"] == crc)

    proxy.inject(check, lambda request: request.command == "PUT", None)
    on_device, url = tn.load(safetensors.numpy.save(arrays), device), f"{bucket.url}/a.safetensors"
    assert tn.save(url, on_device, {"step": "7"}) == [url]
    tn.save(tmp_path / "a.safetensors", on_device, {"step": "7"})
    assert contents(bucket) == {"a.safetensors": (tmp_path / "a.safetensors").read_bytes()}
    assert holds(safetensors.numpy.load(bucket.get("a.safetensors")), arrays)
    assert all(sums)
    assert len(sums) > 1 if arrays is HUGE else len(sums) == 1
    assert not bucket.uploads()


@pytest.mark.parametrize("connections", [1, 96])
def test_parts_are_right_whether_they_are_sent_in_place_or_from_a_buffer(connections, bucket):
    flat = np.random.default_rng(0).integers(256, size=48 << 20, dtype="uint8")
    cuts = [0, 7, 17 << 20, 22 << 20, (22 << 20) + 1, 30 << 20, 48 << 20]
    arrays = {f"w{at}": flat[a:b] for at, (a, b) in enumerate(itertools.pairwise(cuts))}
    arrays |= {"w2.apart": flat[: 11 << 20].copy(), "w3.reversed": flat[3 << 20 :: -1]}
    for shard_bytes in None, 25_000_000:
        remote = tn.Remote(connections=connections)
        tn.save(f"{bucket.url}/m/", arrays, shard_bytes=shard_bytes, remote=remote)
        assert holds(stored(bucket), arrays)


def test_parts_upload_at_the_same_time(bucket, proxy):
    both = threading.Barrier(2, timeout=20)
    proxy.inject(lambda _: both.wait(), lambda request: "partNumber" in request.query, 2)
    tn.save(f"{bucket.url}/m/", HUGE, remote=tn.Remote(timeout=60))
    assert not both.broken


def test_a_save_converts_rearranges_and_checks_as_a_local_one_does(bucket):
    tn.save(f"{bucket.url}/m/", {name: x.T for name, x in HUGE.items()}, dtype="float64")
    expected = {k: x.T.astype("float64") if x.dtype.kind == "f" else x for k, x in HUGE.items()}
    assert holds(stored(bucket), expected)
    tn.save(f"{bucket.url}/w.npy", {"w": LARGE["w0"]})
    assert holds({"w": np.load(io.BytesIO(bucket.get("w.npy")))}, {"w": LARGE["w0"]})
    with pytest.raises(ValueError, match="too large"):
        tn.save(f"{bucket.url}/m/", HUGE | {"too large": np.full(3, 1e9, "f")}, dtype="float16")
    assert holds(stored(bucket), expected)
    assert not bucket.uploads()


def test_a_background_save_holds_the_values_of_its_call(bucket, proxy, device):
    arrays = tn.load(safetensors.numpy.save(HUGE), device)
    proxy.inject(lambda _: proxy.released.wait(), is_write, None)
    job = tn.save_async(f"{bucket.url}/m/", arrays, shard_bytes=13_000_000)
    for x in arrays.values():
        x.fill_(0)
    assert not job.done()
    proxy.released.set()
    assert sorted(job.result()) == [f"{bucket.url}/{key}" for key in bucket.names()]
    assert holds(stored(bucket), HUGE)


def test_saves_replace_what_they_would_on_a_disk(bucket, tmp_path):
    folder = tmp_path / "m"
    write_shards(folder / "sub", SMALL)
    (folder / "other.safetensors").write_bytes(SMALL_FILE)
    (folder / "notes.txt").write_text("mine")
    url, refused = bucket.upload(folder, "m/"), []
    for seed, (path, options) in enumerate(
        [
            ("", {"shard_bytes": 70_000}),
            ("model-00001-of-00002.safetensors", {}),
            ("", {"variant": "fp16"}),
            ("model.safetensors", {}),
            ("", {}),
        ]
    ):
        outcomes = []
        for place in f"{folder}/", url:
            try:
                files = tn.save(place + path, weights(seed, rows=8), **options)
                outcomes.append([file.removeprefix(place) for file in files])
            except (ValueError, OSError) as error:
                outcomes.append(type(error))
                refused.append(path)
        assert outcomes[0] == outcomes[1], seed
        files = [path for path in folder.rglob("*") if path.is_file() and path.name[0] != "."]
        assert contents(bucket) == {str(x.relative_to(tmp_path)): x.read_bytes() for x in files}
    assert "model-00001-of-00002.safetensors" in refused


def test_shards_never_take_the_names_of_those_that_they_replace(bucket):
    names = []
    for seed in range(3):
        files = tn.save(f"{bucket.url}/m/", arrays := weights(seed, rows=8), shard_bytes=40_000)
        assert sorted(files) == [f"{bucket.url}/{key}" for key in bucket.names()]
        assert holds(stored(bucket), arrays)
        names.append(set(files[:-1]))
    assert f"{bucket.url}/m/model-00001-of-00003.safetensors" in names[0]
    assert len(set.union(*names)) == 9


def test_background_saves_of_shards_queue_up_and_the_latest_wins(bucket, proxy):
    proxy.inject(lambda _: proxy.released.wait(), is_write, None)
    states = [weights(seed, rows=8) for seed in range(3)]
    jobs = [tn.save_async(f"{bucket.url}/m/", each, shard_bytes=40_000) for each in states]
    proxy.released.set()
    files = [job.result(60) for job in jobs][-1]
    assert sorted(files) == [f"{bucket.url}/{key}" for key in bucket.names()]
    assert holds(stored(bucket), states[-1])


@pytest.mark.skipif(not RUNS_ALL, reason="only `make test-all` waits for a lease to end")
@pytest.mark.parametrize("replaces", [False, True])
def test_a_save_that_loses_its_turn_leaves_the_next_ones_checkpoint(replaces, bucket, proxy):
    url, latest = f"{bucket.url}/m/", weights(2, rows=8)
    if replaces:
        tn.save(url, SMALL, shard_bytes=40_000)

    def is_cut_off(request):
        if request.command == "PUT" and "-00002-" in request.name:
            proxy.stalled.set()
        return proxy.stalled.is_set() and not proxy.released.is_set()

    proxy.inject(servers.hang_up, is_cut_off, None)
    first = tn.save_async(url, weights(1, rows=8), shard_bytes=40_000, remote=tn.Remote(retries=99))
    assert proxy.stalled.wait(60)
    direct = tn.Remote(endpoint=bucket.endpoint)
    tn.save(url, latest, shard_bytes=40_000, remote=direct)
    with pytest.raises(RuntimeError, match="lost its turn"):
        first.result(60)
    proxy.released.set()
    assert holds(stored(bucket), latest)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_url_that_pathlib_has_damaged_makes_no_local_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    damaged = pathlib.Path("s3://bucket/m")
    for call, *arguments in [tn.load], [tn.save, SMALL], [tn.save_async, SMALL]:
        with pytest.raises(ValueError, match="two slashes"):
            call(damaged, *arguments)
    dcp = pytest.importorskip("torch.distributed.checkpoint")
    from tonnage.torch.dcp import Writer

    with pytest.raises(dcp.CheckpointException, match="two slashes"):
        dcp.save({"step": 1}, storage_writer=Writer(damaged), no_dist=True)
    assert not list(tmp_path.iterdir())


def test_shards_that_a_kill_left_go_once_no_save_can_be_using_them(bucket, proxy):
    bucket.put(left := "m/model-00001-of-00003.safetensors", SMALL_FILE)
    tn.save(f"{bucket.url}/m/", SMALL, shard_bytes=40_000)
    assert bucket.get(left) == SMALL_FILE

    def as_if_older(request):
        status, headers, body = request.server.forward(request)
        request.reply(status, headers | {"Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}, body)

    proxy.inject(as_if_older, lambda request: request.name.endswith(left), None)
    files = tn.save(f"{bucket.url}/m/", SMALL, shard_bytes=40_000)
    assert sorted(files) == [f"{bucket.url}/{key}" for key in bucket.names()]


def test_saves_to_one_folder_take_turns(bucket, proxy):
    if bucket.store.kind == "garage":
        pytest.skip("Garage ignores the conditions of a PUT")
    bucket.put(LOCK, b"another's")
    job = tn.save_async(f"{bucket.url}/m/", SMALL, shard_bytes=40_000)
    servers.wait_until(lambda: sum(x.status == 412 for x in proxy.requests) > 1)
    assert bucket.names() == [LOCK]
    if not RUNS_ALL:  # Otherwise it takes over, as after a kill, in ten seconds.
        bucket.client.delete_object(Bucket=bucket.name, Key=LOCK)
    assert sorted(job.result(60)) == [f"{bucket.url}/{key}" for key in bucket.names()]
    assert holds(stored(bucket), SMALL)


def test_a_save_over_its_own_source_must_lose_nothing(bucket):
    url = bucket.put("m/model.safetensors", safetensors.numpy.save(HUGE))
    with pytest.raises(ValueError, match="force"):
        tn.open(url, only="w1").save(url)
    for shard_bytes in 13_000_000, 13_000_000, None:
        tn.open(f"{bucket.url}/m").save(f"{bucket.url}/m/", shard_bytes=shard_bytes)
        assert holds(stored(bucket), HUGE)
    tn.open(f"{bucket.url}/m", only="w1").save(f"{bucket.url}/m/", force=True)
    assert holds(stored(bucket), {"w1": HUGE["w1"]})


@pytest.mark.filterwarnings("ignore")
def test_a_models_folder_converts_from_and_to_a_bucket(bucket, server, tmp_path, device):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 32, "hidden_size": 128, "intermediate_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=2)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "m", max_shard_size="300KB")
    (tmp_path / "m/tokenizer.json").write_text("{}")
    (tmp_path / "m/1_Pooling").mkdir()
    (tmp_path / "m/1_Pooling/config.json").write_text("{}")

    def files(folder):
        found = [path for path in folder.rglob("*") if path.is_file() and path.name[0] != "."]
        return {path.relative_to(folder): path.read_bytes() for path in found}

    tn.open(tmp_path / "m").save(half := server.folder / "half", dtype="bf16")
    tn.open(tmp_path / "m").save(f"{bucket.url}/up/", dtype="bf16")
    tn.open(bucket.upload(tmp_path / "m")).save(f"{bucket.url}/across", dtype="bf16")
    for way in "up/", "across/":
        assert files(bucket.download(way, tmp_path / way)) == files(half)
    tn.open(tmp_path / "m").save(expected := server.folder / "fp8", quantize="fp8-block")
    tn.open(f"{bucket.url}/model").save(tmp_path / "down", quantize="fp8-block")
    assert files(tmp_path / "down") == files(expected)
    with pytest.raises(ValueError, match="save to a local path"):
        tn.open(tmp_path / "m").save(f"{bucket.url}/fp8/", quantize="fp8-block")
    assert (tmp_path / "across/tokenizer.json").exists()
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "across")
    assert str(model.dtype) == "torch.bfloat16"
    decoded = {k: host(x) for k, x in tn.load(expected, dequantize=True).items()}
    assert decoded.keys() == model.state_dict().keys()
    for url in bucket.upload(expected, "fp8/"), f"{server.url}/fp8/":
        assert holds(tn.load(url, device, dequantize=True), decoded)


def lose_the_reply(request):
    request.server.forward(request)
    servers.hang_up(request)


def flip_a_bit(request):
    request.body = request.body[:-1] + bytes([request.body[-1] ^ 1])


@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("start", servers.status(503)),
        ("part", servers.status(429)),
        ("part", servers.hang_up),
        ("part", lose_the_reply),
        ("part", flip_a_bit),
        ("completion", servers.status(200, b" \n " + ERROR)),
        ("completion", lose_the_reply),
    ],
)
def test_a_passing_fault_in_an_upload_is_retried(step, fault, bucket, proxy):
    proxy.inject(fault, STEPS[step])
    tn.save(f"{bucket.url}/m/", HUGE)
    assert proxy.faults[0][2] == 0
    assert holds(stored(bucket), HUGE)
    assert not bucket.uploads()


@pytest.mark.parametrize("shard_bytes", [None, 20_000_000])
@pytest.mark.parametrize(
    ("step", "fault"),
    [
        ("start", servers.status(403)),
        ("part", servers.status(500)),
        ("part", flip_a_bit),
        ("completion", servers.status(200, ERROR)),
        ("completion", servers.status(200)),
    ],
)
def test_a_failed_save_aborts_its_uploads_and_changes_nothing(
    step, fault, shard_bytes, bucket, proxy
):
    bucket.put("m/model.safetensors", SMALL_FILE)
    proxy.inject(fault, STEPS[step], None)
    url = f"{bucket.url}/m/"
    assert url in error_of(OSError, tn.save, url, HUGE, shard_bytes=shard_bytes, remote=ONCE)
    assert contents(bucket) == {"m/model.safetensors": SMALL_FILE}
    assert not bucket.uploads()


def test_a_cancel_ends_a_stalled_save_and_aborts_its_uploads(bucket, proxy):
    proxy.inject(servers.hang, STEPS["part"], None)
    job = tn.save_async(f"{bucket.url}/m/", HUGE, remote=tn.Remote(timeout=600))
    assert proxy.stalled.wait(60)
    job.cancel()
    with pytest.raises(RuntimeError, match="cancelled"):
        job.result(5)
    assert (bucket.names(), bucket.uploads()) == ([], [])


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_signal_during_an_upload_leaves_the_old_checkpoint(number, bucket, proxy, tmp_path):
    code = """
        import numpy as np, signal, sys, tonnage as tn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        tn.save(sys.argv[1], {"w": np.ones((6000, 1024), "float32")})
    """
    url = bucket.put("m/model.safetensors", SMALL_FILE)
    proxy.inject(servers.hang, STEPS["part"], None)
    with subprocess.Popen(python(tmp_path, code, url), env=environment()) as child:
        try:
            assert proxy.stalled.wait(60)
            child.send_signal(number)
            assert child.wait(5) == -number
        finally:
            child.kill()
    assert contents(bucket) == {"m/model.safetensors": SMALL_FILE}
    assert number == signal.SIGKILL or not bucket.uploads()


LAYOUTS = {"file": None, "2 shards": 70_000, "3 shards": 40_000}
CHANGES = [("2 shards", "2 shards"), ("file", "2 shards"), ("2 shards", "file")]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("ending", ["kill", "error"])
@pytest.mark.parametrize(
    ("old", "new"), list(itertools.product(LAYOUTS, LAYOUTS)) if RUNS_ALL else CHANGES
)
def test_a_save_that_ends_at_any_request_leaves_a_whole_checkpoint(old, new, ending, bucket, proxy):
    """To the store, a kill is a client none of whose requests arrive any more."""
    url, before, after = f"{bucket.url}/m/", SMALL, weights(1, rows=8)
    for allowed in itertools.count():
        proxy.faults.clear()
        bucket.client.delete_object(Bucket=bucket.name, Key=LOCK)  # It would hold for ten seconds.
        tn.save(url, before, shard_bytes=LAYOUTS[old])
        proxy.inject(lambda request: None, is_write, allowed)
        proxy.inject(servers.status(400), is_write, None if ending == "kill" else 1)
        proxy.requests.clear()
        try:
            tn.save(url, after, shard_bytes=LAYOUTS[new], remote=ONCE)
            possible = [after]
        except OSError:
            possible = [before, after]
        for found in stored(bucket), tn.load(url):
            assert any(holds(found, arrays) for arrays in possible), allowed
        if sum(map(is_write, proxy.requests)) <= allowed:
            break
    assert allowed > 0
