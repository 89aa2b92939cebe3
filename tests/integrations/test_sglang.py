"""`--attention-backend foveal` in the real SGLang. Each test starts processes of its own."""

import pytest
from support import sglang_on_cpu
from support.engines import assert_right, assert_warm, results_of, starter

pytestmark = pytest.mark.engine("sglang")
MORE = [
    pytest.param(x, marks=pytest.mark.matrix)
    for x in ("llama", "deepseek-fp8-pages", "heads512", "mimo")
]


@pytest.fixture
def start(tmp_path):
    return lambda case: starter(tmp_path, sglang_on_cpu)("-m", "support.sglang_runs", case)


@pytest.mark.parametrize("case", ["gemma-fp8-pages-rollouts", "deepseek-rollouts", *MORE])
def test_a_model_matches_transformers_and_needs_no_binary_after_the_warm_up(start, case):
    results, binaries = results_of(start(case), [case])
    assert_right(results)
    assert_warm(binaries)


def test_a_refusal_stops_the_start_and_says_what_to_use(start):
    process = start("llama-e5m2")
    output, _ = process.communicate(timeout=240)
    assert process.returncode != 0
    assert "does not support --kv-cache-dtype torch.float8_e5m2; pass auto or fp8_e4m3" in output
