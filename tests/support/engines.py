"""Starts the processes in which the tests run an engine, and reads what they print."""

import importlib.util
import json
import os
import re
import sys
import tomllib
from pathlib import Path

from support.machine import HAS_GPU, ROOT, finish, start_python

_SEALED = {  # an engine reports nothing, and its processes meet on loopback
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}


def _apart(engine):
    """Where `make test` installs an engine, so that nothing else finds it."""
    return Path(sys.prefix) / engine


def is_installed(engine):
    return _apart(engine).exists() or importlib.util.find_spec(engine) is not None


def lend_torchvision(folder):
    """Whether a `starter` of this folder now has torchvision, which is installed with SGLang."""
    parts = list(_apart("sglang").glob("torchvision*"))
    for part in parts:
        (folder / part.name).symlink_to(part)
    return bool(parts) or importlib.util.find_spec("torchvision") is not None


def starter(folder, cpu):
    """Starts Pythons that have the project's entry points, whether or not it is installed.

    Without a GPU, they also have the platform plugin in the module `cpu`.
    """
    groups = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    if not HAS_GPU:
        groups[cpu.GROUP] = {"on_cpu": f"{cpu.__name__}:platform"}
    (info := folder / "plugins-0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plugins\nVersion: 0\n")
    with (info / "entry_points.txt").open("w") as file:
        for group, points in groups.items():
            print(f"[{group}]", *(f"{k} = {v}" for k, v in points.items()), sep="\n", file=file)
    path = [
        ROOT / "src",
        ROOT / "tests",
        folder,
        _apart(cpu.ENGINE),
        os.environ.get("PYTHONPATH", ""),
    ]
    environment = _SEALED | ({} if HAS_GPU else cpu.ENVIRONMENT)
    environment |= {"PYTHONPATH": os.pathsep.join(map(str, path)), "VLLM_CACHE_ROOT": str(folder)}
    return lambda *args, **more: start_python(*args, **environment, **more)


def results_of(process, cases):
    """Each case's result, and the binaries as ("needed" or "loaded", name)."""
    output = finish(process)
    results, parts = {}, re.split(r"^RESULT (.*)", output, flags=re.MULTILINE)
    for log, line in zip(parts[::2], parts[1::2], strict=False):
        sharing = max(map(int, re.findall(r"^SHARING (\d+)", log, re.MULTILINE)), default=0)
        results |= {case: x | {"sharing": sharing} for case, x in json.loads(line).items()}
    assert list(results) == list(cases), output[-4000:]
    return results, re.findall(r"^BINARY (\w+) (\S+)", output, re.MULTILINE)


def assert_right(results):
    """Rounding gives about 0.01, and up to 0.05 with FP8. Wrong keys give 1 or more.

    In int4, bfloat16 inputs flip some codes, which gives up to 0.06. All its rounding is 0.16.

    An FP8 indexer swaps keys that nearly tie. That gives up to 0.03 with the GPU's top-k, where
    dense attention gives 0.1. With the CPU's, they are 0.1 and 0.5.
    """
    for case, result in results.items():
        assert "error" in result, result
        usual = 0.025 if "sparse" not in case else 0.05 if HAS_GPU else 0.15
        assert result["error"] < (0.1 if "fp8" in case or "int4" in case else usual), case
        assert "rollouts" not in case or result["sharing"] >= 5, (case, result)


def assert_warm(binaries):
    """The order does not count: vLLM's first step appends keys before a layer warms up."""
    needed, loaded = ({x for state, x in binaries if state == y} for y in ("needed", "loaded"))
    assert (needed or HAS_GPU) and not needed - loaded
