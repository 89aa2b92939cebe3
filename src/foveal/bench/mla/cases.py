"""The cases of `bench mla-decode`: what one is, the work in it, and the published ones."""

from functools import partial
from typing import NamedTuple

import torch

from foveal.bench.cases import Grid, causal_pairs, mode_names, spread
from foveal.bench.timing import table_bytes
from foveal.formats import FORMATS, MXFP4, RECORD

RANK, WIDTH = 512, 576
SOFTMAX_SCALE = WIDTH**-0.5
QUERIES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}


class Case(NamedTuple):
    batch: int
    keys: int  # the mean of the requests, with those of their query tokens
    lengths: str = "equal"
    page_size: int = 64  # 0 for contiguous keys, 1 for a page list, else a block table
    query: str = "bf16"
    spaced: bool = False
    heads: int = 16
    tokens: int = 1  # of each request, under the causal mask
    cache: str = "fp8"
    batch_invariant: bool = False
    lse: bool = False

    def __str__(self) -> str:
        parts = [self.shape, f"{self.heads} heads x {self.tokens}", self.cache]
        return ", ".join(parts + ["invariant"] * self.batch_invariant + ["LSE"] * self.lse)

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        return f"{self.heads} x {self.tokens}" + ", LSE" * self.lse

    @property
    def is_basic(self) -> bool:
        """16 heads and one token over an FP8 cache, with no option."""
        return self == Case(*self[:6])

    def variant(self, is_basic: bool) -> list[str]:
        parts = [] if is_basic else [f"{self.cache} cache"]
        parts += f"page {self.page_size}" if self.page_size else "contiguous", f"{self.query} query"
        return parts + mode_names(self.lengths, self.spaced, self.batch_invariant)

    @property
    def rows(self) -> int:
        return self.batch * self.tokens * self.heads

    def request_lengths(self) -> list[int]:
        return spread(self.batch, self.keys, self.lengths)

    def key_bytes(self) -> int:
        format = FORMATS[self.cache]
        scales = format.scale_count(WIDTH) if format.traits.scales_apart else 0
        return format.stored_width(WIDTH) * format.dtypes[0].itemsize + scales

    def least_bytes(self) -> int:
        row = WIDTH * QUERIES[self.query].itemsize + RANK * 2 + 4 * self.lse
        return self.batch * self.keys * self.key_bytes() + self.rows * row

    def needed_bytes(self) -> int:
        """A cache is drawn in bfloat16 and then converted, and outputs are compared in float64."""
        keys = self.batch * (self.keys + self.page_size)
        columns = max(self.request_lengths()) // self.page_size + 1 if self.page_size > 1 else 0
        table = table_bytes(self.batch, columns, self.least_bytes())
        return keys * (2 * WIDTH + self.key_bytes()) + self.rows * 16 * WIDTH + table

    def flops(self) -> int:
        pairs = sum(causal_pairs(self.tokens, keys) for keys in self.request_lengths())
        return 2 * pairs * self.heads * (WIDTH + RANK)

    def baselines(self) -> dict[str, "Case"]:
        found = {}
        if self.cache in (MXFP4.name, RECORD.name):
            found["our FP8"] = self._replace(cache="fp8")
        if self.batch_invariant:
            found["default mode"] = self._replace(batch_invariant=False)
        return found

    def drawn(self) -> "Case":
        return self._replace(batch_invariant=False, lse=False, spaced=False)


_variant = partial(Case, 1, 1)
_FP8 = [
    _variant(),
    _variant(page_size=1),
    _variant(query="fp8"),
    _variant(spaced=True),
    _variant(lengths="one-long"),
    _variant(lengths="log-uniform"),
]
_DRAFTS = [_variant(query="fp8", heads=8, tokens=4, lse=lse) for lse in (False, True)]
_BF16_AND_FP8 = _variant(cache="bf16"), _variant(query="fp8")
_WIDE = [case._replace(heads=128, tokens=n) for case in _BF16_AND_FP8 for n in (1, 2)]
_HEADS = [case._replace(heads=n) for case in _BF16_AND_FP8 for n in (16, 32, 64, 128)]
GROUPS = {
    "fp8": [Grid(_FP8), Grid([_variant()], backend="portable")],
    **{cache: [Grid([_variant(cache=cache)])] for cache in ("bf16", MXFP4.name, RECORD.name)},
    "invariant": [Grid([_variant(batch_invariant=True)])],
    "drafts": [Grid(_DRAFTS, (64,), (80000,))],
    "wide": [Grid(_WIDE, (128,), (4096, 8192))],
    "heads": [Grid(_HEADS, (128,), (4096,))],
}
