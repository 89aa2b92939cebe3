"""Binaries of the kernels that write and read cache formats."""

import re

from support.binaries import TARGETS, sass, spilled_bytes


def build(op, record, arch, spill_budget=0):
    op.check(record)
    return build_unchecked(op, record, arch, spill_budget)


def build_unchecked(op, record, arch, spill_budget=0):
    """Compile the call's only launch. It must round as the reference does."""
    (launch,) = op.program(record, "portable", TARGETS[arch]).launches
    binary = launch.compile(TARGETS[arch])
    assert binary.metadata.shared <= TARGETS[arch].shared_bytes
    # ptxas may reserve a stack frame that no instruction writes.
    assert spilled_bytes(binary) <= spill_budget or (
        "cubin" in binary.asm and "STL" not in sass(binary, "-sass")
    )
    if "ptx" in binary.asm:  # each of these would change a bit of the reference's result
        assert not re.search(r"\.ftz|\.approx|div\.full|fma\.rn\.f32", binary.asm["ptx"])
    return binary


def assert_vectorised(binary):
    if "cubin" in binary.asm:
        assert re.search(r"(LDG|STG)\.E\.128", sass(binary, "-sass"))
    else:
        assert re.search(r"_(load|store)_dwordx4", binary.asm["amdgcn"])
