"""The results' pages and the README's headline."""

import statistics
from collections.abc import Callable
from typing import Any

from foveal.bench import FAMILIES, report
from foveal.bench.report import Table, best_peer, best_ratio, ratio, sweep_tables
from foveal.bench.result import Result, Row

_FP8 = {"group": "fp8", "page_size": 64, "query": "bf16", "lengths": "equal", "spaced": False}
# A line of an overview has the rows with these fields. A set allows any of its values.
LINES: dict[str, dict[str, dict[str, Any]]] = {
    "mla-decode": {
        "16 heads, FP8 cache": _FP8,
        "16 heads, FP8, pages of 1": _FP8 | {"page_size": 1},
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
        "128 heads x 1 and 2 tokens, bf16": {"group": "wide", "cache": "bf16"},
    },
    "paged": {
        "Decodes of 4096 and 120,000 keys": {"group": "decode"},
        "Decodes of 512 to 4096 keys, batches 1 to 16": {"group": "short"},
        "Decodes of 120,000 keys, batches from 64": {"group": "long"},
        "Decodes, FP8 cache": {"group": "fp8"},
        "2 prefill chunks and 62 decodes": {"group": "mixed"},
        "Prompts of 2048 and 8192 tokens": {"group": "prefill"},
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
NAMES = *LINES, "layers", "host", "sweep"  # of the committed results
_HEADLINE = (
    ("mla-decode", "16 heads, FP8 cache"),
    ("paged", "Decodes of 4096 and 120,000 keys"),
    ("prefill", "Dense causal prompts of 1024 to 16,384 tokens"),
    ("sparse", "`select_keys`, prefill"),
)


def _has(row: Row, fields: dict[str, Any]) -> bool:
    return all(row[name] in (x if isinstance(x, set) else {x}) for name, x in fields.items())


def rows_by_line(found: Result) -> dict[str, list[Row]]:
    """Each back end's rows are a line of their own."""
    lines: dict[str, list[Row]] = {}
    for name, fields in LINES[found["benchmark"]].items():
        for row in found["rows"]:
            if _has(row, fields):
                backend = f", on `{row['backend']}`" * (row["backend"] != "hopper")
                lines.setdefault(name + backend, []).append(row)
    return lines


def contested(found: Result, rows: list[Row]) -> list[Row]:
    """Those that have a peer, without the kernels that only move bytes."""
    names = {x.name for x in FAMILIES[found["benchmark"]].peers if not x.only_moves_bytes}
    cut = [row | {"peers": {k: x for k, x in row["peers"].items() if k in names}} for row in rows]
    return [row for row in cut if row["peers"]]


def best_peers(rows: list[Row]) -> str:
    return ", ".join(dict.fromkeys(filter(None, map(best_peer, rows))))


def _speeds(rows: list[Row], summary: Callable[[list[float]], float]) -> str:
    ratios = {name: ratio(rows, name, summary) for name in report.rival_names(rows)}
    return ", ".join(f"{text} {name}" for name, text in ratios.items() if text != "-")


def overview(found: Result) -> str:
    lines = [
        [name, _speeds(rows, statistics.geometric_mean), _speeds(rows, min)]
        for name, rows in rows_by_line(found).items()
    ]
    return Table("", ["case", "speed, as a geometric mean", "least"], lines).markdown()


def memory(found: Result) -> str:
    rows = [row for row in found["rows"] if row["group"] == "memory"]
    names = report.rival_names(rows)
    lines = [
        [f"{row['keys']:,}", report.mebibytes(row)]
        + [report.mebibytes(row["peers"].get(name, {})) for name in names]
        for row in rows
    ]
    return Table(
        "", ["tokens, 16 x 192/128", "peak MiB, with the output", *names], lines
    ).markdown()


def _lead(found: Result, line: str) -> str:
    rows = contested(found, rows_by_line(found)[line])
    return f"{statistics.geometric_mean(map(best_ratio, rows)):.2f}x {best_peers(rows)}"


def headline(*cards: dict[str, Result]) -> str:
    """A column for each card's results."""
    lines = [
        [f"[{FAMILIES[name].title}](docs/{name}-results.md)", line]
        + [_lead(card[name], line) for card in cards]
        for name, line in _HEADLINE
    ]
    devices = [", ".join(dict.fromkeys(card[name]["device"] for name in LINES)) for card in cards]
    return Table("", ["family", "case", *devices], lines).markdown("---")


def parts(found: dict[str, Result]) -> dict[str, str]:
    """From the results by name. A family's own host times are left out, so that they stand once."""
    return {
        "memory": memory(found["prefill"]),
        "sweep-summary": sweep_tables(found["sweep"])[-1].markdown(),
        **{f"{name}-overview": overview(found[name]) for name in LINES},
        **{
            name: report.markdown(x | {"host_us": {}} if x["rows"] else x)
            for name, x in found.items()
        },
    }
