"""The cases of `bench mla-decode`, and their inputs."""

import itertools
import math
import random
from typing import NamedTuple

import torch

from foveal.cache.batch import Batch
from foveal.cache.formats import Quantized
from foveal.cache.quantize import quantize
from foveal.mla import operands, reference

SOFTMAX_SCALE = operands.WIDTH**-0.5
QUERIES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}
ERROR_BOUNDS = {"bf16": 8e-3, "fp16": 1.5e-3, "fp8": 4e-2}
LENGTHS = ("equal", "one-long", "log-uniform")


class Case(NamedTuple):
    batch: int
    keys: int  # the mean of the requests
    lengths: str = "equal"
    page_size: int = 64  # 0 for contiguous keys, 1 for a page list, else a block table
    query: str = "bf16"
    spaced: bool = False  # an ordinary kernel runs between the calls, and is timed with them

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

    def least_bytes(self) -> int:
        """Each key and query read once, and each output written once."""
        row = operands.WIDTH * QUERIES[self.query].itemsize + operands.RANK.value * 2
        return self.batch * (self.keys * operands.WIDTH + operands.HEADS.value * row)


class Inputs(NamedTuple):
    """The op's tensors, with `out` left to the implementation."""

    q: torch.Tensor
    q_scale: torch.Tensor | None
    kv: torch.Tensor
    kv_scale: torch.Tensor
    indices: tuple[torch.Tensor | None, ...]

    def copy(self) -> "Inputs":
        def clone(x: torch.Tensor | None) -> torch.Tensor | None:
            return None if x is None else x.clone()

        indices = tuple(map(clone, self.indices))
        return Inputs(
            self.q.clone(), clone(self.q_scale), self.kv.clone(), self.kv_scale.clone(), indices
        )

    def arguments(self) -> tuple[torch.Tensor | Quantized, Quantized, Batch]:
        q = self.q if self.q_scale is None else Quantized(self.q, self.q_scale)
        return q, Quantized(self.kv, self.kv_scale), Batch(_indices=self.indices)

    def expected(self) -> torch.Tensor:
        """Float64 attention on the dequantised inputs."""
        x = operands.unpack((*self[:4], None, None, *self.indices))
        return reference.attend(x, SOFTMAX_SCALE)[0]


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Normal random values, in shuffled pages."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.bfloat16, device=device)

    def index(values: list[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=device)

    lengths, page_size = case.request_lengths(), max(case.page_size, 1)
    pages = [math.ceil(length / page_size) for length in lengths]
    order = torch.randperm(sum(pages), generator=generator, dtype=torch.int32, device=device)
    indptr = index([0, *itertools.accumulate(pages)])
    if case.page_size > 1:
        table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
        batch = Batch.paged(index(lengths), table)
    else:
        batch = Batch.indexed(indptr, order) if case.page_size else Batch.ragged(indptr)
    kv = normal(sum(pages), page_size, operands.WIDTH).to(torch.float8_e4m3fn)
    q, q_scale = normal(case.batch, operands.HEADS.value, operands.WIDTH), None
    if case.query == "fp8":
        quantized = quantize(q, "fp8", backend="reference")
        q, q_scale = quantized.data, quantized.scale
    kv_scale = torch.tensor([0.5], device=device)
    return Inputs(q.to(QUERIES[case.query]), q_scale, kv, kv_scale, batch._indices)
