"""`info`: versions, the device, and what the dispatcher answers for a small call of each kind."""

import platform
from collections.abc import Callable
from functools import partial

import torch
import triton
from rich.console import Console

import foveal
from foveal._runtime import settings
from foveal._runtime.backends import BACKENDS, UnsupportedError, require_device
from foveal._runtime.plans import Plan
from foveal._runtime.target import target_of
from foveal.bench.cases import Case
from foveal.bench.inputs import make_inputs
from foveal.cache.formats import FORMATS


def _plan_decode(cache: str, device: torch.device) -> Plan:
    case = Case(batch=1, keys=1, query="fp16" if cache == "fp16" else "bf16", cache=cache)
    return foveal.plan(foveal.mla_decode, **make_inputs(case, device).keywords())


def _planners(device: torch.device) -> dict[str, Callable[[], Plan]]:
    inputs = make_inputs(Case(batch=1, keys=1), device)
    q, kv, out = inputs.q, inputs.keywords()["kv"], inputs.new_out()
    lse, slots = q.new_zeros(q.shape[:2], dtype=torch.float32), q.new_zeros(1, dtype=torch.int64)
    return {
        **{f"mla_decode, {name} cache": partial(_plan_decode, name, device) for name in FORMATS},
        "merge_states": partial(foveal.plan, foveal.merge_states, out, lse, out, lse),
        "quantize": partial(foveal.plan, foveal.quantize, q, "fp8"),
        "dequantize": partial(foveal.plan, foveal.dequantize, kv),
        "append_kv": partial(foveal.plan, foveal.append_kv, kv, q[:, 0], slots),
    }


def show(device: torch.device, console: Console) -> None:
    target = target_of(device)

    def line(name: str, text: str) -> None:
        console.print(f"  {name:30}{text}", markup=False, highlight=False, soft_wrap=True)

    console.print("Versions", style="bold")
    for name, module in (("foveal", foveal), ("torch", torch), ("triton", triton)):
        line(name, module.__version__)
    line("python", platform.python_version())
    console.print("Device", style="bold")
    if target.is_gpu:
        shared = f"{target.shared_bytes // 1024} KiB of shared memory a block"
        line(
            torch.cuda.get_device_name(device),
            f"{target.arch}, {target.processors} processors, {shared}",
        )
    else:
        line(
            "CPU",
            "with Triton's interpreter" if target.platform == "interpreter" else "no GPU found",
        )
    console.print("Back ends", style="bold")
    for backend in BACKENDS:
        try:
            require_device(backend, target)
            line(backend, "runs here")
        except UnsupportedError as error:
            line(backend, f"no: {error}")
    console.print(f"Ops, with backend={settings.default_backend()!r}", style="bold")
    for name, plan in _planners(device).items():
        try:
            line(name, plan().description)
        except UnsupportedError as error:
            line(name, str(error))
