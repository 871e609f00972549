"""The training script behind the golden runs of two workers."""

import numpy as np

import kerchive
from golden import runs
from zoo.base import FLAVOUR, keras

# Whether each back end's run splits the data or the model.
LAYOUTS = {"torch": "data", "jax": "model"}
# After batch 2 of the second epoch.
STOP = 7


def folder_in(release):
    return release / "workers" / FLAVOUR


def network():
    keras.utils.set_random_seed(0)
    stack = [
        # The layout map splits a layer of this name.
        keras.layers.Dense(4, use_bias=False, name="wide"),
        keras.layers.BatchNormalization(name="norm"),
        keras.layers.Dropout(0.25, name="drop"),
        keras.layers.Dense(2, name="head"),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack], name="net")
    model.compile(keras.optimizers.Adam(0.02), "mse")
    return model


def own_parts(variables):
    """This worker's part of each variable."""
    if FLAVOUR == "jax":
        return [np.asarray(v.value.addressable_data(0)).tolist() for v in variables]
    return [v.value.tolist() for v in variables]


def fit(rank, checkpoint):
    """Train on one of the workers, and return what came of it there as plain data."""
    model, tracker = network(), runs.Tracker()
    # Each worker has state of its own.
    np.random.seed(rank)
    tracker.generator = np.random.default_rng(rank)
    rows = slice(rank, 40, 2) if LAYOUTS[FLAVOUR] == "data" else slice(20)
    batches = kerchive.Batches(runs.X[rows], runs.Y[rows], batch_size=4)
    history = model.fit(batches, epochs=3, verbose=0, callbacks=[tracker, checkpoint])
    return {
        "weights": own_parts(model.weights),
        "optimizer": own_parts(model.optimizer.variables),
        "history": history.history,
        "tracker": [tracker.epochs_begun, tracker.draws, own_parts([tracker.total])],
    }
