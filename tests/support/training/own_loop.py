"""A training loop of one's own, with every kind of object that `state=` takes."""

import dataclasses
import datetime
import random
import threading

import numpy as np

import flavours
from zoo.base import FLAVOUR, X, Y, gradients, keras, mlp, ops, values

optimizers = keras.optimizers


def step(model, optimizer):
    variables = model.trainable_variables
    _, grads = gradients(
        lambda: ops.mean(ops.square(model(X) - ops.convert_to_tensor(Y))), variables
    )
    if flavours.current() != "jax" or not hasattr(optimizer, "inner_optimizer"):
        optimizer.apply_gradients(zip(grads, variables, strict=True))
        return
    # Loss scaling works only statelessly on JAX.
    if not optimizer.built:
        optimizer.build(variables)
    held = [[v.value for v in group] for group in (optimizer.variables, variables)]
    weights, slots = optimizer.stateless_apply(held[0], grads, held[1])
    for variable, value in zip([*variables, *optimizer.variables], weights + slots, strict=True):
        variable.assign(value)


class Counter:
    def __init__(self, count=0):
        self.count = count

    def get_state(self):
        return {"count": self.count}

    def set_state(self, state):
        self.count = state["count"]


@dataclasses.dataclass
class Progress:
    epoch: int = 0
    losses: list = dataclasses.field(default_factory=list)


class Tally(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.batches, self.lock = 0, threading.Lock()

    def on_train_batch_end(self, batch, logs=None):
        self.batches += 1


def loop_state():
    """A custom training loop's worth of objects, all new."""
    state = {
        "second": mlp(),
        "optimizers": (optimizers.Adam(0.05), optimizers.SGD(0.1, momentum=0.9)),
        "metric": keras.metrics.Mean(),
        "callbacks": [
            keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True),
            Tally(),
        ],
        "numpy": np.random.default_rng(),
        "old numpy": np.random.RandomState(),
        "python": random.Random(),
        "counter": Counter(),
        "progress": Progress(),
        "buffer": np.zeros(3),
        "nested": {"seen": 0, "generator": np.random.Generator(np.random.Philox())},
        "a/b": None,
    }
    if FLAVOUR == "torch":
        import torch

        state["own"] = torch.Generator()
    elif FLAVOUR == "jax":
        import jax

        state["own"] = jax.random.key(0)
    else:
        import tensorflow as tf

        state["own"] = tf.random.Generator.from_non_deterministic_state()
    return mlp(), state


def advance(model, state):
    """Use everything once, and say what came of it."""
    step(model, state["optimizers"][0])
    step(state["second"], state["optimizers"][1])
    state["metric"].update_state(state["numpy"].random())
    state["counter"].count += 1
    state["progress"].epoch += 1
    state["progress"].losses.append(state["python"].random())
    state["buffer"] += state["old numpy"].rand(3)
    state["nested"]["seen"] += int(state["nested"]["generator"].integers(100))
    state["a/b"] = datetime.date(2020, 1, state["counter"].count)
    if FLAVOUR == "torch":
        import torch

        drawn = torch.rand((), generator=state["own"])
    elif FLAVOUR == "jax":
        import jax

        state["own"], key = jax.random.split(state["own"])
        drawn = jax.random.uniform(key)
    else:
        drawn = state["own"].uniform(())
    stopping, tally = state["callbacks"]
    return repr(
        [
            [w.tolist() for w in values(model.weights + state["second"].weights)],
            [float(state["metric"].result()), float(drawn), state["buffer"].tolist()],
            [state["progress"], state["nested"]["seen"], state["a/b"]],
            [float(stopping.best), stopping.best_weights[0].tolist(), tally.batches],
        ]
    )
