"""The public ops, found by exclusion so that the tests of every op meet a new one."""

import foveal

_CLASSES, _MODULES = {"Batch", "Plan", "Quantized"}, {"compat", "distributed"}
PUBLIC_OPS = set(foveal.__all__) - _CLASSES - _MODULES - {"check_errors", "plan", "warm_up"}
