"""`foveal bench engine`: its flags, and the job that they describe."""

import argparse
import json
from collections.abc import Callable
from typing import Any

import torch
from rich.console import Console

from foveal.bench import engine
from foveal.bench.family import choices, number, switch
from foveal.bench.result import DEFAULT, FOVEAL, Result
from foveal.ops.batch import MAX_REQUESTS

_MOST_KEYS, _MOST_NEW_TOKENS, _MOST_RUNS = 2**24, 2**16, 100
# The measurement relies on these.
_FIXED = (
    "model",
    "attention_backend",
    "worker_extension_cls",
    "disable_log_stats",
    "enable_prefix_caching",
)


def _settings(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError:
        found = None
    if not isinstance(found, dict):
        raise argparse.ArgumentTypeError(
            f'{text} is not a JSON object; pass {{"dtype": "float16"}}'
        )
    for name in filter(found.__contains__, _FIXED):
        raise argparse.ArgumentTypeError(f"{name} is the benchmark's to set; leave it out")
    return found


def add_arguments(parser: argparse.ArgumentParser) -> None:
    dummies = " or ".join(engine.DUMMY_MODELS)
    parser.add_argument("model", help=f"a name or folder as for vLLM, or {dummies}")
    flags = {
        "--workload": choices(tuple(engine.WORKLOADS), "default: all"),
        "--batch": number(1, MAX_REQUESTS, None, "the prompts of each workload"),
        "--keys": number(1, _MOST_KEYS, None, "the longest prompt of each workload"),
        "--new-tokens": number(2, _MOST_NEW_TOKENS, None, "of each request; default: 128"),
        "--runs": number(1, _MOST_RUNS, 3, "of each workload, whose median counts"),
        "--cache": {"help": "vLLM's --kv-cache-dtype, such as fp8"},
        "--settings": {"type": _settings, "metavar": "JSON", "help": "more arguments of vllm.LLM"},
        "--only": {"choices": (DEFAULT, FOVEAL), "help": "time just this engine"},
        "--record": switch("also save calls of Foveal's in the --json file, for bench --replay"),
    }
    for flag, keywords in flags.items():
        parser.add_argument(flag, **keywords)


def run(
    args: argparse.Namespace, device: torch.device, console: Console, keep: Callable[[Result], None]
) -> Result:
    if args.record and not args.json:
        raise ValueError("--record saves the calls with the result; pass --json FILE too")
    settings = dict(args.settings or {})
    if args.cache and settings.setdefault("kv_cache_dtype", args.cache) != args.cache:
        raise ValueError(f"--cache is {args.cache}, but --settings has another; pass only one")
    for name, size in settings.items():
        if args.record and name.endswith("_parallel_size") and size != 1:
            raise ValueError(f"{name} is {size}, but --record sees only one process; pass 1")
    workloads = {
        name: engine.WORKLOADS[name].resized(args.batch, args.keys, args.new_tokens)
        for name in args.workload or engine.WORKLOADS
    }
    if args.new_tokens and all(x.new_tokens == 1 for x in workloads.values()):
        raise ValueError(f"--new-tokens is {args.new_tokens}, but no workload decodes; drop it")
    job = engine.Job(settings, workloads, args.runs, args.record)
    return engine.run(
        args.model, job, [args.only] if args.only else [DEFAULT, FOVEAL], device, console, keep
    )
