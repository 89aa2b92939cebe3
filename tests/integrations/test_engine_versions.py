import importlib.metadata

import pytest

from foveal.integrations import sglang, vllm


@pytest.mark.parametrize(
    ("register", "wanted"),
    [(vllm.register.__wrapped__, "vllm 0.36"), (sglang.register, "sglang 1.0")],
)
def test_another_version_of_an_engine_is_named_and_left_alone(monkeypatch, register, wanted):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.37.1")
    with pytest.warns(UserWarning, match=f"written for {wanted}, and this is 1.37.1; pip install"):
        register()
