"""Each drop-in beside the real kernel in vLLM 0.35, with the same arguments.

A case is one variant of a kernel on each side, and the cases share nothing, so they can run apart.
"""

from functools import partial

import pytest
import torch
from support.cache_bytes import BF16, FN, FP16, FP32, raw
from support.indexer_calls import codes, factors
from support.machine import DEVICE, IS_HOPPER
from support.mla_problems import index, offsets
from support.peer_calls import (
    SLOTS,
    TOP_K,
    assert_agree,
    chosen_keys,
    exact,
    logs,
    peer,
    ragged_logits_call,
    rows,
    shuffled_table,
    sinks,
    unread,
    written,
)
from support.plain_attention import parameters_of
from support.tensors import normal

from foveal.compat import deep_gemm, flash_attn, flash_mla
from foveal.compat.aiter.ops.triton.unified_attention import unified_attention

pytestmark = pytest.mark.gpu
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="the peer needs sm_90")
FLASH_MLA, DEEP_GEMM = "third_party.flashmla.flash_mla_interface", "third_party.deep_gemm"
FA3, UNIFIED = "vllm_flash_attn.flash_attn_interface", "v1.attention.ops.triton_unified_attention"
HEADS, KV_HEADS, SIZE, PAGE = 8, 2, 128, 16


def decode(library, **call):
    plan, splits = library.get_mla_metadata()
    return library.flash_mla_with_kvcache(
        head_dim_v=512, tile_scheduler_metadata=plan, num_splits=splits, **call
    )


def assert_decodes_agree(call):
    theirs = partial(decode, peer(FLASH_MLA))
    assert_agree(partial(decode, flash_mla), theirs, call, out=rows, lse=logs)


@on_hopper
@pytest.mark.parametrize(
    ("tokens", "heads", "kv_heads", "dtype", "options"),
    [
        pytest.param(1, 16, 1, BF16, {}, id="defaults"),
        pytest.param(4, 16, 1, BF16, {"causal": True, "softmax_scale": 0.07}, id="causal"),
        pytest.param(2, 128, 1, BF16, {"causal": True}, id="wide"),
        pytest.param(2, 16, 2, FP16, {}, id="grouped"),
    ],
)
def test_flash_mla_decode(tokens, heads, kv_heads, dtype, options):
    lengths = [3000, 0, 1, 64, 129]
    table = shuffled_table(lengths, 64)
    call = {
        "q": normal(5, tokens, heads, 576, dtype=dtype),
        "k_cache": normal(table.numel(), 64, kv_heads, 576, dtype=dtype),
        "block_table": table,
        "cache_seqlens": index(lengths),
    }
    if tokens == 4:
        call["out"] = normal(5, 1, tokens * heads, 512)
    assert_decodes_agree(call | options)


@on_hopper
@pytest.mark.parametrize(("heads", "has_sinks"), [(64, False), (128, True)])
def test_flash_mla_sparse_decode(heads, has_sinks):
    """On Hopper it refuses `topk_length` with these records, and rounds scales to bfloat16."""
    parts = normal(SLOTS, 512, dtype=FN), 2.0 ** torch.randint(-1, 2, (SLOTS, 4)), normal(SLOTS, 64)
    call = {
        "q": normal(3, 2, heads, 576),
        "k_cache": torch.cat([raw(x) for x in parts], 1).view(-1, 64, 1, 656).to(DEVICE),
        "block_table": None,
        "cache_seqlens": None,
        "is_fp8_kvcache": True,
        "indices": chosen_keys(6, [-1]).view(3, 2, TOP_K),
        "attn_sink": sinks(heads) if has_sinks else None,
    }
    assert_decodes_agree(call)


@on_hopper
@pytest.mark.parametrize(("heads", "has_options"), [(64, False), (128, True)])
def test_flash_mla_sparse_prefill(heads, has_options):
    call = {
        "q": normal(6, heads, 576),
        "kv": normal(SLOTS, 1, 576),
        "indices": chosen_keys(6, [-1, SLOTS, -(2**31), 2**31 - 1])[:, None],
        "sm_scale": 0.07,
    }
    if has_options:
        lengths = index([TOP_K, 9, 0, 5, 64, 131])
        call |= {"attn_sink": sinks(heads), "topk_length": lengths, "out": normal(6, heads, 512)}
    ours, theirs = flash_mla.flash_mla_sparse_fwd, peer(FLASH_MLA).flash_mla_sparse_fwd
    assert_agree(ours, theirs, call, out=rows, max_logits=logs, lse=logs)


@on_hopper
def test_deep_gemm_ragged():
    def logits(library, **call):
        found = library.fp8_fp4_mqa_logits(*call.values())
        return [written(found, call["cu_seq_len_k_end"] - call["cu_seq_len_k_start"])]

    call = ragged_logits_call(32) | {"max_seqlen_k": 600, "logits_dtype": BF16}
    assert_agree(partial(logits, deep_gemm), partial(logits, peer(DEEP_GEMM)), call, logits=exact)


@on_hopper
def test_deep_gemm_clean_logits():
    """DeepGEMM 2.8 has only rows that start with their first key, so they are spread out here."""
    library = peer(DEEP_GEMM)

    def theirs(**call):
        packed = library.fp8_fp4_mqa_logits(**call, max_seqlen_k=600)
        found = packed.new_full((len(packed), 1000), -torch.inf)
        ranges = zip(call["cu_seq_len_k_start"], call["cu_seq_len_k_end"], strict=True)
        for row, (start, end) in enumerate(ranges):
            found[row, start:end] = packed[row, : end - start]
        return [found]

    def ours(**call):
        return [deep_gemm.fp8_fp4_mqa_logits(**call, clean_logits=True)]

    assert_agree(ours, theirs, ragged_logits_call(64), logits=exact)


@on_hopper
@pytest.mark.parametrize(("next_n", "dtype"), [(1, FP32), (2, BF16)], ids=str)
def test_deep_gemm_paged(next_n, dtype):
    def logits(library, q, cache, weights, lengths, table):
        plan = library.get_paged_mqa_logits_metadata(lengths, 64, library.get_num_sms())
        found = library.fp8_fp4_paged_mqa_logits(
            (q, None), cache, weights, lengths, table, plan, 1000, dtype
        )
        return written(found, lengths), plan

    lasts = [1000, 2, 64, 257]
    table = shuffled_table(lasts, 64)
    parts = codes(table.numel(), 64 * 128), factors(table.numel(), 64, least=1)
    call = {
        "q": codes(4, next_n, 64, 128),
        "cache": torch.cat([raw(x) for x in parts], 1).view(-1, 64, 1, 132).to(DEVICE),
        "weights": factors(4 * next_n, 64),
        "lengths": index([list(range(n - next_n + 1, n + 1)) for n in lasts]),
        "table": table,
    }
    ours, theirs = partial(logits, deep_gemm), partial(logits, peer(DEEP_GEMM))
    assert_agree(ours, theirs, call, logits=exact, schedule_meta=unread)


def fa3(**call):
    """A row without keys has an LSE of -inf here, and +inf in FlashAttention-2 and the drop-in."""
    attend = peer(FA3).flash_attn_varlen_func
    out, lse = attend(**call, return_softmax_lse=True, fa_version=3)
    return out, lse.masked_fill(lse.isneginf(), torch.inf)


def fa3_dense(q, **call):
    requests, tokens = q.shape[:2]
    q_indptr = index(offsets([tokens] * requests))
    out, lse = fa3(q=q.flatten(0, 1), cu_seqlens_q=q_indptr, max_seqlen_q=tokens, **call)
    return out.view(q.shape), lse.unflatten(1, (requests, tokens)).transpose(0, 1)


def keys_and_values(*leading, dtype=BF16):
    return {name: normal(*leading, KV_HEADS, SIZE, dtype=dtype) for name in "kv"}


@on_hopper
@pytest.mark.parametrize(
    ("is_paged", "options"),
    [
        pytest.param(False, {"causal": True}, id="causal"),
        pytest.param(False, {"window_size": (70, 9), "softcap": 5.0}, id="window-softcap"),
        pytest.param(True, {"causal": True, "window_size": (100, -1)}, id="paged"),
    ],
)
def test_flash_attn_varlen(is_paged, options):
    def ours(**call):
        return flash_attn.flash_attn_varlen_func(**call, return_attn_probs=True)[:2]

    def theirs(**call):
        if is_paged:  # vLLM's form takes lengths with a table
            call["seqused_k"] = call.pop("cu_seqlens_k").diff()
        return fa3(**call)

    tokens, keys = [200, 1, 40, 3, 130], [200, 700, 17, 0, 333]
    table = shuffled_table(keys, PAGE)
    call = {
        "q": normal(sum(tokens), HEADS, SIZE),
        **keys_and_values(*((table.numel(), PAGE) if is_paged else (sum(keys),))),
        "cu_seqlens_q": index(offsets(tokens)),
        "cu_seqlens_k": index(offsets(keys)),
        "max_seqlen_q": max(tokens),
        "max_seqlen_k": max(keys),
        "softmax_scale": 0.15,
        "block_table": table if is_paged else None,
    }
    assert_agree(ours, theirs, call | options, out=rows, lse=logs)


@on_hopper
def test_flash_attn_dense():
    def ours(**call):
        return flash_attn.flash_attn_func(**call, return_attn_probs=True)[:2]

    def theirs(q, k, v, **options):
        lengths = {"cu_seqlens_k": index([0, 150, 300]), "max_seqlen_k": 150}
        return fa3_dense(q, k=k.flatten(0, 1), v=v.flatten(0, 1), **lengths, **options)

    call = {"q": normal(2, 190, HEADS, SIZE, dtype=FP16), **keys_and_values(2, 150, dtype=FP16)}
    assert_agree(ours, theirs, call | {"causal": True}, out=rows, lse=logs)


@on_hopper
def test_flash_attn_with_kvcache():
    """vLLM builds FlashAttention-3 without its append."""

    def theirs(q, k_cache, v_cache, cache_seqlens, **options):
        lengths = {"seqused_k": cache_seqlens, "max_seqlen_k": max(keys)}
        return fa3_dense(q, k=k_cache, v=v_cache, **lengths, **options)

    keys = [2000, 0, 1, 77]
    table = shuffled_table(keys, 256)
    call = {f"{name}_cache": x for name, x in keys_and_values(table.numel(), 256).items()}
    call |= {"q": normal(4, 2, HEADS, SIZE), "cache_seqlens": index(keys), "block_table": table}
    ours = partial(flash_attn.flash_attn_with_kvcache, return_softmax_lse=True)
    assert_agree(ours, theirs, call | {"causal": True, "softcap": 5.0}, out=rows, lse=logs)


UNIFIED_OPTIONS = {
    "window-softcap-sinks": lambda: {
        "window_size": (50, 0), "softcap": 5.0, "sinks": normal(HEADS, dtype=FP32) + 3
    },
    "alibi-bias": lambda: {
        "alibi_slopes": 0.5 ** index(range(2, 2 + HEADS)), "qq_bias": normal(64, 64, dtype=FP32)
    },
    "fp8": lambda: {  # the peer rounds scaled keys to bfloat16
        "k_descale": torch.tensor([0.5], device=DEVICE),
        "v_descale": torch.tensor([4.0], device=DEVICE),
    },
}  # fmt: skip


@pytest.mark.parametrize("name", UNIFIED_OPTIONS)
def test_unified_attention(name):
    """AITER's kernel comes from vLLM's, with which it shares its first 16 arguments."""
    library, is_fp8 = peer(UNIFIED), name == "fp8"
    mode = {"kv_quant_mode": library.KVQuantMode.FP8_PER_TENSOR} if is_fp8 else {}
    if is_fp8 and not IS_HOPPER:
        pytest.skip("the peer needs a GPU with e4m3fn")

    def theirs(**call):
        library.unified_attention(**call, **mode)
        return [call["out"]]

    tokens, keys = [1, 40, 0, 3, 21], [700, 40, 0, 130, 333]
    table = shuffled_table(keys, PAGE)
    call = {
        "q": normal(sum(tokens), HEADS, SIZE),
        **keys_and_values(table.numel(), PAGE, dtype=FN if is_fp8 else BF16),
        "out": normal(sum(tokens), HEADS, SIZE),
        "cu_seqlens_q": index(offsets(tokens)),
        "max_seqlen_q": max(tokens),
        "seqused_k": index(keys),
        "max_seqlen_k": max(keys),
        "softmax_scale": 0.15,
        "causal": True,
        "window_size": (-1, -1),
        "block_table": table,
        "softcap": 0.0,
        **dict.fromkeys(("q_descale", "k_descale", "v_descale")),
    } | UNIFIED_OPTIONS[name]()
    assert_agree(lambda **call: [unified_attention(**call)], theirs, call, out=rows)


@on_hopper
def test_signatures():
    for name in ("flash_mla_with_kvcache", "flash_mla_sparse_fwd", "get_mla_metadata"):
        ours, theirs = (getattr(library, name) for library in (flash_mla, peer(FLASH_MLA)))
        expected = parameters_of(theirs)  # ours also take the keywords of other forks
        assert parameters_of(ours)[: len(expected)] == expected
    theirs = peer(UNIFIED).unified_attention
    assert parameters_of(unified_attention)[:16] == parameters_of(theirs)[:16]
