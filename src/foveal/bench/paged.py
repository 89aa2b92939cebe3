"""`bench paged`: its cases, sweep, inputs, peers and flags."""

import argparse
import importlib
import itertools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from triton import cdiv, next_power_of_2

import foveal
from foveal import Batch
from foveal.bench import vllm_int4
from foveal.bench.accuracy import (
    BOUNDS,
    Expected,
    attention,
    cached_keys,
    sampled_requests,
    sampled_tokens,
)
from foveal.bench.family import (
    FA3_MODULE,
    INVARIANT_FLAG,
    SKEWS,
    Attend,
    Draw,
    Family,
    Grid,
    Peer,
    Span,
    causal_pairs,
    check_heads,
    choices,
    each,
    mode_names,
    normal,
    numbers,
    peer_window,
    recorded_requests,
    spread,
    switch,
    varied,
    window_sides,
    with_scale,
)
from foveal.bench.timing import table_bytes
from foveal.formats import FORMATS, HEAD_STEP, INT4_SIZES, MAX_HEAD_SIZE, REGISTRY, WIDE_HEAD_SIZE
from foveal.ops.attention import MAX_HEADS
from foveal.ops.batch import MAX_KEYS, MAX_REQUESTS
from foveal.ops.paged import MAX_SPANS

CACHES, LAYOUTS = ("bf16", "fp16", "fp8", "int4"), ("NHD", "HND")
CHUNK_TOKENS, SPAN_TOKENS = 1024, 256
_Q_SCALE = 1.5


class Request(NamedTuple):
    tokens: int
    keys: int  # including the query tokens' own keys
    first_key: int  # the first key that any of its tokens sees


class Case(NamedTuple):
    batch: int
    keys: int  # the mean over the requests, including `tokens` but not `chunk_tokens`
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 128
    tokens: int = 1  # of each request that is not a chunk
    chunks: int = 0  # this many requests are prefill chunks, which add `chunk_tokens` keys
    chunk_tokens: int = 0
    lengths: str = "equal"
    page_size: int = 16
    cache: str = "bf16"
    layout: str = "NHD"
    window: int = 0  # the keys that a token sees, with its own; 0 for all
    batch_invariant: bool = False
    spaced: bool = False
    fp8_query: bool = False
    value_size: int = 0  # 0 for the head size
    spans: int = 0  # of SPAN_TOKENS each, evenly spaced among a request's keys
    peer_rounds: bool = False  # a peer stores the 16-bit cache in a 4-bit format of its own

    def __str__(self) -> str:
        parts = [self.shape, self.queries, self.cache, *["fp8 query"] * self.fp8_query]
        parts += [f"{self.spans} spans"] * (self.spans > 0)
        return ", ".join(parts + ["invariant"] * self.batch_invariant)

    @property
    def shape(self) -> str:
        tokens = f", {self.tokens} tokens" * (self.tokens > 1)
        if recorded_requests(self.lengths):
            tokens = f", {self.total_tokens} tokens in all"
        chunks = f", {self.chunks} chunks of {self.chunk_tokens}" * (self.chunks > 0)
        return f"{self.batch} x {self.keys}{tokens}{chunks}"

    @property
    def queries(self) -> str:
        values = f"/{self.v_size}" * (self.v_size != self.head_size)
        return f"{self.heads}/{self.kv_heads} x {self.head_size}{values}"

    @property
    def v_size(self) -> int:
        return self.value_size or self.head_size

    def spans_of(self, keys: int) -> list[range]:
        starts = (keys * nth // self.spans for nth in range(self.spans))
        size = min(SPAN_TOKENS, keys // max(self.spans, 1))
        return [range(start, start + size) for start in starts]

    def variant(self, is_basic: bool) -> list[str]:
        parts = [f"{self.cache} cache", f"page {self.page_size}"]
        parts += ["fp8 query"] * self.fp8_query
        parts += [self.layout] * (self.layout != "NHD")
        parts += [f"window {self.window}"] * (self.window > 0)
        parts += [f"{self.spans} spans"] * (self.spans > 0)
        return parts + mode_names(self.lengths, self.spaced, self.batch_invariant)

    @property
    def query(self) -> str:
        return "fp8" if self.fp8_query else self.out

    @property
    def out(self) -> str:
        return "fp16" if self.cache == "fp16" else "bf16"

    @property
    def cache_dtype(self) -> torch.dtype:
        return REGISTRY[self.cache].dtypes[0]

    @property
    def key_bytes(self) -> int:
        """Of one KV head's key and value."""
        values = self.head_size + self.v_size
        return values // 2 + 4 if self.cache == "int4" else values * self.cache_dtype.itemsize

    @property
    def total_tokens(self) -> int:
        return sum(request.tokens for request in self.requests())

    @property
    def most_tokens(self) -> int:
        return max(request.tokens for request in self.requests())

    @property
    def longest(self) -> int:
        return max(request.keys for request in self.requests())

    def requests(self) -> list[Request]:
        found, recorded = [], recorded_requests(self.lengths)
        for nth, keys in enumerate(spread(self.batch, self.keys, self.lengths)):
            tokens = recorded[nth][0] if recorded else self.tokens
            if nth < self.chunks:
                tokens, keys = self.chunk_tokens, keys + self.chunk_tokens
            first_key = max(keys - tokens - self.window + 1, 0) if self.window else 0
            found.append(Request(tokens, keys, first_key))
        return found

    def pages(self) -> list[range]:
        """For each request, the columns of the block table that hold the keys which it sees."""
        size = self.page_size
        return [range(x.first_key // size, math.ceil(x.keys / size)) for x in self.requests()]

    def _bytes(self, keys: int, key_bytes: int, token_itemsize: int) -> int:
        tokens = self.total_tokens * self.heads * token_itemsize
        return keys * self.kv_heads * key_bytes + (self.head_size + self.v_size) * tokens

    def least_bytes(self) -> int:
        keys = sum(x.keys - x.first_key for x in self.requests())
        saved = self.total_tokens * self.heads * self.head_size * self.fp8_query
        return self._bytes(keys, self.key_bytes, 2) - saved

    def needed_bytes(self) -> int:
        """The check holds one request in float64, twice over, and outputs in float32.

        The estimate also allows 8 bytes for each position of that request, and int4's rotation.
        """
        pages = list(map(len, self.pages()))
        cache = self._bytes(sum(pages) * self.page_size, self.key_bytes, 10)
        longest = self.longest
        table = table_bytes(self.batch, math.ceil(longest / self.page_size), self.least_bytes())
        checked = (self.head_size + self.v_size) * (48 if self.cache == "int4" else 16)
        return cache + table + self._bytes(max(pages) * self.page_size, checked, 0) + 8 * longest

    def flops(self) -> int:
        """What spans add to the causal mask does not count."""
        pairs = sum(causal_pairs(x.tokens, x.keys, self.window) for x in self.requests())
        return 2 * pairs * self.heads * (self.head_size + self.v_size)

    def baselines(self) -> dict[str, "Case"]:
        found = {}
        if self.cache == "fp8":
            found["our bf16"] = self._replace(cache="bf16", fp8_query=False)
        if self.cache == "int4":
            found["our FP8"] = self._replace(cache="fp8")
        if self.batch_invariant:
            found["default mode"] = self._replace(batch_invariant=False)
        if self.spans:
            found["no spans"] = self._replace(spans=0)
        return found


_variant = partial(Case, 1, 1)
_LONG = _variant(heads=64, head_size=64), _variant(heads=8)
_MIXED = _variant(chunks=2, chunk_tokens=CHUNK_TOKENS)


def _decodes(cache: str) -> list[Grid]:
    return [
        Grid([case._replace(cache=cache) for case in _LONG], (4, 32), (120000,)),
        Grid([_variant(cache=cache)], (64,), (4096,)),
    ]


def _and_portable(*grids: Grid) -> list[Grid]:
    return [*grids, *(grid._replace(backend="portable") for grid in grids)]


def _beside_fa3(*cases: Case, **fields: Any) -> list[Grid]:
    return [Grid([x._replace(**fields)], (x.batch,), (x.keys,), peers=("FA3",)) for x in cases]


_CHUNK, _WINDOWED = Case(1, 32768, tokens=2048), Case(2, 4096, 64, 8, 64, 4096, window=128)
_PROMPTS = _CHUNK, Case(4, 2048, tokens=2048), _MIXED._replace(batch=64, keys=4096)
_DRAFTS = (  # of 32, 32, 48 and 64 rows
    Case(8, 8192, 8, 1, tokens=4),
    Case(64, 4096, 64, 8, tokens=4),
    Case(16, 9000, 24, 2, tokens=4),
    Case(32, 16384, 16, 1, tokens=4),
)
_GEMMA_4, _QWEN_3_5 = Case(1, 1, 8, 2, 512), Case(1, 1, 16, 2, 256)
_MIMO = Case(1, 1, 64, 4, 192, value_size=128)


def _prompt_and_decodes(case: Case, peer: str) -> list[Grid]:
    return [
        Grid([case._replace(tokens=8192)], (1,), (8192,), peers=(peer,)),
        Grid([case], (32,), (16384,), peers=(peer,)),
    ]


GROUPS = {
    "decode": _and_portable(*_decodes("bf16")),
    "short": _and_portable(Grid([_variant()], (1, 4, 16), (512, 2048, 4096))),
    "mixed": _and_portable(Grid([_MIXED], (64,), (4096,))),
    "fp8": [grid._replace(peers=("FA3",)) for grid in _decodes("fp8")],
    "prefill": [Grid([_variant(tokens=n)], (batch,), (n,)) for batch, n in ((4, 2048), (1, 8192))],
    "chunks": _beside_fa3(Case(3, 100, tokens=100), Case(16, 300, tokens=300), _CHUNK, _WINDOWED),
    "fp8-chunks": _beside_fa3(*_PROMPTS, cache="fp8", fp8_query=True)
    + _beside_fa3(*_PROMPTS, _WINDOWED, cache="fp8"),
    "drafts": _beside_fa3(*_DRAFTS) + _beside_fa3(*_DRAFTS, cache="fp8", fp8_query=True),
    "int4": [grid._replace(peers=("FA3", "vLLM int4")) for grid in _decodes("int4")],
    "int4-short": [Grid([_variant(cache="int4")], (1, 4, 16), (512, 2048, 4096), peers=())],
    "int4-chunks": _beside_fa3(*_PROMPTS, _WINDOWED, cache="int4"),
    "wide-heads": _prompt_and_decodes(_GEMMA_4, "vLLM Triton")
    + _prompt_and_decodes(_QWEN_3_5, "FA3")
    + _prompt_and_decodes(_MIMO, "FA3"),
    "spans": [Grid([Case(1, 1, 16, 8, 256, 4096, spans=8)], (1,), (4096,), peers=())],
    "invariant": [
        Grid([case._replace(batch_invariant=True) for case in (_variant(), _MIXED)], (64,), (4096,))
    ],
    "long": [Grid(_LONG, (64, 128, 256), (120000,), if_it_fits=True)],
}


# The sweep. Its heads are those of real models, whole or divided over 2 to 8 GPUs.
#
# A window is shorter than the mean request, and a batch has more requests than chunks.


_DECODE_FIELDS = {"batch": Span(3, 320), "keys": Span(400, 60000), "lengths": SKEWS}
_MIXED_FIELDS = {"batch": Span(4, 200), "keys": Span(400, 16000), "chunks": (1, 1, 2, 3)}
_MIXED_FIELDS |= {"chunk_tokens": Span(40, 3000)}

# Query heads and KV heads.
_MANY_KV = (32, 8), (28, 4), (16, 2), (40, 8), (24, 2), (14, 2), (64, 4)  # Llama, Qwen, GLM-4.5
_ONE_KV = (8, 1), (16, 1), (7, 1), (12, 1), (5, 1)  # the same, with a GPU for each KV head
_GEMMA = (16, 8), (8, 4)


def _draw(count: int, heads: Sequence[tuple[int, int]], size: int = 128, /, **fields: Any) -> Draw:
    return Draw(count, [Case(1, 1, *pair, size) for pair in heads], _DECODE_FIELDS | fields)


SWEEP = (
    _draw(7, _MANY_KV, layout=("NHD", "HND")),
    _draw(1, _MANY_KV, window=(4096,), keys=Span(5000, 30000)),  # Mistral
    _draw(5, _ONE_KV, page_size=(1,)),
    _draw(2, [(32, 8), (16, 4)], tokens=(2, 3, 4)),
    _draw(4, [(28, 4), (8, 1), (24, 2), (40, 8)], tokens=(4, 5, 6)),
    _draw(7, [(32, 8), (8, 1), *_MANY_KV[1:]], **_MIXED_FIELDS),
    _draw(1, _MANY_KV, window=(4096,), **_MIXED_FIELDS | {"keys": Span(5000, 30000)}),
    _draw(4, [(64, 8), (32, 4)], 64, window=(0, 128)),  # gpt-oss
    _draw(3, _GEMMA, 256, window=(0, 1024), keys=Span(1200, 30000), page_size=(48,)),
    _draw(3, [(32, 32), (16, 16), (8, 8)], 96, page_size=(256,), **_MIXED_FIELDS),  # Phi-3
    _draw(3, [(32, 8), (28, 4), (64, 4)], cache=("fp8",)),
)


# Inputs, and their expected results.


class Inputs(NamedTuple):
    case: Case
    q: torch.Tensor
    k: torch.Tensor  # [pages, page size, KV heads, size] in either layout
    v: torch.Tensor
    q_scale: torch.Tensor | None
    k_scale: torch.Tensor | None
    v_scale: torch.Tensor | None
    q_indptr: torch.Tensor
    kv_lens: torch.Tensor
    table: torch.Tensor
    spans: torch.Tensor | None

    def keywords(self) -> dict[str, Any]:
        return {
            "q": with_scale(self.q, self.q_scale),
            "k": with_scale(self.k, self.k_scale),
            "v": with_scale(self.v, self.v_scale),
            "batch": Batch.paged(self.kv_lens, self.table, q_indptr=self.q_indptr),
            "window": window_sides(self.case.window),
            "spans": self.spans,
            "max_q_len": self.case.most_tokens,
            "batch_invariant": self.case.batch_invariant,
        }

    def new_out(self) -> torch.Tensor:
        shape, dtype = (*self.q.shape[:2], self.case.v_size), FORMATS[self.case.out].dtypes[0]
        return self.q.new_full(shape, torch.nan, dtype=dtype)


def _cache(case: Case, pages: int, size: int, generator: torch.Generator) -> torch.Tensor:
    draw: Any = partial(normal, dtype=case.cache_dtype, generator=generator)
    if case.cache == "int4":
        draw, size = partial(_random_bytes, generator=generator), size // 2
    if case.layout == "NHD":
        return draw((pages, case.page_size, case.kv_heads, size))
    return draw((pages, case.kv_heads, case.page_size, size)).transpose(1, 2)


def _random_bytes(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.randint(
        256, shape, generator=generator, dtype=torch.uint8, device=generator.device
    )


def _scale(case: Case, pages: int, size: float, generator: torch.Generator) -> torch.Tensor | None:
    """The scales that give K or V about this size. Int4's lie as `quantize` lays them out."""
    if case.cache != "int4":
        return torch.tensor([size], device=generator.device) if case.cache == "fp8" else None
    steps = _random_bytes((pages, case.kv_heads, case.page_size), generator) // 4 + 64
    return steps.half().mul_(size / 1024).transpose(1, 2)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Normal random values, or random codes of int4, drawn on the device, in shuffled pages.

    As in an engine, the pages that a window has left behind are gone, and their entries are 0.
    """
    generator = torch.Generator(device).manual_seed(0)
    index = partial(torch.tensor, dtype=torch.int32, device=device)
    requests, columns = case.requests(), case.pages()
    counts = list(map(len, columns))
    order = torch.randperm(sum(counts), generator=generator, dtype=torch.int32, device=device)
    table = order.new_zeros(case.batch, max(span.stop for span in columns))
    for row, span, pages in zip(table, columns, order.split(counts), strict=True):
        row[span.start : span.stop] = pages
    spans = [[(span.start, span.stop) for span in case.spans_of(x.keys)] for x in requests]
    q_shape = case.total_tokens, case.heads, case.head_size
    return Inputs(
        case,
        normal(q_shape, FORMATS[case.query].dtypes[0], generator),
        _cache(case, len(order), case.head_size, generator),
        _cache(case, len(order), case.v_size, generator),
        torch.tensor([_Q_SCALE], device=device) if case.fp8_query else None,
        _scale(case, len(order), 0.5, generator),
        _scale(case, len(order), 2.0, generator),
        index([0, *itertools.accumulate(request.tokens for request in requests)]),
        index([request.keys for request in requests]),
        table,
        index(spans) if case.spans else None,
    )


def expected(x: Inputs) -> Expected:
    """Each run of tokens is computed as a request of its own, without the later tokens' keys."""
    case, requests, columns, given = x.case, x.case.requests(), x.case.pages(), x.keywords()
    starts = [0, *itertools.accumulate(request.tokens for request in requests)]
    sampled, runs = sampled_requests(case.batch, case.keys), []
    for nth in sampled:
        (tokens, keys, _), span = requests[nth], columns[nth]
        images = case.spans_of(keys)
        k, v = (cached_keys(given[name], x.table[nth, span.start : span.stop]) for name in "kv")
        for run in sampled_tokens(tokens):
            start, own = starts[nth] + run.start, range(keys - tokens, keys)[run.start : run.stop]
            ahead = [next((y.stop - 1 - at for y in images if at in y), 0) for at in own]
            end = max(own.stop + ahead[-1] - span.start * case.page_size, 0)
            q = x.q[start : start + len(run)].double() * (_Q_SCALE if case.fp8_query else 1)
            found = attention(q, k[:end], v[:end], case.head_size**-0.5, True, case.window, ahead)
            runs.append((start, *found))
    bound = vllm_int4.BOUND if case.peer_rounds else BOUNDS[case.query]
    return Expected.of(runs, len(sampled), bound)


# Peers. Each is called as an engine calls it, on the same tensors as Foveal.


_VLLM_MODULE = "vllm.v1.attention.ops.triton_unified_attention"
_VLLM_SEGMENTS, _VLLM_SPLIT_PROGRAMS = 16, 128  # it uses split-KV up to 128 requests x KV heads
_FLASHINFER_WORKSPACE = 512 << 20


def _without_int4(case: Case) -> Case:
    """No peer reads Foveal's int4, so most get FP8."""
    return case._replace(cache="fp8") if case.cache == "int4" else case


def _nearest(case: Case) -> Case | None:
    if case.spans or case.v_size != case.head_size:
        return None
    return _without_int4(case)._replace(batch_invariant=False, fp8_query=False)


def _nearest_in_16_bits(case: Case) -> Case | None:
    return None if case.cache in ("fp8", "int4") else _nearest(case)


def _nearest_in_one_type(case: Case) -> Case | None:
    if case.spans or case.head_size > MAX_HEAD_SIZE:
        return None
    case = _without_int4(case)
    return case._replace(batch_invariant=False, fp8_query=case.cache == "fp8")


def _nearest_in_4_bits(case: Case) -> Case | None:
    nearest = _nearest(case) if case.cache == "int4" else None
    return nearest and nearest._replace(cache="bf16", peer_rounds=True)


def fa3(x: Inputs, causal: bool = True, **options: Any) -> Attend:
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    case, longest, window = x.case, x.case.longest, peer_window(x.case.window)
    plan = fa.get_scheduler_metadata(
        case.batch, case.most_tokens, longest, case.heads, case.kv_heads, case.head_size, x.kv_lens,
        qkv_dtype=x.q.dtype, cu_seqlens_q=x.q_indptr, page_size=case.page_size, causal=causal,
        window_size=window, headdim_v=case.v_size,
    )  # fmt: skip
    scales = {"q_descale": x.q_scale, "k_descale": x.k_scale, "v_descale": x.v_scale}
    descales = {n: y.expand(case.batch, case.kv_heads) for n, y in scales.items() if y is not None}
    return partial(
        fa.flash_attn_varlen_func, x.q, x.k, x.v, case.most_tokens, x.q_indptr, longest,
        seqused_k=x.kv_lens, causal=causal, window_size=window, block_table=x.table,
        scheduler_metadata=plan, fa_version=3, **descales, **options,
    )  # fmt: skip


def _vllm_triton(copies: Sequence[Inputs]) -> list[Attend]:
    vllm = importlib.import_module(_VLLM_MODULE)
    case, device = copies[0].case, copies[0].q.device
    mode = {"kv_quant_mode": vllm.KVQuantMode.FP8_PER_TENSOR} if case.cache == "fp8" else {}
    longest, most = case.longest, _VLLM_SPLIT_PROGRAMS // case.kv_heads
    scratch = [
        torch.empty(most, case.heads, _VLLM_SEGMENTS, *last, device=device)
        for last in ([next_power_of_2(case.head_size)], [], [])
    ]

    def prepared(x: Inputs) -> Attend:
        if not case.peer_rounds:
            return partial(attend, x, x.new_out(), **mode)
        k, v, scales = vllm_int4.rounded(x.k, x.v)
        scales["kv_quant_mode"] = vllm.KVQuantMode.INT4_PER_TOKEN_HEAD
        return partial(attend, x._replace(k=k, v=v), x.new_out(), **scales)

    def attend(x: Inputs, out: torch.Tensor, **mode: Any) -> torch.Tensor:
        vllm.unified_attention(
            x.q, x.k, x.v, out, x.q_indptr, case.most_tokens, x.kv_lens, longest,
            case.head_size**-0.5, True, peer_window(case.window), x.table, 0.0, None,
            x.k_scale, x.v_scale, most, _VLLM_SEGMENTS, *scratch, **mode,
        )  # fmt: skip
        return out

    return list(map(prepared, copies))


def _page_list(x: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """FlashInfer's form of the table: an indptr, the pages, and each last page's length."""
    size = x.case.page_size
    counts = [cdiv(request.keys, size) for request in x.case.requests()]
    pages = torch.cat([row[:count] for row, count in zip(x.table, counts, strict=True)])
    return pages.new_tensor([0, *itertools.accumulate(counts)]), pages, (x.kv_lens - 1) % size + 1


def _flashinfer(copies: Sequence[Inputs]) -> list[Attend]:
    """FlashInfer's fa2 kernels. A plan pins megabytes of memory, so the copies share one."""
    flashinfer, first = importlib.import_module("flashinfer"), copies[0]
    case, workspace = first.case, first.q.new_zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8)
    sizes = case.heads, case.kv_heads, case.head_size, case.page_size
    keywords: dict[str, Any] = {"q_data_type": first.q.dtype, "kv_data_type": first.k.dtype}
    if case.window:
        keywords["window_left"] = case.window - 1
    if case.most_tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*_page_list(first), *sizes, **keywords)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        wrapper.plan(first.q_indptr, *_page_list(first), *sizes, causal=True, **keywords)
    return [partial(wrapper.run, x.q, (x.k, x.v)) for x in copies]


PEERS = (
    Peer("FA3", "its kernel", FA3_MODULE, _nearest_in_one_type, each(fa3)),
    Peer(
        "vLLM Triton", "its kernel", _VLLM_MODULE, _nearest, _vllm_triton, arch=None,
        is_triton=True,
    ),
    Peer(
        "vLLM int4", "its kernel", vllm_int4.MODULE, _nearest_in_4_bits, _vllm_triton, arch=None,
        is_triton=True,
    ),
    Peer(
        "FlashInfer", "its kernel", "flashinfer", _nearest_in_16_bits, _flashinfer, arch=None,
        package="flashinfer-python", flag="--flashinfer",
    ),
)  # fmt: skip


# The command's flags, and the family's description.


_CPU_TOKENS = 16
_FLAGS = {
    "--heads": numbers(1, MAX_HEADS, "default: 32"),
    "--kv-heads": numbers(1, MAX_HEADS, "default: 8"),
    "--head-size": numbers(HEAD_STEP, WIDE_HEAD_SIZE, "of q and k; default: 128"),
    "--value-size": numbers(HEAD_STEP, WIDE_HEAD_SIZE, "default: the head size"),
    "--spans": numbers(0, MAX_SPANS, f"of {SPAN_TOKENS} tokens that see each other; default: 0"),
    "--tokens": numbers(1, MAX_KEYS, "of each request that is not a chunk, causal; default: 1"),
    "--chunks": numbers(0, MAX_REQUESTS, "requests of the batch that are prefills; default: 0"),
    "--chunk-tokens": numbers(1, MAX_KEYS, f"that each adds to its keys; default: {CHUNK_TOKENS}"),
    "--page-size": numbers(1, MAX_KEYS, "default: 16"),
    "--cache": choices(CACHES, "default: bf16"),
    "--fp8-query": switch("in place of a 16-bit one, which FA3 cannot have over an FP8 cache"),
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
        1, 1, chunk_tokens=CHUNK_TOKENS, batch_invariant=args.invariant, spaced=args.spaced,
        fp8_query=args.fp8_query,
    )  # fmt: skip
    return [case if case.chunks else case._replace(chunk_tokens=0) for case in varied(plain, args)]


def _check(case: Case) -> None:
    sizes = {"--head-size": case.head_size, "--value-size": case.v_size}
    check_heads(case.heads, case.kv_heads, sizes)
    if case.cache == "int4" and not (case.head_size == case.v_size and case.v_size in INT4_SIZES):
        raise ValueError(
            f"--cache is int4, but the heads are {case.queries}; pass a --head-size of 64, 128 or"
            " 256, and no other --value-size"
        )
    if (longest := case.longest) > MAX_KEYS:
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
    op=foveal.paged_attention,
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
