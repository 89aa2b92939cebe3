"""The variants of the indexer that the interpreter, the compiler and the GPU all go through.

A binary takes seconds to build, so tests that launch kernels keep to these tables.
"""

from typing import NamedTuple

import torch

from support.machine import HAS_GPU
from support.mla_variants import BF16, FN, FNUZ, FP16

FP32 = torch.float32


def _name(dtype):
    return str(dtype).removeprefix("torch.")


class Variant(NamedTuple):
    """A variant of the logits. Only whether `tokens` reaches 16 selects the binary."""

    heads: int
    size: int
    tokens: int  # the rows that share their keys; without a table, the fewest rows of a problem
    cache: str = "ragged"  # or "codes" or "records", which are paged
    page_size: int = 1
    dtype: torch.dtype = FN
    starts: bool = True
    out: torch.dtype = FP32
    gap: int = 0  # if not 0, the inputs are views with so many bytes between rows, and `out` is odd

    def __str__(self):
        cache = self.cache + str(self.page_size) * self.is_paged
        names = [f"{self.heads}x{self.size}", "blocks" if self.has_q_tiles else "rows", cache]
        return "-".join([*names, _name(self.dtype), _name(self.out), *["views"] * bool(self.gap)])

    @property
    def is_paged(self):
        return self.cache != "ragged"

    @property
    def has_q_tiles(self):
        return self.tokens >= 16

    @property
    def on_hopper(self):
        """Whether the Hopper back end has a kernel of its own for it."""
        if not self.has_q_tiles:
            has_tiles = self.is_paged and self.page_size % 64 == 0 and self.gap % 16 == 0
            return has_tiles and self.dtype == FN and 32 <= self.heads <= 64
        is_plain = not self.is_paged and self.dtype == FN and self.gap % 16 == 0
        return is_plain and not min(8, 512 // self.size) < self.heads < 32


BLOCKS = [
    MODEL := Variant(64, 128, 16),
    SMALL := Variant(4, 64, 16),
    ODD := Variant(3, 32, 16, starts=False, out=BF16, gap=16),
    ODD_PAGES := Variant(1, 32, 17, "codes", 3, FNUZ, gap=1),
    Variant(32, 128, 70, "records", 64),
]
# The edges of what Hopper's two kernels take, which mean nothing to the interpreter.
HOPPER_EDGES = [
    Variant(1, 128, 16),
    Variant(8, 64, 16, starts=False),
    Variant(9, 32, 16, out=BF16),
    Variant(32, 32, 16, out=BF16),
    Variant(33, 128, 16, starts=False),
]
BLOCKS += HOPPER_EDGES * HAS_GPU
ROWS = [
    DECODE := Variant(64, 128, 2, "records", 64, starts=False),
    TOKEN_PAGES := Variant(32, 64, 1, "codes", 1, FNUZ),
    ODD_RECORDS := Variant(3, 32, 3, "records", 3, out=FP16, gap=4),
    FEW := Variant(4, 64, 4),
]
HOPPER_ROWS = [
    Variant(33, 32, 1, "codes", 128, out=BF16, gap=16),
    Variant(32, 64, 3, "records", 64),
]
ROWS += HOPPER_ROWS * HAS_GPU
VARIANTS = BLOCKS + ROWS


class TopK(NamedTuple):
    """A variant of the top-k. `columns` selects binaries only through the chunk and the levels."""

    columns: int
    dtype: torch.dtype = FP32
    ranges: str = "starts ends"
    page_size: int | None = None
    offset: int = 0  # elements in front of each row of the logits and of `out`

    def __str__(self):
        flags = ["paged"] * bool(self.page_size) + ["offset"] * self.offset
        return "-".join([str(self.columns), _name(self.dtype), *self.ranges.split(), *flags])


TOP_KS = [
    SHORT := TopK(4096),
    BARE := TopK(4001, FP16, ""),
    HALF := TopK(8191, BF16, "ends", 3, offset=1),
    MIDDLE := TopK(16384),
    PAGED_LONG := TopK(40_000, ranges="ends", page_size=64),
    LONG := TopK(2**20),
]
