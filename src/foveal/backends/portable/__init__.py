"""Triton kernels, for NVIDIA, AMD and Triton's interpreter."""
