"""`info`: versions, the device, and what the dispatcher answers for a small call of each kind."""

import platform

import torch
import triton
from rich.console import Console

import foveal
from foveal._runtime import settings
from foveal._runtime.backends import BACKENDS, UnsupportedError, require_device
from foveal._runtime.op import Op
from foveal._runtime.runners import Tensors
from foveal._runtime.target import target_of
from foveal.bench.cases import Case, make_inputs
from foveal.cache.formats import FP8_DTYPES, fp8_flavour
from foveal.cache.quantize import QUANTIZE
from foveal.mla import DECODE
from foveal.mla.operands import RANK
from foveal.split.states import MERGE_STATES


def _sample_calls(device: torch.device) -> dict[str, tuple[Op, Tensors]]:
    q, _, kv, scale, indices = make_inputs(Case(batch=1, keys=1), device)
    out, lse = q.new_empty(*q.shape[:2], RANK.value), q.new_empty(q.shape[:2], dtype=torch.float32)
    calls: dict[str, tuple[Op, Tensors]] = {
        f"mla_decode, {fp8_flavour(dtype)} cache": (
            DECODE,
            (q, None, kv.view(dtype), scale, out, None, *indices),
        )
        for dtype in FP8_DTYPES
    }
    calls["quantize"] = QUANTIZE, (q, q.to(kv.dtype), scale)
    calls["merge_states"] = MERGE_STATES, (out, lse) * 3
    return calls


def show(device: torch.device, console: Console) -> None:
    target = target_of(device)

    def line(name: str, text: str) -> None:
        console.print(f"  {name:28}{text}", markup=False, highlight=False, soft_wrap=True)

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
    for name, (op, tensors) in _sample_calls(device).items():
        try:
            line(name, op.prepare(tensors, settings.default_backend()).description)
        except UnsupportedError as error:
            line(name, str(error))
