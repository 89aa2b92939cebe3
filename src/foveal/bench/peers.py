"""Other libraries' kernels, for whichever of them can be imported."""

import importlib
import importlib.metadata
from collections.abc import Callable
from typing import NamedTuple

import torch

from foveal._runtime.target import Target
from foveal.bench.cases import SOFTMAX_SCALE, Case, Inputs
from foveal.cache.indices import Indices
from foveal.mla.operands import HEADS, RANK


class Peer(NamedTuple):
    name: str
    version: str
    nearest: Callable[[Case], Case]  # the case that it runs in place of one of ours
    prepare: Callable[[Inputs], Callable[[], torch.Tensor]]  # plans, which is not timed


def _flashmla(inputs: Inputs) -> Callable[[], torch.Tensor]:
    ops, indices = torch.ops._flashmla_extension_C, Indices(*inputs.indices)
    plan = ops.get_mla_decoding_metadata_dense_fp8(indices.kv_lens, HEADS.value, 1)
    tensors = (
        inputs.q.unsqueeze(1),
        inputs.kv.unsqueeze(2),
        RANK.value,
        indices.kv_lens,
        indices.table,
    )
    arguments = *tensors, SOFTMAX_SCALE, True, *plan, inputs.q_scale, inputs.kv_scale
    return lambda: ops.fwd_kvcache_mla_fp8(*arguments)[0].squeeze(1)


def find_peers(target: Target) -> tuple[list[Peer], list[str]]:
    """The peers that can run here, and a line on each that cannot."""
    if target.arch != "sm_90":
        return [], ["FlashMLA is not timed: its FP8 kernel needs an sm_90 GPU."]
    try:
        importlib.import_module("vllm._flashmla_extension_C")
        version = f"vllm {importlib.metadata.version('vllm')}"
    except (ImportError, OSError) as error:
        return [], [f"FlashMLA is not timed ({error}). `pip install vllm` brings its FP8 kernel."]
    return [
        Peer("FlashMLA", version, lambda case: case._replace(page_size=64, query="fp8"), _flashmla)
    ], []
