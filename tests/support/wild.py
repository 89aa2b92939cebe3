"""Calls whose index tensors hold wild numbers, among guard regions, and what they must give.

Each `try_*` draws one call from its seed. Which requests are sound is decided here, in plain
Python, and their results are compared with those of the reference for each request alone.
"""

import itertools
import random
from typing import NamedTuple

import pytest
import torch

import foveal
from foveal import Batch, Quantized
from foveal.compat.flash_attn import flash_attn_with_kvcache
from foveal.ops.batch import Indices
from support.flash_backward_problems import DENSE, fixed_head_splits
from support.machine import DEVICE, HAS_GPU

BF16, FN, I32 = torch.bfloat16, torch.float8_e4m3fn, torch.int32
WILD = -(2**31), -(2**20), -2, -1, 2**20, 2**26, 2**30, 2**30 + 1, 2**31 - 1
LONGEST = 700 if HAS_GPU else 70  # keys of a request


class Arena:
    """Gives each tensor guard regions of NaN. Without any, a memory checker sees its bounds."""

    def __init__(self, guard):
        self.guard, self.placed = guard, []

    def __call__(self, x, is_written=False):
        octets = x.contiguous().flatten().view(torch.uint8)
        frame = torch.nn.functional.pad(octets, (self.guard, self.guard), value=0xFF)
        on_device, inside = frame.to(DEVICE, copy=True), slice(self.guard, self.guard + len(octets))
        self.placed.append((frame, on_device, inside if is_written else slice(0)))
        return on_device[inside].view(x.dtype).view(x.shape)

    def assert_intact(self):
        for frame, on_device, written in self.placed:
            is_changed = on_device.cpu() != frame
            is_changed[written] = False
            assert not is_changed.any()


def corrupt(draw, tensors):
    """Change up to three entries, to wild numbers or to near ones. Some calls stay sound."""
    for _ in range(draw.choice([0, 1, 1, 1, 2, 3])):
        x = draw.choice([x for x in tensors if x is not None]).view(-1)
        near = int(x[draw.randrange(len(x))]) + draw.choice([-9, -1, 1, 9, 100])
        is_near = draw.random() < 0.5 and abs(near) < 2**30
        x[draw.randrange(len(x))] = near if is_near else draw.choice(WILD)


def assert_reported(op, names):
    """An error for one of these arguments is pending, once, or none if there are no names."""
    if HAS_GPU:
        torch.cuda.synchronize()
    if names:
        pattern = rf"earlier call of foveal\.(\S+\.)?{op}.* had bad contents in ({'|'.join(names)})"
        with pytest.raises(ValueError, match=pattern):
            foveal.check_errors()
    foveal.check_errors()


def assert_near(found, expected, bound=1e-2):
    found, expected = found.cpu().double(), expected.double()
    assert ((found - expected).norm(dim=-1) <= bound * expected.norm(dim=-1)).all()


def offsets_of(counts, first=0):
    return torch.tensor([*itertools.accumulate(counts, initial=first)], dtype=I32)


def token_ranges(q_indptr, requests, tokens):
    """Each request's range, or None if it has none; and the rows that several may claim."""
    if q_indptr is None:
        each = tokens // requests
        return [range(nth * each, (nth + 1) * each) for nth in range(requests)], set()
    offsets = q_indptr.tolist()
    pairs = itertools.pairwise(offsets)
    ranges = [range(a, b) if 0 <= a <= b <= tokens else None for a, b in pairs]
    valid = [x for x in offsets if 0 <= x <= tokens]
    falls = [x for a, b in itertools.pairwise(valid) if b < a for x in (a, b)]
    return ranges, set(range(min(falls), max(falls))) if falls else set()


class Cached(NamedTuple):
    """A call of `mla_decode`, or with KV heads of `paged_attention`."""

    kind: str
    page_size: int
    heads: int
    kv_heads: int = 0
    most_tokens: int = 1  # above 1 there is a q_indptr
    is_fp8: bool = False
    options: tuple = ()

    def __str__(self):
        return "-".join(map(str, (*self[:-1], *dict(self.options))))


def _keys_of(case, indices, request, pages):
    """The request's table entries and its number of keys, or the name of the bad argument."""
    kv_indptr, kv_lens, table, last = indices
    if case.kind == "paged":
        length = int(kv_lens[request])
        if not 0 <= length <= table.shape[1] * case.page_size:
            return "kv_lens"
        return table[request, : -(-length // case.page_size)], length
    start, stop = kv_indptr[request : request + 2].tolist()
    if not 0 <= start <= stop <= (pages if table is None else len(table)):
        return "kv_indptr"
    if table is None:
        return torch.arange(start, stop, dtype=I32), stop - start
    if start == stop or last is None:
        return table[start:stop], stop - start
    if not 0 <= last[request] <= case.page_size:
        return "last_page_lens"
    length = (stop - start - 1) * case.page_size + int(last[request])
    return table[start:stop][: -(-length // case.page_size)], length


def _draw_indices(case, draw, lengths):
    counts = [-(-length // case.page_size) for length in lengths]
    order = torch.randperm(pages := sum(counts) + 1).int()
    if case.kind == "ragged":
        return [offsets_of(lengths), None, None, None], pages
    if case.kind == "indexed":
        last = torch.tensor([(n - 1) % case.page_size + 1 for n in lengths], dtype=I32)
        return [offsets_of(counts), None, order, last if case.page_size > 1 else None], pages
    table = torch.full((len(lengths), max(counts) + 1), draw.choice(WILD), dtype=I32)
    for row, own in zip(table, order[:-1].split(counts), strict=True):
        row[: len(own)] = own
    return [None, torch.tensor(lengths, dtype=I32), table, None], pages


def try_cached(case, backend, seed, guard=4096):
    draw, arena, options = random.Random(seed), Arena(guard), dict(case.options)
    torch.manual_seed(seed)
    requests = draw.choice([1, 3, 4] + [70, 300] * HAS_GPU)
    counts = [draw.choice([0, 1, 1, case.most_tokens]) for _ in range(requests)]
    lengths = [n + draw.randrange(LONGEST if requests < 9 else 40) for n in counts]
    tokens, q_indptr = requests, None
    if case.most_tokens > 1:
        tokens, q_indptr = sum(counts) + 2, offsets_of(counts, 1)
    indices, pages = _draw_indices(case, draw, lengths)
    corrupt(draw, [q_indptr, *indices])
    row = (case.kv_heads, 128) if case.kv_heads else (576,)
    q = torch.randn(tokens, case.heads, row[-1], dtype=BF16)
    caches = torch.randn(1 + bool(case.kv_heads), pages, case.page_size, *row)
    caches = caches.to(FN if case.is_fp8 else BF16)
    op = foveal.paged_attention if case.kv_heads else foveal.mla_decode
    if size := options.pop("tree", 0):
        size = max(size, -(-tokens // requests))
        options["tree_mask"] = (
            torch.ones(size, size, dtype=torch.bool).tril().expand(requests, -1, -1)
        )

    def attend(q, caches, batch, place=lambda x: x, **more):
        caches = [Quantized(x, place(torch.ones(1))) if case.is_fp8 else x for x in caches]
        return op(q, *caches, batch, softmax_scale=0.07, return_lse=True, **more)

    placed = tuple(x if x is None else arena(x) for x in (q_indptr, *indices))
    stored = [arena(x[:, 0] if case.kind == "ragged" else x) for x in caches]
    out = arena(torch.full((tokens, case.heads, min(row[-1], 512)), 7.0, dtype=BF16), True)
    given = {name: arena(x) if name == "tree_mask" else x for name, x in options.items()}
    lse = attend(
        arena(q), stored, Batch(_indices=Indices(*placed)), arena, out=out, backend=backend, **given
    )[1]
    out, lse = out.cpu(), lse.cpu()

    ranges, contested = token_ranges(q_indptr, requests, tokens)
    names, alone = set(), []
    options.pop("tree_mask", None)  # it is the causal one
    for request, rows in enumerate(ranges):
        found = "q_indptr" if rows is None else _keys_of(case, indices, request, pages)
        if rows is not None and not rows:
            continue
        if rows and 0 < size < len(rows):
            found = "tree_mask"
        if not isinstance(found, str):
            left = options.get("window", (2**30,))[0]
            read = found[0][max(found[1] - len(rows) - left, 0) // case.page_size :]
            if ((read < 0) | (read >= pages)).any():
                found = "block_table" if case.kind == "paged" else "kv_indices"
        if isinstance(found, str):
            names.add(found)
            assert out[list(rows or ())].isnan().all() and lse[list(rows or ())].isnan().all()
        elif not contested & set(rows):
            alone.append((list(rows), *found))
    assert out[sorted(contested)].isnan().all()
    assert_reported(op.__name__, names)
    arena.assert_intact()
    for rows, entries, length in draw.sample(alone, min(len(alone), 8)):
        batch = Batch.paged(torch.tensor([length], dtype=I32), entries[None])
        expected = attend(q[rows], caches, batch, backend="reference", **options)
        assert_near(out[rows], expected[0])
        torch.testing.assert_close(lse[rows], expected[1], rtol=1e-3, atol=1e-3)
    return names


def try_flash(backend, seed, guard=4096, backward=False):
    draw, arena = random.Random(seed), Arena(guard)
    torch.manual_seed(seed)
    requests = draw.choice([1, 3, 4] + [150, 600] * HAS_GPU)
    counts = [draw.randrange(LONGEST // 2 if requests < 9 else 9) for _ in range(requests)]
    lengths = [n + draw.randrange(20) for n in counts]
    q_indptr, kv_indptr = offsets_of(counts, 1), offsets_of(lengths, 2)
    tokens, keys = sum(counts) + 3, sum(lengths) + 3
    corrupt(draw, [q_indptr, kv_indptr])
    q, k, v = (torch.randn(n, 2, 128, dtype=BF16) for n in (tokens, keys, keys))
    placed = [arena(x).requires_grad_(backward) for x in (q, k, v)]
    out = None if backward else arena(torch.full_like(q, 7.0), True)
    batch = Batch.ragged(arena(kv_indptr), q_indptr=arena(q_indptr))
    out, lse = foveal.flash_attention(*placed, batch, out=out, return_lse=True, backend=backend)

    ranges, contested = token_ranges(q_indptr, requests, tokens)
    key_ranges = token_ranges(kv_indptr, requests, keys)[0]
    names = {"q_indptr"} if None in ranges else set()
    names |= {"kv_indptr"} if None in key_ranges else set()
    assert_reported("flash_attention", names)
    if backward:
        with fixed_head_splits(DENSE):
            grads = torch.autograd.grad(out, placed, torch.ones_like(out))
        assert_reported("flash_attention", names)
        assert all(x.isnan().all() if names else x.isfinite().all() for x in grads)
    arena.assert_intact()
    out, lse = out.detach().cpu(), lse.detach().cpu()
    assert not (out == 7).all(-1).any() and out[sorted(contested)].isnan().all()
    for rows, own in zip(ranges, key_ranges, strict=True):
        if rows and own is None:
            assert out[list(rows)].isnan().all() and lse[list(rows)].isnan().all()
        elif rows and not contested & set(rows):
            parts = q[None, list(rows)], k[None, list(own)], v[None, list(own)]
            assert_near(out[list(rows)], foveal.flash_attention(*parts, backend="reference")[0])
    return names


def try_kvcache(page_size, seed, guard=4096):
    """FlashAttention's call on the default back end, which appends. Page size 0 is no table."""
    draw, arena, room = random.Random(seed), Arena(guard), 48
    torch.manual_seed(seed)
    lengths = torch.tensor([draw.randrange(room - 1) for _ in range(3)], dtype=I32)
    first = torch.zeros(3, dtype=I32)
    pages = 3 * room // (page_size or room)
    table = torch.randperm(pages).int().view(3, -1)
    own_table = table.clone()
    corrupt(draw, [lengths, first, table])
    table = table.where((table < 0) | (table >= pages), own_table)  # no page has two writers
    caches = torch.randn(2, pages, page_size or room, 2, 128, dtype=BF16)
    q, k, v = torch.randn(3, 3, 2, 2, 128, dtype=BF16)
    stored = [arena(x, True) for x in caches]
    where = {"block_table": arena(table)} if page_size else {"cache_batch_idx": arena(table[:, 0])}
    out = flash_attn_with_kvcache(
        arena(q), *stored, arena(k), arena(v), cache_seqlens=arena(lengths), causal=True,
        cache_leftpad=arena(first), **where,
    ).cpu()  # fmt: skip
    names, expected = set(), []
    for request, (length, low) in enumerate(zip(lengths.tolist(), first.tolist(), strict=True)):
        entries, size = table[request].long(), caches.shape[2]
        is_page = (entries >= 0) & (entries < pages)
        if not 0 <= length <= room - 2:
            names |= {"cache_seqlens", "cache_leftpad"} if low < 0 else {"cache_seqlens"}
            assert out[request].isnan().all()
            continue
        for nth, at in enumerate((length, length + 1)):
            if is_page[at // size]:
                caches[:, entries[at // size], at % size] = torch.stack([k, v])[:, request, nth]
            else:
                names.add("block_table")
        position = torch.arange(min(max(low, 0), length + 2), length + 2)
        if low < 0 or not is_page[position // size].all():
            names.add("cache_leftpad" if low < 0 else "block_table")
            assert out[request].isnan().all()
        else:
            expected.append((request, caches[:, None, entries[position // size], position % size]))
    assert_reported("flash_attn_with_kvcache", names)
    arena.assert_intact()
    assert torch.equal(torch.stack(stored).cpu(), caches)
    for request, own in expected:
        assert_near(
            out[request], foveal.flash_attention(q[None, request], *own, backend="reference")[0]
        )
    return names


def try_append(form, backend, seed, guard=4096):
    draw, arena = random.Random(seed), Arena(guard)
    torch.manual_seed(seed)
    slots, positions = torch.randperm(24)[:9], torch.randint(10, (9,))
    own = slots.clone()
    corrupt(draw, [slots, positions])
    slots = slots.where((slots < 0) | (slots >= 24), own)  # no slot has two writers
    slots[slots == 2**26] = 2**32 + 1  # which is 1 in 32 bits
    cos, sin = torch.randn(2, 10, 32)
    row = {"latent": (576,), "pair": (2, 128), "indexer": (128,)}[form]
    news = torch.randn(1 + (form == "pair"), 9, *row, dtype=BF16)
    shape = (1, 3, 8, 132) if form == "indexer" else (len(news), 3, 8, *row)
    caches = torch.zeros(shape, dtype=torch.uint8 if form == "indexer" else BF16)

    def append(caches, slots, place, backend):
        kv, new = tuple(caches), tuple(map(place, news))
        if form != "pair":
            kv, new = Quantized(kv[0], format="fp8_indexer") if form == "indexer" else kv[0], new[0]
        angles = {"cos": place(cos), "sin": place(sin), "positions": place(positions)}
        foveal.append_kv(kv, new, place(slots), **angles, backend=backend)

    append(stored := [arena(x, True) for x in caches], slots, arena, backend)
    is_past, is_lost = slots >= 24, (slots >= 0) & ((positions < 0) | (positions >= 10))
    names = {name for name, x in (("slots", is_past), ("positions", is_lost)) if x.any()}
    assert_reported("append_kv", names)
    arena.assert_intact()
    append(caches, slots.masked_fill(is_past | is_lost, -1), lambda x: x, "reference")
    assert torch.equal(torch.stack(stored).cpu(), caches)
    return names


def try_indexer(tokens, backend, seed, guard=4096):
    """The logits, the top-k and both, with so many rows for each request."""
    draw, arena, rows, columns = random.Random(seed), Arena(guard), 2 * tokens, 192
    torch.manual_seed(seed)
    table, ends = torch.randperm(6).int().view(2, 3), torch.randint(columns, (rows,), dtype=I32)
    starts = torch.randint(columns // 2, (rows,), dtype=I32)
    corrupt(draw, [table, table, starts, ends])
    k = foveal.quantize(torch.randn(6, 64, 128), "fp8_indexer", backend="reference")
    q, weights = torch.randn(rows, 32, 128).to(FN), torch.rand(rows, 32)
    column, entries = torch.arange(columns), table.repeat_interleave(tokens, 0)
    inside = (column >= starts[:, None]) & (column < ends[:, None])
    page = entries.repeat_interleave(64, 1)
    is_bad = (inside & ((page < 0) | (page >= 6))).any(1)
    names = {"block_table"} if is_bad.any() else set()
    sound = {"starts": starts, "block_table": table.clamp(0, 5), "backend": "reference"}
    expected = foveal.indexer_logits(q, k, weights, ends, **sound)

    inputs = arena(q), Quantized(arena(k.data), format=k.format), arena(weights), arena(ends)
    given = {"starts": arena(starts), "block_table": arena(table), "backend": backend}
    logits = foveal.indexer_logits(*inputs, **given, out=arena(torch.zeros(rows, columns), True))
    assert_reported("indexer_logits", names)
    found = logits.cpu()
    assert torch.equal(found.isnan(), inside & is_bad[:, None])
    assert torch.equal(found.isneginf(), ~inside)
    assert_near(found.where(inside, 0)[~is_bad], expected.where(inside, 0)[~is_bad], 2e-3)

    chosen = foveal.top_k(found, 8, ends, starts=starts, backend="reference").long()
    slots = (page.gather(1, chosen.clamp_min(0)).long() * 64 + chosen % 64).where(chosen >= 0, -1)
    out = arena(torch.zeros(rows, 8, dtype=I32), True)
    foveal.select_keys(*inputs, 8, **given, out=out)
    assert_reported("select_keys", names)
    assert torch.equal(out.cpu().long(), slots.masked_fill(is_bad[:, None], -1))

    wraps = (inside & ((page < 0) | (page >= (2**31 - 1) // 64))).any(1)  # it knows of no cache
    foveal.top_k(logits, 8, inputs[3], **given, page_size=64, out=out)
    assert_reported("top_k", {"block_table"} if wraps.any() else ())
    assert torch.equal(out.cpu().long(), slots.masked_fill(wraps[:, None], -1))
    arena.assert_intact()
    return names


INVARIANT, WINDOW, TREE = (("batch_invariant", True),), (("window", (20, 0)),), (("tree", 2),)
CACHED = [
    Cached("paged", 64, 16, is_fp8=True),
    Cached("indexed", 1, 16, most_tokens=2, is_fp8=True),
    Cached("ragged", 1, 16, is_fp8=True),
    Cached("indexed", 4, 128, most_tokens=3, options=TREE),
    Cached("paged", 64, 16, is_fp8=True, options=INVARIANT),
    Cached("paged", 16, 8, 2),
    Cached("paged", 16, 8, 2, most_tokens=40, options=WINDOW),
    Cached("indexed", 3, 4, 2, most_tokens=40, is_fp8=True, options=INVARIANT),
]
