"""`aiter.ops.cache`. As in AITER, rows past the length of `slot_mapping` are padding."""

import torch

from foveal.compat._alarms import OFFSETS, Alarm, owners_of, raise_earlier
from foveal.compat._arguments import check_axes, in_callers_words, unsupported
from foveal.compat.aiter._caches import Pages, pages_of, typed
from foveal.formats import INDEXER, Quantized
from foveal.ops.append import append_kv
from foveal.runtime import checks
from foveal.runtime.writes import check_apart

__all__ = [
    "concat_and_cache_mla",
    "cp_gather_indexer_k_quant_cache",
    "indexer_k_quant_and_cache",
    "reshape_and_cache_flash",
]

_NAMES = {"kv": "kv_cache", "kv.data": "kv_cache", "kv.scale": "scale", "slots": "slot_mapping"}
_MLA_NAMES = _NAMES | {"new": "kv_c", "new_rope": "k_pe"}
_INDEXER_NAMES = _NAMES | {"new": "k"}
_PAIR_NAMES = {
    **dict.fromkeys(("kv[0]", "kv[0].data"), "key_cache"),
    **dict.fromkeys(("kv[1]", "kv[1].data"), "value_cache"),
    "kv[0].scale": "k_scale",
    "kv[1].scale": "v_scale",
    "new[0]": "key",
    "new[1]": "value",
    "slots": "slot_mapping",
}
_GATHER = "compat.aiter.cp_gather_indexer_k_quant_cache"
_BAD_RANGES = Alarm(_GATHER, "cu_seq_lens", OFFSETS)
_BAD_PAGES = Alarm(_GATHER, "block_table", "row {} has no page in the cache; list its page")


def concat_and_cache_mla(
    kv_c: torch.Tensor,
    k_pe: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    scale: torch.Tensor,
) -> None:
    """`foveal.append_kv` of the latents `kv_c` and the RoPE parts `k_pe`."""
    kv = _cache("kv_cache", kv_cache, kv_cache_dtype, "scale", scale)
    kv_c, k_pe = _live("kv_c", kv_c, slot_mapping), _live("k_pe", k_pe, slot_mapping)
    with in_callers_words(_MLA_NAMES):
        append_kv(kv, kv_c, slot_mapping, new_rope=k_pe)


def reshape_and_cache_flash(
    key: torch.Tensor,
    value: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    kv_cache_dtype: str,
    k_scale: torch.Tensor,
    v_scale: torch.Tensor,
) -> None:
    """`foveal.append_kv` to caches `[pages, page_size, kv_heads, size]`."""
    k_cache = _cache("key_cache", key_cache, kv_cache_dtype, "k_scale", k_scale)
    v_cache = _cache("value_cache", value_cache, kv_cache_dtype, "v_scale", v_scale)
    new = _live("key", key, slot_mapping), _live("value", value, slot_mapping)
    with in_callers_words(_PAIR_NAMES):
        append_kv((k_cache, v_cache), new, slot_mapping)


def indexer_k_quant_and_cache(
    k: torch.Tensor,
    kv_cache: torch.Tensor,
    slot_mapping: torch.Tensor,
    quant_block_size: int,
    scale_fmt: str | None,
    preshuffle: bool = False,
) -> None:
    """`foveal.append_kv` of the indexer's keys. `scale_fmt="ue8m0"` makes scales powers of two."""
    check_axes("k", k, ("tokens", "size"))
    size = k.shape[1]
    if quant_block_size != size:
        raise unsupported("quant_block_size", quant_block_size, f"pass {size}, for one scale a key")
    pages = pages_of("kv_cache", kv_cache, size, preshuffle)
    k, rule = _live("k", k, slot_mapping), "ceil" if scale_fmt == "ue8m0" else "exact"
    if preshuffle or pages.dtype != torch.float8_e4m3fn:
        _scatter(pages, k, slot_mapping, rule)
    else:
        kv = Quantized(kv_cache.view(torch.uint8), format=INDEXER.name)
        with in_callers_words(_INDEXER_NAMES):
            append_kv(kv, k, slot_mapping, scale_rule=rule)


def cp_gather_indexer_k_quant_cache(
    kv_cache: torch.Tensor,
    dst_k: torch.Tensor,
    dst_scale: torch.Tensor,
    block_table: torch.Tensor,
    cu_seq_lens: torch.Tensor,
    preshuffle: bool = False,
) -> None:
    """Copy each request's keys to its rows of `dst_k`, and their scales to `dst_scale`.

    Rows of no request stay as they are. A key with bad indices gets a NaN scale.
    """
    raise_earlier()
    check_axes("dst_k", dst_k, ("tokens", "size"))
    pages, device = pages_of("kv_cache", kv_cache, dst_k.shape[1], preshuffle), kv_cache.device
    checks.check_out("dst_k", dst_k, dst_k.shape, [pages.dtype, torch.uint8], device)
    checks.check_output("dst_scale", dst_scale, [torch.float32, torch.uint8], device)
    shape = [len(dst_k), 4 // dst_scale.itemsize]
    checks.check_out("dst_scale", dst_scale, shape, [dst_scale.dtype], device)
    for name, x in ("block_table", block_table), ("cu_seq_lens", cu_seq_lens):
        checks.check_tensor(name, x, [torch.int32], device)
    check_axes("block_table", block_table, ("requests", "pages"))
    remedy = "pass requests + 1 offsets"
    checks.check_shape("cu_seq_lens", cu_seq_lens, [len(block_table) + 1], remedy=remedy)
    read = {"kv_cache": kv_cache, "block_table": block_table, "cu_seq_lens": cu_seq_lens}
    check_apart({"dst_k": dst_k, "dst_scale": dst_scale}, read)
    if not len(dst_k) or not len(block_table):
        return
    if not block_table.shape[1] or not len(kv_cache):
        raise ValueError(
            f"block_table has shape {list(block_table.shape)} and kv_cache has {len(kv_cache)}"
            f" pages, but dst_k has {len(dst_k)} rows; pass the pages that hold those keys"
        )
    slots, is_live, is_bad = _slots(pages, block_table, cu_seq_lens, len(dst_k))
    place, scale_place = pages.places(slots)
    codes = pages.codes[place].flatten(1).masked_fill_(is_bad, 0)
    scales = pages.scales[scale_place][:, None]
    for target, found in (dst_k, codes), (dst_scale, scales.masked_fill_(is_bad, torch.nan)):
        octets = target.view(torch.uint8)
        octets.copy_(found.view(torch.uint8).where(is_live, octets))


def _cache(
    name: str, cache: torch.Tensor, kv_cache_dtype: str, scale_name: str, scale: torch.Tensor
) -> torch.Tensor | Quantized:
    """As in AITER, a scale applies to an FP8 cache only."""
    cache = typed(name, cache, kv_cache_dtype)
    if kv_cache_dtype == "auto":
        return cache
    checks.check_type(scale_name, scale, torch.Tensor, "pass the cache's float32 scale")
    return Quantized(cache, scale)


def _live(name: str, new: torch.Tensor, slot_mapping: torch.Tensor) -> torch.Tensor:
    checks.check_type(name, new, torch.Tensor, "pass one with a row for each token")
    checks.check_type("slot_mapping", slot_mapping, torch.Tensor, "pass a slot for each token")
    tokens = slot_mapping.numel()
    return new[:tokens] if new.ndim and new.shape[0] > tokens else new


def _scatter(pages: Pages, k: torch.Tensor, slots: torch.Tensor, rule: str) -> None:
    """Encode the keys into scratch, and move them to pages that `append_kv` cannot write."""
    (tokens, size), capacity = k.shape, pages.scales.numel()
    checks.check_tensor("slot_mapping", slots, [torch.int64, torch.int32], pages.codes.device)
    checks.check_shape("slot_mapping", slots, [tokens], remedy="give each row of k a slot")
    token = torch.arange(tokens, device=slots.device)
    is_kept = (slots >= 0) & (slots < capacity)
    # A slot past the cache is past the scratch too, so `append_kv` reports it.
    scratch = k.new_empty(tokens, 1, size + 4, dtype=torch.uint8)
    places = token.where(is_kept, torch.where(slots < 0, -1, tokens))
    with in_callers_words(_INDEXER_NAMES):
        append_kv(Quantized(scratch, format=INDEXER.name), k, places, scale_rule=rule)
    if not tokens or not capacity:
        return
    encoded = pages_of("k", scratch, size, False)
    codes, scales = encoded.codes.flatten(1), encoded.scales[:, 0]
    if pages.dtype != torch.float8_e4m3fn:  # the same bits are worth half in e4m3fnuz
        halved = codes.view(torch.float8_e4m3fn).float() / 2
        codes, scales = halved.to(pages.dtype).view(torch.uint8), scales * 2
    # Dropping padding would wait for the device. So it repeats the write of a kept token, or if
    # there is none, writes to slot 0 what is there.
    source = token.where(is_kept, is_kept.int().argmax())
    is_kept, slots = is_kept[source], (slots * is_kept)[source]
    place, scale_place = pages.places(slots)
    old = pages.codes[place]
    pages.codes[place] = codes[source].view(old.shape).where(is_kept[:, None, None], old)
    pages.scales[scale_place] = scales[source].where(is_kept, pages.scales[scale_place])


def _slots(
    pages: Pages, block_table: torch.Tensor, offsets: torch.Tensor, tokens: int
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each token's slot, and as columns whether it has a request and whether it is bad."""
    (count, page_size), width = pages.scales.shape, block_table.shape[1]
    owners = owners_of(offsets, tokens, _BAD_RANGES)
    position = torch.arange(tokens, device=offsets.device) - offsets[owners.request]
    nth = (position // page_size).clamp(0, width - 1)
    listed = block_table[owners.request, nth].long()
    page = listed.clamp(0, count - 1)
    is_lost = (nth != position // page_size) | (page != listed)
    is_bad = _BAD_PAGES(is_lost & owners.has_request & ~owners.is_bad) | owners.is_bad
    return page * page_size + position % page_size, owners.has_request[:, None], is_bad[:, None]
