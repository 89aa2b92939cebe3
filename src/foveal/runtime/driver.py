"""Launches through NVIDIA's driver, from argument blocks that are built once.

That takes about half the time of Triton's launcher for a compiled kernel, and a fraction of
`kernel[grid](...)`, which inspects every argument at every call. It also needs no C compiler.
"""

import ctypes
import functools
import re
import struct
import threading
from collections.abc import Sequence
from ctypes import addressof, byref, c_int, c_int64, c_uint, c_uint64, c_void_p
from typing import Any

import torch
from triton.compiler import CompiledKernel

from foveal.runtime.arguments import Float, Int64, Pointer, TensorMap, leaves
from foveal.runtime.launch import Launch
from foveal.runtime.sizes import Size

_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_MOST_PADDED_BYTES = 96 * 1024  # that a launch's `least_shared` gets
_PROMOTE_128_BYTES = 2  # a CUtensorMapL2promotion
_FLOAT32 = 7  # a CUtensorMapDataType, for additions. Other types travel as unsigned integers.
# Drivers up to CUDA 13.1 set this bit of a map's second word by its shape alone, which overstates
# the size if axes overlap. With it, a copy from a smaller tensor can fault.
_LARGE_MAP, _LARGE_MAP_BYTES, _LAST_MISJUDGING_DRIVER = 1 << 21, 2**17, 13010
_SPARE_PARAMETERS = 4  # Triton appends pointers to its own scratch, which these kernels never use
_MAP_BYTES = 128
_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+)[^,\[]*(?:\[(\d+)\])?")


class _Attribute(ctypes.Structure):
    _fields_ = (("id", c_int64), ("value", c_int * 16))


class _Config(ctypes.Structure):
    _fields_ = (
        ("ctas", c_uint),
        ("other_grid_axes", c_uint * 2),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


_PDL = _Attribute(6, (1,))  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PAIRED = _Attribute(4, (2, 1, 1))  # CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _check(status: int) -> None:
    if status:
        text = ctypes.c_char_p()
        _library().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"CUDA driver error {status}: {(text.value or b'unknown').decode()}")


@functools.cache
def _driver_version() -> int:
    version = c_int()
    _check(_library().cuDriverGetVersion(byref(version)))
    return version.value


def _handle(device: int) -> c_int:
    handle = c_int()
    _check(_library().cuDeviceGet(byref(handle), device))
    return handle


def _bind_missing_context(device: int) -> None:
    """A thread has no context until its first CUDA call that needs one. Any that it has stays."""
    cuda, context = _library(), c_void_p()
    _check(cuda.cuCtxGetCurrent(byref(context)))
    if not context.value:
        _check(cuda.cuDevicePrimaryCtxRetain(byref(context), _handle(device)))
        _check(cuda.cuCtxSetCurrent(context))


@functools.cache
def _kernel(binary: CompiledKernel, device: int, is_padded: bool) -> c_void_p:
    """A CUkernel, which belongs to no context: it runs in that of the launch's stream."""
    shared_bytes = max(binary.metadata.shared, _MOST_PADDED_BYTES * is_padded)
    cuda, library, kernel = _library(), c_void_p(), c_void_p()
    no_options = None, None, 0
    _check(cuda.cuLibraryLoadData(byref(library), binary.asm["cubin"], *no_options, *no_options))
    _check(cuda.cuLibraryGetKernel(byref(kernel), library, binary.metadata.name.encode()))
    _check(
        cuda.cuKernelSetAttribute(_MAX_DYNAMIC_SHARED_BYTES, shared_bytes, kernel, _handle(device))
    )
    return kernel


def _function(kernel: c_void_p, device: int) -> c_void_p:
    """The kernel in this thread's context, whose launch takes less time on the host."""
    function = c_void_p()
    _bind_missing_context(device)
    _check(_library().cuKernelGetFunction(byref(function), kernel))
    return function


class _Sizes:
    """A block of the int64 values that change with a call's shape. Parameters point into it."""

    def __init__(self, capacity: int) -> None:
        self.needed: list[Any] = []
        self.block = (c_int64 * capacity)()
        self._positions: dict[str, int] = {}

    def append(self, *sizes: Any) -> int:
        """Return the position of the first."""
        self.needed += sizes
        return len(self.needed) - len(sizes)

    def position(self, size: Size) -> int:
        if size.name not in self._positions:
            self._positions[size.name] = self.append(size)
        return self._positions[size.name]

    def address(self, position: int) -> int:
        return addressof(self.block) + 8 * position


class _Map:
    """A TensorMap as the driver encodes it, which a kernel takes by value."""

    def __init__(self, described: TensorMap, operand: int, sizes: _Sizes) -> None:
        """`operand` is where each call leaves the address of the map's tensor."""
        self.operand, self._room = c_uint64.from_address(operand), (c_uint64 * 24)()
        self.address = addressof(self._room) + -addressof(self._room) % 64
        size, rank = described.dtype.itemsize, len(described.box)
        layout = *described.shape[::-1], *described.strides[::-1]
        self._first = first = sizes.append(described.offset, described.span, *layout)
        self._start, self.encoded = c_void_p(), -1  # the tensor's address in the encoded map
        kind = _FLOAT32 if described.dtype == torch.float32 else size.bit_length() - 1
        box = *described.box[:-1], described.swizzle // size
        self._arguments = (  # ctypes passes what `byref` returns with no conversion
            byref(self._room, self.address - addressof(self._room)), kind, rank,
            self._start, *(byref(sizes.block, 8 * (first + 2 + at)) for at in (0, rank)),
            byref((c_uint * rank)(*box[::-1])), byref((c_uint * rank)(*[1] * rank)),
            0, described.swizzle.bit_length() - 5, _PROMOTE_128_BYTES, 0,
        )  # fmt: skip
        self._encode = _library().cuTensorMapEncodeTiled
        self._is_misjudged = _driver_version() <= _LAST_MISJUDGING_DRIVER
        self._flags = c_uint64.from_address(self.address + 8)

    def encode(self, values: Sequence[int], device: int) -> None:
        """`values` are those of the sizes, among which the map has its offset and its span."""
        self.encoded, address = -1, self.operand.value
        self._start.value = address + values[self._first]
        if self._encode(*self._arguments):
            _bind_missing_context(device)
            _check(self._encode(*self._arguments))
        if self._is_misjudged and values[self._first + 1] < _LARGE_MAP_BYTES:
            self._flags.value &= ~_LARGE_MAP
        self.encoded = address


@functools.cache
def _declared_bytes(binary: CompiledKernel) -> list[int]:
    """Those of each of the kernel's parameters."""
    header = binary.asm["ptx"].partition(".entry ")[2].partition(")")[0]
    return [int(bits) // 8 * int(count or 1) for bits, count in _PARAMETER.findall(header)]


def _passed_bytes(leaf: object) -> list[int]:
    if isinstance(leaf, TensorMap):  # a shape and strides follow, which no kernel reads
        return [_MAP_BYTES] + [4] * len(leaf.box) + [8] * len(leaf.box)
    if isinstance(leaf, Pointer | Int64):
        return [8]
    return [4] if isinstance(leaf, Float | int | Size) else []


def can_launch(launch: Launch, binary: CompiledKernel) -> bool:
    """False for AMD, if a profiler has instrumented it, or if Triton lays it out another way."""
    needs = ("global_scratch_size", "profile_scratch_size")
    if "cubin" not in binary.asm or any(getattr(binary.metadata, name, 0) for name in needs):
        return False
    passed = [size for _, leaf in leaves(launch.arguments) for size in _passed_bytes(leaf)]
    declared = _declared_bytes(binary)
    return any(declared == passed + [8] * spare for spare in range(_SPARE_PARAMETERS + 1))


class DriverLauncher:
    """Launches whose parameters point into two blocks, which each call fills.

    One has the call's operands. The other has the values of `sizes`, and changes with the shape.
    """

    def __init__(
        self,
        launches: Sequence[tuple[Launch, CompiledKernel]],
        kinds: str,
        device: int,
        errors: int,
    ) -> None:
        """`kinds` has a "Q" for each tensor among the operands, and an "f" for each float.

        `device` must be the current one, also at each call. `errors` is the error word's address.
        """
        layout, self._errors = struct.Struct(kinds.replace("f", "f4x") + "QQ"), errors
        self._device, self._fill, self._lock = device, layout.pack_into, threading.Lock()
        self._operands = (c_int64 * (layout.size // 8))()
        self._launch = _library().cuLaunchKernelEx
        passed = [_passed_bytes(x) for each, _ in launches for _, x in leaves(each.arguments)]
        self._sizes = _Sizes(1 + len(launches) + sum(map(len, passed)))
        self._kept: list[Any] = []  # the parameters and configs hold only their addresses
        self._maps: list[_Map] = []
        self._moved: list[tuple[c_int64, c_int64, int]] = []  # a pointer, its operand, its offset
        self._configs: list[_Config] = []
        self._grids: list[tuple[_Config, int]] = []  # those that vary, by position among the sizes
        self._stream = 0  # of the configs
        self._values: Sequence[int] | None = None  # of the sizes
        self._calls = [self._prepare(*pair) for pair in launches]
        self.sizes = self._sizes.needed
        self._fill_sizes = struct.Struct(f"{len(self.sizes) + 1}q").pack_into

    def _operand(self, slot: int) -> int:
        return addressof(self._operands) + slot % len(self._operands) * 8

    def _integer(self, value: Any) -> int:
        """The address of an int64. A 32-bit parameter reads its low half."""
        if isinstance(value, Size):
            return self._sizes.address(self._sizes.position(value))
        self._kept.append(c_int64(value))
        return addressof(self._kept[-1])

    def _prepare(self, launch: Launch, binary: CompiledKernel) -> tuple[tuple[Any, ...], c_void_p]:
        """cuLaunchKernelEx's arguments, in the form that ctypes passes on, and the CUkernel."""
        addresses = []
        for leaf in (*(leaf for _, leaf in leaves(launch.arguments)), *[0] * _SPARE_PARAMETERS):
            if isinstance(leaf, Pointer) and leaf.offset:
                operand = c_int64.from_address(self._operand(leaf.slot))
                self._moved.append((moved := c_int64(), operand, leaf.offset))
                addresses.append(addressof(moved))
            elif isinstance(leaf, Pointer | Float):
                addresses.append(self._operand(leaf.slot))
            elif isinstance(leaf, TensorMap):
                self._maps.append(_Map(leaf, self._operand(leaf.slot), self._sizes))
                addresses += [self._maps[-1].address] * len(_passed_bytes(leaf))
            elif isinstance(leaf, Int64 | int | Size):
                addresses.append(self._integer(leaf.value if isinstance(leaf, Int64) else leaf))
        metadata, padded = binary.metadata, min(launch.least_shared, _MOST_PADDED_BYTES)
        shared, kernel = max(metadata.shared, padded), _kernel(binary, self._device, padded > 0)
        wanted = [_PDL] * metadata.launch_pdl + [_PAIRED] * launch.paired
        self._kept.append((_Attribute * len(wanted))(*wanted))
        config = _Config(
            0, (1, 1), (32 * metadata.num_warps, 1, 1), shared, None,
            addressof(self._kept[-1]), len(wanted),
        )  # fmt: skip
        self._configs.append(config)
        if isinstance(launch.ctas, Size):
            self._grids.append((config, self._sizes.position(launch.ctas)))
        else:
            config.ctas = launch.ctas
        parameters = (c_void_p * len(addresses))(*addresses)
        function = c_void_p.from_param(_function(kernel, self._device).value)
        return (byref(config), function, byref(parameters), None), kernel

    def launch(
        self, stream: int, operands: Sequence[Any], values: Sequence[int], scratch: int
    ) -> None:
        """`values` are those of `sizes`, and then the bytes of scratch."""
        with self._lock:  # the driver copies the blocks before it returns
            self._fill(self._operands, 0, *operands, self._errors, scratch)
            if values is not self._values:
                self._values = None  # should this be interrupted
                self._fill_sizes(self._sizes.block, 0, *values)
                for config, position in self._grids:
                    config.ctas = values[position]
                for each in self._maps:
                    each.encoded = -1
                self._values = values
            if stream != self._stream:
                self._stream = -1  # likewise
                for config in self._configs:
                    config.stream = stream
                self._stream = stream
            for moved, operand, offset in self._moved:
                moved.value = operand.value + offset
            for each in self._maps:
                if each.encoded != each.operand.value:
                    each.encode(values, self._device)
            for arguments, kernel in self._calls:
                if self._launch(*arguments):  # perhaps not in the function's context, or in none
                    _bind_missing_context(self._device)
                    _check(self._launch(arguments[0], kernel, *arguments[2:]))
