"""A result as tables, for a terminal or in Markdown, and as a chart."""

import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from rich import box
from rich.console import Console
from rich.table import Table as RichTable

from foveal.bench import FAMILIES
from foveal.bench.family import Case, Family
from foveal.bench.result import (
    DEFAULT,
    ENGINE,
    FOVEAL,
    HOST,
    NEW_SHAPE,
    SWEEP,
    WITH_OUT,
    Result,
    Row,
    case_of,
    replacing,
    rivals,
)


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
        """The table without its title. `alignment` applies to all columns but the first."""
        rule = ["---", *[alignment] * (len(self.header) - 1)]
        return "\n".join(f"| {' | '.join(line)} |" for line in (self.header, rule, *self.lines))


def judged(text: str, row: Row) -> str:
    return text if row["correct"] else f"{text} WRONG"


def error_text(row: Row) -> str:
    return judged("NaN" if row["error"] is None else f"{row['error']:.1e}", row)


def ratio(
    rows: list[Row], name: str, summary: Callable[[list[float]], float] = statistics.geometric_mean
) -> str:
    """Summarise a rival's times over Foveal's, or give "-" if the rival missed any row."""
    if not all(name in rivals(row) for row in rows):
        return "-"
    return f"{summary([rivals(row)[name]['us'] / row['us'] for row in rows]):.2f}x"


# The tables and the chart of one family.


class Series(NamedTuple):
    """The rows of one table."""

    group: str
    variant: str
    is_basic: bool  # all of its group's cases are basic, so cache and heads go unnamed
    rows: list[Row]
    cases: list[Case]

    @property
    def title(self) -> str:
        is_named = self.group and not self.is_basic
        return f"Group {self.group}: {self.variant}" if is_named else self.variant


def _series(result: Result) -> list[Series]:
    pairs = [(row, case_of(result, row)) for row in result["rows"]]
    family = FAMILIES[result["benchmark"]]
    general = {row["group"] for row, case in pairs if not family.is_basic(case)}
    found: dict[str, Series] = {}
    for row, case in pairs:
        is_basic = row["group"] not in general
        variant = ", ".join([row["backend"], *case.variant(is_basic)])
        series = Series(row["group"], variant, is_basic, [], [])
        series = found.setdefault(series.title, series)
        series.rows.append(row)
        series.cases.append(case)
    return list(found.values())


def _rate(value: float) -> str:
    return f"{value:.{0 if value >= 10 else 2}f}"


def _mean_us(rows: Iterable[Row]) -> float:
    return statistics.geometric_mean(row["us"] for row in rows)


def rival_names(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in rivals(row)))


def _details(series: Series, ceiling: float | None) -> Table:
    header = ["batch x keys", "us", "GB/s", "of ceiling", "error"]
    rows, lines = series.rows, []
    for row, case in zip(rows, series.cases, strict=True):
        share = f"{row['gb_s'] / ceiling:.0%}" if ceiling else "-"
        lines.append([case.shape, f"{row['us']:.1f}", _rate(row["gb_s"]), share, error_text(row)])
    means = ["geomean", f"{_mean_us(rows):.1f}", "", "", ""]
    for name in rival_names(rows):
        header += f"{name} us", "its error", "ratio"
        others = [rivals(row).get(name, {}) for row in rows]
        for line, row, other in zip(lines, rows, others, strict=True):
            line += (f"{other['us']:.1f}", error_text(other)) if other else ("-", "-")
            line.append(ratio([row], name))
        means += f"{_mean_us(others):.1f}" if all(others) else "-", "", ratio(rows, name)
    return Table(series.title, header, [*lines, means])


def mebibytes(row: Row) -> str:
    """A row's peak memory, which is measured only on a GPU."""
    return f"{row['peak_bytes'] / 2**20:.0f}" if "peak_bytes" in row else "-"


def _compact(series: Series, family: Family) -> Table:
    rows, names, lines = series.rows, rival_names(series.rows), []
    traffic = "peak MiB" if family.is_compute_bound else "GB/s"
    has_products = any(case.flops() for case in series.cases)
    rate, unit = ("tflop_s", "TFLOP/s") if has_products else ("gb_s", "GB/s")
    header = [family.queries_heading, "batch x keys", "us", traffic, unit, "error"]
    for row, case in zip(rows, series.cases, strict=True):
        amount = mebibytes(row) if family.is_compute_bound else _rate(row["gb_s"])
        figures = f"{row['us']:.1f}", amount, _rate(row[rate]), error_text(row)
        lines.append([case.queries, case.shape, *figures])
        for name in names:
            other = rivals(row).get(name)
            lines[-1].append(judged(ratio([row], name), other) if other else "-")
    if len({case.shape for case in series.cases}) > 1:
        ratios = (ratio(rows, name) for name in names)
        lines.append(["geomean", "", f"{_mean_us(rows):.1f}", "", "", "", *ratios])
        if family.is_compute_bound and names:
            lines.append(["least", *[""] * 5, *(ratio(rows, name, min) for name in names)])
    return Table(series.title, header + [f"to {name}" for name in names], lines)


def _summary(series: list[Series]) -> Table:
    header = ["variant", "us"]
    lines = [[one.title, f"{_mean_us(one.rows):.1f}"] for one in series]
    for name in rival_names(row for one in series for row in one.rows):
        header += f"against {name}", "least"
        for line, one in zip(lines, series, strict=True):
            line += ratio(one.rows, name), ratio(one.rows, name, min)
    return Table("Geometric means", header, lines)


def _host_times(times: dict[str, float]) -> Table:
    texts = {name: f"{us:.1f}" for name, us in times.items()}
    forms = tuple(x for x in (NEW_SHAPE, WITH_OUT) if any(name.endswith(x) for name in texts))
    lines = [
        [name, text, *(texts.get(name + form, "") for form in forms)]
        for name, text in texts.items()
        if not name.endswith(forms)
    ]
    return Table("Host time of one eager call", ["call", "us", *map(str.strip, forms)], lines)


_START_FIGURES = {
    "start_s": "start-up, s",
    "warm_up_s": "Foveal's warm-up within that, s",
    "first_requests_s": "the first requests, s",
}
WORKLOAD_FIGURES = {
    "tokens_s": "tokens/s",
    "first_token_ms": "first token, ms",
    "between_tokens_ms": "between tokens, ms",
}


def _engine_figures(engine: Row) -> dict[str, float]:
    found = {
        f"{name}: {title}": figures[key]
        for name, figures in engine["workloads"].items()
        for key, title in WORKLOAD_FIGURES.items()
        if key in figures
    }
    return found | {title: engine[key] for key, title in _START_FIGURES.items()}


def _engines(result: Result) -> Table:
    """A ratio above 1 means that Foveal is faster, whether the figure is a rate or a time."""
    engines, lines = result["engines"], []
    figures = {name: _engine_figures(engine) for name, engine in engines.items()}
    for title in dict.fromkeys(title for some in figures.values() for title in some):
        ours, theirs = (figures.get(name, {}).get(title) for name in (FOVEAL, DEFAULT))
        power = 1 if title.endswith("/s") else -1
        texts = [_rate(some[title]) if title in some else "-" for some in figures.values()]
        lines.append(
            [title, *texts, f"{(ours / theirs) ** power:.2f}x" if ours and theirs else "-"]
        )
    header = [", ".join(map(str, x["backends"])) or name for name, x in engines.items()]
    return Table(f"{result['model']} in vLLM", ["figure", *header, "ratio"], lines)


def tables(result: Result) -> list[Table]:
    if result["benchmark"] == ENGINE:
        return [_engines(result)]
    if result["benchmark"] == SWEEP:
        return sweep_tables(result)
    if result["benchmark"] == HOST:
        return [_host_times(result["host_us"])]
    series = _series(result)
    basic = [one for one in series if one.is_basic]
    found = [_details(one, result["read_ceiling_gb_s"]) for one in basic]
    if len(basic) > 1:
        found.append(_summary(basic))
    family = FAMILIES[result["benchmark"]]
    return found + [_compact(one, family) for one in series if not one.is_basic]


def caption(result: Result) -> str:
    versions = ", ".join(f"{name} {version}" for name, version in result["versions"].items())
    ceiling = result["read_ceiling_gb_s"]
    commit = result.get("commit") and f"commit {result['commit']}"
    parts = result["device"], commit, versions, ceiling and f"read ceiling {ceiling:.0f} GB/s"
    return "; ".join(filter(None, parts)) + "."


def show(result: Result, console: Console) -> None:
    console.print(caption(result), markup=False, highlight=False)
    for table in tables(result):
        console.print(table.for_terminal())


def markdown(result: Result) -> str:
    parts = (f"### {table.title}\n\n{table.markdown()}" for table in tables(result))
    return "\n\n".join((caption(result), *parts))


def _bars(result: Result, rate: str) -> dict[str, dict[str, float]]:
    """The field `rate` by label and shape, for every variant and for the first one's peers."""
    series = _series(result)
    ours: dict[str, dict[str, float]] = {}
    theirs: dict[str, dict[str, float]] = {}
    for one in series:
        for row, case in zip(one.rows, one.cases, strict=True):
            shape = f"{case.shape}, {case.queries}".replace(", ", "\n")
            ours.setdefault(f"Foveal: {one.variant}", {})[shape] = row[rate]
            if one.variant == series[0].variant:
                for peer, other in row["peers"].items():
                    theirs.setdefault(peer, {})[shape] = other[rate]
    return ours | theirs


def _plot_rates(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    family = FAMILIES[result["benchmark"]]
    rate, unit = ("tflop_s", "TFLOP/s") if family.is_compute_bound else ("gb_s", "GB/s")
    series = _bars(result, rate)
    shapes = list(dict.fromkeys(shape for rates in series.values() for shape in rates))
    figure = Figure(figsize=(max(7, 1.3 * len(shapes)), 5), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(series)
    for nth, (label, rates) in enumerate(series.items()):
        places = [shapes.index(name) - 0.4 + (nth + 0.5) * width for name in rates]
        axes.bar(places, list(rates.values()), width, label=label)
    if result["read_ceiling_gb_s"] and not family.is_compute_bound:
        axes.axhline(
            result["read_ceiling_gb_s"], color="gray", linestyle="--", label="read ceiling"
        )
    axes.set_xticks(range(len(shapes)), shapes)
    title = f"{family.title} on {result['device']}"
    axes.set(xlabel="batch x keys", ylabel=unit, title=title)
    figure.legend(loc="outside lower center", ncols=2, fontsize="small")
    figure.savefig(path, dpi=150)


def plot(result: Result, path: Path) -> None:
    if (name := result["benchmark"]) in (HOST, ENGINE):
        raise ValueError(f"--plot is {path}, but the {name}'s times have no chart; drop it")
    with replacing(path) as new:
        (plot_sweep if result["benchmark"] == SWEEP else _plot_rates)(result, new)


# The tables and the chart of the sweep, which ranks rows by their ratio to the fastest peer.


CLIFF = 0.9  # a ratio below this is marked


def best_peer(row: Row) -> str | None:
    """The fastest peer whose output was right, or the fastest of all if none was."""
    peers = row["peers"]
    return min(
        peers, key=lambda name: (not peers[name]["correct"], peers[name]["us"]), default=None
    )


def best_ratio(row: Row) -> float:
    """The best peer's time over Foveal's, or infinity if the row has no peer."""
    name = best_peer(row)
    return math.inf if name is None else row["peers"][name]["us"] / row["us"]


def _by_family(result: Result) -> dict[str, list[Row]]:
    found: dict[str, list[Row]] = {}
    for row in sorted(result["rows"], key=best_ratio):
        found.setdefault(row["family"], []).append(row)
    return found


def _sweep_line(result: Result, row: Row) -> list[str]:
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


def _best_ratios(rows: list[Row]) -> list[float]:
    return [best_ratio(row) for row in rows if row["peers"]]


def _sweep_summary(name: str, rows: list[Row]) -> list[str]:
    ratios = _best_ratios(rows)
    counts = len(rows), len(ratios), sum(x < CLIFF for x in ratios)
    figures = (f"{of(ratios):.2f}x" if ratios else "-" for of in (min, statistics.geometric_mean))
    return [name, *map(str, counts), *figures]


def sweep_tables(result: Result) -> list[Table]:
    families = _by_family(result)
    header = ["case", "us", "error", "best peer", "ratio", "others"]
    found = [
        Table(f"Sweep of {name}, worst first", header, [_sweep_line(result, row) for row in rows])
        for name, rows in families.items()
    ]
    header = ["family", "cases", "with a peer", f"under {CLIFF}x", "least", "geomean"]
    lines = [_sweep_summary(name, rows) for name, rows in families.items()]
    return [*found, Table("Against the best peer", header, lines)]


def plot_sweep(result: Result, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    for name, rows in _by_family(result).items():
        ratios = _best_ratios(rows)
        axes.plot(range(1, len(ratios) + 1), ratios, marker=".", label=name)
    axes.axhline(CLIFF, color="gray", linestyle="--", label=f"{CLIFF}x")
    title = f"The sweep on {result['device']}"
    axes.set(xlabel="cases, worst first", ylabel="ratio to the best peer", title=title)
    axes.legend()
    figure.savefig(path, dpi=150)
