"""The serving example against `generate`, the script for perplexity, and the manual's example."""

import math
import runpy

import pytest
import torch
from support.machine import HAS_GPU, ROOT
from support.manual import run_examples
from support.real_model import NAME, load
from support.tiny_models import greedy, on_foveal, prompts, tiny
from support.warming import pretend, warm_up

from foveal.integrations.transformers import convert_deepseek

SERVE = runpy.run_path(str(ROOT / "examples" / "serve.py"))
PERPLEXITY = runpy.run_path(str(ROOT / "examples" / "cache_perplexity.py"))


def generated(model, prompt, tokens):
    ids = torch.tensor([prompt], device=model.device)
    return greedy(model, ids, torch.ones_like(ids), tokens)[0].tolist()


def test_serving_gives_the_tokens_of_generate():
    model, sizes = tiny("Llama"), [(14, 8), (29, 6), (1, 3), (13, 6), (40, 2)]
    texts = prompts(*["x" * 40] * len(sizes))[0].tolist()
    jobs = [(text[:length], tokens) for text, (length, tokens) in zip(texts, sizes, strict=True)]
    expected = [generated(model, *job) for job in jobs]
    engine, steps = SERVE["Engine"](model, pages=4, max_pages=3, max_requests=3, budget=12), []
    schedule = engine.schedule
    engine.schedule = lambda: steps.append(schedule()) or steps[-1]
    requests = [engine.add(*job) for job in jobs[:-1]]
    finished = []
    for request in engine.serve():
        finished.append(request)
        if len(finished) == 1:
            requests.append(engine.add(*jobs[-1]))
    assert [request.tokens for request in requests] == expected
    assert set(finished) == set(requests) and sorted(engine.free) == [0, 1, 2, 3]
    lengths = [sorted(map(len, step.values())) for step in steps if step]
    assert any(step[0] == 1 < step[-1] for step in lengths), "a chunk beside a decode"
    starts = sum(chunk.start == 0 for step in steps for chunk in step.values())
    assert starts > len(jobs), "a request gave up its pages and started again"
    assert (engine.decode.graph is not None) == HAS_GPU


def test_serving_ends_a_request_at_its_stop_token_and_refuses_one_too_long():
    model = tiny("Llama")
    expected = generated(model, [5, 6, 7], 1)
    model.generation_config.eos_token_id = [expected[-1]]
    engine = SERVE["Engine"](model, pages=4, max_pages=3, max_requests=3, budget=12)
    with pytest.raises(ValueError, match="48 at most"):
        engine.add([1] * 40, 9)
    engine.add([5, 6, 7], 9)
    assert [request.tokens for request in engine.serve()] == [expected]


@pytest.mark.skipif(HAS_GPU, reason="the CPU covers this, which would take more binaries")
@pytest.mark.parametrize("name", ["Mistral", "Qwen2", "Phi3", "Starcoder2"])
def test_serving_the_other_models_with_a_window(name):
    window = {"use_sliding_window": True, "max_window_layers": 1} if name == "Qwen2" else {}
    model = tiny(name, sliding_window=4, **window)
    expected = generated(model, prompt := list(range(5, 15)), 3)
    if name == "Mistral":
        model.config.head_dim = None
    engine = SERVE["Engine"](model, pages=1, max_pages=1, max_requests=1, budget=12)
    engine.add(prompt, 3)
    assert [request.tokens for request in engine.serve()] == [expected]


def test_serving_refuses_a_model_that_it_would_get_wrong():
    dynamic = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    models = {
        "type 'gemma2'": tiny("Gemma2"),
        "dynamic RoPE": tiny("Llama", rope_parameters=dynamic),
    }
    for message, model in models.items():
        with pytest.raises(ValueError, match=message):
            SERVE["Engine"](model, pages=1, max_pages=1)
        assert model.config._attn_implementation == "eager"


@pytest.mark.matrix
def test_serving_runs_as_a_script(capsys):
    load()
    SERVE["main"](NAME)
    assert "The capital of France is Paris" in capsys.readouterr().out


@torch.no_grad()
def test_perplexity_strays_with_the_format_s_precision():
    model, windows = tiny("Llama").cpu(), prompts(*["x" * 24] * 2)[0].cpu()
    exact = math.exp(model(windows, labels=windows).loss)
    float32, bf16, fp8, mxfp4 = (
        abs(PERPLEXITY["perplexity"](model, windows, (format, format)) / exact - 1)
        for format in (None, "bf16", "fp8", "mxfp4")
    )
    assert float32 < 1e-5 < bf16 < min(fp8, mxfp4)


def test_the_manual_s_example_runs():
    names = run_examples("docs/guide/transformers.md")
    assert names["tokens"].shape == (1, 7) and "LatentAttention" in str(names["model"])


@pytest.mark.skipif(HAS_GPU, reason="its launches are pretended, so its logits are not written")
@pytest.mark.parametrize(
    "name", ["Llama", "DeepseekV3", pytest.param("DeepseekV32", marks=pytest.mark.matrix)]
)
def test_after_the_manual_s_warm_up_no_padding_needs_another_binary(monkeypatch, name):
    names, model = (
        run_examples("docs/guide/transformers.md"),
        tiny(name, num_hidden_layers=1).bfloat16(),
    )
    if name == "Llama":
        model = on_foveal(model)
    else:
        convert_deepseek(model)
    monkeypatch.setenv("FOVEAL_BACKEND", "hopper")
    names["model"], asked = model, pretend(monkeypatch)
    count = warm_up(names["step"], rows=2, tokens=8)
    for rows in ["x"], ["xxxxx"], ["xxxxx", "..xxx"], ["xxxx", "xx.."]:
        greedy(model, *prompts(*rows), 3)
    assert len(asked) == count > 0
