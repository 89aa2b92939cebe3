"""The geometry of formats whose pages hold the rows of all their keys, and then all their scales.

The data's shape, `[pages, page_size, bytes of a row and its scales]`, gives the size of a page but
not the place of a key.
"""

from typing import Any

import torch

from foveal.formats.base import MAX_ROWS, Format
from foveal.runtime import checks
from foveal.runtime.arguments import VECTOR_BYTES, live_strides


def _check_paged(name: str, x: torch.Tensor, widths: list[int], remedy: str) -> None:
    if x.ndim < 3 or x.shape[2:-1] not in ((), (1,)) or x.shape[-1] not in widths:
        raise ValueError(
            f"{name} has shape {list(x.shape)}, expected [pages, page_size, width] or [pages,"
            f" page_size, 1, width] with a width in {widths}; {remedy}"
        )
    checks.check_limit(name, x.shape[:2].numel(), MAX_ROWS, "keys")


class PageFormat(Format):
    widths: tuple[int, ...]  # the values that a key may have
    scale_bytes: int  # of a key; pages start at multiples of this
    _rope_bytes = 0  # that a row has beyond one for each value

    def stored_width(self, width: int) -> int:
        return width + self._rope_bytes + self.scale_bytes

    def stored_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        _check_paged("x", x, list(self.widths), f"view its keys as the pages of {self.name}")
        return *x.shape[:-1], self.stored_width(x.shape[-1])

    def values_shape(self, name: str, data: torch.Tensor) -> tuple[int, ...]:
        label, added = f"{name}.data", self.stored_width(0)
        checks.check_tensor(label, data, self.dtypes, remedy="pass the pages as bytes")
        remedy = f"{self.name} has {added} more bytes than values"
        _check_paged(label, data, [width + added for width in self.widths], remedy)
        return *data.shape[:-1], data.shape[-1] - added

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        """There may be gaps between pages, but not within one, and scales must be aligned."""
        self.values_shape(name, data)
        start, stride = data.data_ptr() % VECTOR_BYTES, live_strides(data)[0]
        if data.numel() and not (
            (stride | start) % self.scale_bytes == 0 and data[:1].is_contiguous()
        ):
            raise ValueError(
                f"{name}.data has strides {data.stride()} and starts at byte {start} modulo"
                f" {VECTOR_BYTES}; pass contiguous pages that start at multiples of"
                f" {self.scale_bytes} bytes"
            )
        if (stride > 0) & (stride < (size := data.shape[1] * data.shape[-1])):
            raise ValueError(
                f"{name}.data has a page stride of {stride}, but a page of {data.shape[1]} keys has"
                f" {size} bytes; pass pages that do not overlap"
            )

    def split(self, name: str, data: torch.Tensor, scale: Any, width: int) -> tuple[Any, Any]:
        page_size, row = data.shape[1], data.shape[-1] - self.scale_bytes
        pages, scales_at = data.flatten(1), page_size * row
        rows = pages[:, :scales_at].unflatten(1, (page_size, row))
        scales = pages[:, scales_at:].unflatten(1, (page_size, self.scale_bytes))
        return (rows, scales) if data.ndim == 3 else (rows.unsqueeze(2), scales.unsqueeze(2))
