"""The Keras under test, and what lets one model's code run on all of them."""

import dataclasses
from collections.abc import Callable

import numpy as np

import flavours

FLAVOUR = flavours.current()
IS_KERAS3 = FLAVOUR != "tf_keras"

if IS_KERAS3:
    import keras
    from keras import ops
else:
    import tensorflow as tf

    keras = __import__("keras" if tf.__version__.startswith("2.15.") else "tf_keras")

    class ops:
        exp, square, matmul, tanh = map(staticmethod, (tf.exp, tf.square, tf.matmul, tf.tanh))
        mean, sum, cast = map(staticmethod, (tf.reduce_mean, tf.reduce_sum, tf.cast))
        transpose, cond, shape = map(staticmethod, (tf.transpose, tf.cond, tf.shape))
        convert_to_tensor, zeros_like = map(staticmethod, (tf.convert_to_tensor, tf.zeros_like))
        convert_to_numpy = staticmethod(np.array)


layers = keras.layers
RELEASE = tuple(map(int, keras.__version__.split(".")[:2]))


def data(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype("float32")


X, Y = data(8, 4), data(8, 2, seed=1)
TOKENS = np.random.default_rng(2).integers(0, 10, (8, 5)).astype("int32")


def variable(value, trainable=False):
    """A variable with no name, made without add_weight."""
    return (keras.Variable if IS_KERAS3 else tf.Variable)(value, trainable=trainable)


def mlp(units=2, name=None, inputs=4):
    return keras.Sequential(
        [keras.Input((inputs,)), layers.Dense(6, activation="tanh"), layers.Dense(units)], name=name
    )


def functional(*stack, shape=(4,), **options):
    inputs = outputs = keras.Input(shape, **options)
    for layer in stack:
        outputs = layer(outputs)
    return keras.Model(inputs, outputs)


def compiled(model, optimizer="adam", loss="mse", **options):
    model.compile(optimizer=optimizer, loss=loss, **options)
    return model


def to_numpy(value):
    array = np.array(ops.convert_to_numpy(value))
    return array.astype("float32") if "float" in array.dtype.name and array.itemsize < 4 else array


def values(variables):
    return [to_numpy(v) for v in variables if hasattr(v, "shape")]


def assert_same(left, right):
    assert len(left) == len(right)
    for first, second in zip(left, right, strict=True):
        np.testing.assert_array_equal(first, second, strict=True)


def differ(left, right):
    return any(not np.array_equal(a, b) for a, b in zip(left, right, strict=True))


def gradients(loss_of, variables):
    """The loss and its gradients, on any back end."""
    if FLAVOUR == "torch":
        import torch

        loss = loss_of()
        return loss.detach(), torch.autograd.grad(loss, [v.value for v in variables])
    if FLAVOUR == "jax":
        return _jax_gradients(loss_of, variables)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        loss = loss_of()
    return loss, tape.gradient(loss, variables)


def _jax_gradients(loss_of, variables):
    import jax

    def pure(current):
        with keras.StatelessScope(list(zip(variables, current, strict=True))):
            return loss_of()

    return jax.value_and_grad(pure)([v.value for v in variables])


class OwnStep:
    """Makes `step`, which assigns to variables, the train_step of any back end."""

    def train_step(self, *arguments):
        if FLAVOUR != "jax":
            return self.step(*arguments[0][:2])
        state, batch = arguments
        groups = (
            self.trainable_variables,
            self.non_trainable_variables,
            self.optimizer.variables,
            self.metrics_variables,
        )
        pairs = [p for both in zip(groups, state, strict=True) for p in zip(*both, strict=True)]
        with keras.StatelessScope(pairs) as scope:
            logs = self.step(*batch[:2])
        return logs, tuple([scope.get_current_value(v) for v in group] for group in groups)


@dataclasses.dataclass
class Case:
    make: Callable
    x: object
    y: object
    flavours: tuple
    run_code: bool
    # Whether it runs on another back end, and trains the same there: random streams differ.
    portable: bool
    trains_alike: bool
    # What stock Keras must be able to open.
    stock: str | None
    step: Callable | None
    weights: Callable

    def train(self, model):
        if self.step is not None:
            self.step(model, self.x, self.y)
        else:
            model.train_on_batch(self.x, self.y)

    def predict(self, model):
        import optree

        return [to_numpy(leaf) for leaf in optree.tree_leaves(model.predict_on_batch(self.x))]


CASES = {}


def case(x=X, y=Y, on=flavours.ALL, run_code=False, portable=True, trains_alike=True, **more):
    def register(make):
        if FLAVOUR in on:
            stock, step = more.get("stock", "model"), more.get("step")
            weights = more.get("weights", lambda model: model.weights)
            traits = run_code, portable, trains_alike, stock, step, weights
            CASES[make.__name__] = Case(make, x, y, on, *traits)
        return make

    return register
