"""A result as tables, for a terminal or in Markdown, and as a chart."""

import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from foveal.bench.result import Result

Row = dict[str, Any]


class Table(NamedTuple):
    title: str
    header: list[str]
    lines: list[list[str]]


def _variant(row: Row) -> str:
    page = f"page {row['page_size']}" if row["page_size"] else "contiguous"
    parts = [row["backend"], page, f"{row['query']} query"]
    if row["lengths"] != "equal":
        parts.append(f"{row['lengths']} lengths")
    if row["spaced"]:
        parts.append("spaced")
    return ", ".join(parts)


def _shape(row: Row) -> str:
    return f"{row['batch']} x {row['keys']}"


def _by_variant(result: Result) -> dict[str, list[Row]]:
    groups: dict[str, list[Row]] = {}
    for row in result["rows"]:
        groups.setdefault(_variant(row), []).append(row)
    return groups


def _error(row: Row) -> str:
    text = "NaN" if row["error"] is None else f"{row['error']:.1e}"
    return text if row["correct"] else f"{text} WRONG"


def _mean_us(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row["us"] for row in rows)


def _details(title: str, rows: list[Row], ceiling: float | None) -> Table:
    peers = list(rows[0]["peers"])
    header = ["batch x keys", "us", "GB/s", "of ceiling", "error"]
    header += [column for peer in peers for column in (f"{peer} us", "its error", "ratio")]
    lines = []
    for row in rows:
        share = f"{row['gb_s'] / ceiling:.0%}" if ceiling else "-"
        rate = f"{row['gb_s']:.{0 if row['gb_s'] >= 10 else 2}f}"
        lines.append([_shape(row), f"{row['us']:.1f}", rate, share, _error(row)])
        for other in row["peers"].values():
            lines[-1] += f"{other['us']:.1f}", _error(other), f"{other['us'] / row['us']:.2f}x"
    lines.append(["geomean", f"{_mean_us(rows):.1f}", "", "", ""])
    for peer in peers:
        mean = _mean_us(row["peers"][peer] for row in rows)
        lines[-1] += f"{mean:.1f}", "", f"{mean / _mean_us(rows):.2f}x"
    return Table(title, header, lines)


def _summary(groups: dict[str, list[Row]]) -> Table:
    peers = list(next(iter(groups.values()))[0]["peers"])
    header = [
        "variant",
        "us",
        *(column for peer in peers for column in (f"against {peer}", "least")),
    ]
    lines = []
    for title, rows in groups.items():
        lines.append([title, f"{_mean_us(rows):.1f}"])
        for peer in peers:
            ratios = [row["peers"][peer]["us"] / row["us"] for row in rows]
            lines[-1] += f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x"
    return Table("Geometric means", header, lines)


def tables(result: Result) -> list[Table]:
    groups = _by_variant(result)
    found = [_details(title, rows, result["read_ceiling_gb_s"]) for title, rows in groups.items()]
    if len(groups) > 1:
        found.append(_summary(groups))
    if result["host_us"]:
        lines = [[name, f"{us:.1f}"] for name, us in result["host_us"].items()]
        found.append(Table("Host time of one eager call", ["call", "us"], lines))
    return found


def caption(result: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    ceiling = result["read_ceiling_gb_s"]
    return f"{result['device']}; {versions}" + (
        f"; read ceiling {ceiling:.0f} GB/s." if ceiling else "."
    )


def show(result: Result, console: Console) -> None:
    console.print(caption(result), markup=False, highlight=False)
    for table in tables(result):
        shown = RichTable(title=table.title, title_justify="left", box=box.SIMPLE_HEAD, padding=0)
        for nth, name in enumerate(table.header):
            shown.add_column(name, justify="right" if nth else "left")
        for line in table.lines:
            shown.add_row(*line)
        shown.min_width = len(table.title)
        console.print(shown)


def markdown_table(table: Table) -> str:
    rule = ["---", *["---:"] * (len(table.header) - 1)]
    return "\n".join(f"| {' | '.join(line)} |" for line in (table.header, rule, *table.lines))


def markdown(result: Result) -> str:
    parts = (f"### {table.title}\n\n{markdown_table(table)}" for table in tables(result))
    return "\n\n".join((caption(result), *parts))


def plot(result: Result, path: Path) -> None:
    """Bars of GB/s for each shape, with the peers of the first variant."""
    from matplotlib.figure import Figure

    series = {f"Foveal: {title}": rows for title, rows in _by_variant(result).items()}
    first = next(iter(series.values()))
    series |= {peer: [row["peers"][peer] for row in first] for peer in first[0]["peers"]}
    shapes = list(dict.fromkeys(map(_shape, result["rows"])))
    figure = Figure(figsize=(max(7, 1.3 * len(shapes)), 5), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for nth, (label, rows) in enumerate(series.items()):
        places = [shapes.index(_shape(row)) - 0.4 + (nth + 0.5) * width for row in rows]
        axes.bar(places, [row["gb_s"] for row in rows], width, label=label)
    if result["read_ceiling_gb_s"]:
        axes.axhline(
            result["read_ceiling_gb_s"], color="gray", linestyle="--", label="read ceiling"
        )
    axes.set_xticks(range(len(shapes)), shapes)
    axes.set(xlabel="batch x keys", ylabel="GB/s", title=f"MLA decode on {result['device']}")
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(path, dpi=150)
