"""Foveal in Hugging Face transformers. Importing this registers `attn_implementation="foveal"`."""

try:
    from transformers import AttentionInterface, AttentionMaskInterface
except ImportError as error:
    raise ImportError(
        f"foveal.integrations.transformers needs transformers 5.17 or later ({error}); pip install"
        " --upgrade transformers"
    ) from error

from foveal.integrations.transformers._attention import attention
from foveal.integrations.transformers._convert import convert_deepseek
from foveal.integrations.transformers._forms import make_mask
from foveal.integrations.transformers._mask import NAME

__all__ = ["convert_deepseek"]

AttentionInterface.register(NAME, attention)
AttentionMaskInterface.register(NAME, make_mask)
