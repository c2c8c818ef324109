"""Check that a checkpoint loads, bit for bit, as safetensors reads it and PyTorch converts it."""

import argparse
import subprocess
import sys

import torch
from safetensors.torch import load_file

CONVERTED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dump_tensors", help="the program of that name in the build's bin folder")
    parser.add_argument("file")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="bfloat16")
    args = parser.parse_args()

    command = [args.dump_tensors, args.file, args.device, args.dtype]
    ours = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
    tensors = load_file(args.file)
    offset = 0
    for name in sorted(tensors):
        tensor = tensors[name]
        if tensor.dtype in CONVERTED:
            tensor = tensor.to(getattr(torch, args.dtype))
        theirs = tensor.reshape(-1).view(torch.uint8).numpy().tobytes()
        if ours[offset : offset + len(theirs)] != theirs:
            sys.exit(f"{name} differs")
        offset += len(theirs)
    if offset != len(ours):
        sys.exit(f"Tonnage gave {len(ours)} bytes, and PyTorch {offset}")
    print(f"{len(tensors)} tensors, {offset} bytes on {args.device}: equal to {torch.__version__}")


if __name__ == "__main__":
    main()
