"""Train Keras models on Spark DataFrames, and predict with them, as `pyspark.ml` stages."""

import importlib.util

if not all(map(importlib.util.find_spec, ("pyspark", "pyarrow", "pandas"))):
    raise ModuleNotFoundError(
        "kerchive.spark needs pyarrow, pandas and Spark 3.5 or later. Install kerchive[spark], "
        "and also pyspark unless your cluster has its own."
    )

from kerchive.spark.estimator import KerasEstimator
from kerchive.spark.horovod import SparkBackend, Store
from kerchive.spark.model import KerasModel

__all__ = ["KerasEstimator", "KerasModel", "SparkBackend", "Store"]
