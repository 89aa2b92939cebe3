"""AITER's MLA in two stages: a split-KV kernel, and `mla_reduce_v1`.

Foveal's ops merge their own splits, so a first stage writes the final output. It leaves that and
its LSE for the reduction, which copies them to any other tensors that it is given.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from foveal.compat._alarms import Alarm
from foveal.compat._arguments import as_bool, check_axes, in_callers_words
from foveal.compat.aiter._mha import attend_descaled
from foveal.compat.aiter.mla import mla_decode_fwd
from foveal.formats import FLOAT_DTYPES, FP8_DTYPES
from foveal.ops.batch import Batch
from foveal.runtime import checks
from foveal.runtime.writes import check_apart

_DECODE_NAMES = {
    "q": "Q",
    "kv_buffer": "KV",
    "o": "output",
    "kv_indices": "kv_page_indices",
    "sm_scale": "softmax_scale",
}
_PREFILL_NAMES = {
    **{name + part: name.upper() for name in "qkv" for part in ("", ".data")},
    **{f"{name}.scale": f"{name}_scale" for name in "qkv"},
    "out": "output",
    "q_indptr": "qo_indptr",
}
# The latest output and LSE for each `splitLse`, by its storage and then its offset, so that a view
# finds them too. They are dropped with that storage.
_results: weakref.WeakKeyDictionary[Any, dict[Any, tuple[torch.Tensor, torch.Tensor]]]
_results = weakref.WeakKeyDictionary()
_PREFILL = "compat.aiter.mla_prefill_ps_asm_fwd"
_BAD_KEYS = Alarm(_PREFILL, "kv_page_indices", "entry {} is not a row of K; list the rows")


def _also_without(
    at: int, default: object, is_older: Callable[[tuple[Any, ...], dict[str, Any]], bool]
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Accept the calls of scripts for AITER's releases that lacked the argument in place `at`."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> None:
            if len(args) > at and is_older(args[at:], kwargs):
                args = *args[:at], default, *args[at:]
            function(*args, **kwargs)

        return call

    return decorate


def _has_no_lse(rest: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether this is the older call, which has `q_scale` where the newer one has `lse`.

    A scale has no axis of heads, unlike an LSE.
    """
    if rest[0] is None:
        return len(rest) == 2 and "kv_scale" not in kwargs
    return isinstance(rest[0], torch.Tensor) and rest[0].ndim < 2


@_also_without(17, None, _has_no_lse)
def mla_decode_stage1_asm_fwd(
    Q: torch.Tensor,
    KV: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_page_indices: torch.Tensor,
    kv_last_page_lens: torch.Tensor,
    num_kv_splits_indptr: torch.Tensor | None,
    work_meta_data: torch.Tensor | None,
    work_indptr: torch.Tensor | None,
    work_info_set: torch.Tensor | None,
    max_seqlen_q: int,
    page_size: int,
    nhead_kv: int,
    softmax_scale: float,
    splitData: torch.Tensor,
    splitLse: torch.Tensor,
    output: torch.Tensor,
    lse: torch.Tensor | None = None,
    q_scale: torch.Tensor | None = None,
    kv_scale: torch.Tensor | None = None,
    g_kv_indptr: torch.Tensor | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    valid_split_count: torch.Tensor | None = None,
    use_valid_split_count_reduce: int = 0,
    causal: bool = True,
) -> None:
    """`mla_decode_fwd` into `output` and `lse`.

    Without a plan, callers merge `splitData` `[tokens, splits, heads, value width]` and `splitLse`
    themselves. The first split then gets the result, and the others weigh nothing.
    """
    check_axes("output", output, ("tokens", "heads", "value width"))
    checks.check_type("splitLse", splitLse, torch.Tensor, "pass the partial LSEs' scratch")
    _check_result("lse", lse, output.shape[:2], [torch.float32], output)
    has_splits = work_meta_data is None and work_indptr is None
    if has_splits:
        _check_splits(splitData, splitLse, output)
    if valid_split_count is not None:
        checks.check_output("valid_split_count", valid_split_count, [torch.int32], output.device)
    read = {"Q": Q, "KV": KV, "qo_indptr": qo_indptr, "kv_indptr": kv_indptr}
    read |= {"kv_page_indices": kv_page_indices, "kv_last_page_lens": kv_last_page_lens}
    check_apart({"lse": lse, "valid_split_count": valid_split_count}, read | {"output": output})
    if has_splits:  # one split's data may be `output` itself
        check_apart({"splitData": splitData, "splitLse": splitLse}, read)
    with in_callers_words(_DECODE_NAMES):
        found: Any = mla_decode_fwd(
            Q, KV, output, qo_indptr, kv_indptr, kv_page_indices, kv_last_page_lens, max_seqlen_q,
            page_size, nhead_kv, softmax_scale, q_scale=q_scale, kv_scale=kv_scale, return_lse=True,
            g_kv_indptr=g_kv_indptr, cp_world_size=cp_world_size, cp_rank=cp_rank, causal=causal,
        )[1]  # fmt: skip
    _leave(splitLse, output, found)
    _copy(found, lse)
    if has_splits:
        _copy(output, splitData[:, 0])
        splitLse[:, 0, :, 0] = found
        if splitData.shape[1] > 1:
            splitData[:, 1:], splitLse[:, 1:] = 0, -torch.inf
    if valid_split_count is not None and use_valid_split_count_reduce:
        valid_split_count.fill_(1)


def mla_prefill_ps_asm_fwd(
    Q: torch.Tensor,
    K: torch.Tensor,
    V: torch.Tensor,
    qo_indptr: torch.Tensor,
    kv_indptr: torch.Tensor,
    kv_page_indices: torch.Tensor,
    work_indptr: torch.Tensor | None,
    work_info_set: torch.Tensor | None,
    max_seqlen_q: int,
    softmax_scale: float,
    is_causal: bool,
    splitData: torch.Tensor,
    splitLse: torch.Tensor,
    output: torch.Tensor,
    q_scale: torch.Tensor | None = None,
    k_scale: torch.Tensor | None = None,
    v_scale: torch.Tensor | None = None,
) -> None:
    """`foveal.flash_attention` into `output`, over copies of K and V at `kv_page_indices`."""
    for name, x in ("K", K), ("V", V), ("output", output):
        check_axes(name, x, ("tokens", "heads", "size"))
    checks.check_type("splitLse", splitLse, torch.Tensor, "pass the partial LSEs' scratch")
    checks.check_tensor("kv_page_indices", kv_page_indices, [torch.int32], K.device)
    check_axes("kv_page_indices", kv_page_indices, ("keys",))
    check_apart({"output": output}, {"K": K, "V": V, "kv_page_indices": kv_page_indices})
    tensors = Q, _rows_or_nan(K, kv_page_indices), _rows_or_nan(V, kv_page_indices)
    with in_callers_words(_PREFILL_NAMES):
        _, lse = attend_descaled(
            tensors, (q_scale, k_scale, v_scale), Batch.ragged(kv_indptr, q_indptr=qo_indptr),
            softmax_scale=softmax_scale, causal=as_bool("is_causal", is_causal), out=output,
            return_lse=True,
        )  # fmt: skip
    entry = torch.arange(len(kv_page_indices), device=K.device)
    is_read = (entry >= kv_indptr[0]) & (entry < kv_indptr[-1])
    _BAD_KEYS(is_read & ((kv_page_indices < 0) | (kv_page_indices >= min(len(K), len(V)))))
    _leave(splitLse, output, lse)


@_also_without(6, 0, lambda rest, kwargs: isinstance(rest[0], torch.Tensor))
def mla_reduce_v1(
    partial_output: torch.Tensor,
    partial_lse: torch.Tensor,
    reduce_indptr: torch.Tensor,
    reduce_final_map: torch.Tensor | None,
    reduce_partial_map: torch.Tensor,
    max_seqlen_q: int,
    num_kv_splits: int = 0,
    final_output: torch.Tensor | None = None,
    final_lse: torch.Tensor | None = None,
) -> None:
    """Give `final_output` and `final_lse` the results of the first stage that had `partial_lse`."""
    checks.check_type("partial_lse", partial_lse, torch.Tensor, "pass the first stage's splitLse")
    checks.check_type("final_output", final_output, torch.Tensor, "pass the tensor to write")
    found = _results.get(partial_lse.untyped_storage(), {}).get(partial_lse.storage_offset())
    if found is None:
        raise ValueError(
            f"partial_lse is a tensor {list(partial_lse.shape)} that was not the splitLse of"
            " mla_decode_stage1_asm_fwd or mla_prefill_ps_asm_fwd; pass that, or merge partial"
            " results of your own with foveal.merge_states"
        )
    output, lse = found
    _check_result("final_output", final_output, output.shape, FLOAT_DTYPES, output)
    _check_result("final_lse", final_lse, lse.shape, [torch.float32], output)
    check_apart({"final_lse": final_lse}, {"final_output": final_output, "output": output})
    _copy(output, final_output)
    _copy(lse, final_lse)


def _leave(split_lse: torch.Tensor, output: torch.Tensor, lse: torch.Tensor) -> None:
    _results.setdefault(split_lse.untyped_storage(), {})[split_lse.storage_offset()] = output, lse


def _check_result(
    name: str, x: torch.Tensor | None, shape: torch.Size, dtypes: Any, output: torch.Tensor
) -> None:
    if x is not None and x is not output:
        checks.check_out(name, x, shape, dtypes, output.device)


def _check_splits(data: torch.Tensor, lse: torch.Tensor, output: torch.Tensor) -> None:
    tokens, heads, width = output.shape
    checks.check_out(
        "splitData", data, [tokens, "splits", heads, width], FLOAT_DTYPES, output.device
    )
    if not data.shape[1]:
        raise ValueError(f"splitData has shape {list(data.shape)}; give it a split or more")
    checks.check_out("splitLse", lse, [*data.shape[:3], 1], [torch.float32], output.device)


def _copy(source: torch.Tensor, target: torch.Tensor | None) -> None:
    """Copy to `target`, if any. PyTorch launches nothing if both view the same elements."""
    if target is not None and target is not source:
        target.copy_(source)


def _rows_or_nan(x: torch.Tensor, indices: torch.Tensor) -> torch.Tensor:
    """`x[indices]` of a floating-point `x`, with NaN for an index outside it."""
    if not len(x):
        return torch.full((*indices.shape, *x.shape[1:]), torch.nan, device=x.device).to(x.dtype)
    inside = indices.clamp(0, len(x) - 1)
    is_outside = (inside != indices).reshape(*indices.shape, *(1,) * (x.ndim - 1))
    if x.dtype not in FP8_DTYPES:
        return x[inside].masked_fill_(is_outside, torch.nan)
    nan = 0x7F if x.dtype == torch.float8_e4m3fn else 0x80  # PyTorch cannot mask FP8 itself
    return x.view(torch.uint8)[inside].masked_fill_(is_outside, nan).view(x.dtype)
