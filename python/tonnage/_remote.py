"""Paths that are URLs, and how to reach them."""

import dataclasses
import io
import os
from collections.abc import Callable, Mapping
from typing import Any, Literal

from . import _core

# The key, the secret and the token, as botocore, boto3, STS, Tonnage's C++ and s3fs name them.
_CREDENTIAL_NAMES = (
    ("access_key", "secret_key", "token"),
    ("aws_access_key_id", "aws_secret_access_key", "aws_session_token"),
    ("AccessKeyId", "SecretAccessKey", "SessionToken"),
    ("access_key_id", "secret_access_key", "session_token"),
    ("key", "secret", "token"),
)


@dataclasses.dataclass(frozen=True, kw_only=True, repr=False)
class Remote:
    """How to reach an https://, http://, s3:// or hf:// path. None stands for a default."""

    endpoint: str | None = None
    """The server of s3://. The default comes from AWS_ENDPOINT_URL."""
    region: str | None = None
    """The bucket's. The default comes from AWS_REGION, or from the server."""
    credentials: Callable[[], object] | Literal["instance"] | None = None
    """For s3://. The default is AWS's variables, and then botocore's chain if that is installed.

    Only with "instance" does the chain ask the metadata service of an instance or a container. A
    function gives (key, secret) or (key, secret, token), a dict or an object with botocore's or
    AWS's names for those, or None for unsigned requests. Any thread may call it: before the first
    request, and again when the server refuses what it gave.
    """
    headers: Mapping[str, str] | None = dataclasses.field(default=None, hash=False)
    """Sent to the URL's own host, and never to a host that it redirects to."""
    connections: int | None = None
    """The most requests at a time, from 1 to 256. The default is 160."""
    retries: int | None = None
    """How many times in a row a request is tried again after a fault. The default is 6."""
    timeout: float | None = None
    """The seconds after which a silent connection counts as dropped. The default is 15."""
    max_overread: float | None = None
    """A read transfers at most this many times the bytes that it needs. The default is 1.2."""

    def __post_init__(self) -> None:
        if not (self.credentials in (None, "instance") or callable(self.credentials)):
            raise TypeError(
                'credentials is None, "instance", or a function such as `lambda: (key, secret)`'
            )
        if self.headers is not None:
            object.__setattr__(self, "headers", dict(self.headers))

    def list(self, url: str) -> list[str]:
        """The names of the files and the folders in a folder. A missing folder has none."""
        return _core._list_folder(url, self)

    def open(self, url: str) -> io.BufferedReader:
        """Opens one version of any file, such as a model's config, for reading and seeking."""
        return open_url(url, self)

    def __repr__(self) -> str:
        safe: dict[str, object] = dict(vars(self))
        safe |= {
            "endpoint": self.endpoint and shown(self.endpoint),
            "credentials": ... if callable(self.credentials) else self.credentials,
            "headers": None if self.headers is None else dict.fromkeys(self.headers, ...),
        }
        fields = ", ".join(f"{name}={x!r}" for name, x in safe.items() if x is not None)
        return f"tonnage.Remote({fields})".replace("=Ellipsis", "=...").replace(" Ellipsis", " ...")


def is_url(path: object) -> bool:
    return isinstance(path, str | bytes | os.PathLike) and _core._is_url(path)


def shown(path: Any) -> str:
    """A path for a message. A URL loses its password and its query, which may be a signature."""
    return _core._shown(path) if is_url(path) else os.fsdecode(path)


def joined(folder: Any, name: str) -> str:
    """The URL of a name in a folder. pathlib would drop a slash of "://"."""
    url = os.fsdecode(folder)
    path, mark, query = url.partition("?") if url.startswith("http") else (url, "", "")
    return f"{path.removesuffix('/')}/{name}{mark}{query}"


def settled(path: str, remote: Remote | None) -> Remote:
    """What the core uses for a path: `remote`, with the gaps that botocore can fill filled."""
    if not isinstance(remote := Remote() if remote is None else remote, Remote):
        raise TypeError(f"remote is a tonnage.Remote, not {type(remote).__name__}")
    if path[:5].lower() != "s3://" or callable(remote.credentials):
        return remote
    if remote.credentials is None and os.environ.get("AWS_ACCESS_KEY_ID"):
        return remote
    try:
        from . import _aws  # It imports botocore, which is slow.
    except ModuleNotFoundError as error:
        if remote.credentials is None:
            return remote
        fault = "Remote(credentials=\"instance\") needs botocore: pip install 'tonnage[s3]'"
        raise ModuleNotFoundError(fault, name=error.name) from None
    return _aws.completed(remote)


def credentials_from(function: Callable[[], Any]) -> tuple[str, str, str]:
    """Calls a user's function, and gives the key, the secret and the token that it returned."""
    if (given := function()) is None:
        return "", "", ""
    if hasattr(given, "get_frozen_credentials"):  # Its attributes may change between two reads.
        given = given.get_frozen_credentials()
    if isinstance(given, tuple | list) and len(given) in (2, 3):
        forms = [[*given, None][:3]]
    elif isinstance(given, Mapping):
        forms = [[given.get(name) for name in names] for names in _CREDENTIAL_NAMES]
    else:
        forms = [[getattr(given, name, None) for name in names] for names in _CREDENTIAL_NAMES]
    for key, secret, token in forms:
        if isinstance(key, str) and isinstance(secret, str) and isinstance(token, str | None):
            return key, secret, token or ""
    raise TypeError(
        f"the credentials function returned a {type(given).__name__} with no key and secret as "
        "text; return (key, secret), (key, secret, token) or None"
    )


class RemoteFile(io.RawIOBase):
    """One version of the file at a URL, for the reads that another library does itself."""

    def __init__(self, url: Any, remote: Remote | None) -> None:
        self.name = shown(url)
        self._file = _core._open_file(url, remote)
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        if (position := (0, self._position, self._file.size)[whence] + offset) < 0:
            raise OSError(f"{self.name}: can't seek to byte {position}")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        dst = memoryview(buffer).cast("B")
        data = self._take(min(len(dst), 64 << 20))  # The bytes pass through a copy of this size.
        dst[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._take(self._file.size)

    def _take(self, most: int) -> bytes:
        size = min(most, self._file.size - self._position)
        data = self._file.read(self._position, size) if size > 0 else b""
        self._position += len(data)
        return data


def open_url(url: Any, remote: Remote | None) -> io.BufferedReader:
    return io.BufferedReader(RemoteFile(url, remote), 64 << 10)
