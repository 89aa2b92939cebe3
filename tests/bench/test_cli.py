import json
import re

import pytest
import torch
from support.machine import HAS_GPU, IS_HOPPER
from support.public import PUBLIC_OPS

import foveal
from foveal.bench import FAMILIES, mla
from foveal.cli import info, main
from foveal.formats import FORMATS

DEFAULT = "hopper" if IS_HOPPER else "portable" if HAS_GPU else "reference"
SMALL = ["bench", "mla-decode", "--batch", "3", "--keys", "2000" if HAS_GPU else "70"]


def test_info(monkeypatch, capsys):
    monkeypatch.setattr(info, "FORMATS", ["fp8"])  # each would compile a kernel
    monkeypatch.setattr(info, "CACHES", ["bf16"])
    monkeypatch.setattr(info, "STEPS", ["top_k"])
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    assert foveal.__version__ in text and torch.__version__ in text
    assert re.search(rf"mla_decode, fp8 cache +{DEFAULT} \(", text)
    assert re.search(rf"paged_attention, bf16 cache +{DEFAULT} \(", text)


def test_info_lists_every_op_and_format(on_reference, capsys):
    assert main(["info"]) == 0
    served = re.findall(r"  (\S.*?) +reference \(requested\)", capsys.readouterr().out)
    decodes = [f"mla_decode, {name} cache" for name in FORMATS]
    paged = [f"paged_attention, {name} cache" for name in ("bf16", "fp16", "fp8", "int4")]
    sparse = "indexer_logits", "top_k", "select_keys", "sparse_mla"
    others = "merge_states", "quantize", "dequantize", "append_kv"
    assert served == [*decodes, *paged, "flash_attention", *sparse, *others]


def test_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"foveal {foveal.__version__}\n"


def test_bench_host_times_every_op(tmp_path, capsys):
    saved = str(tmp_path / "host.json")
    assert main(["bench", "host", "--json", saved]) == 0
    shown = capsys.readouterr()
    rows = re.findall(r"^ (\w+).*? +(\d+\.\d) +([\d.]*) *([\d.]*) *$", shown.out, re.MULTILINE)
    assert {name for name, *_ in rows} == {*PUBLIC_OPS, "torch"}
    assert all(float(us) > 0 for _, us, *_ in rows)
    assert {name for name, _, new_shape, _ in rows if not new_shape} == {"torch"}
    assert {name for name, *_, with_out in rows if not with_out} == {"append_kv", "torch"}
    assert ("No GPU" in shown.err) != HAS_GPU
    assert main(["report", saved]) == 0 and capsys.readouterr().out == shown.out
    assert main(["report", saved, "--plot", str(tmp_path / "host.png")]) == 2
    assert "have no chart" in capsys.readouterr().err


def test_bench_saves_what_report_shows(tmp_path, capsys):
    saved, chart = tmp_path / "result.json", tmp_path / "chart.png"
    variants = ["--page-size", "0", "5", "--lengths", "one-long", "--query", "fp8"]
    assert main([*SMALL, *variants, "--json", str(saved), "--plot", str(chart)]) == 0
    shown = capsys.readouterr()
    assert ("No GPU" in shown.err) != HAS_GPU and "2/2" in shown.err
    result = json.loads(saved.read_text())
    assert result["schema"] == 3 and result["versions"]["torch"] == torch.__version__
    assert [(row["backend"], row["page_size"]) for row in result["rows"]] == [
        (DEFAULT, 0),
        (DEFAULT, 5),
    ]
    assert all(
        row["correct"] and 0 < row["error"] < 8e-3 and row["us"] > 0 for row in result["rows"]
    )
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert main(["report", str(saved)]) == 0
    assert capsys.readouterr().out == shown.out


def test_wrong_output_fails_the_benchmark(monkeypatch, capsys):
    family = mla.FAMILY._replace(op=lambda **x: foveal.mla_decode(**x).zero_())
    monkeypatch.setitem(FAMILIES, family.name, family)
    assert main([*SMALL, "--page-size", "64", "--backend", "reference"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch", "8193"], "pass 1 to 8192"),
        (["--keys", "0"], "0 is out of range"),
        (["--heads", "0"], "0 is out of range"),
        (["--group", "everything"], "invalid choice"),
        (["--json", "no/such/folder/result.json"], "cannot write"),
        (["--plot", "chart.txt"], "not a picture"),
    ],
)
def test_bad_flag_stops_before_the_run(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main([*SMALL, *flags])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"mla-decode --batch 1 8192 --keys {2**22}", "lower --batch"),
        ("mla-decode --batch 8192 --keys 8192 --lengths one-long --page-size 2", "lower --batch"),
        (f"paged --batch 64 --keys {2**30} --window 1 --page-size 1", "lower --batch"),
        (f"paged --batch 1 --keys {2**30} --window 1 --chunks 1", f"the limit is {2**30}"),
    ],
)
def test_shape_that_cannot_fit_stops_before_the_run(flags, message, capsys):
    assert main(["bench", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--full --query fp16", "--full chooses the variants itself; drop it or --query"),
        ("--group wide --heads 8", "--group chooses the variants itself; drop it or --heads"),
        ("--cache mxfp4 --query fp16", "--cache mxfp4 takes no fp16 query"),
    ],
)
def test_flags_that_conflict(flags, message, capsys):
    assert main([*SMALL, *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("us,error", "is not JSON"),
        ("[]", "is not a benchmark result"),
        ('{"schema": 4}', "upgrade Foveal"),
        ('{"schema": 3, "benchmark": "other"}', "upgrade Foveal"),
        ('{"schema": 3, "rows": [{}]}', "is not a benchmark result"),
        ('{"schema": 1, "rows": [{}]}', "which no release wrote"),
    ],
)
def test_report_refuses_other_files(tmp_path, text, message, capsys):
    (tmp_path / "file").write_text(text)
    assert main(["report", str(tmp_path / "file")]) == 2
    assert message in capsys.readouterr().err
