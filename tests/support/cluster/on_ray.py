"""Training functions for Ray's workers, which import Keras only once they run."""

import json
import os
import signal
import socket
from pathlib import Path
from unittest import mock

import flavours
import kerchive
from kerchive.saving import pipeline


def _join_jax():
    """On CPUs, Ray does not do this."""
    import jax
    import ray.train.collective

    with socket.create_server(("127.0.0.1", 0)) as free:
        own = f"127.0.0.1:{free.getsockname()[1]}"
    address = ray.train.collective.broadcast_from_rank_zero(own)
    rank = ray.train.get_context().get_world_rank()
    jax.distributed.initialize(
        address, 2, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )


def _fit(rank, *callbacks, is_parallel=False):
    from training import fits
    from zoo.base import keras, layers, values

    keras.utils.set_random_seed(0)
    # Large enough for the workers to share the write.
    stack = [
        layers.Dense(400),
        layers.Dense(400),
        layers.BatchNormalization(),
        layers.Dropout(0.25),
    ]
    model = keras.Sequential([keras.Input((4,)), *stack, layers.Dense(2)])
    model.compile("adam", "mse", metrics=["mae"])
    # Keras deals a dataset's batches out to parallel workers, so that each has 5 either way.
    x, y = fits.X[:40], fits.Y[:40] + (0 if is_parallel else rank)
    batches = kerchive.Batches(x, y, batch_size=4 if is_parallel else 8)
    model.fit(batches, epochs=3, verbose=0, callbacks=list(callbacks))
    return [array.tolist() for array in values(model.weights)]


def train(config):
    """Die once in the second epoch. Then write the result, and that of a `fit` left alone."""
    import ray.train

    rank = ray.train.get_context().get_world_rank() if config["workers"] > 1 else 0
    if config["is_parallel"] and flavours.current() == "jax":
        _join_jax()
    from zoo.base import keras

    if config["is_parallel"]:
        keras.distribution.set_distribution(keras.distribution.DataParallel())
    folder = Path(config["folder"])
    (folder / f"node-{rank}").write_text(ray.get_runtime_context().get_node_id())
    seen_by_all, writers = set(), set()

    def publish(*arguments, **options):
        write = pipeline.publish(*arguments, **options)
        writers.add(write.result().writers)
        return write

    class Noting(kerchive.ray.Checkpoint):
        def on_checkpoint(self, saved):
            # On other machines, nodes would have only Ray's storage in common.
            seen_by_all.add(Path(saved.url).is_relative_to(folder))
            super().on_checkpoint(saved)

    def die_once(batch, logs):
        is_due = batch == 3 and int(killer.model.optimizer.iterations.numpy()) > 5
        if is_due and rank == config["workers"] - 1 and not (folder / "killed").exists():
            (folder / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

    killer = keras.callbacks.LambdaCallback(on_train_batch_begin=die_once)
    checkpoint = Noting(best=folder / "best.h5", monitor="loss", **config["options"])
    with mock.patch("kerchive.training.manager.publish", publish):
        resumed = _fit(rank, checkpoint, killer, is_parallel=config["is_parallel"])
    assert seen_by_all == {config["is_parallel"]}
    found = {
        "is_same": resumed == _fit(rank, is_parallel=config["is_parallel"]),
        "step": checkpoint.resumed and checkpoint.resumed.step,
        "reasons": checkpoint.resumed and checkpoint.resumed.reasons,
        "writers": sorted(writers),
    }
    (folder / f"rank-{rank}.json").write_text(json.dumps(found))
