"""Stock Keras gets from our file what it gets from its own, and never a model that is wrong."""

import json
import random
import warnings

import colleague
import h5py
import numpy as np
import pytest
from click.testing import CliRunner
from colleague import Block, BuiltPositions, Forgetful, GivenTable, Positions, RandomFeatures

import forks
import kerchive
from kerchive.cli.app import app
from zoo.base import FLAVOUR, IS_KERAS3, X, Y, compiled, functional, keras, layers, to_numpy

pytestmark = pytest.mark.thorough("jax", "tensorflow")


def ending_in_dense(*first, **options):
    model = functional(*first, layers.Dense(2))
    compiled(model, **options).train_on_batch(X, Y)
    return model


def content(file):
    """All that Keras's own file has: attributes with their types, and datasets."""
    found = {}

    def add(item, path):
        for name, value in item.attrs.items():
            kind = item.attrs.get_id(name).dtype
            found[f"{path} {name}"] = (
                np.asarray(value).tolist(),
                kind,
                h5py.check_string_dtype(kind),
            )
        if isinstance(item, h5py.Dataset):
            found[path] = item[()].tolist(), item.dtype
            return
        for name in item.keys() - {"kerchive"}:
            add(item[name], f"{path}/{name}")

    with h5py.File(file) as opened:
        add(opened, "")
    return found


def test_the_file_has_what_keras_writes(tmp_path):
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(4), layers.BatchNormalization()])
    name = "block/dense" if FLAVOUR == "tf_keras" else "größe"
    stack = Positions(), inner, layers.Reshape((2, 2)), layers.GRU(3), layers.Dense(2, name=name)
    model = ending_in_dense(*stack, loss=keras.losses.Huber())
    kerchive.save(model, tmp_path / "ours.h5")
    model.save(tmp_path / "keras.h5")
    assert content(tmp_path / "ours.h5") == content(tmp_path / "keras.h5")
    assert "/optimizer_weights weight_names" in content(tmp_path / "ours.h5")


@pytest.mark.only("tf_keras")
def test_save_weights_has_what_keras_writes(tmp_path):
    model = functional(Positions(), GivenTable(X[0]), layers.Dense(2))
    model.save_weights(tmp_path / "keras.h5")
    with kerchive.patch_keras():
        model.save_weights(tmp_path / "ours.h5")
    assert content(tmp_path / "keras.h5").items() <= content(tmp_path / "ours.h5").items()


def test_a_colleague_predicts_and_trains_on(tmp_path):
    models = {
        "table": ending_in_dense(Positions(), BuiltPositions(), metrics=["mae"]),
        "no config": ending_in_dense(Block(3, gain=3.0), Forgetful()),
        "lambda": ending_in_dense(layers.Lambda(lambda x: x / 255, output_shape=(4,))),
        "operations": ending_in_dense(lambda x: x[:, 1:] * 2),
        "axes": ending_in_dense(layers.Reshape((2, 2)), layers.Softmax([1, 2]), layers.Flatten()),
        "tuple": ending_in_dense(colleague.NeedsTuple((1, 2))),
        "own loss": ending_in_dense(loss=colleague.OwnLoss()),
        "frozen": ending_in_dense(first := Block(3), backbone := functional(Block(2))),
    }
    first.trainable = backbone.trainable = False
    plain = functional(colleague.Annealed(), layers.Dense(2))
    models["own step"] = compiled(colleague.OwnStep(plain.input, plain.output))
    for name, model in models.items():
        report = kerchive.save(model, tmp_path / f"{name}.h5")
        assert report.stock_view == "model", report
    models["patched"] = ending_in_dense(loss=colleague.OwnLoss())
    with kerchive.patch_keras():
        models["patched"].save(tmp_path / "patched.h5")
    forks.run("-m", "colleague", tmp_path)
    for name, model in models.items():
        found = np.load(tmp_path / f"{name}.npz")
        np.testing.assert_allclose(found["predictions"], to_numpy(model(X)), 1e-6, err_msg=name)
        # The colleague does not have that loss, and opens the file all the same.
        assert ("loss" in found) == (name != "own loss")
        if name in ("table", "patched"):
            np.testing.assert_allclose(found["loss"], model.test_on_batch(X, Y), 1e-6)
            if not IS_KERAS3:
                model.train_on_batch(X, Y)
                np.testing.assert_allclose(found["trained"], to_numpy(model(X)), 1e-6)


def test_under_the_patch_a_class_brings_what_its_constructor_makes(path):
    model = functional(Block(3))
    with kerchive.patch_keras():
        model.save(path)
        with pytest.raises(kerchive.TrustError, match="Block"):
            keras.models.load_model(path)
        with pytest.warns(kerchive.FormatWarning, match="Positions"):
            loaded = keras.models.load_model(path, {"Block": Block})
    np.testing.assert_array_equal(to_numpy(loaded(X)), to_numpy(model(X)))


def changed(layer, **attributes):
    model = functional(layer, layers.Dense(2))
    for name, value in attributes.items():
        setattr(layer, name, value)
    return model


def with_another_activation():
    model = changed(block := Block(3))
    block.inner.layers[0].activation = keras.activations.relu
    return model


MISLEADING = {
    "a random table": (lambda: changed(RandomFeatures()), None),
    "a table that was replaced": (lambda: changed(Positions(), table=X[0]), None),
    "a built table that was replaced": (lambda: changed(BuiltPositions(), table=X[0]), None),
    "a random list": (lambda: changed(colleague.RandomList()), None),
    "an annealed number": (lambda: changed(colleague.Annealed(), temperature=0.2), "weights"),
    "an attribute that was changed": (lambda: changed(Block(3), half_gain=4.0), "weights"),
    "a part that was changed": (with_another_activation, "weights"),
    "an argument that the config leaves out": (lambda: changed(Forgetful(2.0)), "weights"),
}


@pytest.mark.parametrize("kind", MISLEADING)
def test_what_would_predict_otherwise_is_withheld_and_the_patch_says_so(path, kind):
    make, support = MISLEADING[kind]
    model = make()
    number = int(layers.Dense(1).name.partition("_")[2])
    states = random.getstate(), np.random.get_state()
    assert kerchive.save(model, path).stock_view == support
    np.testing.assert_equal((random.getstate(), np.random.get_state()), states)
    assert layers.Dense(1).name == f"dense_{number + 1}"
    with kerchive.patch_keras(), pytest.warns(kerchive.FormatWarning, match="without kerchive"):
        model.save(path)
    with h5py.File(path) as file:
        assert "model_config" not in file.attrs
        assert ("model_weights" in file) == (support is not None)


def test_a_constructor_that_changes_the_script_is_not_run_by_a_save(path):
    generator, registry = np.random.default_rng(0), []

    class Drawing(Positions):
        def build(self, shape):
            generator.random()

    class Registering(Positions):
        def build(self, shape):
            registry.append(self)

    class Counting(Positions):
        count = 0

        def build(self, shape):
            type(self).count += 1

    for cls in Drawing, Registering, Counting:
        model = functional(cls())
        before = generator.bit_generator.state, len(registry), Counting.count
        assert kerchive.save(model, path).stock_view is None, cls
        assert (generator.bit_generator.state, len(registry), Counting.count) == before


@pytest.mark.only("torch")
def test_a_file_whose_weights_were_deleted_gives_no_model_without_them(tmp_path):
    model = ending_in_dense()
    for save in kerchive.save, keras.Model.save:
        save(model, path := tmp_path / "model.h5")
        with h5py.File(path, "r+") as file:
            del file["model_weights"]
        with kerchive.patch_keras(), pytest.raises(kerchive.FormatError):
            keras.models.load_model(path)


def test_a_table_is_compared_again_at_each_save(path):
    model = functional(layer := Positions())
    assert kerchive.save(model, path).stock_view == "model"
    layer.table[0] = 5
    assert kerchive.save(model, path).stock_view is None


@pytest.mark.only("torch")
def test_the_view_is_made_without_importing_tensorflow(path):
    program = """if True:
        import sys, kerchive
        from zoo.base import compiled, functional, keras
        optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 5))
        model = functional(keras.layers.Dense(2, "relu"))
        compiled(model, optimizer, metrics=["mae"])
        print(kerchive.save(model, sys.argv[1]).notes, "tensorflow" in sys.modules)
    """
    assert forks.run("-c", program, path).strip() == "() False"


def test_an_argument_that_is_a_credential_stays_out_of_the_config(path):
    class Client(layers.Layer):
        def __init__(self, api_key, **options):
            super().__init__(**options)

        def call(self, x):
            return x

    kerchive.save(functional(Client(api_key="sk-0123456789abcdefghij")), path)
    assert b"0123456789abcdefghij" not in path.read_bytes()


def test_what_a_lambda_holds_and_does_not_use_stays_out_of_the_config(path):
    settings = {"gain": 2.0, "patients": ["Ada Example"]}
    kerchive.save(functional(layers.Lambda(lambda x: x * settings["gain"], (4,))), path)
    assert b"Ada Example" not in path.read_bytes()


@pytest.mark.only("torch", "tf_keras")
def test_a_stateful_rnn_and_a_nested_normalisation_come_as_from_keras(tmp_path):
    (normalization := layers.Normalization()).adapt(5 * X + 1)
    inner = keras.Sequential([keras.Input((4,), batch_size=8), normalization])
    stack = inner, layers.Reshape((2, 2)), layers.LSTM(2, stateful=True)
    model = functional(*stack, batch_size=8)
    first = to_numpy(model(X))
    kerchive.save(model, tmp_path / "ours.h5")
    np.testing.assert_allclose(to_numpy(keras.models.load_model(tmp_path / "ours.h5")(X)), first)


def test_an_open_hdf5_file_gets_the_view_and_keeps_what_is_the_users(path):
    first, second = functional(layers.Dense(2)), functional(layers.Dense(3))
    with h5py.File(path, "w") as file:
        kerchive.save(first, file, architecture=False)
        assert kerchive.save(second, file).stock_view == "model"
        assert set(file) == {"kerchive", "model_weights"}
        file.create_group("theirs").attrs["backend"] = "their own"
        assert kerchive.save(first, file["theirs"]).stock_view is None
        assert file["theirs"].attrs["backend"] == "their own"
    np.testing.assert_array_equal(to_numpy(keras.models.load_model(path)(X)), to_numpy(second(X)))


@pytest.mark.only("torch", "tf_keras")
def test_an_edit_of_the_config_is_named_and_any_other_is_passed_over(path):
    model = functional(layers.Dense(2, "tanh"))
    kerchive.save(model, path)
    with h5py.File(path, "r+") as file:
        file.attrs["owner"] = "a colleague"
    with warnings.catch_warnings(action="error", category=kerchive.FormatWarning):
        kerchive.load(path)
    with h5py.File(path, "r+") as file:
        file.attrs["model_config"] = file.attrs["model_config"].replace("tanh", "relu")
    with pytest.warns(kerchive.FormatWarning, match="model_config"):
        assert kerchive.load(path).layers[1].activation is keras.activations.tanh
    with pytest.raises(kerchive.CorruptError, match="model_config"):
        kerchive.verify(path)
    with kerchive.patch_keras(), pytest.warns(kerchive.FormatWarning, match="model_config"):
        assert keras.models.load_model(path).layers[1].activation is keras.activations.relu
    with kerchive.patch_keras():
        (other := functional(layers.Dense(2, "tanh"))).load_weights(path)
    np.testing.assert_array_equal(to_numpy(other(X)), to_numpy(model(X)))
    # The way out that the warning names.
    with h5py.File(path, "r+") as file:
        del file["kerchive"]
    assert kerchive.load(path).layers[1].activation.__name__ == "relu"


def inspected(path):
    facts = json.loads(CliRunner().invoke(app, ["inspect", "--json", str(path)]).stdout)
    return facts["stock_view"], facts["stock_needs"]


@pytest.mark.only("torch", "tf_keras")
@pytest.mark.parametrize("save", [kerchive.save, keras.Model.save])
def test_inspect_says_what_stock_keras_needs(path, save):
    save(ending_in_dense(layers.Dropout(0.5), metrics=["accuracy"]), path)
    assert inspected(path) == ("model", [])
    save(functional(Positions(), layers.Lambda(lambda x: x, output_shape=(4,))), path)
    lambdas = ["safe_mode=False, on the Python that wrote its lambdas"] * IS_KERAS3
    assert inspected(path) == ("model", ["custom_objects for Positions", *lambdas])
    is_ours = save is kerchive.save
    save(ending_in_dense(loss=colleague.OwnLoss()), path)
    assert inspected(path)[1] == ["compile=False or custom_objects for OwnLoss"] * (not is_ours)
    save(functional(lambda x: x / 255), path)
    assert inspected(path) == ("weights" if IS_KERAS3 and not is_ours else "model", [])
