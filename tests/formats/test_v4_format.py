"""The format "fp8_ds_v4", in `quantize`, `dequantize` and `append_kv`."""

import pytest
import torch
from support.binaries import TARGETS
from support.cache_binaries import build
from support.cache_bytes import BF16, FP16, FP32, INF, JUNK, NAN, assert_values, spread
from support.machine import DEVICE
from support.mla_stored import V4, decode, encode, v4_pages
from support.plain_attention import angles
from support.tensors import index, zeros

import foveal
from foveal.ops.append import APPEND, Append
from foveal.ops.quantize import DEQUANTIZE, QUANTIZE, Dequantize, Quantize


def pages(data):
    return foveal.Quantized(data, format=V4)


def test_golden_page(backend):
    x = torch.zeros(1, 2, 512)
    x[0, 0, :4], x[0, 0, 384:386] = torch.tensor([448, -1, 0.5, -0.0]), torch.tensor([449, 2])
    x[0, 1, 64:68], x[0, 1, 448:] = torch.tensor([4, -3, INF, -NAN]), -1.5
    x[0, 0, 448], x[0, 0, 511] = 1 + 2.0**-7, 1e6
    rows = [bytearray(576), bytearray(576)]
    for key, at, golden in (
        (0, 0, "7e b8 30 80"),
        (0, 384, "76 38"),
        (0, 448, "81 3f"),
        (0, 574, "74 49"),
        (1, 64, "78 f4 7e 7f"),
        (1, 448, "c0 bf" * 64),
    ):
        rows[key][at : at + len(bytes.fromhex(golden))] = bytes.fromhex(golden)
    scales = bytes.fromhex("7f 69 69 69 69 69 80 00  69 79 69 69 69 69 69 00")
    found = foveal.quantize(x.to(DEVICE), V4, backend=backend)
    assert (found.format, found.scale, found.data.shape) == (V4, None, (1, 2, 584))
    assert bytes(found.data.flatten().tolist()).hex(" ") == (b"".join(rows) + scales).hex(" ")


@pytest.mark.parametrize("page_size", [1, 2, 5])
def test_a_reader_takes_any_bytes(backend, page_size):
    rows = torch.randint(256, (3, page_size, 584), dtype=torch.uint8, device=DEVICE)
    rows[0, 0, 576:579] = index([0, 255, 254])
    found = foveal.dequantize(pages(v4_pages(rows).unsqueeze(2)), dtype=FP32, backend=backend)
    assert_values(found[:, :, 0], decode(rows, V4).float().tolist())


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_quantize_writes_only_its_pages(backend, dtype):
    x = torch.randn(3, 5, 512, device=DEVICE).to(dtype)
    expected = encode(x.float(), V4)
    expected[..., -1] = 0
    data = v4_pages(torch.full_like(expected, JUNK), JUNK)
    foveal.quantize(x, V4, out=pages(data), backend=backend)
    assert data.untyped_storage().tolist() == v4_pages(expected, JUNK).untyped_storage().tolist()


@pytest.mark.parametrize("interleaved", [None, True, False])
def test_an_append_rotates_the_last_columns_and_touches_no_other_key(backend, interleaved):
    new, slots, positions = (
        spread(5, 512).to(DEVICE).float(),
        index([5, -1, 0, 2]),
        index([3, 0, 8, 1]),
    )
    rotated, rotation = new[:4].clone(), {}
    if interleaved is not None:
        cos, sin = (x.to(DEVICE) for x in angles(9, 32, FP32))
        rotation = {"cos": cos, "sin": sin, "positions": positions, "interleaved": interleaved}
        a, b = (
            (slice(448, 512, 2), slice(449, 512, 2))
            if interleaved
            else (slice(448, 480), slice(480, 512))
        )
        cos, sin = cos[positions], sin[positions]
        rotated[:, a] = new[:4, a] * cos - new[:4, b] * sin
        rotated[:, b] = new[:4, b] * cos + new[:4, a] * sin
    rows = torch.full((6, 584), JUNK, dtype=torch.uint8, device=DEVICE)
    data = v4_pages(rows.view(3, 2, 584), JUNK)
    foveal.append_kv(pages(data), new, slots, **rotation, backend=backend)
    rows[[5, 0, 2]] = foveal.quantize(rotated[[0, 2, 3], None], V4, backend="reference").data[:, 0]
    expected = v4_pages(rows.view(3, 2, 584), JUNK)
    assert data.untyped_storage().tolist() == expected.untyped_storage().tolist()


def append(**changes):
    call = {"kv": pages(zeros(2, 2, 584, dtype=torch.uint8)), "new": zeros(1, 512)} | changes
    foveal.append_kv(slots=index([0]), **call)


BAD = {
    r"x has shape \[4, 512\], expected \[pages": lambda: foveal.quantize(zeros(4, 512), V4),
    r"with a width in \[512\]": lambda: foveal.quantize(zeros(1, 4, 576), V4),
    "scale_rule is 'exact'": lambda: foveal.quantize(zeros(1, 1, 512), V4, scale_rule="exact"),
    r"new has shape \[1, 576\]": lambda: append(new=zeros(1, 576)),
    "new_rope is given": lambda: append(new=zeros(1, 448), new_rope=zeros(1, 64)),
    "start at multiples of 8 bytes": lambda: append(
        kv=pages(zeros(2, 1172, dtype=torch.uint8)[:, :1168].view(2, 2, 584))
    ),
    r"cos has shape \[9, 16\]": lambda: append(
        cos=zeros(9, 16), sin=zeros(9, 16), positions=index([0])
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_bad_input(message):
    with pytest.raises(ValueError, match=message):
        BAD[message]()


@pytest.mark.compiles
@pytest.mark.parametrize("arch", TARGETS)
def test_kernels_build(arch):
    x, data = torch.empty(2, 64, 512, dtype=BF16), torch.empty(2, 64, 584, dtype=torch.uint8)
    slots, table = torch.empty(64, dtype=torch.int64), torch.empty(9, 32)
    assert build(QUANTIZE, Quantize(x, data, None, V4, None), arch)
    assert build(DEQUANTIZE, Dequantize(data, None, x, V4), arch)
    assert build(
        APPEND, Append(data, x[0], slots, None, None, None, table, table, slots, True, V4), arch
    )
