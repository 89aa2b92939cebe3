"""Fill the generated parts of the README and the manual from the committed benchmark results."""

import re
from collections.abc import Callable
from pathlib import Path

from foveal.bench import report, result

DOCS = Path(__file__).parent
PAGES = DOCS.parent / "README.md", DOCS / "mla-decode-results.md", DOCS / "paged-results.md"
UNMEASURED = "No result has been published yet."
PREFILL_RESULT, SPARSE_RESULT = DOCS / "prefill.json", DOCS / "sparse.json"
TITLES = {"prefill": "Flash attention", "sparse": "Sparse attention"}  # of the results' pages
NEW_PAGE = """\
# {title}: results

From `docs/{name}.json`, the result of `python -m foveal bench {name} --full`; `docs/generate.py`
makes the tables. [Benchmarks](benchmarks.md#{name}) has the cases, the peers' calls and the
method. A ratio above 1 means that Foveal is faster.

## Overview

<!-- {name} -->
<!-- end -->

## Tables

<!-- {name}_tables -->
<!-- end -->
"""

MLA_OVERVIEW = {  # by group and cache
    ("bf16", "bf16"): "16 heads, bf16 cache",
    ("drafts", "fp8"): "8 heads x 4 tokens, FP8, 64 x 80000",
    ("wide", "fp8"): "128 heads x 1 and 2 tokens, FP8",
    ("wide", "bf16"): "128 heads x 1 and 2 tokens, bf16",
    ("fp8_ds_mla", "fp8_ds_mla"): "16 heads, 656-byte records",
    ("mxfp4", "mxfp4"): "16 heads, MXFP4",
    ("invariant", "fp8"): "16 heads, FP8, batch-invariant",
}
PAGED_OVERVIEW = {  # by group
    "decode": "Decodes of 4096 and 120,000 keys",
    "short": "Decodes of 512 to 4096 keys, batches 1 to 16",
    "mixed": "2 prefill chunks and 62 decodes",
    "fp8": "Decodes, FP8 cache",
    "prefill": "Prompts of 2048 and 8192 tokens",
    "invariant": "Batch-invariant",
    "long": "Decodes of 120,000 keys, batches from 64",
}
PREFILL_OVERVIEW = {  # the fields that a line's rows have
    "Dense causal prompts of 1024 to 16,384 tokens": {"group": "dense"},
    "Those with 192/128 heads": {"group": "dense", "head_size": 192},
    "Ragged prompts of 64 to 2048 tokens, 16 x 192/128": {"group": "ragged"},
    "`k_rope`, sizes 64 and 256, GQA, non-causal, a window": {"group": "options"},
    "FP8, 1 x 16384": {"group": "fp8", "keys": 16384},
    "FP8, 8 x 1024": {"group": "fp8", "keys": 1024},
    "32 x 128": {"group": "portable"},
    "16 x 192/128": {"group": "portable-mla"},
    "Backward, 32 x 128": {"group": "backward"},
}
SPARSE_OVERVIEW = {  # likewise
    "`indexer_logits`, 64 x 128, prefill": {"group": "logits", "decode": False},
    "`indexer_logits`, 64 x 128, decode": {"group": "logits", "decode": True},
    "`indexer_logits`, 4 x 64, prefill": {"group": "small-logits"},
    "`top_k`, prefill": {"group": "top-k", "decode": False},
    "`top_k`, decode": {"group": "top-k", "decode": True},
    "`select_keys`, prefill": {"group": "select", "decode": False},
    "`select_keys`, decode": {"group": "select", "decode": True},
    "`sparse_mla`, 128 heads, bf16 prefill": {"group": "prefill-128"},
    "`sparse_mla`, 16 heads, bf16 prefill": {"group": "prefill-16"},
    "`sparse_mla`, 128 heads, FP8 decode": {"group": "decode-128"},
    "`sparse_mla`, 16 heads, FP8 decode": {"group": "decode-16"},
}


def speeds(rows: list[result.Row], *summary: Callable[[list[float]], float]) -> str:
    ratios = {rival: report.ratio(rows, rival, *summary) for rival in report.rival_names(rows)}
    return ", ".join(f"{ratio} {rival}" for rival, ratio in ratios.items() if ratio != "-")


def overview(cases: dict[str, list[result.Row]], with_least: bool = False) -> str:
    header = ["case", "speed, as a geometric mean"] + ["least"] * with_least
    lines = [
        [name, speeds(rows)] + [speeds(rows, min)] * with_least for name, rows in cases.items()
    ]
    return report.Table("", header, lines).markdown()


def on_backend(row: result.Row) -> str:
    return "" if row["backend"] == "hopper" else f", on `{row['backend']}`"


def mla_parts() -> dict[str, str]:
    found = result.load(DOCS / "mla-decode.json")
    cases = {
        name: [row for row in found["rows"] if (row["group"], row["cache"]) == key]
        for key, name in MLA_OVERVIEW.items()
    }
    return {
        "headline": report.tables(found)[0].markdown(),
        "overview": overview(cases),
        "tables": report.markdown(found),
    }


def paged_parts() -> dict[str, str]:
    if not (DOCS / "paged.json").exists():
        return dict.fromkeys(("paged", "paged_tables"), UNMEASURED)
    found = result.load(DOCS / "paged.json")
    cases: dict[str, list[result.Row]] = {}
    for row in found["rows"]:
        cases.setdefault(PAGED_OVERVIEW[row["group"]] + on_backend(row), []).append(row)
    return {"paged": overview(cases), "paged_tables": report.markdown(found)}


def memory_table(rows: list[result.Row]) -> str:
    names = report.rival_names(rows)
    header = ["tokens, 16 x 192/128", "peak MiB, with the output", *names]
    lines = [
        [f"{row['keys']:,}", report.mebibytes(row)]
        + [report.mebibytes(row["peers"].get(name, {})) for name in names]
        for row in rows
    ]
    return report.Table("", header, lines).markdown()


def rows_by_line(found: result.Result, lines: dict[str, result.Row]) -> dict[str, list[result.Row]]:
    cases: dict[str, list[result.Row]] = {}
    for name, fields in lines.items():
        for row in found["rows"]:
            if row.items() >= fields.items():
                cases.setdefault(name + on_backend(row), []).append(row)
    return cases


def prefill_parts() -> dict[str, str]:
    if not PREFILL_RESULT.exists():
        return dict.fromkeys(("prefill", "prefill_tables"), UNMEASURED)
    found = result.load(PREFILL_RESULT)
    cases = rows_by_line(found, PREFILL_OVERVIEW)
    memory = memory_table([row for row in found["rows"] if row["group"] == "memory"])
    return {
        "prefill": f"{overview(cases, with_least=True)}\n\n{memory}",
        "prefill_tables": report.markdown(found),
    }


def sparse_parts() -> dict[str, str]:
    if not SPARSE_RESULT.exists():
        return dict.fromkeys(("sparse", "sparse_tables"), UNMEASURED)
    found = result.load(SPARSE_RESULT)
    return {
        "sparse": overview(rows_by_line(found, SPARSE_OVERVIEW), with_least=True),
        "sparse_tables": report.markdown(found),
    }


def generated() -> dict[Path, str]:
    """Each page as it should be. Parts lie between `<!-- name -->` and `<!-- end -->`."""
    parts = mla_parts() | paged_parts() | prefill_parts() | sparse_parts()
    texts = {page: page.read_text() for page in PAGES}
    for name, title in TITLES.items():
        page = DOCS / f"{name}-results.md"
        if page.exists():
            texts[page] = page.read_text()
        elif (DOCS / f"{name}.json").exists():
            texts[page] = NEW_PAGE.format(name=name, title=title)

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    part = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return {page: part.sub(fill, text) for page, text in texts.items()}


if __name__ == "__main__":
    for page, text in generated().items():
        if not page.exists() or text != page.read_text():
            page.write_text(text)
