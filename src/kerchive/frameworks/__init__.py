"""All private Keras and back-end access, behind `Framework`."""

import importlib
import importlib.util
import sys
import threading
from typing import Any

from kerchive.errors import RebuildError, UsageError
from kerchive.frameworks.framework import Framework

__all__ = ["Framework", "named", "of"]

_lock = threading.RLock()
_by_package: dict[str, Framework] = {}


def _framework(package: str) -> Framework:
    with _lock:
        if package not in _by_package:
            keras = importlib.import_module(package)
            generation = "keras2" if keras.__version__.startswith("2.") else "keras3"
            module = importlib.import_module(f"{__name__}.{generation}")
            _by_package[package] = module.create(keras)
        return _by_package[package]


def of(obj: Any) -> Framework:
    """The Keras that a live object belongs to."""
    for cls in type(obj).__mro__:
        package = cls.__module__.partition(".")[0]
        if package in ("keras", "tf_keras") and package in sys.modules:
            return _framework(package)
    raise UsageError(
        f"Expected a Keras model or optimizer, but got a {type(obj).__name__}. "
        "The object comes first and the path second; anything else goes in state=."
    )


def named(name: str) -> Framework:
    """The installed Keras of the generation that wrote a file."""
    failure = ""
    for package in ("keras",) if name == "keras3" else ("tf_keras", "keras"):
        if importlib.util.find_spec(package) is None:
            continue
        try:
            framework = _framework(package)
        except ImportError as error:
            failure = f" Importing {package} failed: {error}."
            continue
        if framework.name == name:
            return framework
    advice = (
        "Install kerchive's jax, tensorflow or torch extra, and set KERAS_BACKEND to match."
        if name == "keras3"
        else "Install kerchive's tf-keras extra."
    )
    raise RebuildError(f"The model needs Keras {name[-1]}.{failure} {advice}")
