"""The quality tables of docs/guide/four-bit.md: perplexity and retrieval, by the cache's format.

python tools/int4_quality.py [--model NAME] [--tokens N ...] [--windows N ...]
"""

import argparse
import random
from collections.abc import Iterator
from typing import Any

import torch
import transformers

import foveal
from foveal.cli.calibrate import default_text, spread_windows
from foveal.formats.mxfp4 import decode_e2m1
from foveal.integrations.transformers import _calibrate

FACTS = 40


def through(format: str, x: torch.Tensor) -> torch.Tensor:
    return foveal.dequantize(foveal.quantize(x, format), dtype=x.dtype)


def nvfp4(x: torch.Tensor) -> torch.Tensor:
    """Simulated: the nearest e2m1 value, with an e4m3 scale for each 16, and one for the tensor."""
    blocks = x.unflatten(-1, (-1, 16))
    scales = through("fp8", blocks.abs().amax(-1, keepdim=True) / 6).clamp_min(1e-30)
    sizes = decode_e2m1(torch.arange(8, dtype=torch.uint8, device=x.device))[::2]
    nearest = torch.bucketize((blocks / scales).abs().contiguous(), (sizes[1:] + sizes[:-1]) / 2)
    return (sizes[nearest] * blocks.sign() * scales).flatten(-2)


def caches(model: Any, text: torch.Tensor, contexts: list[int]) -> dict[str, Any]:
    """A hook for each row of the table. The calibrations are as `foveal calibrate` makes them."""
    int4, windows = _calibrate.through_int4({}), spread_windows(text, 32, 256, "windows")
    found: dict[str, Any] = {
        "float32": None,
        "bf16": lambda _, q, k, v: (through("bf16", k), through("bf16", v)),
        "FP8": lambda _, q, k, v: (through("fp8", k), through("fp8", v)),
        "NVFP4": lambda _, q, k, v: (nvfp4(k), nvfp4(v)),
        "int4": int4,
    }
    for context in contexts:
        starts = _calibrate.window_starts(len(windows), len(windows[0]), context)
        layers = _calibrate.find_calibration(model, windows, starts)
        found[f"int4, calibrated for {context}"] = _calibrate.through_int4(layers)
    found["FP8 keys, int4 values"] = lambda n, q, k, v: (through("fp8", k), int4(n, q, k, v)[1])
    return found


def haystack(tokenizer: Any, text: torch.Tensor, tokens: int) -> tuple[torch.Tensor, list[range]]:
    """A text with facts in its first half, which its end repeats. Also where each answer is."""
    draw = random.Random(0)

    def encode(words: str) -> list[int]:
        return list(tokenizer.encode(words, add_special_tokens=False))

    names = ("".join(draw.choices("BCDFGHJKLMNPRSTVWZ", k=4)) for _ in range(FACTS))
    facts = [
        (encode(f"\nThe code of {x} is"), encode(f" {draw.randrange(10**4, 10**5)}")) for x in names
    ]
    stop = encode(".\n")
    filler = tokens - 2 * sum(len(question + answer + stop) for question, answer in facts)
    gap, ids, answers = filler // 2 // FACTS, [], []
    for nth, (question, answer) in enumerate(facts):
        ids += text[nth * gap : (nth + 1) * gap].tolist() + question + answer + stop
    ids += text[FACTS * gap : filler].tolist()
    for question, answer in draw.sample(facts, FACTS):
        ids += question
        answers.append(range(len(ids), len(ids) + len(answer)))
        ids += answer + stop
    return text.new_tensor(ids), answers


def retrieval(model: Any, ids: torch.Tensor, answers: list[range], hook: Any) -> float:
    """The mean probability of a whole answer."""
    logs = _calibrate.log_probabilities(model, ids, hook)
    return sum(logs[x.start - 1 : x.stop - 1].sum().exp().item() for x in answers) / len(answers)


def rows(args: argparse.Namespace) -> Iterator[str]:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    ids = torch.tensor(tokenizer.encode(default_text(), verbose=False), device=device)
    first, second = ids.tensor_split(2)
    sizes = list(zip(args.windows, args.tokens, strict=True))
    tests = [spread_windows(second, *size, "--windows") for size in sizes]
    needles, base = haystack(tokenizer, second, max(args.tokens)), []
    titles = [f"{count} x {tokens} tokens" for count, tokens in sizes]
    yield " | ".join(["| cache", *titles, f"retrieval at {max(args.tokens)} |"])
    for name, hook in caches(model.to(device), first, args.tokens).items():
        found = [_calibrate.perplexity(model, windows, hook) for windows in tests]
        base = base or found
        cells = [f"{x:.3f}, {x / y - 1:+.1%}" for x, y in zip(found, base, strict=True)]
        yield " | ".join([f"| {name}", *cells, f"{retrieval(model, *needles, hook):.0%} |"])


def main() -> None:
    parser = argparse.ArgumentParser(description="Perplexity and retrieval over rounded caches.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, nargs="+", default=[1024, 8192], help="of a window")
    parser.add_argument("--windows", type=int, nargs="+", default=[8, 2], help="for each of those")
    args = parser.parse_args()
    if len(args.windows) != len(args.tokens):
        parser.error("pass as many numbers in --windows as in --tokens")
    if max(args.tokens) < 2048:
        parser.error(f"the {FACTS} facts need a window of 2048 or more; add one to --tokens")
    for row in rows(args):
        print(row, flush=True)


if __name__ == "__main__":
    main()
