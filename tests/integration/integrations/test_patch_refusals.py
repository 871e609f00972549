"""Under `patch_keras`, stock Keras gets no file that kerchive refuses."""

import os
import types
import warnings
import zipfile

import h5py
import numpy as np
import pytest

import kerchive
from zoo.base import IS_KERAS3, X, assert_same, functional, keras, layers, mlp, values

pytestmark = pytest.mark.only("torch", "tf_keras")
load_model = keras.models.load_model


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def leaving_a_mark():
    return functional(layers.Lambda(lambda x: (open("ran", "w").close(), x)[1], output_shape=(4,)))


def save_quietly(model, name, **options):
    with warnings.catch_warnings(action="ignore"):
        model.save(name, **options)
    if os.path.exists("ran"):
        os.remove("ran")


@pytest.mark.parametrize("name", ["m.h5", "m.keras", *["folder"] * (not IS_KERAS3)])
def test_a_lambda_runs_only_with_consent(name):
    save_quietly(leaving_a_mark(), name)
    with kerchive.patch_keras():
        with pytest.raises(kerchive.TrustError, match="safe_mode=False"):
            load_model(name)
        assert not os.path.exists("ran")
        np.testing.assert_array_equal(load_model(name, safe_mode=False).predict_on_batch(X), X)


class KerasAlone(layers.Dense):
    """kerchive cannot build it, as it reads the config of its initialiser."""

    @classmethod
    def from_config(cls, config):
        if "kerchive" in repr(config["kernel_initializer"]):
            raise NotImplementedError("Only Keras's own configs")
        return cls(**config)


OWN = {"KerasAlone": KerasAlone}


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_keras_builds_a_harmless_file_that_kerchive_cannot(name):
    save_quietly(model := functional(KerasAlone(3), layers.BatchNormalization()), name)
    with pytest.raises(kerchive.RebuildError):
        kerchive.load(name, custom_objects=OWN, into="keras3" if IS_KERAS3 else "tf_keras")
    with kerchive.patch_keras():
        assert_same(values(load_model(name, OWN).weights), values(model.weights))


@pytest.mark.only("tf_keras")
def test_it_does_not_then_run_a_lambda_that_kerchive_had_replaced():
    save_quietly(model := functional(KerasAlone(4), *leaving_a_mark().layers[1:]), "m.h5")
    given = OWN | {model.layers[-1].name: lambda x: x}
    with kerchive.patch_keras(), pytest.raises(kerchive.TrustError, match="code stored"):
        load_model("m.h5", given)
    assert not os.path.exists("ran")


class BuiltByItsCall(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.inner = layers.Dense(2)

    def build(self, shape):
        pass

    def call(self, x):
        return self.inner(x)


@pytest.mark.only("torch")
def test_a_model_of_keras_that_lacks_a_stored_weight_is_not_returned():
    (model := BuiltByItsCall())(X)
    model.save("m.keras")
    given = {"BuiltByItsCall": BuiltByItsCall}
    assert load_model("m.keras", given).weights == []
    with kerchive.patch_keras(), pytest.raises(kerchive.MismatchError, match="restore"):
        load_model("m.keras", given)


def lead_outside(file, path):
    """Have a dataset take its bytes from another file."""
    np.full(100, 7, "float32").tofile("secret.bin")
    shape = file[path].shape
    del file[path]
    file.create_dataset(path, shape, "float32", external=[("secret.bin", 0, 400)])


def first_matrix(file):
    found = []
    file.visititems(
        lambda path, item: found.append(path) if getattr(item, "ndim", 0) == 2 else None
    )
    return found[0]


@pytest.mark.parametrize("name", ["m.h5", "m.weights.h5", "m.keras"])
def test_a_weight_is_never_read_from_another_file(name):
    model, inner = mlp(), "model.weights.h5" if name == "m.keras" else name
    (model.save_weights if "weights" in name else model.save)(name)
    if name == "m.keras":
        with zipfile.ZipFile(name) as archive:
            archive.extractall()
    with h5py.File(inner, "r+") as file:
        lead_outside(file, first_matrix(file))
    if name == "m.keras":
        with zipfile.ZipFile(name, "w") as archive:
            for member in ("config.json", "metadata.json", inner):
                archive.write(member)
    before = values(model.weights)
    with kerchive.patch_keras():
        for read in (load_model, model.load_weights):
            with pytest.raises(kerchive.FormatError, match="stored in another file"):
                read(name)
    assert_same(values(model.weights), before)


def test_nor_from_a_part_of_the_file_that_only_keras_would_look_at():
    (model := mlp()).save_weights("m.weights.h5")
    with h5py.File("m.weights.h5", "r+") as file:
        lead_outside(file, first_matrix(file))
        # So it passes for a classic file without weights.
        file.attrs["layer_names"] = np.array([], "S1")
    with kerchive.patch_keras(), pytest.raises(kerchive.FormatError, match="in another file"):
        model.load_weights("m.weights.h5")


@pytest.mark.only("torch")
def test_a_model_from_the_hub_passes_the_same_checks(monkeypatch):
    hub = types.SimpleNamespace(snapshot_download=lambda repo_id, **_: repo_id.partition("/")[2])
    monkeypatch.setattr(keras.src.saving.saving_lib, "huggingface_hub", hub)
    (model := mlp()).save("good", zipped=False)
    model.save("bad", zipped=False)
    with h5py.File("bad/model.weights.h5", "r+") as file:
        lead_outside(file, first_matrix(file))
    with kerchive.patch_keras():
        assert_same(values(load_model("hf://someone/good").weights), values(model.weights))
        with pytest.raises(kerchive.FormatError, match="stored in another file"):
            load_model("hf://someone/bad")


@pytest.mark.only("tf_keras")
def test_a_saved_model_needs_consent_if_its_graph_does_more_than_compute():
    import tensorflow as tf

    class Writing(layers.Layer):
        def call(self, x):
            tf.io.write_file("ran", "text")
            return x

    class Doubling(layers.Layer):
        def call(self, x):
            return 2 * x

    save_quietly(functional(Writing()), "writing")
    words = layers.StringLookup(vocabulary=["a", "b"])
    stack = words, layers.Embedding(3, 4), layers.GRU(3, dropout=0.5), Doubling()
    stack += layers.BatchNormalization(), lambda x: tf.reduce_sum(x[:, 1:], 1)
    save_quietly(model := functional(*stack, shape=(2,), dtype="string"), "plain")
    with kerchive.patch_keras():
        with pytest.raises(kerchive.TrustError, match="WriteFile"):
            load_model("writing")
        texts = tf.constant([["a", "c"]])
        np.testing.assert_allclose(load_model("plain")(texts), model(texts), rtol=1e-6)


@pytest.mark.only("tf_keras")
@pytest.mark.parametrize("name", ["m.h5", "m.keras", "folder"])
def test_tensorflows_own_activations_and_initialisers_need_no_consent(name):
    import tensorflow as tf

    dense = layers.Dense(2, tf.nn.leaky_relu, kernel_initializer=tf.random_normal_initializer())
    save_quietly(model := functional(dense, lambda x: tf.debugging.check_numerics(x, "x")), name)
    with kerchive.patch_keras():
        np.testing.assert_allclose(load_model(name)(X), model(X), rtol=1e-6)
