"""The operands of an append of latent keys: their checks, and views with the same axes."""

from typing import NamedTuple

import torch

from foveal.cache import formats
from foveal.cache.append import tokens
from foveal.cache.formats import FLOAT_DTYPES, MXFP4, RANKS, RECORD, RECORD_WIDTH, ROPE, Format
from foveal.runtime import checks
from foveal.runtime.library import Tensors


class Operands(NamedTuple):
    kv: torch.Tensor
    scale: torch.Tensor | None
    kv_rope: torch.Tensor | None
    new: torch.Tensor
    new_rope: torch.Tensor | None
    slots: torch.Tensor
    cos: torch.Tensor | None
    sin: torch.Tensor | None
    positions: torch.Tensor | None

    @property
    def width(self) -> int:
        return self.new.shape[-1] + (0 if self.new_rope is None else ROPE)

    @property
    def latent(self) -> int:
        return formats.rank_of(self.width)

    def as_pages(self, x: torch.Tensor) -> torch.Tensor:
        """A part of the cache as `[pages, page_size, kv_heads, columns]`."""
        if x.ndim < 4 and self.new.ndim == 2:
            x = x.unsqueeze(-2)
        return x if x.ndim == 4 else x.unsqueeze(1)

    def uniform(self, format: Format) -> "Operands":
        """The cache as pages, and the new keys as `[tokens, kv_heads, columns]`."""
        scale = self.scale
        if scale is not None and format is MXFP4:
            scale = self.as_pages(formats.block_scales("kv", self.kv, scale, self.width))
        views = self._replace(kv=self.as_pages(self.kv), scale=scale)
        if self.kv_rope is not None:
            views = views._replace(kv_rope=self.as_pages(self.kv_rope))
        if self.new.ndim == 3:
            return views
        new_rope = None if self.new_rope is None else self.new_rope.unsqueeze(1)
        return views._replace(new=self.new.unsqueeze(1), new_rope=new_rope)


def _check_new(call: Operands) -> None:
    new, device = call.new, call.kv.device
    checks.check_tensor("new", new, FLOAT_DTYPES, device)
    shapes = ["tokens", "width"], ["tokens", "kv_heads", "width"]
    checks.check_shape("new", new, *shapes, remedy="flatten the batch axes")
    checks.check_limit("new", new.shape[:-1].numel(), tokens.MAX_ROWS, "keys")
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
    tokens.check_slots(call.slots, len(new), device)


def _check_cache(call: Operands, format: Format, label: str) -> None:
    kv, device = call.kv, call.kv.device
    if format is RECORD and call.kv_rope is not None:
        raise ValueError("kv_rope is given, but an fp8_ds_mla record holds its own; leave it out")
    if format is RECORD and call.width != RECORD_WIDTH:
        raise ValueError(
            f"new has keys of {call.width} values, but an fp8_ds_mla record holds 512 + 64; pass"
            " both parts, or use another format"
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
    if call.scale is not None and format is MXFP4:
        scales = formats.block_scales("kv", kv, call.scale, call.width)
        checks.check_output("kv.scale", scales, format.scale_dtypes, device)


def _check_rotation(call: Operands, interleaved: bool) -> None:
    if not tokens.is_rotated(call.cos, call.sin, call.positions, interleaved):
        return
    if call.width == call.latent:
        raise ValueError(
            f"cos is given, but the {call.width} columns of new have no RoPE part; pass new_rope,"
            " or leave out cos, sin and positions"
        )
    tokens.check_tables(call.cos, call.sin, call.kv.device, ROPE, whole=True)
    tokens.check_positions(call.positions, call.slots)


def check(tensors: Tensors, format: str | None, rule: str | None, interleaved: bool) -> None:
    call = Operands(*tensors)
    found = formats.check_stored("kv", call.kv, call.scale, format)
    formats.scale_rule_of(found, rule)
    _check_new(call)
    _check_cache(call, found, formats.data_name("kv", call.scale, format))
    _check_rotation(call, interleaved)


def check_contents(tensors: Tensors, *options: object) -> None:
    call = Operands(*tensors)
    capacity = call.as_pages(call.kv).shape[:2].numel()
    tokens.check_ranges(call.slots, capacity, call.positions, call.cos)
