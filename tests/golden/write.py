"""The program that wrote v2/, with the released source on its path. v1/ is from an earlier form.

Its partitioned.h5 is the `network(2)` of `test_partitioned.py`, with the weights that it expects.

Never rewrite those files: they stand for what users have on their disks. If a test of one fails,
the package has to change. A later release adds a folder of its own, from the repository's root:

    export PYTHONPATH=$PWD/tests/support:$PWD/tests:$PWD/build/ecosystem
    python tests/support/confined.py python -m golden.write tests/golden/v3
"""

import contextlib
import json
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np

import flavours
import kerchive
from cluster.joining import join

# The imports of Keras are in the functions, as each runs in a process of its own flavour.


class Stopped(Exception):
    pass


def stopping_at(step, folder, note=lambda model: None, **options):
    """A Checkpoint that saves that step, and ends `fit` once it has recorded the next one."""
    since_save = []

    def saved(_):
        note(checkpoint.model)
        since_save.append(None)

    def begin_batch(batch, logs=None):
        if since_save:
            since_save.append(batch)
        if len(since_save) > 2:
            raise Stopped

    checkpoint = kerchive.Checkpoint(folder, every_steps=step, background=False, **options)
    checkpoint.on_checkpoint, checkpoint.on_train_batch_begin = saved, begin_batch
    return checkpoint


def write_json(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content) + "\n")


def stopped_runs(root, scratch):
    from golden import runs

    for name in runs.STOPPED[flavours.current()]:
        folder = root / "runs" / f"{flavours.current()}-{name}"
        alone = runs.fit(name, kerchive.Checkpoint(scratch / name), scratch / "log.csv")
        write_json(folder / "left_alone.json", alone)
        # So that no file holds the path of the folder.
        with contextlib.chdir(folder), contextlib.suppress(Stopped):
            runs.fit(name, stopping_at(runs.STOP, "run"), "log.csv")


def finished_runs(root, scratch):
    from golden import runs

    folder = root / "runs" / "torch-moving_average"
    alone = runs.fit_with_moving_average(kerchive.Checkpoint(scratch / "average"), epochs=4)
    write_json(folder / "left_alone.json", alone)
    checkpoint = kerchive.Checkpoint(folder / "run", keep=kerchive.Keep(last=1))
    write_json(folder / "finished.json", runs.fit_with_moving_average(checkpoint, epochs=2))

    folder = root / "runs" / "torch-best"
    write_json(folder / "left_alone.json", runs.fit_for_the_best(scratch, epochs=6))
    write_json(folder / "finished.json", runs.fit_for_the_best(folder, epochs=5))


def incremental_run(root, scratch):
    from golden import runs

    folder = root / "runs" / "torch-incremental"
    alone = runs.fit_with_frozen_layer(kerchive.Checkpoint(scratch / "incremental"))
    write_json(folder / "left_alone.json", alone)
    with contextlib.suppress(Stopped):
        runs.fit_with_frozen_layer(stopping_at(runs.STOP, folder / "run", incremental=True))


def write_model(network, target, save):
    """Save a model that has trained, and beside it what it predicts now and after one more step."""
    from zoo.base import X, Y, keras

    keras.utils.set_random_seed(0)
    (model := network()).train_on_batch(X, Y)
    target.parent.mkdir(exist_ok=True)
    save(model, target)
    now = model.predict_on_batch(X)
    model.train_on_batch(X, Y)
    np.savez(target.with_suffix(".npz"), now=now, next=model.predict_on_batch(X))


def network_with_code():
    sys.path.append(str(Path(__file__).parent / "unimportable"))
    import own_code

    return own_code.network()


def code_and_pickles(root, scratch):
    from golden import copies
    from zoo.base import IS_KERAS3

    def save_with_code(model, target):
        kerchive.save(model, target, code=True)

    def save_as_pickle(model, target):
        with kerchive.patch_keras():
            target.write_bytes(pickle.dumps(model))

    name = "keras3" if IS_KERAS3 else "tf_keras"
    write_model(network_with_code, root / "code" / f"{name}.h5", save_with_code)
    write_model(copies.network, root / "pickles" / f"{name}.pickle", save_as_pickle)


def mlflow_model(root, scratch):
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    write_model(network_with_code, root / "mlflow" / "model", kerchive.mlflow.save_model)


def converted(root, scratch):
    from golden import old_models

    (folder := root / "converted").mkdir()
    for name, write in ("keras1", old_models.write_keras1), ("keras2", old_models.write_keras2):
        np.savez(folder / f"{name}.npz", **write(old := scratch / f"{name}.h5"))
        flavours.run("-m", "kerchive", "convert", old, folder / f"{name}.h5", flavour="jax")


def spark_stages(root, scratch):
    from pyspark.ml import Pipeline
    from pyspark.sql import SparkSession

    from golden import stages
    from kerchive.spark import KerasEstimator, Store
    from zoo.base import keras, values

    class Halving(keras.layers.Layer):
        def call(self, x):
            return x / 2

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
    keras.utils.set_random_seed(0)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10)
    kinds = {
        "spark": ([Halving()], {"callbacks": [plateau]}),
        "spark-without-code": ([], {"store": Store.create("store", runs_path="store/all")}),
    }
    for name, (middle, params) in kinds.items():
        stack = [keras.layers.Dense(2, "tanh"), *middle, keras.layers.Dense(1)]
        estimator = KerasEstimator(
            keras.Sequential([keras.Input((3,)), *stack]),
            # By name, as a pickled optimizer holds bytecode and the path of its source.
            optimizer="adam",
            loss="mse",
            feature_cols=["x"],
            label_cols=["y"],
            batch_size=8,
            epochs=3,
            random_seed=1,
            num_proc=1,
            verbose=0,
            run_id="golden",
            **params,
        )
        # In pipelines, which also store the name that each stage's class is imported by.
        pipeline, frame, folder = Pipeline(stages=[estimator]), stages.frame_of(spark), root / name
        pipeline.save(str(folder / "estimator"))
        estimator.setStore(str(scratch / name))
        (fitted := pipeline.fit(frame)).save(str(folder / "model"))
        outcome = {
            "history": fitted.stages[0].getHistory(),
            "weights": [weight.tolist() for weight in values(fitted.stages[0].getModel().weights)],
            "predictions": stages.predictions_of(fitted, frame),
        }
        write_json(folder / "fitted.json", outcome)
    spark.stop()


def worker(root, scratch, layout, rank, *ports):
    join(rank := int(rank), ports, layout)
    from golden import workers

    folder = root / "workers" / flavours.current()
    alone = workers.fit(rank, kerchive.Checkpoint(scratch / f"workers-{layout}"))
    write_json(folder / f"left_alone-{rank}.json", alone)

    def note(model):
        write_json(folder / f"stopped-{rank}.json", workers.own_parts(model.weights))

    with contextlib.suppress(Stopped):
        workers.fit(rank, stopping_at(workers.STOP, folder / "run", note))


def main(root):
    root.mkdir(exist_ok=True)
    jobs = {
        "jax": "stopped_runs,code_and_pickles",
        "tensorflow": "stopped_runs",
        "torch": "stopped_runs,finished_runs,incremental_run,mlflow_model,spark_stages",
        "tf_keras": "stopped_runs,code_and_pickles,converted",
    }
    for flavour, names in jobs.items():
        with tempfile.TemporaryDirectory() as scratch:
            flavours.run("-m", "golden.write", root, scratch, names, flavour=flavour)
    for flavour, layout, port in ("torch", "data", 29500), ("jax", "model", 29502):
        with tempfile.TemporaryDirectory() as scratch:
            start = "-m", "golden.write", root, scratch, "worker", layout
            # The ports are free, as the network is this program's own.
            with flavours.start(*start, 1, port, port + 1, flavour=flavour) as other:
                try:
                    flavours.run(*start, 0, port, port + 1, flavour=flavour)
                    errors = other.communicate(timeout=60)[1]
                finally:
                    other.kill()
            assert other.returncode == 0, errors


if __name__ == "__main__":
    target, *rest = sys.argv[1:]
    if rest:
        for job in rest[1].split(","):
            globals()[job](Path(target), Path(rest[0]), *rest[2:])
    else:
        main(Path(target).resolve())
