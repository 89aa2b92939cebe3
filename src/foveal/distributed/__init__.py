"""Attention over keys that are sharded over a `torch.distributed` process group.

Every rank of the group makes the same calls, in the same order and with the same options.
"""

from foveal.distributed._decode import mla_decode, paged_attention
from foveal.distributed._ring import flash_attention, positions

__all__ = ["flash_attention", "mla_decode", "paged_attention", "positions"]
