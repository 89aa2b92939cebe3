"""The README and the manual: their examples, their generated parts and their links."""

import json
import re
import sys

import pytest
from support.machine import ROOT
from support.manual import generate, results, run_examples

import foveal
from foveal.bench import report, result

PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").glob("*.md")]
RUN_ELSEWHERE = {  # their examples need a process group, a pretend GPU or another library
    "deep-gemm.md": "compat/test_deep_gemm.py",
    "distributed.md": "support/sharded_problems.py",
    "transformers.md": "integrations/test_transformers_examples.py",
    "warm-up.md": "runtime/test_warm_up.py",
}
CHECKS = {  # of the names that a page's examples leave
    "README.md": "out.isfinite().all() and out.any()",
    "paged-attention.md": "(out[20, :4] == v[20, 0]).all()",  # a lone key's value
    "flash-attention.md": "(out[70] == v[70]).all()",  # a prompt's first token sees one key
    "sparse-mla.md": "(out[1] == kv[2, 5, :512]).all()",
    "indexer.md": "logits.isfinite().sum(1).tolist() == list(range(981, 1001))"
    " and set((slots[0] // 64).tolist()) <= {5, 2}",
}


@pytest.mark.parametrize(
    "page", sorted(x for x in PAGES if "```python" in x.read_text()), ids=lambda x: x.name
)
def test_examples_run(page):
    if page.name in RUN_ELSEWHERE:
        assert page.name in (ROOT / "tests" / RUN_ELSEWHERE[page.name]).read_text()
        return
    before = set(sys.modules)
    try:
        assert eval(CHECKS.get(page.name, "True"), run_examples(page))
    finally:  # forget the drop-ins that it installed
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in ("aiter", "flash_attn", "flash_mla"):
                del sys.modules[name]


def test_generated_parts_are_current():
    pytest.importorskip("transformers")
    for path, text in generate.generated().items():
        assert path.read_text() == text, f"run docs/generate.py for {path.name}"


@pytest.mark.parametrize("name", results.LINES)
def test_no_published_row_is_left_out_of_the_overview(name):
    found = result.load(ROOT / "docs" / f"{name}.json")
    shown = [row for rows in results.rows_by_line(found).values() for row in rows]
    assert all(row in shown for row in found["rows"])


def test_links_lead_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in titles]
            assert anchor in anchors, f"{page.name} links to {path}#{anchor}"


@pytest.mark.parametrize(
    ("name", "lines"),
    [
        (
            "mla-decode",
            [
                "| 4 x 1024 | 6.7 | 373 | 8% | 1.8e-03 | 11.4 | 2.4e-02 | 1.70x |",
                "| 16 x 1 | 4 x 1024 | 8.3 | 167 | 17 | 2.2e-03 | 1.37x | 0.80x |",
            ],
        ),
        (
            "sparse",
            [
                "| 4096 x 8192 | 349.4 | 128 | 1180 | 1.6e-04 | 1.14x |",
                "| 4096 x 8192 | 81.7 | 32 | 1642 | 0.0e+00 | 1.99x | 6.05x |",
                "| 4096 x 8192 | 435.7 | 160 | 946 | 1.5e-05 | 1.29x |",
                "| 4096 x 8192 | 3957.6 | 528 | 590 | 2.4e-03 | 0.93x |",
            ],
        ),
    ],
)
def test_a_result_of_schema_3_opens_whole(name, lines, tmp_path):
    path = ROOT / "tests" / "data" / f"schema-3-{name}.json"
    found, old = result.load(path), json.loads(path.read_text())
    assert (old["schema"], found["schema"]) == (3, result.SCHEMA)
    assert all(result.case_of(found, row).lengths == "equal" for row in found["rows"])
    text = report.markdown(found)
    assert "NVIDIA H200" in text and all(line in text for line in lines)
    result.save(found, tmp_path / "new.json")
    assert result.load(tmp_path / "new.json") == found


def test_nothing_but_the_api_is_on_show():
    def shown(x):
        return {name for name in dir(x) if name[0] != "_"}

    assert shown(foveal) - {"integrations"} == set(foveal.__all__)
    assert shown(foveal.distributed) == set(foveal.distributed.__all__)
    assert shown(foveal.compat) - set(foveal.compat._DROP_INS) == set(foveal.compat.__all__)
    assert shown(foveal.Batch) == {"indexed", "paged", "ragged"}
    assert shown(foveal.Quantized) == {"data", "format", "scale"}
    fields = {"op", "backend", "reason", "tiles", "scratch_bytes", "segments"}
    assert shown(foveal.Plan("", "", "")) == fields
