"""`bench paged`."""

import argparse

from foveal.bench.family import INVARIANT_FLAG, Family, check_heads, choices, numbers, varied
from foveal.bench.paged.cases import CACHES, CHUNK_TOKENS, GROUPS, LAYOUTS, Case
from foveal.bench.paged.inputs import expected, make_inputs
from foveal.bench.paged.peers import PEERS
from foveal.bench.paged.sweep import SWEEP
from foveal.cache.indices import MAX_KEYS, MAX_REQUESTS
from foveal.cache.query import MAX_HEADS
from foveal.formats import HEAD_STEP, MAX_HEAD_SIZE
from foveal.paged import paged_attention

_CPU_TOKENS = 16
_FLAGS = {
    "--heads": numbers(1, MAX_HEADS, "default: 32"),
    "--kv-heads": numbers(1, MAX_HEADS, "default: 8"),
    "--head-size": numbers(HEAD_STEP, MAX_HEAD_SIZE, "default: 128"),
    "--tokens": numbers(1, MAX_KEYS, "of each request that is not a chunk, causal; default: 1"),
    "--chunks": numbers(0, MAX_REQUESTS, "requests of the batch that are prefills; default: 0"),
    "--chunk-tokens": numbers(1, MAX_KEYS, f"that each adds to its keys; default: {CHUNK_TOKENS}"),
    "--page-size": numbers(1, MAX_KEYS, "default: 16"),
    "--cache": choices(CACHES, "fp8 has a bf16 query; default: bf16"),
    "--layout": choices(LAYOUTS, "of a page; default: NHD"),
    "--window": numbers(0, MAX_KEYS, "keys that a token sees, with its own; default: 0, for all"),
    **INVARIANT_FLAG,
}


def _variants(args: argparse.Namespace) -> list[Case]:
    if args.chunk_tokens and not any(args.chunks or ()):
        raise ValueError(
            f"--chunk-tokens is {args.chunk_tokens[0]}, but there are no chunks; pass --chunks too"
        )
    plain = Case(
        1, 1, chunk_tokens=CHUNK_TOKENS, batch_invariant=args.invariant, spaced=args.spaced
    )
    return [case if case.chunks else case._replace(chunk_tokens=0) for case in varied(plain, args)]


def _check(case: Case) -> None:
    check_heads(case.heads, case.kv_heads, {"--head-size": case.head_size})
    if (longest := max(request.keys for request in case.requests())) > MAX_KEYS:
        raise ValueError(
            f"--keys is {case.keys}, which gives a request {longest} keys, and the limit is"
            f" {MAX_KEYS}; lower it"
        )
    if case.chunks > case.batch:
        raise ValueError(
            f"--batch is {case.batch}, too few for {case.chunks} chunks; pass {case.chunks} or more"
        )


def _without_gpu(case: Case) -> Case:
    return case._replace(
        tokens=min(case.tokens, _CPU_TOKENS), chunk_tokens=min(case.chunk_tokens, _CPU_TOKENS)
    )


FAMILY = Family(
    name="paged",
    title="Paged attention",
    op=paged_attention,
    case_type=Case,
    queries_heading="heads/KV x size",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=PEERS,
    sweep=SWEEP,
    check=_check,
    without_gpu=_without_gpu,
)
