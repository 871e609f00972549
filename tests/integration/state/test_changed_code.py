"""The code changes between a save and its load."""

import importlib
import sys

import numpy as np
import pytest

import crafting
import flavours
import kerchive
from zoo.base import X, assert_same, functional, layers, mlp

HEAD = "from zoo.base import keras, layers, ops\n"
BEFORE = """
class Head(layers.Layer):
    def __init__(self, units, inner=None, **options):
        super().__init__(**options)
        self.dense, self.inner = layers.Dense(units), inner
        if units > 9:
            self.wide = True
    def call(self, x):
        return self.dense(x)
"""
AFTER = """
class Head(layers.Layer):
    def __init__(self, units, inner=None, gain=1.0, squash="linear", rate=0.0, **options):
        super().__init__(**options)
        self.dense, self.inner = layers.Dense(units), inner
        if units > 9:
            self.wide = True
        half = gain / 2
        self.gain = 2 * half
        self.squash = keras.activations.get(squash)
        if rate:
            self.dropout = layers.Dropout(rate)
        {more}
    def call(self, x):
        assert not hasattr(self, "wide") and not hasattr(self, "dropout")
        return self.squash(self.dense(x) * self.gain) * {factor}
"""


@pytest.fixture
def write(tmp_path, monkeypatch):
    """A function that writes a module, and has the next import read it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def forget():
        for name in [name for name in sys.modules if name.startswith("heads")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    def write(name, text):
        file = tmp_path / f"{name.replace('.', '/')}.py"
        file.parent.mkdir(exist_ok=True)
        file.unlink(missing_ok=True)
        if text is not None:
            file.write_text(HEAD + text)
        forget()
        __import__("linecache").checkcache()

    yield write
    forget()


def saved(write, path, *arguments):
    write("heads", BEFORE)
    model = functional(importlib.import_module("heads").Head(2, *arguments))
    kerchive.save(model, path)
    return model.predict_on_batch(X)


@pytest.mark.parametrize("arguments", [(), (np.ones(2),)], ids=["known", "unknown"])
def test_a_constructor_that_has_gained_defaulted_arguments(write, path, arguments):
    """Keras keeps a layer's arguments only if they are all simple."""
    expected = saved(write, path, *arguments)
    write("heads", AFTER.format(more="", factor=1))
    assert_same([kerchive.load(path, trusted="heads").predict_on_batch(X)], [expected])


def test_a_new_attribute_is_worked_out_from_the_old_arguments_where_they_are_known(write, path):
    more = "self.share = 1 / units"
    expected = saved(write, path)
    write("heads", AFTER.format(more=more, factor="self.share"))
    assert_same([kerchive.load(path, trusted="heads").predict_on_batch(X)], [expected / 2])

    saved(write, path, np.ones(2))
    write("heads", AFTER.format(more=more, factor="self.share"))
    with pytest.raises(kerchive.RebuildError, match="lacks the attribute share"):
        kerchive.load(path, trusted="heads")


@pytest.mark.parametrize("arguments", [(), (np.ones(2),)], ids=["known", "unknown"])
def test_a_new_layer_with_weights_is_named_and_not_left_random(write, path, arguments):
    saved(write, path, *arguments)
    write("heads", AFTER.format(more="self.gate = layers.Dense(1)", factor="self.gate(x)"))
    with pytest.raises(kerchive.RebuildError, match=r"attribute gate.*has weights"):
        kerchive.load(path, trusted="heads")


@pytest.mark.parametrize(
    ("more", "factor"),
    [
        (
            "steps = []\n        if gain: steps.append(3)\n        self.steps = steps",
            "sum(self.steps)",
        ),
        ("o = {'k': 1}\n        o['k'] = 3 * gain\n        self.o = o", "self.o['k']"),
        ("self.k = 3 * gain\n    k = 1", "self.k"),
        ("self.fn = self.three\n    def three(self): return 3", "self.fn()"),
    ],
    ids=["local list", "local dict", "class default", "bound method"],
)
@pytest.mark.parametrize("arguments", [(), (np.ones(2),)], ids=["known", "unknown"])
def test_a_new_attribute_has_the_value_that_init_leaves(write, path, arguments, more, factor):
    expected = saved(write, path, *arguments)
    write("heads", AFTER.format(more=more, factor=factor))
    assert_same([kerchive.load(path, trusted="heads").predict_on_batch(X)], [expected * 3])


def test_a_new_attribute_that_a_helper_changes_is_not_guessed(write, path):
    saved(write, path, np.ones(2))
    more = "self.k = 1\n        self.set_k(units)\n    def set_k(self, k): self.k = k"
    write("heads", AFTER.format(more=more, factor="self.k"))
    with pytest.raises(kerchive.RebuildError, match="lacks the attribute k"):
        kerchive.load(path, trusted="heads")


def test_a_file_of_the_first_release_gains_attributes_too(write, path):
    expected = saved(write, path)
    with crafting.editing(path) as manifest:
        internals = crafting.instance_of(manifest, "Head")["internals"]
        del internals["parameters"], internals["unset"]
        manifest["format_version"] = 1
    write("heads", AFTER.format(more="", factor=1))
    assert_same([kerchive.load(path, trusted="heads").predict_on_batch(X)], [expected])


@pytest.mark.parametrize("left", [None, "", "from heads_package.inner import Head"])
def test_a_class_that_has_moved_is_found_in_its_new_module(write, path, left):
    expected = saved(write, path)
    write("heads", left)
    write("heads_package.inner", BEFORE)
    with pytest.raises(kerchive.TrustError, match=r"trust its new module.*custom_objects="):
        kerchive.load(path)
    model = kerchive.load(path, trusted="heads_package.inner")
    assert_same([model.predict_on_batch(X)], [expected])
    assert type(kerchive.load(path, trusted="heads_package").layers[1]) is type(model.layers[1])


def test_a_class_that_is_still_there_is_not_taken_for_its_namesake(write, path):
    saved(write, path)
    write("heads_too", BEFORE)
    with pytest.raises(kerchive.TrustError, match=r"heads\.Head"):
        kerchive.load(path, trusted="heads_too")


def test_the_errors_for_a_renamed_class_give_ways_out_that_fill_every_weight(write, path):
    expected = saved(write, path)
    write("heads", BEFORE.replace("Head", "Top"))
    top = importlib.import_module("heads").Top
    with pytest.raises(kerchive.RebuildError, match="custom_objects="):
        kerchive.load(path, trusted="heads")
    assert_same([kerchive.load(path, custom_objects={"Head": top}).predict_on_batch(X)], [expected])

    with pytest.raises(kerchive.MismatchError, match="rename=") as caught:
        kerchive.restore(model := functional(top(2)), path)
    assert "strict=False" not in str(caught.value)
    kerchive.restore(model, path, rename={"Head": "Top"})
    assert_same([model.predict_on_batch(X)], [expected])


def test_saving_a_model_whose_class_has_been_defined_again_warns(write, path):
    write("heads", BEFORE)
    model = functional((module := importlib.import_module("heads")).Head(2))
    assert kerchive.save(model, path).exact
    exec(BEFORE, vars(module))
    with pytest.warns(kerchive.FormatWarning, match="Head has been defined again"):
        report = kerchive.save(model, path)
    assert not report.exact and "Head" in report.notes[-1]


@pytest.mark.only(*flavours.KERAS3)
def test_run_code_is_enough_by_itself(write, path):
    from keras.applications.mobilenet_v2 import preprocess_input

    write("heads", BEFORE)
    model = functional(layers.Lambda(preprocess_input), importlib.import_module("heads").Head(2))
    kerchive.save(model, path)
    write("heads", BEFORE)
    loaded = kerchive.load(path, run_code=True)
    assert_same([loaded.predict_on_batch(X)], [model.predict_on_batch(X)])


DATASET = np.ones((300_000, 4), "float32")


def test_the_report_names_a_large_global_array_that_a_lambda_takes_along(path):
    report = kerchive.save(functional(layers.Lambda(lambda x: x - DATASET.mean()), mlp()), path)
    assert report.exact
    assert any("uses DATASET" in note and "4.8 MB" in note for note in report.notes)
