"""Jit functions that launch nothing. Triton and Gluon kernels both call them.

They derive every tensor from their arguments, because `tl.arange` and `tl.zeros` have no layout in
Gluon: the caller creates indices and initial state.
"""


# Split-KV: the partition of the work, and the merge of its results.
