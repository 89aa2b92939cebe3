"""The cases of `bench paged`: what one is, the work in it, and the published ones."""

import math
from functools import partial
from typing import NamedTuple

import torch

from foveal.bench.cases import Grid, causal_pairs, mode_names, spread
from foveal.bench.timing import table_bytes
from foveal.formats import FORMATS

CACHES, LAYOUTS = ("bf16", "fp16", "fp8"), ("NHD", "HND")
CHUNK_TOKENS = 1024


class Request(NamedTuple):
    tokens: int
    keys: int  # with those of its tokens
    first_key: int  # that any of them sees


class Case(NamedTuple):
    batch: int
    keys: int  # the mean of the requests, with those of `tokens`, but without `chunk_tokens`
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    tokens: int = 1  # of each request that is not a chunk
    chunks: int = 0  # the first so many requests add `chunk_tokens` to their keys
    chunk_tokens: int = 0
    lengths: str = "equal"
    page_size: int = 16
    cache: str = "bf16"
    layout: str = "NHD"
    window: int = 0  # the keys that a token sees, with its own; 0 for all
    batch_invariant: bool = False
    spaced: bool = False

    def __str__(self) -> str:
        parts = [self.shape, self.queries, self.cache]
        return ", ".join(parts + ["invariant"] * self.batch_invariant)

    @property
    def shape(self) -> str:
        tokens = f", {self.tokens} tokens" * (self.tokens > 1)
        chunks = f", {self.chunks} chunks of {self.chunk_tokens}" * (self.chunks > 0)
        return f"{self.batch} x {self.keys}{tokens}{chunks}"

    @property
    def queries(self) -> str:
        return f"{self.heads}/{self.kv_heads} x {self.head_size}"

    @property
    def is_basic(self) -> bool:
        return False

    def variant(self, is_basic: bool) -> list[str]:
        parts = [f"{self.cache} cache", f"page {self.page_size}"]
        parts += [self.layout] * (self.layout != "NHD")
        parts += [f"window {self.window}"] * (self.window > 0)
        return parts + mode_names(self.lengths, self.spaced, self.batch_invariant)

    @property
    def query(self) -> str:
        return "fp16" if self.cache == "fp16" else "bf16"

    @property
    def cache_dtype(self) -> torch.dtype:
        return FORMATS[self.cache].dtypes[0]

    @property
    def total_tokens(self) -> int:
        return self.chunks * self.chunk_tokens + (self.batch - self.chunks) * self.tokens

    @property
    def most_tokens(self) -> int:
        return max(self.chunk_tokens, self.tokens if self.batch > self.chunks else 0)

    def requests(self) -> list[Request]:
        found = []
        for nth, keys in enumerate(spread(self.batch, self.keys, self.lengths)):
            tokens = self.tokens
            if nth < self.chunks:
                tokens, keys = self.chunk_tokens, keys + self.chunk_tokens
            first_key = max(keys - tokens - self.window + 1, 0) if self.window else 0
            found.append(Request(tokens, keys, first_key))
        return found

    def pages(self) -> list[range]:
        """Each request's columns of the block table that hold keys which it sees."""
        size = self.page_size
        return [range(x.first_key // size, math.ceil(x.keys / size)) for x in self.requests()]

    def _bytes(self, keys: int, key_itemsize: int, token_itemsize: int) -> int:
        tokens = self.total_tokens * self.heads * token_itemsize
        return 2 * self.head_size * (keys * self.kv_heads * key_itemsize + tokens)

    def least_bytes(self) -> int:
        keys = sum(x.keys - x.first_key for x in self.requests())
        return self._bytes(keys, self.cache_dtype.itemsize, 2)

    def needed_bytes(self) -> int:
        """The check holds one request in float64, twice over, and outputs in float32.

        It also lists that request's positions, even those that a window has left behind.
        """
        pages = list(map(len, self.pages()))
        cache = self._bytes(sum(pages) * self.page_size, self.cache_dtype.itemsize, 10)
        longest = max(request.keys for request in self.requests())
        table = table_bytes(self.batch, math.ceil(longest / self.page_size), self.least_bytes())
        return cache + table + self._bytes(max(pages) * self.page_size, 16, 0) + 8 * longest

    def flops(self) -> int:
        pairs = sum(causal_pairs(x.tokens, x.keys, self.window) for x in self.requests())
        return 4 * pairs * self.heads * self.head_size

    def baselines(self) -> dict[str, "Case"]:
        found = {}
        if self.cache == "fp8":
            found["our bf16"] = self._replace(cache="bf16")
        if self.batch_invariant:
            found["default mode"] = self._replace(batch_invariant=False)
        return found

    def drawn(self) -> "Case":
        return self._replace(batch_invariant=False, spaced=False)


_variant = partial(Case, 1, 1)
_LONG = _variant(heads=64, head_size=64), _variant(heads=8)
_MIXED = _variant(chunks=2, chunk_tokens=CHUNK_TOKENS)


def _decodes(cache: str) -> list[Grid]:
    return [
        Grid([case._replace(cache=cache) for case in _LONG], (4, 32), (120000,)),
        Grid([_variant(cache=cache)], (64,), (4096,)),
    ]


def _and_portable(*grids: Grid) -> list[Grid]:
    return [*grids, *(grid._replace(backend="portable") for grid in grids)]


GROUPS = {
    "decode": _and_portable(*_decodes("bf16")),
    "short": _and_portable(Grid([_variant()], (1, 4, 16), (512, 2048, 4096))),
    "mixed": _and_portable(Grid([_MIXED], (64,), (4096,))),
    "fp8": [grid._replace(peers=()) for grid in _decodes("fp8")],
    "prefill": [Grid([_variant(tokens=n)], (batch,), (n,)) for batch, n in ((4, 2048), (1, 8192))],
    "invariant": [
        Grid([case._replace(batch_invariant=True) for case in (_variant(), _MIXED)], (64,), (4096,))
    ],
    "long": [Grid(_LONG, (64, 128, 256), (120000,), if_it_fits=True)],
}
