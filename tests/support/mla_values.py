"""Keys and scores that are unlike normal random ones, for dense and sparse MLA."""

import torch

from support.machine import INTERPRETING
from support.mla_stored import MXFP4, RECORD
from support.mla_variants import FN, FNUZ


def as_bytes(x):
    return x.contiguous().view(torch.uint8)


def finite_codes(codes, dtype):
    return codes.masked_fill(~codes.view(dtype).float().isfinite(), 0)


def every_code(cache):
    """Keys that hold all finite codes between them. The first has values of ordinary sizes."""
    column = torch.arange(576)
    if cache == MXFP4:
        # A byte's nibbles differ, and each block has all 16 codes in both.
        low = (column[:288] + column[:288] // 16) % 16
        codes = torch.stack([low, (low * 3 + 1) % 16], -1).view(1, 18, 32)
        scales = (torch.tensor([118, *range(-8, 255, 14)])[:, None] + column[:18]).clamp(0, 254)
        fits = codes % 8 < 8 - 2 * (scales[..., None] - 252)  # in float32
        codes = (codes * fits).flatten(1)
        return torch.cat([codes[:, ::2] + 16 * codes[:, 1::2], scales], -1).byte()
    codes = (column + torch.tensor([[0], [129]])).byte()  # each in both halves of a pair
    if cache == RECORD:
        scales = 2.0 ** torch.tensor([[0, -3, 2, 1], [-100, 100, -20, 30]])
        rope = finite_codes(codes[:, 512:] * 4, FN).view(FN).bfloat16()
        return torch.cat([finite_codes(codes[:, :512], FN), as_bytes(scales), as_bytes(rope)], -1)
    if cache in (FN, FNUZ):
        return finite_codes(codes, cache).view(cache)
    latent = torch.arange(-(2**15), 2**15).short().view(512, 128).T[:: 32 if INTERPRETING else 1]
    keys = torch.nn.functional.pad(finite_codes(latent.contiguous(), cache), (0, 64)).view(cache)
    return torch.cat([finite_codes(codes[:1], FN).view(FN).to(cache), keys])


SPREADS = {
    "rising by 1 a tile": lambda n: (torch.arange(n) // 64).float(),
    "falling by 1 a tile": lambda n: -(torch.arange(n) // 64).float(),
    "std 2": lambda n: 2 * torch.randn(n),
    "nearly equal": lambda n: 0.01 * torch.randn(n),
    "all far below zero": lambda n: torch.randn(n) - 400,
}
