"""The shortcuts that a load takes through Keras 3 leave layers as Keras's own code does."""

import contextlib
import inspect

import pytest

import kerchive
from kerchive import frameworks
from zoo.base import functional, keras, layers, mlp

pytestmark = pytest.mark.only("jax", "tensorflow", "torch")


def outline(value):
    """A value with its types, down to the objects in it."""
    if isinstance(value, dict):
        return type(value), [(key, outline(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [outline(item) for item in value]
    is_plain = value is None or isinstance(value, int | float | str | inspect.Signature)
    return type(value), value if is_plain else None


def loading():
    return frameworks.of(layers.ReLU()).configs.loading({}, run_code=False)


def built(layer):
    layer.build((None, 4, 4))
    return layer


def reassigned():
    layer = layers.Dense(2, name="a")
    layer.inner = layers.ReLU(name="b")
    layer.inner, layer.trainable, layer.supports_masking = None, False, False
    layer.pair = 1, layers.ReLU(name="c")
    return layer


@pytest.mark.parametrize(
    "make",
    [
        lambda: built(layers.Conv1D(2, 3, name="a")),
        lambda: built(layers.BatchNormalization(name="a")),
        lambda: built(layers.LSTM(2, dropout=0.5, seed=1, name="a")),
        lambda: keras.Sequential([layers.Dense(2, name="b")], name="a"),
        reassigned,
    ],
)
def test_a_layer_has_the_attributes_that_it_would_have_had(make):
    found = []
    for scope in contextlib.nullcontext(), loading():
        with scope:
            found.append([outline(vars(layer)) for layer in make()._flatten_layers()])
    assert found[0] == found[1]


def test_a_signature_that_changes_between_two_loads_is_read_again(path):
    class Twice(layers.Layer):
        def call(self, x, factor=2):
            return factor * x

    kerchive.save(functional(Twice()), path)
    kerchive.load(path, custom_objects=[Twice])
    Twice.call.__defaults__ = (3,)
    layer = kerchive.load(path, custom_objects=[Twice]).layers[-1]
    assert layer._call_signature.parameters["factor"].default == 3


def test_keras_is_left_as_it_was_by_loads_that_overlap_or_fail():
    def patched():
        tracker = type(mlp()._tracker)
        return layers.Layer.__setattr__, tracker.track, inspect.getmodule(layers.Layer).inspect

    before, first, second = patched(), loading(), loading()
    first.__enter__()
    second.__enter__()
    assert all(ours is not theirs for ours, theirs in zip(patched(), before, strict=True))
    second.__exit__(None, None, None)
    assert not first.__exit__(ValueError, ValueError(), None)
    assert patched() == before
