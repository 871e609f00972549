"""The child process of a barrier task, which joins the others and runs `fit`."""

import dataclasses
import os
import pickle
import re
import sys
import threading
import time
import traceback
from typing import Any

from pyspark import cloudpickle

from kerchive.errors import ClusterError, KerchiveError, StoreError
from kerchive.frameworks.bootstrap import join
from kerchive.spark import agreement
from kerchive.spark.event_files import EventFiles
from kerchive.spark.feeding import Feed
from kerchive.spark.job import Assignment, TrainingOutcome, encode_failure
from kerchive.training.checkpoint import Checkpoint
from kerchive.training.manager import as_number
from kerchive.training.settings import CheckpointSettings

# How each framework says that another worker has gone.
_PEER_LOST = re.compile(
    r"gloo|nccl|connection (reset|closed|refused)|unavailable|collective ops is aborted|"
    r"DistNetworkError|DistStoreError|coordination service|address already in use",
    re.IGNORECASE,
)
# Time for the worker that caused a failure to report it first.
_DEFERENCE_SECONDS = 5
# The workers compare their weights after this step of each epoch, and at its end.
_COMPARED_STEP = 2


def main() -> None:
    work: Assignment = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        outcome = _train(work)
    except Exception as error:
        traceback.print_exc()
        outcome = TrainingOutcome(failure=_failure(error))
    work.outcome_file.write_text(outcome.to_json())
    sys.stdout.flush()
    sys.stderr.flush()
    # The frameworks' own exit handlers wait for workers that may be gone.
    os._exit(0)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


def _failure(error: Exception) -> str:
    if isinstance(error, KerchiveError) and not isinstance(error, ClusterError | StoreError):
        return encode_failure(error, str(error))
    if isinstance(error, KerchiveError) or _PEER_LOST.search(repr(error)):
        if not isinstance(error, StoreError):
            time.sleep(_DEFERENCE_SECONDS)
        return f"{type(error).__name__}: {error}"
    return encode_failure(error, f"Training failed on a worker.\n{traceback.format_exc()}")


class _WorkerCheckpoint(Checkpoint):
    """The Checkpoint of a worker. It loads its model, and so cannot tell initial weights."""

    def _settings_for_fit(self) -> CheckpointSettings:
        return dataclasses.replace(self._settings, compares_start=False)


def _train(work: Assignment) -> TrainingOutcome:
    """Join the other workers, and run `fit` on this one's rows under a `Checkpoint`."""
    job, serialized, peers, rank = work.job, work.serialized, work.peers, work.rank
    addresses = [f"{peer.host}:{peer.port}" for peer in peers]
    joined = join(serialized.framework, serialized.backend, addresses, rank, job.seed)
    with joined.scope():
        model = serialized.open()
        callbacks, transform = cloudpickle.loads(job.pickled)

    calls = joined.keras.callbacks
    options = job.checkpoint["storage_options"]
    boards = [c for c in callbacks if rank == 0 and isinstance(c, calls.TensorBoard)]
    event_files = [EventFiles(board.log_dir, job.logs, options) for board in boards]

    def after_step(step: int, logs: Any = None) -> None:
        if len(peers) > 1 and step == _COMPARED_STEP:
            agreement.require_equal_weights(model)

    def after_epoch(epoch: int, logs: Any = None) -> None:
        after_step(_COMPARED_STEP)
        for files in event_files:
            files.upload()

    def feed(side: int, batch_size: int, steps: int | None) -> dict[str, Any]:
        source = Feed(
            work.spills[side],
            job.mapping,
            rows=steps * batch_size if steps else max(peer.rows[side] for peer in peers),
            batch_size=batch_size,
            seed=[job.seed, rank] if job.shuffle and side == 0 else None,
            goes_on=side == 0,
            weight=job.weight,
            transform=transform,
        )
        # Here, what is wrong with the data is still our own error, and not a framework's.
        source[0]
        # Keras 3 ends an epoch of its own when it first looks at the data.
        hooks: dict[str, Any] = {"on_train_begin": lambda _: source.set_state(0)}
        if side == 0:
            hooks |= {"on_train_batch_end": after_step, "on_epoch_end": after_epoch}
        callbacks.append(calls.LambdaCallback(**hooks))
        return joined.feed(source, endless=side == 0)

    training = feed(0, job.batch_size, job.train_steps)
    validation = feed(1, job.val_batch_size, job.validation_steps) if job.validation else {}
    # A resume compares this, and so notices other rows, however they are ordered or dealt out.
    rows = {"hash of the rows": f"{sum(peer.hashes for peer in peers) % 2**64:016x}"}
    checkpoint = _WorkerCheckpoint(
        **job.checkpoint, metadata=rows, code=serialized.has_code, verbose=False, on_change="warn"
    )
    # Under a strategy, the last two need every worker, and see to it that only one writes.
    writers = (calls.CSVLogger, calls.TensorBoard, calls.ModelCheckpoint)
    chiefs_alone = writers[:1] if joined.strategy else writers
    history = model.fit(
        training["data"],
        steps_per_epoch=training["steps"],
        validation_data=validation.get("data"),
        validation_steps=validation.get("steps"),
        epochs=job.epochs,
        shuffle=False,
        verbose=0 if rank else job.verbose,
        callbacks=[
            *(c for c in callbacks if not (rank and isinstance(c, chiefs_alone))),
            checkpoint,
        ],
    )
    for files in event_files:
        files.upload()
    numbers = {name: list(map(as_number, found)) for name, found in history.history.items()}
    return TrainingOutcome(numbers, checkpoint.resumed)
