"""The cases of `bench prefill`: what one is, the work in it, and the published ones."""

import random
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch

from foveal.bench.cases import Grid, causal_pairs, mode_names, spread
from foveal.formats import FORMATS

DTYPES = ("bf16", "fp16", "fp8")
FA3, CUDNN, FLASH = "FA3", "SDPA cuDNN", "SDPA flash"


class Case(NamedTuple):
    """Whole prompts: each key has its token."""

    batch: int
    keys: int  # the mean of the prompts, or the most if there is a `shortest`
    heads: int = 32
    kv_heads: int = 32
    head_size: int = 128
    value_size: int = 128
    rope_size: int = 0  # the last so many of the keys' columns are a tensor that all heads share
    dtype: str = "bf16"
    lengths: str = "equal"
    shortest: int = 0  # unless it is 0, lengths are uniform from this to `keys`
    causal: bool = True
    window: int = 0  # the keys that a token sees, with its own; 0 for all
    backward: bool = False  # and not the forward
    spaced: bool = False

    def __str__(self) -> str:
        return ", ".join([self.shape, self.queries, *self.variant(False)])

    @property
    def shape(self) -> str:
        shortest = f"{self.shortest} to " * (self.shortest > 0)
        return f"{self.batch} x {shortest}{self.keys}"

    @property
    def queries(self) -> str:
        kv_heads = f"/{self.kv_heads}" * (self.kv_heads != self.heads)
        value_size = f"/{self.value_size}" * (self.value_size != self.head_size)
        parts = [f"{self.heads}{kv_heads} x {self.head_size}{value_size}"]
        parts += [f"k_rope {self.rope_size}"] * (self.rope_size > 0)
        parts += ["non-causal"] * (not self.causal)
        return ", ".join(parts + [f"window {self.window}"] * (self.window > 0))

    @property
    def is_basic(self) -> bool:
        return False

    def variant(self, is_basic: bool) -> list[str]:
        return [self.dtype, *["backward"] * self.backward, *mode_names(self.lengths, self.spaced)]

    @property
    def is_ragged(self) -> bool:
        return self.shortest > 0 or self.lengths != "equal"

    @property
    def in_dtype(self) -> torch.dtype:
        return FORMATS[self.dtype].dtypes[0]

    @property
    def out_dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.dtype == "fp8" else self.in_dtype

    def prompts(self) -> list[int]:
        """Their lengths."""
        if not self.shortest:
            return spread(self.batch, self.keys, self.lengths)
        draw, choices = random.Random(0), self.keys - self.shortest + 1
        return [self.shortest + int(draw.random() * choices) for _ in range(self.batch)]

    def least_bytes(self) -> int:
        """A backward reads the inputs and the output, and as much again is their gradients."""
        kv = self.kv_heads * (self.head_size - self.rope_size + self.value_size) + self.rope_size
        token = (self.heads * self.head_size + kv) * self.in_dtype.itemsize
        token += self.heads * self.value_size * self.out_dtype.itemsize
        return sum(self.prompts()) * token * (2 if self.backward else 1)

    def needed_bytes(self) -> int:
        """All the rivals' outputs exist at once. The check holds one prompt's keys in float64."""
        check = 16 * max(self.prompts()) * self.kv_heads * (self.head_size + self.value_size)
        return 6 * self.least_bytes() + check

    def flops(self) -> int:
        """A backward has five products: the scores again, and one for each gradient."""
        pairs = sum(
            causal_pairs(n, n, self.window) if self.causal else n * n for n in self.prompts()
        )
        with_keys, with_values = (3, 2) if self.backward else (1, 1)
        return 2 * pairs * self.heads * (with_keys * self.head_size + with_values * self.value_size)

    def baselines(self) -> dict[str, "Case"]:
        return {"our bf16": self._replace(dtype="bf16")} if self.dtype == "fp8" else {}

    def drawn(self) -> "Case":
        return self._replace(spaced=False)


_variant = partial(Case, 1, 1)
_PLAIN = _variant()
_MLA, _WIDE_MLA = (_variant(heads, heads, 192) for heads in (16, 128))
_OPTIONS = [
    _MLA._replace(rope_size=64),
    _variant(head_size=64, value_size=64),
    _variant(heads=16, kv_heads=16, head_size=256, value_size=256),
    _variant(kv_heads=8),
    _variant(causal=False),
    _variant(window=1024),
]
_SHAPES = (8, 1024), (2, 4096), (1, 16384)


def _grids(
    variants: Sequence[Case],
    peers: tuple[str, ...],
    shapes: Sequence[tuple[int, int]] = _SHAPES,
    backend: str | None = None,
) -> list[Grid]:
    return [
        Grid([case], (batch,), (keys,), backend, peers=peers)
        for case in variants
        for batch, keys in shapes
    ]


GROUPS = {
    "dense": _grids([_PLAIN, _MLA, _WIDE_MLA], (FA3, CUDNN)),
    "ragged": [Grid([_MLA._replace(shortest=64)], (4, 16, 64), (2048,), peers=(FA3,))],
    "options": _grids(_OPTIONS, (FA3,), [(2, 4096)]),
    "fp8": _grids([case._replace(dtype="fp8") for case in (_PLAIN, _MLA)], (FA3,), _SHAPES[::2]),
    "portable": _grids([_PLAIN], (FLASH,), backend="portable"),
    "portable-mla": _grids([_MLA], (CUDNN,), backend="portable"),
    "memory": [Grid([_MLA], (1,), (16384, 163840), if_it_fits=True, peers=(FA3,))],
    "backward": _grids([_variant(backward=True)], (FLASH,), backend="portable"),
}
