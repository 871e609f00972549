"""The rows behind the golden Spark stages."""

from zoo.base import data

FEATURES = data(24, 3)


def frame_of(spark):
    rows = [(n, row.tolist(), float(row.sum())) for n, row in enumerate(FEATURES)]
    return spark.createDataFrame(spark.sparkContext.parallelize(rows, 1), ["id", "x", "y"])


def predictions_of(stage, frame):
    return [row.y__output for row in sorted(stage.transform(frame).collect())]
