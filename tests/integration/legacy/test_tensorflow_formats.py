"""TensorFlow's checkpoints and SavedModels, against the results of the tf_keras that wrote them."""

import shutil

import fsspec
import numpy as np
import pytest

import flavours
import kerchive
from cli.terminal import kerchive_
from legacy.references import assert_close, assert_predicts, assert_trains_on
from legacy.tracked_models import MODELS, Scale, Stack, X
from zoo.base import FLAVOUR, IS_KERAS3, keras, layers

pytestmark = [
    pytest.mark.thorough("jax", "tensorflow", "tf_keras"),
    pytest.mark.also_needs(flavour="tf_keras"),
]
INTO = "keras3" if IS_KERAS3 else "tf_keras"
STEMS = [f"{name}_{kind}" for name in MODELS for kind in ("new", "old")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    found = tmp_path_factory.mktemp("artifacts")
    flavours.run("-m", "legacy.artifacts", found, flavour="tf_keras")
    return found


def recorded(folder, stem):
    return dict(np.load(folder / f"{stem}.npz"))


def compiled(name, kind="new"):
    model = MODELS[name]()
    old = keras.optimizers if IS_KERAS3 else keras.optimizers.legacy
    model.compile(keras.optimizers.Adam() if kind == "new" else old.RMSprop(momentum=0.5), "mse")
    return model


@pytest.mark.parametrize("stem", STEMS)
def test_a_saved_model_predicts_and_trains_on(folder, stem):
    model = kerchive.load(folder / stem, custom_objects=[Scale, Stack], into=INTO)
    assert_predicts(model, recorded(folder, stem))
    assert_trains_on(model, recorded(folder, stem))


@pytest.mark.parametrize("ending", [".ckpt", ""])
@pytest.mark.parametrize("stem", STEMS)
def test_a_new_model_is_filled_and_trains_on(folder, stem, ending):
    kerchive.restore(model := compiled(*stem.split("_")), folder / f"{stem}{ending}")
    assert_predicts(model, recorded(folder, stem))
    assert_trains_on(model, recorded(folder, stem))


@pytest.mark.parametrize(
    "source",
    [
        *("managed", "managed/", "managed/checkpoint", "managed/ckpt-2", "managed/ckpt-2.index"),
        *("managed/ckpt-2.data-00000-of-00001", "sharded"),
    ],
)
def test_a_checkpoint_of_several_objects_goes_by_any_of_its_names(folder, source):
    kerchive.restore(model := compiled("plain"), f"{folder}/{source}")
    assert_predicts(model, recorded(folder, "managed"))
    assert_trains_on(model, recorded(folder, "managed"))


def test_of_two_models_that_fit_the_caller_chooses(folder):
    with pytest.raises(kerchive.UsageError, match=r'student, teacher.*rename=\{"student": ""\}'):
        kerchive.restore(model := MODELS["plain"](), folder / "pair")
    kerchive.restore(model, folder / "pair", rename={"teacher": ""})
    assert_predicts(model, recorded(folder, "managed"))


def test_another_model_is_refused_and_left_as_it_was(folder):
    model = keras.Sequential([*MODELS["plain"]().layers, layers.Dense(2)])
    before = model.predict_on_batch(X)
    for source in "plain_new.ckpt", "subclass_new":
        with pytest.raises(kerchive.MismatchError):
            kerchive.restore(model, folder / source)
    assert_close(model.predict_on_batch(X), before)


def test_json_takes_a_checkpoint_from_any_store(folder):
    fsspec.filesystem("memory").put(f"{folder}/sharded", "/tensorflow/sharded", recursive=True)
    weights = "memory://tensorflow/sharded/ckpt"
    model = kerchive.load(folder / "plain_new.json", weights=weights, into=INTO)
    assert_predicts(model, recorded(folder, "managed"))


def test_the_authors_classes_are_asked_for_and_their_lost_arguments_not_guessed(folder):
    for stem in "subclass_old", "subclass_new":
        with pytest.raises(kerchive.TrustError, match=r'custom_objects=\{"Stack": Stack\}'):
            kerchive.load(folder / stem, into=INTO)

    class WithArgument(Stack):
        def __init__(self, gain=1.0):
            super().__init__()

    with pytest.raises(kerchive.RebuildError, match=r"arguments of Stack \(gain\).*restore"):
        kerchive.load(folder / "subclass_old", custom_objects={"Stack": WithArgument}, into=INTO)


@pytest.mark.only(*flavours.KERAS3)
def test_a_subclass_that_would_train_without_its_dropout_gets_a_warning(folder):
    class WithDropout(Stack):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.pool = keras.Sequential([layers.Dropout(0.5), self.pool])

    with pytest.warns(UserWarning, match="without dropout.*training=None"):
        kerchive.load(folder / "subclass_new", custom_objects={"Stack": WithDropout})


def test_statistics_and_a_recurrent_state_come_along(folder):
    assert_predicts(kerchive.load(folder / "stateful", into=INTO), recorded(folder, "stateful"))


def test_vocabularies_come_from_the_graphs_constants_and_assets(folder):
    import tensorflow as tf

    into = INTO
    if FLAVOUR in ("jax", "torch"):
        with pytest.raises(kerchive.RebuildError, match=r"takes text.*KERAS_BACKEND=tensorflow"):
            kerchive.load(folder / "text")
        into = "tf_keras"
    model, expected = kerchive.load(folder / "text", into=into), recorded(folder, "text")
    lookups = [layer for layer in model.layers if hasattr(layer, "get_vocabulary")]
    assert sorted(layer.get_vocabulary()[-1] for layer in lookups) == ["blue", "red", "red"]
    assert_predicts(model, expected | {"x0": tf.constant(expected["x0"])})


@pytest.mark.only(*flavours.KERAS3)
def test_it_needs_no_tensorflow_and_converts(folder, tmp_path):
    shutil.copytree(folder / "plain_old", tmp_path / "saved")
    kerchive_("convert", tmp_path / "saved", tmp_path / "converted.h5")
    for stem in "saved", "converted":
        shutil.copy(folder / "plain_old.npz", tmp_path / f"{stem}.npz")
    options = ["--with-tensorflow"] if FLAVOUR == "tensorflow" else []
    flavours.run("-m", "legacy.references", *options, tmp_path / "saved", tmp_path / "converted.h5")


def test_diff_finds_the_same_weights_as_in_hdf5(folder):
    for source in "plain_old", "plain_old.ckpt":
        assert "No weight differs" in str(kerchive.diff(folder / "plain_old.h5", folder / source))
    assert "dense_3/kernel" in kerchive.diff(folder / "plain_old", folder / "stateful").removed
