"""The places outside its own objects where a script keeps what training depends on."""

import array
import collections
import functools
import itertools

import numpy as np

from training import stateful
from training.stateful import BATCH, X, Y
from zoo.base import keras

count = generator = rates = None


class Config:
    rate = None


@functools.cache
def cached_generator():
    return np.random.default_rng(8)


def reset():
    """Make the globals anew, as a new process would."""
    global count, generator, rates
    count, generator, rates = 0, np.random.default_rng(7), itertools.cycle([0.1, 0.03, 0.01, 0.07])
    Config.rate = 0.1
    cached_generator.cache_clear()


def counting():
    global count
    count += 1
    return 0.1 / count


def halving():
    Config.rate /= 2
    return Config.rate


def in_container(box):
    def rate():
        box[0] *= 0.7
        return box[0]

    return rate


# Each makes a function that gives the next learning rate.
PLACES = {
    "global": lambda: counting,
    "class attribute": lambda: halving,
    "cached factory": lambda: lambda: cached_generator().random() / 10,
    "spawned generators": lambda: lambda: generator.spawn(1)[0].random() / 10,
    "UserList": lambda: in_container(collections.UserList([0.1])),
    "global iterator": lambda: lambda: next(rates),
    "array.array": lambda: in_container(array.array("d", [0.1])),
}
# Those that a resume cannot restore, with what it calls them.
NAMED = {"global iterator": "rates", "array.array": "box"}


class Steering(keras.callbacks.Callback):
    """It first has an effect at an epoch's end, so a resume's first step shows nothing."""

    def __init__(self, next_rate):
        super().__init__()
        self.next_rate = next_rate

    def on_epoch_end(self, epoch, logs=None):
        stateful.set_rate(self.model, self.next_rate())


class Sample:
    def __init__(self, number):
        self.path, self.weight = f"images/{number}.png", 1.0


def table():
    import pandas

    return pandas.DataFrame({"path": "image.png", "weight": np.ones(200_000)})


# Each has how to make the samples, how to read the first few weights, and how to raise one.
SAMPLES = {
    "array": (
        lambda: np.ones((100_000, 100), "float32"),
        lambda rows: rows[:BATCH, 0],
        lambda rows, n: rows.__setitem__((n, 0), 9),
    ),
    "records": (
        lambda: list(map(Sample, range(5000))),
        lambda rows: [row.weight for row in rows[:BATCH]],
        lambda rows, n: setattr(rows[n], "weight", 9.0),
    ),
    "table": (
        table,
        lambda rows: rows.weight[:BATCH],
        lambda rows, n: rows.loc.__setitem__((n, "weight"), 9.0),
    ),
}


class Weighted(stateful.Rows):
    def __init__(self, samples, weights_of):
        super().__init__()
        self.samples, self.weights_of = samples, weights_of

    def __getitem__(self, index):
        return X[index:][:BATCH], Y[index:][:BATCH], np.array(self.weights_of(self.samples), "f4")


def mining(kind):
    """The arguments of a `fit` in which each epoch gives one of many samples more weight."""
    make, weights_of, mark = SAMPLES[kind]
    source = Weighted(make(), weights_of)
    end = keras.callbacks.LambdaCallback(on_epoch_end=lambda n, _: mark(source.samples, n + 1))
    return {"x": source, "callbacks": [end]}
