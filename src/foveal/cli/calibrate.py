"""`foveal calibrate`: find a model's calibration for int4, save it, and show what it is worth."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import track

from foveal.bench.family import number
from foveal.ops.batch import MAX_KEYS

# Many short windows sample the positions better than a few long ones.
_WINDOW_TOKENS = 256


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name or folder, as for transformers")
    flags: dict[str, Any] = {
        "--out": {"type": Path, "help": "default: the model's name with .int4.safetensors"},
        "--text": {
            "type": Path,
            "help": "its first half calibrates, and its second tests; default: Python's help",
        },
        "--context": number(2, MAX_KEYS, None, "the longest request; default: the model's limit"),
        "--windows": number(1, 4096, 32, f"of {_WINDOW_TOKENS} tokens, that calibrate"),
        "--test-windows": number(0, 4096, 4, "on which perplexity is measured"),
        "--test-tokens": number(2, MAX_KEYS, None, "of each; default: 1024, or the context"),
    }
    for flag, keywords in flags.items():
        parser.add_argument(flag, **keywords)


def default_text() -> str:
    """The language reference, which comes with Python, without the paragraphs that it repeats."""
    from pydoc_data.topics import topics

    paragraphs = "\n".join(topics[name] for name in sorted(topics)).split("\n\n")
    return "\n\n".join(dict.fromkeys(paragraphs))


def spread_windows(ids: torch.Tensor, count: int, tokens: int, flag: str) -> list[torch.Tensor]:
    """So many windows that do not overlap, spread evenly over the text."""
    if count * tokens > len(ids):
        raise ValueError(
            f"{flag} is {count}, but the text has only {len(ids)} tokens for those windows of"
            f" {tokens}; lower it, or pass a longer --text"
        )
    return [ids[nth * len(ids) // count :][:tokens] for nth in range(count)]


def _context(args: argparse.Namespace, config: Any) -> int:
    limit: Any = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit is None and args.context is None:
        raise ValueError(f"{args.model} does not say how long its context is; pass --context")
    context: int = args.context or limit
    if context > (limit or context):
        raise ValueError(f"--context is {context}, but the model has {limit} positions; lower it")
    if (args.test_tokens or 0) > context:
        raise ValueError(
            f"--test-tokens is {args.test_tokens}; pass the context, {context}, or less"
        )
    return context


def run(args: argparse.Namespace, device: torch.device, console: Console) -> None:
    try:
        import transformers

        from foveal.integrations import calibration
        from foveal.integrations.transformers import _calibrate
    except ImportError as error:
        raise ValueError(f"{error}; calibrate needs pip install 'foveal[transformers]'") from error

    def shown(windows: list[torch.Tensor], title: str) -> Iterable[torch.Tensor]:
        if not console.is_terminal:
            console.print(f"{title}: {len(windows)} windows")
        return track(
            windows, title, console=console, transient=True, disable=not console.is_terminal
        )

    out = args.out or Path(f"{Path(args.model).resolve().name}.int4.safetensors")
    if out.is_dir() or not out.parent.is_dir():
        raise ValueError(f"--out is {out}; pass a file in a folder that exists")
    calibration.check_replaceable(out, args.model)
    config = transformers.AutoConfig.from_pretrained(args.model)
    context = _context(args, config)
    text = args.text.read_text("utf-8") if args.text else default_text()
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    ids = torch.tensor(tokenizer.encode(text, verbose=False), device=device)
    first, second = ids.tensor_split(2)
    tokens, test_tokens = min(_WINDOW_TOKENS, context), args.test_tokens or min(1024, context)
    windows = spread_windows(first, args.windows, tokens, "--windows")
    tests = spread_windows(second, args.test_windows, test_tokens, "--test-windows")

    dtype = torch.float32 if device.type == "cpu" else "auto"
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
    starts = _calibrate.window_starts(len(windows), tokens, context)
    layers = _calibrate.find_calibration(model.to(device), shown(windows, "Calibrating"), starts)
    if not layers:
        raise ValueError(
            f"{args.model} has no layer with keys and values of 64, 128 or 256 that transformers"
            " lets Foveal see; use an FP8 cache for it"
        )
    calibration.save_calibration(calibration.Calibration(layers, context, args.model), out, config)
    console.print(
        f"{out}: {len(layers)} layers, for up to {context} tokens", markup=False, soft_wrap=True
    )

    hooks = {
        "not rounded": None,
        "int4": _calibrate.through_int4({}),
        "int4, calibrated": _calibrate.through_int4(layers),
    }
    found = {}
    for name, hook in hooks.items() if tests else ():
        found[name] = _calibrate.perplexity(model, shown(tests, f"Testing {name}"), hook)
    if found:
        console.print(f"Perplexity over {len(tests)} x {test_tokens} other tokens:")
    for name, value in found.items():
        console.print(f"  {name:18}{value:10.3f}{value / found['not rounded'] - 1:+9.1%}")
