"""The variants of paged attention that the interpreter, the compiler and the GPU all go through.

A binary takes about 10 s to build, so tests that launch kernels keep to this table.
"""

from typing import NamedTuple

import torch

from support.mla_variants import BF16, FN, FNUZ, FP16


class Variant(NamedTuple):
    """Tests may change `layout` and `per_head`, and use `with_heads`: those keep the binary."""

    rows: int | None  # block_m, whatever the batch; None leaves the choice to the heuristics
    kind: str
    page_size: int
    size: int
    query: torch.dtype = BF16
    cache: torch.dtype = BF16
    features: str = "lse"  # of "lse softcap slopes sinks tree spans causal calibrated"
    fp8_out: bool = False
    q_indptr: bool = True
    offset: int = 0  # elements in front of each row of the cache
    invariant: bool = False
    group: int = 4
    kv_heads: int = 2
    layout: str = "NHD"  # or "HND", or "joined": a page has its keys and then its values
    per_head: bool = False  # the scales of an FP8 cache
    v_size: int | None = None  # if it is not `size`
    int4: str = ""  # "k", "v" or "kv": these are in int4, and `cache` is the FP8 of any other
    scales_by_head: bool = True  # int4: in a page, a head's scales are neighbours

    def __str__(self):
        dtypes = (str(dtype).removeprefix("torch.") for dtype in (self.query, self.cache))
        flags = [name for name in ("fp8_out", "offset", "invariant") if getattr(self, name)]
        sizes = f"rows{self.rows}", f"{self.kind}{self.page_size}", f"d{self.size}"
        flags += [f"v{self.v_size}"] * bool(self.v_size)
        flags += [f"int4{self.int4}"] * bool(self.int4) + ["strided"] * (not self.scales_by_head)
        return "-".join([*sizes, *dtypes, *self.features.split(), *flags])

    def with_heads(self, group, kv_heads):
        """Take about this many KV heads, but keep the power of two that m16 packs them by."""
        if self.rows not in (64, 128):
            power = self.kv_heads & -self.kv_heads
            kv_heads = power * (kv_heads // power | 1)
        return self._replace(group=group, kv_heads=kv_heads)

    def has(self, feature):
        return feature in self.features.split()

    @property
    def heads(self):
        return self.group * self.kv_heads

    @property
    def out_size(self):
        return self.v_size or self.size

    @property
    def stored_size(self):
        """Keys and values are slices of rows this wide."""
        return max(self.size, self.out_size)

    @property
    def has_fp8_products(self):
        """Whether Hopper runs its `Q K^T` on the FP8 tensor cores."""
        is_plain = not any(map(self.has, ("lse", "softcap", "slopes"))) and not self.invariant
        is_plain &= "k" not in self.int4
        return self.rows in (64, 128) and self.query == self.cache == FN and is_plain

    @property
    def on_hopper(self):
        is_too_wide = self.size > 256 and self.rows < 128
        return self.cache != FNUZ and not self.offset and not is_too_wide


_MODIFIERS = "lse softcap slopes sinks"
_ALL = f"{_MODIFIERS} tree"

# They differ only in block_m, so they have the binary for whatever the heuristics choose.
PLAIN = [
    DECODE := Variant(16, "paged", 16, 128),
    DRAFTS := Variant(32, "paged", 16, 128, group=7, layout="HND"),
    LONG_DRAFTS := Variant(64, "paged", 16, 128, group=5),
    PREFILL := Variant(128, "paged", 16, 128, group=3, layout="joined"),
]
ANY_BLOCK_M = PREFILL._replace(rows=None)
# Each block_m with every feature. Neutral values leave any one of them alone.
TREES = [
    Variant(16, "indexed", 3, 80, FP16, FP16, _ALL, group=3, kv_heads=4, layout="HND"),
    Variant(32, "paged", 64, 64, BF16, FN, _ALL, group=12, layout="joined", per_head=True),
    Variant(128, "ragged", 1, 40, BF16, BF16, _ALL, group=7),
]
# Likewise without a tree, which needs `causal`.
MODIFIED = [
    Variant(16, "ragged", 1, 256, BF16, BF16, _MODIFIERS, group=1, kv_heads=3, layout="HND"),
    Variant(32, "paged", 544, 128, FN, FN, _MODIFIERS, fp8_out=True, group=32, kv_heads=1),
    Variant(128, "indexed", 1, 72, FP16, FN, _MODIFIERS, group=16, per_head=True),
]
INVARIANT = [
    Variant(128, "paged", 16, 128, invariant=True),
    Variant(128, "indexed", 64, 64, FN, FN, _ALL, invariant=True, group=3, per_head=True),
]
UNEQUAL_SIZES = [
    Variant(16, "paged", 16, 192, features="lse sinks", group=16, v_size=128),
    Variant(128, "paged", 16, 192, features="lse sinks", group=16, v_size=128),
    Variant(16, "indexed", 3, 192, BF16, FN, v_size=120, per_head=True),
    Variant(128, "indexed", 3, 192, BF16, FN, v_size=120, per_head=True),
    Variant(128, "paged", 64, 40, FP16, FP16, "", v_size=96, layout="HND"),
]
# Tokens that see later keys.
AHEAD = [
    Variant(16, "paged", 16, 128, features="lse spans causal", group=1),
    Variant(128, "paged", 16, 256, features="lse spans", group=2),
    Variant(128, "paged", 64, 128, BF16, FN, "lse spans causal softcap slopes"),
    Variant(128, "ragged", 1, 64, features="causal", q_indptr=False),
]
# Hopper takes these with half of V at a time.
HALVED = [
    Variant(128, "paged", 16, 512, features="lse spans softcap sinks"),
    Variant(128, "indexed", 1, 512, FP16, FP16, "", fp8_out=True),
    Variant(128, "paged", 64, 512, BF16, FN, "softcap"),
]
INT4 = [
    INT4_DECODE := Variant(8, "paged", 16, 128, BF16, FN, "calibrated", kv_heads=8, int4="kv"),
    INT4_PREFILL := INT4_DECODE._replace(rows=128, kv_heads=2, layout="HND"),
    INT4_DRAFTS := Variant(32, "paged", 64, 128, BF16, FN, "", group=7, int4="kv"),
    INT4_TREE := Variant(16, "indexed", 3, 64, FP16, FN, f"{_ALL} calibrated", int4="kv"),
    INT4_MODIFIED := Variant(128, "ragged", 1, 64, FP16, FN, f"{_MODIFIERS} calibrated", int4="kv"),
    INT4_VALUES := Variant(16, "paged", 16, 128, BF16, FN, kv_heads=1, per_head=True, int4="v"),
    INT4_KEYS := Variant(128, "paged", 16, 128, FN, FN, "lse spans calibrated", int4="k"),
    Variant(8, "paged", 16, 64, BF16, FN, "sinks calibrated", group=8, kv_heads=8, int4="kv"),
    Variant(8, "paged", 16, 256, BF16, FN, "lse calibrated", kv_heads=1, int4="kv"),
    Variant(8, "indexed", 2, 128, BF16, FN, "softcap tree", kv_heads=3, int4="v"),
    Variant(8, "paged", 64, 64, FP16, FN, "slopes", kv_heads=1, int4="k"),
    Variant(16, "paged", 16, 128, BF16, FN, "", group=12, kv_heads=4, int4="kv"),
    Variant(16, "paged", 48, 256, BF16, FN, "", fp8_out=True, int4="kv", scales_by_head=False),
    Variant(32, "paged", 16, 64, FN, FN, "softcap calibrated", kv_heads=3, int4="k"),
    Variant(64, "paged", 64, 128, BF16, FN, "", group=5, int4="kv"),
    Variant(128, "paged", 64, 64, BF16, FN, "sinks calibrated", group=8, int4="kv"),
    Variant(128, "paged", 16, 256, BF16, FN, "", int4="kv", scales_by_head=False),
    Variant(128, "paged", 16, 128, BF16, FN, "", int4="k"),
    Variant(128, "paged", 16, 128, FN, FN, "", per_head=True, int4="v"),
    Variant(128, "indexed", 3, 128, BF16, FN, "", int4="v"),
    INT4_DECODE._replace(features="lse calibrated", kv_heads=2, layout="joined"),
    INT4_INVARIANT := Variant(128, "paged", 16, 128, BF16, FN, invariant=True, int4="kv"),
]
BOTH_KERNELS = [
    *INT4,
    *UNEQUAL_SIZES,
    *AHEAD,
    *HALVED,
    *PLAIN,
    *TREES,
    *MODIFIED,
    *INVARIANT,
    FP8_DECODE := Variant(16, "paged", 64, 128, BF16, FN, "", q_indptr=False, group=16, kv_heads=1),
    TINY_HEADS := Variant(16, "paged", 1, 8, FN, FN, "", fp8_out=True, kv_heads=4, per_head=True),
    Variant(16, "paged", 16, 64, features="sinks", group=8, kv_heads=8, layout="joined"),
    Variant(32, "indexed", 16, 40, FP16, FP16, "lse slopes", q_indptr=False, group=1),
    WIDE_HEADS := Variant(128, "paged", 544, 256, FP16, FP16, "lse softcap", group=1),
    FP8_PREFILL := Variant(128, "paged", 64, 128, BF16, FN, "", group=32, layout="HND"),
    Variant(128, "paged", 3, 256, FN, FN, "sinks", fp8_out=True, q_indptr=False, group=12),
    FP8_PRODUCTS := Variant(128, "paged", 16, 128, FN, FN, "", per_head=True),
    SMALL_HEADS := Variant(128, "paged", 16, 64, features="sinks", group=8),
    Variant(128, "indexed", 48, 48, FP16, FN, "", group=5, layout="joined"),
    # One consumer warpgroup. The portable kernel has no binaries of its own for these.
    *(x._replace(rows=64) for x in (TREES[2], WIDE_HEADS, FP8_PREFILL)),
    FP8_DRAFTS := FP8_PRODUCTS._replace(rows=64),
]
PORTABLE_ONLY = [
    FNUZ_CACHE := Variant(16, "paged", 16, 128, FNUZ, FNUZ, per_head=True),
    UNALIGNED := Variant(128, "paged", 64, 64, offset=1),
    Variant(16, "paged", 16, 512, features="lse spans"),
]
VARIANTS = BOTH_KERNELS + PORTABLE_ONLY
# Hopper's m128 kernel has other warps, registers and stages for each of these, and for each loop.
M128_SHAPES = [
    Variant(rows, "paged", page_size, size, query, cache, "")
    for rows in (128, 64)
    for size in (48, 128, 256)
    for query, cache in ((BF16, BF16), (BF16, FN), (FN, FN))
    for page_size in (16, 1)
]
M128_WINDOWS = {"long": None, "short": (100, 0)}
MEMCHECKED = [
    DECODE,
    *TREES,
    PREFILL,
    TINY_HEADS,
    MODIFIED[2],
    INVARIANT[1],
    FP8_PRODUCTS,
    FP8_DRAFTS,
    INT4_DECODE,
    INT4_PREFILL,
    INT4_TREE,
]
