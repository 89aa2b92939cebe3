"""`bench mla-decode`: check and time each case, for Foveal and for its peers."""

import math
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
from foveal.bench.cases import ERROR_BOUNDS, SOFTMAX_SCALE, Case, Inputs, make_inputs
from foveal.bench.peers import Peer, find_peers
from foveal.bench.result import SCHEMA, Result
from foveal.mla import DECODE
from foveal.mla.operands import HEADS, RANK, WIDTH

_PEAK_FACTOR = 3  # a cache is drawn in bfloat16, and then converted

Prepare = Callable[[Inputs], Callable[[], torch.Tensor]]


def _free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _new_out(inputs: Inputs) -> torch.Tensor:
    dtype = inputs.q.dtype if inputs.q_scale is None else torch.bfloat16
    return inputs.q.new_full((len(inputs.q), HEADS.value, RANK.value), torch.nan, dtype=dtype)


def _foveal(backend: str, inputs: Inputs) -> Callable[[], torch.Tensor]:
    options: dict[str, Any] = {
        "softmax_scale": SOFTMAX_SCALE,
        "out": _new_out(inputs),
        "backend": backend,
    }
    return partial(foveal.mla_decode, *inputs.arguments(), **options)


def _chosen_backend(case: Case, requested: str, device: torch.device) -> str:
    """The back end that serves a case, from a small call of the same variant."""
    needed = _PEAK_FACTOR * case.batch * (case.keys + case.page_size) * WIDTH
    if needed > (free := _free_bytes(device)):
        raise ValueError(
            f"{case.batch} x {case.keys} keys need about {needed / 2**30:.0f} GiB, and"
            f" {free / 2**30:.0f} are free; lower --batch, --keys or --page-size"
        )
    inputs = make_inputs(case._replace(batch=1, keys=1), device)
    return DECODE.prepare((*inputs[:4], _new_out(inputs), None, *inputs.indices), requested).backend


def _worst_error(outputs: Sequence[torch.Tensor], expected: torch.Tensor) -> float:
    """The largest relative L2 error of any row; infinite for a NaN."""
    size = expected.norm(dim=-1).clamp_min(torch.finfo(expected.dtype).tiny)
    errors = torch.stack([((out - expected).norm(dim=-1) / size).max() for out in outputs])
    return float(errors.nan_to_num(math.inf, math.inf).max())


def _measure(case: Case, prepare: Prepare, device: torch.device, in_graph: bool) -> dict[str, Any]:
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
    error = _worst_error([decode() for decode in decodes], inputs.expected())
    return {
        **case._asdict(),
        "us": round(us, 2),
        "gb_s": round(case.least_bytes() / us / 1e3, 2),
        "error": float(f"{error:.3g}") if math.isfinite(error) else None,
        "correct": error <= ERROR_BOUNDS[case.query],
    }


def _host_times(backend: str, device: torch.device) -> dict[str, float]:
    inputs = make_inputs(Case(batch=4, keys=64), device)
    (q, kv, batch), out, one = inputs.arguments(), _new_out(inputs), torch.ones(1, device=device)
    options: dict[str, Any] = {"softmax_scale": SOFTMAX_SCALE, "backend": backend}
    calls: dict[str, timing.Call] = {
        "mla_decode": partial(foveal.mla_decode, q, kv, batch, **options),
        "mla_decode with out=": partial(foveal.mla_decode, q, kv, batch, out=out, **options),
        "torch's add_, for scale": partial(one.add_, 1),
    }
    times = timing.host_us(list(calls.values()))
    return {name: round(us, 1) for name, us in zip(calls, times, strict=True)}


def run(cases: Sequence[tuple[Case, str]], device: torch.device, console: Console) -> Result:
    """Each case comes with the back end that is asked for."""
    target = target_of(device)
    peers, notes = find_peers(target)
    for note in notes:
        console.print(note, markup=False)
    timed: dict[tuple[str, Case], dict[str, Any]] = {}

    def beside(peer: Peer, case: Case) -> dict[str, Any]:
        key = peer.name, peer.nearest(case)
        if key not in timed:
            timed[key] = _measure(key[1], peer.prepare, device, in_graph=True)
        return timed[key]

    rows = []
    # All choices come first, so that a case that cannot be served costs no results.
    chosen = [
        (case, _chosen_backend(case, requested, device))
        for case, requested in track(cases, "Compiling", console=console, transient=True)
    ]
    chosen = list(dict.fromkeys(chosen))
    for case, backend in track(chosen, "Checking and timing", console=console, transient=True):
        in_graph = target.is_gpu and backend != "reference"
        row = {"backend": backend, **_measure(case, partial(_foveal, backend), device, in_graph)}
        rows.append({**row, "peers": {peer.name: beside(peer, case) for peer in peers}})
        if not console.is_terminal:
            console.print(f"{len(rows)}/{len(chosen)}: {case.batch} x {case.keys} on {backend}")
    versions = {
        "foveal": foveal.__version__,
        "torch": torch.__version__,
        "triton": triton.__version__,
    }
    has_kernels = target.is_gpu and rows[0]["backend"] != "reference"
    return {
        "schema": SCHEMA,
        "benchmark": "mla-decode",
        "device": torch.cuda.get_device_name(device)
        if target.is_gpu
        else f"CPU ({platform.machine()})",
        "versions": versions | {peer.name: peer.version for peer in peers},
        "read_ceiling_gb_s": round(timing.read_ceiling_gb_s(), 1) if target.is_gpu else None,
        "host_us": _host_times(rows[0]["backend"], device) if has_kernels else {},
        "rows": rows,
    }
