"""Rows by their ratio to the fastest peer, and the sweep's tables and chart of that."""

import math
import statistics
from pathlib import Path

from foveal.bench.result import Result, Row, case_of, rivals
from foveal.bench.tables import Table, error_text, judged, ratio

CLIFF = 0.9


def best_peer(row: Row) -> str | None:
    """The fastest of those whose output was right, if any was."""
    peers = row["peers"]
    return min(
        peers, key=lambda name: (not peers[name]["correct"], peers[name]["us"]), default=None
    )


def best_ratio(row: Row) -> float:
    """Infinite without a peer."""
    name = best_peer(row)
    return math.inf if name is None else row["peers"][name]["us"] / row["us"]


def _by_family(result: Result) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in sorted(result["rows"], key=best_ratio):
        found.setdefault(row["family"], []).append(row)
    return found


def _line(result: Result, row: Row) -> list[str]:
    case, best = case_of(result, row), best_peer(row)
    parts = [case.shape, case.queries, *case.variant(False)]
    parts += [row["backend"]] * (row["backend"] != "hopper")
    others = [
        judged(f"{ratio([row], name)} {name}", other)
        for name, other in rivals(row).items()
        if name != best
    ]
    return [
        f"{row['number']}. {', '.join(parts)}",
        f"{row['us']:.1f}",
        error_text(row),
        judged(best, row["peers"][best]) if best else "-",
        "CLIFF " * (best_ratio(row) < CLIFF) + (ratio([row], best) if best else "-"),
        ", ".join(others),
    ]


def _ratios(rows: list[Row]) -> list[float]:
    return [best_ratio(row) for row in rows if row["peers"]]


def _summary(name: str, rows: list[Row]) -> list[str]:
    ratios = _ratios(rows)
    counts = len(rows), len(ratios), sum(x < CLIFF for x in ratios)
    figures = (f"{of(ratios):.2f}x" if ratios else "-" for of in (min, statistics.geometric_mean))
    return [name, *map(str, counts), *figures]


def tables(result: Result) -> list[Table]:
    families = _by_family(result)
    header = ["case", "us", "error", "best peer", "ratio", "others"]
    found = [
        Table(f"Sweep of {name}, worst first", header, [_line(result, row) for row in rows])
        for name, rows in families.items()
    ]
    header = ["family", "cases", "with a peer", f"under {CLIFF}x", "least", "geomean"]
    lines = [_summary(name, rows) for name, rows in families.items()]
    return [*found, Table("Against the best peer", header, lines)]


def plot(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    for name, rows in _by_family(result).items():
        ratios = _ratios(rows)
        axes.plot(range(1, len(ratios) + 1), ratios, marker=".", label=name)
    axes.axhline(CLIFF, color="gray", linestyle="--", label=f"{CLIFF}x")
    title = f"The sweep on {result['device']}"
    axes.set(xlabel="cases, worst first", ylabel="ratio to the best peer", title=title)
    axes.legend()
    figure.savefig(path, dpi=150)
