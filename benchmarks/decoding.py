"""Decodes each scheme, beside its Python reference. Takes MiB, "cpu" or "cuda", and threads.

On the host, one matrix is decoded to the dtype that its reference gives. Tonnage reads it from a
cached file, and the reference has it in memory already. For the GPU, a file repeats that matrix,
and a fourth argument names the program bench_decode.
"""

import functools
import importlib
import json
import math
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import tonnage as tn
import torch
from figures import FROM_PYTHON, print_figure
from with_torch import print_link, random_weights, speeds

Tensors = dict[str, torch.Tensor]


class Case(NamedTuple):
    write: Callable[[Path, int], object]
    """Takes a folder, and how often to repeat the matrix."""
    stored_bytes: int
    reference: Callable[[], torch.Tensor]


def codes(*shape: int, below: int = 256, first: int = 0) -> torch.Tensor:
    return torch.randint(first, below, shape, dtype=torch.uint8)


def in_safetensors(config: dict[str, Any], parts: Tensors, decode: Callable[..., Any]) -> Case:
    def write(folder: Path, count: int) -> None:
        (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
        tn.save(folder, {f"{at}.{leaf}": x for at in range(count) for leaf, x in parts.items()})

    return Case(write, sum(x.nbytes for x in parts.values()), lambda: decode(*parts.values()))


def block_fp8(side: int) -> Case:
    module = importlib.import_module("compressed_tensors.entrypoints.convert")
    parts = {
        "weight": torch.randn(side, side).to(torch.float8_e4m3fn),
        "weight_scale_inv": torch.rand(side // 128, side // 128),
    }
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    return in_safetensors(config, parts, module.FP8BlockDequantizer()._create_dequantized_weight)


def mxfp4(side: int) -> Case:
    module = importlib.import_module("transformers.integrations.mxfp4")
    parts = {
        "w_blocks": codes(1, side, side // 32, 16),
        "w_scales": codes(1, side, side // 32, first=120, below=130),
    }
    return in_safetensors({"quant_method": "mxfp4"}, parts, module.convert_moe_packed_tensors)


def nvfp4(side: int) -> Case:
    helpers = importlib.import_module("compressed_tensors.compressors.nvfp4.helpers")
    quantization = importlib.import_module("compressed_tensors.quantization")
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    parts = {
        "weight_packed": codes(side, side // 2),
        "weight_scale": torch.rand(side, side // 16).to(torch.float8_e4m3fn),
        "weight_global_scale": torch.tensor([4.0]),
    }

    def decode(packed: torch.Tensor, scale: torch.Tensor, second: torch.Tensor) -> Any:
        return quantization.dequantize(
            helpers.unpack_fp4_from_uint8(packed, side, side),
            scale.bfloat16(),
            args=quantization.QuantizationArgs(**weights),
            global_scale=second,
            dtype=torch.bfloat16,
        )

    config = {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}
    return in_safetensors(config, parts, decode)


def gptq(side: int) -> Case:
    """Its references are inside other programs, so this is the rule in PyTorch's operations."""
    parts = {
        "qweight": codes(side // 8, side * 4).view(torch.int32),
        "qzeros": codes(side // 128, side // 2).view(torch.int32),
        "scales": torch.rand(side // 128, side).half(),
        "g_idx": torch.arange(side, dtype=torch.int32) // 128,
    }

    def decode(*given: torch.Tensor) -> torch.Tensor:
        packed, packed_zeros, scales, groups = given
        shifts = torch.arange(0, 32, 4, dtype=torch.int32)
        weight = (packed[:, None] >> shifts[:, None] & 15).to(torch.int8).view(side, side)
        zeros = ((packed_zeros[..., None] >> shifts) + 1 & 15).to(torch.int8).view(-1, side)
        return ((weight - zeros[groups]) * scales.float()[groups]).bfloat16().T.contiguous()

    return in_safetensors({"quant_method": "gptq", "bits": 4, "group_size": 128}, parts, decode)


def in_gguf(name: str, side: int) -> Case:
    gguf = importlib.import_module("gguf")
    kind = gguf.GGMLQuantizationType[name]
    numbers, size = gguf.GGML_QUANT_SIZES[kind]
    # These bytes make scales that are finite and normal.
    blocks = codes(side, side // numbers * size, first=4, below=0x3C).numpy()

    def write(folder: Path, count: int) -> None:
        writer = gguf.GGUFWriter(folder / "model.gguf", "llama")
        for at in range(count):
            writer.add_tensor(str(at), blocks, raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return Case(write, blocks.nbytes, lambda: torch.from_numpy(gguf.dequantize(blocks, kind)))


CASES: dict[str, Callable[[int], Case]] = {
    "block fp8": block_fp8,
    "MXFP4": mxfp4,
    "NVFP4": nvfp4,
    "GPTQ": gptq,
    **{name: functools.partial(in_gguf, name) for name in ("Q8_0", "Q4_K", "Q6_K")},
}


def checker(case: Case) -> Callable[[Any], bool]:
    expected = case.reference()

    def is_right(array: Any) -> bool:
        got = torch.from_dlpack(array).cpu()
        return bool(torch.equal(got, expected.to(got.dtype)))

    return is_right


def on_host(name: str, case: Case, folder: Path) -> None:
    case.write(folder, 1)
    checkpoint, dtype = tn.open(folder, dequantize=True), case.reference().dtype
    ways: dict[str, Callable[[], Any]] = {
        FROM_PYTHON: lambda: checkpoint.load("cpu", dtype).popitem()[1],
        "Reference": case.reference,
    }
    for by, way in ways.items():
        values = speeds(case.stored_bytes, way, checker(case), runs=7 if by == FROM_PYTHON else 3)
        print_figure(f"Decode {name} (host)", by, values)


def on_gpu(name: str, case: Case, folder: Path, mib: int) -> None:
    count, is_right = max((mib << 20) // case.stored_bytes, 1), checker(case)
    case.write(folder, count)
    work = f"Load and decode {name}"
    print_link(work, random_weights(mib))
    load = functools.partial(tn.load, folder, "cuda", "bfloat16", dequantize=True)
    values = speeds(count * case.stored_bytes, load, lambda got: is_right(got.popitem()[1]))
    print_figure(work, FROM_PYTHON, values)
    plain = functools.partial(tn.load, folder, "cuda")
    print_figure(work, "Tonnage, without decoding", speeds(count * case.stored_bytes, plain, bool))
    subprocess.run([sys.argv[4], folder, f"Decode {name} (GPU)"], check=True)


def main() -> None:
    mib, device, threads = int(sys.argv[1]), sys.argv[2], int(sys.argv[3])
    torch.set_num_threads(threads)
    # At 1024 MiB, a matrix has 4096 or 8192 on a side.
    side = max(math.isqrt(mib << (14 if device == "cpu" else 16)) // 256, 1) * 256
    for name, make in CASES.items():
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as folder:
            if device == "cpu":
                on_host(name, make(side), Path(folder))
            else:
                on_gpu(name, make(side), Path(folder), mib)


if __name__ == "__main__":
    main()
