"""The MLA benchmark's cases, checks, peers and files. Foveal's side runs on the reference."""

import importlib.util

import pytest
import result_pages
import torch
from support.machine import DEVICE, IS_HOPPER

import foveal
from foveal.bench import FAMILIES, measure, report, result, timing
from foveal.bench.accuracy import judge
from foveal.bench.family import LENGTHS, each, find_peers
from foveal.bench.mla import FAMILY, GROUPS, PEERS, Case, checked_requests, expected, make_inputs
from foveal.cli import _parser, main
from foveal.cli.bench import jobs_of
from foveal.formats import FORMATS
from foveal.runtime.target import Target

FLASHMLA_FP8, FLASHMLA_BF16, FA3 = PEERS


@pytest.fixture
def bench(tmp_path, on_reference, monkeypatch):
    """Runs the command, and returns what it saved."""
    monkeypatch.setattr(timing, "read_ceiling_gb_s", lambda: 1000.0)

    def run(flags, status=0):
        path = tmp_path / "result.json"
        assert main(["bench", "mla-decode", "--json", str(path), *flags.split()]) == status
        return result.load(path)

    return run


@pytest.fixture
def use_peers(monkeypatch):
    """Replaces the peers. They read lengths on the host, so no graph can time them."""
    monkeypatch.setattr(timing, "cold_copies", lambda _: 2)
    monkeypatch.setattr(timing, "graph_us", lambda _: 100.0)

    def use(*found):
        monkeypatch.setattr(measure, "find_peers", lambda *_: (dict.fromkeys(found, "1"), []))

    return use


def reference(inputs):
    return lambda: foveal.mla_decode(**inputs.keywords(), backend="reference")


def jobs(*flags):
    return jobs_of(FAMILY, _parser().parse_args(["bench", "mla-decode", *flags]), True)


def test_default_cases():
    shapes = [(batch, keys) for batch in (4, 32, 64, 256) for keys in (1024, 8192)]
    cases = [Case(*shape, page_size=size) for size in (64, 1) for shape in shapes]
    assert [job.case for job in jobs()] == cases
    assert all(len(checked_requests(case)) == case.batch for case in cases)


def test_groups_make_up_the_published_cases():
    assert jobs("--full") == [job for name in GROUPS for job in jobs("--group", name)]
    drafts = Case(64, 80000, query="fp8", heads=8, tokens=4)
    assert [job.case for job in jobs("--group", "drafts")] == [drafts, drafts._replace(lse=True)]


@pytest.mark.parametrize("lengths", LENGTHS)
def test_skewed_lengths_keep_the_total(lengths):
    found = Case(32, 1024, lengths).request_lengths()
    assert len(found) == 32 and sum(found) == 32 * 1024
    assert (max(found) == 16 * 1024) == (lengths == "one-long")


def test_flops_count_causal_work_only():
    assert Case(2, 10, heads=8, tokens=3).flops() == 2 * (10 + 9 + 8) * 8 * 2 * 1088
    assert Case(1, 2, heads=1, tokens=3).flops() == (2 + 1) * 2 * 1088


@pytest.mark.parametrize("cache", FORMATS)
def test_bytes_are_those_of_the_tensors(cache):
    case = Case(2, 64, heads=3, tokens=2, cache=cache)
    inputs = make_inputs(case, DEVICE)
    scales = inputs.kv_scale.nbytes if cache == "mxfp4" else 0
    tensors = inputs.q, inputs.kv, inputs.new_out()
    assert case.least_bytes() == sum(x.nbytes for x in tensors) + scales


def test_flags_reach_the_call(bench, use_peers, monkeypatch):
    use_peers()
    seen, decode = set(), foveal.mla_decode

    def spy(q, kv, batch_invariant, return_lse, **others):
        seen.add((q.shape, q.dtype, kv.data.dtype, batch_invariant, return_lse))
        return decode(q, kv, batch_invariant=batch_invariant, return_lse=return_lse, **others)

    monkeypatch.setitem(FAMILIES, FAMILY.name, FAMILY._replace(op=spy))
    found = bench("--batch 2 --keys 9 --heads 5 --tokens 3 --cache fp16 --invariant --lse")
    assert seen == {((6, 5, 576), torch.half, torch.half, mode, True) for mode in (False, True)}
    assert [list(row["baselines"]) for row in found["rows"]] == [["default mode"]] * 2


def test_large_case_is_sampled_and_its_copies_compared(monkeypatch):
    monkeypatch.setattr("foveal.bench.mla._MOST_SCORES", 0)
    inputs = make_inputs(Case(31, 5, page_size=1, heads=2, tokens=2, lse=True), DEVICE)
    assert checked_requests(inputs.case) == list(range(0, 31, 2))
    out, lse = reference(inputs)()

    def is_correct(*outputs):
        return judge(expected(inputs), outputs)["correct"]

    def changed(request, factor):
        copy = out.clone()
        copy[2 * request] *= factor
        return copy, lse

    assert is_correct((out, lse), (out, lse))
    assert not is_correct(changed(30, 1.1))
    assert not is_correct((out, lse), changed(1, 1.1))
    assert not is_correct(changed(1, torch.nan))
    assert not is_correct((out, lse + 0.1))


def test_nearest_forms():
    case = Case(3, 70, "one-long", 1, heads=8, tokens=4, batch_invariant=True, lse=True)
    for cache, served in ("mxfp4", [FLASHMLA_FP8]), ("fp16", [FLASHMLA_BF16, FA3]):
        for peer in PEERS:
            its = "fp8" if peer is FLASHMLA_FP8 else "bf16"
            nearest = Case(3, 70, "one-long", 64, its, False, 8, 4, its)
            assert peer.nearest(case._replace(cache=cache)) == (nearest if peer in served else None)


def test_peer_that_raises_costs_only_its_own_figure(bench, use_peers, capsys):
    def choosy(inputs):
        if inputs.case.keys == 9:
            raise RuntimeError("too [short]")
        return reference(inputs)

    use_peers(FLASHMLA_FP8._replace(prepare=each(choosy)))
    for flags in "", "--heads 4":
        found = bench(f"--batch 2 --keys 9 20 --page-size 64 {flags}")
        assert [list(row["peers"]) for row in found["rows"]] == [[], ["FlashMLA"]]
        assert [line[-1] == "-" for line in report.tables(found)[0].lines] == [True, False, True]
        assert "FlashMLA is not timed on 2 x 9" in capsys.readouterr().err


def test_peer_that_cannot_be_imported_is_noted():
    missing = [peer._replace(module="no_peer") for peer in PEERS]
    hopper = Target("cuda", "sm_90", 132, 0)
    found, notes = find_peers(missing, hopper, [Case(1, 1, cache="bf16")])
    assert not found and [note.split()[0] for note in notes] == ["FlashMLA", "FA3"]
    assert all("No module named 'no_peer'" in note for note in notes)


@pytest.mark.skipif(
    not (IS_HOPPER and importlib.util.find_spec("vllm")), reason="needs sm_90 and vllm"
)
def test_peers_compute_the_same(bench):
    found = bench("--batch 3 --keys 8000 --page-size 64 --heads 8 --tokens 1 4 --cache bf16 fp8")
    correct = [{name: x["correct"] for name, x in row["peers"].items()} for row in found["rows"]]
    assert correct == [{"FlashMLA": True, "FA3": True}] * 2 + [{"FlashMLA": True}] * 2


def test_wrong_baseline_fails_the_benchmark(bench, use_peers, monkeypatch):
    use_peers()
    family = FAMILY._replace(op=lambda **x: foveal.mla_decode(**x) * x["batch_invariant"])
    monkeypatch.setitem(FAMILIES, family.name, family)
    (row,) = bench("--batch 2 --keys 9 --group invariant", status=1)["rows"]
    assert row["correct"] and not row["baselines"]["default mode"]["correct"]


def test_published_cases_make_the_manual(bench, use_peers, tmp_path, monkeypatch):
    use_peers(*(peer._replace(prepare=each(reference)) for peer in PEERS))
    monkeypatch.setitem(GROUPS, "fp8", GROUPS["fp8"][:1])  # portable would compile
    found = bench(f"--full --batch 2 --keys 9 --plot {tmp_path / 'chart.svg'}")
    ratios = {
        (table.title.partition(":")[0].removeprefix("Group "), *table.header[6:])
        for table in report.tables(found)
        if "TFLOP/s" in table.header
    }
    assert ratios == {
        *((group, "to FlashMLA", "to FA3") for group in ("bf16", "wide", "heads")),
        *((group, "to FlashMLA") for group in ("drafts", "wide", "heads")),
        *((group, "to FlashMLA") for group in ("q-indptr", "odd", "bf16-query")),
        *((group, "to FlashMLA", "to our FP8") for group in ("mxfp4", "fp8_ds_mla")),
        ("invariant", "to FlashMLA", "to default mode"),
    }
    assert "| 16 heads, MXFP4, on `reference` |" in result_pages.overview(found)
    assert "| 8 x 4, LSE | 2 x 9 |" in report.markdown(found)


def test_ratio_is_the_rivals_time_over_ours(bench, use_peers):
    use_peers()
    found = bench("--batch 2 --keys 9 20 --group mxfp4")
    for row, ratio in zip(found["rows"], (2, 8), strict=True):
        row["baselines"]["our FP8"]["us"] = ratio * row["us"]
    assert [line[-1] for line in report.tables(found)[0].lines] == ["2.00x", "8.00x", "4.00x"]
