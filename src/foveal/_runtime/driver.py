"""Launches through NVIDIA's driver, from argument blocks that are built once.

That takes about half the time of Triton's launcher for a compiled kernel, and a fraction of
`kernel[grid](...)`, which inspects every argument at every call. It also needs no C compiler.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_int, c_int64, c_uint, c_void_p

from triton.compiler import CompiledKernel

from foveal._runtime.arguments import Float, Int64, Pointer, leaves
from foveal._runtime.launch import Launch

_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_SPARE_PARAMETERS = (
    4  # Triton appends pointers to scratch of its own, which these kernels never use
)


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int64), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


_START_EARLY = _Attribute(6, (1,))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PAIRED = _Attribute(4, (2, 1, 1))  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


def _bind_context(device: int) -> None:
    """A thread has no context until its first CUDA call that needs one."""
    cuda, handle, context = _library(), c_int(), c_void_p()
    _check(cuda.cuDeviceGet(byref(handle), device))
    _check(cuda.cuDevicePrimaryCtxRetain(byref(context), handle))
    _check(cuda.cuCtxSetCurrent(context))


@functools.cache
def _function(binary: CompiledKernel, device: int) -> c_void_p:
    cuda, module, function = _library(), c_void_p(), c_void_p()
    _bind_context(device)
    _check(cuda.cuModuleLoadData(byref(module), binary.asm["cubin"]))
    _check(cuda.cuModuleGetFunction(byref(function), module, binary.metadata.name.encode()))
    _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, binary.metadata.shared))
    return function


def can_launch(binary: CompiledKernel) -> bool:
    """False for AMD, and for a binary that a profiler has instrumented."""
    needs = ("global_scratch_size", "profile_scratch_size")
    return "cubin" in binary.asm and not any(getattr(binary.metadata, name, 0) for name in needs)


class DriverLauncher:
    """Launches whose parameters point into one block, which each call fills with its operands."""

    def __init__(
        self,
        launches: Sequence[tuple[Launch, CompiledKernel]],
        tensors: int,
        scalars: int,
        device: int,
    ) -> None:
        """`device` must be the current one, here and at each call."""
        layout = struct.Struct("Q" * tensors + "f4x" * scalars + "Q")
        self._device, self._fill, self._lock = device, layout.pack_into, threading.Lock()
        self._operands = (c_int64 * (layout.size // 8))()
        self._launch = _library().cuLaunchKernelEx
        self._sizes: list[c_int64] = []  # the parameters hold only their addresses
        self._attributes: list[ctypes.Array[_Attribute]] = []  # likewise
        self._calls = [self._prepare(*pair) for pair in launches]

    def _prepare(
        self, launch: Launch, binary: CompiledKernel
    ) -> tuple[_Config, tuple[object, ...]]:
        addresses = []
        for leaf in (*(leaf for _, leaf in leaves(launch.arguments)), *[0] * _SPARE_PARAMETERS):
            if isinstance(leaf, Pointer | Float):
                addresses.append(addressof(self._operands) + leaf.slot % len(self._operands) * 8)
            elif isinstance(leaf, Int64 | int):  # a 32-bit parameter reads the low half
                self._sizes.append(c_int64(leaf.value if isinstance(leaf, Int64) else leaf))
                addresses.append(addressof(self._sizes[-1]))
        metadata = binary.metadata
        wanted = [_START_EARLY] * metadata.launch_pdl + [_PAIRED] * launch.paired
        self._attributes.append((_Attribute * len(wanted))(*wanted))
        config = _Config(
            (launch.programs, 1, 1), (32 * metadata.num_warps, 1, 1), metadata.shared, None,
            addressof(self._attributes[-1]), len(wanted),
        )  # fmt: skip
        parameters = (c_void_p * len(addresses))(*addresses)
        return config, (byref(config), _function(binary, self._device), parameters, None)

    def launch(
        self, stream: int, addresses: Sequence[int], scalars: Sequence[float], scratch: int
    ) -> None:
        with self._lock:  # the driver copies the block before it returns
            self._fill(self._operands, 0, *addresses, *scalars, scratch)
            for config, arguments in self._calls:
                config.stream = stream
                status = self._launch(*arguments)
                if status == _INVALID_CONTEXT:
                    _bind_context(self._device)
                    status = self._launch(*arguments)
                if status:
                    _check(status)
