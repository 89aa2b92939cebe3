"""Fill the generated parts of the README and the manual from the committed benchmark result."""

import re
from pathlib import Path

from foveal.bench import report, result

DOCS = Path(__file__).parent


OVERVIEW = {  # by group and cache
    ("bf16", "bf16"): "16 heads, bf16 cache",
    ("drafts", "fp8"): "8 heads x 4 tokens, FP8, 64 x 80000",
    ("wide", "fp8"): "128 heads x 1 and 2 tokens, FP8",
    ("wide", "bf16"): "128 heads x 1 and 2 tokens, bf16",
    ("fp8_ds_mla", "fp8_ds_mla"): "16 heads, 656-byte records",
    ("mxfp4", "mxfp4"): "16 heads, MXFP4",
    ("invariant", "fp8"): "16 heads, FP8, batch-invariant",
}


def overview(found: result.Result) -> report.Table:
    lines = []
    for key, name in OVERVIEW.items():
        rows = [row for row in found["rows"] if (row["group"], row["cache"]) == key]
        ratios = (f"{report.ratio(rows, rival)} {rival}" for rival in report.rival_names(rows))
        lines.append([name, ", ".join(ratios)])
    return report.Table("", ["case", "speed, as a geometric mean"], lines)


def generated() -> dict[Path, str]:
    """Each page as it should be. Parts lie between `<!-- name -->` and `<!-- end -->`."""
    found = result.load(DOCS / "mla-decode.json")
    parts = {
        "headline": report.markdown_table(report.tables(found)[0]),
        "overview": report.markdown_table(overview(found)),
        "tables": report.markdown(found),
    }

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    part = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    pages = DOCS.parent / "README.md", DOCS / "benchmarks.md"
    return {page: part.sub(fill, page.read_text()) for page in pages}


if __name__ == "__main__":
    for page, text in generated().items():
        page.write_text(text)
