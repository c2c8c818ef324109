"""Loads from http:// and https://: what arrives, how many bytes that takes, and what is safe."""

import base64
import contextlib
import itertools
import json
import threading
import time
import zlib

import numpy as np
import pytest
import safetensors.numpy
import servers
import test_gguf
import tonnage as tn
from remote_support import (
    INDEX,
    LARGE,
    LARGE_FILE,
    SMALL,
    SMALL_FILE,
    error_of,
    holds,
    is_past_the_header,
    put,
    weights,
    write_shards,
)
from support import run

HEADER_ALLOWANCE = 256 << 10  # An open may read this far, since it can't know the header's size.
TOKEN = "Bearer 0pen-sesame"
WITH_TOKEN = tn.Remote(headers={"Authorization": TOKEN, "X-Api-Key": TOKEN})


def test_a_file_loads_each_way(server, device):
    url = put(server, LARGE_FILE)
    assert holds(tn.load(url, device), LARGE)
    assert server.sent < len(LARGE_FILE) + HEADER_ALLOWANCE
    assert holds(tn.load_async(url, device).result(), LARGE)
    assert holds(tn.load(url, mmap=True), LARGE)
    with tn.open(url) as checkpoint:
        assert holds(dict(checkpoint.items(device)), LARGE)
        parts = {
            "narrow": checkpoint.read("w1", device, "float16", slice=(0, 3, 90)),
            "rows": checkpoint.read("w2", device, rows=[900, 2, 2]),
        }
    expected = {"narrow": LARGE["w1"][3:90].astype("float16"), "rows": LARGE["w2"][[900, 2, 2]]}
    assert holds(parts, expected)


def write_gguf(path, arrays, **options):
    test_gguf.write(path, {name: (x, None) for name, x in arrays.items()}, **options)


def write_torch(path, arrays, **options):
    torch = pytest.importorskip("torch")
    torch.save({name: torch.from_numpy(x) for name, x in arrays.items()}, path, **options)


def write_distributed(path, arrays):
    torch, dcp = map(pytest.importorskip, ["torch", "torch.distributed.checkpoint"])
    state = {name: torch.from_numpy(x) for name, x in arrays.items()}
    dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2), no_dist=True)


FORMATS = {
    "a.safetensors": lambda path, arrays: safetensors.numpy.save_file(arrays, path),
    "shards/": write_shards,
    f"shards/{INDEX}": lambda path, arrays: write_shards(path.parent, arrays),
    "a.pt": write_torch,
    "legacy.pt": lambda path, x: write_torch(path, x, _use_new_zipfile_serialization=False),
    "step-1/": write_distributed,
    "a.gguf": write_gguf,
    "a-00001-of-00003.gguf": lambda path, x: write_gguf(
        path.with_name("a.gguf"), x, split_max_tensors=1
    ),
    "a.npz": lambda path, arrays: np.savez(path, **arrays),
    "deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
    "w0.npy": lambda path, arrays: np.save(path, arrays["w0"]),
}


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("name", FORMATS)
def test_each_format_loads_from_each_kind_of_store(name, serve, bucket, hub, device):
    arrays = {key: LARGE[key][:100] for key in (["w0"] if "npy" in name else ["w0", "w1", "w2"])}
    folder = hub.commit("org/name")
    FORMATS[name](folder / name, arrays)
    for place in (
        f"{serve().url}/{folder.name}/",
        f"{serve(ranges=False).url}/{folder.name}/",
        bucket.upload(folder),
        "hf://org/name/",
    ):
        assert holds(tn.load(place + name, device), arrays), place


@pytest.mark.parametrize("name", ["a.safetensors", "shards/", "a.pt", "a.gguf", "a.npz"])
def test_an_open_reads_only_headers_and_only_reads_no_other_tensor(name, server):
    arrays = weights(count=5)
    del arrays["none"], arrays["small"]
    FORMATS[name](server.folder / name, arrays)
    listed = tn.open(f"{server.url}/{name}").tensors
    assert {key: x.shape for key, x in listed.items()} == {k: x.shape for k, x in arrays.items()}
    assert server.sent < 0.05 * sum(x.nbytes for x in arrays.values())
    server.requests.clear()
    chosen = {key: arrays[key] for key in ("w1", "w3")}
    assert holds(tn.load(f"{server.url}/{name}", only="w[13]"), chosen)
    assert server.sent <= 1.2 * sum(x.nbytes for x in chosen.values())


@pytest.mark.parametrize(("axis", "ranks"), [(0, 2), (0, 8), (1, 2), (1, 8)])
def test_a_ranks_slice_transfers_little_more_than_it_needs(axis, ranks, server, device):
    whole = LARGE["w0"].reshape(64, -1)
    checkpoint = tn.open(put(server, safetensors.numpy.save({"w": whole})))
    server.requests.clear()
    share = whole.shape[axis] // ranks
    part = checkpoint.read("w", device, slice=(axis, share, 2 * share))
    assert holds({"w": part}, {"w": np.split(whole, ranks, axis)[1]})
    assert server.sent <= 1.2 * part.nbytes


def test_a_larger_overread_fetches_columns_in_few_requests(server):
    checkpoint = tn.open(put(server, LARGE_FILE), remote=tn.Remote(max_overread=2.5))
    assert holds({"w": checkpoint.read("w1", slice=(1, 0, 512))}, {"w": LARGE["w1"][:, :512]})
    assert len(server.requests) < 32


def test_many_small_tensors_share_requests(server):
    arrays = {f"w{at}": x for at, x in enumerate(LARGE["w0"])}
    assert holds(tn.load(put(server, safetensors.numpy.save(arrays))), arrays)
    assert len(server.requests) < 32


@pytest.mark.parametrize("connections", [1, 3])
def test_requests_overlap_up_to_the_number_of_connections(connections, server):
    arrays, waiting, most = weights(count=8), set(), []

    def linger(request):
        waiting.add(request)
        most.append(len(waiting))
        time.sleep(0.05)
        waiting.remove(request)

    url = put(server, safetensors.numpy.save(arrays))
    server.inject(linger, times=None)
    assert holds(tn.load(url, remote=tn.Remote(connections=connections)), arrays)
    assert min(connections, 2) <= max(most) <= connections


@pytest.mark.parametrize("etags", ["strong", "weak", None])
def test_a_server_without_ranges_sends_a_whole_load_about_once(etags, serve, device):
    server = serve(ranges=False, etags=etags)
    assert holds(tn.load(put(server, LARGE_FILE), device), LARGE)
    assert len(server.requests) <= 2


def test_threads_and_a_forked_child_can_share_an_open_checkpoint(server, tmp_path):
    checkpoint, results = tn.open(url := put(server, LARGE_FILE)), []
    threads = [threading.Thread(target=lambda: results.append(checkpoint.load())) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [holds(loaded, LARGE) for loaded in results] == [True] * 3
    code = """
        import os, sys, zlib, tonnage as tn
        checkpoint = tn.open(sys.argv[1])
        checkpoint["w0"]
        child = os.fork()
        os.write(1, b"%d " % zlib.crc32(checkpoint["w1"].tobytes()))
        sys.exit(child and os.wait()[1])
    """
    assert run(tmp_path, code, url).split() == [str(zlib.crc32(LARGE["w1"]))] * 2


def test_a_load_writes_no_file(server, tmp_path):
    code = """
        import resource, sys, tonnage as tn
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        print(len(tn.load(sys.argv[1])))
    """
    assert run(tmp_path, code, put(server, LARGE_FILE)) == str(len(LARGE))


@pytest.mark.parametrize(("size", "cause"), [(0, ""), (-1, "complete")])
def test_a_file_that_is_cut_short_is_an_error_that_names_it(size, cause, server):
    with pytest.raises(ValueError, match=f"{server.url}/model.safetensors.*{cause}"):
        tn.load(put(server, SMALL_FILE[:size]))


def test_a_folder_without_a_checkpoint_is_not_found(server):
    assert f"{server.url}/empty" in error_of(FileNotFoundError, tn.load, f"{server.url}/empty/")


def test_a_save_goes_only_to_a_bucket(server, hub):
    for url in f"{server.url}/a.safetensors", "hf://org/name/a.safetensors":
        assert "s3://" in error_of((ValueError, OSError), tn.save, url, SMALL)
    assert {request.command for request in server.requests + hub.requests} <= {"GET"}


@pytest.mark.parametrize(
    "options",
    [
        {"connections": 0},
        {"connections": 257},
        {"timeout": 0},
        {"max_overread": 0.5},
        {"headers": {"X-Key": "a\r\nHost: b"}},
    ],
    ids=str,
)
def test_options_that_make_no_sense_are_refused(options, server):
    with pytest.raises(ValueError, match=r"connections|timeout|overread|header"):
        tn.load(put(server, SMALL_FILE), remote=tn.Remote(**options))
    assert not server.requests


def test_tls_is_verified(serve, certificate, request):
    server = serve(tls=certificate)
    url = put(server, LARGE_FILE)
    assert "certificate" in error_of(OSError, tn.load, url, remote=WITH_TOKEN)
    request.getfixturevalue("trusted")
    assert "certificate" in error_of(OSError, tn.load, url.replace("127.0.0.1", "localhost"))
    assert not server.requests
    assert holds(tn.load(url), LARGE)


@pytest.mark.parametrize("code", [301, 302, 303, 307, 308])
def test_headers_follow_a_redirect_only_within_their_host(code, serve):
    first, other = serve(), serve()
    put(other, LARGE_FILE)
    moved = servers.status(code, Location="../model.safetensors")
    first.inject(moved, lambda request: request.name == "old/name", None)
    first.inject(servers.redirect(other.url, code), times=None)
    assert holds(tn.load(f"{first.url}/old/name", remote=WITH_TOKEN), LARGE)
    assert [x.headers["Authorization"] for x in first.requests] == [TOKEN] * 2  # The link is kept.
    assert not any("sesame" in str(x.headers) for x in other.requests)


def test_a_password_in_a_url_stays_with_its_host_and_out_of_messages(serve):
    first, other = serve(), serve()
    url = put(first, SMALL_FILE).replace("//", "//me:sesame@")
    first.inject(servers.redirect(other.url))
    assert holds(tn.load(url), SMALL)
    basic = f"Basic {base64.b64encode(b'me:sesame').decode()}"
    assert first.requests[0].headers["Authorization"] == basic
    assert not any("Authorization" in x.headers for x in other.requests)
    assert "sesame" not in error_of(FileNotFoundError, tn.load, url + "x")


def test_a_redirect_from_https_to_http_is_refused(serve, trusted):
    secure, plain = serve(tls=trusted), serve()
    secure.inject(servers.redirect(plain.url), times=None)
    assert "https" in error_of(OSError, tn.load, put(secure, SMALL_FILE), remote=WITH_TOKEN)
    assert not plain.requests


def test_a_redirect_to_a_local_file_or_in_a_circle_is_refused(server):
    url = put(server, SMALL_FILE)
    for target in f"file://{server.folder}", server.url:
        server.faults.clear()
        server.inject(servers.redirect(target), times=None)
        assert "redirect" in error_of((OSError, ValueError), tn.load, url)
    assert len(server.requests) < 50


def test_a_signed_link_loads_and_its_signature_is_in_no_message(serve, nowhere, recwarn):
    server, front = serve(), serve()
    put(server, LARGE_FILE)
    put(server, LARGE_FILE[:-1], "cut.safetensors")
    put(server, b"{", "broken.json")
    link, once = server.sign("model.safetensors"), tn.Remote(retries=0)
    with tn.open(link, only=["w*", "absent"]) as checkpoint:
        assert holds({"w1": checkpoint["w1"]}, {"w1": LARGE["w1"]})
        texts = [repr(checkpoint), str(recwarn.pop().message)]
        texts.append(error_of(KeyError, checkpoint.read, "absent"))
        put(server, SMALL_FILE)
        texts.append(error_of(ValueError, checkpoint.load))
    for name in "absent", "cut.safetensors", "broken.json":
        texts.append(error_of((OSError, ValueError), tn.load, server.sign(name)))
        front.inject(servers.status(302, Location=server.sign(name)))
        texts.append(error_of((OSError, ValueError), tn.load, f"{front.url}/{name}"))
    texts.append(error_of(OSError, tn.load, link.replace(server.url, nowhere), remote=once))
    texts.append(error_of((OSError, ValueError), tn.save, link, SMALL))
    assert [text for text in texts if server.signature in text] == []


def test_a_server_that_quotes_the_request_leaks_nothing_into_the_message(server):
    def quote(request):
        text = f"Bad request: {request.path} with {request.headers['Authorization']}"
        request.reply(403, {}, f"<Error><Code>No</Code><Message>{text}</Message></Error>".encode())

    server.inject(quote, times=None)
    text = error_of(PermissionError, tn.load, server.sign("model.safetensors"), remote=WITH_TOKEN)
    assert "sesame" not in text + repr(WITH_TOKEN)
    assert server.signature not in text


def test_an_index_names_only_files_beside_it(serve, bucket):
    server, other = serve(), serve()
    elsewhere, local = put(other, SMALL_FILE), other.folder / "model.safetensors"
    in_bucket = bucket.put("model.safetensors", SMALL_FILE)
    (server.folder / "m").mkdir()
    for name in (
        *(str(local), f"file://{local}", elsewhere, elsewhere.removeprefix("http:"), in_bucket),
        *("../model.safetensors", "%2e%2e/model.safetensors", "a/../../model.safetensors"),
    ):
        index = json.dumps({"weight_map": dict.fromkeys(SMALL, name)}).encode()
        for url in put(server, index, f"m/{INDEX}"), bucket.put(f"m/{INDEX}", index):
            error_of((ValueError, FileNotFoundError), tn.load, url)
    assert not other.requests
    assert all(request.name.startswith("m/") for request in server.requests)


def test_a_shards_odd_name_is_escaped(server):
    put(server, SMALL_FILE, name := "a b+c=d%41?#é模.safetensors")
    put(server, json.dumps({"weight_map": dict.fromkeys(SMALL, name)}).encode(), INDEX)
    assert holds(tn.load(f"{server.url}/"), SMALL)


def endless(code, **headers):
    return lambda request: request.reply(code, headers, itertools.repeat(b" " * (1 << 20)))


def test_a_reply_past_the_limit_is_refused(server, hub):
    once = tn.Remote(retries=0)
    hub.inject(endless(200), times=None)
    assert "MiB" in error_of((OSError, ValueError), tn.load, "hf://org/name", remote=once)
    for fault in endless(403), endless(302, Location="/model.safetensors"):
        server.faults[:] = []
        server.inject(fault)
        error_of(OSError, tn.load, f"{server.url}/absent.safetensors", remote=once)
    assert max(request.sent for request in server.requests + hub.requests) < 100 << 20
    with (server.folder / INDEX).open("wb") as index:
        index.truncate(1 << 30)
    server.requests.clear()
    error_of((OSError, ValueError), tn.load, f"{server.url}/{INDEX}")
    assert server.sent < 100 << 20


@pytest.mark.parametrize("lie", ["shifted", "longer", "shorter", "whole", "compressed"])
def test_a_reply_that_is_not_the_range_asked_for_is_never_taken_for_it(lie, server):
    def answer(request):
        if lie == "shifted":
            request.start, request.stop = request.start - 4, request.stop - 4
        if lie == "whole":
            del request.headers["Range"]
        status, headers, body = server.respond(request)
        if lie == "compressed":
            headers["Content-Encoding"], body = "deflate", zlib.compress(body, 0)[: len(body)]
        body = {"longer": body + body, "shorter": body[:-4]}.get(lie, body)
        request.reply(status, headers, body)

    server.inject(answer, is_past_the_header)
    with contextlib.suppress(OSError, ValueError):
        assert holds(tn.load(put(server, LARGE_FILE)), LARGE)
