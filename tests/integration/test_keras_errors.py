"""Each message of docs/errors.md is provoked in stock Keras, and then the page's cure is run."""

import json
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest

import kerchive
import manual
from places import OLD_FILES, SUPPORT
from zoo.base import keras, layers

pytestmark = pytest.mark.only("tensorflow")
CURES = dict(re.findall(r"^### ([^\n]+)\n.*?^```py\n(.*?)^```", manual.page("errors"), re.M | re.S))
X = np.float32([[1, 2], [3, 5]])
CASES = []


def provokes(message):
    """A case yields the stock call that fails with the names for the cure, and checks the rest."""
    return lambda case: CASES.append(pytest.param(message, case, id=case.__name__)) or case


class MyLayer(layers.Layer):
    def __init__(self, factor, **options):
        super().__init__(**options)
        self.factor = factor

    def call(self, x):
        return x * self.factor


def network(*parts):
    return keras.Sequential([keras.Input((2,)), layers.Dense(2, name="body"), *parts])


def stock_load(name, **options):
    return lambda: keras.models.load_model(name, **options)


def assert_same(found, expected):
    np.testing.assert_allclose(found(X), expected(X), rtol=1e-6)


def edit_config(name, edit):
    with h5py.File(name, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        edit(config["config"]["layers"][-1]["config"], file.attrs)
        file.attrs["model_config"] = json.dumps(config)


def old_file(message, name):
    def case():
        shutil.copy(OLD_FILES / name, target := "model" + Path(name).suffix)
        names = yield stock_load(target), {}
        recorded = np.load((OLD_FILES / name).with_suffix(".npz"))
        np.testing.assert_allclose(names["model"](recorded["x0"]), recorded["y0"], atol=1e-4)

    CASES.append(pytest.param(message, case, id=name))


old_file("Unknown layer: 'TFOpLambda'", "tf28_tile_dynamic.h5")
old_file("Unrecognized keyword arguments", "tf215_bilstm.h5")
old_file("Could not deserialize class 'Functional'", "tf215_adam_zip.keras")
old_file(
    "Argument `name` must be a string and cannot contain character `/`", "tf215_slash_names.h5"
)


@provokes("bad marshal data")
def a_lambda_of_another_python():
    (model := network(layers.Lambda(lambda x: x / 127.5 - 1.0))).save("model.h5")
    code = json.loads((SUPPORT / "lambdas" / "bytecode.json").read_text())["3.8"]["arithmetic"]
    edit_config("model.h5", lambda config, _: config["function"]["config"].update(code=code))
    assert_same((yield stock_load("model.h5", safe_mode=False), {})["model"], model)


@provokes("Requested the deserialization of a `Lambda` layer")
def a_lambda():
    (model := network(layers.Lambda(lambda x: x * 2))).save("model.keras")
    assert_same((yield stock_load("model.keras"), {})["model"], model)


@provokes("File format not supported")
def a_saved_model():
    shutil.copytree(SUPPORT / "legacy" / "from_tensorflow" / "saved_model", "saved_model")
    model = (yield stock_load("saved_model"), {})["model"]
    stored = kerchive.open("saved_model").tensors.values()
    assert any(np.array_equal(model.get_weights()[0], tensor) for tensor in stored)


@provokes("Unrecognized keyword arguments")
def a_newer_keras():
    def from_the_future(config, attributes):
        config["future_config"], attributes["keras_version"] = None, "3.99.0"

    (model := network()).save("model.h5")
    edit_config("model.h5", from_the_future)
    assert_same((yield stock_load("model.h5"), {})["model"], model)


@provokes("Could not locate class")
def a_class_of_ours():
    (model := network(MyLayer(3.0))).save("model.keras")
    assert_same((yield stock_load("model.keras"), {})["model"], model)


@provokes("Please ensure the file is an accessible `.keras` zip file")
def a_renamed_file():
    (model := network()).save("model.h5")
    Path("model.h5").rename("model.keras")
    assert_same((yield stock_load("model.keras"), {})["model"], model)


@provokes("No model config found in the file")
def weights_alone():
    (model := network()).save_weights("model.weights.h5")
    assert_same((yield stock_load("model.weights.h5"), {"model": network()})["model"], model)


@provokes("Layer count mismatch when loading weights")
def another_layer():
    (model := network()).save("model.h5")
    longer = network(layers.Dense(3, name="head"))
    yield lambda: longer.load_weights("model.h5"), {"model": longer}
    assert_same(longer.get_layer("body"), model)


@provokes("Unable to create group (name already exists)")
def layers_of_one_name():
    class Twins(keras.Model):
        def __init__(self):
            super().__init__()
            self.a, self.b = layers.Dense(2, name="twin"), layers.Dense(2, name="twin")

        def call(self, x):
            return self.a(x) - self.b(x)

    (model := Twins())(X)
    yield lambda: model.save("model.h5"), {"model": model}
    assert_same(kerchive.load("model.h5", custom_objects={"Twins": Twins}), model)


@provokes("must override `get_config()`")
def an_array_as_an_argument():
    model = network(MyLayer(np.float32([2, 3])))
    loaded = (yield lambda: model.save("model.keras"), {"model": model})["model"]
    assert loaded is not model
    assert_same(loaded, model)


@provokes("Invalid filepath extension for saving")
def a_folder():
    import tensorflow as tf

    model = network()
    model(X)
    yield lambda: model.save("saved_model"), {"model": model}
    exported = tf.saved_model.load("saved_model")
    assert_same(exported.serve, model)


@provokes("file signature not found")
def a_pointer():
    Path("model.h5").write_text("version https://git-lfs.github.com/spec/v1\nsize 3\n")
    with pytest.raises(kerchive.FormatError, match="git lfs pull"):
        yield stock_load("model.h5"), {}


@pytest.mark.parametrize(("message", "case"), CASES)
def test_stock_keras_gives_the_message_and_the_cure_works(message, case, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    steps = case()
    stock_call, given = next(steps)
    with pytest.raises((ValueError, TypeError, OSError, NotImplementedError)) as raised:
        stock_call()
    # Newer releases of HDF5 add that word.
    assert message in " ".join(str(raised.value).replace("synchronously", "").split())

    names = {"kerchive": kerchive, "MyLayer": MyLayer, **given}
    with pytest.raises(StopIteration):
        try:
            exec(CURES[message], names)
        except kerchive.KerchiveError as error:
            steps.throw(error)
        else:
            steps.send(names)


def test_every_message_has_a_case():
    assert {case.values[0] for case in CASES} == set(CURES)
