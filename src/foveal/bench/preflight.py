"""What is settled before any timing, so that a case that cannot be served costs no results."""

import functools
import os
from collections.abc import Sequence

import torch
from rich.console import Console
from rich.progress import track

import foveal
from foveal.bench.cases import Case, Job
from foveal.bench.family import Family


def note(console: Console, text: str) -> None:
    console.print(text, markup=False, soft_wrap=True)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def that_fit(jobs: Sequence[Job], device: torch.device, console: Console) -> list[Job]:
    free, found = _free_bytes(device), []
    for job in jobs:
        needed = max(case.needed_bytes() for case in (job.case, *job.case.baselines().values()))
        problem = f"needs about {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} are free"
        if needed <= free:
            found.append(job)
        elif job.if_it_fits:
            note(console, f"{job.case} is skipped: it {problem}.")
        else:
            raise ValueError(f"{job.case} {problem}; lower --batch, --keys or another size")
    return found


def with_backends(
    family: Family, jobs: Sequence[Job], device: torch.device, console: Console
) -> list[Job]:
    """The jobs with the back ends that serve them, found with a small call of each variant."""

    @functools.cache
    def backend_of(case: Case, requested: str) -> str:
        keywords = family.make_inputs(case, device).keywords()
        return foveal.plan(family.op, **keywords, backend=requested).backend

    chosen = (
        job._replace(backend=backend_of(job.case.small(), job.backend))
        for job in track(jobs, "Compiling", console=console, transient=True)
    )
    return list(dict.fromkeys(chosen))
