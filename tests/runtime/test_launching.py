"""What the launchers and the early start of kernels assume, and what a plan says of them."""

import ctypes
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from support.binaries import TARGETS, build
from support.machine import DEVICE, IS_HOPPER
from support.warming import H200, pretend

from foveal.bench.host import small_calls
from foveal.compat._alarms import REPORT_FLAGS, ReportFlags
from foveal.runtime import driver, runners
from foveal.runtime.launch import Launch, Program
from foveal.runtime.probe import requests_of

CPU = torch.device("cpu")
on_hopper = pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90")


def request_of(name):
    (request,) = requests_of(small_calls(CPU)[name])[1]
    return request


def launches_of(name, backend, target=H200):
    op, call, _ = request_of(name)
    return op.program(call, backend, target).launches


@pytest.mark.parametrize("name", small_calls(CPU))
def test_hopper_is_reported_only_if_its_kernels_run(name):
    choice = request_of(name)._replace(backend="hopper").choice(H200)
    assert (choice.backend == "hopper") == any(x.kernel.is_gluon() for x in choice.variants)
    assert choice.backend == "portable" or not name.startswith("append_kv")


@pytest.mark.parametrize("error", [AttributeError, TypeError])
@pytest.mark.parametrize(
    ("name", "module"),
    [("mla_decode", "mla"), ("paged_attention", "paged"), ("flash_attention, dense", "flash")],
)
def test_a_fault_of_the_host_code_is_not_blamed_on_gluon(name, module, error, monkeypatch):
    call = small_calls(CPU)[name]
    pretend(monkeypatch)
    function = f"foveal.backends.hopper.{module}.{name.partition(',')[0]}"
    monkeypatch.setattr(function, mock.Mock(side_effect=error("ours")))
    with pytest.raises(error, match=r"^ours$"):
        call(backend="hopper")


def test_each_device_launches_a_binary_of_its_own(monkeypatch):
    """Triton's binary keeps the function that it has loaded on the first device."""
    loaded = []

    class Binary:
        def __getitem__(self, grid):
            vars(self).setdefault("device", current)
            return lambda **_: loaded.append(self.device)

    monkeypatch.setattr(Launch, "compile", mock.Mock(return_value=Binary()))
    for name in "cudaCachingAllocator_raw_alloc", "cudaCachingAllocator_raw_delete":
        monkeypatch.setattr(torch._C, f"_cuda_{name}", None, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: current, raising=False)
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: 0, raising=False)
    program = Program((Launch(None, 1, (), {}),))
    for current in 0, 1, 0:
        device = torch.device("cuda", current)
        run, sizes = runners.gpu_runner(program, None, device, torch.zeros(1), TARGETS["gfx942"])
        run(None, sizes, ())
    assert loaded == [0, 1, 0]


@pytest.mark.compiles
@pytest.mark.smoke
@pytest.mark.parametrize("name", ["merge_states", "flash_attention, dense"])
def test_the_parameters_are_checked_against_the_binary(name):
    launch = launches_of(name, "hopper")[-1]
    binary = launch.compile(H200)
    assert driver.can_launch(launch, binary)
    for arguments in launch.arguments[1:], (0, *launch.arguments):
        assert not driver.can_launch(launch._replace(arguments=arguments), binary)


@pytest.mark.compiles
def test_flash_attention_waits_before_it_reads():
    """One group of warps waits, and the others act on its messages."""
    for launch in launches_of("flash_attention, ragged", "hopper"):
        parts = re.split(r"default \{|partition\d+\(", launch.compile(H200).asm["ttgir"])
        (waiting,) = (part for part in parts if "griddepcontrol.wait" in part)
        for part in parts[0], waiting:
            assert not re.search(r"tt\.(load|atomic)", part.partition("griddepcontrol.wait")[0])


@pytest.mark.compiles
@pytest.mark.parametrize("backend", ["hopper", "portable"])
def test_a_fence_precedes_the_release_of_a_merge_that_reads_early(backend):
    code = launches_of("mla_decode", backend)[0].compile(H200).asm["ptx"]
    wait, fence, barrier, release = "trol.wait", "fence.release.gpu", "bar.sync", "launch_dep"
    after = code.partition(wait)[2].partition(fence)[2].partition(barrier)[2]
    assert after.count(release) == code.count(release) > 0


@pytest.mark.compiles
@pytest.mark.parametrize("arch", TARGETS)
def test_the_drop_ins_report_builds(arch):
    flags = torch.zeros(5, dtype=torch.uint8)
    assert len(build(REPORT_FLAGS, ReportFlags(flags, flags.clone(), 20), "portable", arch)) == 1


def in_a_new_thread(call):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(call).result()


@on_hopper
@pytest.mark.parametrize("name", ["mla_decode", "flash_attention, dense"])
def test_a_thread_without_a_context_launches(name):
    call = small_calls(DEVICE)[name]
    expected = call()
    assert torch.equal(in_a_new_thread(partial(call, out=torch.zeros_like(expected))), expected)


@on_hopper
def test_loading_a_kernel_leaves_the_threads_context():
    cuda, own, after = driver._library(), ctypes.c_void_p(), ctypes.c_void_p()
    binary = launches_of("merge_states", "portable")[0].compile(H200)
    torch.cuda.synchronize()

    def load():
        driver._check(cuda.cuCtxCreate_v2(ctypes.byref(own), 0, 0))
        assert driver._function(driver._kernel.__wrapped__(binary, 0, False), 0)
        driver._check(cuda.cuCtxGetCurrent(ctypes.byref(after)))
        driver._check(cuda.cuCtxDestroy_v2(own))

    in_a_new_thread(load)
    assert after.value == own.value
