"""A benchmark's result and its files. docs/guide/benchmarks.md describes the JSON fields."""

import contextlib
import json
import os
import platform
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, get_type_hints

import torch
import triton

import foveal
from foveal.bench import FAMILIES
from foveal.bench.family import Case, Family, recorded_requests
from foveal.runtime.target import target_of

SCHEMA = 3  # users keep these files: a new schema needs a migration in `load`
SWEEP = "sweep"  # a benchmark whose rows name their families
HOST = "host"  # a benchmark that has `host_us` and no rows
ENGINE = "engine"  # a benchmark that has `engines` and no rows
DEFAULT, FOVEAL = "default", "foveal"  # the names of its engines
WITH_OUT, NEW_SHAPE = " with out=", " with a new shape"  # these end a name in `host_us`
_MOST_BYTES = 64 << 20  # the largest file that is read; a row takes about 1 kB
_NUMBER = int | float
_FIELDS = {
    "device": str,
    "versions": dict,
    "read_ceiling_gb_s": _NUMBER | None,
    "host_us": dict,
    "rows": list,
}
_OPTIONAL = {  # of a case
    **dict.fromkeys(("fp8_query", "q_indptr", "peer_rounds"), False),
    **dict.fromkeys(("value_size", "spans"), 0),
}
_TIMED_FIELDS = {
    **dict.fromkeys(("us", "gb_s", "tflop_s"), _NUMBER),
    "error": _NUMBER | None,
    "correct": bool,
    "checked": int,
}
_ENGINE_FIELDS = {
    "backends": list,
    **dict.fromkeys(("start_s", "warm_up_s", "first_requests_s"), _NUMBER),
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
    return FAMILIES[
        row["family"] if result["benchmark"] in (SWEEP, ENGINE) else result["benchmark"]
    ]


def case_of(result: Result, row: Row) -> Case:
    """That of a row, or of one of an engine's recorded `calls`."""
    case_type = family_of(result, row).case_type
    return case_type(**{name: row[name] for name in case_type._fields if name in row})


def rivals(row: Row) -> dict[str, Row]:
    """The peers and baselines that a row is compared with, by name."""
    return {**row["peers"], **row["baselines"]}


def is_correct(result: Result) -> bool:
    """Whether all of Foveal's outputs were right."""
    return all(x["correct"] for row in result["rows"] for x in (row, *row["baselines"].values()))


def save(result: Result, path: Path) -> None:
    """Write one row per line, so that two results are easy to diff."""
    head = json.dumps({name: value for name, value in result.items() if name != "rows"}, indent=1)
    rows = ",".join(f"\n  {json.dumps(row, allow_nan=False)}" for row in result["rows"])
    with replacing(path) as new:
        new.write_bytes(f'{head[:-2]},\n "rows": [{rows}\n ]\n}}\n'.encode())


def _has_fields(found: dict[str, Any], types: dict[str, Any]) -> bool:
    given = _OPTIONAL | found
    return all(name in given and isinstance(given[name], kind) for name, kind in types.items())


def _is_whole_row(result: Result, row: Row) -> bool:
    fields = _TIMED_FIELDS | get_type_hints(family_of(result, row).case_type)
    own = {"group": str, "backend": str} | ({"number": int} if result["benchmark"] == SWEEP else {})
    return _has_fields(row, own) and all(
        _has_fields(x, fields) and x["us"] > 0 and isinstance(x.get("peak_bytes", 0), int)
        for x in (row, *rivals(row).values())
    )


def _is_whole_engine(found: dict[str, Any]) -> bool:
    figures = [x for workload in found["workloads"].values() for x in workload.values()]
    return _has_fields(found, _ENGINE_FIELDS) and all(isinstance(x, _NUMBER) for x in figures)


def _is_whole_call(result: Result, call: Row) -> bool:
    fields = get_type_hints(family_of(result, call).case_type)
    requests = recorded_requests(call["lengths"])
    is_sound = len(requests) == call["batch"] and min(map(min, requests)) > 0
    # A case that names an unknown format, or has a size of 0, cannot count its bytes.
    return _has_fields(call, fields) and is_sound and case_of(result, call).needed_bytes() > 0


def _is_whole(result: Result) -> bool:
    rows, host_us = result["rows"], result["host_us"]
    if result["benchmark"] == ENGINE:
        return (
            _has_fields(result, _FIELDS | {"model": str, "engines": dict})
            and bool(result["engines"])
            and not rows
            and all(map(_is_whole_engine, result["engines"].values()))
            and all(_is_whole_call(result, call) for call in result.get("calls", ()))
        )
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
    if isinstance(name, str) and name not in (*FAMILIES, SWEEP, HOST, ENGINE):
        raise ValueError(
            f"{path} is of `bench {name}`, which is unknown; upgrade Foveal to read it"
        )
    with contextlib.suppress(AttributeError, KeyError, TypeError, ValueError, ArithmeticError):
        if schema == SCHEMA and _is_whole(result):
            return result
    raise ValueError(f"{path} is not a benchmark result; {remedy}")


# Output files: which of them may be replaced, and how that is done atomically.


# How matplotlib starts each kind of file. A photograph or a paper starts otherwise.
CHART_STARTS = {
    ".png": rb"\x89PNG\r\n.*Software\x00Matplotlib",
    ".svg": rb"<\?xml.*<dc:title>Matplotlib",
    ".pdf": rb"%PDF-1\.\d\n%\xac\xdc \xab\xba\n",
}
_START_BYTES = 2048


def _target(path: Path) -> Path:
    """Resolve symlinks. `Path.resolve` would raise RuntimeError for a loop of them."""
    return Path(os.path.realpath(path))


def is_writable(path: Path) -> bool:
    """Whether the path is a plain file or is new, and both it and its folder are writable."""
    target = _target(path)
    if os.path.lexists(target) and not (target.is_file() and os.access(target, os.W_OK)):
        return False
    return target.parent.is_dir() and os.access(target.parent, os.W_OK)


def is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else _target(a) == _target(b)


def has_contents(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def is_chart(path: Path) -> bool:
    """Whether matplotlib drew the file, in the format that its suffix names."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return bool(re.match(CHART_STARTS[path.suffix.lower()], start, re.DOTALL))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a temporary path of the same name, which replaces `path` if the block succeeds."""
    target = _target(path)
    with tempfile.TemporaryDirectory(prefix=".foveal-", dir=target.parent) as folder:
        new = Path(folder, path.name)
        yield new
        with new.open("rb") as file:
            os.fsync(file.fileno())  # a full disk may show only now
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)
