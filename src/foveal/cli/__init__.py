"""The command line: `foveal`, or `python -m foveal`."""

import argparse
import io
import sys
from collections.abc import Sequence

import torch
from rich.console import Console

import foveal
from foveal.cli import bench, calibrate, info, warm_up


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="foveal", description="Attention kernels for LLM inference."
    )
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, the device, and which back end serves what")

    bench.add_bench_arguments(
        commands.add_parser(
            "bench", help="check and time a kernel beside its peers", allow_abbrev=False
        )
    )
    warm_up.add_arguments(commands.add_parser("warm-up", help="compile all that a model can need"))
    calibrate.add_arguments(
        commands.add_parser(
            "calibrate", help="find a model's calibration for an int4 cache", allow_abbrev=False
        )
    )
    bench.add_report_arguments(
        commands.add_parser("report", help="show a saved result", allow_abbrev=False)
    )
    return parser


def _run(args: argparse.Namespace) -> int:
    has_gpu = torch.cuda.is_available()
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    if args.command == "info":
        info.show(device, Console())
    elif args.command == "warm-up":
        warm_up.run(args, device)
    elif args.command == "calibrate":
        calibrate.run(args, device, Console())
    else:
        return bench.run(args, device)
    return 0


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 1 if one of Foveal's outputs was wrong, and 2 for a request that cannot be served."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # a result may hold what the locale cannot show
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(_parser().parse_args(argv))
    except torch.OutOfMemoryError:
        print("error: the inputs do not fit in memory; lower --batch or --keys", file=sys.stderr)
    except (ValueError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
    return 2
