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
from foveal.bench.cases import LENGTHS, QUERIES, Case
from foveal.cache.indices import MAX_KEYS, MAX_REQUESTS

_VARIANT_FLAGS = ("page_size", "query", "lengths", "spaced", "backend")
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


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m foveal", description="Attention kernels for LLM inference."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, the device, and which back end serves what")

    benchmarks = commands.add_parser("bench", help="check and time a kernel beside its peers")
    families = benchmarks.add_subparsers(dest="benchmark", required=True)
    bench = families.add_parser("mla-decode", help="16 heads over an FP8 cache", allow_abbrev=False)
    bench.description = "Every combination of the values given is checked and timed."
    add = bench.add_argument
    for flag, low, high, text in (
        ("--batch", 1, MAX_REQUESTS, "default: 4 32 64 256"),
        ("--keys", 1, MAX_KEYS, "mean length; default: 1024 8192"),
        ("--page-size", 0, MAX_KEYS, "0 is contiguous; default: 64 1"),
    ):
        add(flag, type=_between(low, high), nargs="+", metavar="N", help=text)
    add("--query", choices=QUERIES, nargs="+", help="default: bf16")
    add("--lengths", choices=LENGTHS, nargs="+", help="default: equal")
    add(
        "--backend", choices=("auto", *BACKENDS), nargs="+", help="default: FOVEAL_BACKEND, or auto"
    )
    add("--spaced", action="store_true", help="put an ordinary kernel between the calls")
    add("--full", action="store_true", help="the variants of the published tables")
    add("--json", type=_output_path, metavar="FILE", help="save the result")

    show = commands.add_parser("report", help="show a saved result", allow_abbrev=False)
    show.add_argument("file", type=Path)
    show.add_argument("--markdown", action="store_true", help="print the tables in Markdown")
    for command in (bench, show):
        command.add_argument("--plot", type=_plot_path, metavar="FILE", help="draw a chart")
    return parser


def _cases(args: argparse.Namespace, has_gpu: bool) -> list[tuple[Case, str]]:
    default, base = settings.default_backend(), Case(1, 1)
    variants = [
        (Case(1, 1, lengths, page_size, query, args.spaced), backend)
        for backend, lengths, query, page_size in itertools.product(
            args.backend or [default],
            args.lengths or ["equal"],
            args.query or ["bf16"],
            args.page_size or [64, 1],
        )
    ]
    if args.full:
        for flag in _VARIANT_FLAGS:
            if getattr(args, flag):
                raise ValueError(
                    f"--full chooses the variants itself; drop it or --{flag.replace('_', '-')}"
                )
        others = [base._replace(query="fp8"), base._replace(spaced=True)]
        others += [base._replace(lengths=lengths) for lengths in LENGTHS[1:]]
        variants += [(case, default) for case in others] + [(base, "portable")] * has_gpu
    batches = args.batch or ([4, 32, 64, 256] if has_gpu else [2, 8])
    shapes = list(
        itertools.product(batches, args.keys or ([1024, 8192] if has_gpu else [128, 1024]))
    )
    cases = (
        (case._replace(batch=b, keys=n), backend) for case, backend in variants for b, n in shapes
    )
    return list(dict.fromkeys(cases))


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
        cases = _cases(args, has_gpu)
        if not has_gpu:
            notes.print(
                "No GPU: running on the PyTorch reference. These times say nothing of the kernels."
            )
        found = mla_decode.run(cases, device, notes)
        if args.json:
            result.save(found, args.json)
    if getattr(args, "markdown", False):
        print(report.markdown(found))
    else:
        report.show(found, console)
    if args.plot:
        report.plot(found, args.plot)
    return 0 if all(row["correct"] for row in found["rows"]) else 1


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
