"""What the paged attention kernels of all back ends share.

The first half is device code, which Triton and Gluon kernels both call. The second is host code:
the choice of `block_m`, the schedule, and the kernels' arguments.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from foveal.backends.common import int4
from foveal.backends.common.codec import (
    decode_fp8_pairs,
    fp16_descale,
    interleave_parts,
    unzip,
    widen_query,
)
from foveal.backends.common.paged_kv import Requests, has_key, head_rows, head_scale, key_rows
from foveal.backends.common.results import Results
from foveal.backends.common.scheduler import MAX_CTAS, Partition, Segment, SmallWork
from foveal.backends.common.scores import (
    QTile,
    Queries,
    Rows,
    Scoring,
    Spans,
    Tree,
    kv_head_of,
    q_token,
    row_coords,
    scale_rows,
    with_head_descales,
)
from foveal.backends.common.softmax import LOG2_E
from foveal.backends.common.split_kv import (
    Extent,
    Schedule,
    SplitKernel,
    Workload,
    requests_of,
    split_program,
)
from foveal.backends.common.two_passes import Sharing, shared_program
from foveal.formats import FP8_DTYPES, Heads
from foveal.formats.fp8 import fp8_flavour
from foveal.ops.attention import is_by_query_head
from foveal.ops.paged import PagedAttention
from foveal.runtime.arguments import View, broadcast, pointer, rows, scratch_pointer, strided
from foveal.runtime.launch import Program
from foveal.runtime.sizes import maximum, minimum, next_power_of_2, specialized, where
from foveal.runtime.target import Target

PREFILL_BLOCK_M = 128
_LEAST_WIDTH = 64
_FP16_ERROR = tl.constexpr(2.3e-4)  # the relative L2 error of rounding a row to float16
# Scores that are off by this, in log2 units and as a root mean square, put the worst of a thousand
# bfloat16 output rows off by 5e-3. Rounding Q to float16 does so if they spread by 11 nats.
_MOST_SCORE_ERROR = tl.constexpr(3.6e-3)


class PagedInputs(NamedTuple):
    """The tensors and the options that a paged attention kernel reads."""

    q: Any  # View [tokens, heads, head dim]
    q_scale: Any  # View of descales, as `head_scale` takes it, or None
    q_fp8: Any  # constexpr: the FP8 flavour of q, or None
    k: Any  # View [pages, page size, KV heads, head dim], of 16-bit values or of codes as bytes
    v: Any
    k_scale: Any  # like q_scale; the descale of v is in Results
    kv_fp8: Any  # constexpr: the FP8 flavour of K or V, or None
    scoring: Any  # Scoring
    width: Any  # constexpr: the head dim, padded to a power of two
    head_dim: Any  # constexpr
    v_width: Any  # the same two for V
    v_head_dim: Any
    q_head_scales: Any = None  # View [head], in place of a `q_scale` that differs within a group
    # constexprs: the values in 16 bits of K and of V, which is 1, 2 for FP8 or 4 for int4. Kernels
    # load 16 bits at a time, and multiply as many parts.
    k_parts: Any = None
    v_parts: Any = None
    k_token_scales: Any = None  # View [pages, page size, KV heads] of float16, for int4
    v_token_scales: Any = None
    calibration: Any = None  # View [2, KV heads, head dim]
    adds_means: Any = None  # constexpr: the scores get back what centring the keys took from them
    q_terms: Any = None  # constexpr: the terms of Q that Hopper's kernels always multiply


@triton.constexpr_function
def mma_type(pointer: tl.dtype) -> tl.dtype:
    """Return the type of both matmuls' operands, given the cache's pointer: float16 for codes."""
    return tl.float16 if pointer.element_ty == tl.uint8 else pointer.element_ty


@triton.jit
def mask_padding(
    inputs: PagedInputs,
    live: tl.tensor,
    column: tl.tensor,
    COLUMNS: tl.constexpr,
    IS_V: tl.constexpr,
) -> tl.tensor:
    """Return the mask `live` without the columns that pad the head dim of V, or of Q and K.

    A padded head has COLUMNS, each of which may be a pair of codes.
    """
    WIDTH: tl.constexpr = inputs.v_width if IS_V else inputs.width
    HEAD_DIM: tl.constexpr = inputs.v_head_dim if IS_V else inputs.head_dim
    if HEAD_DIM < WIDTH:
        live &= column < HEAD_DIM * COLUMNS // WIDTH
    return live


@triton.jit
def decode_parts(
    inputs: PagedInputs, x: tl.tensor, PARTS: tl.constexpr, NATIVE: tl.constexpr
) -> tuple:
    """Return the PARTS of 16-bit elements of K or V, as `mma_type`. Codes stay unscaled."""
    parts: tl.tuple = (x,)
    if PARTS == 2:
        parts = decode_fp8_pairs(x, inputs.kv_fp8, NATIVE)
    elif PARTS == 4:
        parts = int4.decode_levels(x, NATIVE)
    return parts


@triton.jit
def split_q(terms: tl.tuple, PARTS: tl.constexpr) -> tuple:
    """Cut each term of Q into the PARTS that `decode_parts` gives K."""
    parts: tl.tuple = ()
    for nth in tl.static_range(len(terms)):
        parts = parts + (int4.quarters(terms[nth]) if PARTS == 4 else unzip(terms[nth], PARTS))
    return parts


@triton.jit
def join_parts(parts: tl.tuple) -> tl.tensor:
    """Join the columns of [row, column] tensors that have the parts of `decode_parts`."""
    return int4.join_quarters(parts) if len(parts) == 4 else interleave_parts(parts)


@triton.jit
def convert_q(
    inputs: PagedInputs,
    queries: Queries,
    q_tile: QTile,
    row: tl.tensor,
    column: tl.tensor,
    q: tl.tensor,
    ROUNDS: tl.constexpr = True,
) -> tuple:
    """Return the terms of [row, column] of Q as `mma_type`, each row's descale, and its shifts.

    Q is one exact term, except over int4 keys. There it is balanced and rotated like them, and then
    rounded, unless ROUNDS is false. A second term has what the rounding lost. The shifts are a
    tuple with `q . mean`, or an empty one.
    """
    TYPE: tl.constexpr = mma_type(inputs.k.ptr.dtype)
    shifts: tl.tuple = ()
    if inputs.k_token_scales is None:
        parts, row_descale = widen_query((q,), inputs.q_fp8, TYPE)
        terms: tl.tuple = (parts[0].to(TYPE),)
    else:
        x = widen_query((q,), inputs.q_fp8, tl.float32)[0][0].to(tl.float32)
        if inputs.calibration is not None:
            kv_head = kv_head_of(queries, q_tile, row)
            mean, factor = int4.load_calibration(inputs.calibration, kv_head, column)
            if inputs.adds_means:
                shifts = (tl.sum(x * mean, 1),)
            x *= factor
        x = int4.rotated(x, column)
        row_descale, quant_scale = fp16_descale(tl.max(tl.abs(x), 1))
        x *= quant_scale[:, None]
        terms = (x,)
        if ROUNDS:
            terms = x.to(TYPE), (x - x.to(TYPE).to(tl.float32)).to(TYPE)
    return terms, row_descale, shifts


@triton.jit
def load_q(
    inputs: PagedInputs,
    queries: Queries,
    q_tile: QTile,
    row: tl.tensor,
    column: tl.tensor,
    ROUNDS: tl.constexpr = True,
) -> tuple:
    """Load [row, column] of a Q tile, and return the results of `convert_q`."""
    token, head, live = row_coords(queries, q_tile, row)
    pointers = head_rows(inputs.q, q_token(queries, q_tile, token), head) + column
    q = tl.load(pointers, mask_padding(inputs, live, column, inputs.width, False), 0)
    return convert_q(inputs, queries, q_tile, row, column, q, ROUNDS)


@triton.jit
def describe_rows(
    inputs: PagedInputs,
    queries: Queries,
    segment: Segment,
    row: tl.tensor,
    row_descale: tl.tensor,
    shifts: tl.tuple,
) -> Rows:
    """Return the Rows of a Q tile, with the descales of q and k. The last two are `load_q`'s."""
    shift = shifts[0] / row_descale if len(shifts) else None
    descale, kv_head = 1.0, kv_head_of(queries, segment.q_tile, row)
    if inputs.q_scale is not None:
        descale *= head_scale(inputs.q_scale, segment.q_tile.request, kv_head)
    if inputs.k_scale is not None:
        descale *= head_scale(inputs.k_scale, segment.q_tile.request, kv_head)
    row_descale = with_head_descales(
        row_descale, inputs.q_head_scales, queries, segment.q_tile, row
    )
    return scale_rows(inputs.scoring, queries, segment, row, descale, row_descale, shift)


@triton.jit
def rounding_error(term: tl.tensor) -> tl.tensor:
    """Estimate the L2 norm of what each row of Q's first term lacks."""
    x = term.to(tl.float32)
    return tl.sqrt(tl.sum(x * x, 1)) * _FP16_ERROR


@triton.jit
def most_key_scale(scoring: Scoring, rows: Rows, q_error: tl.tensor) -> tl.tensor:
    """Return the scale of an int4 key beyond which a row needs Q's second term.

    `q_error` is the L2 norm of that term. Its direction is as good as random, so a product lacks
    about that times the root mean square of the key's values.
    """
    gain = tl.abs(rows.product_scale * rows.exp_scale)
    if scoring.softcap is not None:
        gain *= scoring.softcap * LOG2_E
    return (_MOST_SCORE_ERROR / int4.LEVEL_RMS) / (q_error * gain)


@triton.jit
def is_loaded(
    requests: Requests, segment: Segment, page: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Return which keys a kernel loads. The others become zeros: they may be NaN, or absent."""
    return (position >= segment.low) & has_key(requests, page, position, segment.keys)


@triton.jit
def load_token_scales(
    scales: View, requests: Requests, segment: Segment, page: tl.tensor, position: tl.tensor
) -> tl.tensor:
    """Load int4's scales at these positions of one KV head, or 0 for a key that is not loaded."""
    pointers = key_rows(scales, requests, page, position, segment.q_tile.kv_head)
    return tl.load(pointers, is_loaded(requests, segment, page, position), 0.0)


# The host's side.


class PagedConfig(NamedTuple):
    """A back end's tile config for one call."""

    block_m: int  # for each packed head
    block_n: int
    num_stages: int
    ctas_per_sm: int = 1
    num_warps: int = 4
    max_ctas_per_group: int = 4
    packed_heads: int = 1  # the KV heads that one tile spans
    costs: tuple[int, int] | None = None  # as in Partition, for a kernel with a decode path
    small_work: SmallWork | None = None  # as in Partition; it replaces the request overhead
    # The time to load a segment's Q tile and to store its result, in KV tiles. Large Q tiles take
    # twice this.
    request_overhead: int = 1


def padded_head_dim(x: PagedAttention) -> int:
    size = maximum(x.q.shape[2], x.v_size)
    return specialized(maximum(next_power_of_2(size), _LEAST_WIDTH))


def padded_v_head_dim(x: PagedAttention) -> int:
    """V is as wide as K, unless both are wide enough for the same threads to copy the same keys."""
    return specialized(maximum(next_power_of_2(x.v_size), min(padded_head_dim(x), 128)))


def parts_of(cache: Heads) -> int:
    """Return the values in 16 bits of a cache."""
    return 2 // cache.data.itemsize if cache.format is None else 4


def q_terms(x: PagedAttention) -> int:
    """Return the terms of Q that Hopper's kernels always multiply.

    A rotated Q is not exact in one term: a score is off by about 2e-4 of the scores' spread. That
    is too coarse for a float16 output or an LSE, which therefore pay for a second `Q K^T`. Other
    calls pay for it only where a key passes `most_key_scale`.
    """
    is_fine = x.lse is not None or x.out.dtype == torch.float16
    return 2 if x.k_format is not None and is_fine else 1


def _workload_of(x: PagedAttention) -> Workload:
    (tokens, heads, _), (pages, page_size, kv_heads, _) = x.q.shape, x.k.shape
    requests, is_ragged = x.batch.size, x.batch.q_indptr is not None
    most = tokens // maximum(requests, 1)
    if is_ragged:  # without a max_q_len, all requests but one may be decodes
        most = minimum(where(x.max_q_len, x.max_q_len, maximum(tokens - requests + 1, 1)), tokens)
    return Workload(
        requests, tokens, is_ragged, heads // kv_heads, kv_heads,
        x.batch.most_keys(pages, page_size), x.batch_invariant, *x.window, most,
    )  # fmt: skip


def choose_block_m(x: PagedAttention, workload: Workload) -> int:
    """Return the smallest Q tile that holds the largest request, unless decodes far outweigh it.

    In the batch-invariant mode the choice must not depend on the batch, so it is always the large
    tile, which suits any request.
    """
    if workload.invariant or workload.pass_over == "groups":
        return PREFILL_BLOCK_M
    largest = workload.group * maximum(workload.most_tokens, workload.mean_tokens)
    if x.has_int4 and largest <= 8:
        return 8
    # A few short drafts among many decodes take several 16-row tiles, and read their keys for each.
    draft_rows = workload.group * (workload.tokens - workload.requests)
    has_few_drafts = (draft_rows > 0) & (draft_rows <= 2 * workload.requests)
    if (largest <= 16) | ((workload.group <= 16) & (largest <= 64) & has_few_drafts):
        return 16
    if padded_head_dim(x) <= 128 and largest <= 32:
        return 32
    return 64 if largest <= 64 else PREFILL_BLOCK_M


def schedule_of(workload: Workload, config: PagedConfig, target: Target) -> Schedule:
    costs, small_work = (None, None) if workload.invariant else (config.costs, config.small_work)
    overhead = config.request_overhead * (2 if config.block_m == PREFILL_BLOCK_M else 1)
    return Schedule(
        workload.with_packed_heads(config.packed_heads),
        config.block_m * config.packed_heads,
        config.block_n,
        min(target.num_sms * config.ctas_per_sm, MAX_CTAS.value),
        config.max_ctas_per_group,
        costs,
        specialized=False,
        request_overhead=0 if small_work else overhead * (costs[0] if costs else 1),
        small_work=small_work,
    )


def _descale(scale: torch.Tensor | None, least_axes: int) -> View | None:
    """Return a View with only the axes along which a descale varies, but at least `least_axes`.

    The number of axes selects a binary, so the minimum lets the common shapes share one.
    """
    if scale is None:
        return None
    axes = max(0 if scale.numel() == 1 else scale.ndim, least_axes)
    return broadcast(scale, axes) if axes else View(pointer(scale), ())


def _flavour(x: torch.Tensor) -> Any:
    return tl.constexpr(fp8_flavour(x.dtype)) if x.dtype in FP8_DTYPES else None


def _format_fields(x: PagedAttention) -> dict[str, Any]:
    """Return the fields of PagedInputs from `k_parts` on."""
    # A shift of all a row's scores changes nothing else.
    sees_shifts = any(y is not None for y in (x.lse, x.sinks, x.softcap))
    found = {"calibration": rows(x.calibration), "adds_means": tl.constexpr(sees_shifts)}
    for name, cache in zip("kv", x.caches, strict=True):
        found[f"{name}_parts"] = tl.constexpr(parts_of(cache))
        found[f"{name}_token_scales"] = strided(cache.scale) if cache.format else None
    if x.calibration is None:
        del found["adds_means"]
    return found | {"q_terms": tl.constexpr(q_terms(x))}


def kernel_arguments(
    x: PagedAttention, schedule: Schedule
) -> tuple[PagedInputs, Partition, Results]:
    """Return the first three arguments of every paged attention kernel."""
    (tokens, heads, head_dim), width = x.q.shape, tl.constexpr(padded_head_dim(x))
    v_sizes = tl.constexpr(padded_v_head_dim(x)), tl.constexpr(x.v_size)
    k_scale, v_scale = (None if cache.format else cache.scale for cache in x.caches)
    q_scale, q_head_scales = x.q_scale, None
    if is_by_query_head(q_scale, x.k.shape[2]):
        q_scale, q_head_scales = None, strided(q_scale)
    # Packed heads with descales of their own give a Q tile more than one scale.
    has_head_scales = k_scale is not None or (x.q_scale is not None and x.q_scale.numel() > 1)
    is_plain = x.is_plain and (not has_head_scales or schedule.workload.packed_heads == 1)
    scoring = Scoring(
        x.softmax_scale, x.softcap, broadcast(x.alibi_slopes, 2), tl.constexpr(is_plain)
    )
    inputs = PagedInputs(
        rows(x.q), _descale(q_scale, 0), _flavour(x.q), rows(x.k), rows(x.v),
        _descale(k_scale, 1), _flavour(x.v if x.k_format else x.k), scoring, width,
        tl.constexpr(head_dim), *v_sizes, q_head_scales, **_format_fields(x),
    )  # fmt: skip
    results = Results(
        rows(x.out), strided(x.lse), _descale(v_scale, 1), tl.constexpr(x.v.dtype in FP8_DTYPES),
        scratch_pointer(torch.float16), tokens, heads, schedule.slots,
        tl.constexpr(schedule.block_m), *v_sizes,
        tl.constexpr(float(x.empty_lse)), strided(x.sinks), pointer(x.out_scale), _flavour(x.out),
        is_rotated=x.v_format and tl.constexpr(True), **schedule.workload.homes,
    )  # fmt: skip
    tree = None
    if x.tree_mask is not None:
        tree = Tree(strided(x.tree_mask), x.tree_mask.shape[2])
    elif x.bias is not None:
        tree = Tree(broadcast(x.bias, 3), x.bias.shape[0])
    requests = requests_of(x.batch, x.k.shape, tokens, x.added)
    spans = None if x.spans is None else Spans(strided(x.spans), x.spans.shape[1])
    partition = schedule.for_kernel(
        requests, tree, strided(x.first_keys), spans=spans, causal=strided(x.causal_requests)
    )
    return inputs, partition, results


def _extents(call: PagedAttention) -> list[Extent]:
    """Read the sizes of a call's requests on the host, for `plan`."""
    x = call.as_pages()
    requests = x.batch.on_host(x.added).requests(len(x.q), x.k.shape[1])
    return [
        Extent(tokens.stop - tokens.start, keys, *mask)
        for (tokens, _, keys), mask in zip(requests, x.masks_on_host(), strict=True)
    ]


def _obstacle(x: PagedAttention) -> str:
    """Return what keeps a call's requests from sharing a Q tile, if anything."""
    if x.left >= 0:
        return "a window"
    if x.first_keys is not None or x.added:
        return "hidden or added keys"
    scales = x.q_scale, x.k_scale, x.v_scale
    return "a scale for each request" * any(y is not None and y.ndim == 2 for y in scales)


def program_of(
    call: PagedAttention,
    kernel_for: Callable[[PagedAttention, Target, Workload], SplitKernel],
    target: Target,
    obstacle: str = "",
) -> Program:
    """`obstacle` is what keeps this back end from sharing prefixes, if anything."""
    x = call.as_pages()
    workload = _workload_of(x)
    if x.prefixes is None:
        return split_program(kernel_for(x, target, workload), _extents)
    requests = requests_of(x.batch, x.k.shape, workload.tokens)
    key_bytes = x.k.shape[2] * (x.k.shape[3] + x.v.shape[3]) * x.k.itemsize
    group_cost = sum(map(parts_of, x.caches)) // 2
    obstacle = obstacle or _obstacle(x)
    sharing = Sharing(workload, requests, key_bytes, padded_v_head_dim(x), group_cost, obstacle)
    return shared_program(x, sharing, partial(kernel_for, x, target), _extents)
