"""Keras's NumPy and OpenVINO back ends, which predict and do not train."""

from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks.backends.base import Backend
from kerchive.frameworks.kinds import Role


class _ServingBackend(Backend):
    """A back end whose values are all in host memory, and that Keras's own functions convert."""

    def __init__(self) -> None:
        self.name = keras.backend.backend()
        self.makers = {}

    def role(self, value: Any) -> Role | None:
        is_tensor = isinstance(value, np.ndarray | np.generic) or keras.ops.is_tensor(value)
        return Role.TENSOR if is_tensor else None

    def is_symbolic(self, tensor: Any) -> bool:
        return False

    def dtype_of(self, tensor: Any) -> str:
        return str(keras.backend.standardize_dtype(tensor.dtype))

    def to_numpy(self, tensor: Any) -> NDArray[Any]:
        return np.asarray(keras.ops.convert_to_numpy(tensor))

    def to_tensor(self, array: NDArray[Any]) -> Any:
        return keras.ops.convert_to_tensor(array, array.dtype.name)


BACKEND = _ServingBackend()
