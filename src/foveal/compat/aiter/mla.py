"""`aiter.mla`."""

from typing import cast

import torch

from foveal.compat._alarms import Alarm
from foveal.compat._arguments import as_bool, check_axes, in_callers_words, unsupported
from foveal.compat.aiter._caches import MLA_NAMES, scaled
from foveal.formats import FP8_DTYPES, HALF_DTYPES, RECORD, RECORD_BYTES, Quantized
from foveal.ops.batch import Batch
from foveal.ops.mla import mla_decode
from foveal.runtime.checks import check_count, check_shape, check_tensor

__all__ = ["get_meta_param", "mla_decode_fwd", "mla_prefill_fwd"]

_NAMES = MLA_NAMES | {
    "out": "o",
    "q_indptr": "qo_indptr",
    "last_page_lens": "kv_last_page_lens",
    "softmax_scale": "sm_scale",
    "tree_mask": "the mask made for max_seqlen_q",
}
_MAX_COUNT = 2**31 - 1
_BAD_LENGTHS = Alarm(
    "compat.aiter.mla.mla_decode_fwd", "g_kv_indptr", "it falls at request {}; pass rising offsets"
)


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

    Split counts, plan buffers and `intra_batch_mode` are hints, and are not read. So is
    `max_seqlen_q`, except under context parallelism.
    As in AITER, a scale applies to an FP8 tensor only, and pages of one token have no
    `kv_last_page_lens`. `page_size` must repeat that of `kv_buffer`, unless it is left at 1.
    """
    if logit_cap is None or logit_cap > 0:
        raise unsupported("logit_cap", logit_cap, "pass 0")
    if causal is not True:
        causal = as_bool("causal", causal)
    query = scaled("q", q, "q_scale", q_scale)
    kv = _cache(kv_buffer, page_size, nhead_kv, kv_scale)
    if o is None:
        raise TypeError("o is None; pass the [tokens, heads, value width] tensor to write")
    is_paged = kv_buffer.dtype != torch.uint8 and kv_buffer.shape[1] > 1
    scale = ((q.shape[-1] if q.ndim else 0) or 1) ** -0.5 if sm_scale is None else sm_scale
    last_page_lens = kv_last_page_lens if is_paged else None
    batch = Batch.indexed(kv_indptr, kv_indices, last_page_lens, q_indptr=qo_indptr)
    mask = lse = whole = None
    if cp_world_size != 1 or cp_rank != 0:
        check_count("cp_world_size", cp_world_size, 1, _MAX_COUNT)
        check_count("cp_rank", cp_rank, 0, cp_world_size - 1)
        check_count("max_seqlen_q", max_seqlen_q, 0, _MAX_COUNT)
        if causal and (max_seqlen_q > 1 or q.shape[:1].numel() >= kv_indptr.numel()):
            if is_paged:
                raise unsupported("cp_world_size", cp_world_size, "pass pages of one token")
            whole, most = cast(torch.Tensor, g_kv_indptr), min(max_seqlen_q, q.shape[:1].numel())
            mask = _shard_mask(qo_indptr, kv_indptr, whole, most, cp_world_size, cp_rank)
        elif causal:  # a request's only token sees all of this rank's keys, and two are a fault
            mask = q.new_ones(kv_indptr.numel() - 1, 1, 1, dtype=torch.bool)
    with in_callers_words(_NAMES):
        if return_lse:
            _, lse = mla_decode(
                query, kv, batch, softmax_scale=scale, causal=causal, tree_mask=mask, out=o,
                return_lse=True,
            )  # fmt: skip
        else:
            mla_decode(query, kv, batch, softmax_scale=scale, causal=causal, tree_mask=mask, out=o)
    if whole is not None and whole.shape[0] > 1:
        token = torch.arange(o.shape[0], device=o.device)
        request = torch.searchsorted(qo_indptr[1:-1].contiguous(), token, right=True)
        o.masked_fill_(_BAD_LENGTHS(whole.diff() < 0)[request, None, None], torch.nan)
    return o.float()[:, None] if return_logits else o, lse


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


def get_meta_param(
    num_kv_splits: int | None,
    bs: int,
    total_kv: int,
    nhead: int,
    max_seqlen_q: int,
    dtype: torch.dtype,
    tg_factor: int = 1,
    ignore_total_kv: int = 0,
) -> tuple[int, torch.Tensor]:
    """The splits of each request, which are one unless they are given, and their indptr."""
    splits = 1 if num_kv_splits is None else num_kv_splits
    check_count("num_kv_splits", splits, 1, _MAX_COUNT)
    check_count("bs", bs, 0, _MAX_COUNT // splits)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return splits, torch.arange(0, (bs + 1) * splits, splits, dtype=torch.int32, device=device)


def _shard_mask(
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    g_kv_indptr: torch.Tensor,
    most: int,
    ranks: int,
    rank: int,
) -> torch.Tensor:
    """The causal rule as a tree mask, for a rank whose key j is at position `j * ranks + rank`.

    Of a request with n tokens, only a rank's last n keys can lie after a token.
    """
    indptrs = {"kv_indptr": kv_indptr, "qo_indptr": qo_indptr, "g_kv_indptr": g_kv_indptr}
    for name, indptr in indptrs.items():
        check_tensor(name, indptr, [torch.int32], kv_indptr.device)
        check_shape(name, indptr, [kv_indptr.numel()], remedy="pass requests + 1 offsets")
    local, tokens, keys = (indptr.diff()[:, None] for indptr in indptrs.values())
    back = torch.arange(most, device=tokens.device) - tokens
    return ((local + back) * ranks + rank)[:, None] <= (keys + back)[:, :, None]


def _cache(
    kv_buffer: torch.Tensor, page_size: int, nhead_kv: int, kv_scale: torch.Tensor | None
) -> torch.Tensor | Quantized:
    if getattr(kv_buffer, "dtype", None) == torch.uint8:
        # AITER groups a page's fields, so only a page of one token is a record.
        if kv_buffer.shape[1:].numel() != RECORD_BYTES or (page_size, nhead_kv) != (1, 1):
            raise ValueError(
                f"kv_buffer has dtype torch.uint8 and shape {list(kv_buffer.shape)}, and page_size"
                f" is {page_size}; pass pages of one {RECORD_BYTES}-byte key, or view FP8 as such"
            )
        return Quantized(kv_buffer.flatten(1)[:, None], format=RECORD.name)
    kv = scaled("kv_buffer", kv_buffer, "kv_scale", kv_scale)
    shape = kv_buffer.shape
    if len(shape) != 4 or page_size not in (1, shape[1]) or nhead_kv != shape[2]:
        check_shape(
            "kv_buffer",
            kv_buffer,
            ["pages", "page_size" if page_size == 1 else page_size, nhead_kv, "width"],
            remedy=f"view it that way, as page_size is {page_size} and nhead_kv is {nhead_kv}",
        )
    return kv
