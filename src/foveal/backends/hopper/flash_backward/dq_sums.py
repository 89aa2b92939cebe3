"""The float32 sums of dQ in scratch, to which the KV tiles add their terms in a fixed order.

Each Q tile of each head has a sum and a semaphore. The KV tiles that see a Q tile are consecutive,
and take their turns from the request's front. The semaphore holds how many KV tiles there are up to
the latest that has added its term, and 0 before the first, which overwrites the sum instead.

No wait can hang. A KV tile waits only for an earlier work tile of the schedule, and every work tile
comes from a counter. So a CTA that already runs has that earlier one, however few CTAs fit the GPU.

A term goes from the consumers' registers to a stage in shared memory, and from there to its sum by
TMA. Both hold it in the order of the registers, so that no store has a bank conflict.

    start_dq_kernel    before the main kernel: each row's LSE and delta, and semaphores of 0
    finish_dq_kernel   after it: rounds the sums
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from foveal.backends.common.flash import FlashInputs, FlashWork, work_of
from foveal.backends.common.flash_scheduler import FlashSchedule, tile_info_at
from foveal.backends.portable.flash import HeadSlice, load_slice
from foveal.backends.portable.flash_backward.kernels import (
    ForwardResults,
    GradientSlice,
    LseDelta,
    SinkTerms,
    lse_delta_end,
    store_gradient,
    store_lse_delta,
    store_sink_terms,
)

TOKENS = tl.constexpr(64)  # of a Q tile
LINE = tl.constexpr(32)  # the floats in a row of the sums' tensor map


class DqSums(NamedTuple):
    """Two arrays in scratch, with an entry for each tile of LseDelta."""

    lse_delta: LseDelta
    semaphores: Any  # their offset, in words
    sums: Any  # likewise
    width: Any  # constexpr: the padded head dim


@triton.jit
def semaphore_at(dq: DqSums, row: tl.tensor) -> tl.tensor:
    """Return the semaphore of the Q tile that starts at this index of LseDelta."""
    return (dq.lse_delta.scratch + dq.semaphores + row // TOKENS).to(tl.pointer_type(tl.int32))


# The order of the registers. A wgmma accumulator has blocks of 16 rows x 8 columns, of which each
# thread holds two neighbours in a row and the two that are 8 rows below them.


@triton.jit
def in_lines(term: tl.tensor) -> tl.tensor:
    """Return an accumulator as [line, LINE], with each thread's four values side by side."""
    blocks = term.reshape(TOKENS // 16, 2, 8, term.shape[1] // 8, 4, 2)
    return blocks.permute(0, 3, 2, 4, 1, 5).reshape(term.numel // LINE, LINE)


@triton.jit
def _in_rows(flat: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Undo `in_lines`."""
    blocks = flat.reshape(TOKENS // 16, WIDTH // 8, 8, 4, 2, 2)
    return blocks.permute(0, 4, 2, 1, 3, 5).reshape(TOKENS, WIDTH)


# The turns. All lanes of one warp call these.


@triton.jit
def wait_for_turn(semaphore: tl.tensor, turn: tl.tensor) -> None:
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 x; again: ld.acquire.gpu.global.b32 x, [$1];"
        " setp.ne.b32 p, x, $2; @p bra.uni again; fence.proxy.async.global; } // $0",
        "=r,l,r,~{memory}", [semaphore, turn], tl.int32, False, 1,
    )  # fmt: skip


@triton.jit
def end_turn(semaphore: tl.tensor, next_turn: tl.tensor) -> None:
    """Wait until this warp's TMA copy has written the sum, and let the next KV tile add to it."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; .reg .b32 lane; mov.b32 lane, %laneid; setp.eq.b32 p, lane, 0;"
        " cp.async.bulk.wait_group 0; fence.proxy.async.global; bar.warp.sync -1;"
        " @p st.release.gpu.global.b32 [$1], $2; } // $0",
        "=r,l,r,~{memory}", [semaphore, next_turn], tl.int32, False, 1,
    )  # fmt: skip


# The kernels before and after it, with a CTA for each Q tile.


@triton.jit
def _first_row(dq: DqSums, work: FlashWork) -> tl.tensor:
    request, start, tokens, head, row = work.q_tile
    return lse_delta_end(dq.lse_delta, request, start, tokens, head) + (row - tokens)


@triton.jit
def start_dq_kernel(
    inputs: FlashInputs,
    schedule: FlashSchedule,
    dq: DqSums,
    grad_out: HeadSlice,
    saved: ForwardResults,
    sink_terms: SinkTerms,
) -> None:
    info = tile_info_at(schedule, tl.program_id(0))
    if info.is_live:
        work = work_of(inputs, info, TOKENS)
        token = work.q_tile.row + tl.arange(0, TOKENS)
        grads = load_slice(grad_out, work.q_tile.token, token, work.q_tile.kv_head)
        shift, delta = store_lse_delta(saved, dq.lse_delta, work, token, grads)
        if sink_terms is not None:
            store_sink_terms(sink_terms, inputs.sinks, work.q_tile, token, shift, delta)
        tl.store(semaphore_at(dq, _first_row(dq, work)), 0, work.is_request)


@triton.jit
def finish_dq_kernel(
    inputs: FlashInputs, schedule: FlashSchedule, dq: DqSums, result: GradientSlice
) -> None:
    WIDTH: tl.constexpr = dq.width
    info = tile_info_at(schedule, tl.program_id(0))
    if info.is_live:
        work = work_of(inputs, info, TOKENS)
        row = _first_row(dq, work)
        has_sum = tl.load(semaphore_at(dq, row), work.is_request, 0) > 0
        flat = tl.load(
            dq.lse_delta.scratch + dq.sums + row * WIDTH + tl.arange(0, TOKENS * WIDTH),
            has_sum,
            0.0,
        )
        rounded = flat.to(result.head_slice.view.ptr.dtype.element_ty)
        token, head = work.q_tile.row + tl.arange(0, TOKENS), work.q_tile.kv_head
        store_gradient(
            result, _in_rows(rounded, WIDTH), work.q_tile.token, token, head, tl.arange(0, WIDTH)
        )
