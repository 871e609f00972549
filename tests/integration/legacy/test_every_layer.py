"""A part of the sweep over every layer. `make faults` runs all of it, on each back end."""

import pytest

import flavours
import kerchive
from legacy.every_layer import checking, families, of_keras3, writing
from zoo.base import keras

pytestmark = [pytest.mark.only(*flavours.KERAS3), pytest.mark.thorough("jax", "tensorflow")]
# The bases of layers, and those that hold other frameworks' code or have tests of their own.
NOT_SWEPT = "Layer Wrapper InputLayer Lambda FlaxLayer JaxLayer TFSMLayer TorchModuleWrapper"


def formats_with_faults(folder):
    """The reason for each format in which a variant is not right."""
    found = checking.outcomes(folder)
    assert found
    return {x.format: (x.verdict, x.detail) for x in found if x.verdict != checking.RIGHT}


@pytest.mark.also_needs(flavour="tf_keras")
@pytest.mark.parametrize("name", families.WITH_STATE + families.WITHOUT_STATE)
def test_keras_2s_give_their_old_numbers(written_by_tf_keras, name):
    folder = written_by_tf_keras / "every_layer" / name.replace("/", "-")
    faults = formats_with_faults(folder)
    if name.startswith("IntegerLookup"):
        # It has the idf weights without the vocabulary that they belong to.
        verdict, detail = faults.pop("json+checkpoint")
        assert verdict == checking.REFUSED and "idf_weights" in detail
    if name == "IntegerLookup":
        # There the idf weights are called "Variable", which names no layer.
        assert faults.pop("tfjs")[0] == checking.REFUSED
    assert faults == {}


@pytest.mark.parametrize("name", ["Dense/lora", "Dense/int8/lora", "Embedding/int4"])
def test_keras_3s_give_those_of_stock_keras(name, tmp_path):
    writing.write(keras, 3, name, of_keras3.families()[name], tmp_path / "family")
    assert formats_with_faults(tmp_path / "family") == {}


def test_no_layer_of_keras_3_is_left_out():
    swept = " ".join(
        f"{name} {list(found.branches)}" for name, found in of_keras3.families().items()
    )
    classes = {
        cls.__name__.replace("Grouped", "Group")
        for cls in vars(keras.layers).values()
        if isinstance(cls, type) and issubclass(cls, keras.Layer)
    }
    assert [name for name in classes if name not in f"{swept} {NOT_SWEPT}"] == []


def test_a_vocabulary_that_the_file_lacks_is_named_and_can_be_set(path):
    numbers = families.whole(5, 2, 3, dtype="int64")
    (lookup := keras.layers.IntegerLookup(name="ids")).adapt(numbers)
    (model := keras.Sequential([keras.Input((3,), dtype="int64"), lookup])).save(path)
    with pytest.warns(UserWarning, match="does not hold the vocabulary of ids.*set_vocabulary"):
        loaded = kerchive.load(path)
    loaded.layers[0].set_vocabulary(lookup.get_vocabulary())
    assert (loaded.predict_on_batch(numbers) == model.predict_on_batch(numbers)).all()
