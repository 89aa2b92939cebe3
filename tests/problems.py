"""MLA problems: logical queries and keys, laid out in memory, with an oracle of their own."""

import itertools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from machine import DEVICE
from stored import MXFP4, RECORD, decode, encode

import foveal

BF16, FP16 = torch.bfloat16, torch.float16
FN, FNUZ = torch.float8_e4m3fn, torch.float8_e4m3fnuz
BOUNDS = {BF16: 8e-3, FP16: 1.5e-3, torch.float32: 1e-5}
WILD = 2147480000
SCALE = 1 / 24


class Variant(NamedTuple):
    """All that selects a binary, apart from `return_lse`, and the sizes that select a rung."""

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


PAGED, RAGGED, PAGE_LIST = Variant(), Variant("ragged", 1), Variant("indexed", 1)
KINDS = [RAGGED, PAGED, PAGE_LIST]

# Each format on each rung of the Hopper kernels, with the other features spread over them. The
# hard cases run on all of these.
DRAFTS = Variant(query=FN, heads=8, tokens=4)
RUNGS = [
    Variant(cache=BF16),
    Variant("indexed", 1, cache=RECORD, heads=12),
    Variant("ragged", 1, cache=MXFP4),
    DRAFTS,
    Variant("paged", 16, FP16, FP16, heads=20, apart="q kv"),
    Variant(cache=RECORD, heads=6, tokens=5, mask="tree"),
    Variant("indexed", 4, cache=MXFP4, q_indptr=True, heads=32, invariant=True),
    Variant(cache=BF16, heads=128),
    Variant(query=FN, heads=64, tokens=2, mask="none"),
    Variant("paged", 3, cache=RECORD, heads=48),
    Variant("paged", 16, cache=MXFP4, heads=96, apart="kv"),
    Variant(invariant=True),
]
# The table that the interpreter, the compiler and the GPU all go through.
VARIANTS = [
    *KINDS,
    *RUNGS,
    Variant(query=FP16),
    Variant("ragged", 1, FP16, offset=16),
    Variant("indexed", 1, FN, q_indptr=True),
    Variant("paged", 1, q_indptr=True, heads=1),
    Variant("paged", 3, FN),
    Variant("paged", 128, FP16, offset=16, heads=8, kv_heads=2, rope=0),
    Variant("paged", 544, FNUZ, BF16, heads=4, tokens=3, rank=256),
    Variant("indexed", 4),
    Variant("indexed", 64, FP16, q_indptr=True, heads=20, tokens=17, mask="tree", apart="q"),
    Variant(
        "ragged", 1, FP16, FP16, q_indptr=True, heads=126, tokens=5, kv_heads=3, rank=256, rope=0
    ),
    Variant("ragged", 1, cache=MXFP4, heads=6, tokens=2, kv_heads=2, rank=256, rope=0),
    Variant("indexed", 1, FNUZ, FNUZ, q_indptr=True),
    Variant("paged", 16, BF16, FNUZ),
    Variant("paged", 64, offset=1),
    Variant("paged", 64, cache=RECORD, offset=1),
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
    keys: list  # each request's [length, stored width], with an axis of KV heads if it has several
    q_scale: float = 0.3  # of an FP8 query
    kv_scale: float = 0.37  # of an FP8 cache
    softmax_scale: float = SCALE
    tokens: list | None = None  # of each request, if they differ
    tree: torch.Tensor | None = None

    def with_keys(self, keys, **changes):
        """`keys` are the values to store, before any `kv_scale`."""
        return replace(self, keys=[encode(k.float(), self.variant.cache) for k in keys], **changes)

    def token_counts(self):
        return [self.variant.tokens] * len(self.keys) if self.tokens is None else self.tokens

    def _pool(self, owned, pages, poison):
        variant, page_size = self.variant, self.variant.page_size
        like = encode(torch.zeros(key_shape(0, variant)), variant.cache)
        shape = pages, page_size, *like.shape[1:-1], variant.offset + like.shape[-1]
        nan = 0x80 if variant.cache == FNUZ else 0xFF
        pool = torch.empty(shape, dtype=like.dtype).view(torch.uint8).fill_(nan * poison)
        for keys, own in zip(self.keys, owned, strict=True):
            at = torch.arange(len(keys))
            columns = slice(variant.offset * like.itemsize, None)
            pool[own[at // page_size], at % page_size, ..., columns] = keys.view(torch.uint8)
        return pool.view(like.dtype)

    def wrap(self, pool):
        """Stored rows as a cache argument, without its last columns if those go apart."""
        variant, scale, rope = self.variant, None, None
        if variant.kind == "ragged" and variant.kv_heads > 1:
            pool = pool[:, 0]
        if variant.cache == MXFP4:
            pool, scale = pool.split([variant.width // 2, variant.width // 32], -1)
            pool, scale = pool.clone(memory_format=torch.contiguous_format), scale.contiguous()
        elif variant.cache in (FN, FNUZ):
            scale = scalar(self.kv_scale, pool.device)
        if "kv" in variant.apart.split():
            at = variant.rank // (2 if variant.cache == MXFP4 else 1)
            pool, rope = pool[..., :at].contiguous(), pool[..., at:].contiguous()
        format = variant.cache if variant.cache in (RECORD, MXFP4) else None
        return (pool if pool.itemsize == 2 else foveal.Quantized(pool, scale, format)), rope

    def _batch(self, owned, poison, device):
        kind, page_size = self.variant[:2]
        lengths, counts, wild = [len(k) for k in self.keys], list(map(len, owned)), WILD * poison
        rows = index(offsets(self.token_counts()), device) if self.variant.q_indptr else None
        if kind == "ragged":
            return foveal.Batch.ragged(index(offsets(counts, 2), device), q_indptr=rows)
        if kind == "paged":
            table = torch.full((len(lengths), max(counts, default=0) + 2), wild, dtype=torch.int32)
            for row, pages in zip(table, owned, strict=True):
                row[: len(pages)] = pages
            return foveal.Batch.paged(index(lengths, device), table.to(device), q_indptr=rows)
        last = [(length - 1) % page_size + 1 if length else wild for length in lengths]
        return foveal.Batch.indexed(
            index(offsets(counts, 1), device),
            index([wild, *itertools.chain(*(pages.tolist() for pages in owned)), wild], device),
            index(last, device) if page_size > 1 else None,
            q_indptr=rows,
        )

    def lay_out(self, poison=True, device=DEVICE):
        """With poison, all memory that no request owns is NaN or a wild index."""
        variant = self.variant
        counts = [-(-len(k) // variant.page_size) for k in self.keys]
        used = sum(counts)
        order = torch.arange(used) if variant.kind == "ragged" else torch.randperm(used + 1)[:used]
        owned = (2 + order).split(counts)
        pool = self._pool(owned, used + 5, poison).to(device)
        kv, kv_rope = self.wrap(pool[..., variant.offset :])
        q, q_rope = self.q.to(device), None
        if "q" in variant.apart.split():
            q, q_rope = (part.contiguous() for part in q.split([variant.rank, variant.rope], -1))
        if q.itemsize == 1:
            q = foveal.Quantized(q, scalar(self.q_scale, device))
        tree = None if self.tree is None else self.tree.to(device)
        return Arguments(q, kv, self._batch(owned, poison, device), q_rope, kv_rope, tree)

    def scores(self, request):
        """The request's masked [token, head, key] scores and its [key, head, rank] values."""
        variant, (first, stop) = self.variant, offsets(self.token_counts())[request : request + 2]
        q = self.q[first:stop].to(DEVICE).double()
        if variant.query.itemsize == 1:
            q *= scalar(self.q_scale).double()
        keys = decode(self.keys[request].to(DEVICE), variant.cache)
        if variant.cache in (FN, FNUZ):
            keys *= scalar(self.kv_scale).double()
        keys = keys.reshape(len(keys), variant.kv_heads, variant.width)
        scores = torch.einsum("thgd,khd->thgk", q.unflatten(1, (variant.kv_heads, -1)), keys)
        sees = torch.ones(len(q), len(q), dtype=torch.bool)
        if variant.mask != "none":
            sees = sees.tril() if self.tree is None else self.tree[request, : len(q), : len(q)]
        sees = torch.cat([sees.new_ones(len(q), len(keys)), sees], 1)[:, len(q) :].to(DEVICE)
        scores = (scores * self.softmax_scale).masked_fill(~sees[:, None, None], -torch.inf)
        return scores, keys[..., : variant.rank]

    def expected(self):
        """Float64 attention on the dequantised inputs, and its LSE."""
        out = torch.zeros(*self.q.shape[:2], self.variant.rank, dtype=torch.float64, device=DEVICE)
        lse = torch.full_like(out[..., 0], -torch.inf)
        for request, (first, stop) in enumerate(itertools.pairwise(offsets(self.token_counts()))):
            if len(self.keys[request]) and stop > first:
                scores, values = self.scores(request)
                sums = scores.logsumexp(-1, keepdim=True)
                weights = torch.where(sums.isneginf(), 0, (scores - sums).exp())
                out[first:stop] = torch.einsum("thgk,khd->thgd", weights, values).flatten(1, 2)
                lse[first:stop] = sums.flatten(1)
        return out, lse

    def call(self, function, backend, arguments=None, **options):
        """`arguments` may be just (q, kv, batch)."""
        options = {
            **Arguments(*(arguments or self.lay_out()))._asdict(),
            "softmax_scale": self.softmax_scale,
            "causal": self.variant.mask != "none",
            "batch_invariant": self.variant.invariant,
            "return_lse": True,
            **options,
        }
        return function(backend=backend, **options)

    def decode(self, backend, arguments=None, **options):
        return self.call(foveal.mla_decode, backend, arguments, **options)

    def check(self, backend, arguments=None, **options):
        result = self.decode(backend, arguments, **options)
        assert_close(result, self.expected())
        return result


class Arguments(NamedTuple):
    q: object
    kv: object
    batch: foveal.Batch
    q_rope: torch.Tensor | None = None
    kv_rope: torch.Tensor | None = None
    tree_mask: torch.Tensor | None = None


def key_shape(length, variant):
    return length, *[variant.kv_heads] * (variant.kv_heads > 1), variant.width


def random_problem(lengths, variant=PAGED, q_gain=1.0, tokens=None):
    most = max(tokens or [variant.tokens])
    if tokens is None and variant.q_indptr and most > 1:
        tokens = list(itertools.islice(itertools.cycle([most, 1, most - 1, 0, 2]), len(lengths)))
    count = most * len(lengths) if tokens is None else sum(tokens)
    q = torch.randn(count, variant.heads, variant.width) * q_gain
    q /= 0.3 if variant.query.itemsize == 1 else 1
    keys = torch.randn(key_shape(sum(lengths), variant))
    if variant.cache in (FN, FNUZ):
        keys *= 2.7
    else:  # so that neighbouring scales differ
        blocks = keys.unflatten(-1, (-1, 32))
        blocks *= 0.25 + torch.rand(*blocks.shape[:-1], 1)
    tree = torch.rand(len(lengths), most, most) < 0.5 if variant.mask == "tree" else None
    stored = list(encode(keys, variant.cache).split(list(lengths)))
    return Problem(variant, q.to(variant.query), stored, tokens=tokens, tree=tree)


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
