"""Which keys and fields of its globals and closure a function takes along."""

import argparse
import collections
import dataclasses
import enum
import types

import numpy as np
import pytest

from kerchive.introspection import named_parts

TABLE = {"gain": 2.0, "gains": 3.0, "net": {"depth": 4, "path": "p"}, 7: "seven", "rest": "r"}
OTHER = {"gain": 5.0, "rest": "r"}
WHOLE = object()


def parts(function):
    """What the function takes along, after a check that it computes the same from that."""
    found = named_parts.of(function)
    cells = tuple(types.CellType(found[name]) for name in function.__code__.co_freevars)
    copy = types.FunctionType(
        function.__code__, found | {"__builtins__": __builtins__}, closure=cells
    )
    assert [copy("s"), copy("")] == [function("s"), function("")]
    return found


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: TABLE["gain"], {"gain": 2.0}),
        (lambda x: (TABLE[7], TABLE["net"]["depth"]), {7: "seven", "net": {"depth": 4}}),
        (lambda x: (TABLE.get("gain"), TABLE.get("absent", -1)), {"gain": 2.0}),
        (lambda x: TABLE.get("net", {}).get("depth", len(x)), {"net": {"depth": 4}}),
        (lambda x: TABLE.get("absent", TABLE["gain"] + 1), {"gain": 2.0}),
        (lambda x: [TABLE["gain"] * n for n in (1, 2)], {"gain": 2.0}),
        (lambda x: "gain" in TABLE and "absent" not in TABLE, {"gain": 2.0}),
        (lambda x: len(TABLE["net"]), {"net": range(len(TABLE["net"]))}),
        (lambda x: sorted(TABLE["net"]), {"net": TABLE["net"]}),
        (lambda x: (OTHER if x else TABLE)["gain"], {"gain": 2.0}),
        (lambda x: TABLE["gain"] + len(TABLE), WHOLE),
        (lambda x: TABLE["gain" + x], WHOLE),
        (lambda x: TABLE.get("gain" + x, 1), WHOLE),
        (lambda x: TABLE.get(f"gain{x}"), WHOLE),
        (lambda x: TABLE.get("gain-".replace("-", x), 1), WHOLE),
        (lambda x: TABLE.get("GAIN".lower()), WHOLE),
        (lambda x: TABLE["gain" if x else "gains"], WHOLE),
        (lambda x: list(TABLE.values()), WHOLE),
    ],
)
def test_a_dict_is_narrowed_to_its_constant_keys(function, expected):
    found = parts(function)["TABLE"]
    assert found is TABLE if expected is WHOLE else found == expected


def test_a_test_for_either_of_two_keys_keeps_both():
    found = parts(lambda x: ("gain" if x else "gains") in TABLE)["TABLE"]
    assert found.keys() >= {"gain", "gains"}


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    gain: float
    rest: str


class Plain:
    gain = 2.0

    def __init__(self):
        self.rest = "r"

    def method(self):
        return self.rest

    @property
    def derived(self):
        return self.rest * 2


class Dotted(dict):
    __getattr__ = dict.__getitem__


@pytest.mark.parametrize(
    "options",
    [argparse.Namespace(gain=2.0, rest="r"), Frozen(2.0, "r"), Plain(), Plain],
    ids=["namespace", "dataclass", "object", "class"],
)
def test_an_object_is_narrowed_to_its_named_fields(options):
    assert vars(parts(lambda x: options.gain)["options"]) == {"gain": 2.0}


def test_other_containers_keep_their_kind():
    dotted, counts = Dotted(gain=2.0, depth=3, rest="r"), collections.Counter(a=1, b=2)
    pair, lists = collections.namedtuple("Pair", "a b")(1, 2), collections.defaultdict(list, b=[1])
    found = parts(lambda x: (dotted.gain, dotted["depth"], counts["z"], pair.a, lists.get("a")))
    assert found == {
        "dotted": {"gain": 2, "depth": 3},
        "counts": {},
        "pair": (1, None),
        "lists": {},
    }


def test_the_shape_of_an_array_comes_without_its_values():
    rows = np.ones((9, 4))
    assert vars(parts(lambda x: rows.shape)["rows"]) == {"shape": (9, 4)}
    assert vars(parts(lambda x: rows.shape[1])["rows"]) == {"shape": (None, 4)}
    assert parts(lambda x: rows.mean() * rows.size)["rows"] is rows


def test_what_has_behaviour_stays_the_very_object():
    a, b, kind, rng = Plain(), Plain(), enum.Enum("Kind", "ONE TWO"), np.random.default_rng()
    found = parts(lambda x: (a.method(), b.derived, kind.ONE, rng.bit_generator))
    assert found == {"a": a, "b": b, "kind": kind, "rng": rng}


def test_code_that_assigns_gets_the_whole_object():
    counts = {"calls": 0, "rest": 1}

    def count():
        counts["calls"] += 1

    assert named_parts.of(count)["counts"] is counts
