"""`flash_attn.flash_attn_interface`."""

from typing import Any

import torch

from foveal.compat._arguments import (
    as_bool,
    as_number,
    check_axes,
    flash_scalars,
    in_callers_words,
    is_int,
    is_surely,
    native_window,
    repeated,
    with_unit_stride,
)
from foveal.compat._flash import readable
from foveal.compat.flash_attn._kvcache import (
    APPEND_AND_ATTEND,
    ATTEND_ONLY,
    KvCacheCall,
    check_ranks,
)
from foveal.compat.flash_attn._passes import (
    _flash_attn_backward,
    _flash_attn_forward,
    _flash_attn_varlen_backward,
    _flash_attn_varlen_forward,
    check_num_splits,
)
from foveal.compat.flash_attn._prefill import _get_block_size_n as _get_block_size_n
from foveal.compat.flash_attn._prefill import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
)
from foveal.formats import HALF_DTYPES, HEAD_STEP
from foveal.ops.append import check_tables
from foveal.ops.attention import check_heads
from foveal.ops.batch import MAX_KEYS, room_of
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.autograd import share_cut_off

__all__ = [
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
]

# In FlashAttention these are the passes as registered ops, which callers use under torch.compile.
_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward


def flash_attn_with_kvcache(
    q: torch.Tensor,
    k_cache: torch.Tensor,
    v_cache: torch.Tensor,
    k: torch.Tensor | None = None,
    v: torch.Tensor | None = None,
    rotary_cos: torch.Tensor | None = None,
    rotary_sin: torch.Tensor | None = None,
    cache_seqlens: int | torch.Tensor | None = None,
    cache_batch_idx: torch.Tensor | None = None,
    cache_leftpad: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: torch.Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """`foveal.append_kv` of any `k` and `v` `[B, Sn, Hk, D]`, then `foveal.paged_attention`.

    `q` is `[B, Sq, H, D]`. The caches are `[rows, Smax, Hk, D]`, or `[pages, page_size, Hk, D]`
    with a `block_table`. `cache_seqlens` counts the keys before the append, and is not advanced.
    `num_splits` is a hint, and changes nothing. See docs/compat/flash-attn.md.

    Returns:
        `out` like q, or with `return_softmax_lse` also the LSE `[B, H, Sq]`. A row that sees no
        key is zeros, and its LSE is +inf.
    """
    if not (isinstance(q, torch.Tensor) and q.ndim == 4):
        check_ranks(q, k_cache, block_table)
    if not type(causal) is type(rotary_interleaved) is bool:
        causal = as_bool("causal", causal)
        rotary_interleaved = as_bool("rotary_interleaved", rotary_interleaved)
    if type(num_splits) is not int or num_splits:
        check_num_splits(num_splits)
    (softmax_scale, cap), shape = flash_scalars(q, softmax_scale, softcap), q.shape
    left, right = native_window(window_size, causal)
    if not isinstance(cache_seqlens, torch.Tensor):
        check_ranks(q, k_cache, block_table)
        cache_seqlens = _lengths(cache_seqlens, q, k_cache, k, block_table)
    size, caches = shape[3], (k_cache, v_cache)
    if size % HEAD_STEP:
        q, k_cache, v_cache, k, v = _padded(q, k_cache, v_cache, k, v, rotary_cos, rotary_sin)
        shape = q.shape
        for cache, padded in zip(caches, (k_cache, v_cache), strict=True):
            share_cut_off(padded, cache)
    if not q.is_contiguous():
        q = with_unit_stride(q)
        if rotary_cos is None:  # attention reads it, and needs one axis of tokens
            q = q.flatten(0, 1).unflatten(0, shape[:2])
    op = ATTEND_ONLY
    if k is not None:
        op, k, v = APPEND_AND_ATTEND, with_unit_stride(k), with_unit_stride(v)
    out = new_tensor(q, shape, q.dtype, check_heads)
    rotated_q = None if rotary_cos is None else q.new_empty(shape)
    lse = q.new_empty(shape[:3], dtype=torch.float32) if return_softmax_lse else None
    call = KvCacheCall(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        cache_leftpad, block_table, alibi_slopes, rotated_q, out, lse, softmax_scale, cap, causal,
        left, right, rotary_interleaved,
    )  # fmt: skip
    _, out, lse = op(call, None, True)
    if size % HEAD_STEP:
        out = out[..., :size].contiguous()
        for cache, padded in zip(caches, (k_cache, v_cache), strict=True) if k is not None else ():
            cache.copy_(padded[..., :size])
            share_cut_off(cache, padded)
    return out if lse is None else (out, lse.transpose(1, 2).contiguous())


def _padded(
    q: torch.Tensor, k_cache: Any, v_cache: Any, k: Any, v: Any, cos: Any, sin: Any
) -> list[Any]:
    """Copies of q, the caches, k and v whose heads the kernels can read.

    The checks are those that the copies would keep the op from making.
    """
    checks.check_tensor("q", q, HALF_DTYPES)
    size, named = q.shape[3], {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": k, "v": v}
    for name, x in named.items():
        if x is not None:
            check_axes(name, x, ("requests or pages", "tokens", "heads", "size"))
            checks.check_shape(name, x, [*x.shape[:3], size], remedy="pass heads of q's size")
            if k is not None and name.endswith("cache"):
                checks.check_output(name, x, [q.dtype], q.device)
    if cos is not None:
        with in_callers_words({"cos": "rotary_cos", "sin": "rotary_sin"}):
            check_tables(cos, sin, q.device, size)
    return [None if x is None else readable(name, x) for name, x in named.items()]


def _lengths(
    length: Any, q: torch.Tensor, k_cache: torch.Tensor, k: Any, block_table: torch.Tensor | None
) -> torch.Tensor:
    """A `cache_seqlens` that the host knows, as a tensor."""
    room = room_of(k_cache, block_table)
    name = "k_cache" if block_table is None else "block_table"
    if is_surely(room > MAX_KEYS):
        raise ValueError(f"{name} has room for {room} keys a request; pass at most {MAX_KEYS}")
    if length is None and k is None:
        return repeated(room, q.shape[0], q)
    if not is_int(length) and not is_int(length := as_number(length)):
        raise TypeError(
            f"cache_seqlens is {length!r}; pass the number of keys in the cache before any k and v"
            " are appended, as a Python int or an int32 tensor"
        )
    new = k.shape[1] if getattr(k, "ndim", 0) == 4 else 0  # the op refuses any other k
    if is_surely(length < 0) or is_surely(length > room - new):
        raise ValueError(
            f"cache_seqlens is {length} and {new} keys are new, but {name} has room for {room} a"
            f" request; pass a length from 0 up that fits, or a larger {name}"
        )
    return repeated(length, q.shape[0], q)
