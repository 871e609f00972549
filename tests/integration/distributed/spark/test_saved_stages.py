"""A saved stage is what docs/spark.md says, and a damaged one is named."""

import json
import pickle
import shutil
import sys

import msgspec
import numpy as np
import pytest

import kerchive
from golden import V1, copies
from zoo.base import (
    IS_KERAS3,
    X,
    Y,
    assert_same,
    compiled,
    functional,
    keras,
    mlp,
    to_numpy,
    values,
)

pytestmark = [pytest.mark.cluster, pytest.mark.only("torch", "tf_keras")]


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
    stored = msgspec.msgpack.decode(blob_of(folder))
    assert stored["model"].pop("content").startswith(b"\x89HDF")
    framework, backend = ("keras3", "torch") if IS_KERAS3 else ("keras2", "tensorflow")
    assert stored == {
        "version": 2,
        "model": {"framework": framework, "backend": backend, "modules": [], "pickled": None},
        "store": None,
        "files": {},
        "pickles": {},
    }
    assert b"kerchive.spark" not in blob_of(folder)
    assert_same(values(KerasModel.load(str(folder)).getModel().weights), values(model.weights))


@pytest.mark.only("torch")
def test_a_released_stage_loads_without_the_class_that_it_names(spark, monkeypatch):
    from kerchive.spark import KerasModel

    (folder,) = V1.glob("spark/model/stages/*")
    assert b"kerchive.spark.parcel" in blob_of(folder)
    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    monkeypatch.setitem(sys.modules, "kerchive.spark.parcel", None)
    weights = [w.tolist() for w in values(KerasModel.load(str(folder)).getModel().weights)]
    assert weights == json.loads((V1 / "spark/fitted.json").read_text())["weights"]


def one_row(content, start=0):
    return {"start": [start], "content": [content]}


def changed(**changes):
    return lambda blob: one_row(msgspec.msgpack.encode(msgspec.msgpack.decode(blob) | changes))


def with_model(**changes):
    return lambda blob: changed(model=msgspec.msgpack.decode(blob)["model"] | changes)(blob)


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        (lambda blob: {"text": ["a"]}, kerchive.CorruptError, "has the columns"),
        (lambda blob: one_row(blob[9:], start=9), kerchive.CorruptError, "rows .* are missing"),
        (lambda blob: one_row(blob[:-9]), kerchive.CorruptError, "truncated"),
        (lambda blob: one_row(pickle.dumps({})[:-1]), kerchive.CorruptError, "cannot be unpickled"),
        (lambda blob: one_row(pickle.dumps([])), kerchive.CorruptError, "not a dict"),
        (
            changed(pickles={"loss": b"cabsent\nThing\n."}),
            kerchive.RebuildError,
            "'absent'. Install",
        ),
        (with_model(content="text"), kerchive.CorruptError, "another form .*content"),
        (changed(version=3, model=7), kerchive.VersionError, "Upgrade kerchive"),
        (with_model(content=b"plain words"), kerchive.FormatError, "not a model file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_stored_data_is_named(saved, tmp_path, monkeypatch, change, kind, words):
    import pyarrow
    from pyarrow import parquet

    from kerchive.spark import KerasModel

    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    shutil.copytree(saved[1] / "metadata", tmp_path / "metadata")
    (tmp_path / "data").mkdir()
    parquet.write_table(pyarrow.table(change(blob_of(saved[1]))), tmp_path / "data/part.parquet")
    with pytest.raises(kind, match=words):
        KerasModel.load(str(tmp_path))


def saved_and_loaded(folder, model, **params):
    from kerchive.spark import KerasEstimator

    KerasEstimator(model, **params).write().overwrite().save(str(folder))
    return KerasEstimator.load(str(folder))


@pytest.mark.parametrize("kind", ["KerasEstimator", "KerasModel"])
def test_credentials_in_backend_env_are_not_stored(spark, tmp_path, kind):
    from kerchive import spark as stages

    harmless = {"OMP_NUM_THREADS": "2", "TOKENIZERS_PARALLELISM": "false"}
    given = harmless | {
        "AWS_SECRET_ACCESS_KEY": "hunter2",
        "HF_TOKEN": "hunter2",
        "DATABASE_URL": "postgres://me:hunter2@localhost/rows",
    }
    stage, folder = getattr(stages, kind)(mlp(), backend_env=given), tmp_path / "stage"
    stage.save(str(folder))
    metadata = b"".join(part.read_bytes() for part in folder.glob("metadata/part-*"))
    assert b"OMP_NUM_THREADS" in metadata and b"hunter2" not in metadata + blob_of(folder)
    assert type(stage).load(str(folder)).getBackendEnv() == harmless
    assert stage.getBackendEnv() == given


def test_objects_of_keras_own_classes_need_no_pickle(spark, tmp_path):
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 9))
    compiled(mlp(), optimizer).train_on_batch(X, Y)
    callbacks = [
        keras.callbacks.EarlyStopping("val_loss", min_delta=0.5, patience=3, mode="max"),
        keras.callbacks.ReduceLROnPlateau(factor=0.3),
        keras.callbacks.ModelCheckpoint("best.keras", save_best_only=True),
        keras.callbacks.TensorBoard("logs", histogram_freq=2),
        keras.callbacks.CSVLogger("log.csv", separator=";"),
    ]
    loss, metrics = [keras.losses.Huber(0.3)], {"a": [keras.metrics.AUC(50), "mae"]}
    params = {"optimizer": optimizer, "loss": loss, "metrics": metrics, "callbacks": callbacks}
    stage = saved_and_loaded(tmp_path, mlp(), store=tmp_path, loss_weights=(0.5,), **params)

    assert msgspec.msgpack.decode(blob_of(tmp_path))["pickles"] == {}
    assert (stage.getStore(), stage.getLossWeights()) == (tmp_path, (0.5,))
    assert stage.getOptimizer().get_config() == optimizer.get_config()
    assert_same(values(stage.getOptimizer().variables), values(optimizer.variables))
    assert stage.getLoss()[0].get_config() == loss[0].get_config()
    assert stage.getMetrics()["a"][0].num_thresholds == 50 and type(stage.getMetrics()) is dict
    for copy, original in zip(stage.getCallbacks(), callbacks, strict=True):
        plain = (str, int, float, np.ufunc)
        settings = {name: v for name, v in vars(original).items() if isinstance(v, plain)}
        assert type(copy) is type(original) and settings.items() <= vars(copy).items()


@pytest.mark.only("torch")
@pytest.mark.parametrize(
    "params",
    [
        {"transformation_fn": lambda rows: rows.copy()},
        {"callbacks": [keras.callbacks.LambdaCallback(on_train_end=lambda logs: logs.copy())]},
        {"backend_env": {"PYTHONPATH": "/shared/code"}},
        {"loss": {"class_name": "function", "module": "math", "config": "dist"}},
    ],
    ids=lambda params: min(params),
)
def test_a_parameter_with_code_needs_consent(spark, tmp_path, monkeypatch, params):
    with pytest.raises(kerchive.TrustError, match="KERCHIVE_RUN_CODE=1"):
        saved_and_loaded(tmp_path, mlp(), **params)
    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    assert saved_and_loaded(tmp_path, mlp(), **params).getOrDefault(min(params))


@pytest.mark.only("torch")
def test_an_installed_class_or_function_needs_trust_in_its_module_alone(
    spark, tmp_path, monkeypatch
):
    model, params = functional(copies.Scale(2.0)), {"loss": to_numpy}
    with pytest.raises(kerchive.TrustError, match="KERCHIVE_TRUSTED"):
        saved_and_loaded(tmp_path, model, **params)
    monkeypatch.setenv("KERCHIVE_TRUSTED", "golden.copies,zoo")
    stage = saved_and_loaded(tmp_path, model, **params)
    assert stage.getLoss() is to_numpy and type(stage.getModel().layers[-1]) is copies.Scale
