"""Paged and MLA problems whose requests share pages. Their oracles know nothing of the sharing."""

from typing import NamedTuple

import torch

import foveal
from foveal.ops.prefixes import GROUPS, LEVELS, MAX_TOKENS, word_parts
from support import mla_problems, mla_variants, paged_problems, paged_variants
from support.mla_variants import BF16, FN, FP16, MXFP4, RECORD

PAGED = [
    GQA := paged_variants.DECODE,
    paged_variants.DRAFTS,
    paged_variants.LONG_DRAFTS,
    MIXED := paged_variants.PREFILL,
    EVERY_OPTION := paged_variants.TREES[0],
    paged_variants.TREES[1],
    paged_variants.MODIFIED[1],
    paged_variants.FP8_DECODE,
    paged_variants.FP8_PRODUCTS,
    paged_variants.WIDE_HEADS,
]
INT4 = [paged_variants.INT4_DECODE, paged_variants.INT4_VALUES, paged_variants.INT4_TREE]
MLA = [
    LATENT := mla_variants.Variant(heads=8, q_indptr=True),
    mla_variants.PAGED,
    mla_variants.Variant("indexed", 1, FN, heads=8, tokens=4),
    mla_variants.Variant("paged", 16, FP16, FP16, heads=20, apart="q kv"),
    LATENT_TREE := mla_variants.Variant(
        cache=RECORD, q_indptr=True, heads=4, tokens=4, mask="tree"
    ),
    mla_variants.Variant("indexed", 4, BF16, MXFP4, heads=6, tokens=2, kv_heads=2, rank=256),
]


class Tree(NamedTuple):
    lengths: list
    links: list  # (request, source, keys): the request begins with so many keys of the source


def rollouts(requests, prefixes, shared, own):
    """Those that share are not neighbours."""
    lengths = [shared + own + nth % 3 for nth in range(requests)]
    return Tree(lengths, [(nth, nth % prefixes, shared) for nth in range(prefixes, requests)])


def random_tree(draw, requests, longest):
    """Most requests go on from an earlier one, at one of a few keys, and some end just there."""
    cuts, lengths, links = [draw.randint(1, longest) for _ in range(4)], [], []
    for nth in range(requests):
        keys = 0
        if nth and draw.random() < 0.85:
            source = draw.randrange(nth)
            links.append((nth, source, keys := min(draw.choice(cuts), lengths[source])))
        lengths.append(keys + draw.choice([0, 9, 70, draw.randint(0, longest)] if nth else cuts))
    return Tree(lengths, links)


def pages_of(batch, request):
    """A view of the request's entries in the table."""
    x = batch._indices
    return x.table[x.kv_indptr[request] :] if x.kv_lens is None else x.table[request]


def shared_problem(variant, tree, tokens=None, **options):
    """Return a problem, and its arguments with a plain batch."""
    if tokens:
        tokens = (tokens * len(tree.lengths))[: len(tree.lengths)]
        for _, source, _ in tree.links:  # the pages of a request without tokens would be wild
            tokens[source] = max(tokens[source], 1)
    if isinstance(variant, mla_variants.Variant):
        tokens = tokens if variant.q_indptr else None
        problem = mla_problems.random_problem(tree.lengths, variant, tokens=tokens, **options)
        keys = problem.keys
    else:
        problem = paged_problems.random_problem(tree.lengths, variant, tokens or [1], **options)
        keys = problem.kv
    for request, source, count in tree.links:
        keys[request].view(torch.uint8)[:count] = keys[source].view(torch.uint8)[:count]
    given = problem.lay_out(device=problem.q.device)
    for request, source, count in tree.links:
        pages = -(-count // variant.page_size)
        pages -= count % variant.page_size > 0 and count < tree.lengths[request]
        pages_of(given.batch, request)[:pages] = pages_of(given.batch, source)[:pages]
    return problem, given


def shared(problem, given, backend, **options):
    batch = foveal.share_prefixes(
        given.batch, problem.variant.page_size, backend=backend, **options
    )
    return given._replace(batch=batch)


def attend(problem, backend, given):
    run = problem.decode if isinstance(problem, mla_problems.Problem) else problem.attend
    return run(backend, given)


def groups_in(batch):
    """Each group's range of keys and its (request, token) pairs. The words must be consistent."""
    parts = word_parts(batch._prefixes.cpu(), batch._indices.size)
    header, groups, own, places = (x.tolist() for x in parts)
    found, reached = [], {}
    for nth, (first, count, leader, low, high) in enumerate(groups[: header[GROUPS]]):
        members = [divmod(x, MAX_TOKENS) for x in places[first : first + count]]
        assert members == sorted(members) and members[0] == (leader, 0)
        for at, (request, token) in enumerate(members):
            if token == 0:
                level, done = reached.get(request, (0, 0))
                assert done == low and own[request][3 + 2 * level :][:2] == [nth, first + at]
                reached[request] = level + 1, high
        found.append((range(low, high), members))
    for request, (keys, _, levels, *_) in enumerate(own):
        assert (levels, keys) == reached.get(request, (0, 0)) and levels <= LEVELS
    return header, found
