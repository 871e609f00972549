"""KerasHub tasks, and objects of TensorFlow Probability and Optax. `make test-hub` runs it."""

import json

import numpy as np
import pytest

import flavours
import forks
import kerchive
from zoo.base import FLAVOUR, X, assert_same, functional, layers, mlp, to_numpy

pytest.importorskip("keras_hub", reason="Run `make test-hub`")
import hub_tasks

pytestmark = pytest.mark.only("jax", "tensorflow", "torch")
# Tracing is slow, so a plain run takes all of them on PyTorch alone.
FEW = {"jax": ["gemma"]}
NAMES = list(hub_tasks.TASKS) if flavours.IS_THOROUGH else FEW.get(FLAVOUR, list(hub_tasks.TASKS))


@pytest.fixture(scope="module")
def trips(tmp_path_factory):
    """What `hub_tasks.save` returned for each task, and what came back in a fresh process."""
    folder = tmp_path_factory.mktemp("hub")
    saved = {name: hub_tasks.save(name, folder) for name in NAMES}
    flavours.run("-m", "hub_tasks", folder, *NAMES)
    return saved, json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.thorough("tensorflow")
def test_a_task_answers_and_trains_the_same_after_a_load_a_restore_and_a_resume(trips, name):
    (report, went_on, left_alone), results = trips[0][name], trips[1]
    assert report.exact, report.notes
    assert results[f"{name}.load"] == went_on
    assert results[f"{name}.restore"] == went_on | {"other_settings": []}
    assert results[f"{name}.resume"] == {"weights": left_alone, "reasons": []}


@pytest.mark.only("torch")
def test_a_glob_takes_the_adapters_alone_into_a_task_with_another_sampler(path):
    kerchive.save(hub_tasks.gpt2_with_lora(), path)
    task = hub_tasks.gpt2_with_lora()
    task.compile(sampler="greedy")
    restored = kerchive.restore(task, path, only="*lora_kernel_*").restored
    assert len(restored) == sum("lora" in weight.name for weight in task.weights) == 4
    assert kerchive.restore(task, path).mismatched == {}


@pytest.mark.only("jax")
def test_an_optax_state(path):
    import jax
    import optax

    weights = {"w": jax.numpy.ones(3)}
    optimizer = optax.MultiSteps(optax.inject_hyperparams(optax.adamw)(0.1), 2)
    state = optimizer.init(weights)
    for _ in range(3):
        _, state = optimizer.update(weights, state, weights)
    kerchive.save(model := mlp(), path, state={"optax": state})
    for given in (None, optimizer.init(weights)):
        kerchive.restore(model, path, state=(entries := {"optax": given}))
        assert jax.tree.structure(entries["optax"]) == jax.tree.structure(state)
        updates = (optimizer.update(weights, each, weights) for each in (entries["optax"], state))
        assert_same(*map(jax.tree.leaves, updates))


class Density(layers.Layer):
    def __init__(self):
        import tensorflow as tf
        from tensorflow_probability import bijectors, distributions

        super().__init__()
        base = distributions.MultivariateNormalDiag(tf.Variable(np.random.rand(4).astype("f4")))
        chain = bijectors.Chain([bijectors.Shift(1.0), bijectors.Scale(2.0)])
        self.prior = distributions.TransformedDistribution(base, chain)

    def call(self, x):
        return self.prior.log_prob(x)


class Sampling(Density):
    def call(self, x):
        return x + self.prior.sample()


@pytest.mark.only("tensorflow")
def test_a_distribution_of_tensorflow_probability(path):
    model, other = functional(Density()), functional(Density())
    assert kerchive.save(model, path, code=True).exact
    kerchive.restore(other, path)
    assert_same([to_numpy(other(X))], [to_numpy(model(X))])
    program = """if True:
        import sys, kerchive
        from zoo.base import X
        print(kerchive.load(sys.argv[1], run_code=True)(X).numpy().tolist())
    """
    assert forks.run("-c", program, path).splitlines()[-1] == str(to_numpy(model(X)).tolist())
    assert not kerchive.save(functional(Sampling()), path).exact
