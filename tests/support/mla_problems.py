"""MLA problems: logical queries and keys, laid out in memory, with an oracle of their own."""

import itertools
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import torch

import foveal
from support.cache_bytes import scalar
from support.machine import DEVICE
from support.mla_stored import MXFP4, RECORD, decode, encode
from support.mla_variants import BF16, FN, FNUZ, FP16, PAGED, Variant

BOUNDS = {BF16: 8e-3, FP16: 1.5e-3, torch.float32: 1e-5}
FP8_CORES_BOUND = 4e-2
WILD = 2147480000
SCALE = 1 / 24


def index(values, device=DEVICE):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(counts, first=0):
    return list(itertools.accumulate(counts, initial=first))


def nan_byte(dtype):
    return 0x80 if dtype == FNUZ else 0xFF


def fill_pool(variant, keys, like, poison):
    """Return shuffled pages of each request's `keys`, which are `like` that, and their numbers."""
    page_size, is_ragged = variant.page_size, variant.kind == "ragged"
    names = range(len(keys)) if is_ragged else list(map(id, keys))
    distinct = dict(zip(names, keys, strict=True))
    counts = [-(-len(k) // page_size) for k in distinct.values()]
    used = sum(counts)
    order = 2 + (torch.arange(used) if is_ragged else torch.randperm(used + 1)[:used])
    owned = dict(zip(distinct, order.int().split(counts), strict=True))

    shape = used + 5, page_size, *like.shape[1:-1], variant.offset + like.shape[-1]
    pool = like.new_empty(shape).view(torch.uint8).fill_(nan_byte(like.dtype) * poison)
    if used:
        slots = (order[:, None] * page_size + torch.arange(page_size)).split(counts)
        slots = [x.flatten()[: len(k)] for x, k in zip(slots, distinct.values(), strict=True)]
        stored = torch.cat([k.view(torch.uint8) for k in distinct.values()])
        columns = slice(variant.offset * like.itemsize, None)
        pool.flatten(0, 1)[torch.cat(slots).to(pool.device), ..., columns] = stored
    return pool.view(like.dtype), [owned[name] for name in names]


def free_unseen(pool, owned, counts):
    """Make NaN of each request's first keys, and free their pages. `pool` is changed in place."""
    for request, (pages, unseen) in enumerate(zip(owned, counts, strict=True)):
        (freed, rest), nan = divmod(unseen, pool.shape[1]), nan_byte(pool.dtype)
        pool.view(torch.uint8)[pages[:freed].long()] = nan
        if rest:
            pool.view(torch.uint8)[int(pages[freed]), :rest] = nan
        owned[request] = torch.cat([torch.full_like(pages[:freed], WILD), pages[freed:]])


def make_batch(variant, keys, owned, q_indptr, poison, device):
    """With poison, entries that no request owns are wild."""
    kind, page_size = variant.kind, variant.page_size
    lengths, counts, wild = list(map(len, keys)), list(map(len, owned)), WILD * poison
    rows = index(q_indptr, device) if variant.q_indptr else None
    if kind == "ragged":
        return foveal.Batch.ragged(index(offsets(counts, 2), device), q_indptr=rows)
    if kind == "paged":
        table = torch.full((len(lengths), max(counts, default=0) + 2), wild, dtype=torch.int32)
        for row, pages in zip(table, owned, strict=True):
            row[: len(pages)] = pages
        return foveal.Batch.paged(index(lengths, device), table.to(device), q_indptr=rows)
    last = [(length - 1) % page_size + 1 if length else wild for length in lengths]
    edge = index([wild], "cpu")
    return foveal.Batch.indexed(
        index(offsets(counts, 1), device),
        torch.cat([edge, *owned, edge]).to(device),
        index(last, device) if page_size > 1 else None,
        q_indptr=rows,
    )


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
    window: tuple | None = None
    sinks: torch.Tensor | None = None

    def with_keys(self, keys, **changes):
        """`keys` are the values to store, before any `kv_scale`."""
        return replace(self, keys=[encode(k.float(), self.variant.cache) for k in keys], **changes)

    def key_values(self):
        """What `with_keys` takes."""
        return [decode(keys, self.variant.cache) for keys in self.keys]

    def token_counts(self):
        return [self.variant.tokens] * len(self.keys) if self.tokens is None else self.tokens

    def rows(self, request):
        """The request's part of q and of the results."""
        counts = self.token_counts()
        return slice(first := sum(counts[:request]), first + counts[request])

    def select(self, requests):
        """A batch of these requests. If one is repeated, its copies share their pages."""
        q = torch.cat([self.q.view(torch.uint8)[self.rows(nth)] for nth in requests])
        return replace(
            self,
            q=q.view(self.q.dtype),
            keys=[self.keys[nth] for nth in requests],
            tokens=self.tokens and [self.tokens[nth] for nth in requests],
            tree=None if self.tree is None else self.tree[requests],
        )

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

    def lay_out(self, poison=True, device=DEVICE):
        """With poison, all memory that no request owns is NaN or a wild index."""
        variant = self.variant
        like = encode(torch.zeros(key_shape(0, variant), device=self.q.device), variant.cache)
        pool, owned = fill_pool(variant, self.keys, like, poison)
        if poison and self.window and self.window[0] >= 0:
            sizes = zip(map(len, self.keys), self.token_counts(), strict=True)
            free_unseen(pool, owned, [max(n - tokens - self.window[0], 0) for n, tokens in sizes])
        rows = offsets(self.token_counts())
        batch = make_batch(variant, self.keys, owned, rows, poison, device)
        kv, kv_rope = self.wrap(pool.to(device)[..., variant.offset :])
        q, q_rope = self.q.to(device, copy=True), None
        if "q" in variant.apart.split():
            q, q_rope = (part.contiguous() for part in q.split([variant.rank, variant.rope], -1))
        if q.itemsize == 1:
            q = foveal.Quantized(q, scalar(self.q_scale, device))
        tree = None if self.tree is None else self.tree.to(device, copy=True)
        sinks = None if self.sinks is None else self.sinks.to(device, copy=True)
        return Arguments(q, kv, batch, q_rope, kv_rope, tree, sinks)

    def visible(self, request):
        """Bool [token, key]. The request's own tokens have its last keys."""
        tokens, keys = self.token_counts()[request], len(self.keys[request])
        sees = torch.ones(tokens, tokens, dtype=torch.bool, device=self.q.device)
        if self.variant.mask != "none":
            sees = sees.tril() if self.tree is None else self.tree[request, :tokens, :tokens]
        sees = torch.cat([sees.new_ones(tokens, keys), sees], 1)[:, tokens:]
        left, right = (keys + tokens if side < 0 else side for side in self.window or (-1, -1))
        return sees.tril(keys - tokens + right).triu(keys - tokens - left)

    def scores(self, request):
        """Masked [token, KV head, head, key] scores, and [key, KV head, rank] values."""
        variant, q = self.variant, self.q[self.rows(request)].double()
        if variant.query.itemsize == 1:
            q *= scalar(self.q_scale, "cpu").item()
        keys = decode(self.keys[request], variant.cache)
        if variant.cache in (FN, FNUZ):
            keys *= scalar(self.kv_scale, "cpu").item()
        keys = keys.reshape(len(keys), variant.kv_heads, variant.width)
        scores = torch.einsum("thgd,khd->thgk", q.unflatten(1, (variant.kv_heads, -1)), keys)
        hidden = ~self.visible(request)[:, None, None]
        scores = (scores * self.softmax_scale).masked_fill(hidden, -torch.inf)
        return scores, keys[..., : variant.rank]

    def expected(self):
        """Float64 attention on the dequantised inputs, and its LSE."""
        out = self.q.new_zeros(*self.q.shape[:2], self.variant.rank, dtype=torch.float64)
        lse = torch.full_like(out[..., 0], -torch.inf)
        for request, (first, stop) in enumerate(itertools.pairwise(offsets(self.token_counts()))):
            if stop > first:
                scores, values = self.scores(request)
                sums = scores.logsumexp(-1, keepdim=True)
                if self.sinks is not None:
                    sums = sums.logaddexp(self.sinks.double().view(sums.shape[1:]))
                probs = torch.where(sums.isneginf(), 0, (scores - sums).exp())
                out[first:stop] = torch.einsum("thgk,khd->thgd", probs, values).flatten(1, 2)
                lse[first:stop] = sums.flatten(1)
        return out, lse

    def call(self, function, backend, arguments=None, **options):
        """`arguments` may be just (q, kv, batch)."""
        options = {
            **Arguments(*(arguments or self.lay_out()))._asdict(),
            "softmax_scale": self.softmax_scale,
            "causal": self.variant.mask != "none",
            "window": self.window,
            "batch_invariant": self.variant.invariant,
            "return_lse": True,
            **options,
        }
        return function(backend=backend, **options)

    def decode(self, backend, arguments=None, **options):
        return self.call(foveal.mla_decode, backend, arguments, **options)

    def plan(self, backend, arguments=None, **options):
        return self.call(partial(foveal.plan, foveal.mla_decode), backend, arguments, **options)

    def results(self, backend, arguments=None, **options):
        """`(out, lse)`, and then `out` without an LSE if that takes the FP8 tensor cores."""
        variant, tokens = self.variant, -(-len(self.q) // max(len(self.keys), 1))
        arguments = arguments or self.lay_out()
        result = self.decode(backend, arguments, **options)
        is_wide = variant._replace(tokens=tokens).config[0] > 32
        if backend == "hopper" and is_wide and variant.query == variant.cache == FN:
            result += (self.decode(backend, arguments, return_lse=False),)
        return result

    def check(self, backend, arguments=None, **options):
        result = self.results(backend, arguments, **options)
        assert_close(result, self.expected())
        return result[:2]


class Arguments(NamedTuple):
    q: object
    kv: object
    batch: foveal.Batch
    q_rope: torch.Tensor | None = None
    kv_rope: torch.Tensor | None = None
    tree_mask: torch.Tensor | None = None
    sinks: torch.Tensor | None = None

    def tensors(self):
        parts = [(x.data, x.scale) if isinstance(x, foveal.Quantized) else [x] for x in self[:2]]
        found = itertools.chain(*parts, self.batch._indices, self[3:])
        return [x for x in found if x is not None]


def key_shape(length, variant):
    return length, *[variant.kv_heads] * (variant.kv_heads > 1), variant.width


def random_problem(lengths, variant=PAGED, q_gain=1.0, tokens=None, device=DEVICE):
    most = max(tokens or [variant.tokens])
    if tokens is None and variant.q_indptr and most > 1:
        tokens = list(itertools.islice(itertools.cycle([most, 1, most - 1, 0, 2]), len(lengths)))
    count = most * len(lengths) if tokens is None else sum(tokens)
    q = torch.randn(count, variant.heads, variant.width, device=device) * q_gain
    q /= 0.3 if variant.query.itemsize == 1 else 1
    keys = torch.randn(key_shape(sum(lengths), variant), device=device)
    if variant.cache in (FN, FNUZ):
        keys *= 2.7
    else:  # so that neighbouring scales differ
        blocks = keys.unflatten(-1, (-1, 32))
        blocks *= 0.25 + torch.rand(*blocks.shape[:-1], 1, device=device)
    tree = None
    if variant.mask == "tree":
        tree = torch.rand(len(lengths), most, most, device=device) < 0.5
    stored = list(encode(keys, variant.cache).split(list(lengths)))
    problem = Problem(variant, q.to(variant.query), stored, tokens=tokens, tree=tree)
    if variant.has_window:
        problem.window, problem.sinks = (70, 0), 1 + torch.randn(variant.heads, device=device)
    return problem


def assert_rows_close(out, expected, bound=None):
    """Each row's relative L2 error is within its dtype's bound; a row of zeros must be exact."""
    assert out.shape == expected.shape
    error, size = (out.double() - expected).norm(dim=-1), expected.norm(dim=-1)
    assert (error <= (bound or BOUNDS[out.dtype]) * size).all(), (
        f"worst error {(error / size).nan_to_num(-1).max()}, {out.isnan().sum()} NaNs"
    )


def assert_lse_close(lse, expected):
    assert lse.dtype == torch.float32
    assert torch.equal(lse.isneginf(), expected.isneginf())
    error = ((lse - expected).abs() / expected.abs().clamp_min(1))[~expected.isneginf()]
    assert (error <= 1e-3).all(), f"worst LSE error {error.max()}"


def assert_close(result, expected):
    """`result` is as `Problem.results` gives it."""
    assert_rows_close(result[0], expected[0])
    for out in result[2:]:
        assert_rows_close(out, expected[0], FP8_CORES_BOUND)
    assert_lse_close(result[1], expected[1])


def assert_same(result, other):
    for a, b in zip(result, other, strict=True):
        assert torch.equal(a, b)
