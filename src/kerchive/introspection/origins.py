"""Where a class or a function comes from."""

import functools
import sys
from pathlib import Path
from typing import Any

# Code that was rebuilt from a file lives under this package, followed by its first module's name.
STORED_PACKAGE = "_kerchive_stored"
_FRAMEWORKS = frozenset({"keras", "tf_keras", "tensorflow", "jax", "jaxlib", "torch", "numpy"})


def is_from_stored_code(symbol: Any) -> bool:
    return (symbol.__module__ or "").startswith(f"{STORED_PACKAGE}.")


def module_of(symbol: Any) -> str:
    """A symbol's module as a file names it, also for stored code and in a spawned process."""
    module: str = (symbol.__module__ or "__main__").removeprefix(f"{STORED_PACKAGE}.")
    return "__main__" if module == "__mp_main__" else module


def is_framework(module: str) -> bool:
    """Whether a module is Python's own, or belongs to what kerchive's users run on."""
    package = module.partition(".")[0]
    return package in _FRAMEWORKS or package == "kerchive" or package in sys.stdlib_module_names


@functools.lru_cache(1024)
def is_library(module: str) -> bool:
    """Whether a module is installed, as opposed to being the user's own project."""
    if is_framework(module):
        return True
    found = None if module == "__main__" else sys.modules.get(module.partition(".")[0])
    locations = [getattr(found, "__file__", None), *getattr(found, "__path__", ())]
    parts = {part for location in filter(None, locations) for part in Path(location).parts}
    return not parts.isdisjoint({"site-packages", "dist-packages"})


def current_module(module: str, name: str) -> str:
    """The module to import a stored name from. Our public names move between our modules."""
    is_ours = module.startswith("kerchive.")
    if is_ours and name.partition(".")[0] in sys.modules["kerchive"].__all__:
        return "kerchive"
    return module


def follow(root: Any, qualified_name: str) -> Any:
    """The object at a dotted name under `root`. None if there is none."""
    for step in qualified_name.split("."):
        root = getattr(root, step, None)
    return root


def importable_name(symbol: Any) -> str | None:
    """The name under which the symbol's module gives back this very object, if there is one."""
    name = getattr(symbol, "__qualname__", None) or getattr(symbol, "__name__", None)
    module = getattr(symbol, "__module__", None)
    if isinstance(name, str) and isinstance(module, str) and module in sys.modules:
        return name if follow(sys.modules[module], name) is symbol else None
    return None
