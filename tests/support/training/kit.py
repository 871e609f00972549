"""A small `fit`, and ways to end it early."""

import contextlib
import warnings

import pytest

import kerchive
from training import fits
from zoo.base import IS_KERAS3, keras

calls = keras.callbacks
ONE_OF_EACH = pytest.mark.only("torch", "tf_keras")
ONE = pytest.mark.only("torch")


class Crash(Exception):
    pass


class CrashAt(calls.Callback):
    def __init__(self, epoch, batch=0):
        super().__init__()
        self.at, self.epoch = (epoch, batch), None

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_begin(self, batch, logs=None):
        if (self.epoch, batch) == self.at:
            raise Crash


def network(*arguments, **options):
    keras.utils.set_random_seed(0)
    return fits.network(*arguments, dropout=0.0, **options)


def fit(model, *callbacks, epochs=3, **options):
    options = fits.batches() | {"shuffle": IS_KERAS3, "verbose": 0} | options
    return model.fit(callbacks=list(callbacks), epochs=epochs, **options)


@contextlib.contextmanager
def said():
    """Yields a list that gets the texts of kerchive's warnings once the block has ended."""
    found = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield found
    found += (str(w.message) for w in caught if w.category is kerchive.CheckpointWarning)
