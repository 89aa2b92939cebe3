"""The variants of flash attention that the interpreter, the compiler and the GPU all go through.

A binary takes seconds to build, so tests that launch kernels keep to this table.
"""

from typing import NamedTuple

import torch

from support import mla_variants
from support.machine import INTERPRETING, IS_HOPPER
from support.mla_variants import BF16, FN, FNUZ, FP16

FP32 = torch.float32


class Variant(NamedTuple):
    """Tests may change the last three fields, because those do not select a binary."""

    size: int
    v_size: int
    dtype: torch.dtype = BF16
    ragged: bool = False
    features: str = "lse"  # of "lse softcap slopes sinks dropout"
    rope: int = 0  # the last columns of the keys, which come as `k_rope`
    out: torch.dtype | None = None  # None leaves the allocation to the call
    offset: int = 0  # elements in front of each row of the inputs
    halved: bool = False  # portable halves BLOCK_M as it does for few rows, whatever the batch
    short_loop: bool = False  # hopper takes its short loop wherever it can; otherwise it never does
    group: int = 1
    kv_heads: int = 2
    scales: str = ""  # the axes that FP8 scales have, of "requests heads"

    def __str__(self):
        dtypes = (str(dtype).removeprefix("torch.") for dtype in (self.dtype, self.out) if dtype)
        names = "ragged", "rope", "offset", "halved", "short_loop"
        flags = [name for name in names if getattr(self, name)]
        return "-".join([f"{self.size}x{self.v_size}", *dtypes, *flags, *self.features.split()])

    def has(self, feature):
        return feature in self.features.split()

    def with_heads(self, group, kv_heads):
        return self._replace(group=group, kv_heads=kv_heads)

    @property
    def lean(self):
        """The interpreter takes each head in turn, so there it gets only one."""
        return self.with_heads(1, 1) if INTERPRETING else self

    @property
    def heads(self):
        return self.group * self.kv_heads

    @property
    def is_fp8(self):
        return self.dtype.itemsize == 1

    @property
    def on_hopper(self):
        columns = self.size, self.v_size, self.rope, self.offset
        is_aligned = all(n * self.dtype.itemsize % 16 == 0 for n in columns)
        is_served = is_aligned and not self.has("dropout")
        return is_served and self.dtype in (BF16, FP16, FN)


def in_short_loop(some):
    return [x._replace(short_loop=True) for x in some if x.on_hopper]


def each(some, interpreted=None):
    """Parametrise a test, on Hopper for both loops. conftest.py drops the short one elsewhere."""
    return mla_variants.each([*some, *in_short_loop(some) * IS_HOPPER], interpreted)


_MODIFIERS = "lse softcap slopes sinks"

PLAIN = [
    MLA := Variant(192, 128, ragged=True, rope=64, kv_heads=3),
    DENSE := Variant(128, 128, group=3),
    SMALL := Variant(64, 64, FP16, ragged=True, halved=True, group=7, kv_heads=1),
    WIDE := Variant(256, 256, group=2, kv_heads=1),
]
# These have every score modifier. `Problem.neutral` lets a test keep just one in effect.
MODIFIED = [
    Variant(80, 80, FP16, True, _MODIFIERS, group=3, kv_heads=1),
    Variant(160, 40, BF16, False, _MODIFIERS, halved=True),
    Variant(256, 256, FN, True, _MODIFIERS, out=FP32, scales="heads"),
]
SCALED = [
    FP8 := Variant(128, 128, FN, features="", group=2, scales="requests heads"),
    FP8_MLA := Variant(192, 128, FN, True, rope=64, out=FP16, scales="requests"),
]
BOTH_KERNELS = [
    *PLAIN,
    *MODIFIED,
    *SCALED,
    Variant(192, 128, features=""),
    RAGGED := Variant(128, 128, ragged=True, features="", halved=True, group=2),
    WIDE_CAPPED := Variant(256, 256, FP16, True, "softcap", halved=True),
    TINY := Variant(8, 8, FP16, True, "slopes"),
    TALL := Variant(64, 192, features="lse sinks", rope=24),
    Variant(80, 96, FN, features="", out=BF16),
    SMALL_SINKS := Variant(64, 64, features="lse sinks", group=8, kv_heads=1),
    Variant(64, 48, FN, True, "", rope=32, scales="requests"),
]
FLOATS = [
    FLOAT := Variant(128, 128, FP32),
    FLOAT_MLA := Variant(192, 128, FP32, True, f"{_MODIFIERS} dropout", rope=64),
    Variant(256, 256, FP32, features=""),
    Variant(40, 136, FP32, True),
]
DROPOUTS = [
    DROPOUT := Variant(192, 128, features="lse dropout", group=2),
    WIDE_DROPOUT := Variant(256, 256, FP16, True, "lse dropout"),
]
PORTABLE_ONLY = [
    *FLOATS,
    *DROPOUTS,
    FP8_FNUZ := Variant(128, 128, FNUZ, True, scales="requests heads"),
    Variant(72, 40, FN, True, "sinks", rope=8),
    UNALIGNED := Variant(64, 64, offset=1),
    Variant(512, 512, group=4),
    Variant(512, 512, FN, True, "softcap sinks"),
]
VARIANTS = BOTH_KERNELS + PORTABLE_ONLY
# These are also run with an accumulator flush, for which portable has separate binaries.
FLUSHED = [MLA, SMALL, WIDE, FP8, MODIFIED[0], FLOAT]
MEMCHECKED = [MLA, DENSE, *MODIFIED, FP8, TINY, TALL, SMALL_SINKS, FLOAT_MLA, UNALIGNED]
