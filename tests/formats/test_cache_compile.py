"""The kernels that write and read cache formats build for every target, without spills."""

import pytest
import torch
from support.binaries import TARGETS
from support.cache_binaries import assert_vectorised, build
from support.cache_bytes import BF16, DTYPES, FP16, FP32, junk_cache, tensors_of

from foveal.ops.append import APPEND, Append
from foveal.ops.quantize import DEQUANTIZE, QUANTIZE, Dequantize, Quantize

pytestmark = pytest.mark.compiles


def cache(format, width=576):
    data, scale, *_ = *tensors_of(junk_cache(format, 2, 3, width=width, device="cpu")), None
    return data, scale


def build_append(format, arch, width=576, dtype=BF16, rotates=True, rule=None):
    slots, table = torch.empty(5, dtype=torch.int64), torch.empty(9, 32)
    rotation = (table, table, slots) if rotates else (None, None, None)
    new = torch.empty(5, width, dtype=dtype)
    data, scale = cache(format, width)
    record = Append(data, new, slots, scale, None, None, *rotation, True, format, rule)
    return build(APPEND, record, arch)


def build_quantize(format, arch, dtype=BF16, rule=None):
    x = torch.empty(2, 3, 576, dtype=dtype)
    return build(QUANTIZE, Quantize(x, *cache(format), format, rule), arch)


def build_dequantize(format, arch, dtype=BF16):
    out = torch.empty(2, 3, 576, dtype=dtype)
    return build(DEQUANTIZE, Dequantize(*cache(format), out, format), arch)


def cases(formats):
    """Records and MXFP4 use every codec between them, so the rest need only one target."""
    for arch in TARGETS:
        for format in formats:
            has_blocks = format in ("fp8_ds_mla", "mxfp4")
            marks = [pytest.mark.smoke] * (has_blocks and arch == "sm_90")
            marks += [pytest.mark.matrix] * (not has_blocks and arch != "sm_90")
            yield pytest.param(format, arch, marks=marks)


@pytest.mark.parametrize(("format", "arch"), list(cases(DTYPES)))
def test_append(format, arch):
    assert_vectorised(build_append(format, arch))


@pytest.mark.parametrize(("format", "arch"), list(cases(["bf16", "fp16", "fp8_ds_mla", "mxfp4"])))
def test_quantize(format, arch):
    rule = None if format in ("bf16", "fp16") else "ceil"
    assert_vectorised(build_quantize(format, arch, rule=rule))


@pytest.mark.parametrize(("format", "arch"), list(cases(DTYPES)))
def test_dequantize(format, arch):
    assert_vectorised(build_dequantize(format, arch))


@pytest.mark.matrix
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("dtype", [FP16, FP32])
@pytest.mark.parametrize(
    ("format", "rule", "width"), [("fp8_ds_mla", "exact", 576), ("mxfp4", "even", 256)]
)
def test_other_dtypes_and_rules(arch, dtype, format, rule, width):
    assert_vectorised(build_append(format, arch, width, dtype, rotates=False, rule=rule))
    assert_vectorised(build_quantize(format, arch, dtype, rule))
    assert_vectorised(build_dequantize(format, arch, dtype))
