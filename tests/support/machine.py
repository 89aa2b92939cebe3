"""What this machine can run."""

import os
import subprocess
import sys
from pathlib import Path

import numpy
import torch
import triton
from packaging.version import Version

ROOT = Path(__file__).parents[2]
INTERPRETING = bool(triton.knobs.runtime.interpret)
INTERPRETER_WORKS = Version(triton.__version__) >= Version("3.7.1") or (
    Version(numpy.__version__) < Version("2.4")
)
IS_TRITON_3_6 = triton.__version__.startswith("3.6.")  # others allocate registers differently
HAS_GPU = torch.cuda.is_available() and not INTERPRETING
IS_HOPPER = HAS_GPU and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
DEVICE = torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


def start_python(*args, prefix=(), **environment):
    path = os.pathsep.join(
        [str(ROOT / "src"), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    )
    return subprocess.Popen(
        [*prefix, sys.executable, *map(str, args)],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(process):
    """The output of a process, which must succeed."""
    try:
        output, _ = process.communicate(timeout=240)
    finally:
        process.kill()
    assert process.returncode == 0, output[-4000:]
    return output
