"""Kernels built for GPUs that need not be there, and what their binaries say."""

import collections
import itertools
import json
import re
import subprocess
import tempfile

import pytest
import triton

from foveal.runtime import driver
from foveal.runtime.target import Target
from support.machine import IS_TRITON_3_6, ROOT

TARGETS = {
    "sm_80": Target("cuda", "sm_80", 108, 163 * 1024),
    "sm_89": Target("cuda", "sm_89", 128, 99 * 1024),
    "sm_90": Target("cuda", "sm_90", 132, 227 * 1024),
    "sm_100": Target("cuda", "sm_100", 148, 227 * 1024),
    "sm_120": Target("cuda", "sm_120", 170, 99 * 1024),
    "gfx942": Target("hip", "gfx942", 304, 64 * 1024),
    "gfx950": Target("hip", "gfx950", 256, 160 * 1024),
}
PLACES = [("hopper", "sm_90"), *(("portable", arch) for arch in TARGETS)]
# In bytes. "kernel target variant" has one for Triton 3.6, and one for later releases.
USUAL_SPILLS, SPILLS = 32, json.loads((ROOT / "tests/data/spills.json").read_text())
# Slices of a program's launches. ATTENTION and MERGE each hold one only if there are exactly two.
ALL, ATTENTION, MERGE = slice(None), slice(-1), slice(1, None)


def sass(binary, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )


def usage(binary, name):
    return int(re.search(rf"{name}:(\d+)", sass(binary, "-res-usage"))[1])


def spilled_bytes(binary):
    if "cubin" in binary.asm:
        return usage(binary, "STACK")
    return 4 * int(re.search(r"\.vgpr_spill_count: +(\d+)", binary.asm["amdgcn"])[1])


def spill_budget(binary, arch, variant):
    """Kernels at their register limit have their own, since a few spills beat a smaller tile."""
    budgets = SPILLS.get(f"{binary.name} {arch} {variant}", [USUAL_SPILLS] * 2)
    return budgets[not IS_TRITON_3_6]


def build(op, record, backend, arch, variant=None, only=ALL):
    op.check(record)
    target = TARGETS[arch]
    program = op.program(record, backend, target)
    binaries = [launch.compile(target) for launch in program.launches[only]]
    assert binaries
    for launch, binary in zip(program.launches[only], binaries, strict=True):
        assert driver.can_launch(launch, binary) == (target.platform == "cuda")
        assert binary.metadata.shared <= target.shared_bytes
        budget = spill_budget(binary, arch, variant)
        assert spilled_bytes(binary) <= budget, f"{binary.name} {arch} {variant}"
    return binaries


def assert_no_idle_barrier(binary):
    """One that no other group of warps gets is dead, and shares its memory with live data."""
    text = binary.asm["ttgir"]
    barriers = re.findall(r"(%\w+) = ttg.local_alloc .*x1xi64", text)
    passed = re.findall(
        r"%\w+", " ".join(re.findall(r"warp_specialize(?:.partitions)?\((.*?)\)", text))
    )
    assert barriers and set(barriers) <= set(passed)


def assert_no_barrier_for_some_warps(binary):
    """After a vote, warps part ways until they have taken their weights."""
    steps = re.findall(r"\b(VOTE|BAR|HMMA|[HQ]GMMA|MUFU.EX2)\b", sass(binary, "-sass"))
    steps = " ".join(step for step, _ in itertools.groupby(steps))
    assert not re.search("(VOTE|HMMA) BAR HMMA|VOTE HMMA BAR", steps)


def assert_query_stays_in_registers(binary):
    """On no path may a conversion of weights be the last to write an operand of `Q K^T`.

    ptxas has given both the same registers, in a loop where they had the same shape.
    """
    code = re.findall(r"/\*[0-9a-f]{4,5}\*/\s+(.*?)\s*;", sass(binary, "-sass"))
    before = collections.defaultdict(list)
    for nth, line in enumerate(code):
        if jump := re.search(r"\bBRA\b.*0x(\w+)", line):
            before[int(jump[1], 16) // 16].append(nth)
        if not line.startswith(("BRA 0x", "EXIT")):
            before[nth + 1].append(nth)
    for nth, line in enumerate(code):
        product = re.match(r"[HQ]GMMA\S+ R\d+, (R\d+),", line)
        todo, seen = before[nth][:] if product and "tnspB" not in line else [], set()
        while todo:
            seen.add(at := todo.pop())
            if write := re.match(rf"(?:@\S+ )?(\S+) {product[1]},", code[at]):
                assert not write[1].startswith("F2FP"), f"{code[at]} reaches {line}"
            else:
                todo += set(before[at]) - seen


def merge_cases(variants, few, usual, *more, **suffix):
    """A merge changes little with the variant, so `portable` builds only a `few`."""
    yield from compile_cases(PLACES[:1], variants, usual, *more, **suffix)
    yield from compile_cases(PLACES[1:], few, usual, *more, **suffix)


def compile_cases(places, variants, usual, smoke=None, *more, suffix=""):
    """Each variant at each (backend, arch). `usual` and `smoke` list some of them by place."""
    for (backend, arch), variant in itertools.product(places, dict.fromkeys(variants)):
        if backend == "portable" or variant.on_hopper:
            marks = [pytest.mark.matrix] * (variant not in usual.get((backend, arch), ()))
            marks += [pytest.mark.smoke] * (variant in (smoke or {}).get((backend, arch), ()))
            name = f"{backend}-{arch}-{variant}{suffix}"
            yield pytest.param(variant, backend, arch, *more, marks=marks, id=name)
