"""`bench sparse`."""

import argparse

from foveal.bench.family import Family, choices, numbers, switch, varied
from foveal.bench.sparse.cases import ATTEND, GROUPS, KEYS, LOGITS, STEPS, Case
from foveal.bench.sparse.check import expected, judge
from foveal.bench.sparse.inputs import make_inputs, run_step
from foveal.bench.sparse.peers import PEERS
from foveal.bench.sparse.sweep import SWEEP
from foveal.cache.query import MAX_HEADS
from foveal.formats import INDEXER_SIZES
from foveal.indexer.logits import operands
from foveal.indexer.top_k.levels import MAX_K

_CPU_DIVISOR = 16
_FLAGS = {
    "--step": choices(STEPS, "default: all four"),
    "--decode": switch("--batch paged requests, and not the last --batch tokens of one prompt"),
    "--heads": numbers(1, MAX_HEADS, "of the indexer, or of sparse_mla; default: 64"),
    "--head-size": numbers(min(INDEXER_SIZES), max(INDEXER_SIZES), "of the indexer; default: 128"),
    "--selected": numbers(1, MAX_K, "keys that a token selects; default: 2048"),
}


def _variants(args: argparse.Namespace) -> list[Case]:
    if set(args.lengths or ()) - {"equal"} and not args.decode:
        raise ValueError(
            "--lengths is given, but a prefill is one prompt; drop it, or pass --decode"
        )
    if args.head_size and set(args.step or STEPS) == {ATTEND}:
        raise ValueError(f"--head-size is the indexer's, which {ATTEND} does not run; drop it")
    if args.selected and set(args.step or STEPS) == {LOGITS}:
        raise ValueError(f"--selected has no effect on {LOGITS}; drop it")
    plain = Case(1, 1, decode=args.decode, spaced=args.spaced)
    steps = STEPS[:1] if args.step else STEPS  # `varied` puts in those that are given
    return [case for step in steps for case in varied(plain._replace(step=step), args)]


def _check(case: Case) -> None:
    if case.head_size not in INDEXER_SIZES:
        raise ValueError(f"--head-size is {case.head_size}; pass one of {INDEXER_SIZES}")
    if case.step != ATTEND and case.heads > operands.MAX_HEADS:
        raise ValueError(
            f"--heads is {case.heads}; pass at most {operands.MAX_HEADS}, or --step {ATTEND}"
        )
    if not case.decode and case.batch > case.keys:
        raise ValueError(f"--keys is {case.keys}; pass at least the prompt's {case.batch} tokens")


def _without_gpu(case: Case) -> Case:
    heads = max(case.heads // _CPU_DIVISOR, 1)
    return case._replace(heads=heads, selected=case.selected // _CPU_DIVISOR)


FAMILY = Family(
    name="sparse",
    title="Sparse attention",
    op=run_step,
    case_type=Case,
    queries_heading="heads x size",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=PEERS,
    sweep=SWEEP,
    check=_check,
    without_gpu=_without_gpu,
    shapes=((128,), KEYS),
    cpu_shapes=((2,), (256, 1024)),
    judge=judge,
    is_compute_bound=True,
)
