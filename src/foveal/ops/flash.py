"""Attention over unpaged keys and values, for prefill and training, and its gradients."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, TypedDict, Unpack, overload

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from foveal.formats import (
    FLOAT_DTYPES,
    FP8_DTYPES,
    MAX_HEAD_SIZE,
    Quantized,
    check_head_size,
    check_head_sizes,
    head_parts,
    rope_part,
)
from foveal.ops import attention
from foveal.ops.batch import MAX_KEYS, Batch, Indices
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.op import Op
from foveal.runtime.private import is_autocast_on, is_fake, schema_of
from foveal.runtime.record import OptionalResult, OptionalTensor, Result

MAX_REQUESTS = 2**19  # keeps the number of work tiles within 32 bits, at the most heads and rows
DROPOUT_LEVELS = 2**16  # a probability is dropped if its random number is under the rate times this
_BATCH_REMEDY = "make one with foveal.Batch.ragged, or give a paged cache to paged_attention"
_DIFFERENTIABLE = "q", "k", "k_rope", "v", "sinks"


class FlashAttention(NamedTuple):
    """The record of a forward call.

    q, k, v and out are `[requests, tokens, heads, head dim]`, and lack the first axis if the batch
    is ragged. k_rope has no axis of heads, and lse has no head dim.
    """

    q: torch.Tensor
    k: torch.Tensor
    v: torch.Tensor
    out: Result
    softmax_scale: float
    lse: OptionalResult = None
    left: int = -1  # the keys that a token sees to that side of its own, or -1 for all
    right: int = -1  # 0 if causal
    softcap: float | None = None
    q_indptr: OptionalTensor = None
    kv_indptr: OptionalTensor = None
    k_rope: OptionalTensor = None
    q_scale: OptionalTensor = None
    k_scale: OptionalTensor = None
    v_scale: OptionalTensor = None
    alibi_slopes: OptionalTensor = None
    sinks: OptionalTensor = None
    seed: OptionalTensor = None  # one int64, if there is dropout
    dropout: float = 0.0
    empty_lse: str = "-inf"  # the LSE of a row that sees no key, as `float` reads it

    @property
    def is_ragged(self) -> bool:
        return self.kv_indptr is not None

    @property
    def batch(self) -> Indices:
        """The index tensors of a ragged call."""
        return Indices(self.q_indptr, self.kv_indptr)

    @property
    def requests(self) -> int:
        return self.kv_indptr.shape[0] - 1 if self.is_ragged else self.q.shape[0]

    @property
    def group(self) -> int:
        return self.q.shape[-2] // self.k.shape[-2]

    @property
    def is_plain(self) -> bool:
        """Whether each unmasked score is just `Q K^T` times a scale."""
        return self.alibi_slopes is None and self.softcap is None

    @property
    def window(self) -> tuple[int, int]:
        """The number of keys that a token sees to the left and to the right of its own."""
        return attention.bounded_window(self.left, self.right, self.q.shape[-3])

    def spans(self) -> Iterator[tuple[Any, Any]]:
        """Return each request's index into q and into k. This reads device memory."""
        if not self.is_ragged:
            return ((request, request) for request in range(self.requests))
        host = self.batch.on_host()
        tokens, keys = host.q_indptr.tolist(), host.kv_indptr.tolist()
        return zip(map(slice, tokens, tokens[1:]), map(slice, keys, keys[1:]), strict=True)


class FlashAttentionBackward(NamedTuple):
    """The record of a backward call.

    Each gradient is shaped like the tensor of its name, and those that the op writes are
    contiguous.
    """

    forward: FlashAttention  # with its LSE
    grad_out: torch.Tensor
    grad_q: Result
    grad_k: Result
    grad_v: Result
    grad_k_rope: OptionalResult = None
    grad_sinks: OptionalResult = None
    grad_lse: OptionalTensor = None


def draw_seed(device: torch.device) -> torch.Tensor:
    """Draw dropout's seed on the device, so that each replay of a CUDA graph has its own."""
    return torch.randint(2**63 - 1, (1,), device=device)


def dropout_rate(name: str, rate: float) -> float:
    rate = checks.finite_float(name, rate)
    if not 0 <= rate <= 1 - 1 / DROPOUT_LEVELS:
        raise ValueError(f"{name} is {rate}; pass a rate from 0 to 1 - 1/{DROPOUT_LEVELS}")
    return rate


def _check(x: FlashAttention) -> None:
    _check_dtypes(x)
    _check_batch(x)
    _check_shapes(x)
    for name in ("q", "k", "v"):
        _check_scale(x, name)
    attention.check_slopes_and_sinks(x.alibi_slopes, x.sinks, x.q, x.requests)
    if x.seed is not None:
        checks.check_tensor("seed", x.seed, [torch.int64], x.q.device)
        checks.check_shape("seed", x.seed, [1], remedy="pass one number")
    dtypes = FLOAT_DTYPES if x.q.itemsize == 1 else [x.q.dtype]
    checks.check_out("out", x.out, [*x.q.shape[:-1], x.v.shape[-1]], dtypes, x.q.device)
    attention.check_lse(x.lse, x.q)


def _check_dtypes(x: FlashAttention) -> None:
    checks.check_tensor("q", x.q, (*FLOAT_DTYPES, *FP8_DTYPES))
    for name in ("q", "k", "v"):
        data, scale = getattr(x, name), getattr(x, f"{name}_scale")
        checks.check_tensor(name, data, [x.q.dtype], x.q.device, "give q, k and v one dtype")
        if data.itemsize == 1 and scale is None:
            raise TypeError(
                f"{name} has dtype {data.dtype} but no scale; pass foveal.Quantized({name}, scale)"
            )
        if data.itemsize > 1 and scale is not None:
            raise TypeError(
                f"{name}.scale is given, but {name}.data has dtype {data.dtype}, which has none;"
                " pass it as a plain tensor"
            )
    if x.k_rope is not None:
        remedy = "pass a plain tensor that is stored like k, and in its scale"
        checks.check_type("k_rope", x.k_rope, torch.Tensor, remedy)
        checks.check_tensor("k_rope", x.k_rope, [x.q.dtype], x.q.device, remedy)


def _check_batch(x: FlashAttention) -> None:
    if not x.is_ragged and x.q_indptr is None:
        remedy = "give it an axis of requests, or pass batch=foveal.Batch.ragged(...)"
        checks.check_shape("q", x.q, ["requests", "tokens", "heads", "size"], remedy=remedy)
    else:
        remedy = "flatten the batch axes, or pass no batch"
        checks.check_shape("q", x.q, ["tokens", "heads", "size"], remedy=remedy)
        remedy = "if each token has its own key and no other, pass q_indptr=kv_indptr"
        checks.check_type("q_indptr", x.q_indptr, torch.Tensor, remedy)
        x.batch.check(x.q.shape[0], 1, x.q.device, MAX_REQUESTS)
    checks.check_limit("q", x.requests, MAX_REQUESTS, "requests")


def _check_shapes(x: FlashAttention) -> None:
    heads, size = x.q.shape[-2:]
    attention.check_heads(x.q)
    leading: list[int | str] = [*x.q.shape[:-3], "keys"]
    checks.check_shape("k", x.k, [*leading, "kv_heads", "size"], remedy="view it that way")
    checks.check_limit("k", x.k.shape[-3], MAX_KEYS, "keys")
    attention.check_kv_heads("k", x.k.shape[-2], heads)
    remedy = "give it the keys and heads of k"
    checks.check_shape("v", x.v, [*x.k.shape[:-1], "size"], remedy=remedy)
    found, key_size = f"k has a head size of {x.k.shape[-1]}", x.k.shape[-1]
    if x.k_rope is not None:
        remedy = "give each key one row, for all heads"
        checks.check_shape("k_rope", x.k_rope, [*x.k.shape[:-2], "size"], remedy=remedy)
        found += f" and k_rope of {x.k_rope.shape[-1]}"
        key_size += x.k_rope.shape[-1]
    if key_size != size:
        raise ValueError(f"{found}, but q of {size}; pass keys as wide as the queries")
    for name in ("k", "k_rope", "v"):
        if (part := getattr(x, name)) is not None:
            checks.check_unit_stride(name, part)
    check_head_sizes(("q", "v"), size, x.v.shape[-1])
    if x.k_rope is not None:  # its head size follows from those of q and k
        check_head_size("q", size)
        check_head_size("k", x.k.shape[-1])


def _check_scale(x: FlashAttention, name: str) -> None:
    scale, kv_heads = getattr(x, f"{name}_scale"), x.k.shape[-2]
    if scale is None:
        return
    checks.check_tensor(f"{name}.scale", scale, [torch.float32], x.q.device)
    if scale.numel() == 1:
        return
    if name == "k" and x.k_rope is not None:
        remedy = "k_rope shares it, so pass one for all heads"
        checks.check_shape("k.scale", scale, [1], [x.requests, 1], remedy=remedy)
    else:
        shapes = [[1], [kv_heads], [x.requests, 1], [x.requests, kv_heads]]
        shapes += [[x.q.shape[-2]]] * (name == "q")
        remedy = "pass one, or one for each request, each KV head or both"
        remedy += ", or one for each head" * (name == "q")
        checks.check_shape(f"{name}.scale", scale, *shapes, remedy=remedy)


def _check_contents(x: FlashAttention) -> None:
    if x.is_ragged:
        x.batch.check_contents(x.q.shape[0], x.k.shape[0], 1)


def _check_backward(call: FlashAttentionBackward) -> None:
    """Check what is new here. The forward op has checked its tensors, and autograd the shapes."""
    x = call.forward
    if (size := x.q.shape[-1]) > MAX_HEAD_SIZE:
        raise ValueError(
            f"q has a head size of {size}, which has no backward pass; detach q, k and v, or train"
            f" with heads of up to {MAX_HEAD_SIZE}"
        )
    checks.check_tensor("grad_out", call.grad_out, [x.out.dtype], x.q.device)
    if call.grad_lse is not None:
        checks.check_tensor("grad_lse", call.grad_lse, [x.lse.dtype], x.q.device)
    for name in ("q", "k", "k_rope", "v", "out"):  # hooks may have stored and restored them
        if (saved := getattr(x, name)) is not None:
            checks.check_unit_stride(f"the saved {name}", saved)


def gradients(
    x: FlashAttention, grad_out: torch.Tensor, grad_lse: torch.Tensor | None, backend: str | None
) -> dict[str, Any]:
    """Return the inputs' gradients by name, for a forward call that has its LSE."""
    if grad_out.stride(-1) != 1:
        grad_out = grad_out.contiguous()
    inputs = {name: getattr(x, name) for name in _DIFFERENTIABLE}
    room = {f"grad_{name}": y.new_empty(y.shape) for name, y in inputs.items() if y is not None}
    call = FlashAttentionBackward(x, grad_out, grad_lse=grad_lse, **room)
    found = FLASH_ATTENTION_BACKWARD(call, backend, True)
    return dict(zip(("q", "k", "v", "k_rope", "sinks"), found, strict=True))


def _gradient(x: FlashAttention, backend: str | None, grads: Sequence[Any]) -> dict[str, Any]:
    """The op's rule for autograd. `grads` are those of the output and the LSE. FP8 gets none."""
    if x.q.itemsize == 1:
        return {}
    if x.lse is None:  # a transform or a tracer has hidden from the call that it would be needed
        with torch.no_grad():
            out, lse = new_results(x.q, x.v, None, True)
            x = x._replace(lse=FLASH_ATTENTION(x._replace(out=out, lse=lse), backend, True)[1])
    grad_out = torch.zeros_like(x.out) if grads[0] is None else grads[0]
    return gradients(x, grad_out, grads[1], backend)


FLASH_ATTENTION = Op(
    "flash_attention", "flash", FlashAttention, _check, _check_contents, gradient=_gradient,
    # One CTA reads a row of q, and does so before it writes that row. Wider heads take two passes.
    in_place={"q": MAX_HEAD_SIZE},
)  # fmt: skip
FLASH_ATTENTION_BACKWARD = Op(
    "flash_attention_backward", "flash_backward", FlashAttentionBackward, _check_backward,
    public_name="flash_attention (backward)",
)  # fmt: skip


def _flops(func: Any, products: tuple[int, int], *args: Any, **_: Any) -> int:
    """Count FLOPs for `FlopCounterMode`. As for SDPA, masks are ignored.

    `products` are the numbers of matmuls with K's head dim and with V's.
    """
    named = dict(zip((x.name for x in schema_of(func.default).arguments), args, strict=False))
    q, v, q_indptr = named["q"], named["v"], named["q_indptr"]
    pairs = q.shape[:-2].numel() * v.shape[-3]
    if q_indptr is not None and not (q.is_meta or is_fake(q_indptr)):
        pairs = int((q_indptr.diff().long() * named["kv_indptr"].diff()).sum())
    return 2 * pairs * q.shape[-2] * (products[0] * q.shape[-1] + products[1] * v.shape[-1])


for _func, _products in (
    (torch.ops.foveal.flash_attention, (1, 1)),
    (torch.ops.foveal.flash_attention_, (1, 1)),
    (torch.ops.foveal.flash_attention_backward, (3, 2)),
):
    register_flop_formula(_func, True)(partial(_flops, _func, _products))


def new_results(
    q: torch.Tensor,
    v: torch.Tensor,
    out: Any,
    with_lse: bool,
    k: torch.Tensor | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    k_rope: torch.Tensor | None = None,
    lse: Any = None,
) -> tuple[torch.Tensor, Any]:
    """Allocate what is not given: the output, and the LSE if the caller or autograd needs it."""
    if torch.is_grad_enabled() and q.dtype.itemsize > 1:  # FP8 has no gradient
        for nth, x in enumerate((q, k, k_rope, v, alibi_slopes, sinks, out, lse)):
            if x is not None and getattr(x, "requires_grad", False):  # the op checks its type
                if out is not None or lse is not None:
                    name = ("q", "k", "k_rope", "v", "alibi_slopes", "sinks", "out", "lse")[nth]
                    to = "lse" if out is None else "out"
                    raise ValueError(
                        f"{to} is given and {name} has requires_grad=True, but autograd cannot"
                        f" follow a write to {to}; pass {to}=None, or call under torch.no_grad()"
                    )
                with_lse = True
                break
    if out is not None and not with_lse:
        return out, lse
    *rows, size = q.shape or (0,)  # the op refuses a q or a v without axes
    if out is None:
        v_size = v.shape[-1] if v.ndim else size
        if v_size > MAX_HEAD_SIZE:
            check_head_sizes(("q", "v"), size, v_size)
        dtype = torch.bfloat16 if q.dtype.itemsize == 1 else q.dtype
        out = new_tensor(q, (*rows, v_size), dtype, attention.check_heads)
    if with_lse and lse is None:
        lse = new_tensor(q, tuple(rows), torch.float32, attention.check_heads)
    return out, lse


class _Keywords(TypedDict, total=False):
    k_rope: torch.Tensor | None
    softmax_scale: float | None
    causal: bool
    window: tuple[int, int] | None
    softcap: float | None
    alibi_slopes: torch.Tensor | None
    sinks: torch.Tensor | None
    dropout: float
    out: torch.Tensor | None
    lse: torch.Tensor | None
    backend: str | None


@overload
def flash_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch | None = None,
    *,
    return_lse: Literal[False] = False,
    **keywords: Unpack[_Keywords],
) -> torch.Tensor: ...


@overload
def flash_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch | None = None,
    *,
    return_lse: Literal[True],
    **keywords: Unpack[_Keywords],
) -> tuple[torch.Tensor, torch.Tensor]: ...


def flash_attention(
    q: torch.Tensor | Quantized,
    k: torch.Tensor | Quantized,
    v: torch.Tensor | Quantized,
    batch: Batch | None = None,
    *,
    k_rope: torch.Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = True,
    window: tuple[int, int] | None = None,
    softcap: float | None = None,
    alibi_slopes: torch.Tensor | None = None,
    sinks: torch.Tensor | None = None,
    dropout: float = 0.0,
    out: torch.Tensor | None = None,
    lse: torch.Tensor | None = None,
    return_lse: bool = False,
    backend: str | None = None,
) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
    """Attention for the tokens of each request, over its keys. Autograd can differentiate it.

    Token i of n is at position `keys - n + i`. Query head h reads KV head
    `h // (heads // kv_heads)`. Every size is a multiple of 8 up to 256, or all are 512.

    Args:
        q: `[requests, tokens, heads, size]`, or with a batch `[tokens, heads, size]`. In bfloat16,
            float16, float32, or FP8 with one scale, `[kv_heads]` or `[requests, kv_heads or 1]`.
        k, v: `[requests, keys, kv_heads, size]`, or with a batch `[keys, kv_heads, size]`. In q's
            dtype, with any strides but the last. v's size is its own.
        batch: `Batch.ragged(kv_indptr, q_indptr=q_indptr)`, if the requests' lengths differ.
        k_rope: `[requests, keys, size]` or `[keys, size]`: the last columns of every head's keys,
            if k lacks them. A plain tensor in k's dtype, which shares its scale. One of size 0
            is the same as None.
        softmax_scale: Multiplies the scores. Defaults to `size ** -0.5`, with q's size.
        causal: Whether a token is blind to the keys after its own position.
        window, softcap, alibi_slopes, sinks: As for `paged_attention`.
        dropout: The share of the probabilities to drop, by PyTorch's generator for q's device. The
            others are scaled up, and the LSE is that before dropout.
        out: Shaped like q with v's size, and in q's dtype. For FP8: bfloat16 (the default),
            float16 or float32. It may be q itself, except with heads of 512.
        lse: Float32, shaped like q without its last axis and with any strides, to which the LSE is
            written.
        return_lse: Also return the LSE: the natural log-sum-exp of the scores, shaped like `lse`.
        backend: "auto", "hopper", "portable" or "reference". Defaults to FOVEAL_BACKEND, or "auto".

    Returns:
        `out`, or `(out, lse)`. A row that sees no key is zeros, and its LSE is -inf, or its sink.
    """
    q_scale = k_scale = v_scale = None
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        (q, q_scale), (k, k_scale), (v, v_scale) = _parts("q", q), _parts("k", k), _parts("v", v)
    elif out is None and is_autocast_on():
        q, k, v, k_rope = map(_autocast, (q, k, v, k_rope))
    q_indptr, kv_indptr = (None, None) if batch is None else _offsets(batch)
    softmax_scale, softcap = attention.scale_and_softcap(q, softmax_scale, softcap)
    if type(dropout) is not float or dropout:
        dropout = dropout_rate("dropout", dropout)
    if not type(causal) is type(return_lse) is bool:
        checks.check_flag("causal", causal)
        checks.check_flag("return_lse", return_lse)
    left, right = (-1, -1) if window is None else attention.window_sides(window, causal)
    seed = draw_seed(q.device) if dropout else None
    if k_rope is not None:
        k_rope = rope_part(k_rope)
    is_new = out is None and lse is None
    out, lse = new_results(q, v, out, return_lse, k, alibi_slopes, sinks, k_rope, lse)
    call = FlashAttention(
        q, k, v, out, softmax_scale, lse, left, 0 if causal else right, softcap, q_indptr,
        kv_indptr, k_rope, q_scale, k_scale, v_scale, alibi_slopes, sinks, seed, dropout,
    )  # fmt: skip
    out, lse = FLASH_ATTENTION(call, backend, is_new)
    return (out, lse) if return_lse else out


def _autocast(x: Any) -> Any:
    """Cast a tensor as autocast does the arguments of PyTorch's own attention."""
    is_cast = getattr(x, "dtype", None) in FLOAT_DTYPES and x.device.type in ("cpu", "cuda")
    if is_cast and torch.is_autocast_enabled(x.device.type):
        return x.to(torch.get_autocast_dtype(x.device.type))
    return x


def _offsets(batch: Batch) -> tuple[torch.Tensor | None, torch.Tensor | None]:
    if not isinstance(batch, Batch):
        checks.check_type("batch", batch, Batch, _BATCH_REMEDY)
    if batch._indices.table is not None:
        raise ValueError(f"batch has pages; {_BATCH_REMEDY}")
    return batch._indices.q_indptr, batch._indices.kv_indptr


def _parts(name: str, x: torch.Tensor | Quantized) -> tuple[torch.Tensor, torch.Tensor | None]:
    if isinstance(x, torch.Tensor):
        return x, None
    data, scale = head_parts(name, x)
    checks.check_type(f"{name}.data", data, torch.Tensor, "pass an FP8 tensor")
    return data, scale
