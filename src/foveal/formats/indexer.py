"""The format "fp8_indexer": pages of the keys of DeepSeek's indexer.

A page has the e4m3fn codes of all its keys, and then a float32 scale for each key.
"""

from typing import Any

import torch

from foveal.formats.base import Traits, finite_size, from_bytes
from foveal.formats.fp8 import encode_fp8, group_scales
from foveal.formats.pages import PageFormat

INDEXER_SIZES = (32, 64, 128)  # the head dims
SCALE_BYTES = 4
_CODES = torch.float8_e4m3fn


class Indexer(PageFormat):
    widths, scale_bytes = INDEXER_SIZES, SCALE_BYTES
    scale_rules = ("ceil", "exact")
    for_attention = False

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
