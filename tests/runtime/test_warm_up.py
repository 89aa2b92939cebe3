"""After `warm_up`, calls of any sizes within its limits ask for no other binary."""

import functools
import re

import pytest
import torch
import triton
import triton.language as tl
from support.machine import HAS_GPU, ROOT, finish, start_python
from support.tensors import zeros
from support.warming import BF16, CPU, FN, H200, TARGETS, forget_binaries, pretend, sweep, warm_up
from triton import cdiv

import foveal
from foveal.cli import _parser, main
from foveal.cli.warm_up import step_of
from foveal.compat.flash_attn import flash_attn_with_kvcache
from foveal.runtime import launch, workers
from foveal.runtime.backends import GluonError
from foveal.runtime.warm_up import explore
from foveal.runtime.workers import sys

USUAL = [
    ("hopper", "mla --requests 16 --tokens 100 --keys 2"),
    ("hopper", "paged --requests 8 --tokens 40 --keys 1"),
    ("hopper", "paged --cache int4 --calibrated --requests 8 --tokens 40 --keys 1"),
    ("hopper", "sparse --requests 200 --tokens 300 --keys 70000"),
    ("sm_80", "sparse --requests 2 --tokens 40 --keys 9001 --page-size 1"),
]
THOROUGH = [
    *("mla", "mla --heads 128 --cache bf16 --lse", "mla --heads 5 --cache mxfp4 --invariant"),
    *("paged", "paged --heads 28 --kv-heads 4 --cache fp8 --sinks", "paged --heads 8 --softcap"),
    *("sparse", "sparse --heads 128 --keys 1048576", "sparse --page-size 1 --selected 512"),
]
CASES = [
    *(pytest.param(*case, 100) for case in USUAL),
    *(
        pytest.param(place, flags, 3000, marks=pytest.mark.matrix)
        for place in TARGETS
        for flags in THOROUGH
    ),
]


@pytest.mark.parametrize(("place", "flags", "count"), CASES)
def test_a_sweep_asks_for_nothing_new(monkeypatch, place, flags, count):
    monkeypatch.setenv("FOVEAL_BACKEND", TARGETS[place][0])
    asked = pretend(monkeypatch, TARGETS[place][1])
    step, limits = step_of(_parser().parse_args(["warm-up", *flags.split()]), CPU)
    assert warm_up(step, **limits) == len(asked) > 0
    before = len(asked)
    sweep(step, limits, count)
    assert asked[before:] == []


def test_the_command_covers_any_window(monkeypatch):
    asked = pretend(monkeypatch, H200)
    flags = (
        "warm-up paged --heads 8 --kv-heads 8 --page-size 16 --requests 2 --tokens 64 --keys 512"
    )
    step, limits = step_of(_parser().parse_args(flags.split()), CPU)
    before = warm_up(step, **limits)
    q, k = torch.empty(64, 8, 128, dtype=BF16), torch.empty(9, 16, 8, 128, dtype=BF16)
    lengths, table, starts = (torch.zeros(shape).int() for shape in (2, (2, 32), 3))
    for left in 0, 256, 257, 4095:
        batch = foveal.Batch.paged(lengths, table, q_indptr=starts)
        foveal.paged_attention(q, k, k, batch, window=(left, 0))
    assert len(asked) == before


def test_the_search_finds_a_class_of_one_size_and_goes_on_from_there():
    def needs(point):
        rows, columns = point
        inner = {columns % 4 == 0} if rows == 37 and 256 < columns <= 512 else set()
        return frozenset({min(max(rows, 36), 38), *inner}), frozenset()

    assert explore(needs, [100, 1000]) == {36, 37, 38, False, True}


def merge(tokens):
    out, lse = torch.empty(tokens, 16, 512, dtype=BF16), torch.empty(tokens, 16)
    foveal.merge_states(out, lse, out, lse)


def decode(requests, kv=None, **options):
    kv = torch.empty(2, 64, 576, dtype=BF16) if kv is None else kv
    batch = foveal.Batch.paged(torch.empty(requests).int(), torch.empty(requests, 3).int())
    q = torch.empty(requests, 16, 576, dtype=BF16)
    foveal.mla_decode(q, kv, batch, softmax_scale=1.0, **options)


def test_real_tensors_count_with_their_alignment_and_are_not_written(monkeypatch):
    asked = pretend(monkeypatch)
    kv, out = torch.zeros(1 + 2 * 64 * 576, dtype=BF16)[1:].view(2, 64, 576), torch.ones(4, 16, 512)
    out = out.bfloat16()

    def step(requests):
        kv[0] += 1
        decode(requests, kv, out=out[:requests].zero_())

    warm_up(step, requests=4)
    assert "mla_decode_kernel" in asked and (out == 1).all() and not kv.any()  # `portable`'s
    before = len(asked)
    decode(3, kv, backend="portable")
    assert len(asked) == before


@pytest.mark.parametrize("is_inference", [False, True])
@pytest.mark.parametrize("mode", [False, True])
def test_a_step_may_take_views_of_real_tensors_in_either_mode(monkeypatch, is_inference, mode):
    pretend(monkeypatch, H200)
    with torch.inference_mode(is_inference):
        layers = torch.empty(3, 2, 64, 576, dtype=BF16)
    with torch.inference_mode(mode):
        assert warm_up(lambda requests: decode(requests, layers[1]), requests=1) == 2


def test_a_drop_in(monkeypatch):
    monkeypatch.setenv("FOVEAL_BACKEND", "hopper")
    asked, caches = pretend(monkeypatch), torch.empty(2, 2, 256, 2, 128, dtype=BF16).unbind()

    def step(tokens):
        q, new = (torch.empty(2, tokens, heads, 128, dtype=BF16) for heads in (8, 2))
        flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=7, causal=True)

    count = warm_up(step, tokens=40)
    for tokens in range(1, 41):
        step(tokens)
    assert len(asked) == count


def test_gluon_that_does_not_build_gives_way_or_raises(monkeypatch):
    def compiler(kernel, *_):
        return GluonError("no such layout") if kernel.is_gluon() else "a binary"

    asked = pretend(monkeypatch, compiler=compiler)
    with pytest.warns(UserWarning, match="falls back from the hopper back end"):
        warm_up(decode, requests=2)
    assert "mla_decode_kernel" in asked
    with pytest.raises(ValueError, match="no such layout"):
        warm_up(functools.partial(decode, backend="hopper"), requests=2)


def test_any_other_kernel_that_does_not_build_raises(monkeypatch):
    pretend(monkeypatch, compiler=lambda *_: RuntimeError("out of registers"))
    monkeypatch.setenv("FOVEAL_BACKEND", "portable")
    with pytest.raises(RuntimeError, match="out of registers"):
        warm_up(merge, tokens=2)


def test_what_dead_workers_leave_is_compiled_here(monkeypatch, tmp_path):
    asked = pretend(monkeypatch)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(sys, "executable", "false")
    with pytest.warns(UserWarning, match="2 of foveal.warm_up's 2 workers ended early"):
        count = foveal.warm_up(decode, {"requests": 2}, device=CPU, workers=2, progress=False)
    assert count == len(asked) > 1


@pytest.mark.compiles
def test_workers_fill_the_disk_cache(monkeypatch, tmp_path, capsys):
    def step(tokens):
        foveal.quantize(torch.empty(tokens, 32, dtype=BF16), "fp8")

    hits, asked = [], pretend(monkeypatch, compiler=launch._compile)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    compilation = triton.knobs.compilation
    monkeypatch.setattr(compilation, "listener", lambda **x: hits.append(x["cache_hit"]))
    count = foveal.warm_up(step, {"tokens": 1}, device=CPU, workers=2)
    assert count == len(asked) > 1 and hits == [True] * count
    assert re.search(rf"Compiling.* {count}/{count}", capsys.readouterr().err)
    monkeypatch.setattr(workers, "_start", None)  # a later process needs none
    pretend(monkeypatch, compiler=launch._compile)
    assert foveal.warm_up(step, {"tokens": 1}, device=CPU, workers=2) == count


_STEP = tl.constexpr(3)


@pytest.mark.compiles
@pytest.mark.smoke
def test_a_key_on_disk_does_not_depend_on_what_was_compiled_before():
    def key(callee_first):
        @triton.jit
        def callee(x):
            return x + _STEP

        @triton.jit
        def caller(x):
            callee(x)

        for kernel in [callee] * callee_first + [caller]:
            hash(launch.Launch(kernel, 1, (0,), {}).variant(H200))
        return caller.cache_key

    assert key(True) == key(False)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"step": 3}, "step is a int"),
        ({"step": lambda tokens: None}, "ran no op of Foveal's"),
        ({"limits": {"tokens": 0}}, r"limits\['tokens'\] is 0; pass a Python int from 1"),
        ({"limits": {"tokens": [1, 2]}}, r"is \[1, 2\]"),
        ({"limits": 2}, "limits is a int"),
        ({"limits": {1: 2}}, "limits has the key 1"),
        ({"workers": 0}, "workers is 0"),
        ({"progress": "no"}, "progress is a str"),
        ({"device": "cuda:99"}, "device is 'cuda:99'"),
        ({"device": "meta"}, "device is 'meta'"),
        ({"limits": dict.fromkeys("abcdefg", 2)}, "there are 7 limits"),
        ({"step": decode, "limits": {"requests": 9000}}, r"(?s)limit is 8192.*'requests': "),
    ],
)
def test_bad_input(arguments, message):
    arguments = {"step": merge, "limits": {"tokens": 2}, "progress": False} | arguments
    with pytest.raises((TypeError, ValueError), match=message):
        foveal.warm_up(**arguments)


def test_a_limit_may_have_the_name_of_an_option():
    assert warm_up(lambda workers: merge(workers), workers=2) == 0


def test_command(monkeypatch, capsys):
    small = ["--requests", "1", "--tokens", "2", "--keys", "1", "--workers", "1"]
    for flag, value in ("--kv-heads", "5"), ("--head-size", "12"):
        assert main(["warm-up", "paged", flag, value, *small]) == 2
        assert f"{flag} is {value}; pass" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["warm-up", "sparse", "--keys", str(2**30)])
    assert "argument --keys" in capsys.readouterr().err
    if not HAS_GPU:
        assert main(["warm-up", "mla", *small]) == 0
        assert "nothing to compile" in capsys.readouterr().out
    asked = pretend(monkeypatch)
    monkeypatch.setattr("foveal.cli.warm_up.target_of", lambda device: H200)
    assert main(["warm-up", "sparse", *small]) == 0
    assert capsys.readouterr().out.startswith(f"{len(asked)} binaries are in ")


def test_the_example_of_the_docs(monkeypatch):
    asked, page = pretend(monkeypatch), (ROOT / "docs/guide/warm-up.md").read_text()
    monkeypatch.setattr(foveal, "warm_up", functools.partial(foveal.warm_up, workers=1))
    exec(*re.findall(r"```python\n(.*?)```", page, re.DOTALL), {})
    assert {"append_kernel", "merge_partials_kernel"} < set(asked)


def real_step(requests, tokens, keys):
    """Variants of the other tests. Every request is empty, so the calls are quick."""

    def batch(page_size):
        table = index(requests, cdiv(keys, page_size))
        return foveal.Batch.paged(index(requests), table, q_indptr=index(requests + 1))

    index, one = functools.partial(zeros, dtype=torch.int32), zeros(1, dtype=torch.float32) + 1
    kv, cache = foveal.Quantized(zeros(9, 1, 576, dtype=FN), one), zeros(2, 16, 2, 128)
    foveal.append_kv(kv, zeros(tokens, 576), zeros(tokens, dtype=torch.int64) - 1)
    q = zeros(tokens, 16, 576)
    state = foveal.mla_decode(q, kv, batch(1), softmax_scale=1.0, return_lse=True)
    foveal.merge_states(*state, *state)
    foveal.paged_attention(zeros(tokens, 8, 128), cache, cache, batch(16), return_lse=True)
    prompts = foveal.Batch.ragged(index(requests + 1), q_indptr=index(requests + 1))
    k = zeros(keys, 2, 128)
    foveal.flash_attention(zeros(tokens, 4, 128), k, k, prompts)
    slots = foveal.select_keys(
        zeros(requests, 64, 128, dtype=FN),
        foveal.Quantized(zeros(2, 64, 132, dtype=torch.uint8), format="fp8_indexer"),
        zeros(requests, 64, dtype=torch.float32), index(requests), 64,
        block_table=index(requests, cdiv(keys, 64)),
    )  # fmt: skip
    foveal.sparse_mla(zeros(requests, 16, 576), zeros(9, 576), slots, softmax_scale=1.0)


REAL_LIMITS = {"requests": 200, "tokens": 600, "keys": 8192}


@pytest.mark.gpu
def test_real_calls_after_a_warm_up(monkeypatch):
    asked = forget_binaries(monkeypatch, launch._compile)
    count = foveal.warm_up(real_step, REAL_LIMITS, workers=4)
    assert len(asked) == count > 0
    sweep(real_step, REAL_LIMITS, 200)
    torch.cuda.synchronize()
    assert asked[count:] == []


UNGUARDED = """
import torch, triton, foveal
print("started")
hits, x = [], torch.ones(3, 64, device="cuda")
triton.knobs.compilation.listener = lambda **found: hits.append(found["cache_hit"])
assert foveal.warm_up(lambda rows: foveal.quantize(x[:rows], "fp8"), {"rows": 3}, workers=2) == 2
assert (foveal.quantize(x, "fp8").data.float() == 448).all() and hits == [True, True], hits
"""


@pytest.mark.gpu
def test_a_script_without_a_main_guard_that_has_used_the_gpu(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED)
    process = start_python(tmp_path / "script.py", TRITON_CACHE_DIR=str(tmp_path / "cache"))
    assert finish(process).count("started") == 1
