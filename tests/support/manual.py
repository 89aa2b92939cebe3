"""The examples in the README and the manual."""

import re

from support.machine import ROOT


def run_examples(page):
    """The names that a page's Python leaves."""
    names = {}
    for source in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        exec(source, names)
    return names
