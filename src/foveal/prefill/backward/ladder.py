"""The tiles of the backward kernels, as a function of the call and the device."""

from typing import NamedTuple

import torch
from triton import cdiv

from foveal.prefill.ladder import Rung
from foveal.prefill.operands import Operands
from foveal.prefill.planes import planes_of
from foveal.runtime.target import Target


class Rungs(NamedTuple):
    queries: Rung
    keys: Rung  # its rows are keys, and its tiles tokens
    apart: bool = False  # keys and values get a launch each, as their sums would not fit together
    least_width: int = 0  # narrower planes are padded to it

    def __str__(self) -> str:
        keys = self.keys
        return (
            f"for q {self.queries}; for k and v{' apart' * self.apart} {keys.rows} keys x"
            f" {keys.tile} rows, {keys.warps} warps, {keys.stages} stages"
        )


def _on_wgmma(width: int, is_busy: bool) -> Rungs:
    """Four warps take 64 rows, so a thread's sums have half a register for each column."""
    if width <= 256:
        rung = Rung(128, 32 if is_busy else 64, 8, 3)
        return Rungs(rung, rung)
    tiles = (32, 16) if is_busy else (64, 32)
    if width <= 320:
        return Rungs(Rung(128, tiles[0], 8, 3), Rung(128, tiles[1], 8, 3))
    return Rungs(Rung(128, 32, 8, 2), Rung(128, tiles[1], 8, 2), apart=True)


def choose(x: Operands, target: Target) -> Rungs:
    """Tiles of tokens must divide the blocks of tokens, which write the notes for them."""
    _, k, v = planes_of(x)
    key = sum(plane.width.value for plane in k)
    width, is_amd = key + v.width.value, target.platform == "hip"
    # Philox, tanh and ALiBi take registers.
    is_busy = x.seed is not None or x.options.has_softcap or x.alibi_slopes is not None
    if target.platform == "interpreter":
        return Rungs(Rung(64, 32, 4, 1), Rung(64, 32, 4, 1), apart=width > 320, least_width=32)
    if x.q.dtype == torch.float32:  # on the vector units
        rung = Rung(16, 16, 4, 1, 1) if is_amd else Rung(16, 16, 8, 1)
        return Rungs(rung, rung)
    if target.capability == 90 and key <= 256:
        return _on_wgmma(width, is_busy)
    if is_amd and width <= 256 and not is_busy:
        return Rungs(Rung(128, 32, 4, 2, 1), Rung(128, 32, 4, 1, 1))
    if is_amd:
        return Rungs(Rung(64, 32, 4, 1, 1), Rung(64, 16, 4, 1, 1))
    if width <= 256 and key <= 128 and not is_busy:
        return Rungs(Rung(128, 32, 8, 2), Rung(64, 32, 4, 2))
    # Warps divide the columns only if every plane has more of them than there are rows. Otherwise
    # each warp holds all the sums, and spills kilobytes.
    return Rungs(Rung(32, 32, 8, 2), Rung(32, 32, 8, 2), least_width=64)


def shares(x: Operands, target: Target, rows: int) -> int:
    """Among how many programs a block of keys divides its query heads, to fill the device.

    More than one leaves partial sums in scratch, so it is the fewest that will do.
    """
    items = x.k.shape[-2] * cdiv(x.k.shape[:-2].numel(), rows)
    enough = (
        n for n in range(1, x.group) if x.group % n == 0 and n * items >= 2 * target.processors
    )
    return next(enough, x.group)
