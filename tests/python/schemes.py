"""Random weights in each quantised scheme, with the values that the scheme's rule gives them."""

import json
from typing import NamedTuple

import ml_dtypes
import numpy as np
import tonnage as tn

E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], "float32")
MODULE = "model.layers.0.mlp"


class Weight(NamedTuple):
    config: dict
    tensors: dict
    expected: np.ndarray
    leaf: str = "weight"

    @property
    def name(self):
        return f"{MODULE}.{self.leaf}"

    def save(self, folder, **options):
        folder.mkdir(exist_ok=True)
        config = {"dtype": "bfloat16", "limit": float("inf"), "quantization_config": self.config}
        (folder / "config.json").write_text(json.dumps(config))
        arrays = {f"{MODULE}.{leaf}": x for leaf, x in self.tensors.items()}
        tn.save(folder, {**arrays, "model.norm.weight": np.ones(3, "float32")}, **options)
        return folder


def same(array, expected):
    return array.shape == expected.shape and array.tobytes() == expected.tobytes()


def f32(x):
    return np.asarray(x).astype("float32")


def positive(rng, shape, dtype="float32"):
    return np.asarray(rng.uniform(0.01, 2, shape)).astype(dtype)


def spread(cells, block, shape):
    """The cell of each number."""
    return f32(cells)[np.arange(shape[0])[:, None] // block[0], np.arange(shape[1]) // block[1]]


def cells_for(shape, block):
    return -(-shape[0] // block[0]), -(-shape[1] // block[1])


def packed(codes, axis=-1, bits=4, word="uint32", order=None):
    """Neighbours along `axis` share a word, the first in its lowest bits."""
    codes = np.moveaxis(codes, axis, -1).astype(word)
    count = np.dtype(word).itemsize * 8 // bits
    codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % count)])
    shifts = (np.array(order or range(count)) * bits).astype(word)
    words = np.bitwise_or.reduce(codes.reshape(*codes.shape[:-1], -1, count) << shifts, -1)
    words = np.ascontiguousarray(np.moveaxis(words, -1, axis))
    return words.view("int32") if word == "uint32" else words


def compressed(kind, bits, strategy, **more):
    weights = {"type": kind, "num_bits": bits, "strategy": strategy, "symmetric": True, **more}
    return {"quant_method": "compressed-tensors", "config_groups": {"a": {"weights": weights}}}


def fp8_codes(rng, shape, dtype="float8_e4m3fn"):
    bits = rng.integers(0, 256, shape, "uint8")
    return np.where(np.isfinite(f32(bits.view(dtype))), bits, 0).astype("uint8").view(dtype)


def json_bytes(value):
    return np.frombuffer(json.dumps(value).encode(), "uint8")


def powers_of_two(rng, shape):
    """Their bytes in E8M0, and their values."""
    exponents = rng.integers(115, 130, shape, "uint8")
    return exponents, np.ldexp(f32(1), exponents.astype(int) - 127)


def as_e8m0(exponents):
    return tn.Array.from_bytes(tn.to(exponents).storage, "F8_E8M0", exponents.shape)


def fp8_block(rng, shape, e8m0=False, scale_leaf="weight_scale_inv"):
    codes, cells = fp8_codes(rng, shape), cells_for(shape, (128, 128))
    scales = stored = positive(rng, cells)
    if e8m0:
        exponents, scales = powers_of_two(rng, cells)
        stored = as_e8m0(exponents)
    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    expected = f32(codes) * spread(scales, (128, 128), shape)
    return Weight(config, {"weight": codes, scale_leaf: stored}, expected)


def experts(rng, shape, scheme):
    """A stack of three, each quantised by itself."""
    function, options = SCHEMES[scheme]
    shape = (shape[0], -(-shape[1] // 8) * 8) if scheme == "int4" else shape
    each = [function(rng, shape, **options) for _ in range(3)]
    tensors = {
        leaf.replace("weight", "up_proj"): np.stack([x.tensors[leaf] for x in each])
        for leaf in each[0].tensors.keys() - {"weight_shape"}
    }
    return Weight(each[0].config, tensors, np.stack([x.expected for x in each]), "up_proj")


def deepseek_fp4(rng, shape):
    shape = shape[0], -(-shape[1] // 32) * 32
    codes = rng.integers(0, 16, shape)
    exponents, scales = powers_of_two(rng, cells_for(shape, (1, 32)))
    tensors = {"weight": packed(codes, word="uint8").view("int8"), "scale": as_e8m0(exponents)}
    config = {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
    return Weight(config, tensors, E2M1[codes] * spread(scales, (1, 32), shape))


def mistral(rng, shape):
    codes, scale = fp8_codes(rng, shape), positive(rng, 1, ml_dtypes.bfloat16)
    tensors = {"weight": codes, "qscale_weight": scale, "qscale_act": scale}
    return Weight({"qformat_weight": "fp8_e4m3"}, tensors, f32(codes) * f32(scale))


def in_tiles(scales):
    """As cuBLAS's manual lays out the scales of blocks: in tiles of 128 rows and 4 columns."""
    rows, columns = -(-scales.shape[0] // 128) * 128, -(-scales.shape[1] // 4) * 4
    row, column = np.indices(scales.shape)
    tile = row // 128 * (columns // 4) + column // 4
    tiled = np.zeros(rows * columns, scales.dtype)
    tiled[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    return tiled.reshape(rows, columns)


def comfy(rng, shape, kind):
    """It pads both axes to whole groups."""
    group = 16 if kind == "nvfp4" else 32
    stored = tuple(-(-length // group) * group for length in shape)
    cells = cells_for(stored, (1, group))
    tensors = {"comfy_quant": json_bytes({"format": kind, "orig_shape": shape})}
    if kind == "nvfp4":
        codes, second = rng.integers(0, 16, stored), positive(rng, ())
        scales = positive(rng, cells, "float8_e4m3fn")
        tensors["weight"] = packed(codes, word="uint8", order=[1, 0])
        tensors |= {"weight_scale": in_tiles(scales), "weight_scale_2": second}
        expected = E2M1[codes] * (spread(scales, (1, 16), stored) * second)
    else:
        exponents, scales = powers_of_two(rng, cells)
        tensors |= {"weight": fp8_codes(rng, stored), "weight_scale": in_tiles(exponents)}
        expected = f32(tensors["weight"]) * spread(scales, (1, 32), stored)
    return Weight(None, tensors, np.ascontiguousarray(expected[: shape[0], : shape[1]]))


def llm_int8(rng, shape):
    codes, peaks = rng.integers(-127, 128, shape, "int8"), positive(rng, shape[0])
    tensors = {"weight": codes, "SCB": peaks, "weight_format": np.zeros((), "uint8")}
    expected = f32(codes) * peaks[:, None] * f32(1 / 127)
    return Weight({"quant_method": "bitsandbytes"}, tensors, expected)


def fp8_tensor(rng, shape):
    codes, scale = fp8_codes(rng, shape, "float8_e5m2"), positive(rng, ()) / f32(4)
    tensors = {"weight": codes, "weight_scale": f32(scale), "input_scale": f32(1)}
    return Weight({"quant_method": "modelopt", "quant_algo": "FP8"}, tensors, f32(codes) * scale)


def int8_channel(rng, shape, symmetric=True):
    codes = rng.integers(-128, 128, shape, "int8")
    scales = positive(rng, (shape[0], 1), ml_dtypes.bfloat16)
    zeros = rng.integers(-128, 128, scales.shape, "int8") * (not symmetric)
    tensors = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    config = compressed("int", 8, "channel", symmetric=symmetric)
    return Weight(config, tensors, (f32(codes) - f32(zeros)) * f32(scales))


def mxfp4(rng, shape):
    out, inner = shape[0], -(-shape[1] // 32) * 32
    codes = rng.integers(0, 16, (2, out, inner))
    scales = rng.integers(115, 135, (2, out, inner // 32), "uint8")
    blocks = packed(codes, word="uint8").reshape(2, out, -1, 16)
    expected = np.ldexp(E2M1[codes], scales.repeat(32, -1).astype(int) - 127).swapaxes(1, 2)
    tensors = {"up_blocks": blocks, "up_scales": scales}
    return Weight({"quant_method": "mxfp4"}, tensors, np.ascontiguousarray(expected), "up")


def nvfp4(rng, shape, modelopt=False):
    shape = shape[0], -(-shape[1] // 16) * 16
    codes, second = rng.integers(0, 16, shape), positive(rng, 1)
    scales = positive(rng, cells_for(shape, (1, 16)), "float8_e4m3fn")
    each, stored = spread(scales, (1, 16), shape), packed(codes, word="uint8")
    if modelopt:
        tensors = {"weight": stored, "weight_scale": scales, "weight_scale_2": second.reshape(())}
        config = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        return Weight(config, tensors, (E2M1[codes] + f32(0)) * (each * second))
    tensors = {"weight_packed": stored, "weight_scale": scales, "weight_global_scale": second}
    config = compressed("float", 4, "tensor_group", group_size=16)
    return Weight(config, tensors, E2M1[codes] * (each / second))


def packed_integers(rng, shape, bits=4, symmetric=True, reordered=False):
    codes, cells = rng.integers(0, 1 << bits, shape), cells_for(shape, (1, 32))
    scales, groups = positive(rng, cells, "float16"), np.arange(shape[1], dtype="int32") // 32
    zeros = np.full(cells, 1 << bits - 1) if symmetric else rng.integers(0, 1 << bits, cells)
    tensors = {"weight_packed": packed(codes, bits=bits), "weight_scale": scales}
    tensors["weight_shape"] = np.array(shape)
    if not symmetric:
        tensors["weight_zero_point"] = packed(zeros, 0, bits)
    if reordered:
        tensors["weight_g_idx"] = groups = rng.permutation(groups)
    config = compressed("int", bits, "group", group_size=32, symmetric=symmetric)
    return Weight(config, tensors, f32(codes - zeros[:, groups]) * f32(scales)[:, groups])


def gptq(rng, shape, writer="auto-gptq", reordered=False, awq=False, bits=4, group=32, sym=False):
    per_word, levels = 32 // bits, 1 << bits
    out, inner = (-(-length // per_word) * per_word for length in shape)
    groups = np.arange(inner, dtype="int32") // (inner if group == -1 else group)
    groups = rng.permutation(groups) if reordered else groups
    codes = rng.integers(0, levels, (inner, out))
    zeros = rng.integers(0, levels, (groups.max() + 1, out))
    zeros[:, ::5] = 0  # The writers differ only in this zero point.
    zeros = np.full_like(zeros, levels // 2) if sym else zeros
    tensors = {"scales": positive(rng, zeros.shape, "float16")}
    config = {"quant_method": "awq" if awq else "gptq", "bits": bits, "group_size": group}
    if awq:
        order = [0, 4, 1, 5, 2, 6, 3, 7]
        tensors |= {"qweight": packed(codes, order=order), "qzeros": packed(zeros, order=order)}
    else:
        tensors |= {"qweight": packed(codes, 0, bits), "qzeros": packed(zeros, bits=bits)}
        tensors["g_idx"] = groups
        config["sym"] = sym
        config["checkpoint_format"] = "gptq_v2" if writer == "v2" else "gptq"
        if writer == "auto-gptq":  # It adds one, and drops the carry.
            tensors["qzeros"] = packed((zeros - 1) % levels, bits=bits)
        elif writer == "gptqmodel":
            tensors["qzeros"] = tensors["qzeros"] - np.int32(
                0x11111111 if bits == 4 else 0x01010101
            )
            config["meta"] = {"quantizer": ["gptqmodel:5.6.12"]}
    expected = f32(codes - zeros[groups]) * f32(tensors["scales"])[groups]
    return Weight(config, tensors, np.ascontiguousarray(expected.T))


def nf4(rng, shape, nested=True):
    size = shape[0] * shape[1]
    codes, table = rng.integers(0, 16, size), f32(rng.uniform(-1, 1, 16))
    state = {"quant_type": "nf4", "blocksize": 64, "shape": shape}
    stored = packed(codes, word="uint8", order=[1, 0])
    tensors = {"weight.quant_map": table, "weight.absmax": positive(rng, -(-size // 64))}
    scales = tensors["weight.absmax"]
    if nested:
        picks = tensors["weight.absmax"] = rng.integers(0, 256, len(scales), "uint8")
        entries = tensors["weight.nested_quant_map"] = f32(rng.uniform(-1, 1, 256))
        second = tensors["weight.nested_absmax"] = positive(rng, -(-len(scales) // 256))
        state |= {"nested_blocksize": 256, "nested_offset": 0.1}
        scales = entries[picks] * second[np.arange(len(picks)) // 256] + f32(0.1)
    tensors["weight"] = (stored if len(stored) % 2 else stored.view(ml_dtypes.bfloat16))[:, None]
    tensors["weight.quant_state.bitsandbytes__nf4"] = json_bytes(state)
    expected = (table[codes] * scales[np.arange(size) // 64]).reshape(shape)
    return Weight({"quant_method": "bitsandbytes"}, tensors, expected)


SCHEMES = {
    "fp8-block": (fp8_block, {}),
    "fp8-block-e8m0": (fp8_block, {"e8m0": True}),
    "fp8-experts": (experts, {"scheme": "fp8-block"}),
    "fp8-deepseek": (fp8_block, {"e8m0": True, "scale_leaf": "scale"}),
    "fp4-deepseek": (deepseek_fp4, {}),
    "fp8-mistral": (mistral, {}),
    "fp8-tensor": (fp8_tensor, {}),
    "int8": (int8_channel, {}),
    "int8-zeros": (int8_channel, {"symmetric": False}),
    "mxfp4": (mxfp4, {}),
    "nvfp4": (nvfp4, {}),
    "nvfp4-modelopt": (nvfp4, {"modelopt": True}),
    "nvfp4-experts": (experts, {"scheme": "nvfp4-modelopt"}),
    "nvfp4-packed-experts": (experts, {"scheme": "nvfp4"}),
    "nvfp4-comfy": (comfy, {"kind": "nvfp4"}),
    "mxfp8-comfy": (comfy, {"kind": "mxfp8"}),
    "int4": (packed_integers, {}),
    "int4-experts": (experts, {"scheme": "int4"}),
    "int4-zeros": (packed_integers, {"symmetric": False}),
    "int4-reordered": (packed_integers, {"symmetric": False, "reordered": True}),
    "int8-packed": (packed_integers, {"bits": 8}),
    "int8-packed-zeros": (packed_integers, {"bits": 8, "symmetric": False}),
    "llm-int8": (llm_int8, {}),
    "gptq": (gptq, {}),
    "gptqmodel": (gptq, {"writer": "gptqmodel"}),
    "gptq-v2-reordered": (gptq, {"writer": "v2", "reordered": True}),
    "gptq8": (gptq, {"bits": 8}),
    "gptq8-sym-rows": (gptq, {"bits": 8, "sym": True, "group": -1}),
    "gptqmodel8": (gptq, {"bits": 8, "writer": "gptqmodel"}),
    "gptq8-v2-reordered": (gptq, {"bits": 8, "writer": "v2", "reordered": True}),
    "awq": (gptq, {"awq": True}),
    "nf4": (nf4, {}),
    "nf4-plain": (nf4, {"nested": False}),
}


def make(scheme, shape=(139, 283), seed=0):
    """A shape that the scheme can't have is rounded up."""
    function, options = SCHEMES[scheme]
    return function(np.random.default_rng(seed), shape, **options)
