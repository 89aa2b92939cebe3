"""`bench paged`: its cases, inputs, checks and peers. Foveal's side runs on the reference."""

import importlib.util
import sys
import weakref
from types import SimpleNamespace

import pytest
import result_pages
import torch
from support.machine import DEVICE, IS_HOPPER

import foveal
from foveal.bench import FAMILIES, measure, report, result, timing
from foveal.bench.accuracy import judge, sampled_requests
from foveal.bench.paged import FAMILY, GROUPS, Case, expected, make_inputs
from foveal.cli import _parser, main
from foveal.cli.bench import jobs_of
from foveal.runtime.target import Target

TINY = "--batch 3 --keys 40 --heads 4 --kv-heads 2 --head-size 16"


@pytest.fixture
def bench(tmp_path, on_reference, monkeypatch):
    """Runs the command, and returns what it saved."""
    monkeypatch.setattr(timing, "read_ceiling_gb_s", lambda: 1000.0)

    def run(flags, status=0, **changes):
        path = tmp_path / "paged.json"
        monkeypatch.setitem(FAMILIES, "paged", FAMILY._replace(**changes))
        assert main(["bench", "paged", "--json", str(path), *flags.split()]) == status
        return result.load(path)

    return run


def attend(q, k, v, q_indptr, kv_lens, table, left):
    batch = foveal.Batch.paged(kv_lens, table, q_indptr=q_indptr)
    return foveal.paged_attention(q, k, v, batch, window=(left, 0), backend="reference")


def fa3(q, k, v, most, q_indptr, longest, seqused_k, block_table, window_size, **others):
    assert (most, longest) == (q_indptr.diff().max(), seqused_k.max()) and others["causal"]
    if q.itemsize == 1:
        q, k, v = map(foveal.Quantized, (q, k, v), (others[f"{x}_descale"][0] for x in "qkv"))
    return attend(q, k, v, q_indptr, seqused_k, block_table, window_size[0])


def unified(
    q, k, v, out, q_indptr, most, kv_lens, longest, scale, causal, window, table, *rest, **mode
):
    if mode == {"kv_quant_mode": 1}:
        k, v = map(foveal.Quantized, (k, v), rest[2:4])
    assert (most, longest, scale) == (q_indptr.diff().max(), kv_lens.max(), q.shape[2] ** -0.5)
    out.copy_(attend(q, k, v, q_indptr, kv_lens, table, window[0]))


class PrefillWrapper:
    def __init__(self, workspace, **options):
        pass

    def plan(self, q_indptr, indptr, pages, last, *sizes, window_left=-1, **options):
        counts = indptr.diff()
        table = torch.nn.utils.rnn.pad_sequence(pages.split(counts.tolist()), batch_first=True)
        self.arguments = q_indptr, (counts - 1) * sizes[3] + last, table, window_left

    def run(self, q, kv):
        return attend(q, *kv, *self.arguments)


class DecodeWrapper(PrefillWrapper):
    def plan(self, *arguments, **options):
        super().plan(None, *arguments, **options)


@pytest.fixture
def hopper(monkeypatch):
    """The run takes itself to be on an sm_90 GPU, where stand-ins for the peers are installed."""
    interface = SimpleNamespace(
        get_scheduler_metadata=lambda *_, **__: None, flash_attn_varlen_func=fa3
    )
    modules = {
        "vllm.vllm_flash_attn": SimpleNamespace(flash_attn_interface=interface),
        "vllm.vllm_flash_attn._vllm_fa3_C": SimpleNamespace(),
        "vllm.v1.attention.ops.triton_unified_attention": SimpleNamespace(
            unified_attention=unified, KVQuantMode=SimpleNamespace(FP8_PER_TENSOR=1)
        ),
        "flashinfer": SimpleNamespace(
            BatchDecodeWithPagedKVCacheWrapper=DecodeWrapper,
            BatchPrefillWithPagedKVCacheWrapper=PrefillWrapper,
        ),
    }
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr(importlib.metadata, "version", lambda _: "1")
    monkeypatch.setattr("foveal.bench.paged._FLASHINFER_WORKSPACE", 1)
    monkeypatch.setattr(measure, "target_of", lambda _: Target("cuda", "sm_90", 132, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(timing, "cold_copies", lambda _: 2)
    monkeypatch.setattr(timing, "graph_us", lambda _: 100.0)
    monkeypatch.setattr(timing, "long_graph_us", lambda _: 5000.0)


def jobs(text):
    return jobs_of(FAMILY, _parser().parse_args(["bench", "paged", *text.split()]), True)


def test_published_cases():
    counts = [len(jobs(f"--group {name}")) for name in GROUPS]
    assert counts == [10, 18, 2, 5, 2, 4, 7, 8, 5, 9, 4, 6, 1, 2, 6] and len(jobs("--full")) == sum(
        counts
    )
    mixed = jobs("--group mixed")[0].case
    assert [x[:2] for x in mixed.requests()] == [(1024, 5120)] * 2 + [(1, 4096)] * 62
    assert [job.case.requests()[0][:2] for job in jobs("--group prefill")] == [
        (2048, 2048),
        (8192, 8192),
    ]
    largest = jobs("--full")[-1].case
    assert 125e9 < largest.least_bytes() < largest.needed_bytes() < 131e9


@pytest.mark.parametrize("window", [0, 1, 7, 100])
def test_work_is_that_of_the_mask(window):
    case = Case(5, 9, 4, 2, 16, 3, 1, 20, "log-uniform", window=window)
    pairs = keys_read = 0
    for tokens, keys, _ in case.requests():
        behind = torch.arange(keys - tokens, keys)[:, None] - torch.arange(keys)
        seen = (behind >= 0) & (behind < (window or keys))
        pairs, keys_read = pairs + seen.sum(), keys_read + seen.any(0).sum()
    assert case.flops() == pairs * 4 * 16 * 4
    assert case.least_bytes() == (keys_read * 2 + (20 + 4 * 3) * 4) * 16 * 2 * 2


@pytest.mark.parametrize("cache", ["bf16", "fp16", "fp8"])
def test_cache_is_drawn_in_slices_and_without_pages_behind_the_window(cache, monkeypatch):
    monkeypatch.setattr("foveal.bench.family._SLICE", 1000)
    x = make_inputs(Case(2, 4096, cache=cache, window=17), DEVICE)
    assert sorted(x.table[:, -2:].flatten().tolist()) == list(range(len(x.k))) == [0, 1, 2, 3]
    assert x.k.float().std(dim=(1, 2, 3)).tolist() == pytest.approx([1] * 4, abs=0.05)


def test_flags_reach_the_call(bench):
    seen = set()

    def spy(q, k, v, batch, window, max_q_len, batch_invariant, **others):
        data = getattr(k, "data", k)
        seen.add((q.shape, data.dtype, data.stride(), window, max_q_len, batch_invariant))
        keywords = {"window": window, "max_q_len": max_q_len, "batch_invariant": batch_invariant}
        return foveal.paged_attention(q, k, v, batch, **keywords, **others)

    variant = "--tokens 2 --chunks 1 --chunk-tokens 9 --page-size 5 --layout HND --window 7"
    (row,) = bench(f"{TINY} {variant} --cache fp8 --invariant", op=spy)["rows"]
    modes = (torch.float8_e4m3fn, True), (torch.float8_e4m3fn, False), (torch.bfloat16, True)
    assert seen == {((13, 4, 16), dtype, (160, 16, 80, 1), (6, 0), 9, x) for dtype, x in modes}
    assert list(row["baselines"]) == ["our bf16", "default mode"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--heads 12", "--heads is 12, and --kv-heads 8"),
        ("--head-size 20", "pass a multiple of 8"),
        ("--cache int4 --head-size 96", "pass a --head-size of 64, 128 or 256"),
        ("--chunk-tokens 8", "pass --chunks too"),
        ("--group mixed --batch 1", "--batch is 1, too few for 2 chunks"),
        ("--full --window 0", "drop it or --window"),
        ("--batch 8192 --keys 1000000", "lower --batch"),
    ],
)
def test_flags_that_cannot_be_served(flags, message, capsys):
    assert main(["bench", "paged", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_sample_has_a_chunk_and_a_decode():
    x = make_inputs(Case(40, 30, 4, 2, 16, chunks=2, chunk_tokens=100, window=50), DEVICE)
    wanted, out = expected(x), foveal.paged_attention(**x.keywords(), backend="reference")
    assert wanted.requests == 16 and len(wanted.tokens) == 48 + 15
    assert judge(wanted, [out])["correct"]
    for token, factor in (0, 1.1), (50, 1.1), (99, 1.1), (237, 1.1), (150, torch.nan):
        changed = out.clone()
        changed[token] *= factor
        assert not judge(wanted, [changed])["correct"]
    assert sampled_requests(256, 120000) == [0, 85, 170, 255]


def test_peers_get_the_same_problem(bench, hopper):
    variants = "--chunks 0 1 --chunk-tokens 9 --window 0 20 --lengths one-long --flashinfer"
    for row in bench(f"{TINY} {variants}")["rows"]:
        errors = {name: other["error"] for name, other in row["peers"].items()}
        assert errors == dict.fromkeys(("FA3", "vLLM Triton", "FlashInfer"), row["error"])


def test_int4_is_checked_and_timed_beside_fp8(bench, hopper):
    (row,) = bench(f"{TINY} --head-size 64 --cache int4")["rows"]
    assert row["correct"] and 0 < row["error"] < 8e-3
    assert [x["cache"] for x in (row["baselines"]["our FP8"], row["peers"]["FA3"])] == ["fp8"] * 2
    tokens = 3 * 4 * 64 * 2 * 2
    assert Case(3, 40, 4, 2, 64, cache="int4").least_bytes() == 3 * 40 * 2 * 2 * 34 + tokens


def test_flashinfer_needs_its_flag_and_a_case(bench, hopper, capsys):
    assert list(bench(TINY)["rows"][0]["peers"]) == ["FA3", "vLLM Triton"]
    peers = bench(f"{TINY} --cache fp8 --flashinfer")["rows"][0]["peers"]
    assert list(peers) == ["FA3", "vLLM Triton"] and all(x["correct"] for x in peers.values())
    assert [x["fp8_query"] for x in peers.values()] == [True, False]
    assert "despite --flashinfer" in capsys.readouterr().err


@pytest.mark.skipif(
    not (IS_HOPPER and importlib.util.find_spec("vllm")), reason="needs sm_90 and vllm"
)
def test_peers_compute_the_same(bench):
    for row in bench("--batch 3 --keys 8000 --chunks 0 1 --chunk-tokens 50")["rows"]:
        assert [other["correct"] for other in row["peers"].values()] == [True, True]


def test_one_large_cache_exists_at_a_time(bench, hopper, monkeypatch):
    monkeypatch.setattr(timing, "is_cold", lambda _: True)
    monkeypatch.setattr(measure, "_HUGE_BYTES", 0)
    monkeypatch.setattr(measure, "copy_of", None)
    monkeypatch.setattr(measure, "compile_peers", lambda *_: None)
    drawn = []

    def draw(case, device):
        assert not any(cache() is not None for cache in drawn)
        x = make_inputs(case, device)
        drawn.extend([weakref.ref(x.k)] * (not x.k.is_meta))
        return x

    rows = bench(f"{TINY} --keys 50 60 --invariant", make_inputs=draw)["rows"]
    assert len(drawn) == 2 and [row["peers"]["FA3"]["us"] for row in rows] == [5000] * 2


def test_long_case_that_does_not_fit_is_skipped(bench, capsys):
    def draw(case, device):
        x = make_inputs(case, device)
        if case.keys == 50 and not x.q.is_meta:
            raise torch.OutOfMemoryError
        return x

    rows = bench(f"--group long --batch 2 --keys 50 9 {2**30}", make_inputs=draw)["rows"]
    assert [row["keys"] for row in rows] == [9, 9]
    assert capsys.readouterr().err.count("is skipped") == 4


def test_run_that_is_cut_short_keeps_its_rows(bench):
    def draw(case, device):
        x = make_inputs(case, device)
        if case.keys == 50 and not x.q.is_meta:
            raise torch.OutOfMemoryError
        return x

    assert len(bench(f"{TINY} --keys 9 50", status=2, make_inputs=draw)["rows"]) == 1


def test_published_cases_make_the_manual(bench, hopper, tmp_path):
    def quick(grids):  # other back ends would compile
        return [
            grid._replace(variants=list(map(FAMILY.without_gpu, grid.variants)))
            for grid in grids
            if not grid.backend
        ]

    groups = {name: quick(grids) for name, grids in GROUPS.items()}
    found = bench(f"--full --batch 3 --keys 20 --plot {tmp_path / 'chart.svg'}", groups=groups)
    assert main(["report", str(tmp_path / "paged.json"), "--markdown"]) == 0
    peers, over_fp8 = ["to FA3", "to vLLM Triton"], ["to FA3", "to our bf16"]
    over_int4 = ["to FA3", "to our FP8"]
    assert [table.header[6:] for table in report.tables(found)] == [
        *[peers] * 3, over_fp8, peers, *[["to FA3"]] * 2, *[over_fp8] * 3,
        ["to FA3"], over_fp8, over_int4, ["to our FP8"], *[over_int4] * 2, peers[::-1],
        ["to no spans"], [*peers, "to default mode"], peers,
    ]  # fmt: skip
    assert "x our bf16 |" in result_pages.overview(found)
    assert "| 32/8 x 128 | 3 x 20, 2 chunks of 16 |" in report.markdown(found)
