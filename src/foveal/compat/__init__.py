"""Drop-ins that serve other libraries' signatures with Foveal's ops."""

import importlib as _importlib
import pkgutil as _pkgutil
import sys as _sys

from foveal.compat import _metadata

__all__ = ["install"]

_DROP_INS = tuple(_metadata.DISTRIBUTIONS)


def install(name: str) -> None:
    """Make `import <name>` and its submodules resolve to Foveal's drop-in, in this process.

    `importlib.metadata` then reports the drop-in's `__version__` as the library's.
    Call it before anything imports the real library. Calling it again does nothing.
    """
    if name not in _DROP_INS:
        raise ValueError(f"name is {name!r}; pass one of {_DROP_INS}")
    package = _importlib.import_module(f"{__name__}.{name}")
    if _sys.modules.get(name) not in (None, package):
        raise RuntimeError(
            f"{name} is already imported, as {_sys.modules[name]}; call"
            f" foveal.compat.install({name!r}) before anything imports it"
        )
    _sys.modules[name] = package
    for module in _pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
        _sys.modules[module.name.removeprefix(f"{__name__}.")] = _importlib.import_module(
            module.name
        )
    _metadata.publish(name)
