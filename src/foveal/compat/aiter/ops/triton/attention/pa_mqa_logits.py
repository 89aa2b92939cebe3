"""`aiter.ops.triton.attention.pa_mqa_logits`. Tiles and schedules are hints, and are not read."""

import torch

from foveal.compat._arguments import check_axes, in_callers_words, token_ends
from foveal.compat.aiter._caches import Pages, pages_of
from foveal.formats import FP8_DTYPES, Quantized
from foveal.ops.indexer import MAX_COLUMNS, indexer_logits
from foveal.runtime import checks

__all__ = ["deepgemm_fp8_paged_mqa_logits", "deepgemm_fp8_paged_mqa_logits_persistent_schedule"]

_NAMES = {
    "q": "q_fp8",
    "k.data": "kv_cache",
    "ends": "context_lens",
    "block_table": "kv_indices",
    "out": "out_logits",
}


def deepgemm_fp8_paged_mqa_logits(
    q_fp8: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    out_logits: torch.Tensor,
    context_lens: torch.Tensor,
    kv_indices: torch.Tensor,
    max_model_len: int,
    Preshuffle: bool = False,
    KVBlockSize: int = 1,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    VarCtxSchedule: torch.Tensor | None = None,
    SplitKV: int | None = None,
    PersistentSchedule: torch.Tensor | None = None,
) -> None:
    """`foveal.indexer_logits` of `q_fp8` `[B, next_n, H, D]` over the block table `kv_indices`.

    `context_lens` is `[B]`, the keys of a request's last row, or `[B, next_n]`, those of each row.
    The first `max_model_len` columns of `out_logits` are written, with -inf past a row's keys.
    """
    checks.check_tensor("q_fp8", q_fp8, FP8_DTYPES)
    check_axes("q_fp8", q_fp8, ("requests", "next_n", "heads", "size"))
    (requests, tokens, _, size), device = q_fp8.shape, q_fp8.device
    pages = pages_of("kv_cache", kv_cache, size, Preshuffle)
    if KVBlockSize != kv_cache.shape[1]:
        raise ValueError(
            f"KVBlockSize is {KVBlockSize!r}, but kv_cache has shape {list(kv_cache.shape)}; pass"
            f" {kv_cache.shape[1]}"
        )
    checks.check_count("max_model_len", max_model_len, 0, MAX_COLUMNS)
    check_axes("out_logits", out_logits, ("rows", "columns"))
    for name, x in ("kv_indices", kv_indices), ("context_lens", context_lens):
        checks.check_tensor(name, x, [torch.int32], device)
    remedy = "give a row for each request"
    checks.check_shape("kv_indices", kv_indices, [requests, "pages"], remedy=remedy)
    shapes = [requests], [requests, 1], [requests, tokens]
    checks.check_shape("context_lens", context_lens, *shapes, remedy=remedy)
    ends = context_lens.flatten()
    ends = ends if len(ends) == requests * tokens else token_ends(ends, tokens)
    k, table = _readable(pages, kv_indices[:, : max(-(-max_model_len // KVBlockSize), 1)])
    out = out_logits[:, :max_model_len]
    with in_callers_words(_NAMES):
        indexer_logits(q_fp8.flatten(0, 1), k, weights, ends, block_table=table, out=out)


def deepgemm_fp8_paged_mqa_logits_persistent_schedule(
    batch_size: int,
    next_n: int,
    context_lens: torch.Tensor,
    max_model_len: int,
    ChunkK: int = 256,
    TotalCuCount: int | None = None,
    WavePerEU: int = 2,
    NumCTAs: int | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """`out`, or an uninitialised schedule `[NumCTAs, 4]`, which is never read. Launches nothing."""
    if out is not None:
        return out
    checks.check_type("context_lens", context_lens, torch.Tensor, "pass the requests' lengths")
    rows = batch_size * next_n if NumCTAs is None else NumCTAs
    checks.check_count("NumCTAs", rows, 0, MAX_COLUMNS)
    return context_lens.new_empty(rows, 4, dtype=torch.int32)


def _readable(pages: Pages, table: torch.Tensor) -> tuple[Quantized, torch.Tensor]:
    """The keys in key order, and their table.

    Preshuffled codes are copied: the pages of the table, or the whole cache if that is smaller.
    """
    count = len(pages.scales)
    if pages.codes.shape[2] == 1 or count <= table.numel():
        return Quantized(pages.keys(slice(None)), pages.scales), table
    inside = table.clamp(0, count - 1)
    copies = torch.arange(table.numel(), dtype=torch.int32, device=table.device).view(table.shape)
    listed = inside.flatten()
    # An entry outside the cache stays outside the copy.
    return Quantized(pages.keys(listed), pages.scales[listed]), copies.where(inside == table, table)
