"""A second save of a model has all that has changed since the first, whatever it uses again."""

import gc
import io
import weakref

import h5py
import numpy as np
import pytest

import kerchive
from kerchive import frameworks
from kerchive.architecture import keras_view
from kerchive.formats.native import skeleton
from zoo.base import IS_KERAS3, compiled, functional, keras, layers, mlp


def network():
    inputs = keras.Input((4,))
    hidden = layers.Dense(4, kernel_regularizer=keras.regularizers.L2(0.5), name="dense")(inputs)
    hidden = layers.Dropout(0.25, seed=1, name="drop")(mlp(4, name="inner")(hidden))
    hidden = layers.Reshape((2, 2), name="reshape")(hidden)
    return compiled(keras.Model(inputs, layers.Softmax([1], name="softmax")(hidden)))


def saved(model):
    kerchive.save(model, file := io.BytesIO())
    return file.getvalue()


def stock_config(content):
    with h5py.File(io.BytesIO(content)) as file:
        return file.attrs.get("model_config")


def assert_shows(model, change, monkeypatch, *, in_config=True):
    """After a change, the file is the very one that a process's first save would write."""
    before = saved(model)
    change(model)
    after = saved(model)
    monkeypatch.setattr(keras_view, "_last_configs", {})
    monkeypatch.setattr(skeleton, "_latest", (None, None))
    assert before != after == saved(model)
    assert stock_config(before) is not None
    assert (stock_config(before) != stock_config(after)) is in_config


def setting(layer, name, value):
    return lambda model: setattr(model.get_layer(layer), name, value)


def set_policy(model):
    layer = model.get_layer("drop")
    if IS_KERAS3:
        layer.dtype_policy = "mixed_float16"
    else:
        layer._set_dtype_policy("mixed_float16")


NAME = "name" if IS_KERAS3 else "_name"
IN_THE_CONFIG = {
    "a number": setting("drop", "rate", 0.5),
    "an equal number of another type": setting("drop", "seed", True),
    "a tuple": setting("reshape", "target_shape", (4, 1)),
    "a list, in place": lambda model: model.get_layer("softmax").axis.append(2),
    "a function": setting("dense", "activation", keras.activations.relu),
    "a lambda": setting("dense", "activation", lambda x: x),
    "an object": setting("dense", "bias_initializer", keras.initializers.Ones()),
    "an object, in place": lambda m: setattr(m.get_layer("dense").kernel_regularizer, "l2", 0.25),
    "a nested layer": lambda m: setattr(m.get_layer("inner").layers[0], "use_bias", 1),
    "a new layer": lambda model: model.get_layer("inner").add(layers.ReLU()),
    "a layer's name": setting("drop", NAME, "other"),
    "the model's name": lambda model: setattr(model, NAME, "other"),
    "a frozen layer": setting("dense", "trainable", False),
    "a frozen model": lambda model: setattr(model, "trainable", False),
    "a policy": set_policy,
}
ELSEWHERE = {
    "a weight": lambda model: model.weights[0].assign(np.ones((4, 4), "float32")),
    "a learning rate": lambda model: model.optimizer.learning_rate.assign(0.5),
    "an optimizer's slots": lambda model: model.optimizer.build(model.trainable_variables),
    "a loss": lambda model: compiled(model, loss="mae"),
    "a new attribute": setting("dense", "note", keras.activations.relu),
}


@pytest.mark.parametrize("name", [*IN_THE_CONFIG, *ELSEWHERE])
def test_the_second_file_has(name, monkeypatch):
    change = (IN_THE_CONFIG | ELSEWHERE)[name]
    assert_shows(network(), change, monkeypatch, in_config=name in IN_THE_CONFIG)


@pytest.mark.only("jax", "tensorflow", "torch")
def test_the_second_file_has_a_frozen_variable_and_a_calls_argument(monkeypatch):
    inputs = keras.Input((4,))
    model = keras.Model(inputs, layers.Dropout(0.5)(layers.Dense(2)(inputs), training=True))
    arguments = model.layers[-1]._inbound_nodes[0].arguments
    assert_shows(model, lambda _: arguments.kwargs.update(training=False), monkeypatch)
    assert_shows(model, lambda _: setattr(model.weights[0], "trainable", False), monkeypatch)


def test_the_second_file_has_the_values_of_an_array_in_a_config(monkeypatch):
    value = np.zeros(2, "float32")
    model = functional(layers.Dense(2))
    model.layers[-1].bias_initializer = keras.initializers.Constant(value)
    assert_shows(model, lambda _: value.fill(1), monkeypatch)


@pytest.mark.only("tensorflow", "tf_keras")
def test_the_second_file_has_a_new_vocabulary(monkeypatch):
    model = functional(lookup := layers.IntegerLookup(vocabulary=[3, 4]), dtype="int64")

    def change(_):
        lookup.set_vocabulary([5, 6])
        # Keras 2's config goes on listing the one that the constructor was given.
        lookup.input_vocabulary = [5, 6]

    assert_shows(model, change, monkeypatch)


def test_the_second_file_has_the_name_that_a_users_class_is_registered_under(monkeypatch):
    class Twice(layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)

        def call(self, x):
            return 2 * x

        def get_config(self):
            return super().get_config()

    with keras.saving.custom_object_scope({}):
        register = keras.saving.register_keras_serializable("repeated_saves")
        assert_shows(functional(Twice()), lambda _: register(Twice), monkeypatch)
        del keras.saving.get_custom_objects()["repeated_saves>Twice"]


def test_an_unchanged_model_is_described_to_stock_keras_once_and_is_not_kept_alive(monkeypatch):
    model, calls = functional(layers.Dense(2)), []
    stock = frameworks.of(model).stock
    monkeypatch.setattr(stock, "config", lambda m, own=stock.config: calls.append(1) or own(m))
    assert saved(model) == saved(model)
    assert len(calls) == 1
    gone, key = weakref.ref(model), id(model)
    del model
    gc.collect()
    assert gone() is None
    assert key not in keras_view._last_configs


@pytest.mark.only("tensorflow", "tf_keras")
@pytest.mark.parametrize("kind", ["StringLookup", "IntegerLookup"])
def test_stock_keras_is_not_shown_a_vocabulary_that_has_been_replaced(path, kind):
    tokens = ["a", "b", "c"] if kind == "StringLookup" else [5, 6, 7]
    lookup = getattr(layers, kind)(vocabulary=tokens)
    inputs = keras.Input((1,), dtype="string" if kind == "StringLookup" else "int64")
    model = keras.Model(inputs, lookup(inputs))
    assert kerchive.save(model, path).stock_view == "model"
    lookup.set_vocabulary(tokens[::-1])
    assert kerchive.save(model, path).stock_view is None
    assert kerchive.load(path).layers[-1].get_vocabulary()[1:] == tokens[::-1]
