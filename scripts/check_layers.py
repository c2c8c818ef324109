"""Fails if a file includes a layer below its own, or a header that its place rules out."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

LAYERS = [
    "core",
    "encodings",
    "os",
    "io",
    "cpu",
    "cuda",
    "memory",
    "transfer",
    "storage",
    "formats",
    "checkpoint",
    "residency",
]
CUDA = re.compile(r"cuda|cub/|thrust/|nvtx")
THIRD_PARTY = re.compile(r"fmt/|hwy/|zlib|libdeflate|nlohmann/|curl/|pugixml|CLI/|nanobind/")
FOR_THRUST_USERS = Path("include/tonnage/thrust.hpp")


def fault(path: Path, bracket: str, header: str) -> str | None:
    own = path.parts[1] if path.parts[0] == "src" else path.parts[0]
    if bracket == "<":
        if CUDA.match(header) and own != "cuda" and path != FOR_THRUST_USERS:
            return "only src/cuda includes CUDA"
        if THIRD_PARTY.match(header) and own == "include":
            return "public headers include no third party's"
        return None
    other = header.split("/")[0]
    if own not in LAYERS and (other in LAYERS or header.startswith(("..", "src/"))):
        return "public headers and the fronts include no private one"
    if other == "cuda" != own:
        return "the other layers reach CUDA through core/backend.hpp"
    if own == "formats" and other == "os":
        return "a format sees only a source"
    if own in LAYERS and other not in LAYERS[: LAYERS.index(own) + 1]:
        return f"{own} includes only the layers above it"
    return None


def faults() -> Iterator[str]:
    for folder in "include", "src", "cli", "python/src":
        for path in sorted(Path(folder).rglob("*.[ch]*")):
            for bracket, header in re.findall(r'^#include ([<"])(.*)[>"]', path.read_text(), re.M):
                if reason := fault(path, bracket, header):
                    yield f"{path}: {header}: {reason}"


if __name__ == "__main__":
    sys.exit("\n".join(faults()) or None)
