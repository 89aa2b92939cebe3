"""`--attention-backend FOVEAL` in the real vLLM. Each test starts processes of its own."""

import importlib.metadata
import json
import os
import re
import socket
import time
import tomllib
import urllib.request

import pytest
from support import vllm_on_cpu
from support.machine import HAS_GPU, ROOT, finish, start_python

from foveal.integrations import vllm as plugin

needs_vllm = pytest.mark.vllm
SEALED = {  # vLLM reports nothing, and its processes meet on loopback
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


@pytest.fixture
def start(tmp_path):
    """Starts a Python that has the project's entry points, whether or not it is installed."""
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    if not HAS_GPU:
        groups["vllm.platform_plugins"] = {"on_cpu": "support.vllm_on_cpu:platform"}
    (info := tmp_path / "plugins-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in points.items()), sep="\n", file=file)
    path = [ROOT / "src", ROOT / "tests", tmp_path, os.environ.get("PYTHONPATH", "")]
    environment = SEALED | ({} if HAS_GPU else vllm_on_cpu.ENVIRONMENT)
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "VLLM_CACHE_ROOT": str(tmp_path)}
    return lambda *args, **more: start_python(*args, **environment, **more)


def run(start, *cases):
    output = finish(start("-m", "support.vllm_runs", *cases, VLLM_ENABLE_V1_MULTIPROCESSING="0"))
    results = [json.loads(x) for x in re.findall(r"^RESULT (.*)", output, re.MULTILINE)]
    assert [next(iter(x)) for x in results] == list(cases)
    return {case: x[case] for case, x in zip(cases, results, strict=True)}


def assert_right(results):
    """Rounding gives about 0.01, and up to 0.05 over an FP8 cache. Wrong keys give 1 or more."""
    for case, result in results.items():
        assert "error" in result, result
        assert result["error"] < (0.1 if "fp8" in case else 0.025), case


@needs_vllm
@pytest.mark.parametrize(
    "cases", ["llama-drafts gemma-fp8 bloom", "deepseek deepseek-fp8-short bert"]
)
def test_models_match_transformers_and_need_no_binary_after_the_warm_up(start, cases):
    results = run(start, *cases.split())
    assert_right(results)
    if not HAS_GPU:
        assert all(x["kernels"] and not x["cold"] for x in results.values()), results


@needs_vllm
@pytest.mark.skipif(HAS_GPU, reason="the ranks are CPU processes")
@pytest.mark.parametrize("case", ["llama-dcp", "deepseek-dcp"])
def test_two_ranks_share_the_heads_and_the_keys(start, case):
    assert_right(run(start, case))


@needs_vllm
def test_a_refusal_says_why_and_what_to_use(start):
    expected = {
        "wide": "head_size not supported.*TRITON_ATTN",
        "llama-e5m2": "kv_cache_dtype not supported.*TRITON_ATTN",
        "llama-invariant": "batch invariance not supported.*TRITON_ATTN",
        "deepseek-gqa": "use FOVEAL_MLA",
        "gemma-fixed": "Gemma2Attention.attn always uses TRITON_ATTN; leave out",
    }
    for case, result in run(start, *expected).items():
        assert re.search(expected[case], result.get("refusal", "")), result


@needs_vllm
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


def test_another_version_of_vllm_is_named_and_left_alone(monkeypatch):
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "0.37.1")
    with pytest.warns(UserWarning, match=r"written for vLLM 0\.36, and this is 0\.37\.1; pip"):
        plugin.register.__wrapped__()
