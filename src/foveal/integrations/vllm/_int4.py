"""The int4 cache in vLLM: the layout of its pages, and each layer's calibration.

vLLM gives a page `head_size + 4` bytes for each token and KV head, and does not look inside. A page
holds the codes of all its keys, those of its values, and then the scales of each, by KV head.
"""

from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import get_kv_quant_mode

import foveal
from foveal.formats import INT4, INT4_SIZES
from foveal.integrations.calibration import Calibration, load_calibration
from foveal.integrations.vllm import CALIBRATION, INT4_DTYPE

_SCALES_BYTES = 4  # of a key and its value
_files: dict[tuple[str, str], Calibration] = {}  # by engine and path; only the latest is kept


def token_bytes(head_size: int) -> int:
    return head_size + _SCALES_BYTES


def packed(spec: Any) -> Any:
    """A layer's specification, with the size that its pages have if they are in int4."""
    if spec.kv_quant_mode != get_kv_quant_mode(INT4_DTYPE):
        return spec
    if spec.head_size not in INT4_SIZES or spec.head_size_v != spec.head_size:
        raise ValueError(
            f"--kv-cache-dtype is {INT4_DTYPE}, but a layer has keys of {spec.head_size} and values"
            f" of {spec.head_size_v}, and Foveal needs 64, 128 or 256 for both; pass fp8, or name"
            " the layer in --kv-cache-dtype-skip-layers"
        )
    return replace(spec, state_content_bytes=token_bytes(spec.head_size))


def caches(kv_cache: torch.Tensor, calibration: torch.Tensor | None) -> tuple[Any, Any]:
    """K and V, as views of vLLM's `[pages, KV heads, page size, bytes]`."""
    count, heads, page_size, size = kv_cache.shape
    if not (kv_cache[:1].is_contiguous() or kv_cache[:1].transpose(1, 2).is_contiguous()):
        raise ValueError(
            f"vLLM's cache has strides {kv_cache.stride()}, but a page in int4 must be in one"
            " piece; unset VLLM_KV_CACHE_LAYOUT"
        )
    pages = kv_cache.as_strided((count, heads * page_size * size), (kv_cache.stride(0), 1))
    codes, scales = pages.tensor_split([heads * page_size * (size - _SCALES_BYTES)], 1)
    k, v = codes.unflatten(1, (2, page_size, heads, -1)).unbind(1)
    k_scale, v_scale = scales.view(torch.float16).unflatten(1, (2, heads, page_size)).mT.unbind(1)
    keys = foveal.Quantized(k, k_scale, INT4.name, calibration)
    return keys, foveal.Quantized(v, v_scale, INT4.name)


def refuse_transfers(config: Any) -> None:
    """A connector may cut a page by its heads or its tokens, which are not where it thinks."""
    if config.kv_transfer_config is not None:
        raise ValueError(
            f"--kv-cache-dtype is {INT4_DTYPE}, whose pages Foveal lays out in its own way, but a"
            " KV connector is configured; leave that out, or pass fp8"
        )


def _file_of(path: str, config: Any) -> Calibration:
    model, key = config.model_config, (config.instance_id, str(path))
    if key not in _files:
        _files.clear()
        _files[key] = load_calibration(
            path, model.model, config=model.hf_config, revision=model.revision
        )
    found = _files[key]
    if model.max_model_len > found.context:
        raise ValueError(
            f"{CALIBRATION} is {path}, which is for up to {found.context} tokens, but"
            f" --max-model-len is {model.max_model_len}; lower that, or calibrate with --context"
            f" {model.max_model_len}"
        )
    return found


def calibration_of(impl: Any, path: str, config: Any) -> torch.Tensor:
    """The calibration of this rank's KV heads in the layer that `impl` serves."""
    layers = config.compilation_config.static_forward_context.values()
    layer = next(x for x in layers if getattr(x, "impl", None) is impl)
    whole = _file_of(path, config).layers.get(extract_layer_index(layer.layer_name))
    ranks, rank = get_tensor_model_parallel_world_size(), get_tensor_model_parallel_rank()
    sizes = impl.num_kv_heads, impl.head_size
    if whole is None or (max(whole.shape[1] // ranks, 1), whole.shape[2]) != sizes:
        raise ValueError(
            f"{CALIBRATION} is {path}, which has nothing that fits"
            f" {layer.layer_name}; make one for this model with `foveal calibrate`"
        )
    first = rank * whole.shape[1] // ranks  # several ranks may have the same head
    own = whole[:, first : first + impl.num_kv_heads]
    return own.to(config.device_config.device, copy=True).contiguous()
