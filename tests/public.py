"""The public ops, found by exclusion so that the tests of every op meet a new one."""

import foveal

_OTHERS = {"Batch", "Plan", "Quantized", "compat", "distributed", "plan", "warm_up"}
PUBLIC_OPS = set(foveal.__all__) - _OTHERS
