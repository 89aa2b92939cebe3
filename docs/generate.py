"""Fill the generated parts of the README and the manual from the committed benchmark results."""

import re
from pathlib import Path

from foveal.bench import report, result

DOCS = Path(__file__).parent
PAGES = DOCS.parent / "README.md", DOCS / "mla-decode-results.md", DOCS / "paged-results.md"
UNMEASURED = "No result has been published yet."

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


def overview(cases: dict[str, list[result.Row]]) -> str:
    lines = []
    for name, rows in cases.items():
        ratios = {rival: report.ratio(rows, rival) for rival in report.rival_names(rows)}
        known = (f"{ratio} {rival}" for rival, ratio in ratios.items() if ratio != "-")
        lines.append([name, ", ".join(known)])
    return report.markdown_table(report.Table("", ["case", "speed, as a geometric mean"], lines))


def mla_parts() -> dict[str, str]:
    found = result.load(DOCS / "mla-decode.json")
    cases = {
        name: [row for row in found["rows"] if (row["group"], row["cache"]) == key]
        for key, name in MLA_OVERVIEW.items()
    }
    return {
        "headline": report.markdown_table(report.tables(found)[0]),
        "overview": overview(cases),
        "tables": report.markdown(found),
    }


def paged_parts() -> dict[str, str]:
    if not (DOCS / "paged.json").exists():
        return dict.fromkeys(("paged", "paged_tables"), UNMEASURED)
    found = result.load(DOCS / "paged.json")
    cases: dict[str, list[result.Row]] = {}
    for row in found["rows"]:
        backend = "" if row["backend"] == "hopper" else f", on `{row['backend']}`"
        cases.setdefault(PAGED_OVERVIEW[row["group"]] + backend, []).append(row)
    return {"paged": overview(cases), "paged_tables": report.markdown(found)}


def generated() -> dict[Path, str]:
    """Each page as it should be. Parts lie between `<!-- name -->` and `<!-- end -->`."""
    parts = mla_parts() | paged_parts()

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    part = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    return {page: part.sub(fill, page.read_text()) for page in PAGES}


if __name__ == "__main__":
    for page, text in generated().items():
        if text != page.read_text():
            page.write_text(text)
