"""FlashAttention-2's calls for prefill and training. Gradients are always `deterministic`."""

from typing import Any, NamedTuple

import torch

from foveal.compat import _flash
from foveal.compat._arguments import as_hint, in_callers_words, unsupported
from foveal.compat._flash import DENSE, RAGGED, Call, Lengths, translate
from foveal.ops.attention import check_heads
from foveal.ops.batch import Indices
from foveal.ops.paged import PAGED_ATTENTION, PagedAttention, rounded_max_q_len
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor

_Result = torch.Tensor | tuple[torch.Tensor, torch.Tensor, torch.Tensor]
_PACKED_NAMES = {name: name[:-2] for name in Lengths._fields}  # without _q and _k


class Pages(NamedTuple):
    """Where the keys of a varlen call are, if it has a block table."""

    block_table: Any
    leftpad_k: Any = None  # each request's first key
    seqused_k: Any = None  # and its end, in place of the steps of cu_seqlens_k

    @property
    def names(self) -> dict[str, str]:
        lengths = "the steps of cu_seqlens_k" if self.seqused_k is None else "seqused_k"
        return _flash.NAMES | {"kv_lens": lengths, "first_keys": "leftpad_k"}


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`foveal.flash_attention` of `q` `[B, Sq, H, D]` over `k` and `v` `[B, Sk, Hk, D]`.

    Returns:
        `out`, or with `return_attn_probs` `(out, lse, S_dmask)`. The LSE is `[B, H, Sq]`, and
        +inf for a row that sees no key. See docs/compat/flash-attn.md.
    """
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(translate(q, k, v, None, *options), return_attn_probs)


def flash_attn_varlen_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: torch.Tensor | None = None,
) -> _Result:
    """`flash_attn_func` for requests that lie end to end, as `[T, H, D]`. The LSE is `[H, T]`.

    With a `block_table`, `k` and `v` are `[pages, page_size, Hk, D]`, and the call is
    `foveal.paged_attention`, which has no dropout and no gradient.
    """
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    call = translate(q, k, v, lengths, *options, is_paged=block_table is not None)
    return _attend(call, return_attn_probs, None if block_table is None else Pages(block_table))


def flash_attn_qkvpacked_func(
    qkv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func` of `qkv` `[B, S, 3, H, D]`."""
    q, k, v = unpacked("qkv", qkv, DENSE)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(translate(q, k, v, None, *options), return_attn_probs)


def flash_attn_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_func` over `kv` `[B, Sk, 2, Hk, D]`."""
    k, v = unpacked("kv", kv, DENSE)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(translate(q, k, v, None, *options), return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: torch.Tensor,
    cu_seqlens: torch.Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func` of `qkv` `[T, 3, H, D]`."""
    q, k, v = unpacked("qkv", qkv, RAGGED)
    lengths = Lengths(cu_seqlens, cu_seqlens, max_seqlen, max_seqlen)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    with in_callers_words(_PACKED_NAMES):
        return _attend(translate(q, k, v, lengths, *options), return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: torch.Tensor,
    kv: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Result:
    """`flash_attn_varlen_func` over `kv` `[keys, 2, Hk, D]`."""
    k, v = unpacked("kv", kv, RAGGED)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return _attend(translate(q, k, v, lengths, *options), return_attn_probs)


def unpacked(name: str, x: torch.Tensor, axes: tuple[str, ...]) -> tuple[torch.Tensor, ...]:
    """A view for each letter of the name."""
    if not isinstance(x, torch.Tensor) or x.ndim != len(axes) + 1 or x.shape[-3] != len(name):
        remedy = f"pass torch.stack([{', '.join(name)}], -3)"
        checks.check_type(name, x, torch.Tensor, remedy)
        checks.check_shape(name, x, [*axes[:-2], len(name), *axes[-2:]], remedy=remedy)
    return x.unbind(-3)


def _get_block_size_n(device: Any, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """The KV tile of S_dmask's running max, by which FlashAttention's tests normalise it.

    These are FlashAttention's tiles under dropout, which depend on the head dim alone.
    """
    return 128 if head_dim <= 32 else 32 if 96 < head_dim <= 128 else 64


def _attend(call: Call, return_attn_probs: bool, pages: Pages | None = None) -> _Result:
    out, lse = forward(call, return_attn_probs, pages)
    return (out, lse, s_dmask_of(call)) if return_attn_probs else out


def forward(call: Call, return_lse: bool, pages: Pages | None = None) -> tuple[torch.Tensor, Any]:
    """`(out, lse or None)`. Callers view the LSE and send it to other ranks: it is contiguous."""
    if pages is None:
        out, lse = _flash.run(call, return_lse, "inf")
    else:
        with in_callers_words(pages.names):
            out, lse = _attend_pages(call, return_lse, pages)
    return out, lse.mT.contiguous() if return_lse else None


def s_dmask_of(call: Call) -> torch.Tensor:
    if call.seed is None:
        return call.q.new_empty(0)
    kv_tile = _get_block_size_n(call.q.device, call.q.shape[-1], True, False)
    return _flash.signed_weights(call, call.q.dtype, kv_tile)


def _attend_pages(call: Call, return_lse: bool, pages: Pages) -> tuple[torch.Tensor, Any]:
    assert call.lengths is not None
    q, (q_indptr, kv_indptr, most, _), (scale, softcap, rate) = call.q, call.lengths, call.scalars
    if rate:
        raise unsupported("dropout_p", rate, "pass 0 beside a block_table, or keys without pages")
    if kv_indptr.dtype != torch.int32 or kv_indptr.shape != q_indptr.shape or not len(kv_indptr):
        Indices(q_indptr, kv_indptr).check(len(q), 1, q.device)
    out = new_tensor(q, q.shape, q.dtype, check_heads)
    lse = q.new_empty(q.shape[:2], dtype=torch.float32) if return_lse else None
    kv_lens = kv_indptr.diff() if pages.seqused_k is None else pages.seqused_k
    batch = Indices(q_indptr, kv_lens=kv_lens, table=pages.block_table)
    paged = PagedAttention(
        q, call.k, call.v, out, batch, scale, lse=lse, causal=False, left=call.window[0],
        right=call.window[1], max_q_len=rounded_max_q_len(as_hint(most)), softcap=softcap,
        alibi_slopes=call.alibi_slopes, first_keys=pages.leftpad_k, empty_lse="inf",
    )  # fmt: skip
    out, lse = PAGED_ATTENTION(paged, is_new=True)
    return call.unpadded(out), lse
