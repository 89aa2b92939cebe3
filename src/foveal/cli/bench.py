"""`foveal bench` and `foveal report`: their flags, the jobs that those select, and the run."""

import argparse
import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from foveal.bench import FAMILIES, host, measure, report, result
from foveal.bench.family import (
    LENGTHS,
    Family,
    Flag,
    Grid,
    Job,
    Task,
    choices,
    drawn_cases,
    numbers,
    switch,
)
from foveal.bench.result import (
    CHART_STARTS,
    ENGINE,
    HOST,
    has_contents,
    is_chart,
    is_same,
    is_writable,
)
from foveal.cli import bench_engine
from foveal.ops.batch import MAX_KEYS, MAX_REQUESTS
from foveal.runtime import settings
from foveal.runtime.backends import BACKENDS
from foveal.runtime.target import target_of

_CPU_BATCH = 4  # a swept case's largest batch without a GPU; it may have three chunks


def _variant_flags(family: Family) -> dict[str, Flag]:
    return {
        **family.flags,
        "--lengths": choices(LENGTHS, "default: equal"),
        "--backend": choices(("auto", *BACKENDS), "default: FOVEAL_BACKEND, or auto"),
        "--spaced": switch("put an ordinary kernel between the calls"),
    }


def _is_given(args: argparse.Namespace, flag: str) -> bool:
    return bool(vars(args).get(flag.removeprefix("--").replace("-", "_")))


def _add_flags(parser: argparse.ArgumentParser, family: Family) -> None:
    parser.description = "Every combination of the values given is checked and timed."
    batches, keys = (" ".join(map(str, sizes)) for sizes in family.shapes)
    flags = {
        "--batch": numbers(1, MAX_REQUESTS, f"default: {batches}"),
        "--keys": numbers(1, MAX_KEYS, f"mean length; default: {keys}"),
        **_variant_flags(family),
        "--full": switch("the cases of the published tables"),
        "--group": choices(tuple(family.groups), "only these groups of the published cases"),
    }
    if count := sum(draw.cases for draw in family.sweep):
        about = f"{count} random shapes against the best peer, or those with these numbers"
        flags["--sweep"] = numbers(1, count, about) | {"nargs": "*"}
    for peer in family.peers:
        if peer.flag:
            flags[peer.flag] = switch(f"also time {peer.name}, which compiles for minutes")
    for flag, keywords in (flags | _FILE_FLAGS).items():
        parser.add_argument(flag, **keywords)


def _groups(family: Family, args: argparse.Namespace) -> Mapping[str, Sequence[Grid]]:
    """The published groups that were asked for, or else one unnamed group from the flags."""
    if not (args.full or args.group):
        return {"": [Grid(family.variants(args), *family.shapes)]}
    for flag in _variant_flags(family):
        if _is_given(args, flag):
            chooser = "--group" if args.group else "--full"
            raise ValueError(f"{chooser} chooses the variants itself; drop it or {flag}")
    wanted = args.group or family.groups
    return {name: grids for name, grids in family.groups.items() if name in wanted}


def _rivals(family: Family) -> tuple[str, ...]:
    return tuple(peer.name for peer in family.peers if not peer.only_moves_bytes)


def _swept_jobs(family: Family, args: argparse.Namespace, has_gpu: bool) -> list[Job]:
    for flag in "--batch", "--keys", "--full", "--group", *_variant_flags(family):
        if flag != "--backend" and _is_given(args, flag):
            raise ValueError(f"--sweep chooses the cases itself; drop it or {flag}")
    cases: list[Any] = drawn_cases(family.sweep)
    if not has_gpu:
        keys = family.cpu_shapes[1][0]
        cases = [
            family.without_gpu(x._replace(batch=min(x.batch, _CPU_BATCH), keys=keys)) for x in cases
        ]
    return [
        Job(cases[number - 1], backend, peers=_rivals(family), number=number)
        for backend in vars(args).get("backend") or [settings.default_backend()]
        for number in args.sweep or range(1, len(cases) + 1)
    ]


def _grid_jobs(family: Family, args: argparse.Namespace, has_gpu: bool) -> list[Job]:
    jobs = []
    for name, grids in _groups(family, args).items():
        for grid in grids:
            if grid.backend and not has_gpu:
                continue
            backends = args.backend or [grid.backend or settings.default_backend()]
            is_cut = name and not has_gpu
            variants = map(family.without_gpu, grid.variants) if is_cut else grid.variants
            batches, lengths = (grid.batches, grid.keys) if has_gpu else family.cpu_shapes
            shapes = args.batch or batches, args.keys or lengths
            for backend, variant, batch, keys in itertools.product(backends, variants, *shapes):
                case = variant._replace(batch=batch, keys=keys)
                jobs.append(Job(case, backend, name, grid.if_it_fits, grid.peers))
    return jobs


def jobs_of(family: Family, args: argparse.Namespace, has_gpu: bool) -> list[Job]:
    is_sweep = vars(args).get("sweep") is not None
    jobs = (_swept_jobs if is_sweep else _grid_jobs)(family, args, has_gpu)
    for job in jobs:
        family.check(job.case)
    return list(dict.fromkeys(jobs))


def _replayed_tasks(path: Path) -> list[Task]:
    """A recording is replayed as a sweep, whose cases are its calls."""
    saved, tasks = result.load(path), []
    if not (calls := saved.get("calls") if saved["benchmark"] == ENGINE else None):
        raise ValueError(f"--replay is {path}, which has no calls; run bench engine with --record")
    for name in dict.fromkeys(call["family"] for call in calls):
        family, backend = FAMILIES[name], settings.default_backend()
        cases = [result.case_of(saved, call) for call in calls if call["family"] == name]
        for case in cases:
            family.check(case)
        jobs = [
            Job(case, backend, if_it_fits=True, peers=_rivals(family), number=number)
            for number, case in enumerate(cases, 1)
        ]
        tasks.append(Task(family, jobs, [peer for peer in family.peers if not peer.flag]))
    return tasks


def task_of(family: Family, args: argparse.Namespace, has_gpu: bool) -> Task:
    peers = [peer for peer in family.peers if not peer.flag or _is_given(args, peer.flag)]
    return Task(family, jobs_of(family, args, has_gpu), peers)


_NO_GPU = "No GPU: running on the PyTorch reference. These times say nothing of the kernels."


def _output_path(text: str) -> Path:
    """Check the path before the benchmark runs, so that a mistake does not lose its results."""
    path = Path(text)
    if not is_writable(path):
        raise argparse.ArgumentTypeError(
            f"cannot write {text}; name a plain, writable file in a folder that exists"
        )
    return path


def _plot_path(text: str) -> Path:
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("it needs matplotlib; pip install matplotlib")
    if Path(text).suffix.lower() not in CHART_STARTS:
        raise argparse.ArgumentTypeError(
            f"{text} is not a picture; end it in one of {tuple(CHART_STARTS)}"
        )
    return _output_path(text)


_FILE_FLAGS: dict[str, Flag] = {
    "--json": {"type": _output_path, "metavar": "FILE", "help": "save the result"},
    "--plot": {"type": _plot_path, "metavar": "FILE", "help": "draw a chart"},
}


def add_bench_arguments(parser: argparse.ArgumentParser) -> None:
    # A family's parser would overwrite these with its defaults, so they have names of their own.
    parser.add_argument(
        "--sweep", action="store_true", dest="all_sweep", help="the sweeps of all the families"
    )
    about = "the calls that bench engine --record saved"
    parser.add_argument("--replay", type=Path, dest="all_replay", metavar="FILE", help=about)
    for flag, keywords in _FILE_FLAGS.items():
        parser.add_argument(flag, dest=f"all_{flag[2:]}", **keywords)
    families = parser.add_subparsers(dest="benchmark")
    for name, family in FAMILIES.items():
        _add_flags(families.add_parser(name, help=family.title, allow_abbrev=False), family)
    times = families.add_parser(HOST, help="the host's time for one eager call of each op")
    about = "a whole model in vLLM, beside its default back end"
    engine = families.add_parser(ENGINE, help=about, allow_abbrev=False)
    bench_engine.add_arguments(engine)
    for other in times, engine:
        other.add_argument("--json", **_FILE_FLAGS["--json"])


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path)
    parser.add_argument("--markdown", action="store_true", help="print the tables in Markdown")
    parser.add_argument("--plot", **_FILE_FLAGS["--plot"])


def _settle_bench(args: argparse.Namespace) -> None:
    """Apply the flags given without a family, which belong to a replay or the whole sweep."""
    given = {name: getattr(args, f"all_{name}") for name in ("sweep", "replay", "json", "plot")}
    if given["replay"] and (other := args.benchmark or "--sweep" * given["sweep"]):
        raise ValueError(f"--replay chooses the cases itself; drop it or {other}")
    if args.benchmark:
        for name in filter(given.get, given):
            raise ValueError(f"--{name} comes before {args.benchmark}; pass it after")
    elif given["sweep"] or given["replay"]:
        vars(args).update(given, sweep=[])
    else:
        names = *FAMILIES, HOST, ENGINE
        raise ValueError(f"bench has nothing to run; pass --sweep, --replay, or one of {names}")


def _check_outputs(args: argparse.Namespace) -> None:
    """A result may replace only a result, and a chart only a chart."""
    saved, chart = vars(args).get("json"), vars(args).get("plot")
    for name, other in ("--json", saved), ("the result to show", vars(args).get("file")):
        if chart and other and is_same(chart, other):
            raise ValueError(f"--plot is {chart}, the same file as {name}; name another")
    if saved and (replayed := vars(args).get("replay")) and is_same(saved, replayed):
        raise ValueError(f"--json is {saved}, the same file as --replay; name another")
    remedy = "name another file, or delete that one"
    if saved and has_contents(saved):
        try:
            result.load(saved)
        except ValueError as error:
            raise ValueError(
                f"--json is {saved}, which exists and is not a result that this version reads;"
                f" {remedy}"
            ) from error
    if chart and has_contents(chart) and not is_chart(chart):
        raise ValueError(f"--plot is {chart}, which exists and is not a chart; {remedy}")


def _tasks(args: argparse.Namespace, has_gpu: bool) -> list[Task]:
    if args.all_replay:
        return _replayed_tasks(args.all_replay)
    swept = [family for family in FAMILIES.values() if family.sweep]
    families = [FAMILIES[args.benchmark]] if args.benchmark else swept
    return [task_of(family, args, has_gpu) for family in families]


def _bench(args: argparse.Namespace, device: torch.device) -> result.Result:
    has_gpu, notes = target_of(device).is_gpu, Console(stderr=True, highlight=False)
    tasks = [] if args.benchmark in (HOST, ENGINE) else _tasks(args, has_gpu)
    if not has_gpu:
        notes.print(_NO_GPU)

    def keep(found: result.Result) -> None:
        if args.json:
            result.save(found, args.json)

    if args.benchmark == ENGINE:
        return bench_engine.run(args, device, notes, keep)
    if args.benchmark != HOST:
        return measure.run(tasks, device, notes, keep)
    keep(found := host.run(device))
    return found


def run(args: argparse.Namespace, device: torch.device) -> int:
    """Run `bench` or `report`. Returns 1 if one of Foveal's outputs was wrong."""
    if args.command == "bench":
        _settle_bench(args)
    _check_outputs(args)
    found = result.load(args.file) if args.command == "report" else _bench(args, device)
    if getattr(args, "markdown", False):
        print(report.markdown(found))
    else:
        report.show(found, Console())
    if getattr(args, "plot", None):
        report.plot(found, args.plot)
    return 0 if result.is_correct(found) else 1
