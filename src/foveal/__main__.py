"""The command line: `foveal`, or `python -m foveal`."""

import argparse
import importlib.util
import io
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
import triton
from rich.console import Console

import foveal
from foveal.bench import files, flags, host, info, measure, report, result, warm_up
from foveal.bench.families import FAMILIES
from foveal.bench.family import Flag, Task
from foveal.bench.result import HOST
from foveal.runtime.target import target_of

_NO_GPU = "No GPU: running on the PyTorch reference. These times say nothing of the kernels."


def _output_path(text: str) -> Path:
    """Checked before the benchmark runs, so that a mistake does not cost its results."""
    path = Path(text)
    if not files.is_writable(path):
        raise argparse.ArgumentTypeError(
            f"cannot write {text}; name a plain, writable file in a folder that exists"
        )
    return path


def _plot_path(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib; pip install matplotlib")
    if Path(text).suffix.lower() not in files.CHART_STARTS:
        raise argparse.ArgumentTypeError(
            f"{text} is not a picture; end it in one of {tuple(files.CHART_STARTS)}"
        )
    return _output_path(text)


_FILE_FLAGS: dict[str, Flag] = {
    "--json": {"type": _output_path, "metavar": "FILE", "help": "save the result"},
    "--plot": {"type": _plot_path, "metavar": "FILE", "help": "draw a chart"},
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="foveal", description="Attention kernels for LLM inference."
    )
    parser.add_argument("--version", action="version", version=f"foveal {foveal.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("info", help="versions, the device, and which back end serves what")

    benchmarks = commands.add_parser(
        "bench", help="check and time a kernel beside its peers", allow_abbrev=False
    )
    # A family's parser would overwrite these with its defaults, so they have names of their own.
    benchmarks.add_argument(
        "--sweep", action="store_true", dest="all_sweep", help="the sweeps of all the families"
    )
    for flag, keywords in _FILE_FLAGS.items():
        benchmarks.add_argument(flag, dest=f"all_{flag[2:]}", **keywords)
    families = benchmarks.add_subparsers(dest="benchmark")
    for name, family in FAMILIES.items():
        bench = families.add_parser(name, help=family.title, allow_abbrev=False)
        flags.add_flags(bench, family)
        for flag, keywords in _FILE_FLAGS.items():
            bench.add_argument(flag, **keywords)
    times = families.add_parser(HOST, help="the host's time for one eager call of each op")
    times.add_argument("--json", **_FILE_FLAGS["--json"])
    warm_up.add_models(commands.add_parser("warm-up", help="compile all that a model can need"))

    show = commands.add_parser("report", help="show a saved result", allow_abbrev=False)
    show.add_argument("file", type=Path)
    show.add_argument("--markdown", action="store_true", help="print the tables in Markdown")
    show.add_argument("--plot", **_FILE_FLAGS["--plot"])
    return parser


def _settle_bench(args: argparse.Namespace) -> None:
    """The flags before a family's name are those of the whole sweep."""
    given = {name: getattr(args, f"all_{name}") for name in ("sweep", "json", "plot")}
    if args.benchmark:
        for name in filter(given.get, given):
            raise ValueError(f"--{name} comes before {args.benchmark}; pass it after")
    elif given["sweep"]:
        vars(args).update(given, sweep=[])
    else:
        raise ValueError(f"bench has nothing to run; pass --sweep, or one of {(*FAMILIES, HOST)}")


def _check_outputs(args: argparse.Namespace) -> None:
    """A result may replace only a result, and a chart only a chart."""
    saved, chart = vars(args).get("json"), vars(args).get("plot")
    for name, other in ("--json", saved), ("the result to show", vars(args).get("file")):
        if chart and other and files.is_same(chart, other):
            raise ValueError(f"--plot is {chart}, the same file as {name}; name another")
    remedy = "name another file, or delete that one"
    if saved and files.has_contents(saved):
        try:
            result.load(saved)
        except ValueError as error:
            raise ValueError(
                f"--json is {saved}, which exists and is not a result that this version reads;"
                f" {remedy}"
            ) from error
    if chart and files.has_contents(chart) and not files.is_chart(chart):
        raise ValueError(f"--plot is {chart}, which exists and is not a chart; {remedy}")


def _tasks(args: argparse.Namespace, has_gpu: bool) -> list[Task]:
    swept = [family for family in FAMILIES.values() if family.sweep]
    families = [FAMILIES[args.benchmark]] if args.benchmark else swept
    return [flags.task_of(family, args, has_gpu) for family in families]


def _bench(args: argparse.Namespace, device: torch.device) -> result.Result:
    has_gpu, notes = target_of(device).is_gpu, Console(stderr=True, highlight=False)
    tasks = [] if args.benchmark == HOST else _tasks(args, has_gpu)
    if not has_gpu:
        notes.print(_NO_GPU)

    def keep(found: result.Result) -> None:
        if args.json:
            result.save(found, args.json)

    if args.benchmark != HOST:
        return measure.run(tasks, device, notes, keep)
    keep(found := host.run(device))
    return found


def _warm_up(args: argparse.Namespace, device: torch.device) -> None:
    step, limits = warm_up.step_of(args, device)
    count = foveal.warm_up(step, limits, device=device, workers=args.workers)
    if target_of(device).is_gpu:
        print(f"{count} binaries are in {triton.knobs.cache.dir}")
    else:
        print("No GPU: the calls are valid, and there is nothing to compile.")


def _run(args: argparse.Namespace) -> int:
    console = Console()
    device = (
        torch.device("cuda", torch.cuda.current_device())
        if torch.cuda.is_available()
        else torch.device("cpu")
    )
    if args.command == "info":
        info.show(device, console)
        return 0
    if args.command == "warm-up":
        _warm_up(args, device)
        return 0
    if args.command == "bench":
        _settle_bench(args)
    _check_outputs(args)
    found = result.load(args.file) if args.command == "report" else _bench(args, device)
    if getattr(args, "markdown", False):
        print(report.markdown(found))
    else:
        report.show(found, console)
    if getattr(args, "plot", None):
        report.plot(found, args.plot)
    return 0 if result.is_correct(found) else 1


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


if __name__ == "__main__":
    sys.exit(main())
