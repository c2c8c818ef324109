"""Servers on loopback for the tests of URLs.

`Store` runs a real S3 server, MinIO or Garage. `Server` is a small HTTP server that serves a folder
or stands in front of a `Store`, records what it is asked, and misbehaves on demand. `Hub` adds the
two routes of the Hugging Face hub that a load needs.
"""

import contextlib
import copy
import email.utils
import hashlib
import http.client
import http.server
import json
import os
import re
import secrets
import shutil
import socket
import ssl
import subprocess
import sys
import threading
import time
import urllib.parse

import pytest

KEY, SECRET, REGION = "GK" + "1a" * 12, "5e" * 32, "us-east-1"  # Garage insists on these forms.


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def make_certificate(folder):
    """Returns the files of a certificate for 127.0.0.1, which is its own CA, and of its key."""
    files = folder / "certificate.pem", folder / "key.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -days 2"
        " -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run(
        [*command.split(), "-out", files[0], "-keyout", files[1]], check=True, capture_output=True
    )
    return files


class Request(http.server.BaseHTTPRequestHandler):
    """One connection. `Server.requests` and the faults see a copy of it for each request."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):  # The client may hang up at any time.
            super().handle()

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        request = copy.copy(self)
        request.answer()
        self.close_connection = request.close_connection

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def answer(self):
        path, _, query = self.path.partition("?")
        self.name = urllib.parse.unquote(path).removeprefix("/")
        self.query = dict(urllib.parse.parse_qsl(query, keep_blank_values=True))
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        self.start = int(asked[1]) if asked else 0
        self.stop = int(asked[2]) + 1 if asked and asked[2] else None
        self.status, self.sent, self.cut = None, 0, None
        length = int(self.headers.get("Content-Length", 0))
        self.body = self.rfile.read(length)
        if len(self.body) < length:
            raise ConnectionResetError
        if fault := self.server.record(self):
            fault(self)
        if self.status is None:
            self.reply(*self.server.respond(self))
        self.body = None

    def reply(self, status, headers=(), body=b""):
        """`body` is bytes, or an iterator of them, which ends with the connection."""
        self.status, headers, whole = status, dict(headers), isinstance(body, bytes)
        if whole:
            headers.setdefault("Content-Length", len(body))
        else:
            headers["Connection"] = "close"
        self.close_connection |= not whole
        lines = [f"HTTP/1.1 {status} ", *(f"{name}: {value}" for name, value in headers.items())]
        self.wfile.write("\r\n".join([*lines, "", ""]).encode())
        limit, then = self.cut or (None, None)
        for piece in [body[:limit]] if whole else body:
            self.sent += len(piece)
            self.wfile.write(piece)
        if whole and limit is not None and limit < len(body):
            then(self)


def status(code, body=b"", **headers):
    """A fault: answers with this instead."""
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return lambda request: request.reply(code, headers, body)


def redirect(to, code=302):
    """A fault: sends the client to the same file at the URL `to`."""
    return lambda request: request.reply(code, {"Location": to + request.path})


def hang_up(request):
    """A fault: closes the connection with no answer."""
    request.status, request.close_connection = request.status or 0, True


def hang(request):
    """A fault: says nothing more until the test ends or sets `Server.released`."""
    request.server.stalled.set()
    request.server.released.wait()
    hang_up(request)


def drop(after):
    """A fault: closes the connection after this many bytes of the body."""
    return lambda request: setattr(request, "cut", (after, hang_up))


def stall(after):
    """A fault: hangs after this many bytes of the body."""
    return lambda request: setattr(request, "cut", (after, hang))


class Server(http.server.ThreadingHTTPServer):
    """Serves `folder` at `url`, or passes requests on to the `Store` `upstream`."""

    request_queue_size = 512

    def __init__(self, folder, *, ranges=True, etags="strong", tls=None, upstream=None):
        super().__init__(("127.0.0.1", 0), Request)
        self.folder, self.ranges, self.etags, self.upstream = folder, ranges, etags, upstream
        self.conditions = True  # Whether If-Match and If-Unmodified-Since are obeyed.
        self.signature = None  # If set, a link must carry it. To change it expires the old links.
        self.requests, self.faults, self.lock = [], [], threading.Lock()
        self.stalled, self.released = threading.Event(), threading.Event()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            self.socket = context.wrap_socket(self.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def close(self):
        self.released.set()
        self.shutdown()
        self.server_close()

    @property
    def sent(self):
        """The bytes of all bodies so far."""
        return sum(request.sent for request in self.requests)

    def inject(self, fault, when=lambda request: True, times=1):
        """Calls `fault(request)` for the next `times` requests that `when` picks, or with None for
        all. Unless the fault replies, the usual answer follows."""
        self.faults.append([fault, when, float("inf") if times is None else times])

    def record(self, request):
        with self.lock:
            self.requests.append(request)
            for entry in self.faults:
                fault, when, left = entry
                if left and when(request):
                    entry[2] -= 1
                    return fault
        return None

    def sign(self, name):
        self.signature = self.signature or secrets.token_hex(8)
        return f"{self.url}/{urllib.parse.quote(name)}?Expires=1&Signature={self.signature}"

    def respond(self, request):
        """The status, headers and body of the usual answer."""
        if self.upstream:
            return self.forward(request)
        if self.signature and request.query.get("Signature") != self.signature:
            return 403, {}, b"Request has expired"
        path = self.folder / request.name
        if ".." in path.parts or not path.is_relative_to(self.folder) or not path.is_file():
            return 404, {}, b"Not found"
        with path.open("rb") as file:
            stat = os.fstat(file.fileno())
            etag = f'"{stat.st_ino:x}-{stat.st_mtime_ns:x}"'
            headers = {"Last-Modified": email.utils.formatdate(stat.st_mtime, usegmt=True)}
            if self.etags:
                headers["ETag"] = f"W/{etag}" if self.etags == "weak" else etag
            if self.conditions and (
                request.headers["If-Match"] not in (None, self.etags == "strong" and etag)
                or request.headers["If-Unmodified-Since"] not in (None, headers["Last-Modified"])
            ):
                return 412, {}, b""
            if not self.ranges or "Range" not in request.headers:
                return 200, headers, file.read()
            start, stop = request.start, min(request.stop or stat.st_size, stat.st_size)
            if start >= stop:
                return 416, {"Content-Range": f"bytes */{stat.st_size}"}, b""
            headers["Content-Range"] = f"bytes {start}-{stop - 1}/{stat.st_size}"
            return 206, headers, os.pread(file.fileno(), stop - start, start)

    def forward(self, request):
        """Keeps the Host header, so that the signature holds."""
        headers = {name: value for name, value in request.headers.items() if name != "Expect"}
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.upstream.port)) as to:
            to.request(request.command, request.path, request.body or None, headers)
            reply = to.getresponse()
            body = reply.read()
        kept = {name.title(): value for name, value in reply.getheaders()}
        for name in ("Transfer-Encoding", "Connection"):
            kept.pop(name, None)
        return reply.status, kept, body


class Hub(Server):
    """Answers as the Hugging Face hub does, with signed links to the `Server` `cdn`."""

    def __init__(self, cdn):
        super().__init__(cdn.folder)
        self.cdn, self.revisions = cdn, {}
        self.token = None  # If set, every request needs it.

    def commit(self, repo, revision="main"):
        """Points `revision` at a new commit, and returns its folder, which is named by its hash."""
        sha = hashlib.sha1(secrets.token_bytes(8)).hexdigest()
        self.revisions[repo, revision] = self.revisions[repo, sha] = sha
        (self.folder / sha).mkdir()
        return self.folder / sha

    def respond(self, request):
        if self.token and request.headers["Authorization"] != f"Bearer {self.token}":
            return 401, {"X-Error-Code": "GatedRepo"}, b'{"error": "Access is restricted."}'
        route = r"(?:api/models/)?([^/]+/[^/]+)/(?:revision|resolve)/([^/]+)/?(.*)"
        found = re.fullmatch(route, request.path[1:].partition("?")[0])
        repo, revision, name = map(urllib.parse.unquote, found.groups() if found else [""] * 3)
        if not (sha := self.revisions.get((repo, revision))):
            return 404, {"X-Error-Code": "RevisionNotFound"}, b'{"error": "Not found"}'
        root = self.folder / sha
        names = sorted(str(path.relative_to(root)) for path in root.rglob("*") if path.is_file())
        if request.name.startswith("api/"):
            listing = {"id": repo, "sha": sha, "siblings": [{"rfilename": n} for n in names]}
            return 200, {"Content-Type": "application/json"}, json.dumps(listing).encode()
        if name not in names:
            return 404, {"X-Error-Code": "EntryNotFound"}, b"Entry not found"
        return 302, {"Location": self.cdn.sign(f"{sha}/{name}"), "X-Repo-Commit": sha}, b""


class Store:
    """A real S3 server, "minio" or "garage", at `url`. `client` is boto3's."""

    def __init__(self, kind, folder):
        # scripts/python_env.sh installs each into a folder of the environment.
        places = [f"{sys.prefix}/{kind}/bin", os.environ["PATH"]]
        self.program = shutil.which(kind, path=os.pathsep.join(places))
        if not self.program:
            pytest.skip(f"{kind} is not installed: `make test` needs micromamba for that")
        self.boto3 = pytest.importorskip("boto3")
        self.kind, self.folder, self.port = kind, folder, free_port()
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        with contextlib.ExitStack() as self.cleanup:
            is_garage = self.kind == "garage"
            self.start_garage() if is_garage else self.start_minio()
            config = self.boto3.session.Config(
                signature_version="s3v4",
                retries={"total_max_attempts": 1},
                # Garage gives the checksum of parts as that of the whole, for boto3's uploads too.
                response_checksum_validation="when_required" if is_garage else "when_supported",
            )
            self.client = self.boto3.session.Session(KEY, SECRET, region_name=REGION).client(
                "s3", endpoint_url=self.url, config=config
            )
            wait_until(self.is_ready)
            self.cleanup = self.cleanup.pop_all()
        return self

    def __exit__(self, *error):
        self.cleanup.close()

    def start(self, *arguments, **variables):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                [self.program, *arguments], env=variables, stdout=log, stderr=log
            )
        self.cleanup.callback(self.process.wait)
        self.cleanup.callback(self.process.kill)

    def start_minio(self):
        self.start(
            *("server", "--address", f"127.0.0.1:{self.port}", self.folder / "data"),
            HOME=self.folder,
            MINIO_UPDATE="off",
            MINIO_BROWSER="off",
            MINIO_ROOT_USER=KEY,
            MINIO_ROOT_PASSWORD=SECRET,
            MINIO_API_REQUESTS_MAX="1000",
        )

    def start_garage(self):
        config, rpc = self.folder / "garage.toml", f"127.0.0.1:{free_port()}"
        config.write_text(
            f'metadata_dir = "{self.folder}/meta"\ndata_dir = "{self.folder}/data"\n'
            f'db_engine = "sqlite"\nreplication_factor = 1\nrpc_secret = "{SECRET}"\n'
            f'rpc_bind_addr = "{rpc}"\nrpc_public_addr = "{rpc}"\n'
            f'[s3_api]\ns3_region = "{REGION}"\napi_bind_addr = "127.0.0.1:{self.port}"\n'
        )
        self.start("-c", config, "server")

        def garage(words, check=True):
            command = [self.program, "-c", config, *words.split()]
            return subprocess.run(command, check=check, capture_output=True, text=True)

        wait_until(lambda: garage("status", check=False).returncode == 0)
        garage(f"layout assign --zone here --capacity 10G {garage('node id -q').stdout[:16]}")
        garage("layout apply --version 1")
        garage(f"key import --yes {KEY} {SECRET}")
        garage(f"key allow --create-bucket {KEY}")

    def is_ready(self):
        assert self.process.poll() is None, (self.folder / "log").read_text()
        with contextlib.suppress(Exception):
            return self.client.list_buckets()
        return False


class Bucket:
    """A new bucket at `url`, "s3://name", as boto3 sees it."""

    def __init__(self, store):
        self.store, self.client, self.name = store, store.client, f"b-{secrets.token_hex(6)}"
        self.url, self.endpoint = f"s3://{self.name}", store.url
        self.client.create_bucket(Bucket=self.name)

    def put(self, key, data):
        self.client.put_object(Bucket=self.name, Key=key, Body=data)
        return f"{self.url}/{key}"

    def get(self, key):
        return self.client.get_object(Bucket=self.name, Key=key)["Body"].read()

    def names(self, prefix=""):
        pages = self.client.get_paginator("list_objects_v2").paginate(
            Bucket=self.name, Prefix=prefix
        )
        return sorted(entry["Key"] for page in pages for entry in page.get("Contents", []))

    def uploads(self):
        """The keys of multipart uploads that were neither completed nor aborted."""
        listing = self.client.list_multipart_uploads(Bucket=self.name)
        return [upload["Key"] for upload in listing.get("Uploads", [])]

    def upload(self, folder, prefix="model/"):
        for path in folder.rglob("*"):
            if path.is_file():
                self.put(f"{prefix}{path.relative_to(folder)}", path.read_bytes())
        return f"{self.url}/{prefix}"

    def download(self, prefix, folder):
        for key in self.names(prefix):
            path = folder / key.removeprefix(prefix)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.get(key))
        return folder
