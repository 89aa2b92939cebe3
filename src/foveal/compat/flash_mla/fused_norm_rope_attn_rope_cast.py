"""FlashMLA's kernels that fuse a norm, RoPE and an FP8 cast into attention, which Foveal lacks.

SGLang imports this module before it makes any call of FlashMLA.
"""

from typing import Any, NoReturn

__all__ = ["decode", "permute_q_b_proj", "permute_wv_proj", "prefill"]


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise NotImplementedError(
        "Foveal does not fuse a norm, RoPE or a cast into attention; apply them apart, around"
        " flash_mla_with_kvcache or flash_mla_sparse_fwd"
    )


decode = permute_q_b_proj = permute_wv_proj = prefill = _refuse
