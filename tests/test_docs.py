import re
import runpy

from machine import ROOT

from foveal.bench import report, result


def run_examples(page):
    """The names that a page's Python leaves."""
    names = {}
    for source in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(source, names)
    return names


def test_readme_example_runs():
    names = run_examples("README.md")
    assert names["out"].isfinite().all() and names["out"].any()


def test_paged_example_runs():
    names = run_examples("docs/paged-attention.md")
    assert (names["out"][20, :4] == names["v"][20, 0]).all()  # a lone key's value


def test_flash_example_runs():
    names = run_examples("docs/flash-attention.md")
    assert (names["out"][70] == names["v"][70]).all()  # a prompt's first token sees one key


def test_sparse_example_runs():
    names = run_examples("docs/sparse-mla.md")
    assert (names["out"][1] == names["kv"][2, 5, :512]).all()  # a lone key's value


def test_indexer_examples_run():
    names = run_examples("docs/indexer.md")
    assert names["logits"].isfinite().sum(1).tolist() == list(range(981, 1001))
    assert set((names["slots"][0] // 64).tolist()) <= {5, 2}


def test_tables_are_those_of_the_committed_result():
    for page, text in runpy.run_path(str(ROOT / "docs" / "generate.py"))["generated"]().items():
        assert page.read_text() == text, "run docs/generate.py"


def test_a_result_of_schema_1_opens_whole():
    text = report.markdown(result.load(ROOT / "tests" / "data" / "schema-1.json"))
    assert "NVIDIA H200" in text and "| mla_decode with out= | 28.2 |" in text
    assert "| 4 x 1024 | 6.6 | 381 | 8% | 1.8e-03 | 10.9 | 2.4e-02 | 1.66x |" in text
