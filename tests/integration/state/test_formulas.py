"""Our own stored lambdas need no consent if they only compute."""

import math
import types
from pathlib import Path

import numpy as np
import pytest
from lambdas import functions

import crafting
import kerchive
from legacy.references import assert_predicts
from zoo.base import X, Y, assert_same, compiled, functional, keras, layers

pytestmark = pytest.mark.thorough("jax", "tensorflow")
SETTINGS = types.SimpleNamespace(gain=3.0, unused="text")
TABLE = {"shift": np.array([1, 2, 3, 4], "float32")}


def halved(x):
    half = x / 2
    return x - half


def network():
    root = math.sqrt(2)
    model = functional(
        layers.Lambda(lambda x: x * SETTINGS.gain - TABLE["shift"][:1].shape[0]),
        layers.Lambda(lambda x, by, power=2: halved(x) ** power * by / root, arguments={"by": 3}),
        layers.Dense(2, lambda x: keras.activations.tanh(x) * math.pi),
    )
    return compiled(model, loss=lambda wanted, found: abs(wanted - found))


def test_they_give_what_the_original_gave_and_train_alike(path, tmp_path):
    kerchive.save(model := network(), path)
    assert not kerchive.open(path).needs_trust
    kerchive.save(kerchive.load(path), again := tmp_path / "again.h5")
    assert not kerchive.diff(path, again)
    copy = kerchive.load(again)
    assert not kerchive.restore(copy, path).other_settings
    for each in model, copy:
        each.train_on_batch(X, Y)
    assert_same([copy.predict_on_batch(X)], [model.predict_on_batch(X)])


@pytest.mark.parametrize("consent", [{}, {"run_code": True}])
def test_one_without_source_loads_under_another_python(path, consent):
    kerchive.save(functional(layers.Lambda(eval("lambda x: x * k", {"k": 4}))), path)
    with crafting.editing(path) as manifest:
        manifest["writer"]["python"] = "3.4.0"
    assert_same([kerchive.load(path, **consent).predict_on_batch(X)], [X * 4])


def test_a_name_that_is_not_the_library_it_looks_like_needs_consent(path):
    math = types.SimpleNamespace(sqrt=lambda n: -n)
    kerchive.save(functional(layers.Lambda(lambda x: x * math.sqrt(4))), path)
    assert kerchive.open(path).needs_trust.run_code
    with pytest.raises(kerchive.TrustError):
        kerchive.load(path)
    assert_same([kerchive.load(path, run_code=True).predict_on_batch(X)], [X * -4])


def test_stock_keras_opens_the_archive_of_a_loaded_one(path, tmp_path):
    kerchive.save(functional(layers.Lambda(lambda x: x / 4 - 1, output_shape=(4,))), path)
    kerchive.save(kerchive.load(path), archive := tmp_path / "model.keras")
    stock = keras.models.load_model(archive, safe_mode=False)
    assert_same([stock.predict_on_batch(X)], [X / 4 - 1])


@pytest.mark.only("tf_keras")
def test_a_lambda_of_tf_keras_needs_none_there_or_in_keras_3(path):
    written = Path(functions.__file__).with_name("written")
    given, expected = {"latent_dim": 3}, dict(np.load(written / "siamese.npz"))
    model = kerchive.load(written / "siamese.h5", into="tf_keras", custom_objects=given)
    kerchive.save(model, path)
    for each in model, kerchive.load(path), kerchive.load(path, into="keras3"):
        assert_predicts(each, expected)
