"""`aiter.paged_mqa_logits`, in which AITER chooses among its kernels. Foveal has one."""

from foveal.compat.aiter.ops.triton.attention.pa_mqa_logits import (
    deepgemm_fp8_paged_mqa_logits as paged_mqa_logits,
)

__all__ = ["paged_mqa_logits"]
