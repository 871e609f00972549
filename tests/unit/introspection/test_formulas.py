"""Which stored functions are formulas, and what evaluating one may cost."""

import copy
import inspect
import types

import numpy as np
import pytest
from lambdas.evaluating import function_of

from kerchive.errors import LimitError
from kerchive.introspection.formulas import names
from kerchive.introspection.formulas.stored import Formulas
from kerchive.snapshot.records import Code, Import, Instance, Made, Symbol
from kerchive.snapshot.values import Fields, Ref


def code(source, **scope):
    return Code("function", "__main__", "<lambda>", source, globals=scope)


def test_a_formula_computes_what_its_source_would_and_passes_for_a_function():
    source = "lambda x, *, by: (x[1:, ::-1] * np.sqrt(by) - math.pi) ** 2 / len(x.shape)"
    function, x = function_of(source), np.arange(6.0).reshape(2, 3)
    expected = eval(source, {"np": np, "math": __import__("math")})(x, by=3)
    np.testing.assert_array_equal(function(x, by=3), expected)
    assert isinstance(function, types.FunctionType) and function.__name__ == "<lambda>"
    assert inspect.getfullargspec(function).kwonlyargs == ["by"]
    assert copy.deepcopy(function) is function


@pytest.mark.parametrize(
    "source",
    [
        *("lambda x: x.__class__", "lambda x: x.numpy()", "lambda x: x()", "lambda x: x[0](1)"),
        *("lambda x: open(x)", "lambda x: eval(x)", "lambda x: np.load(x)", "lambda x: np"),
        *("lambda x: np.sqrt", "lambda x: np.sqrt.__call__(x)", "lambda x: np.pi.real"),
        *("lambda x: x if x else 0", "lambda x: [v for v in x]", "lambda x: lambda: x"),
        *("lambda x: f'{x}'", "lambda x: '%d' % x", "lambda x: np.exp(x, out=x)"),
        *("lambda x: 1 << x", "lambda x: abs(**x)", "lambda x: unknown"),
        *("lambda x=print(1): x", "@print\ndef f(x): return x", "lambda x: (y := x)"),
        "def f(x):\n import os\n return x",
        "def f(x):\n x += 1\n return x",
        "def f(x):\n x[0] = 1\n return x",
        "def f(x):\n y = np.pi\n np = x\n return y",
        "def f(x):\n import numpy as x\n return x.sqrt(2)",
        *("lambda x: x\nprint(1)", "lambda x: " + "-" * 5000 + "x", "lambda x: x" + "+x" * 5000),
        *("lambda x: " + "(" * 5000, "lambda x: np" + ".a" * 5000, "\0", "", "lambda x, x: x"),
    ],
    ids=lambda source: ascii(source[:40]),
)
def test_anything_else_is_none(source):
    assert function_of(source) is None


@pytest.mark.parametrize(
    "body",
    [
        *(
            "9**9**9",
            "10**10 * 'a'",
            "[0] * 10**10",
            "['%999999999d'][0] % 1",
            "[[0] * 9999] * 9999",
        ),
        *("np.array([0] * 9999)[:, None] + np.array([0] * 99999)", "[*9999 * 'a']"),
    ],
)
def test_a_value_that_is_too_large_is_never_made(body):
    with pytest.raises(LimitError, match="larger than any model needs"):
        function_of(f"lambda x: {body}")(1)


def test_a_library_is_given_no_function_and_numpy_no_objects():
    for body in "max(1, 2, key=x)", "np.array([9], 'O')", "np.array([2**70])", "np.array('a')":
        with pytest.raises(TypeError, match="A stored function can"):
            function_of(f"lambda x: {body}")(print)


@pytest.mark.parametrize(
    ("record", "is_formula"),
    [
        (Import("numpy"), True),
        (Import("my_project.numpy"), False),
        (Import("numpy.testing"), False),
        (Code("module", "numpy", "numpy"), False),
        (Made("namespace", ["simple", Fields({"sqrt": 2})]), False),
        (Instance(0, "config"), False),
    ],
)
def test_a_name_counts_for_what_it_stands_for(record, is_formula):
    assert bool(Formulas([code("lambda x: np.sqrt(x)", np=Ref(1)), record]).at(0)) == is_formula


def test_a_formula_may_call_a_few_others_and_never_itself():
    caller = code("lambda x: f(x)", f=Ref(1))
    assert Formulas([caller, code("lambda x: x")]).at(0)
    assert Formulas([caller, Symbol("math", "sqrt")]).at(0)
    assert not Formulas([caller, Symbol("os", "system")]).at(0)
    assert not Formulas([caller, code("lambda x: open(x)")]).at(0)
    assert not Formulas([caller, code("lambda x: f(x)", f=Ref(0))]).at(0)
    many = "lambda x: " + "+".join(["f(x)"] * 20)
    assert not Formulas([code(many, f=Ref(1)), code(many, f=Ref(2)), code("lambda x: x")]).at(0)


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("tf_keras.api._v2.keras.backend.sum", "keras.backend.sum"),
        ("keras._tf_keras.keras.backend.sum", "keras.backend.sum"),
        ("tensorflow.compat.v1.keras.backend.sum", "keras.backend.sum"),
        ("keras.backend.tf.image.resize_bilinear", "tensorflow.image.resize_bilinear"),
        ("tensorflow.compat.v1.image.resize", "tensorflow.image.resize_images"),
        ("tensorflow.compat.v1.where", "tensorflow.compat.v1.where"),
    ],
)
def test_a_function_has_one_full_name(path, name):
    assert names.full_name(path) == name
