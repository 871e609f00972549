"""Data sources and callbacks that keep their state in out-of-the-way places."""

import collections
import dataclasses
import functools
import itertools
import queue
import random
import sys
import types

import numpy as np

from zoo.base import data, keras, layers, to_numpy, variable

X, Y = data(44, 4), data(44, 2, seed=1)
BATCH = 8
calls = keras.callbacks
# A generator among a script's globals. `seed_globals` makes it anew, as a new process would.
SCRIPT_RNG = None


def seed_globals():
    global SCRIPT_RNG
    SCRIPT_RNG = np.random.default_rng(4)


def set_rate(model, rate):
    model.optimizer.learning_rate.assign(rate)


class Rows(keras.utils.Sequence):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        rows = self.rows(index)
        return self.changed(X[rows]), Y[rows]

    def rows(self, index):
        return np.arange(index * BATCH, min(len(X), (index + 1) * BATCH))

    def changed(self, x):
        return x


class Jitter:
    def __init__(self, seed):
        self._generator = np.random.default_rng(seed)

    def __call__(self, x):
        return (x + self._generator.normal(size=x.shape)).astype("float32")


class Augmented(Rows):
    """Its generators are in a list of helpers, a bound method, a closure and a global."""

    def __init__(self):
        super().__init__()
        self.steps = {"train": [Jitter(1), Jitter(2).__call__, shifting(3)]}

    def changed(self, x):
        for step in self.steps["train"]:
            x = step(x)
        return x * np.float32(1 + SCRIPT_RNG.random())


def shifting(seed):
    generator = random.Random(seed)
    return lambda x: x + np.float32(generator.random())


class WithRandomLayer(Rows):
    def __init__(self):
        super().__init__()
        self.noise = keras.Sequential([layers.GaussianNoise(0.5, seed=3)])

    def changed(self, x):
        return to_numpy(self.noise(x, training=True))


class Reshuffling(Rows):
    def __init__(self, **options):
        super().__init__(**options)
        self.generator, self.order = np.random.default_rng(5), list(range(len(X)))

    def rows(self, index):
        return self.order[index * BATCH :][:BATCH]

    def on_epoch_end(self):
        self.generator.shuffle(self.order)


class Wrapping(keras.utils.Sequence):
    def __init__(self, inner):
        super().__init__()
        self.parts = types.SimpleNamespace(inner=inner)

    def __len__(self):
        return len(self.parts.inner)

    def __getitem__(self, index):
        return self.parts.inner[index]

    def on_epoch_end(self):
        self.parts.inner.on_epoch_end()


class Pool(Rows):
    def __init__(self):
        super().__init__()
        self.pool, self.weights = list(range(BATCH)), np.ones(len(X), "float32")
        self.gentle, self.strong = functools.partial(np.multiply, 1), functools.partial(np.add, 1)
        self.transform = self.gentle

    def __getitem__(self, index):
        rows = np.take(self.pool, range(index * BATCH, (index + 1) * BATCH), mode="wrap")
        return self.transform(X[rows]), Y[rows], self.weights[rows]


class Curriculum(calls.Callback):
    """Replaces a list on the data source, writes into an array of it, and switches a function."""

    def __init__(self, source):
        super().__init__()
        self.source = source

    def on_epoch_end(self, epoch, logs=None):
        self.source.pool = list(range(min(len(X), BATCH * (epoch + 2))))
        self.source.weights[epoch] += 3
        if epoch == 0:
            self.source.transform = self.source.strong


@dataclasses.dataclass(slots=True)
class Meter:
    count: int = 0
    recent: object = dataclasses.field(default_factory=lambda: collections.deque(maxlen=3))


class Meters(calls.Callback):
    """One list has two names, and must go on having them."""

    def __init__(self):
        super().__init__()
        self.meters = {"loss": (Meter(),), 3: types.SimpleNamespace()}
        self.losses = []
        self.by_name = {"losses": self.losses}

    def on_train_batch_end(self, batch, logs=None):
        self.meters["loss"][0].count += 1
        self.meters["loss"][0].recent.append(batch)

    def on_epoch_end(self, epoch, logs=None):
        self.losses.append(float(logs["loss"]))
        self.meters[3].total = getattr(self.meters[3], "total", 0) + 1
        meter = self.meters["loss"][0]
        seen = len(self.by_name["losses"]) + self.meters[3].total + sum(meter.recent)
        set_rate(self.model, 1 / (meter.count + seen))


class Schedule:
    def __init__(self):
        self.calls = 0

    def step(self, epoch, rate):
        self.calls += 1
        return 0.1 / self.calls


def counting_schedule():
    count = 0

    def schedule(epoch, rate):
        nonlocal count
        count += 1
        return 0.1 / count

    return schedule


def schedule_with_an_attribute():
    def schedule(epoch, rate):
        schedule.calls += 1
        return rate / schedule.calls

    schedule.calls = 0
    return schedule


def jittered(rate):
    return rate * (1 + SCRIPT_RNG.random())


class Queueing(calls.Callback):
    def __init__(self):
        super().__init__()
        self.batches = queue.Queue()

    def on_train_batch_end(self, batch, logs=None):
        self.batches.put(batch)


class Averaging(calls.Callback):
    """Keeps a second model and a variable, and pulls the first model towards that one."""

    def __init__(self, twin):
        super().__init__()
        self.twin, self.share = twin, {"of twin": variable(0.1)}

    def on_epoch_end(self, epoch, logs=None):
        share = float(to_numpy(self.share["of twin"]))
        pairs = zip(self.model.get_weights(), self.twin.get_weights(), strict=True)
        self.twin.set_weights(mixed := [(1 - share) * own + share * other for own, other in pairs])
        self.model.set_weights(mixed)
        self.share["of twin"].assign(share * 2)


class Scaled(layers.Layer):
    def __init__(self):
        super().__init__()
        self.gain, self.options = 1.0, {"shift": 0.0}
        self.offset = self.add_weight(name="offset", shape=(), initializer="ones", trainable=False)

    def call(self, x):
        return x * self.gain + self.options["shift"] + self.offset


class Retuning(calls.Callback):
    """Sets attributes of layers and of the optimizer, which a compiled step does not notice."""

    def __init__(self, *, retraces=False):
        super().__init__()
        self.retraces = retraces

    def on_epoch_end(self, epoch, logs=None):
        if epoch not in (0, 2):
            return
        self.model.optimizer.momentum = 0.5 / (epoch + 1)
        for layer in self.model.layers:
            if isinstance(layer, layers.Dropout):
                layer.rate = 0.5 / (epoch + 1)
            elif isinstance(layer, Scaled):
                layer.gain += 1
                layer.options["shift"] += 0.5
        if self.retraces:
            self.model.make_train_function(force=True)


class Annealing(calls.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.model.layers[0].gain *= 0.9


class Cycling(calls.Callback):
    def __init__(self):
        super().__init__()
        self.rates = itertools.cycle([0.1, 0.01, 0.05])

    def on_epoch_end(self, epoch, logs=None):
        set_rate(self.model, next(self.rates))


def tunable(**options):
    stack = [Scaled(), layers.Dense(4, "tanh"), layers.Dropout(0.1), layers.Dense(2)]
    model = keras.Sequential([keras.Input((4,)), *stack])
    model.compile(keras.optimizers.SGD(0.05, momentum=0.9), "mse", **options)
    return model


def loader(**options):
    """A DataLoader whose transform has a generator of its own, two datasets down."""
    import torch

    class Transformed(torch.utils.data.Dataset):
        def __init__(self):
            self.transform = Jitter(6)

        def __len__(self):
            return len(X)

        def __getitem__(self, index):
            return self.transform(X[index]), Y[index]

    samples = torch.utils.data.Subset(Transformed(), range(len(X)))
    return torch.utils.data.DataLoader(samples, BATCH, shuffle=True, **options)


def split_after_shuffle():
    """A training and a validation pipeline that share their shuffle."""
    import tensorflow as tf

    rows = tf.data.Dataset.from_tensor_slices((X, Y)).shuffle(len(X), seed=2)
    return {"x": rows.take(36).batch(6), "validation_data": rows.skip(36).batch(4)}


def forget_seeds():
    """Leave the process as one in which no script has set a seed."""
    random.seed()
    np.random.seed()
    if state := sys.modules.get("keras.src.backend.common.global_state"):
        state.set_global_attribute("global_random_seed", None)
    if tf := sys.modules.get("tensorflow"):
        tf.random.set_seed(None)
    if backend := sys.modules.get(f"{keras.__name__}.src.backend"):
        vars(getattr(backend, "_SEED_GENERATOR", random.Random())).pop("generator", None)
    if torch := sys.modules.get("torch"):
        torch.seed()
