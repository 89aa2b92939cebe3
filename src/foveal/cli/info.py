"""`foveal info`: versions, the device, and the back end that serves each op and format."""

import platform
from collections.abc import Callable
from functools import partial

import torch
import triton
from rich.console import Console

import foveal
from foveal.bench import mla, paged, prefill, sparse
from foveal.bench.family import Case, Family
from foveal.bench.paged import CACHES
from foveal.bench.sparse import STEPS
from foveal.formats import FORMATS
from foveal.runtime import settings
from foveal.runtime.backends import BACKENDS, UnsupportedError, require_device
from foveal.runtime.plans import Plan, description
from foveal.runtime.target import target_of


def _attention_cases() -> dict[str, tuple[Family, Case]]:
    found: dict[str, tuple[Family, Case]] = {}
    for cache in FORMATS:
        case = mla.Case(batch=1, keys=1, query="fp16" if cache == "fp16" else "bf16", cache=cache)
        found[f"mla_decode, {cache} cache"] = mla.FAMILY, case
    for cache in CACHES:
        found[f"paged_attention, {cache} cache"] = paged.FAMILY, paged.Case(1, 1, cache=cache)
    found["flash_attention"] = prefill.FAMILY, prefill.Case(1, 1)
    for step in STEPS:
        found[step] = sparse.FAMILY, sparse.Case(1, 1, step, decode=True)
    return found


def _planners(device: torch.device) -> dict[str, Callable[[], Plan]]:
    def plan(family: Family, case: Case) -> Plan:
        return foveal.plan(family.op, **family.make_inputs(case, device).keywords())

    inputs = mla.make_inputs(mla.Case(batch=1, keys=1), device)
    q, kv, out = inputs.q, inputs.keywords()["kv"], inputs.new_out()
    lse, slots = q.new_zeros(q.shape[:2], dtype=torch.float32), q.new_zeros(1, dtype=torch.int64)
    return {
        **{name: partial(plan, *call) for name, call in _attention_cases().items()},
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
        shared = f"{target.shared_bytes // 1024} KiB of shared memory a CTA"
        line(torch.cuda.get_device_name(device), f"{target.arch}, {target.num_sms} SMs, {shared}")
    elif target.platform == "interpreter":
        line("CPU", "with Triton's interpreter")
    else:
        line("CPU", "no GPU found")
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
            line(name, description(plan()))
        except UnsupportedError as error:
            line(name, str(error))
