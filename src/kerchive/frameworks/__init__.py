"""All private Keras and back-end access, behind `Framework`."""

import importlib
import importlib.util
import sys
import threading
from typing import Any

from kerchive.errors import RebuildError, UsageError
from kerchive.frameworks import backends, releases
from kerchive.frameworks.framework import Framework
from kerchive.frameworks.kinds import Role, original_of

__all__ = ["Framework", "as_numpy", "imported", "named", "of", "unwrapped"]

# The modules that derive classes from Keras 3's when they are imported, or hold those that do.
_TIED_TO_KERAS = ("kerchive.legacy.stand_ins", "kerchive.frameworks.keras3.symbols")
_lock = threading.RLock()
_by_package: dict[str, Framework] = {}


def _forget(package: str) -> None:
    """Drop all that is tied to a Keras which `keras.config.set_backend` has replaced."""
    del _by_package[package]
    for name in [name for name in sys.modules if name.startswith(_TIED_TO_KERAS)]:
        parent, _, child = name.rpartition(".")
        vars(sys.modules.get(parent, sys.modules[name])).pop(child, None)
        del sys.modules[name]


def _framework(package: str) -> Framework:
    """The adapters for an installed package, made once because making them hooks Keras."""
    with _lock:
        known = _by_package.get(package)
        if known is not None and known.objects.keras is not importlib.import_module(package):
            _forget(package)
        if package not in _by_package:
            keras = importlib.import_module(package)
            releases.require_supported(package, version := keras.__version__)
            module = importlib.import_module(f"{__name__}.keras{releases.generation(version)}")
            try:
                _by_package[package] = module.create(keras)
            except (AttributeError, ModuleNotFoundError) as error:
                raise releases.unsupported(package, version, f"{error}.") from error
        return _by_package[package]


def of(obj: Any) -> Framework:
    """The Keras that a live object belongs to."""
    for cls in original_of(type(obj)).__mro__:
        package = cls.__module__.partition(".")[0]
        if package in ("keras", "tf_keras") and sys.modules.get(package):
            if getattr(sys.modules.get(cls.__module__), cls.__name__, cls) is not cls:
                raise UsageError(
                    f"This {type(obj).__name__} was made before keras.config.set_backend, which "
                    "leaves it unusable. Save before that call, and load after it."
                )
            return _framework(package)
    raise UsageError(
        f"Expected a Keras model or optimizer, but got a {type(obj).__name__}. "
        "The object comes first and the path second; anything else goes in state=."
    )


def unwrapped(obj: Any) -> Any:
    """The model inside PyTorch's DistributedDataParallel, or else `obj`."""
    parallel = sys.modules.get("torch.nn.parallel")
    return obj.module if parallel and isinstance(obj, parallel.DistributedDataParallel) else obj


def as_numpy(value: Any) -> Any:
    """The value of any back end's dense tensor or variable; anything else as it is."""
    if type(value).__module__.startswith("keras.") and hasattr(value, "numpy"):
        return value.numpy()
    for name in filter(sys.modules.get, backends.NAMES):
        backend = backends.named(name)
        if backend.role(value) in (Role.TENSOR, Role.VARIABLE) and not backend.parts(value):
            return backend.to_numpy(value)
    return value


def imported() -> list[Any]:
    """The Keras packages that this process has imported."""
    return [sys.modules[package] for package in ("keras", "tf_keras") if sys.modules.get(package)]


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
        else 'Install the tf-keras extra, or pass into="keras3" to load.'
    )
    raise RebuildError(f"The model needs Keras {name[-1]}.{failure} {advice}")
