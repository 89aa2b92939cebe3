"""FlashAttention-2's forward and backward passes as separate calls, which ring attention joins.

Callers build their arguments with `inspect.getfullargspec`. So these are plain functions without
decorators, and have FlashAttention's parameters and defaults.
"""

from typing import Any

import torch

from foveal.compat import _flash
from foveal.compat._arguments import as_number, in_callers_words, is_int, is_surely
from foveal.compat._flash import Call, Lengths, readable, translate
from foveal.compat.flash_attn._prefill import Pages, forward, s_dmask_of
from foveal.ops.flash import FLASH_ATTENTION, dropout_rate, gradients
from foveal.runtime import checks
from foveal.runtime.writes import check_apart

_Forward = tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]
_GAP_NAMES = {"cu_seqlens_k": "cu_seqlens_k with the bounds of leftpad_k and seqused_k"}
_MOST_SPLITS = 128  # FlashAttention's limit


def _flash_attn_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    return_softmax: bool,
) -> _Forward:
    """`flash_attn_func`, which returns `(out, lse, S_dmask, rng_state)`."""
    window = window_size_left, window_size_right
    options = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes
    return _forward(translate(q, k, v, None, *options), return_softmax)


def _flash_attn_varlen_forward(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: torch.Tensor | None = None,
    return_softmax: bool = False,
    block_table: torch.Tensor | None = None,
    leftpad_k: torch.Tensor | None = None,
    seqused_k: torch.Tensor | None = None,
    zero_tensors: bool = False,
    num_splits: int = 0,
) -> _Forward:
    """`flash_attn_varlen_func`, which returns `(out, lse, S_dmask, rng_state)`.

    A request has its keys from `leftpad_k` up to `seqused_k`, which are int32 `[B]`. Tokens of no
    request are zeros whatever `zero_tensors` is, and `num_splits` is a hint that changes nothing.
    """
    check_num_splits(num_splits)
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    options = dropout_p, softmax_scale, causal, window, softcap, alibi_slopes
    call = translate(q, k, v, lengths, *options, is_paged=block_table is not None)
    for name, x in ("leftpad_k", leftpad_k), ("seqused_k", seqused_k):
        if x is not None:
            checks.check_tensor(name, x, [torch.int32], q.device)
            checks.check_shape(name, x, [len(cu_seqlens_k) - 1], remedy="give one for each request")
    if block_table is not None:
        return _forward(call, return_softmax, Pages(block_table, leftpad_k, seqused_k))
    if leftpad_k is None and seqused_k is None:
        return _forward(call, return_softmax)
    call = _with_gaps(call, leftpad_k, seqused_k)
    with in_callers_words(_GAP_NAMES):
        out, lse, s_dmask, rng_state = _forward(call, return_softmax)
    return out, lse, s_dmask[1::2], rng_state


def _flash_attn_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
) -> torch.Tensor:
    """Write the gradients to those of `dq`, `dk` and `dv` that are given.

    `out` and `softmax_lse` may be those of attention over more keys than `k`. `dq` is then the part
    of the gradient that comes through these keys.

    Returns:
        The row sums of `dout * out`, in float32 and shaped like the LSE.
    """
    window = window_size_left, window_size_right
    call = translate(q, k, v, None, 0.0, softmax_scale, causal, window, softcap, alibi_slopes)
    targets = {"q": (q, dq), "k": (k, dk), "v": (v, dv)}
    return _backward(_with_dropout(call, dropout_p, rng_state), dout, out, softmax_lse, targets)


def _flash_attn_varlen_backward(
    dout: torch.Tensor,
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    out: torch.Tensor,
    softmax_lse: torch.Tensor,
    dq: torch.Tensor | None,
    dk: torch.Tensor | None,
    dv: torch.Tensor | None,
    cu_seqlens_q: torch.Tensor,
    cu_seqlens_k: torch.Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float,
    causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    deterministic: bool,
    rng_state: torch.Tensor | None = None,
    zero_tensors: bool = False,
) -> torch.Tensor:
    """`_flash_attn_backward` for requests that lie end to end. Rows of no request get zeros."""
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k)
    window = window_size_left, window_size_right
    call = translate(q, k, v, lengths, 0.0, softmax_scale, causal, window, softcap, alibi_slopes)
    targets = {"q": (q, dq), "k": (k, dk), "v": (v, dv)}
    return _backward(_with_dropout(call, dropout_p, rng_state), dout, out, softmax_lse, targets)


def check_num_splits(num_splits: Any) -> None:
    """To FlashAttention, any number below 1 is automatic."""
    if not is_int(num_splits := as_number(num_splits)):
        raise TypeError(f"num_splits is {num_splits!r}; pass a Python int, or 0 for automatic")
    if is_surely(num_splits > _MOST_SPLITS):
        raise ValueError(f"num_splits is {num_splits}; pass 0 for automatic, up to {_MOST_SPLITS}")


def _forward(call: Call, return_softmax: bool, pages: Pages | None = None) -> _Forward:
    out, lse = forward(call, True, pages)
    s_dmask = s_dmask_of(call) if return_softmax else out.new_empty(0)
    if call.seed is None:
        return out, lse, s_dmask, out.new_empty(2, dtype=torch.int64)
    return out, lse, s_dmask, torch.nn.functional.pad(call.seed, (0, 1))  # a seed and an offset


def _with_gaps(call: Call, leftpad_k: Any, seqused_k: Any) -> Call:
    """Before each request comes another, which has no tokens and takes the keys that are unused."""
    assert call.lengths is not None
    q_indptr, kv_indptr = call.indptrs
    checks.check_tensor("cu_seqlens_k", kv_indptr, [torch.int32], call.q.device)
    checks.check_shape("cu_seqlens_q", q_indptr, kv_indptr.shape, remedy="give both B + 1 offsets")
    starts, room = kv_indptr[:-1], kv_indptr.diff()
    stop = room if seqused_k is None else seqused_k
    first = torch.zeros_like(room) if leftpad_k is None else leftpad_k.minimum(stop)
    # The op reports an end of -1, where a longer request would read its neighbour's keys.
    ends = (starts + stop).masked_fill((first < 0) | (stop < 0) | (stop > room), -1)
    bounds = torch.stack([starts + first.clamp(torch.zeros_like(room), room), ends], 1)
    lengths = call.lengths._replace(
        cu_seqlens_q=q_indptr.repeat_interleave(2)[:-1],
        cu_seqlens_k=torch.cat([kv_indptr[:1], bounds.flatten()]),
    )
    slopes = call.alibi_slopes
    if isinstance(slopes, torch.Tensor) and slopes.ndim == 2:
        shape = [len(room), call.q.shape[1]]
        checks.check_shape("alibi_slopes", slopes, shape, remedy="pass one for each query head")
        slopes = slopes.repeat_interleave(2, 0)
    return call._replace(lengths=lengths, alibi_slopes=slopes)


def _with_dropout(call: Call, dropout_p: float, rng_state: Any) -> Call:
    """The backward pass drops the weights that the forward pass did, and draws no seed."""
    if not (rate := dropout_rate("dropout_p", as_number(dropout_p))):
        return call
    remedy = "with dropout, pass the one that the forward pass returned"
    checks.check_type("rng_state", rng_state, torch.Tensor, remedy)
    checks.check_tensor("rng_state", rng_state, [torch.int64], call.q.device, remedy)
    checks.check_shape("rng_state", rng_state, [2], remedy=remedy)
    return call._replace(scalars=(*call.scalars[:2], rate), seed=rng_state[:1])


def _backward(
    call: Call,
    dout: torch.Tensor,
    out: torch.Tensor,
    lse: torch.Tensor,
    targets: dict[str, tuple[torch.Tensor, torch.Tensor | None]],
) -> torch.Tensor:
    """`targets` has each input as the caller gave it, and the tensor for its gradient."""
    q, (*requests, tokens, heads, _) = call.q, call.q.shape
    for name, x, dtype, shape in (
        ("dout", dout, q.dtype, [*requests, tokens, heads, call.size]),
        ("out", out, q.dtype, [*requests, tokens, heads, call.size]),
        ("softmax_lse", lse, torch.float32, [*requests, heads, tokens]),
    ):
        checks.check_tensor(name, x, [dtype], q.device)
        checks.check_shape(name, x, shape, remedy="shape it like the forward pass's result")
    for name, (x, target) in targets.items():
        if target is not None:
            checks.check_output(f"d{name}", target, [q.dtype], q.device)
            checks.check_shape(f"d{name}", target, x.shape, remedy=f"allocate it like {name}")
    check_apart({f"d{name}": target for name, (_, target) in targets.items()}, {})
    saved = call.record(readable("out", out), lse.mT, "inf")
    with in_callers_words(_flash.NAMES | {"lse": "softmax_lse"}):
        FLASH_ATTENTION.check(saved)  # the backward op trusts that a forward op has seen them
        found = gradients(saved, readable("dout", dout), grad_lse=None, backend=None)
    row_sums = (dout * out.float()).sum(-1).mT.contiguous()  # dq may be dout itself
    for name, (x, target) in targets.items():
        if target is not None:
            target.copy_(found[name][..., : x.shape[-1]])
    return row_sums
