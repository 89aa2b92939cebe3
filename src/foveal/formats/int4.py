"""The format "int4": a head is rotated, and stored as 16 even levels with one float16 scale.

The rotation is a Walsh-Hadamard transform, which spreads an outlier channel over the whole head. It
keeps dot products, so attention rotates Q and its output, and reads the cache as it is. A nibble n
stands for the level `2 n - 15`. Each little-endian 16-bit word has one nibble from each quarter of
the head, so a kernel that masks out one nibble of every word gets neighbouring columns.
"""

from typing import Any

import torch

from foveal.formats.base import Format, Traits
from foveal.formats.half import encode_float
from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor

INT4_SIZES = (64, 128, 256)  # the head dims
# The distance between levels, in root mean squares of the head. It suits normal values best.
STEP = 0.335
# The encoder sums over a head in integers of this many bits, so that their order does not matter
# and the kernels can write the same bytes.
SUM_BITS = 11
MAX_INPUT = 65504.0
# A level has four bits. With a scale of seven, and at most MAX_SCALE, their product is exact in
# float16, which the matmuls take.
SCALE_BITS, MAX_SCALE = 7, 4096.0


def _signs(like: torch.Tensor) -> torch.Tensor:
    """The factors that make the transform orthonormal, with the Rudin-Shapiro sequence's signs.

    Without those, a head of equal values would become one spike, which the levels would clip.
    """
    size = like.shape[-1]
    signs = [(-1) ** (nth & nth >> 1).bit_count() * size**-0.5 for nth in range(size)]
    return torch.tensor(signs, dtype=torch.float32, device=like.device).to(like.dtype)


def _butterflies(x: torch.Tensor) -> torch.Tensor:
    for bit in range(x.shape[-1].bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << bit)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


def calibrated(x: torch.Tensor, calibration: torch.Tensor | None) -> torch.Tensor:
    """Centre and balance `[..., KV heads, head dim]`, as is done before it is encoded."""
    return x if calibration is None else (x - calibration[0]) / calibration[1]


def restored(x: torch.Tensor, calibration: torch.Tensor | None) -> torch.Tensor:
    """Undo `calibrated`."""
    return x if calibration is None else x * calibration[1] + calibration[0]


def check_calibration(name: str, x: Any, values: tuple[int, ...], device: torch.device) -> None:
    """Check the calibration of the argument `name`, whose values have this shape."""
    if x is None:
        return
    label = f"{name}.calibration"
    checks.check_tensor(label, x, [torch.float32], device)
    if len(values) < 2:
        raise ValueError(
            f"{label} is given, but {name} has the values {list(values)}; pass [..., kv_heads,"
            " head_dim]"
        )
    remedy = "pass the means and then the factors, for each channel of each KV head"
    checks.check_shape(label, x, [2, *values[-2:]], remedy=remedy)
    checks.check_unit_stride(label, x)


def check_calibration_values(name: str, x: torch.Tensor | None) -> None:
    """Read a calibration on the host. A factor of 0 would turn every key into zeros."""
    if x is not None and not (x.isfinite().all() and (x[1] > 0).all()):
        raise ValueError(
            f"{name} is not float32 finite means and positive factors; pass those of"
            " `foveal calibrate`, or no calibration"
        )


class Int4(Format):
    scale_dtypes = (torch.float16,)
    is_heads_only = True

    def stored_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        if not x.ndim or x.shape[-1] not in INT4_SIZES:
            raise ValueError(
                f"x has shape {list(x.shape)}, but {self.name} stores heads of 64, 128 or 256"
                " values; pad the last axis to one of those, or use fp8"
            )
        return *x.shape[:-1], x.shape[-1] // 2

    def values_shape(self, name: str, data: torch.Tensor) -> tuple[int, ...]:
        if not data.ndim or 2 * data.shape[-1] not in INT4_SIZES:
            raise ValueError(
                f"{name}.data has shape {list(data.shape)}, but {self.name} stores heads of 64, 128"
                " or 256 values; pass 32, 64 or 128 bytes along the last axis"
            )
        return *data.shape[:-1], 2 * data.shape[-1]

    def allocate(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """In a page, the scales of a KV head are neighbours: Hopper's decodes read them so."""
        data, dtype = new_tensor(x, self.stored_shape(x), torch.uint8), self.scale_dtypes[0]
        if x.ndim != 4:
            return data, new_tensor(x, x.shape[:-1], dtype)
        pages, page_size, kv_heads, _ = x.shape
        return data, new_tensor(x, (pages, kv_heads, page_size), dtype).transpose(1, 2)

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        super().check(name, data, scale, has_heads)
        self.values_shape(name, data)
        remedy = "pass one scale for each token and head"
        checks.check_shape(f"{name}.scale", scale, data.shape[:-1], remedy=remedy)

    def split(self, name: str, data: torch.Tensor, scale: Any, width: int) -> tuple[Any, Any]:
        return data, scale.unsqueeze(-1)

    def encode(
        self, x: torch.Tensor, scale: Any, rule: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        has_nan, size = x.isnan().any(-1, keepdim=True), x.shape[-1]
        x = _butterflies(x.clamp(-MAX_INPUT, MAX_INPUT).masked_fill(has_nan, 0) * _signs(x))
        largest = x.abs().amax(-1, keepdim=True).view(torch.int32)
        unit = (((largest >> 23) - SUM_BITS + 1).clamp_min(1) << 23).view(torch.float32)
        x = x / unit
        whole = x.round().int()
        energy = whole.square().sum(-1, keepdim=True).float()
        # The root goes through float64, because PyTorch's float32 one may be off by a bit.
        step = (energy.double().sqrt().float() * (STEP * size**-0.5)).clamp_min(1)
        codes = (x * step.reciprocal() + 8).clamp(0, 15).int()
        # With this scale the error is orthogonal to the head, so that no score shrinks.
        overlap = (whole * (2 * codes - 15)).sum(-1, keepdim=True).clamp_min(1).float()
        scales = energy / overlap * unit
        cut = 24 - SCALE_BITS
        bits = (scales.clamp_max(MAX_SCALE).view(torch.int32) + (1 << cut - 1)) >> cut << cut
        scales = bits.view(torch.float32).masked_fill(has_nan, torch.nan)
        a, b, c, d = codes.to(torch.uint8).chunk(4, -1)
        packed = torch.stack([a | b << 4, c | d << 4], -1).flatten(-2)
        return packed, encode_float(scales, torch.float16)

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        low, high = codes[..., 0::2], codes[..., 1::2]
        levels = 2 * torch.cat([low & 15, low >> 4, high & 15, high >> 4], -1).double() - 15
        return _butterflies(levels * scale.double()) * _signs(levels) + 0.0  # without -0


INT4 = Int4(
    "int4",
    (torch.uint8,),
    Traits("int4", bits=4, matmul=torch.float16, scales="apart", scale_type="float16"),
)
