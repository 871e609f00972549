"""`KerasModel`."""

from typing import Any, ClassVar

import pyarrow as pa
from pyspark.ml import Model
from pyspark.ml.functions import array_to_vector
from pyspark.ml.util import MLReadable, MLWritable
from pyspark.sql.pandas.types import to_arrow_schema

from kerchive.display import printable
from kerchive.errors import UsageError
from kerchive.loading.load import load
from kerchive.reports import Saved
from kerchive.runs.keep import require_count
from kerchive.spark import arrays, launching, persistence, schema
from kerchive.spark.column_mapping import ColumnMapping
from kerchive.spark.params import DeclaredParams
from kerchive.spark.predicting import Predictor
from kerchive.spark.serialized_model import SerializedModel
from kerchive.stores import resolve

_OUTPUTS = "kerchive outputs"


class KerasModel(Model, DeclaredParams, MLReadable, MLWritable):  # type: ignore[misc]
    """Adds a Keras model's predictions to a DataFrame. See `explainParams()`.

    It takes the consent arguments of `kerchive.load`. `getModel()` gives the Keras model, and
    `getHistory()` its metrics.

    Examples:
        >>> from pyspark.sql import SparkSession
        >>> rows = [([0.0, 1.0, 2.0, 3.0], [1.0, 0.0])] * 8
        >>> frame = SparkSession.builder.getOrCreate().createDataFrame(rows, ["x", "y"])
        >>> report = kerchive.save(model, "model.h5")
        >>> stage = kerchive.spark.KerasModel("model.h5", feature_cols=["x"], output_cols=["out"])
        >>> len(stage.transform(frame).first().out)
        2
    """

    declared: ClassVar[dict[str, tuple[Any, str]]] = {
        "model": (None, "a Keras model, or the path or URL of a saved one"),
        "feature_cols": (None, "a column for each input, or several for the only one"),
        "label_cols": (None, "each output's column is named <label>__output"),
        "output_cols": (None, "other names for the outputs' columns"),
        "array_cols": (None, "the labels whose output is an array, and not a vector"),
        "batch_size": (None, "rows in a batch; by default, about a million numbers"),
        "backend_env": (None, "environment variables for the workers that predict"),
        "history": (None, "each metric's value in each epoch"),
        "run_id": (None, "the run that trained the model"),
        "custom_objects": (None, "as for kerchive.load"),
        "trusted": (None, "as for kerchive.load"),
        "run_code": (False, "as for kerchive.load"),
        "storage_options": (None, "options for the store's driver, which are never saved"),
    }
    aliases: ClassVar[dict[str, str]] = {
        "feature_columns": "feature_cols",
        "label_columns": "label_cols",
    }

    def __init__(self, model: Any = None, **params: Any) -> None:
        DeclaredParams.__init__(self, model=model, **params)
        # The source that was last loaded, and its model.
        self._loaded: tuple[Any, Any] | None = None

    def getModel(self) -> Any:
        source = self.getOrDefault("model")
        if not (resolve.has_path(source) or isinstance(source, Saved)):
            return source
        if self._loaded is None or self._loaded[0] != source:
            consent = {"trusted": self.getTrusted() or (), "run_code": self.getRunCode()}
            options = {n: self.getOrDefault(n) for n in ("custom_objects", "storage_options")}
            self._loaded = source, load(source, **consent, **options, cluster=False)
        return self._loaded[1]

    def getOutputCols(self) -> list[str]:
        named = [f"{label}__output" for label in self.columns("label_cols")]
        return self.columns("output_cols") or named

    def write(self) -> Any:
        return persistence.StageWriter(
            self, {"model": self._required_model(), "custom_objects": None}
        )

    @classmethod
    def read(cls) -> Any:
        return persistence.StageReader(cls)

    def _required_model(self) -> Any:
        if self.getModel() is None:
            raise UsageError("Give the KerasModel a Keras model or a URL, with model=.")
        return self.getModel()

    def _sizes(self, features: Any, mapping: ColumnMapping, labels: list[str]) -> list[int | None]:
        """The numbers in each output. A subclassed model tells only by predicting."""
        if (specs := mapping.output_specs(labels)) is not None:
            return [spec.size for spec in specs]
        if not (rows := features.take(1)):
            return [None] * max(1, len(self.getOutputCols()))
        first = pa.Table.from_pylist([rows[0].asDict(True)], to_arrow_schema(features.schema))
        parts = zip(mapping.features, first.columns, strict=True)
        row = {n: arrays.rows(arrays.decode(c.combine_chunks(), n), 0, 1) for n, c in parts}
        predictions = self.getModel().predict_on_batch(mapping.x(row))
        return [output.size for output in mapping.flat(predictions, labels)]

    def _transform(self, dataset: Any) -> Any:
        """Add a column for each of the model's outputs."""
        launching.require_classic(dataset.sparkSession)
        require_count("batch_size", self.getBatchSize())
        labels, serialized = self.columns("label_cols"), SerializedModel.of(self._required_model())
        mapping = ColumnMapping(self.getModel(), self.columns("feature_cols"), labels)
        features = [
            schema.values(
                dataset, name, "feature_cols", may_be_text=mapping.takes_text(name)
            ).alias(f"_{number}")
            for number, name in enumerate(mapping.features)
        ]
        selected = dataset.select(*features)
        sizes = self._sizes(selected, mapping, labels)
        names = self.getOutputCols() or ["prediction"]
        if len(names) != len(sizes):
            raise UsageError(f"The model has {len(sizes)} outputs. Give as many output_cols.")
        if taken := set(names) & set(dataset.columns):
            raise UsageError(
                f"The DataFrame already has a column {printable(min(taken))!r}. Drop it, or name "
                "the outputs with setOutputCols."
            )
        is_array = [label in self.columns("array_cols") for label in labels] or [False] * len(sizes)
        is_scalar = [size == 1 and not array for size, array in zip(sizes, is_array, strict=True)]
        predictor = Predictor(
            serialized.key,
            dataset.sparkSession.sparkContext.broadcast(serialized),
            serialized.environment(self.getBackendEnv()),
            mapping,
            labels,
            is_scalar,
            self.getBatchSize(),
        )
        found = dataset.withColumn(_OUTPUTS, predictor.column(features, selected.schema))
        for number, name in enumerate(names):
            output = schema.quoted(_OUTPUTS)[f"_{number}"]
            is_vector = not (is_scalar[number] or is_array[number])
            found = found.withColumn(name, array_to_vector(output) if is_vector else output)
        return found.drop(_OUTPUTS)
