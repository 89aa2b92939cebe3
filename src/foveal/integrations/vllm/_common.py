"""What the GQA and MLA back ends share: refusals, shared prefixes, FP8 operands and warm-up."""

from collections.abc import Hashable
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import get_world_group
from vllm.logger import init_logger
from vllm.platforms import current_platform

import foveal
from foveal.integrations._engines import Step, warm_up_once, with_prefixes
from foveal.integrations.vllm import name_for

CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

_OTHERS = {
    "FOVEAL_GQA": "TRITON_ATTN",
    "FOVEAL_MLA": "TRITON_MLA",
    "FOVEAL_MLA_SPARSE": "FLASHMLA_SPARSE",
}
_FP8 = "fp8_fnuz" if current_platform.is_fp8_fnuz() else "fp8"
_logger = init_logger(f"vllm.{__name__}")


class Refusals:
    """Mixed into a back end. vLLM lists the reasons for a refusal, and this adds the remedy."""

    supported_kv_cache_dtypes: ClassVar = CACHE_DTYPES

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def validate_configuration(cls, **config: Any) -> list[str]:
        reasons = super().validate_configuration(**config)  # type: ignore[misc]
        right = name_for(config["use_mla"], config["use_sparse"])
        if right != cls.get_name():  # type: ignore[attr-defined]
            return [*reasons, f"use {right} for this layer"]
        return reasons and [*reasons, f"use --attention-backend {_OTHERS[right]}"]


class StepBatch:
    """A step's batch. The first layer that asks finds its shared prefixes, for the others too.

    That is not done while vLLM builds the metadata, so that a graph holds the search.
    """

    def __init__(self, lens: torch.Tensor, table: torch.Tensor, starts: torch.Tensor) -> None:
        self.plain = foveal.Batch.paged(lens, table, q_indptr=starts)
        self._shared: foveal.Batch | None = None

    def shared(self, page_size: int, config: VllmConfig) -> foveal.Batch:
        if self._shared is None:
            caches_prefixes = config.cache_config.enable_prefix_caching
            self._shared = with_prefixes(self.plain, page_size, caches_prefixes)
        return self._shared

    def forget_prefixes(self) -> None:
        self._shared = None


def report_draft_backend(config: VllmConfig) -> None:
    """For these methods vLLM chooses the draft's back end afresh, whatever the flag says."""
    drafts = config.speculative_config
    if drafts and drafts.method in ("dflash", "dspark") and drafts.attention_backend is None:
        _logger.warning_once(
            'The draft model does not use Foveal unless "attention_backend": "FOVEAL" is in'
            " --speculative-config."
        )


def scaled(x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | foveal.Quantized:
    """An operand that may be FP8, which vLLM stores as uint8."""
    return foveal.Quantized(x, scale, _FP8) if x.itemsize == 1 else x


def warm_up(
    step: Step, limits: dict[str, int], kind: Hashable, device: torch.device, config: VllmConfig
) -> None:
    parallel = config.parallel_config
    ranks = parallel.local_world_size * max(1, parallel.data_parallel_size_local)
    warm_up_once(step, limits, kind, device, ranks, get_world_group().rank)
