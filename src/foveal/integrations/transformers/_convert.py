"""`convert_deepseek`: all the checks, and then the replacement of a model's attention layers."""

from typing import Any

import torch

from foveal.formats import (
    FLOAT_DTYPES,
    FP8,
    FP8_FNUZ,
    HEAD_STEP,
    INDEXER_SIZES,
    MAX_HEAD_SIZE,
    RANKS,
    RECORD,
    RECORD_LATENT,
    ROPE,
)
from foveal.indexer.logits.operands import MAX_HEADS
from foveal.indexer.top_k.levels import MAX_K
from foveal.integrations.transformers._latent import LatentAttention, matrix_of
from foveal.integrations.transformers._mask import NAME, unsupported
from foveal.integrations.transformers._storage import FORMATS
from foveal.runtime.checks import check_type

_LAYERS = {
    ("transformers.models.deepseek_v3.modeling_deepseek_v3", "DeepseekV3Attention"),
    ("transformers.models.deepseek_v32.modeling_deepseek_v32", "DeepseekV32Attention"),
}


def convert_deepseek(model: torch.nn.Module, *, cache_format: str = "bf16") -> None:
    """Make a DeepSeek V3 or V3.2 model run absorbed MLA over a latent cache, in place.

    V3.2 also gets Foveal's indexer and sparse MLA. The parameters stay as they are, and the model
    then has no gradients. If this raises, nothing has changed.

    Args:
        model: One of transformers' own classes, or any module that holds their attention layers.
        cache_format: The format of the latent keys: "bf16", "fp8_ds_mla" or "mxfp4".
    """
    check_type("model", model, torch.nn.Module, "pass a DeepSeek V3 or V3.2 model")
    if isinstance(cache_format, str) and cache_format in (FP8.name, FP8_FNUZ.name):
        raise ValueError(
            f"cache_format is {cache_format!r}, whose one scale for the whole cache would have to"
            f" be calibrated; pass {RECORD.name!r}, in which each key has its own"
        )
    if not isinstance(cache_format, str) or cache_format not in FORMATS:
        raise ValueError(f"cache_format is {cache_format!r}; pass one of {FORMATS}")
    if any(isinstance(module, LatentAttention) for module in model.modules()):
        raise ValueError("model is already converted; load it again to change its cache")
    layers: dict[str, Any] = {
        name: module
        for name, module in model.named_modules()
        if name and (type(module).__module__, type(module).__name__) in _LAYERS
    }
    if not layers:
        raise unsupported(
            f"model is a {type(model).__name__}, which holds no attention layer of transformers'"
            " DeepSeek V3 or V3.2, so there is nothing to convert",
            NAME,
        )
    converted = {}
    for name, layer in layers.items():
        _check_sizes(layer, cache_format)
        _check_weights(name, layer)
        converted[name] = LatentAttention(layer, cache_format)
    for name, layer in converted.items():
        model.set_submodule(name, layer)
        layer.config._attn_implementation = NAME


def _check_sizes(layer: Any, cache_format: str) -> None:
    allowed: dict[str, Any] = {
        "kv_lora_rank": (RECORD_LATENT,) if cache_format == RECORD.name else RANKS,
        "qk_rope_head_dim": (ROPE,),
        "qk_nope_head_dim": range(HEAD_STEP, MAX_HEAD_SIZE - ROPE + 1, HEAD_STEP),
        "v_head_dim": range(HEAD_STEP, MAX_HEAD_SIZE + 1, HEAD_STEP),
    }
    if hasattr(layer, "indexer"):
        allowed["index_head_dim"] = tuple(size for size in INDEXER_SIZES if size >= ROPE)
        allowed["index_n_heads"] = range(1, MAX_HEADS + 1)
        allowed["index_topk"] = range(1, MAX_K + 1)
    for name, values in allowed.items():
        if (value := getattr(layer.config, name)) not in values:
            raise unsupported(
                f"config.{name} is {value}, and for cache_format={cache_format!r} Foveal has"
                f" kernels only for a value in {values}"
            )


@torch.no_grad()
def _check_weights(name: str, layer: Any) -> None:
    projection, like = layer.kv_b_proj, layer.kv_a_layernorm.weight
    if like.is_meta or any(x.is_meta for x in projection.parameters()):
        raise unsupported(f"{name} has weights that are offloaded or not loaded")
    if like.dtype not in FLOAT_DTYPES:
        raise unsupported(f"{name} has dtype {like.dtype}, and Foveal takes {FLOAT_DTYPES}")
    matrix = matrix_of(layer).data
    shape = [layer.num_heads * (layer.qk_nope_head_dim + layer.v_head_dim), layer.kv_lora_rank]
    if type(matrix) is not torch.Tensor or list(matrix.shape) != shape:
        raise unsupported(
            f"{name}.kv_b_proj is a {type(matrix).__name__} of shape {list(matrix.shape)}, and"
            f" Foveal needs all {shape} on one device"
        )
