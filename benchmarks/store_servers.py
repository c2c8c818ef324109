"""The two S3 servers on loopback that stores.py measures against.

`Throttled` stands for a real bucket: each connection moves 90 MB/s, and each reply starts after
30 ms. It shares the cores with the client, so it does little else. It sends files with `sendfile`,
checks no signature, and keeps only samples of an upload. `Minio` is the real server, with no limit.
"""

import contextlib
import http.server
import importlib
import os
import re
import shutil
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

BUCKET, KEY, SECRET, REGION = "bench", "benchmark", "benchmark", "us-east-1"
BYTES_PER_SECOND, LATENCY = 90e6, 0.030
PIECE = 1 << 20  # A connection is paced, and an upload is sampled, once in this many bytes.
FIRST_SAMPLE, SAMPLE = 64 << 10, 256  # The first sample of a body holds a file's whole header.
VERSION = {"ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


class Saved(NamedTuple):
    size: int
    samples: list[tuple[int, bytes]]  # Each with its offset.


class Connection(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: "Throttled"
    due = 0.0

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):
            super().handle()

    def log_message(self, *arguments: object) -> None:
        pass

    def pace(self, nbytes: int) -> None:
        """Waits until that many more bytes may have passed. A pause earns 10 ms at most."""
        now = time.monotonic()
        self.due = max(self.due, now - 0.01) + nbytes / BYTES_PER_SECOND
        time.sleep(max(self.due - now, 0))

    def reply(self, status: int, xml: str = "", **headers: object) -> None:
        time.sleep(LATENCY)
        self.due = time.monotonic()
        fields = {"Content_Length": len(xml), **VERSION, **headers}
        lines = [f"{name.replace('_', '-')}: {value}" for name, value in fields.items()]
        body = "" if self.command == "HEAD" else xml
        self.wfile.write("\r\n".join([f"HTTP/1.1 {status} Done", *lines, "", body]).encode())

    def target(self) -> tuple[str, dict[str, str]]:
        _, _, path, query, _ = urllib.parse.urlsplit(self.path)  # Run:ai sends a whole URL.
        key = urllib.parse.unquote(path).removeprefix(f"/{BUCKET}").lstrip("/")
        return key, dict(urllib.parse.parse_qsl(query, keep_blank_values=True))

    def do_GET(self) -> None:
        key, query = self.target()
        if not key:
            entries = "".join(
                f'<Contents><Key>{name}</Key><Size>{path.stat().st_size}</Size><ETag>"1"</ETag>'
                "<LastModified>2026-01-01T00:00:00.000Z</LastModified></Contents>"
                for name, path in self.server.files.items()
                if name.startswith(query.get("prefix", ""))
            )
            entries += "<IsTruncated>false</IsTruncated>"
            self.reply(200, f"<ListBucketResult>{entries}</ListBucketResult>")
        elif key in self.server.files:
            self.send(self.server.files[key])
        else:
            self.reply(404, "<Error><Code>NoSuchKey</Code></Error>")

    do_HEAD = do_GET

    def send(self, path: Path) -> None:
        start, stop = 0, (size := path.stat().st_size)
        if asked := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            start, stop = int(asked[1]), min(int(asked[2] or size) + 1, size)
            where = f"bytes {start}-{stop - 1}/{size}"
            self.reply(206, Content_Length=stop - start, Content_Range=where)
        else:
            self.reply(200, Content_Length=size)
        with path.open("rb") as file:
            while self.command == "GET" and start < stop:
                self.pace(count := min(PIECE, stop - start))
                start += os.sendfile(self.connection.fileno(), file.fileno(), start, count)

    def chunk_sizes(self) -> Iterator[int]:
        """The caller reads each chunk of the body before it asks for the next."""
        if "aws-chunked" not in self.headers.get("Content-Encoding", ""):
            yield int(self.headers.get("Content-Length", 0))
            return
        while size := int(self.rfile.readline().partition(b";")[0], 16):
            yield size
            self.rfile.readline()
        while self.rfile.readline().strip():  # The trailers.
            pass

    def do_PUT(self) -> None:
        key, query = self.target()
        size, samples, unused = 0, [], self.server.unused
        self.due = time.monotonic()
        for chunk in self.chunk_sizes():
            for at in range(0, chunk, PIECE):
                count = min(PIECE, chunk - at)
                self.pace(count)
                sample = self.rfile.read(min(count, SAMPLE if size else FIRST_SAMPLE))
                sample += self.rfile.read1(count - len(sample))  # Empties the reader's buffer.
                samples.append((size, sample[: SAMPLE if size else FIRST_SAMPLE]))
                size, left = size + count, count - len(sample)
                while left:  # With MSG_TRUNC, TCP drops the bytes and copies nothing.
                    got = self.connection.recv_into(unused, left, socket.MSG_TRUNC)
                    if not got:
                        raise ConnectionResetError
                    left -= got
        self.server.parts.setdefault(key, {})[int(query.get("partNumber", 1))] = Saved(
            size, samples
        )
        self.reply(200)

    def do_POST(self) -> None:
        key, query = self.target()
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        root = f"{'Initiate' if 'uploads' in query else 'Complete'}MultipartUploadResult"
        fields = f'<Bucket>{BUCKET}</Bucket><Key>{key}</Key><UploadId>1</UploadId><ETag>"1"</ETag>'
        self.reply(200, f"<{root}>{fields}</{root}>")

    def do_DELETE(self) -> None:
        self.reply(204)


class Throttled(http.server.ThreadingHTTPServer):
    title = "a store"
    request_queue_size = 1024

    def __init__(self, files: dict[str, Path]) -> None:
        super().__init__(("127.0.0.1", 0), Connection)
        self.files, self.url = files, f"http://127.0.0.1:{self.server_port}"
        self.parts: dict[str, dict[int, Saved]] = {}
        self.unused = bytearray(PIECE)
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def take(self, key: str) -> Iterator[tuple[int, bytes]]:
        """Removes an object, and gives samples of it by their offsets, and last its size."""
        offset = 0
        for _, part in sorted(self.parts.pop(key).items()):
            yield from ((offset + at, sample) for at, sample in part.samples)
            offset += part.size
        yield offset, b""


class Minio:
    title = "MinIO"

    def __init__(self, files: dict[str, Path], folder: Path) -> None:
        boto3 = importlib.import_module("boto3")
        program = shutil.which("minio", path=f"{sys.prefix}/minio/bin:{os.environ['PATH']}")
        if not program:
            raise FileNotFoundError("the program minio is not installed")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url = f"http://{address}"
        self.process = subprocess.Popen(
            [program, "server", "--address", address, folder / "data"],
            env={"HOME": str(folder), "MINIO_UPDATE": "off", "MINIO_BROWSER": "off"}
            | {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET}
            | {"MINIO_API_REQUESTS_MAX": "1000"},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        try:
            patient = boto3.session.Config(retries={"max_attempts": 8})  # While MinIO starts.
            session = boto3.session.Session(KEY, SECRET, region_name=REGION)
            self.client = session.client("s3", endpoint_url=self.url, config=patient)
            self.client.create_bucket(Bucket=BUCKET)
            for key, path in files.items():
                with path.open("rb") as file:
                    self.client.upload_fileobj(file, BUCKET, key)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.process.kill()
        self.process.wait()

    def take(self, key: str) -> Iterator[tuple[int, bytes]]:
        """As `Throttled.take`, with every byte."""
        offset = 0
        for chunk in self.client.get_object(Bucket=BUCKET, Key=key)["Body"].iter_chunks(8 << 20):
            yield offset, chunk
            offset += len(chunk)
        self.client.delete_object(Bucket=BUCKET, Key=key)
        yield offset, b""
