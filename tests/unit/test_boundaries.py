"""The private names of Keras and its back ends stay in the adapters, loops and stand-ins."""

import ast
import re
import sys
from pathlib import Path

import pytest

import kerchive

SOURCE = Path(kerchive.__file__).parent
# `stores/` and `spark/` never see Keras's objects, and use private names of their own libraries.
EXEMPT = ("frameworks/", "training/loops/", "legacy/stand_ins/", "stores/", "spark/")
OF_NAMED_TUPLES = {"_asdict", "_field_defaults", "_fields", "_make", "_replace"}
BY_NAME = ("getattr", "hasattr", "setattr", "delattr")


def _is_call_of(node, *names):
    return isinstance(node, ast.Call) and ast.unparse(node.func) in names


def _accesses(tree):
    """Each object and attribute name in `x.name`, `getattr(x, "name")` and `vars(x)["name"]`."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield node.value, node.attr
        elif _is_call_of(node, *BY_NAME):
            yield node.args[0], getattr(node.args[1], "value", None)
        elif isinstance(node, ast.Subscript) and _is_call_of(node.value, "vars"):
            yield node.value.args[0], getattr(node.slice, "value", None)
        elif isinstance(node, ast.Call) and _is_call_of(getattr(node.func, "value", None), "vars"):
            for key in node.args[:1]:
                yield node.func.value.args[0], getattr(key, "value", None)


def leaks(text):
    """The private attributes that a module uses, and that are neither its own nor Python's."""
    tree = ast.parse(text)
    accesses = [
        (ast.unparse(owner), name) for owner, name in _accesses(tree) if isinstance(name, str)
    ]
    own = {name for owner, name in accesses if owner in ("self", "cls")}
    own |= {node.name for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)}
    imports = (node for node in ast.walk(tree) if isinstance(node, ast.Import))
    python = {alias.name for node in imports for alias in node.names} & sys.stdlib_module_names
    found = []
    for owner, name in accesses:
        is_private = re.match(r"_(?!_|kerchive_)", name) and name not in own | OF_NAMED_TUPLES
        # `Objects.private` returns a module of `keras.src`.
        is_module = name == "private" and owner.endswith("objects")
        if (is_private and owner not in python) or is_module:
            found.append(f"{owner}.{name}")
    return found


def test_no_private_name_is_used_outside_frameworks():
    files = [path.relative_to(SOURCE) for path in SOURCE.rglob("*.py")]
    found = {
        str(path): leaks((SOURCE / path).read_text())
        for path in files
        if not path.as_posix().startswith(EXEMPT)
    }
    assert len(found) > 50
    assert {path: names for path, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "line",
    [
        "layer._trainable",
        "self.model._jax_state",
        "hasattr(optimizer, '_hyper')",
        "vars(layer)['_name'] = name",
        "vars(layer).get('_name')",
        "fw.objects.private('backend')",
    ],
)
def test_a_leak_is_found(line):
    assert len(leaks(line)) == 1


@pytest.mark.parametrize(
    "text",
    ["self._pages = other._pages", "import sys; sys._getframe()", "row._replace()", "x.__dict__"],
)
def test_own_and_pythons_names_are_no_leak(text):
    assert leaks(text) == []
