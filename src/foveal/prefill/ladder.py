"""The tiles of the portable kernel, as a function of the call and the device."""

from typing import Any, NamedTuple

import torch
from triton import cdiv

from foveal._runtime.target import Target
from foveal._tile.softmax import LAP_KEYS
from foveal.prefill.operands import Operands
from foveal.prefill.planes import planes_of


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


def lap_keys(x: Operands) -> int:
    """Float32 is rounded to nearest, but held to a hundredth of float16's error."""
    return 1024 if x.q.dtype == torch.float32 else LAP_KEYS.value


def _largest(x: Operands, target: Target) -> Rung:
    _, k, v = planes_of(x)
    key, value = sum(plane.width.value for plane in k), v.width.value
    is_amd, is_wide = target.platform == "hip", key > 192 or value > 128
    if target.platform == "interpreter":
        return Rung(64, 32, 4, 1)
    if x.q.dtype == torch.float32:  # on the vector units
        return Rung(32, 16 if key + value > 256 else 32, 8 if is_wide else 4, 1)
    if x.seed is not None or x.q.itemsize == 1:  # Philox and decoding take registers
        return Rung(64, 32, 8 if is_wide and not is_amd else 4, 1 if is_wide and is_amd else 2)
    if is_amd:  # AITER's tuning for 192/128 on gfx942, whose 64 KB have no room for a third stage
        return Rung(64, 32, 4, 1, 1) if is_wide else Rung(128, 64, 4, 2, 1)
    if target.shared_bytes < 128 * 1024:
        return Rung(64, 32, 4, 2) if key + value > 256 else Rung(128, 64, 8, 2)
    if is_wide:
        return Rung(128, 32, 8, 2)
    return Rung(128, 64, 8, 3 if target.capability >= 90 else 2)


def choose(x: Operands, target: Target) -> Rung:
    """Blocks have half the rows where whole ones would leave processors idle, or be half empty."""
    rung = _largest(x, target)
    heads, tokens = x.q.shape[-2], x.q.shape[:-2].numel()
    is_few = heads * cdiv(tokens, rung.rows) < 2 * target.processors
    if rung.rows == 128 and (is_few or tokens <= 64 * x.requests):
        return rung._replace(rows=64, warps=4)
    return rung
