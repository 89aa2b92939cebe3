"""The Gluon names that changed between Triton releases."""

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7
async_load = (
    getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
)  # 3.8
