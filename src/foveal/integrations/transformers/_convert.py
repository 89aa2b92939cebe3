"""`convert_deepseek`, which makes all its checks before it replaces any layer."""

from typing import Any

import torch

from foveal.formats.ds_mla import RECORD
from foveal.formats.fp8 import FP8, FP8_FNUZ
from foveal.integrations.transformers._compressed import CompressedAttention
from foveal.integrations.transformers._converted import ConvertedLayer
from foveal.integrations.transformers._latent import FORMATS, LatentAttention, check_weights
from foveal.integrations.transformers._mask import NAME, unsupported
from foveal.runtime.checks import check_type

_LAYERS = {
    f"transformers.models.deepseek_{x}.modeling_deepseek_{x}.Deepseek{x.upper()}Attention": layer
    for x, layer in {
        "v3": LatentAttention,
        "v32": LatentAttention,
        "v4": CompressedAttention,
    }.items()
}


def _class_name(module: torch.nn.Module) -> str:
    return f"{type(module).__module__}.{type(module).__name__}"


def convert_deepseek(model: torch.nn.Module, *, cache_format: str = "bf16") -> None:
    """Make a DeepSeek V3, V3.2 or V4 model run Foveal's MLA kernels, in place.

    V3 and V3.2 get a latent cache, and V3.2 also Foveal's indexer. V4 keeps its own cache,
    compressors and indexer. The parameters stay as they are, and the model then has no gradients.
    If this raises, nothing has changed.

    Args:
        model: One of transformers' own classes, or any module that holds their attention layers.
        cache_format: The format of the latent keys: "bf16", "fp8_ds_mla" or "mxfp4". V4 takes
            only "bf16".
    """
    check_type("model", model, torch.nn.Module, "pass a DeepSeek V3, V3.2 or V4 model")
    if isinstance(cache_format, str) and cache_format in (FP8.name, FP8_FNUZ.name):
        raise ValueError(
            f"cache_format is {cache_format!r}, whose one scale for the whole cache would have to"
            f" be calibrated; pass {RECORD.name!r}, in which each key has its own"
        )
    if not isinstance(cache_format, str) or cache_format not in FORMATS:
        raise ValueError(f"cache_format is {cache_format!r}; pass one of {FORMATS}")
    if any(isinstance(module, ConvertedLayer) for module in model.modules()):
        raise ValueError("model is already converted; load it again to change its cache")
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if name and _class_name(module) in _LAYERS
    }
    if not layers:
        raise unsupported(
            f"model is a {type(model).__name__}, which holds no attention layer of transformers'"
            " DeepSeek V3, V3.2 or V4, so there is nothing to convert",
            NAME,
        )
    converted = {}
    for name, layer in layers.items():
        converted[name] = _LAYERS[_class_name(layer)](layer, cache_format)
        if isinstance(converted[name], LatentAttention):
            check_weights(name, layer)
    for name, layer in converted.items():
        model.set_submodule(name, layer)
        layer.config._attn_implementation = NAME
