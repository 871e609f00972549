"""A program finds every name, argument and flag that the released manual shows."""

import dataclasses

import pytest

from golden import interface

pytestmark = pytest.mark.only("torch")
# The breaks whose upgrade steps are in the changelog.
ANNOUNCED = {
    "core": [
        "kerchive.Checkpoint: on_change was ['keyword_only', \"'warn'\"], "
        "and is ['keyword_only', 'None']"
    ]
}


# Only the cluster suite has pyspark.
@pytest.mark.parametrize("part", ["core", pytest.param("spark", marks=pytest.mark.cluster)])
def test_nothing_of_the_released_interface_is_removed_or_changed(part):
    assert interface.broken_since_release(part) == ANNOUNCED.get(part, [])


def ours(name, *bases, **members):
    return type(name, bases, {"__module__": "kerchive", **members})


def breaks(old, new):
    return list(interface.broken(*(dict(interface.of_class("C", cls)) for cls in (old, new))))


@pytest.mark.parametrize(
    ("method", "words"),
    [
        (lambda self, a, b=1, *, c=2: 0, None),
        (lambda self, a, b=1, new=0, *, other=0, c=2, **more: 0, None),
        (lambda self, a, new=0, b=1, *, c=2: 0, "by position"),
        (lambda self, a, *, b=1, c=2: 0, "by position"),
        (lambda self, renamed, b=1, *, c=2: 0, "by position"),
        (lambda self, a, /, b=1, *, c=2: 0, "a was"),
        (lambda self, a, b=5, *, c=2: 0, "b was"),
        (lambda self, a, b=1: 0, "c was"),
        (lambda self, a, b=1, *, c=2, new: 0, "no default"),
        (property(), "kind was method"),
        (None, "is gone"),
    ],
)
def test_the_check_allows_additions_to_a_method_and_nothing_else(method, words):
    found = breaks(ours("C", f=lambda self, a, b=1, *, c=2: 0), ours("C", f=method, new=property()))
    assert words in found[0] if words else found == []


def test_the_check_allows_new_fields_and_new_bases_and_nothing_else():
    def record(*names):
        defaults = dict.fromkeys(names, 0)
        return dataclasses.dataclass(ours("C", __annotations__=defaults, **defaults))

    assert breaks(record("a", "b"), record("a", "b", "c")) == []
    assert "fields was" in breaks(record("a", "b"), record("a", "c"))[-1]
    assert breaks(ours("C", OSError), ours("C", FileExistsError)) == []
    assert "bases was" in breaks(ours("C", OSError), ours("C", ValueError))[0]
