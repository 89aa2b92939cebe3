"""`bench prefill`: its cases, checks, peers and turns. Foveal's side runs on the reference."""

import contextlib
import gc
import importlib.util
import itertools
import sys
from types import SimpleNamespace

import pytest
import result_pages
import torch
from support.benchmarks import on_hopper
from support.machine import DEVICE, HAS_GPU, IS_HOPPER
from torch.nn.attention import SDPBackend, sdpa_kernel

import foveal
from foveal.bench import FAMILIES, family, measure, prefill, report, result, timing
from foveal.bench.prefill import (
    CUDNN,
    FA3,
    FAMILY,
    FLASH,
    GROUPS,
    Case,
    bind,
    expected,
    judge,
    make_inputs,
)
from foveal.cli import _parser, main
from foveal.cli.bench import jobs_of
from foveal.runtime.target import Target

TINY = "--batch 3 --keys 40 --heads 4 --kv-heads 2 --head-size 16"


def attend(backend=None, **keywords):
    return foveal.flash_attention(**keywords, backend="reference")


def plan_fa3(batch, most, longest, heads, kv_heads, size, lengths, **options):
    assert torch.equal(lengths, options.pop("cu_seqlens_q").diff()) and lengths.dtype == torch.int32
    assert most == longest == lengths.max()
    return {"sizes": (batch, heads, kv_heads, size), **options}


def fa3(q, k, v, most, q_indptr, longest, kv_indptr, scheduler_metadata, fa_version, **options):
    """It insists on a plan that was made for this very call."""
    batch, kv_heads = len(q_indptr) - 1, k.shape[1]
    scales = [options.pop(f"{name}_descale", None) for name in "qkv"]
    assert all(x is None or x.shape == (batch, kv_heads) for x in scales) and fa_version == 3
    call = {"sizes": (batch, q.shape[1], kv_heads, k.shape[2]), "headdim_v": v.shape[2]}
    assert scheduler_metadata == {**call, "qkv_dtype": q.dtype, **options}
    parts = {
        name: x if scale is None else foveal.Quantized(x, scale)
        for name, x, scale in zip("qkv", (q, k, v), scales, strict=True)
    }
    ragged = foveal.Batch.ragged(kv_indptr, q_indptr=q_indptr)
    return attend(**parts, batch=ragged, causal=options["causal"], window=options["window_size"])


class Card:
    """Stands in for CUDA's graphs and events. Its clock is in microseconds, which calls advance."""

    def __init__(self, monkeypatch):
        self.now, self.log = 0, []
        monkeypatch.setattr(torch.cuda, "CUDAGraph", self._graph)
        monkeypatch.setattr(torch.cuda, "graph", self._capture)
        monkeypatch.setattr(torch.cuda, "Event", self._event)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(timing, "_stream", lambda _: None)
        monkeypatch.setattr(timing.time, "sleep", lambda _: self.log.append("rest"))

    def run(self, name, us):
        self.now += us
        self.log.append(name)

    def _graph(self):
        graph = SimpleNamespace(replay=lambda: self.run(graph.name, graph.us))
        return graph

    @contextlib.contextmanager
    def _capture(self, graph, stream):
        start = self.now
        yield
        graph.name, graph.us = self.log[-1], self.now - start

    def _event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at", self.now)
        event.elapsed_time = lambda end: (end.at - event.at) / 1e3
        return event


@pytest.fixture
def bench(tmp_path, monkeypatch):
    def run(flags, status=0, **changes):
        """Returns what the command saved."""
        monkeypatch.setitem(FAMILIES, "prefill", FAMILY._replace(**changes))
        path = tmp_path / "prefill.json"
        assert main(["bench", "prefill", *flags.split(), "--json", str(path)]) == status
        return result.load(path)

    return run


@pytest.fixture
def hopper(monkeypatch):
    """The run takes itself to be on an sm_90 GPU. The nth rival of a row takes 100 n us."""
    interface = SimpleNamespace(get_scheduler_metadata=plan_fa3, flash_attn_varlen_func=fa3)
    package = SimpleNamespace(flash_attn_interface=interface)
    for name in "vllm.vllm_flash_attn", family.FA3_MODULE:
        monkeypatch.setitem(sys.modules, name, package)

    for owner, name, value in (
        (measure, "with_backends", on_hopper),
        (importlib.metadata, "version", lambda _: "1"),
        (measure, "target_of", lambda _: Target("cuda", "sm_90", 132, 0)),
        (prefill, "sdpa_kernel", lambda _: sdpa_kernel(SDPBackend.MATH)),
        (torch.cuda, "get_device_name", lambda _: "a card"),
        (torch.cuda, "reset_peak_memory_stats", lambda _: None),
        (torch.cuda, "memory_allocated", lambda _: 2 << 20),
        (torch.cuda, "max_memory_allocated", lambda _: 9 << 20),
        (timing, "read_ceiling_gb_s", lambda: 1000.0),
        (timing, "cold_copies", lambda _: 2),
        (timing, "turn_graph", lambda calls: calls[0]()),
        (timing, "in_turns", lambda graphs: [100.0 * (n + 1) for n in range(len(graphs))]),
    ):
        monkeypatch.setattr(owner, name, value)
    return interface


def test_published_cases():
    jobs = jobs_of(FAMILY, _parser().parse_args(["bench", "prefill", "--full"]), True)
    groups = {name: [job.case for job in jobs if job.group == name] for name in GROUPS}
    assert list(map(len, groups.values())) == [9, 3, 6, 4, 3, 3, 2, 3]
    heads = "32 x 128", "16 x 192/128", "128 x 192/128"
    dense = itertools.product(heads, ("8 x 1024", "2 x 4096", "1 x 16384"))
    assert [(case.queries, case.shape) for case in groups["dense"]] == list(dense)
    assert groups["ragged"][0].prompts() == [1740, 1568, 898, 577]
    assert all(64 <= n <= 2048 for n in groups["ragged"][-1].prompts())
    assert max(job.case.needed_bytes() for job in jobs) < 40e9


@pytest.mark.parametrize("mask", [{}, {"window": 5}, {"causal": False}])
def test_work_is_that_of_the_mask_and_the_tensors(mask):
    case = Case(3, 20, 4, 2, 24, 16, 8, "fp8", shortest=2, **mask)
    pairs = 0
    for n in case.prompts():
        behind = torch.arange(n)[:, None] - torch.arange(n)
        pairs += (((behind >= 0) | (not case.causal)) & (behind < (case.window or n))).sum()
    assert case.flops() == pairs * 4 * 2 * (24 + 16)
    assert case._replace(backward=True).flops() == pairs * 4 * 2 * (3 * 24 + 2 * 16)
    x = make_inputs(case, DEVICE)
    assert case.least_bytes() == sum(t.nbytes for t in (x.q, x.k, x.v, x.k_rope, x.new_out()))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--kv-heads 5", "--heads is 32, and --kv-heads 5"),
        ("--value-size 20", "--value-size is 20; pass a multiple of 8"),
        ("--rope-size 128", "pass less than the head size"),
        ("--shortest 9 --keys 8", "pass at least the shortest, 9"),
        ("--shortest 9 --lengths one-long", "--shortest does not go with --lengths"),
        ("--window 9 --non-causal", "--window does not go with --non-causal"),
        ("--backward --dtype fp8", "--backward does not go with --dtype fp8"),
        ("--backward --rope-size 8", "--backward does not go with --rope-size"),
        ("--full --backward", "drop it or --backward"),
    ],
)
def test_flags_that_do_not_go_together(flags, message, capsys):
    assert main(["bench", "prefill", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "served"),
    [
        ("", [FA3, CUDNN, FLASH]),
        ("--non-causal --dtype fp16 --spaced", [FA3, CUDNN, FLASH]),
        ("--head-size 24 --value-size 16 --rope-size 8", [FA3, CUDNN]),
        ("--shortest 3 --rope-size 8", [FA3]),
        ("--lengths log-uniform --batch 9 --keys 2", [FA3]),
        ("--window 7", [FA3]),
        ("--dtype fp8", [FA3]),
        ("--backward", [CUDNN, FLASH]),
    ],
)
def test_peers_get_the_same_problem(flags, served, bench, hopper):
    (row,) = bench(f"{TINY} {flags}", op=attend)["rows"]
    assert [name for name, other in row["peers"].items() if other["correct"]] == served
    assert row["peak_bytes"] == 7 << 20 and ("our bf16" in row["baselines"]) == ("fp8" in flags)


def test_peer_that_raises_takes_no_turn(bench, hopper, capsys):
    hopper.flash_attn_varlen_func = lambda *_, **__: 1 / 0
    (row,) = bench(f"{TINY} --dtype fp8", op=attend)["rows"]
    assert not row["peers"] and row["baselines"]["our bf16"]["us"] == 200
    assert "FA3 is not timed on 3 x 40" in capsys.readouterr().err


def test_sampled_rows_are_checked():
    x = make_inputs(Case(20, 100, 2, 1, 16, 16), DEVICE)
    wanted, out = expected(x), bind(attend, x)()
    assert (wanted.requests, len(wanted.tokens)) == (16, 16 * 48)
    assert judge(wanted, [out])["correct"]
    for at, factor in ((0, 0), 1.1), ((19, 50), 1.1), ((19, 99), 1.1), ((4, 20), torch.nan):
        changed = out.clone()
        changed[at] *= factor
        assert not judge(wanted, [changed])["correct"]


@pytest.mark.parametrize("options", [{}, {"causal": False}, {"window": 1}, {"shortest": 140}])
def test_gradients_are_checked(options, monkeypatch):
    monkeypatch.setattr(prefill, "_MOST_SCORES", 2**14)
    x = make_inputs(Case(3, 150, 4, 2, 24, 16, backward=True, **options), DEVICE)
    wanted, gradients = expected(x), bind(attend, x)()
    assert judge(wanted, [gradients])["correct"]
    for nth, (token, head, added) in itertools.product(
        range(3), [(5, 0, 0.5), (-1, -1, 0.5), (200, 0, torch.nan)]
    ):
        changed = [gradient.clone() for gradient in gradients]
        changed[nth].flatten(0, -3)[token, head] += added
        assert not judge(wanted, [gradients, changed])["correct"]


@pytest.mark.parametrize(("slowest", "orders"), [(3000, 6), (200_000, 2)])
def test_rivals_rest_and_take_turns_in_every_order(slowest, orders, monkeypatch):
    card, times = Card(monkeypatch), {"a": 100, "b": 700, "c": slowest}
    graphs = [timing.turn_graph([lambda x=x: card.run(*x)]) for x in times.items()]
    assert [graph.calls for graph in graphs[:2]] == [40, 6]
    card.log.clear()
    assert timing.in_turns(graphs) == pytest.approx(list(times.values()))
    assert card.log[::3] == ["rest"] * 3 * orders and card.log[1::3] == card.log[2::3]
    turns = card.log[1::3]
    assert len({tuple(turns[at : at + 3]) for at in range(0, len(turns), 3)}) == orders


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_backward_is_captured_beside_its_peer(bench):
    (row,) = bench("--group backward --batch 2 --keys 1024")["rows"]
    assert row["peers"][FLASH]["correct"] and row["peak_bytes"] >= 4 * 2048 * 32 * 128 * 2


@pytest.mark.skipif(
    not (IS_HOPPER and importlib.util.find_spec("vllm")), reason="needs sm_90 and vllm"
)
def test_peers_compute_the_same(bench):
    (row,) = bench("--batch 2 --keys 1024")["rows"]
    assert [other["correct"] for other in row["peers"].values()] == [True] * 3


def test_published_cases_make_the_manual(bench, hopper, tmp_path, monkeypatch):
    monkeypatch.setattr("foveal.cli.bench.target_of", measure.target_of)
    groups = {
        name: [
            grid._replace(variants=list(map(FAMILY.without_gpu, grid.variants))) for grid in some
        ]
        for name, some in GROUPS.items()
    }
    flags = f"--full --batch 1 --keys 64 65 --plot {tmp_path / 'chart.svg'}"
    found = bench(flags, op=attend, groups=groups)
    tables = report.tables(found)
    assert [[name.removeprefix("to ") for name in table.header[6:]] for table in tables] == [
        [FA3, CUDNN], [FA3], [FA3], [FA3, "our bf16"], [FLASH], [CUDNN], [FA3], [CUDNN, FLASH],
    ]  # fmt: skip
    assert tables[0].lines[-1] == ["least", *[""] * 5, "2.00x", "3.00x"]
    line = "| Backward, 32 x 128 | 2.00x SDPA cuDNN, 3.00x SDPA flash | 2.00x"
    assert line in result_pages.overview(found) and "| 65 | 7 | 7 |" in result_pages.memory(found)
    assert "| 2 x 192/128, k_rope 64 | 1 x 65 |" in report.markdown(found)


@pytest.mark.gpu
def test_garbage_does_not_hide_a_call_s_memory():
    def call():
        lists = [[] for _ in range(100_000)]  # enough new objects to start a collection
        return lists, torch.empty(1 << 19, dtype=torch.uint8, device=DEVICE)

    gc.collect()
    garbage = [torch.empty(1 << 19, dtype=torch.uint8, device=DEVICE)]
    garbage.append(garbage)
    del garbage
    assert measure._peak_bytes(lambda _: [call], None, DEVICE) == 1 << 19
