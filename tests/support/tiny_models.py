"""Small models of transformers with random weights, and batches for them."""

import copy

import pytest
import torch

from support.machine import DEVICE
from support.weights import enliven

transformers = pytest.importorskip("transformers")

import foveal.integrations.transformers  # noqa: E402, F401

VOCABULARY, WINDOW = 96, 5
_COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.1,  # so that attention is far from uniform
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_LATENT = {"num_key_value_heads": 4, "q_lora_rank": 32, "first_k_dense_replace": 2}
_LAYERS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
_CONFIGS = {
    "Llama": {"head_dim": 64},
    "Gemma2": {"head_dim": 64, "sliding_window": WINDOW, "attn_logit_softcapping": 0.5},
    "GptOss": {
        "head_dim": 64,
        "sliding_window": WINDOW,
        "num_local_experts": 1,
        "num_experts_per_tok": 1,
        "experts_implementation": "eager",
    },
    "DeepseekV3": {**_LATENT, "initializer_range": 0.05},
    "DeepseekV32": {**_LATENT, "initializer_range": 0.05, "index_topk": 64},
    # These have their true head dims: 256, 256 and 512, 192 and 128, and 512.
    "Gemma3Text": _LAYERS,
    "Gemma4Text": {**_LAYERS, "hidden_size_per_layer_input": 0},
    "MiMoV2Flash": {**_LAYERS, "mlp_layer_types": ["dense"] * 2},
    "DeepseekV4": {
        "num_hidden_layers": 3,
        "layer_types": [
            f"{kind}_attention" for kind in ("sliding", "compressed_sparse", "heavily_compressed")
        ],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "sliding_window": WINDOW,
        "index_topk": 3,
        "index_n_heads": 16,  # so that no two scores are both zero
        "num_key_value_heads": 1,
        "q_lora_rank": 32,
        "o_lora_rank": 16,
        "o_groups": 2,
        "n_routed_experts": 1,
        "num_experts_per_tok": 1,
        "moe_intermediate_size": 32,
        "experts_implementation": "eager",
        "initializer_range": 0.05,
    },
}


def tiny_config(name, **changes):
    settings = copy.deepcopy(_COMMON | _CONFIGS.get(name, {}) | changes)
    return getattr(transformers, f"{name}Config")(**settings)


def tiny(name, attn_implementation="eager", **changes):
    config = tiny_config(name, attn_implementation=attn_implementation, **changes)
    return built(f"{name.removesuffix('Text')}ForCausalLM", config)


def built(class_name, config):
    """In float32. Its weights are the same on every device."""
    torch.manual_seed(0)
    model = getattr(transformers, class_name)(config).eval()
    enliven(model)
    return model.to(DEVICE)


def on_foveal(model):
    twin = copy.deepcopy(model)
    twin.set_attn_implementation("foveal")
    return twin


def prompts(*rows):
    """Tokens and their mask, from rows such as "..xxx" in which a dot is padding."""
    mask = torch.tensor([[mark != "." for mark in row] for row in rows]).long()
    ids = torch.randint(1, VOCABULARY, mask.shape, generator=torch.Generator().manual_seed(1))
    return (ids * mask).to(DEVICE), mask.to(DEVICE)


def new_cache(model, kind, room=32):
    if kind == "static":
        return transformers.StaticCache(config=model.config, max_cache_len=room)
    return transformers.DynamicCache(config=model.config)


@torch.no_grad()
def in_steps(model, ids, mask, stops, kind="dynamic"):
    """The logits of the real tokens, from one call for each part of the prompts."""
    cache, parts = new_cache(model, kind, ids.shape[1] + 3), []
    positions = (mask.cumsum(1) - 1).clamp_min(0)
    for start, stop in zip([0, *stops], [*stops, ids.shape[1]], strict=True):
        part = slice(start, stop)
        out = model(
            ids[:, part], mask[:, :stop], position_ids=positions[:, part], past_key_values=cache
        )
        parts.append(out.logits)
    return torch.cat(parts, 1)[mask.bool()]


def greedy(model, ids, mask, tokens=6, **options):
    options = {"do_sample": False, "disable_compile": True, **options}
    return model.generate(ids, attention_mask=mask, max_new_tokens=tokens, **options)


def worst_error(found, expected):
    """The largest relative L2 error of any row."""
    assert found.shape == expected.shape and found.isfinite().all()
    return float(((found.double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max())
