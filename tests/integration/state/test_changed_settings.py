"""After a setting is changed on a finished layer, a copy predicts the same or the save refuses."""

import threading

import numpy as np
import pytest

import kerchive
from zoo.base import (
    IS_KERAS3,
    RELEASE,
    TOKENS,
    X,
    Y,
    assert_same,
    compiled,
    data,
    functional,
    keras,
    layers,
    mlp,
    to_numpy,
)

pytestmark = pytest.mark.only("torch", "tf_keras")
SEQUENCES, IMAGES, RELU = data(2, 4, 4), data(2, 4, 4, 4), keras.activations.relu
# For each: the layer, its input, the attribute, its new value, and whether Keras 3 refuses too.
CHANGES = {
    "gru": (lambda: layers.GRU(4), SEQUENCES, "cell.activation", RELU, False),
    "lstm": (lambda: layers.LSTM(4), SEQUENCES, "cell.recurrent_activation", RELU, False),
    "causal": (lambda: layers.Conv1D(4, 3, padding="same"), SEQUENCES, "padding", "causal", False),
    "resizing": (lambda: layers.Resizing(3, 7), IMAGES, "interpolation", "nearest", False),
    "flatten": (layers.Flatten, IMAGES, "data_format", "channels_first", True),
    "mask": (lambda: layers.Embedding(10, 4), TOKENS, "mask_zero", True, True),
    "bias": (lambda: layers.Dense(4), SEQUENCES, "use_bias", False, True),
    "cells": (
        lambda: layers.Bidirectional(layers.RNN(layers.GRUCell(4))),
        *(SEQUENCES, "forward_layer.cell.activation", RELU, False),
    ),
    "both_ways": (
        lambda: layers.Bidirectional(layers.SimpleRNN(4)),
        *(SEQUENCES, "backward_layer.cell.activation", RELU, False),
    ),
}


def changed(layer, x, attribute, value):
    model, (*steps, name) = (
        functional(layer, shape=x.shape[1:], dtype=x.dtype.name),
        attribute.split("."),
    )
    for step in steps:
        layer = getattr(layer, step)
    setattr(layer, name, value)
    return model


def assert_copy_predicts_the_same(model, x, path):
    kerchive.save(model, path)
    found = kerchive.load(path).predict_on_batch(x)
    np.testing.assert_allclose(found, model.predict_on_batch(x), atol=1e-5)


@pytest.mark.parametrize("name", CHANGES)
def test_a_choice_that_the_constructor_kept(name, path):
    make, x, attribute, value, is_refused = CHANGES[name]
    model = changed(make(), x, attribute, value)
    if IS_KERAS3 and not is_refused:
        assert_copy_predicts_the_same(model, x, path)
        return
    for target in path, path.with_suffix(".keras"):
        with pytest.raises(kerchive.UnsavableError, match=f"{attribute[-7:]} changed.*constructor"):
            kerchive.save(model, target)
        assert not target.exists()
    kerchive.save(model, path, architecture=False)
    kerchive.restore(again := changed(make(), x, attribute, value), path)
    assert_same([to_numpy(again(x))], [to_numpy(model(x))])


def test_a_change_that_keras_takes_up_is_saved(path):
    for layer, attribute in (
        (layers.Dense(4), "activation"),
        (
            layers.GRU(4, activation="elu"),
            "cell.activation",
        ),
    ):
        assert_copy_predicts_the_same(changed(layer, SEQUENCES, attribute, RELU), SEQUENCES, path)


@pytest.mark.only("torch")
def test_keras_3_keeps_the_arguments_of_losses_and_of_elu(path):
    (loss := keras.losses.CategoricalCrossentropy()).label_smoothing = 0.5
    kerchive.save(model := compiled(mlp(), loss=loss), path)
    assert kerchive.load(path).test_on_batch(X, Y) == model.test_on_batch(X, Y)
    with pytest.raises(kerchive.UnsavableError, match="changed after it was made"):
        kerchive.save(changed(layers.ELU(), SEQUENCES, "alpha", 2.0), path)


@pytest.mark.parametrize("rate", [0.0, 0.5])
def test_a_new_rate_for_every_dropout_is_kept(path, rate):
    def dropouts(model):
        return [layer for layer in model._flatten_layers() if isinstance(layer, layers.Dropout)]

    attention = layers.MultiHeadAttention(1, 2, dropout=0.1)
    model = functional(layers.Dropout(0.1), lambda x: attention(x, x), shape=(4, 4))
    for layer in dropouts(model):
        layer.rate = rate
    kerchive.save(model, path)
    assert [layer.rate for layer in dropouts(kerchive.load(path))] == [rate, rate]


WITH_NO_ACTIVATION = pytest.mark.skipif(
    RELEASE < (3, 16), reason="Its Dense has no config without an activation, so the save refuses"
)


class Head(layers.Layer):
    def __init__(self, units, **kwargs):
        super().__init__(**kwargs)
        self.units = units
        self.norm, self.dense = layers.LayerNormalization(), layers.Dense(units, "softmax")
        self.last = layers.GlobalMaxPooling1D("channels_last")

    def call(self, x):
        return self.last(self.dense(self.norm(x)))

    def get_config(self):
        return {**super().get_config(), "units": self.units}


@pytest.mark.parametrize(
    "change",
    [
        ("dense.activation", RELU),
        pytest.param(("dense.activation", None), marks=WITH_NO_ACTIVATION),
        ("norm.epsilon", 2.0),
        ("last.keepdims", True),
        ("last.data_format", "channels_first"),
    ],
)
def test_a_change_inside_a_class_with_a_config_is_kept(change, path):
    kerchive.save(model := changed(Head(3), SEQUENCES, *change), path)
    kerchive.save(kerchive.load(path, custom_objects=[Head]), path)
    found = kerchive.load(path, custom_objects=[Head]).predict_on_batch(SEQUENCES)
    np.testing.assert_allclose(found, model.predict_on_batch(SEQUENCES), atol=1e-5)


def test_such_a_change_is_refused_if_the_attributes_cannot_be_recorded(path):
    class Locking(Head):
        def __init__(self, units, **kwargs):
            super().__init__(units, **kwargs)
            self.lock = threading.Lock()

        def get_config(self):
            return super().get_config()

    kerchive.save(functional(Locking(3), shape=(4, 4)), path)
    with pytest.raises(kerchive.UnsavableError, match="other settings than it was made with"):
        kerchive.save(changed(Locking(3), SEQUENCES, "dense.activation", RELU), path)
