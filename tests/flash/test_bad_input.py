"""Bad input to flash_attention raises before any launch, and leaves `out` as it was."""

import pytest
import torch
from support.cache_bytes import scalar
from support.flash_problems import random_problem
from support.flash_variants import FP32, MLA
from support.mla_problems import index
from support.mla_variants import FN, FNUZ, FP16
from support.tensors import both, cache, floats, raw, zeros

import foveal
from foveal import Batch, Quantized

Q, KV = (3, 5, 8, 64), (3, 9, 2, 64)


def good_call():
    """All back ends share the checks, and the reference compiles nothing."""
    return {"q": zeros(*Q), **both(zeros(*KV)), "out": zeros(*Q) + 7, "backend": "reference"}


def ragged(kv_indptr=(0, 4, 9), q_indptr=(0, 2, 5), **changes):
    starts = [x if x is None or torch.is_tensor(x) else index(x) for x in (kv_indptr, q_indptr)]
    tensors = {name: good_call()[name][0] for name in ("q", "k", "v", "out")}
    return tensors | {"batch": Batch.ragged(starts[0], q_indptr=starts[1])} | changes


def fp8(**changes):
    return {"q": cache(*Q), **both(cache(*KV))} | changes


def scaled(shape, scale):
    return Quantized(zeros(*shape, dtype=FN), scale)


def rope(k_rope, size=48):
    return {"k": zeros(3, 9, 2, size), "k_rope": k_rope}


def sized(size):
    return {"q": zeros(3, 5, 8, size), "k": zeros(3, 9, 2, size)}


def huge(*shape):
    return zeros(shape[-1]).expand(shape)


def sevens(*shape, **options):
    return zeros(*shape, **options) + 7


BAD = {
    r"q is a list": lambda: {"q": [1.0]},
    r"v is a NoneType": lambda: {"v": None},
    r"q has dtype torch.float64": lambda: {"q": zeros(*Q).double()},
    r"k has dtype torch.bfloat16.*one dtype": lambda: {"q": zeros(*Q, dtype=FP16)},
    r"k has dtype torch.float32.*one dtype": lambda: {"k": floats(*KV)},
    r"v has dtype torch.float16.*one dtype": lambda: {"v": zeros(*KV, dtype=FP16)},
    r"k has dtype torch.float8_e4m3fn, .*one dtype": lambda: both(cache(*KV)),
    r"v has dtype torch.float8_e4m3fnuz": lambda: fp8(v=cache(*KV, dtype=FNUZ)),
    r"q has dtype torch.float8_e5m2": lambda: fp8(q=cache(*Q, dtype=torch.float8_e5m2)),
    r"q has dtype torch.uint8": lambda: fp8(q=Quantized(raw(*Q), scalar(1))),
    r"q has dtype torch.float8_e4m3fn but no scale": lambda: fp8(q=zeros(*Q, dtype=FN)),
    r"k has dtype torch.float8_e4m3fn but no scale": lambda: fp8(k=zeros(*KV, dtype=FN)),
    r"v has dtype torch.float8_e4m3fn but no scale": lambda: fp8(v=scaled(KV, None)),
    r"q.data is a list": lambda: fp8(q=Quantized([1.0], scalar(1))),
    r"k.scale is given": lambda: {"k": Quantized(zeros(*KV), scalar(1))},
    r"q.scale is given": lambda: {"q": Quantized(floats(*Q), scalar(1))},
    r"q.scale is a float": lambda: fp8(q=scaled(Q, 0.5)),
    r"k.scale has dtype torch.bfloat16": lambda: fp8(k=scaled(KV, zeros(1))),
    r"q.scale has shape \[4\]": lambda: fp8(q=scaled(Q, floats(4))),
    r"k.scale has shape \[3\]": lambda: fp8(k=scaled(KV, floats(3))),
    r"v.scale has shape \[2, 3\]": lambda: fp8(v=scaled(KV, floats(2, 3))),
    r"v.scale is on meta": lambda: fp8(v=scaled(KV, zeros(1, dtype=FP32, device="meta"))),
    r"k.scale has shape \[2\].*k_rope shares it": lambda: fp8(
        k=scaled((3, 9, 2, 48), floats(2)), k_rope=zeros(3, 9, 16, dtype=FN)
    ),
    r"v is on meta": lambda: {"v": zeros(*KV, device="meta")},
    r"q has shape \[\]": lambda: {"q": zeros()},
    r"q has shape \[5, 8, 64\].*pass batch": lambda: ragged(batch=None),
    r"q has shape \[3, 5, 8, 64\].*pass no batch": lambda: ragged(q=zeros(*Q)),
    r"k has shape \[3, 9, 2, 64\]": lambda: ragged(k=zeros(*KV)),
    r"k has shape \[2, 9, 2, 64\]": lambda: both(zeros(2, 9, 2, 64)),
    r"v has shape \[3, 8, 2, 64\]": lambda: {"v": zeros(3, 8, 2, 64)},
    r"v has shape \[3, 9, 1, 64\]": lambda: {"v": zeros(3, 9, 1, 64)},
    r"q has strides": lambda: {"q": zeros(3, 5, 64, 8).mT},
    r"k has strides": lambda: {"k": zeros(3, 9, 64, 2).mT},
    r"v has strides": lambda: {"v": zeros(3, 9, 64, 2).mT},
    r"q has 0 heads": lambda: {"q": zeros(3, 5, 0, 64)},
    r"q has 1026 heads": lambda: {"q": huge(3, 5, 1026, 64)},
    r"k has 0 KV heads": lambda: both(zeros(3, 9, 0, 64)),
    r"k has 3 KV heads, and q has 8 heads": lambda: both(zeros(3, 9, 3, 64)),
    r"q has a head size of 0": lambda: sized(0),
    r"q has a head size of 60; pass a multiple of 8 up to 256": lambda: sized(60),
    r"q has a head size of 264": lambda: sized(264),
    r"v has a head size of 12": lambda: {"v": zeros(3, 9, 2, 12)},
    r"q has a head size of 64, and v of 512": lambda: {"v": zeros(3, 9, 2, 512)},
    r"k has a head size of 48, but q of 64": lambda: rope(None),
    r"and k_rope of 8, but q of 64": lambda: rope(zeros(3, 9, 8)),
    r"k has a head size of 60": lambda: rope(zeros(3, 9, 4), 60),
    r"k_rope has shape \[3, 9, 2, 16\]": lambda: rope(zeros(3, 9, 2, 16)),
    r"k_rope has dtype torch.float16": lambda: rope(zeros(3, 9, 16, dtype=FP16)),
    r"k_rope is a Quantized": lambda: rope(cache(3, 9, 16)),
    r"k_rope has strides": lambda: rope(zeros(3, 16, 9).mT),
    r"q has 524289 requests": lambda: {"q": huge(2**19 + 1, 1, 8, 64)},
    r"q has \d+ rows": lambda: {"q": huge(3, 2**26, 8, 64)},
    r"k has 1073741825 keys": lambda: both(huge(3, 2**30 + 1, 2, 64)),
    r"batch has 524289 requests": lambda: ragged(index([0]).expand(2**19 + 2)),
    r"batch is a tuple": lambda: ragged(batch=(0, 5)),
    r"batch has pages": lambda: ragged(batch=Batch.paged(index([3]), index([[0]]))),
    r"q_indptr is a NoneType": lambda: ragged(q_indptr=None),
    r"q_indptr has shape \[2\]": lambda: ragged(q_indptr=[0, 5]),
    r"kv_indptr has shape \[0\]": lambda: ragged([], []),
    r"kv_indptr has dtype torch.int16": lambda: ragged(index([0, 4, 9]).short()),
    r"softmax_scale is nan": lambda: {"softmax_scale": float("nan")},
    r"causal is a int": lambda: {"causal": 1},
    r"window is 128; pass \(left, right\)": lambda: {"window": 128},
    r"window is \(4, 1\), but causal": lambda: {"window": (4, 1)},
    r"softcap is -1.0": lambda: {"softcap": -1.0},
    r"dropout is -0.1": lambda: {"dropout": -0.1},
    r"dropout is 1.0": lambda: {"dropout": 1},
    r"dropout is 0.99999": lambda: {"dropout": 0.99999},
    r"dropout is nan": lambda: {"dropout": float("nan")},
    r"dropout is a bool": lambda: {"dropout": True},
    r"dropout is a NoneType": lambda: {"dropout": None},
    r"alibi_slopes has dtype torch.bfloat16": lambda: {"alibi_slopes": zeros(8)},
    r"alibi_slopes has shape \[2, 8\]": lambda: {"alibi_slopes": floats(2, 8)},
    r"sinks has shape \[2\]": lambda: {"sinks": floats(2)},
    r"sinks is a list": lambda: {"sinks": [0.0] * 8},
    r"out has dtype torch.float32": lambda: {"out": sevens(*Q, dtype=FP32)},
    r"out has dtype torch.float8_e4m3fn": lambda: fp8(out=sevens(*Q).to(FN)),
    r"out is a Quantized": lambda: fp8(out=Quantized(sevens(*Q).to(FN), scalar(1))),
    r"out has shape \[3, 5, 8, 64\], expected \[3, 5, 8, 32\]": lambda: {"v": zeros(3, 9, 2, 32)},
    r"out has shape .* may overlap": lambda: {"out": sevens(1, 5, 8, 64).expand(Q)},
    r"out has strides": lambda: {"out": sevens(3, 5, 64, 8).mT},
    r"backend \(or FOVEAL_BACKEND\) is 'fast'": lambda: {"backend": "fast"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    for good in ({}, fp8(), ragged()):  # a prepared call that is much like it must not be reused
        foveal.flash_attention(**good_call() | good)
    call = good_call() | BAD[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.flash_attention(**call)
    assert call["out"].data.float().eq(7).all()


@pytest.mark.parametrize(
    ("which", "at", "value", "message"),
    [
        (0, 0, -1, "q_indptr: entry 0 is -1"),
        (0, 2, 6, "q_indptr: entry 2 is 6"),
        (0, 2, 1, "the steps of q_indptr: entry 1 is -1"),
        (1, 2, 74, "kv_indptr: entry 2 is 74"),
        (1, 0, 4, "the steps of kv_indptr: entry 0 is -1"),
    ],
)
@pytest.mark.parametrize("variant", [MLA], ids=str)
def test_foveal_check_reads_the_offsets(backend, variant, monkeypatch, which, at, value, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    problem = random_problem(variant, [(2, 3), (3, 70)], padding=(0, 0))
    arguments, out = problem.lay_out(), sevens(5, variant.heads, variant.v_size)
    arguments.batch._indices[which][at] = value
    with pytest.raises(ValueError, match=message):
        problem.attend(backend, arguments, out=out)
    assert (out == 7).all()


def test_out_may_be_q_only_up_to_heads_of_256():
    for size in 256, 512, 256, 512:  # a call of a known class is checked too
        q, kv = zeros(1, 4, 2, size) + 3, zeros(1, 4, 2, size) + 1
        if size == 256:
            assert (foveal.flash_attention(q, kv, kv, out=q) == 1).all()
            continue
        foveal.flash_attention(q, kv, kv, out=torch.empty_like(q), backend="reference")
        with pytest.raises(ValueError, match="out starts at the address of q, and writing it"):
            foveal.flash_attention(q, kv, kv, out=q, backend="reference")
        assert (q == 3).all()
