"""The older path of `aiter.ops.triton.attention.pa_mqa_logits`, which the engines import."""

from foveal.compat.aiter.ops.triton.attention.pa_mqa_logits import (
    deepgemm_fp8_paged_mqa_logits,
    deepgemm_fp8_paged_mqa_logits_persistent_schedule,
)

__all__ = ["deepgemm_fp8_paged_mqa_logits", "deepgemm_fp8_paged_mqa_logits_persistent_schedule"]
