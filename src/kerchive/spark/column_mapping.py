"""Which column feeds which of a model's inputs and outputs, and in what shape."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kerchive.display import printable
from kerchive.errors import UsageError

Columns = Mapping[str, NDArray[Any]]


@dataclass(frozen=True)
class IOSpec:
    """An input or an output, without its batch axis."""

    shape: tuple[int | None, ...]
    dtype: str

    @property
    def size(self) -> int | None:
        return None if None in self.shape else math.prod(n or 0 for n in self.shape)

    def fit(self, rows: NDArray[Any]) -> NDArray[Any] | None:
        """The rows in this shape, if they can take it."""
        if rows.ndim == 1 + len(self.shape) and None in self.shape:
            fits = all(n in (None, m) for n, m in zip(self.shape, rows.shape[1:], strict=True))
            return rows if fits else None
        with contextlib.suppress(ValueError):
            return rows.reshape(len(rows), *(-1 if n is None else n for n in self.shape))
        return None


def _specs(model: Any, side: str) -> tuple[list[IOSpec] | None, list[str] | None]:
    """The model's inputs or outputs if it knows them, and their keys if they are a dict."""
    found = None
    # A Sequential has only the list.
    with contextlib.suppress(AttributeError, ValueError, RuntimeError):
        found = getattr(model, side)
    try:
        tensors = list(found.values()) if isinstance(found, Mapping) else getattr(model, f"{side}s")
        specs = [IOSpec(tuple(t.shape)[1:], getattr(t.dtype, "name", t.dtype)) for t in tensors]
    except (AttributeError, ValueError, TypeError, RuntimeError):
        return None, None
    return specs or None, list(found) if isinstance(found, Mapping) else None


def _built_for(model: Any) -> list[IOSpec] | None:
    shape = (model.get_build_config() or {}).get("input_shape") if model.built else None
    is_one = isinstance(shape, tuple | list) and all(isinstance(n, int | None) for n in shape)
    return [IOSpec(tuple(shape)[1:], "")] if is_one and shape else None


def _plain(rows: NDArray[Any], dtype: str = "") -> NDArray[Any]:
    if rows.dtype == object:
        return rows
    if "float" in dtype or (not dtype and rows.dtype.kind in "fb"):
        return rows.astype("float64" if dtype == "float64" else "float32", copy=False)
    return rows.astype(dtype or rows.dtype, copy=False)


def _in_order(columns: list[str], keys: list[str] | None) -> list[str]:
    return list(keys) if keys is not None and set(keys) == set(columns) else columns


def _nested(parts: list[Any], keys: list[str] | None) -> Any:
    if keys is not None:
        return dict(zip(keys, parts, strict=True))
    return parts[0] if len(parts) == 1 else tuple(parts)


class ColumnMapping:
    """Maps columns to inputs and outputs: by order, or by name where those are a dict."""

    def __init__(self, model: Any, features: list[str], labels: list[str]) -> None:
        self.inputs, self._input_keys = _specs(model, "input")
        self.outputs, self._output_keys = _specs(model, "output")
        if self.inputs is None and len(features) == 1:
            self.inputs = _built_for(model)
        self.features = _in_order(features, self._input_keys)
        self.labels = _in_order(labels, self._output_keys)
        if not features:
            raise UsageError("Name the columns that the model takes, with feature_cols=.")
        if self.inputs is not None and len(self.inputs) not in (1, len(features)):
            raise _miscounted("feature_cols", features, len(self.inputs), "inputs")
        if labels and self.outputs is not None and len(self.outputs) != len(labels):
            raise _miscounted("label_cols", labels, len(self.outputs), "outputs")

    def takes_text(self, column: str) -> bool:
        if self.inputs is None or len(self.inputs) != len(self.features):
            return False
        return self.inputs[self.features.index(column)].dtype == "string"

    def x(self, columns: Columns) -> Any:
        """A batch's inputs."""
        parts = [(name, columns[name]) for name in self.features]
        if self.inputs is None:
            plain = [_plain(rows[:, None] if rows.ndim == 1 else rows) for _, rows in parts]
            return _nested(plain, None)
        if len(parts) > len(self.inputs):
            # Several columns for one input lie side by side.
            flat = [rows.reshape(len(rows), -1) for _, rows in parts]
            parts = [(" + ".join(self.features), np.concatenate(flat, 1))]
        shaped = []
        for (name, rows), spec in zip(parts, self.inputs, strict=True):
            if (fitted := spec.fit(rows)) is None:
                raise UsageError(
                    f"The column {printable(name)!r} has rows of shape {rows.shape[1:]}, which do "
                    f"not fit the model's input of shape {spec.shape}."
                )
            shaped.append(_plain(fitted, spec.dtype))
        return _nested(shaped, self._input_keys)

    def y(self, columns: Columns) -> Any:
        """A batch's labels. Those not in their output's shape, as class numbers are, stay so."""
        parts = []
        for number, name in enumerate(self.labels):
            rows = columns[name]
            fitted = None if self.outputs is None else self.outputs[number].fit(rows)
            rows = rows if fitted is None else fitted
            parts.append(_plain(rows[:, None] if rows.ndim == 1 else rows))
        return _nested(parts, self._output_keys)

    def flat(self, predictions: Any, labels: list[str]) -> list[NDArray[Any]]:
        """A model's outputs, in the order of `labels` if they have those names."""
        if isinstance(predictions, Mapping):
            keys = labels if set(labels) == set(predictions) else self._output_keys or predictions
            return [np.asarray(predictions[key]) for key in keys]
        is_several = isinstance(predictions, list | tuple)
        return [np.asarray(part) for part in (predictions if is_several else [predictions])]

    def output_specs(self, labels: list[str]) -> list[IOSpec] | None:
        if self.outputs is None or set(self._output_keys or ()) != set(labels) or not labels:
            return self.outputs
        return [self.outputs[(self._output_keys or []).index(label)] for label in labels]


def _miscounted(parameter: str, columns: list[str], count: int, kind: str) -> UsageError:
    return UsageError(
        f"{parameter} names {len(columns)} columns, but the model has {count} {kind}. "
        "Give one column for each."
    )
