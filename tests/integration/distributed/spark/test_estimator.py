"""Training and predicting on a real Spark. Each fit starts two processes, so there are few."""

import csv
import os
import signal
import types
from contextlib import nullcontext

import numpy as np
import pytest

import kerchive
from servers import hadoop
from zoo.base import X, Y, assert_same, compiled, data, keras, layers, mlp, ops, values

pytestmark = [pytest.mark.cluster, pytest.mark.only("jax", "torch", "tf_keras")]
pytestmark.append(pytest.mark.thorough("jax", "tf_keras"))
ROWS = 203
IMAGES, EXTRA = data(ROWS, 2, 3), data(ROWS, 5, seed=1).round().clip(0)
SUMS = IMAGES.sum((1, 2)) + EXTRA[:, 0]
CLASSES = IMAGES[:, 0].argmax(1)
ONE = pytest.mark.only("torch")


@pytest.fixture(scope="module")
def frame(spark):
    """All rows are in one of three partitions."""
    from pyspark.ml.linalg import Vectors

    def vector(number, row):
        return Vectors.sparse(5, dict(enumerate(row))) if number % 3 else Vectors.dense(row)

    rows = [
        (n, IMAGES[n].ravel().tolist(), vector(n, EXTRA[n]), float(SUMS[n]), int(CLASSES[n]), "a")
        for n in range(ROWS)
    ]
    names = ["id", "image", "extra.vector", "sum", "kind", "text"]
    spread = spark.sparkContext.parallelize([rows, [], []], 3).flatMap(list)
    return spark.createDataFrame(spread, names).cache()


def two_of_each():
    class Doubling(layers.Layer):
        """No worker can import this."""

        def call(self, x):
            return x + x

    keras.utils.set_random_seed(0)
    image, extra = keras.Input((2, 3)), keras.Input((5,))
    x = layers.Concatenate()([layers.Flatten()(image), extra])
    x = layers.Dropout(0.05)(
        layers.BatchNormalization(momentum=0.5)(Doubling()(layers.Dense(16)(x)))
    )
    heads = layers.Dense(1, name="total")(x), layers.Dense(3, "softmax", name="which")(x)
    return keras.Model([image, extra], list(heads))


def estimator(model, store, **changes):
    from kerchive.spark import KerasEstimator

    settings = {
        "optimizer": keras.optimizers.Adam(0.02),
        "loss": ["mse", "sparse_categorical_crossentropy"],
        "feature_cols": ["image", "extra.vector"],
        "label_cols": ["sum", "kind"],
        "batch_size": 8,
        "epochs": 4,
        "validation": 0.2,
        "random_seed": 1,
        "num_proc": 2,
        "verbose": 0,
        "run_id": "first",
    }
    return KerasEstimator(model=model, store=store, **settings | changes)


def dies_once(marker):
    def maybe(epoch, logs):
        if epoch == 2:
            try:
                marker.touch(exist_ok=False)
            except FileExistsError:
                return
            os.kill(os.getpid(), signal.SIGKILL)

    return keras.callbacks.LambdaCallback(on_epoch_begin=maybe)


@pytest.fixture(scope="module")
def fitted(frame, tmp_path_factory):
    model, store = two_of_each(), tmp_path_factory.mktemp("store")
    before = values(model.weights)
    found = estimator(model, store.as_uri()).fit(frame)
    assert_same(values(model.weights), before)
    return found, store


def predictions_of(stage, frame, names=("sum__output", "kind__output")):
    rows = stage.transform(frame).orderBy("id").collect()
    return np.array([row[names[0]] for row in rows]), np.array([row[names[1]] for row in rows])


def test_it_trains_and_the_file_and_the_columns_are_those_of_the_trained_model(fitted, frame):
    stage, store = fitted
    history = stage.getHistory()
    assert len(history["val_loss"]) == 4 and history["loss"][-1] < history["loss"][0] / 3
    with open(store / "runs/first/logs/history.csv") as log:
        assert [float(row["loss"]) for row in csv.DictReader(log)] == history["loss"]
    stored = kerchive.load(store / "runs/first/checkpoint.h5", run_code=True)
    assert_same(values(stored.weights), values(stage.getModel().weights))
    totals, kinds = predictions_of(stage, frame)
    expected = stored.predict_on_batch([IMAGES, EXTRA])
    np.testing.assert_allclose(totals, expected[0][:, 0], atol=1e-4)
    np.testing.assert_allclose(kinds, expected[1], atol=1e-5)
    assert np.mean(kinds.argmax(1) == CLASSES) > 0.7


@pytest.mark.only("torch", "tf_keras")
def test_a_second_fit_whose_worker_is_killed_ends_the_same(fitted, frame, tmp_path):
    callbacks = [dies_once(tmp_path / "died")]
    again = estimator(two_of_each(), str(tmp_path), callbacks=callbacks).fit(frame)
    assert (tmp_path / "died").exists()
    assert again.getHistory() == fitted[0].getHistory()
    assert_same(values(again.getModel().weights), values(fitted[0].getModel().weights))


@ONE
@pytest.mark.thorough("torch")
def test_a_finished_run_gives_its_result_for_the_same_rows_alone(fitted, frame):
    again = estimator(two_of_each(), fitted[1].as_uri())
    with pytest.warns(kerchive.CheckpointWarning, match="had finished"):
        stage = again.fit(frame)
    assert_same(values(stage.getModel().weights), values(fitted[0].getModel().weights))
    one_other_label = frame.withColumn("sum", frame["sum"] + (frame["id"] == 7).cast("double"))
    with pytest.raises(kerchive.MismatchError, match="hash of the rows"):
        again.fit(one_other_label)


@pytest.mark.only("jax")
def test_the_same_run_goes_on_from_hdfs_and_keeps_its_best_epoch(fitted, frame, spark, tmp_path):
    with hadoop.hdfs(tmp_path) as hdfs:
        run = kerchive.Run(fitted[1] / "runs/first/checkpoints")
        second = run.list()[0]
        target = kerchive.stores.address(f"{hdfs.url}/store/runs/first/checkpoints/{second.name}")
        with target.publish(second.nbytes, overwrite=False, durable=False) as sink:
            sink.write((fitted[1] / "runs/first/checkpoints" / second.name).read_bytes())
        options = {"monitor": "loss", "mode": "max", "checkpoint_filename": "best.h5", "epochs": 5}
        stage = estimator(two_of_each(), f"{hdfs.url}/store", **options).fit(frame)
        assert stage.getHistory()["loss"][:4] == fitted[0].getHistory()["loss"]
        worst = 3 + np.argmax(stage.getHistory()["loss"][2:])
        best = kerchive.open(f"{hdfs.url}/store/runs/first/best.h5")
        assert best.tensors["optimizer/iterations"] == second.step // 3 * worst


@ONE
def test_a_model_from_a_url_needs_consent_and_stages_save_the_spark_way(
    fitted, frame, tmp_path, monkeypatch
):
    from pyspark.ml import Pipeline, PipelineModel

    from kerchive.spark import KerasModel

    url, expected = fitted[1] / "runs/first/checkpoint.h5", predictions_of(fitted[0], frame)
    stage = KerasModel(url, feature_columns=["image", "extra.vector"]).setOutputCols(["a", "b"])
    with pytest.raises(kerchive.TrustError):
        stage.transform(frame)
    Pipeline(stages=[stage.setRunCode(True)]).fit(frame).save(str(tmp_path / "model"))
    with pytest.raises(kerchive.TrustError):
        PipelineModel.load(str(tmp_path / "model"))
    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    assert_same(predictions_of(PipelineModel.load(str(tmp_path / "model")), frame, "ab"), expected)

    first = estimator(two_of_each(), "s3://bucket", storage_options={"secret": "hush-hush"})
    Pipeline(stages=[first]).save(str(tmp_path / "estimator"))
    (second,) = Pipeline.load(str(tmp_path / "estimator")).getStages()
    assert (second.uid, second.getEpochs(), second.getStorageOptions()) == (first.uid, 4, None)
    assert second.getOptimizer().get_config() == first.getOptimizer().get_config()
    assert_same(values(second.getModel().weights), values(first.getModel().weights))


class Tally(keras.Model):
    """Counts how often it has seen each row."""

    def __init__(self):
        super().__init__()
        self.seen = self.add_weight(shape=(ROWS,), initializer="zeros", trainable=False)
        self.dense = layers.Dense(1)

    def call(self, x, training=False):
        if training:
            self.seen.assign_add(ops.sum(ops.one_hot(ops.cast(x[:, 0], "int32"), ROWS), 0))
        return self.dense(ops.cast(x, "float32") / ROWS)


@ONE
@pytest.mark.thorough("torch")
def test_short_epochs_reach_every_training_row_and_no_other(frame, tmp_path):
    from pyspark.sql import functions

    from kerchive.spark import KerasEstimator

    marked = frame.select("id", "sum", (functions.col("id") % 10 == 0).alias("held out"))
    marked.withColumn("weight", functions.lit(0.5)).write.parquet(str(tmp_path / "rows"))
    stage = KerasEstimator(
        Tally(),
        optimizer="sgd",
        loss="mse",
        feature_cols="id",
        label_cols="sum",
        sample_weight_col="weight",
        validation="held out",
        transformation_fn=lambda rows: rows.assign(sum=0.0),
        batch_size=8,
        train_steps_per_epoch=4,
        epochs=3,
        store=tmp_path,
        verbose=0,
    ).fit_on_parquet(tmp_path / "rows")
    with kerchive.open(tmp_path / "runs" / stage.getRunId() / "checkpoints") as last:
        own = [last.tensors[p] for p in last.tensors if last.tensor_info[p].shape == (ROWS,)]
    assert len(own) == 2
    np.testing.assert_array_equal(sum(own) > 0, np.arange(ROWS) % 10 != 0)
    assert stage.getHistory()["val_loss"][-1] < 1
    assert stage.transform(marked).schema["sum__output"].dataType.simpleString() == "double"


@ONE
def test_a_script_for_horovod_keeps_its_optimizer_validation_files_and_logs(frame, tmp_path):
    from pyspark.sql import functions

    from kerchive.spark import KerasEstimator, SparkBackend, Store

    def greet(logs):
        (tmp_path / "greeting").write_text(os.environ["GREETING"])

    callbacks = [keras.callbacks.TensorBoard(str(tmp_path / "board"))]
    callbacks.append(keras.callbacks.LambdaCallback(on_train_end=greet))
    store = Store.create(tmp_path, runs_path=tmp_path / "elsewhere")
    rows = frame.select("image", "sum")
    rows.write.parquet(store.get_train_data_path())
    rows.withColumn("sum", functions.lit(1000.0)).write.parquet(store.get_val_data_path())
    model = keras.Sequential([keras.Input((6,)), layers.Dense(1)])
    model.compile(optimizer := keras.optimizers.Adam(), "mse")
    model.fit(IMAGES.reshape(-1, 6), SUMS, batch_size=ROWS, epochs=5, verbose=0)
    with pytest.warns(UserWarning, match="has no effect"):
        stage = KerasEstimator(
            backend=SparkBackend(
                num_proc=1, env={"GREETING": "hello"}, prefix_output_with_timestamp=True
            ),
            store=store,
            model=model,
            optimizer=optimizer,
            loss="mse",
            feature_cols=["image"],
            continuous_cols=["image"],
            categorical_cols=[],
            label_cols=["sum"],
            batch_size=ROWS,
            callbacks=callbacks,
            run_id="first",
            verbose=0,
        )
    fitted = stage.fit_on_parquet()
    assert int(fitted.getModel().optimizer.iterations) == 6
    assert fitted.getHistory()["loss"][0] < 100 and fitted.getHistory()["val_loss"][0] > 900**2
    assert (tmp_path / "greeting").read_text() == "hello"
    written, stored = (
        {file.relative_to(folder): file.read_bytes() for file in folder.rglob("events.*")}
        for folder in (tmp_path / "board", tmp_path / "elsewhere/first/logs")
    )
    assert len(written) == 2 and stored == written


@pytest.mark.only("torch", "tf_keras")
def test_the_optimizer_of_a_model_like_it_keeps_its_state():
    from kerchive.spark import compiling

    trained = compiled(mlp())
    trained.train_on_batch(X, Y)
    given = {"optimizer": trained.optimizer, "loss": "mse"}
    copy = compiling.compiled_copy(mlp(), given, None)
    assert_same(values(copy.optimizer.variables), values(trained.optimizer.variables))
    with pytest.warns(kerchive.CheckpointWarning, match="other shapes"):
        assert not compiling.compiled_copy(two_of_each(), given, None).optimizer.iterations.numpy()


@ONE
def test_a_stores_options_are_used_and_not_saved(frame, tmp_path, monkeypatch):
    from kerchive.spark import KerasEstimator, Store

    store = Store.create(
        "memory://a", runs_path="memory://b", storage_options={"request_deadline": 0}
    )
    with pytest.raises(kerchive.UsageError, match="request_deadline"):
        (stage := estimator(two_of_each(), store)).fit(frame)
    stage.save(str(tmp_path / "stage"))
    monkeypatch.setenv("KERCHIVE_RUN_CODE", "1")
    loaded = KerasEstimator.load(str(tmp_path / "stage")).getStore()
    assert (loaded, loaded.get_runs_path(), loaded.storage_options) == (store, "memory://b", None)


@ONE
@pytest.mark.parametrize("name", ["checkpoint.h5", "checkpoint.tf/saved_model.pb"])
def test_a_run_of_horovods_is_refused_and_left_alone(frame, tmp_path, name):
    (theirs := tmp_path / "runs/first" / name).parent.mkdir(parents=True)
    theirs.write_bytes(b"trained for a week")
    with pytest.raises(kerchive.ExistsError, match="new run_id"):
        estimator(two_of_each(), tmp_path).fit(frame)
    assert [file for file in tmp_path.rglob("*") if file.is_file()] == [theirs]


@ONE
@pytest.mark.thorough("torch")
def test_workers_whose_gradients_are_not_averaged_are_stopped(frame, tmp_path):
    class OwnStep(keras.Sequential):
        def train_step(self, data):
            self.zero_grad()
            (loss := self.compute_loss(y=data[1], y_pred=self(data[0]))).backward()
            self.optimizer.apply(
                [v.value.grad for v in self.trainable_weights], self.trainable_weights
            )
            return {"loss": loss}

    model = OwnStep([keras.Input((11,)), layers.Dense(1)])
    with pytest.raises(kerchive.UsageError, match="gradients are not averaged"):
        estimator(model, tmp_path, loss="mse", label_cols=["sum"]).fit(frame)
    assert kerchive.Run(tmp_path / "runs/first/checkpoints").list() == []


@ONE
def test_a_keras_that_does_not_average_is_refused(frame, tmp_path, monkeypatch):
    monkeypatch.setattr(
        keras.Model,
        "ddp_model",
        property(lambda _: _.absent, lambda *_: None),
        raising=False,
    )
    with pytest.raises(kerchive.UsageError, match=r"Before 3\.16"):
        estimator(two_of_each(), tmp_path).fit(frame)


@pytest.mark.only("jax")
def test_dynamic_allocation_is_refused(frame, spark, tmp_path):
    settings = spark.sparkContext._conf.set("spark.dynamicAllocation.enabled", "true")
    try:
        with pytest.raises(kerchive.UsageError, match="dynamic allocation"):
            estimator(two_of_each(), tmp_path).fit(frame)
    finally:
        settings.set("spark.dynamicAllocation.enabled", "false")


@ONE
def test_spark_connect_is_refused(tmp_path):
    from kerchive.spark import KerasModel

    session = type("SparkSession", (), {"__module__": "pyspark.sql.connect.session"})()
    stages = estimator(two_of_each(), tmp_path).fit, KerasModel(two_of_each()).transform
    for call in stages:
        with pytest.raises(kerchive.UsageError, match="Spark Connect"):
            call(types.SimpleNamespace(sparkSession=session))


@ONE
@pytest.mark.parametrize(
    ("visible", "assigned", "expected"),
    [(None, None, "010"), ("5,7", None, "575"), ("5,7", "1", "777"), (None, "1", "111")],
)
def test_tasks_get_only_gpus_that_exist(tmp_path, monkeypatch, visible, assigned, expected):
    from kerchive.spark import task

    (tool := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'GPU 0: A'; echo 'GPU 1: B'")
    tool.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    if visible is None:
        monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    a = types.SimpleNamespace
    resources = {"gpu": a(addresses=[assigned])} if assigned else {}
    contexts = [a(resources=resources.copy, partitionId=rank.__int__) for rank in range(3)]
    found = [task._devices(c, a(use_gpu=True, environment={}), [a(host="a")] * 3) for c in contexts]
    assert "".join(each["CUDA_VISIBLE_DEVICES"] for each in found) == expected


@ONE
@pytest.mark.thorough("torch")
def test_cross_validation_trains_each_fold_afresh(frame, tmp_path):
    from pyspark.ml.evaluation import RegressionEvaluator
    from pyspark.ml.tuning import CrossValidator

    model = keras.Sequential([keras.Input((11,)), layers.Dense(1)])
    options = {"loss": "mse", "label_cols": ["sum"], "num_proc": 1, "validation": None}
    stage = estimator(model, tmp_path, **options)
    judge = RegressionEvaluator(predictionCol="sum__output", labelCol="sum")
    grid = [{stage.epochs: 9}]
    found = CrossValidator(estimator=stage, estimatorParamMaps=grid, evaluator=judge, numFolds=2)
    assert found.fit(frame).avgMetrics[0] < SUMS.std() / 2
    assert len(os.listdir(tmp_path / "runs")) == 3


@ONE
@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"feature_cols": ["image", "absent"]}, "'absent', but the DataFrame has: id, image"),
        ({"label_cols": ["sum", "text"]}, "'text' in label_cols is of type string"),
        ({"label_cols": ["sum"]}, "has 2 outputs"),
        ({"num_proc": 3}, "3 task slots at once, but Spark has 2"),
        ({"validation": 2}, "fraction or a column"),
        ({"run_id": "../up"}, "without a folder"),
        ({"epoch": 1}, "no parameter 'epoch'"),
        ({"backend": object()}, "num_proc="),
    ],
)
def test_mistakes_fail_before_any_job_starts(frame, spark, tmp_path, changes, advice):
    jobs = spark.sparkContext.statusTracker().getJobIdsForGroup
    before = len(jobs())
    with pytest.raises(kerchive.UsageError, match=advice):
        estimator(two_of_each(), tmp_path, **changes).fit(frame)
    assert len(jobs()) == before


@ONE
@pytest.mark.thorough("torch")
def test_nulls_name_their_column(fitted, frame, tmp_path):
    from pyspark.sql import functions

    holed = frame.withColumn("image", functions.when(frame.id != 7, frame.image))
    with pytest.raises(kerchive.UsageError, match="'image' has nulls"):
        estimator(two_of_each(), tmp_path).fit(holed)
    with pytest.raises(Exception, match="'image' has nulls"):
        fitted[0].transform(holed).collect()
    for inner, outcome in (
        (None, pytest.raises(Exception, match="has nulls")),
        (np.nan, nullcontext()),
    ):
        odd = frame.withColumn(
            "image", functions.array_repeat(functions.lit(inner).cast("double"), 6)
        )
        with outcome:
            assert np.isnan(np.float64(fitted[0].transform(odd).first()["sum__output"]))
