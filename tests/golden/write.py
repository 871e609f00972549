"""The program that wrote v1/, with the released source on its path.

Never rewrite those files: they stand for what users have on their disks. If a test of one fails,
the package has to change. A later release adds a folder of its own, from the repository's root:

    export PYTHONPATH=tests/support:tests
    python tests/support/confined.py python -m golden.write tests/golden/v2
"""

import contextlib
import json
import os
import shutil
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


def stopping_at(step, folder, note=lambda model: None):
    """A Checkpoint that ends `fit` as soon as that step is saved."""

    def stop(saved):
        note(checkpoint.model)
        raise Stopped

    checkpoint = kerchive.Checkpoint(folder, every_steps=step, background=False)
    checkpoint.on_checkpoint = stop
    return checkpoint


def write_json(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(content) + "\n")


def stopped_runs(root, scratch):
    from golden import runs

    for flavour, name in runs.STOPPED:
        if flavour == flavours.current():
            folder = root / "runs" / f"{flavour}-{name}"
            alone = runs.fit(name, kerchive.Checkpoint(scratch / name), scratch / "log.csv")
            write_json(folder / "left_alone.json", alone)
            with contextlib.suppress(Stopped):
                runs.fit(name, stopping_at(runs.STOP, folder / "run"), folder / "log.csv")


def finished_run(root, scratch):
    from golden import runs

    folder = root / "runs" / "torch-moving_average"
    alone = runs.fit_with_moving_average(kerchive.Checkpoint(scratch / "average"), epochs=4)
    write_json(folder / "left_alone.json", alone)
    checkpoint = kerchive.Checkpoint(folder / "run", keep=kerchive.Keep(last=1))
    write_json(folder / "finished.json", runs.fit_with_moving_average(checkpoint, epochs=2))


def stored_code(root, scratch):
    sys.path.append(str(Path(__file__).parent / "unimportable"))
    import own_code

    from zoo.base import IS_KERAS3, X, Y, keras

    keras.utils.set_random_seed(0)
    model, target = own_code.network(), root / "code" / ("keras3" if IS_KERAS3 else "tf_keras")
    model.train_on_batch(X, Y)
    target.parent.mkdir(exist_ok=True)
    kerchive.save(model, target.with_suffix(".h5"), code=True)
    now = model.predict_on_batch(X)
    model.train_on_batch(X, Y)
    np.savez(target.with_suffix(".npz"), now=now, next=model.predict_on_batch(X))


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
    from kerchive.spark import KerasEstimator
    from zoo.base import keras, values

    class Halving(keras.layers.Layer):
        def call(self, x):
            return x / 2

    os.environ |= {"PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    spark = SparkSession.builder.master("local[1]").config("spark.ui.enabled", False).getOrCreate()
    keras.utils.set_random_seed(0)
    stack = [keras.layers.Dense(2, "tanh"), Halving(), keras.layers.Dense(1)]
    estimator = KerasEstimator(
        keras.Sequential([keras.Input((3,)), *stack]),
        # By name, as a pickled optimizer holds bytecode and the path of its source.
        optimizer="adam",
        loss="mse",
        callbacks=[keras.callbacks.ReduceLROnPlateau("loss", patience=1, min_delta=10)],
        feature_cols=["x"],
        label_cols=["y"],
        batch_size=8,
        epochs=3,
        random_seed=1,
        num_proc=1,
        verbose=0,
        run_id="golden",
    )
    # In pipelines, which also store the name that each stage's class is imported by.
    pipeline, frame, folder = Pipeline(stages=[estimator]), stages.frame_of(spark), root / "spark"
    pipeline.save(str(folder / "estimator"))
    estimator.setStore(str(scratch / "store"))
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
    root.mkdir()
    jobs = {
        "jax": "stopped_runs,stored_code",
        "tensorflow": "stopped_runs",
        "torch": "stopped_runs,finished_run,spark_stages",
        "tf_keras": "stopped_runs,stored_code,converted",
    }
    for flavour, names in jobs.items():
        scratch = tempfile.mkdtemp()
        flavours.run("-m", "golden.write", root, scratch, names, flavour=flavour)
        shutil.rmtree(scratch)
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
