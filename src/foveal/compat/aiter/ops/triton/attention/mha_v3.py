"""The FP8 calls of `aiter.ops.triton.attention.mha_v3`."""

from typing import Any, NamedTuple

import torch

from foveal.compat import _flash
from foveal.compat._arguments import in_callers_words, refuse, unsupported
from foveal.compat._flash import Call, Lengths, translate
from foveal.compat.aiter import dtypes
from foveal.compat.aiter._codes import encode, scale_for
from foveal.formats import check_head_size
from foveal.formats.base import finite_size
from foveal.ops.attention import check_kv_heads, check_query_sizes
from foveal.ops.batch import Indices
from foveal.ops.flash import MAX_REQUESTS
from foveal.runtime.checks import check_tensor

__all__ = ["flash_attn_fp8_func", "flash_attn_varlen_fp8_func"]


class _Codes(NamedTuple):
    """A tensor in FP8."""

    groups: torch.Tensor  # [..., kv_heads, heads of a KV head, size]
    scale: torch.Tensor  # [requests, kv_heads]
    divisor: torch.Tensor  # the scales, so that they broadcast to the groups


def flash_attn_fp8_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> torch.Tensor:
    """`foveal.flash_attention` of `[B, S, H, D]` tensors that are first quantised to FP8.

    Each has one scale for each request and KV head. The result is float32. Gradients are those of
    attention over the quantised values.
    """
    refuse("qv", qv, "pass None; for absorbed MLA, call foveal.mla_decode")
    if num_splits != 1:
        raise unsupported("num_splits", num_splits, "pass 1, as a request's keys are never split")
    refuse("pack_gqa", pack_gqa, "pass None, as Foveal chooses its own tiles")
    call = translate(q, k, v, None, 0.0, softmax_scale, causal, window_size, softcap, None)
    return _attend(call, attention_chunk, sm_margin)


def flash_attn_varlen_fp8_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    sm_margin: int = 0,
) -> torch.Tensor:
    """`flash_attn_fp8_func` for requests that lie end to end, as `[T, H, D]`."""
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    call = translate(q, k, v, lengths, 0.0, softmax_scale, causal, window_size, softcap, None)
    return _attend(call, attention_chunk, sm_margin)


def _attend(call: Call, attention_chunk: int, sm_margin: int) -> torch.Tensor:
    if attention_chunk not in (0, 1):  # to AITER, both are none
        raise unsupported("attention_chunk", attention_chunk, "pass 0, and each chunk as a request")
    if sm_margin != 0:
        raise unsupported("sm_margin", sm_margin, "pass 0, as kernels use the whole device")
    with in_callers_words(_flash.NAMES):
        _check(call)
    (q_indptr, kv_indptr), inputs = call.indptrs, (call.q, call.k, call.v)
    parts = [
        _quantized(call.q, call.k.shape[-2], q_indptr),
        _quantized(call.k, call.k.shape[-2], kv_indptr),
        _quantized(call.v, call.v.shape[-2], kv_indptr),
    ]
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        q, k, v = map(_straight_through, inputs, parts)
        return _flash.run(call._replace(q=q, k=k, v=v), False, "-inf")[0].float()
    q, k, v = (part.groups.flatten(-3, -2) for part in parts)
    out = q.new_empty(q.shape[:-1] + v.shape[-1:], dtype=torch.float32)
    call = call._replace(q=q, k=k, v=v, scales=(parts[0].scale, parts[1].scale, parts[2].scale))
    return _flash.run(call, False, "-inf", out)[0]


def _check(call: Call) -> None:
    """What quantisation relies on, or would hide from the op."""
    q = call.q
    check_query_sizes(q)
    check_head_size("q", q.shape[-1])
    for name, x in ("k", call.k), ("v", call.v):
        check_tensor(name, x, [q.dtype], q.device, "give q, k and v one dtype")
        check_head_size(name, x.shape[-1])
        check_kv_heads(name, x.shape[-2], q.shape[-2])
    if call.lengths is not None:
        Indices(*call.indptrs).check(len(q), 1, q.device, MAX_REQUESTS)


def _quantized(x: torch.Tensor, kv_heads: int, indptr: Any) -> _Codes:
    groups = x.detach().unflatten(-2, (kv_heads, x.shape[-2] // kv_heads))
    amax = finite_size(groups).amax((-2, -1)).float()  # of each token
    if indptr is None:
        largest = amax.amax(1) if x.shape[1] else amax.new_zeros(len(x), kv_heads)
        scale = scale_for(largest, dtypes.fp8)
        divisor = scale[:, None, :, None, None]
    else:  # tokens before the first request and after the last may be wild, so they get own scales
        token = torch.arange(len(x), dtype=torch.int32, device=x.device)
        owner = torch.searchsorted(indptr.contiguous(), token, right=True)
        largest = amax.new_zeros(len(indptr) + 1, kv_heads)
        largest.scatter_reduce_(0, owner[:, None].expand_as(amax), amax, "amax")
        scale = scale_for(largest, dtypes.fp8)
        scale, divisor = scale[1:-1], scale[owner][..., None, None]
    return _Codes(encode(groups / divisor, dtypes.fp8), scale, divisor)


def _straight_through(x: torch.Tensor, codes: _Codes) -> torch.Tensor:
    """The values of `codes` in the dtype of `x`, to which their gradient goes unchanged."""
    values = (codes.groups.float() * codes.divisor).flatten(-3, -2).to(x.dtype)
    return values + (x - x.detach()).nan_to_num()
