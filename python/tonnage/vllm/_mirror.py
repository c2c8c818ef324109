"""Gives vLLM, which reads no bucket, a local folder that stands for a model in one.

A mirror has the model's small files, and a stub for each file of weights. The stub of a safetensors
file is its header, because vLLM reads headers to learn which layers are quantised and whether the
embeddings are tied. So vLLM decides all that it would for the real folder, and the loader then
reads the files that it chose from the bucket. Any other reader of a stub fails for lack of data.
"""

import hashlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .. import Remote

_MIRRORS = "tonnage-mirrors"
_SMALL_BYTES = 64 << 20
_MOST_HEADER_BYTES = 100_000_000  # The limit of safetensors.


def _mirrored_bytes(url: str, name: str, remote: Remote) -> bytes | None:
    """What the mirror holds of a file. None leaves the file out."""
    with remote.open(url + name) as file:
        is_small = file.seek(0, os.SEEK_END) <= _SMALL_BYTES
        file.seek(0)
        # vLLM reads some small weights itself, such as those of sentence-transformers' stages.
        is_shard = "/" not in name and name.endswith((".safetensors", ".bin"))
        if is_small and not is_shard:
            return file.read()
        if not name.endswith(".safetensors"):
            return b"" if name.endswith((".bin", ".pt")) else None
        start = file.read(8)
        size = int.from_bytes(start, "little")
        header = file.read(size) if size <= _MOST_HEADER_BYTES else b""
        if not size or len(header) < size:
            raise ValueError(
                f"{url}{name} has no whole safetensors header; is the upload complete?"
            )
        return start + header


def _fetch(url: str, remote: Remote, to: Path) -> str:
    """Fills a folder with the model's files and its subfolders' files, and gives their digest."""

    def names(folder: str) -> list[str]:
        listed = remote.list(url + folder)
        return [folder + x for x in listed if not x.startswith((".", "checkpoint-"))]

    def fetch(name: str) -> list[tuple[str, str]]:
        try:
            data = _mirrored_bytes(url, name, remote)
        except FileNotFoundError:  # The name is a folder's.
            return [] if "/" in name else [x for inner in names(f"{name}/") for x in fetch(inner)]
        if data is None:
            return []
        (to / name).parent.mkdir(parents=True, exist_ok=True)
        (to / name).write_bytes(data)
        return [(name, hashlib.sha256(data).hexdigest())]

    with ThreadPoolExecutor(8) as pool:
        files = sorted(x for fetched in pool.map(fetch, names("")) for x in fetched)
    if not files:
        raise FileNotFoundError(f"{url} holds no files; give the URL of a model's folder")
    return hashlib.sha256(repr((url, files)).encode()).hexdigest()[:32]


def mirror(url: str, remote: Remote, cache: str) -> str:
    """Makes a mirror under `cache`, of what the bucket holds now, and gives its path.

    A mirror is named after its contents and appears whole, so servers can share a cache. Its URL
    lies beside it, where no model's own files can put one.
    """
    url = url.removesuffix("/") + "/"
    (mirrors := Path(cache, _MIRRORS).absolute()).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".new-", dir=mirrors) as temporary:
        new, origin = Path(temporary, "model"), Path(temporary, "url")
        folder = mirrors / _fetch(url, remote, new)
        origin.write_bytes(os.fsencode(url))
        origin.replace(f"{folder}.url")
        try:
            new.rename(folder)
        except OSError:
            if not folder.is_dir():
                raise
    return str(folder)


def origin_of(folder: str) -> str | None:
    """The URL that a folder mirrors, ending in a slash. None for anything but a mirror."""
    origin = Path(f"{folder}.url")
    is_mirror = origin.parent.name == _MIRRORS and origin.is_file()
    return os.fsdecode(origin.read_bytes()) if is_mirror else None
