"""A model from Keras 2 trains as it did, or refuses to until it is compiled anew."""

import pickle

import numpy as np
import pytest

import flavours
import kerchive
from legacy.references import assert_close, assert_predicts
from zoo.base import keras, layers

pytestmark = [
    pytest.mark.only(*flavours.KERAS3),
    pytest.mark.thorough("jax", "tensorflow"),
    pytest.mark.also_needs(flavour="tf_keras"),
]
_OLD = ("sgd", "adadelta", "adamax", "rmsprop", "nadam", "ftrl", "adam")
WITH_LOOKALIKES = [
    *("embedding_old_sgd.h5", "old_nadam.h5", "batch_statistics.h5"),
    *("frozen_in_sequence.h5", "frozen_in_graph.h5"),
    *("loss_softmax_binary.h5", "loss_sigmoid_sparse.h5", "loss_softmax_logits.h5"),
]
OTHERS = [
    *(f"embedding_old_{name}.h5" for name in _OLD[1:]),
    *(f"embedding_{name}.h5" for name in ("adamax", "nadam", "rmsprop")),
    *("shared.h5", "clones.h5", "libraries_h5.h5", "libraries_keras.keras"),
]


@pytest.fixture
def folder(written_by_tf_keras):
    return written_by_tf_keras / "habits"


def recorded_for(file):
    return dict(np.load(file.with_suffix(".npz")))


def assert_goes_on(model, file):
    assert_predicts(model, recorded := recorded_for(file))
    model.reset_metrics()
    assert_close(model.test_on_batch(recorded["x0"], recorded["t0"]), recorded["loss"], "loss")
    for _ in range(2):
        model.train_on_batch(recorded["x0"], recorded["t0"])
    assert_close(model.predict_on_batch(recorded["first"]), recorded["after"], "after training")


@pytest.mark.parametrize("name", WITH_LOOKALIKES + OTHERS)
def test_it_and_its_copy_have_the_old_loss_and_take_the_old_steps(folder, name, path):
    kerchive.save(model := kerchive.load(folder / name), path, durable=False)
    assert not kerchive.open(path).needs_trust
    for copy in model, kerchive.load(path):
        assert_goes_on(copy, folder / name)


@pytest.mark.parametrize("name", WITH_LOOKALIKES)
def test_stock_keras_gets_its_own_classes(folder, name, path, tmp_path):
    model = kerchive.load(folder / name)
    with pytest.warns(kerchive.FormatWarning, match="does not hold: .*Keras 2's way to train"):
        (note,) = kerchive.save(model, archive := tmp_path / "a.keras").notes
    assert "cannot open" not in note
    kerchive.save(model, path, durable=False)
    for file in archive, path:
        stock = keras.models.load_model(file)
        assert_predicts(stock, recorded_for(folder / name))
        parts = stock, stock.optimizer, stock.loss, *stock.layers
        assert not any(type(part).__qualname__.startswith("Keras2") for part in parts)


def test_a_model_that_is_a_lookalike_can_be_pickled(folder):
    model = kerchive.load(file := folder / "frozen_in_graph.h5")
    assert_predicts(pickle.loads(pickle.dumps(model)), recorded_for(file))


def test_an_optimizer_without_slots_restores_into_one_that_has_trained(folder, tmp_path):
    model = kerchive.load(file := folder / "frozen_in_sequence.h5")
    model.save_weights(weights := tmp_path / "a.weights.h5")
    for source in file, weights, file:
        assert_goes_on(model, file)
        kerchive.restore(model, source)
        assert int(model.optimizer.iterations) == 1


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("unknown_addons_h5.h5", "needs AdamW"),
        ("unknown_addons_keras.keras", "needs AdamW"),
        ("unknown_schedule_h5.h5", "needs WarmUp"),
        ("unknown_schedule_keras.keras", "needs WarmUp"),
        ("shared_untrained.h5", "sub-models share common"),
    ],
)
def test_it_predicts_and_trains_only_once_compiled_anew(folder, name, reason, path):
    with pytest.warns(UserWarning, match=reason):
        model = kerchive.load(folder / name)
    recorded = recorded_for(folder / name)
    x, y = recorded["x0"], recorded["y0"] + 1
    kerchive.save(model, path, durable=False)
    for copy in model, kerchive.load(path):
        with pytest.raises(kerchive.RebuildError, match=f"(?s){reason}.*model.compile"):
            copy.train_on_batch(x, y)
        assert_predicts(copy, recorded)
        assert copy.test_on_batch(x, y) == pytest.approx(1, abs=1e-4)
    model.compile("sgd", "mse")
    model.train_on_batch(x, y)
    assert model.test_on_batch(x, y) < 1


@pytest.mark.parametrize("name", ["embedding_old_sgd.h5", "old_nadam.h5", "libraries_h5.h5"])
def test_it_goes_on_in_tf_keras_too(folder, name):
    model = kerchive.load(folder / name, into="tf_keras")
    model.run_eagerly = True
    assert_goes_on(model, folder / name)


def test_in_tf_keras_a_model_without_its_optimizer_is_not_compiled(folder):
    with pytest.warns(UserWarning, match="needs AdamW"):
        model = kerchive.load(file := folder / "unknown_addons_h5.h5", into="tf_keras")
    assert model.optimizer is None
    assert_predicts(model, recorded_for(file))


def test_with_its_class_an_optimizer_keeps_its_state(folder):
    class WarmUp(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * keras.ops.cast(step + 1, "float32")

        def get_config(self):
            return {}

    file = folder / "unknown_schedule_h5.h5"
    assert_goes_on(kerchive.load(file, custom_objects=[WarmUp]), file)


@pytest.mark.parametrize("name", ["order.h5", "order_checkpoint"])
def test_generated_names_in_another_order_go_by_order_as_in_keras(folder, name):
    weights, recorded = folder / name, recorded_for(folder / "order.h5")
    assert_predicts(kerchive.load(folder / "order.json", weights=weights), recorded)
    first, second = (layers.Dense(3, "tanh", name=name) for name in ("dense", "dense_1"))
    kerchive.restore(model := keras.Sequential([keras.Input((3,)), first, second]), weights)
    assert_predicts(model, recorded)


def test_a_graph_whose_order_may_differ_from_keras_2s_asks_which_is_meant(folder):
    first, second = (layers.Dense(3, "tanh", name=name) for name in ("dense", "dense_1"))
    model = keras.Model(x := keras.Input((3,)), second(first(x)))
    swapped = {"dense_1": "dense", "dense": "dense_1"}
    with pytest.raises(kerchive.MismatchError, match=f"as Keras does, pass rename={swapped}"):
        kerchive.restore(model, folder / "order.h5")
    kerchive.restore(model, folder / "order.h5", rename=swapped)
    assert_predicts(model, recorded_for(folder / "order.h5"))
