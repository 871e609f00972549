"""A Keras model in MLflow's terms: what it takes, what it gives, and its signature."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from mlflow.models import ModelSignature, infer_signature
from mlflow.types import Schema, TensorSpec

from kerchive import frameworks
from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.frameworks import sample_run
from kerchive.state import digests


class Predictor:
    """The pyfunc of a model. MLflow has one array or a dict of them, where Keras also has lists."""

    def __init__(self, model: Any) -> None:
        self._model, self._fw = model, frameworks.of(model)

    def get_raw_model(self) -> Any:
        return self._model

    def named(self, inputs: Any) -> Any:
        """The model's inputs as MLflow has them."""
        if isinstance(inputs, Sequence) and not isinstance(inputs[0], np.ndarray):
            return np.asarray(inputs)
        arrays = sample_run.by_name(self._fw, self._model, inputs)
        return arrays if len(arrays) > 1 or isinstance(inputs, dict) else arrays.popitem()[1]

    def predict(self, data: Any, params: Mapping[str, Any] | None = None) -> Any:
        results = self._model.predict(self._for_model(data), verbose=0)
        if isinstance(results, list | tuple):
            names = getattr(self._model, "output_names", None) or ()
            if len(set(names)) != len(results):
                names = [f"output_{position}" for position in range(len(results))]
            results = dict(zip(names, results, strict=True))
        if isinstance(results, dict):
            return {name: _with_numpys_type(result) for name, result in results.items()}
        return _with_numpys_type(results)

    def _for_model(self, data: Any) -> Any:
        declared = sample_run.declared_inputs(self._fw, self._model)
        if digests.is_table(data):
            is_by_column = (
                isinstance(declared, dict) or len(getattr(self._model, "inputs", None) or ()) > 1
            )
            data = {name: data[name] for name in data} if is_by_column else data.to_numpy()
        if not isinstance(data, Mapping):
            return _as_array(data)
        arrays = {name: _as_array(value) for name, value in data.items()}
        if isinstance(declared, dict):
            return arrays
        slots = [None] * len(arrays) if declared is None else declared
        names = list(sample_run.by_name(self._fw, self._model, slots))
        if set(names) == arrays.keys():
            return [arrays[name] for name in names] if len(names) > 1 else arrays[names[0]]
        if declared is None:
            return arrays
        raise UsageError(f"The model takes the inputs {names}, but got {printable([*arrays])}.")


def _with_numpys_type(array: Any) -> Any:
    """An array of a type such as bfloat16 as float32, which holds it. MLflow knows no such type."""
    is_foreign = isinstance(array, np.ndarray) and array.dtype.type.__module__ == "ml_dtypes"
    return array.astype(np.float32) if is_foreign else array


def _as_array(value: Any) -> Any:
    array = np.asarray(value)
    # Keras takes text as objects alone.
    return array.astype(object) if array.dtype.kind == "U" else array


def _schema(first: Any, second: Any) -> Any:
    """Tensor specs for the arrays of two calls. A size in which they differ is left open."""

    def spec(one: Any, other: Any, name: str | None) -> Any:
        sizes = [
            size if size == twin else -1 for size, twin in zip(one.shape, other.shape, strict=True)
        ]
        dtype = np.dtype(str) if one.dtype.kind in "OU" else _with_numpys_type(one).dtype
        return TensorSpec(dtype, (-1, *sizes[1:]), name)

    if isinstance(first, dict):
        return Schema([spec(first[name], second[name], name) for name in first])
    return Schema([spec(first, second, None)])


def signature_of(model: Any, example: Any) -> Any:
    """The model's signature. None if there is no example, and it does not tell what it takes."""
    fw, predictor = frameworks.of(model), Predictor(model)
    if digests.is_table(example):
        return infer_signature(example, predictor.predict(example))
    if example is not None:
        batches = [
            {n: np.asarray(a) for n, a in example.items()}
            if isinstance(example, Mapping)
            else np.asarray(example)
        ] * 2
    elif found := sample_run.two_batches(fw, model):
        batches = [predictor.named(batch) for batch in found]
    else:
        return None
    return ModelSignature(_schema(*batches), _schema(*map(predictor.predict, batches)))
