"""`bench mla-decode`."""

import argparse
import itertools

from foveal.bench.family import INVARIANT_FLAG, Family, choices, numbers, switch
from foveal.bench.mla.cases import GROUPS, QUERIES, Case
from foveal.bench.mla.inputs import expected, make_inputs
from foveal.bench.mla.peers import PEERS
from foveal.bench.mla.sweep import SWEEP
from foveal.cache.indices import MAX_KEYS
from foveal.cache.query import MAX_HEADS
from foveal.formats import FORMATS
from foveal.mla import mla_decode

_FLAGS = {
    "--page-size": numbers(0, MAX_KEYS, "0 is contiguous; default: 64 1"),
    "--heads": numbers(1, MAX_HEADS, "default: 16"),
    "--tokens": numbers(1, MAX_KEYS, "query tokens of each request, causal; default: 1"),
    "--cache": choices(tuple(FORMATS), "default: fp8"),
    "--query": choices(tuple(QUERIES), "default: bf16, or fp16 for an fp16 cache"),
    "--lse": switch("return_lse=True"),
    **INVARIANT_FLAG,
}


def _queries(args: argparse.Namespace, cache: str) -> list[str]:
    half = "fp16" if cache == "fp16" else "bf16"
    for query in args.query or ():
        if query not in (half, "fp8") and not FORMATS[cache].is_fp8:
            raise ValueError(f"--cache {cache} takes no {query} query; pass --query {half} or fp8")
    return args.query or [half]


def _variants(args: argparse.Namespace) -> list[Case]:
    return [
        Case(
            1, 1, lengths, page, query, args.spaced, heads, tokens, cache, args.invariant, args.lse
        )
        for cache in args.cache or ["fp8"]
        for lengths, query, page, heads, tokens in itertools.product(
            args.lengths or ["equal"],
            _queries(args, cache),
            args.page_size or [64, 1],
            args.heads or [16],
            args.tokens or [1],
        )
    ]


FAMILY = Family(
    name="mla-decode",
    title="MLA decode",
    op=mla_decode,
    case_type=Case,
    queries_heading="heads x tokens",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=PEERS,
    sweep=SWEEP,
)
