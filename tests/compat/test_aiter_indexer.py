"""The indexer's logits, top-k and cache in the AITER drop-in."""

import pytest
import torch
from support.cache_bytes import FN, FNUZ, JUNK, assert_same_bytes, junk, raw
from support.indexer_calls import assert_logits, codes, factors, plain_logits
from support.machine import DEVICE
from support.mla_problems import WILD, index
from support.plain_attention import Recorded, on_each_backend, parameters_of

from foveal.compat import aiter
from foveal.compat.aiter import top_k_per_row_decode, top_k_per_row_prefill
from foveal.compat.aiter.ops.triton import pa_mqa_logits
from foveal.compat.aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits

STARTS, ENDS = [0, -5, 60, 9, 30], [90, 4, 500, 9, 20]
K, UNTOUCHED = 8, 77


def logits_call(dtype=FN):
    tensors = codes(5, 4, 32, dtype=dtype), codes(90, 32, dtype=dtype), factors(90, least=1)
    return [*tensors, factors(5, 4), index(STARTS), index(ENDS)]


def top_k_call(rows, **own):
    """The logits have many ties. There is a spare row of everything."""
    return {
        "logits": factors(rows + 1, 96)[:, :90],
        "indices": index([[UNTOUCHED] * K] * (rows + 1)),
        "numRows": rows,
        "stride0": 96,
        "stride1": 1,
        "k": K,
    } | own


def prefill_call():
    return top_k_call(5, rowStarts=index([*STARTS, 0]), rowEnds=index([*ENDS, 90]), values=None)


def decode_call():
    return top_k_call(2, next_n=1, seqLens=index([5, 80]))


def best_columns(logits, starts, ends):
    found = []
    for row, start, end in zip(logits.tolist(), starts, ends, strict=False):
        ranked = sorted((-x, at) for at, x in enumerate(row) if start <= at < end)
        found.append((sorted(at for _, at in ranked[:K]) + [-1] * K)[:K])
    return [*found, [UNTOUCHED] * K]


def test_signatures():
    rest = "numRows stride0 stride1 k=2048 stable=False"
    for function, expected in {
        fp8_mqa_logits: "Q KV kv_scales weights cu_starts cu_ends clean_logits=True",
        top_k_per_row_prefill: f"logits rowStarts rowEnds indices values {rest}",
        top_k_per_row_decode: f"logits next_n seqLens indices {rest} values=None",
    }.items():
        assert parameters_of(function) == expected.split()


@on_each_backend
@pytest.mark.parametrize(("dtype", "clean"), [(FN, True), (FNUZ, False)])
def test_logits_clamp_their_bounds(dtype, clean):
    call = logits_call(dtype)
    assert_logits(fp8_mqa_logits(*call, clean), plain_logits(*call[:4], STARTS, ENDS), clean)


@on_each_backend
def test_logits_take_any_strides_and_a_column_of_scales():
    q, k, scales, weights, *bounds = logits_call()
    found = fp8_mqa_logits(
        q.mT.contiguous().mT, k.T.contiguous().T, scales[:, None], weights.T.contiguous().T, *bounds
    )
    assert_logits(found, plain_logits(q, k, scales, weights, STARTS, ENDS))


@on_each_backend
@pytest.mark.parametrize("stable", [False, True])
def test_prefill_gives_absolute_columns_and_their_values(stable):
    call = prefill_call() | {"values": torch.full((6, K), 9.0, device=DEVICE)}
    assert top_k_per_row_prefill(**call, stable=stable) is None
    expected, logits = best_columns(call["logits"], STARTS, ENDS), call["logits"].tolist()
    assert call["indices"].tolist() == expected
    values = [[logits[row][at] if at >= 0 else 0 for at in expected[row]] for row in range(5)]
    assert call["values"].tolist() == [*values, [9] * K]


def test_prefill_without_columns():
    call = prefill_call() | {"logits": factors(6, 0), "values": factors(6, K), "stride0": 1}
    top_k_per_row_prefill(**call)
    assert (call["indices"][:5] == -1).all() and not call["values"][:5].any()


@on_each_backend
@pytest.mark.parametrize(
    ("next_n", "lengths", "ends"),
    [(1, [[90], [3]], [90, 3]), (3, [40, 1, 10, 50], [38, 39, 40, 0, 0, 1, 8, 9])],
)
def test_decode(next_n, lengths, ends):
    call = top_k_call(len(ends), next_n=next_n, seqLens=index(lengths))
    call["logits"] += torch.arange(90, device=DEVICE) / 4  # so that a row's last key counts
    top_k_per_row_decode(**call)
    assert call["indices"].tolist() == best_columns(call["logits"], [0] * len(ends), ends)


@on_each_backend
def test_decode_gives_values_that_rank_padding_last():
    call = decode_call() | {"values": torch.full((3, K), 9.0, device=DEVICE)}
    top_k_per_row_decode(**call)
    rows = zip(
        call["logits"].tolist(), best_columns(call["logits"], [0, 0], [5, 80])[:2], strict=False
    )
    values = [[row[at] if at >= 0 else -torch.inf for at in columns] for row, columns in rows]
    assert call["values"].tolist() == [*values, [9] * K]


@on_each_backend
def test_logits_take_the_squeezed_scale_of_one_key_and_16_bit_weights():
    q, k, scales, weights, *bounds = logits_call()
    found = fp8_mqa_logits(q, k[:1], scales[0], weights.bfloat16(), *bounds)
    assert_logits(found, plain_logits(q, k[:1], scales[:1], weights, STARTS, ENDS))


def plain_pages(k, scales, preshuffle):
    """Keys `[pages, 32, 32]` and their scales as a cache. It follows the layout byte by byte."""
    key, column = torch.arange(32)[:, None], torch.arange(32)
    tiled = key // 16 * 512 + column // 16 * 256 + key % 16 * 16 + column % 16
    cache = torch.zeros(len(k), 32 * 36, dtype=torch.uint8)
    cache[:, tiled if preshuffle else key * 32 + column] = raw(k)
    cache[:, 1024:] = raw(scales)
    return cache.view(-1, 32, 36).to(DEVICE).view(k.dtype)


@on_each_backend
@pytest.mark.parametrize(
    ("preshuffle", "pages", "dtype"), [(False, 5, FN), (True, 5, FNUZ), (True, 9, FN)]
)
@pytest.mark.parametrize("lengths", [[70, 9], [[69, 70], [8, 9]]])
def test_paged_logits(preshuffle, pages, dtype, lengths):
    q, weights = codes(2, 2, 4, 32, dtype=dtype), factors(4, 4)
    k, scales = codes(pages, 32, 32, dtype=dtype), factors(pages, 32, least=1)
    table, out = [[4, 0, 2], [1, WILD, -1]], torch.full((4, 100), 7.0, device=DEVICE)
    schedule = pa_mqa_logits.deepgemm_fp8_paged_mqa_logits_persistent_schedule(
        2, 2, index(lengths), 90
    )
    pa_mqa_logits.deepgemm_fp8_paged_mqa_logits(
        q, plain_pages(k, scales, preshuffle)[:, :, None], weights, out, index(lengths),
        index(table), 90, Preshuffle=preshuffle, KVBlockSize=32, PersistentSchedule=schedule,
    )  # fmt: skip
    for request, (own, last) in enumerate([([4, 0, 2], 70), ([1, 1, 1], 9)]):
        keys, rows = k.float()[own].flatten(0, 1)[:90], slice(2 * request, 2 * request + 2)
        tensors = q[request], keys, scales[own].flatten()[:90], weights[rows]
        assert_logits(out[rows, :90], plain_logits(*tensors, [0, 0], [last - 1, last]))
    assert (out[:, 90:] == 7).all()


@on_each_backend
@pytest.mark.parametrize(("preshuffle", "dtype"), [(False, FN), (True, FN), (False, FNUZ)])
@pytest.mark.parametrize("slots", [[-1, 37, 0, -1, 82], [-1] * 5])
@pytest.mark.parametrize("scale_fmt", ["ue8m0", None])
def test_the_write_of_keys(preshuffle, dtype, slots, scale_fmt):
    k, scales = codes(96, 32, dtype=dtype).float(), factors(96, least=1)
    cache = plain_pages(k.to(dtype).view(3, 32, 32), scales.view(3, 32), preshuffle)
    new = torch.randn(6, 32, device=DEVICE)  # the last is padding
    aiter.indexer_k_quant_and_cache(new, cache, index(slots).long(), 32, scale_fmt, preshuffle)
    for row, slot in zip(new.cpu(), slots, strict=False):
        if slot >= 0:
            scale = row.abs().max() / (448 if dtype == FN else 224)
            scales[slot] = scale = scale.log2().ceil().exp2() if scale_fmt else scale
            k[slot] = row / scale
    assert_same_bytes(
        cache, plain_pages(k.to(dtype).view(3, 32, 32), scales.view(3, 32), preshuffle)
    )


def test_a_preshuffled_write_past_the_cache_is_reported(monkeypatch):
    monkeypatch.setenv("FOVEAL_CHECK", "1")
    cache = torch.zeros(1, 16, 36, dtype=torch.uint8, device=DEVICE)
    with pytest.raises(ValueError, match="slot_mapping"):
        aiter.indexer_k_quant_and_cache(factors(2, 32), cache, index([3, 16]), 32, None, True)
    assert not cache.any()


@pytest.mark.parametrize("preshuffle", [False, True])
def test_the_gather_of_keys(preshuffle):
    k, scales = codes(3, 32, 32), factors(3, 32, least=1)
    found, found_scales = junk(45, 32, dtype=FN), junk(45, 4)
    table, starts = index([[2, 0], [WILD, WILD], [1, WILD], [3, 0]]), index([0, 40, 40, 43, 43])
    cache = plain_pages(k, scales, preshuffle)
    aiter.cp_gather_indexer_k_quant_cache(cache, found, found_scales, table, starts, preshuffle)
    slots = [*range(64, 96), *range(8), 32, 33, 34]
    assert_same_bytes(found[:43], raw(k).flatten(0, 1)[slots])
    assert torch.equal(found_scales.view(torch.float32)[:43, 0], scales.flatten()[slots])
    assert (raw(found[43:]) == JUNK).all() and (found_scales[43:] == JUNK).all()


def write_keys(cache, block=32, preshuffle=False):
    aiter.indexer_k_quant_and_cache(factors(1, 32), cache, index([0]), block, None, preshuffle)


BAD_PAGES = {
    "^quant_block_size is 16": lambda: write_keys(junk(2, 16, 36), 16),
    r"^kv_cache has shape \[2, 16, 32\]": lambda: write_keys(junk(2, 16, 32)),
    r"^kv_cache has shape \[2, 8, 36\].* multiples of 16": lambda: write_keys(
        junk(2, 8, 36), 32, True
    ),
    "^kv_cache has strides": lambda: write_keys(junk(2, 16, 40)[..., :36]),
    "^KVBlockSize is 1, but": lambda: pa_mqa_logits.deepgemm_fp8_paged_mqa_logits(
        codes(1, 1, 4, 32),
        junk(2, 16, 1, 36),
        factors(1, 4),
        factors(1, 9),
        index([3]),
        index([[0]]),
        9,
    ),
}


@pytest.mark.parametrize("message", BAD_PAGES)
def test_bad_pages(message):
    with pytest.raises((ValueError, NotImplementedError), match=message):
        BAD_PAGES[message]()


def test_strided_columns():
    call = decode_call() | {"logits": factors(90, 3).T, "stride0": 1, "stride1": 3}
    top_k_per_row_decode(**call)
    assert call["indices"].tolist() == best_columns(call["logits"], [0, 0], [5, 80])


def test_only_the_ops_run():
    logits, prefill, decode = logits_call(), prefill_call(), decode_call()
    with Recorded() as recorded:
        fp8_mqa_logits(*logits)
        top_k_per_row_prefill(**prefill)
        top_k_per_row_decode(**decode)
    assert recorded.names == ["foveal::indexer_logits", "foveal::top_k_", "foveal::top_k_"]


def test_the_kernels_that_are_added():
    prefill = prefill_call() | {"values": factors(6, 2 * K)[:, ::2]}
    decode = top_k_call(4, next_n=2, seqLens=index([5, 80]))
    with Recorded() as values:
        top_k_per_row_prefill(**prefill)
    with Recorded() as several:
        top_k_per_row_decode(**decode)
    assert values.names[0] == several.names[-1] == "foveal::top_k_"
    assert len(values.names) == 5
    assert several.names[:-1] == ["aten::arange.start", "aten::add.Tensor"]  # a mode keeps nothing


def test_values_trace_whole():
    call = prefill_call() | {"values": factors(6, 2 * K)[:, ::2]}
    other = call | {"values": call["values"].clone()}
    torch.compile(top_k_per_row_prefill, fullgraph=True, backend="eager")(**call)
    top_k_per_row_prefill(**other)
    assert torch.equal(call["values"], other["values"])


@pytest.mark.parametrize("at", range(6))
def test_logits_name_the_argument(at):
    call, name = logits_call(), parameters_of(fp8_mqa_logits)[at]
    for bad in (None, call[at].double()):
        with pytest.raises(TypeError, match=f"^{name} "):
            fp8_mqa_logits(*call[:at], bad, *call[at + 1 :])


BAD = {
    r"logits has shape \[6, 90\], but numRows calls for 7": lambda: {"numRows": 7},
    "numRows is -1": lambda: {"numRows": -1},
    r"logits has shape \[5\]": lambda: {"logits": factors(5)},
    r"stride0 is 90, but logits has strides \(96, 1\)": lambda: {"stride0": 90},
    "stride1 is 2": lambda: {"stride1": 2},
    "^k is 0": lambda: {"k": 0},
    r"indices has shape \[5, 8\], expected \[5, 4\]": lambda: {"k": 4},
    "stable is a int": lambda: {"stable": 2048},
    "rowStarts is a NoneType": lambda: {"rowStarts": None},
    "rowEnds has dtype torch.int16": lambda: {"rowEnds": index(ENDS).short()},
    r"values has shape \[5, 4\]": lambda: {"values": factors(5, 4)},
    "values has dtype torch.int32": lambda: {"values": factors(5, K).int()},
}
BAD_DECODE = {
    "next_n is 0": lambda: {"next_n": 0},
    r"seqLens has shape \[1\], but numRows calls for 2": lambda: {"seqLens": index([5])},
    r"seqLens has shape \[1, 2\]": lambda: {"next_n": 2, "seqLens": index([[5, 6]])},
    "seqLens has dtype torch.int64": lambda: {"seqLens": index([5, 6]).long()},
}


@pytest.mark.parametrize("message", BAD | BAD_DECODE)
def test_a_bad_top_k_writes_nothing(message):
    is_prefill = message in BAD
    call = (prefill_call() if is_prefill else decode_call()) | (BAD | BAD_DECODE)[message]()
    with pytest.raises((TypeError, ValueError), match=message):
        (top_k_per_row_prefill if is_prefill else top_k_per_row_decode)(**call)
    assert (call["indices"] == UNTOUCHED).all()
