"""Launches through NVIDIA's driver, from argument blocks that are built once.

That takes about half the time of Triton's launcher for a compiled kernel, and a fraction of
`kernel[grid](...)`, which inspects every argument at every call. It also needs no C compiler.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_int, c_int64, c_uint, c_uint64, c_void_p

from triton.compiler import CompiledKernel

from foveal._runtime.arguments import Float, Int64, Pointer, TensorMap, leaves
from foveal._runtime.launch import Launch

_INVALID_CONTEXT = 201
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_MOST_PADDED_BYTES = 96 * 1024  # that a launch's `least_shared` gets
_PROMOTE_128_BYTES = 2  # a CUtensorMapL2promotion
# The driver sets this bit of a map's second word by its shape alone, which overstates the size if
# axes overlap. With it, a copy from a smaller tensor can fault.
_LARGE_MAP, _LARGE_MAP_BYTES = 1 << 21, 2**17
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


class _NoContextError(RuntimeError):
    """The first of a call's requests to the driver raises it, so nothing has been launched."""


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        kind = _NoContextError if status == _INVALID_CONTEXT else RuntimeError
        raise kind(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


def _bind_context(device: int) -> None:
    """A thread has no context until its first CUDA call that needs one."""
    cuda, handle, context = _library(), c_int(), c_void_p()
    _check(cuda.cuDeviceGet(byref(handle), device))
    _check(cuda.cuDevicePrimaryCtxRetain(byref(context), handle))
    _check(cuda.cuCtxSetCurrent(context))


@functools.cache
def _function(binary: CompiledKernel, device: int, is_padded: bool) -> c_void_p:
    shared_bytes = max(binary.metadata.shared, _MOST_PADDED_BYTES * is_padded)
    cuda, module, function = _library(), c_void_p(), c_void_p()
    _bind_context(device)
    _check(cuda.cuModuleLoadData(byref(module), binary.asm["cubin"]))
    _check(cuda.cuModuleGetFunction(byref(function), module, binary.metadata.name.encode()))
    _check(cuda.cuFuncSetAttribute(function, _MAX_DYNAMIC_SHARED_BYTES, shared_bytes))
    return function


class _Map:
    """A TensorMap as the driver encodes it, which a kernel takes by value."""

    def __init__(self, described: TensorMap, operand: int) -> None:
        """`operand` is where each call leaves the address of the map's."""
        self._described, self._operand, self._encoded = described, c_uint64.from_address(operand), 0
        self._room = (c_uint64 * 24)()
        self.address = addressof(self._room) + -addressof(self._room) % 64
        size, rank = described.dtype.itemsize, len(described.box)
        box = *described.box[:-1], described.swizzle // size
        self._head = c_void_p(self.address), size.bit_length() - 1, rank
        self._tail = (
            (c_uint64 * rank)(*described.shape[::-1]), (c_uint64 * rank)(*described.strides[::-1]),
            (c_uint * rank)(*box[::-1]), (c_uint * rank)(*[1] * rank),
            0, described.swizzle.bit_length() - 5, _PROMOTE_128_BYTES, 0,
        )  # fmt: skip

    def update(self) -> None:
        if (address := self._operand.value) != self._encoded:
            start = c_void_p(address + self._described.offset)
            _check(_library().cuTensorMapEncodeTiled(*self._head, start, *self._tail))
            if self._described.span < _LARGE_MAP_BYTES:
                c_uint64.from_address(self.address + 8).value &= ~_LARGE_MAP
            self._encoded = address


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
        self._maps: list[_Map] = []
        self._configs: list[_Config] = []
        self._stream = 0  # of those
        self._calls = [self._prepare(*pair) for pair in launches]

    def _operand(self, slot: int) -> int:
        return addressof(self._operands) + slot % len(self._operands) * 8

    def _prepare(self, launch: Launch, binary: CompiledKernel) -> tuple[object, ...]:
        """The arguments of cuLaunchKernelEx, in the form that ctypes passes on as it is."""
        addresses = []
        for leaf in (*(leaf for _, leaf in leaves(launch.arguments)), *[0] * _SPARE_PARAMETERS):
            if isinstance(leaf, Pointer | Float):
                addresses.append(self._operand(leaf.slot))
            elif isinstance(leaf, TensorMap):  # a shape and strides follow, which no kernel reads
                self._maps.append(_Map(leaf, self._operand(leaf.slot)))
                addresses += [self._maps[-1].address] * (1 + 2 * len(leaf.box))
            elif isinstance(leaf, Int64 | int):  # a 32-bit parameter reads the low half
                self._sizes.append(c_int64(leaf.value if isinstance(leaf, Int64) else leaf))
                addresses.append(addressof(self._sizes[-1]))
        metadata, padded = binary.metadata, min(launch.least_shared, _MOST_PADDED_BYTES)
        shared, function = max(metadata.shared, padded), _function(binary, self._device, padded > 0)
        wanted = [_START_EARLY] * metadata.launch_pdl + [_PAIRED] * launch.paired
        self._attributes.append((_Attribute * len(wanted))(*wanted))
        config = _Config(
            (launch.programs, 1, 1), (32 * metadata.num_warps, 1, 1), shared, None,
            addressof(self._attributes[-1]), len(wanted),
        )  # fmt: skip
        self._configs.append(config)
        parameters = (c_void_p * len(addresses))(*addresses)
        return byref(config), c_void_p.from_param(function.value), byref(parameters), None

    def launch(
        self, stream: int, addresses: Sequence[int], scalars: Sequence[float], scratch: int
    ) -> None:
        with self._lock:  # the driver copies the block before it returns
            self._fill(self._operands, 0, *addresses, *scalars, scratch)
            if stream != self._stream:
                self._stream = -1  # should this be interrupted
                for config in self._configs:
                    config.stream = stream
                self._stream = stream
            try:
                self._submit()
            except _NoContextError:
                _bind_context(self._device)
                self._submit()

    def _submit(self) -> None:
        for each in self._maps:
            each.update()
        for arguments in self._calls:
            if status := self._launch(*arguments):
                _check(status)
