"""What is settled before any timing, so that a case that cannot be served costs no results."""

import contextlib
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
from rich.console import Console
from rich.progress import Progress

from foveal.bench.cases import Case, Job
from foveal.bench.dispatch import Request, requests_of
from foveal.bench.family import Family, Task
from foveal.bench.peers import Peer
from foveal.runtime.launch import Variant
from foveal.runtime.target import target_of
from foveal.runtime.workers import fill_disk_cache

_MOST_WORKERS = 16  # each imports PyTorch
_CPU = torch.device("cpu")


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


def _workers() -> int:
    return min(len(os.sched_getaffinity(0)), _MOST_WORKERS)


def requests_for(family: Family, job: Job, device: torch.device) -> list[Request]:
    """All that a job's row calls, at its full size. The first is its own call."""
    op, on_meta = partial(family.op, backend=job.backend), family.runs_on_meta
    source = _CPU if on_meta else device  # of the random numbers

    def of(case: Case) -> list[Request]:
        inputs, drawing = requests_of(lambda: family.make_inputs(case, source), on_meta)
        return requests_of(lambda: family.bind(op, inputs)(), on_meta)[1] + drawing

    return [request for case in (job.case, *job.case.baselines().values()) for request in of(case)]


def _compile(variants: Sequence[Variant], console: Console) -> None:
    """Into Triton's cache. A single one is left to this process."""
    if min(_workers(), len(variants)) > 1:
        if not console.is_terminal:
            note(console, f"Compiling {len(variants)} binaries, unless they are in Triton's cache.")
        with Progress(console=console, transient=True) as bars:
            bar = bars.add_task("Compiling", total=len(variants))
            fill_disk_cache(variants, _workers(), partial(bars.advance, bar))


def with_backends(tasks: Sequence[Task], device: torch.device, console: Console) -> list[Task]:
    """The same, with the back end that serves each job. All their binaries are then built."""
    target = target_of(device)
    calls = [{job: requests_for(task.family, job, device) for job in task.jobs} for task in tasks]
    requests = [request for jobs in calls for some in jobs.values() for request in some]
    variants = dict.fromkeys(x for request in requests for x in request.choice(target).variants)
    _compile(list(variants), console)

    def served(job: Job, requests: Sequence[Request]) -> Job:
        own, *_ = (request.choice(target, must_build=True) for request in requests)
        return job._replace(backend=own.backend)

    return [
        task._replace(jobs=list(dict.fromkeys(map(served, jobs, jobs.values()))))
        for task, jobs in zip(tasks, calls, strict=True)
    ]


def compile_peers(task: Task, device: torch.device) -> None:
    """Triton's compiler lets other threads run, so these peers' first calls are made at once."""
    room = _free_bytes(device) // (2 * _workers())

    def call(peer: Peer, case: Case) -> None:
        with contextlib.suppress(Exception):  # its row meets the same error, and reports it
            peer.prepare([task.family.make_inputs(case, device)])[0]()

    calls = dict.fromkeys(
        (peer, case)
        for peer in task.peers
        for job in task.jobs
        if peer.is_triton and job.wants(peer.name) and (case := peer.nearest(job.case))
        if case.needed_bytes() <= room
    )
    with ThreadPoolExecutor(_workers()) as threads:
        list(threads.map(lambda pair: call(*pair), calls))
