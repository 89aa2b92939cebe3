"""select_keys against the indexer of transformers' DeepSeek-V3.2, with random weights."""

import pytest
import torch
from support.indexer_variants import MODEL
from support.machine import DEVICE
from support.mla_variants import FN, each

import foveal


def quantized(x):
    """FP8 codes, and a scale for each vector."""
    scales = x.abs().amax(-1) / 448
    return (x / scales[..., None]).to(FN), scales


@torch.no_grad()
def run_indexer(length, count):
    """The unquantised q, k and weights of a small model's indexer, and the keys that it chose."""
    transformers = pytest.importorskip("transformers")
    deepseek = pytest.importorskip("transformers.models.deepseek_v32.modeling_deepseek_v32")
    config = transformers.DeepseekV32Config(
        vocab_size=8192,
        hidden_size=256,
        intermediate_size=64,
        q_lora_rank=192,
        num_hidden_layers=1,
        num_attention_heads=1,
        num_key_value_heads=1,
        index_topk=count,
    )
    model = deepseek.DeepseekV32Model(config).to(DEVICE).eval()
    indexer, seen = model.layers[0].self_attn.indexer, {}
    for name in ("wq_b", "k_norm", "weights_proj", ""):
        indexer.get_submodule(name).register_forward_hook(
            lambda module, inputs, result, name=name: seen.update({name: result[0]})
        )
    tokens = torch.randperm(config.vocab_size)[None, :length].to(DEVICE)
    model(tokens, use_cache=False)
    q, k, weights, chosen = (seen[name] for name in ("wq_b", "k_norm", "weights_proj", ""))
    cos, sin = (x[0, :, None] for x in model.rotary_emb(q, torch.arange(length).to(tokens)[None]))

    def rotated(x):
        """The indexer turns the first 64 channels, as two halves."""
        low, high, rest = x.view(length, -1, 128).split([32, 32, 64], -1)
        turned = torch.cat([low, high], -1) * cos + torch.cat([-high, low], -1) * sin
        return torch.cat([turned, rest], -1)

    return rotated(q), rotated(k)[:, 0], weights * (64 * 128) ** -0.5, chosen


@each([MODEL], [])
def test_chooses_nearly_all_of_the_module_s_keys(backend, variant):
    """The module scores in float32, so FP8 swaps keys that are close to a row's threshold."""
    length, count = 512, 128
    q, k, weights, chosen = run_indexer(length, count)
    assert q.shape[1:] == (variant.heads, variant.size)
    (codes, q_scales), keys = quantized(q), foveal.Quantized(*quantized(k))
    ends = torch.arange(1, length + 1, dtype=torch.int32, device=DEVICE)
    found = foveal.select_keys(
        codes, keys, weights * q_scales, ends, count, starts=0 * ends, backend=backend
    )
    shared = ((found[:, :, None] == chosen[:, None, :]).any(2) & (found >= 0)).sum(1)
    assert torch.equal(shared[:count], ends[:count].long()), "short rows have all their keys"
    shares = shared[count:] / count
    assert shares.mean() >= 0.98 and shares.min() >= 0.93
