"""Bad input raises before any launch, names the argument, and leaves `out` as it was."""

import pytest
import torch
from machine import DEVICE
from problems import BF16, FN, FP16, PAGE_LIST, RAGGED, Variant, index, random_problem, scalar

import foveal
from foveal import Batch, Quantized


def zeros(*shape, dtype=BF16, device=DEVICE):
    return torch.zeros(shape, dtype=dtype, device=device)


def cache(*shape, dtype=FN):
    return Quantized(zeros(*shape, dtype=dtype), scalar(1.0))


def good_call():
    return {
        "q": zeros(2, 16, 576),
        "kv": cache(4, 8, 576),
        "batch": Batch.paged(index([3, 9]), index([[0, 0], [1, 2]])),
        "softmax_scale": 0.1,
        "out": zeros(2, 16, 512) + 7,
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
    r"q has shape \[2, 8, 576\], expected \[tokens, 16, 576\]": lambda: {"q": zeros(2, 8, 576)},
    r"q has shape \[2, 16, 512\]": lambda: {"q": zeros(2, 16, 512)},
    r"q has shape \[2, 1, 16, 576\]": lambda: {"q": zeros(2, 1, 16, 576)},
    r"q has shape \[\]": lambda: {"q": zeros()},
    r"q has strides \(9216, 1, 16\)": lambda: {"q": zeros(2, 576, 16).mT},
    r"q has layout torch.sparse_coo": lambda: {"q": zeros(2, 16, 576).to_sparse()},
    r"q has 4 tokens for 2 requests": lambda: {"q": zeros(4, 16, 576)},
    r"q has 1 tokens for 2 requests": lambda: {"q": zeros(1, 16, 576)},
    r"kv is a Tensor.*Quantized\(cache, scale\)": lambda: {"kv": zeros(4, 8, 576, dtype=FN)},
    r"kv.data has dtype torch.bfloat16.*foveal.quantize": lambda: {
        "kv": cache(4, 8, 576, dtype=BF16)
    },
    r"kv.data has dtype torch.uint8.*kv.data.view": lambda: {
        "kv": cache(4, 8, 576, dtype=torch.uint8)
    },
    r"kv.data has dtype torch.float8_e5m2": lambda: {
        "kv": cache(4, 8, 576, dtype=torch.float8_e5m2)
    },
    r"kv.data has shape \[4, 8, 2, 576\]": lambda: {"kv": cache(4, 8, 2, 576)},
    r"kv.data has shape \[32, 576\]": lambda: {"kv": cache(32, 576)},
    r"kv.data has shape \[4, 8, 576\], expected \[keys": lambda: {
        "batch": Batch.ragged(index(INDPTR))
    },
    r"kv.data has pages of 0 tokens": lambda: {"kv": cache(4, 0, 576)},
    r"kv.data has strides": lambda: {"kv": Quantized(zeros(4, 576, 8, dtype=FN).mT, scalar(1))},
    r"kv.data is on meta": lambda: {
        "kv": Quantized(zeros(4, 8, 576, dtype=FN, device="meta"), scalar(1))
    },
    r"kv.scale is a float": lambda: {"kv": Quantized(zeros(4, 8, 576, dtype=FN), 1.0)},
    r"kv.scale is a NoneType": lambda: {"kv": Quantized(zeros(4, 8, 576, dtype=FN), None)},
    r"kv.scale has dtype torch.float64": lambda: {
        "kv": Quantized(zeros(4, 8, 576, dtype=FN), scalar(1).double())
    },
    r"batch is a tuple": lambda: {"batch": (index(LENS), index(TABLE))},
    r"kv_lens has dtype torch.int64": lambda: {
        "batch": Batch.paged(index(LENS).long(), index(TABLE))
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
    (Variant("paged", 1, q_indptr=True), 0, 1, 0, "the steps of q_indptr: entry 1 is 2"),
    (Variant("paged", 1, q_indptr=True), 0, 2, 3, "q_indptr: entry 2 is 3"),
]


@pytest.mark.parametrize(("variant", "which", "at", "value", "message"), BAD_CONTENTS)
def test_foveal_check_reads_the_contents(monkeypatch, variant, which, at, value, message):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    problem = random_problem([3, 70], variant)
    arguments, out = problem.lay_out(), zeros(2, 16, 512)
    problem.check("auto", arguments, out=out)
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
