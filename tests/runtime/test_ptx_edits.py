"""The edits of Triton's PTX touch only what they should."""

import pytest
import triton

from foveal.runtime.ptx_edits import APART, edited, editing_ptx

START, ASKS = "// %bb.0:\n", f"\tmov.pred {APART}, 1;\n"
BARRIER, OTHER_BARRIER = "\tbar.sync 0, 256;\n", "\tbar.sync 2, 32;\n"


def copies(count):
    text = "\t// begin inline asm\n\tmov.b32 %r{}, %r{};\n\t// end inline asm\n"
    return "".join(text.format(10 + nth, 20 + nth) for nth in range(count))


def test_other_kernels_keep_their_barriers():
    assert edited(START + BARRIER) == START + BARRIER


def test_a_barrier_that_is_repeated_after_arithmetic_goes():
    between = "\t.loc 1 2 3\n\tadd.s32 %r1, %r2, 8;\n"
    assert edited(BARRIER + between + BARRIER) == between + BARRIER


@pytest.mark.parametrize(
    "between", ["\tst.shared.b32 [%r1], %r2;\n", "$L__BB0_1:\n", "\t@%p1 bra $L__BB0_1;\n"]
)
def test_barriers_around_an_access_or_a_jump_stay(between):
    ptx = BARRIER + between + BARRIER + OTHER_BARRIER
    assert edited(ptx) == ptx


def test_only_the_barrier_of_the_launch_s_warps_is_skipped():
    found = edited(START + ASKS + BARRIER + OTHER_BARRIER)
    assert found.index(f".reg .pred {APART};") < found.index(ASKS)
    assert found.endswith(f"\t@!{APART} bar.sync 0, 256;\n{OTHER_BARRIER}")


@pytest.mark.parametrize("ptx", [START + ASKS + OTHER_BARRIER, ASKS + BARRIER])
def test_unknown_ptx_is_refused(ptx):
    with pytest.raises(RuntimeError, match="unknown way"):
        edited(ptx)


def test_a_wgmma_reads_the_sources_of_its_copies():
    head, product = START + ASKS + BARRIER, "\twgmma.fence;\n\twgmma {%r10, %r13}, %r100;\n"
    assert edited(head + copies(4) + product) == edited(head) + product.replace(
        "%r10, %r13", "%r20, %r23"
    )
    assert edited(head + copies(4) + "\tret;\n").endswith(copies(4) + "\tret;\n")


@pytest.mark.parametrize("barrier", ["\tbarrier.sync \t1;\n", "\tbar.sync %r1, 256; // %r2\n"])
def test_barriers_that_other_code_arrives_at_stay(barrier):
    """An empty partition has the first twice in a row. The second is a turn of the ping-pong."""
    assert edited(2 * barrier) == 2 * barrier


def test_a_user_s_hook_runs_and_is_put_back():
    knobs, seen = triton.knobs.runtime, []
    stages = {"ptx": lambda: START + ASKS + BARRIER}
    with knobs.scope():
        knobs.add_stages_inspection_hook = hook = lambda *arguments: seen.append(arguments)
        with editing_ptx():
            knobs.add_stages_inspection_hook(None, stages)
        assert knobs.add_stages_inspection_hook is hook
    assert seen == [(None, stages)] and f"@!{APART}" in stages["ptx"]()
