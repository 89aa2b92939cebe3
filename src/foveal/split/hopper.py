"""The merge of partial results, laid out for Hopper.

No reduction crosses warps, and a block fits beside one of the attention kernel. Triton's own
layouts for the same code take 0.6 to 2.5 us longer.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from foveal._runtime.launch import Launch
from foveal.split.merge import WARPS, merge_partials, merge_programs
from foveal.split.partials import Results
from foveal.split.partition import SCAN, Partition

REGISTERS = 64  # a thread's: an eighth of a processor's in all


@gluon.jit
def _range(SIZE: gl.constexpr, AXIS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """range(SIZE) along one of three axes."""
    LOW: gl.constexpr = 1 if AXIS == 0 else 0
    HIGH: gl.constexpr = 1 if AXIS == 2 else 2
    line = gl.arange(0, SIZE, gl.SliceLayout(LOW, gl.SliceLayout(HIGH, LAYOUT)))
    return gl.expand_dims(gl.expand_dims(line, LOW), HIGH)


@gluon.jit
def _axes(PIECES: gl.constexpr, SPLITS: gl.constexpr, COLUMNS: gl.constexpr) -> tuple:
    LANES: gl.constexpr = min(COLUMNS // 8, 32)
    LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1, 8], [1, 32 // LANES, LANES], [WARPS, 1, 1], [2, 1, 0]
    )
    return _range(PIECES, 0, LAYOUT), _range(SPLITS, 1, LAYOUT), _range(COLUMNS, 2, LAYOUT)


@gluon.jit
def merge_partials_kernel(partition: Partition, results: Results) -> None:
    scan = gl.arange(0, SCAN, gl.BlockedLayout([1], [32], [WARPS], [0]))
    merge_partials(partition, results, scan, _axes, True)


def merge_launch(partition: Partition, results: Results) -> Launch:
    """The launch that follows a Hopper attention kernel."""
    options = {"num_warps": WARPS.value, "launch_pdl": True, "maxnreg": REGISTERS}
    return Launch(merge_partials_kernel, merge_programs(partition), (partition, results), options)
