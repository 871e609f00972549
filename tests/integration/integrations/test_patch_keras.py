"""Keras's own calls under `patch_keras`."""

import copy
import io
import os
import pickle
import warnings
import zipfile

import numpy as np
import pytest

import flavours
import forks
import kerchive
from zoo import trips
from zoo.base import (
    CASES,
    IS_KERAS3,
    X,
    Y,
    assert_same,
    compiled,
    differ,
    functional,
    keras,
    layers,
    mlp,
    values,
)

ONE_OF_EACH = pytest.mark.only("torch", "tf_keras")
load_model = keras.models.load_model
HARD = ["accumulating_wrapper", "tile_by_the_batch_size", "lambdas"]


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def patch():
    with kerchive.patch_keras() as patch:
        yield patch


@pytest.fixture
def url(tmp_path):
    return f"memory://{tmp_path.name}/deep"


def trained(model=None):
    model = compiled(model or mlp())
    model.train_on_batch(X, Y)
    return model


def named(*names, last=2):
    sizes = [4] * (len(names) - 1) + [last]
    stack = (layers.Dense(size, name=name) for name, size in zip(names, sizes, strict=True))
    return functional(*stack)


class Shift(layers.Layer):
    """Stock Keras's files have no place for its array."""

    def __init__(self, **options):
        super().__init__(**options)
        self.offset = np.random.default_rng().normal(size=4).astype("float32")

    def call(self, x):
        return x + self.offset


@pytest.mark.parametrize("name", [name for name in HARD if name in CASES])
@pytest.mark.thorough("jax", "tensorflow")
def test_a_hard_model_trains_on_alike_after_save_pickle_and_deepcopy(patch, name):
    case = CASES[name]
    model = case.make()
    for _ in range(trips.STEPS):
        case.train(model)
    model.save("m.h5")
    with open("m.pickle", "wb") as file:
        pickle.dump(model, file)
    twin = copy.deepcopy(model)
    assert type(twin) is type(model)
    trips.write("expected", trips.go_on(case, model))
    trips.write("copied", trips.go_on(case, twin))
    program = """if True:
        import pickle, sys, kerchive
        from zoo import trips
        case = trips.CASES[sys.argv[1]]
        trips.write("unpickled", trips.go_on(case, pickle.load(open("m.pickle", "rb"))))
        kerchive.patch_keras(trusted="zoo")
        model = trips.keras.models.load_model("m.h5", safe_mode=not case.run_code)
        trips.write("loaded", trips.go_on(case, model))
    """
    forks.run("-c", program, name)
    for way in ("copied", "unpickled", "loaded"):
        assert_same(*([*np.load(f"{stem}.npz").values()] for stem in (way, "expected")))


def test_each_name_gets_its_format_on_any_store_and_no_local_folder(patch, url):
    model = trained()
    for name in ("m.h5", "m.keras"):
        model.save(f"{url}/{name}")
        twin = load_model(f"{url}/{name}")
        assert_same(values(twin.weights), values(model.weights))
        assert_same(values(twin.optimizer.variables), values(model.optimizer.variables))
    for name in ("w.weights.h5", "w.h5", "w.safetensors"):
        model.save_weights(f"{url}/{name}")
    for name in ("m.h5", "m.keras", "w.weights.h5", "w.h5", "w.safetensors"):
        (other := mlp()).load_weights(f"{url}/{name}")
        assert_same(values(other.weights), values(model.weights))
    assert os.listdir() == []


@ONE_OF_EACH
def test_stock_keras_opens_what_the_patch_wrote_once_it_is_undone():
    before = dict(vars(keras.Model)), load_model.__code__
    model = trained()
    with kerchive.patch_keras():
        with kerchive.patch_keras():
            model.save("m.keras")
        model.save_weights("m.weights.h5")
        model.save("ours.h5")
    assert (dict(vars(keras.Model)), load_model.__code__) == before
    assert zipfile.is_zipfile("m.keras")
    assert_same(values(load_model("m.keras").weights), values(model.weights))
    (other := mlp()).load_weights("m.weights.h5")
    assert_same(values(other.weights), values(model.weights))
    model.save("stock.h5")
    assert kerchive.open("ours.h5").format == "kerchive" != kerchive.open("stock.h5").format
    with kerchive.patch_keras():
        assert_same(
            values(load_model("stock.h5").optimizer.variables), values(model.optimizer.variables)
        )


@ONE_OF_EACH
def test_a_keras_that_is_imported_later_is_patched():
    program = """if True:
        import sys, kerchive
        patch = kerchive.patch_keras()
        assert "keras" not in sys.modules
        from zoo.base import mlp
        mlp().save("m.h5")
        patch.undo()
        assert not [finder for finder in sys.meta_path if "kerchive" in type(finder).__module__]
    """
    flavours.run("-c", program)
    assert kerchive.open("m.h5").format == "kerchive"


@ONE_OF_EACH
@pytest.mark.parametrize("name", ["m.keras", "m.weights.h5"])
def test_a_failed_save_leaves_the_old_file(patch, name, tmp_path):
    class Failing(layers.Dense):
        def save_own_variables(self, store):
            raise RuntimeError("broken")

    def save(model):
        (model.save if name == "m.keras" else model.save_weights)(name)

    save(mlp())
    before = (tmp_path / name).read_bytes()
    with pytest.raises(kerchive.KerchiveError, match="broken"):
        save(functional(Failing(2)))
    assert (tmp_path / name).read_bytes() == before


@ONE_OF_EACH
def test_the_arguments_of_save_and_load_model(patch, monkeypatch):
    model, other = trained(), mlp()
    model.save("m.h5", include_optimizer=False)
    assert not kerchive.open("m.h5").optimizers
    model.save("m.h5")
    assert getattr(load_model("m.h5", compile=False), "optimizer", None) is None
    for answer, winner in ("n", model), ("y", other):
        monkeypatch.setattr("sys.stdin", io.StringIO(answer))
        other.save("m.h5", overwrite=False)
        assert_same(values(load_model("m.h5").weights), values(winner.weights))
    for kind in (OSError, ValueError):
        with pytest.raises(kind):
            load_model("absent.keras")


@ONE_OF_EACH
def test_trust_is_the_callers(patch):
    functional(Shift()).save("class.h5")
    functional(layers.Lambda(lambda x: x * 2 if x is not None else x)).save("code.h5")
    for name in ("class.h5", "code.h5"):
        with pytest.raises(kerchive.TrustError, match="patch_keras"):
            load_model(name)
    assert load_model("class.h5", custom_objects={"Shift": Shift})
    with keras.utils.custom_object_scope({"Shift": Shift}):
        assert load_model("class.h5")
    assert load_model("code.h5", safe_mode=False)
    with kerchive.patch_keras(trusted=[__name__]):
        assert load_model("class.h5")
        with pytest.raises(ValueError, match="consent"):
            load_model("code.h5")
    with pytest.raises(kerchive.TrustError):
        load_model("class.h5")


def test_load_weights_leaves_the_optimizer_alone_and_takes_what_stock_would_lose(patch):
    model = trained(functional(Shift(), layers.Dense(2)))
    model.save("m.h5")
    for optimizer in (keras.optimizers.Adam(1e-5), keras.optimizers.SGD(0.5)):
        other = compiled(functional(Shift(), layers.Dense(2)), optimizer)
        before = values(optimizer.variables)
        other.load_weights("m.h5")
        assert_same(values(optimizer.variables), before)
        np.testing.assert_array_equal(other.predict_on_batch(X), model.predict_on_batch(X))
        other.train_on_batch(X, Y)
        assert values([optimizer.iterations]) == [1]


@ONE_OF_EACH
@pytest.mark.parametrize(
    ("names", "last", "options"),
    [
        ("xyz", 2, {}),
        ("bac", 2, {}),
        ("bac", 2, {"skip_mismatch": True}),
        ("ab", 4, {}),
        ("abc", 3, {}),
        ("abc", 3, {"skip_mismatch": True, "by_name": True}),
        ("abc", 3, {"skip_mismatch": True}),
        ("abc", 3, {"by_name": True}),
        ("bxac", 2, {"by_name": True}),
    ],
)
def test_load_weights_matches_layers_as_stock_keras_does_but_changes_nothing_if_it_fails(
    names, last, options
):
    def outcome(file):
        model = named(*names, last=last)
        model.set_weights(zeros := [np.zeros_like(w) for w in model.get_weights()])
        try:
            model.load_weights(file, **options)
        except ValueError:
            return True, model.get_weights(), zeros
        return False, model.get_weights(), zeros

    (source := named(*"abc")).save("stock.h5")
    has_failed, expected, zeros = outcome("stock.h5")
    with kerchive.patch_keras():
        source.save("ours.h5")
        for file in ("stock.h5", "ours.h5"):
            found = outcome(file)
            assert found[0] == has_failed
            assert_same(found[1], zeros if has_failed else expected)


@pytest.mark.parametrize("name", ["{epoch}.keras", "{epoch}.h5", "{epoch}.weights.h5"])
@pytest.mark.thorough("jax", "tensorflow")
def test_model_checkpoint_writes_to_any_store(patch, url, name):
    model = compiled(mlp())
    callback = keras.callbacks.ModelCheckpoint(
        f"{url}/{name}", "loss", save_best_only=True, save_weights_only="weights" in name
    )
    model.fit(X, Y, epochs=2, verbose=0, callbacks=[callback])
    for epoch in (1, 2):
        (other := mlp()).load_weights(f"{url}/{name.format(epoch=epoch)}")
        assert differ(values(other.weights), values(model.weights)) == (epoch == 1)
    assert os.listdir() == []


@ONE_OF_EACH
def test_a_models_own_save_method_runs_once(patch):
    ran = []

    class Noting(keras.Sequential):
        def save(self, path, **options):
            ran.append(os.path.exists("absent"))
            super().save(path, **options)

    model = compiled(Noting([keras.Input((4,)), layers.Dense(2)]))
    model.fit(X, Y, verbose=0, callbacks=[keras.callbacks.ModelCheckpoint("new/m.keras")])
    assert ran == [False] and zipfile.is_zipfile("new/m.keras")


@ONE_OF_EACH
def test_formats_of_several_files_work_as_before(patch, url):
    model, other = trained(), mlp()
    if IS_KERAS3:
        model.save("folder", zipped=False)
        model.save_weights(weights := "w.weights.json", max_shard_size=1e-6)
    else:
        with warnings.catch_warnings(action="ignore"):
            model.save("folder", save_traces=False)
            model.save(f"{url}/folder")
        assert_same(values(load_model(f"{url}/folder").weights), values(model.weights))
        model.save_weights(weights := "checkpoints/w")
    assert_same(values(load_model("folder").weights), values(model.weights))
    other.load_weights(weights)
    assert_same(values(other.weights), values(model.weights))
    with pytest.raises(kerchive.UsageError, match="cannot reach"):
        model.save_weights(f"{url}/{weights}", **{"max_shard_size": 1e-6} if IS_KERAS3 else {})


def scaling(factor):
    class Scale(layers.Layer):
        def call(self, x):
            return x * factor

    return Scale()


@ONE_OF_EACH
@pytest.mark.parametrize("factors", [(2.0,), (2.0, 3.0)])
def test_local_classes_are_copied_even_if_two_have_one_name(patch, factors):
    model = functional(*map(scaling, factors))
    for twin in (copy.deepcopy(model), copy.copy(model), pickle.loads(pickle.dumps(model))):
        np.testing.assert_array_equal(twin.predict_on_batch(X), model.predict_on_batch(X))
    first, second = copy.deepcopy([model, model])
    assert first is second is not model


def shifted_regressor(X, y):
    return compiled(functional(Shift(), layers.Dense(1)))


@pytest.mark.only("torch")
def test_joblib_keeps_a_fitted_wrapper_of_scikit_learn(patch):
    joblib = pytest.importorskip("joblib")
    wrapper = keras.wrappers.SKLearnRegressor(shifted_regressor, fit_kwargs={"verbose": 0})
    joblib.dump(wrapper.fit(X, Y[:, 0]), "wrapper.joblib")
    np.testing.assert_array_equal(joblib.load("wrapper.joblib").predict(X), wrapper.predict(X))


@ONE_OF_EACH
def test_a_layer_and_an_unbuilt_model_go_to_a_keras_file_as_before(patch):
    keras.saving.save_model(layer := mlp().layers[0], "layer.keras")
    assert_same(values(load_model("layer.keras").weights), values(layer.weights))
    keras.Sequential([layers.Dense(3)]).save("unbuilt.keras")
    assert load_model("unbuilt.keras").layers[0].units == 3


@ONE_OF_EACH
def test_safe_mode_holds_for_a_lambda_in_a_file_of_keras():
    functional(layers.Lambda(lambda x: x * 2 if x is not None else x)).save("stock.h5")
    with kerchive.patch_keras():
        with pytest.raises(kerchive.TrustError):
            load_model("stock.h5", safe_mode=True)
        twin = load_model("stock.h5", safe_mode=False)
    np.testing.assert_array_equal(twin.predict_on_batch(X), 2 * X)


@pytest.mark.only("torch")
def test_a_failed_load_of_stock_weights_leaves_the_optimizer_too(patch):
    trained(named("a", "b", "c")).save_weights("m.weights.h5")
    model = trained(named("a", "b"))
    before = values([*model.weights, *model.optimizer.variables])
    with pytest.raises(ValueError):
        model.load_weights("m.weights.h5")
    assert_same(values([*model.weights, *model.optimizer.variables]), before)


class Tower(keras.Model):
    """It has no stock view, as its layer has an array."""

    def __init__(self, attribute):
        super().__init__()
        self.shift, self.attribute = Shift(), attribute
        setattr(self, attribute, layers.Dense(2, name="head"))

    def call(self, x):
        return getattr(self, self.attribute)(self.shift(x))


@ONE_OF_EACH
def test_load_weights_never_passes_over_a_layer_without_a_word(patch):
    (source := Tower("old"))(X), (model := Tower("new"))(X)
    source.save("m.h5")
    before = values(model.weights)
    with pytest.raises(ValueError, match="new/kernel"):
        model.load_weights("m.h5", skip_mismatch=True)
    with pytest.warns(kerchive.FormatWarning, match="new/kernel"):
        model.load_weights("m.h5", by_name=True)
    assert_same(values(model.weights), before)


class AlwaysDropping(layers.Dropout):
    def call(self, x, training=None):
        return super().call(x, training=True)


@ONE_OF_EACH
def test_custom_objects_replace_the_classes_of_keras(patch):
    functional(layers.Dropout(0.5), layers.Dense(2, activation="relu")).save("m.h5")
    model = load_model("m.h5", custom_objects={"Dropout": AlwaysDropping})
    assert [layer.rate for layer in model.layers if type(layer) is AlwaysDropping] == [0.5]


@ONE_OF_EACH
@pytest.mark.parametrize("length", [3, 2000])
def test_a_damaged_file_raises_what_a_handler_for_keras_catches(patch, tmp_path, length):
    mlp().save("m.h5")
    os.truncate("m.h5", length)
    for kind in (OSError, ValueError, kerchive.FormatError):
        with pytest.raises(kind):
            load_model("m.h5")


class Remade(keras.Model):
    def __reduce__(self):
        return str, ("my own way",)


@ONE_OF_EACH
def test_a_class_that_pickles_itself_is_copied_that_way(patch):
    assert copy.deepcopy(Remade()) == "my own way"
