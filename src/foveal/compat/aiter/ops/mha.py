"""`aiter.ops.mha`, whose calls are also names of `aiter`.

They differ from those of `ops.triton.attention.mha` in their arguments, and in their LSE: its heads
come first, and a row that sees no key has -inf. `deterministic`, `how_v3_bf16_cvt`, `min_seqlen_q`
and `num_splits` are hints, and are not read.
"""

from typing import Any

import torch

from foveal.compat._arguments import check_axes, in_callers_words, refuse, unsupported
from foveal.compat._flash import DENSE, RAGGED, Lengths, translate
from foveal.compat.aiter import _mha, _paged
from foveal.compat.aiter._mha import NO_BIAS
from foveal.formats import FP8_DTYPES, HALF_DTYPES
from foveal.ops.batch import Batch
from foveal.runtime.checks import check_shape, check_tensor, check_type

__all__ = [
    "flash_attn_fp8_pertensor_func",
    "flash_attn_func",
    "flash_attn_varlen_fp8_pertensor_func",
    "flash_attn_varlen_func",
    "mha_batch_prefill_func",
]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, ...] = (-1, -1, 0),
    bias: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = True,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_kv: torch.Tensor | None = None,
    sink_ptr: torch.Tensor | None = None,
    num_splits: int = 0,
) -> _mha.Result:
    """`foveal.flash_attention` of `q` `[B, Sq, H, D]` over `k` and `v` `[B, Sk, Hk, D or Dv]`.

    `cu_seqlens_q` and `cu_seqlens_kv` add up the lengths of requests that are padded at their ends.

    Returns:
        `out`, or `(out[, lse][, S_dmask])`. The LSE is a transposed view `[B, H, Sq]`.
    """
    refuse("bias", bias, NO_BIAS)
    window = _mha.window_sides(window_size)
    options = dropout_p, softmax_scale, causal, window, 0.0, alibi_slopes, sink_ptr
    if cu_seqlens_q is None and cu_seqlens_kv is None:
        call = translate(q, k, v, None, *options)
        out, lse = _mha.run(call, return_lse, None)
        return _mha.results(out, lse, _mha.random_bytes(call) if return_attn_probs else None)
    for name, x in ("q", q), ("k", k), ("v", v):
        check_axes(name, x, DENSE)
        check_shape(name, x, [len(q), *DENSE[1:]], remedy="give it a row for each request")
    rows, keys = (torch.arange(len(q) + 1, device=q.device).int() * x.shape[1] for x in (q, k))
    lengths = Lengths(
        _mha.offsets_or("cu_seqlens_q", cu_seqlens_q, rows),
        _mha.offsets_or("cu_seqlens_kv", cu_seqlens_kv, rows, keys),
        q.shape[1],
        k.shape[1],
    )
    call = translate(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), lengths, *options)
    out, lse = _mha.run(_mha.with_padding(call, rows, keys, return_attn_probs), return_lse, None)
    lse = None if lse is None else lse.unflatten(0, q.shape[:2])
    return _mha.results(
        out.unflatten(0, q.shape[:2]), lse, _mha.random_bytes(call) if return_attn_probs else None
    )


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: tuple[int, ...] = (-1, -1, 0),
    bias: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    how_v3_bf16_cvt: int = 1,
    block_table: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    cu_seqlens_q_padded: torch.Tensor | None = None,
    cu_seqlens_k_padded: torch.Tensor | None = None,
    sink_ptr: torch.Tensor | None = None,
) -> _mha.Result:
    """`flash_attn_func` for requests that lie end to end, as `[T, H, D]`. The LSE is `[H, T]`.

    With `block_table`, `k` and `v` are pages. The `_padded` offsets are where requests start, if
    there are gaps between them.
    """
    refuse("bias", bias, NO_BIAS)
    if block_table is not None:
        refuse("cu_seqlens_q_padded", cu_seqlens_q_padded, "pass None with a block_table")
        refuse("cu_seqlens_k_padded", cu_seqlens_k_padded, "pass None with a block_table")
        check_tensor("cu_seqlens_k", cu_seqlens_k, [torch.int32])
        check_axes("cu_seqlens_k", cu_seqlens_k, ("requests + 1",))
        return mha_batch_prefill_func(
            q, k, v, cu_seqlens_q, cu_seqlens_k, block_table, max_seqlen_q, max_seqlen_k, dropout_p,
            softmax_scale, logits_soft_cap, causal, window_size, alibi_slopes, deterministic,
            return_lse, return_attn_probs, out, block_table=block_table,
            seqlen_k=cu_seqlens_k.diff(), sink_ptr=sink_ptr,
        )  # fmt: skip
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    masks = causal, _mha.window_sides(window_size), logits_soft_cap, alibi_slopes, sink_ptr
    call = translate(q, k, v, lengths, dropout_p, softmax_scale, *masks)
    if cu_seqlens_q_padded is not None or cu_seqlens_k_padded is not None:
        _mha.offsets_or("cu_seqlens_k", cu_seqlens_k, cu_seqlens_q)
        rows = _mha.offsets_or("cu_seqlens_q_padded", cu_seqlens_q_padded, cu_seqlens_q)
        keys = _mha.offsets_or("cu_seqlens_k_padded", cu_seqlens_k_padded, cu_seqlens_k)
        call = _mha.with_padding(call, rows, keys, return_attn_probs)
    out, lse = _mha.run(call, return_lse, out)
    return _mha.results(out, lse, _mha.random_bytes(call) if return_attn_probs else None)


def flash_attn_fp8_pertensor_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    causal: bool = False,
    window_size: tuple[int, ...] = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: torch.Tensor | None = None,
) -> torch.Tensor:
    """`flash_attn_func` in FP8, as bfloat16. A descale has one element, or is `[B, Hk]`."""
    scoring = _paged.Scoring(softmax_scale, causal, window_size, 0.0, None, sink_ptr)
    return _mha.attend_fp8((q, k, v), (q_descale, k_descale, v_descale), None, scoring)


def flash_attn_varlen_fp8_pertensor_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    q_descale: torch.Tensor | None,
    k_descale: torch.Tensor | None,
    v_descale: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    min_seqlen_q: int = 0,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: tuple[int, ...] = (-1, -1, 0),
    softmax_scale: float | None = None,
    sink_ptr: torch.Tensor | None = None,
) -> torch.Tensor:
    """`flash_attn_fp8_pertensor_func` for requests that lie end to end."""
    check_axes("cu_seqlens_q", cu_seqlens_q, ("requests + 1",))
    check_axes("cu_seqlens_k", cu_seqlens_k, ("requests + 1",))
    batch = Batch.ragged(cu_seqlens_k, q_indptr=cu_seqlens_q)
    scoring = _paged.Scoring(softmax_scale, causal, window_size, logits_soft_cap, None, sink_ptr)
    return _mha.attend_fp8((q, k, v), (q_descale, k_descale, v_descale), batch, scoring)


def mha_batch_prefill_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_page_indices: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    logits_soft_cap: float = 0.0,
    causal: bool = False,
    window_size: tuple[int, ...] = (-1, -1),
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_attn_probs: bool = False,
    out: torch.Tensor | None = None,
    kv_last_page_lens: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seqlen_k: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    kv_block_descale: torch.Tensor | None = None,
    sink_ptr: torch.Tensor | None = None,
    sink_size: int = 0,
) -> _mha.Result:
    """`foveal.paged_attention` over a page list, or over `block_table` and `seqlen_k`.

    `k` and `v` are `[pages, page_size, Hk, D]`, or `[pages, Hk, D]` for pages of one token. The
    results are those of `flash_attn_varlen_func`.
    """
    if dropout_p:
        raise unsupported("dropout_p", dropout_p, "pass 0, or keys that are not paged")
    refuse("kv_block_descale", kv_block_descale, "pass k_descale and v_descale")
    check_axes("q", q, RAGGED)
    check_type("cu_seqlens_q", cu_seqlens_q, torch.Tensor, "pass one on the query's device")
    k, v = (x[:, None] if getattr(x, "ndim", None) == 3 else x for x in (k, v))
    if out is None:
        dtype = getattr(k, "dtype", None) if q.dtype in FP8_DTYPES else q.dtype
        out = q.new_empty(q.shape, dtype=dtype if dtype in HALF_DTYPES else torch.bfloat16)
    window = _mha.window_sides(window_size, sink_size)
    scoring = _paged.Scoring(softmax_scale, causal, window, logits_soft_cap, alibi_slopes, sink_ptr)
    descales = q_descale, k_descale, v_descale
    with in_callers_words(_mha.PAGED_NAMES):
        if block_table is None:
            refuse("seqlen_k", seqlen_k, "pass None, or a block_table too")
            pages = kv_indptr, kv_page_indices, kv_last_page_lens
            batch = Batch.indexed(*pages, q_indptr=cu_seqlens_q)
        else:
            lengths: Any = seqlen_k
            batch = Batch.paged(lengths, block_table, q_indptr=cu_seqlens_q)
        lse = _paged.attend(q, k, v, out, batch, scoring, max_seqlen_q, descales, None, return_lse)
    return _mha.results(out, lse, q.new_empty(0) if return_attn_probs else None)
