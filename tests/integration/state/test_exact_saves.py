"""A save's report says when a copy cannot take the same next step."""

import random

import numpy as np
import pytest

import kerchive
from zoo.base import FLAVOUR, X, Y, assert_same, compiled, functional, keras, layers, mlp, values

on_tensorflow = pytest.mark.only("tensorflow", "tf_keras")


def noise_like(x):
    import tensorflow as tf

    return tf.random.normal(tf.shape(x))


class Jitter(layers.Layer):
    def __init__(self, is_on=True):
        super().__init__()
        self.is_on = is_on

    def call(self, x):
        return x + noise_like(x) if self.is_on else x


class NoisyStep(keras.Sequential):
    def train_step(self, batch):
        from tensorflow import nn

        return super().train_step((nn.dropout(batch[0], 0.5), *batch[1:]))


class Hidden(layers.Layer):
    def call(self, x):
        return x + globals()["noise" + "_like"](x)


class DrawsOnce(layers.Layer):
    def build(self, shape):
        self.shift = noise_like(np.ones(4))

    def call(self, x):
        import tensorflow as tf

        return x + self.shift + tf.random.stateless_normal((4,), (1, 2))


def noisy_loss(y_true, y_pred):
    return (y_true + noise_like(y_pred) - y_pred) ** 2


def after(layer):
    return compiled(functional(layer, layers.Dense(2)))


MODELS = {
    # How to make it, and whether a save is exact before and after its first step.
    "layer": (lambda: after(Jitter()), False, False),
    "switched off": (lambda: after(Jitter(is_on=False)), False, True),
    "step": (lambda: compiled(NoisyStep([keras.Input((4,)), layers.Dense(2)])), False, False),
    "lambda": (lambda: after(layers.Lambda(lambda x: x * noise_like(x))), False, False),
    "loss": (lambda: compiled(mlp(), loss=noisy_loss), False, False),
    "seen only in the trace": (lambda: after(Hidden()), True, False),
    "only when built": (lambda: after(DrawsOnce()), True, True),
}


@on_tensorflow
@pytest.mark.parametrize("name", MODELS)
def test_tensorflows_stateful_operations(path, name):
    make, *expected = MODELS[name]
    model = make()
    reports = [kerchive.save(model, path)]
    model.train_on_batch(X, Y)
    reports.append(kerchive.save(model, path))
    assert [report.exact for report in reports] == expected
    for report in reports:
        ways_out = [n for n in report.notes if "bit for bit" in n and "tf.random.Generator" in n]
        assert len(ways_out) == (not report.exact)


class Scaled(layers.Layer):
    def call(self, x):
        return x * random.uniform(1, 2)


def unseeded(x):
    return x + keras.random.normal((1,))


class NoisyLoss(keras.losses.Loss):
    def call(self, y_true, y_pred):
        return unseeded(y_true - y_pred) ** 2


@pytest.mark.only("torch", "tensorflow")
@pytest.mark.parametrize("where", ["loss", "activation"])
def test_randomness_outside_any_layer_of_the_users_is_saved(path, where):
    dense = layers.Dense(2, unseeded if where == "activation" else None)
    model = compiled(functional(dense), loss=NoisyLoss() if where == "loss" else "mse")
    model.train_on_batch(X, Y)
    report = kerchive.save(model, path)
    assert report.exact and "generators=True" in report.notes[-1]
    model.train_on_batch(X, Y)
    copy = kerchive.load(path, custom_objects=[NoisyLoss, unseeded], generators=True)
    copy.train_on_batch(X, Y)
    assert_same(values(copy.weights), values(model.weights))


OF_THE_MODULE = np.random.default_rng(0)


class Borrows(layers.Layer):
    def call(self, x):
        return x * OF_THE_MODULE.random()


class Holds(layers.Layer):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def call(self, x):
        return x * self.rng.random()


def test_a_generator_is_saved_unless_it_is_drawn_from_only_when_traced(path):
    assert kerchive.save(after(Holds()), path).exact == (FLAVOUR == "torch")
    report = kerchive.save(after(Borrows()), path)
    assert report.exact == (FLAVOUR == "torch")
    assert ("generators=True" if report.exact else "only as the step is traced") in report.notes[-1]
    first = OF_THE_MODULE.random()
    kerchive.restore(after(Borrows()), path)
    assert OF_THE_MODULE.random() != first
    kerchive.restore(after(Borrows()), path, generators=True)
    assert OF_THE_MODULE.random() == first


@on_tensorflow
def test_a_layer_with_a_static_table_is_saved(path):
    import tensorflow as tf

    class Looks(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer([1], [2]), 0)

    model, holder = mlp(), keras.Model()
    holder.parts = [model, Looks()]
    assert kerchive.save(holder, path, architecture=False).tensors >= len(model.weights)


def test_a_global_generator_is_saved_where_each_step_draws_from_it_and_else_reported(path):
    model = after(Scaled())
    report = kerchive.save(model, path)
    assert report.exact == (FLAVOUR == "torch")
    if not report.exact:
        assert "Scaled.call draws from python's global generator" in report.notes[-1]
        return
    model.train_on_batch(X, Y)
    (copy := kerchive.load(path, custom_objects=[Scaled], generators=True)).train_on_batch(X, Y)
    assert_same(values(copy.weights), values(model.weights))


@pytest.mark.only("tf_keras")
def test_keras_2s_dropout_and_nadam(path):
    for model in (after(layers.Dropout(0.5)), compiled(mlp(), keras.optimizers.Nadam())):
        model.train_on_batch(X, Y)
        report = kerchive.save(model, path)
        assert not report.exact and "bit for bit" in report.notes[-1]


@pytest.mark.once("torch")
def test_another_format_is_never_called_exact(tmp_path):
    assert kerchive.save(model := mlp(), tmp_path / "model.h5").exact
    assert not kerchive.save(model, tmp_path / "model.keras").exact


@pytest.mark.parametrize("way", ["load", "restore"])
def test_the_first_evaluate_leaves_the_saved_totals_out(path, way):
    def make():
        return compiled(mlp(), metrics=[keras.metrics.MeanAbsoluteError(name="mae")])

    (model := make()).train_on_batch(X, Y + 100)
    kerchive.save(model, path)
    copy = kerchive.load(path) if way == "load" else make()
    if way == "restore":
        kerchive.restore(copy, path)
    assert copy.test_on_batch(X, Y) == model.test_on_batch(X, Y)


@pytest.mark.only("torch")
@pytest.mark.parametrize("has_run", [False, True])
def test_the_first_fit_draws_as_the_originals_next_one(path, has_run):
    model = after(layers.Dropout(0.5))
    model.optimizer.build(model.trainable_variables)
    if has_run:
        model.fit(X, Y, verbose=0)
    kerchive.save(model, path)
    model.fit(X, Y, verbose=0)
    kerchive.save(kerchive.load(path, generators=True), path)
    (copy := kerchive.load(path, generators=True)).fit(X, Y, verbose=0)
    assert_same(values(copy.weights), values(model.weights))


@pytest.mark.only("torch")
def test_a_kernel_in_column_order_stays_so(path):
    model = functional(layers.SimpleRNN(3), shape=(2, 4))
    kerchive.save(model, path)
    strides = [[w.value.stride() for w in each.weights] for each in (model, kerchive.load(path))]
    assert (1, 3) in strides[0] and strides[0] == strides[1]
