"""`--attention-backend FOVEAL` in the real vLLM. Each test starts processes of its own."""

import json
import re
import socket
import time
import urllib.request

import pytest
from support import engine_runs, vllm_on_cpu
from support.engines import assert_right, assert_warm, lend_torchvision, results_of, starter
from support.machine import HAS_GPU, finish

from foveal.bench.result import load

pytestmark = pytest.mark.engine("vllm")


@pytest.fixture
def start(tmp_path):
    return starter(tmp_path, vllm_on_cpu)


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


def run(start, *cases):
    process = start("-m", "support.vllm_runs", *cases, VLLM_ENABLE_V1_MULTIPROCESSING="0")
    return results_of(process, cases)


SLOW_ON_CPU = [] if HAS_GPU else [pytest.mark.matrix]
CASES = [
    "llama-drafts-rollouts gemma-fp8 bloom",
    "deepseek-rollouts deepseek-fp8-short bert",
    "gemma4-spans gemma4-flags mimo",
    "llama-int4 llama-int4-calibrated-drafts-rollouts gemma-int4-calibrated",
    pytest.param("gemma4-rollouts gemma4-fp8 mimo-fp8-rollouts", marks=SLOW_ON_CPU),
    pytest.param("sparse llama-fp8out", marks=SLOW_ON_CPU),
    *(
        pytest.param(cases, marks=pytest.mark.gpu)
        for cases in (
            "llama-eager oss",
            "deepseek-fp8 deepseek-drafts-rollouts deepseek-fp8records",
            "sparse-fp8records sparse-drafts",
            "llama-inductor-rollouts",
            "deepseek-inductor-rollouts",
        )
    ),
]


@pytest.mark.parametrize("cases", CASES)
def test_models_match_transformers_and_need_no_binary_after_the_warm_up(start, cases):
    results, binaries = run(start, *cases.split())
    assert_right(results)
    assert_warm(binaries)


def test_gemma_3_with_images_matches_transformers(start, tmp_path):
    if not lend_torchvision(tmp_path):
        pytest.skip("vLLM's Gemma 3 needs torchvision")
    results, binaries = run(start, "gemma3")
    assert_right(results)
    assert_warm(binaries)


def test_deepseek_v4s_attention_layers_match_float64(start):
    """Rounding the output to bfloat16 gives 0.002."""
    cases = "v4", "v4-invariant"
    results, binaries = results_of(start("-m", "support.vllm_v4_runs", *cases), cases)
    assert "VLLM_BATCH_INVARIANT is set" in results["v4-invariant"].get("refusal", ""), results
    assert results["v4"].get("error", 1) < 0.006, results
    assert_warm(binaries)


@pytest.mark.skipif(HAS_GPU, reason="the ranks are CPU processes")
@pytest.mark.parametrize(
    "case",
    [
        "llama-dcp",
        pytest.param("gemma-int4-calibrated-tp", marks=pytest.mark.matrix),
        pytest.param("deepseek-dcp-drafts", marks=pytest.mark.matrix),
    ],
)
def test_two_ranks_share_the_heads_and_the_keys(start, case):
    assert_right(run(start, case)[0])


REFUSALS = {
    "wide": "head_size not supported.*TRITON_ATTN",
    "llama-e5m2": "kv_cache_dtype not supported.*TRITON_ATTN",
    "llama-invariant": "batch invariance not supported.*TRITON_ATTN",
    "deepseek-gqa": "use FOVEAL_MLA",
    "sparse-mla": "use FOVEAL_MLA_SPARSE",
    "sparse-logits": "indexer_logits_dtype is 'bfloat16'",
    "gemma-spans": "span of 31 tokens must see past a layer's window of 24.*TRITON_ATTN",
    "gemma-fixed": "Gemma2Attention.attn always uses TRITON_ATTN; leave out",
}
INT4_REFUSALS = {
    "mimo-int4": "keys of 192 and values of 128, and Foveal needs 64, 128 or 256",
    "deepseek-int4": "kv_cache_dtype not supported.*TRITON_MLA",
    "llama-calibrated": "it is for Foveal's int4 cache; pass --attention-backend FOVEAL",
    "llama-int4-foreign": "is for another model: .* has 2 for num_key_value_heads",
    "llama-int4-calibrated-longer": "for up to 384 tokens, but --max-model-len is 512",
    "llama-int4-connector": "a KV connector is configured; leave that out",
}


@pytest.mark.parametrize("expected", [REFUSALS, INT4_REFUSALS], ids=["usual", "int4"])
def test_a_refusal_says_why_and_what_to_use(start, expected):
    for case, result in run(start, *expected)[0].items():
        assert re.search(expected[case], result.get("refusal", "")), result


@pytest.mark.parametrize("only", [pytest.param(not HAS_GPU, marks=SLOW_ON_CPU)])
def test_bench_engine_times_a_model_and_records_its_calls(start, tmp_path, only):
    """A CPU has no default back end to compare with."""
    engine_runs.saved_model("llama", model := tmp_path / "model")
    settings = {
        "enforce_eager": True, "kv_cache_memory_bytes": 2**25, "gpu_memory_utilization": 0.05,
        "kernel_config": {"enable_jit_warmup": False, "enable_flashinfer_autotune": False},
    }  # fmt: skip
    flags = "--batch 2 --keys 40 --new-tokens 3 --runs 2 --record" + " --only foveal" * only
    saved = tmp_path / "saved.json"
    files = model, "--json", saved, "--settings", json.dumps(settings)
    table = finish(start("-m", "foveal", "bench", "engine", *map(str, files), *flags.split()))
    found = load(saved)
    assert "rollouts: between tokens, ms" in table and len(found["engines"]) == 2 - only
    assert found["engines"]["foveal"]["backends"] == ["FOVEAL_GQA"]
    for engine in found["engines"].values():
        assert list(engine["workloads"]) == ["chat", "prompts", "rollouts", "decode"]
        assert all(x > 0 for figures in engine["workloads"].values() for x in figures.values())
    assert "40:40 40:40" in [call["lengths"] for call in found["calls"]]


@pytest.mark.skipif(HAS_GPU, reason="downloads a model, which a GPU host may be unable to")
def test_vllm_serve_answers_a_question(start):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    flags = (
        f"--attention-backend FOVEAL --host 127.0.0.1 --port {port} --enforce-eager"
        " --max-model-len 128 --max-num-seqs 2 --kv-cache-memory-bytes 33554432"
        ' --gpu-memory-utilization 0.05 --kernel-config {"enable_jit_warmup":false}'
    )
    model = "HuggingFaceTB/SmolLM2-135M-Instruct"
    server = start("-m", "vllm.entrypoints.cli.main", "serve", model, *flags.split())
    try:
        log, deadline = "", time.monotonic() + 600
        while "Application startup complete" not in log:
            line = server.stdout.readline()
            assert line and time.monotonic() < deadline, log[-4000:]
            log += line
        while not is_listening(port):  # which starts just after that line
            assert server.poll() is None and time.monotonic() < deadline
            time.sleep(0.1)
        question = {"role": "user", "content": "What is the capital of France?"}
        body = json.dumps({"messages": [question], "temperature": 0, "max_tokens": 8}).encode()
        url = f"http://127.0.0.1:{port}/v1/chat/completions"
        request = urllib.request.Request(url, body, {"Content-Type": "application/json"})
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(request, timeout=120) as answer:
            assert "Paris" in json.load(answer)["choices"][0]["message"]["content"]
    finally:
        server.terminate()
        server.communicate(timeout=60)
