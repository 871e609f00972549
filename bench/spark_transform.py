"""Time `KerasModel.transform` beside Spark's `predict_batch_udf`, with the same model."""

import argparse
import math
import os
import random
import sys
import tempfile

os.environ |= {"KERAS_BACKEND": "jax", "PYSPARK_PYTHON": sys.executable}
os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"

import keras
from pyspark.ml.functions import predict_batch_udf
from pyspark.sql import SparkSession, functions, types
from timing import ratio, spread, timed

from kerchive.spark import KerasModel

WIDTH = 32


def main(folder, rows, rounds):
    spark = (
        SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    )
    spark.sparkContext.setLogLevel("ERROR")
    features = functions.array(*(functions.rand(n).cast("float") for n in range(WIDTH)))
    frame = spark.range(rows, numPartitions=4).select(features.alias("x")).cache()
    stack = [keras.layers.Dense(64, "relu"), keras.layers.Dense(64, "relu"), keras.layers.Dense(1)]
    model, path = keras.Sequential([keras.Input((WIDTH,)), *stack]), f"{folder}/model.keras"
    model.save(path)

    def make_predictor():
        import keras

        loaded = keras.models.load_model(path)
        return lambda batch: loaded.predict_on_batch(batch)[:, 0]

    # Its best case: a whole Arrow batch at a time.
    stock = predict_batch_udf(
        make_predictor,
        return_type=types.FloatType(),
        batch_size=10_000,
        input_tensor_shapes=[[WIDTH]],
    )
    stage = KerasModel(model, feature_cols=["x"], output_cols=["y"])
    contenders = {
        "transform": lambda: stage.transform(frame),
        "predict_batch_udf": lambda: frame.withColumn("y", stock("x")),
    }
    times, totals, order = {name: [] for name in contenders}, [], random.Random(0)
    for _ in range(rounds + 1):
        for name in order.sample(list(contenders), 2):
            seconds, total = timed(
                lambda n=name: contenders[n]().agg(functions.sum("y")).first()[0]
            )
            times[name].append(seconds)
            totals.append(total)
    assert math.isclose(min(totals), max(totals), rel_tol=1e-4)
    print(f"{rows:,} rows of {WIDTH} floats, local[2], {rounds} warm rounds. Median (range).")
    for name, found in times.items():
        speed = ratio(times["predict_batch_udf"][1:], found[1:])
        print(f"{name:<20}{spread(found[1:], 2)} s  {speed:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--rounds", type=int, default=5)
    with tempfile.TemporaryDirectory() as name:
        main(name, **vars(parser.parse_args()))
