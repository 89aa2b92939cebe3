"""The cases of `bench mla-decode`: what one is, the work in it, and the published ones."""

import itertools
import random
from functools import partial
from typing import NamedTuple

import torch

from foveal.cache.formats import FORMATS, MX_BLOCK, MXFP4, RECORD

RANK, WIDTH = 512, 576
SOFTMAX_SCALE = WIDTH**-0.5
QUERIES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
LENGTHS = ("equal", "one-long", "log-uniform")


class Case(NamedTuple):
    batch: int
    keys: int  # the mean of the requests, with those of their query tokens
    lengths: str = "equal"
    page_size: int = 64  # 0 for contiguous keys, 1 for a page list, else a block table
    query: str = "bf16"
    spaced: bool = False  # an ordinary kernel runs between the calls, and is timed with them
    heads: int = 16
    tokens: int = 1  # of each request, under the causal mask
    cache: str = "fp8"
    batch_invariant: bool = False
    lse: bool = False

    def __str__(self) -> str:
        parts = [f"{self.batch} x {self.keys}", f"{self.heads} heads x {self.tokens}", self.cache]
        return ", ".join(parts + ["invariant"] * self.batch_invariant + ["LSE"] * self.lse)

    @property
    def is_basic(self) -> bool:
        """16 heads and one token over an FP8 cache, with no option."""
        return self == Case(*self[:6])

    @property
    def rows(self) -> int:
        return self.batch * self.tokens * self.heads

    def request_lengths(self) -> list[int]:
        """They add up to `batch * keys`. Log-uniform ones span a factor of 256."""
        weights = [1.0] * self.batch
        if self.lengths == "one-long":
            weights[0] = max(self.batch - 1, 1)
        elif self.lengths == "log-uniform":
            draw = random.Random(0)
            weights = [256 ** draw.random() for _ in weights]
        unit = self.batch * self.keys / sum(weights)
        ends = [0, *(round(unit * weight) for weight in itertools.accumulate(weights))]
        return [end - start for start, end in itertools.pairwise(ends)]

    def key_bytes(self) -> int:
        format = FORMATS[self.cache]
        scales = WIDTH // MX_BLOCK if format is MXFP4 else 0
        return format.stored_width(WIDTH) * format.dtypes[0].itemsize + scales

    def least_bytes(self) -> int:
        """Each key and query read once, and each result written once."""
        row = WIDTH * QUERIES[self.query].itemsize + RANK * 2 + 4 * self.lse
        return self.batch * self.keys * self.key_bytes() + self.rows * row

    def flops(self) -> int:
        """Of both products, for the pairs of a query and a key that the causal mask leaves."""
        pairs = 0
        for keys in self.request_lengths():
            seeing = min(self.tokens, keys)
            pairs += seeing * keys - seeing * (seeing - 1) // 2
        return 2 * pairs * self.heads * (WIDTH + RANK)

    def baselines(self) -> dict[str, "Case"]:
        """Foveal's own cases that show what this one's format or mode costs."""
        found = {}
        if self.cache in (MXFP4.name, RECORD.name):
            found["our FP8"] = self._replace(cache="fp8")
        if self.batch_invariant:
            found["default mode"] = self._replace(batch_invariant=False)
        return found


class Job(NamedTuple):
    case: Case
    backend: str
    group: str = ""  # of the published cases


class Group(NamedTuple):
    """Each variant is run at each batch size and length."""

    variants: list[Case]
    batches: tuple[int, ...] = (4, 32, 64, 256)
    keys: tuple[int, ...] = (1024, 8192)
    portable: tuple[Case, ...] = ()  # more variants, for that back end


_variant = partial(Case, 1, 1)
_BF16_AND_FP8 = _variant(cache="bf16"), _variant(query="fp8")
GROUPS = {
    "fp8": Group(
        [
            _variant(),
            _variant(page_size=1),
            _variant(query="fp8"),
            _variant(spaced=True),
            *(_variant(lengths=lengths) for lengths in LENGTHS[1:]),
        ],
        portable=(_variant(),),
    ),
    **{cache: Group([_variant(cache=cache)]) for cache in ("bf16", MXFP4.name, RECORD.name)},
    "invariant": Group([_variant(batch_invariant=True)]),
    "drafts": Group(
        [_variant(query="fp8", heads=8, tokens=4, lse=lse) for lse in (False, True)],
        batches=(64,),
        keys=(80000,),
    ),
    "wide": Group(
        [case._replace(heads=128, tokens=n) for case in _BF16_AND_FP8 for n in (1, 2)],
        batches=(128,),
        keys=(4096, 8192),
    ),
    "heads": Group(
        [case._replace(heads=n) for case in _BF16_AND_FP8 for n in (16, 32, 64, 128)],
        batches=(128,),
        keys=(4096,),
    ),
}
