"""The tables and the chart that `generate_docs.py` makes from the results in benchmarks/."""

import math
import statistics
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

from foveal.bench import FAMILIES
from foveal.bench.report import (
    WORKLOAD_FIGURES,
    Table,
    best_peer,
    best_ratio,
    markdown,
    mebibytes,
    ratio,
    rival_names,
    sweep_tables,
)
from foveal.bench.result import DEFAULT, ENGINE, FOVEAL, Result, Row

_FP8 = {"group": "fp8", "page_size": 64, "query": "bf16", "lengths": "equal", "spaced": False}
# Each line of an overview summarises the rows that have these fields. A set allows any member.
LINES: dict[str, dict[str, dict[str, Any]]] = {
    "mla-decode": {
        "16 heads, FP8 cache": _FP8,
        "16 heads, FP8, pages of 1": _FP8 | {"page_size": 1},
        "16 heads, FP8, a `q_indptr`": {"group": "q-indptr", "page_size": 64},
        "16 heads, FP8, a `q_indptr` and a page list": {"group": "q-indptr", "page_size": 1},
        "That at odd sizes": {"group": "odd"},
        "16 heads, FP8, an FP8 query": _FP8 | {"query": "fp8"},
        "16 heads, FP8, spaced calls": _FP8 | {"spaced": True},
        "16 heads, FP8, skewed lengths": _FP8 | {"lengths": {"one-long", "log-uniform"}},
        "16 heads, FP8, batch-invariant": {"group": "invariant"},
        "16 heads, bf16 cache": {"group": "bf16"},
        "16 heads, 656-byte records": {"group": "fp8_ds_mla"},
        "16 heads, MXFP4": {"group": "mxfp4"},
        "8 heads x 4 tokens, FP8 cache and query": {"group": "drafts"},
        "16 to 128 heads, all in bf16 or all in FP8": {"group": "heads"},
        "128 heads x 1 and 2 tokens, FP8 cache and query": {"group": "wide", "cache": "fp8"},
        "64 and 128 rows, FP8 cache and a bf16 query": {"group": "bf16-query"},
        "128 heads x 1 and 2 tokens, bf16": {"group": "wide", "cache": "bf16"},
    },
    "paged": {
        "Decodes of 4096 and 120,000 keys": {"group": "decode"},
        "Decodes of 512 to 4096 keys, batches 1 to 16": {"group": "short"},
        "Decodes of 120,000 keys, batches from 64": {"group": "long"},
        "Decodes, FP8 cache": {"group": "fp8"},
        "2 prefill chunks and 62 decodes": {"group": "mixed"},
        "Prompts of 2048 and 8192 tokens": {"group": "prefill"},
        "Short prompts, a long chunk and a window": {"group": "chunks"},
        "Chunks, FP8 cache and query": {"group": "fp8-chunks", "fp8_query": True},
        "Chunks, FP8 cache and a bf16 query": {"group": "fp8-chunks", "fp8_query": False},
        "4 draft tokens, bf16": {"group": "drafts", "cache": "bf16"},
        "4 draft tokens, FP8 cache and query": {"group": "drafts", "cache": "fp8"},
        "Decodes, int4 cache": {"group": "int4"},
        "Decodes of 512 to 4096 keys, int4 cache": {"group": "int4-short"},
        "Chunks, int4 cache": {"group": "int4-chunks"},
        "Batch-invariant": {"group": "invariant"},
    },
    "prefill": {
        "Dense causal prompts of 1024 to 16,384 tokens": {"group": "dense"},
        "Those with 192/128 heads": {"group": "dense", "head_size": 192},
        "Ragged prompts of 64 to 2048 tokens, 16 x 192/128": {"group": "ragged"},
        "`k_rope`, sizes 64 and 256, GQA, non-causal, a window": {"group": "options"},
        "One prompt of 16,384 or 163,840 tokens": {"group": "memory"},
        "FP8, 1 x 16384": {"group": "fp8", "keys": 16384},
        "FP8, 8 x 1024": {"group": "fp8", "keys": 1024},
        "32 x 128": {"group": "portable"},
        "16 x 192/128": {"group": "portable-mla"},
        "Backward, 32 x 128": {"group": "backward"},
    },
    "sparse": {
        "`indexer_logits`, 64 x 128, prefill": {"group": "logits", "decode": False},
        "`indexer_logits`, 64 x 128, decode": {"group": "logits", "decode": True},
        "`indexer_logits`, 4 x 64, prefill": {"group": "small-logits"},
        "`top_k`, prefill": {"group": "top-k", "decode": False},
        "`top_k`, decode": {"group": "top-k", "decode": True},
        "`select_keys`, prefill": {"group": "select", "decode": False},
        "`select_keys`, decode": {"group": "select", "decode": True},
        "`sparse_mla`, 128 heads, bf16 prefill": {"group": "prefill-128"},
        "`sparse_mla`, 16 heads, bf16 prefill": {"group": "prefill-16"},
        "`sparse_mla`, 128 heads, FP8 decode": {"group": "decode-128"},
        "`sparse_mla`, 16 heads, FP8 decode": {"group": "decode-16"},
    },
}
_HEADLINE = {
    "mla-decode": ["16 heads, FP8, a `q_indptr`", "64 and 128 rows, FP8 cache and a bf16 query"],
    "paged": ["Decodes of 4096 and 120,000 keys", "Short prompts, a long chunk and a window"],
    "prefill": ["Dense causal prompts of 1024 to 16,384 tokens", "Backward, 32 x 128"],
    "sparse": ["`select_keys`, prefill"],
}


def _has(row: Row, fields: dict[str, Any]) -> bool:
    return all(row[name] in (x if isinstance(x, set) else {x}) for name, x in fields.items())


def rows_by_line(found: Result) -> dict[str, list[Row]]:
    """The rows of each line of a family's overview. Each back end gets a line of its own."""
    lines: dict[str, list[Row]] = {}
    for name, fields in LINES[found["benchmark"]].items():
        for row in found["rows"]:
            if _has(row, fields):
                backend = f", on `{row['backend']}`" * (row["backend"] != "hopper")
                lines.setdefault(name + backend, []).append(row)
    return lines


def contested(found: Result, rows: list[Row]) -> list[Row]:
    """The rows that have a peer, not counting the kernels that only move bytes."""
    names = {x.name for x in FAMILIES[found["benchmark"]].peers if not x.only_moves_bytes}
    cut = [row | {"peers": {k: x for k, x in row["peers"].items() if k in names}} for row in rows]
    return [row for row in cut if row["peers"]]


def best_peers(rows: list[Row]) -> str:
    return ", ".join(dict.fromkeys(filter(None, map(best_peer, rows))))


def _speeds(rows: list[Row], summary: Callable[[list[float]], float]) -> str:
    ratios = {name: ratio(rows, name, summary) for name in rival_names(rows)}
    return ", ".join(f"{text} {name}" for name, text in ratios.items() if text != "-")


def overview(found: Result) -> str:
    lines = [
        [name, _speeds(rows, statistics.geometric_mean), _speeds(rows, min)]
        for name, rows in rows_by_line(found).items()
    ]
    return Table("", ["case", "speed, as a geometric mean", "least"], lines).markdown()


def memory(found: Result) -> str:
    rows = [row for row in found["rows"] if row["group"] == "memory"]
    names = rival_names(rows)
    lines = [
        [f"{row['keys']:,}", mebibytes(row)]
        + [mebibytes(row["peers"].get(name, {})) for name in names]
        for row in rows
    ]
    return Table(
        "", ["tokens, 16 x 192/128", "peak MiB, with the output", *names], lines
    ).markdown()


def _lead(rows: list[Row]) -> str:
    ratios = list(map(best_ratio, rows))
    return f"{statistics.geometric_mean(ratios):.2f}x ({min(ratios):.2f}x)"


def headline(found: dict[str, Result]) -> str:
    """The README's table. A family's name stands beside the first of its lines."""
    lines = []
    for name, cases in _HEADLINE.items():
        swept = [row for row in found["sweep"]["rows"] if row["family"] == name]
        family = [f"[{FAMILIES[name].title}](docs/results/{name}.md)", _lead(swept)]
        for case in cases:
            rows = contested(found[name], rows_by_line(found[name])[case])
            lines.append([family[0], case, f"{_lead(rows)} {best_peers(rows)}", family[1]])
            family = ["", ""]
    header = ["family", "case", "speed", "the family's 40 random shapes"]
    return Table("", header, lines).markdown("---")


def _engine_runs(found: dict[str, Result]) -> Iterator[tuple[list[str], Row, Row]]:
    """Each engine result's model, card, cache and default back end, and both engines' figures."""
    for one in found.values():
        if one["benchmark"] == ENGINE and DEFAULT in one["engines"]:
            theirs, ours = one["engines"][DEFAULT], one["engines"][FOVEAL]
            cache = one["settings"].get("kv_cache_dtype", "bf16")
            card = one["device"].split()[1]
            yield [f"`{one['model']}`", card, cache, *theirs["backends"]], theirs, ours


def engine_parts(found: dict[str, Result]) -> dict[str, str]:
    """A cell has the default back end's figure, and then Foveal's."""
    rates, starts, header = [], [], ["model", "card", "cache", "default"]
    for names, theirs, ours in _engine_runs(found):
        for workload, own in ours["workloads"].items():
            other = theirs["workloads"][workload]
            digits = {key: 1 if own[key] < 100 else 0 for key in WORKLOAD_FIGURES}
            pairs = (f"{other[key]:.{n}f}; {own[key]:.{n}f}" for key, n in digits.items())
            rates.append([*names, workload, *pairs, f"{own['tokens_s'] / other['tokens_s']:.2f}x"])
        first = f"{theirs['first_requests_s']:.2f}; {ours['first_requests_s']:.2f}"
        starts.append([*names, first, f"{ours['warm_up_s']:.0f}"])
    tables = {
        "engine-rates": ([*header, "workload", *WORKLOAD_FIGURES.values(), "ratio"], rates),
        "engine-starts": ([*header, "first requests, s", "Foveal's warm-up, s"], starts),
    }
    return {name: Table("", *table).markdown("---") for name, table in tables.items()}


def parts(found: dict[str, Result]) -> dict[str, str]:
    """The generated parts of the results pages, by name. Host times appear only in their own."""
    return {
        "memory": memory(found["prefill"]),
        "sweep-summary": sweep_tables(found["sweep"])[-1].markdown(),
        **{f"{name}-overview": overview(found[name]) for name in LINES},
        **{name: markdown(x | {"host_us": {}} if x["rows"] else x) for name, x in found.items()},
    }


# The README's chart. It is written as SVG text, so that it changes only when a result does.

_WIDTH, _LEFT, _RIGHT, _TOP, _STEP = 880, 345, 690, 56, 14  # pixels
_TICKS = 0.25, 0.35, 0.5, 0.7, 1, 1.4, 2, 2.8, 4
_TIE = 1.03
_WIN, _EVEN, _LOSS, _RULE = "#1f6fb5", "#777777", "#d9531e", "#dddddd"


def _colour(ratio: float) -> str:
    return _WIN if ratio > _TIE else _LOSS if ratio < 1 / _TIE else _EVEN


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}"{attributes}>{escape(text.replace("`", ""))}</text>'


class _Axis:
    """A logarithmic axis that is wide enough for every ratio."""

    def __init__(self, ratios: list[float]) -> None:
        self._low, self._high = min(*ratios, 1) / 1.05, max(*ratios, 1) * 1.05

    def x(self, ratio: float) -> float:
        share = math.log(ratio / self._low) / math.log(self._high / self._low)
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def grid(self, bottom: int) -> list[str]:
        found = []
        for tick in _TICKS:
            if self._low <= tick <= self._high:
                x, colour = self.x(tick), "#333333" if tick == 1 else _RULE
                found.append(f'<path d="M{x} {_TOP}V{bottom}" stroke="{colour}"/>')
                for y in _TOP - 4, bottom + 12:
                    found.append(_text(x, y, f"{tick}x", ' text-anchor="middle"'))
        return found


def _line(axis: _Axis, y: int, name: str, rows: list[Row]) -> list[str]:
    ratios = list(map(best_ratio, rows))
    mean = statistics.geometric_mean(ratios)
    return [
        f'<path d="M{_LEFT} {y - 4}H{_RIGHT}" stroke="{_RULE}" stroke-dasharray="1 2"/>',
        _text(_LEFT - 8, y, name, ' text-anchor="end"'),
        *(
            f'<circle cx="{axis.x(x)}" cy="{y - 4}" r="3.5" fill="{_colour(x)}" opacity="0.7"/>'
            for x in ratios
        ),
        _text(_RIGHT + 10, y, f"{mean:.2f}x", f' font-weight="bold" fill="{_colour(mean)}"'),
        _text(_RIGHT + 50, y, best_peers(rows)),
    ]


def svg(results: list[Result]) -> str:
    """Draw a dot for each published case that has a peer, at its ratio to the best one."""
    ratios = [best_ratio(row) for x in results for row in contested(x, x["rows"])]
    axis, y, shapes = _Axis(ratios), _TOP - _STEP // 2, []
    for found in results:
        y += _STEP * 3 // 2
        title = f"{FAMILIES[found['benchmark']].title}, on an {found['device']}"
        shapes.append(_text(10, y, title, ' font-weight="bold" font-size="12"'))
        for name, rows in rows_by_line(found).items():
            if some := contested(found, rows):
                y += _STEP
                shapes += _line(axis, y, name, some)
    height = y + 30
    title = "Foveal's speed against the best peer that was timed on each shape"
    key = "A dot is a shape: blue is faster, orange slower, and grey within 3%."
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{_WIDTH}" height="{height}"'
            f' viewBox="0 0 {_WIDTH} {height}" font-family="Helvetica, Arial, sans-serif"'
            ' font-size="11" fill="#222222">',
            f'<rect width="{_WIDTH}" height="{height}" fill="white"/>',
            _text(10, 20, title, ' font-weight="bold" font-size="15"'),
            _text(10, 36, key),
            _text(_RIGHT + 10, _TOP - 4, "geomean, and best peers"),
            *axis.grid(y + 6),
            *shapes,
            "</svg>\n",
        ]
    )
