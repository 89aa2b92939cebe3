"""The DeepGEMM drop-in."""

import re
import sys

import pytest
import torch
from support.cache_bytes import BF16, FP16, FP32
from support.deep_gemm_calls import (
    KEYS,
    PAGE,
    STARTS,
    TABLE,
    paged_call,
    paged_expected,
    ragged_call,
    ragged_expected,
)
from support.indexer_calls import assert_logits, codes, factors, plain_logits
from support.machine import DEVICE, ROOT
from support.mla_problems import index
from support.plain_attention import Recorded, on_each_backend, parameters_of

from foveal.compat import deep_gemm
from foveal.compat.aiter.ops.triton.fp8_mqa_logits import fp8_mqa_logits as aiter_logits
from foveal.ops.indexer import INDEXER_LOGITS

RAGGED = "q kv weights cu_seq_len_k_start cu_seq_len_k_end clean_logits=True max_seqlen_k=0"
PAGED = (
    "q kv_cache weights context_lens block_table schedule_meta max_context_len clean_logits=False"
)
SIGNATURES = {
    "fp8_mqa_logits": RAGGED,
    "fp8_fp4_mqa_logits": f"{RAGGED} logits_dtype=torch.float32 schedule_meta=None",
    "fp8_paged_mqa_logits": f"{PAGED} indices=None",
    "fp8_fp4_paged_mqa_logits": f"{PAGED} logits_dtype=torch.float32 indices=None",
    "get_paged_mqa_logits_metadata": "context_lens block_kv num_sms indices=None",
    "get_mqa_logits_metadata": "cu_seq_len_k_start cu_seq_len_k_end num_kv_tokens num_heads",
    "get_num_sms": "",
    "set_num_sms": "new_num_sms",
}


@pytest.mark.parametrize("name", deep_gemm.__all__)
def test_signature(name):
    assert (
        parameters_of(getattr(deep_gemm, name)) == SIGNATURES[name.removesuffix("_legacy")].split()
    )


@on_each_backend
@pytest.mark.parametrize(("rows", "dtype", "clean"), [(18, FP32, True), (6, BF16, False)])
def test_ragged(rows, dtype, clean):
    call = ragged_call(rows)
    found = deep_gemm.fp8_fp4_mqa_logits(**call, clean_logits=clean, logits_dtype=dtype)
    assert_logits(found, ragged_expected(call).to(dtype), clean)


@on_each_backend
@pytest.mark.parametrize(
    ("rows", "width", "options"), [(18, 160, [160]), (18, 20, [False, 20]), (6, 70, [70])]
)
def test_compressed_rows_start_with_their_first_key(rows, width, options):
    call = ragged_call(rows)
    whole = torch.nn.functional.pad(ragged_expected(call), (0, width), value=-torch.inf)
    expected = torch.stack([row[at : at + width] for row, at in zip(whole, STARTS, strict=False)])
    assert_logits(deep_gemm.fp8_fp4_mqa_logits(*call.values(), *options), expected, False)


@pytest.mark.parametrize(
    ("args", "kwargs", "width", "dtype", "clean"),
    [
        ([], {}, KEYS, FP32, True),
        ([True], {}, KEYS, FP32, True),
        ([], {"max_seqlen_k": 0}, KEYS, FP32, True),
        ([False, 9, BF16, None], {}, 9, BF16, False),
        ([0], {}, KEYS, FP32, False),
        ([1], {}, 1, FP32, False),
        ([0, 9], {}, 9, FP32, False),
        ([1, 0, BF16], {}, KEYS, BF16, True),
        ([1], {"max_seqlen_k": 0}, KEYS, FP32, True),
        ([9, BF16, None], {}, 9, BF16, False),
        ([9], {"logits_dtype": BF16, "schedule_meta": None}, 9, BF16, False),
        ([], {"max_seqlen_k": 9}, 9, FP32, False),
    ],
)
def test_ragged_in_either_form(args, kwargs, width, dtype, clean, monkeypatch):
    seen = []
    monkeypatch.setitem(vars(INDEXER_LOGITS), "_run", lambda call, *_: seen.append(call))
    found = deep_gemm.fp8_fp4_mqa_logits(*ragged_call().values(), *args, **kwargs)
    assert (found.shape, found.dtype) == ((18, width), dtype)
    assert [(call.fill, call.is_packed) for call in seen] == [(clean, width != KEYS)]


def test_paged_without_clean_logits():
    call = paged_call([[69, 70], [8, 9]], 2)
    found = deep_gemm.fp8_fp4_paged_mqa_logits(*call.values(), BF16, None)
    assert_logits(found, paged_expected(call, [[69, 70], [8, 9]]).to(BF16), False)
    with pytest.raises(ValueError, match="indices is given, but next_n is 2"):
        deep_gemm.fp8_fp4_paged_mqa_logits(*call.values(), BF16, index([0, 1]))


def test_an_argument_is_not_taken_twice():
    with pytest.raises(TypeError, match="multiple values for argument 'max_seqlen_k'"):
        deep_gemm.fp8_fp4_mqa_logits(*ragged_call().values(), 9, max_seqlen_k=8)


@on_each_backend
@pytest.mark.parametrize(
    ("lengths", "ends", "dtype", "clean", "width"),
    [
        ([[130, 7], [0, 192]], [[130, 7], [0, 192]], FP32, True, 200),
        ([66, 2], [[63, 64, 65, 66], [0, 0, 1, 2]], BF16, True, 200),
        ([192, 5], [[192], [5]], FP32, False, 100),
    ],
)
def test_paged(lengths, ends, dtype, clean, width):
    call = paged_call(lengths, len(ends[0])) | {"max_context_len": width}
    found = deep_gemm.fp8_fp4_paged_mqa_logits(*call.values(), clean, dtype)
    assert_logits(found, paged_expected(call, ends).to(dtype), clean)


def test_the_older_names():
    call = ragged_call()
    q, *rest = call.values()
    assert_logits(deep_gemm.fp8_mqa_logits(q[0], *rest), ragged_expected(call))
    assert deep_gemm.fp8_mqa_logits(q[0], *rest, False, 9).shape == (18, 9)
    assert_logits(deep_gemm.fp8_mqa_logits(q[0], *rest, 1), ragged_expected(call))
    with pytest.raises(TypeError, match="clean_logits is a int"):
        deep_gemm.fp8_mqa_logits(q[0], *rest, 9)
    call = paged_call([70, 9], 2)
    q, *rest = call.values()
    expected = paged_expected(call, [[69, 70], [8, 9]])
    assert_logits(deep_gemm.fp8_paged_mqa_logits(q[0], *rest, True), expected)
    with pytest.raises(TypeError, match="clean_logits is a dtype"):
        deep_gemm.fp8_paged_mqa_logits(q[0], *rest, BF16)
    with pytest.raises(ValueError, match="indices is given, but next_n is 2"):
        deep_gemm.fp8_paged_mqa_logits(q[0], *rest, False, index([0, 1]))


def test_metadata():
    count = deep_gemm.get_num_sms()
    has_card = torch.cuda.is_available()
    assert count == (torch.cuda.get_device_properties(0).multi_processor_count if has_card else 1)
    found = deep_gemm.get_paged_mqa_logits_metadata(index([[5]]), PAGE, count // 2)
    assert (found.shape, found.dtype, found.device) == ((count // 2 + 1, 2), torch.int32, DEVICE)
    with pytest.raises(ValueError, match="num_sms is -1"):
        deep_gemm.get_paged_mqa_logits_metadata(index([5]), PAGE, -1)
    with pytest.raises(ValueError, match=r"indices has shape \[2\]"):
        deep_gemm.get_paged_mqa_logits_metadata(index([5]), PAGE, 8, index([0, 0]))


def test_one_key_may_have_a_scale_without_axes():
    q, k, scale, weights = codes(2, 4, 32), codes(1, 32), factors(1, least=1), factors(2, 4)
    bounds, expected = (
        (index([0, 0]), index([1, 0])),
        plain_logits(q, k, scale, weights, [0, 0], [1, 0]),
    )
    assert_logits(deep_gemm.fp8_mqa_logits(q, (k, scale[0]), weights, *bounds), expected)
    assert_logits(aiter_logits(q, k, scale[0], weights, *bounds), expected)
    with pytest.raises(ValueError, match=r"kv\[1\] has shape \[\]"):
        deep_gemm.fp8_mqa_logits(q, (codes(2, 32), scale[0]), weights, *bounds)


def test_only_the_op_runs():
    ragged, calls = ragged_call(), [paged_call([[5, 6], [7, 8]], 2), paged_call([5, 6], 1)]
    with Recorded() as recorded:
        deep_gemm.fp8_fp4_mqa_logits(*ragged.values(), 20, logits_dtype=BF16)
        for call in calls:
            deep_gemm.get_paged_mqa_logits_metadata(call["context_lens"], PAGE, 8)
            deep_gemm.fp8_fp4_paged_mqa_logits(**call)
    assert recorded.names == ["foveal::indexer_logits"] * 3


def test_both_calls_trace_whole():
    def step(ragged, paged):
        first = deep_gemm.fp8_fp4_mqa_logits(**ragged)
        return first, deep_gemm.fp8_fp4_paged_mqa_logits(*paged.values(), FP32)

    ragged, paged = ragged_call(), paged_call([70, 9], 2)
    first, second = torch.compile(step, fullgraph=True, backend="eager")(ragged, paged)
    assert_logits(first, ragged_expected(ragged))
    assert_logits(second, paged_expected(paged, [[69, 70], [8, 9]]), False)


def test_the_example_runs(monkeypatch):
    monkeypatch.setitem(sys.modules, "deep_gemm", deep_gemm)  # so that it is forgotten afterwards
    page, names = (ROOT / "docs/compat/deep-gemm.md").read_text(), {}
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), names)
    assert names["logits"].isfinite().sum(1).tolist() == [99, 100]


BAD_RAGGED = {
    r"q is a NoneType; pass \(q, None\)": lambda: {"q": None},
    f"q has {2**40} rows": lambda: {"q": codes(1, 4, 32).expand(2**40, -1, -1)},
    r"q\[1\] is a tensor .* not support": lambda: {"q": (codes(18, 4, 32), index([1]))},
    "kv has 1 items": lambda: {"kv": (codes(KEYS, 32),)},
    r"kv\[0\] has shape \[150, 64\]": lambda: {"kv": (codes(KEYS, 64), factors(KEYS))},
    r"kv\[1\] is a NoneType": lambda: {"kv": (codes(KEYS, 32), None)},
    r"kv\[1\] has shape \[3\]": lambda: {"kv": (codes(KEYS, 32), factors(3))},
    "cu_seq_len_k_start is a NoneType": lambda: {"cu_seq_len_k_start": None},
    r"cu_seq_len_k_end has shape \[1\]": lambda: {"cu_seq_len_k_end": index([1])},
    "max_seqlen_k is 8, but compressed rows are not cleaned": lambda: {
        "clean_logits": True,
        "max_seqlen_k": 8,
    },
    "clean_logits is a int": lambda: {"clean_logits": 9},
    "schedule_meta is a int": lambda: {"schedule_meta": 0},
    "max_seqlen_k is -1": lambda: {"max_seqlen_k": -1},
    "logits_dtype is torch.float16": lambda: {"logits_dtype": FP16},
}
BAD_PAGED = {
    r"q has shape \[4, 4, 32\]": lambda: {"q": (codes(4, 4, 32), None)},
    "kv_cache is a NoneType": lambda: {"kv_cache": None},
    r"kv_cache.* has shape \[6, 64, 1, 20\]": lambda: {"kv_cache": codes(6, 64, 1, 20).byte()},
    r"context_lens has shape \[4\]": lambda: {"context_lens": index([1, 2, 3, 4])},
    "context_lens has dtype torch.int64": lambda: {"context_lens": index([1, 2]).long()},
    r"block_table has shape \[4, 3\]": lambda: {"block_table": index(TABLE * 2)},
    "block_table is a NoneType": lambda: {"block_table": None},
    "schedule_meta is a int": lambda: {"schedule_meta": 200},
    "max_context_len is 2.0": lambda: {"max_context_len": 2.0},
    "clean_logits is a dtype": lambda: {"clean_logits": BF16},
    "logits_dtype is None": lambda: {"logits_dtype": None},
}


@pytest.mark.parametrize("message", BAD_RAGGED)
def test_bad_ragged_call(message):
    with pytest.raises((TypeError, ValueError, NotImplementedError), match=message):
        deep_gemm.fp8_fp4_mqa_logits(**ragged_call() | BAD_RAGGED[message]())


@pytest.mark.parametrize("message", BAD_PAGED)
def test_bad_paged_call(message):
    with pytest.raises((TypeError, ValueError), match=message):
        deep_gemm.fp8_fp4_paged_mqa_logits(**paged_call([5, 6], 2) | BAD_PAGED[message]())
