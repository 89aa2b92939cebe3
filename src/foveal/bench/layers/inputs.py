"""A layer with random weights on Foveal and on transformers' own attention, and their inputs."""

import copy
import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from foveal.bench.cases import normal
from foveal.bench.layers.cases import GROUP, LATENT, Q_RANK, RANK, ROPE, SIZE, Case

_DTYPE = torch.bfloat16


class Side(NamedTuple):
    layer: Any
    mask: Any  # a model makes it once for all its layers
    keys: torch.Tensor  # of the cache
    values: torch.Tensor


class Inputs(NamedTuple):
    case: Case
    hidden: torch.Tensor
    cos: torch.Tensor
    sin: torch.Tensor
    ours: Side
    theirs: Side

    def keywords(self) -> dict[str, Any]:
        return {"inputs": self}

    def new_out(self) -> torch.Tensor:
        return torch.full_like(self.hidden, torch.nan)


def cache_of(keys: torch.Tensor, values: torch.Tensor) -> Any:
    """A `DynamicCache` that holds these, without the copy that appending them would make."""
    from transformers import DynamicCache, DynamicLayer

    cache, layer = DynamicCache(), DynamicLayer()
    layer.keys, layer.values, layer.is_initialized = keys, values, True
    cache.layers.append(layer)
    return cache


@torch.no_grad()
def run(inputs: Inputs, side: Side) -> torch.Tensor:
    cache = cache_of(side.keys, side.values)
    return side.layer(inputs.hidden, (inputs.cos, inputs.sin), side.mask, cache)[0]


def attention_layer(inputs: Inputs, backend: str | None = None) -> torch.Tensor:
    """`backend` can only be the default, which is the one that a model takes."""
    return run(inputs, inputs.ours)


def bind(op: Callable[..., Any], inputs: Inputs) -> Callable[[], torch.Tensor]:
    return partial(op, inputs)


def _modules(case: Case) -> tuple[Any, Any]:
    """transformers' attention layer, and its rotary embedding."""
    sizes = {"hidden_size": case.hidden_size, "num_attention_heads": case.heads}
    if case.layer == LATENT:
        name, folder = "DeepseekV3", "deepseek_v3"
        sizes |= {"num_key_value_heads": case.heads, "q_lora_rank": Q_RANK}
    else:
        name, folder = "Llama", "llama"
        sizes |= {"num_key_value_heads": case.heads // GROUP, "head_dim": SIZE}
    code = vars(importlib.import_module(f"transformers.models.{folder}.modeling_{folder}"))
    config = code[f"{name}Config"](**sizes, attn_implementation="sdpa")
    return code[f"{name}Attention"](config, 0).eval(), code[f"{name}RotaryEmbedding"](config)


def make_inputs(case: Case, device: torch.device) -> Inputs:
    try:
        from foveal.integrations.transformers import _forms, _storage, convert_deepseek
    except ImportError as error:
        raise ValueError(str(error)) from error
    generator = torch.Generator(device).manual_seed(0)
    with device:
        layer, rotary = _modules(case)
    for weight in layer.to(_DTYPE).parameters():
        if weight.ndim == 2:  # so that scores have a standard deviation of about 1
            weight.data.normal_(std=weight.shape[1] ** -0.5, generator=generator)
    hidden = normal((case.batch, case.tokens, case.hidden_size), _DTYPE, generator)
    keys = case.past + case.tokens
    cos, sin = rotary(hidden, torch.arange(case.past, keys, device=device)[None])
    heads, sizes = (1, (RANK, ROPE)) if case.layer == LATENT else (case.heads // GROUP, (SIZE,) * 2)
    k, v = (normal((case.batch, heads, case.past, size), _DTYPE, generator) for size in sizes)
    theirs = Side(layer, None, k, v)  # without padding, `sdpa` gets no mask
    holder = torch.nn.ModuleList([copy.deepcopy(layer)])
    if case.layer == LATENT:
        convert_deepseek(holder)
        k, v = _storage.Stored.of(torch.cat([k, v], 3)[:, 0], None, "bf16")[:2]
    ours: Any = holder[0]
    ours.config._attn_implementation = "foveal"
    mask = _forms.make_mask(case.batch, case.tokens, keys, case.past, device=device)
    return Inputs(case, hidden, cos, sin, Side(ours, mask, k, v), theirs)
