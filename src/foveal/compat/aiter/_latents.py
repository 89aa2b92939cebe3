"""What AITER's MLA calls share: their queries, their caches and the widths of both."""

import torch

from foveal.compat._arguments import check_axes
from foveal.formats import FP8_DTYPES, HALF_DTYPES, Quantized
from foveal.runtime.checks import check_tensor

NAMES = {
    "q.data": "q",
    "q.scale": "q_scale",
    "kv": "kv_buffer",
    "kv.data": "kv_buffer",
    "kv.scale": "kv_scale",
}
RECORD_BYTES = 656
_WIDTHS = (512, 64), (512, 0), (256, 64), (256, 0)


def scaled(
    name: str, x: torch.Tensor, scale_name: str, scale: torch.Tensor | None
) -> torch.Tensor | Quantized:
    """A query or a cache. As in AITER, its scale applies to FP8 only."""
    dtype = getattr(x, "dtype", None)
    if dtype in HALF_DTYPES:
        return x
    if dtype not in FP8_DTYPES:
        check_tensor(name, x, (*HALF_DTYPES, *FP8_DTYPES) if dtype != torch.uint8 else FP8_DTYPES)
    if scale is None:
        raise TypeError(
            f"{scale_name} is None, but {name} has dtype {dtype}; pass its float32 scale"
        )
    return Quantized(x, scale)


def check_widths(q: torch.Tensor, kv_lora_rank: int, qk_rope_head_dim: int) -> None:
    """`mla_decode` takes the two from the width of `q`, so they must agree with it."""
    check_axes("q", q, ("tokens", "heads", "width"))
    widths = kv_lora_rank, qk_rope_head_dim
    if widths not in _WIDTHS or sum(widths) != q.shape[2]:
        raise ValueError(
            f"(kv_lora_rank, qk_rope_head_dim) is {widths}, and q has shape {list(q.shape)}; pass"
            f" the one of {_WIDTHS} that adds up to the width of q"
        )
