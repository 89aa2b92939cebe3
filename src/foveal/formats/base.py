"""The base class of cache formats, their traits, and the reference arithmetic of scales."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton.language as tl

from foveal.runtime import checks
from foveal.runtime.allocation import new_tensor
from foveal.runtime.backends import UnsupportedError

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32)  # of values before quantisation and after it
RANKS = (256, 512)  # the widths of an MLA key's latent part, which is also its value
ROPE = 64  # the width of an MLA key's RoPE part, if it has one
MAX_ROWS = 2**31 - 1  # Kernels count a call's rows (tokens times heads) in 32 bits.
LEAST_SCALE = 2.0**-126  # A group of zeros must not be divided by zero.


@dataclass(frozen=True)
class Traits:
    """All that a kernel may know about a format. Formats with equal traits store equal bytes.

    A kernel takes the traits as one constexpr, whose repr is part of Triton's cache key. So every
    field has a repr that is the same in all processes.
    """

    code: str  # how one value is stored: "float", "e4m3fn", "e4m3fnuz", "e2m1" or "int4"
    bits: int  # of one code
    matmul: torch.dtype  # the 16-bit type in which P and V are multiplied
    # Where the scales are kept:
    #   "tensor"  `Quantized.scale` has one for the whole tensor, or one for each KV head.
    #   "apart"   `Quantized.scale` has a row of scales for each row of codes.
    #   "row"     They follow the codes within each row.
    #   "page"    They follow the last row of each page.
    scales: Literal["none", "tensor", "apart", "row", "page"] = "none"
    scale_type: str = "float32"  # or "float16", or "e8m0"
    scale_group: int = 0  # the values of a row that share a scale, or 0 for all of them
    least_amax: float = 0.0  # a scale is chosen for at least this magnitude
    rope: Literal["codes", "bfloat16"] = "codes"  # "codes" stores RoPE like the latent part
    # A record is a row of fixed layout, which holds both parts of an MLA key.
    record_latent: int = 0  # the width of its latent part, or 0 if rows may have any width
    record_rope_at: int = 0  # the byte at which its RoPE part starts

    @property
    def is_half(self) -> bool:
        return self.code == "float"

    @property
    def has_fp8_codes(self) -> bool:
        return self.code in ("e4m3fn", "e4m3fnuz")

    @property
    def has_fp4_codes(self) -> bool:
        return self.code == "e2m1"

    @property
    def has_int4_codes(self) -> bool:
        """Whether the codes are even levels, of a head that has been rotated."""
        return self.code == "int4"

    @property
    def codes_per_word(self) -> int:
        """The codes in 32 bits."""
        return 32 // self.bits

    @property
    def matmul_type(self) -> tl.dtype:
        return {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}[self.matmul]

    @property
    def scale_per_tensor(self) -> bool:
        return self.scales == "tensor"

    @property
    def scales_apart(self) -> bool:
        return self.scales == "apart"

    @property
    def scales_in_row(self) -> bool:
        return self.scales == "row"

    @property
    def scales_at_page_end(self) -> bool:
        return self.scales == "page"

    @property
    def is_paged_record(self) -> bool:
        """Whether this is a record whose scales are at the page's end, and which is all latent."""
        return self.scales_at_page_end and self.record_latent > 0

    @property
    def has_scale_rows(self) -> bool:
        """Whether `Format.split` returns a row of scales for each row of codes."""
        return self.scales in ("apart", "page")

    @property
    def rope_in_bf16(self) -> bool:
        return self.rope == "bfloat16"


class _TraitsConstexpr(tl.constexpr):
    """Triton's compiler reads attributes through a constexpr, but its interpreter does not."""

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Traits, name) and name not in Traits.__dataclass_fields__:
            raise AttributeError(name)
        return getattr(self.value, name)


class Format:
    """A way to store keys or values: its geometry, its checks and its reference codec.

    The methods here serve rows of packed codes, with any scales in a tensor of their own. A
    subclass gives `encode` and `decode`, and overrides the geometry where its layout differs.
    Public functions call `stored_shape`, `values_shape` and `allocate` on every call, so those
    must be quick, and torch.compile must be able to trace them.
    """

    scale_dtypes: tuple[torch.dtype, ...] = ()  # of `Quantized.scale`, or none if that is None
    scale_rules: tuple[str, ...] = ()  # the ways to choose a scale; the first is the default
    named_by: torch.dtype | None = None  # Data of this dtype has this format if it names none.
    record_bytes = 0  # the size of a record, or 0 if rows may have any width
    for_attention = True  # False if only the indexer reads it
    is_sparse_only = False  # True if of the attention ops only `sparse_mla` reads it
    is_heads_only = False  # True if it holds only the keys and values of `paged_attention`

    def __init__(self, name: str, dtypes: tuple[torch.dtype, ...], traits: Traits) -> None:
        """`dtypes` are those that the data may have. `quantize` allocates the first."""
        self.name, self.dtypes, self.traits = name, dtypes, traits
        self.constexpr = _TraitsConstexpr(traits)  # the kernels' argument
        self.is_half = traits.is_half  # a plain 16-bit tensor
        self.is_fp8 = traits.has_fp8_codes and traits.scale_per_tensor  # FP8 with a descale
        self.is_plain = self.is_half or self.is_fp8  # the data has the shape of the values
        self._packing = 8 * dtypes[0].itemsize // traits.bits  # codes in an element of the data
        self._block = traits.scale_group if traits.scales_apart else 0
        self._allocates_scales = traits.scales_apart

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    def stored_width(self, width: int) -> int:
        """The size of the data's last axis for rows of `width` values."""
        return width // self._packing

    def scale_count(self, width: int) -> int:
        """The number of scales for a row of `width` values, if they are kept apart."""
        return width // self._block if self._block else 1

    def stored_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        """The shape of the data for the values `x`. Raises if the format cannot hold them."""
        if self.is_plain:
            return x.shape
        block = self._block or self._packing
        if not x.ndim or x.shape[-1] % block:
            raise ValueError(
                f"x has shape {list(x.shape)}, but {self.name} stores blocks of {block} values; pad"
                f" the last axis to a multiple of {block}"
            )
        *leading, width = x.shape
        return *leading, width // self._packing

    def values_shape(self, name: str, data: torch.Tensor) -> tuple[int, ...]:
        """The shape of the values that the argument `name` holds in `data`."""
        if self.is_plain:
            return data.shape
        block = self._block or self._packing
        if not data.ndim or data.shape[-1] * self._packing % block:
            raise ValueError(
                f"{name}.data has shape {list(data.shape)}, but an {self.name} block has"
                f" {self.stored_width(block)} bytes; pass whole blocks along the last axis"
            )
        *leading, stored = data.shape
        return *leading, stored * self._packing

    def allocate(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The data and any scales that `quantize` fills for `x`."""
        data = new_tensor(x, self.stored_shape(x), self.dtypes[0])
        if not self._allocates_scales:
            return data, None
        count = self.scale_count(x.shape[-1])
        return data, x.new_empty(*x.shape[:-1], count, dtype=self.scale_dtypes[0])

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        """Check what is particular to the format. `check_stored` has checked the rest.

        If `has_heads`, the last axis but one of the data is that of the KV heads.
        """
        if scale is not None:
            checks.check_tensor(f"{name}.scale", scale, self.scale_dtypes, data.device)

    def split(self, name: str, data: torch.Tensor, scale: Any, width: int) -> tuple[Any, Any]:
        """Views of the codes and of the scales as `decode` takes them, for rows of `width` values.

        If the traits say `has_scale_rows`, both have the leading axes of `data`. Scales that are
        kept apart may have those axes already, or be a matrix with a row for each of the data's.
        Spare rows of a matrix and spare columns are padding. Raises if there are too few.
        """
        if not self.traits.scales_apart:
            return data, scale
        leading, count = data.shape[:-1], self.scale_count(width)
        if scale.ndim == 2 and scale.shape[0] >= leading.numel():
            scale = scale[: leading.numel()].unflatten(0, leading) if leading else scale[0]
        if scale.ndim != data.ndim or scale.shape[:-1] != leading or scale.shape[-1] < count:
            raise ValueError(
                f"{name}.scale has shape {list(scale.shape)}; pass {[*leading, count]}, or a matrix"
                f" of at least {[leading.numel(), count]}: one scale for each"
                f" {self._block or width} values"
            )
        checks.check_unit_stride(f"{name}.scale", scale)
        return data, scale[..., :count]

    def scale_rule(self, requested: str | None) -> str | None:
        """The rule that a call follows, or None for a format that has no rules."""
        if requested is None:
            return self.scale_rules[0] if self.scale_rules else None
        if requested not in self.scale_rules:
            remedy = f"pass one of {self.scale_rules}" if self.scale_rules else "leave it out"
            raise ValueError(
                f"scale_rule is {requested!r}, which {self.name} does not have; {remedy}"
            )
        return requested

    def require_loader(self, name: str, loaded: Iterable["Format"]) -> None:
        """Decline a call unless a back end's loaders were written for exactly these traits."""
        if any(self.traits == format.traits for format in loaded):
            return
        if self.named_by is not None:
            raise UnsupportedError(f"{name}.data has dtype {self.named_by}, which it does not read")
        raise UnsupportedError(f"{name} has the format {self.name!r}, for which it has no loader")

    def encode(
        self, x: torch.Tensor, scale: Any, rule: str | None
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The reference encoder: the codes of contiguous float32 `x`, and any rows of scales.

        Both are uint8 if their elements are bytes. `scale` is given if it is for the whole tensor.
        """
        raise NotImplementedError(f"{self.name} has no reference encoder")

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        """The reference decoder: the exact float64 values of what `split` returns.

        `codes` has one of the format's dtypes, or is a uint8 view of one.
        """
        raise NotImplementedError(f"{self.name} has no reference decoder")


def from_bytes(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Bytes as a wider type. They are copied, because they may not be aligned for it."""
    wide = data.new_empty((*data.shape[:-1], data.shape[-1] // dtype.itemsize), dtype=dtype)
    wide.view(torch.uint8).copy_(data)
    return wide


def finite_size(x: torch.Tensor) -> torch.Tensor:
    """The magnitudes from which scales are chosen: NaN and infinities count as 0."""
    return x.abs().nan_to_num(nan=0.0, posinf=0.0)


def decode_e8m0(codes: torch.Tensor) -> torch.Tensor:
    """Scale bytes as float32. Byte 0 is 2**-127, which is subnormal, and 255 is NaN."""
    codes = codes.view(torch.uint8).int()
    return (codes << 23 | ((codes == 0) | (codes == 255)).int() << 22).view(torch.float32)


def e8m0_scale(amax: torch.Tensor, limit: float, rule: str | None) -> torch.Tensor:
    """The e8m0 code of the scale that brings `amax` near `limit`. It may be negative."""
    fraction, exponent = torch.frexp(amax.clamp_min(LEAST_SCALE))
    limit_fraction, limit_exponent = math.frexp(limit)
    rounds_up = fraction > limit_fraction if rule == "ceil" else fraction >= 1.75 / 2
    return exponent - limit_exponent + rounds_up + 127
