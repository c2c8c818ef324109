"""hf://, against a mock of the hub. huggingface_hub fills the cache."""

import hashlib
import os
import urllib.request
from pathlib import Path

import pytest
import safetensors.numpy
import servers
import tonnage as tn
from remote_support import LARGE, SMALL, SMALL_FILE, error_of, holds, weights, write_shards
from support import RUNS_ALL

huggingface_hub = pytest.importorskip("huggingface_hub")
OTHER = weights(1, rows=8)


@pytest.fixture
def cache(hub, tmp_path, monkeypatch):
    """Returns a function that downloads to the cache, as a user would have."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)

    def describe(request):
        sha, name = hub.revisions["org/name", "main"], request.name.split("/", 4)[4]
        data = (hub.folder / sha / name).read_bytes()
        headers = {"X-Repo-Commit": sha, "ETag": f'"{hashlib.sha1(data).hexdigest()}"'}
        request.reply(200, headers | {"Content-Length": len(data)})

    def download(name):
        hub.inject(describe, lambda request: request.command == "HEAD")
        folder = tmp_path / "hf-home/hub"
        huggingface_hub.hf_hub_download("org/name", name, cache_dir=folder, endpoint=hub.url)
        hub.requests.clear()
        hub.cdn.requests.clear()

    return download


def state_of(folder):
    return {path: path.lstat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


def test_a_revision_a_folder_and_a_file_can_be_named(hub, tmp_path):
    write_shards(hub.commit("org/name"), SMALL)
    tagged = write_shards(hub.commit("org/name", "v1.0") / "sub/a b+c", OTHER).parents[1]
    (tagged / "model.safetensors").write_bytes(SMALL_FILE)
    write_shards(hub.commit("org/name", "refs/pr/1"), OTHER)
    for path, expected in [
        ("", SMALL),
        ("@v1.0/", SMALL),
        ("@v1.0/model.safetensors", SMALL),
        ("@v1.0/sub/a b+c", OTHER),
        (f"@{tagged.name}/sub/a b+c/", OTHER),
        ("@refs%2Fpr%2F1", OTHER),
        ("@refs/pr/1", OTHER),
    ]:
        assert holds(tn.load(f"hf://org/name{path}"), expected), path
    assert not (tmp_path / "hf-home").exists()


def test_what_the_hub_lacks_is_not_found(hub):
    write_shards(hub.commit("org/name"), SMALL)
    for url in "hf://org/other", "hf://org/name@v9", "hf://org/name/a.gguf", "hf://org/name/sub/":
        assert url[5:13] in error_of(FileNotFoundError, tn.load, url)


def test_one_commit_is_read_though_the_branch_moves_and_links_expire(hub):
    first = write_shards(hub.commit("org/name"), LARGE)
    hub.inject(lambda _: write_shards(hub.commit("org/name"), OTHER), lambda x: "resolve" in x.name)
    checkpoint = tn.open("hf://org/name")
    hub.cdn.signature = "renewed"
    assert holds(checkpoint.load(), LARGE)
    assert [x.name for x in hub.requests if first.name not in x.name] == [
        "api/models/org/name/revision/main"
    ]
    assert holds(tn.load("hf://org/name"), OTHER)


@pytest.mark.parametrize("variable", ["HF_HOME", "HF_HUB_CACHE"])
def test_the_cache_is_used_and_never_written(variable, hub, cache, tmp_path, monkeypatch):
    folder = write_shards(hub.commit("org/name"), SMALL)
    *cached, last, index = sorted(path.name for path in folder.iterdir())
    for name in *cached, index:
        cache(name)
    if variable == "HF_HUB_CACHE":
        monkeypatch.setenv("HF_HOME", str(tmp_path / "elsewhere"))
        monkeypatch.setenv(variable, str(tmp_path / "hf-home/hub"))
    before = state_of(tmp_path / "hf-home")
    assert holds(tn.load("hf://org/name"), SMALL)
    assert {request.name for request in hub.cdn.requests} == {f"{folder.name}/{last}"}
    write_shards(hub.commit("org/name"), OTHER)  # The cache's files are now of an old commit.
    assert holds(tn.load("hf://org/name"), OTHER)
    assert state_of(tmp_path / "hf-home") == before


def test_offline_only_the_cache_is_read(hub, cache, monkeypatch):
    folder = hub.commit("org/name")
    (folder / "model.safetensors").write_bytes(SMALL_FILE)
    cache("model.safetensors")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for url in "hf://org/name", f"hf://org/name@{folder.name}/model.safetensors":
        assert holds(tn.load(url), SMALL)
    assert "HF_HUB_OFFLINE" in error_of(OSError, tn.load, "hf://org/other")
    assert not hub.requests


@pytest.mark.parametrize("place", ["variable", "file", "headers"])
def test_the_token_goes_to_the_hub_alone(place, hub, tmp_path, monkeypatch):
    write_shards(hub.commit("org/name"), SMALL)
    hub.token, remote = "hf_sesame", None
    assert "HF_TOKEN" in error_of(PermissionError, tn.load, "hf://org/name")
    (tmp_path / "hf-home").mkdir()
    (tmp_path / "hf-home/token").write_text("hf_sesame\n" if place == "file" else "hf_stale")
    if place == "variable":
        monkeypatch.setenv("HF_TOKEN", hub.token)
    if place == "headers":
        remote = tn.Remote(headers={"Authorization": f"Bearer {hub.token}"})
    assert holds(tn.load("hf://org/name", remote=remote), SMALL)
    tn.load(hub.cdn.sign(f"{hub.revisions['org/name', 'main']}/model-00001-of-00005.safetensors"))
    assert not any("Authorization" in request.headers for request in hub.cdn.requests)
    hub.token = "another"
    assert "sesame" not in error_of(PermissionError, tn.load, "hf://org/name", remote=remote)


def test_the_hubs_faults_are_retried(hub):
    write_shards(hub.commit("org/name"), SMALL)
    hub.inject(servers.status(503))
    hub.inject(servers.drop(10))
    assert holds(tn.load("hf://org/name"), SMALL)


def test_a_buckets_endpoint_never_gets_the_hubs_token(hub, server, monkeypatch):
    write_shards(hub.commit("org/name"), SMALL)
    monkeypatch.setenv("HF_TOKEN", "sesame")
    assert holds(tn.load("hf://org/name", remote=tn.Remote(endpoint=server.url)), SMALL)
    assert not server.requests


@pytest.mark.parametrize(
    "reply",
    [
        b"<html>",
        b'{"sha": 1, "siblings": 2}',
        b'{"sha": "../../../private", "siblings": [{"rfilename": "model.safetensors"}]}',
    ],
)
def test_a_reply_that_names_no_commit_is_refused(reply, hub, tmp_path):
    (tmp_path / "hf-home/hub/models--org--name/snapshots").mkdir(parents=True)
    write_shards(tmp_path / "hf-home/private", SMALL)
    (tmp_path / "hf-home/private/model.safetensors").write_bytes(SMALL_FILE)
    hub.inject(servers.status(200, reply), times=None)
    assert "org/name" in error_of((OSError, ValueError), tn.load, "hf://org/name")


def test_a_missing_path_is_not_tried_on_the_hub_but_suggests_it(hub, tmp_path, monkeypatch):
    write_shards(hub.commit("org/name"), SMALL)
    monkeypatch.chdir(tmp_path)
    assert "hf://org/name" in error_of(FileNotFoundError, tn.load, "org/name")
    for path in "name", "a/b/c", "./name", "/org/name", "folder/model.safetensors":
        assert "hf://" not in error_of(FileNotFoundError, tn.load, path), path
    assert not hub.requests


@pytest.mark.skipif(not RUNS_ALL, reason="only `make test-all` reaches the real hub")
def test_a_real_model_loads(nowhere, monkeypatch):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    monkeypatch.delenv("HF_ENDPOINT")
    try:
        url = f"https://huggingface.co/{name}/resolve/main/model.safetensors"
        with urllib.request.urlopen(url, timeout=60) as reply:
            expected = safetensors.numpy.load(reply.read())
    except OSError as error:
        pytest.skip(f"the hub can't be reached: {error}")
    assert holds(tn.load(f"hf://{name}"), expected)
    assert not Path(os.environ["HF_HOME"]).exists()
