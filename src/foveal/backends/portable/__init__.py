"""The portable back end: Triton kernels for NVIDIA and AMD GPUs, and for the interpreter."""
