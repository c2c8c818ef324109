"""The lossless encoding of bfloat16, in which offloaded weights are kept."""

import numpy as np
import pytest
import tonnage as tn
from ml_dtypes import bfloat16
from tonnage import _core


def bits_of(weight, **options):
    return np.asarray(tn.dequantize(weight, "cpu", **options)).view("uint16")


def test_weights_shrink_and_keep_every_bit(device):
    normal = np.random.default_rng(0).normal(0, 0.02, (1024, 515)).astype("float32")
    weight = (normal.view("uint32") >> 16).astype("uint16")
    patterns = weight.copy()
    patterns.flat[:65536] = np.arange(65536)
    noise = np.random.default_rng(1).integers(0, 65536, 9000, "uint16")
    tensors = [weight, patterns, weight.T, noise]
    *packed, plain = _core._compress([x.view(bfloat16) for x in tensors], device, 2**21)
    assert plain is None
    assert (packed[0].encoding, packed[0].dtype) == ("bf16_lossless", "bfloat16")
    assert weight.nbytes / packed[0].nbytes > 1.47
    for one, bits in zip(packed, tensors, strict=False):
        assert np.array_equal(bits_of(one), bits)
        assert np.array_equal(bits_of(one, rows=[7, 0, 7]), bits[[7, 0, 7]])


def test_other_dtypes_are_refused():
    with pytest.raises(TypeError, match="holds float32"):
        _core._compress([np.zeros(4096, "float32")], "cpu", 2**20)
