"""Moving values between NumPy and JAX, TensorFlow or PyTorch."""

import functools
import importlib
from typing import cast

from kerchive.errors import RebuildError, UsageError
from kerchive.frameworks.backends.base import Backend

NAMES = ("jax", "tensorflow", "torch")
_SERVING = ("numpy", "openvino")


@functools.cache
def named(name: str) -> Backend:
    """The back end of this name, whose library is imported now if it has not been."""
    if name in _SERVING:
        return cast(Backend, importlib.import_module(f"{__name__}.serving_backend").BACKEND)
    if name not in NAMES:
        raise UsageError(
            f"Keras is using the {name} back end. Set KERAS_BACKEND to one of {', '.join(NAMES)}."
        )
    try:
        backend: Backend = importlib.import_module(f"{__name__}.{name}_backend").BACKEND
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise RebuildError(f"The file holds objects of {name}. Install it.") from error
    return backend
