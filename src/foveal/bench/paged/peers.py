"""The peers of paged attention, each called as an engine calls it, on the very same tensors."""

import importlib
import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from triton import cdiv, next_power_of_2

from foveal.bench.paged.cases import Case
from foveal.bench.paged.inputs import Inputs
from foveal.bench.peers import FA3_MODULE, Attend, Peer, each, peer_window

_VLLM_MODULE = "vllm.v1.attention.ops.triton_unified_attention"
_VLLM_SEGMENTS, _VLLM_SPLIT_PROGRAMS = 16, 128  # it splits keys up to so many requests x KV heads
_FLASHINFER_WORKSPACE = 512 << 20


def _nearest(case: Case) -> Case:
    return case._replace(batch_invariant=False)


def _nearest_in_16_bits(case: Case) -> Case | None:
    return None if case.cache == "fp8" else _nearest(case)


def _longest(case: Case) -> int:
    return max(request.keys for request in case.requests())


def _fa3(x: Inputs) -> Attend:
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    case, longest, window = x.case, _longest(x.case), peer_window(x.case.window)
    plan = fa.get_scheduler_metadata(
        case.batch, case.most_tokens, longest, case.heads, case.kv_heads, case.head_size, x.kv_lens,
        qkv_dtype=x.q.dtype, cu_seqlens_q=x.q_indptr, page_size=case.page_size, causal=True,
        window_size=window,
    )  # fmt: skip
    return partial(
        fa.flash_attn_varlen_func, x.q, x.k, x.v, case.most_tokens, x.q_indptr, longest,
        seqused_k=x.kv_lens, causal=True, window_size=window, block_table=x.table,
        scheduler_metadata=plan, fa_version=3,
    )  # fmt: skip


def _vllm_triton(copies: Sequence[Inputs]) -> list[Attend]:
    vllm = importlib.import_module(_VLLM_MODULE)
    case, device = copies[0].case, copies[0].q.device
    mode = {"kv_quant_mode": vllm.KVQuantMode.FP8_PER_TENSOR} if case.cache == "fp8" else {}
    longest, most = _longest(case), _VLLM_SPLIT_PROGRAMS // case.kv_heads
    scratch = [
        torch.empty(most, case.heads, _VLLM_SEGMENTS, *last, device=device)
        for last in ([next_power_of_2(case.head_size)], [], [])
    ]

    def attend(x: Inputs, out: torch.Tensor) -> torch.Tensor:
        vllm.unified_attention(
            x.q, x.k, x.v, out, x.q_indptr, case.most_tokens, x.kv_lens, longest,
            case.head_size**-0.5, True, peer_window(case.window), x.table, 0.0, None,
            x.k_scale, x.v_scale, most, _VLLM_SEGMENTS, *scratch, **mode,
        )  # fmt: skip
        return out

    return [partial(attend, x, x.new_out()) for x in copies]


def _page_list(x: Inputs) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Each request's offset in it, the list, and the keys in each request's last page."""
    size = x.case.page_size
    counts = [cdiv(request.keys, size) for request in x.case.requests()]
    pages = torch.cat([row[:count] for row, count in zip(x.table, counts, strict=True)])
    return pages.new_tensor([0, *itertools.accumulate(counts)]), pages, (x.kv_lens - 1) % size + 1


def _flashinfer(copies: Sequence[Inputs]) -> list[Attend]:
    """Its fa2 kernels. A plan holds megabytes of pinned memory, so the copies share one."""
    flashinfer, first = importlib.import_module("flashinfer"), copies[0]
    case, workspace = first.case, first.q.new_zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8)
    sizes = case.heads, case.kv_heads, case.head_size, case.page_size
    keywords: dict[str, Any] = {"q_data_type": first.q.dtype, "kv_data_type": first.k.dtype}
    if case.window:
        keywords["window_left"] = case.window - 1
    if case.most_tokens == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, use_tensor_cores=True)
        wrapper.plan(*_page_list(first), *sizes, **keywords)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        wrapper.plan(first.q_indptr, *_page_list(first), *sizes, causal=True, **keywords)
    return [partial(wrapper.run, x.q, (x.k, x.v)) for x in copies]


PEERS = (
    Peer("FA3", "its kernel", FA3_MODULE, _nearest_in_16_bits, each(_fa3)),
    Peer(
        "vLLM Triton", "its kernel", _VLLM_MODULE, _nearest, _vllm_triton, arch=None,
        is_triton=True,
    ),
    Peer(
        "FlashInfer", "its kernel", "flashinfer", _nearest_in_16_bits, _flashinfer, arch=None,
        package="flashinfer-python", flag="--flashinfer",
    ),
)  # fmt: skip
