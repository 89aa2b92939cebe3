"""Code that the portable and the Hopper kernels share: masks, softmax, split-KV and its merge.

Triton and Gluon kernels both call these jit functions. `tl.arange` and `tl.zeros` have no layout in
Gluon, so the functions derive every tensor from their arguments, and the caller creates indices and
initial state. An argument named `iota` is such a caller's `arange(0, n)`, in any layout.
"""
