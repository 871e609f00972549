"""Train Keras models on Spark DataFrames, and predict with them, as `pyspark.ml` stages."""

import importlib.util

if not all(map(importlib.util.find_spec, ("pyspark", "pyarrow"))):
    raise ModuleNotFoundError("kerchive.spark needs pyspark and pyarrow. Install kerchive[spark].")

from kerchive.spark.estimator import KerasEstimator, Store
from kerchive.spark.model import KerasModel

__all__ = ["KerasEstimator", "KerasModel", "Store"]
