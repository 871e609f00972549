"""Run a model on made-up inputs, to compare it with a copy."""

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


def declared_inputs(fw: Framework, model: Any) -> Any:
    """The structure of a graph's symbolic inputs. None for a model that has no graph."""
    if not getattr(model, "inputs", None):
        return None
    given = getattr(model, "_functional", None) or model
    return given._inputs_struct if fw.name == "keras3" else getattr(given, "_nested_inputs", None)


def _inputs(fw: Framework, model: Any, open_size: int, dtype: str) -> Any:
    """Made-up inputs, which the model may take."""
    rng = np.random.default_rng(0)
    ends = declared_inputs(fw, model)
    if ends is None and fw.name == "keras2" and (specs := model.save_spec()):
        ends = specs[0][0]
    if ends is not None:
        return _tree(fw).map_structure(lambda x: _made_up(x.shape, x.dtype, open_size, rng), ends)
    (shapes,) = model.get_build_config().values()
    if isinstance(shapes, dict) and len(shapes) == 1 and next(iter(shapes)).endswith("_shape"):
        (shapes,) = shapes.values()
    return _over_shapes(lambda shape: _made_up(shape, dtype, open_size, rng), shapes)


def _as_arrays(fw: Framework, results: Any) -> list[NDArray[Any]]:
    return [np.asarray(as_numpy(result)) for result in _tree(fw).flatten(results)]


def by_name(fw: Framework, model: Any, inputs: Any) -> dict[str, Any]:
    """A structure of inputs as a flat dict, under the names that the model has for them."""
    flat = _tree(fw).flatten(inputs)
    if isinstance(inputs, dict) and len(inputs) == len(flat):
        return {name: inputs[name] for name in sorted(inputs)}
    names = [end.name for end in getattr(model, "inputs", None) or ()]
    if len(set(names)) != len(flat):
        names = [f"input_{position}" for position in range(len(flat))]
    return dict(zip(names, flat, strict=True))


def outputs(fw: Framework, model: Any, inputs: Any) -> list[NDArray[Any]]:
    """The model's outputs for `inputs`, as a flat list of arrays."""

    def tensor(array: NDArray[Any]) -> Any:
        return array if array.dtype == object else fw.objects.backend.to_tensor(array.copy())

    return _as_arrays(fw, model(_tree(fw).map_structure(tensor, inputs), training=False))


def _runs(fw: Framework, model: Any) -> Iterator[tuple[Any, list[NDArray[Any]]]]:
    """For each open size that the model takes: made-up inputs, and its outputs."""
    for open_size in _OPEN_SIZES:
        for dtype in ("float32", "int32"):
            try:
                run = (inputs := _inputs(fw, model, open_size, dtype)), outputs(fw, model, inputs)
            except Exception:
                continue
            yield run
            break


def first_run(fw: Framework, model: Any) -> tuple[Any, list[NDArray[Any]]] | None:
    """Inputs that the model takes, and its outputs. None if it does not tell what it takes."""
    return next(_runs(fw, model), None)


def two_batches(fw: Framework, model: Any) -> list[Any]:
    """Two inputs that differ in the sizes which the model leaves open. Empty if none is known."""
    found = [inputs for inputs, _ in itertools.islice(_runs(fw, model), 2)]
    return (found * 2)[:2]


def served(fw: Framework, folder: str, inputs: Any) -> list[NDArray[Any]]:
    """The outputs of the SavedModel in `folder` for `inputs`, as a flat list of arrays."""
    import tensorflow as tf

    loaded = tf.saved_model.load(folder)
    results = getattr(loaded, "serve", loaded)(tf.nest.map_structure(tf.constant, inputs))
    return [result.numpy() for result in _tree(fw).flatten(results)]
