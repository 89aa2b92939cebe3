"""`bench prefixes`: decodes whose requests begin with the same pages, in GQA and in MLA.

Inputs, checks and peers are those of `bench paged` and `bench mla-decode`, with another table.
"""

import argparse
import random
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from triton import cdiv

import foveal
from foveal.bench import mla, paged
from foveal.bench.family import (
    FA3_MODULE,
    Attend,
    Family,
    Grid,
    Peer,
    choices,
    each,
    mode_names,
    numbers,
    recorded_lengths,
    varied,
)
from foveal.ops.batch import MAX_KEYS, MAX_REQUESTS

GQA, MLA = "gqa", "mla"
_FAMILIES = {GQA: paged.FAMILY, MLA: mla.FAMILY}
# How a case is called. The last is FlashMLA's way, which is a plain batch too.
FOUND, PLAIN, TWO_PASSES, FP8_QUERY = "share_prefixes", "plain batch", "two passes", "fp8 query"
_STEP = 64  # keys: a shared length is a multiple of this, and so of both page sizes
_MOST_MEMBERS, _SHORTEST = 40, 256  # of the groups with log-uniform lengths


class Case(NamedTuple):
    batch: int
    keys: int  # of each request's own
    attention: str = GQA
    shared: int = 8192  # the keys of each group
    groups: int = 1
    common: int = 0  # the keys before those, which all requests have
    lengths: str = "equal"  # or "log-uniform": groups of random sizes, with up to `shared` keys
    mode: str = FOUND
    spaced: bool = False

    def __str__(self) -> str:
        return f"{self.shape}, {self.attention}, {self.mode}"

    @property
    def shape(self) -> str:
        parts = " + ".join(str(x) for x in (self.common, self.shared, self.keys) if x)
        has_count = self.shared and self.lengths == "equal"
        return f"{self.batch} x ({parts})" + f", {self.groups}" * bool(has_count)

    @property
    def queries(self) -> str:
        return "32/8 x 128" if self.attention == GQA else "16 MLA"

    def variant(self, is_basic: bool) -> list[str]:
        cache = "bf16 cache, page 16" if self.attention == GQA else "fp8 cache, page 64"
        return [cache, *mode_names(self.lengths, self.spaced)]

    def layout(self) -> tuple[list[int], list[int]]:
        """Each request's group, and each group's keys. Only two passes need sorted requests."""
        if self.lengths == "equal":
            found = [nth % self.groups for nth in range(self.batch)]
            return sorted(found) if self.mode == TWO_PASSES else found, [self.shared] * self.groups
        draw, found = random.Random(0), []
        keys: list[int] = []
        while len(found) < self.batch:
            found += [len(keys)] * (1 + int(draw.random() * _MOST_MEMBERS))
            keys.append(
                int(_SHORTEST * (self.shared / _SHORTEST) ** draw.random()) // _STEP * _STEP
            )
        return sorted(found[: self.batch], key=lambda _: draw.random()), keys

    def whole(self) -> Any:
        """The case of the op's own family that has these lengths, without the sharing."""
        groups, keys = self.layout()
        requests = [(1, self.common + keys[group] + self.keys) for group in groups]
        sizes = self.batch, sum(x for _, x in requests) // self.batch
        if self.attention == GQA:
            return paged.Case(*sizes, lengths=recorded_lengths(requests))
        query = "fp8" if self.mode == FP8_QUERY else "bf16"
        return mla.Case(*sizes, recorded_lengths(requests), query=query, q_indptr=True)

    def distinct(self) -> Any:
        """A case with one request, which has as many keys as the cache does."""
        keys = self.common + sum(self.layout()[1]) + self.batch * cdiv(self.keys, _STEP) * _STEP
        return self.whole()._replace(batch=1, keys=keys, lengths="equal")

    def least_bytes(self) -> int:
        rows = self.whole()._replace(keys=0, lengths="equal")
        return int(self.distinct().least_bytes() + rows.least_bytes())

    def needed_bytes(self) -> int:
        return int(2 * self.distinct().needed_bytes())

    def flops(self) -> int:
        return int(self.whole().flops())

    @property
    def suits_two_passes(self) -> bool:
        is_even = self.lengths == "equal" and self.batch % self.groups == 0
        return is_even and self.shared > 0 and not self.common

    def baselines(self) -> dict[str, "Case"]:
        modes = [PLAIN, *[TWO_PASSES] * self.suits_two_passes]
        return {f"our {mode}": self._replace(mode=mode) for mode in modes}


def _grids(*cases: Case) -> list[Grid]:
    both = (x._replace(attention=kind) for kind in (GQA, MLA) for x in cases)
    return [Grid([x], (x.batch,), (x.keys,)) for x in both]


GROUPS = {
    "rollouts": _grids(
        Case(64, 512),
        Case(64, 512, groups=8),
        Case(256, 256, shared=2048),
        Case(128, 1024, shared=16384, groups=16),
        Case(16, 1024, shared=32768, groups=2),
    ),
    "nested": _grids(
        Case(128, 512, shared=4096, groups=16, common=4096),
        Case(128, 512, shared=16384, common=4096, lengths="log-uniform"),
    ),
    "small": _grids(Case(8, 256, shared=16384), Case(32, 256), Case(12, 300, shared=3072)),
    "unshared": _grids(Case(8, 1024, shared=0), Case(64, 8192, shared=0)),
}


class Inputs(NamedTuple):
    case: Case
    whole: Any  # the Inputs of the op's own family
    words: torch.Tensor  # of `share_prefixes`

    def keywords(self) -> dict[str, Any]:
        found: dict[str, Any] = self.whole.keywords()
        if self.case.mode == FOUND:
            found["batch"]._prefixes = self.words
            found["batch"]._page_size = self.whole.case.page_size
        return found

    def new_out(self) -> torch.Tensor:
        found: torch.Tensor = self.whole.new_out()
        return found


def _with_table(x: Any, case: Any, table: torch.Tensor, lengths: list[int]) -> Any:
    """Inputs with other requests, which divide the tokens equally."""
    index = partial(torch.tensor, dtype=torch.int32, device=table.device)
    q_indptr = index(range(0, len(x.q) + 1, case.tokens))
    x = x._replace(case=case, table=table, kv_lens=index(lengths), q_indptr=q_indptr)
    if isinstance(x, mla.Inputs):
        starts = index([nth * table.shape[1] for nth in range(case.batch + 1)])
        return x._replace(pages=table.flatten(), kv_indptr=starts)
    return x


def make_inputs(case: Case, device: torch.device) -> Inputs:
    family, whole, (groups, keys) = _FAMILIES[case.attention], case.whole(), case.layout()
    pool: Any = family.make_inputs(case.distinct(), device)
    counts = [cdiv(x, whole.page_size) for x in (case.common, *keys, *[case.keys] * case.batch)]
    common, *others = pool.table[0, : sum(counts)].split(counts)
    rows = [torch.cat([common, others[x], others[len(keys) + nth]]) for nth, x in enumerate(groups)]
    queries: Any = family.make_inputs(whole._replace(keys=1, lengths="equal"), device)
    pool = pool._replace(q=queries.q, q_scale=queries.q_scale)
    table = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    x = _with_table(pool, whole, table, [case.common + keys[x] + case.keys for x in groups])
    return Inputs(case, x, foveal.share_prefixes(x.keywords()["batch"], whole.page_size)._prefixes)


def expected(x: Inputs) -> Any:
    return _FAMILIES[x.case.attention].expected(x.whole)


def _in_two_passes(x: Inputs, prepare: Callable[[Any, bool], Attend]) -> Attend:
    """`prepare(inputs, causal)` makes a call that returns an output and its LSE."""
    case, whole = x.case, x.whole
    members, pages = case.batch // case.groups, case.shared // whole.case.page_size
    shared = whole.case._replace(batch=case.groups, keys=case.shared, tokens=members)
    own = whole.case._replace(keys=case.keys)
    tables = whole.table[::members, :pages].contiguous(), whole.table[:, pages:].contiguous()
    first, second = (
        prepare(
            _with_table(whole, y._replace(lengths="equal"), table, [y.keys] * y.batch), y is own
        )
        for y, table in zip((shared, own), tables, strict=True)
    )
    return lambda: foveal.merge_states(*first(), *second())[0]


def attend(kind: str, **keywords: Any) -> Any:
    return _FAMILIES[kind].op(**keywords)


def bind(op: Callable[..., Any], x: Inputs) -> Attend:
    def one_pass(inputs: Any, causal: bool) -> Attend:
        keywords = inputs.keywords() | {"causal": causal, "return_lse": True}
        return partial(op, x.case.attention, **keywords)

    if x.case.mode == TWO_PASSES:
        return _in_two_passes(x, one_pass)
    return partial(op, x.case.attention, **x.keywords(), out=x.new_out())


# Peers.


def _fa3_with_lse(x: paged.Inputs, causal: bool) -> Attend:
    call = paged.fa3(x, causal, return_softmax_lse=True)

    def attend() -> tuple[torch.Tensor, torch.Tensor]:
        out, lse = call()
        return out, lse.T

    return attend


def _nearest(kind: str, mode: str, case: Case) -> Case | None:
    is_served = case.attention == kind and (mode != TWO_PASSES or case.suits_two_passes)
    return case._replace(mode=mode) if is_served else None


def _peer(name: str, kind: str, mode: str, module: str, prepare: Callable[[Any], Attend]) -> Peer:
    return Peer(name, "its kernel", module, partial(_nearest, kind, mode), each(prepare))


PEERS = (
    _peer("FA3", GQA, PLAIN, FA3_MODULE, lambda x: paged.fa3(x.whole)),
    _peer(
        "FA3, two passes", GQA, TWO_PASSES, FA3_MODULE,
        partial(_in_two_passes, prepare=_fa3_with_lse),
    ),
    _peer(
        "FlashMLA", MLA, FP8_QUERY, "vllm._flashmla_extension_C",
        lambda x: mla.flashmla_fp8(x.whole),
    ),
)  # fmt: skip


# The command's flags, and the family's description.


_FLAGS = {
    "--attention": choices((GQA, MLA), "32/8 x 128 over bf16, or 16 heads over FP8; default: gqa"),
    "--shared": numbers(0, MAX_KEYS, "keys of each group, before the own --keys; default: 8192"),
    "--groups": numbers(1, MAX_REQUESTS, "default: 1"),
    "--common": numbers(0, MAX_KEYS, "keys that all requests have before those; default: 0"),
}


def _variants(args: argparse.Namespace) -> list[Case]:
    return varied(Case(1, 1, spaced=args.spaced), args)


def _check(case: Case) -> None:
    for flag, keys in ("--shared", case.shared), ("--common", case.common):
        if keys % _STEP:
            raise ValueError(f"{flag} is {keys}; pass a multiple of {_STEP}")
    if case.groups > case.batch:
        raise ValueError(f"--groups is {case.groups}; pass at most the --batch of {case.batch}")
    if case.lengths == "one-long":
        raise ValueError("--lengths is one-long, which groups cannot be; pass log-uniform")
    if case.lengths != "equal" and (case.groups > 1 or case.shared < _SHORTEST):
        raise ValueError(
            f"--lengths is {case.lengths}, which draws the groups; drop --groups, and pass a"
            f" --shared of {_SHORTEST} or more"
        )


def _without_gpu(case: Case) -> Case:
    shared, common = (min(x, _SHORTEST) for x in (case.shared, case.common))
    return case._replace(shared=shared, common=common, groups=min(case.groups, 2))


FAMILY = Family(
    name="prefixes",
    title="Shared prefixes",
    op=attend,
    case_type=Case,
    queries_heading="heads",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=PEERS,
    check=_check,
    without_gpu=_without_gpu,
    shapes=((64,), (512,)),
    cpu_shapes=((8,), (64,)),
    bind=bind,
)
