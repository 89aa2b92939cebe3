"""A format is one module: ops refuse a name that is not registered, and serve one that is."""

import pickle

import pytest
import torch
from support.binaries import TARGETS
from support.cache_bytes import BF16, FN, FP32, junk
from support.machine import DEVICE
from support.ops import record_of
from support.tensors import index, zeros

import foveal
from foveal import formats
from foveal.formats import Format, Traits
from foveal.ops.append import APPEND
from foveal.ops.mla import MLA_DECODE, SPARSE_MLA
from foveal.ops.quantize import DEQUANTIZE, QUANTIZE
from foveal.runtime.backends import UnsupportedError


class Int8(Format):
    """A toy: offset 8-bit integers, with a float32 scale for each row."""

    scale_dtypes = (FP32,)

    def encode(self, x, scale, rule):
        scales = x.abs().amax(-1, keepdim=True).clamp_min(1e-30) / 127
        return ((x / scales).round() + 128).to(torch.uint8), scales

    def decode(self, codes, scale):
        return (codes.view(torch.uint8).double() - 128) * scale.double()


@pytest.fixture
def toy(monkeypatch):
    """Its data may also be viewed as FP8, which no op may take for the format "fp8"."""
    format = Int8("toy", (torch.uint8, FN), Traits("int8", bits=8, matmul=BF16, scales="apart"))
    monkeypatch.setitem(formats.REGISTRY, format.name, format)


def batch():
    return foveal.Batch.paged(index([7], torch.int32), index([[1, 0]], torch.int32))


def calls(format):
    """A call of each op that takes a format, by its name."""

    def stored(*shape):
        return foveal.Quantized(junk(*shape, dtype=FN), zeros(*shape[:-1], 1, dtype=FP32), format)

    kv, q, slots = stored(2, 4, 576), zeros(1, 16, 576), index([0], torch.int32)
    heads, new = stored(2, 4, 1, 128), zeros(1, 1, 128)
    indexer = junk(1, 2, 128, dtype=FN), stored(4, 128), zeros(1, 2, dtype=FP32), slots
    return {
        "quantize": lambda: foveal.quantize(q, format),
        "dequantize": lambda: foveal.dequantize(kv),
        "dequantize, out": lambda: foveal.dequantize(kv, out=zeros(2, 4, 576)),
        "append_kv": lambda: foveal.append_kv(kv, q[:, 0], slots),
        "mla_decode": lambda: foveal.mla_decode(q, kv, batch(), softmax_scale=1.0),
        "sparse_mla": lambda: foveal.sparse_mla(q, kv, slots[None], softmax_scale=1.0),
        "append_kv, pair": lambda: foveal.append_kv((heads, heads), (new, new), slots),
        "mla_decode, q": lambda: foveal.mla_decode(
            stored(1, 16, 576), zeros(2, 4, 576), batch(), softmax_scale=1.0
        ),
        "paged_attention": lambda: foveal.paged_attention(new, heads, heads, batch()),
        "flash_attention": lambda: foveal.flash_attention(heads, heads, heads),
        "indexer_logits": lambda: foveal.indexer_logits(*indexer),
        "select_keys": lambda: foveal.select_keys(*indexer, 2),
    }


OPS = {
    "quantize": QUANTIZE,
    "dequantize": DEQUANTIZE,
    "dequantize, out": DEQUANTIZE,
    "append_kv": APPEND,
    "mla_decode": MLA_DECODE,
    "sparse_mla": SPARSE_MLA,
}
FIXED_FORMATS = [
    *("append_kv, pair", "mla_decode, q", "paged_attention", "flash_attention"),
    *("indexer_logits", "select_keys"),
]


@pytest.mark.parametrize("name", [*OPS, *FIXED_FORMATS])
def test_an_unknown_format_raises(name):
    with pytest.raises((TypeError, ValueError), match=r"format (is )?'nvfp4'"):
        calls("nvfp4")[name]()


@pytest.mark.parametrize("name", FIXED_FORMATS)
def test_an_op_with_fixed_formats_refuses_a_new_one(toy, name):
    with pytest.raises(TypeError, match=r"format (is )?'toy'"):
        calls("toy")[name]()


def test_a_new_format_works_on_the_reference_back_end(toy):
    on = {"backend": "reference"}
    x, new = torch.randn(2, 4, 576, device=DEVICE), torch.randn(1, 576, device=DEVICE)
    kv = foveal.quantize(x, "toy", **on)
    assert (kv.format, kv.data.dtype, kv.scale.shape) == ("toy", torch.uint8, (2, 4, 1))
    foveal.append_kv(kv, new, index([5]), **on)
    x[1, 1] = new[0]
    values = foveal.dequantize(kv, dtype=FP32, **on)
    assert ((values - x).abs() <= 0.501 * x.abs().amax(-1, keepdim=True) / 127).all()

    q, keys = torch.randn(1, 16, 576, device=DEVICE).to(BF16), values.flip(0).flatten(0, 1)[:7]
    expected = ((q.float() @ keys.T * 0.05).softmax(-1) @ keys[:, :512]).to(BF16)
    dense = foveal.mla_decode(q, kv, batch(), softmax_scale=0.05, **on)
    slots = index([[4, 5, 6, 7, 0, 1, 2]], torch.int32)
    torch.testing.assert_close(dense, expected)
    torch.testing.assert_close(foveal.sparse_mla(q, kv, slots, softmax_scale=0.05, **on), expected)


@pytest.mark.parametrize("kernels", ["hopper", "portable"])
@pytest.mark.parametrize("name", OPS)
def test_kernels_decline_a_format_without_a_loader(toy, name, kernels):
    record = record_of(calls("toy")[name])
    with pytest.raises(UnsupportedError, match="the format 'toy', for which it has no loader"):
        OPS[name].program(record, kernels, TARGETS["sm_90"])


def test_traits_can_key_a_binary():
    """Warm-up pickles them for its workers, and Triton's cache key has their text."""
    constants = [format.constexpr for format in formats.REGISTRY.values()]
    for constant in constants:
        copy = pickle.loads(pickle.dumps(constant))
        assert copy == constant and hash(copy) == hash(constant) and copy.bits == constant.bits
        assert repr(copy) == repr(constant) and " at 0x" not in repr(constant)
    assert len(set(map(repr, constants))) == len(constants)
