"""mla_decode in absorbed form against transformers' DeepseekV3Attention, with random weights."""

import pytest
import torch
from support.machine import DEVICE, HAS_GPU
from support.mla_problems import assert_rows_close, index, offsets
from support.mla_variants import BF16, FP16

import foveal

transformers = pytest.importorskip("transformers")


class FixedCache:
    """Stands in for the module's cache: it records new latents, or answers with given ones."""

    def __init__(self, answer=None):
        self.answer = answer

    def update(self, latent, rope, layer, **_):
        self.seen = torch.cat([latent, rope], -1)[0, 0]
        if self.answer is None:
            return latent, rope
        return self.answer[None, None].split([512, 64], -1)


@pytest.mark.parametrize("dtype", [BF16, FP16])
@torch.no_grad()
def test_matches_the_module_on_dequantised_latents(backend, dtype):
    from transformers.models.deepseek_v3 import modeling_deepseek_v3 as deepseek

    yarn = {
        "factor": 40.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 4096,
    }
    config = transformers.DeepseekV3Config(
        hidden_size=1024,
        num_attention_heads=16,
        num_key_value_heads=16,
        max_position_embeddings=163840,
        rope_parameters={"rope_type": "yarn", "rope_theta": 10000.0, **yarn},
    )
    assert (config.kv_lora_rank, config.qk_rope_head_dim, config.qk_nope_head_dim) == (512, 64, 128)
    queries = []

    def attention(module, query, key, value, mask, scaling, **_):
        queries.append(query[0, :, -1])
        return ((query @ key.mT * scaling).softmax(-1) @ value).transpose(1, 2), None

    transformers.AttentionInterface.register("recording", attention)
    config._attn_implementation = "recording"
    module = deepseek.DeepseekV3Attention(config, layer_idx=0).to(DEVICE, torch.float64)
    module.o_proj = torch.nn.Identity()  # so that each head's row is compared
    rotary = deepseek.DeepseekV3RotaryEmbedding(config).to(DEVICE)

    def run(hidden, first, cache):
        positions = torch.arange(first, first + hidden.shape[1], device=DEVICE)[None]
        return module(hidden, rotary(hidden, positions), None, cache)[0]

    lengths = [700, 1, 130] if HAS_GPU else [150, 1, 40]
    hiddens = [
        torch.randn(1, length, 1024, dtype=torch.float64, device=DEVICE) for length in lengths
    ]
    caches = [FixedCache() for _ in lengths]
    for hidden, cache in zip(hiddens, caches, strict=True):
        run(hidden, 0, cache)
    kv = foveal.quantize(
        torch.cat([cache.seen for cache in caches]).float(), "fp8", backend=backend
    )
    latents = (kv.data.double() * kv.scale.double()).split(lengths)
    queries.clear()
    expected = [
        run(x[:, -1:], len(kept) - 1, FixedCache(kept))
        for x, kept in zip(hiddens, latents, strict=True)
    ]

    to_key, to_value = module.kv_b_proj.weight.view(16, 256, 512).split(128, 1)
    q_nope, q_rope = torch.stack(queries).split([128, 64], -1)
    q = torch.cat([torch.einsum("thd,hdr->thr", q_nope, to_key), q_rope], -1).to(dtype)
    batch = foveal.Batch.ragged(index(offsets(lengths)))
    out = foveal.mla_decode(q, kv, batch, softmax_scale=module.scaling, backend=backend)
    values = torch.einsum("thr,hdr->thd", out.double(), to_value).to(dtype)
    assert_rows_close(values, torch.cat(expected).view(3, 16, 128))
