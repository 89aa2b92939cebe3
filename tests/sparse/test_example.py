"""The example of one layer of sparse attention, against plain PyTorch."""

import runpy

import torch
from support.machine import DEVICE, ROOT

import foveal

EXAMPLE = runpy.run_path(str(ROOT / "examples" / "sparse_attention.py"))
REQUESTS, PROMPT, COUNT = 2, 70, 16


def stored(cache, slots):
    return foveal.dequantize(cache, dtype=torch.float32).flatten(0, 1)[slots].double()


def relative_error(found, wanted):
    return ((found - wanted).norm(dim=-1) / wanted.norm(dim=-1)).max()


def test_prefill_and_decode_attend_to_the_best_keys():
    torch.manual_seed(0)
    caches = EXAMPLE["new_caches"](REQUESTS, PROMPT + 1, DEVICE)
    all_slots = (caches.block_table[..., None] * 64 + torch.arange(64, device=DEVICE)).flatten(1)
    for start, stop in (0, PROMPT), (PROMPT, PROMPT + 1):
        positions = torch.arange(start, stop, device=DEVICE).expand(REQUESTS, -1)
        new = EXAMPLE["make_tokens"](positions.numel(), 2, 4, DEVICE)
        out, selected = EXAMPLE["attend"](caches, new, positions, COUNT)

        slots = all_slots[:, :stop]
        latent, keys = stored(caches.latent, slots), stored(caches.indexer, slots)
        assert relative_error(latent[:, start:].flatten(0, 1), new.latent) < 0.05
        assert relative_error(keys[:, start:].flatten(0, 1), new.indexer_k) < 0.05
        indexer_q = foveal.dequantize(foveal.quantize(new.indexer_q, "fp8"), dtype=torch.float32)
        q, indexer_q, weights, out, selected = (
            x.unflatten(0, (REQUESTS, -1)).double()
            for x in (new.q, indexer_q, new.weights, out, selected)
        )
        products = torch.einsum("rthd,rkd->rthk", indexer_q, keys).relu()
        logits = (weights[..., None] * products).sum(2)
        is_seen = torch.arange(stop, device=DEVICE) <= positions[..., None]
        is_chosen = (selected[..., None] == slots[:, None, None]).any(2)
        assert torch.equal((is_chosen & is_seen).sum(2), (positions + 1).clamp_max(COUNT))
        assert torch.equal(is_chosen.sum(2), (selected >= 0).sum(2))
        best_left = logits.where(is_seen & ~is_chosen, -torch.inf).amax(2)
        assert (best_left <= logits.where(is_chosen, torch.inf).amin(2) + 0.05).all()

        scores = torch.einsum("rthd,rkd->rthk", q, latent) * EXAMPLE["SCALE"]
        shares = scores.where(is_chosen[:, :, None], -torch.inf).softmax(-1)
        assert relative_error(out, shares @ latent[:, None, :, :512]) < 8e-3


def test_it_runs_as_a_script(capsys):
    EXAMPLE["main"]()
    prefill, decode = capsys.readouterr().out.splitlines()
    assert prefill.startswith("prefill: output") and decode.startswith("decode: output [2, ")
