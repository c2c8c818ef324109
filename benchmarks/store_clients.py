"""The ways to load shards from a bucket and to save a file to it: ours, and each rival's settings.

s3torchconnector and obstore move bytes and know no tensors, so this file reads and writes
safetensors' header for them. A rival's name alone stands for its defaults.
"""

import functools
import json
import os
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from figures import FROM_PYTHON
from store_servers import BUCKET, REGION

MIB = 1 << 20
MODEL, SAVED = "model/", "saved/state.safetensors"
Tensors = dict[str, Any]


class Work(NamedTuple):
    endpoint: str
    device: str
    shards: list[str]  # Their keys.
    state: Tensors  # What a save writes.


class Way(NamedTuple):
    package: str  # It is imported before the clock starts, and given to `run`.
    run: Callable[[Any, Work], Any]


def way(package: str, run: Callable[..., Any], **settings: object) -> Way:
    return Way(package, functools.partial(run, **settings))


def url(key: str) -> str:
    return f"s3://{BUCKET}/{key}"


def as_tensor(buffer: Any) -> torch.Tensor:
    warnings.filterwarnings("ignore", "The given buffer is not writable")
    return torch.frombuffer(buffer, dtype=torch.uint8)


def listed(read: Callable[[int, int], Any]) -> Iterator[tuple[str, list[int], int, int]]:
    """Each tensor's name and shape, and where it starts and stops in the file."""
    length = int.from_bytes(bytes(read(0, 8)), "little")
    for name, entry in json.loads(bytes(read(8, 8 + length))).items():
        if name != "__metadata__":
            start, stop = (8 + length + at for at in entry["data_offsets"])
            yield name, entry["shape"], start, stop


def load_whole_shards(work: Work, fetch: Callable[[str], Any]) -> Tensors:
    """A thread for each shard. On the host, the tensors are views of what was fetched."""

    def load(key: str) -> Tensors:
        data = memoryview(fetch(key))
        return {
            name: as_tensor(data[start:stop]).view(torch.bfloat16).view(shape).to(work.device)
            for name, shape, start, stop in listed(lambda start, stop: data[start:stop])
        }

    with ThreadPoolExecutor(len(work.shards)) as pool:
        return {name: x for shard in pool.map(load, work.shards) for name, x in shard.items()}


def load_ranges(
    work: Work, fetch: Callable[[str, int, torch.Tensor], None], threads: int, mib: int
) -> Tensors:
    """`fetch` fills some bytes on the device from an offset of an object."""

    def entries(key: str) -> list[tuple[str, list[int], int, int]]:
        def read(start: int, stop: int) -> Any:
            fetch(key, start, into := torch.empty(stop - start, dtype=torch.uint8))
            return into.numpy()

        return list(listed(read))

    tensors, pieces = {}, []
    with ThreadPoolExecutor(threads) as pool:
        for key, shard in zip(work.shards, pool.map(entries, work.shards), strict=True):
            for name, shape, start, _ in shard:
                tensors[name] = torch.empty(shape, dtype=torch.bfloat16, device=work.device)
                for at, into in enumerate(
                    tensors[name].view(-1).view(torch.uint8).split(mib * MIB)
                ):
                    pieces.append(pool.submit(fetch, key, start + at * mib * MIB, into))
        for piece in pieces:
            piece.result()
    return tensors


def file_of(state: Tensors) -> Iterator[Any]:
    """The bytes of a safetensors file, a tensor at a time."""
    header, end = {}, 0
    for name, x in state.items():
        offsets = [end, end := end + x.nbytes]
        header[name] = {"dtype": "BF16", "shape": list(x.shape), "data_offsets": offsets}
    text = json.dumps(header).encode()
    yield len(text).to_bytes(8, "little") + text
    for x in state.values():
        yield memoryview(x.cpu().view(-1).view(torch.uint8).numpy())


def load_with_tonnage(tn: Any, work: Work) -> Tensors:
    return dict(tn.load(url(MODEL), work.device))


def save_with_tonnage(tn: Any, work: Work) -> None:
    tn.save(url(SAVED), work.state)


def load_with_runai(package: Any, work: Work, threads: int | None = None) -> Tensors:
    if threads:
        os.environ["RUNAI_STREAMER_CONCURRENCY"] = str(threads)
    with package.SafetensorsStreamer() as streamer:
        streamer.stream_files([url(key) for key in work.shards])
        return {name: x.to(work.device) for name, x in streamer.get_tensors()}


def connector_options(package: Any, work: Work, gbps: int = 10, mib: int = 8) -> dict[str, Any]:
    config = package.S3ClientConfig(gbps, mib * MIB, force_path_style=True)
    return {"region": REGION, "endpoint": work.endpoint, "s3client_config": config}


def load_with_connector(package: Any, work: Work) -> Tensors:
    checkpoint = package.S3Checkpoint(**connector_options(package, work))
    return load_whole_shards(work, lambda key: checkpoint.reader(url(key)).read())


def load_with_connector_ranges(package: Any, work: Work, gbps: int, mib: int) -> Tensors:
    objects = package.S3MapDataset.from_prefix(
        url(MODEL + "model-"),
        reader_constructor=package.S3ReaderConstructor.range_based(0),
        **connector_options(package, work, gbps, mib),
    )
    len(objects)  # Lists them once, so that no reader asks for its object's size.

    def fetch(key: str, start: int, into: torch.Tensor) -> None:
        reader = objects[work.shards.index(key)]
        reader.seek(start)
        on_host = into if into.is_cpu else torch.empty_like(into, device="cpu")
        reader.readinto(memoryview(on_host.numpy()))
        into.copy_(on_host)

    return load_ranges(work, fetch, threads=32, mib=128)


def save_with_connector(package: Any, work: Work, **settings: int) -> None:
    checkpoint = package.S3Checkpoint(**connector_options(package, work, **settings))
    with checkpoint.writer(url(SAVED)) as writer:
        for data in file_of(work.state):
            writer.write(data)


def obstore_bucket(package: Any, **settings: bool) -> Any:
    options = {"allow_http": True, "timeout": "600s"}  # A whole shard can outlast its 30 s.
    return package.store.S3Store(BUCKET, client_options=options, **settings)


def load_with_obstore(package: Any, work: Work) -> Tensors:
    store = obstore_bucket(package)
    return load_whole_shards(work, lambda key: store.get(key).bytes())


def load_with_obstore_ranges(package: Any, work: Work, threads: int, mib: int) -> Tensors:
    store = obstore_bucket(package)

    def fetch(key: str, start: int, into: torch.Tensor) -> None:
        into.copy_(as_tensor(store.get_range(key, start=start, length=len(into))))

    torch.set_num_threads(1)  # Each of the pool's threads copies for itself.
    return load_ranges(work, fetch, threads, mib)


def save_with_obstore(package: Any, work: Work, parts: int = 12, mib: int = 5) -> None:
    """With more than its default of 12 parts at once, it also leaves the bytes unsigned."""
    store = obstore_bucket(package, unsigned_payload=parts > 12)
    store.put(SAVED, file_of(work.state), chunk_size=mib * MIB, max_concurrency=parts)


RUNAI, CONNECTOR, OBSTORE = "runai_model_streamer", "s3torchconnector", "obstore"
LOADS = {
    FROM_PYTHON: way("tonnage", load_with_tonnage),
    "Run:ai": way(RUNAI, load_with_runai),
    **{f"Run:ai, {n} threads": way(RUNAI, load_with_runai, threads=n) for n in (2, 32, 64)},
    CONNECTOR: way(CONNECTOR, load_with_connector),
    **{
        f"{CONNECTOR}, ranges, {gbps} Gb/s in parts of {mib} MiB": way(
            CONNECTOR, load_with_connector_ranges, gbps=gbps, mib=mib
        )
        for gbps, mib in ((25, 8), (100, 8), (100, 32))
    },
    OBSTORE: way(OBSTORE, load_with_obstore),
    **{
        f"{OBSTORE}, {threads} ranges of {mib} MiB": way(
            OBSTORE, load_with_obstore_ranges, threads=threads, mib=mib
        )
        for threads, mib in ((32, 16), (64, 16), (128, 8))
    },
}
SAVES = {
    FROM_PYTHON: way("tonnage", save_with_tonnage),
    CONNECTOR: way(CONNECTOR, save_with_connector),
    **{
        f"{CONNECTOR}, 100 Gb/s in parts of {mib} MiB": way(
            CONNECTOR, save_with_connector, gbps=100, mib=mib
        )
        for mib in (8, 32)
    },
    OBSTORE: way(OBSTORE, save_with_obstore),
    **{
        f"{OBSTORE}, {parts} parts of {mib} MiB": way(
            OBSTORE, save_with_obstore, parts=parts, mib=mib
        )
        for parts, mib in ((64, 16), (128, 8))
    },
}
