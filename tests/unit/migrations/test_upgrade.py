"""An older manifest is upgraded on opening, and a new one is given none of its allowances."""

import pytest

from kerchive import migrations
from kerchive.snapshot.manifest import FORMAT_VERSION, LayerInfo, Manifest, State, WriterInfo
from kerchive.snapshot.records import Architecture, Graph, Instance, Made, Node, Symbol
from kerchive.snapshot.values import Fields, Items, Ref


def manifest(version):
    specs = Fields({"b": Ref(5), "a": Ref(4)})
    records = [
        Symbol("kerchive.training.keep", "Keep"),
        Symbol("keras.src.ops.numpy", "Multiply"),
        Instance(1, "config"),
        Node(2, Items("tuple", [0.5])),
        Made("tf.tensor_spec", [None, "int32", "a"]),
        Made("tf.tensor_spec", [None, "float32", "b"]),
        Instance(0, "attributes", graph=Graph(None, None, [3]), place=""),
    ]
    records[-1].internals = {"inputs_spec": specs}
    state = State(
        values=dict.fromkeys(["words/@assets", "words/cache/@table", "counts/@table"]),
        layers={"": LayerInfo("Net", "net", build=Fields({}))},
    )
    writer = WriterInfo("", "keras2", "", "", "")
    return Manifest(version, writer, "model", {}, state, Architecture(records, 6), sharding="x")


@pytest.mark.parametrize("version", [1, 2])
def test_an_older_manifest_gets_the_newest_form(version):
    migrations.upgrade(old := manifest(version))
    assert (old.format_version, old.upgraded_from, old.splits) == (version, version, None)
    assert old.records()[0].module == "kerchive" and old.records()[6].internals == {"unset": None}
    assert old.state.values["@captured/constants"] == Fields({"Multiply.0": 0.5})
    assert old.state.spare == ["words/cache/@table"] and "helpers" in old.state.gaps
    build = old.state.layers[""].build.items
    assert [spec.items[1] for spec in build["input_specs"].items] == ["int32", "float32"]
    assert build["input_structure"] == Fields({"a": 0, "b": 0})


def test_a_new_manifest_stays_as_it_is():
    migrations.upgrade(new := manifest(FORMAT_VERSION))
    assert new == manifest(FORMAT_VERSION)
