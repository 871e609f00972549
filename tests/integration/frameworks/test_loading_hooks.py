"""A load skips initialisers on its own thread alone, and leaves a model that Keras can use."""

import sys
import threading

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
    functional,
    keras,
    layers,
    mlp,
    to_numpy,
    values,
)
from zoo.graphs import long_chain
from zoo.subclassed import Defaulted


class Counting(keras.initializers.Initializer):
    calls = 0

    def __call__(self, shape, dtype=None):
        Counting.calls += 1
        return keras.initializers.Ones()(shape, dtype)


def counted():
    return functional(layers.Dense(2, kernel_initializer=Counting()))


def test_no_initialiser_runs_during_a_load_and_all_do_afterwards(path):
    kerchive.save(counted(), path)
    before = Counting.calls
    loaded = kerchive.load(path, custom_objects=[Counting])
    assert Counting.calls == before
    assert loaded.get_weights()[0].min() == counted().get_weights()[0].min() == 1


class Bystander(layers.Layer):
    """Makes variables that the file knows nothing of, here and on another thread."""

    made: tuple = ()

    def __init__(self, **options):
        super().__init__(**options)
        made = [counted()]
        thread = threading.Thread(target=lambda: made.append(counted().get_weights()[0]))
        thread.start()
        thread.join()
        Bystander.made = tuple(made)

    def call(self, x):
        return x

    def get_config(self):
        return super().get_config()


def test_variables_that_are_not_in_the_file_get_their_initial_values(path):
    kerchive.save(functional(Bystander()), path)
    Bystander.made = ()
    kerchive.load(path, custom_objects=[Bystander])
    on_this_thread, on_another = Bystander.made
    assert on_this_thread.get_weights()[0].min() == on_another.min() == 1


def test_a_variable_that_the_file_lacks_is_an_error(path):
    class Growing(layers.Layer):
        names = ("a",)

        def __init__(self, **options):
            super().__init__(**options)
            self.own = {name: self.add_weight(name=name, shape=()) for name in self.names}

        def call(self, x):
            return x

        def get_config(self):
            return super().get_config()

    kerchive.save(functional(Growing(name="growing")), path)
    Growing.names = ("a", "b")
    with pytest.raises(kerchive.MismatchError, match=r"growing/own/b +is not in the file"):
        kerchive.load(path, custom_objects=[Growing])


def test_threads_save_and_load_at_once(tmp_path):
    models, results = [mlp() for _ in range(4)], {}

    def trip(number):
        kerchive.save(models[number], tmp_path / f"{number}.h5")
        results[number] = values(kerchive.load(tmp_path / f"{number}.h5").weights)

    threads = [threading.Thread(target=trip, args=(number,)) for number in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for number, model in enumerate(models):
        assert_same(results[number], values(model.weights))


def test_a_loaded_model_can_be_inspected_extended_and_saved_by_keras(path):
    original = compiled(functional(mlp(3, name="inner"), layers.Dense(2, name="out")))
    kerchive.save(original, path)
    model = kerchive.load(path)

    summaries = [[], []]
    for lines, which in zip(summaries, (original, model), strict=True):
        which.summary(print_fn=lambda line, lines=lines, **_: lines.append(line))
    assert summaries[0] == summaries[1]
    names = [[w.path if IS_KERAS3 else w.name for w in m.weights] for m in (original, model)]
    assert names[0] == names[1]

    extended = compiled(keras.Model(model.input, layers.Dense(2)(model.get_layer("out").input)))
    assert np.isfinite(extended.fit(X, Y, verbose=0).history["loss"][0])
    model.save(stock := str(path.with_suffix(".keras")))
    assert_same([keras.models.load_model(stock).predict_on_batch(X)], [model.predict_on_batch(X)])


def test_a_loaded_subclass_keeps_its_arguments_for_stock_keras(path):
    original = Defaulted(width=7)
    original(X)
    kerchive.save(original, path)
    assert kerchive.load(path, trusted="zoo").get_config() == original.get_config()


def test_two_loads_share_no_memory(path):
    kerchive.save(compiled(mlp(), "sgd"), path)
    first, second = kerchive.load(path), kerchive.load(path)
    before = values(second.weights)
    first.train_on_batch(X, Y)
    assert_same(values(second.weights), before)


@pytest.mark.only("jax", "tf_keras")
@pytest.mark.thorough("tf_keras")
def test_two_thousand_layers(path):
    model = long_chain(2000)
    kerchive.save(model, path)
    program = (
        "import sys, kerchive; from zoo.base import X, to_numpy; limit = sys.getrecursionlimit();"
        "model = kerchive.load(sys.argv[1]); assert sys.getrecursionlimit() == limit;"
        "print(to_numpy(model(X)).tobytes().hex())"
    )
    assert sys.getrecursionlimit() < 2000
    assert forks.run("-c", program, path).strip() == to_numpy(model(X)).tobytes().hex()


@pytest.mark.only("tf_keras")
def test_dropout_that_cannot_be_saved_is_reported(path):
    (note,) = kerchive.save(functional(layers.Dropout(0.5)), path).notes
    assert "enable_tf_random_generator" in note


@pytest.mark.only("torch")
def test_pytorchs_generator_is_set_only_for_a_model_that_draws_from_it(path):
    import torch

    for model, options, is_set in (
        (mlp(), {"generators": True}, False),
        (functional(layers.Dropout(0.5, seed=1)), {"generators": True}, False),
        (functional(layers.Dropout(0.5)), {}, False),
        (functional(layers.Dropout(0.5)), {"generators": True}, True),
    ):
        kerchive.save(model, path)
        drawn = torch.rand(1)
        kerchive.load(path, **options)
        assert bool(torch.rand(1) == drawn) == is_set
