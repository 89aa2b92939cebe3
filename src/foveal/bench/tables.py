"""A table of text, the cells that every kind has, and its forms for a terminal and in Markdown."""

import statistics
from collections.abc import Callable
from typing import NamedTuple

from rich import box
from rich.table import Table as RichTable

from foveal.bench.result import Row, rivals


class Table(NamedTuple):
    title: str
    header: list[str]
    lines: list[list[str]]

    def for_terminal(self) -> RichTable:
        shown = RichTable(title=self.title, title_justify="left", box=box.SIMPLE_HEAD, padding=0)
        for nth, name in enumerate(self.header):
            shown.add_column(name, justify="right" if nth else "left")
        for line in self.lines:
            shown.add_row(*line)
        shown.min_width = len(self.title)
        return shown

    def markdown(self, alignment: str = "---:") -> str:
        """Without the title. `alignment` is the rule under all columns but the first."""
        rule = ["---", *[alignment] * (len(self.header) - 1)]
        return "\n".join(f"| {' | '.join(line)} |" for line in (self.header, rule, *self.lines))


def judged(text: str, row: Row) -> str:
    return text if row["correct"] else f"{text} WRONG"


def error_text(row: Row) -> str:
    return judged("NaN" if row["error"] is None else f"{row['error']:.1e}", row)


def ratio(
    rows: list[Row], name: str, summary: Callable[[list[float]], float] = statistics.geometric_mean
) -> str:
    """Of a rival's times over Foveal's. A rival that missed a row has none."""
    if not all(name in rivals(row) for row in rows):
        return "-"
    return f"{summary([rivals(row)[name]['us'] / row['us'] for row in rows]):.2f}x"
