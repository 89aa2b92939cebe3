"""For the tests of `warm_up`: a count of binaries, GPUs that are not there, and random steps."""

import functools
import random

import torch

import foveal
from foveal.runtime import launch, op
from foveal.runtime import warm_up as warming
from foveal.runtime.target import Target
from support.ops import forget_calls

BF16, FN, CPU = torch.bfloat16, torch.float8_e4m3fn, torch.device("cpu")
H200 = Target("cuda", "sm_90", 132, 227 * 1024)
TARGETS = {
    "hopper": ("hopper", H200),
    "sm_80": ("portable", Target("cuda", "sm_80", 108, 163 * 1024)),
    "gfx942": ("portable", Target("hip", "gfx942", 304, 64 * 1024)),
}


def forget_binaries(monkeypatch, compiler):
    """Returns the list of the kernels that `compiler` is then asked for, once for each variant."""
    asked = []

    @functools.cache
    def outcome(kernel, *others):
        asked.append(kernel.__name__)
        return compiler(kernel, *others)

    monkeypatch.setattr(launch, "_outcome", outcome)
    monkeypatch.setattr(warming, "_loaded", set())
    forget_calls(monkeypatch)
    return asked


def pretend(monkeypatch, target=H200, compiler=lambda *_: "a binary"):
    """Every device is that GPU. Calls go their usual way, but build and launch nothing."""
    for module in (op, warming):
        monkeypatch.setattr(module, "target_of", lambda device: target)
    monkeypatch.setattr(op, "goes_through_driver", lambda *_: True)
    monkeypatch.setattr(op, "gpu_runner", lambda *_: (lambda *_: None, []))
    return forget_binaries(monkeypatch, compiler)


def warm_up(step, **limits):
    return foveal.warm_up(step, limits, device=CPU, workers=1, progress=False)


def sweep(step, limits, count):
    """Small sizes are as likely as large ones, and many batches are mostly decodes."""
    draw = random.Random(0)
    for _ in range(count):
        sizes = {name: round(limit ** draw.random()) for name, limit in limits.items()}
        if draw.random() < 0.4:
            near = sizes["requests"] * draw.randint(1, 4) + draw.randint(0, 1) * draw.randint(0, 40)
            sizes["tokens"] = min(near, limits["tokens"])
        step(**sizes)
