"""FlashAttention-2's attention: dense, of varying lengths, and over a KV cache."""

from foveal.compat.flash_attn.flash_attn_interface import *  # noqa: F403
from foveal.compat.flash_attn.flash_attn_interface import __all__ as __all__

__version__ = "2.8.4"  # the release whose interface this is: callers choose features by it
