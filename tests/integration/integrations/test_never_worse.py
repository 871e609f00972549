"""Programs that work with stock Keras, and so must work under `patch_keras`."""

import copy
import json
import os
import pickle
import types
import uuid
import warnings

import h5py
import numpy as np
import pytest

import kerchive
from places import OLD_FILES
from zoo.base import IS_KERAS3, X, Y, assert_same, compiled, functional, keras, layers, mlp, values

pytestmark = pytest.mark.only("torch", "tf_keras")
load_model, model_from_json = keras.models.load_model, keras.models.model_from_json


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def patch():
    with kerchive.patch_keras():
        yield


def negated(x):
    return -x


def seven(y_true, y_pred):
    return y_pred * 0 + 7


@pytest.mark.parametrize(("name", "is_scoped"), [("m.h5", 0), ("m.h5", 1), ("m.keras", 0)])
def test_a_custom_object_replaces_a_function_of_keras_where_it_does_in_stock(name, is_scoped):
    given = {"relu": negated, "mean_squared_error": seven, "mean_absolute_error": seven}
    model = functional(layers.Dense(2, "relu"))
    model.compile("adam", "mean_squared_error", metrics=["mean_absolute_error"])
    model.train_on_batch(X, Y)

    def outcome():
        model.save(name)
        with keras.utils.custom_object_scope(given if is_scoped else {}):
            twin = load_model(name, {} if is_scoped else given)
            return [twin.predict_on_batch(X), twin.evaluate(X, Y, verbose=0)]

    expected = outcome()
    with kerchive.patch_keras(), warnings.catch_warnings():
        warnings.simplefilter("error", kerchive.FormatWarning)
        assert_same(*([*map(np.array, each)] for each in (outcome(), expected)))


def test_the_usual_cure_for_keras_3_not_finding_mse_does_no_harm(patch):
    model = mlp()
    model.compile("adam", "mse", metrics=["mse"])
    model.train_on_batch(X, Y)
    model.save("m.h5")
    twin = load_model("m.h5", {"mse": keras.losses.MeanSquaredError()})
    assert_same(values(twin.optimizer.variables), values(model.optimizer.variables))


def test_preprocess_input_needs_no_consent_but_a_download_does(patch):
    prepare = layers.Lambda(keras.applications.mobilenet_v2.preprocess_input)
    (model := functional(prepare)).save("m.h5")
    assert_same([load_model("m.h5").predict_on_batch(X + 0)], [model.predict_on_batch(X + 0)])
    symbols = kerchive.frameworks.of(model).symbols
    assert symbols.harmless("keras.applications.mobilenet_v2", "decode_predictions") is None


@pytest.mark.parametrize("name", ["tf28_partly_frozen_nested", "tf20_hard_sigmoid_rnn"])
def test_an_old_pair_of_json_and_weights_opens(patch, name):
    with h5py.File(file := OLD_FILES / f"{name}.h5") as stored:
        config = json.loads(stored.attrs["model_config"])
    model = model_from_json(json.dumps(config | {"keras_version": "2.8.0"}))
    model.load_weights(file)
    whole = kerchive.load(file, into="keras3" if IS_KERAS3 else "tf_keras")
    assert_same(values(model.weights), values(whole.weights))


def test_model_from_json_starts_as_stock_does_and_needs_consent_for_code():
    text = mlp().to_json()
    keras.utils.set_random_seed(1)
    expected = values(model_from_json(text).weights)
    code = functional(layers.Lambda(lambda x: x * 2, output_shape=(4,))).to_json()
    with kerchive.patch_keras():
        keras.utils.set_random_seed(1)
        assert_same(values(model_from_json(text).weights), expected)
        with pytest.raises(kerchive.TrustError):
            model_from_json(code)
        with pytest.raises(json.JSONDecodeError):
            model_from_json("{")
    with kerchive.patch_keras(run_code=True):
        assert_same([model_from_json(code).predict_on_batch(X)], [2 * X])


class Logging(layers.Layer):
    """kerchive cannot record its open file. Keras makes it again from its arguments."""

    def __init__(self, **options):
        super().__init__(**options)
        self.log = open(os.devnull, "w")  # noqa: SIM115

    def call(self, x):
        return 2 * x


def test_keras_writes_what_kerchive_cannot_record(patch):
    model, url = functional(Logging(), layers.Dense(2)), f"memory://{uuid.uuid4()}/m.h5"
    with keras.utils.custom_object_scope({"Logging": Logging}):
        with pytest.warns(kerchive.FormatWarning, match="stock Keras's.*cannot be recorded"):
            model.save(url)
        with pytest.warns(kerchive.FormatWarning, match="The pickle is stock Keras's"):
            twins = [load_model(url), copy.deepcopy(model)]
    for twin in twins:
        assert_same([twin.predict_on_batch(X)], [model.predict_on_batch(X)])


def test_a_failure_of_keras_keeps_its_kind(patch):
    class Refusing(layers.Dense):
        def save_own_variables(self, store):
            raise NotImplementedError

    with pytest.raises(NotImplementedError) as caught:
        functional(Refusing(2)).save("m.keras")
    assert isinstance(pickle.loads(pickle.dumps(caught.value)), kerchive.UnsavableError)


@pytest.mark.only("torch")
def test_a_gate_is_no_changed_setting():
    source = keras.Input((2, 4))
    attention = layers.MultiHeadAttention(1, 2, use_gate=True)
    kerchive.save(model := keras.Model(source, attention(source, source)), "m.h5")
    x = X[:2].reshape(1, 2, 4)
    assert_same([kerchive.load("m.h5").predict_on_batch(x)], [model.predict_on_batch(x)])


@pytest.mark.only("torch")
def test_a_distiller_needs_no_consent():
    parts = {"teacher": mlp(), "student": mlp()}
    losses = keras.distillation.LogitsDistillation(temperature=2.0)
    (model := keras.distillation.Distiller(**parts, distillation_losses=losses))(X)
    model.save("m.keras")
    with kerchive.patch_keras():
        assert load_model("m.keras").distillation_losses[0].temperature == 2.0


class Doubler(layers.Layer):
    def __init__(self, **options):
        super().__init__(**options)

    def call(self, x):
        return 2 * x

    def get_config(self):
        return super().get_config()


@pytest.mark.only("tf_keras")
def test_keras_3_opens_a_file_of_tf_keras_with_a_ported_layer(patch):
    import keras as keras3

    class Ported(keras3.layers.Layer):
        call = Doubler.call

    (old := functional(layers.Dense(2), Doubler())).save("m.h5")
    with pytest.warns(kerchive.FormatWarning, match="stock Keras's"):
        new = keras3.models.load_model("m.h5", {"Doubler": Ported})
    np.testing.assert_allclose(new.predict_on_batch(X), old(X), atol=1e-6)
    with pytest.raises(kerchive.TrustError, match="Doubler"):
        keras3.models.load_model("m.h5")


@pytest.mark.only("tf_keras")
@pytest.mark.parametrize("name", ["m.h5", "m.keras", "folder"])
def test_tensorflows_own_file_systems(patch, name):
    model, other, url = mlp(), mlp(), f"ram://{uuid.uuid4()}/{name}"
    other.save(url, save_traces=False)
    model.save(url, save_traces=False)
    other.load_weights(url)
    for twin in (load_model(url), other):
        assert_same(values(twin.weights), values(model.weights))
    with pytest.raises(OSError):
        load_model(f"{url}-absent")
    assert os.listdir() == []


@pytest.mark.only("tf_keras")
def test_a_file_on_one_of_those_passes_the_same_checks():
    model, url = (
        functional(layers.Lambda(lambda x: x * 2 if x is not None else x)),
        f"ram://{uuid.uuid4()}",
    )
    model.save(url, save_traces=False)
    with kerchive.patch_keras(), pytest.raises(kerchive.TrustError):
        load_model(url)


@pytest.mark.only("tf_keras")
def test_graph_mode(patch):
    import tensorflow as tf

    (eager := mlp()).save("eager.h5")
    expected = eager.get_weights()
    with tf.Graph().as_default(), tf.compat.v1.Session():
        model = load_model("eager.h5")
        model.save(url := f"memory://{uuid.uuid4()}/m.h5")
        model.save_weights("weights.h5")
        assert_same(load_model(url).get_weights(), expected)
        for name in ("weights.h5", "eager.h5"):
            (other := mlp()).load_weights(name)
            assert_same(other.get_weights(), expected)
        functional(layers.Lambda(lambda x: x * 2 if x is not None else x)).save("code.h5")
        with pytest.raises(kerchive.TrustError):
            load_model("code.h5")


@pytest.mark.only("tf_keras")
def test_an_open_file_that_stock_keras_wrote():
    with h5py.File("none", "w", driver="core", backing_store=False) as file:
        (model := mlp()).save(file)
        with kerchive.patch_keras():
            assert_same(values(load_model(file).weights), values(model.weights))


@pytest.mark.only("tf_keras")
def test_model_checkpoint_replaces_a_remote_saved_model(patch):
    model, url = compiled(functional(layers.Dense(2))), f"memory://{uuid.uuid4()}/latest"
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint(url)])
    assert_same(values(load_model(url).weights), values(model.weights))


@pytest.mark.only("tf_keras")
@pytest.mark.parametrize("has_argument", [False, True])
def test_a_subclass_of_a_wrapper_that_names_its_own_function(patch, has_argument):
    class Seven(keras.metrics.MeanMetricWrapper):
        def __init__(self, name="seven", dtype=None):
            super().__init__(seven, name, dtype)

    class Other(keras.metrics.MeanMetricWrapper):
        def __init__(self, function):
            super().__init__(function, "seven")

    model = mlp()
    model.compile("adam", "mse", metrics=[Other(seven) if has_argument else Seven()])
    model.save("m.h5")
    twin = load_model(
        "m.h5", {"Other": Other, "seven": seven} if has_argument else {"Seven": Seven}
    )
    assert twin.metrics_names == model.metrics_names == ["loss", "seven"]
    assert twin.evaluate(X, Y, verbose=0)[1] == 7


@pytest.mark.parametrize("workers", [1, 2])
def test_a_load_starts_again_if_another_workers_save_replaces_the_file(patch, monkeypatch, workers):
    (model := mlp()).save("m.h5")
    failures = [kerchive.ChangedError("m.h5 was replaced")]

    def load(*args, **options):
        if failures:
            raise failures.pop()
        return kerchive.load(*args, **options)

    monkeypatch.setattr("kerchive.integrations.keras_loads.load", load)
    if workers == 1:
        with pytest.raises(kerchive.ChangedError):
            load_model("m.h5")
        return
    store = types.SimpleNamespace(client=object(), rank=1, size=workers)
    monkeypatch.setattr("kerchive.frameworks.kv_store.detect", lambda: store)
    assert_same(values(load_model("m.h5").weights), values(model.weights))
