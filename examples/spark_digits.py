"""Train a small CNN on a DataFrame of scikit-learn's digits, with two Spark workers."""

import os
import sys
import tempfile

os.environ.setdefault("KERAS_BACKEND", "jax")
os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}

import keras
from pyspark.ml.linalg import Vectors
from pyspark.sql import SparkSession
from sklearn.datasets import load_digits

from kerchive.spark import KerasEstimator


class Net(keras.Model):
    """The workers get this class from the driver."""

    def __init__(self):
        super().__init__()
        self.conv = keras.layers.Conv2D(16, 3, activation="relu")
        self.head = keras.layers.Dense(10, activation="softmax")

    def call(self, pixels):
        features = self.conv(keras.ops.reshape(pixels, (-1, 8, 8, 1)))
        return self.head(keras.ops.reshape(features, (-1, 6 * 6 * 16)))


def main(store):
    spark = (
        SparkSession.builder.master("local[2]").config("spark.ui.enabled", "false").getOrCreate()
    )
    images, labels = load_digits(return_X_y=True)
    rows = [(Vectors.dense(x / 16), int(y)) for x, y in zip(images, labels, strict=True)]
    training, test = spark.createDataFrame(rows, ["pixels", "digit"]).randomSplit([4.0, 1.0], 0)

    estimator = KerasEstimator(
        model=Net(),
        optimizer=keras.optimizers.Adam(0.01),
        loss="sparse_categorical_crossentropy",
        metrics=["accuracy"],
        feature_cols=["pixels"],
        label_cols=["digit"],
        validation=0.1,
        epochs=5,
        num_proc=2,
        store=store,
        run_id="digits",
        verbose=2,
    )
    found = estimator.fit(training).transform(test).collect()
    right = sum(row.digit__output.argmax() == row.digit for row in found)
    print(f"{right} of {len(found)} test digits are right.")
    print(f"The run has: {', '.join(sorted(os.listdir(f'{store}/runs/digits')))}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
