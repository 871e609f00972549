"""`base=`, `only=`, `dtype=` and `include_optimizer=`, with real models."""

import os

import ml_dtypes
import numpy as np
import pytest

import forks
import kerchive
from zoo.base import (
    IS_KERAS3,
    X,
    Y,
    assert_same,
    compiled,
    differ,
    functional,
    keras,
    layers,
    to_numpy,
    values,
)


def network(head="head", dtype=None):
    stack = layers.Dense(2000, name="body", dtype=dtype), layers.Dense(2, name=head, dtype=dtype)
    return functional(*stack)


def trained(model):
    compiled(model).train_on_batch(X, Y)
    return model


def weights(model):
    return values(model.weights)


FRESH = """
import sys, numpy as np, kerchive
from zoo.base import X, Y
for name in sys.argv[1:]:
    model = kerchive.load(name)
    model.train_on_batch(X, Y)
    print(np.asarray(model.predict_on_batch(X)).tobytes().hex())
"""


@pytest.mark.filterwarnings("ignore::kerchive.FormatWarning")
def test_a_base_of_any_format_gives_a_model_that_trains_on_alike(tmp_path):
    model = network()
    names = ["b.h5", "b.keras", "b.weights.h5", "b.safetensors"]
    for name in names:
        kerchive.save(model, tmp_path / name)
    model.get_layer("body").trainable = False
    trained(model)
    deltas = [tmp_path / f"on-{name}.kerchive" for name in names]
    for name, delta in zip(names, deltas, strict=True):
        report = kerchive.save(model, delta, base=tmp_path / name)
        assert report.exact and report.stock_view is None
        assert kerchive.open(delta).references == {"body/kernel": name, "body/bias": name}
    model.train_on_batch(X, Y)
    expected = np.asarray(model.predict_on_batch(X)).tobytes().hex()
    assert forks.run("-c", FRESH, *deltas).split() == [expected] * len(names)

    other = network()
    before = weights(other)
    for name, delta in zip(names, deltas, strict=True):
        with pytest.raises(kerchive.UsageError, match="is the base of"):
            kerchive.save(other, tmp_path / name)
        # As another program would replace it.
        kerchive.save(other, tmp_path / f"other-{name}")
        (tmp_path / f"other-{name}").replace(tmp_path / name)
        for read in kerchive.load, lambda source: kerchive.restore(other, source):
            with pytest.raises(kerchive.CorruptError, match="not the base"):
                read(delta)
    assert_same(weights(other), before)


@pytest.mark.once("torch")
def test_a_base_on_another_store_is_named_by_the_caller(path):
    kerchive.save(model := network(), "memory://bases/b.h5")
    kerchive.save(model, path, base="memory://bases/b.h5")
    with pytest.raises(kerchive.CorruptError, match="base="):
        kerchive.load(path)
    assert_same(weights(kerchive.load(path, base="memory://bases/b.h5")), weights(model))
    kerchive.restore(other := network(), path, base="memory://bases/b.h5")
    assert_same(weights(other), weights(model))
    with pytest.raises(kerchive.UsageError, match="base"):
        kerchive.save(model, path.with_suffix(".safetensors"), base=path)


def test_a_part_of_a_model_restores_and_leaves_the_rest(path):
    source = trained(network())
    assert not kerchive.save(source, path, only="body").exact
    assert set(kerchive.open(path).tensors) == {"body/kernel", "body/bias"}
    for target in trained(network()), network(head="another"):
        before = weights(target)
        report = kerchive.restore(target, path)
        assert_same(weights(target), weights(source)[:2] + before[2:])
        assert report.restored == ("body/kernel", "body/bias") and report.missing
    with pytest.raises(kerchive.MismatchError, match="body"):
        kerchive.restore(functional(layers.Dense(2000, name="other")), path)
    with pytest.raises(kerchive.UsageError, match="restore"):
        kerchive.load(path)
    with pytest.raises(kerchive.UsageError, match="nothing_here"):
        kerchive.save(source, path, only="nothing_here")


def test_a_part_with_the_optimizer_keeps_every_slot_with_its_variable(path):
    source, target = trained(network()), compiled(network())
    kerchive.save(source, path, only=["head", "optimizer"])
    kerchive.restore(target, path)
    kerchive.save(source, whole := path.with_name("whole.h5"), only="optimizer")
    kerchive.save(target, path, only="optimizer")
    assert not kerchive.diff(whole, path).changed and len(kerchive.open(path).tensors) > 8
    assert differ(weights(target)[:1], weights(source)[:1])


@pytest.mark.only("torch")
def test_lora_adapters_alone(path):
    source, target = network(), network()
    for model in source, target:
        model.get_layer("body").enable_lora(2)
    kerchive.save(trained(source), path, only="*/lora_*")
    assert len(kerchive.restore(target, path).restored) == 2
    assert_same(*(values([m.get_layer("body").lora_kernel_b]) for m in (source, target)))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_sixteen_bits_halve_a_file_and_say_what_that_changes(path, dtype):
    model = trained(network())
    before, full = weights(model), kerchive.save(model, path).nbytes
    report = kerchive.save(model, path, dtype=dtype)
    rounded = [w.astype(getattr(ml_dtypes, dtype, dtype)).astype("float32") for w in before]
    assert report.nbytes < 0.62 * full and not report.exact
    assert (
        report.largest_change
        >= max(abs(a - b).max() for a, b in zip(before, rounded, strict=True))
        > 0
    )
    assert report.largest_change < 0.01 and f"{report.largest_change:.3g}" in str(report)
    assert_same(weights(model), before)
    assert_same(weights(copy := kerchive.load(path)), rounded)
    assert to_numpy(copy.optimizer.learning_rate) == to_numpy(model.optimizer.learning_rate)
    assert "cast" in kerchive.restore(copy, path).notes[0]


class Bare(layers.Layer):
    """It has no config, so its variable is made from the file's record."""

    def __init__(self, helper):
        super().__init__()
        self.helper, self.scale = helper, self.add_weight(name="scale", shape=(4,))

    def call(self, x):
        return x * self.scale


@pytest.mark.once("jax")
def test_a_rounded_variable_comes_back_in_its_own_type(path):
    kerchive.save(functional(Bare(np.ones(3))), path, dtype="bfloat16")
    assert [w.dtype for w in weights(kerchive.load(path, custom_objects=[Bare]))] == ["float32"]


def test_what_would_overflow_is_refused_by_a_save_and_by_a_cast(path):
    model, half = network(), network(dtype="float16")
    kerchive.save(model, path)
    with pytest.raises(kerchive.MismatchError, match=r"cast=True"):
        kerchive.restore(half, path)
    assert kerchive.restore(half, path, cast=True).notes
    for found, exact in zip(before := weights(half), weights(model), strict=True):
        assert np.array_equal(found, exact.astype("float16"))

    model.get_layer("head").set_weights([weights(model)[2], np.array([np.inf, 7e4], "float32")])
    kerchive.save(model, path)
    with pytest.raises(kerchive.MismatchError, match="head/bias"):
        kerchive.restore(half, path, cast=True)
    assert_same(weights(half), before)
    with pytest.raises(kerchive.UnsavableError, match=r"head/bias.*bfloat16"):
        kerchive.save(model, path.with_name("half.h5"), dtype="float16")
    assert os.listdir(path.parent) == [path.name]
    assert np.isfinite(kerchive.save(model, path, dtype="bfloat16").largest_change)


@pytest.mark.parametrize("name", ["m.h5", "m.keras"])
def test_without_the_optimizer_a_model_only_predicts(tmp_path, name):
    model = trained(network())
    assert not kerchive.save(model, tmp_path / name, include_optimizer=False).exact
    assert not [path for path in kerchive.open(tmp_path / name).tensors if "optimizer" in path]
    copy = kerchive.load(tmp_path / name, into="keras3" if IS_KERAS3 else "tf_keras")
    assert_same(weights(copy), weights(model))
    assert getattr(copy, "optimizer", None) is None
    assert isinstance(model.optimizer, keras.optimizers.Adam)


@pytest.mark.once("torch")
def test_the_statistics_of_small_features_survive_sixteen_bits(path):
    (norm := layers.Normalization()).adapt(small := X * 1e-4)
    kerchive.save(model := functional(norm, layers.Dense(2)), path, dtype="float16")
    outputs = (m.predict_on_batch(small) for m in (model, kerchive.load(path)))
    np.testing.assert_allclose(*outputs, atol=0.01)
