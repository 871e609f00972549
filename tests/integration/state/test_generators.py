"""A load changes only the model: the process's generators stay as the script has seeded them."""

import copy
import pickle
import random

import numpy as np
import pytest

import forks
import kerchive
from zoo import trips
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

ADVICE = "generators=True"


@pytest.fixture(autouse=True)
def _with_generators_in_layers(monkeypatch):
    if not IS_KERAS3:
        monkeypatch.setattr(keras.src.backend, "_USE_GENERATOR_FOR_RNG", True)


class Noisy(layers.Layer):
    def call(self, x):
        return x + np.float32(np.random.normal() + random.random())


class Doubling(layers.Layer):
    def call(self, x):
        return ops.tanh(x) * 2


def noisy():
    stack = Noisy(), layers.Dense(8), layers.Dropout(0.5), layers.Dense(2)
    return compiled(functional(*stack), run_eagerly=True)


def dropping(seed=None):
    return functional(layers.Dense(16), layers.Dropout(0.5, seed=seed), layers.Dense(2))


def under_patch(function, *arguments):
    with kerchive.patch_keras(trusted=[__name__]):
        return function(*arguments)


def trained_on(model):
    model.train_on_batch(X, Y)
    return values(model.weights)


WAYS = {
    "load": lambda model, path: kerchive.load(path, trusted=__name__),
    "restore": kerchive.restore,
    "load_weights": lambda model, path: under_patch(model.load_weights, path),
    "pickle": lambda model, path: pickle.loads(under_patch(pickle.dumps, model)),
    "deepcopy": lambda model, path: under_patch(copy.deepcopy, model),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.thorough("jax", "tensorflow")
def test_no_generator_of_the_process_is_set_or_advanced(path, way):
    trained_on(model := noisy())
    kerchive.save(model, path)
    keras.utils.set_random_seed(7)
    before = trips.global_random_state()
    WAYS[way](model, path)
    assert trips.global_random_state() == before


@pytest.mark.only("torch", "tf_keras")
def test_the_report_names_the_argument_with_which_a_new_process_takes_the_same_step(path):
    trained_on(model := noisy())
    report = kerchive.save(model, path, code=True)
    assert report.exact and ADVICE in str(report)
    np.savez(path.with_suffix(".npz"), *trained_on(model))
    program = """if True:
        import sys, numpy as np, kerchive
        from zoo.base import X, Y, assert_same, differ, values

        def next_step(model):
            model.train_on_batch(X, Y)
            return values(model.weights)

        path = sys.argv[1]
        expected = list(np.load(path.replace(".h5", ".npz")).values())
        assert differ(next_step(kerchive.load(path, run_code=True)), expected)
        model = kerchive.load(path, run_code=True, generators=True)
        assert_same(next_step(model), expected)
        kerchive.restore(model, path, generators=True)
        assert_same(next_step(model), expected)
    """
    forks.run("-c", program, path)


@pytest.mark.once("torch")
def test_they_are_set_on_request_for_a_part_too_and_always_by_a_run(path, tmp_path):
    kerchive.save(model := noisy(), path)
    (run := kerchive.Run(tmp_path / "run")).save(1, model)
    saved = trips.global_random_state()
    for set_them in (
        lambda: kerchive.load(path, trusted=__name__, compile=False, generators=True),
        lambda: kerchive.restore(model, path, only=model.layers[-1].name, generators=True),
        lambda: run.restore(model),
    ):
        keras.utils.set_random_seed(7)
        set_them()
        assert trips.global_random_state() == saved


@pytest.mark.parametrize(
    ("make", "is_needed"),
    [
        (mlp, False),
        (lambda: functional(Doubling()), False),
        (lambda: dropping(seed=1), False),
        (dropping, FLAVOUR == "torch"),
    ],
)
def test_the_report_mentions_them_only_where_a_step_may_draw(path, make, is_needed):
    assert (ADVICE in str(kerchive.save(make(), path))) == is_needed


def load_weights(path):
    under_patch((model := dropping()).load_weights, path)
    return model


@pytest.mark.parametrize(
    ("include_optimizer", "load"),
    [
        (False, kerchive.load),
        (True, lambda path: under_patch(keras.models.load_model, path)),
        (True, load_weights),
    ],
    ids=["load", "load_model", "load_weights"],
)
def test_fine_tuning_follows_the_scripts_seed(path, include_optimizer, load):
    def masked(seed):
        keras.utils.set_random_seed(seed)
        return [to_numpy(load(path)(X, training=True)) for _ in range(2)]

    kerchive.save(dropping(), path, include_optimizer=include_optimizer)
    first, other = masked(1), masked(2)
    assert_same(first, masked(1))
    assert differ(first[:1], other[:1]) and differ(first[:1], first[1:])


def test_a_layer_that_was_given_a_seed_keeps_it(path):
    kerchive.save(model := dropping(seed=3), path, include_optimizer=False)
    keras.utils.set_random_seed(1)
    outputs = (to_numpy(each(X, training=True)) for each in (kerchive.load(path), model))
    np.testing.assert_array_equal(*outputs)


@pytest.mark.once("jax")
def test_two_loads_of_a_model_that_is_not_built_start_from_other_weights(path):
    kerchive.save(keras.Sequential([layers.Dense(3)]), path)
    assert differ(*([to_numpy(kerchive.load(path)(X))] for _ in range(2)))


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("saved_on", "restored_on"), [("mps", "mps"), ("xpu:1", "xpu:1"), ("cuda:1", "cuda:0")]
)
def test_the_generator_of_the_device_that_keras_computes_on_is_kept(
    path, monkeypatch, saved_on, restored_on
):
    import torch
    from keras.src.backend.torch import random as keras_random

    # No such device is here, so a dict plays its generators.
    states = {saved_on: torch.tensor([1, 2, 3], dtype=torch.uint8)}
    module = getattr(torch, torch.device(saved_on).type)
    monkeypatch.setattr(module, "get_rng_state", lambda device: states[str(device)])
    monkeypatch.setattr(module, "set_rng_state", lambda state, on: states.update({str(on): state}))
    model = dropping()
    monkeypatch.setattr(keras_random, "get_device", lambda: saved_on)
    kerchive.save(model, path)

    states.clear()
    monkeypatch.setattr(keras_random, "get_device", lambda: restored_on)
    kerchive.restore(model, path, generators=True)
    assert {name: state.tolist() for name, state in states.items()} == {restored_on: [1, 2, 3]}
