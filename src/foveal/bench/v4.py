"""`bench v4`: DeepSeek-V4's attention over a window's cache and a compressed one."""

import argparse
import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from triton import cdiv

import foveal
from foveal import Quantized
from foveal.bench.accuracy import BOUNDS, Expected, evenly_spaced
from foveal.bench.family import (
    FLASH_MLA_MODULE,
    Attend,
    Family,
    Grid,
    Peer,
    check_prompt_keys,
    check_prompt_lengths,
    each,
    mode_names,
    normal,
    numbers,
    switch,
    token_ends,
    varied,
)
from foveal.bench.timing import cold_copies
from foveal.formats import V4_RECORD, V4_WIDTH
from foveal.ops.attention import MAX_HEADS
from foveal.ops.indexer import MAX_K

WINDOW, MODEL_COUNT, RATIO, PAGE_SIZE = 128, 512, 4, 64
SOFTMAX_SCALE = V4_WIDTH**-0.5
_PAGE_BYTES = cdiv(PAGE_SIZE * V4_RECORD.record_bytes, 576) * 576  # as the engines pad a page
_CHECKED_ROWS = 16


class Case(NamedTuple):
    """The last tokens of a prompt, or a token of each request, in a layer that compresses by 4."""

    batch: int  # query tokens
    keys: int  # the prompt's length, or the mean over a decode's requests
    decode: bool = False
    heads: int = 64
    selected: int = MODEL_COUNT  # the compressed keys that each token selects
    lengths: str = "equal"
    spaced: bool = False

    def __str__(self) -> str:
        return ", ".join([self.shape, self.queries, *self.variant(False)])

    @property
    def shape(self) -> str:
        return f"{self.batch} x {self.keys}"

    @property
    def queries(self) -> str:
        parts = ["decode" if self.decode else "prefill", str(self.heads)]
        return ", ".join(parts + [f"best {self.selected}"] * (self.selected != MODEL_COUNT))

    def variant(self, is_basic: bool) -> list[str]:
        return ["584-byte records", *mode_names(self.lengths, self.spaced)]

    def ends(self) -> list[int]:
        """The number of tokens up to each query token."""
        return token_ends(self.batch, self.keys, self.lengths, self.decode)

    def pairs(self) -> int:
        return sum(min(end, WINDOW) + min(end // RATIO, self.selected) for end in self.ends())

    def _stored_keys(self) -> int:
        if self.decode:
            return self.batch * (WINDOW + PAGE_SIZE + max(self.ends()) // RATIO)
        return self.batch + WINDOW + self.keys // RATIO

    def least_bytes(self) -> int:
        keys = min(self._stored_keys(), self.pairs()) * V4_RECORD.record_bytes
        return keys + 4 * self.pairs() + 4 * self.batch * self.heads * V4_WIDTH

    def needed_bytes(self) -> int:
        cache = self._stored_keys() * V4_RECORD.record_bytes
        padded_q = 4 * self.batch * 128 * V4_WIDTH
        copies = (3 * cache + padded_q + 3 * self.least_bytes()) * cold_copies(self.least_bytes())
        return copies + 8 * cache + 4 * self.batch * max(self.ends())

    def flops(self) -> int:
        return 4 * self.pairs() * self.heads * V4_WIDTH

    def baselines(self) -> dict[str, "Case"]:
        return {}


def _grid(decode: bool, heads: Sequence[int], *batches: int) -> list[Grid]:
    return [Grid([Case(1, 1, decode, count) for count in heads], batches, (32768,))]


GROUPS = {
    "few-heads": _grid(True, (8, 16), 32, 128),
    "many-heads": _grid(True, (64, 128), 32, 128),
    "odd": _grid(True, (16, 32, 64), 1, 7, 300),
    "prefill": _grid(False, (16, 64), 4096),
}


class Inputs(NamedTuple):
    case: Case
    q: torch.Tensor
    sinks: torch.Tensor
    window: torch.Tensor  # padded pages, as [pages, bytes]
    indices: torch.Tensor
    lengths: torch.Tensor
    compressed: torch.Tensor
    extra_indices: torch.Tensor
    extra_lengths: torch.Tensor

    def keywords(self) -> dict[str, Any]:
        names = "q", "sinks", "indices", "lengths", "extra_indices", "extra_lengths"
        caches = {"kv": _cache(self.window), "extra_kv": _cache(self.compressed)}
        return {x: getattr(self, x) for x in names} | caches | {"softmax_scale": SOFTMAX_SCALE}

    def new_out(self) -> torch.Tensor:
        return torch.full_like(self.q, torch.nan)


def _cache(pages: torch.Tensor) -> Quantized:
    data = pages[:, : PAGE_SIZE * V4_RECORD.record_bytes].unflatten(1, (PAGE_SIZE, 1, -1))
    return Quantized(data, format=V4_RECORD.name)


def _stored(
    case: Case, positions: torch.Tensor, most: int, generator: torch.Generator
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Shuffled pages for `most` keys a request, and the slots and the counts of these positions."""
    requests, each_pages = case.batch if case.decode else 1, max(cdiv(most, PAGE_SIZE), 1)
    table = torch.randperm(requests * each_pages, generator=generator, device=generator.device)
    pages = table.new_zeros((len(table), _PAGE_BYTES), dtype=torch.uint8)
    keys = normal((len(table), PAGE_SIZE, 1, V4_WIDTH), torch.bfloat16, generator)
    foveal.quantize(keys, V4_RECORD.name, out=_cache(pages))
    table = table.view(requests, each_pages).expand(case.batch, -1)
    slots = table.gather(1, positions.clamp_min(0) // PAGE_SIZE) * PAGE_SIZE + positions % PAGE_SIZE
    return pages, slots.where(positions >= 0, -1).int(), (positions >= 0).sum(1).int()


def make_inputs(case: Case, device: torch.device) -> Inputs:
    """Each token selects a random subset of the compressed keys before it, in random order."""
    generator = torch.Generator(device).manual_seed(0)
    ends = torch.tensor(case.ends(), device=device)[:, None]
    recent = (ends - WINDOW).clamp_min(0) + torch.arange(WINDOW, device=device)
    freed = (recent[:, :1] if case.decode else recent[:1, :1]) // PAGE_SIZE * PAGE_SIZE
    recent = (recent - freed).where(recent < ends, -1)
    kept = WINDOW + PAGE_SIZE + (0 if case.decode else case.batch)
    entries = max(case.ends()) // RATIO
    ranks = torch.rand(case.batch, max(entries, case.selected), generator=generator, device=device)
    ranks.masked_fill_(torch.arange(ranks.shape[1], device=device) >= ends // RATIO, -1)
    best, chosen = ranks.topk(case.selected)
    return Inputs(
        case,
        normal((case.batch, case.heads, V4_WIDTH), torch.bfloat16, generator),
        normal((case.heads,), torch.float32, generator),
        *_stored(case, recent, kept, generator),
        *_stored(case, chosen.where(best >= 0, -1), entries, generator),
    )


def _gathered(x: Inputs) -> tuple[torch.Tensor, torch.Tensor]:
    """Both caches as one of bfloat16, which is exact, and the joined lists."""
    own, extra = (foveal.dequantize(_cache(y)).flatten(0, 1) for y in (x.window, x.compressed))
    moved = x.extra_indices.where(x.extra_indices < 0, x.extra_indices + len(own))
    return torch.cat([own, extra]), torch.cat([x.indices, moved], 1)


def expected(x: Inputs) -> Expected:
    rows = torch.tensor(evenly_spaced(x.case.batch, _CHECKED_ROWS), device=x.q.device)
    kv, indices = _gathered(x)
    keys = kv[indices[rows].long().clamp_min(0), 0].double()
    scores = x.q[rows].double() @ keys.mT * SOFTMAX_SCALE
    scores.masked_fill_(indices[rows, None] < 0, -math.inf)
    lse = scores.logsumexp(-1).logaddexp(x.sinks.double())
    return Expected(rows, (scores - lse[..., None]).exp() @ keys, lse, len(rows), BOUNDS["bf16"])


def _flash_mla(x: Inputs, is_padded: bool = True) -> Attend:
    """Q is padded to 64 heads, as in vLLM.

    A prefill gets its keys already gathered, so that part of vLLM's time is left out.
    """
    from vllm.third_party.flashmla import flash_mla_interface as mla

    heads, pad = x.case.heads, torch.nn.functional.pad
    padding = -heads % 64 * is_padded
    q, sinks = pad(x.q, (0, 0, 0, padding)), pad(x.sinks, (0, padding), value=-math.inf)
    if not x.case.decode:
        kv, indices = _gathered(x)
        prefill = q, kv, indices.unsqueeze(1), SOFTMAX_SCALE, V4_WIDTH, sinks
        return lambda: mla.flash_mla_sparse_fwd(*prefill)[0][:, :heads]
    plan = mla.get_mla_metadata()[0]

    def decode() -> Any:
        return mla.flash_mla_with_kvcache(
            q.unsqueeze(1), _cache(x.window).data, None, None, V4_WIDTH, plan, is_fp8_kvcache=True,
            indices=x.indices.unsqueeze(1), topk_length=x.lengths, attn_sink=sinks,
            extra_k_cache=_cache(x.compressed).data, extra_topk_length=x.extra_lengths,
            extra_indices_in_kvcache=x.extra_indices.unsqueeze(1),
        )[0][:, 0, :heads]  # fmt: skip

    decode()  # the first call fills in the plan, which must not happen inside the timed graph
    return decode


def _for_flash_mla(case: Case) -> Case | None:
    return case if case.heads <= 128 and case.selected % 128 == 0 else None


def _without_padding(case: Case) -> Case | None:
    """FlashMLA's prefill also takes these numbers of heads as they are."""
    return _for_flash_mla(case) if case.heads in (8, 16, 32) and not case.decode else None


_PEERS = (
    Peer("FlashMLA", "its kernel", FLASH_MLA_MODULE, _for_flash_mla, each(_flash_mla)),
    Peer(
        "FlashMLA unpadded", "its prefill kernel", FLASH_MLA_MODULE, _without_padding,
        each(partial(_flash_mla, is_padded=False)),
    ),
)  # fmt: skip
_FLAGS = {
    "--decode": switch("--batch requests, and not the last --batch tokens of one prompt"),
    "--heads": numbers(1, MAX_HEADS, "default: 64"),
    "--selected": numbers(1, MAX_K, "compressed keys that a token selects; default: 512"),
}


def _variants(args: argparse.Namespace) -> list[Case]:
    return varied(Case(1, 1, args.decode, spaced=args.spaced), args)


def _check(case: Case) -> None:
    if not case.decode:
        check_prompt_lengths(case.lengths)
        check_prompt_keys(case.batch, case.keys)


FAMILY = Family(
    name="v4",
    title="DeepSeek-V4",
    op=foveal.sparse_mla,
    case_type=Case,
    queries_heading="heads",
    groups=GROUPS,
    flags=_FLAGS,
    variants=_variants,
    make_inputs=make_inputs,
    expected=expected,
    peers=_PEERS,
    check=_check,
    without_gpu=lambda case: case._replace(heads=min(case.heads, 8), selected=32),
    shapes=((128,), (32768,)),
    cpu_shapes=((2,), (256,)),
    is_compute_bound=True,
)
