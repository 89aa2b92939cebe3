"""A benchmark's result, and its JSON file. docs/benchmarks.md describes the fields."""

import json
from pathlib import Path
from typing import Any

SCHEMA = 1  # users keep these files: a new schema needs a migration in `load`
_FIELDS = {"benchmark", "device", "versions", "read_ceiling_gb_s", "host_us", "rows"}
_ROW_FIELDS = {
    "batch",
    "keys",
    "lengths",
    "page_size",
    "query",
    "spaced",
    "us",
    "gb_s",
    "error",
    "correct",
}

Result = dict[str, Any]


def save(result: Result, path: Path) -> None:
    """One row a line, so that two results compare well."""
    head = json.dumps({name: value for name, value in result.items() if name != "rows"}, indent=1)
    rows = ",\n  ".join(json.dumps(row, allow_nan=False) for row in result["rows"])
    path.write_text(f'{head[:-2]},\n "rows": [\n  {rows}\n ]\n}}\n')


def _is_whole(result: Result) -> bool:
    try:
        rows = result["rows"]
        times = [*rows, *(other for row in rows for other in row["peers"].values())]
        has_fields = result.keys() >= _FIELDS and all(row.keys() >= _ROW_FIELDS for row in times)
        return bool(rows) and has_fields and all("backend" in row for row in rows)
    except (AttributeError, KeyError, TypeError):
        return False


def load(path: Path) -> Result:
    remedy = "pass a file that `foveal bench --json` wrote"
    try:
        result = json.loads(path.read_text())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON ({error}); {remedy}") from error
    schema = result.get("schema") if isinstance(result, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise ValueError(
            f"{path} has schema {schema}, newer than {SCHEMA}; upgrade Foveal to read it"
        )
    if schema != SCHEMA or not _is_whole(result):
        raise ValueError(f"{path} is not a benchmark result; {remedy}")
    return result
