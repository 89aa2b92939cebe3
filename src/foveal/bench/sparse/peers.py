"""The peers of each step, and two kernels that only move a step's bytes."""

from collections.abc import Callable
from functools import cache, partial
from importlib import resources
from typing import Any

import torch
import triton
import triton.language as tl

from foveal.bench.mla.cases import RANK, SOFTMAX_SCALE, WIDTH
from foveal.bench.peers import Attend, Peer, each
from foveal.bench.sparse import cases
from foveal.bench.sparse.cases import ATTEND, LOGITS, MODEL_COUNT, PAGE_SIZE, SELECT, TOP_K, Case
from foveal.bench.sparse.check import Positions
from foveal.bench.sparse.inputs import Inputs

_FLASH_MLA_HEADS = 64  # it takes multiples of this
_FLASH_MLA_KEYS = 128  # and of this, as a token's selection; a decode takes half
_GATHERED_KEYS = 16  # at a time by a block


def _deep_gemm(x: Inputs) -> Attend:
    from vllm.third_party import deep_gemm

    if not x.case.decode:
        arguments = (x.q, None), (x.k, x.k_scale), x.weights, torch.zeros_like(x.ends), x.ends
        return partial(deep_gemm.fp8_fp4_mqa_logits, *arguments, x.case.keys)
    q, lengths, columns = x.q.unsqueeze(1), x.ends.unsqueeze(1), x.table.shape[1] * PAGE_SIZE
    plan = deep_gemm.get_paged_mqa_logits_metadata(lengths, PAGE_SIZE, deep_gemm.get_num_sms())
    logits = deep_gemm.fp8_fp4_paged_mqa_logits
    return partial(logits, (q, None), x.k, x.weights, lengths, x.table, plan, columns)


@cache
def _fast_topk() -> Callable[..., None]:
    torch.ops.load_library(str(resources.files("sgl_kernel") / "sm90" / "common_ops.abi3.so"))
    return torch.ops.sgl_kernel.fast_topk


def _sglang(x: Inputs) -> Attend:
    """After DeepGEMM, unless the logits are given."""
    logits = _deep_gemm(x) if x.logits is None else lambda: x.logits
    fast_topk, out = _fast_topk(), x.new_out()

    def select() -> Positions:
        fast_topk(logits(), out, x.ends, None)
        return Positions(out)

    return select


def _torch(x: Inputs) -> Attend:
    return lambda: torch.topk(x.logits, x.case.selected, sorted=False).indices


def _flash_mla(x: Inputs) -> Attend:
    from vllm.third_party.flashmla import flash_mla_interface as mla

    heads, indices, kv = x.case.heads, x.indices.unsqueeze(1), x.k.unsqueeze(-2)
    padding = -heads % _FLASH_MLA_HEADS
    q = torch.nn.functional.pad(x.q, (0, 0, 0, padding)) if padding else x.q
    if not x.case.decode:
        return lambda: mla.flash_mla_sparse_fwd(q, kv, indices, SOFTMAX_SCALE)[0][:, :heads]
    plan, _ = mla.get_mla_metadata()

    def decode() -> torch.Tensor:
        return mla.flash_mla_with_kvcache(
            q.unsqueeze(1), kv, None, None, RANK, plan,
            softmax_scale=SOFTMAX_SCALE, is_fp8_kvcache=True, indices=indices,
        )[0][:, 0, :heads]  # fmt: skip

    decode()  # the first call fills in the plan, which must not happen inside the timed graph
    return decode


def _write(x: Inputs) -> Attend:
    logits = x.weights.new_empty(x.case.pairs())

    def write() -> None:
        logits.fill_(1.5)

    return write


@triton.jit
def gather_kernel(
    words: tl.tensor,
    indices: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    KEYS: tl.constexpr,
    LATENT: tl.constexpr,
    ROPE: tl.constexpr,
) -> None:
    """A block XORs the 32-bit words of one token's keys, so that no load can be dropped."""
    token = tl.program_id(0).to(tl.int64)
    latent, rope = tl.zeros([KEYS, LATENT], tl.int32), tl.zeros([KEYS, ROPE], tl.int32)
    for start in range(0, count, KEYS):
        entries = start + tl.arange(0, KEYS)
        slots = tl.load(indices + token * count + entries, entries < count, other=-1)[:, None]
        keys = words + slots.to(tl.int64) * (LATENT + ROPE)
        latent ^= tl.load(keys + tl.arange(0, LATENT), slots >= 0, other=0)
        rope ^= tl.load(keys + LATENT + tl.arange(0, ROPE), slots >= 0, other=0)
    tl.store(sums + token, tl.xor_sum(tl.xor_sum(latent, 1) ^ tl.xor_sum(rope, 1), 0))


def _gather(x: Inputs) -> Attend:
    arguments = x.k.view(torch.int32), x.indices, torch.empty_like(x.ends), x.case.selected

    def gather() -> None:
        gather_kernel[(x.case.batch,)](*arguments, _GATHERED_KEYS, RANK // 2, (WIDTH - RANK) // 2)

    return gather


def _suits_deep_gemm(case: Case) -> bool:
    return case.heads in (32, 64) and case.head_size == 128


def _suits_sglang(case: Case) -> bool:
    return case.selected == MODEL_COUNT and (case.step == TOP_K or _suits_deep_gemm(case))


def _suits_flash_mla(case: Case) -> bool:
    step = _FLASH_MLA_KEYS // 2 if case.decode else _FLASH_MLA_KEYS
    return case.heads <= 2 * _FLASH_MLA_HEADS and case.selected % step == 0


def _peer(
    name: str,
    step: str,
    suits: Callable[[Case], bool],
    prepare: Callable[[Inputs], Attend],
    module: str,
    **source: Any,
) -> Peer:
    def nearest(case: Case) -> Case | None:
        return case if case.step == step and suits(case) else None

    return Peer(name, "its kernel", module, nearest, each(prepare), **source)


_SGLANG: dict[str, Any] = {"module": "sgl_kernel", "package": "sglang-kernel"}
_TORCH: dict[str, Any] = {"module": "torch", "package": "torch", "arch": None}
_TRITON: dict[str, Any] = {"module": "triton", "package": "triton", "arch": None}
_CEILING: dict[str, Any] = {"only_moves_bytes": True}
_FLASH_MLA_MODULE = "vllm.third_party.flashmla.flash_mla_interface"

PEERS = (
    _peer(cases.DEEP_GEMM, LOGITS, _suits_deep_gemm, _deep_gemm, "vllm.third_party.deep_gemm"),
    _peer(cases.WRITE, LOGITS, lambda case: True, _write, **_TORCH, **_CEILING),
    _peer(cases.SGLANG, TOP_K, _suits_sglang, _sglang, **_SGLANG),
    # It cannot pad a short row with -1.
    _peer(cases.TORCH, TOP_K, lambda case: min(case.ends()) >= case.selected, _torch, **_TORCH),
    _peer(cases.BOTH, SELECT, _suits_sglang, _sglang, **_SGLANG),
    _peer(cases.FLASH_MLA, ATTEND, _suits_flash_mla, _flash_mla, _FLASH_MLA_MODULE),
    _peer(cases.GATHER, ATTEND, lambda case: not case.decode, _gather, **_TRITON, **_CEILING),
)
