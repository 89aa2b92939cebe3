"""`append_kv`: new tokens are rotated, encoded and written to their slots, in one launch.

It has two ops. `APPEND` writes one cache, of MLA's latent keys or of the indexer's keys.
`APPEND_PAIR` writes a cache of keys and a cache of values.
"""

from typing import Any, NamedTuple

import torch

from foveal import formats
from foveal.formats import (
    FLOAT_DTYPES,
    RANKS,
    ROPE,
    Format,
    Heads,
    Quantized,
    cache_parts,
    parts_of,
)
from foveal.formats.base import MAX_ROWS
from foveal.formats.int4 import check_calibration_values
from foveal.ops.batch import Indices, room_of
from foveal.runtime import checks
from foveal.runtime.op import Op
from foveal.runtime.record import OptionalTensor, OptionalWritten, Written

Cache = torch.Tensor | Quantized

_CACHES, _NEW = ("kv[0]", "kv[1]"), ("new[0]", "new[1]")  # the caller's names for a pair's parts
_BY_SLOT = "k_cache", "v_cache", "k_token_scales", "v_token_scales"  # a pair's tensors with pages
_INDEX_DTYPES = (torch.int64, torch.int32)
_TABLE_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


# The checks of slots and of the rotation, which all forms share.


def _check_slots(slots: torch.Tensor, tokens: int, device: torch.device) -> None:
    """There may be fewer slots than tokens: an engine pads the tokens to the size of a graph."""
    checks.check_tensor("slots", slots, _INDEX_DTYPES, device)
    if slots.ndim != 1 or slots.shape[0] > tokens:
        checks.check_shape("slots", slots, [tokens], remedy="pass one for each token")


def _with_slots(x: Any, slots: torch.Tensor) -> Any:
    """The rows of the tokens that have slots."""
    return None if x is None else x[: slots.shape[0]]


def check_tables(cos: Any, sin: Any, device: torch.device, size: int, whole: bool = False) -> None:
    """Check that the tables rotate some of `size` columns, or all of them if `whole`."""
    checks.check_tensor("cos", cos, _TABLE_DTYPES, device)
    checks.check_tensor("sin", sin, _TABLE_DTYPES, device)
    shape: list[int | str] = ["positions", size // 2 if whole else "pairs"]
    checks.check_shape("cos", cos, shape, remedy="pass one angle for each pair")
    if not 0 < cos.shape[1] <= size // 2:
        raise ValueError(
            f"cos has shape {list(cos.shape)}, but a head has {size} columns; pass one angle for"
            f" each of 1 to {size // 2} pairs"
        )
    checks.check_shape("sin", sin, cos.shape, remedy="give it the shape of cos")


def _check_rotation(x: "Append | AppendPair", tokens: int, size: int, whole: bool = False) -> None:
    """Check the arguments of a rotation, if any is given. The slots have been checked."""
    missing = [name for name in ("cos", "sin", "positions") if getattr(x, name) is None]
    if not missing:
        check_tables(x.cos, x.sin, x.slots.device, size, whole)
        checks.check_tensor("positions", x.positions, _INDEX_DTYPES, x.slots.device)
        if x.positions.ndim != 1 or x.positions.shape[0] != x.slots.shape[0]:
            checks.check_shape("positions", x.positions, [tokens], remedy="pass one for each token")
    elif len(missing) < 3:
        raise TypeError(f"{missing[0]} is None; pass all of cos, sin and positions, or none")
    elif not x.interleaved:
        raise ValueError(
            "interleaved is False, but nothing is rotated; pass cos, sin and positions, or"
            " leave it out"
        )


def _check_ranges(
    slots: torch.Tensor, capacity: int, positions: torch.Tensor | None, cos: torch.Tensor | None
) -> None:
    """Check that slots and positions are in range. This reads device memory."""
    slots = slots.long()
    if past := (slots >= capacity).nonzero().flatten()[:1].tolist():
        raise ValueError(
            f"slots[{past[0]}] is {int(slots[past[0]])}, but the cache holds {capacity} tokens;"
            " pass page * page_size + offset, or -1 to skip a token"
        )
    if positions is not None and cos is not None:
        outside = (slots >= 0) & ((positions < 0) | (positions >= cos.shape[0]))
        if past := outside.nonzero().flatten()[:1].tolist():
            raise ValueError(
                f"positions[{past[0]}] is {int(positions[past[0]])}, but cos has"
                f" {cos.shape[0]} rows; pass a row of the tables"
            )


def _refuse(kind: str, **options: object) -> None:
    for name, value in options.items():
        if value is not None:
            raise ValueError(
                f"{name} is given, but it is for latent keys, and kv {kind}; leave it out"
            )


# One cache.


class Append(NamedTuple):
    kv: Written
    new: torch.Tensor
    slots: torch.Tensor
    scale: OptionalWritten = None
    kv_rope: OptionalWritten = None
    new_rope: OptionalTensor = None
    cos: OptionalTensor = None
    sin: OptionalTensor = None
    positions: OptionalTensor = None
    interleaved: bool = True
    format: str | None = None
    scale_rule: str | None = None

    @property
    def width(self) -> int:
        return self.new.shape[-1] + (0 if self.new_rope is None else ROPE)

    @property
    def latent(self) -> int:
        """The columns before those that are rotated. The indexer's keys have none."""
        traits = formats.format_of(self.kv, self.format).traits
        return traits.record_latent if traits.scales_at_page_end else formats.rank_of(self.width)


def unpack(x: Append) -> tuple[Append, Format]:
    """Give the checked tensors of every call the same axes.

    The codes and any rows of scales become `[pages, page_size, kv_heads, columns]`, and the new
    keys `[tokens, kv_heads, columns]`.
    """
    found = formats.format_of(x.kv, x.format)
    has_heads = x.new.ndim == 3 and not found.traits.scales_at_page_end

    def as_pages(part: Any) -> Any:
        if part is not None and part.ndim < 4 and not has_heads:
            part = part.unsqueeze(-2)
        return part if part is None or part.ndim == 4 else part.unsqueeze(1)

    kv, scale = found.split("kv", x.kv, x.scale, x.width)
    scale = as_pages(scale) if found.traits.has_scale_rows else scale
    new, new_rope, positions = (_with_slots(y, x.slots) for y in (x.new, x.new_rope, x.positions))
    if new.ndim == 2:
        new, new_rope = new.unsqueeze(1), None if new_rope is None else new_rope.unsqueeze(1)
    x = x._replace(kv=as_pages(kv), scale=scale, kv_rope=as_pages(x.kv_rope))
    return x._replace(new=new, new_rope=new_rope, positions=positions), found


def _check_latents(call: Append) -> None:
    new, device = call.new, call.kv.device
    checks.check_tensor("new", new, FLOAT_DTYPES, device)
    shapes = ["tokens", "width"], ["tokens", "kv_heads", "width"]
    checks.check_shape("new", new, *shapes, remedy="flatten the batch axes")
    checks.check_limit("new", new.shape[:-1].numel(), MAX_ROWS, "keys")
    checks.check_unit_stride("new", new)
    if call.new_rope is not None:
        checks.check_tensor("new_rope", call.new_rope, FLOAT_DTYPES, device)
        shape = *new.shape[:-1], ROPE
        checks.check_shape("new_rope", call.new_rope, shape, remedy="pass each key's RoPE part")
        checks.check_unit_stride("new_rope", call.new_rope)
    if call.new_rope is not None and new.shape[-1] not in RANKS:
        raise ValueError(
            f"new has {new.shape[-1]} columns beside new_rope; pass a latent part of 256 or 512"
        )
    if call.latent not in RANKS or call.width - call.latent not in (0, ROPE):
        raise ValueError(
            f"new has {new.shape[-1]} columns; pass a latent part of 256 or 512, alone or followed"
            f" by a RoPE part of {ROPE}"
        )
    _check_slots(call.slots, new.shape[0], device)


def _check_cache(call: Append, format: Format, label: str) -> None:
    kv, device, record_latent = call.kv, call.kv.device, format.traits.record_latent
    if record_latent and call.kv_rope is not None:
        raise ValueError(
            f"kv_rope is given, but an {format.name} record holds its own; leave it out"
        )
    if record_latent and call.width != record_latent + ROPE:
        raise ValueError(
            f"new has keys of {call.width} values, but an {format.name} record holds"
            f" {record_latent} + {ROPE}; pass both parts, or use another format"
        )
    if call.kv_rope is not None and call.width == call.latent:
        raise ValueError(
            f"kv_rope is given, but the {call.width} columns of new have no RoPE part; pass"
            " new_rope, or leave kv_rope out"
        )
    columns = format.stored_width(call.width if call.kv_rope is None else call.latent)
    heads = call.new.shape[1:-1]
    shapes: list[list[int | str]] = [
        ["capacity", *heads, columns],
        ["pages", "page_size", *heads, columns],
    ]
    if not heads:
        shapes.append(["pages", "page_size", 1, columns])
    remedy = f"that is how {format.name} holds the keys of new"
    checks.check_shape(label, kv, *shapes, remedy=remedy)
    checks.check_output(label, kv, format.dtypes, device)
    if call.kv_rope is not None:
        checks.check_output("kv_rope", call.kv_rope, format.dtypes, device)
        shape = *kv.shape[:-1], format.stored_width(ROPE)
        checks.check_shape("kv_rope", call.kv_rope, shape, remedy=f"store it like {label}")
        checks.check_unit_stride("kv_rope", call.kv_rope)
    if format.traits.scales_apart:
        _, scales = format.split("kv", kv, call.scale, call.width)
        checks.check_output("kv.scale", scales, format.scale_dtypes, device)


def _check_page_keys(call: Append, format: Format) -> None:
    kind = (
        f"takes whole keys as {format.name}" if format.for_attention else "holds the indexer's keys"
    )
    _refuse(kind, new_rope=call.new_rope, kv_rope=call.kv_rope)
    size, device = format.values_shape("kv", call.kv)[-1], call.kv.device
    checks.check_output("kv.data", call.kv, format.dtypes, device)
    checks.check_tensor("new", call.new, FLOAT_DTYPES, device)
    remedy = "pass one key a token, of the size that kv holds"
    checks.check_shape("new", call.new, ["tokens", size], ["tokens", 1, size], remedy=remedy)
    checks.check_limit("new", call.new.shape[0], MAX_ROWS, "keys")
    checks.check_unit_stride("new", call.new)
    _check_slots(call.slots, call.new.shape[0], device)
    _check_rotation(call, call.new.shape[0], size - call.latent, whole=call.latent > 0)


def _check(call: Append) -> None:
    found = formats.check_stored("kv", call.kv, call.scale, call.format)
    if found.is_heads_only:
        raise ValueError(
            f"kv.format is {call.format!r}, which holds no latent keys; pass (k_cache, v_cache)"
        )
    found.scale_rule(call.scale_rule)
    if found.traits.scales_at_page_end:
        _check_page_keys(call, found)
        return
    _check_latents(call)
    _check_cache(call, found, formats.data_name("kv", call.scale, call.format))
    if call.cos is not None and call.width == call.latent:
        raise ValueError(
            f"cos is given, but the {call.width} columns of new have no RoPE part; pass new_rope,"
            " or leave out cos, sin and positions"
        )
    _check_rotation(call, call.new.shape[0], ROPE, whole=True)


def _check_contents(call: Append) -> None:
    x, _ = unpack(call)
    _check_ranges(x.slots, x.kv.shape[:2].numel(), x.positions, x.cos)


APPEND = Op("append_kv", "append", Append, _check, _check_contents, labels={"scale": "kv.scale"})


# A cache of keys and a cache of values.


class AppendPair(NamedTuple):
    """The fields from `kv_lens` on are for a drop-in, which has no slots and no positions.

    There a request's token i goes to position `kv_lens + i`, and is rotated by that position.
    """

    k_cache: Written  # [pages, page size, KV heads, head dim], once unpacked
    v_cache: Written
    k: torch.Tensor  # [requests, tokens, KV heads, head dim], once unpacked
    v: torch.Tensor
    slots: OptionalTensor = None  # [requests], if each has one token
    k_scale: OptionalTensor = None
    v_scale: OptionalTensor = None
    cos: OptionalTensor = None
    sin: OptionalTensor = None
    positions: OptionalTensor = None
    interleaved: bool = True
    k_format: str | None = None  # as in `Heads`
    v_format: str | None = None
    k_token_scales: OptionalWritten = None  # int4's, in place of `k_scale`, which is only read
    v_token_scales: OptionalWritten = None
    calibration: OptionalTensor = None  # of the keys
    kv_lens: OptionalTensor = None  # [requests]
    table: OptionalTensor = None  # [requests, pages]; without it, page i is request i's cache
    q: OptionalTensor = None  # [requests, tokens, heads, head dim], rotated into `rotated_q`
    rotated_q: OptionalWritten = None
    q_step: int = 1  # a request's query i is at position `kv_lens + i * q_step`

    @property
    def caches(self) -> tuple[Heads, Heads]:
        k_scale = self.k_scale if self.k_format is None else self.k_token_scales
        v_scale = self.v_scale if self.v_format is None else self.v_token_scales
        keys = Heads(self.k_cache, k_scale, self.k_format, self.calibration)
        return keys, Heads(self.v_cache, v_scale, self.v_format)

    @property
    def most_keys(self) -> int:
        """The most keys for which one request has room."""
        return room_of(self.k_cache, self.table)


def unpack_pair(x: AppendPair) -> AppendPair:
    """Give the tensors of `append_kv` the axes that those of a drop-in have."""
    if x.slots is None:
        return x
    if x.k_cache.ndim < 4:
        parts = {name: getattr(x, name) for name in _BY_SLOT}
        x = x._replace(**{name: y.unsqueeze(1) for name, y in parts.items() if y is not None})
    k, v = (_with_slots(new, x.slots).unsqueeze(1) for new in (x.k, x.v))
    positions = _with_slots(x.positions, x.slots)
    return x._replace(k=k, v=v, positions=positions)


def check_new(name: str, x: torch.Tensor, shape: list[int | str], device: torch.device) -> None:
    checks.check_tensor(name, x, FLOAT_DTYPES, device)
    checks.check_shape(name, x, shape, remedy="pass heads like those of the cache, viewed that way")
    checks.check_limit(name, x.shape[:-1].numel(), MAX_ROWS, "rows (tokens times heads)")
    checks.check_unit_stride(name, x)


def _check_pair(x: AppendPair) -> None:
    keys, values = x.caches
    formats.check_pair(keys, values, names=_CACHES)
    device = x.k_cache.device
    for name, (data, scale, format, _) in zip(_CACHES, x.caches, strict=True):
        label = formats.data_name(name, scale, format)
        shapes = ["pages", "page_size", "kv_heads", "size"], ["capacity", "kv_heads", "size"]
        checks.check_shape(label, data, *shapes, remedy="view it that way")
        checks.check_output(label, data, [data.dtype], device)
        if format is not None:
            checks.check_output(f"{name}.scale", scale, [scale.dtype], device)
    formats.check_head_sizes(_CACHES, keys.size, values.size)
    check_new(_NEW[0], x.k, ["tokens", x.k_cache.shape[-2], keys.size], device)
    check_new(_NEW[1], x.v, [x.k.shape[0], x.v_cache.shape[-2], values.size], device)
    _check_slots(x.slots, x.k.shape[0], device)
    _check_rotation(x, x.k.shape[0], x.k.shape[2])


def token_positions(x: AppendPair, count: int, step: int = 1) -> torch.Tensor:
    """The positions, `[request, token]`, of `count` tokens that follow each request's keys."""
    return x.kv_lens[:, None].long() + torch.arange(count, device=x.k.device) * step


def _check_lengths(x: AppendPair) -> None:
    most, new = x.most_keys - x.k.shape[1], x.k.shape[1]
    reason = f"there is room for {x.most_keys} keys, of which {new} are new"
    if x.q is not None and (last := x.cos.shape[0] - 1 - (x.q.shape[1] - 1) * x.q_step) < most:
        most, reason = last, f"cos has {x.cos.shape[0]} rows, and every query needs one"
    lengths = Indices(kv_lens=x.kv_lens).on_host().kv_lens.tolist()
    for request, length in enumerate(lengths):
        if not 0 <= length <= most:
            raise ValueError(f"kv_lens[{request}] is {length}, but {reason}; pass 0 to {most}")


def locate(x: AppendPair) -> tuple[torch.Tensor, Any]:
    """Find each token's slot and position on the host. Raises for one that is out of range."""
    pages, page_size = x.k_cache.shape[:2]
    if x.kv_lens is None:
        _check_ranges(x.slots, pages * page_size, x.positions, x.cos)
        return x.slots.long(), x.positions
    _check_lengths(x)
    positions = token_positions(x, x.k.shape[1])
    if x.table is None:
        page = torch.arange(len(positions), device=positions.device)[:, None]
    else:
        page = x.table.long().gather(1, positions // page_size)
        for request, token in ((page < 0) | (page >= pages)).nonzero()[:1].tolist():
            raise ValueError(
                f"block_table gives request {request} the page {int(page[request, token])} for a"
                f" new key; pass a value from 0 to {pages - 1}"
            )
    return (page * page_size + positions % page_size).flatten(), positions.flatten()


def _check_pair_contents(x: AppendPair) -> None:
    check_calibration_values("kv[0].calibration", x.calibration)
    locate(unpack_pair(x))


APPEND_PAIR = Op(
    "append_pair", "append", AppendPair, _check_pair, _check_pair_contents,
    public_name="append_kv",
    labels={
        "k_cache": _CACHES[0], "k_scale": f"{_CACHES[0]}.scale", "k": _NEW[0],
        "v_cache": _CACHES[1], "v_scale": f"{_CACHES[1]}.scale", "v": _NEW[1],
        "k_token_scales": f"{_CACHES[0]}.scale", "v_token_scales": f"{_CACHES[1]}.scale",
        "calibration": f"{_CACHES[0]}.calibration",
    },
)  # fmt: skip


def _check_are_pairs(kv: Any, new: Any) -> None:
    if len(kv) != 2:
        raise ValueError(f"kv has {len(kv)} items; pass (k_cache, v_cache)")
    if not isinstance(new, (tuple, list)):
        raise TypeError(f"new is a {type(new).__name__}, but kv is a pair; pass (k, v)")
    if len(new) != 2:
        raise ValueError(f"new has {len(new)} items; pass (k, v)")


def append_kv(
    kv: Cache | tuple[Cache, Cache],
    new: torch.Tensor | tuple[torch.Tensor, torch.Tensor],
    slots: torch.Tensor,
    *,
    new_rope: torch.Tensor | None = None,
    kv_rope: torch.Tensor | None = None,
    cos: torch.Tensor | None = None,
    sin: torch.Tensor | None = None,
    positions: torch.Tensor | None = None,
    interleaved: bool = True,
    scale_rule: str | None = None,
    backend: str | None = None,
) -> None:
    """Write new tokens to their slots of a cache, in the cache's format.

    `kv` and `new` are pairs of keys and values, for `paged_attention`, or else hold latent keys,
    for `mla_decode`. A latent key is a latent part of 256 or 512 values, with or without a RoPE
    part of 64. The last axis of keys and caches must be contiguous; the rest may have any strides.
    A cache in "fp8_indexer" takes the indexer's keys, `[tokens, size]`, which are rotated like `k`.
    One in "fp8_ds_v4" takes `[tokens, 512]`, of which the last 64 columns are the RoPE part.

    Args:
        kv: `(k_cache, v_cache)`, each as `paged_attention` takes it. Or one cache of latent keys, a
            bfloat16 or float16 tensor or a `Quantized`: `[capacity, w]`, `[pages, page_size, w]`
            or `[pages, page_size, 1, w]`. If `new` has a head axis, `[capacity, kv_heads, w]` or
            `[pages, page_size, kv_heads, w]`. An FP8 cache keeps its scale.
        new: bfloat16, float16 or float32. `(k, v)`, each `[tokens, kv_heads, size]`. Or latent
            keys, `[tokens, width]` or `[tokens, kv_heads, width]`.
        slots: int32 or int64 `[tokens]`, each `page * page_size + offset`. A token whose slot is
            negative is skipped, and so are the last tokens if there are fewer slots. A slot past
            the cache is an error: see `check_errors`.
        new_rope: The RoPE part of new latent keys, if `new` holds only the latent part.
        kv_rope: The cache's RoPE part, if `kv` holds only the latent part. It is stored like the
            data of `kv`, and shares its scale. Not for "fp8_ds_mla". A RoPE part of width 0 is
            the same as None.
        cos, sin: Floating-point `[length, pairs]`. With them, the first `2 * pairs` columns of `k`,
            or the 32 pairs of a RoPE part, are rotated in float32.
        positions: int32 or int64 `[tokens]`, the rows of `cos` and `sin`. One outside them is
            treated like a slot past the cache.
        interleaved: Whether the rotation pairs columns `(2i, 2i + 1)`, or else `(i, i + pairs)`.
        scale_rule: As for `quantize`. Not for a pair.
        backend: As for `mla_decode`.
    """
    # Options are part of the call's signature, so their types cannot wait for the op's checks.
    if interleaved is not True:
        checks.check_flag("interleaved", interleaved)
    if new_rope is not None or kv_rope is not None:
        new_rope, kv_rope = formats.rope_part(new_rope), formats.rope_part(kv_rope)
    if type(kv) is not Quantized and isinstance(kv, (tuple, list)):
        if not (new_rope is None and kv_rope is None and scale_rule is None):
            kind = "is a pair of keys and values"
            _refuse(kind, new_rope=new_rope, kv_rope=kv_rope, scale_rule=scale_rule)
        _check_are_pairs(kv, new)
        k_cache, k_scale, k_format, calibration = cache_parts("kv[0]", kv[0])
        v_cache, v_scale, v_format, unwanted = cache_parts("kv[1]", kv[1])
        if unwanted is not None:
            formats.refuse_calibration("kv[1]")
        k, v = new
        k_scale, k_token_scales = (None, k_scale) if k_format else (k_scale, None)
        v_scale, v_token_scales = (None, v_scale) if v_format else (v_scale, None)
        pair = AppendPair(
            k_cache, v_cache, k, v, slots, k_scale, v_scale, cos, sin, positions, interleaved,
            k_format, v_format, k_token_scales, v_token_scales, calibration,
        )  # fmt: skip
        APPEND_PAIR(pair, backend)
        return
    data, scale, format = parts_of("kv", kv)
    if scale_rule is not None:
        checks.check_type("scale_rule", scale_rule, str, "pass the name of a rule")
    rows: Any = new  # the op refuses anything but a tensor
    call = Append(
        data, rows, slots, scale, kv_rope, new_rope, cos, sin, positions,
        interleaved, format, scale_rule,
    )  # fmt: skip
    APPEND(call, backend)
