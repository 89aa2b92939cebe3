"""The operands of MLA decode: their order, their checks, and their form for kernels."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal._runtime import checks
from foveal._runtime.arguments import SCRATCH, Float, Pointer, rows, strided
from foveal._runtime.runners import Tensors
from foveal._tile.locate import Requests
from foveal._tile.softmax import LOG2_E
from foveal.cache import indices
from foveal.cache.formats import FP8_DTYPES, fp8_flavour
from foveal.cache.indices import Indices
from foveal.split.partials import Results

HEADS = tl.constexpr(16)
RANK = tl.constexpr(512)  # the latent part of a key, which is also its value
ROPE = tl.constexpr(64)
WIDTH = RANK.value + ROPE.value
HALF_DTYPES = (torch.bfloat16, torch.float16)

SCHEMA = (
    "Tensor q, Tensor? q_scale, Tensor kv, Tensor kv_scale, Tensor(a!) out, Tensor(b!)? lse,"
    f" {indices.SCHEMA}"
)
_Q, _Q_SCALE, _KV, _KV_SCALE, _OUT, _LSE, _BATCH, _SOFTMAX_SCALE = 0, 1, 2, 3, 4, 5, 6, 11


class Operands(NamedTuple):
    q: torch.Tensor  # [tokens, heads, width]
    q_scale: torch.Tensor | None
    kv: torch.Tensor  # [pages, page size, width]
    kv_scale: torch.Tensor
    out: torch.Tensor
    lse: torch.Tensor | None
    batch: Indices


def unpack(tensors: Tensors) -> Operands:
    """Name the op's tensors, which have been checked."""
    q, q_scale, kv, kv_scale, out, lse = tensors[:_BATCH]
    kv, batch = _paged(kv), Indices(*tensors[_BATCH:])
    if kv.shape[1] == 1:  # such a page is always full, and callers disagree on what to pass for it
        batch = batch._replace(last_page_lens=None)
    return Operands(q, q_scale, kv, kv_scale, out, lse, batch)


def _paged(kv: torch.Tensor) -> torch.Tensor:
    return kv.unsqueeze(1) if kv.ndim == 2 else kv.squeeze(2) if kv.ndim == 4 else kv


def check(tensors: Tensors) -> None:
    q, q_scale, kv, kv_scale, out, lse = tensors[:_BATCH]
    batch = Indices(*tensors[_BATCH:])
    _check_query(q, q_scale)
    checks.check_tensor("kv.data", kv, FP8_DTYPES, q.device)
    checks.check_scale("kv.scale", kv_scale, q.device)
    shapes: list[list[int | str]] = [
        ["pages", "page_size", WIDTH],
        ["pages", "page_size", 1, WIDTH],
    ]
    if batch.table is None:
        shapes = [["keys", WIDTH], ["keys", 1, WIDTH]]
    checks.check_shape(
        "kv.data",
        kv,
        *shapes,
        remedy="view the cache that way, or use the kind of Batch that fits it",
    )
    batch.check(len(q), _paged(kv).shape[1], q.device)
    checks.check_output("out", out, HALF_DTYPES if q_scale is not None else [q.dtype], q.device)
    checks.check_shape("out", out, [len(q), HEADS.value, RANK.value], remedy="allocate it that way")
    for name, x in (("q", q), ("kv.data", kv), ("out", out)):
        checks.check_unit_stride(name, x)
    if lse is not None:
        checks.check_output("lse", lse, [torch.float32], q.device)
        checks.check_shape("lse", lse, out.shape[:2], remedy="allocate it that way")


def _check_query(q: torch.Tensor, q_scale: torch.Tensor | None) -> None:
    if q_scale is not None:
        checks.check_tensor("q.data", q, FP8_DTYPES)
        checks.check_scale("q.scale", q_scale, q.device)
    elif getattr(q, "dtype", None) in FP8_DTYPES:
        raise TypeError(f"q has dtype {q.dtype} but no scale; pass foveal.Quantized(q, scale)")
    else:
        checks.check_tensor("q", q, HALF_DTYPES)
    checks.check_shape(
        "q", q, ["tokens", HEADS.value, WIDTH],
        remedy=f"pass the absorbed query, RoPE part last, in groups of {HEADS.value} heads",
    )  # fmt: skip


def check_contents(tensors: Tensors) -> None:
    x = unpack(tensors)
    x.batch.check_contents(len(x.q), *x.kv.shape[:2])


class Inputs(NamedTuple):
    """What a decode kernel reads, apart from the Requests."""

    q: Any  # View [tokens, heads, width]
    q_scale: Any  # pointer, or None
    q_fp8: Any  # constexpr: the flavour of an FP8 query, else None
    kv: Any  # View [pages, page size, width] of bytes
    kv_scale: Any
    kv_fp8: Any
    softmax_scale: Any


def kernel_arguments(x: Operands, programs: int) -> tuple[Inputs, Requests, Results]:
    """The arguments that all decode kernels share."""
    kv_scale = Pointer(_KV_SCALE, torch.float32)
    inputs = Inputs(
        rows(_Q, x.q),
        None if x.q_scale is None else Pointer(_Q_SCALE, torch.float32),
        None if x.q_scale is None else tl.constexpr(fp8_flavour(x.q.dtype)),
        rows(_KV, x.kv),
        kv_scale,
        tl.constexpr(fp8_flavour(x.kv.dtype)),
        Float(_SOFTMAX_SCALE),
    )
    out, lse, scratch = (
        rows(_OUT, x.out),
        strided(_LSE, x.lse),
        Pointer(SCRATCH, torch.float16, aligned=True),
    )
    results = Results(out, lse, kv_scale, scratch, len(x.q), HEADS, RANK, tl.constexpr(programs))
    return inputs, x.batch.for_kernel(_BATCH, x.kv.shape[1]), results


@triton.jit
def score_scale(inputs: Inputs) -> tl.tensor:
    """What turns a product of stored values into a score in log2 units."""
    scale = tl.load(inputs.kv_scale)
    if inputs.q_scale is not None:
        scale *= tl.load(inputs.q_scale)
    return scale * (inputs.softmax_scale * LOG2_E)
