"""What the GQA and MLA back ends share: refusals, FP8 operands, warm-up and the memory profile."""

import itertools
import os
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import torch
from vllm.config import VllmConfig
from vllm.distributed import is_global_first_rank
from vllm.logger import init_logger
from vllm.platforms import current_platform

import foveal
from foveal.runtime.probe import requests_of
from foveal.runtime.target import target_of

Step = Callable[..., object]
CACHE_DTYPES = ["auto", "float16", "bfloat16", "fp8", "fp8_e4m3"]

_FP8 = "fp8_fnuz" if current_platform.is_fp8_fnuz() else "fp8"
_MOST_WORKERS = 16
_logger = init_logger(f"vllm.{__name__}")
_warm: set[Hashable] = set()
_scratch_bytes: dict[Hashable, int] = {}


class Refusals:
    """Mixed into a back end. vLLM lists the reasons for a refusal, and this adds the remedy."""

    supported_kv_cache_dtypes: ClassVar = CACHE_DTYPES

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return capability is None or capability.major >= 8

    @classmethod
    def validate_configuration(cls, **config: Any) -> list[str]:
        reasons = super().validate_configuration(**config)  # type: ignore[misc]
        is_mla = config["use_mla"]
        if config["use_sparse"]:
            return [*reasons, "use --attention-backend FLASHMLA_SPARSE"]
        if is_mla != cls.is_mla():  # type: ignore[attr-defined]
            return [*reasons, f"use FOVEAL_{'MLA' if is_mla else 'GQA'} for this layer"]
        other = "TRITON_MLA" if is_mla else "TRITON_ATTN"
        return reasons and [*reasons, f"use --attention-backend {other}"]


def report_draft_backend(config: VllmConfig) -> None:
    """vLLM chooses a draft model's back end afresh, whatever `--attention-backend` says."""
    drafts = config.speculative_config
    has_model = drafts and drafts.draft_model_config not in (None, drafts.target_model_config)
    if has_model and drafts.attention_backend is None:
        _logger.warning_once(
            'The draft model does not use Foveal unless "attention_backend": "FOVEAL" is in'
            " --speculative-config."
        )


def scaled(x: torch.Tensor, scale: torch.Tensor | None) -> torch.Tensor | foveal.Quantized:
    """An operand that may be FP8, which vLLM stores as uint8."""
    return foveal.Quantized(x, scale, _FP8) if x.itemsize == 1 else x


def meta(*shape: int, dtype: torch.dtype = torch.int32) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def resized(x: torch.Tensor, rows: int) -> torch.Tensor:
    """A meta tensor that is laid out like `x`, with this many rows."""
    return torch.empty_strided((rows, *x.shape[1:]), x.stride(), dtype=x.dtype, device="meta")


def warm_up(
    step: Step, limits: dict[str, int], kind: Hashable, device: torch.device, config: VllmConfig
) -> None:
    """Compile all that `step` can need, unless a layer of the same `kind` has done so."""
    if (key := (kind, *limits.values())) in _warm:
        return
    cores = len(os.sched_getaffinity(0)) // config.parallel_config.local_world_size
    workers = max(1, min(cores, _MOST_WORKERS))
    foveal.warm_up(step, limits, device=device, workers=workers, progress=is_global_first_rank())
    _warm.add(key)


def claim_scratch(step: Step, limits: dict[str, int], kind: Hashable, device: torch.device) -> None:
    """Hold the most scratch of `step`'s calls for a moment, so that the memory profile counts it.

    vLLM profiles without a cache, and so without attention.
    """
    if (key := (kind, *limits.values())) not in _scratch_bytes:
        corners = itertools.product(*({1, limit} for limit in limits.values()))
        sizes = [dict(zip(limits, corner, strict=True)) for corner in corners]
        requests = requests_of(lambda: [step(**x) for x in sizes])[1]
        _scratch_bytes[key] = max(x.scratch_bytes(target_of(device)) for x in requests)
    torch.empty(_scratch_bytes[key], dtype=torch.uint8, device=device)
