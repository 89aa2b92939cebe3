"""The kernels of the format "fp8_indexer" build for every target, without spills."""

import pytest
import torch
from support.binaries import TARGETS
from support.cache_binaries import assert_vectorised, build
from support.cache_bytes import BF16, FP16, FP32

from foveal.ops.append import APPEND, Append
from foveal.ops.quantize import DEQUANTIZE, QUANTIZE, Dequantize, Quantize

pytestmark = pytest.mark.compiles
FORMAT = "fp8_indexer"
CASES = [
    *(
        pytest.param(arch, 128, BF16, "ceil", True, marks=[pytest.mark.smoke] * (arch == "sm_90"))
        for arch in TARGETS
    ),
    pytest.param("sm_90", 64, FP16, "exact", False, marks=pytest.mark.matrix),
    pytest.param("gfx942", 32, FP32, "exact", True, marks=pytest.mark.matrix),
]


@pytest.mark.parametrize(("arch", "size", "dtype", "rule", "rotates"), CASES)
def test_kernels(arch, size, dtype, rule, rotates):
    x, data = torch.empty(2, 64, size, dtype=dtype), torch.empty(2, 64, size + 4, dtype=torch.uint8)
    slots, table = torch.empty(64, dtype=torch.int64), torch.empty(9, 16)
    rotation = (table, table, slots) if rotates else (None, None, None)
    assert_vectorised(build(QUANTIZE, Quantize(x, data, None, FORMAT, rule), arch))
    assert_vectorised(build(DEQUANTIZE, Dequantize(data, None, x, FORMAT), arch))
    record = Append(data, x[0], slots, None, None, None, *rotation, True, FORMAT, rule)
    assert_vectorised(build(APPEND, record, arch))
