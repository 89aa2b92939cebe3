"""Which weights dropout keeps: a function of the seed and the place, whatever the tiles.

One call of Philox-4x32-10 decides eight neighbouring keys, with 16 bits for each. Its counter is
(the keys' eighth, token, head, request). Keys are counted from the request's end, as tiles are.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

LEVELS = 2**16  # a weight is dropped if its random number is under the rate times this
_LEVELS = tl.constexpr(LEVELS)
_WORD = 2**32 - 1


class Dropout(NamedTuple):
    seed: Any  # pointer to an int64
    rate: Any


def draw_seed(device: torch.device) -> torch.Tensor:
    """From PyTorch's generator, on the device, so that each replay of a CUDA graph has its own."""
    return torch.randint(2**63 - 1, (1,), device=device)


@triton.jit
def kept_tile(
    dropout: Dropout,
    request: tl.tensor,
    head: tl.tensor,
    token: tl.tensor,
    first: tl.tensor,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Bool [token, key]. `first` is the first key's position less the keys: a multiple of 8."""
    zeros = tl.zeros([token.shape[0], TILE // 8], tl.int32)
    eighth = (first >> 3) + tl.arange(0, TILE // 8)[None, :]
    counter = zeros + eighth, zeros + token[:, None], zeros + head, zeros + request
    a, b, c, d = tl.philox(
        tl.load(dropout.seed),
        counter[0].to(tl.uint32), counter[1].to(tl.uint32),
        counter[2].to(tl.uint32), counter[3].to(tl.uint32),
    )  # fmt: skip
    words = tl.join(tl.join(a, c), tl.join(b, d))
    numbers = tl.join(words & (_LEVELS - 1), words >> 16).reshape(token.shape[0], TILE)
    return numbers.to(tl.float32) >= dropout.rate * _LEVELS


def _product(factor: int, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    product = x * factor  # wraps around, and keeps all 64 bits
    return (product >> 32) & _WORD, product & _WORD


def kept(
    seed: torch.Tensor,
    rate: float,
    request: int,
    heads: int,
    token: torch.Tensor,
    key: torch.Tensor,
) -> torch.Tensor:
    """`kept_tile` in PyTorch, as [token, head, key]. `key` is each position less the keys."""
    head = torch.arange(heads, device=key.device)
    a, b, c, d = (key >> 3) & _WORD, token[:, None, None], head[:, None], seed.new_tensor(request)
    low, high = seed & _WORD, (seed >> 32) & _WORD
    for _ in range(10):
        (a_high, a_low), (c_high, c_low) = _product(0xD2511F53, a), _product(0xCD9E8D57, c)
        a, b, c, d = c_high ^ b ^ low, c_low, a_high ^ d ^ high, a_low
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    is_odd, is_late = key & 2 != 0, key & 4 != 0
    word = torch.where(is_late, torch.where(is_odd, d, c), torch.where(is_odd, b, a))
    return ((word >> 16 * (key & 1)) & (LEVELS - 1)).float() >= rate * LEVELS
