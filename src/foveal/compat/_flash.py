"""What FlashAttention's and AITER's prefill calls share: their way to `flash_attention`'s op."""

from numbers import Integral
from typing import Any, NamedTuple

import torch

from foveal._runtime import checks
from foveal.cache import modifiers
from foveal.cache.formats import FLOAT_DTYPES, HEAD_STEP, MAX_HEAD_SIZE
from foveal.compat._arguments import as_bool, check_axes, is_int, native_window, with_unit_stride
from foveal.compat._errors import in_callers_words
from foveal.prefill.autograd import attend
from foveal.prefill.checks import dropout_rate
from foveal.prefill.dropout import draw_seed
from foveal.prefill.operands import named
from foveal.prefill.reference import weights_of

NAMES = {"q_indptr": "cu_seqlens_q", "kv_indptr": "cu_seqlens_k", "sinks": "sink"}
DENSE, RAGGED = ("requests", "tokens", "heads", "size"), ("tokens", "heads", "size")
_PAGED = "pages", "page_size", "heads", "size"


class Lengths(NamedTuple):
    """Those of a varlen call."""

    cu_seqlens_q: torch.Tensor
    cu_seqlens_k: torch.Tensor
    max_seqlen_q: Any
    max_seqlen_k: Any


class Call(NamedTuple):
    """A peer's arguments in the op's terms."""

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    size: int  # of the values, before padding
    lengths: Lengths | None
    scalars: tuple[float, float, float]  # the scale, the softcap and the dropout rate
    window: tuple[int, int]  # with the causal rule
    alibi_slopes: torch.Tensor | None
    sink: torch.Tensor | None
    seed: torch.Tensor | None
    scales: tuple[Any, Any, Any] = None, None, None  # of an FP8 q, k and v

    @property
    def indptrs(self) -> tuple[Any, Any]:
        return (None, None) if self.lengths is None else self.lengths[:2]

    @property
    def inputs(self) -> tuple[Any, ...]:
        (q_scale, k_scale, v_scale), more = self.scales, (self.alibi_slopes, self.sink, self.seed)
        return self.q, q_scale, self.k, k_scale, None, self.v, v_scale, *more, *self.indptrs

    def options(self, empty_lse: str) -> tuple[Any, ...]:
        return *self.window, self.scalars[1] != 0, empty_lse

    def unpadded(self, out: torch.Tensor) -> torch.Tensor:
        return out[..., : self.size] if self.size % HEAD_STEP else out

    def refuse_gradient(self, why: str, remedy: str) -> None:
        for name in ("q", "k", "v", "alibi_slopes"):
            if getattr(getattr(self, name), "requires_grad", False) and torch.is_grad_enabled():
                raise NotImplementedError(
                    f"{name} requires a gradient, and there is none {why}; call it under"
                    f" torch.no_grad(), or {remedy}"
                )


def translate(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    lengths: Lengths | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size: tuple[int, int],
    softcap: float,
    alibi_slopes: torch.Tensor | None,
    sink: torch.Tensor | None = None,
    is_paged: bool = False,
) -> Call:
    """Checks only what the op cannot see, or would word for a caller of `flash_attention`."""
    axes = DENSE if lengths is None else RAGGED
    check_axes("q", q, axes)
    check_axes("k", k, _PAGED if is_paged else axes)
    check_axes("v", v, _PAGED if is_paged else axes)
    if q.dtype not in FLOAT_DTYPES:
        checks.check_tensor("q", q, FLOAT_DTYPES, remedy="pass values that are not quantised")
    if k.shape[-1] != q.shape[-1]:  # padding could hide it
        shape = [*k.shape[:-1], q.shape[-1]]
        checks.check_shape("k", k, shape, remedy="pass keys as wide as the queries")
    if lengths is not None:
        _check_lengths(lengths)
    causal = as_bool("causal", causal)
    left, right = modifiers.window_sides(native_window(window_size, causal), causal)
    scalars = *modifiers.scalars(q, softmax_scale, softcap), dropout_rate("dropout_p", dropout_p)
    return Call(
        _readable(q), _readable(k), _readable(v), v.shape[-1], lengths, scalars,
        (left, 0 if causal else right), alibi_slopes, sink,
        draw_seed(q.device) if dropout_p else None,
    )  # fmt: skip


def _check_lengths(lengths: Lengths) -> None:
    check_axes("cu_seqlens_q", lengths.cu_seqlens_q, ("requests + 1",))
    check_axes("cu_seqlens_k", lengths.cu_seqlens_k, ("requests + 1",))
    for name, most in ("max_seqlen_q", lengths[2]), ("max_seqlen_k", lengths[3]):
        if isinstance(most, torch.Tensor) and most.numel() == 1:  # reading it would wait
            continue
        if not (is_int(most) or isinstance(most, Integral)) or most < 0:
            raise ValueError(f"{name} is {most!r}; pass the longest request's length")


def _readable(x: torch.Tensor) -> torch.Tensor:
    """Copied if its last axis is strided, or needs padding."""
    if (missing := -x.shape[-1] % HEAD_STEP) and x.shape[-1] < MAX_HEAD_SIZE:
        x = torch.nn.functional.pad(x, (0, missing))
    return with_unit_stride(x)


def run(
    call: Call, return_lse: bool, empty_lse: str, out: torch.Tensor | None = None
) -> tuple[torch.Tensor, Any]:
    """`(out, lse or None)`, with the op's layout of the LSE."""
    try:
        out, lse = attend(call.inputs, out, return_lse, call.scalars, None, call.options(empty_lse))
    except (TypeError, ValueError) as error:
        raise in_callers_words(error, NAMES) from None
    return call.unpadded(out), lse


@torch.no_grad()
def signed_weights(call: Call, dtype: torch.dtype) -> torch.Tensor:
    """S_dmask `[requests, heads, tokens, keys]` of a call with dropout that has been `run`."""
    x = named((*call.inputs, None, None), *call.options("-inf"))
    spans, sizes = list(x.spans()), [x.q.shape[-3], x.k.shape[-3]]
    if call.lengths is not None:
        sizes = [int(most) for most in call.lengths[2:]]
        for nth, name in enumerate(Lengths._fields[2:]):
            longest = max((span[nth].stop - span[nth].start for span in spans), default=0)
            if sizes[nth] < longest:
                raise ValueError(f"{name} is {sizes[nth]}; pass the longest request's {longest}")
    found = x.q.new_zeros((x.requests, x.q.shape[-2], *sizes), dtype=dtype)
    least = torch.finfo(dtype).tiny  # callers test `>= 0`, which a weight of -0 would pass
    for request, span in enumerate(spans):
        for rows, weights, _, is_kept in weights_of(x, request, span, call.scalars):
            assert is_kept is not None
            signed = weights.where(is_kept, -weights.clamp_min(least)).transpose(0, 1)
            found[request, :, rows][:, : signed.shape[1], : signed.shape[2]] = signed
    return found
