"""A load or a restore holds little beside the model, and a failed one still changes nothing."""

import json
import threading

import large
import numpy as np
import pytest

import crafting
import flavours
import forks
import kerchive
from kerchive.snapshot import regions
from servers import web
from zoo.base import FLAVOUR, X, Y, assert_same, compiled, functional, keras, layers, values


def test_reading_a_large_model_adds_at_most_a_tensor_and_128_mb(tmp_path):
    names = {"torch": ["m.safetensors", "m.h5"], "jax": ["m.h5", "m.keras"]}.get(FLAVOUR, ["m.h5"])
    added = json.loads(forks.run("-m", "large", tmp_path, *names).splitlines()[-1])
    assert large.COUNT * large.TENSOR_MB > 2 * (large.TENSOR_MB + 122)
    assert max(added.values()) < large.TENSOR_MB + 122, added


@pytest.mark.once("tensorflow")
def test_the_bound_on_memory_holds_with_the_allocator_of_onednn(tmp_path):
    with_onednn = {"TF_ENABLE_ONEDNN_OPTS": "1"}
    said = flavours.run("-m", "large", tmp_path, "m.h5", variables=with_onednn)
    added = json.loads(said.splitlines()[-1])
    assert max(added.values()) < large.TENSOR_MB + 122, added


def network():
    model = compiled(functional(*(layers.Dense(n, name=f"d{n}") for n in (30, 40, 2))))
    model.train_on_batch(X, Y)
    return model


def state_of(model):
    variables = model.optimizer.variables
    return values([*model.weights, *(variables() if callable(variables) else variables)])


@pytest.mark.once("tensorflow")
def test_large_variables_of_each_type_are_restored_on_tensorflow(path):
    import tensorflow as tf

    kinds = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
    kinds += "bfloat16", "float16", "float32", "float64", "complex64", "bool"

    def variables(numbers):
        return {k: tf.Variable(numbers.astype(tf.as_dtype(k).as_numpy_dtype)) for k in kinds}

    source, target = variables(np.arange(70_000) % 100), variables(np.zeros(70_000))
    kerchive.save(network(), path, state=source)
    kerchive.restore(network(), path, state=target)
    assert_same(values(target.values()), values(source.values()))


class Picky:
    def __init__(self, refuses=None):
        self.number, self.refuses = 0 if refuses else 1, refuses

    def get_state(self):
        return self.number

    def set_state(self, number):
        if number == self.refuses:
            raise ValueError("not that one")
        self.number = number


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(regions, "BATCH_BYTES", 200)


@pytest.mark.usefixtures("small_batches")
def test_a_restore_in_many_batches_is_all_or_nothing(path):
    source, target = network(), network()
    kerchive.save(source, path, state={"picky": Picky()})
    before = state_of(target)
    with pytest.raises(kerchive.MismatchError, match=r"not that one.*Nothing was changed"):
        kerchive.restore(target, path, state={"picky": Picky(refuses=1)})
    assert_same(state_of(target), before)

    with kerchive.open(path) as archive:
        last = [name for name in archive.tensors if name.startswith("optimizer")][-1]
    crafting.flip(path, offset := crafting.offset_of(path, f"kerchive/tensors/{last}"))
    with pytest.raises(kerchive.CorruptError):
        kerchive.restore(target, path)
    assert_same(state_of(target), before)

    crafting.flip(path, offset)
    kerchive.restore(target, path, state={"picky": (picky := Picky(refuses=2))})
    assert_same(state_of(target), state_of(source))
    assert picky.number == 1


@pytest.mark.once("torch")
@pytest.mark.usefixtures("small_batches")
def test_a_remote_restore_asks_for_later_batches_while_it_waits_for_one(path, tmp_path):
    source, target = network(), network()
    kerchive.save(source, path)
    first, later = (
        crafting.offset_of(path, f"kerchive/tensors/d30/{n}") for n in ("kernel", "bias")
    )
    has_asked = {first: threading.Event(), later: threading.Event()}
    has_met = []

    def hold_back(request):
        if (start := int(request.headers["Range"][6:].partition("-")[0])) in has_asked:
            has_asked[start].set()
            has_met.append(all(event.wait(30) for event in has_asked.values()))

    with web.files(tmp_path) as port, web.relay(port) as site:
        url, before = f"http://127.0.0.1:{site.port}/{path.name}", state_of(target)
        crafting.flip(path, later)
        with pytest.raises(kerchive.CorruptError, match="d30/bias"):
            kerchive.restore(target, url)
        assert_same(state_of(target), before)

        crafting.flip(path, later)
        site.spoil = hold_back
        kerchive.restore(target, url)
    assert has_met == [True, True]
    assert_same(state_of(target), state_of(source))


@pytest.mark.once("torch")
@pytest.mark.usefixtures("small_batches")
def test_a_file_that_is_overwritten_in_place_between_the_two_passes_is_owned_up_to(path):
    class Vandal(Picky):
        def set_state(self, number):
            if number == 1:
                crafting.flip(path, offset)

    kerchive.save(network(), path, state={"picky": Picky()})
    offset = crafting.offset_of(path, "kerchive/tensors/d2/kernel")
    with pytest.raises(kerchive.RebuildError, match="partly changed"):
        kerchive.restore(network(), path, state={"picky": Vandal(refuses=2)})


@pytest.mark.usefixtures("small_batches")
@pytest.mark.parametrize("incremental", [False, True])
def test_a_resume_in_many_batches_passes_over_damage_and_is_exact(tmp_path, incremental):
    def train():
        keras.utils.set_random_seed(0)
        model = functional(layers.Dense(300, name="body", trainable=False), layers.Dense(2))
        checkpoint = kerchive.Checkpoint(
            tmp_path, every_steps=3, keep=None, incremental=incremental
        )
        data = kerchive.Batches(np.tile(X, (2, 1)), np.tile(Y, (2, 1)), batch_size=4)
        compiled(model).fit(data, epochs=2, verbose=0, callbacks=[checkpoint])
        return state_of(model), checkpoint

    whole, checkpoint = train()
    newest = tmp_path / checkpoint.run.list()[-1].name
    assert bool(kerchive.open(newest).references) == incremental
    crafting.flip(newest, crafting.offset_of(newest, "kerchive/tensors/optimizer/iterations"))
    with pytest.warns(kerchive.CheckpointWarning, match="damaged"):
        again, checkpoint = train()
    assert (checkpoint.resumed.step, checkpoint.resumed.exact) == (6, True)
    assert_same(again, whole)
