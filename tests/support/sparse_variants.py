"""The variants of sparse MLA that the interpreter, the compiler and the GPU all go through."""

from typing import NamedTuple

import torch

from support.mla_stored import MXFP4, RECORD, V4
from support.mla_variants import BF16, FN, FNUZ, FP16


class Variant(NamedTuple):
    """All that selects a binary."""

    cache: torch.dtype | str = BF16
    heads: int = 16
    page_size: int | None = None  # of pages with a gap after each; None for [slots, width]
    lengths: bool = False
    sinks: bool = False
    query: torch.dtype = BF16
    rank: int = 512
    rope: int = 64
    apart: bool = False  # the RoPE parts are in tensors of their own

    def __str__(self):
        extras = [
            name if value is True else f"{name}={value}"
            for name, value in list(self._asdict().items())[2:]
            if value != self._field_defaults[name]
        ]
        return "-".join([str(self.cache), str(self.heads), *extras]).replace("torch.", "")

    @property
    def on_hopper(self):
        return self.cache != FNUZ

    @property
    def width(self):
        return self.rank + self.rope


# DeepSeek-V3.2's prefill and decode, with all its heads and with an eighth of them.
MODEL = [
    PLAIN := Variant(),
    WIDE := Variant(heads=128),
    RECORDS := Variant(RECORD),
    WIDE_RECORDS := Variant(RECORD, 128),
]
VARIANTS = [
    *MODEL,
    OPTIONS := Variant(FN, 5, 3, lengths=True, sinks=True),
    PACKED := Variant(MXFP4, 12, 64, lengths=True),
    APART := Variant(FP16, 20, 53, sinks=True, query=FP16, rank=256, apart=True),
    Variant(RECORD, 32, 61, lengths=True),
    WIDE_OPTIONS := Variant(BF16, 72, 2, lengths=True, sinks=True, rope=0),
    Variant(MXFP4, 48, sinks=True),
    WIDE_FP8 := Variant(FN, 64, 16, lengths=True, query=FN),
    Variant(FN, 64, 16, lengths=True),
    FNUZ_CACHE := Variant(FNUZ, 1, rank=256, rope=0),
    V4_FEW := Variant(V4, 8, 64, lengths=True, sinks=True, rope=0),
    V4_WIDE := Variant(V4, 64, 2, lengths=True, sinks=True, rope=0),
]
# Those of a first cache, and the page size of a second one.
TWO_CACHES = [
    (V4_FEW, 2),
    (V4_FEW._replace(heads=24, page_size=1), 53),
    (V4_WIDE, 64),
    (V4_WIDE._replace(heads=128, lengths=False), 61),
    (Variant(BF16, 16, None, sinks=True, rope=0), 3),
    (Variant(BF16, 64, 5, lengths=True), None),
    (Variant(RECORD, 16, 64, lengths=True), 2),
]
