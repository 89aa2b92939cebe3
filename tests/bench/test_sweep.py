"""`bench --sweep`, and the binaries that every benchmark builds beforehand."""

import pytest
from rich.console import Console
from support.machine import DEVICE
from support.warming import CPU, H200, forget_binaries, pretend

from foveal.bench import FAMILIES, measure, report, result, timing
from foveal.bench.family import Job, Task, spread
from foveal.bench.paged import Case
from foveal.bench.report import plot_sweep
from foveal.cli import _parser, main
from foveal.cli.bench import jobs_of
from foveal.runtime.backends import GluonError
from foveal.runtime.target import target_of

SWEPT = "mla-decode", "paged", "prefill", "sparse"


def jobs(name, *flags):
    return jobs_of(FAMILIES[name], _parser().parse_args(["bench", name, "--sweep", *flags]), True)


@pytest.mark.parametrize("name", SWEPT)
def test_every_case_has_a_peer_and_suits_hopper(name):
    family, found, binaries = FAMILIES[name], jobs(name), set()
    assert len({job.case for job in found}) == 40 and jobs(name, "7", "3") == [found[6], found[2]]
    for job in found:
        case, peers = job.case, [x for x in family.peers if job.wants(x.name) and not x.flag]
        assert any(peer.nearest(case) for peer in peers)
        assert min(spread(case.batch, case.keys, case.lengths)) >= getattr(case, "tokens", 1)
        assert getattr(case, "window", 0) < case.keys
        choices = [x.choice(H200) for x in measure.requests_for(family, job, CPU)]
        assert choices[0].backend == "hopper" or case.step == "indexer_logits"
        assert "cannot serve" not in choices[0].reason
        binaries.update(x for choice in choices for x in choice.variants)
    assert len(binaries) <= 20  # with merges and top-k's levels


@pytest.mark.parametrize("fails", [False, True])
def test_workers_get_the_binaries_of_the_real_calls(fails, monkeypatch, recwarn):
    def compiler(kernel, *_):
        return GluonError("no") if fails and kernel.is_gluon() else "a binary"

    family, built = FAMILIES["paged"], []
    cases = [Case(2, 40, 4, 2, 16, tokens=tokens) for tokens in (1, 30)]
    pretend(monkeypatch, compiler=compiler)
    monkeypatch.setattr(measure, "target_of", lambda _: H200)
    monkeypatch.setattr(measure, "default_workers", lambda: 2)
    monkeypatch.setattr(measure, "fill_disk_cache", lambda some, *_: built.extend(some))
    task = Task(family, [Job(case, "auto") for case in cases], [])
    (served,) = measure.with_backends([task], CPU, Console(quiet=True))
    assert {job.backend for job in served.jobs} == {"portable" if fails else "hopper"}
    assert any("falls back" in str(warning.message) for warning in recwarn) == fails
    called = set()
    forget_binaries(monkeypatch, lambda *variant: called.add(variant))
    for case in cases:
        family.bind(family.op, family.make_inputs(case, CPU))(backend="hopper")
    assert called == set(built) and len(built) == 4


def test_sweep_is_saved_and_ranked_by_the_best_right_peer(
    tmp_path, on_reference, monkeypatch, capsys
):
    monkeypatch.setattr(timing, "read_ceiling_gb_s", lambda: 1000.0)
    monkeypatch.setattr("foveal.cli.bench.target_of", lambda _: target_of(CPU))  # small shapes
    for name in SWEPT:
        small = FAMILIES[name].sweep[0]._replace(cases=3)
        monkeypatch.setitem(FAMILIES, name, FAMILIES[name]._replace(sweep=[small], peers=[]))
    path = tmp_path / "sweep.json"
    assert main(["bench", "--sweep", "--json", str(path)]) == 0
    shown = capsys.readouterr().out
    assert main(["report", str(path)]) == 0 and capsys.readouterr().out == shown
    found = result.load(path)
    assert [row["family"] for row in found["rows"][::3]] == list(SWEPT)

    def peer(row, ratio, correct=True):
        return {"us": ratio * row["us"], "correct": correct}

    _, second, third = found["rows"][:3]
    second["peers"] = {"slow": peer(second, 3), "fast": peer(second, 2)}
    third["peers"] = {"wrong": peer(third, 0.1, False), "right": peer(third, 0.5)}
    table, *_, summary = report.tables(found)
    assert [(line[0][0], *line[3:]) for line in table.lines] == [
        ("3", "right", "CLIFF 0.50x", "0.10x wrong WRONG"),
        ("2", "fast", "2.00x", "3.00x slow"),
        ("1", "-", "-", ""),
    ]
    assert summary.lines[0] == ["mla-decode", "3", "2", "1", "0.50x", "1.00x"]
    plot_sweep(found, tmp_path / "sweep.svg")


def test_a_triton_peer_is_called_beforehand_and_may_fail():
    family, seen = FAMILIES["paged"], []
    peers = [x._replace(prepare=lambda copies: seen.append(copies[0].case)) for x in family.peers]
    cases = [Case(1, 9, 2, 1, 16), Case(8192, 2**22)]
    measure.compile_peers(Task(family, [Job(case, "auto") for case in cases], peers), DEVICE)
    assert seen == cases[:1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "pass --sweep, --replay, or one of"),
        ("--sweep paged", "--sweep comes before paged; pass it after"),
        ("--json x.json paged", "--json comes before paged"),
        ("paged --sweep --batch 3", "--sweep chooses the cases itself; drop it or --batch"),
        ("prefill --sweep --full", "drop it or --full"),
        ("sparse --sweep --decode", "drop it or --decode"),
    ],
)
def test_flags_that_conflict(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err
