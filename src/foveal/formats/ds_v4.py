"""The format "fp8_ds_v4": pages of DeepSeek-V4's 584-byte records.

A key's row has 448 e4m3fn codes, and then 64 bfloat16 RoPE values. All 512 are also its value.
After the last row of a page, each key has an e8m0 scale for each 64 codes, and a byte of padding.
"""

from typing import Any

import torch

from foveal.formats.base import ROPE, Traits, decode_e8m0, e8m0_scale, finite_size, from_bytes
from foveal.formats.fp8 import encode_fp8
from foveal.formats.half import encode_float
from foveal.formats.pages import PageFormat
from foveal.runtime import checks

V4_WIDTH = 512
_CODED, _GROUP = V4_WIDTH - ROPE, 64
_MAX_PAGE_SIZE = 2**21  # Kernels count the bytes of a page in 32 bits.
_CODES = torch.float8_e4m3fn


class DsV4(PageFormat):
    widths, scale_bytes, _rope_bytes = (V4_WIDTH,), 8, ROPE
    record_bytes = 584
    is_sparse_only = True

    def check(self, name: str, data: torch.Tensor, scale: Any, has_heads: bool) -> None:
        super().check(name, data, scale, has_heads)
        checks.check_limit(f"{name}.data", data.shape[1], _MAX_PAGE_SIZE, "keys in a page")

    def encode(
        self, x: torch.Tensor, scale: Any, rule: str | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        groups = x[..., :_CODED].unflatten(-1, (_CODED // _GROUP, _GROUP))
        amax = finite_size(groups).amax(-1).clamp_min(self.traits.least_amax)
        scales = e8m0_scale(amax, 448, "ceil").to(torch.uint8)
        codes = encode_fp8(groups / decode_e8m0(scales).unsqueeze(-1), _CODES).flatten(-2)
        rope = encode_float(x[..., _CODED:], torch.bfloat16).view(torch.uint8)
        return torch.cat([codes, rope], -1), torch.nn.functional.pad(scales, (0, 1))

    def decode(self, codes: torch.Tensor, scale: Any) -> torch.Tensor:
        rows = codes.view(torch.uint8)
        scales = decode_e8m0(scale[..., :-1]).double().repeat_interleave(_GROUP, -1)
        rope = from_bytes(rows[..., _CODED:], torch.bfloat16).double()
        return torch.cat([rows[..., :_CODED].view(_CODES).float().double() * scales, rope], -1)


V4_RECORD = DsV4(
    "fp8_ds_v4",
    (torch.uint8, torch.int8, _CODES),
    Traits(
        "e4m3fn",
        bits=8,
        matmul=torch.bfloat16,
        scales="page",
        scale_type="e8m0",
        scale_group=_GROUP,
        least_amax=1e-4,
        rope="bfloat16",
        record_latent=_CODED,
        record_rope_at=_CODED,
    ),
)
