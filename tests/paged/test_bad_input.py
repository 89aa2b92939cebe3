"""Bad input to paged_attention raises before any launch, and leaves `out` as it was."""

import pytest
import torch
from support.cache_bytes import scalar
from support.mla_problems import WILD, index
from support.mla_variants import FN, FNUZ, FP16
from support.paged_problems import random_problem
from support.paged_variants import DECODE, TREES
from support.tensors import both, cache, floats, mask, raw, zeros

import foveal
from foveal import Batch, Quantized

LENS, TABLE, SHAPE = [3, 9], [[0, 0], [1, 2]], (4, 8, 2, 64)


def good_call():
    return {
        "q": zeros(2, 8, 64),
        "k": zeros(*SHAPE),
        "v": zeros(*SHAPE),
        "batch": Batch.paged(index(LENS), index(TABLE)),
        "out": zeros(2, 8, 64) + 7,
        "backend": "reference",  # all back ends share the checks, and this one compiles nothing
    }


def sized(size):
    return {"q": zeros(2, 8, size), **both(zeros(4, 8, 2, size))}


BAD = {
    r"q is a list": lambda: {"q": [1.0]},
    r"q has dtype torch.float32": lambda: {"q": floats(2, 8, 64)},
    r"q has dtype torch.float16, but the cache is bf16": lambda: {"q": zeros(2, 8, 64).half()},
    r"q has dtype torch.float8_e4m3fn but no scale": lambda: {"q": zeros(2, 8, 64, dtype=FN)},
    r"q.scale has shape \[4\]": lambda: {"q": Quantized(zeros(2, 8, 64, dtype=FN), floats(4))},
    r"q has shape \[2, 1, 8, 64\]": lambda: {"q": zeros(2, 1, 8, 64)},
    r"q has shape \[\]": lambda: {"q": zeros()},
    r"q has strides": lambda: {"q": zeros(2, 64, 8).mT},
    r"q has 0 heads": lambda: {"q": zeros(2, 0, 64)},
    r"q has 3 tokens for 2 requests": lambda: {"q": zeros(3, 8, 64)},
    r"q has a head size of 0": lambda: sized(0),
    r"q has a head size of 60; pass a multiple of 8 up to 256": lambda: sized(60),
    r"q has a head size of 264": lambda: sized(264),
    r"q has a head size of 504": lambda: sized(504),
    r"v has a head size of 60": lambda: {"v": zeros(4, 8, 2, 60)},
    r"k has a head size of 64, and v of 512": lambda: {"v": zeros(4, 8, 2, 512)},
    r"v has shape \[4, 8, 2, 32\], but the output": lambda: {"v": zeros(4, 8, 2, 32)},
    r"k is a list": lambda: {"k": [1.0]},
    r"v is a NoneType": lambda: {"v": None},
    r"k has dtype torch.float32": lambda: both(floats(*SHAPE)),
    r"k has dtype torch.float8_e4m3fn but no scale": lambda: both(zeros(*SHAPE, dtype=FN)),
    r"k.data has dtype torch.uint8": lambda: both(Quantized(raw(*SHAPE), scalar(1))),
    r"k.scale has shape \[8\].*\[2\]": lambda: both(Quantized(zeros(*SHAPE, dtype=FN), floats(8))),
    r"k has 3 KV heads, and q has 8 heads": lambda: both(zeros(4, 8, 3, 64)),
    r"k has 16 KV heads": lambda: both(zeros(4, 8, 16, 64)),
    r"k has 0 KV heads": lambda: both(zeros(4, 8, 0, 64)),
    r"k has pages of 0 tokens": lambda: both(zeros(4, 0, 2, 64)),
    r"k has shape \[4, 8, 2, 128\]": lambda: both(zeros(4, 8, 2, 128)),
    r"k has shape \[32, 2, 64\], expected \[pages,": lambda: both(zeros(32, 2, 64)),
    r"k has shape \[4, 8, 2, 64\], expected \[keys,": lambda: {
        "batch": Batch.ragged(index([0, 1, 3]))
    },
    r"k has strides": lambda: {"k": zeros(4, 8, 64, 2).mT},
    r"v has strides": lambda: {"v": zeros(4, 8, 64, 2).mT},
    r"v has shape \[5, 8, 2, 64\]": lambda: {"v": zeros(5, 8, 2, 64)},
    r"v has dtype torch.float16, and k has": lambda: {"v": zeros(*SHAPE, dtype=FP16)},
    r"v.data has dtype torch.float8_e4m3fnuz, and k has": lambda: {
        "k": cache(*SHAPE),
        "v": cache(*SHAPE, dtype=FNUZ),
    },
    r"v is on meta": lambda: {"v": zeros(*SHAPE, device="meta")},
    r"batch is a tuple": lambda: {"batch": (LENS, TABLE)},
    r"kv_lens has dtype torch.int16": lambda: {
        "batch": Batch.paged(index(LENS).short(), index(TABLE))
    },
    r"block_table has shape \[1, 2\]": lambda: {
        "batch": Batch.paged(index(LENS), index(TABLE[:1]))
    },
    r"q_indptr has shape \[2\]": lambda: {
        "batch": Batch.paged(index(LENS), index(TABLE), q_indptr=index([0, 2]))
    },
    r"last_page_lens is None": lambda: {"batch": Batch.indexed(index([0, 1, 3]), index([0, 1, 2]))},
    r"softmax_scale is nan": lambda: {"softmax_scale": float("nan")},
    r"softmax_scale is a Tensor": lambda: {"softmax_scale": scalar(1)},
    r"causal is a int": lambda: {"causal": 1},
    r"causal has dtype torch.float32": lambda: {"causal": floats(2)},
    r"causal has shape \[3\]": lambda: {"causal": mask(3)},
    r"causal is a tensor, but tree_mask": lambda: {"causal": mask(2), "tree_mask": mask(2, 1, 1)},
    r"spans is a list": lambda: {"spans": [[0, 1]]},
    r"spans has dtype torch.float32": lambda: {"spans": floats(2, 1, 2)},
    r"spans has shape \[2, 2\]": lambda: {"spans": index(TABLE)},
    r"spans has 1,?025 spans": lambda: {"spans": floats(2, 1025, 2).int()},
    r"spans is given, but tree_mask": lambda: {
        "spans": floats(2, 1, 2).int(),
        "tree_mask": mask(2, 1, 1),
    },
    r"batch_invariant is a NoneType": lambda: {"batch_invariant": None},
    r"window is 128; pass \(left, right\)": lambda: {"window": 128},
    r"window is \(-2, 0\)": lambda: {"window": (-2, 0)},
    r"window is \(4.0, 0\)": lambda: {"window": (4.0, 0)},
    r"window is \(4, 1\), but causal": lambda: {"window": (4, 1)},
    r"softcap is -1.0": lambda: {"softcap": -1.0},
    r"softcap is inf": lambda: {"softcap": float("inf")},
    r"max_q_len is -1": lambda: {"max_q_len": -1},
    r"max_q_len is tensor": lambda: {"max_q_len": index(1)},
    r"alibi_slopes is a list": lambda: {"alibi_slopes": [0.5] * 8},
    r"alibi_slopes has dtype torch.bfloat16": lambda: {"alibi_slopes": zeros(8)},
    r"alibi_slopes has shape \[2\]": lambda: {"alibi_slopes": floats(2)},
    r"alibi_slopes has shape \[3, 8\]": lambda: {"alibi_slopes": floats(3, 8)},
    r"sinks has shape \[2, 8\]": lambda: {"sinks": floats(2, 8)},
    r"sinks has dtype torch.int32": lambda: {"sinks": index([0] * 8)},
    r"sinks is on meta": lambda: {"sinks": zeros(8, device="meta")},
    r"tree_mask has dtype torch.bfloat16": lambda: {"tree_mask": zeros(2, 1, 1)},
    r"tree_mask has shape \[2, 2, 2\]": lambda: {"tree_mask": mask(2, 2, 2)},
    r"causal is False, but tree_mask": lambda: {"tree_mask": mask(2, 1, 1), "causal": False},
    r"out has dtype torch.float16": lambda: {"out": zeros(2, 8, 64, dtype=FP16) + 7},
    r"out has shape \[2, 512\]": lambda: {"out": zeros(2, 512) + 7},
    r"out has shape .* may overlap": lambda: {"out": (zeros(1, 8, 64) + 7).expand(2, -1, -1)},
    r"out has strides": lambda: {"out": (zeros(2, 64, 8) + 7).mT},
    r"out has dtype torch.float8_e4m3fn but no scale": lambda: {
        "out": (zeros(2, 8, 64) + 7).to(FN)
    },
    r"out.scale has shape \[8\]": lambda: {
        "out": Quantized((zeros(2, 8, 64) + 7).to(FN), floats(8))
    },
    r"backend \(or FOVEAL_BACKEND\) is 'fast'": lambda: {"backend": "fast"},
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    foveal.paged_attention(**good_call())  # a prepared call that is much like it must not be reused
    call = good_call() | BAD[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.paged_attention(**call)
    assert (call["out"].data.float() == 7).all()


# The variant, which of its index tensors is changed, where, to what, and the error. The second
# request's window starts in its fourth page.
BAD_CONTENTS = [
    (DECODE, 2, 0, -1, "kv_lens: entry 0 is -1"),
    (DECODE, 2, 1, 113, "kv_lens: entry 1 is 113; pass a value from 0 to 112"),  # a narrow table
    (DECODE, 2, 1, 60, f"request 1's pages in block_table: entry 2 is {WILD}"),
    (DECODE, 3, (1, 3), -1, "request 1's pages in block_table: entry 3 is -1"),
    (DECODE, 0, 2, 1, "the steps of q_indptr: entry 1 is -1"),
    (DECODE, 0, 2, 5, "q_indptr: entry 2 is 5"),
    (TREES[0], 4, 1, 4, "last_page_lens: entry 1 is 4"),
    (TREES[0], 0, 1, 3, r"tree_mask has shape \[2, 2, 2\], but request 0 has 3 tokens"),
    (TREES[2], 1, 2, 79, "kv_indptr: entry 2 is 79"),
]


@pytest.mark.parametrize(("variant", "which", "at", "value", "message"), BAD_CONTENTS, ids=str)
def test_foveal_check_reads_the_contents(backend, monkeypatch, variant, which, at, value, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    problem = random_problem([3, 70], variant, [2], window=(20, 0))
    arguments = problem.lay_out()
    out = torch.full_like(problem.q, 7)
    assert problem.plan(backend, arguments, out=out).backend == backend  # wild pages are allowed
    arguments.batch._indices[which][at] = value
    with pytest.raises(ValueError, match=message):
        problem.attend(backend, arguments, out=out)
    assert (out == 7).all()
