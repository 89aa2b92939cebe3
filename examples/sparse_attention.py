"""One layer of DeepSeek's sparse attention: a prefill, and then a decode step.

A layer has two paged caches that share a block table: latent keys in 656-byte records, and the
indexer's keys in 132 bytes. Prefill and decode make the same calls. Run this file to see both.
"""

from typing import NamedTuple

import torch

import foveal

WIDTH, INDEXER_SIZE, PAGE_SIZE = 576, 128, 64
SCALE = 192**-0.5  # that of the heads before absorption


class Tokens(NamedTuple):
    """What a layer's projections give, after RoPE: as many tokens for each request, in order."""

    q: torch.Tensor  # [tokens, heads, WIDTH], absorbed
    latent: torch.Tensor  # [tokens, WIDTH]
    indexer_q: torch.Tensor  # [tokens, indexer heads, INDEXER_SIZE]
    indexer_k: torch.Tensor  # [tokens, INDEXER_SIZE]
    weights: torch.Tensor  # float32 [tokens, indexer heads]


class Caches(NamedTuple):
    latent: foveal.Quantized
    indexer: foveal.Quantized
    block_table: torch.Tensor  # int32 [requests, pages]


def new_caches(requests: int, most_keys: int, device: torch.device | str) -> Caches:
    pages = requests * -(-most_keys // PAGE_SIZE)

    def empty(key_bytes: int, format: str) -> foveal.Quantized:
        data = torch.zeros(pages, PAGE_SIZE, key_bytes, dtype=torch.uint8, device=device)
        return foveal.Quantized(data, format=format)

    table = torch.randperm(pages, device=device).int().view(requests, -1)
    return Caches(empty(656, "fp8_ds_mla"), empty(132, "fp8_indexer"), table)


def attend(
    caches: Caches, new: Tokens, positions: torch.Tensor, count: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Store the tokens at `positions`, `[requests, tokens of each]`, and attend to the best keys.

    Returns the output, `[tokens, heads, 512]`, and the slots that each token selected.
    """
    pages = caches.block_table.gather(1, positions // PAGE_SIZE)
    slots = (pages * PAGE_SIZE + positions % PAGE_SIZE).flatten()
    foveal.append_kv(caches.latent, new.latent, slots)  # each quantises as it writes
    foveal.append_kv(caches.indexer, new.indexer_k, slots)

    q = foveal.quantize(new.indexer_q, "fp8")
    weights = new.weights * q.scale  # a positive scale commutes with the indexer's ReLU
    ends = positions.flatten().int() + 1  # a token sees itself and all before it
    selected = foveal.select_keys(
        q.data, caches.indexer, weights, ends, count, block_table=caches.block_table
    )
    return foveal.sparse_mla(new.q, caches.latent, selected, softmax_scale=SCALE), selected


def make_tokens(tokens: int, heads: int, indexer_heads: int, device: torch.device | str) -> Tokens:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(tokens, *shape, dtype=torch.bfloat16, device=device)

    indexer = normal(indexer_heads, INDEXER_SIZE), normal(INDEXER_SIZE)
    return Tokens(normal(heads, WIDTH), normal(WIDTH), *indexer, normal(indexer_heads).float())


def main() -> None:
    has_gpu = torch.cuda.is_available()
    device, requests = "cuda" if has_gpu else "cpu", 2
    prompt, heads, indexer_heads, count = (8192, 16, 64, 2048) if has_gpu else (70, 2, 4, 16)
    caches = new_caches(requests, prompt + 1, device)
    for name, start, stop in ("prefill", 0, prompt), ("decode", prompt, prompt + 1):
        positions = torch.arange(start, stop, device=device).expand(requests, -1)
        new = make_tokens(positions.numel(), heads, indexer_heads, device)
        out, selected = attend(caches, new, positions, count)
        used = int((selected[-1] >= 0).sum())
        print(f"{name}: output {list(out.shape)}; the last token used {used} of {stop} keys")


if __name__ == "__main__":
    main()
