"""A benchmark's result, and its JSON file. docs/benchmarks.md describes the fields."""

import contextlib
import json
import platform
from pathlib import Path
from typing import Any, get_type_hints

import torch
import triton

import foveal
from foveal.bench import files
from foveal.bench.cases import Case
from foveal.bench.families import FAMILIES
from foveal.bench.family import Family
from foveal.runtime.target import target_of

SCHEMA = 3  # users keep these files: a new schema needs a migration in `load`
SWEEP = "sweep"  # a benchmark whose rows name their families
HOST = "host"  # one that has `host_us` and no rows
WITH_OUT = " with out="  # ends a name in `host_us`
_MOST_BYTES = 64 << 20  # of a file, in which a row takes about 1 kB
_NUMBER = int | float
_FIELDS = {
    "device": str,
    "versions": dict,
    "read_ceiling_gb_s": _NUMBER | None,
    "host_us": dict,
    "rows": list,
}
_TIMED_FIELDS = {
    **dict.fromkeys(("us", "gb_s", "tflop_s"), _NUMBER),
    "error": _NUMBER | None,
    "correct": bool,
    "checked": int,
}

Result = dict[str, Any]
Row = dict[str, Any]


def new_result(benchmark: str, device: torch.device) -> Result:
    is_gpu = target_of(device).is_gpu
    return {
        "schema": SCHEMA,
        "benchmark": benchmark,
        "device": torch.cuda.get_device_name(device) if is_gpu else f"CPU ({platform.machine()})",
        "versions": {module.__name__: module.__version__ for module in (foveal, torch, triton)},
        "read_ceiling_gb_s": None,
        "host_us": {},
        "rows": [],
    }


def family_of(result: Result, row: Row) -> Family:
    return FAMILIES[row["family"] if result["benchmark"] == SWEEP else result["benchmark"]]


def case_of(result: Result, row: Row) -> Case:
    case_type = family_of(result, row).case_type
    return case_type._make(row[name] for name in case_type._fields)


def rivals(row: Row) -> dict[str, Row]:
    """All that a row has a ratio to."""
    return {**row["peers"], **row["baselines"]}


def is_correct(result: Result) -> bool:
    """Whether all of Foveal's outputs were right."""
    return all(x["correct"] for row in result["rows"] for x in (row, *row["baselines"].values()))


def save(result: Result, path: Path) -> None:
    """One row a line, so that two results compare well."""
    head = json.dumps({name: value for name, value in result.items() if name != "rows"}, indent=1)
    rows = ",".join(f"\n  {json.dumps(row, allow_nan=False)}" for row in result["rows"])
    with files.replacing(path) as new:
        new.write_bytes(f'{head[:-2]},\n "rows": [{rows}\n ]\n}}\n'.encode())


def _has_fields(found: dict[str, Any], types: dict[str, Any]) -> bool:
    return all(name in found and isinstance(found[name], kind) for name, kind in types.items())


def _is_whole_row(result: Result, row: Row) -> bool:
    fields = _TIMED_FIELDS | get_type_hints(family_of(result, row).case_type)
    own = {"group": str, "backend": str} | ({"number": int} if result["benchmark"] == SWEEP else {})
    return _has_fields(row, own) and all(
        _has_fields(x, fields) and x["us"] > 0 and isinstance(x.get("peak_bytes", 0), int)
        for x in (row, *rivals(row).values())
    )


def _is_whole(result: Result) -> bool:
    rows, host_us = result["rows"], result["host_us"]
    return (
        _has_fields(result, _FIELDS)
        and bool(host_us if result["benchmark"] == HOST else rows)
        and all(isinstance(us, _NUMBER) for us in host_us.values())
        and all(_is_whole_row(result, row) for row in rows)
    )


def load(path: Path) -> Result:
    remedy = "pass a file that `foveal bench --json` wrote"
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    if len(data) > _MOST_BYTES:
        raise ValueError(f"{path} has over {_MOST_BYTES >> 20} MiB, unlike any result; {remedy}")
    try:
        result = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not JSON ({error}); {remedy}") from error
    schema = result.get("schema") if isinstance(result, dict) else None
    if isinstance(schema, int) and schema > SCHEMA:
        raise ValueError(
            f"{path} has schema {schema}, newer than {SCHEMA}; upgrade Foveal to read it"
        )
    if schema in (1, 2):
        raise ValueError(f"{path} has schema {schema}, which no release wrote; run the bench again")
    name = result.get("benchmark") if isinstance(schema, int) else None
    if isinstance(name, str) and name not in (*FAMILIES, SWEEP, HOST):
        raise ValueError(
            f"{path} is of `bench {name}`, which is unknown; upgrade Foveal to read it"
        )
    with contextlib.suppress(AttributeError, KeyError, TypeError, ArithmeticError):
        if schema == SCHEMA and _is_whole(result):
            return result
    raise ValueError(f"{path} is not a benchmark result; {remedy}")
