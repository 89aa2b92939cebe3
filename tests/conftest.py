import sys

import pytest
import torch
from hypothesis import HealthCheck, settings
from support import engines
from support.machine import (
    DEVICE,
    HAS_GPU,
    INTERPRETER_WORKS,
    INTERPRETING,
    IS_HOPPER,
)
from support.ops import forget_calls

import foveal
from foveal.runtime.launch import Launch

settings.register_profile(
    "quick",
    max_examples=40 if HAS_GPU else 8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")
if INTERPRETING:
    from support import quick_interpreter

    quick_interpreter.speed_up()

_SLOW_FILES = "test_processes.py", "test_distributed.py"
HOPPER = pytest.param("hopper", marks=pytest.mark.skipif(not IS_HOPPER, reason="needs sm_90"))
PORTABLE = pytest.param(
    "portable",
    marks=[
        pytest.mark.interpreted,
        pytest.mark.skipif(
            not (HAS_GPU or (INTERPRETING and INTERPRETER_WORKS)),
            reason="needs a GPU, or TRITON_INTERPRET=1 (on Triton 3.6, with numpy < 2.4)",
        ),
    ],
)


@pytest.fixture(params=[HOPPER, PORTABLE, "reference"])
def backend(request):
    return request.param


@pytest.fixture(params=[HOPPER, PORTABLE])
def kernel(request):
    """A back end that has kernels."""
    return request.param


@pytest.fixture
def chosen(backend, monkeypatch):
    """Each back end as the default, for calls that take none."""
    monkeypatch.setenv("FOVEAL_BACKEND", backend)
    return backend


@pytest.fixture
def on_reference(monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", "reference")


@pytest.fixture
def uninstalled():
    """The test's `foveal.compat.install` is undone."""
    yield
    for name, module in list(sys.modules.items()):
        if getattr(module, "__name__", None) == f"foveal.compat.{name}":
            del sys.modules[name]


@pytest.fixture
def fresh_calls(monkeypatch):
    forget_calls(monkeypatch)


@pytest.fixture
def scratches(monkeypatch, fresh_calls):
    """The scratch of each call that kernels serve. It starts as 0xFF, which is NaN."""
    found, filled = [], Launch.filled

    def allocate(size, stream):
        found.append(torch.full((size,), 0xFF, dtype=torch.uint8, device=DEVICE))
        return found[-1].data_ptr()

    def watched(launch, operands, *others):
        if not any(operands[-1] is seen for seen in found):
            found.append(operands[-1].fill_(0xFF))
        return filled(launch, operands, *others)

    if INTERPRETING:
        monkeypatch.setattr(Launch, "filled", watched)
    else:
        monkeypatch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_alloc", allocate)
        monkeypatch.setattr(torch._C, "_cuda_cudaCachingAllocator_raw_delete", lambda address: None)
    return found


@pytest.fixture(autouse=True)
def _defaults(monkeypatch):
    for name in ("FOVEAL_BACKEND", "FOVEAL_CHECK", "FOVEAL_LOG"):
        monkeypatch.delenv(name, raising=False)
    torch.manual_seed(0)
    yield
    if HAS_GPU:  # many workers share the card
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    foveal.check_errors()  # no test leaves one for the next, and no sound call makes one


def _params(item):
    """And among them, the back end."""
    params = item.callspec.params if hasattr(item, "callspec") else {}
    return params, params.get("kernel", params.get("backend"))


def _repeats_another(item):
    """Only hopper has a short loop in flash attention."""
    params, backend = _params(item)
    return getattr(params.get("variant"), "short_loop", False) and backend != "hopper"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, one worker runs a binary's tests, so that only it compiles it.

    Tests that start processes come next, and apart, so that no worker gets several.
    """
    items[:] = [item for item in items if not _repeats_another(item)]
    if not (HAS_GPU and config.pluginmanager.hasplugin("xdist")):
        return
    grouped, slow, others = [], [], []
    for item in items:
        params, backend = _params(item)
        if "variant" in params and backend in ("hopper", "portable"):
            name = f"{backend}-{params.get('arch', 'gpu')}-{params['variant']}"
            item.add_marker(pytest.mark.xdist_group(name))
            grouped.append(item)
        else:
            (slow if item.path.name in _SLOW_FILES else others).append(item)
    for nth, item in enumerate(slow):
        others.insert(10 * nth, item)
    items[:] = others + grouped


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if (mark := item.get_closest_marker("engine")) and not engines.is_installed(mark.args[0]):
        pytest.skip(f"needs {mark.args[0]}")
    if item.get_closest_marker("compiles") and INTERPRETING:
        pytest.skip("Triton cannot compile under TRITON_INTERPRET=1")
