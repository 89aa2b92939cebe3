"""The README and the manual: their examples, their generated parts and their links."""

import json
import re
import sys

import generate_docs
import pytest
import result_pages
from support.machine import ROOT
from support.manual import run_examples

import foveal
from foveal.bench import report, result

PAGES = generate_docs.pages()
SKIPPED = {  # what their examples need, and where they run instead
    "docs/guide/distributed.md": "a process group: integrations/test_distributed.py",
    "docs/guide/transformers.md": "a model: integrations/test_transformers_examples.py",
    "docs/guide/warm-up.md": "a pretend GPU: runtime/test_warm_up.py",
}
CHECKS = {  # of the names that a page's examples leave
    "README.md": "out.isfinite().all() and out.any()",
    "docs/guide/paged-attention.md": "(out[20, :4] == v[20, 0]).all()",  # a lone key's value
    "docs/guide/four-bit.md": "0 < (out[0, 0] - v[0, 0]).norm() < 0.2 * v[0, 0].norm()",
    "docs/guide/shared-prefixes.md": "batch._prefixes[0] == 1 and out.isfinite().all()",
    "docs/guide/flash-attention.md": "(out[70] == v[70]).all()",  # a first token sees one key
    "docs/guide/sparse-mla.md": "(out[1] == kv[2, 5, :512]).all() and joined.any()",
    "docs/guide/indexer.md": "logits.isfinite().sum(1).tolist() == list(range(981, 1001))"
    " and set((slots[0] // 64).tolist()) <= {5, 2}",
}
WITH_EXAMPLES = [str(x.relative_to(ROOT)) for x in PAGES if "```python" in x.read_text()]


@pytest.mark.parametrize("page", WITH_EXAMPLES)
def test_examples_run(page):
    if page in SKIPPED:
        pytest.skip(f"needs {SKIPPED[page]}")
    before = set(sys.modules)
    try:
        assert eval(CHECKS.get(page, "True"), run_examples(page))
    finally:  # forget the drop-ins that it installed
        for name in set(sys.modules) - before:
            if name.partition(".")[0] in foveal.compat._DROP_INS:
                del sys.modules[name]


def test_checks_and_skips_name_pages_with_examples():
    assert {*CHECKS, *SKIPPED} <= set(WITH_EXAMPLES)


def test_docs_hold_only_pages_and_pictures():
    assert {x.suffix for x in (ROOT / "docs").rglob("*") if x.is_file()} <= {".md", ".svg", ".png"}


def test_pages_that_the_source_names_exist():
    for path in *(ROOT / "src").rglob("*.py"), *(ROOT / "examples").glob("*.py"):
        for page in re.findall(r"\bdocs/[\w/-]+\.md", path.read_text()):
            assert (ROOT / page).exists(), f"{path.name} names {page}"


def test_published_results_name_their_commit_and_the_kernels_share_one_run():
    found = generate_docs.results()
    assert all(re.fullmatch("[0-9a-f]{7,40}", x["commit"]) for x in found.values())
    kernels = [found[name] for name in (*result_pages.LINES, "sweep")]
    assert len({(x["commit"], x["device"], x["versions"]["triton"]) for x in kernels}) == 1


def test_generated_parts_are_current():
    pytest.importorskip("transformers")
    for path, text in generate_docs.generated().items():
        assert path.read_text() == text, f"run `make docs` for {path.name}"


@pytest.mark.parametrize("name", result_pages.LINES)
def test_no_published_row_is_left_out_of_the_overview(name):
    found = result.load(ROOT / "benchmarks" / f"{name}.json")
    shown = [row for rows in result_pages.rows_by_line(found).values() for row in rows]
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
    assert shown(foveal.Quantized) == {"calibration", "data", "format", "scale"}
    fields = {"op", "backend", "reason", "tiles", "scratch_bytes", "segments"}
    fields |= {"groups", "saved_bytes"}
    assert shown(foveal.Plan("", "", "")) == fields
