"""Foveal in Hugging Face transformers. Importing this registers `attn_implementation="foveal"`."""

try:
    from transformers import AttentionInterface as _Functions
    from transformers import AttentionMaskInterface as _Masks
except ImportError as error:
    raise ImportError(
        f"foveal.integrations.transformers needs transformers 5.17 or later ({error}); pip install"
        " --upgrade transformers"
    ) from error

from foveal.integrations.transformers import _attention, _mask, _own_classes
from foveal.integrations.transformers._convert import convert_deepseek

__all__ = ["convert_deepseek"]

_Functions.register(_mask.NAME, _attention.attention)
_Masks.register(_mask.NAME, _mask.make_mask)
_own_classes.refuse_in_tables()
