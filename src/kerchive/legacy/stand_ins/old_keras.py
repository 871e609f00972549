"""What an old Lambda knows as `keras`: Keras 3, with the parts whose meaning has changed."""

import types
from typing import Any

import keras

from kerchive.legacy.stand_ins import backend, layers

__all__ = ["activations", "backend"]

activations = types.ModuleType(f"{__name__}.activations")
vars(activations).update({n: f for n, f in vars(keras.activations).items() if n[0] != "_"})
vars(activations).update(hard_sigmoid=layers.hard_sigmoid, relu=backend.FUNCTIONS["relu"])


def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return getattr(keras, name)
