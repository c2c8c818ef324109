"""Check that checkpoints load as safetensors and NumPy read them, and that they read our files."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import safetensors


def read(path):
    """Gives the metadata, and each tensor's dtype, shape and little-endian, row-major bytes."""
    if path.suffix == ".npy":
        array = np.load(path)
        array = array.astype(array.dtype.newbyteorder("<"))
        return {}, {path.stem: (array.dtype, list(array.shape), array.tobytes())}
    files = [path]
    if path.suffix == ".json":
        shards = set(json.loads(path.read_text())["weight_map"].values())
        files = [path.parent / shard for shard in shards]
    metadata, tensors = {}, {}
    for file in files:
        with safetensors.safe_open(file, "numpy") as opened:
            metadata |= opened.metadata() or {}
        for name, tensor in safetensors.deserialize(file.read_bytes()):
            tensors[name] = (tensor["dtype"], tensor["shape"], bytes(tensor["data"]))
    return metadata, tensors


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("bin", type=Path, help="the build's bin folder")
    parser.add_argument("files", type=Path, nargs="+", help="safetensors, index or .npy files")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    def run(program, *arguments):
        command = [args.bin / program, *arguments]
        return subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout

    for path in args.files:
        expected = read(path)
        tensors = expected[1]
        if run("dump_tensors", path, args.device) != b"".join(
            tensors[name][2] for name in sorted(tensors)
        ):
            sys.exit(f"{path} loads differently")
        is_npy = path.suffix == ".npy"
        for options in [[]] if is_npy else [[], ["--shard-size", "10MB"]]:
            with tempfile.TemporaryDirectory() as folder:
                out = Path(folder) / (path.name if is_npy else "model.safetensors")
                report = json.loads(run("tonnage", "convert", path, out, "--json", *options))
                if read(Path(report["file"])) != expected:
                    sys.exit(f"{path} is saved differently with {options}")
        print(f"{path}: {len(tensors)} tensors are equal, as loaded and as saved")


if __name__ == "__main__":
    main()
