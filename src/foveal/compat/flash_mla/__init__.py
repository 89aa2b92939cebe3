"""FlashMLA's decode and prefill, dense and sparse."""

from foveal.compat.flash_mla import fused_norm_rope_attn_rope_cast as fused_norm_rope_attn_rope_cast
from foveal.compat.flash_mla.flash_mla_interface import *  # noqa: F403
from foveal.compat.flash_mla.flash_mla_interface import __all__ as __all__

__version__ = "1.0.0"  # FlashMLA's own
