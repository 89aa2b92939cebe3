"""What the cache's format does to a model's perplexity. docs/guide/transformers.md has the method.

python examples/cache_perplexity.py [--model NAME] [--text FILE] [--windows N] [--tokens N]
"""

import argparse
import hashlib
import math
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers

import foveal

# The formats of the keys and of the values. None is the model's own float32.
CACHES = {
    "float32": (None, None),
    "bf16": ("bf16", "bf16"),
    "FP8": ("fp8", "fp8"),
    "MXFP4": ("mxfp4", "mxfp4"),
    "FP8 keys, MXFP4 values": ("fp8", "mxfp4"),
}


def rounded(x: torch.Tensor, format: str | None) -> torch.Tensor:
    return x if format is None else foveal.dequantize(foveal.quantize(x, format), dtype=x.dtype)


class RoundingCache(transformers.DynamicCache):
    """Holds the values that a cache in these formats would."""

    def __init__(self, formats: tuple[str | None, str | None]) -> None:
        super().__init__()
        self.formats = formats

    def update(self, k: torch.Tensor, v: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return super().update(*map(rounded, (k, v), self.formats), *args, **kwargs)


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor, formats: tuple[str | None, str | None]) -> float:
    """Each of `[windows, tokens]` starts with an empty cache."""
    losses = [
        model(ids[None], labels=ids[None], past_key_values=RoundingCache(formats)).loss.item()
        for ids in windows
    ]
    return math.exp(sum(losses) / len(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description="Perplexity by the format of the cache.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--text", type=Path, help="default: the language reference in Python's help"
    )
    parser.add_argument("--windows", type=int, default=8, help="spread evenly over the text")
    parser.add_argument("--tokens", type=int, default=1024, help="of a window")
    args = parser.parse_args()
    text = (
        args.text.read_text("utf-8") if args.text else "\n".join(topics[x] for x in sorted(topics))
    )
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ids = transformers.AutoTokenizer.from_pretrained(args.model).encode(text, verbose=False)
    if args.windows < 1 or args.tokens < 2 or args.windows * args.tokens > len(ids):
        parser.error(f"the text has {len(ids)} tokens; pass --windows and --tokens that fit it")
    stride = len(ids) // args.windows
    windows = torch.tensor(ids, device=device).unfold(0, args.tokens, stride)[: args.windows]
    model = transformers.AutoModelForCausalLM.from_pretrained(
        args.model, dtype=torch.float32, attn_implementation="sdpa"
    ).to(device)
    print(f"{len(ids)} tokens, SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:12]}")
    for name, formats in CACHES.items():
        print(f"{name:24}{perplexity(model, windows, formats):9.3f}", flush=True)


if __name__ == "__main__":
    main()
