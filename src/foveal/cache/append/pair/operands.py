"""The operands of an append of keys and values, and their checks."""

from typing import Any, NamedTuple

import torch

from foveal.cache import formats
from foveal.cache.append import tokens
from foveal.cache.indices import room_of
from foveal.runtime import checks
from foveal.runtime.library import Tensors

SCHEMA = (
    "Tensor(a!) k_cache, Tensor? k_scale, Tensor(b!) v_cache, Tensor? v_scale, Tensor k, Tensor v,"
    " Tensor slots, Tensor? cos, Tensor? sin, Tensor? positions"
)
CACHES, NEW = ("kv[0]", "kv[1]"), ("new[0]", "new[1]")  # as the caller knows them
LABELS = {
    "k_cache": CACHES[0], "k_scale": f"{CACHES[0]}.scale", "k": NEW[0],
    "v_cache": CACHES[1], "v_scale": f"{CACHES[1]}.scale", "v": NEW[1],
}  # fmt: skip


class Operands(NamedTuple):
    """The fields from `kv_lens` on serve drop-ins, whose tokens have no slots and no positions.

    A request's token i then goes to position `kv_lens + i`, and is rotated by that position.
    """

    k_cache: torch.Tensor  # [pages, page size, KV heads, size], once unpacked
    k_scale: torch.Tensor | None
    v_cache: torch.Tensor
    v_scale: torch.Tensor | None
    k: torch.Tensor  # [requests, tokens, KV heads, size], once unpacked
    v: torch.Tensor
    slots: Any  # [requests], if each has one token
    cos: Any
    sin: Any
    positions: Any
    interleaved: bool
    kv_lens: Any = None  # [requests]
    table: Any = None  # [requests, pages]. Without it, page i is all of request i's cache
    q: Any = None  # [requests, tokens, heads, size], which is rotated into `rotated_q`
    rotated_q: Any = None
    q_step: int = 1  # a request's query i is at position `kv_lens + i * q_step`

    @property
    def most_keys(self) -> int:
        """Of one request."""
        return room_of(self.k_cache, self.table)


def unpack(tensors: Tensors, interleaved: bool) -> Operands:
    """Name the op's arguments, which have been checked, and give every call the same axes."""
    arguments: Tensors = *tensors, interleaved
    x = Operands(*arguments)
    k_cache, v_cache = (c if c.ndim == 4 else c.unsqueeze(1) for c in (x.k_cache, x.v_cache))
    return x._replace(k_cache=k_cache, v_cache=v_cache, k=x.k.unsqueeze(1), v=x.v.unsqueeze(1))


def check_new(name: str, x: torch.Tensor, shape: list[int | str], device: torch.device) -> None:
    checks.check_tensor(name, x, formats.FLOAT_DTYPES, device)
    checks.check_shape(name, x, shape, remedy="pass heads like those of the cache, viewed that way")
    checks.check_limit(name, x.shape[:-1].numel(), tokens.MAX_ROWS, "rows (tokens times heads)")
    checks.check_unit_stride(name, x)


def check(tensors: Tensors, interleaved: bool) -> None:
    k_cache, k_scale, v_cache, v_scale, k, v, slots, cos, sin, positions = tensors
    caches = (k_cache, k_scale), (v_cache, v_scale)
    format, device = formats.check_pair(*caches, names=CACHES), k_cache.device
    for name, (data, scale) in zip(CACHES, caches, strict=True):
        label = formats.data_name(name, scale, None)
        shapes = ["pages", "page_size", "kv_heads", "size"], ["capacity", "kv_heads", "size"]
        checks.check_shape(label, data, *shapes, remedy="view it that way")
        formats.check_head_size(label, data.shape[-1])
        checks.check_output(label, data, format.dtypes, device)
    check_new(NEW[0], k, ["tokens", *k_cache.shape[-2:]], device)
    check_new(NEW[1], v, list(k.shape), device)
    tokens.check_slots(slots, len(k), device)
    if tokens.is_rotated(cos, sin, positions, interleaved):
        tokens.check_tables(cos, sin, device, k.shape[2])
        tokens.check_positions(positions, slots)
