"""The stand-in for Keras 2's op layers."""

import functools
import json
import operator
from typing import Any

import keras
import numpy as np
from keras import ops

from kerchive.introspection.formulas import budget
from kerchive.legacy.stand_ins import backend, functions, sizes

FUNCTIONS = functions.FUNCTIONS | {f"keras.backend.{n}": f for n, f in backend.FUNCTIONS.items()}
_OF_SHAPES = {
    "shape": lambda shape: sizes.boxed(list(shape)),
    "size": lambda shape: sizes.boxed(functools.reduce(operator.mul, shape, 1)),
    "rank": lambda shape: sizes.boxed(len(shape)),
}
# More numbers than this are data, which NumPy could broadcast to any size.
_MOST_SIZES = 100
NAMES = frozenset({*FUNCTIONS, *_OF_SHAPES})


def _evaluate(term: Any, inputs: list[Any]) -> Any:
    """The value of a term of an expression, given the layer's inputs."""
    if isinstance(term, list):
        return [_evaluate(item, inputs) for item in term]
    if not isinstance(term, dict):
        return term
    if "input" in term:
        return inputs[term["input"]]
    if "slice" in term:
        return slice(*_evaluate(term["slice"], inputs))
    if "ellipsis" in term:
        return ...
    name, args = term["call"], _evaluate(term["args"], inputs)
    kwargs = {key: _evaluate(value, inputs) for key, value in term["kwargs"].items()}
    found = apply(name, args, kwargs)
    return found[term["part"]] if "part" in term else found


def apply(name: str, args: list[Any], kwargs: dict[str, Any]) -> Any:
    """Call one of the functions. What it works out from sizes alone stays an array of numbers."""
    if name in _OF_SHAPES:
        (x,) = args
        return _OF_SHAPES[name](x.shape if isinstance(x, np.ndarray) else ops.shape(x))
    given = [*args, *kwargs.values()]
    on_sizes = sizes.ON_ANY | (sizes.ON_KNOWN if sizes.is_known(given) else {})
    are_sizes = sizes.is_plain(given) and budget.weight(given) <= _MOST_SIZES
    if name in on_sizes and are_sizes:
        found = on_sizes[name](*args, **kwargs)
        return found if isinstance(found, list) else sizes.boxed(found)
    if name == "cast" and "int" in kwargs["dtype"] and are_sizes:
        return args[0]
    return FUNCTIONS[name](*args, **kwargs)


class TensorOperation(keras.layers.Layer):  # type: ignore[misc]
    """Evaluates JSON that names functions of a fixed set, and so can run nothing else."""

    def __init__(self, expression: str, **kwargs: Any) -> None:
        super().__init__(**kwargs | {"autocast": False, "name": kwargs.get("name") or None})
        self.expression = expression

    def compute_mask(self, inputs: Any, mask: Any = None) -> None:
        return None

    def call(self, inputs: Any) -> Any:
        tensors = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
        term = json.loads(self.expression)
        found = _evaluate(term, tensors)

        def result(value: Any) -> Any:
            value = sizes.as_tensor(value)
            # A back end may return its input where TensorFlow made a new tensor, without a mask.
            is_new = term["call"] not in ("cast", "convert_to_tensor")
            return ops.copy(value) if is_new and any(value is x for x in tensors) else value

        return list(map(result, found)) if isinstance(found, list) else result(found)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "expression": self.expression}
