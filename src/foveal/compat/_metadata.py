"""Package metadata of the installed drop-ins, by which callers find a library and its version."""

import re
import sys
from collections.abc import Iterator
from importlib import metadata
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

# The names that each peer is distributed under, the current one first.
DISTRIBUTIONS = {
    "aiter": ("amd-aiter", "aiter"),
    "deep_gemm": ("deep_gemm",),
    "flash_attn": ("flash_attn",),
    "flash_mla": ("flash_mla",),
}


class _Distribution(metadata.Distribution):
    def __init__(self, name: str, library: str, package: ModuleType) -> None:
        self._folder = Path(package.__path__[0]).parent
        self._files = {
            "METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {package.__version__}\n"
            f"Summary: Foveal's drop-in for {library}\n",
            "top_level.txt": f"{library}\n",
        }

    def read_text(self, filename: str) -> str | None:
        return self._files.get(filename)

    def locate_file(self, path: str | PathLike[str]) -> Path:
        return self._folder / path


def _normalized(name: str) -> str:
    return re.sub(r"[-_.]+", "-", name).lower()


class _Finder(metadata.DistributionFinder):
    """Reports a drop-in's metadata for as long as `sys.modules` serves it, and keeps no state."""

    def find_spec(self, *_: Any, **__: Any) -> None:
        return None

    def find_distributions(self, context: Any = None) -> Iterator[metadata.Distribution]:
        wanted = getattr(context, "name", None)
        if context is not None and context.path is not sys.path:  # a search of some folders
            return
        for library, names in DISTRIBUTIONS.items():
            package: Any = sys.modules.get(library)
            is_ours = getattr(package, "__name__", None) == f"{__package__}.{library}"
            if is_ours and hasattr(package, "__version__"):
                for name in names if wanted else names[:1]:
                    if not wanted or _normalized(wanted) == _normalized(name):
                        yield _Distribution(name, library, package)


_FINDER = _Finder()


def publish(library: str) -> None:
    """Let `importlib.metadata` see a drop-in that is in `sys.modules`, ahead of any real one."""
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)
    _refresh_transformers(library)


def _refresh_transformers(library: str) -> None:
    """Clear transformers' record of installed packages, which it caches from its import on."""
    module = sys.modules.get("transformers.utils.import_utils")
    for name, value in list(getattr(module, "__dict__", {}).items()):
        if name == "PACKAGE_DISTRIBUTION_MAPPING":
            value[library] = [DISTRIBUTIONS[library][0]]
        elif hasattr(value, "cache_clear") and (library in name or "distribution" in name):
            value.cache_clear()
