"""Run a model on made-up inputs, to compare it with a copy."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.frameworks import as_numpy
from kerchive.frameworks.framework import Framework

_BATCH = 2
# Tried in turn for the sizes that a model leaves open.
_OPEN_SIZES = (8, 64, 224)


def _made_up(shape: Any, dtype: Any, open_size: int, rng: np.random.Generator) -> NDArray[Any]:
    sizes = [size or (open_size if axis else _BATCH) for axis, size in enumerate(shape)]
    name = str(getattr(dtype, "name", dtype))
    if name == "string":
        return rng.choice(np.array(["the", "a b", "1"], object), sizes)
    # Between 0 and 2, so that they also pass for indices.
    return rng.uniform(0.1, 1.9, sizes).astype("float32" if "float" in name else name)


def _over_shapes(make: Callable[[Any], Any], shapes: Any) -> Any:
    if isinstance(shapes, dict):
        return {key: _over_shapes(make, shape) for key, shape in shapes.items()}
    if all(isinstance(size, int | None) for size in shapes):
        return make(shapes)
    return [_over_shapes(make, shape) for shape in shapes]


def _tree(fw: Framework) -> Any:
    return fw.objects.keras.tree if fw.name == "keras3" else fw.objects.private("backend").tf.nest


def _candidates(fw: Framework, model: Any) -> Iterator[Callable[[], Any]]:
    """Functions that each make up inputs which the model may take."""

    def inputs(open_size: int, dtype: str) -> Any:
        rng = np.random.default_rng(0)
        if getattr(model, "inputs", None):
            given = getattr(model, "_functional", None) or model
            ends = given._inputs_struct if fw.name == "keras3" else given._nested_inputs
            return _tree(fw).map_structure(
                lambda x: _made_up(x.shape, x.dtype, open_size, rng), ends
            )
        (shapes,) = model.get_build_config().values()
        if isinstance(shapes, dict) and len(shapes) == 1 and next(iter(shapes)).endswith("_shape"):
            (shapes,) = shapes.values()
        return _over_shapes(lambda shape: _made_up(shape, dtype, open_size, rng), shapes)

    for open_size, dtype in itertools.product(_OPEN_SIZES, ("float32", "int32")):
        yield functools.partial(inputs, open_size, dtype)


def _as_arrays(fw: Framework, results: Any) -> list[NDArray[Any]]:
    return [np.asarray(as_numpy(result)) for result in _tree(fw).flatten(results)]


def outputs(fw: Framework, model: Any, inputs: Any) -> list[NDArray[Any]]:
    """The model's outputs for `inputs`, as a flat list of arrays."""

    def tensor(array: NDArray[Any]) -> Any:
        return array if array.dtype == object else fw.objects.backend.to_tensor(array.copy())

    return _as_arrays(fw, model(_tree(fw).map_structure(tensor, inputs), training=False))


def first_run(fw: Framework, model: Any) -> tuple[Any, list[NDArray[Any]]] | None:
    """Inputs that the model takes, and its outputs. None if it does not tell what it takes."""
    for make in _candidates(fw, model):
        try:
            return (inputs := make()), outputs(fw, model, inputs)
        except Exception:
            continue
    return None


def served(fw: Framework, folder: str, inputs: Any) -> list[NDArray[Any]]:
    """The outputs of the SavedModel in `folder` for `inputs`, as a flat list of arrays."""
    import tensorflow as tf

    loaded = tf.saved_model.load(folder)
    results = getattr(loaded, "serve", loaded)(tf.nest.map_structure(tf.constant, inputs))
    return [result.numpy() for result in _tree(fw).flatten(results)]
