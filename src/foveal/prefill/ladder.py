"""The tiles of the portable kernel, as a function of the call and the device."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from triton import cdiv

from foveal.backends.common.softmax import LAP_KEYS
from foveal.prefill.operands import Operands
from foveal.prefill.planes import planes_of
from foveal.runtime.target import Target

_FLOAT32_LAP_KEYS = 1024


class Rung(NamedTuple):
    rows: int
    tile: int  # keys
    warps: int
    stages: int
    waves: int = 0  # on each of an AMD processor's units; 0 leaves it to the compiler

    @property
    def options(self) -> dict[str, Any]:
        waves = {"waves_per_eu": self.waves} if self.waves else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **waves}

    def __str__(self) -> str:
        return f"{self.rows} rows x {self.tile} keys, {self.warps} warps, {self.stages} stages"


class Loop(NamedTuple):
    """Constexprs. The last two keep a long tail of small weights from being rounded away."""

    tile: Any
    starts_anew: Any  # each tile's sum starts from zero
    lap: Any  # tiles after which the total is put aside, or None


def loop_of(x: Operands, target: Target, tile: int) -> Loop:
    """wgmma has no registers for a second sum. Laps cost it 10%, so only a long `k` gets them."""
    is_exact = x.q.dtype == torch.float32
    on_wgmma, lap = target.capability == 90 and not is_exact, None
    if is_exact:
        lap = tl.constexpr(_FLOAT32_LAP_KEYS // tile)
    elif on_wgmma and x.k.shape[-3] > LAP_KEYS.value:
        lap = tl.constexpr(LAP_KEYS.value // tile)
    return Loop(tl.constexpr(tile), tl.constexpr(not on_wgmma), lap)


def _largest(x: Operands, target: Target) -> Rung:
    _, k, v = planes_of(x)
    key, value = sum(plane.width.value for plane in k), v.width.value
    is_amd, is_wide = target.platform == "hip", key > 192 or value > 128
    if target.platform == "interpreter":
        return Rung(64, 32, 4, 1)
    if x.q.dtype == torch.float32:  # on the vector units
        return Rung(16 if is_wide and is_amd else 32, 16, 8 if is_wide and not is_amd else 4, 1)
    if x.seed is not None or x.q.itemsize == 1:  # Philox and decoding take registers
        return Rung(64, 32, 8 if is_wide and not is_amd else 4, 1 if is_wide and is_amd else 2)
    if is_amd:  # AITER's tuning for 192/128 on gfx942, whose 64 KB have no room for a third stage
        return Rung(64, 32, 4, 1, 1) if is_wide else Rung(128, 64, 4, 2, 1)
    if is_wide and target.capability < 90:  # so that two warps share the sums of each row
        return Rung(64, 32, 8, 2)
    if target.shared_bytes < 128 * 1024:
        return Rung(64, 32, 4, 2) if key + value > 256 else Rung(128, 32, 8, 2)
    if is_wide:
        return Rung(128, 32, 8, 2)
    if target.capability == 90:  # two blocks a processor: 5% faster on an H200 than one of 128 rows
        return Rung(64, 64, 4, 3 if key + value <= 256 else 2)
    return Rung(128, 64, 8, 2)


def choose(x: Operands, target: Target) -> Rung:
    """Blocks have half the rows where whole ones would leave processors idle, or be half empty."""
    rung = _largest(x, target)
    heads, tokens = x.q.shape[-2], x.q.shape[:-2].numel()
    is_few = heads * cdiv(tokens, rung.rows) < 2 * target.processors
    if rung.rows == 128 and (is_few or tokens <= 64 * x.requests):
        return rung._replace(rows=64, warps=4)
    return rung
