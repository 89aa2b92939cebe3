"""A warm-up finds all that a step over shared prefixes can need."""

import pytest
import torch
from support.warming import BF16, pretend, sweep, warm_up

import foveal


@pytest.mark.parametrize("op", ["paged_attention", "mla_decode"])
def test_a_sweep_asks_for_nothing_new(op, monkeypatch, usual_threshold):
    asked = pretend(monkeypatch)
    latents = torch.empty(4, 16, 576, dtype=BF16, device="cpu")
    cache = torch.empty(4, 16, 8, 128, dtype=BF16, device="cpu")

    def step(tokens, requests):
        def ints(*shape):
            return torch.zeros(shape, dtype=torch.int32, device="cpu")

        plain = foveal.Batch.paged(ints(requests), ints(requests, 64), q_indptr=ints(requests + 1))
        batch = foveal.share_prefixes(plain, 16)
        if op == "mla_decode":
            foveal.mla_decode(latents.new_empty(tokens, 16, 576), latents, batch, softmax_scale=0.1)
        else:
            foveal.paged_attention(cache.new_empty(tokens, 32, 128), cache, cache, batch)

    limits = {"tokens": 2048, "requests": 256}
    warm_up(step, **limits)
    warm = list(asked)
    sweep(step, limits, 200)
    assert asked == warm and {"hash_kernel", "merge_partials_kernel"} < set(warm)
