"""The walk finds each variable and generator once, and gives it a path."""

import functools
import random
import types

import numpy as np
import pytest

import toy_keras
from kerchive.frameworks.kinds import Role
from kerchive.state import children, script_state
from kerchive.state.walk import Walk
from toy_keras import Layer, Variable

FW = toy_keras.framework()


class Block(Layer):
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Helper:
    __slots__ = ("held",)

    def __init__(self, held):
        self.held = held

    def method(self):
        return self.held


def variables_of(root):
    return {node.path: node.obj for node in Walk(FW).visit({"": root}).having(Role.VARIABLE)}


@pytest.mark.parametrize(
    ("hide", "path"),
    [
        (lambda v: v, "part"),
        (lambda v: [0, (v,)], "part/1/0"),
        (lambda v: {"a/b": v}, "part/a%2Fb"),
        (lambda v: {"text": 1, Helper: v}, "part/#1"),
        (Helper, "part/held"),
        (lambda v: types.SimpleNamespace(_private=v), "part/private"),
        (lambda v: Helper(v).method, "part/self/held"),
        (lambda v: functools.partial(print, end=v), "part/keywords/end"),
        (lambda v: lambda: v, "part/v"),
    ],
)
def test_a_variable_is_found_under_any_kind_of_child(hide, path):
    assert variables_of(Block(part=hide(variable := Variable(1)))) == {path: variable}


def test_a_shared_variable_has_its_shortest_path_and_the_others_are_links():
    root = Block(inner=Block(deep=(shared := Variable(1))), near=shared)
    root.inner.parent = root
    walk = Walk(FW).visit({"": root})
    assert [node.path for node in walk.having(Role.VARIABLE)] == ["near"]
    assert {path: node.path for path, node in walk.links.items()} == {
        "inner/deep": "near",
        "inner/parent": "",
    }


def test_a_generator_has_an_accessor_that_sets_it():
    root = Block(rngs=[np.random.default_rng(0), random.Random(0)])
    accessors = {n.path: n.obj for n in Walk(FW).visit({"": root}) if n.path.endswith("generator")}
    assert list(accessors) == ["rngs/0/@numpy_generator", "rngs/1/@python_generator"]
    states = [accessor.get() for accessor in accessors.values()]
    drawn = [rng.random() for rng in root.rngs]
    for accessor, state in zip(accessors.values(), states, strict=True):
        accessor.set(state)
    assert [rng.random() for rng in root.rngs] == drawn


SCALE, FOR_PLOTS = Variable(2), Variable(3)
PARTS = types.SimpleNamespace(shift=Variable(4), token="made-up")


def shifted(x):
    return x + PARTS.shift


class Borrowing(Layer):
    count = Variable(0)

    def call(self, x):
        return self.scaled(shifted(x))

    def scaled(self, x):
        return x * SCALE

    def plot(self):
        return FOR_PLOTS


def test_the_scripts_variables_are_those_that_a_step_can_reach():
    found = script_state.find(Walk(FW).visit({"": Block(inner=Borrowing())}))
    assert found == {"SCALE": SCALE, "PARTS.shift": PARTS.shift, "Borrowing.count": Borrowing.count}


def test_keys_get_names_that_differ_and_that_no_path_can_be_mistaken_for():
    assert children.names([1, "1", "@script", children.SCRIPT, ("a", 2), object()]) == [
        *("1", "1~1", "%40script", "@script", "('a', 2)", "#5")
    ]
