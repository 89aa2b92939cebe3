"""An H200 that is not there: its driver notes what each launch is given, and runs nothing."""

import ctypes
from types import SimpleNamespace
from unittest import mock

from foveal.runtime import driver, op, private
from foveal.runtime import warm_up as warming
from foveal.runtime.arguments import Float, Int64, Pointer, TensorMap, leaves
from foveal.runtime.operands import ERRORS, SCRATCH
from support.warming import H200, forget_binaries

SCRATCH_ADDRESS = 2**40


def _words(address, count):
    return tuple((ctypes.c_int64 * count).from_address(address))


class FakeDriver:
    def __init__(self, monkeypatch):
        self.launches, self.scratch_bytes, self._maps, self._binaries = [], 0, {}, []
        self.compiled = forget_binaries(monkeypatch, self._compile)
        library = mock.Mock(cuLaunchKernelEx=self._launch, cuTensorMapEncodeTiled=self._encode)
        calls = self._allocate, lambda _: None, lambda: None, lambda _: 0
        monkeypatch.setattr(private, "cuda_calls", lambda: calls)
        for module in (op, warming):
            monkeypatch.setattr(module, "target_of", lambda device: H200)
        monkeypatch.setattr(driver, "_library", lambda: library)
        monkeypatch.setattr(driver, "_driver_version", lambda: 13000)
        monkeypatch.setattr(driver, "can_launch", lambda *_: True)
        monkeypatch.setattr(driver, "_kernel", lambda binary, *_: ctypes.c_void_p(binary.number))
        monkeypatch.setattr(driver, "_function", lambda kernel, _: kernel)
        prepare = driver.DriverLauncher._prepare

        def with_kernel(launcher, *pair):  # ctypes would hide its number in the function
            (config, _, *rest), kernel = prepare(launcher, *pair)
            return (config, kernel, *rest), kernel

        monkeypatch.setattr(driver.DriverLauncher, "_prepare", with_kernel)

    def _compile(self, *variant):
        metadata = SimpleNamespace(shared=0, launch_pdl=False, num_warps=4)
        self._binaries.append(variant)
        return SimpleNamespace(number=len(self._binaries), metadata=metadata)

    def _allocate(self, size, stream):
        self.scratch_bytes = size
        return SCRATCH_ADDRESS

    def _encode(self, place, kind, rank, start, shape, strides, *_):
        place, shape, strides = (ctypes.cast(x, ctypes.c_void_p) for x in (place, shape, strides))
        layout = _words(shape.value, rank)[::-1], _words(strides.value, rank - 1)[::-1]
        self._maps[place.value] = start.value or 0, *layout
        return 0

    def _launch(self, config, kernel, parameters, _):
        variant, addresses, found = self._binaries[kernel.value - 1], iter(parameters._obj), []
        for _, leaf in leaves(variant[1]):
            own = [next(addresses) for _ in driver._passed_bytes(leaf)]
            if isinstance(leaf, TensorMap):
                found.append(self._maps[own[0]])
            elif isinstance(leaf, Float):
                found.append(ctypes.c_float.from_address(own[0]).value)
            elif own and getattr(leaf, "slot", None) != ERRORS:
                found += _words(own[0], 1)
        self.launches.append((variant, config._obj.ctas, found))
        return 0

    def observe(self, call):
        """The launches that a call makes, and its bytes of scratch."""
        self.launches, self.scratch_bytes = [], 0
        call()
        return self.launches, self.scratch_bytes


def expected_launches(request):
    """What `observe` should give, by running the op's host code on the call's plain sizes."""
    each, call, backend = request
    program, values = (
        each.resolve(call, backend, H200, lambda _: None)[1],
        each.schema.flatten(call),
    )

    def operand(slot):
        if slot == SCRATCH:
            return SCRATCH_ADDRESS * bool(program.scratch_bytes)
        x = values[each.schema.operands[slot]]
        return ctypes.c_float(x).value if isinstance(x, float) else x.data_ptr()

    def value(leaf):
        if isinstance(leaf, TensorMap):
            return [(operand(leaf.slot) + leaf.offset, leaf.shape, leaf.strides)]
        if isinstance(leaf, Pointer | Float):
            return [] if leaf.slot == ERRORS else [operand(leaf.slot) + getattr(leaf, "offset", 0)]
        return [leaf.value] if isinstance(leaf, Int64) else [leaf] * isinstance(leaf, int)

    launches = [
        (x.variant(H200), x.ctas, [n for _, leaf in leaves(x.arguments) for n in value(leaf)])
        for x in program.launches
        if x.ctas
    ]
    return launches, program.scratch_bytes
