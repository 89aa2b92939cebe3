"""What Foveal does not do in SGLang. All that can be known at start-up is refused then."""

from collections.abc import Iterator
from typing import Any, NoReturn

import torch
from sglang.srt.configs.model_config import is_deepseek_dsa
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.mem_cache.kv.alloc.id_space import IdSpaceKind
from sglang.srt.runtime_context import get_exec, get_parallel

from foveal.formats import FP8_DTYPES, HALF_DTYPES, are_head_sizes
from foveal.formats.base import RANKS, ROPE

_MOST_PAGE_SIZE = 4096  # SGLang's kernel for block tables takes its divisors


def refuse(what: str, remedy: str = "leave out --attention-backend") -> NoReturn:
    raise ValueError(f"--attention-backend foveal does not support {what}; {remedy}")


def layers_of(runner: Any) -> list[Any]:
    """The layers that attend to a cache. A hybrid model's linear layers can have the same class."""
    pools = runner.token_to_kv_pool.layer_router.sub_pools()
    routed = {number for pool in pools for number in pool.layer_ids}  # none if the pool is plain
    layers = (x for x in runner.model.modules() if isinstance(x, RadixAttention))
    return [x for x in layers if not routed or x.layer_id in routed]


def check_engine(runner: Any) -> None:
    config, parallel = runner.model_config, get_parallel()
    has_window_pool = runner.token_to_kv_pool.layer_router.routes_to(IdSpaceKind.SLIDING_WINDOW)
    if config.dtype not in HALF_DTYPES:
        refuse(f"--dtype {config.dtype}", "pass --dtype bfloat16")
    if runner.kv_cache_dtype not in (config.dtype, *FP8_DTYPES):
        refuse(f"--kv-cache-dtype {runner.kv_cache_dtype}", "pass auto or fp8_e4m3")
    if _MOST_PAGE_SIZE % runner.page_size:
        refuse(f"--page-size {runner.page_size}", f"pass a power of two up to {_MOST_PAGE_SIZE}")
    if config.is_multimodal and "Gemma3ForConditionalGeneration" in config.hf_config.architectures:
        refuse("this model's images, whose spans see both ways", "use --attention-backend triton")
    unsupported = {
        "speculative decoding": runner.spec_algorithm.is_speculative(),
        "context parallelism": parallel.dcp_enabled or parallel.attn_cp_size > 1,
        "--enable-unified-memory": runner.runner_ids.is_translating,
        "--enable-mis": get_exec().features.enable_mis,
        "sparse attention": is_deepseek_dsa(config.hf_config),
        "chunked local attention": config.is_local_attention_model,
        "a window that is kept by request": has_window_pool
        and runner.runner_ids.space(IdSpaceKind.SLIDING_WINDOW) is None,
    }
    for what in filter(unsupported.get, unsupported):
        refuse(what)
    for layer in layers_of(runner):
        for what in _unsupported_in(layer, runner.use_mla_backend):
            refuse(f"{what}, which layer {layer.layer_id} has")


def is_absorbed(layer: Any) -> bool:
    """Whether an MLA layer attends to the latent cache, and not to expanded keys."""
    rope = layer.qk_head_dim - layer.v_head_dim
    return layer.tp_k_head_num == 1 and layer.v_head_dim in RANKS and rope in (0, ROPE)


def _unsupported_in(layer: Any, is_mla: bool) -> Iterator[str]:
    sizes = layer.qk_head_dim, layer.v_head_dim
    cap, has_window = layer.logit_cap and layer.logit_capping_method, layer.sliding_window_size > 0
    unsupported = {
        f"head dims of {sizes}": not (are_head_sizes(*sizes) or (is_mla and is_absorbed(layer))),
        "cross-attention": layer.is_cross_attention,
        f"{layer.attn_type.value} attention": layer.attn_type != AttentionType.DECODER,
        "MLA with a window or softcap": is_mla and (has_window or cap),
        "a window that is anchored at the start": layer.window_anchor_at_start,
        f"pos_encoding_mode={layer.pos_encoding_mode!r}": layer.pos_encoding_mode != "NONE",
        f"a cap by {cap}": cap and cap != "tanh",
        "a temperature by position": layer.xai_temperature_len > 0,
        f"an output in {layer.out_dtype}": layer.out_dtype is not None,
    }
    return filter(unsupported.get, unsupported)


def check_keywords(keywords: dict[str, Any]) -> None:
    """Some models pass attention more than a layer shows, such as a bias."""
    for name, value in keywords.items():
        if isinstance(value, torch.Tensor) or value:
            refuse(f"{name}, which this model passes to attention")
