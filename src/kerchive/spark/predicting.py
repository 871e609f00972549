"""Predict on Arrow batches, in a Spark worker."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
import pyarrow as pa
from numpy.typing import NDArray
from pyspark.sql import functions, types
from pyspark.sql.pandas.types import to_arrow_schema

from kerchive.spark import arrays, schema
from kerchive.spark.column_mapping import ColumnMapping

_BATCH_NUMBERS = 1 << 20
_MOST_ROWS = 8192
_MOST_MODELS = 2

# Spark keeps a worker for many tasks.
_models: dict[str, Any] = {}


@dataclass(frozen=True)
class Predictor:
    """The function that Spark runs on each batch. A worker loads its model once."""

    key: str
    # A broadcast SerializedModel.
    shipped: Any
    environment: dict[str, str]
    mapping: ColumnMapping
    labels: list[str]
    is_scalar: list[bool]
    batch_size: int | None

    def _model(self) -> Any:
        if self.key not in _models:
            while len(_models) >= _MOST_MODELS:
                del _models[next(iter(_models))]
            os.environ.update(self.environment)
            _models[self.key] = self.shipped.value.open(compile=False)
        return _models[self.key]

    def _outputs(self, rows: Any) -> list[NDArray[Any]]:
        model, names = self._model(), self.mapping.features
        columns = {n: arrays.decode(part, n) for n, part in zip(names, rows.flatten(), strict=True)}
        width = sum(map(arrays.row_size, columns.values())) or 1
        size = self.batch_size or min(_MOST_ROWS, 2 ** (_BATCH_NUMBERS // width).bit_length())
        found = []
        for start in range(0, len(rows), size):
            count = min(size, len(rows) - start)
            # JAX and TensorFlow compile again for each new size, so only a few sizes occur.
            padded = np.minimum(np.arange(min(size, 2 ** (count - 1).bit_length())), count - 1)
            batch = {n: arrays.rows(part, start, start + count) for n, part in columns.items()}
            if len(padded) > count:
                batch = {name: part[padded] for name, part in batch.items()}
            outputs = self.mapping.flat(model.predict_on_batch(self.mapping.x(batch)), self.labels)
            found.append([part[:count].reshape(count, -1) for part in outputs])
        return [np.concatenate(parts, dtype=np.float64) for parts in zip(*found, strict=True)]

    def predict(self, rows: Any) -> Any:
        """From a struct of features to a struct of outputs."""
        outputs = self._outputs(rows) if len(rows) else [np.empty((0, 1))] * len(self.is_scalar)
        parts = []
        for output, is_scalar in zip(outputs, self.is_scalar, strict=True):
            starts = np.arange(len(output) + 1, dtype=np.int32) * output.shape[1]
            flat = pa.array(output.reshape(-1))
            parts.append(flat if is_scalar else pa.ListArray.from_arrays(starts, flat))
        return pa.StructArray.from_arrays(parts, [f"_{n}" for n in range(len(parts))])

    def column(self, features: list[Any], kinds: Any) -> Any:
        """The struct of outputs for some columns, whose types are in the StructType `kinds`."""
        result, number = types.StructType(), types.DoubleType()
        for n, is_scalar in enumerate(self.is_scalar):
            result.add(f"_{n}", number if is_scalar else types.ArrayType(number))

        def on_arrow(batches: Iterator[pa.Array]) -> Iterator[pa.Array]:
            return map(self.predict, batches)

        if hasattr(functions, "arrow_udf"):
            return functions.arrow_udf(on_arrow, result)(functions.struct(*features))
        fields = list(to_arrow_schema(kinds))

        def on_pandas(batches: Iterator[pandas.DataFrame]) -> Iterator[pandas.DataFrame]:
            for batch in batches:
                parts = [pa.array(batch[f.name], f.type, from_pandas=False) for f in fields]
                outputs = self.predict(pa.StructArray.from_arrays(parts, fields=fields))
                yield pa.RecordBatch.from_struct_array(outputs).to_pandas()

        # Before 4.1, Spark's functions get pandas, in which a null would pass for a NaN.
        checked = [
            schema.without_nulls(column, field.dataType, name).alias(field.name)
            for column, field, name in zip(features, kinds, self.mapping.features, strict=True)
        ]
        found = functions.pandas_udf(on_pandas, result)(functions.struct(*checked))
        # On the way back, it is a NaN that becomes a null.
        outputs = (
            (
                _nan_for_null(found[name])
                if is_scalar
                else functions.transform(found[name], _nan_for_null)
            ).alias(name)
            for name, is_scalar in zip(result.names, self.is_scalar, strict=True)
        )
        return functions.struct(*outputs)


def _nan_for_null(column: Any) -> Any:
    return functions.coalesce(column, functions.lit(float("nan")))
