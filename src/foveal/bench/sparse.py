"""`bench sparse`: the steps of DeepSeek's sparse attention, with their checks, peers and flags."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from importlib import resources
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.nn.utils.rnn import pad_sequence
from triton import cdiv

import foveal
from foveal import Quantized
from foveal.bench import accuracy
from foveal.bench.accuracy import BOUNDS, Expected, cached_keys, evenly_spaced
from foveal.bench.family import (
    FLASH_MLA_MODULE,
    Attend,
    Draw,
    Family,
    Grid,
    Peer,
    Span,
    check_prompt_keys,
    check_prompt_lengths,
    choices,
    each,
    mode_names,
    normal,
    numbers,
    switch,
    token_ends,
    varied,
)
from foveal.bench.mla import RANK, SOFTMAX_SCALE, WIDTH, flashmla_decode
from foveal.bench.timing import cold_copies
from foveal.formats.ds_mla import RECORD_BYTES
from foveal.formats.indexer import INDEXER, INDEXER_SIZES
from foveal.ops.attention import MAX_HEADS
from foveal.ops.indexer import MAX_HEADS as MAX_INDEXER_HEADS
from foveal.ops.indexer import MAX_K

STEPS = LOGITS, TOP_K, SELECT, ATTEND = "indexer_logits", "top_k", "select_keys", "sparse_mla"
DEEP_GEMM, SGLANG, BOTH = "DeepGEMM", "SGLang", "DeepGEMM + SGLang"
TORCH, FLASH_MLA, WRITE, GATHER = "torch.topk", "FlashMLA", "write only", "gather only"
PAGE_SIZE, MODEL_COUNT = 64, 2048
_CHECK_BYTES = 2048  # for each key of a request, which the check holds in float64


class Case(NamedTuple):
    """One step of the pipeline, for the last tokens of a prompt or for a token of each request."""

    batch: int  # query tokens
    keys: int  # the prompt's length, or the mean over a decode's requests
    step: str = LOGITS
    decode: bool = False
    heads: int = 64  # of the indexer, except in `sparse_mla`
    head_size: int = 128  # of the indexer
    selected: int = MODEL_COUNT  # the keys that each token selects
    lengths: str = "equal"  # of a decode's requests
    spaced: bool = False

    def __str__(self) -> str:
        return ", ".join([self.shape, self.queries, *self.variant(False)])

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        size = WIDTH if self.step == ATTEND else self.head_size
        parts = ["decode" if self.decode else "prefill", f"{self.heads} x {size}"]
        is_unusual = self.selected != MODEL_COUNT and self.step != LOGITS
        return ", ".join(parts + [f"best {self.selected}"] * is_unusual)

    def variant(self, is_basic: bool) -> list[str]:
        return [self.step, *mode_names(self.lengths, self.spaced)]

    def ends(self) -> list[int]:
        """The number of keys that each token sees."""
        return token_ends(self.batch, self.keys, self.lengths, self.decode)

    @property
    def longest(self) -> int:
        """The most keys that a token sees."""
        return max(self.ends())

    def pairs(self) -> int:
        """The number of token-key pairs that the step works on."""
        return sum(min(end, self.selected) if self.step == ATTEND else end for end in self.ends())

    def _stored_keys(self) -> int:
        return self.keys * (self.batch if self.decode else 1)

    def _key_bytes(self) -> int:
        if self.step == ATTEND:
            return RECORD_BYTES if self.decode else 2 * WIDTH
        return self.head_size + 4

    def least_bytes(self) -> int:
        indices, logits = 4 * self.batch * self.selected, 4 * self.pairs()
        if self.step == TOP_K:
            return logits + indices
        keys = min(self._stored_keys(), self.pairs()) * self._key_bytes()
        if self.step == ATTEND:
            return keys + indices + 2 * self.batch * self.heads * (WIDTH + RANK)
        queries = self.batch * self.heads * self._key_bytes()  # a weight takes a scale's 4 bytes
        return keys + queries + (logits if self.step == LOGITS else indices)

    def needed_bytes(self) -> int:
        """Each copy includes the unselected keys, and all rivals' outputs exist at once."""
        cache = self._stored_keys() * self._key_bytes()
        copy = cache * (self.step != TOP_K) + 3 * self.least_bytes()
        drawing = 2 * cache + 12 * self.batch * self.longest
        return copy * cold_copies(self.least_bytes()) + drawing + _CHECK_BYTES * self.longest

    def flops(self) -> int:
        size = {TOP_K: 0, ATTEND: WIDTH + RANK}.get(self.step, self.head_size)
        return 2 * self.pairs() * self.heads * size

    def baselines(self) -> dict[str, "Case"]:
        return {}


KEYS = 8192, 32768


def _prefill(step: str, *peers: str, heads: int = 64, head_size: int = 128) -> Grid:
    return Grid([Case(1, 1, step, False, heads, head_size)], (4096,), KEYS, peers=peers)


def _decode(step: str, *peers: str, heads: int = 64, batch: int = 64) -> Grid:
    return Grid([Case(1, 1, step, True, heads)], (batch,), KEYS, peers=peers)


GROUPS = {
    "logits": [_prefill(LOGITS, DEEP_GEMM), _decode(LOGITS, DEEP_GEMM)],
    "small-logits": [_prefill(LOGITS, WRITE, heads=4, head_size=64)],
    "top-k": [_prefill(TOP_K, SGLANG, TORCH), _decode(TOP_K, SGLANG, TORCH)],
    "select": [_prefill(SELECT, BOTH), _decode(SELECT, BOTH)],
    "prefill-128": [_prefill(ATTEND, FLASH_MLA, heads=128)],
    "prefill-16": [_prefill(ATTEND, FLASH_MLA, GATHER, heads=16)],
    "decode-128": [_decode(ATTEND, FLASH_MLA, heads=128, batch=128)],
    "decode-16": [_decode(ATTEND, FLASH_MLA, heads=16, batch=128)],
}


# The sweep.
#
# Heads are those of DeepSeek-V3.2 (64 in the indexer, 128 in MLA) and GLM-5 (32 and 64). MLA's are
# also divided over 2 to 8 GPUs. Every case selects 2048 keys, as they do and as SGLang requires.


_PREFILL = {"batch": Span(30, 4000), "keys": Span(4200, 60000)}
_DECODE = {"batch": Span(3, 200), "keys": Span(2500, 60000), "lengths": ("equal", "log-uniform")}
# Top-k has other binaries each time a row's length doubles, so these ranges are narrow.
_ONE_LEVEL = _PREFILL | {"batch": Span(140, 4000), "keys": Span(16500, 32700)}
_TWO_LEVELS = _DECODE | {"keys": Span(33000, 60000)}


def _draw(count: int, step: str, fields: Mapping[str, Any], *heads: int) -> Draw:
    return Draw(count, [Case(1, 1, step, "lengths" in fields, n) for n in heads], fields)


SWEEP = (
    _draw(5, LOGITS, _PREFILL, 64, 32),
    _draw(6, LOGITS, _DECODE, 64),
    _draw(3, TOP_K, _ONE_LEVEL, 64),
    _draw(4, TOP_K, _TWO_LEVELS, 64),
    _draw(4, SELECT, _ONE_LEVEL, 64),
    _draw(4, SELECT, _TWO_LEVELS, 64),
    _draw(6, ATTEND, _PREFILL, 16, 128, 8),
    _draw(8, ATTEND, _DECODE, 16, 64, 8),
)


# Inputs.


_FP8 = torch.float8_e4m3fn
_RECORD_SCALES = 4
_UNWRITTEN = -2  # neither an index nor padding


def run_step(step: str, **keywords: Any) -> torch.Tensor:
    """Each step is named after the public op that it calls."""
    return getattr(foveal, step)(**keywords)


class Inputs(NamedTuple):
    """Tensors that the case's step does not take are None."""

    case: Case
    ends: torch.Tensor
    q: Any = None
    k: Any = None  # a prompt's keys, or pages of records
    k_scale: Any = None
    weights: Any = None
    table: Any = None
    logits: Any = None
    indices: Any = None

    def keywords(self) -> dict[str, Any]:
        case = self.case
        if case.step == TOP_K:
            return {"step": TOP_K, "logits": self.logits, "count": case.selected, "ends": self.ends}
        found = {"step": case.step, "q": self.q}
        if case.step == ATTEND:
            kv = Quantized(self.k, format="fp8_ds_mla") if case.decode else self.k
            return found | {"kv": kv, "indices": self.indices, "softmax_scale": SOFTMAX_SCALE}
        k = Quantized(self.k, self.k_scale, INDEXER.name if case.decode else None)
        found |= {"k": k, "weights": self.weights, "ends": self.ends, "block_table": self.table}
        return found | ({"fill": False} if case.step == LOGITS else {"count": case.selected})

    def new_out(self) -> torch.Tensor:
        case, full = self.case, self.ends.new_full
        if case.step == LOGITS:  # rows are aligned as those that the op allocates itself
            padded = case.batch, cdiv(case.longest, 16) * 16
            return full(padded, torch.nan, dtype=torch.float32)[:, : case.longest]
        if case.step == ATTEND:
            return full((case.batch, case.heads, RANK), torch.nan, dtype=torch.bfloat16)
        return full((case.batch, case.selected), _UNWRITTEN)


def _uniform(shape: tuple[int, ...], generator: torch.Generator) -> torch.Tensor:
    return torch.rand(shape, generator=generator, device=generator.device)


def _joined_bytes(*parts: torch.Tensor) -> torch.Tensor:
    return torch.cat([part.view(torch.uint8) for part in parts], -1)


def _shuffled_table(case: Case, generator: torch.Generator) -> tuple[torch.Tensor, int]:
    """A block table and the number of pages. Short rows are padded with a spare page."""
    counts = [cdiv(end, PAGE_SIZE) for end in case.ends()]
    order = torch.randperm(sum(counts), generator=generator, device=generator.device).int()
    table = pad_sequence(list(order.split(counts)), batch_first=True, padding_value=len(order))
    return table, len(order) + (table.numel() > len(order))


def _indexer_inputs(case: Case, ends: torch.Tensor, generator: torch.Generator) -> Inputs:
    q = normal((case.batch, case.heads, case.head_size), _FP8, generator)
    x = Inputs(case, ends, q, weights=normal((case.batch, case.heads), torch.float32, generator))
    if not case.decode:
        k = normal((case.keys, case.head_size), _FP8, generator)
        return x._replace(k=k, k_scale=_uniform((case.keys,), generator) + 0.5)
    table, count = _shuffled_table(case, generator)
    pages = _joined_bytes(
        normal((count, PAGE_SIZE * case.head_size), _FP8, generator),
        _uniform((count, PAGE_SIZE), generator) + 0.5,
    )
    return x._replace(k=pages.view(len(pages), PAGE_SIZE, 1, -1), table=table)


def _attention_inputs(case: Case, ends: torch.Tensor, generator: torch.Generator) -> Inputs:
    """Each token selects a random subset of the keys that it sees, in random order.

    The records' scales are powers of two, as FlashMLA writes them: it rounds others to bfloat16.
    """
    ranks = _uniform((case.batch, max(case.longest, case.selected)), generator)
    ranks.masked_fill_(torch.arange(ranks.shape[1], device=ends.device) >= ends[:, None], -1)
    best, indices = ranks.topk(case.selected)
    indices.masked_fill_(best < 0, -1)
    if case.decode:
        table, count = _shuffled_table(case, generator)
        pages, slots = table.gather(1, indices.clamp_min(0) // PAGE_SIZE), count * PAGE_SIZE
        indices = indices.where(indices < 0, pages * PAGE_SIZE + indices % PAGE_SIZE)
        k = _joined_bytes(
            normal((slots, RANK), _FP8, generator),
            2 ** (2 * _uniform((slots, _RECORD_SCALES), generator) - 1).round(),
            normal((slots, WIDTH - RANK), torch.bfloat16, generator),
        ).unflatten(0, (-1, PAGE_SIZE))
    else:
        k = normal((case.keys, WIDTH), torch.bfloat16, generator)
    q = normal((case.batch, case.heads, WIDTH), torch.bfloat16, generator)
    return Inputs(case, ends, q, k, indices=indices.int())


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Top-k's time depends on its values, so its input is real logits from the indexer."""
    generator = torch.Generator(device).manual_seed(0)
    ends = torch.tensor(case.ends(), dtype=torch.int32, device=device)
    if case.step == ATTEND:
        return _attention_inputs(case, ends, generator)
    if case.step != TOP_K:
        return _indexer_inputs(case, ends, generator)
    x = _indexer_inputs(case._replace(step=LOGITS), ends, generator)
    keywords = x.keywords()
    keywords.update(fill=True, out=x.new_out())
    return Inputs(case, ends, logits=run_step(**keywords))


# Expected results, for sampled rows.


_ROWS = 16
# FP8 tensor cores round their sums, so a selection may swap keys whose logits are that close.
_BOUNDS = {LOGITS: 2e-3, TOP_K: 0.0, SELECT: 1e-2}


class Positions(NamedTuple):
    """A selection that names keys by their positions, even where they are paged."""

    indices: torch.Tensor


class Scores(NamedTuple):
    step: str
    rows: torch.Tensor
    logits: torch.Tensor  # float64 [rows, keys], and 0 outside a row's range
    inside: torch.Tensor
    table: torch.Tensor | None  # the block table's rows for these tokens


def _attention(x: Inputs, rows: torch.Tensor) -> Expected:
    indices = x.indices[rows].long()
    keys = x.k.flatten(0, -2)[indices.clamp_min(0)]
    if x.case.decode:
        records = Quantized(keys, format="fp8_ds_mla")
        keys = foveal.dequantize(records, dtype=torch.float32, backend="reference")
    scores = x.q[rows].double() @ keys.double().mT * SOFTMAX_SCALE
    scores.masked_fill_(indices[:, None] < 0, -math.inf)
    out = scores.softmax(-1) @ keys[..., :RANK].double()
    return Expected(rows, out, scores.logsumexp(-1), len(rows), BOUNDS["bf16"])


def _logits(x: Inputs, row: int, keys: int) -> torch.Tensor:
    """One token's indexer logits in float64, including those past the end of its range."""
    if x.table is None:
        k = x.k.double() * x.k_scale[:, None]
    else:
        k = cached_keys(Quantized(x.k.flatten(2), format=INDEXER.name), x.table[row])
    return x.weights[row].double() @ (x.q[row].double() @ k[:keys].T).relu()


def expected(x: Inputs) -> Expected | Scores:
    case, device = x.case, x.ends.device
    rows = torch.tensor(evenly_spaced(case.batch, _ROWS), device=device)
    if case.step == ATTEND:
        return _attention(x, rows)
    ends, table = x.ends[rows], None if x.table is None else x.table[rows]
    if case.step == TOP_K:
        logits = x.logits[rows].double()
    else:
        logits = torch.stack([_logits(x, row, case.longest) for row in rows.tolist()])
    inside = torch.arange(case.longest, device=device) < ends[:, None]
    return Scores(case.step, rows, logits.where(inside, 0), inside, table)


def _logits_errors(wanted: Scores, outputs: Sequence[torch.Tensor]) -> torch.Tensor:
    found = torch.stack([out[wanted.rows, : wanted.logits.shape[1]] for out in outputs])
    return (found.where(wanted.inside, 0) - wanted.logits).norm(dim=-1)


def _positions(wanted: Scores, output: torch.Tensor | Positions) -> torch.Tensor:
    """The selected key positions of the sampled rows.

    A slot on another request's page maps to a position past every key.
    """
    if isinstance(output, Positions):
        return output.indices[wanted.rows].long()
    slots = output[wanted.rows].long()
    if wanted.table is None:
        return slots
    pages, order = wanted.table.long().sort()
    at = torch.searchsorted(pages, slots // PAGE_SIZE).clamp_max(pages.shape[1] - 1)
    page = order.gather(1, at).where(pages.gather(1, at) == slots // PAGE_SIZE, pages.shape[1])
    return slots.where(slots < 0, page * PAGE_SIZE + slots % PAGE_SIZE)


def _selection_errors(wanted: Scores, outputs: Sequence[Any]) -> torch.Tensor:
    """The margin by which a key that was left out beats a chosen one, scaled like an L2 error.

    Order and ties do not matter. The error is infinite for a row that repeats a key, lacks one or
    leaves its range.
    """
    found = torch.stack([_positions(wanted, output) for output in outputs])
    keys, seen = wanted.logits.shape[1], wanted.inside.sum(1)
    marks = found.new_zeros((*found.shape[:2], keys + 1), dtype=torch.bool)
    marks.scatter_(2, found.where((found >= 0) & (found < keys), keys), True)
    chosen, count = marks[..., :keys] & wanted.inside, seen.clamp_max(found.shape[2])
    is_whole = (chosen.sum(2) == count) & ((found != -1).sum(2) == count)
    best_left = wanted.logits.where(wanted.inside & ~chosen, -math.inf).amax(2)
    gap = (best_left - wanted.logits.where(chosen, math.inf).amin(2)).clamp_min(0)
    return (gap * seen.sqrt()).where(is_whole, math.inf)


def judge(wanted: Expected | Scores, outputs: Sequence[Any]) -> dict[str, Any]:
    if outputs[0] is None:  # a kernel that only moves bytes has no result
        return accuracy.verdict(math.nan, True, 0)
    if isinstance(wanted, Expected):
        return accuracy.judge(wanted, outputs)
    errors = (_logits_errors if wanted.step == LOGITS else _selection_errors)(wanted, outputs)
    sizes = wanted.logits.norm(dim=1).clamp_min(torch.finfo(torch.float32).tiny)
    error = float((errors / sizes).nan_to_num(math.inf, math.inf).max())
    return accuracy.verdict(error, error <= _BOUNDS[wanted.step], len(wanted.rows))


# The peers of each step, and two kernels that only move a step's bytes.


_FLASH_MLA_HEADS = 64  # FlashMLA's heads are a multiple of this
_FLASH_MLA_KEYS = 128  # its selection is a multiple of this, or of half in a decode
_GATHERED_KEYS = 16  # the keys that a CTA loads at a time


def _deep_gemm(x: Inputs) -> Attend:
    from vllm.third_party import deep_gemm

    if not x.case.decode:
        arguments = (x.q, None), (x.k, x.k_scale), x.weights, torch.zeros_like(x.ends), x.ends
        return partial(deep_gemm.fp8_fp4_mqa_logits, *arguments, x.case.keys)
    q, lengths, columns = x.q.unsqueeze(1), x.ends.unsqueeze(1), x.table.shape[1] * PAGE_SIZE
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    logits = deep_gemm.fp8_fp4_paged_mqa_logits
    return partial(logits, (q, None), x.k, x.weights, lengths, x.table, plan, columns)


@cache
def _fast_topk() -> Callable[..., None]:
    torch.ops.load_library(str(resources.files("sgl_kernel") / "sm90" / "common_ops.abi3.so"))
    return torch.ops.sgl_kernel.fast_topk


def _sglang(x: Inputs) -> Attend:
    """SGLang's top-k, after DeepGEMM's logits unless the logits are an input."""
    logits = _deep_gemm(x) if x.logits is None else lambda: x.logits
    fast_topk, out = _fast_topk(), x.new_out()

    def select() -> Positions:
        fast_topk(logits(), out, x.ends, None)
        return Positions(out)

    return select


def _torch(x: Inputs) -> Attend:
    return lambda: torch.topk(x.logits, x.case.selected, sorted=False).indices


def _flash_mla(x: Inputs) -> Attend:
    from vllm.third_party.flashmla import flash_mla_interface as mla

    heads, indices, kv = x.case.heads, x.indices.unsqueeze(1), x.k.unsqueeze(-2)
    padding = -heads % _FLASH_MLA_HEADS
    q = torch.nn.functional.pad(x.q, (0, 0, 0, padding)) if padding else x.q
    if not x.case.decode:
        return lambda: mla.flash_mla_sparse_fwd(q, kv, indices, SOFTMAX_SCALE)[0][:, :heads]
    decode = flashmla_decode(q.unsqueeze(1), kv, None, None, is_fp8_kvcache=True, indices=indices)
    return lambda: decode()[:, 0, :heads]


def _write(x: Inputs) -> Attend:
    logits = x.weights.new_empty(x.case.pairs())

    def write() -> None:
        logits.fill_(1.5)

    return write


@triton.jit
def gather_kernel(
    words: tl.tensor,
    indices: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    KEYS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    """Each CTA XORs the 32-bit words of one token's keys, so that no load can be dropped."""
    token = tl.program_id(0).to(tl.int64)
    latent, rope = tl.zeros([KEYS, LATENT], tl.int32), tl.zeros([KEYS, ROPE], tl.int32)
    for start in range(0, count, KEYS):
        entries = start + tl.arange(0, KEYS)
        slots = tl.load(indices + token * count + entries, entries < count, other=-1)[:, None]
        keys = words + slots.to(tl.int64) * (LATENT + ROPE)
        latent ^= tl.load(keys + tl.arange(0, LATENT), slots >= 0, other=0)
        rope ^= tl.load(keys + LATENT + tl.arange(0, ROPE), slots >= 0, other=0)
    tl.store(sums + token, tl.xor_sum(tl.xor_sum(latent, 1) ^ tl.xor_sum(rope, 1), 0))


def _gather(x: Inputs) -> Attend:
    arguments = x.k.view(torch.int32), x.indices, torch.empty_like(x.ends), x.case.selected

    def gather() -> None:
        gather_kernel[(x.case.batch,)](*arguments, _GATHERED_KEYS, RANK // 2, (WIDTH - RANK) // 2)

    return gather


def _suits_deep_gemm(case: Case) -> bool:
    return case.heads in (32, 64) and case.head_size == 128


def _suits_sglang(case: Case) -> bool:
    return case.selected == MODEL_COUNT and (case.step == TOP_K or _suits_deep_gemm(case))


def _suits_flash_mla(case: Case) -> bool:
    step = _FLASH_MLA_KEYS // 2 if case.decode else _FLASH_MLA_KEYS
    return case.heads <= 2 * _FLASH_MLA_HEADS and case.selected % step == 0


def _peer(
    name: str,
    step: str,
    suits: Callable[[Case], bool],
    prepare: Callable[[Inputs], Attend],
    module: str,
    **source: Any,
) -> Peer:
    def nearest(case: Case) -> Case | None:
        return case if case.step == step and suits(case) else None

    return Peer(name, "its kernel", module, nearest, each(prepare), **source)


_SGLANG: dict[str, Any] = {"module": "sgl_kernel", "package": "sglang-kernel"}
_TORCH: dict[str, Any] = {"module": "torch", "package": "torch", "arch": None}
_TRITON: dict[str, Any] = {"module": "triton", "package": "triton", "arch": None}
_CEILING: dict[str, Any] = {"only_moves_bytes": True}

PEERS = (
    _peer(DEEP_GEMM, LOGITS, _suits_deep_gemm, _deep_gemm, "vllm.third_party.deep_gemm"),
    _peer(WRITE, LOGITS, lambda case: True, _write, **_TORCH, **_CEILING),
    _peer(SGLANG, TOP_K, _suits_sglang, _sglang, **_SGLANG),
    # torch.topk cannot pad a short row with -1.
    _peer(TORCH, TOP_K, lambda case: min(case.ends()) >= case.selected, _torch, **_TORCH),
    _peer(BOTH, SELECT, _suits_sglang, _sglang, **_SGLANG),
    _peer(FLASH_MLA, ATTEND, _suits_flash_mla, _flash_mla, FLASH_MLA_MODULE),
    _peer(GATHER, ATTEND, lambda case: not case.decode, _gather, **_TRITON, **_CEILING),
)


# The command's flags, and the family's description.


_CPU_DIVISOR = 16
_FLAGS = {
    "--step": choices(STEPS, "default: all four"),
    "--decode": switch("--batch paged requests, and not the last --batch tokens of one prompt"),
    "--heads": numbers(1, MAX_HEADS, "of the indexer, or of sparse_mla; default: 64"),
    "--head-size": numbers(min(INDEXER_SIZES), max(INDEXER_SIZES), "of the indexer; default: 128"),
    "--selected": numbers(1, MAX_K, "keys that a token selects; default: 2048"),
}


def _variants(args: argparse.Namespace) -> list[Case]:
    if not args.decode:
        check_prompt_lengths(*(args.lengths or ()))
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
    if case.step != ATTEND and case.heads > MAX_INDEXER_HEADS:
        raise ValueError(
            f"--heads is {case.heads}; pass at most {MAX_INDEXER_HEADS}, or --step {ATTEND}"
        )
    if not case.decode:
        check_prompt_keys(case.batch, case.keys)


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
