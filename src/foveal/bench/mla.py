"""`bench mla-decode`: its cases, sweep, inputs, peers and flags."""

import argparse
import itertools
import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

import foveal
from foveal import Batch, Quantized
from foveal.bench.accuracy import BOUNDS, Expected, attention, cached_keys, evenly_spaced
from foveal.bench.family import (
    FA3_MODULE,
    FLASH_MLA_MODULE,
    INVARIANT_FLAG,
    SKEWS,
    Attend,
    Draw,
    Family,
    Grid,
    Peer,
    Span,
    causal_pairs,
    choices,
    each,
    mode_names,
    numbers,
    spread,
    switch,
    with_scale,
)
from foveal.bench.timing import table_bytes
from foveal.formats import FORMATS
from foveal.formats.ds_mla import RECORD
from foveal.formats.mxfp4 import MXFP4
from foveal.ops.attention import MAX_HEADS
from foveal.ops.batch import MAX_KEYS

RANK, WIDTH = 512, 576
SOFTMAX_SCALE = WIDTH**-0.5
QUERIES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.float8_e4m3fn}


class Case(NamedTuple):
    batch: int
    keys: int  # the mean over the requests, including the query tokens' own keys
    lengths: str = "equal"
    page_size: int = 64  # 0 for contiguous keys, 1 for a page list, else a block table
    query: str = "bf16"
    spaced: bool = False
    heads: int = 16
    tokens: int = 1  # of each request, under the causal mask
    cache: str = "fp8"
    batch_invariant: bool = False
    lse: bool = False
    q_indptr: bool = False  # as an engine passes; otherwise the tokens are divided equally

    def __str__(self) -> str:
        parts = [self.shape, f"{self.heads} heads x {self.tokens}", self.cache]
        parts += ["q_indptr"] * self.q_indptr
        return ", ".join(parts + ["invariant"] * self.batch_invariant + ["LSE"] * self.lse)

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        return f"{self.heads} x {self.tokens}" + ", LSE" * self.lse

    def variant(self, is_basic: bool) -> list[str]:
        parts = [] if is_basic else [f"{self.cache} cache"]
        parts += f"page {self.page_size}" if self.page_size else "contiguous", f"{self.query} query"
        parts += ["q_indptr"] * self.q_indptr
        return parts + mode_names(self.lengths, self.spaced, self.batch_invariant)

    @property
    def rows(self) -> int:
        return self.batch * self.tokens * self.heads

    def request_lengths(self) -> list[int]:
        return spread(self.batch, self.keys, self.lengths)

    def key_bytes(self) -> int:
        format = FORMATS[self.cache]
        scales = format.scale_count(WIDTH) if format.traits.scales_apart else 0
        return format.stored_width(WIDTH) * format.dtypes[0].itemsize + scales

    def least_bytes(self) -> int:
        row = WIDTH * QUERIES[self.query].itemsize + RANK * 2 + 4 * self.lse
        return self.batch * self.keys * self.key_bytes() + self.rows * row

    def needed_bytes(self) -> int:
        """A cache is drawn in bfloat16 and then converted, and outputs are compared in float64."""
        keys = self.batch * (self.keys + self.page_size)
        columns = max(self.request_lengths()) // self.page_size + 1 if self.page_size > 1 else 0
        table = table_bytes(self.batch, columns, self.least_bytes())
        return keys * (2 * WIDTH + self.key_bytes()) + self.rows * 16 * WIDTH + table

    def flops(self) -> int:
        pairs = sum(causal_pairs(self.tokens, keys) for keys in self.request_lengths())
        return 2 * pairs * self.heads * (WIDTH + RANK)

    def baselines(self) -> dict[str, "Case"]:
        found = {}
        if self.cache in (MXFP4.name, RECORD.name):
            found["our FP8"] = self._replace(cache="fp8")
        if self.batch_invariant:
            found["default mode"] = self._replace(batch_invariant=False)
        return found


_variant = partial(Case, 1, 1)
_FP8 = [
    _variant(),
    _variant(page_size=1),
    _variant(query="fp8"),
    _variant(spaced=True),
    _variant(lengths="one-long"),
    _variant(lengths="log-uniform"),
]
_DRAFTS = [_variant(query="fp8", heads=8, tokens=4, lse=lse) for lse in (False, True)]
_BF16_AND_FP8 = _variant(cache="bf16"), _variant(query="fp8")
_WIDE = [case._replace(heads=128, tokens=n) for case in _BF16_AND_FP8 for n in (1, 2)]
_HEADS = [case._replace(heads=n) for case in _BF16_AND_FP8 for n in (16, 32, 64, 128)]
_ENGINE = [_variant(page_size=n, q_indptr=True) for n in (64, 1)]
GROUPS = {
    "fp8": [Grid(_FP8), Grid([_variant()], backend="portable")],
    **{cache: [Grid([_variant(cache=cache)])] for cache in ("bf16", MXFP4.name, RECORD.name)},
    "invariant": [Grid([_variant(batch_invariant=True)])],
    "drafts": [Grid(_DRAFTS, (64,), (80000,))],
    "wide": [Grid(_WIDE, (128,), (4096, 8192))],
    "heads": [Grid(_HEADS, (128,), (4096,))],
    "q-indptr": [Grid(_ENGINE)],
    "odd": [Grid(_ENGINE[1:], (1, 7, 45), (3000, 20000))],
    "bf16-query": [
        Grid([_variant(tokens=4, q_indptr=True)], (32,), (8192,)),
        Grid([_variant(heads=128, q_indptr=True)], (64,), (8192,)),
    ],
}


# The sweep.
#
# Heads are those of DeepSeek-V3 (128), Kimi K2 (64), MiniCPM3 (40) and GLM-4.7-Flash (20), whole or
# divided over 2 to 8 GPUs. The shortest request still has a key for each draft token.


_FIELDS = {"batch": Span(3, 320), "keys": Span(400, 60000), "lengths": SKEWS}


def _draw(count: int, cache: str, query: str, page_size: int, *sizes: tuple[int, int]) -> Draw:
    """Each of `sizes` is a pair of heads and tokens."""
    plain = Case(1, 1, page_size=page_size, query=query, cache=cache)
    return Draw(count, [plain._replace(heads=h, tokens=n) for h, n in sizes], _FIELDS)


SWEEP = (
    _draw(9, "fp8", "bf16", 64, (16, 1), (8, 1), (10, 1), (16, 1), (5, 1)),
    _draw(7, "fp8", "bf16", 1, (16, 2), (8, 4), (8, 3), (10, 2)),
    _draw(6, "fp8", "bf16", 64, (16, 3), (32, 2), (20, 2), (16, 4), (20, 3)),
    _draw(5, "fp8", "fp8", 64, (128, 2), (64, 2), (40, 3), (32, 4)),
    _draw(7, "bf16", "bf16", 16, (32, 1), (20, 1)),
    _draw(6, "bf16", "bf16", 128, (64, 1), (40, 1)),
)


# Inputs, and their expected results.


_MOST_SCORES = 2**25  # a case with at most this many scores is checked whole
_SAMPLE = 16  # requests that are checked in a larger case


class Inputs(NamedTuple):
    case: Case
    q: torch.Tensor
    q_scale: torch.Tensor | None
    kv: torch.Tensor
    kv_scale: torch.Tensor | None
    kv_indptr: torch.Tensor  # each request's part of `pages`
    pages: torch.Tensor
    kv_lens: torch.Tensor | None = None  # this and `table` are only for a block table
    table: torch.Tensor | None = None
    q_indptr: torch.Tensor | None = None

    @property
    def cache(self) -> torch.Tensor | Quantized:
        format = self.case.cache
        return self.kv if FORMATS[format].is_half else Quantized(self.kv, self.kv_scale, format)

    def _batch(self) -> Batch:
        if self.kv_lens is not None and self.table is not None:
            return Batch.paged(self.kv_lens, self.table, q_indptr=self.q_indptr)
        if self.case.page_size:
            return Batch.indexed(self.kv_indptr, self.pages, q_indptr=self.q_indptr)
        return Batch.ragged(self.kv_indptr, q_indptr=self.q_indptr)

    def keywords(self) -> dict[str, Any]:
        return {
            "q": with_scale(self.q, self.q_scale),
            "kv": self.cache,
            "batch": self._batch(),
            "softmax_scale": SOFTMAX_SCALE,
            "batch_invariant": self.case.batch_invariant,
            "return_lse": self.case.lse,
        }

    def new_out(self) -> torch.Tensor:
        dtype = self.q.dtype if self.q_scale is None else torch.bfloat16
        return self.q.new_full((*self.q.shape[:2], RANK), torch.nan, dtype=dtype)


def _stored(keys: torch.Tensor, cache: str) -> tuple[torch.Tensor, torch.Tensor | None]:
    format = FORMATS[cache]
    if format.is_half:
        return keys.to(format.dtypes[0]), None
    if format.is_fp8:
        return keys.to(format.dtypes[0]), torch.tensor([0.5], device=keys.device)
    # The reference encoder would take many times the cache's memory.
    encoded: Any = foveal.quantize(keys, cache, backend="auto")
    return encoded.data, encoded.scale


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Normal random values, drawn on the device, in shuffled pages."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, dtype=torch.bfloat16, device=device)
    index = partial(torch.tensor, dtype=torch.int32, device=device)
    lengths, page_size = case.request_lengths(), max(case.page_size, 1)
    pages = [math.ceil(length / page_size) for length in lengths]
    order = torch.randperm(sum(pages), generator=generator, dtype=torch.int32, device=device)
    kv = _stored(normal(sum(pages), page_size, WIDTH), case.cache)
    q, q_scale = normal(case.batch * case.tokens, case.heads, WIDTH), None
    if case.query == "fp8":
        quantized = foveal.quantize(q, "fp8", backend="reference")
        q, q_scale = quantized.data, quantized.scale
    indptr = index([0, *itertools.accumulate(pages)])
    x = Inputs(case, q.to(QUERIES[case.query]), q_scale, *kv, indptr, order)
    if case.q_indptr:
        x = x._replace(q_indptr=index(range(0, len(q) + 1, case.tokens)))
    if case.page_size > 1:
        table = torch.nn.utils.rnn.pad_sequence(list(order.split(pages)), batch_first=True)
        return x._replace(kv_lens=index(lengths), table=table)
    return x if case.page_size else x._replace(pages=torch.arange(len(order), device=device))


def checked_requests(case: Case) -> list[int]:
    is_whole = case.rows * case.keys <= _MOST_SCORES
    return evenly_spaced(case.batch, case.batch if is_whole else _SAMPLE)


def expected(x: Inputs) -> Expected:
    case, requests, runs = x.case, checked_requests(x.case), []
    lengths, indptr = case.request_lengths(), x.kv_indptr.tolist()
    for nth in requests:
        k = cached_keys(x.cache, x.pages[indptr[nth] : indptr[nth + 1]])[: lengths[nth], None]
        q = x.q[nth * case.tokens :][: case.tokens].double()
        q = q if x.q_scale is None else q * x.q_scale.double()
        runs.append((nth * case.tokens, *attention(q, k, k[..., :RANK], SOFTMAX_SCALE)))
    return Expected.of(runs, len(requests), BOUNDS[case.query])


# Peers. vLLM ships them all.


_PAGE_SIZE = 64  # the only page size that FlashMLA supports


def _nearest(cache: str, case: Case) -> Case | None:
    """The case for a peer whose cache and query are both in the format `cache`.

    A 16-bit peer is compared only with 16-bit caches, and an FP8 peer with all the others.
    """
    if FORMATS[case.cache].is_half != FORMATS[cache].is_half:
        return None
    return case._replace(
        page_size=_PAGE_SIZE, query=cache, cache=cache, batch_invariant=False, lse=False,
        q_indptr=False,
    )  # fmt: skip


def flashmla_fp8(x: Inputs) -> Attend:
    case, ops = x.case, torch.ops._flashmla_extension_C
    plan = ops.get_mla_decoding_metadata_dense_fp8(x.kv_lens, case.tokens * case.heads, 1)
    q, kv = x.q.unflatten(0, (case.batch, case.tokens)), x.kv.unsqueeze(2)
    arguments = q, kv, RANK, x.kv_lens, x.table, SOFTMAX_SCALE, True
    return lambda: ops.fwd_kvcache_mla_fp8(*arguments, *plan, x.q_scale, x.kv_scale)[0]


def flashmla_decode(
    q: torch.Tensor, kv: torch.Tensor, table: Any, kv_lens: Any, **options: Any
) -> Attend:
    """FlashMLA's dense or sparse decode, with its plan made."""
    from vllm.third_party.flashmla import flash_mla_interface as mla

    arguments = q, kv, table, kv_lens, RANK, mla.get_mla_metadata()[0]
    decode = partial(mla.flash_mla_with_kvcache, *arguments, softmax_scale=SOFTMAX_SCALE, **options)
    decode()  # the first call fills in the plan, which must not happen inside the timed graph
    return lambda: decode()[0]


def _flashmla_bf16(x: Inputs) -> Attend:
    q = x.q.unflatten(0, (x.case.batch, x.case.tokens))
    return flashmla_decode(q, x.kv.unsqueeze(2), x.table, x.kv_lens, causal=True)


def _fa3(x: Inputs) -> Attend:
    """FA3 takes the RoPE parts as q and k, and the latent parts as q_v and v."""
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    case, q, kv = x.case, x.q, x.kv
    q_latent, q_rope = q[..., :RANK], q[..., RANK:]
    latent, rope = kv.unsqueeze(2)[..., :RANK], kv.unsqueeze(2)[..., RANK:]
    longest = max(case.request_lengths())
    q_indptr = torch.arange(0, len(q) + 1, case.tokens, dtype=torch.int32, device=q.device)
    plan = fa.get_scheduler_metadata(
        case.batch, case.tokens, longest, case.heads, 1, WIDTH - RANK, x.kv_lens,
        headdim_v=RANK, cu_seqlens_q=q_indptr, page_size=case.page_size, causal=True,
    )  # fmt: skip
    return lambda: fa.flash_attn_varlen_func(
        q_rope, rope, latent, case.tokens, q_indptr, longest,
        seqused_k=x.kv_lens, q_v=q_latent, softmax_scale=SOFTMAX_SCALE, causal=True,
        block_table=x.table, scheduler_metadata=plan, fa_version=3,
    )  # fmt: skip


def _peer(name: str, cache: str, module: str, prepare: Callable[[Inputs], Attend]) -> Peer:
    kernel = f"its {cache.replace('fp8', 'FP8')} kernel"
    return Peer(name, kernel, module, partial(_nearest, cache), each(prepare))


PEERS = (
    _peer("FlashMLA", "fp8", "vllm._flashmla_extension_C", flashmla_fp8),
    _peer("FlashMLA", "bf16", FLASH_MLA_MODULE, _flashmla_bf16),
    _peer("FA3", "bf16", FA3_MODULE, _fa3),
)


# The command's flags, and the family's description.


_FLAGS = {
    "--page-size": numbers(0, MAX_KEYS, "0 is contiguous; default: 64 1"),
    "--heads": numbers(1, MAX_HEADS, "default: 16"),
    "--tokens": numbers(1, MAX_KEYS, "query tokens of each request, causal; default: 1"),
    "--cache": choices(tuple(FORMATS), "default: fp8"),
    "--query": choices(tuple(QUERIES), "default: bf16, or fp16 for an fp16 cache"),
    "--lse": switch("return_lse=True"),
    "--q-indptr": switch("give the batch a q_indptr, as an engine does"),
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
            1, 1, lengths, page, query, args.spaced, heads, tokens, cache, args.invariant, args.lse,
            args.q_indptr,
        )
        for cache in args.cache or ["fp8"]
        for lengths, query, page, heads, tokens in itertools.product(
            args.lengths or ["equal"],
            _queries(args, cache),
            args.page_size or [64, 1],
            args.heads or [16],
            args.tokens or [1],
        )
    ]  # fmt: skip


FAMILY = Family(
    name="mla-decode",
    title="MLA decode",
    op=foveal.mla_decode,
    case_type=Case,
    queries_heading="heads x tokens",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=PEERS,
    is_basic=lambda case: case == Case(*case[:6]),  # 16 heads, one token, FP8 and no option
    sweep=SWEEP,
)
