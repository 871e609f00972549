"""Filling a model that already exists."""

import numpy as np
import pytest

import crafting
import kerchive
from places import GOLDEN_MODELS
from zoo.base import (
    FLAVOUR,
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
    ops,
    to_numpy,
    values,
)
from zoo.subclassed import Defaulted, Derived, Mode, Options, Pair, Sizes


def classifier(classes=2, head="head", body="body"):
    inner = keras.Sequential([keras.Input((4,)), layers.Dense(5), layers.Dense(5)], name=body)
    return functional(inner, layers.Dense(classes, name=head))


def trained(model, optimizer="adam"):
    compiled(model, optimizer)
    for _ in range(2):
        model.train_on_batch(X, Y)
    return model


def optimizer_values(model):
    return values(model.optimizer.variables)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("restore") / "classifier.h5"
    model = trained(classifier())
    kerchive.save(model, path)
    return model, path


def test_generated_names_and_frozen_layers_make_no_difference(path):
    def build():
        inner = functional(layers.Dense(4), layers.BatchNormalization(), layers.Dense(4))
        return functional(inner, layers.Dense(2)), inner

    (original, original_inner), (fresh, inner) = build(), build()
    original_inner.layers[3].trainable = False
    inner.layers[1].trainable = False
    kerchive.save(trained(original), path)

    report = kerchive.restore(compiled(fresh), path)

    assert_same([fresh.predict_on_batch(X)], [original.predict_on_batch(X)])
    assert [layer.trainable for layer in inner.layers[1:]] == [False, True, True]
    # Each side trains one Dense that the other does not: two slots each for kernel and bias.
    assert len([p for p in report.unused if p.startswith("optimizer/")]) == 4
    assert len([p for p in report.missing if p.startswith("optimizer/")]) == 4
    with kerchive.open(path) as archive:
        head = f"optimizer/momentums/{original.layers[-1].name}/kernel"
        np.testing.assert_array_equal(
            to_numpy(fresh.optimizer._momentums[-2]), archive.tensors[head]
        )
    fresh.train_on_batch(X, Y)


def test_a_mismatch_lists_every_tensor_and_changes_nothing(saved):
    model = compiled(classifier(classes=3))
    before, attributes = values(model.weights), dict(vars(model.optimizer))

    with pytest.raises(kerchive.MismatchError) as caught:
        kerchive.restore(model, saved[1])

    message = str(caught.value)
    assert "stored (5, 2), model has (5, 3)" in message
    assert "stored (2,), model has (3,)" in message
    assert "Nothing was changed" in message
    assert "strict=False" in message
    assert {"head/kernel", "head/bias", "optimizer/velocities/head/bias"} < set(
        caught.value.problems
    )
    assert_same(values(model.weights), before)
    assert vars(model.optimizer).keys() == attributes.keys()
    assert len(optimizer_values(model)) == len(optimizer_values(compiled(classifier())))
    model.train_on_batch(X, np.zeros((8, 3), "float32"))


def test_missing_and_surplus_layers_are_both_named(saved):
    with pytest.raises(kerchive.MismatchError) as caught:
        kerchive.restore(classifier(head="other"), saved[1])
    assert caught.value.problems["other/kernel"] == "is not in the file"
    assert caught.value.problems["head/kernel"] == "is in the file, but not in the model"


def test_strict_false_restores_what_fits(saved):
    model = classifier(classes=3)
    head = values(model.layers[-1].weights)
    report = kerchive.restore(model, saved[1], strict=False)
    assert_same(values(model.layers[1].weights), values(saved[0].layers[1].weights))
    assert_same(values(model.layers[-1].weights), head)
    assert set(report.mismatched) == {"head/kernel", "head/bias"}
    assert len(report.restored) == 4
    assert "stored (2,), model has (3,)" in str(report)


def test_strict_false_still_refuses_a_file_in_which_nothing_fits(saved):
    with pytest.raises(kerchive.MismatchError, match="Nothing in it fits"):
        kerchive.restore(functional(layers.Dense(1, name="alien")), saved[1], strict=False)


@pytest.mark.parametrize("only", ["body", ["body/"], ["body/*"], ["bo*"]])
def test_only_leaves_the_rest_alone(saved, only):
    model = compiled(classifier(classes=3))
    head = values(model.layers[-1].weights)
    report = kerchive.restore(model, saved[1], only=only)
    assert_same(values(model.layers[1].weights), values(saved[0].layers[1].weights))
    assert_same(values(model.layers[-1].weights), head)
    assert int(to_numpy(model.optimizer.iterations)) == 0
    assert {"head/kernel", "optimizer/iterations"} < set(report.missing) & set(report.unused)


def test_only_goes_by_the_names_in_the_file(path):
    def build():
        return functional(layers.Dense(4, name="dense_1"), layers.Dense(4, name="dense_2"))

    original, fresh = build(), build()
    kerchive.save(original, path)
    report = kerchive.restore(fresh, path, only=["dense_1"])
    assert report.restored == ("dense_1/kernel", "dense_1/bias")
    assert_same(values(fresh.layers[1].weights), values(original.layers[1].weights))


def test_only_is_strict_about_what_it_selects(saved):
    with pytest.raises(kerchive.MismatchError, match="head/kernel"):
        kerchive.restore(classifier(classes=3), saved[1], only=["head"])


def test_rename_moves_a_part_and_its_optimizer_slots(saved):
    model = compiled(classifier(head="top", body="trunk"))
    kerchive.restore(model, saved[1], rename={"head": "top", "body": "trunk"})
    assert_same(values(model.weights), values(saved[0].weights))
    assert_same(optimizer_values(model), optimizer_values(saved[0]))


def test_rename_can_swap_two_parts(path):
    def build():
        return functional(layers.Dense(4, name="a"), layers.Dense(4, name="b"))

    original, fresh = build(), build()
    kerchive.save(original, path)
    kerchive.restore(fresh, path, rename={"a": "b", "b": "a"})
    assert_same(values(fresh.get_layer("b").weights), values(original.get_layer("a").weights))
    assert_same(values(fresh.get_layer("a").weights), values(original.get_layer("b").weights))


def test_rename_moves_between_a_whole_model_and_a_part(saved, path):
    body = classifier().layers[1]
    kerchive.restore(body, saved[1], only="body", rename={"body": ""})
    assert_same(values(body.weights), values(saved[0].layers[1].weights))

    kerchive.save(body, path)
    outer = Pair(classifier().layers[1], mlp(inputs=5))
    outer(X)
    kerchive.restore(outer, path, only="encoder", rename={"": "encoder"})
    assert_same(values(outer.encoder.weights), values(body.weights))


@pytest.mark.parametrize(
    "arguments",
    [{"only": ["bdoy"]}, {"rename": {"haed": "head"}}, {"rename": {"head": "haed"}}, {"only": 3}],
)
def test_a_misspelt_path_is_an_error(saved, arguments):
    model = classifier()
    before = values(model.weights)
    with pytest.raises(kerchive.UsageError, match=r"only=|rename="):
        kerchive.restore(model, saved[1], strict=False, **arguments)
    assert_same(values(model.weights), before)


def test_an_uncompiled_model_takes_the_weights_and_reports_the_optimizer(saved):
    model = classifier()
    report = kerchive.restore(model, saved[1])
    assert_same(values(model.weights), values(saved[0].weights))
    assert "optimizer/momentums/head/kernel" in report.unused


def test_another_kind_of_optimizer_is_a_mismatch(saved):
    model = compiled(classifier(), keras.optimizers.SGD(0.5, momentum=0.9))
    with pytest.raises(kerchive.MismatchError, match="stored a Adam, model has a SGD"):
        kerchive.restore(model, saved[1])
    kerchive.restore(model, saved[1], strict=False)
    assert float(to_numpy(model.optimizer.learning_rate)) == 0.5


def test_a_trained_optimizer_is_not_left_half_way_by_an_untrained_one(path):
    kerchive.save(compiled(classifier()), path)
    with pytest.raises(kerchive.MismatchError, match="before its first step"):
        kerchive.restore(trained(classifier()), path)


def test_a_lossy_change_of_dtype_is_a_mismatch(saved):
    model = functional(classifier().layers[1], layers.Dense(2, name="head", dtype="float16"))
    with pytest.raises(kerchive.MismatchError, match="stored float32, model has float16"):
        kerchive.restore(model, saved[1])


def test_damage_changes_nothing(saved, path):
    path.write_bytes(saved[1].read_bytes())
    crafting.flip(path, crafting.offset_of(path, "kerchive/tensors/optimizer/velocities/head/bias"))
    model = compiled(classifier())
    before = values(model.weights)
    with pytest.raises(kerchive.CorruptError, match="optimizer/velocities/head/bias"):
        kerchive.restore(model, path)
    assert_same(values(model.weights), before)


def test_a_model_that_was_never_called_is_built(path):
    original = trained(Defaulted(width=7))
    kerchive.save(original, path)
    fresh = compiled(Defaulted(width=7))
    kerchive.restore(fresh, path)
    for model in (original, fresh):
        model.train_on_batch(X, Y)
    assert_same(values(fresh.weights), values(original.weights))


def test_a_model_that_does_not_fit_is_left_unbuilt(path):
    kerchive.save(trained(Defaulted(width=7)), path)
    fresh = Defaulted(width=3)
    with pytest.raises(kerchive.MismatchError):
        kerchive.restore(fresh, path)
    assert not fresh.built
    assert fresh.hidden.weights == []
    assert fresh(X).shape == (8, 2)
    assert len(fresh.weights) == 4


def test_part_of_an_unbuilt_model_cannot_be_restored(path):
    kerchive.save(trained(Defaulted()), path)
    with pytest.raises(kerchive.UsageError, match="Call the model on a batch first"):
        kerchive.restore(Defaulted(), path, only="hidden")


def test_settings_are_kept_and_reported(path):
    kerchive.save(trained(Defaulted(gain=3.0)), path)
    model = Defaulted(gain=5.0)
    report = kerchive.restore(model, path)
    assert model.gain == 5.0
    assert report.other_settings == ("gain",)


def traced_by_the_user(model):
    if FLAVOUR == "jax":
        import jax

        return jax.jit(lambda x: model(x))
    if FLAVOUR == "torch":
        import torch

        return torch.compile(lambda x: model(x), backend="eager")
    import tensorflow as tf

    return tf.function(lambda x: model(x))


def normalised(shift):
    normalization = layers.Normalization()
    normalization.adapt(X + shift)
    return functional(normalization, layers.Dense(2))


def binned(shift):
    discretization = layers.Discretization(num_bins=3)
    discretization.adapt(X + shift)
    return functional(discretization)


def with_arrays(_):
    return Derived(Options(1, Mode.ADD), Sizes(3, 2))


@pytest.mark.parametrize("build", [lambda _: mlp(), normalised, binned, with_arrays])
def test_functions_traced_earlier_use_the_restored_values(path, build):
    original, model = build(0), build(1)
    expected = original.predict_on_batch(X)
    kerchive.save(original, path)
    outer = keras.Sequential([model])
    callers = [model.predict_on_batch, outer.predict_on_batch]
    if FLAVOUR != "torch":
        callers.append(traced_by_the_user(model))
    assert all(differ([to_numpy(call(X))], [expected]) for call in callers)

    kerchive.restore(model, path)

    for call in callers:
        np.testing.assert_allclose(to_numpy(call(X)), expected, rtol=1e-5, atol=1e-6)


@pytest.mark.only("tensorflow", "tf_keras")
def test_a_traced_lookup_uses_the_restored_vocabulary(path):
    def lookup(*numbers):
        layer = layers.IntegerLookup()
        layer.adapt(np.array(numbers))
        return functional(layer, shape=(1,), dtype="int64")

    kerchive.save(lookup(5, 5, 6, 7, 7, 7), path)
    model, x = lookup(6), np.array([[5], [6], [7]])
    callers = (model.predict_on_batch, traced_by_the_user(model))
    assert [to_numpy(call(x)).ravel().tolist() for call in callers] == [[0, 1, 0]] * 2
    kerchive.restore(model, path)
    assert [to_numpy(call(x)).ravel().tolist() for call in callers] == [[2, 3, 1]] * 2


def test_saving_and_restoring_inside_fit(path):
    class Rewind(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            if epoch == 0:
                kerchive.save(model, path)
            elif epoch == 1:
                self.after_two = values(self.model.weights)
            elif epoch == 2:
                kerchive.restore(model, path)

        def on_train_batch_end(self, batch, logs=None):
            kerchive.save(model, path.with_name("batch.h5"), durable=False)

    model, callback = compiled(mlp()), Rewind()
    model.fit(X, Y, batch_size=4, epochs=4, shuffle=False, verbose=0, callbacks=[callback])
    assert_same(values(model.weights), callback.after_two)


@pytest.mark.only("tensorflow")
def test_a_file_of_keras_2_fills_a_model_of_keras_3():
    assert IS_KERAS3
    model = functional(layers.Dense(2, name="head"), shape=(3,))
    kerchive.restore(model, GOLDEN_MODELS / "v1-tf_keras.h5", only="head")
    with kerchive.open(GOLDEN_MODELS / "v1-tf_keras.h5") as archive:
        np.testing.assert_array_equal(
            ops.convert_to_numpy(model.weights[0]), archive.tensors["head/kernel"]
        )
