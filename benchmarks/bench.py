"""Measure every target beside the rivals that are installed. Without a GPU, the host's alone."""

import argparse
import importlib.metadata
import sys
from pathlib import Path
from typing import Any

import report
from figures import merged
from programs import GPU_PARTS, HOST_PARTS, Programs

RIVALS = (
    *("torch", "cupy", "numpy", "librmm"),
    *("safetensors", "fastsafetensors", "instanttensor", "runai_model_streamer"),
    *("gguf", "transformers", "compressed_tensors", "torch_memory_saver", "accelerate"),
    *("s3torchconnector", "obstore", "diffusers", "bitsandbytes", "peft", "lightning"),
)


def describe(info: dict[str, Any], mib: int) -> dict[str, Any]:
    host = f"{info['threads']} threads ({info['simd']})"
    packages = importlib.metadata.packages_distributions()
    return {
        "hardware": " with ".join([*(gpu["name"] for gpu in info["gpus"][:1]), host]),
        "MiB": mib,
        "tonnage": info["version"],
    } | {name: importlib.metadata.version(packages[name][0]) for name in RIVALS if name in packages}


def main() -> None:
    names = [part.__name__ for part in (*HOST_PARTS, *GPU_PARTS)]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the build's bin folder")
    parser.add_argument("output", type=Path, help="a folder for the JSON, the table and the chart")
    parser.add_argument(
        "--mib",
        type=int,
        default=1024,
        help="the targets are for 1024; host conversions take a quarter",
    )
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="these parts")
    args = parser.parse_args()

    programs = Programs(args.programs, args.mib)
    run = report.Run(describe(programs.info, args.mib), [], programs.failures)
    for part in (*HOST_PARTS, *(GPU_PARTS if programs.info["gpus"] else ())):
        if part.__name__ in args.only:
            part(programs)
            run.figures = merged(programs.figures)
            report.write_json(run, args.output)  # A run that is cut short keeps its finished parts.
    report.write(run, args.output)
    sys.exit(1 if run.failures else 0)


if __name__ == "__main__":
    main()
