"""The flags of `bench` that choose cases, and the jobs that they stand for."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from foveal.bench.cases import LENGTHS, Grid, Job
from foveal.bench.draws import drawn_cases
from foveal.bench.family import Family, Flag, Task, choices, numbers, switch
from foveal.cache.indices import MAX_KEYS, MAX_REQUESTS
from foveal.runtime import settings
from foveal.runtime.backends import BACKENDS

_CPU_BATCH = 4  # of a swept case, which may have three chunks


def _variant_flags(family: Family) -> dict[str, Flag]:
    return {
        **family.flags,
        "--lengths": choices(LENGTHS, "default: equal"),
        "--backend": choices(("auto", *BACKENDS), "default: FOVEAL_BACKEND, or auto"),
        "--spaced": switch("put an ordinary kernel between the calls"),
    }


def _is_given(args: argparse.Namespace, flag: str) -> bool:
    return bool(vars(args).get(flag.removeprefix("--").replace("-", "_")))


def add_flags(parser: argparse.ArgumentParser, family: Family) -> None:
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
    for flag, keywords in flags.items():
        parser.add_argument(flag, **keywords)


def _groups(family: Family, args: argparse.Namespace) -> Mapping[str, Sequence[Grid]]:
    """The published groups that are asked for, or else a nameless one of the flags' variants."""
    if not (args.full or args.group):
        return {"": [Grid(family.variants(args), *family.shapes)]}
    for flag in _variant_flags(family):
        if _is_given(args, flag):
            chooser = "--group" if args.group else "--full"
            raise ValueError(f"{chooser} chooses the variants itself; drop it or {flag}")
    wanted = args.group or family.groups
    return {name: grids for name, grids in family.groups.items() if name in wanted}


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
    rivals = tuple(peer.name for peer in family.peers if not peer.only_moves_bytes)
    return [
        Job(cases[number - 1], backend, peers=rivals, number=number)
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
            combinations = itertools.product(backends, variants, *shapes)
            jobs += [
                Job(
                    case._replace(batch=batch, keys=keys),
                    backend,
                    name,
                    grid.if_it_fits,
                    grid.peers,
                )
                for backend, case, batch, keys in combinations
            ]
    return jobs


def jobs_of(family: Family, args: argparse.Namespace, has_gpu: bool) -> list[Job]:
    is_sweep = vars(args).get("sweep") is not None
    jobs = (_swept_jobs if is_sweep else _grid_jobs)(family, args, has_gpu)
    for job in jobs:
        family.check(job.case)
    return list(dict.fromkeys(jobs))


def task_of(family: Family, args: argparse.Namespace, has_gpu: bool) -> Task:
    peers = [peer for peer in family.peers if not peer.flag or _is_given(args, peer.flag)]
    return Task(family, jobs_of(family, args, has_gpu), peers)
