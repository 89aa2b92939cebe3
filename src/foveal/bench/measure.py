"""Check and time each case, for Foveal and for its peers.

Memory, back ends and compilation are settled first, so that a case that cannot be served stops the
run before any timing is lost.
"""

import contextlib
import gc
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import torch
from rich.console import Console
from rich.progress import Progress, track

from foveal.bench import timing
from foveal.bench.family import (
    Attend,
    Case,
    Family,
    Inputs,
    Job,
    Peer,
    Prepare,
    Task,
    copy_of,
    each,
    find_peers,
    without_modes,
)
from foveal.bench.result import SWEEP, Result, Row, new_result
from foveal.runtime.launch import Variant
from foveal.runtime.probe import Request, requests_of
from foveal.runtime.target import target_of
from foveal.runtime.warm_up import default_workers
from foveal.runtime.workers import fill_disk_cache

_CPU = torch.device("cpu")


def note(console: Console, text: str) -> None:
    console.print(text, markup=False, soft_wrap=True)


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def that_fit(jobs: Sequence[Job], device: torch.device, console: Console) -> list[Job]:
    """The jobs that fit in memory. Any other is skipped if it may be, and otherwise raises."""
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


def requests_for(family: Family, job: Job, device: torch.device) -> list[Request]:
    """All the op calls that a job's row makes, at full size. The timed call comes first."""
    op, on_meta = partial(family.op, backend=job.backend), family.runs_on_meta
    source = _CPU if on_meta else device  # where the random generator lives

    def of(case: Case) -> list[Request]:
        inputs, drawing = requests_of(lambda: family.make_inputs(case, source), on_meta)
        return requests_of(lambda: family.bind(op, inputs)(), on_meta)[1] + drawing

    return [request for case in (job.case, *job.case.baselines().values()) for request in of(case)]


def _compile(variants: Sequence[Variant], console: Console) -> None:
    """Compile into Triton's disk cache in worker processes, unless there is just one binary."""
    if min(default_workers(), len(variants)) > 1:
        if not console.is_terminal:
            note(console, f"Compiling {len(variants)} binaries, unless they are in Triton's cache.")
        with Progress(console=console, transient=True) as bars:
            bar = bars.add_task("Compiling", total=len(variants))
            fill_disk_cache(variants, default_workers(), partial(bars.advance, bar))


def with_backends(tasks: Sequence[Task], device: torch.device, console: Console) -> list[Task]:
    """Build the tasks' binaries, and give each job the name of the back end that serves it."""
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
    """Make the Triton peers' first calls in threads, since Triton's compiler releases the GIL."""
    room = _free_bytes(device) // (2 * default_workers())

    def call(peer: Peer, case: Case) -> None:
        with contextlib.suppress(Exception):  # the error recurs in its row, and is reported there
            peer.prepare([task.family.make_inputs(case, device)])[0]()

    calls = dict.fromkeys(
        (peer, case)
        for peer in task.peers
        for job in task.jobs
        if peer.is_triton and job.wants(peer.name) and (case := peer.nearest(job.case))
        if case.needed_bytes() <= room
    )
    with ThreadPoolExecutor(default_workers()) as threads:
        list(threads.map(lambda pair: call(*pair), calls))


# Checking and timing.


_HUGE_BYTES = 8 << 30  # a call that reads so much takes 2 ms or more


class _Entry(NamedTuple):
    """Something to time."""

    case: Case
    by: str | Peer  # a back end of Foveal's, or a peer


class _Ready(NamedTuple):
    attends: list[Attend]  # a call for each copy of the inputs
    calls: list[timing.Call]  # the same calls as they are timed, with any spacer kernel
    expected: Any
    fields: Row  # the row's fields that are known before the timing


def _peak_bytes(prepare: Prepare, inputs: Inputs, device: torch.device) -> int:
    """The peak memory of one call beyond its inputs, including its output and preparation."""
    before = torch.cuda.memory_allocated(device)
    torch.cuda.reset_peak_memory_stats(device)
    gc.disable()  # garbage that was freed during the call would hide some of its memory
    try:
        prepare([inputs])[0]()
    finally:
        gc.enable()
    return torch.cuda.max_memory_allocated(device) - before


def _spaced(case: Case, attends: Sequence[Attend], device: torch.device) -> list[timing.Call]:
    spacer = torch.zeros(1, device=device)

    def call(attend: Attend) -> None:
        attend()
        if case.spaced:
            spacer.add_(1)

    return [partial(call, attend) for attend in attends]


def _us(case: Case, calls: Sequence[timing.Call], device: torch.device, in_graph: bool) -> float:
    probe = torch.zeros(1, device=device)

    def finished() -> None:  # the reference reads lengths on the host, so no graph can hold it
        calls[0]()
        probe.item()

    if not in_graph:
        return timing.host_us([finished], 1, 3)[0]
    return (timing.long_graph_us if case.least_bytes() >= _HUGE_BYTES else timing.graph_us)(calls)


class _Bench:
    """Measures rows. A shared entry is timed once, and one case's inputs exist at a time."""

    def __init__(
        self, family: Family, peers: Sequence[Peer], device: torch.device, console: Console
    ) -> None:
        self._family, self._peers, self._device, self._console = family, peers, device, console
        self._is_gpu = target_of(device).is_gpu
        self._timed: dict[_Entry, Row] = {}
        self._case: Case | None = None
        self._copies: list[Inputs] = []
        self._expected: Any = None

    def release(self) -> None:
        was_huge = self._case is not None and self._case.least_bytes() >= _HUGE_BYTES
        self._case, self._copies, self._expected = None, [], None
        if was_huge:  # a peer's reference cycle may hold memory
            gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _draw(self, case: Case, in_graph: bool) -> tuple[list[Inputs], Any]:
        if self._expected is None or self._case != without_modes(case):
            self.release()
            self._case = without_modes(case)
            self._copies = [self._family.make_inputs(self._case, self._device)]
            self._expected = self._family.expected(self._copies[0])
        count = timing.cold_copies(case.least_bytes()) if in_graph else 1
        is_cold = timing.is_cold(case.least_bytes())  # its calls then differ only in their outputs
        while len(self._copies) < count:
            self._copies.append(self._copies[0] if is_cold else copy_of(self._copies[0]))
        return [inputs._replace(case=case) for inputs in self._copies[:count]], self._expected

    def _is_in_graph(self, entry: _Entry) -> bool:
        return self._is_gpu and entry.by != "reference"

    def _ready(self, entry: _Entry) -> _Ready:
        family, (case, by) = self._family, entry
        copies, expected = self._draw(case, self._is_in_graph(entry))
        if isinstance(by, Peer):
            prepare = by.prepare
        else:
            prepare = each(partial(family.bind, partial(family.op, backend=by)))
        fields = {}
        if family.is_compute_bound and self._is_gpu:
            fields["peak_bytes"] = _peak_bytes(prepare, copies[0], self._device)
        attends = prepare(copies)
        return _Ready(attends, _spaced(case, attends, self._device), expected, fields)

    def _figures(self, case: Case, ready: _Ready, us: float) -> Row:
        return {
            **case._asdict(),
            "us": round(us, 2),
            "gb_s": round(case.least_bytes() / us / 1e3, 2),
            "tflop_s": round(case.flops() / us / 1e6, 4),
            **ready.fields,
            **self._family.judge(ready.expected, [attend() for attend in ready.attends]),
        }

    @contextlib.contextmanager
    def _sparing_peers(self, entry: _Entry) -> Iterator[None]:
        """Report a peer's exception and go on, so that its limits do not end the run."""
        try:
            yield
        except Exception as error:
            if not isinstance(entry.by, Peer):
                raise
            note(self._console, f"{entry.by.name} is not timed on {entry.case}: {error!r}")

    def _alone(self, entry: _Entry) -> Row:
        """Time one entry, or reuse its earlier time. The row is empty if a peer fails."""
        if entry not in self._timed:
            found: Row = {}
            with self._sparing_peers(entry):
                ready = self._ready(entry)
                us = _us(entry.case, ready.calls, self._device, self._is_in_graph(entry))
                found = self._figures(entry.case, ready, us)
            self._timed[entry] = found
        return self._timed[entry]

    def _in_turns(self, entries: Sequence[_Entry]) -> dict[_Entry, Row]:
        """Time the entries in turns, and reuse no earlier time. Peers that fail are left out."""
        readies, graphs, found = {}, {}, {}
        for entry in entries:
            with self._sparing_peers(entry):
                readies[entry] = ready = self._ready(entry)
                is_cold = timing.is_cold(entry.case.least_bytes())
                graphs[entry] = timing.turn_graph(ready.calls[:1] if is_cold else ready.calls)
        times = timing.in_turns(list(graphs.values()))
        for entry, us in zip(graphs, times, strict=True):
            with self._sparing_peers(entry):
                found[entry] = self._figures(entry.case, readies[entry], us)
        return found

    def row(self, job: Job) -> Row | None:
        """Measure a job. Returns None if it runs out of memory and may be skipped."""
        ours = _Entry(job.case, job.backend)
        peers = {
            peer.name: _Entry(nearest, peer)
            for peer in self._peers
            if job.wants(peer.name) and (nearest := peer.nearest(job.case))
        }
        baselines = {name: _Entry(x, job.backend) for name, x in job.case.baselines().items()}
        entries = ours, *peers.values(), *baselines.values()
        try:
            with timing.on_capture_stream(self._device):
                if self._family.is_compute_bound and self._is_in_graph(ours):
                    timed = self._in_turns(entries)
                else:
                    timed = {entry: self._alone(entry) for entry in entries}
        except torch.OutOfMemoryError:
            if not job.if_it_fits:
                raise
            note(self._console, f"{job.case} is skipped: it ran out of memory.")
            return None
        return {
            **({"family": self._family.name, "number": job.number} if job.number else {}),
            "group": job.group,
            "backend": job.backend,
            **timed[ours],
            "baselines": {name: timed[entry] for name, entry in baselines.items()},
            "peers": {name: timed[entry] for name, entry in peers.items() if timed.get(entry)},
        }


def _progress(job: Job, row: Row) -> str:
    times = {job.backend: row, **row["baselines"], **row["peers"]}
    return f"{job.case}: " + ", ".join(
        f"{name} {timed['us']:.1f} us" + " WRONG" * (not timed["correct"])
        for name, timed in times.items()
    )


def _rows(task: Task, device: torch.device, console: Console) -> Iterator[Row]:
    family, jobs, peers = task
    compile_peers(task, device)
    bench, title = _Bench(family, peers, device, console), f"Checking and timing {family.name}"
    for nth, job in enumerate(track(jobs, title, console=console, transient=True)):
        row = bench.row(job)
        bench.release()
        if row is not None:
            yield row
            if not console.is_terminal:
                note(console, f"{nth + 1}/{len(jobs)}: {_progress(job, row)}")


def run(
    tasks: Sequence[Task], device: torch.device, console: Console, keep: Callable[[Result], None]
) -> Result:
    """Measure one family's task, or all the tasks of a sweep.

    `keep` gets the result after each row, so a run that is cut short loses little.
    """
    target, versions, fitting = target_of(device), {}, []
    for family, jobs, wanted in tasks:
        named = [peer for peer in wanted if any(job.wants(peer.name) for job in jobs)]
        peers, notes = find_peers(named, target, [job.case for job in jobs])
        for line in dict.fromkeys(notes):
            note(console, line)
        versions.update(peers)
        fitting.append(Task(family, that_fit(jobs, device, console), list(peers)))
    benchmark = SWEEP if any(job.number for job in tasks[0].jobs) else tasks[0].family.name
    served = with_backends(fitting, device, console)
    result = new_result(benchmark, device)
    result["versions"] |= {peer.name: version for peer, version in versions.items()}
    if target.is_gpu:
        result["read_ceiling_gb_s"] = round(timing.read_ceiling_gb_s(), 1)
    for task in served:
        for row in _rows(task, device, console):
            result["rows"].append(row)
            keep(result)
    if not result["rows"]:
        raise ValueError("every case was skipped; lower --batch or --keys")
    return result
