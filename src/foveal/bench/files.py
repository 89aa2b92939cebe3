"""The command line's output files: which may be replaced, and how that is done in one step."""

import contextlib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

# How matplotlib starts each kind of file. A photograph or a paper starts otherwise.
CHART_STARTS = {
    ".png": rb"\x89PNG\r\n.*Software\x00Matplotlib",
    ".svg": rb"<\?xml.*<dc:title>Matplotlib",
    ".pdf": rb"%PDF-1\.\d\n%\xac\xdc \xab\xba\n",
}
_START_BYTES = 2048


def _target(path: Path) -> Path:
    """Where its links lead. `Path.resolve` would raise RuntimeError for a loop of them."""
    return Path(os.path.realpath(path))


def is_writable(path: Path) -> bool:
    """Whether it is a plain file or none yet, and both it and its folder may be written."""
    target = _target(path)
    if os.path.lexists(target) and not (target.is_file() and os.access(target, os.W_OK)):
        return False
    return target.parent.is_dir() and os.access(target.parent, os.W_OK)


def is_same(a: Path, b: Path) -> bool:
    return a.samefile(b) if a.exists() and b.exists() else _target(a) == _target(b)


def has_contents(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def is_chart(path: Path) -> bool:
    """Whether matplotlib drew it, in the format that its suffix names."""
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return bool(re.match(CHART_STARTS[path.suffix.lower()], start, re.DOTALL))


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path of the same name to write to. `path` changes only once that has succeeded."""
    target = _target(path)
    with tempfile.TemporaryDirectory(prefix=".foveal-", dir=target.parent) as folder:
        new = Path(folder, path.name)
        yield new
        with new.open("rb") as file:
            os.fsync(file.fileno())  # a full disk may show only now
        if target.exists():
            shutil.copymode(target, new)
        new.replace(target)
