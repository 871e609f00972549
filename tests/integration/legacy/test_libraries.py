"""Layers that were not Keras's when a file was written, against what their formulas give."""

import numpy as np
import pytest

import flavours
import kerchive
from legacy import handmade
from legacy.every_layer.families import floats
from legacy.references import assert_close
from zoo.base import keras

pytestmark = [pytest.mark.only(*flavours.KERAS3), pytest.mark.thorough("torch", "tensorflow")]
X = floats(2, 4, 3, 6)
AFFINE = {"epsilon": 0.1, "center": True, "scale": True} | {
    f"{weight}_{kind}": "ones" if kind == "initializer" else None
    for weight in ("gamma", "beta")
    for kind in ("initializer", "regularizer", "constraint")
}


def file_with(path, cls, config, weights=None, version="2.2.4"):
    layer = handmade.layer(cls, "only", batch_input_shape=[None, *X.shape[1:]], **config)
    named = {f"only/{name}:0": array for name, array in (weights or {}).items()}
    return handmade.write(path, [layer], {"only": named}, keras_version=version)


def assert_gives(file, expected, tmp_path):
    kerchive.save(model := kerchive.load(file), copy := tmp_path / "copy.h5", durable=False)
    for found in model, kerchive.load(copy):
        assert_close(keras.ops.convert_to_numpy(found(X)), expected)


@pytest.mark.parametrize(
    ("axis", "over", "shape", "names"),
    [
        (None, (1, 2, 3), (1,), ("gamma", "beta")),
        (-1, (1, 2), (6,), ("gamma", "beta")),
        (1, (2, 3), (4, 1, 1), ("beta",)),
        (3, (1, 2), (6,), ()),
    ],
)
def test_contribs_instance_normalization(axis, over, shape, names, path, tmp_path):
    weights = {name: floats(shape[0], seed=n) for n, name in enumerate(names)}
    config = AFFINE | {"axis": axis, "scale": "gamma" in names, "center": "beta" in names}
    normal = (X - X.mean(over, keepdims=True)) / (X.std(over, keepdims=True) + 0.1)
    shaped = {name: weight.reshape(shape) for name, weight in weights.items()}
    expected = normal * shaped.get("gamma", 1) + shaped.get("beta", 0)
    assert_gives(file_with(path, "InstanceNormalization", config, weights), expected, tmp_path)


def test_contribs_groups_are_bands_of_an_image(path, tmp_path):
    weights = {"gamma": floats(6), "beta": floats(6, seed=1)}
    file = file_with(path, "GroupNormalization", AFFINE | {"axis": -1, "groups": 2}, weights)
    bands = X.reshape(2, 2, -1)
    normal = (bands - bands.mean(2, keepdims=True)) / np.sqrt(bands.var(2, keepdims=True) + 0.1)
    gamma, beta = (weight.reshape(2, 1, 3) for weight in weights.values())
    assert_gives(file, (normal.reshape(2, 2, -1, 3) * gamma + beta).reshape(X.shape), tmp_path)


@pytest.mark.parametrize(
    ("cls", "config", "version", "name"),
    [
        # It may be a copy of Addons' or of keras-contrib's.
        ("GroupNormalization", AFFINE | {"axis": -1, "groups": 2}, "2.8.0", "GroupNormalization"),
        ("InstanceNormalization", {"epsilon": 1e-5}, "2.8.0", "InstanceNormalization"),
        ("LayerNormalization", {}, "2.2.4", "LayerNormalization"),
        # Keras had these names, and would have written other settings.
        ("LayerNormalization", {"epsilon": 1e-6}, "2.8.0", "LayerNormalization"),
        ("Attention", {"return_sequences": True}, "2.8.0", "Attention"),
        ("Softmax", {}, "2.8.0", "Softmax"),
        ("Stack", {}, "2.15.0", "Stack"),
        ("Activation", {"activation": "gelu"}, "2.2.4-tf", "gelu"),
    ],
)
def test_a_name_that_may_be_the_authors_is_refused(cls, config, version, name, path):
    with pytest.raises(kerchive.TrustError, match=f'custom_objects={{"{name}": {name}}}'):
        kerchive.load(file_with(path, cls, config, version=version))


def test_the_initializer_identity_is_not_the_later_layer(path):
    config = {"units": 6, "kernel_initializer": {"class_name": "Identity", "config": {"gain": 1.0}}}
    weights = {"kernel": floats(6, 6), "bias": floats(6)}
    model = kerchive.load(file_with(path, "Dense", config, weights))
    assert type(model.layers[0].kernel_initializer) is keras.initializers.Identity


def test_the_callers_class_goes_before_a_stand_in(path):
    class FixedDropout(keras.layers.Dropout):
        pass

    file = file_with(path, "FixedDropout", {"rate": 0.5, "noise_shape": [None, 1, 1, 1]})
    assert type(kerchive.load(file, custom_objects=[FixedDropout]).layers[0]) is FixedDropout
    dropped = keras.ops.convert_to_numpy(kerchive.load(file)(X, training=True))
    assert all(not a.any() or np.allclose(a, 2 * b) for a, b in zip(dropped, X, strict=True))
