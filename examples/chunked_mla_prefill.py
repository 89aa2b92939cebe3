"""DeepSeek-style prefill of new tokens over a long prefix in a latent cache.

The cache has 576 values a token. Expanded for 128 heads they are 32,768, too many to hold for a
long prefix. So the prefix is expanded a chunk at a time, and the chunks' results are merged. Run
this file to compare that with one pass.
"""

from typing import NamedTuple

import torch

import foveal

LATENT, NOPE, ROPE, VALUE = 512, 128, 64, 128
SCALE = (NOPE + ROPE) ** -0.5  # a model with YaRN multiplies it by its own factor


class Layer(NamedTuple):
    q: torch.Tensor  # [new tokens, heads, NOPE + ROPE], after RoPE
    cache: torch.Tensor  # [keys, LATENT + ROPE]: the prefix, and then the new tokens
    kv_b_proj: torch.Tensor  # [heads * (NOPE + VALUE), LATENT]


def attend(layer: Layer, start: int, stop: int, causal: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and the LSE over some of the keys, whose expansion is freed on return."""
    latent, k_rope = layer.cache[None, start:stop].split([LATENT, ROPE], -1)
    k, v = (latent @ layer.kv_b_proj.T).unflatten(-1, (-1, NOPE + VALUE)).split([NOPE, VALUE], -1)
    out, lse = foveal.flash_attention(  # every operand is a view: nothing is concatenated
        layer.q[None], k, v, k_rope=k_rope, softmax_scale=SCALE, causal=causal, return_lse=True
    )
    return out[0], lse[0]


def chunked_prefill(layer: Layer, chunk: int) -> torch.Tensor:
    """`[new tokens, heads, VALUE]`, with at most `chunk` keys of the prefix expanded at a time."""
    prefix = len(layer.cache) - len(layer.q)
    out, lse = attend(layer, prefix, len(layer.cache), causal=True)
    out = out.float()  # in 16 bits, every merge would add a rounding error
    for start in range(0, prefix, chunk):  # each new token sees all of the prefix
        part, part_lse = attend(layer, start, min(start + chunk, prefix), causal=False)
        out, lse = foveal.merge_states(out, lse, part.float(), part_lse, out=out)
    return out.to(layer.q.dtype)


def one_pass(layer: Layer) -> torch.Tensor:
    return attend(layer, 0, len(layer.cache), causal=True)[0]


def make_layer(tokens: int, prefix: int, heads: int, device: torch.device | str) -> Layer:
    def normal(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=device)

    weight = normal(heads * (NOPE + VALUE), LATENT) * LATENT**-0.5
    return Layer(normal(tokens, heads, NOPE + ROPE), normal(prefix + tokens, LATENT + ROPE), weight)


def main() -> None:
    has_gpu = torch.cuda.is_available()
    tokens, prefix, heads, chunk = (1024, 65536, 128, 4096) if has_gpu else (32, 500, 2, 128)
    layer = make_layer(tokens, prefix, heads, "cuda" if has_gpu else "cpu")
    print(f"{tokens} new tokens over a prefix of {prefix}, {heads} heads, chunks of {chunk}")
    calls = {"chunked": lambda: chunked_prefill(layer, chunk), "one pass": lambda: one_pass(layer)}
    results = []
    for name, call in calls.items():
        results.append(call().float())
        if has_gpu:  # the chunks come first, so this peak is each one's own
            print(f"{name}: peak memory {torch.cuda.max_memory_allocated() / 2**20:.0f} MiB")
    error = (results[0] - results[1]).norm(dim=-1) / results[1].norm(dim=-1)
    print(f"largest relative difference of a row: {error.max():.1e}")


if __name__ == "__main__":
    main()
