"""DeepGEMM's indexer logits. It has none of the GEMMs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import numpy
import torch

from foveal.compat._arguments import as_bool, refuse, token_ends
from foveal.compat._indexer import compute_logits, ragged_logits, widened
from foveal.ops.indexer import MAX_COLUMNS, IndexerInputs
from foveal.runtime.checks import check_count, check_shape, check_tensor, check_type, is_count

__version__ = "2.6.1"  # the release whose signatures these are

__all__ = [
    "fp8_fp4_mqa_logits",
    "fp8_fp4_mqa_logits_legacy",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "get_mqa_logits_metadata",
    "get_mqa_logits_metadata_legacy",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "set_num_sms",
]

_RAGGED_NAMES = {
    "q": "q",
    "k.data": "kv[0]",
    "k.scale": "kv[1]",
    "weights": "weights",
    "starts": "cu_seq_len_k_start",
    "ends": "cu_seq_len_k_end",
}
_PAGED_NAMES = {"k.data": "kv_cache", "ends": "context_lens"}
_PLAN_REMEDY = "pass what the metadata call returned"
_LOGITS_DTYPES = (torch.float32, torch.bfloat16)


Logits = Callable[..., torch.Tensor]


def _in_either_form(function: Logits) -> Logits:
    """DeepGEMM 2.8 has the arguments of 2.6 without `clean_logits`, and never cleans."""
    names = list(inspect.signature(function).parameters)
    at, has_width = names.index("clean_logits"), "max_seqlen_k" in names

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) <= at:
            if is_count(kwargs.get("max_seqlen_k"), 1):
                kwargs.setdefault("clean_logits", False)
        elif _omits_clean_logits(args[at:], kwargs, has_width):
            args = *args[:at], False, *args[at:]
        return function(*args, **kwargs)

    return call


def _omits_clean_logits(rest: tuple[Any, ...], kwargs: dict[str, Any], has_width: bool) -> bool:
    """`rest` starts in its place. There 0 or 1 is `max_seqlen_k`, unless another one follows."""
    if not has_width:
        return isinstance(rest[0], torch.dtype)
    if isinstance(rest[0], (bool, numpy.bool_)):
        return False
    has_another = "max_seqlen_k" in kwargs or (len(rest) > 1 and is_count(rest[1], 0))
    return not (has_another and rest[0] in (0, 1))


def fp8_mqa_logits(
    q: torch.Tensor,
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
) -> torch.Tensor:
    """The older form of `fp8_fp4_mqa_logits`."""
    clean_logits = as_bool("clean_logits", clean_logits)
    bounds = cu_seq_len_k_start, cu_seq_len_k_end
    return fp8_fp4_mqa_logits((q, None), kv, weights, *bounds, clean_logits, max_seqlen_k)


@_in_either_form
def fp8_fp4_mqa_logits(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor | None],
    kv: tuple[torch.Tensor, torch.Tensor],
    weights: torch.Tensor,
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    clean_logits: bool = True,
    max_seqlen_k: int = 0,
    logits_dtype: torch.dtype = torch.float32,
    schedule_meta: torch.Tensor | None = None,
) -> torch.Tensor:
    """`foveal.indexer_logits` of `(q [M, H, D], None)` over `(k [N, D], scales [N])`.

    A call with `max_seqlen_k` may leave out `clean_logits`, as in DeepGEMM 2.8, and is not cleaned.

    Returns:
        `[M, N]`, with padded rows. With `max_seqlen_k` it is `[M, max_seqlen_k]`, and each row
        starts with its own first key.
    """
    check_count("max_seqlen_k", max_seqlen_k, 0, MAX_COLUMNS)
    clean_logits = as_bool("clean_logits", clean_logits)
    if schedule_meta is not None:
        check_type("schedule_meta", schedule_meta, torch.Tensor, _PLAN_REMEDY)
    if clean_logits and max_seqlen_k:
        raise ValueError(
            f"max_seqlen_k is {max_seqlen_k}, but compressed rows are not cleaned; pass"
            " clean_logits=False"
        )
    _check_dtype(logits_dtype)
    keys = _pair("kv", kv, "(k, scales)")
    inputs = _query(q), *keys, weights, cu_seq_len_k_start, cu_seq_len_k_end
    return ragged_logits(inputs, _RAGGED_NAMES, clean_logits, logits_dtype, max_seqlen_k)


def fp8_paged_mqa_logits(
    q: torch.Tensor,
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """The older form of `fp8_fp4_paged_mqa_logits`."""
    clean_logits = as_bool("clean_logits", clean_logits)
    tensors = kv_cache, weights, context_lens, block_table, schedule_meta
    return fp8_fp4_paged_mqa_logits(
        (q, None), *tensors, max_context_len, clean_logits, indices=indices
    )


@_in_either_form
def fp8_fp4_paged_mqa_logits(
    q: torch.Tensor | tuple[torch.Tensor, torch.Tensor | None],
    kv_cache: torch.Tensor,
    weights: torch.Tensor,
    context_lens: torch.Tensor,
    block_table: torch.Tensor,
    schedule_meta: torch.Tensor,
    max_context_len: int,
    clean_logits: bool = False,
    logits_dtype: torch.dtype = torch.float32,
    indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """`foveal.indexer_logits` of `(q [B, next_n, H, D], None)` over pages of "fp8_indexer".

    `context_lens` is `[B, next_n]`, the keys of each row, or `[B]`, those of a request's last row.
    A call may leave `clean_logits` out of its positional arguments, as in DeepGEMM 2.8.

    Returns:
        `[B * next_n, max_context_len]`, with padded rows.
    """
    check_type("schedule_meta", schedule_meta, torch.Tensor, _PLAN_REMEDY)
    check_count("max_context_len", max_context_len, 0, MAX_COLUMNS)
    clean_logits = as_bool("clean_logits", clean_logits)
    _check_dtype(logits_dtype)
    codes = _query(q)
    ends = _row_ends(codes, context_lens, block_table)
    _check_indices(indices, context_lens, codes.shape[1])
    inputs = IndexerInputs(
        codes.flatten(0, 1), kv_cache, widened(weights), ends, block_table=block_table
    )
    return compute_logits(inputs, max_context_len, logits_dtype, clean_logits, False, _PAGED_NAMES)


def _row_ends(q: torch.Tensor, lengths: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """The op sees only rows, so it would regroup them if the tensors disagreed on the requests."""
    if q.ndim != 4 or not q.shape[1]:
        raise ValueError(
            f"q has shape {list(q.shape)}; pass [requests, next_n, heads, size], with at least one"
            " token a request"
        )
    requests, tokens = q.shape[:2]
    if getattr(table, "shape", ())[:1] != (requests,):
        check_tensor("block_table", table, [torch.int32])
        check_shape("block_table", table, [requests, "pages"], remedy="give a row for each request")
    check_tensor("context_lens", lengths, [torch.int32], q.device)
    if lengths.shape == (requests, tokens):
        return lengths.flatten()
    remedy = "give one for each query token, or for each request"
    check_shape("context_lens", lengths, [requests, tokens], [requests], remedy=remedy)
    return token_ends(lengths, tokens)


def _pair(name: str, value: Any, form: str) -> tuple[Any, Any]:
    if not isinstance(value, (tuple, list)):
        raise TypeError(f"{name} is a {type(value).__name__}; pass {form}")
    if len(value) != 2:
        raise ValueError(f"{name} has {len(value)} items; pass {form}")
    return value[0], value[1]


def _query(q: Any) -> torch.Tensor:
    codes, scales = (q, None) if isinstance(q, torch.Tensor) else _pair("q", q, "(q, None)")
    refuse("q[1]", scales, "pass FP8 with None, and fold its scales into weights")
    check_type("q", codes, torch.Tensor, "pass FP8 codes")
    return codes


def _check_dtype(dtype: torch.dtype) -> None:
    if dtype not in _LOGITS_DTYPES:
        raise TypeError(f"logits_dtype is {dtype!r}; pass one of {_LOGITS_DTYPES}")


# DeepGEMM's planning calls. They plan nothing, since Foveal's kernels schedule at every launch.


_MOST_SMS = 2**16
_num_sms = 0  # as set, or 0 for all


def _all_sms() -> int:
    if not torch.cuda.is_available():
        return 1
    return torch.cuda.get_device_properties(torch.cuda.current_device()).multi_processor_count


def get_num_sms() -> int:
    """What `set_num_sms` was given, or else the current GPU's SMs, or 1 without a GPU."""
    return _num_sms or _all_sms()


def set_num_sms(new_num_sms: int) -> None:
    """Sets what `get_num_sms` returns, with 0 for all. Foveal's kernels may still use every SM."""
    global _num_sms
    check_count("new_num_sms", new_num_sms, 0, _MOST_SMS)
    _num_sms = new_num_sms


def get_mqa_logits_metadata(
    cu_seq_len_k_start: torch.Tensor,
    cu_seq_len_k_end: torch.Tensor,
    num_kv_tokens: int,
    num_heads: int,
) -> torch.Tensor:
    """An empty `schedule_meta` for ragged keys, which is never read. Launches nothing."""
    check_tensor("cu_seq_len_k_start", cu_seq_len_k_start, [torch.int32])
    return cu_seq_len_k_start.new_empty(0)


def get_paged_mqa_logits_metadata(
    context_lens: torch.Tensor, block_kv: int, num_sms: int, indices: torch.Tensor | None = None
) -> torch.Tensor:
    """An uninitialised `schedule_meta`, which is never read. Launches nothing.

    It has DeepGEMM's shape, because callers copy it into the buffers of their CUDA graphs.
    """
    check_tensor("context_lens", context_lens, [torch.int32])
    check_count("block_kv", block_kv, 1, MAX_COLUMNS)
    check_count("num_sms", num_sms, 0, _MOST_SMS)
    _check_indices(indices, context_lens, context_lens.shape[1:].numel())
    return context_lens.new_empty(num_sms + 1, 2)


def _check_indices(indices: torch.Tensor | None, context_lens: torch.Tensor, next_n: int) -> None:
    """`indices` names each row's request. It changes no logit: each row has its own pages."""
    if indices is None:
        return
    if next_n != 1:
        raise ValueError(
            f"indices is given, but next_n is {next_n}; leave it out, or give each query token its"
            " own row of block_table"
        )
    check_tensor("indices", indices, [torch.int32], context_lens.device)
    check_shape("indices", indices, context_lens.shape[:1], remedy="give one for each row")


# SGLang's build has the form of 2.6 under these names.
fp8_fp4_mqa_logits_legacy = fp8_fp4_mqa_logits
get_mqa_logits_metadata_legacy = get_mqa_logits_metadata
