"""Loads from s3://, against a real server that boto3 fills."""

import concurrent.futures
import contextlib
import itertools
import json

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
    weights,
    write_shards,
)
from servers import KEY, SECRET

ODD_NAMES = ["a b", "a+b", "lr=0.1", "模型 é", "100%41", "a?b#c", "a&b<c>'d\"", "~(a),;:@$!*[b]"]


@pytest.fixture
def no_credentials(bucket, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")


def test_a_file_loads_in_ranges_that_name_its_version(bucket, proxy, device):
    assert holds(tn.load(bucket.put("a/b.safetensors", LARGE_FILE), device), LARGE)
    etag = bucket.client.head_object(Bucket=bucket.name, Key="a/b.safetensors")["ETag"]
    assert {x.headers["If-Match"] for x in proxy.requests if is_past_the_header(x)} == {etag}
    assert all("x-amz-content-sha256" in x.headers for x in proxy.requests)  # AWS requires it.
    assert proxy.sent < 1.05 * len(LARGE_FILE)


def test_a_folder_is_found_as_on_a_disk(bucket, tmp_path):
    other = weights(1, rows=8)
    bucket.upload(write_shards(tmp_path / "m", SMALL), "model/")
    bucket.put("model/model.fp16.safetensors", safetensors.numpy.save(other))
    bucket.put("model/sub/only one.safetensors", safetensors.numpy.save(other))
    bucket.put("model-2/model.safetensors", safetensors.numpy.save(other))
    bucket.put("model.safetensors", SMALL_FILE)
    for path in "", "/", "/model", "/model/", "/model/model.safetensors":
        assert holds(tn.load(bucket.url + path), SMALL), path
    assert holds(tn.load(f"{bucket.url}/model", variant="fp16"), other)
    assert holds(tn.load(f"{bucket.url}/model/sub"), other)
    for url in f"{bucket.url}/mod", f"{bucket.url}/a.pt", f"{bucket.url}-absent/model/":
        assert url.rstrip("/") in error_of(FileNotFoundError, tn.load, url)


def test_a_listing_of_several_pages_is_read_to_its_end(bucket):
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda at: bucket.put(f"m/log {at}+.txt", b""), range(1001)))
    bucket.put("m/z.safetensors", SMALL_FILE)
    assert holds(tn.load(f"{bucket.url}/m/"), SMALL)


@pytest.mark.parametrize("name", ODD_NAMES)
def test_odd_keys_are_listed_read_and_written(name, bucket):
    url = bucket.put(f"{name}/{name}.safetensors", SMALL_FILE)
    assert holds(tn.load(url), SMALL)
    assert holds(tn.load(f"{bucket.url}/{name}/"), SMALL)
    tn.save(url, LARGE)
    assert holds(safetensors.numpy.load(bucket.get(f"{name}/{name}.safetensors")), LARGE)
    for _ in range(2):  # The second save copies and removes.
        tn.save(f"{bucket.url}/{name}/{name}/", SMALL, shard_bytes=70_000)
    assert holds(tn.load(f"{bucket.url}/{name}/{name}"), SMALL)
    assert len(bucket.names()) == 4


def test_an_object_that_changes_is_an_error(bucket):
    checkpoint = tn.open(url := bucket.put("a.safetensors", LARGE_FILE))
    bucket.put("a.safetensors", safetensors.numpy.save(weights(1)))
    with pytest.raises(ValueError, match=f"{url}.*changed"):
        checkpoint.load()


def test_remote_wins_over_the_variables(bucket, nowhere, monkeypatch):
    url = bucket.put("a.safetensors", SMALL_FILE)
    monkeypatch.setenv("AWS_ENDPOINT_URL", nowhere)
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", bucket.endpoint + "/")
    assert holds(tn.load(url), SMALL)
    for name in "ENDPOINT_URL_S3", "REGION", "SECRET_ACCESS_KEY", "SESSION_TOKEN":
        monkeypatch.setenv(f"AWS_{name}", nowhere if "URL" in name else "wrong")
    remote = tn.Remote(
        endpoint=bucket.endpoint, region=servers.REGION, credentials=lambda: (KEY, SECRET)
    )
    assert holds(tn.load(url, remote=remote), SMALL)


def test_a_public_bucket_needs_no_credentials(bucket, proxy, no_credentials):
    url = bucket.put("m/model.safetensors", SMALL_FILE)
    text = error_of(PermissionError, tn.load, url)
    assert all(word in text for word in (url, "403", "credentials", "instance"))
    if bucket.store.kind == "garage":
        return  # It has no public buckets.
    rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    policy = {"Statement": [rule | {"Resource": f"arn:aws:s3:::{bucket.name}/*"}]}
    bucket.client.put_bucket_policy(
        Bucket=bucket.name, Policy=json.dumps(policy | {"Version": "2012-10-17"})
    )
    assert holds(tn.load(url), SMALL)
    assert holds(tn.load(f"{bucket.url}/m/"), SMALL)  # Though it can't be listed.
    assert not any("Authorization" in request.headers for request in proxy.requests)


def test_refused_credentials_are_in_no_message(bucket, proxy, monkeypatch):
    url = bucket.put("a.safetensors", SMALL_FILE)
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret-sesame")
    monkeypatch.setenv("AWS_SESSION_TOKEN", "token-sesame")
    for call, *arguments in [tn.load], [tn.save, SMALL]:
        text = error_of(OSError, call, url, *arguments)
        assert url in text
        assert "sesame" not in text
        assert "Signature=" not in text
    assert {x.headers["x-amz-security-token"] for x in proxy.requests} == {"token-sesame"}
    assert not any("secret-sesame" in str(x.headers) for x in proxy.requests)


def test_refused_credentials_are_asked_for_again(bucket, no_credentials):
    url, given = bucket.put("a.safetensors", LARGE_FILE), iter([(KEY, "old"), (KEY, SECRET)])
    assert holds(tn.load(url, remote=tn.Remote(credentials=given.__next__)), LARGE)
    counter = itertools.count()
    never_right = tn.Remote(credentials=lambda: (KEY, f"wrong {next(counter)}"))
    error_of(PermissionError, tn.load, url, remote=never_right)
    assert next(counter) < 20


def test_credentials_that_expire_during_a_load_are_renewed(bucket, proxy, no_credentials):
    if bucket.store.kind == "garage":
        pytest.skip("Garage has no temporary credentials")
    sts = bucket.store.boto3.session.Session(KEY, SECRET, region_name=servers.REGION).client(
        "sts", endpoint_url=bucket.endpoint
    )
    tokens = []

    def credentials():
        role = {"RoleArn": "arn:aws:iam::0:role/reader", "RoleSessionName": "load"}
        given = sts.assume_role(**role)["Credentials"]
        tokens.append(given["SessionToken"])
        return given["AccessKeyId"], given["SecretAccessKey"], given["SessionToken"]

    url = bucket.put("a.safetensors", LARGE_FILE)
    checkpoint = tn.open(url, remote=tn.Remote(credentials=credentials))
    expired = servers.status(400, b"<Error><Code>ExpiredToken</Code></Error>")
    proxy.inject(expired, lambda x: x.headers["x-amz-security-token"] == tokens[0], None)
    assert holds(checkpoint.load(), LARGE)
    assert len(tokens) == 2


def test_the_callbacks_own_exception_reaches_the_caller(bucket):
    remote = tn.Remote(credentials=lambda: 1 / 0)
    error_of(ZeroDivisionError, tn.load, bucket.put("a.safetensors", SMALL_FILE), remote=remote)


def test_credentials_follow_no_redirect_and_go_to_no_other_kind_of_url(
    bucket, proxy, serve, monkeypatch
):
    monkeypatch.setenv("AWS_SESSION_TOKEN", "sesame")
    other = serve()
    (other.folder / bucket.name).mkdir()
    (other.folder / bucket.name / "a.safetensors").write_bytes(LARGE_FILE)
    proxy.inject(servers.redirect(other.url, 307), times=None)
    with contextlib.suppress(OSError):
        tn.load(f"{bucket.url}/a.safetensors")
    assert holds(tn.load(f"{other.url}/{bucket.name}/a.safetensors"), LARGE)
    assert not any(word in str(x.headers) for x in other.requests for word in (KEY, "sesame"))


def test_an_endpoints_certificate_is_checked_against_aws_ca_bundle(
    bucket, serve, certificate, monkeypatch
):
    remote = tn.Remote(endpoint=serve(upstream=bucket.store, tls=certificate).url)
    url = bucket.put("a.safetensors", SMALL_FILE)
    assert "certificate" in error_of(OSError, tn.load, url, remote=remote)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificate[0]))
    tn.save(url, LARGE, remote=remote)
    assert holds(tn.load(url, remote=remote), LARGE)


def test_a_presigned_link_loads(bucket, no_credentials):
    bucket.put(key := "a b+c=é.safetensors", LARGE_FILE)
    link = bucket.client.generate_presigned_url("get_object", {"Bucket": bucket.name, "Key": key})
    assert holds(tn.load(link), LARGE)
    assert link[-20:] not in error_of(PermissionError, tn.load, link.replace("a%20b", "ab"))


LISTINGS = {
    "broken": lambda: b"<ListBucketResult><Contents><Key>m/a",
    "endless": lambda: itertools.repeat(b" " * (1 << 20)),
    "circular": lambda: (
        b"<ListBucketResult><IsTruncated>true</IsTruncated>"
        b"<NextContinuationToken>a</NextContinuationToken></ListBucketResult>"
    ),
}


@pytest.mark.parametrize("listing", LISTINGS)
def test_a_listing_that_is_broken_or_never_ends_is_refused(listing, bucket, proxy):
    proxy.inject(lambda x: x.reply(200, {}, LISTINGS[listing]()), lambda x: x.query, None)
    job = tn.load_async(f"{bucket.url}/m/", remote=tn.Remote(retries=0))
    try:
        assert bucket.url in error_of((OSError, ValueError), job.result, 20)
    finally:
        job.cancel()


def test_a_remote_lists_a_folder_and_opens_any_file(bucket):
    bucket.put("m/sub/other", b"")
    with tn.Remote().open(bucket.put("m/config.json", b"0123")) as file:
        assert (file.seek(1), file.read()) == (1, b"123")
    assert tn.Remote().list(f"{bucket.url}/m") == ["config.json", "sub"]
    assert tn.Remote().list(f"{bucket.url}/absent") == []
