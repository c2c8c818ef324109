"""Loads from a server that fails, stalls, or changes its files."""

import itertools
import os
import signal
import subprocess
import time

import pytest
import safetensors.numpy
import servers
import tonnage as tn
from remote_support import (
    LARGE,
    LARGE_FILE,
    SMALL,
    SMALL_FILE,
    error_of,
    holds,
    is_past_the_header,
    put,
    weights,
)
from support import RUNS_ALL, environment, python

PASSING_FAULTS = {
    "no answer": servers.hang_up,
    "dropped": servers.drop(1001),
    "silent": servers.hang,
    "stalled": servers.stall(1001),
    **{str(code): servers.status(code) for code in (408, 429, 500, 502, 503, 504)},
}
SOON = 3  # Seconds. The promise is one, and a busy machine gets two more.


@pytest.mark.parametrize("fault", PASSING_FAULTS)
def test_a_passing_fault_is_retried(fault, server, device):
    server.inject(PASSING_FAULTS[fault])
    server.inject(PASSING_FAULTS[fault], is_past_the_header)
    remote = tn.Remote(timeout=0.3 if fault in ("silent", "stalled") else 15)
    assert holds(tn.load(put(server, LARGE_FILE), device, remote=remote), LARGE)
    assert [left for _, _, left in server.faults] == [0, 0]


def test_a_retry_starts_at_the_byte_reached_and_progress_renews_the_count(server, device):
    checkpoint = tn.open(put(server, LARGE_FILE), remote=tn.Remote(retries=1))
    server.requests.clear()
    server.inject(servers.drop(100_001), times=None)
    part = checkpoint.read("w1", device, slice=(0, 0, 90))
    assert holds({"w": part}, {"w": LARGE["w1"][:90]})
    assert server.sent == part.nbytes


def test_a_server_without_ranges_is_read_again_after_a_drop(serve):
    server = serve(ranges=False)
    server.inject(servers.drop(5_000_001), times=2)
    assert holds(tn.load(put(server, LARGE_FILE)), LARGE)


@pytest.mark.parametrize("retries", [0, 3])
def test_retries_back_off_and_end(retries, server):
    times = []
    server.inject(lambda x: (times.append(time.monotonic()), x.reply(503)), times=None)
    url = put(server, SMALL_FILE)
    text = error_of(OSError, tn.load, url, remote=tn.Remote(retries=retries))
    assert url in text
    assert "503" in text.replace(url, "")
    assert len(times) == retries + 1
    assert all(b - a > 0.04 * 2**at for at, (a, b) in enumerate(itertools.pairwise(times)))


def test_retry_after_is_obeyed(server):
    server.inject(servers.status(429, Retry_After=1))
    start = time.monotonic()
    assert holds(tn.load(put(server, SMALL_FILE)), SMALL)
    assert time.monotonic() - start >= 1


@pytest.mark.parametrize(
    ("code", "kind"),
    [(400, OSError), (401, PermissionError), (403, PermissionError), (404, FileNotFoundError)],
)
def test_a_lasting_error_names_the_url_and_the_status_and_is_not_retried(code, kind, server):
    server.inject(servers.status(code), times=None)
    text = error_of(kind, tn.load, url := f"{server.url}/a.gguf")
    assert url in text
    assert str(code) in text.replace(url, "")
    assert len(server.requests) == (4 if code == 404 else 1)  # It looks for an index too, twice.


def test_a_dead_server_is_an_error_that_names_it(server, nowhere):
    remote = tn.Remote(retries=1, timeout=0.2)
    assert nowhere in error_of(OSError, tn.load, f"{nowhere}/a.safetensors", remote=remote)
    server.inject(servers.hang, is_past_the_header, None)
    assert server.url in error_of(TimeoutError, tn.load, put(server, LARGE_FILE), remote=remote)


def test_one_failed_range_ends_a_load_whose_others_hang(server, device):
    server.inject(servers.status(400), is_past_the_header)
    server.inject(servers.hang, is_past_the_header, None)
    job = tn.load_async(put(server, LARGE_FILE), device, remote=tn.Remote(timeout=600))
    assert "400" in error_of(OSError, job.result, 30)


@pytest.mark.parametrize("obeys_conditions", [True, False])
@pytest.mark.parametrize("etags", ["strong", "weak", None])
@pytest.mark.parametrize("ranges", [True, False])
def test_a_file_that_changes_is_an_error_and_never_a_mixture(
    ranges, etags, obeys_conditions, serve
):
    server = serve(ranges=ranges, etags=etags)
    server.conditions = obeys_conditions
    url = put(server, LARGE_FILE)
    os.utime(server.folder / "model.safetensors", (1e9, 1e9))

    def drop_and_change(request):
        reply = server.respond(request)
        put(server, safetensors.numpy.save(weights(1)))  # Of the same size.
        servers.drop(1_000_000 if not ranges else 1000)(request)
        request.reply(*reply)

    server.inject(drop_and_change, lambda request: not ranges or is_past_the_header(request))
    with pytest.raises(ValueError, match=f"{url}.*changed"):
        tn.load(url)
    condition = "If-Match" if etags == "strong" else "If-Unmodified-Since"
    assert all(condition in request.headers for request in server.requests[1:])


def test_a_file_that_goes_after_the_open_is_an_error(server):
    checkpoint = tn.open(url := put(server, LARGE_FILE))
    (server.folder / "model.safetensors").unlink()
    assert f"{url}: the file changed" in error_of(ValueError, checkpoint.load)


def test_a_date_in_this_very_second_is_no_version(serve):
    server = serve(etags=None)
    url, now = put(server, LARGE_FILE), "Thu, 01 Jan 2026 00:00:00 GMT"
    server.conditions = False

    def answer_and_change(request):
        status, headers, body = server.respond(request)
        put(server, safetensors.numpy.save(weights(len(server.requests))))
        request.reply(status, headers | {"Date": now, "Last-Modified": now}, body)

    server.inject(answer_and_change, times=None)
    assert "changed" in error_of(ValueError, tn.load, url)


def test_a_broken_proxy_setting_shows_no_password_and_spoils_no_later_call(server, monkeypatch):
    url = put(server, SMALL_FILE)
    with monkeypatch.context() as patch:
        patch.setenv("no_proxy", "none")
        patch.setenv("http_proxy", f"odd://me:sesame@127.0.0.1:{server.server_port}")
        text = error_of(OSError, tn.load, url)
    assert "sesame" not in text
    assert holds(tn.load(url), SMALL)


def test_an_expired_link_is_renewed_from_the_url_that_gave_it(serve, device):
    front, cdn = serve(), serve()
    front.inject(lambda x: x.reply(302, {"Location": cdn.sign(x.name)}), times=None)
    checkpoint = tn.open(put(front, LARGE_FILE))
    for signature in "second", "third":
        cdn.signature = signature
        assert holds(checkpoint.load(device), LARGE)
    cdn.inject(servers.status(403), times=None)
    assert cdn.signature not in error_of(PermissionError, checkpoint.load)


WAITS = {
    "for the header": (servers.hang, lambda request: True),
    "for a tensor": (servers.stall(1000), is_past_the_header),
    "to retry": (
        lambda x: (x.reply(503, {"Retry-After": 20}), x.server.stalled.set()),
        is_past_the_header,
    ),
}


@pytest.mark.parametrize("wait", list(WAITS)[1:])  # The call itself waits for the header.
def test_a_cancel_ends_a_wait(wait, server, device):
    server.inject(*WAITS[wait], None)
    job = tn.load_async(put(server, LARGE_FILE), device, remote=tn.Remote(timeout=600))
    assert server.stalled.wait(60)
    job.cancel()
    with pytest.raises(RuntimeError, match="cancelled"):
        job.result(SOON)
    server.faults.clear()
    assert holds(tn.load(f"{server.url}/model.safetensors", device), LARGE)


CALLS = [
    "tn.load(url)",
    "list(tn.open(url).items())",
    "tn.open(url).read('w1')",
    "tn.open(url).save(sys.argv[2])",
    "tn.load_async(url).result()",
    "tn.safe_open(url, 'np').get_tensor('w0')",
]


@pytest.mark.parametrize(
    ("wait", "call"),
    list(itertools.product(WAITS, CALLS) if RUNS_ALL else zip(itertools.cycle(WAITS), CALLS)),
)
def test_ctrl_c_ends_a_wait_and_the_process(wait, call, server, tmp_path):
    code = f"""
        import signal, sys, tonnage as tn
        signal.signal(signal.SIGINT, signal.default_int_handler)
        url = sys.argv[1]
        try:
            {call}
        except KeyboardInterrupt:
            sys.exit(42)
    """
    server.inject(*WAITS[wait], None)
    command = python(tmp_path, code, put(server, LARGE_FILE), tmp_path / "out.safetensors")
    with subprocess.Popen(command, env=environment()) as child:
        try:
            assert server.stalled.wait(60)
            child.send_signal(signal.SIGINT)
            assert child.wait(SOON) == 42
        finally:
            child.kill()
    assert not (tmp_path / "out.safetensors").exists()
