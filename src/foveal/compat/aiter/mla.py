"""`aiter.mla`."""

from typing import cast

import torch

from foveal._runtime.checks import check_shape, check_tensor
from foveal.cache.batch import Batch
from foveal.cache.formats import FP8_DTYPES, HALF_DTYPES, Quantized
from foveal.compat._arguments import as_bool, check_axes
from foveal.compat._errors import ONE_RANK, in_callers_words, unsupported
from foveal.mla import mla_decode

__all__ = ["mla_decode_fwd", "mla_prefill_fwd"]

_NAMES = {
    "q.data": "q",
    "q.scale": "q_scale",
    "kv": "kv_buffer",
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

    `max_seqlen_q`, split counts, plan buffers and `intra_batch_mode` are hints, and are not read.
    As in AITER, a scale applies to an FP8 tensor only, and pages of one token have no
    `kv_last_page_lens`. `page_size` must repeat that of `kv_buffer`, unless it is left at 1.
    """
    if logit_cap is None or logit_cap > 0:
        raise unsupported("logit_cap", logit_cap, "pass 0")
    if return_logits:
        raise unsupported("return_logits", return_logits, "use o, and return_lse for its LSE")
    if cp_world_size != 1 or cp_rank != 0:
        raise unsupported("(cp_world_size, cp_rank)", (cp_world_size, cp_rank), ONE_RANK)
    if g_kv_indptr is not None:
        raise unsupported("g_kv_indptr", g_kv_indptr, "pass None, as one rank has all the keys")
    if causal is not True:
        causal = as_bool("causal", causal)
    query = _scaled("q", q, "q_scale", q_scale)
    kv = _cache(kv_buffer, page_size, nhead_kv, kv_scale)
    if o is None:
        raise TypeError("o is None; pass the [tokens, heads, value width] tensor to write")
    _, size, _, width = kv_buffer.shape
    scale = (width or 1) ** -0.5 if sm_scale is None else sm_scale
    last_page_lens = kv_last_page_lens if size > 1 else None
    batch = Batch.indexed(kv_indptr, kv_indices, last_page_lens, q_indptr=qo_indptr)
    try:
        if return_lse:
            return mla_decode(
                query, kv, batch, softmax_scale=scale, causal=causal, out=o, return_lse=True
            )
        return mla_decode(query, kv, batch, softmax_scale=scale, causal=causal, out=o), None
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, _NAMES) from None


def mla_prefill_fwd(
    q: torch.Tensor,
    kv_buffer: torch.Tensor,
    o: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    max_seqlen_q: int,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    num_kv_splits: int | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """A causal `mla_decode_fwd` in 16 bits. Returns `o`, and the LSE as `[tokens, 1, heads, 1]`."""
    for name, x in (("q", q), ("kv_buffer", kv_buffer)):
        if getattr(x, "dtype", None) in FP8_DTYPES:
            raise TypeError(
                f"{name} has dtype {x.dtype}, but this call takes no scale; pass bfloat16 or"
                " float16, or call mla_decode_fwd, which serves any number of tokens"
            )
        check_tensor(name, x, HALF_DTYPES)
    check_axes("kv_buffer", kv_buffer, ("pages", "page_size", "kv_heads", "width"))
    _, lse = mla_decode_fwd(
        q, kv_buffer, o, qo_indptr, kv_indptr, kv_indices, kv_last_page_lens, max_seqlen_q,
        nhead_kv=kv_buffer.shape[2],
        sm_scale=sm_scale, logit_cap=logit_cap, return_lse=True,
    )  # fmt: skip
    return o, cast(torch.Tensor, lse)[:, None, :, None]


def _scaled(
    name: str, x: torch.Tensor, scale_name: str, scale: torch.Tensor | None
) -> torch.Tensor | Quantized:
    dtype = getattr(x, "dtype", None)
    if dtype in HALF_DTYPES:
        return x
    if dtype not in FP8_DTYPES:
        check_tensor(name, x, (*HALF_DTYPES, *FP8_DTYPES) if dtype != torch.uint8 else FP8_DTYPES)
    if scale is None:
        raise TypeError(
            f"{scale_name} is None, but {name} has dtype {dtype}; pass its float32 scale"
        )
    return Quantized(x, scale)


def _cache(
    kv_buffer: torch.Tensor, page_size: int, nhead_kv: int, kv_scale: torch.Tensor | None
) -> torch.Tensor | Quantized:
    kv = _scaled("kv_buffer", kv_buffer, "kv_scale", kv_scale)
    shape = kv_buffer.shape
    if len(shape) != 4 or page_size not in (1, shape[1]) or nhead_kv != shape[2]:
        check_shape(
            "kv_buffer",
            kv_buffer,
            ["pages", "page_size" if page_size == 1 else page_size, nhead_kv, "width"],
            remedy=f"view it that way, as page_size is {page_size} and nhead_kv is {nhead_kv}",
        )
    return kv
