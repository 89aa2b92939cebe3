"""The format "fp8_indexer": pages of the keys of DeepSeek's indexer.

A page has the e4m3fn codes of all its keys, and then a float32 scale for each key. So the data's
shape, `[pages, page_size, head dim + 4]`, gives the size of a page but not the place of a key.
"""

from typing import Any

import torch

from foveal.formats.base import MAX_ROWS, Format, Traits, finite_size, from_bytes
from foveal.formats.fp8 import encode_fp8, group_scales
from foveal.runtime import checks
from foveal.runtime.arguments import VECTOR_BYTES, live_strides

INDEXER_SIZES = (32, 64, 128)  # the head dims
SCALE_BYTES = 4
_CODES = torch.float8_e4m3fn


def page_parts(data: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Byte views of the codes, `[pages, page_size, head dim]`, and of the scales, `[..., 4]`."""
    page_size, head_dim = data.shape[1], data.shape[-1] - SCALE_BYTES
    pages, scales_at = data.flatten(1), page_size * head_dim
    codes = pages[:, :scales_at].unflatten(1, (page_size, head_dim))
    return codes, pages[:, scales_at:].unflatten(1, (page_size, SCALE_BYTES))


def _check_paged(name: str, x: torch.Tensor, widths: list[int], remedy: str) -> None:
    if x.ndim < 3 or x.shape[2:-1] not in ((), (1,)) or x.shape[-1] not in widths:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected [pages, page_size, width] or [pages,"
            f" page_size, 1, width] with a width in {widths}; {remedy}"
        )
    checks.check_limit(name, x.shape[:2].numel(), MAX_ROWS, "keys")


class Indexer(Format):
    scale_rules = ("ceil", "exact")
    for_attention = False

    def stored_width(self, width: int) -> int:
        return width + SCALE_BYTES

    def stored_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        _check_paged("x", x, list(INDEXER_SIZES), f"view its keys as the pages of {self.name}")
        return *x.shape[:-1], x.shape[-1] + SCALE_BYTES

    def values_shape(self, name: str, data: torch.Tensor) -> tuple[int, ...]:
        label, widths = f"{name}.data", [size + SCALE_BYTES for size in INDEXER_SIZES]
        checks.check_tensor(label, data, self.dtypes, remedy="pass the pages as bytes")
        _check_paged(label, data, widths, f"{self.name} has {SCALE_BYTES} more bytes than values")
        return *data.shape[:-1], data.shape[-1] - SCALE_BYTES

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        """There may be gaps between pages, but not within one, and scales must be aligned."""
        self.values_shape(name, data)
        start = data.data_ptr() % VECTOR_BYTES
        is_aligned = (live_strides(data)[0] | start) % SCALE_BYTES == 0
        if data.numel() and not (is_aligned and data[:1].is_contiguous()):
            raise ValueError(
                f"{name}.data has strides {data.stride()} and starts at byte {start} modulo"
                f" {VECTOR_BYTES}; pass contiguous pages that start at multiples of {SCALE_BYTES}"
                " bytes"
            )

    def split(self, name: str, data: torch.Tensor, scale: Any, width: int) -> tuple[Any, Any]:
        codes, scales = page_parts(data)
        return (codes, scales) if data.ndim == 3 else (codes.unsqueeze(2), scales.unsqueeze(2))

    def encode(
        self, x: torch.Tensor, scale: Any, rule: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        scales = group_scales(finite_size(x).amax(-1).clamp_min(self.traits.least_amax), rule)
        scale_bytes = scales.flatten().view(torch.uint8).view(*scales.shape, SCALE_BYTES)
        return encode_fp8(x / scales.unsqueeze(-1), _CODES), scale_bytes

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        return codes.view(_CODES).float().double() * from_bytes(scale, torch.float32).double()


INDEXER = Indexer(
    "fp8_indexer",
    (torch.uint8,),
    Traits("e4m3fn", bits=8, matmul=torch.float16, scales="page", least_amax=1e-4),
)
