import pytest
import torch
from hypothesis import HealthCheck, settings
from machine import HAS_GPU, INTERPRETER_WORKS, INTERPRETING, IS_HOPPER

settings.register_profile(
    "quick",
    max_examples=40 if HAS_GPU else 8,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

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


@pytest.fixture(autouse=True)
def _defaults(monkeypatch):
    for name in ("FOVEAL_BACKEND", "FOVEAL_CHECK", "FOVEAL_LOG"):
        monkeypatch.delenv(name, raising=False)
    torch.manual_seed(0)
    yield
    if HAS_GPU:  # many workers share the card
        torch.cuda.empty_cache()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    if item.get_closest_marker("compiles") and INTERPRETING:
        pytest.skip("Triton cannot compile under TRITON_INTERPRET=1")
