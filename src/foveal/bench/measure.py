"""`bench`: check and time each case, for Foveal and for its peers."""

import functools
import gc
import os
import platform
from collections.abc import Callable, Sequence
from functools import partial

import torch
import triton
from rich.console import Console
from rich.progress import track

import foveal
from foveal._runtime.target import target_of
from foveal.bench import timing
from foveal.bench.accuracy import Expected, judge
from foveal.bench.cases import Case, Inputs, Job, copy_of
from foveal.bench.family import Family
from foveal.bench.peers import Attend, Peer, Prepare, each, find_peers
from foveal.bench.result import SCHEMA, Result, Row

_HUGE_BYTES = 8 << 30  # a call that reads so much takes 2 ms or more


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _note(console: Console, text: str) -> None:
    console.print(text, markup=False, soft_wrap=True)


def _that_fit(jobs: Sequence[Job], device: torch.device, console: Console) -> list[Job]:
    free, found = _free_bytes(device), []
    for job in jobs:
        needed = max(case.needed_bytes() for case in (job.case, *job.case.baselines().values()))
        problem = f"needs about {needed / 2**30:.0f} GiB, and {free / 2**30:.0f} are free"
        if needed <= free:
            found.append(job)
        elif job.if_it_fits:
            _note(console, f"{job.case} is skipped: it {problem}.")
        else:
            raise ValueError(
                f"{job.case} {problem}; lower --batch, --keys, --tokens or --page-size"
            )
    return found


def _with_backends(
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


def _us(case: Case, attends: Sequence[Attend], device: torch.device, in_graph: bool) -> float:
    spacer = torch.zeros(1, device=device)

    def call(attend: Attend) -> None:
        attend()
        if case.spaced:
            spacer.add_(1)

    def finished() -> None:  # the reference reads lengths on the host, so no graph can hold it
        call(attends[0])
        spacer.item()

    if not in_graph:
        return timing.host_us([finished], 1, 3)[0]
    clock = timing.long_graph_us if case.least_bytes() >= _HUGE_BYTES else timing.graph_us
    return clock([partial(call, attend) for attend in attends])


class _Bench:
    """Makes rows. What several share is timed once, and one case's inputs exist at a time."""

    def __init__(
        self, family: Family, peers: Sequence[Peer], device: torch.device, console: Console
    ) -> None:
        self._family, self._peers, self._device, self._console = family, peers, device, console
        self._is_gpu = target_of(device).is_gpu
        self._timed: dict[tuple[Case, str | Peer], Row] = {}
        self._case: Case | None = None
        self._copies: list[Inputs] = []
        self._expected: Expected | None = None

    def release(self) -> None:
        was_huge = self._case is not None and self._case.least_bytes() >= _HUGE_BYTES
        self._case, self._copies, self._expected = None, [], None
        if was_huge:  # the next case has no room for what a cycle in a peer keeps alive
            gc.collect()
        if self._device.type == "cuda":
            torch.cuda.empty_cache()

    def _draw(self, case: Case, in_graph: bool) -> tuple[list[Inputs], Expected]:
        if self._expected is None or self._case != case.drawn():
            self.release()
            self._case = case.drawn()
            self._copies = [self._family.make_inputs(self._case, self._device)]
            self._expected = self._family.expected(self._copies[0])
        count = timing.cold_copies(case.least_bytes()) if in_graph else 1
        is_cold = timing.is_cold(case.least_bytes())  # its calls then differ only in their outputs
        while len(self._copies) < count:
            self._copies.append(self._copies[0] if is_cold else copy_of(self._copies[0]))
        return [inputs._replace(case=case) for inputs in self._copies[:count]], self._expected

    def _measure(self, case: Case, prepare: Prepare, in_graph: bool) -> Row:
        copies, expected = self._draw(case, in_graph)
        attends = prepare(copies)
        us = _us(case, attends, self._device, in_graph)
        return {
            **case._asdict(),
            "us": round(us, 2),
            "gb_s": round(case.least_bytes() / us / 1e3, 2),
            "tflop_s": round(case.flops() / us / 1e6, 4),
            **judge(expected, [attend() for attend in attends]),
        }

    def _ours(self, case: Case, backend: str) -> Row:
        def prepare(inputs: Inputs) -> Attend:
            keywords = inputs.keywords()
            return partial(self._family.op, **keywords, out=inputs.new_out(), backend=backend)

        if (case, backend) not in self._timed:
            in_graph = self._is_gpu and backend != "reference"
            self._timed[case, backend] = self._measure(case, each(prepare), in_graph)
        return self._timed[case, backend]

    def _theirs(self, case: Case, peer: Peer) -> Row:
        """Empty if the peer fails."""
        if (case, peer) not in self._timed:
            try:
                self._timed[case, peer] = self._measure(case, peer.prepare, self._is_gpu)
            except Exception as error:  # another library's limits must not cost the run
                _note(self._console, f"{peer.name} is not timed on {case}: {error!r}")
                self._timed[case, peer] = {}
        return self._timed[case, peer]

    def row(self, job: Job) -> Row | None:
        """None for a case that may be skipped, and proves too large."""
        case, backend = job.case, job.backend
        try:
            ours = self._ours(case, backend)
            peers = {
                peer.name: timed
                for peer in self._peers
                if (nearest := peer.nearest(case)) and (timed := self._theirs(nearest, peer))
            }
            baselines = {name: self._ours(x, backend) for name, x in case.baselines().items()}
        except torch.OutOfMemoryError:
            if not job.if_it_fits:
                raise
            _note(self._console, f"{case} is skipped: it ran out of memory.")
            return None
        row = {"group": job.group, "backend": backend, **ours}
        return {**row, "baselines": baselines, "peers": peers}


def _host_times(family: Family, job: Job, device: torch.device) -> dict[str, float]:
    case = family.host_case(job.case)
    if case is None or job.backend == "reference":
        return {}
    inputs, one = family.make_inputs(case, device), torch.ones(1, device=device)
    attend = partial(family.op, **inputs.keywords(), backend=job.backend)
    calls: dict[str, timing.Call] = {
        family.op.__name__: attend,
        f"{family.op.__name__} with out=": partial(attend, out=inputs.new_out()),
        "torch's add_, for scale": partial(one.add_, 1),
    }
    times = timing.host_us(list(calls.values()))
    return {name: round(us, 1) for name, us in zip(calls, times, strict=True)}


def _empty_result(family: Family, peers: dict[Peer, str], device: torch.device) -> Result:
    is_gpu = target_of(device).is_gpu
    versions = {module.__name__: module.__version__ for module in (foveal, torch, triton)}
    return {
        "schema": SCHEMA,
        "benchmark": family.name,
        "device": torch.cuda.get_device_name(device) if is_gpu else f"CPU ({platform.machine()})",
        "versions": versions | {peer.name: version for peer, version in peers.items()},
        "read_ceiling_gb_s": round(timing.read_ceiling_gb_s(), 1) if is_gpu else None,
        "host_us": {},
        "rows": [],
    }


def _progress(job: Job, row: Row) -> str:
    times = {job.backend: row, **row["baselines"], **row["peers"]}
    return f"{job.case}: " + ", ".join(
        f"{name} {timed['us']:.1f} us" + " WRONG" * (not timed["correct"])
        for name, timed in times.items()
    )


def run(
    family: Family,
    jobs: Sequence[Job],
    wanted_peers: Sequence[Peer],
    device: torch.device,
    console: Console,
    keep: Callable[[Result], None],
) -> Result:
    """`keep` gets the result whenever it has grown, so a run that is cut short loses little."""
    target = target_of(device)
    peers, notes = find_peers(wanted_peers, target, [job.case for job in jobs])
    for note in notes:
        _note(console, note)
    # All choices come first, so that a case that cannot be served costs no results.
    jobs = _with_backends(family, _that_fit(jobs, device, console), device, console)
    result = _empty_result(family, peers, device)
    bench = _Bench(family, list(peers), device, console)
    for nth, job in enumerate(track(jobs, "Checking and timing", console=console, transient=True)):
        row = bench.row(job)
        bench.release()
        if row is not None:
            result["rows"].append(row)
            keep(result)
            if not console.is_terminal:
                _note(console, f"{nth + 1}/{len(jobs)}: {_progress(job, row)}")
    if not result["rows"]:
        raise ValueError("every case was skipped; lower --batch or --keys")
    if target.is_gpu:
        result["host_us"] = _host_times(family, jobs[0], device)
        keep(result)
    return result
