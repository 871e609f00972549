"""Finding a function's or a class's source, and checking it against the code that runs."""

import ast
import linecache
import textwrap
import types

import pytest

from kerchive.introspection import source

CLASS = """
    class Scale:
        def call(self, x):
            return x * 2
"""


@pytest.fixture
def script(tmp_path):
    """Runs one text as a module, whose file then holds `on_disk` if that is given."""

    def run(text, *, on_disk=None, rewrite=lambda tree: tree):
        path, text = tmp_path / "script.py", textwrap.dedent(text)
        path.write_text(textwrap.dedent(on_disk or text))
        linecache.checkcache(str(path))
        module = types.ModuleType("script")
        exec(compile(rewrite(ast.parse(text)), str(path), "exec"), vars(module))
        return module

    return run


def test_a_functions_source_has_no_decorators_and_no_defaults(script):
    module = script("""
        @(lambda function: function)
        def scale(x, by=2, *, plus=1):
            return x * by + plus
    """)
    expected = "def scale(x, by, *, plus):\n    return x * by + plus"
    assert source.function_source(module.scale) == expected


def test_lambdas_on_one_line_are_told_apart(script):
    module = script("pair = [lambda x: x + 1, lambda x: x + 2]")
    assert [source.function_source(f) for f in module.pair] == [
        "lambda x: x + 1",
        "lambda x: x + 2",
    ]


def test_a_closures_source_is_found(script):
    module = script("add = (lambda n: lambda x: x + n)(3)")
    assert source.function_source(module.add) == "lambda x: x + n"


@pytest.mark.parametrize("on_disk", ["def f(x): return x + 2", "def f(x): return (", "pass"])
def test_an_edited_function_has_no_source(script, on_disk):
    assert source.function_source(script("def f(x): return x + 1", on_disk=on_disk).f) is None


def test_source_that_was_found_once_outlives_an_edit(script):
    function = script("def f(x): return x + 1").f
    before = source.function_source(function)
    script("def f(x): return x + 2")
    assert source.function_source(function) == before == "def f(x):\n    return x + 1"


@pytest.mark.parametrize(("name", "is_believed"), [("@hook", True), ("other", False)])
def test_only_code_that_an_import_hook_rewrote_goes_unchecked(script, name, is_believed):
    def rewrite(tree):
        tree.body[0].body[0].value.id = name
        return tree

    function = script("def f(): return value", rewrite=rewrite).f
    assert (source.function_source(function) is not None) == is_believed


def test_the_definition_of_a_class_is_the_one_that_runs(script):
    module = script(CLASS + "    First = Scale\n" + CLASS.replace("2", "3"))
    assert "x * 2" in ast.unparse(source.class_definition(module.First))
    assert "x * 3" in ast.unparse(source.class_definition(module.Scale))


def test_an_edited_class_has_no_definition(script):
    assert source.class_definition(script(CLASS, on_disk=CLASS.replace("2", "3")).Scale) is None


def test_a_class_statement_needs_only_the_names_that_it_uses_as_it_runs():
    text = "class A(Base):\n  size = SIZE\n  twice = size * 2\n  def f(self, x: Hint): return later"
    compiled = source.compile_source(text, "<test>")
    assert source.names_needed_to_define(compiled) == {"Base", "SIZE"}
    assert "later" in source.global_names(compiled)


def test_the_globals_that_a_function_reads_and_assigns(script):
    module = script("""
        used, unused, count = 1, 2, 0
        def f():
            global count
            count = len([used for _ in "ab"])
    """)
    assert source.globals_of(module.f) == {"used": 1}
    assert source.assigned_names(module.f.__code__) == {"count"}
