"""The table of settings: how values become texts, and which texts differ."""

import numpy as np
import pytest

from kerchive.snapshot import settings, stored_settings
from kerchive.snapshot.manifest import LayerInfo, Manifest, State, WriterInfo
from kerchive.snapshot.records import Architecture, Instance, Symbol
from kerchive.snapshot.values import Fields, Items, Ref, Serialized


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("0.001", str(float(np.float32(0.001)))),
        ("(1e-07, 0.9)", f"({float(np.float32(1e-7))}, {float(np.float32(0.9))})"),
        ("1", "1.0"),
        ("nan", "nan"),
    ],
)
def test_rounding_is_no_difference(old, new):
    assert not settings.differences({"a": old}, {"a": new})


@pytest.mark.parametrize(
    ("old", "new"),
    [
        *[("relu", "tanh"), ("0.999", "0.9999"), ("0.0", "1e-12"), ("-1", "1"), ("None", "0")],
        *[("100000000", "100000001"), ("(3, 3)", "(3, 3, 3)"), ("l1", "l2"), ("v1.0", "v1")],
    ],
)
def test_any_other_change_is_one(old, new):
    assert settings.differences({"a": old}, {"a": new}) == {"a": (old, new)}


def test_a_path_that_one_table_lacks_is_no_difference():
    assert not settings.differences({"a": "1", "b": "2"}, {"b": "2", "c": "3"})


def test_nested_values_get_paths_and_those_without_effect_are_left_out():
    config = {"name": "d_3", "seed": 7, "axis": [-1], "size": [2, 2], "opts": {"a/b": True}}
    assert settings.tabulate("d", config | {"strides": None}, lambda value: value) == {
        "d/axis": "-1",
        "d/size": "(2, 2)",
        "d/opts": "dict",
        "d/opts/a%2Fb": "True",
    }


def test_long_lists_that_differ_only_at_their_end_differ():
    old, new = (settings.tabulate("", {"a": [*range(500), n]}, lambda v: v) for n in (1, 2))
    assert len(old["a"]) <= 300 and list(settings.differences(old, new)) == ["a"]


def test_a_files_table_joins_its_records_and_its_own_list():
    config = {"activation": "relu", "size": Items("tuple", [3, 3]), "norm": Serialized(Ref(3))}
    records = [
        Symbol("keras.layers", "Conv2D"),
        Instance(0, "config", Fields(config), place="conv"),
        Symbol("keras.constraints", "MaxNorm"),
        Instance(2, "config", Fields({"max_value": 2})),
    ]
    state = State(layers={"conv": LayerInfo("Conv2D", "conv")})
    writer = WriterInfo("", "keras3", "", "", "")
    manifest = Manifest(3, writer, "model", {}, state, Architecture(records, 1))
    manifest.settings = {"block/inner/rate": "0.5"}
    assert stored_settings.of(manifest) == {
        "conv/class": "Conv2D",
        "conv/activation": "relu",
        "conv/size": "(3, 3)",
        "conv/norm": "MaxNorm",
        "conv/norm/max_value": "2",
        "block/inner/rate": "0.5",
    }
