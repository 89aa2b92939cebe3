"""`bench engine` without an engine: its flags and tables, and the recording and replay of calls."""

import json

import pytest
import torch
from support.machine import DEVICE
from support.tensors import index

import foveal
from foveal import Batch
from foveal.bench import calls, engine, result
from foveal.cli import main

I32 = torch.int32


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)


def paged_batch(starts, keys):
    table = torch.arange(4 * len(keys), dtype=I32, device=DEVICE).view(-1, 4)
    return Batch.paged(index(keys, I32), table, q_indptr=index(starts, I32))


def a_step():
    """Each batch ends with a request that only pads it."""
    cache = foveal.quantize(normal(12, 2, 16, 128), "fp8")
    cache = foveal.Quantized(cache.data.transpose(1, 2), cache.scale)
    mixed = paged_batch([0, 1, 21, 21], [60, 33, 0])
    foveal.paged_attention(normal(24, 8, 128), cache, cache, mixed, window=(31, 0))
    for batch in paged_batch([0, 2, 4, 4], [64, 7, 0]), mixed:  # no peer takes the second
        foveal.mla_decode(normal(24, 16, 576), normal(12, 16, 576), batch, softmax_scale=0.1)
    starts, q, kv = index([0, 5, 40, 40], I32), normal(40, 2, 192), normal(40, 2, 128)
    batch = Batch.ragged(starts, q_indptr=starts)
    foveal.flash_attention(q, kv, kv, batch, k_rope=normal(40, 64), causal=True)


def figures(backend, speed):
    chat = {"tokens_s": 1000.0 * speed, "first_token_ms": 50 / speed}
    times = {"start_s": 20.0, "warm_up_s": speed - 1, "first_requests_s": 0.5}
    return {"backends": [backend], **times, "workloads": {"chat": chat}}


@pytest.fixture
def saved(tmp_path, on_reference):
    recorder = calls.Recorder()
    with recorder.recording():
        a_step(), a_step()
    a_step()  # which is not recorded
    engines = {"default": figures("FLASH_ATTN", 1), "foveal": figures("FOVEAL_GQA", 2)}
    found = {"model": "some/model", "engines": engines, "calls": recorder.sample()}
    result.save(result.new_result("engine", torch.device(DEVICE)) | found, tmp_path / "run.json")
    return tmp_path / "run.json"


def test_a_recorded_case_has_the_calls_sizes(saved):
    paged, mla, prefill = result.load(saved)["calls"]
    wanted = {"heads": 8, "kv_heads": 2, "cache": "fp8", "layout": "HND", "window": 32}
    assert paged.items() >= (wanted | {"lengths": "1:60 20:33", "page_size": 16}).items()
    assert mla.items() >= {"lengths": "2:64 2:7", "tokens": 2, "cache": "bf16"}.items()
    assert prefill.items() >= {"lengths": "5:5 35:35", "rope_size": 64, "causal": True}.items()


def test_the_replay_checks_and_times_those_sizes(saved, tmp_path, capsys, monkeypatch):
    monkeypatch.delenv("FOVEAL_BACKEND")
    assert main(["bench", "--replay", str(saved), "--json", str(tmp_path / "replay.json")]) == 0
    replay = result.load(tmp_path / "replay.json")
    paged, mla, prefill = (result.case_of(replay, row) for row in replay["rows"])
    assert [x[:2] for x in paged.requests()] == [(1, 60), (20, 33)]
    assert mla.request_lengths() == [64, 7] and prefill.prompts() == [5, 35]
    assert "Against the best peer" in capsys.readouterr().out


def test_a_long_run_is_sampled_by_work(on_reference):
    recorder, cache = calls.Recorder(), normal(4, 64, 1, 64)
    with recorder.recording():
        for keys in [*range(1, 101), *[256] * 50]:
            foveal.paged_attention(normal(1, 1, 64), cache, cache, paged_batch([0, 1], [keys]))
    kept = [call["keys"] for call in recorder.sample()]
    assert kept[-1] == 256 and 5 < len(kept) <= calls.SAMPLE and kept[0] > 10


def test_a_ratio_above_one_means_that_foveal_is_faster(saved, capsys):
    assert main(["report", str(saved), "--markdown"]) == 0
    table = capsys.readouterr().out
    assert "| figure | FLASH_ATTN | FOVEAL_GQA | ratio |" in table
    assert "| chat: tokens/s | 1000 | 2000 | 2.00x |" in table
    assert "| chat: first token, ms | 50 | 25 | 2.00x |" in table


def test_resizing_keeps_a_workloads_kind():
    chat, prompts = (engine.WORKLOADS[name].resized(3, 300, 7) for name in ("chat", "prompts"))
    assert (chat[:4], prompts[:4]) == ((3, 20, 300, 7), (3, 300, 300, 1))


def test_bad_requests_are_refused_before_an_engine_starts(saved, tmp_path, capsys):
    before, found = saved.read_bytes(), json.loads(saved.read_text())
    (bare := tmp_path / "bare.json").write_text(json.dumps(found | {"calls": []}))
    for damage in {"lengths": "1:x"}, {"cache": "int3"}, {"lengths": "equal", "batch": 0}:
        broken = found | {"calls": [found["calls"][0] | damage]}
        (tmp_path / "broken.json").write_text(json.dumps(broken))
        assert main(["bench", "--replay", str(tmp_path / "broken.json")]) == 2
        assert "is not a benchmark result" in capsys.readouterr().err
    ranks = '--settings={"tensor_parallel_size": 2}'
    wrong = {
        "pass --json FILE too": ["engine", "m", "--record"],
        "--cache is fp8": [
            "engine",
            "m",
            "--cache",
            "fp8",
            '--settings={"kv_cache_dtype": "auto"}',
        ],
        "has no calls": ["--replay", bare],
        "sees only one process": ["engine", "m", "--record", "--json", saved, ranks],
        "no workload decodes": ["engine", "m", "--workload", "prompts", "--new-tokens", 9],
        "the same file as --replay": ["--replay", saved, "--json", saved],
        "drop it or --sweep": ["--replay", saved, "--sweep"],
        "drop it or paged": ["--replay", saved, "paged"],
    }
    for message, flags in wrong.items():
        assert main(["bench", *map(str, flags)]) == 2
        assert message in capsys.readouterr().err
    for settings, message in (
        ("[1]", "not a JSON object"),
        ('{"attention_backend": "x"}', "leave it out"),
    ):
        with pytest.raises(SystemExit):
            main(["bench", "engine", "m", "--settings", settings])
        assert message in capsys.readouterr().err
    assert saved.read_bytes() == before
