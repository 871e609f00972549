"""Weights that Keras's files list by position each reach their own variable, or none."""

import numpy as np
import pytest

import flavours
import forks
import kerchive
from legacy import subclasses
from legacy.references import assert_close
from zoo.base import FLAVOUR, IS_KERAS3, TOKENS, X, assert_same, data, functional, keras, layers

pytestmark = pytest.mark.thorough("jax", "tensorflow", "tf_keras")
OTHER = "tf_keras" if IS_KERAS3 else "torch"


@pytest.fixture(scope="module", params=[FLAVOUR, OTHER])
def folder(request, tmp_path_factory):
    if not flavours.is_installed(request.param):
        pytest.skip(f"Needs {request.param}")
    found = tmp_path_factory.mktemp(request.param)
    if request.param == FLAVOUR:
        forks.run("-m", "legacy.subclasses", found)
    else:
        flavours.run("-m", "legacy.subclasses", found, flavour=OTHER)
    return found


@pytest.mark.parametrize("ending", ["weights.h5", "keras"])
@pytest.mark.parametrize("name", subclasses.MODELS)
def test_each_layer_and_slot_gets_its_own(folder, name, ending):
    model, expected = subclasses.made(name), np.load(folder / f"{name}.npz")
    if not IS_KERAS3 and folder.name.startswith(OTHER) and name == "FilledLate":
        # Keras 3 goes by when a list was filled, which tf_keras does not note.
        with pytest.raises(kerchive.MismatchError):
            kerchive.restore(model, folder / f"{name}.{ending}")
        return
    kerchive.restore(model, folder / f"{name}.{ending}")
    assert_close(model.predict_on_batch(X), expected["now"])
    model.train_on_batch(X, subclasses.Y)
    assert_close(model.predict_on_batch(X), expected["next"])


def test_a_subclass_with_another_layer_takes_only_what_is_named(folder):
    class Longer(subclasses.Chain):
        def __init__(self):
            super().__init__()
            self.added, self.new = subclasses.dense(), subclasses.dense()
            self.stem, self.body, self.head = (subclasses.dense() for _ in range(3))
            self.top, self._inner = subclasses.dense(), subclasses.dense()

        def steps(self):
            return self.layers

    file = folder / "AroundLayers.keras"
    kerchive.restore(right := subclasses.made("AroundLayers"), file)
    (model := Longer())(X)
    names = "added", "new", "stem", "body", "head", "top", "_inner"
    before = {name: getattr(model, name).get_weights() for name in names}
    kerchive.restore(model, file, strict=False)
    taken = 0
    for name, old in before.items():
        new = getattr(model, name).get_weights()
        if not np.array_equal(new[0], old[0]):
            assert_same(new, getattr(right, name).get_weights())
            taken += 1
    assert taken == 2


def test_a_missing_weight_moves_no_other_into_its_place(tmp_path):
    saved = functional(layers.BatchNormalization(scale=False), layers.Dense(3, use_bias=False))
    saved.set_weights([data(*weight.shape, seed=n) for n, weight in enumerate(saved.weights)])
    saved.save_weights(file := str(tmp_path / "a.weights.h5"))
    model = functional(norm := layers.BatchNormalization(), head := layers.Dense(3))
    before = norm.get_weights()
    kerchive.restore(model, file, strict=False)
    assert_same(norm.get_weights(), before)
    assert_same(head.get_weights()[:1], saved.get_weights()[-1:])


class OwnDense(layers.Dense):
    pass


class HookedDense(layers.Dense):
    def save_own_variables(self, store):
        super().save_own_variables(store)

    def load_own_variables(self, store):
        super().load_own_variables(store)


def tuned(mode, *, lora, bias):
    """A model with each kind of layer that Keras quantises, and other values in every weight."""
    options = {"bias_initializer": "random_normal"}
    stack = [
        layers.Embedding(10, 4),
        *(cls(4, use_bias=bias, **options) for cls in (layers.Dense, OwnDense, HookedDense)),
        layers.EinsumDense("abc,cd->abd", (5, 4), bias_axes="d" if bias else None, **options),
        layers.Conv1D(4, 1, use_bias=bias, **options),
    ]
    words = layers.ReversibleEmbedding(10, 4, tie_weights=not bias)
    tokens = keras.Input((5,), dtype="int32")
    x = words(tokens) + functional(*stack, shape=(5,), dtype="int32")(tokens)
    model = keras.Model(tokens, words(x, reverse=True))
    for layer in (*stack, words):
        is_embedding = isinstance(layer, layers.Embedding)
        if mode and not (isinstance(layer, layers.Conv1D) or (is_embedding and mode == "float8")):
            layer.quantize(mode, type_check=False)
        if lora and mode != "float8":
            layer.enable_lora(2)
    for weight in (weight for weight in model.weights if "lora" in weight.name):
        weight.assign(0.3 * data(*weight.shape))
    return model


@pytest.mark.only(*flavours.KERAS3)
@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize(
    ("mode", "lora"),
    [(None, True), ("float8", False), *((m, x) for m in ("int8", "int4") for x in (True, False))],
)
def test_quantised_and_tuned_layers_load_as_in_stock_keras(mode, lora, bias, tmp_path):
    archive, weights = tmp_path / "a.keras", tmp_path / "a.weights.h5"
    saved, stock, restored = (tuned(mode, lora=lora, bias=bias) for _ in range(3))
    saved.save(archive)
    saved.save_weights(weights)
    stock.load_weights(weights)
    kerchive.restore(restored, weights)
    assert_same(restored.get_weights(), stock.get_weights())
    own = {"OwnDense": OwnDense, "HookedDense": HookedDense}
    try:
        expected = keras.models.load_model(archive, own).predict_on_batch(TOKENS)
    except ValueError:
        # Keras cannot build an untied ReversibleEmbedding with LoRA from its config.
        assert lora and bias
        with pytest.raises(kerchive.RebuildError, match="restore"):
            kerchive.load(archive, custom_objects=own)
    else:
        assert_close(kerchive.load(archive, custom_objects=own).predict_on_batch(TOKENS), expected)


@pytest.mark.only(*flavours.KERAS3)
def test_a_layer_that_saves_in_its_own_order(tmp_path):
    class Backwards(layers.BatchNormalization):
        def save_own_variables(self, store):
            for number, weight in enumerate(reversed(self.weights)):
                store[str(number)] = weight

    saved, model = functional(Backwards()), functional(Backwards())
    saved.set_weights([data(4, seed=n) for n in range(4)])
    saved.save_weights(tmp_path / "a.weights.h5")
    kerchive.restore(model, tmp_path / "a.weights.h5")
    assert_same(model.get_weights(), saved.get_weights())


class Stages(subclasses.Chain):
    """Either Keras stores these among `layers`, and only Keras 2 sorts the dicts."""

    def __init__(self):
        super().__init__()
        self.stages = [{"q": subclasses.dense(), "c": subclasses.dense()} for _ in range(2)]

    def steps(self):
        return [stage[name] for stage in self.stages for name in "qc"]


@pytest.mark.only("torch", "tf_keras")
def test_a_file_that_fits_the_walk_of_either_keras_goes_by_that_of_its_own(tmp_path):
    (source := Stages())(X), (model := Stages())(X)
    source.save_weights(path := str(tmp_path / "m.weights.h5"))
    kerchive.restore(model, path)
    assert_close(model.predict_on_batch(X), source.predict_on_batch(X))
