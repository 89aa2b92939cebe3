"""Other libraries' kernels, for whichever of them can be imported. vLLM ships them all."""

import importlib
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from foveal._runtime.target import Target
from foveal.bench.cases import RANK, SOFTMAX_SCALE, WIDTH, Case
from foveal.bench.inputs import Inputs
from foveal.cache.formats import FORMATS

Decode = Callable[[], torch.Tensor]  # returns the rows of `out` in order, in any shape

_PAGE_SIZE = 64  # FlashMLA has no other


class Peer(NamedTuple):
    """One kernel of a library."""

    name: str
    cache: str  # "bf16" or "fp8", which is also its query's type
    module: str  # whose import fails without the kernel
    prepare: Callable[[Inputs], Decode]  # plans, which is not timed

    def nearest(self, case: Case) -> Case | None:
        """The case that it runs in place of one of ours, if both are in 16 bits or neither is."""
        if FORMATS[case.cache].is_half != FORMATS[self.cache].is_half:
            return None
        return case._replace(
            page_size=_PAGE_SIZE,
            query=self.cache,
            cache=self.cache,
            batch_invariant=False,
            lse=False,
        )


def _flashmla_fp8(inputs: Inputs) -> Decode:
    case, q, q_scale, kv, kv_scale, indices = inputs
    ops = torch.ops._flashmla_extension_C
    plan = ops.get_mla_decoding_metadata_dense_fp8(indices.kv_lens, case.tokens * case.heads, 1)
    q, kv = q.unflatten(0, (case.batch, case.tokens)), kv.unsqueeze(2)
    arguments = q, kv, RANK, indices.kv_lens, indices.table, SOFTMAX_SCALE, True
    return lambda: ops.fwd_kvcache_mla_fp8(*arguments, *plan, q_scale, kv_scale)[0]


def _flashmla_bf16(inputs: Inputs) -> Decode:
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


def _fa3(inputs: Inputs) -> Decode:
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


PEERS = (
    Peer("FlashMLA", "fp8", "vllm._flashmla_extension_C", _flashmla_fp8),
    Peer("FlashMLA", "bf16", "vllm.third_party.flashmla.flash_mla_interface", _flashmla_bf16),
    Peer("FA3", "bf16", "vllm.vllm_flash_attn._vllm_fa3_C", _fa3),
)


def find_peers(target: Target, cases: Sequence[Case]) -> tuple[dict[Peer, str], list[str]]:
    """The peers of these cases that can run here, with their versions, and a line on each other."""
    found, notes = {}, []
    for peer in PEERS:
        if not any(map(peer.nearest, cases)):
            continue
        kernel = f"its {peer.cache.replace('fp8', 'FP8')} kernel"
        if target.arch != "sm_90":
            notes.append(f"{peer.name} is not timed: {kernel} needs an sm_90 GPU.")
            continue
        try:
            importlib.import_module(peer.module)
            found[peer] = f"vllm {importlib.metadata.version('vllm')}"
        except Exception as error:  # a library built for another torch fails in many ways
            notes.append(f"{peer.name} is not timed ({error}). `pip install vllm` brings {kernel}.")
    return found, notes
