"""Shapes and what is computed from them, kept as numbers for as long as they can be.

A size that is not known yet is a scalar of the back end's, held in an array of objects.
"""

import functools
import operator
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops
from numpy.typing import NDArray


def boxed(value: Any) -> NDArray[Any]:
    """Sizes as an array: of numbers, or of objects if any size is not known yet."""
    if isinstance(value, np.ndarray):
        return value
    if isinstance(value, list | tuple):
        return np.stack([boxed(item) for item in value]) if value else np.zeros(0, np.int64)
    if isinstance(value, int | float | np.generic):
        return np.asarray(value)
    box = np.empty(1, object)
    box[0] = value
    return box.reshape(())


def is_symbolic(value: Any) -> bool:
    """Whether a value is a size that JAX keeps as a variable while it works shapes out."""
    if keras.backend.backend() != "jax":
        return False
    from jax import export

    return bool(export.is_symbolic_dim(value))


def is_plain(value: Any) -> bool:
    """Whether a value is made of constants and boxed sizes, with no bare tensor."""
    if isinstance(value, list | tuple):
        return all(map(is_plain, value))
    is_constant = isinstance(value, np.ndarray | int | float | str | slice | type(...) | None)
    return is_constant or is_symbolic(value)


def is_known(value: Any) -> bool:
    """Whether a value has no boxed size that is still unknown."""
    if isinstance(value, list | tuple):
        return all(map(is_known, value))
    return not (is_symbolic(value) or (isinstance(value, np.ndarray) and value.dtype == object))


def unboxed(value: Any) -> Any:
    """A value with its arrays as numbers and lists, as functions take shapes and axes."""
    if isinstance(value, list | tuple):
        return type(value)(map(unboxed, value))
    if isinstance(value, slice):
        return slice(*unboxed([value.start, value.stop, value.step]))
    return value.tolist() if isinstance(value, np.ndarray) else value


def as_tensor(value: Any, dtype: Any = None) -> Any:
    """A value as a tensor. Plain numbers take `dtype`, as TensorFlow's constants do."""
    if not (is_plain(value) or isinstance(value, list | tuple)):
        return value
    if is_plain(value) and is_known(value):
        array = boxed(value)
        own = {"f": "float32", "b": "bool"}.get(array.dtype.kind, "int32")
        return ops.convert_to_tensor(array, dtype or own)
    if is_symbolic(value) or (isinstance(value, np.ndarray) and not value.ndim):
        return ops.cast(ops.convert_to_tensor(unboxed(value)), dtype or "int32")
    parts = value if isinstance(value, list | tuple) else map(boxed, value)
    return ops.stack([as_tensor(part, dtype) for part in parts])


def _pairwise(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda x, y: function(boxed(x), boxed(y))


def _cast(x: Any, dtype: str) -> Any:
    return boxed(x).astype(dtype)


# These need no size to be known.
ON_ANY: dict[str, Callable[..., Any]] = {
    "add": _pairwise(np.add),
    "subtract": _pairwise(np.subtract),
    "multiply": _pairwise(np.multiply),
    "floordiv": _pairwise(np.floor_divide),
    "floor_div": _pairwise(np.floor_divide),
    "floormod": _pairwise(np.mod),
    "getitem": lambda x, slice_spec: boxed(x)[unboxed(index_of(slice_spec))],
    "gather": lambda x, indices, axis=None, **_: boxed(x).take(boxed(indices), axis or 0),
    "stack": lambda values, axis=0: np.stack([boxed(value) for value in values], axis),
    "concat": lambda values, axis: np.concatenate([boxed(value) for value in values], axis),
    "unstack": lambda x, num=None, axis=0: [boxed(item) for item in boxed(x)],
    "reduce_prod": lambda x, axis=None, keepdims=False: boxed(
        functools.reduce(operator.mul, boxed(x).flat, 1)
    ).reshape((1,) * bool(keepdims)),
    **dict.fromkeys(("identity", "convert_to_tensor"), lambda x, **_: x),
    "reshape": lambda x, shape: boxed(x).reshape(unboxed(shape)),
    "expand_dims": lambda x, axis: np.expand_dims(boxed(x), axis),
}
ON_KNOWN: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("truediv", "divide"), _pairwise(np.divide)),
    "maximum": _pairwise(np.maximum),
    "minimum": _pairwise(np.minimum),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.round,
    "negative": np.negative,
    "cast": _cast,
}


def index_of(spec: Any) -> Any:
    return tuple(spec) if isinstance(spec, list) else spec
