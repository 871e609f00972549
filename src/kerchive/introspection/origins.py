"""Where a class or a function comes from."""

import functools
import importlib.machinery
import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from kerchive.introspection.assignments import functions_in

# Code that was rebuilt from a file lives under this package, followed by its first module's name.
STORED_PACKAGE = "_kerchive_stored"
_FRAMEWORKS = frozenset({"keras", "tf_keras", "tensorflow", "jax", "jaxlib", "torch", "numpy"})

# People often install these from their repositories.
_KERAS_LIBRARIES = frozenset({"keras_hub", "keras_nlp", "keras_cv", "keras_rs", "keras_tuner"})


def home_of(cls: type) -> str:
    """The name of a class's module. The type of Cython's functions has none, and is Python's."""
    return cls.__module__ if isinstance(cls.__module__, str) else "builtins"


def package_of(cls: type) -> str:
    return home_of(cls).partition(".")[0]


def is_from_stored_code(symbol: Any) -> bool:
    return (symbol.__module__ or "").startswith(f"{STORED_PACKAGE}.")


def module_of(symbol: Any) -> str:
    """A symbol's module as a file names it, also for stored code and in a spawned process."""
    module: str = (symbol.__module__ or "__main__").removeprefix(f"{STORED_PACKAGE}.")
    name = getattr(symbol, "__qualname__", "").partition(".")[0]
    if module.startswith("kerchive.") and name in sys.modules["kerchive"].__all__:
        # Our public names move between our modules.
        return "kerchive"
    return "__main__" if module == "__mp_main__" else module


def is_framework(module: str) -> bool:
    """Whether a module is Python's own, or belongs to what kerchive's users run on."""
    package = module.partition(".")[0]
    return package in _FRAMEWORKS or package == "kerchive" or package in sys.stdlib_module_names


@functools.lru_cache(1024)
def is_users(module: str) -> bool:
    """Whether a module is the user's: in their project, or installed from it with `pip install .`.

    Any other is a *library*: Python's own, a framework's, or one from a package index.
    """
    if is_framework(module):
        return False
    package = module.partition(".")[0]
    found = None if module == "__main__" else sys.modules.get(package)
    locations = [getattr(found, "__file__", None), *getattr(found, "__path__", ())]
    is_installed = any(_is_installed(Path(path), package) for path in filter(None, locations))
    return not is_installed or _is_own_package(package)


def is_library(module: str) -> bool:
    return not is_users(module)


@functools.lru_cache(1024)
def is_users_class(cls: type) -> bool:
    """Whether a class is the user's, and extends no library's but Python's or a framework's."""
    modules = [module for module in map(home_of, cls.__mro__) if not is_framework(module)]
    return bool(modules) and all(map(is_users, modules))


def is_from_index(module: str) -> bool:
    """Whether a module is known to be a library's. One that was copied into place is not."""
    return is_framework(module) or (
        is_library(module) and bool(_distributions(module.partition(".")[0]))
    )


@functools.cache
def _distributions(package: str) -> list[importlib.metadata.Distribution]:
    # Listing all distributions takes a second, and most have the name of their package.
    return list(importlib.metadata.distributions(name=package)) or [
        importlib.metadata.distribution(name)
        for name in importlib.metadata.packages_distributions().get(package, ())
    ]


@functools.cache
def _is_own_package(package: str) -> bool:
    """Whether an installed package did not come from a package index."""
    if package in _KERAS_LIBRARIES:
        return False
    if not (found := _distributions(package)):
        return _extends_a_framework(package)
    # PEP 610: an installer records the folder, the wheel or the URL that it was given, if any.
    return all(
        each.read_text("direct_url.json") and "conda" not in (each.read_text("INSTALLER") or "")
        for each in found
    )


def _extends_a_framework(package: str) -> bool:
    """Whether a package without metadata has layers, callbacks or datasets of its own."""
    modules = (
        module for name, module in list(sys.modules.items()) if name.partition(".")[0] == package
    )
    return any(
        package_of(base) in ("keras", "tf_keras", "torch")
        for module in modules
        for cls in list(getattr(module, "__dict__", {}).values())
        if isinstance(cls, type) and package_of(cls) == package
        for base in cls.__mro__
    )


def _is_installed(location: Path, package: str) -> bool:
    """Whether an installer put a package there, also with `pip install --target`."""
    if not {"site-packages", "dist-packages"}.isdisjoint(location.parts):
        return True
    return package.isidentifier() and any(location.parent.glob(f"{package}-*.dist-info"))


def follow(root: Any, qualified_name: str) -> Any:
    """The object at a dotted name under `root`. None if there is none."""
    for step in qualified_name.split("."):
        root = getattr(root, step, None)
    return root


def importable_name(symbol: Any) -> str | None:
    """The name under which the symbol's module gives back this very object, if there is one."""
    module = getattr(symbol, "__module__", None)
    # A function from C, such as `torch.tanh`, may have a qualified name that leads nowhere.
    for name in (getattr(symbol, "__qualname__", None), getattr(symbol, "__name__", None)):
        is_named = isinstance(name, str) and isinstance(module, str) and module in sys.modules
        if is_named and follow(sys.modules[str(module)], str(name)) is symbol:
            return name
    return None


def is_redefined(symbol: Any) -> bool:
    """Whether the name of a class or a function now belongs to another, as after an edited cell."""
    name = getattr(symbol, "__qualname__", "")
    current = follow(sys.modules.get(getattr(symbol, "__module__", None) or ""), name)
    if current is symbol or type(current) is not type(symbol):
        return False
    is_alike = (current.__module__, current.__qualname__) == (symbol.__module__, name)
    # A decorator gives its result the name of what it wraps.
    return is_alike and symbol not in functions_in(current)


def may_define(module: str, name: str) -> bool:
    """Whether a module seems to be here and to define a name, judged without importing it."""
    name = name.partition(".")[0]
    if (loaded := sys.modules.get(module)) is not None:
        found = vars(loaded).get(name)
        return hasattr(found, "__module__") and module_of(found) == module
    package, *inner = module.split(".")
    try:
        spec = importlib.util.find_spec(package) if package.isidentifier() else None
    except ValueError:
        return False
    for part in inner:
        folders = spec.submodule_search_locations if spec else None
        spec = importlib.machinery.PathFinder.find_spec(part, list(folders)) if folders else None
    if spec is None or not (spec.origin or "").endswith(".py"):
        return spec is not None
    text = Path(spec.origin or "").read_bytes()
    return (
        re.search(rb"(class|def)\s+%b\b|\b%b\s*=" % ((re.escape(name).encode(),) * 2), text)
        is not None
    )
