"""Bad input raises before any launch, names the argument, and leaves `out` as it was."""

import pytest
import torch
from support.cache_bytes import scalar
from support.mla_problems import index, random_problem
from support.mla_variants import BF16, FN, FP16, ONE_TOKEN, PAGE_LIST, RAGGED, WIDE_TREE, Variant
from support.tensors import cache, mask, raw, zeros

import foveal
from foveal import Batch, Quantized


def mxfp4(scale, width=288):
    return Quantized(raw(4, 8, width), scale, "mxfp4")


def records(scale=None, width=656):
    return Quantized(raw(4, 8, width), scale, "fp8_ds_mla")


def good_call():
    return {
        "q": zeros(2, 16, 576),
        "kv": cache(4, 8, 576),
        "batch": Batch.paged(index([3, 9]), index([[0, 0], [1, 2]])),
        "softmax_scale": 0.1,
        "out": zeros(2, 16, 512) + 7,
        "backend": "reference",  # all back ends share the checks, and this one compiles nothing
    }


LENS, TABLE, INDPTR = [3, 9], [[0, 0], [1, 2]], [0, 1, 3]
BAD = {
    r"q is a list": lambda: {"q": [1.0]},
    r"q has dtype torch.float32.*q.to\(torch.bfloat16\)": lambda: {"q": zeros(2, 16, 576).float()},
    r"q has dtype torch.float8_e4m3fn but no scale": lambda: {"q": zeros(2, 16, 576, dtype=FN)},
    r"q.data has dtype torch.bfloat16": lambda: {"q": Quantized(zeros(2, 16, 576), scalar(1))},
    r"q.scale has shape \[2\]": lambda: {
        "q": Quantized(zeros(2, 16, 576, dtype=FN), zeros(2).float())
    },
    r"q.scale is a NoneType": lambda: {"q": Quantized(zeros(2, 16, 576), None)},
    r"q has shape \[2, 16, 128\].*width in \[256, 320, 512, 576\]": lambda: {
        "q": zeros(2, 16, 128)
    },
    r"q has 0 heads; pass 1 to 1024": lambda: {"q": zeros(2, 0, 576)},
    r"q has 1025 heads; pass 1 to 1024": lambda: {"q": zeros(2, 1025, 576)},
    r"q has 1073741840 rows.*limit is 1073741824": lambda: {
        "q": zeros(1, 16, 576).expand(2**26 + 1, -1, -1)
    },
    r"q has shape \[2, 1, 16, 576\]": lambda: {"q": zeros(2, 1, 16, 576)},
    r"q has shape \[\]": lambda: {"q": zeros()},
    r"q has strides \(9216, 1, 16\)": lambda: {"q": zeros(2, 576, 16).mT},
    r"q has layout torch.sparse_coo": lambda: {"q": zeros(2, 16, 576).to_sparse()},
    r"q has 3 tokens for 2 requests": lambda: {"q": zeros(3, 16, 576)},
    r"q has 0 tokens for 2 requests": lambda: {"q": zeros(0, 16, 576)},
    r"q has 1 tokens for 2 requests": lambda: {"q": zeros(1, 16, 576)},
    r"kv is a list": lambda: {"kv": [1.0]},
    r"kv has dtype torch.float8_e4m3fn but no scale.*Quantized\(kv, scale\)": lambda: {
        "kv": zeros(4, 8, 576, dtype=FN)
    },
    r"kv has dtype torch.float32": lambda: {"kv": zeros(4, 8, 576).float()},
    r"kv.scale is given, but kv.data is bf16": lambda: {"kv": cache(4, 8, 576, dtype=BF16)},
    r"kv.data has dtype torch.uint8, which names no format": lambda: {
        "kv": cache(4, 8, 576, dtype=torch.uint8)
    },
    r"kv.data has dtype torch.float8_e5m2": lambda: {
        "kv": cache(4, 8, 576, dtype=torch.float8_e5m2)
    },
    r"kv.data has 3 KV heads, and q has 16 heads": lambda: {"kv": cache(4, 8, 3, 576)},
    r"kv.data has 32 KV heads": lambda: {"kv": cache(4, 8, 32, 576)},
    r"kv.data has 0 KV heads": lambda: {"kv": cache(4, 8, 0, 576)},
    r"kv.data has shape \[4, 8, 576\], expected \[pages, page_size, 512\]": lambda: {
        "q": zeros(2, 16, 512)
    },
    r"kv.data has shape \[32, 576\]": lambda: {"kv": cache(32, 576)},
    r"kv.data has shape \[4, 8, 1, 576\], expected \[keys": lambda: {
        "kv": cache(4, 8, 1, 576),
        "batch": Batch.ragged(index(INDPTR)),
    },
    r"kv.data has pages of 0 tokens": lambda: {"kv": cache(4, 0, 576)},
    r"kv.data has strides": lambda: {"kv": Quantized(zeros(4, 576, 8, dtype=FN).mT, scalar(1))},
    r"kv.data is on meta": lambda: {
        "kv": Quantized(zeros(4, 8, 576, dtype=FN, device="meta"), scalar(1))
    },
    r"kv.scale is a float": lambda: {"kv": Quantized(zeros(4, 8, 576, dtype=FN), 1.0)},
    r"kv.scale has dtype torch.float64": lambda: {
        "kv": Quantized(zeros(4, 8, 576, dtype=FN), scalar(1).double())
    },
    r"batch is a tuple": lambda: {"batch": (index(LENS), index(TABLE))},
    r"kv_lens has dtype torch.int16": lambda: {
        "batch": Batch.paged(index(LENS).short(), index(TABLE))
    },
    r"kv_lens is a list": lambda: {"batch": Batch.paged(LENS, index(TABLE))},
    r"kv_lens is on meta": lambda: {"batch": Batch.paged(index(LENS, "meta"), index(TABLE))},
    r"block_table is a NoneType": lambda: {"batch": Batch.paged(index(LENS), None)},
    r"block_table has shape \[1, 2\]": lambda: {
        "batch": Batch.paged(index(LENS), index(TABLE[:1]))
    },
    r"q_indptr has shape \[2\]": lambda: {
        "batch": Batch.paged(index(LENS), index(TABLE), q_indptr=index([0, 1]))
    },
    r"last_page_lens is None": lambda: {"batch": Batch.indexed(index(INDPTR), index([0, 1, 2]))},
    r"last_page_lens has shape \[3\]": lambda: {"batch": Batch.indexed(*[index(INDPTR)] * 3)},
    r"kv_indices has shape \[2, 2\]": lambda: {
        "batch": Batch.indexed(index(INDPTR), index(TABLE), index(LENS))
    },
    r"kv_indptr has shape \[0\]": lambda: {"batch": Batch.indexed(*[index([])] * 3)},
    r"batch has 8193 requests, and the limit is 8192": lambda: {
        "batch": Batch.paged(index([0] * 8193), index([[0]] * 8193))
    },
    r"softmax_scale is a Tensor": lambda: {"softmax_scale": scalar(0.1)},
    r"softmax_scale is a NoneType": lambda: {"softmax_scale": None},
    r"softmax_scale is nan": lambda: {"softmax_scale": float("nan")},
    r"softmax_scale is 1e\+39": lambda: {"softmax_scale": 1e39},
    r"out has dtype torch.float16; allocate it": lambda: {"out": zeros(2, 16, 512, dtype=FP16) + 7},
    r"out has shape \[3, 16, 512\]": lambda: {"out": zeros(3, 16, 512) + 7},
    r"out has strides": lambda: {"out": (zeros(2, 512, 16) + 7).mT},
    r"out has shape .* may overlap": lambda: {"out": (zeros(1, 16, 512) + 7).expand(2, -1, -1)},
    r"backend \(or FOVEAL_BACKEND\) is 'triton'": lambda: {"backend": "triton"},
    r"causal is a int": lambda: {"causal": 1},
    r"batch_invariant is a NoneType": lambda: {"batch_invariant": None},
    # Formats that do not fit their tensors.
    r"q has dtype torch.bfloat16, but the cache is fp16": lambda: {"kv": zeros(4, 8, 576).half()},
    r"q has dtype torch.float16, but the cache is bf16": lambda: {
        "q": zeros(2, 16, 576).half(),
        "kv": zeros(4, 8, 576),
    },
    r"q has dtype torch.float16, but the cache is mxfp4": lambda: {
        "q": zeros(2, 16, 576).half(),
        "kv": mxfp4(raw(4, 8, 18)),
    },
    r"q.format is 'mxfp4'": lambda: {"q": Quantized(raw(2, 16, 288), raw(2, 16, 18), "mxfp4")},
    r"kv.format is 'int3'; pass one of": lambda: {"kv": Quantized(raw(4, 8, 288), None, "int3")},
    r"kv.data has dtype torch.float8_e4m3fn, expected torch.float8_e4m3fnuz": lambda: {
        "kv": Quantized(zeros(4, 8, 576, dtype=FN), scalar(1), "fp8_fnuz")
    },
    r"kv.data has dtype torch.bfloat16, expected torch.uint8": lambda: {
        "kv": Quantized(zeros(4, 8, 328), None, "fp8_ds_mla")
    },
    r"kv.data has shape \[4, 8, 576\], but an fp8_ds_mla record": lambda: {
        "kv": records(width=576)
    },
    r"kv.scale is given, but kv.data is fp8_ds_mla": lambda: {"kv": records(scalar(1))},
    r"'fp8_ds_mla'.* but q has 512 and 0": lambda: {"q": zeros(2, 16, 512), "kv": records()},
    r"'fp8_ds_mla'.* kv_rope is given": lambda: {"kv": records(), "kv_rope": zeros(4, 8, 64)},
    r"kv.data has dtype torch.uint8 but no scale": lambda: {"kv": mxfp4(None)},
    r"kv.scale has dtype torch.float32": lambda: {"kv": mxfp4(scalar(1))},
    r"kv.scale has shape \[4, 8, 16\]; pass \[4, 8, 18\]": lambda: {"kv": mxfp4(raw(4, 8, 16))},
    r"kv.scale has shape \[31, 18\]": lambda: {"kv": mxfp4(raw(31, 18))},
    r"kv.scale has strides": lambda: {"kv": mxfp4(raw(4, 18, 8).mT)},
    r"kv.data has shape \[4, 8, 576\], expected \[pages, page_size, 288\]": lambda: {
        "kv": mxfp4(raw(4, 8, 18), 576)
    },
    # RoPE parts that are apart.
    r"q has shape \[2, 16, 576\].*which is in q_rope": lambda: {"q_rope": zeros(2, 16, 64)},
    r"q_rope is a list": lambda: {"q": zeros(2, 16, 512), "q_rope": []},
    r"q_rope has shape \[2, 16, 32\]": lambda: {"q": zeros(2, 16, 512), "q_rope": zeros(2, 16, 32)},
    r"q_rope has dtype torch.float16": lambda: {
        "q": zeros(2, 16, 512),
        "q_rope": zeros(2, 16, 64).half(),
    },
    r"q_rope has strides": lambda: {"q": zeros(2, 16, 512), "q_rope": zeros(2, 64, 16).mT},
    r"kv.data has shape \[4, 8, 576\], expected .*512\]": lambda: {"kv_rope": cache(4, 8, 64).data},
    r"kv_rope has dtype torch.bfloat16.*in the same scale": lambda: {
        "kv": cache(4, 8, 512),
        "kv_rope": zeros(4, 8, 64),
    },
    r"kv_rope has shape \[3, 8, 64\]": lambda: {"kv": zeros(4, 8, 512), "kv_rope": zeros(3, 8, 64)},
    r"kv_rope is on meta": lambda: {
        "kv": zeros(4, 8, 512),
        "kv_rope": zeros(4, 8, 64, device="meta"),
    },
    r"kv_rope is given, but q has no RoPE part": lambda: {
        "q": zeros(2, 16, 512),
        "kv": zeros(4, 8, 512),
        "kv_rope": zeros(4, 8, 64),
    },
    # Tree masks.
    r"tree_mask is a list": lambda: {"tree_mask": [[[True]]] * 2},
    r"tree_mask has dtype torch.uint8.*True where": lambda: {"tree_mask": raw(2, 1, 1)},
    r"tree_mask is on meta": lambda: {"tree_mask": mask(2, 1, 1, device="meta")},
    r"tree_mask has shape \[2, 2, 2\], expected \[2, 1, 1\]": lambda: {"tree_mask": mask(2, 2, 2)},
    r"tree_mask has shape \[1, 1\].*expand a mask": lambda: {"tree_mask": mask(1, 1)},
    r"tree_mask has shape \[1, 1, 1\]": lambda: {"tree_mask": mask(1, 1, 1)},
    r"tree_mask has shape \[2, 1, 2\], expected \[2, 2, 2\]": lambda: {
        "batch": Batch.paged(index(LENS), index(TABLE), q_indptr=index([0, 2, 2])),
        "tree_mask": mask(2, 1, 2),
    },
    r"tree_mask has shape \[2, 1, 1\], too small for the 3 tokens": lambda: {
        "q": zeros(3, 16, 576),
        "batch": Batch.paged(index(LENS), index(TABLE), q_indptr=index([0, 2, 3])),
        "tree_mask": mask(2, 1, 1),
    },
}


@pytest.mark.parametrize("message", BAD)
def test_bad_argument(message):
    foveal.mla_decode(**good_call())  # a prepared call that is much like it must not be reused
    call = good_call()
    with pytest.raises((TypeError, ValueError), match=message):
        call |= BAD[message]()
        foveal.mla_decode(**call)
    assert (call["out"] == 7).all()


# The variant, which of its index tensors is changed, where, to what, and the error.
BAD_CONTENTS = [
    (Variant(), 2, 0, -1, "kv_lens: entry 0 is -1"),
    (Variant(), 2, 1, 257, "kv_lens: entry 1 is 257; pass a value from 0 to 256"),
    (Variant(), 2, 0, 65, "request 0's pages in block_table: entry 1 is 2147480000"),
    (Variant(), 3, (1, 1), -1, "request 1's pages in block_table: entry 1 is -1"),
    (RAGGED, 1, 1, 77, "the steps of kv_indptr: entry 1 is -2"),
    (RAGGED, 1, 2, 79, "kv_indptr: entry 2 is 79; pass a value from 0 to 78"),
    (PAGE_LIST, 3, 2, 78, "request 0's pages in kv_indices: entry 1 is 78"),
    (Variant("indexed", 4), 4, 1, 70, "last_page_lens: entry 1 is 70"),
    (ONE_TOKEN[0], 0, 2, 0, "the steps of q_indptr: entry 1 is -1"),
    (ONE_TOKEN[0], 0, 2, 3, "q_indptr: entry 2 is 3"),
    (WIDE_TREE, 0, 1, 18, r"tree_mask has shape \[2, 17, 17\], but request 0 has 18 tokens"),
]


@pytest.mark.parametrize(("variant", "which", "at", "value", "message"), BAD_CONTENTS)
def test_foveal_check_reads_the_contents(monkeypatch, variant, which, at, value, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    problem = random_problem([3, 70], variant)
    arguments = problem.lay_out()
    out, _ = problem.check("auto", arguments)
    arguments[2]._indices[which][at] = value
    with pytest.raises(ValueError, match=message):
        problem.decode("auto", arguments, out=out.fill_(7))
    monkeypatch.delenv("FOVEAL_CHECK")
    with pytest.raises(ValueError, match=message):
        problem.decode("reference", arguments, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("lengths", "message"),
    [([2**30 + 1], "request 0 has 1073741825 keys"), ([2**30] * 17, "batch has 18253611008 keys")],
)
def test_foveal_check_refuses_too_many_keys(monkeypatch, lengths, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    kv = Quantized(zeros(1, 1, 576, dtype=FN).expand(1, 2**20, 576), scalar(1))
    batch = Batch.paged(index(lengths), index([[0]]).expand(len(lengths), 1025))
    with pytest.raises(ValueError, match=message):
        foveal.mla_decode(zeros(len(lengths), 16, 576), kv, batch, softmax_scale=1.0)
