"""Fill the generated parts of the README and the manual, from the code and the committed results.

A page's part lies between `<!-- name -->` and `<!-- end -->`.
"""

import re
from pathlib import Path

from generators import api, chart, results, support

from foveal.bench import result

DOCS = Path(__file__).parent
_PART = re.compile(r"<!-- ([\w-]+) -->\n.*?<!-- end -->", re.DOTALL)


def generated() -> dict[Path, str]:
    """Each file as it should be."""
    found = {name: result.load(DOCS / f"{name}.json") for name in results.NAMES}
    h100 = {name: result.load(DOCS / "h100" / f"{name}.json") for name in results.LINES}
    parts = results.parts(found) | {
        "headline": results.headline(found, h100),
        "support": support.table(),
        "api": api.reference(),
    }

    def fill(match: re.Match[str]) -> str:
        return f"<!-- {match[1]} -->\n{parts[match[1]]}\n<!-- end -->"

    pages = DOCS.parent / "README.md", *DOCS.glob("*.md")
    texts = {page: _PART.sub(fill, page.read_text("utf-8")) for page in pages}
    return texts | {DOCS / "peers.svg": chart.svg([found[name] for name in results.LINES])}


if __name__ == "__main__":
    for path, text in generated().items():
        if not path.exists() or text != path.read_text("utf-8"):
            path.write_text(text, "utf-8")
