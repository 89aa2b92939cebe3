"""The command line: `python -m foveal`."""

import argparse
import importlib.util
import itertools
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from rich.console import Console

from foveal._runtime import settings
from foveal._runtime.backends import BACKENDS
from foveal._runtime.target import target_of
from foveal.bench import info, mla_decode, report, result
from foveal.bench.cases import GROUPS, LENGTHS, QUERIES, Case, Group, Job
from foveal.cache.formats import FORMATS
from foveal.cache.indices import MAX_KEYS, MAX_REQUESTS
from foveal.cache.query import MAX_HEADS

_VARIANT_FLAGS = (
    "page_size", "heads", "tokens", "cache", "query", "lengths", "backend", "invariant", "lse",
    "spaced",
)  # fmt: skip
_CPU_BATCHES, _CPU_KEYS = (2, 8), (128, 1024)
_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _between(low: int, high: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if not low <= int(text) <= high:
            raise argparse.ArgumentTypeError(f"{text} is out of range; pass {low} to {high}")
        return int(text)

    return integer


def _output_path(text: str) -> Path:
    """Checked before the benchmark runs, so that a mistake does not cost its results."""
    path = Path(text)
    if path.is_dir() or not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise argparse.ArgumentTypeError(
            f"cannot write {text}; name a file in a folder that exists"
        )
    return path


def _plot_path(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib; pip install matplotlib")
    if Path(text).suffix.lower() not in _PLOT_SUFFIXES:
        raise argparse.ArgumentTypeError(
            f"{text} is not a picture; end it in one of {_PLOT_SUFFIXES}"
        )
    return _output_path(text)


def _add_bench_flags(bench: argparse.ArgumentParser) -> None:
    bench.description = "Every combination of the values given is checked and timed."
    add = bench.add_argument
    for flag, low, high, text in (
        ("--batch", 1, MAX_REQUESTS, "default: 4 32 64 256"),
        ("--keys", 1, MAX_KEYS, "mean length; default: 1024 8192"),
        ("--page-size", 0, MAX_KEYS, "0 is contiguous; default: 64 1"),
        ("--heads", 1, MAX_HEADS, "default: 16"),
        ("--tokens", 1, MAX_KEYS, "query tokens of each request, causal; default: 1"),
    ):
        add(flag, type=_between(low, high), nargs="+", metavar="N", help=text)
    add("--cache", choices=FORMATS, nargs="+", help="default: fp8")
    add("--query", choices=QUERIES, nargs="+", help="default: bf16, or fp16 for an fp16 cache")
    add("--lengths", choices=LENGTHS, nargs="+", help="default: equal")
    add(
        "--backend", choices=("auto", *BACKENDS), nargs="+", help="default: FOVEAL_BACKEND, or auto"
    )
    add("--invariant", action="store_true", help="batch_invariant=True, beside the default mode")
    add("--lse", action="store_true", help="return_lse=True")
    add("--spaced", action="store_true", help="put an ordinary kernel between the calls")
    add("--full", action="store_true", help="the cases of the published tables")
    add("--group", choices=GROUPS, nargs="+", help="only these groups of the published cases")
    add("--json", type=_output_path, metavar="FILE", help="save the result")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m foveal", description="Attention kernels for LLM inference."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, the device, and which back end serves what")

    benchmarks = commands.add_parser("bench", help="check and time a kernel beside its peers")
    families = benchmarks.add_subparsers(dest="benchmark", required=True)
    bench = families.add_parser("mla-decode", help="absorbed MLA over a cache", allow_abbrev=False)
    _add_bench_flags(bench)

    show = commands.add_parser("report", help="show a saved result", allow_abbrev=False)
    show.add_argument("file", type=Path)
    show.add_argument("--markdown", action="store_true", help="print the tables in Markdown")
    for command in (bench, show):
        command.add_argument("--plot", type=_plot_path, metavar="FILE", help="draw a chart")
    return parser


def _queries(args: argparse.Namespace, cache: str) -> list[str]:
    half = "fp16" if cache == "fp16" else "bf16"
    for query in args.query or ():
        if query not in (half, "fp8") and not FORMATS[cache].is_fp8:
            raise ValueError(f"--cache {cache} takes no {query} query; pass --query {half} or fp8")
    return args.query or [half]


def _groups(args: argparse.Namespace) -> dict[str, Group]:
    """The published groups that are asked for, or else a nameless one of the flags' variants."""
    if args.full or args.group:
        for flag in _VARIANT_FLAGS:
            if getattr(args, flag):
                raise ValueError(
                    f"{'--group' if args.group else '--full'} chooses the variants itself; drop it"
                    f" or --{flag.replace('_', '-')}"
                )
        return {name: group for name, group in GROUPS.items() if name in (args.group or GROUPS)}
    variants = [
        Case(
            1, 1, lengths, page, query, args.spaced, heads, tokens, cache, args.invariant, args.lse
        )
        for cache in args.cache or ["fp8"]
        for lengths, query, page, heads, tokens in itertools.product(
            args.lengths or ["equal"],
            _queries(args, cache),
            args.page_size or [64, 1],
            args.heads or [16],
            args.tokens or [1],
        )
    ]
    return {"": Group(variants)}


def _jobs(args: argparse.Namespace, has_gpu: bool) -> list[Job]:
    jobs = []
    for name, group in _groups(args).items():
        variants = list(
            itertools.product(args.backend or [settings.default_backend()], group.variants)
        )
        variants += [("portable", case) for case in group.portable if has_gpu]
        batches = args.batch or (group.batches if has_gpu else _CPU_BATCHES)
        lengths = args.keys or (group.keys if has_gpu else _CPU_KEYS)
        jobs += [
            Job(case._replace(batch=batch, keys=keys), backend, name)
            for (backend, case), batch, keys in itertools.product(variants, batches, lengths)
        ]
    return list(dict.fromkeys(jobs))


def _run(args: argparse.Namespace) -> int:
    console, notes = Console(), Console(stderr=True, highlight=False)
    device = (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    if args.command == "info":
        info.show(device, console)
        return 0
    if args.command == "report":
        found = result.load(args.file)
    else:
        has_gpu = target_of(device).is_gpu
        jobs = _jobs(args, has_gpu)
        if not has_gpu:
            notes.print(
                "No GPU: running on the PyTorch reference. These times say nothing of the kernels."
            )
        found = mla_decode.run(jobs, device, notes)
        if args.json:
            result.save(found, args.json)
    if getattr(args, "markdown", False):
        print(report.markdown(found))
    else:
        report.show(found, console)
    if args.plot:
        report.plot(found, args.plot)
    return 0 if result.is_correct(found) else 1


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of Foveal's outputs was wrong, and 2 for a request that cannot be served."""
    args = _parser().parse_args(argv)
    try:
        return _run(args)
    except torch.OutOfMemoryError:
        print("error: the inputs do not fit in memory; lower --batch or --keys", file=sys.stderr)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
