"""Where a class or a function comes from."""

import collections
import sys
import types

import pytest

from kerchive.introspection import origins


@pytest.mark.parametrize(
    ("module", "expected"),
    [("keras.src.layers", True), ("json", True), ("keras_hub", False), ("__main__", False)],
)
def test_frameworks_are_known_by_their_package(module, expected):
    assert origins.is_framework(module) == expected


@pytest.mark.parametrize(
    ("folder", "expected"), [("site-packages", True), ("dist-packages", True), ("project", False)]
)
def test_a_library_is_known_by_where_it_lies(monkeypatch, folder, expected):
    module = types.ModuleType(f"module_in_{folder}")
    module.__file__ = f"/somewhere/{folder}/module.py"
    monkeypatch.setitem(sys.modules, module.__name__, module)
    assert origins.is_library(f"{module.__name__}.part") == expected


@pytest.mark.parametrize(
    ("module", "expected", "is_stored"),
    [
        ("project.layers", "project.layers", False),
        (f"{origins.STORED_PACKAGE}.project.layers", "project.layers", True),
        ("__mp_main__", "__main__", False),
        (None, "__main__", False),
    ],
)
def test_a_symbol_keeps_its_first_modules_name(module, expected, is_stored):
    symbol = types.SimpleNamespace(__module__=module)
    assert origins.module_of(symbol) == expected
    assert origins.is_from_stored_code(symbol) == is_stored


def test_a_name_is_importable_only_if_it_gives_the_very_object():
    impostor = type("Counter", (), {"__module__": "collections"})
    assert origins.importable_name(collections.Counter.most_common) == "Counter.most_common"
    assert origins.importable_name(impostor) is None
    assert origins.importable_name(lambda: None) is None


def test_following_a_name_that_is_absent_gives_none():
    assert origins.follow(collections, "Counter.absent.deeper") is None
