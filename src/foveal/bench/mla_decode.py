"""`bench mla-decode`: check and time each case, for Foveal and for its peers."""

import functools
import os
import platform
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import triton
from rich.console import Console
from rich.progress import track

import foveal
from foveal._runtime.target import target_of
from foveal.bench import timing
from foveal.bench.accuracy import Output, judge
from foveal.bench.cases import SOFTMAX_SCALE, WIDTH, Case, Job
from foveal.bench.inputs import Inputs, make_inputs
from foveal.bench.peers import Peer, find_peers
from foveal.bench.result import SCHEMA, Result, Row
from foveal.mla import mla_decode

Prepare = Callable[[Inputs], Callable[[], Output]]


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _check_fits(case: Case, device: torch.device) -> None:
    """A cache is drawn in bfloat16 and then converted, and outputs are compared in float64."""
    keys = case.batch * (case.keys + case.page_size)
    needed = keys * (2 * WIDTH + case.key_bytes()) + case.rows * 16 * WIDTH
    if needed > (free := _free_bytes(device)):
        raise ValueError(
            f"{case.batch} x {case.keys} keys need about {needed / 2**30:.0f} GiB, and"
            f" {free / 2**30:.0f} are free; lower --batch, --keys, --tokens or --page-size"
        )


def _with_backends(jobs: Sequence[Job], device: torch.device, console: Console) -> list[Job]:
    """The jobs with the back ends that serve them, found with a small call of each variant."""

    @functools.cache
    def backend_of(case: Case, requested: str) -> str:
        keywords = make_inputs(case, device).keywords()
        return foveal.plan(mla_decode, **keywords, backend=requested).backend

    for job in jobs:
        _check_fits(job.case, device)
    chosen = (
        job._replace(backend=backend_of(job.case._replace(batch=1, keys=1), job.backend))
        for job in track(jobs, "Compiling", console=console, transient=True)
    )
    return list(dict.fromkeys(chosen))


def _foveal(backend: str, inputs: Inputs) -> Callable[[], Output]:
    return partial(foveal.mla_decode, **inputs.keywords(), out=inputs.new_out(), backend=backend)


def _measure(case: Case, prepare: Prepare, device: torch.device, in_graph: bool) -> Row:
    inputs = make_inputs(case, device)
    copies = timing.cold_copies(case.least_bytes()) if in_graph else 1
    decodes = [prepare(inputs), *(prepare(inputs.copy()) for _ in range(copies - 1))]
    spacer = torch.zeros(1, device=device)

    def call(decode: timing.Call) -> None:
        decode()
        if case.spaced:
            spacer.add_(1)

    def finished() -> None:  # the reference reads lengths on the host, so no graph can hold it
        call(decodes[0])
        spacer.item()

    us = (
        timing.graph_us([partial(call, x) for x in decodes])
        if in_graph
        else timing.host_us([finished], 1, 3)[0]
    )
    return {
        **case._asdict(),
        "us": round(us, 2),
        "gb_s": round(case.least_bytes() / us / 1e3, 2),
        "tflop_s": round(case.flops() / us / 1e6, 4),
        **judge(inputs, [decode() for decode in decodes]),
    }


def _rows(
    jobs: Sequence[Job], peers: Sequence[Peer], device: torch.device, console: Console
) -> list[Row]:
    """What several rows share is timed once."""
    is_gpu = target_of(device).is_gpu

    @functools.cache
    def ours(case: Case, backend: str) -> Row:
        return _measure(case, partial(_foveal, backend), device, is_gpu and backend != "reference")

    @functools.cache
    def theirs(case: Case, peer: Peer) -> Row | None:
        try:
            return _measure(case, peer.prepare, device, is_gpu)
        except Exception as error:  # another library's limits must not cost the run
            console.print(f"{peer.name} is not timed on {case}: {error!r}", markup=False)
            return None

    rows: list[Row] = []
    for case, backend, group in track(jobs, "Checking and timing", console=console, transient=True):
        row = {"group": group, "backend": backend, **ours(case, backend)}
        row["baselines"] = {name: ours(other, backend) for name, other in case.baselines().items()}
        row["peers"] = {
            peer.name: timed
            for peer in peers
            if (nearest := peer.nearest(case)) and (timed := theirs(nearest, peer))
        }
        rows.append(row)
        if not console.is_terminal:  # a log keeps the times of a run that is cut short
            times = {backend: row, **row["baselines"], **row["peers"]}
            text = ", ".join(f"{name} {timed['us']:.1f} us" for name, timed in times.items())
            console.print(f"{len(rows)}/{len(jobs)}: {case}: {text}", soft_wrap=True)
    return rows


def _host_times(backend: str, device: torch.device) -> dict[str, float]:
    inputs, one = make_inputs(Case(batch=4, keys=64), device), torch.ones(1, device=device)
    arguments = [inputs.keywords()[name] for name in ("q", "kv", "batch")]
    options: dict[str, Any] = {"softmax_scale": SOFTMAX_SCALE, "backend": backend}
    decode = partial(foveal.mla_decode, *arguments, **options)
    calls: dict[str, timing.Call] = {
        "mla_decode": decode,
        "mla_decode with out=": partial(decode, out=inputs.new_out()),
        "torch's add_, for scale": partial(one.add_, 1),
    }
    times = timing.host_us(list(calls.values()))
    return {name: round(us, 1) for name, us in zip(calls, times, strict=True)}


def run(jobs: Sequence[Job], device: torch.device, console: Console) -> Result:
    target = target_of(device)
    peers, notes = find_peers(target, [job.case for job in jobs])
    for note in notes:
        console.print(note, markup=False)
    # All choices come first, so that a case that cannot be served costs no results.
    jobs = _with_backends(jobs, device, console)
    rows = _rows(jobs, list(peers), device, console)
    versions = {
        "foveal": foveal.__version__,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    times_host = target.is_gpu and jobs[0].backend != "reference" and jobs[0].case.is_basic
    return {
        "schema": SCHEMA,
        "benchmark": "mla-decode",
        "device": torch.cuda.get_device_name(device)
        if target.is_gpu
        else f"CPU ({platform.machine()})",
        "versions": versions | {peer.name: version for peer, version in peers.items()},
        "read_ceiling_gb_s": round(timing.read_ceiling_gb_s(), 1) if target.is_gpu else None,
        "host_us": _host_times(jobs[0].backend, device) if times_host else {},
        "rows": rows,
    }
