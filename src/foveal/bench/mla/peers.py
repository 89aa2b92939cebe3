"""The peers of MLA decode. vLLM ships them all."""

from collections.abc import Callable
from functools import partial

import torch

from foveal.bench.mla.cases import RANK, SOFTMAX_SCALE, WIDTH, Case
from foveal.bench.mla.inputs import Inputs
from foveal.bench.peers import FA3_MODULE, Attend, Peer, each
from foveal.formats import FORMATS

_PAGE_SIZE = 64  # FlashMLA has no other


def _nearest(cache: str, case: Case) -> Case | None:
    """For a peer whose cache and query are of this type, if both are in 16 bits or neither is."""
    if FORMATS[case.cache].is_half != FORMATS[cache].is_half:
        return None
    return case._replace(
        page_size=_PAGE_SIZE, query=cache, cache=cache, batch_invariant=False, lse=False
    )


def _flashmla_fp8(inputs: Inputs) -> Attend:
    case, q, q_scale, kv, kv_scale, indices = inputs
    ops = torch.ops._flashmla_extension_C
    plan = ops.get_mla_decoding_metadata_dense_fp8(indices.kv_lens, case.tokens * case.heads, 1)
    q, kv = q.unflatten(0, (case.batch, case.tokens)), kv.unsqueeze(2)
    arguments = q, kv, RANK, indices.kv_lens, indices.table, SOFTMAX_SCALE, True
    return lambda: ops.fwd_kvcache_mla_fp8(*arguments, *plan, q_scale, kv_scale)[0]


def _flashmla_bf16(inputs: Inputs) -> Attend:
    from vllm.third_party.flashmla import flash_mla_interface as mla

    case, q, _, kv, _, indices = inputs
    plan, _ = mla.get_mla_metadata()
    q, kv = q.unflatten(0, (case.batch, case.tokens)), kv.unsqueeze(2)

    def decode() -> torch.Tensor:
        return mla.flash_mla_with_kvcache(
            q, kv, indices.table, indices.kv_lens, RANK, plan,
            softmax_scale=SOFTMAX_SCALE, causal=True,
        )[0]  # fmt: skip

    decode()  # the first call fills in the plan, which must not happen inside the timed graph
    return decode


def _fa3(inputs: Inputs) -> Attend:
    """It takes the RoPE parts as q and k, and the latent parts as q_v and v."""
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    case, q, _, kv, _, indices = inputs
    q_latent, q_rope = q[..., :RANK], q[..., RANK:]
    latent, rope = kv.unsqueeze(2)[..., :RANK], kv.unsqueeze(2)[..., RANK:]
    longest = max(case.request_lengths())
    q_indptr = torch.arange(0, len(q) + 1, case.tokens, dtype=torch.int32, device=q.device)
    plan = fa.get_scheduler_metadata(
        case.batch, case.tokens, longest, case.heads, 1, WIDTH - RANK, indices.kv_lens,
        headdim_v=RANK, cu_seqlens_q=q_indptr, page_size=case.page_size, causal=True,
    )  # fmt: skip
    return lambda: fa.flash_attn_varlen_func(
        q_rope, rope, latent, case.tokens, q_indptr, longest,
        seqused_k=indices.kv_lens, q_v=q_latent, softmax_scale=SOFTMAX_SCALE, causal=True,
        block_table=indices.table, scheduler_metadata=plan, fa_version=3,
    )  # fmt: skip


def _peer(name: str, cache: str, module: str, prepare: Callable[[Inputs], Attend]) -> Peer:
    kernel = f"its {cache.replace('fp8', 'FP8')} kernel"
    return Peer(name, kernel, module, partial(_nearest, cache), each(prepare))


PEERS = (
    _peer("FlashMLA", "fp8", "vllm._flashmla_extension_C", _flashmla_fp8),
    _peer("FlashMLA", "bf16", "vllm.third_party.flashmla.flash_mla_interface", _flashmla_bf16),
    _peer("FA3", "bf16", FA3_MODULE, _fa3),
)
