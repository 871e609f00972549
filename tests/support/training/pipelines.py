"""tf.data pipelines with datasets inside their stages. Run as a program, it prints fingerprints."""

import json
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

from kerchive.training.loops.tf_graphs import Pipeline
from zoo.base import data

Dataset = tf.data.Dataset
X, Y = data(24, 4), data(24, 2, seed=1)


def rows(part=None):
    whole = Dataset.from_tensor_slices((X, Y))
    return whole if part is None else whole.shard(2, part)


def made(part):
    return Dataset.from_tensor_slices((X, Y)).shard(2, part)


def captured(seed, **options):
    outer = rows().take(12).shuffle(12, seed=seed)
    return Dataset.range(2).interleave(lambda _: outer, 2, **options)


def nested(seed, **options):
    parts = [rows(part).shuffle(12, seed=seed) for part in (0, 1)]
    return Dataset.from_tensor_slices(parts).interleave(lambda part: part, 2, **options)


def windows(seed):
    return rows().group_by_window(
        lambda x, y: tf.cast(x[0] > 0, tf.int64), lambda _, w: w.shuffle(6, seed=seed), 6
    )


def deep(seed):
    return Dataset.range(1).flat_map(
        lambda _: Dataset.range(2).interleave(lambda n: made(n).shuffle(12, seed=seed), 2)
    )


def sampled(seed):
    return Dataset.range(1).flat_map(
        lambda _: Dataset.sample_from_datasets(
            [made(0), made(1)], seed=seed, rerandomize_each_iteration=True
        )
    )


def repeated(seed):
    return Dataset.range(2).interleave(
        lambda n: made(n).take(6).shuffle(6, seed=seed).repeat(2), 2, num_parallel_calls=2
    )


def listed(seed):
    pattern = str(Path(__file__).with_name("*.py"))

    def by_file(_):
        names = Dataset.list_files(pattern, seed=seed).take(2)
        return names.flat_map(lambda name: rows().skip(_number(name) % 12).take(12))

    return Dataset.range(1).flat_map(by_file)


def _number(text):
    return tf.strings.to_hash_bucket_fast(text, 1000)


def lines(seed):
    names = Dataset.list_files(str(Path(__file__).with_name("*.py")), seed=seed)
    numbers = tf.data.TextLineDataset(names).take(24).map(lambda line: _number(line) % 24)
    return numbers.map(lambda n: (tf.gather(X, n), tf.gather(Y, n)))


# Each takes a seed, and has 24 elements.
SHUFFLING = {
    f.__name__: f for f in (captured, nested, windows, deep, sampled, repeated, listed, lines)
}


def fingerprint(dataset):
    found = Pipeline(dataset).fingerprint()
    return {k: v.tobytes().hex() if isinstance(v, np.ndarray) else v for k, v in found.items()}


def fingerprints():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a"], [1]), 0)
    inner = tf.function(lambda n: tf.cond(n > 0, lambda: n + 1, lambda: n - 1))
    spec = tf.TensorSpec((), tf.int32)
    others = [
        Dataset.from_generator(lambda: iter([1]), output_signature=spec),
        Dataset.range(3).map(lambda n: tf.py_function(abs, [n], tf.int64)).cache().map(inner),
        Dataset.from_tensor_slices(["a", "b"]).map(table.lookup),
        Dataset.from_tensor_slices([Dataset.from_tensors("a").map(table.lookup).cache()]),
    ]
    return [fingerprint(d) for d in (*(make(None) for make in SHUFFLING.values()), *others)]


if __name__ == "__main__":
    json.dump(fingerprints(), sys.stdout)
