"""`bench sparse`: its cases, checks and peers. Foveal's side runs on the reference."""

import functools
import importlib.metadata
import operator
import sys
from collections import defaultdict
from types import SimpleNamespace

import pytest
import result_pages
import torch
from support.benchmarks import on_hopper
from support.machine import DEVICE, HAS_GPU

import foveal
from foveal.bench import FAMILIES, measure, report, result, sparse, timing
from foveal.bench.sparse import (
    ATTEND,
    FAMILY,
    GROUPS,
    LOGITS,
    SELECT,
    TOP_K,
    Case,
    expected,
    judge,
    make_inputs,
    run_step,
)
from foveal.cli import _parser, main
from foveal.cli.bench import jobs_of
from foveal.runtime.target import Target

REFERENCE = {"backend": "reference"}


def on_reference(backend=None, **keywords):
    return run_step(**keywords, **REFERENCE)


def ragged_logits(q, k, weights, starts, ends, columns):
    assert q[1] is None and columns == len(k[0])
    k = foveal.Quantized(*k)
    return foveal.indexer_logits(q[0], k, weights, ends, starts=starts, **REFERENCE)


def paged_logits(q, pages, weights, lengths, table, plan, columns):
    assert plan is lengths and q[0].shape[:2] == lengths.shape and pages.shape[1:] == (64, 1, 132)
    assert columns == 64 * table.shape[1]
    arguments = q[0][:, 0], foveal.Quantized(pages, format="fp8_indexer"), weights, lengths[:, 0]
    return foveal.indexer_logits(*arguments, block_table=table, **REFERENCE)


def fast_topk(logits, out, ends, starts):
    out.copy_(foveal.top_k(logits, out.shape[1], ends, starts=starts, **REFERENCE).flip(1))


def sparse_prefill(q, kv, indices, scale):
    assert q.shape[1] == 64 and kv.shape[1:] == (1, 576)
    return (foveal.sparse_mla(q, kv[:, 0], indices[:, 0], softmax_scale=scale, **REFERENCE),)


def sparse_decode(q, kv, table, lengths, rank, plan, softmax_scale, is_fp8_kvcache, indices):
    assert q.shape[1:3] == (1, 64) and kv.shape[1:] == (64, 1, 656) and is_fp8_kvcache
    arguments = q[:, 0], foveal.Quantized(kv, format="fp8_ds_mla"), indices[:, 0]
    return (foveal.sparse_mla(*arguments, softmax_scale=softmax_scale, **REFERENCE)[:, None],)


@pytest.fixture
def hopper(monkeypatch):
    """The run takes itself to be on an sm_90 GPU. The nth rival of a row takes 100 n us."""
    library = SimpleNamespace(
        fp8_fp4_mqa_logits=ragged_logits,
        fp8_fp4_paged_mqa_logits=paged_logits,
        get_paged_mqa_logits_metadata=lambda lengths, *_: lengths,
        get_num_sms=lambda: 132,
        flash_mla_sparse_fwd=sparse_prefill,
        flash_mla_with_kvcache=sparse_decode,
        get_mla_metadata=lambda: (None, None),
    )
    library.deep_gemm = library.flash_mla_interface = library
    modules = {peer.module for peer in sparse.PEERS if peer.arch}
    for name in *modules, "vllm.third_party", "vllm.third_party.flashmla":
        monkeypatch.setitem(sys.modules, name, library)
    for owner, name, value in (
        (measure, "with_backends", on_hopper),
        (importlib.metadata, "version", lambda _: "1"),
        (measure, "target_of", lambda _: Target("cuda", "sm_90", 132, 0)),
        (measure, "_peak_bytes", lambda *_: 0),
        (sparse, "MODEL_COUNT", 16),
        (sparse, "_FLASH_MLA_KEYS", 16),
        (sparse, "_fast_topk", lambda: fast_topk),
        (sparse, "gather_kernel", defaultdict(lambda: lambda *_: None)),
        (torch.cuda, "get_device_name", lambda _: "a card"),
        (timing, "read_ceiling_gb_s", lambda: 1000.0),
        (timing, "cold_copies", lambda _: 2),
        (timing, "turn_graph", lambda calls: None),
        (timing, "in_turns", lambda graphs: [100.0 * (n + 1) for n in range(len(graphs))]),
    ):
        monkeypatch.setattr(owner, name, value)


def test_published_cases():
    jobs = jobs_of(FAMILY, _parser().parse_args(["bench", "sparse", "--full"]), True)
    assert [sum(job.group == name for job in jobs) for name in GROUPS] == [4, 2, 4, 4, 2, 2, 2, 2]
    for job in jobs:
        served = [p.name for p in sparse.PEERS if job.wants(p.name) and p.nearest(job.case)]
        assert served == list(job.peers) and job.case.needed_bytes() < 40e9


def test_work_is_that_of_the_ranges_and_the_tensors():
    case = Case(3, 10, LOGITS, heads=2, head_size=32, selected=9)
    x = make_inputs(case, DEVICE)
    read = sum(part.nbytes for part in (x.q, x.k, x.k_scale, x.weights))
    assert (case.least_bytes(), case.flops()) == (read + 4 * (8 + 9 + 10), 2 * 27 * 2 * 32)
    case = case._replace(step=ATTEND)
    x = make_inputs(case, DEVICE)
    assert case.least_bytes() == sum(part.nbytes for part in (x.q, x.k, x.indices, x.new_out()))
    assert case.flops() == 2 * (x.indices >= 0).sum() * 2 * (576 + 512)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--head-size 48", "--head-size is 48"),
        ("--heads 128", "pass at most 64, or --step sparse_mla"),
        ("--batch 9 --keys 8", "pass at least the prompt's 9 tokens"),
        ("--lengths one-long", "drop it, or pass --decode"),
        ("--step sparse_mla --head-size 64", "--head-size is the indexer's"),
        ("--step indexer_logits --selected 8", "--selected has no effect"),
    ],
)
def test_flags_that_cannot_be_served(flags, message, capsys):
    assert main(["bench", "sparse", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("phase", [[], ["--decode"], ["--decode", "--lengths", "log-uniform"]])
def test_every_step_runs_with_rows_shorter_than_the_selection(phase, tmp_path):
    flags = f"--batch 2 --keys 70 --heads 2 --selected 80 --json {tmp_path / 'x.json'}"
    assert main(["bench", "sparse", *flags.split(), "--backend", "reference", *phase]) == 0
    rows = result.load(tmp_path / "x.json")["rows"]
    assert [row["step"] for row in rows] == [LOGITS, TOP_K, SELECT, ATTEND]


@pytest.mark.parametrize("decode", [False, True])
@pytest.mark.parametrize("step", [LOGITS, TOP_K, SELECT, ATTEND])
def test_a_wrong_row_is_found(step, decode):
    x = make_inputs(Case(3, 100, step, decode, 8, 32, 8), DEVICE)
    wanted, out = expected(x), on_reference(**x.keywords(), out=x.new_out())
    assert judge(wanted, [out, out])["correct"] and not judge(wanted, [x.new_out()])["correct"]
    if out.is_floating_point():
        mistakes = [out[0, 0] + out[0, :8].abs().max(), torch.nan]
    else:
        every = on_reference(**x._replace(case=x.case._replace(selected=98)).keywords())[0]
        worse = every[~torch.isin(every, out[0])][0]
        mistakes = [worse, out[0, 1], -1, 10**6] + [out[0, 0] + 128] * decode
    for mistake in mistakes:
        changed = out.clone()
        changed[0, 0] = mistake
        assert not judge(wanted, [out, changed])["correct"]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_gather_kernel_reads_every_selected_word():
    x = make_inputs(Case(8, 40, ATTEND, heads=1, selected=36), DEVICE)
    words, sums = x.k.view(torch.int32), torch.empty_like(x.ends)
    sparse.gather_kernel[(8,)](words, x.indices, sums, 36, 16, 256, 32)
    selected = [words[row[row >= 0]].flatten().tolist() for row in x.indices]
    assert sums.tolist() == [functools.reduce(operator.xor, some) for some in selected]


def test_published_cases_beside_their_peers_make_the_manual(hopper, tmp_path, monkeypatch):
    def cut(grid):
        (case,) = grid.variants
        return grid._replace(variants=[case._replace(heads=min(case.heads, 32), selected=16)])

    groups = {name: list(map(cut, grids)) for name, grids in GROUPS.items()}
    monkeypatch.setitem(FAMILIES, "sparse", FAMILY._replace(op=on_reference, groups=groups))
    monkeypatch.setattr("foveal.cli.bench.target_of", measure.target_of)
    flags = f"--full --batch 2 --keys 70 --json {tmp_path / 'sparse.json'}"
    assert main(["bench", "sparse", *flags.split()]) == 0
    found = result.load(tmp_path / "sparse.json")
    for row in found["rows"]:
        right = tuple(name for name, other in row["peers"].items() if other["correct"])
        assert right == GROUPS[row["group"]][0].peers
    assert [table.header[4] for table in report.tables(found)[1:3]] == ["TFLOP/s", "GB/s"]
    assert "| `top_k`, decode | 2.00x SGLang, 3.00x torch.topk |" in result_pages.overview(found)
    assert "to gather only" in report.markdown(found)
