"""The paths that accelerators take, as far as a CPU can stand in. See also `test_gpu.py`."""

import io
from unittest import mock

import pytest

import kerchive
from kerchive.saving.export import comparison, runtimes
from kerchive.snapshot import buffers
from kerchive.snapshot.pool import Pool
from zoo.base import assert_same, functional, keras, layers, mlp, values

pytestmark = pytest.mark.only("jax")


@pytest.fixture
def fetched(monkeypatch):
    """Have JAX's arrays pass for a GPU's. It lists the sizes of the tensors in each fetch."""
    from kerchive.frameworks.backends import jax_backend

    backend, fetch, calls = jax_backend.BACKEND, jax_backend.BACKEND.fetch, []

    def noting(tensors, largest):
        calls.append([tensor.size for tensor in tensors])
        # On a CPU, the pinned copy may be the array's own memory.
        return fetch([tensor.copy() for tensor in tensors], largest)

    kerchive.save(mlp(), io.BytesIO())  # The first save tests the release of Keras.
    monkeypatch.setattr(jax_backend, "_pinned_beside", lambda s: s.with_memory_kind("pinned_host"))
    monkeypatch.setattr(backend, "pool", Pool(buffers.aligned))
    monkeypatch.setattr(backend, "has_gpu", lambda: True)
    monkeypatch.setattr(backend, "fetch", noting)
    return calls


@pytest.mark.parametrize("pinned_bytes", [1e9, 30])
def test_a_background_save_fetches_at_once_all_that_can_be_pinned(
    path, fetched, monkeypatch, pinned_bytes
):
    from kerchive.frameworks.backends.jax_backend import BACKEND

    monkeypatch.setattr(BACKEND, "most_pinned_bytes", lambda: pinned_bytes)
    model = functional(layers.Dense(1), layers.Dense(3))
    kerchive.save_async(model, path).result()
    assert fetched == ([[4, 1, 3, 3]] if pinned_bytes > 30 else [[4, 1], [3], [3]])
    assert_same(values(kerchive.load(path).weights), values(model.weights))


def test_a_save_fetches_the_next_large_tensor_ahead_and_each_only_once(path, fetched):
    model = functional(layers.Dense(1025), layers.Dense(1026), layers.Dense(1027), shape=(1024,))
    kerchive.save(model, path)
    assert fetched == [[1024 * 1025], [1025 * 1026], [1025], [1026 * 1027], [1026], [1027]]
    assert_same(values(kerchive.load(path).weights), values(model.weights))


@pytest.mark.usefixtures("fetched")
def test_a_restore_of_freed_variables_goes_through_the_pool(path, monkeypatch):
    from kerchive.frameworks.backends.jax_backend import BACKEND

    source, target = (functional(layers.Dense(256), shape=(256,)) for _ in range(2))
    kerchive.save(source, path)
    target.weights[0].value.delete()
    monkeypatch.setattr(BACKEND.pool, "take", take := mock.Mock(wraps=BACKEND.pool.take))
    kerchive.restore(target, path)
    take.assert_called_once_with(4 * 256**2)
    assert_same(values(target.weights), values(source.weights))


def test_arrays_of_several_processes_are_gathered_on_the_host(tmp_path, monkeypatch):
    import jax

    class Watched(layers.Dense):
        def save_own_variables(self, store):
            on_devices.append(sum(array.nbytes for array in jax.live_arrays()))
            super().save_own_variables(store)

    model, on_devices = functional(Watched(256), shape=(256,)), []
    before = sum(array.nbytes for array in jax.live_arrays())
    with monkeypatch.context() as patch:
        patch.setattr(type(model.weights[0].value), "is_fully_addressable", False)
        kerchive.save(model, path := tmp_path / "model.keras")
    assert on_devices[0] < before + 4 * 256**2
    assert isinstance(model.weights[0].value, jax.Array)
    copy = keras.models.load_model(path, {"Watched": Watched})
    assert_same(values(copy.weights), values(model.weights))


def test_an_export_is_checked_against_the_model_at_full_precision(monkeypatch):
    import jax

    class AsOnATpu(layers.Layer):
        def call(self, x):
            is_full = jax.config.jax_default_matmul_precision == "highest"
            return x if is_full else x.astype("bfloat16").astype("float32") * 1.01

    monkeypatch.setitem(runtimes.RUNNERS, "onnx", lambda path, inputs: list(inputs.values()))
    with jax.default_matmul_precision("bfloat16"):
        verdict = comparison.compare_served(functional(AsOnATpu()), "model.onnx")
    assert verdict == "Its outputs are the same."
