"""The peers of flash attention. They take whole keys, which are joined before the timing."""

from functools import partial

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from foveal.bench.peers import FA3_MODULE, Attend, Peer, each, peer_window
from foveal.bench.prefill.cases import CUDNN, FA3, FLASH, Case
from foveal.bench.prefill.inputs import Inputs, backward_of


def _joined(x: Inputs) -> Inputs:
    if x.k_rope is None:
        return x
    rope = x.k_rope.unsqueeze(-2).expand(*x.k.shape[:-1], -1)
    return x._replace(k=torch.cat([x.k, rope], -1), k_rope=None)


def _fa3(inputs: Inputs) -> Attend:
    from vllm.vllm_flash_attn import flash_attn_interface as fa

    x, case = _joined(inputs), inputs.case
    longest = max(case.prompts())
    options = {"causal": case.causal, "window_size": peer_window(case.window), "num_splits": 1}
    plan = fa.get_scheduler_metadata(
        case.batch, longest, longest, case.heads, case.kv_heads, case.head_size, x.indptr.diff(),
        qkv_dtype=x.q.dtype, headdim_v=case.value_size, cu_seqlens_q=x.indptr, **options,
    )  # fmt: skip
    descales = {
        f"{name}_descale": scale.repeat(case.batch, case.kv_heads)
        for name, scale in x.scales.items()
        if scale is not None
    }
    q, k, v = (part.flatten(0, -3) for part in (x.q, x.k, x.v))
    return partial(
        fa.flash_attn_varlen_func, q, k, v, longest, x.indptr, longest, x.indptr,
        scheduler_metadata=plan, fa_version=3, **options, **descales,
    )  # fmt: skip


def _sdpa(backend: SDPBackend, inputs: Inputs) -> Attend:
    def forward(x: Inputs) -> torch.Tensor:
        q, k, v = (part.transpose(1, 2) for part in (x.q, x.k, x.v))
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=x.case.causal, enable_gqa=x.case.heads != x.case.kv_heads
            ).transpose(1, 2)

    x = _joined(inputs)
    return backward_of(forward, x) if x.case.backward else partial(forward, x)


def _sdpa_peer(name: str, backend: SDPBackend, has_one_size: bool) -> Peer:
    def nearest(case: Case) -> Case | None:
        is_plain = not (case.is_ragged or case.window or case.dtype == "fp8")
        fits = case.head_size == case.value_size or not has_one_size
        return case if is_plain and fits else None

    prepare = each(partial(_sdpa, backend))
    return Peer(name, "its kernel", "torch", nearest, prepare, arch=None, package="torch")


PEERS = (
    # vLLM builds it without a backward.
    Peer(FA3, "its kernel", FA3_MODULE, lambda case: None if case.backward else case, each(_fa3)),
    _sdpa_peer(CUDNN, SDPBackend.CUDNN_ATTENTION, has_one_size=False),
    _sdpa_peer(FLASH, SDPBackend.FLASH_ATTENTION, has_one_size=True),
)
