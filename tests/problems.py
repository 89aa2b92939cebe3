"""MLA problems: logical queries and keys, laid out in memory, with an oracle of their own."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from machine import DEVICE

import foveal

BF16, FP16 = torch.bfloat16, torch.float16
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BOUNDS = {BF16: 8e-3, FP16: 1.5e-3, torch.float32: 1e-5}
WILD = 2147480000
SCALE = 1 / 24


class Variant(NamedTuple):
    """All that selects a binary, apart from `return_lse`."""

    kind: str = "paged"
    page_size: int = 64
    query: torch.dtype = BF16
    cache: torch.dtype = FN
    q_indptr: bool = False
    offset: int = 0  # bytes in front of each key; 16 keeps keys aligned, and 1 does not

    def __str__(self):
        dtypes = (str(dtype).removeprefix("torch.") for dtype in (self.query, self.cache))
        extras = ["q_indptr"] * self.q_indptr + [f"offset{self.offset}"] * bool(self.offset)
        return "-".join([f"{self.kind}{self.page_size}", *dtypes, *extras])

    @property
    def on_hopper(self):
        return FNUZ not in (self.query, self.cache) and self.offset % 16 == 0


PAGED, RAGGED, PAGE_LIST = Variant(), Variant("ragged", 1), Variant("indexed", 1)
KINDS = [RAGGED, PAGED, PAGE_LIST]

# The table that the interpreter, the compiler and the GPU all go through.
VARIANTS = [
    *KINDS,
    Variant(query=FP16),
    Variant("ragged", 1, FP16, offset=16),
    Variant("indexed", 1, FN, q_indptr=True),
    Variant("paged", 1, q_indptr=True),
    Variant("paged", 3, FN),
    Variant("paged", 16),
    Variant("paged", 128, FP16, offset=16),
    Variant("paged", 544),
    Variant("indexed", 4),
    Variant("indexed", 64, FP16, q_indptr=True),
    Variant("indexed", 1, FNUZ, FNUZ, q_indptr=True),
    Variant("paged", 16, BF16, FNUZ),
    Variant("paged", 64, offset=1),
]


def index(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(counts, first=0):
    return list(itertools.accumulate(counts, initial=first))


def scalar(value, device=DEVICE):
    return torch.tensor([value], dtype=torch.float32, device=device)


@dataclass
class Problem:
    variant: Variant
    q: torch.Tensor  # as stored
    keys: list  # each request's [length, 576], as stored
    q_scale: float = 0.3  # of an FP8 query
    kv_scale: float = 0.37
    softmax_scale: float = SCALE

    def with_keys(self, keys, **changes):
        return replace(self, keys=[k.to(self.variant.cache) for k in keys], **changes)

    def lay_out(self, poison=True, device=DEVICE):
        """(q, kv, batch). With poison, all memory that no request owns is NaN or a wild index."""
        kind, page_size, query, cache, with_q_indptr, offset = self.variant
        lengths = [len(k) for k in self.keys]
        counts = [-(-length // page_size) for length in lengths]
        used = sum(counts)
        order = 2 + (torch.arange(used) if kind == "ragged" else torch.randperm(used + 1)[:used])
        nan = 0x80 if cache == FNUZ else 0x7F
        pool = torch.full((used + 5, page_size, 576 + offset), nan * poison, dtype=torch.uint8)
        owned = order.split(counts)
        for keys, pages in zip(self.keys, owned, strict=True):
            at = torch.arange(len(keys))
            pool[pages[at // page_size], at % page_size, offset:] = keys.view(torch.uint8)
        data = pool.to(device)[..., offset:].view(cache)

        wild = WILD * poison
        rows = {"q_indptr": index(range(len(lengths) + 1), device)} if with_q_indptr else {}
        if kind == "ragged":
            batch = foveal.Batch.ragged(index(offsets(counts, 2), device), **rows)
        elif kind == "paged":
            table = torch.full((len(lengths), max(counts, default=0) + 2), wild, dtype=torch.int32)
            for row, pages in zip(table, owned, strict=True):
                row[: len(pages)] = pages
            batch = foveal.Batch.paged(index(lengths, device), table.to(device), **rows)
        else:
            last = [(length - 1) % page_size + 1 if length else wild for length in lengths]
            batch = foveal.Batch.indexed(
                index(offsets(counts, 1), device),
                index([wild, *order.tolist(), wild], device),
                index(last, device) if page_size > 1 else None,
                **rows,
            )
        q = self.q.to(device)
        if query.itemsize == 1:
            q = foveal.Quantized(q, scalar(self.q_scale, device))
        return q, foveal.Quantized(data, scalar(self.kv_scale, device)), batch

    def expected(self):
        """Float64 attention on the dequantised inputs, and its LSE."""
        q = self.q.to(DEVICE).double()
        if self.variant.query.itemsize == 1:
            q *= scalar(self.q_scale).double()
        out, lse = q.new_zeros(len(q), 16, 512), q.new_full((len(q), 16), -torch.inf)
        for row, stored in enumerate(self.keys):
            if len(stored):
                keys = stored.to(DEVICE).double() * scalar(self.kv_scale).double()
                scores = q[row] @ keys.T * self.softmax_scale
                lse[row] = scores.logsumexp(1)
                out[row] = (scores - lse[row, :, None]).exp() @ keys[:, :512]
        return out, lse

    def decode(self, backend, arguments=None, **options):
        options = {"softmax_scale": self.softmax_scale, "return_lse": True, **options}
        return foveal.mla_decode(*(arguments or self.lay_out()), backend=backend, **options)

    def check(self, backend, arguments=None, **options):
        result = self.decode(backend, arguments, **options)
        assert_close(result, self.expected())
        return result


def random_problem(lengths, variant=PAGED, q_gain=1.0):
    q = torch.randn(len(lengths), 16, 576) * (
        q_gain / 0.3 if variant.query.itemsize == 1 else q_gain
    )
    keys = (torch.randn(sum(lengths), 576) * 2.7).to(variant.cache).split(list(lengths))
    return Problem(variant, q.to(variant.query), list(keys))


def assert_rows_close(out, expected):
    """Each row's relative L2 error is within its dtype's bound; a row of zeros must be exact."""
    assert out.shape == expected.shape
    error, size = (out.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= BOUNDS[out.dtype] * size).all(), (
        f"worst error {(error / size).nan_to_num(-1).max()}"
    )


def assert_close(result, expected):
    (out, lse), (expected_out, expected_lse) = result, expected
    assert_rows_close(out, expected_out)
    assert lse.dtype == torch.float32
    assert torch.equal(lse.isneginf(), expected_lse.isneginf())
    live = ~expected_lse.isneginf()
    assert ((lse - expected_lse)[live].abs() <= 1e-3 * expected_lse[live].abs().clamp_min(1)).all()


def assert_same(result, other):
    for a, b in zip(result, other, strict=True):
        assert torch.equal(a, b)
