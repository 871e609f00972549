"""Reading the bytecode that real interpreters from 2.7 to 3.14 made of `lambdas/functions.py`."""

import json
import marshal
import sys

import pytest
from lambdas import functions
from lambdas.evaluating import bytecode

import flavours
from kerchive.introspection import lambdas
from kerchive.introspection.bytecode.reading import read

BYTECODE = bytecode()
PYTHONS = ["2.7", *(f"3.{minor}" for minor in range(5, 15))]


def compiled(source, file="train.py"):
    return marshal.dumps(eval(compile(source, file, "eval")).__code__)


@pytest.mark.parametrize("python", PYTHONS)
def test_a_function_is_read_back_to_its_source(python):
    expected = functions.EXACT | ({} if python == "2.7" else functions.OF_PYTHON_3)
    found = {name: read(BYTECODE[python][name]) for name in expected}
    assert {name: (x.source, x.obstacle) for name, x in found.items()} == {
        name: (source, None) for name, source in expected.items()
    }
    assert found["closure"].free == ("means", "scale")


@pytest.mark.parametrize("python", PYTHONS)
def test_any_other_says_why_and_shows_what_it_can(python):
    for name, (_, shown) in functions.UNREADABLE.items():
        found = read(BYTECODE[python][name])
        assert found.obstacle and shown in found.source and "cannot be read" in found.source, name
    assert "branch" in read(BYTECODE[python]["branch"]).obstacle


@pytest.mark.parametrize("python", PYTHONS)
def test_a_function_from_windows_is_read_though_its_backslashes_are_slashes(python):
    for name in functions.EXACT.keys() - {"operators", "big_numbers"}:
        altered = BYTECODE[python][name].replace(b"\\", b"/")
        assert read(altered).source == functions.EXACT[name]


def test_a_number_that_windows_may_have_altered_is_not_believed():
    def on_windows(source, file="C:\\train.py"):
        return read(compiled(source, file).replace(b"\\", b"/"))

    assert "Windows" in on_windows("lambda x: x / 112.0").obstacle
    assert on_windows("lambda x: x / 2.5", "C:\\" + "a" * 89).source == "lambda x: x / 2.5"
    assert read(compiled("lambda x: x / 15.5")).obstacle is None


def test_the_encoding_of_early_releases_is_known():
    raw = BYTECODE["2.7"]["arithmetic"]
    assert lambdas.decoded(json.loads(json.dumps(raw.decode("raw_unicode_escape")))) == raw


def test_texts_are_escaped():
    found = read(compiled("lambda x: x['\\x1b[2J\\n'] if x else '\\u202e'"))
    assert "\\x1b[2J" in found.source and found.source.replace("\n", "").isprintable()


def test_shared_constants_and_deep_nesting_are_refused():
    code, doubled = (lambda x: x + 1.5).__code__, (0,)
    for _ in range(17):
        doubled = doubled, doubled
    constants = tuple(doubled if value == 1.5 else value for value in code.co_consts)
    assert "too many constants" in read(marshal.dumps(code.replace(co_consts=constants))).obstacle
    assert read(compiled("lambda x: x" + " + x" * 700)).obstacle
    assert read(b")\x01" * 100_000).obstacle and read(b"\xa9\x01r\0\0\0\0").obstacle


@pytest.mark.skipif(sys.platform != "linux", reason="It caps its memory as Linux does")
def test_fuzzing_finds_no_error_hang_or_difference():
    outcomes = json.loads(flavours.run("-m", "lambdas.fuzzing", 50, flavour="jax"))
    assert outcomes["generated_programs same"] == 50 and len(outcomes) == 5
