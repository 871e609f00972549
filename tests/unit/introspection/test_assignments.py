"""Which attributes a class's bytecode assigns, and when."""

import functools

from kerchive.introspection.assignments import Assignments, closure_of, functions_in


def _wrapped(function):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args)

    return wrapper


class Layer:
    def __init__(self):
        self.units = 4
        self._set_up()
        self.call(None)

    def _set_up(self):
        self.table = {}

    def build(self):
        self.kernel = 0

    @_wrapped
    def call(self, x):
        def count():
            self.calls = 1

        count()
        return self.kernel

    def compile(self):
        self.loss_function = None

    def set_state(self, state):
        self.loaded = state

    @property
    def rate(self):
        return self._rate

    @rate.setter
    def rate(self, value):
        self._rate = value


def test_attributes_are_sorted_by_when_they_are_assigned():
    found = Assignments([Layer])
    assert found.in_init == {"units"}
    assert found.constructed == {"units", "table", "kernel"}
    assert found.built == {"kernel"}
    assert found.compiled == {"loss_function"}
    assert found.anywhere == found.constructed | {"calls", "loss_function", "loaded", "_rate"}


def test_what_call_assigns_is_state_though_the_constructor_calls_it():
    assert Assignments([Layer]).running == {"calls"}


def test_reading_an_attribute_is_a_mention_and_no_assignment():
    found = Assignments([Layer])
    assert "kernel" in found.mentioned_from(["call"])
    assert found.assigned_from(["call"]) == {"calls"}


def test_only_the_given_classes_are_read():
    class Child(Layer):
        def build(self):
            self.bias = 0

    assert Assignments([Child]).anywhere == {"bias"}
    assert Assignments([Child, Layer]).built == {"bias", "kernel"}


def test_a_method_may_assign_more_names_than_one_byte_counts():
    names = {f"a{number}" for number in range(300)}
    scope = {}
    exec("def build(self): " + "; ".join(f"self.{name} = 0" for name in names), scope)
    assert Assignments([type("Wide", (), {"build": scope["build"]})]).built == names


def test_functions_are_found_behind_descriptors_and_decorators():
    def plain():
        pass

    for member in (staticmethod(plain), functools.cached_property(plain), property(None, plain)):
        assert list(functions_in(member)) == [plain]
    assert plain in functions_in(_wrapped(plain))
    assert list(functions_in(3)) == []


def test_a_closure_leaves_out_what_is_not_assigned_yet():
    early = 1

    def inner():
        return early, late

    assert closure_of(inner) == {"early": 1}
    late = 2
    assert closure_of(inner) == {"early": 1, "late": 2}
