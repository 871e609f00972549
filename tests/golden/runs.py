"""The training scripts behind the golden runs. A change here would no longer fit their files."""

import csv
import random

import numpy as np

import kerchive
from zoo.base import IS_KERAS3, data, keras, layers, to_numpy, values, variable

X, Y = data(44, 4), data(44, 2, seed=1)
VALIDATION = data(20, 4, seed=2), data(20, 2, seed=3)
BATCH = 8
# After batch 2 of the third epoch.
STOP = 14
# What `fit` can train: a function below, and perhaps all the callbacks.
STOPPED = {
    "jax": ["arrays_with_callbacks", "sequence_with_callbacks"],
    "tensorflow": ["tf_data_with_callbacks"],
    "torch": ["data_loader_with_callbacks", "batches"],
    "tf_keras": ["sequence_with_callbacks", "batches"],
}


class Shuffling(keras.utils.Sequence):
    def __init__(self, x, y, seed):
        super().__init__()
        self.x, self.y = x, y
        self.order, self.generator, self.epoch = np.arange(len(x)), np.random.default_rng(seed), 0

    def __len__(self):
        return -(-len(self.x) // BATCH)

    def __getitem__(self, index):
        rows = self.order[index * BATCH :][:BATCH]
        # So that the order and the counter show in a validation's loss too.
        return self.x[rows], self.y[rows] + np.float32(0.1 * (self.epoch + index))

    def on_epoch_end(self):
        self.epoch += 1
        self.generator.shuffle(self.order)


def arrays():
    # tf_keras cannot repeat its own shuffle of arrays.
    options = {"batch_size": BATCH, "shuffle": IS_KERAS3, "validation_data": VALIDATION}
    return {"x": X, "y": Y, **options}


def batches():
    return {"x": kerchive.Batches(X, Y, batch_size=BATCH, seed=3)}


def sequence():
    return {"x": Shuffling(X, Y, seed=4), "validation_data": Shuffling(*VALIDATION, seed=5)}


def tf_data():
    import tensorflow as tf

    train, validation = (
        tf.data.Dataset.from_tensor_slices(pair).shuffle(20, seed=6).batch(BATCH)
        for pair in ((X, Y), VALIDATION)
    )
    return {"x": train, "validation_data": validation, "validation_steps": 1}


def data_loader():
    import torch

    samples = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(Y))
    loader = torch.utils.data.DataLoader(samples, BATCH, shuffle=True)
    return {"x": loader, "validation_data": VALIDATION}


DATA = {make.__name__: make for make in (arrays, batches, sequence, tf_data, data_loader)}


class Counter:
    def __init__(self):
        self.calls = 0


class Tracker(keras.callbacks.Callback):
    """Has each kind of attribute that a checkpoint finds for itself."""

    def __init__(self):
        super().__init__()
        self.epochs_begun, self.draws, self.counter = 0, [], Counter()
        self.generator, self.total = np.random.default_rng(7), variable(0.0)

    def on_epoch_begin(self, epoch, logs=None):
        self.epochs_begun += 1

    def on_train_batch_end(self, batch, logs=None):
        self.counter.calls += 1
        self.draws.append(self.generator.random())
        self.total.assign_add(self.draws[-1])

    def on_epoch_end(self, epoch, logs=None):
        self.draws.append(np.random.random())

    def outcome(self):
        return [self.epochs_begun, self.draws, self.counter.calls, float(to_numpy(self.total))]


class Stateful(keras.callbacks.Callback):
    """Keeps its state in a closure, which only get_state can reach."""

    def __init__(self):
        super().__init__()
        state = {"steps": 0, "losses": []}
        self.own = lambda: state

    def on_train_batch_end(self, batch, logs=None):
        self.own()["steps"] += 1

    def on_epoch_end(self, epoch, logs=None):
        self.own()["losses"].append(float(logs["loss"]))

    def get_state(self):
        return dict(self.own())

    def set_state(self, state):
        self.own().update(steps=state["steps"], losses=list(state["losses"]))


def network(optimizer, is_plain):
    stack = [layers.Dense(3, "tanh", name="hidden")]
    if not is_plain:
        # Its Dense has no bias to train, whose gradient would be rounding error alone.
        stack = [layers.Dense(3, use_bias=False, name="hidden")]
        stack += [layers.BatchNormalization(name="norm")]
        # tf_keras's Dropout is a stateful operation.
        stack += [layers.Dropout(0.25, name="drop")] * IS_KERAS3
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2, name="head")], name="net")
    model.compile(optimizer, "mse", metrics=["mae"])
    return model


def outcome_of(model, history):
    return {
        "weights": [weight.tolist() for weight in values(model.weights)],
        "optimizer": [slot.tolist() for slot in values(model.optimizer.variables)],
        "learning rate": float(to_numpy(model.optimizer.learning_rate)),
        "epochs": history.epoch,
        "history": {name: list(map(float, row)) for name, row in history.history.items()},
    }


def fit(name, checkpoint, log):
    """Train, and return all that came of it as plain data. `log` is the CSVLogger's file."""
    keras.utils.set_random_seed(0)
    kind = name.removesuffix("_with_callbacks")
    model = network(keras.optimizers.Adam(0.02), is_plain=kind == name)
    if kind == name:
        history = model.fit(**DATA[kind](), epochs=4, verbose=0, callbacks=[checkpoint])
        return outcome_of(model, history)
    # No epoch improves by 10, so the rate falls after the third, and the fifth is the last.
    plateau = keras.callbacks.ReduceLROnPlateau(patience=2, min_delta=10, factor=0.5)
    stopping = keras.callbacks.EarlyStopping(patience=4, min_delta=10, restore_best_weights=True)
    tracker, stateful = Tracker(), Stateful()
    callbacks = [tracker, stateful, plateau, stopping, keras.callbacks.CSVLogger(str(log))]
    history = model.fit(**DATA[kind](), epochs=9, verbose=0, callbacks=[*callbacks, checkpoint])
    with open(log) as file:
        rows = [{key: float(cell) for key, cell in row.items()} for row in csv.DictReader(file)]
    return outcome_of(model, history) | {
        "csv": rows,
        "tracker": tracker.outcome(),
        "stateful": stateful.get_state(),
        "plateau": [plateau.wait, float(plateau.best)],
        "stopping": [stopping.wait, float(stopping.best), stopping.stopped_epoch],
        "next random numbers": [random.random(), np.random.random()],
    }


def fit_with_moving_average(checkpoint, epochs):
    """The same, for a `fit` whose end replaces the weights with their average."""
    keras.utils.set_random_seed(0)
    model = network(keras.optimizers.Adam(0.02, use_ema=True, ema_momentum=0.8), is_plain=True)
    history = model.fit(**arrays(), epochs=epochs, verbose=0, callbacks=[checkpoint])
    return outcome_of(model, history)


def fit_for_the_best(folder, epochs, *callbacks):
    """The same, with a `best=` file. The rate is so high that the last epoch is not the best."""
    keras.utils.set_random_seed(0)
    model = network(keras.optimizers.Adam(0.3), is_plain=True)
    keep = kerchive.Keep(last=1, best=1)
    checkpoint = kerchive.Checkpoint(folder / "run", keep=keep, best=folder / "best.h5")
    history = model.fit(**arrays(), epochs=epochs, verbose=0, callbacks=[*callbacks, checkpoint])
    return outcome_of(model, history)


def fit_with_frozen_layer(checkpoint):
    """The same, with a frozen kernel that is large enough for an incremental run's base."""
    keras.utils.set_random_seed(0)
    stack = [layers.Dense(width, "tanh", trainable=False) for width in (130, 130)]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2)])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    history = model.fit(**arrays(), epochs=4, verbose=0, callbacks=[checkpoint])
    return {"history": history.history, "predictions": model.predict_on_batch(X).tolist()}
