"""The matmuls that both MLA kernels share: `Q K^T` for each cache format, and the loads for `P V`.

Only the A operand of wgmma may come from registers. Quantised keys and values are decoded there and
never stored in 16 bits, so their matmuls are transposed (swap AB): `S^T = K Q^T` and `O^T = V^T
P^T`. That also makes the rows of Q the N axis, which needs no padding to 64.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from foveal.backends.common.mla import MlaInputs
from foveal.backends.common.paged_kv import opaque_zero
from foveal.backends.common.ptx import is_last_warp, keep_branch, pinned
from foveal.backends.hopper import pipeline
from foveal.backends.hopper.dequant import (
    decode_keys,
    decode_values,
    group_factor,
    load_key_scales,
    load_keys,
    load_rope_values,
    load_values,
    mma_layout,
    word_scales,
)
from foveal.backends.hopper.mla.producer import (
    BLOCK_N,
    KvStages,
    SharedQ,
    descale_keys,
    latent_slice,
)

_SLICE = gl.constexpr(64)  # columns of K that are decoded at a time
_AHEAD = gl.constexpr(2)  # slices that are loaded ahead of the one being decoded


@gluon.jit
def _issue_qk(
    k: gl.shared_memory_descriptor,
    q: gl.shared_memory_descriptor,
    acc_s: gl.tensor,
    ACCUMULATE: gl.constexpr,
    SWAP_AB: gl.constexpr,
) -> gl.tensor:
    """Issue `K Q^T` if SWAP_AB, else `Q K^T`, with both operands in shared memory."""
    if SWAP_AB:
        acc_s = warpgroup_mma(k, q.permute((1, 0)), acc_s, use_acc=ACCUMULATE, is_async=True)
    else:
        acc_s = warpgroup_mma(q, k.permute((1, 0)), acc_s, use_acc=ACCUMULATE, is_async=True)
    return acc_s


@gluon.jit
def qk_16bit(kv: KvStages, step: gl.tensor, q_smem: SharedQ, SWAP_AB: gl.constexpr) -> gl.tensor:
    """Return `K Q^T` if SWAP_AB, else `Q K^T`, for 16-bit keys.

    The caller has waited for the first pipeline. The wait for a second one is here, so that the
    first slice is multiplied while the second arrives.
    """
    BLOCK_M: gl.constexpr = q_smem.descales.shape[0]
    COLUMNS: gl.constexpr = kv.latent.shape[2] // len(kv.pipes)
    stage, zero = pipeline.stage_of(kv.pipes[0].full, step), opaque_zero(step)
    acc_s = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, mma_layout(4, BLOCK_M))
    fence_async_shared()
    for nth in gl.static_range(len(kv.pipes)):
        if nth > 0:
            pipeline.consumer_wait(kv.pipes[nth], step)
            fence_async_shared()
        q = q_smem.parts[0].index(zero).slice(nth * COLUMNS, COLUMNS, 1)
        if len(kv.rope) and nth == len(kv.pipes) - 1:
            rope = q_smem.parts[1].index(zero)
            acc_s = _issue_qk(kv.rope[0].index(stage), rope, acc_s, nth > 0, SWAP_AB)
            acc_s = _issue_qk(latent_slice(kv, stage, nth), q, acc_s, True, SWAP_AB)
        else:
            acc_s = _issue_qk(latent_slice(kv, stage, nth), q, acc_s, nth > 0, SWAP_AB)
    return warpgroup_mma_wait(0, deps=[acc_s])


@gluon.jit
def fp8_operands(kv: KvStages, step: gl.tensor, q_smem: SharedQ) -> tuple:
    """Return the parts of an FP8 Q tile, and those of a KV tile viewed as FP8."""
    stage, zero = pipeline.stage_of(kv.pipes[0].full, step), opaque_zero(step)
    q: gl.tuple = ()
    k: gl.tuple = ()
    for nth in gl.static_range(len(q_smem.parts)):
        part, words = q_smem.parts[nth].index(zero), ((kv.latent,) + kv.rope)[nth].index(stage)
        q, k = q + (part,), k + (pipeline.reinterpret(words, part.dtype, part.shape, part.layout),)
    return q, k


@gluon.jit
def qk_fp8(kv: KvStages, step: gl.tensor, q_smem: SharedQ) -> gl.tensor:
    """Return `Q K^T` from the FP8 tensor cores.

    They accumulate with only about 13 bits, so each half of the head dim has its own accumulator.
    """
    HALF: gl.constexpr = q_smem.parts[0].shape[2] // 2
    BLOCK_M: gl.constexpr = q_smem.descales.shape[0]
    zeros = gl.zeros([BLOCK_M, BLOCK_N], gl.float32, mma_layout(4, BLOCK_N, 8))
    q, k = fp8_operands(kv, step, q_smem)
    fence_async_shared()
    low = _issue_qk(k[0].slice(0, HALF, 1), q[0].slice(0, HALF, 1), zeros, False, False)
    high = _issue_qk(k[0].slice(HALF, HALF, 1), q[0].slice(HALF, HALF, 1), zeros, False, False)
    if len(kv.rope):
        high = _issue_qk(k[1], q[1], high, True, False)
    low, high = warpgroup_mma_wait(0, deps=[low, high])
    return gl.convert_layout(low + high, mma_layout(4, BLOCK_N), assert_trivial=True)


@gluon.jit
def _load_slice(
    FORMAT: gl.constexpr,
    kv: KvStages,
    stage: gl.tensor,
    PART: gl.constexpr,
    NTH: gl.constexpr,
    MMA: gl.constexpr,
) -> tuple:
    """Load the words of head-dim slice NTH of a part of K, and for MXFP4 their scales."""
    WORDS: gl.constexpr = _SLICE // FORMAT.codes_per_word
    part = ((kv.latent,) + kv.rope)[PART].index(stage)
    words = load_keys(part.slice(NTH * WORDS, WORDS, 1), MMA)
    loaded: gl.tuple = (words,)
    if FORMAT.scales_apart:
        GROUPS: gl.constexpr = _SLICE // FORMAT.scale_group
        scales = kv.scales[PART].index(stage).slice(NTH * GROUPS, GROUPS, 1)
        loaded = words, word_scales(scales, words)
    return loaded


@gluon.jit
def _qk_codes(
    FORMAT: gl.constexpr, kv: KvStages, stage: gl.tensor, q_smem: SharedQ, zero: gl.tensor
) -> gl.tensor:
    """Return `K Q^T` for FP8 or MXFP4 keys, or DeepSeek-V4's records.

    While the tensor cores multiply one head-dim slice, the next is decoded and later ones are
    loaded. A bfloat16 RoPE part comes last, once the sum over the codes has its true size.
    """
    BLOCK_M: gl.constexpr = q_smem.descales.shape[0]
    MMA: gl.constexpr = mma_layout(4, BLOCK_M)
    slices: gl.tuple = ()
    q: gl.tuple = ()
    CODED_ROPE: gl.constexpr = 0 if FORMAT.rope_in_bf16 else len(kv.rope)
    if FORMAT.is_paged_record:
        scales = load_key_scales(kv.scales[0].index(stage), MMA)
    if CODED_ROPE:
        slices, q = (_load_slice(FORMAT, kv, stage, 1, 0, MMA),), (q_smem.parts[1].index(zero),)
    RANK: gl.constexpr = FORMAT.record_latent or q_smem.parts[0].shape[2]
    for first in gl.static_range(0, RANK, _SLICE):
        q = q + (q_smem.parts[0].index(zero).slice(first, _SLICE, 1),)
    acc_s = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA)
    operands: gl.tuple = ()
    for nth in gl.static_range(len(q)):
        for later in gl.static_range(len(slices), min(nth + 1 + _AHEAD, len(q))):
            slices = slices + (_load_slice(FORMAT, kv, stage, 0, later - CODED_ROPE, MMA),)
        keys = decode_keys(FORMAT, slices[nth], MMA)
        if FORMAT.is_paged_record:
            keys *= group_factor(scales, nth, keys)
        operands = operands + (keys,)
        acc_s = warpgroup_mma(
            operands[nth], q[nth].permute((1, 0)), acc_s, use_acc=nth > 0, is_async=True
        )
        if nth > 0:
            warpgroup_mma_wait(1, deps=[operands[nth - 1]])
    acc_s = warpgroup_mma_wait(0, deps=[acc_s, operands[len(q) - 1]])[0]
    if FORMAT.is_paged_record:
        acc_s *= scales.descale[:, None]
        fence_async_shared()
        acc_s = _issue_qk(kv.rope[0].index(stage), q_smem.parts[1].index(zero), acc_s, True, True)
        acc_s = warpgroup_mma_wait(0, deps=[acc_s])
    return acc_s


@gluon.jit
def _qk_records(
    FORMAT: gl.constexpr, kv: KvStages, stage: gl.tensor, q_smem: SharedQ, zero: gl.tensor
) -> gl.tensor:
    """Return `K Q^T` for DeepSeek-V3.2's records.

    No 16-bit type holds their scaled keys exactly. So each scale group has its own product, which
    is scaled in float32.
    """
    BLOCK_M: gl.constexpr = q_smem.descales.shape[0]
    MMA: gl.constexpr = mma_layout(4, BLOCK_M)
    # Two accumulators of 64 rows leave few registers, so the slices are halved.
    SLICE: gl.constexpr = _SLICE // 2 if BLOCK_M == 64 else _SLICE
    EACH: gl.constexpr = FORMAT.scale_group // SLICE
    COUNT: gl.constexpr = kv.scales[0].shape[2] * EACH
    zeros = gl.zeros([BLOCK_N, BLOCK_M], gl.float32, MMA)
    fence_async_shared()
    acc_s = _issue_qk(kv.rope[0].index(stage), q_smem.parts[1].index(zero), zeros, False, True)
    acc_group, scale = zeros, zeros
    slices: gl.tuple = ()
    operands: gl.tuple = ()
    for nth in gl.static_range(COUNT):
        for later in gl.static_range(len(slices), min(nth + 1 + _AHEAD, COUNT)):
            words = kv.latent.index(stage).slice(later * SLICE // 4, SLICE // 4, 1)
            slices = slices + (load_keys(words, MMA),)
        operands = operands + (decode_keys(FORMAT, (slices[nth],), MMA),)
        if nth % EACH == 0:
            if nth == EACH:
                acc_group, acc_s = warpgroup_mma_wait(
                    0, deps=[acc_group, acc_s, operands[nth - 1]]
                )[:2]
            elif nth > 0:
                acc_group = warpgroup_mma_wait(0, deps=[acc_group, operands[nth - 1]])[0]
            if nth > 0:
                # LLVM would move this sum behind the later matmuls, and hold all its terms.
                total = (acc_s + scale * acc_group).to(gl.int32, bitcast=True)
                acc_s = pinned(total).to(gl.float32, bitcast=True)
            acc_group, scale = zeros, kv.scales[0].index(stage).slice(nth // EACH, 1, 1).load(MMA)
        q = q_smem.parts[0].index(zero).slice(nth * SLICE, SLICE, 1).permute((1, 0))
        acc_group = warpgroup_mma(
            operands[nth], q, acc_group, use_acc=nth % EACH > 0, is_async=True
        )
        if nth % EACH > 0:
            warpgroup_mma_wait(1, deps=[operands[nth - 1]])
    return acc_s + scale * warpgroup_mma_wait(0, deps=[acc_group, operands[COUNT - 1]])[0]


@gluon.jit
def qk_transposed(inputs: MlaInputs, kv: KvStages, step: gl.tensor, q_smem: SharedQ) -> gl.tensor:
    """Return `K Q^T` as `[key, row]`, for any format, once the first pipeline's stage is full."""
    FORMAT: gl.constexpr = inputs.cache.format
    stage, zero = pipeline.stage_of(kv.pipes[0].full, step), opaque_zero(step)
    if FORMAT.is_half:
        acc_s = qk_16bit(kv, step, q_smem, True)
    elif FORMAT.scales_in_row:
        acc_s = _qk_records(FORMAT, kv, stage, q_smem, zero)
    else:
        acc_s = _qk_codes(FORMAT, kv, stage, q_smem, zero)
    return descale_keys(acc_s, kv, stage, 0)


@gluon.jit
def load_value_codes(
    kv: KvStages, stage: gl.tensor, FIRST: gl.constexpr, COUNT: gl.constexpr
) -> tuple:
    """Load COUNT keys' values for `decode_values`: both halves' words, then any scales."""
    codes = load_values(kv.latent.index(stage).slice(FIRST, COUNT))
    if len(kv.scales):
        codes = codes + (word_scales(kv.scales[0].index(stage).slice(FIRST, COUNT), codes[0]),)
    return codes


@gluon.jit
def rope_warp(FORMAT: gl.constexpr) -> tuple:
    """Return a tuple with whether this warp's columns of V are a RoPE part, if any warp's are."""
    found: gl.tuple = ()
    if FORMAT.is_paged_record:
        LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
        found = (is_last_warp(gl.arange(0, 32 * gl.num_warps(), LAYOUT)),)
    return found


@gluon.jit
def value_half(
    FORMAT: gl.constexpr,
    kv: KvStages,
    stage: gl.tensor,
    codes: gl.tuple,
    has_rope: gl.tuple,
    HALF: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """Do `decode_values` on the `codes` of a whole stage. `has_rope` is from `rope_warp`."""
    if len(has_rope) and has_rope[0]:
        keep_branch()
        values = load_rope_values(kv.rope[0].index(stage), HALF, MMA)
    else:
        values = decode_values(FORMAT, codes, HALF, MMA)
    return values
