"""The older path of `aiter.ops.triton.attention.fp8_mqa_logits`, which vLLM imports."""

from foveal.compat.aiter.ops.triton.attention.fp8_mqa_logits import fp8_mqa_logits

__all__ = ["fp8_mqa_logits"]
