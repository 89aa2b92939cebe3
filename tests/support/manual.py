"""The manual's generators, which are in no package, and its examples."""

import re
import sys

import generate
from generators import results

from support.machine import ROOT

sys.path.append(str(ROOT / "docs"))

__all__ = ["generate", "results", "run_examples"]


def run_examples(page):
    """The names that a page's Python leaves."""
    names = {}
    for source in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(source, names)
    return names
