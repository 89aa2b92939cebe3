"""The kernel that appends keys and values builds for every target, without spills."""

import pytest
import torch
from support.binaries import TARGETS
from support.cache_binaries import assert_vectorised, build, build_unchecked
from support.cache_bytes import BF16, FN, FNUZ, FP16, FP32

from foveal.ops.append import APPEND_PAIR, AppendPair
from foveal.ops.quantize import DEQUANTIZE, Dequantize

pytestmark = pytest.mark.compiles
ARCHS = [pytest.param(arch, marks=[pytest.mark.smoke] * (arch == "sm_90")) for arch in TARGETS]


def build_native(arch, dtype, size, source=BF16, rotates=True):
    cache, new = torch.empty(2, 3, 2, size, dtype=dtype), torch.empty(5, 2, size, dtype=source)
    scale = torch.empty(2) if dtype.itemsize == 1 else None
    slots, table = torch.empty(5, dtype=torch.int64), torch.empty(9, 4)
    rotation = (table, table, slots) if rotates else (None, None, None)
    record = AppendPair(cache, cache, new, new, slots, scale, scale, *rotation)
    return build(APPEND_PAIR, record, arch)


def build_from_lengths(arch, dtype, size, is_paged):
    cache, new = (torch.empty(2, 3, 2, size, dtype=dtype) for _ in range(2))
    lengths, cos = torch.empty(2, dtype=torch.int32), torch.empty(9, 4, dtype=dtype)
    table = lengths[:, None] if is_paged else None
    record = AppendPair(cache, cache, new, new, cos=cos, sin=cos, kv_lens=lengths, table=table)
    return build_unchecked(APPEND_PAIR, record._replace(q=new, rotated_q=new), arch)


@pytest.mark.parametrize("arch", ARCHS)
def test_fp8_with_a_rotation(arch):
    assert_vectorised(build_native(arch, FNUZ if arch == "gfx942" else FN, 128))


@pytest.mark.parametrize("arch", ARCHS)
def test_places_from_lengths_and_rotated_queries(arch):
    assert_vectorised(build_from_lengths(arch, BF16, 80, is_paged=True))


@pytest.mark.parametrize("arch", ["sm_90", "gfx942"])
def test_dequantize_with_a_scale_for_each_head(arch):
    out, data = torch.empty(5, 2, 64, dtype=BF16), torch.empty(5, 2, 64, dtype=FN)
    assert_vectorised(build(DEQUANTIZE, Dequantize(data, torch.empty(2), out, None), arch))


@pytest.mark.matrix
@pytest.mark.parametrize("arch", TARGETS)
@pytest.mark.parametrize("size", [8, 256])
def test_other_dtypes_and_sizes(arch, size):
    assert_vectorised(build_native(arch, FP16, size, FP32, rotates=False))
    assert_vectorised(build_native(arch, FNUZ, size, FP16))
    assert_vectorised(build_from_lengths(arch, FP16, size, is_paged=False))
