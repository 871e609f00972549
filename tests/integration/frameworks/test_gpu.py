"""What differs on a GPU. These run with KERCHIVE_GPU=1, under which all other tests use it too."""

import numpy as np
import pytest

import flavours
import kerchive
from zoo.base import X, Y, assert_same, compiled, functional, layers, mlp, values
from zoo.native import Native

pytestmark = pytest.mark.skipif(not flavours.HAS_GPU, reason="KERCHIVE_GPU is not set")

PREDICT = """
    import sys
    import numpy as np
    import kerchive
    from zoo.base import X, Y
    model = kerchive.load(sys.argv[1], trusted=["zoo"])
    np.save(sys.argv[2], model.predict_on_batch(X))
    model.train_on_batch(X, Y)
    kerchive.save(model, sys.argv[1])
"""


def predicted_elsewhere(path, variables):
    script = flavours.script(path.with_name("predict.py"), PREDICT)
    flavours.run(script, path, path.with_suffix(".npy"), variables=variables)
    return np.load(path.with_suffix(".npy"))


def is_on_gpu(variable):
    return any(word in str(variable.value.device).lower() for word in ("cuda", "gpu"))


@pytest.mark.only(*flavours.KERAS3)
def test_a_model_goes_to_a_cpu_and_comes_back(path):
    model = compiled(mlp())
    model.train_on_batch(X, Y)
    kerchive.save(model, path)
    found = predicted_elsewhere(path, flavours.ON_CPU)
    np.testing.assert_allclose(found, model.predict_on_batch(X), atol=1e-5)
    model.train_on_batch(X, Y)
    returned = kerchive.load(path)
    assert all(map(is_on_gpu, [*returned.weights, *returned.optimizer.variables]))
    np.testing.assert_allclose(returned.predict_on_batch(X), model.predict_on_batch(X), atol=1e-5)


@pytest.mark.only("jax")
def test_jax_needs_no_cpu_platform(path):
    kerchive.save(model := compiled(mlp()), path)
    found = predicted_elsewhere(path, {"JAX_PLATFORMS": "cuda"})
    np.testing.assert_array_equal(found, model.predict_on_batch(X))


@pytest.mark.only("torch")
@pytest.mark.parametrize("variables", [{}, flavours.ON_CPU], ids=["gpu", "cpu"])
def test_pytorchs_own_objects_come_back_where_they_work(path, variables):
    kerchive.save(model := compiled(functional(Native("cuda"), layers.Dense(2))), path)
    found = predicted_elsewhere(path, variables)
    np.testing.assert_allclose(found, model.predict_on_batch(X), atol=1e-5)


@pytest.mark.only("torch")
def test_a_generator_of_a_gpu_is_refused_where_there_is_none(path):
    kerchive.save(compiled(functional(Native("cuda", draws=True), layers.Dense(2))), path)
    predicted_elsewhere(path, {})
    with pytest.raises(AssertionError, match=r"RebuildError: .*Generator of a GPU"):
        predicted_elsewhere(path, flavours.ON_CPU)


@pytest.mark.only("torch")
def test_other_state_keeps_its_devices(path):
    import torch

    state = {"random": torch.get_rng_state(), "mean": torch.ones(2, device="cuda")}
    kerchive.save(model := mlp(), path, state=state)
    returned = dict.fromkeys(state)
    kerchive.restore(model, path, state=returned)
    assert (returned["random"].device.type, returned["mean"].device.type) == ("cpu", "cuda")


def test_a_background_save_holds_the_step_at_which_it_began(path):
    model = compiled(functional(layers.Dense(4096), layers.Dense(4096), layers.Dense(2)))
    model.train_on_batch(X, Y)
    before = values([*model.weights, *model.optimizer.variables])
    saving = kerchive.save_async(model, path)
    for _ in range(3):
        model.train_on_batch(X, Y)
    saving.result()
    kerchive.restore(model, path)
    assert_same(values([*model.weights, *model.optimizer.variables]), before)
