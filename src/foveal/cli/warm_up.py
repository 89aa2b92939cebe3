"""`foveal warm-up`: the serving steps of three kinds of model, in the form of `foveal.warm_up`."""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import triton
from triton import cdiv

import foveal
from foveal.bench.family import Flag, number, switch
from foveal.formats import (
    FORMATS,
    HEAD_STEP,
    INDEXER,
    INT4,
    INT4_SIZES,
    MAX_HEAD_SIZE,
    RECORD_LATENT,
    RECORD_WIDTH,
    REGISTRY,
    ROPE,
    SCALE_BYTES,
    WIDE_HEAD_SIZE,
    are_head_sizes,
    parts_of,
)
from foveal.ops.attention import MAX_HEADS
from foveal.ops.batch import MAX_KEYS, MAX_REQUESTS
from foveal.ops.indexer import MAX_HEADS as MAX_INDEXER_HEADS
from foveal.ops.indexer import MAX_K
from foveal.runtime.target import target_of

_PAGES = 2  # the number of pages does not select a binary
_SIZE = 128  # DeepSeek's head dim for V, for K without RoPE, and in the indexer
_MOST_TOKENS = 2**20
_MOST_SCORED = 2**26  # keys of a row, well within the default scratch of `select_keys`


class Model:
    """The calls that the flags describe. Index tensors are zeros, so they are valid on a device."""

    def __init__(self, flags: argparse.Namespace, device: torch.device) -> None:
        self._flags, self._device = flags, device
        self._dtype = torch.float16 if flags.cache == "fp16" else torch.bfloat16
        self._options: dict[str, Any] = {
            "return_lse": flags.lse,
            "batch_invariant": flags.invariant,
        }

    def mla(self, requests: int, tokens: int, keys: int) -> None:
        kv, heads = self._appended(tokens), self._flags.heads
        for count, batch in self._batches(requests, tokens, keys):
            q = self._empty(count, heads, RECORD_WIDTH)
            foveal.mla_decode(q, kv, batch, softmax_scale=1.0, **self._options)
        total = min(requests * keys, MAX_KEYS)
        k, rope = self._expanded(total, heads, _SIZE), self._expanded(total, ROPE)
        out, lse = self._prefill(requests, self._empty(tokens, heads, _SIZE + ROPE), k, k_rope=rope)
        foveal.merge_states(out, lse, out, lse)

    def paged(self, requests: int, tokens: int, keys: int, longest: int) -> None:
        flags = self._flags
        head = flags.kv_heads, flags.head_size
        kv = self._cache(flags.cache, *head), self._cache(flags.cache, *head)
        if flags.calibrated:
            calibration = self._empty(2, *head, dtype=torch.float32)
            kv = foveal.Quantized(*parts_of("k", kv[0]), calibration), kv[1]
        new = self._empty(tokens, *head)
        foveal.append_kv(kv, (new, new), self._zeros(tokens, dtype=torch.int64))
        sinks = self._zeros(flags.heads, dtype=self._dtype) if flags.sinks else None
        scores: dict[str, Any] = {"softcap": float(flags.softcap), "sinks": sinks}
        for count, batch in self._batches(requests, tokens, keys):
            q = self._empty(count, flags.heads, flags.head_size)
            options = scores | self._options
            for window in None, (127, 0):  # a small window may have binaries of its own
                foveal.paged_attention(q, *kv, batch, window=window, max_q_len=longest, **options)
        k = self._expanded(min(requests * keys, MAX_KEYS), *head)
        q = self._empty(tokens, flags.heads, flags.head_size)
        foveal.merge_states(*self._prefill(requests, q, k, **scores) * 2)

    def sparse(self, requests: int, tokens: int, keys: int) -> None:
        flags, kv = self._flags, self._appended(tokens)
        pages = self._empty(_PAGES, flags.page_size, _SIZE + SCALE_BYTES, dtype=torch.uint8)
        k = foveal.Quantized(pages, format=INDEXER.name)
        foveal.append_kv(k, self._empty(tokens, _SIZE), self._zeros(tokens, dtype=torch.int64))
        if not (rows := tokens - tokens % requests):
            return
        q = foveal.quantize(self._empty(rows, flags.indexer_heads, _SIZE), "fp8").data
        weights, ends = (
            self._empty(rows, flags.indexer_heads, dtype=torch.float32),
            self._zeros(rows),
        )
        table = self._zeros(requests, cdiv(keys, flags.page_size))
        slots = foveal.select_keys(q, k, weights, ends, flags.selected, block_table=table)
        q = self._empty(rows, flags.heads, RECORD_WIDTH)
        foveal.sparse_mla(q, kv, slots, softmax_scale=1.0, **self._options)

    def _empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self._dtype, device=self._device)

    def _zeros(self, *shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
        return torch.zeros(shape, dtype=dtype, device=self._device)

    def _expanded(self, keys: int, *shape: int) -> torch.Tensor:
        return self._empty(1, *shape).expand(keys, *shape)

    def _cache(self, name: str, *token: int) -> torch.Tensor | foveal.Quantized:
        format, leading = REGISTRY[name], (_PAGES, self._flags.page_size, *token[:-1])
        if format is INT4:
            return foveal.Quantized(*INT4.allocate(self._empty(*leading, token[-1])), name)
        data = self._empty(*leading, format.stored_width(token[-1]), dtype=format.dtypes[0])
        if not format.scale_dtypes:
            return data if format.is_half else foveal.Quantized(data, None, name)
        shape = (1,) if format.is_fp8 else (*leading, format.scale_count(token[-1]))
        return foveal.Quantized(data, self._empty(*shape, dtype=format.scale_dtypes[0]), name)

    def _appended(self, tokens: int) -> torch.Tensor | foveal.Quantized:
        """Make a latent cache, and append `tokens` keys to it."""
        kv = self._cache(self._flags.cache, RECORD_WIDTH)
        new, rope = self._empty(tokens, RECORD_LATENT), self._empty(tokens, ROPE)
        foveal.append_kv(kv, new, self._zeros(tokens, dtype=torch.int64), new_rope=rope)
        return kv

    def _batches(self, requests: int, tokens: int, keys: int) -> list[tuple[int, foveal.Batch]]:
        """Batches with and without a `q_indptr`, each paired with its number of tokens."""
        paged = self._zeros(requests), self._zeros(requests, cdiv(keys, self._flags.page_size))
        found = [(tokens, foveal.Batch.paged(*paged, q_indptr=self._zeros(requests + 1)))]
        if tokens >= requests:
            found.append((tokens - tokens % requests, foveal.Batch.paged(*paged)))
        return found

    def _prefill(
        self, requests: int, q: torch.Tensor, k: torch.Tensor, **options: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Attend to whole prompts, and then to a chunk whose output and LSE are returned."""
        offsets = self._zeros(requests + 1)
        batch = foveal.Batch.ragged(offsets, q_indptr=offsets)
        foveal.flash_attention(q, k, k, batch, **options)
        return foveal.flash_attention(q, k, k, batch, return_lse=True, **options)


_HEAD_SIZES = f"a multiple of {HEAD_STEP} up to {MAX_HEAD_SIZE}, or {WIDE_HEAD_SIZE}"


def _cache_flag(names: list[str], default: str) -> Flag:
    return {"choices": names, "default": default, "help": f"default: {default}"}


def _shared_flags(heads: int, page_size: int, most_keys: int = MAX_KEYS) -> dict[str, Flag]:
    return {
        "--heads": number(1, MAX_HEADS, heads, "query heads on one GPU"),
        "--page-size": number(1, MAX_KEYS, page_size, "keys"),
        "--lse": switch("calls over the cache have return_lse=True"),
        "--invariant": switch("they have batch_invariant=True"),
        "--requests": number(1, MAX_REQUESTS, 256, "the most of a step"),
        "--tokens": number(1, _MOST_TOKENS, 8192, "the most of a step"),
        "--keys": number(1, most_keys, 131072, "the most of a request"),
        "--workers": number(1, 256, None, "processes; default: the CPU cores, up to 16"),
    }


_MODELS = {
    "mla": (
        "append_kv, mla_decode, flash_attention and merge_states, for DeepSeek-V3",
        {"--cache": _cache_flag(list(FORMATS), "fp8"), **_shared_flags(16, 64)},
    ),
    "paged": (
        "append_kv, paged_attention, flash_attention and merge_states",
        {
            "--cache": _cache_flag(
                [*(x.name for x in FORMATS.values() if x.is_plain), INT4.name], "bf16"
            ),
            "--calibrated": switch("int4 keys have a calibration"),
            "--kv-heads": number(1, MAX_HEADS, 8, "on one GPU"),
            "--head-size": number(HEAD_STEP, WIDE_HEAD_SIZE, 128, _HEAD_SIZES),
            "--softcap": switch("calls have a softcap"),
            "--sinks": switch("calls have sinks, in the query's dtype"),
            **_shared_flags(32, 16),
        },
    ),
    "sparse": (
        "append_kv, quantize, select_keys and sparse_mla, for DeepSeek-V3.2",
        {
            "--cache": _cache_flag(list(FORMATS), "fp8_ds_mla"),
            "--indexer-heads": number(1, MAX_INDEXER_HEADS, 64, "of size 128"),
            "--selected": number(1, MAX_K, 2048, "keys of a token"),
            **_shared_flags(16, 64, _MOST_SCORED),
        },
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    models = parser.add_subparsers(dest="model", required=True)
    for name, (title, flags) in _MODELS.items():
        model = models.add_parser(name, help=title, description=title, allow_abbrev=False)
        for flag, keywords in flags.items():
            model.add_argument(flag, **keywords)


def step_of(
    flags: argparse.Namespace, device: torch.device
) -> tuple[Callable[..., None], dict[str, Any]]:
    """The step function of the model that the flags describe, and the limits of its sizes."""
    limits = {"requests": flags.requests, "tokens": flags.tokens, "keys": flags.keys}
    if flags.model == "paged":
        if not are_head_sizes(flags.head_size, flags.head_size):
            raise ValueError(f"--head-size is {flags.head_size}; pass {_HEAD_SIZES}")
        if flags.heads % flags.kv_heads:
            raise ValueError(
                f"--kv-heads is {flags.kv_heads}; pass a divisor of --heads, which is {flags.heads}"
            )
        if flags.cache == INT4.name and flags.head_size not in INT4_SIZES:
            raise ValueError(f"--head-size is {flags.head_size}; pass 64, 128 or 256 with int4")
        if flags.calibrated and flags.cache != INT4.name:
            raise ValueError(f"--calibrated is given, but --cache is {flags.cache}; pass int4")
        limits["longest"] = flags.tokens
    return getattr(Model(flags, device), flags.model), limits


def run(args: argparse.Namespace, device: torch.device) -> None:
    step, limits = step_of(args, device)
    count = foveal.warm_up(step, limits, device=device, workers=args.workers)
    if target_of(device).is_gpu:
        print(f"{count} binaries are in {triton.knobs.cache.dir}")
    else:
        print("No GPU: the calls are valid, and there is nothing to compile.")
