"""The command line loses no file of the user's."""

import json
import os
import resource
import subprocess
import sys

import pytest
from support.machine import ROOT

from foveal.bench import host, measure, result
from foveal.cli import main

RESULT = ROOT / "benchmarks/sparse.json"
COMMANDS = ["bench paged", "bench host", "bench --sweep"]


@pytest.fixture(autouse=True)
def runs(tmp_path, monkeypatch):
    """The benchmarks that were started. Each finds a published result."""
    started, found = [], result.load(RESULT)

    def run(tasks=None, device=None, console=None, keep=lambda _: None):
        started.append(tasks)
        keep(found)
        return found

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(measure, "run", run)
    monkeypatch.setattr(host, "run", run)
    return started


@pytest.fixture
def refusal(tmp_path, runs, capsys):
    """The message of a command that must neither start a benchmark nor change a file."""

    def contents():
        return {x: x.is_file() and x.read_bytes() for x in tmp_path.iterdir()}

    def of(*words):
        before = contents()
        try:
            status = main(" ".join(map(str, words)).split())
        except SystemExit as stop:
            status = stop.code
        assert (status, runs, contents()) == (2, [], before)
        return capsys.readouterr().err

    return of


def changed(**fields):
    return json.dumps(json.loads(RESULT.read_bytes()) | fields, ensure_ascii=False).encode()


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.parametrize(
    "data",
    [
        b"notes",
        b"\xff\xfe\xfa",
        b'{"a": 1}',
        b"[" * 10**5,
        changed(schema=4),
        changed(benchmark="x"),
    ],
    ids=["text", "binary", "JSON", "nested", "newer", "unknown"],
)
def test_a_result_replaces_nothing_else(tmp_path, refusal, command, data):
    (tmp_path / "mine").write_bytes(data)
    (tmp_path / "link.json").symlink_to("mine")
    for name in "mine", "link.json":
        assert f"--json is {name}, which exists" in refusal(command, "--json", name)


@pytest.mark.parametrize("command", ["bench paged", "bench --sweep", f"report {RESULT}"])
@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("notes.png", b"notes"),
        ("photo.PNG", b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR"),
        ("logo.svg", b'<?xml version="1.0"?><svg/>'),
        ("paper.pdf", b"%PDF-1.5\n/Creator (Matplotlib)"),
    ],
)
def test_a_chart_replaces_nothing_else(tmp_path, refusal, command, name, data):
    (tmp_path / name).write_bytes(data)
    assert f"--plot is {name}, which exists" in refusal(command, "--plot", name)


def test_two_outputs_are_not_one_file(tmp_path, refusal):
    (tmp_path / "dangling").symlink_to("new.png")
    (tmp_path / "here").symlink_to(".")
    (tmp_path / "empty.png").touch()
    (tmp_path / "hard").hardlink_to(tmp_path / "empty.png")
    pairs = [(name, "new.png") for name in ("new.png", "dangling", "here/new.png")]
    for saved, chart in *pairs, ("hard", "empty.png"):
        assert "same file as --json" in refusal("bench paged --json", saved, "--plot", chart)


def test_report_does_not_draw_over_its_input(tmp_path, refusal):
    (tmp_path / "result.svg").write_bytes(RESULT.read_bytes())
    assert "same file as the result" in refusal("report result.svg --plot ./result.svg")


def test_only_plain_files_are_written(tmp_path, refusal):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "astray").symlink_to("no/such/folder")
    for name in "pipe", "loop", "astray", ".":
        assert "cannot write" in refusal("bench host --json", name)


@pytest.mark.parametrize("suffix", ["png", "svg", "pdf"])
def test_outputs_replace_their_own_kind_through_links(tmp_path, suffix):
    saved, link = tmp_path / "saved", tmp_path / "link.json"
    saved.touch(0o640)
    link.symlink_to(saved)
    for _ in range(2):
        assert main(["bench", "paged", "--json", str(link), "--plot", f"chart.{suffix}"]) == 0
    assert link.is_symlink() and saved.stat().st_mode & 0o777 == 0o640
    assert result.load(saved) == result.load(RESULT)
    assert sorted(os.listdir()) == [f"chart.{suffix}", "link.json", "saved"]


@pytest.mark.parametrize("flags", [["--json", "old.json"], ["--plot", "old.svg"]])
def test_a_failed_write_keeps_the_old_file(tmp_path, flags, capsys):
    command, old = ["bench", "paged", *flags], tmp_path / flags[1]
    assert main(command) == 0
    before, limits = old.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        status = main(command)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert status == 2 and "too large" in capsys.readouterr().err
    assert old.read_bytes() == before and os.listdir() == [old.name]


def test_a_huge_file_is_not_read(tmp_path, capsys):
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(2**36)  # a hole, which takes no room
    assert main(["report", "weights"]) == 2 and "over 64 MiB" in capsys.readouterr().err


@pytest.mark.parametrize("field", [{"us": "3"}, {"us": 0}, {"keys": None}, {"backend": 1}], ids=str)
def test_a_field_of_the_wrong_type_is_refused(tmp_path, refusal, field):
    (tmp_path / "x").write_bytes(changed(rows=[result.load(RESULT)["rows"][0] | field]))
    assert "is not a benchmark result" in refusal("report x")


def test_the_locale_does_not_matter(tmp_path):
    (tmp_path / "x").write_bytes(changed(device="H100 \N{GREEK SMALL LETTER MU}"))
    ascii_only = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    command = [sys.executable, "-m", "foveal", "report", str(tmp_path / "x")]
    shown = subprocess.check_output(command, env=os.environ | ascii_only, cwd=ROOT)
    assert shown.startswith(rb"H100 \u03bc;")
