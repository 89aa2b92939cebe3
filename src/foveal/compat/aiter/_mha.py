"""What AITER's prefill calls share: their windows, padding, results and FP8 descales."""

from typing import Any

import torch

from foveal.compat import _flash
from foveal.compat._arguments import (
    as_bool,
    in_callers_words,
    native_window,
    unit_scale,
    unsupported,
    with_unit_stride,
)
from foveal.compat._flash import Call, Lengths
from foveal.compat.aiter import _paged
from foveal.formats import FP8_DTYPES, HEAD_STEP, Quantized
from foveal.ops.batch import Batch
from foveal.ops.flash import flash_attention
from foveal.runtime.autograd import needs_gradient
from foveal.runtime.checks import check_out, check_shape, check_tensor

NO_BIAS = "pass None; for a bias that grows with distance, pass alibi_slopes"


def run_into(
    call: _flash.Call, return_lse: bool, empty_lse: str, out: torch.Tensor | None
) -> tuple[torch.Tensor, Any]:
    """`_flash.run`, with a copy into any `out` that the kernel cannot write directly."""
    if out is None:
        return _flash.run(call, return_lse, empty_lse)
    if not (needs_gradient((call.q, call.k, call.v, call.sink)) or call.size % HEAD_STEP):
        return _flash.run(call, return_lse, empty_lse, out)
    check_out("out", out, [*call.q.shape[:-1], call.size], [call.q.dtype], call.q.device)
    result, lse = _flash.run(call, return_lse, empty_lse)
    return out.copy_(result), lse


def attend_descaled(
    tensors: tuple[Any, Any, Any],
    descales: tuple[Any, Any, Any],
    batch: Batch | None,
    **options: Any,
) -> Any:
    """`flash_attention` of q, k and v. A descale applies to an FP8 tensor only, and None is 1."""
    q, k, v = (
        Quantized(x, unit_scale(x) if scale is None else scale)
        if getattr(x, "dtype", None) in FP8_DTYPES
        else x
        for x, scale in zip(map(with_unit_stride, tensors), descales, strict=True)
    )
    return flash_attention(q, k, v, batch, **options)


Result = torch.Tensor | tuple[torch.Tensor, ...]
_NAMES = _paged.NAMES | {"sinks": "sink_ptr", "softcap": "logits_soft_cap"}
FLASH_NAMES = _NAMES | {"kv_indptr": "cu_seqlens_k", "sink": "sink_ptr"}
PAGED_NAMES = _NAMES | {
    "kv_indices": "kv_page_indices",
    "last_page_lens": "kv_last_page_lens",
    "kv_lens": "seqlen_k",
}


def window_sides(window_size: Any, sink_size: int = 0) -> tuple[int, int]:
    """The window's two sides. Sink keys, from `sink_size` or a third item, are refused."""
    name = "sink_size"
    if isinstance(window_size, (tuple, list)) and len(window_size) == 3:
        if not sink_size:
            name, sink_size = "window_size[2]", window_size[2]
        window_size = window_size[:2]
    sides = native_window(window_size, False)
    if sink_size and sides[0] >= 0:
        raise unsupported(name, sink_size, "pass 0, and attend to those keys in a second call")
    return sides


def offsets_or(
    name: str, given: torch.Tensor | None, like: torch.Tensor, default: torch.Tensor | None = None
) -> torch.Tensor:
    if given is None:
        return like if default is None else default
    check_tensor(name, given, [torch.int32], like.device)
    check_shape(name, given, like.shape, remedy="pass requests + 1 offsets")
    return given


def with_padding(
    call: Call, rows: torch.Tensor, keys: torch.Tensor, return_attn_probs: bool
) -> Call:
    """The call for requests that start at `rows` and `keys`, and have gaps after them.

    Each request becomes three: itself, its padding tokens without keys, and its padding keys
    without tokens. So padding may hold anything, and its results and gradients are zeros.
    """
    if return_attn_probs and call.seed is not None:
        raise unsupported("return_attn_probs", True, "pass False, or requests without padding")
    lengths: Any = call.lengths
    row_ends, key_ends = rows[:-1] + lengths[0].diff(), keys[:-1] + lengths[1].diff()
    row_ends = row_ends.where(row_ends <= rows[1:], -1)  # so the kernels find a request too long
    key_ends = key_ends.where(key_ends <= keys[1:], -1)
    q_indptr = torch.cat([rows[:1], torch.stack([row_ends, rows[1:], rows[1:]], 1).flatten()])
    kv_indptr = torch.cat([keys[:1], torch.stack([key_ends, key_ends, keys[1:]], 1).flatten()])
    slopes = call.alibi_slopes
    if isinstance(slopes, torch.Tensor) and slopes.ndim == 2:
        slopes = slopes.repeat_interleave(3, 0)
    return call._replace(lengths=Lengths(q_indptr, kv_indptr, *lengths[2:]), alibi_slopes=slopes)


def run(call: Call, return_lse: bool, out: torch.Tensor | None) -> tuple[torch.Tensor, Any]:
    with in_callers_words(FLASH_NAMES):
        return run_into(call, return_lse, "-inf", out)


def results(out: torch.Tensor, lse: torch.Tensor | None, draws: torch.Tensor | None) -> Result:
    more = [x for x in (None if lse is None else lse.mT, draws) if x is not None]
    return (out, *more) if more else out


def random_bytes(call: Call) -> torch.Tensor:
    """AITER's S_dmask, which holds the random bytes that it compared with `255 * (1 - dropout_p)`.

    Here a kept weight has 0, and a dropped one 255. It is empty without dropout.
    """
    if call.seed is None:
        return call.q.new_empty(0)
    draws = (_flash.signed_weights(call, torch.float32) < 0).to(torch.uint8) * 255
    if call.lengths is None:
        return draws
    found = draws.new_zeros(draws.shape[1], len(call.q), draws.shape[3])
    offsets = call.lengths.cu_seqlens_q.tolist()
    for request, start, stop in zip(draws, offsets, offsets[1:], strict=False):
        found[:, start:stop] = request[:, : stop - start]
    return found


def attend_fp8(
    tensors: tuple[Any, Any, Any],
    descales: tuple[Any, Any, Any],
    batch: Batch | None,
    scoring: _paged.Scoring,
) -> torch.Tensor:
    for name, x in zip("qkv", tensors, strict=True):
        check_tensor(name, x, FP8_DTYPES)
    causal = as_bool("causal", scoring.causal)
    window = native_window(window_sides(scoring.window_size), causal)
    with in_callers_words(FLASH_NAMES):
        return attend_descaled(
            tensors, descales, batch, softmax_scale=scoring.softmax_scale, causal=causal,
            window=window, softcap=scoring.softcap, sinks=scoring.sinks,
        )  # fmt: skip
