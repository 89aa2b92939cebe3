"""The variants of MLA decode that the interpreter, the compiler and the GPU all go through.

A binary takes about 8 s to build, so tests that launch kernels keep to this table.
"""

from typing import NamedTuple

import pytest
import torch

from support.machine import INTERPRETING
from support.mla_stored import MXFP4, RECORD

BF16, FP16 = torch.bfloat16, torch.float16
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz


class Variant(NamedTuple):
    """All that selects a binary, apart from `return_lse`, and the sizes that select BLOCK_M."""

    kind: str = "paged"
    page_size: int = 64
    query: torch.dtype = BF16
    cache: torch.dtype | str = FN
    q_indptr: bool = False  # with several tokens, the requests then differ in them
    offset: int = 0  # elements in front of each key; 16 keeps keys aligned, and 1 does not
    heads: int = 16
    tokens: int = 1
    kv_heads: int = 1
    rank: int = 512
    rope: int = 64
    apart: str = ""  # which of "q" and "kv" have their RoPE part in a tensor of its own
    mask: str = "causal"  # or "none", or "tree"
    invariant: bool = False
    has_window: bool = False  # and sinks

    def __str__(self):
        dtypes = (str(dtype).removeprefix("torch.") for dtype in (self.query, self.cache))
        extras = [
            name + ("" if value is True else f"={value}".replace(" ", "+"))
            for name, value in list(self._asdict().items())[4:]
            if value != self._field_defaults[name]
        ]
        return "-".join([f"{self.kind}{self.page_size}", *dtypes, *extras])

    @property
    def on_hopper(self):
        return self.cache != FNUZ and self.offset % 16 == 0

    @property
    def width(self):
        return self.rank + self.rope

    @property
    def group(self):
        return self.heads // self.kv_heads

    @property
    def config(self):
        """What the heads and a mean request's tokens decide about the binaries."""
        rows = self.group * self.tokens
        block_m = next((n for n in (16, 32) if (self.group if self.invariant else rows) <= n), 64)
        is_single = self.tokens == 1 and rows <= block_m and not (self.q_indptr and self.invariant)
        return block_m, rows > 16, rows > block_m, is_single and self.kv_heads == 1


PAGED, RAGGED, PAGE_LIST = Variant(), Variant("ragged", 1), Variant("indexed", 1)
KINDS = [RAGGED, PAGED, PAGE_LIST]

# Each format at each BLOCK_M of the Hopper kernels, with the other features spread over them. The
# hard cases run on all of these.
TILE_CONFIGS = [
    HALF := Variant(cache=BF16),
    RECORDS := Variant("indexed", 1, cache=RECORD, heads=12),
    PACKED := Variant("ragged", 1, cache=MXFP4),
    DRAFTS := Variant(query=FN, heads=8, tokens=4),
    APART := Variant("paged", 16, FP16, FP16, heads=20, apart="q kv"),
    TREE := Variant(cache=RECORD, heads=6, tokens=5, mask="tree"),
    PACKED_INVARIANT := Variant("indexed", 4, cache=MXFP4, q_indptr=True, heads=32, invariant=True),
    WIDE_HALF := Variant(cache=BF16, heads=128),
    WIDE_FP8 := Variant(query=FN, heads=64, tokens=2, mask="none"),
    Variant("paged", 3, cache=RECORD, heads=48),
    Variant("paged", 16, cache=MXFP4, heads=96, apart="kv"),
    INVARIANT := Variant(invariant=True),
]
# Between them, these and ONE_TOKEN have the binaries for any heads and tokens.
ANY_SHAPE = [
    Variant("paged", 1, q_indptr=True, heads=heads, tokens=tokens)
    for heads, tokens in ((1, 2), (16, 2), (32, 2), (128, 1))
]
ONE_TOKEN = [Variant("paged", 1, q_indptr=True, heads=heads) for heads in (5, 32, 64)]
WINDOWED = [
    x._replace(has_window=True)
    for x in (PAGED, APART, PACKED, TREE, WIDE_HALF, WIDE_FP8, PACKED_INVARIANT, ANY_SHAPE[2])
]
VARIANTS = [
    *WINDOWED,
    *KINDS,
    *TILE_CONFIGS,
    *ANY_SHAPE,
    *ONE_TOKEN,
    FP16_QUERY := Variant(query=FP16),
    Variant("ragged", 1, FP16, offset=16),
    Variant("indexed", 1, FN, q_indptr=True),
    FP8_QUERY := Variant("paged", 3, FN),
    GROUPED := Variant("paged", 128, FP16, offset=16, heads=8, kv_heads=2, rope=0),
    Variant("paged", 544, FNUZ, BF16, heads=4, tokens=3, rank=256),
    Variant("indexed", 4),
    WIDE_TREE := Variant(
        "indexed", 64, FP16, q_indptr=True, heads=20, tokens=17, mask="tree", apart="q"
    ),
    Variant(
        "ragged", 1, FP16, FP16, q_indptr=True, heads=126, tokens=5, kv_heads=3, rank=256, rope=0
    ),
    Variant("ragged", 1, cache=MXFP4, heads=6, tokens=2, kv_heads=2, rank=256, rope=0),
    Variant(cache=MXFP4, heads=64, rank=256),
    WIDE_CAUSAL := WIDE_FP8._replace(mask="causal"),
    WIDE_INVARIANT := Variant(cache=BF16, q_indptr=True, heads=128, invariant=True),
    Variant("indexed", 1, FNUZ, FNUZ, q_indptr=True),
    FNUZ_CACHE := Variant("paged", 16, BF16, FNUZ),
    UNALIGNED := Variant(offset=1),
    Variant(cache=RECORD, offset=1),
]


def each(variants, interpreted=None):
    """Parametrises `variant`. The interpreter takes 0.1 s a tile, so it may get only some."""
    slow = pytest.mark.skip(reason="slow in the interpreter")
    skipped = set(variants) - set(interpreted) if INTERPRETING and interpreted is not None else ()
    cases = [pytest.param(x, id=str(x), marks=[slow] * (x in skipped)) for x in variants]
    return pytest.mark.parametrize("variant", cases)
