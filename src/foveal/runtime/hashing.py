"""Keeps a kernel's key in Triton's disk cache the same in every process.

Triton adds the global constants of a function's callees to its key. Version 3.6 finds them only for
callees that it has hashed before, and orders those of one name by their modules' addresses. So a
process whose calls came in another order would compile again what another had built.
"""

import threading
from typing import Any

from triton.runtime import jit

_patching = threading.Lock()


def _add_callee(finder: Any, callee: Any) -> None:
    """A callee's own key covers its constants."""
    finder.hasher.update(f"{callee.cache_key}{getattr(callee, 'noinline', False)}".encode())


def settle_key(kernel: Any) -> None:
    """Call it before anything hashes the kernel. The names are private: only speed needs them."""
    finder: Any = getattr(jit, "DependenciesFinder", None)
    if getattr(kernel, "hash", "") is None and hasattr(finder, "_update_hash"):
        with _patching:
            original, finder._update_hash = finder._update_hash, _add_callee
            try:
                hash(kernel)
            finally:
                finder._update_hash = original
