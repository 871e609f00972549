"""A saved stage is what docs/spark.md says, and a damaged one is named."""

import json
import pickle
import shutil
import sys

import pytest

import kerchive
from golden import V1
from zoo.base import assert_same, mlp, values

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch")]


@pytest.fixture(scope="module")
def saved(spark, tmp_path_factory):
    from kerchive.spark import KerasModel

    model, folder = mlp(), tmp_path_factory.mktemp("stage") / "model"
    KerasModel(model, feature_cols=["x"]).save(str(folder))
    return model, folder


def blob_of(folder):
    from pyarrow import parquet

    return b"".join(parquet.read_table(folder / "data").sort_by("start")["content"].to_pylist())


def test_a_stage_holds_plain_data_and_names_no_private_class(saved):
    from kerchive.spark import KerasModel

    model, folder = saved
    metadata = json.loads("".join(part.read_text() for part in folder.glob("metadata/part-*")))
    assert metadata["class"] == "kerchive.spark.KerasModel"
    stored = pickle.loads(blob_of(folder))["model"]
    assert type(stored) is dict and stored.pop("content").startswith(b"\x89HDF")
    assert stored == {
        "version": 1,
        "framework": "keras3",
        "backend": "torch",
        "modules": [],
        "pickled": None,
    }
    assert b"kerchive.spark" not in blob_of(folder)
    assert_same(values(KerasModel.load(str(folder)).getModel().weights), values(model.weights))


def test_a_released_stage_loads_without_the_class_that_it_names(spark, monkeypatch):
    from kerchive.spark import KerasModel

    (folder,) = V1.glob("spark/model/stages/*")
    assert b"kerchive.spark.parcel" in blob_of(folder)
    monkeypatch.setitem(sys.modules, "kerchive.spark.parcel", None)
    weights = [w.tolist() for w in values(KerasModel.load(str(folder)).getModel().weights)]
    assert weights == json.loads((V1 / "spark/fitted.json").read_text())["weights"]


def one_row(content, start=0):
    return {"start": [start], "content": [content]}


def with_model(**changes):
    return lambda blob: one_row(pickle.dumps({"model": pickle.loads(blob)["model"] | changes}))


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda blob: {"text": ["a"]}, kerchive.CorruptError, "has the columns"),
        (lambda blob: one_row(blob[9:], start=9), kerchive.CorruptError, "rows .* are missing"),
        (lambda blob: one_row(blob[:-9]), kerchive.CorruptError, "cannot be unpickled"),
        (lambda blob: one_row(pickle.dumps([])), kerchive.CorruptError, "not a dict"),
        (lambda blob: one_row(b"cabsent\nThing\n."), kerchive.RebuildError, "'absent'. Install"),
        (with_model(content="text"), kerchive.CorruptError, "another form .*content"),
        (with_model(version=2, content=None), kerchive.VersionError, "Upgrade kerchive"),
        (with_model(content=b"plain words"), kerchive.FormatError, "not a model file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_stored_data_is_named(saved, tmp_path, change, kind, words):
    import pyarrow
    from pyarrow import parquet

    from kerchive.spark import KerasModel

    shutil.copytree(saved[1] / "metadata", tmp_path / "metadata")
    (tmp_path / "data").mkdir()
    parquet.write_table(pyarrow.table(change(blob_of(saved[1]))), tmp_path / "data/part.parquet")
    with pytest.raises(kind, match=words):
        KerasModel.load(str(tmp_path))
