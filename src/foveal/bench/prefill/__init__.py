"""`bench prefill`."""

import argparse

from foveal.bench.family import Family, check_heads, choices, numbers, switch, varied
from foveal.bench.prefill.cases import DTYPES, GROUPS, Case
from foveal.bench.prefill.check import expected, judge
from foveal.bench.prefill.inputs import bind, make_inputs
from foveal.bench.prefill.peers import PEERS
from foveal.bench.prefill.sweep import SWEEP
from foveal.cache.indices import MAX_KEYS
from foveal.cache.query import MAX_HEADS
from foveal.formats import HEAD_STEP, MAX_HEAD_SIZE
from foveal.prefill import flash_attention

_CPU_HEADS_DIVISOR, _CPU_KEYS = 8, 64
_FLAGS = {
    "--heads": numbers(1, MAX_HEADS, "default: 32"),
    "--kv-heads": numbers(1, MAX_HEADS, "default: as many"),
    "--head-size": numbers(HEAD_STEP, MAX_HEAD_SIZE, "of q and k; default: 128"),
    "--value-size": numbers(HEAD_STEP, MAX_HEAD_SIZE, "default: the head size"),
    "--rope-size": numbers(0, MAX_HEAD_SIZE, "of the head size, passed as k_rope; default: 0"),
    "--dtype": choices(DTYPES, "of q, k and v; default: bf16"),
    "--shortest": numbers(1, MAX_KEYS, "ragged prompts, with lengths from this to --keys"),
    "--window": numbers(0, MAX_KEYS, "keys that a token sees, with its own; default: 0, for all"),
    "--non-causal": switch("causal=False"),
    "--backward": switch("time the backward, without its forward"),
}


def _variants(args: argparse.Namespace) -> list[Case]:
    plain = Case(1, 1, causal=not args.non_causal, backward=args.backward, spaced=args.spaced)
    return [
        case._replace(
            kv_heads=case.kv_heads if args.kv_heads else case.heads,
            value_size=case.value_size if args.value_size else case.head_size,
        )
        for case in varied(plain, args)
    ]


def _check(case: Case) -> None:
    sizes = {"head": case.head_size, "value": case.value_size, "rope": case.rope_size}
    check_heads(case.heads, case.kv_heads, {f"--{name}-size": n for name, n in sizes.items()})
    if case.rope_size >= case.head_size:
        raise ValueError(
            f"--rope-size is {case.rope_size}; pass less than the head size, {case.head_size}"
        )
    if case.shortest > case.keys:
        raise ValueError(f"--keys is {case.keys}; pass at least the shortest, {case.shortest}")
    for is_conflict, flag, other in (
        (case.shortest and case.lengths != "equal", "--shortest", "--lengths"),
        (case.window and not case.causal, "--window", "--non-causal"),
        (case.backward and case.dtype == "fp8", "--backward", "--dtype fp8"),
        (case.backward and case.rope_size, "--backward", "--rope-size"),
    ):
        if is_conflict:
            raise ValueError(f"{flag} does not go with {other}; drop one")


def _without_gpu(case: Case) -> Case:
    kv_heads = max(case.kv_heads // _CPU_HEADS_DIVISOR, 1)
    heads = case.heads // case.kv_heads * kv_heads
    return case._replace(heads=heads, kv_heads=kv_heads, shortest=min(case.shortest, _CPU_KEYS))


FAMILY = Family(
    name="prefill",
    title="Flash attention",
    op=flash_attention,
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
    shapes=((1, 4), (1024, 4096, 16384)),
    cpu_shapes=((2,), (_CPU_KEYS, 256)),
    bind=bind,
    judge=judge,
    is_compute_bound=True,
)
