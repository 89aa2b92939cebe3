"""Fill the generated parts of the README and the manual from the committed benchmark result."""

import re
from pathlib import Path

from foveal.bench import report, result

DOCS = Path(__file__).parent


def generated() -> dict[Path, str]:
    """Each page as it should be. Parts lie between `<!-- name -->` and `<!-- end -->`."""
    found = result.load(DOCS / "mla-decode.json")
    parts = {
        "headline": report.markdown_table(report.tables(found)[0]),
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
