import pytest

from foveal.backends.common import two_passes


@pytest.fixture(autouse=True)
def _small_savings_pay(monkeypatch, fresh_calls, request):
    if "usual_threshold" not in request.fixturenames:
        monkeypatch.setattr(two_passes, "LEAST_SAVED_BYTES", 1)


@pytest.fixture
def usual_threshold():
    """The test keeps the rule by which small batches share nothing."""
