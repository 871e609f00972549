"""One barrier task: write its rows to disk, find the other tasks, and train in a child process.

Spark uses its Python workers again, and a framework can join a cluster once in a process.
"""

import os
import pickle
import re
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
from pyspark import BarrierTaskContext

from kerchive.errors import KerchiveError, UsageError
from kerchive.spark import arrays
from kerchive.spark.job import Assignment, Job, Peer, TrainingOutcome, encode_failure
from kerchive.spark.spill import Spill


def run(job: Job, serialized: Any, batches: Iterator[Any]) -> Iterator[Any]:
    context = BarrierTaskContext.get()
    local = (os.environ.get("SPARK_LOCAL_DIRS") or "").partition(",")[0]
    with tempfile.TemporaryDirectory(
        "", "kerchive-", local if os.path.isdir(local) else None
    ) as at:
        spills = Spill(Path(at, "training")), Spill(Path(at, "validation"))
        try:
            peers = _find_peers(context, job, spills, _spill(job, batches, spills))
        except KerchiveError as error:
            raise RuntimeError(encode_failure(error, str(error))) from None
        rank = context.partitionId()
        work = Assignment(job, serialized.value, spills, peers, rank, Path(at, "outcome.json"))
        outcome = _train(work, job.environment | _devices(context, job, peers))
    yield pa.RecordBatch.from_pydict({"rank": [rank], "outcome": [outcome.to_json()]})


def _spill(job: Job, batches: Iterator[Any], spills: tuple[Spill, Spill]) -> int:
    """Write the rows to the spills, and return the sum of their hashes."""
    hashes = 0
    for batch in filter(len, batches):
        hashes += int(batch.columns[-2].to_numpy().sum())
        is_validation = np.asarray(arrays.decode(batch.columns[-1], job.validation or ""))
        for spill, wanted in zip(spills, (~is_validation, is_validation), strict=True):
            if wanted.any():
                part = batch if wanted.all() else batch.filter(wanted)
                columns = {n: arrays.decode(part.column(i), n) for i, n in enumerate(job.columns)}
                spill.append(len(part), columns)
    return hashes


def _find_peers(context: Any, job: Job, spills: tuple[Spill, Spill], hashes: int) -> list[Peer]:
    host = context.getTaskInfos()[context.partitionId()].address.rpartition(":")[0]
    with socket.create_server((host, 0)) as reserved:
        own = Peer(host, reserved.getsockname()[1], [spill.rows for spill in spills], hashes)
        messages = context.allGather(msgspec.json.encode(own).decode())
    peers = [msgspec.json.decode(message, type=Peer) for message in messages]
    for side, kind in enumerate(("training", "validation") if job.validation else ("training",)):
        counts = [peer.rows[side] for peer in peers]
        if not all(counts):
            raise UsageError(
                f"There are {sum(counts)} {kind} rows, which leaves none for one of {len(peers)} "
                "workers. Give it more rows, or lower num_proc."
            )
    return peers


def _devices(context: Any, job: Job, peers: list[Peer]) -> dict[str, str]:
    """The environment variables that give this task one GPU, or none."""
    if not job.use_gpu:
        return {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "CUDA_VISIBLE_DEVICES" in job.environment or visible == "":
        return {}
    gpus = visible.split(",") if visible else _installed_gpus()
    if "gpu" in context.resources():
        address = context.resources()["gpu"].addresses[0]
        # Spark counts among the GPUs that the executor can see.
        is_index = bool(visible) and address.isdecimal()
        return {"CUDA_VISIBLE_DEVICES": gpus[int(address) % len(gpus)] if is_index else address}
    rank = context.partitionId()
    on_host = sum(peer.host == peers[rank].host for peer in peers[:rank])
    return {"CUDA_VISIBLE_DEVICES": gpus[on_host % len(gpus)]} if gpus else {}


def _installed_gpus() -> list[str]:
    """The numbers of this host's GPUs. Asking CUDA would tie up one in Spark's own process."""
    if shutil.which("nvidia-smi") is None:
        return []
    command = ["nvidia-smi", "-L"]
    listing = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    return re.findall(r"(?m)^GPU (\d+):", listing.stdout)


def _train(work: Assignment, environment: dict[str, str]) -> TrainingOutcome:
    path = {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command = [sys.executable, "-c", "from kerchive.spark.trainer import main; main()"]
    # The work goes through a pipe, as it holds credentials. The child ends when the pipe does.
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=sys.__stderr__, env=os.environ | path | environment
    ) as child:
        assert child.stdin is not None
        try:
            pickle.dump(work, child.stdin)
            child.stdin.flush()
            status = child.wait()
        finally:
            child.kill()
    if not work.outcome_file.exists():
        raise RuntimeError(f"The training process ended with {status}.")
    outcome = TrainingOutcome.from_json(work.outcome_file.read_text())
    if outcome.failure is not None:
        raise RuntimeError(outcome.failure)
    return outcome
