"""`load_weights` under the patch is all or nothing, and holds no second copy of the model."""

import errno
import gc
import tempfile
import tracemalloc

import numpy as np
import pytest

import kerchive
from kerchive.integrations.rollback import all_or_nothing
from kerchive.snapshot import regions
from zoo.base import FLAVOUR, X, Y, assert_same, compiled, functional, layers, values


@pytest.fixture(autouse=True)
def _small_batches(monkeypatch):
    monkeypatch.setattr(regions, "BATCH_BYTES", 200)


def network(last=2):
    return functional(layers.Dense(300), layers.Dense(300), layers.Dense(last))


def free(variables):
    """As KerasHub does before it loads a preset."""
    for variable in variables:
        variable.value.delete()


@pytest.mark.parametrize("has_room", [True, False])
def test_a_load_that_fails_half_way_is_taken_back(tmp_path, monkeypatch, has_room):
    def refuse(**options):
        raise OSError(errno.ENOSPC, "No space left on device")

    network(last=3).save_weights(path := str(tmp_path / "other.weights.h5"))
    before = values((model := network()).weights)
    if not has_room:
        monkeypatch.setattr(tempfile, "TemporaryFile", refuse)
    with kerchive.patch_keras(), pytest.raises(ValueError, match=r"(?i)shape"):
        model.load_weights(path)
    assert_same(values(model.weights), before)


def test_the_old_values_take_no_memory():
    def on_devices():
        gc.collect()
        return sum(a.nbytes for a in __import__("jax").live_arrays()) if FLAVOUR == "jax" else 0

    model = functional(*(layers.Dense(512) for _ in range(5)))
    with all_or_nothing(model):
        before = on_devices()
    tracemalloc.start()
    try:
        with all_or_nothing(model):
            held = tracemalloc.get_traced_memory()[0]
            for weight in model.weights:
                weight.assign(np.ones(weight.shape, "float32"))
            held += on_devices() - before
    finally:
        tracemalloc.stop()
    assert held < 4 * 512**2


@pytest.mark.only("jax")
@pytest.mark.parametrize("save", ["stock", "kerchive"])
def test_load_weights_fills_freed_variables(tmp_path, save):
    source, target, path = network(), network(), tmp_path / "model.weights.h5"
    source.save_weights(path) if save == "stock" else kerchive.save(source, path, format="kerchive")
    free(target.weights)
    with kerchive.patch_keras():
        target.load_weights(path)
    assert_same(values(target.weights), values(source.weights))


@pytest.mark.only("jax")
def test_a_failed_load_leaves_freed_variables_freed(tmp_path):
    network(last=3).save_weights(path := tmp_path / "other.weights.h5")
    free((model := network()).weights)
    with kerchive.patch_keras(), pytest.raises(ValueError, match="shape"):
        model.load_weights(path)
    assert all(weight.value.is_deleted() for weight in model.weights)


@pytest.mark.only("jax")
def test_freed_variables_are_restored_but_not_saved(path):
    def trained(data):
        (scaling := layers.Normalization()).adapt(data)
        (model := compiled(functional(scaling, layers.Dense(2)))).train_on_batch(X, Y)
        return model

    source, target = trained(X), trained(X + 1)
    kerchive.save(source, path)
    free(target.weights)
    with pytest.raises(kerchive.UnsavableError, match="its array was deleted"):
        kerchive.save(target, path)
    free(target.optimizer.variables)
    kerchive.restore(target, path)
    assert_same(values(target.optimizer.variables), values(source.optimizer.variables))
    np.testing.assert_array_equal(target(X), source(X))
