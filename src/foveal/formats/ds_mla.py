"""The format "fp8_ds_mla": FlashMLA's 656-byte record of one MLA key.

A record has 512 e4m3fn codes, then a float32 scale for each 128 of them, then 64 bfloat16 RoPE
values.
"""

from typing import Any

import torch

from foveal.formats.base import ROPE, Format, Traits, finite_size, from_bytes
from foveal.formats.fp8 import encode_fp8, group_scales
from foveal.formats.half import encode_float

RECORD_LATENT, RECORD_BYTES = 512, 656
RECORD_WIDTH = RECORD_LATENT + ROPE
_GROUP, _ROPE_AT = 128, 528
_CODES = torch.float8_e4m3fn


class DsMla(Format):
    scale_rules = ("ceil", "exact")
    record_bytes = RECORD_BYTES

    def stored_width(self, width: int) -> int:
        return RECORD_BYTES

    def stored_shape(self, x: torch.Tensor) -> tuple[int, ...]:
        if not x.ndim or x.shape[-1] != RECORD_WIDTH:
            raise ValueError(
                f"x has shape {list(x.shape)}, but an {self.name} record holds {RECORD_WIDTH}"
                " values; pass the latent part and then the RoPE part along the last axis"
            )
        *leading, _ = x.shape
        return *leading, RECORD_BYTES

    def values_shape(self, name: str, data: torch.Tensor) -> tuple[int, ...]:
        return *data.shape[:-1], RECORD_WIDTH

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        if data.shape[-1:] != (RECORD_BYTES,):
            raise ValueError(
                f"{name}.data has shape {list(data.shape)}, but an {self.name} record has"
                f" {RECORD_BYTES} bytes; pass them along the last axis"
            )

    def encode(self, x: torch.Tensor, scale: Any, rule: str | None) -> tuple[torch.Tensor, None]:
        groups = x[..., :RECORD_LATENT].unflatten(-1, (RECORD_LATENT // _GROUP, _GROUP))
        scales = group_scales(finite_size(groups).amax(-1), rule)
        codes = encode_fp8(groups / scales.unsqueeze(-1), _CODES).flatten(-2)
        rope = encode_float(x[..., RECORD_LATENT:], torch.bfloat16)
        return torch.cat([codes, scales.view(torch.uint8), rope.view(torch.uint8)], -1), None

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        records = codes.view(torch.uint8)
        latent = records[..., :RECORD_LATENT].view(_CODES).float().double()
        scales = from_bytes(records[..., RECORD_LATENT:_ROPE_AT], torch.float32).double()
        rope = from_bytes(records[..., _ROPE_AT:], torch.bfloat16).double()
        return torch.cat([latent * scales.repeat_interleave(_GROUP, -1), rope], -1)


RECORD = DsMla(
    "fp8_ds_mla",
    (torch.uint8, torch.int8, _CODES),
    Traits(
        "e4m3fn",
        bits=8,
        matmul=torch.bfloat16,
        scales="row",
        scale_group=_GROUP,
        rope="bfloat16",
        record_latent=RECORD_LATENT,
        record_rope_at=_ROPE_AT,
    ),
)
