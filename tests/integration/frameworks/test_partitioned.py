"""Variables that a partitioner has cut up, as ParameterServerStrategy's does, are stored whole."""

import contextlib

import numpy as np
import pytest

import kerchive
from golden import V2
from zoo.base import keras, layers

pytestmark = pytest.mark.only("tf_keras")
X, Y = np.array([[0, 3, 7]]), np.ones((1, 3, 2))


def partitioner(count):
    import tensorflow as tf
    from tensorflow.python.distribute.sharded_variable import ShardedVariable

    def cut(create, **given):
        if len(given.get("shape") or ()) < 2:
            return create(**given)
        rows = enumerate(tf.split(given["initial_value"](), count))
        parts = [{"initial_value": r, "shape": r.shape, "name": f"part_{n}"} for n, r in rows]
        return ShardedVariable([create(**given | part) for part in parts], name=given["name"])

    return tf.variable_creator_scope(cut) if count > 1 else contextlib.nullcontext()


def network(count, optimizer=None):
    with partitioner(count):
        parts = layers.Embedding(8, 4, name="table"), layers.Dense(2, name="head")
        model = keras.Sequential([keras.Input((3,), dtype="int32"), *parts])
    model.compile(optimizer or "sgd", "mse", run_eagerly=True)
    return model


@pytest.mark.parametrize("is_legacy", [False, True])
def test_it_trains_on_with_another_partitioner_or_none(path, is_legacy):
    adam = (keras.optimizers.legacy if is_legacy else keras.optimizers).Adam
    (model := network(2, adam(0.1))).train_on_batch(X, Y)
    kerchive.save(model, path)
    kerchive.restore(in_four := network(4, adam()), path)
    with partitioner(2):
        alike = kerchive.load(path)
    copies = [in_four, alike, kerchive.load(path)]
    assert [len(copy.weights) for copy in copies] == [9, 5, 3]
    model.train_on_batch(X, Y)
    for copy in copies:
        copy.train_on_batch(X, Y)
        np.testing.assert_allclose(copy(X), model(X), atol=1e-6)


def test_stock_keras_gets_each_variable_whole(path):
    (model := network(2, keras.optimizers.Adam(0.1))).train_on_batch(X, Y)
    assert kerchive.save(model, path).stock_view == "model"
    np.testing.assert_array_equal(keras.models.load_model(path)(X), model(X))


def test_the_parts_that_a_release_stored_are_joined():
    kerchive.restore(model := network(2), V2 / "partitioned.h5")
    np.testing.assert_array_equal(model.layers[0].embeddings[:], np.arange(32).reshape(8, 4))
    np.testing.assert_array_equal(model.layers[1].kernel[:], -np.arange(8).reshape(4, 2))
