"""`aiter.mla`."""

import torch

from foveal._runtime.checks import check_shape, check_tensor
from foveal.cache.batch import Batch
from foveal.cache.formats import FP8_DTYPES, Quantized
from foveal.compat.aiter._options import (
    ONE_KV_HEAD,
    ONE_RANK,
    ONE_TOKEN,
    in_callers_words,
    unsupported,
)
from foveal.mla import mla_decode
from foveal.mla.operands import WIDTH

__all__ = ["mla_decode_fwd"]

_NAMES = {
    "q.data": "q",
    "q.scale": "q_scale",
    "kv.data": "kv_buffer",
    "kv.scale": "kv_scale",
    "out": "o",
    "q_indptr": "qo_indptr",
    "last_page_lens": "kv_last_page_lens",
    "softmax_scale": "sm_scale",
}


def mla_decode_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    max_seqlen_q: int,
    page_size: int = 1,
    nhead_kv: int = 1,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
    num_kv_splits_indptr: torch.Tensor | None = None,
    work_meta_data: torch.Tensor | None = None,
    work_indptr: torch.Tensor | None = None,
    work_info_set: torch.Tensor | None = None,
    reduce_indptr: torch.Tensor | None = None,
    reduce_final_map: torch.Tensor | None = None,
    reduce_partial_map: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    intra_batch_mode: bool = False,
    return_logits: bool = False,
    return_lse: bool = False,
    g_kv_indptr: torch.Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    causal: bool = True,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """`foveal.mla_decode` over a page list, written into `o`. Returns `(o, lse or None)`.

    Split counts, plan buffers and `intra_batch_mode` are hints, and are not read. As in AITER,
    `q_scale` applies to an FP8 query only, and pages of one token have no `kv_last_page_lens`.
    One query token sees all its keys, causal or not. The page size is that of `kv_buffer`, which
    `page_size` must repeat unless it is left at 1.
    """
    if max_seqlen_q not in (0, 1):
        raise unsupported("max_seqlen_q", max_seqlen_q, ONE_TOKEN)
    if nhead_kv != 1:
        raise unsupported("nhead_kv", nhead_kv, ONE_KV_HEAD)
    if logit_cap is None or logit_cap > 0:
        raise unsupported("logit_cap", logit_cap, "pass 0")
    if return_logits:
        raise unsupported("return_logits", return_logits, "use o, and return_lse for its LSE")
    if cp_world_size != 1 or cp_rank != 0:
        raise unsupported("(cp_world_size, cp_rank)", (cp_world_size, cp_rank), ONE_RANK)
    shape: tuple[int, ...] = getattr(kv_buffer, "shape", ())
    if len(shape) != 4 or page_size not in (1, shape[1]) or kv_scale is None:
        raise _cache_error(kv_buffer, page_size)
    if o is None:
        raise TypeError("o is None; pass the [tokens, heads, 512] tensor to write")

    query: torch.Tensor | Quantized = q
    if getattr(q, "dtype", None) in FP8_DTYPES:
        if q_scale is None:
            raise TypeError(f"q_scale is None, but q has dtype {q.dtype}; pass its float32 scale")
        query = Quantized(q, q_scale)
    kv, scale = Quantized(kv_buffer, kv_scale), WIDTH**-0.5 if sm_scale is None else sm_scale
    last_page_lens = kv_last_page_lens if shape[1] > 1 else None
    batch = Batch.indexed(kv_indptr, kv_indices, last_page_lens, q_indptr=qo_indptr)
    try:
        if return_lse:
            return mla_decode(query, kv, batch, softmax_scale=scale, out=o, return_lse=True)
        return mla_decode(query, kv, batch, softmax_scale=scale, out=o), None
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES) from None


def _cache_error(kv_buffer: torch.Tensor, page_size: int) -> Exception:
    check_tensor("kv_buffer", kv_buffer, FP8_DTYPES)
    shape: list[int | str] = ["pages", "page_size" if page_size == 1 else page_size, 1, WIDTH]
    check_shape(
        "kv_buffer", kv_buffer, shape, remedy=f"view it that way, as page_size is {page_size}"
    )
    return TypeError("kv_scale is None; pass the cache's float32 scale")
