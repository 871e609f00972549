"""One barrier task: spill its rows, meet the others, and train in a child process.

Spark uses its Python workers again, and a framework can join a cluster once in a process.
"""

import json
import os
import pickle
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark import BarrierTaskContext

from kerchive.errors import KerchiveError, UsageError
from kerchive.spark import arrays
from kerchive.spark.job import Job, encode_failure
from kerchive.spark.spill import Spill


def run(job: Job, parcel: Any, batches: Iterator[Any]) -> Iterator[Any]:
    context = BarrierTaskContext.get()
    local = (os.environ.get("SPARK_LOCAL_DIRS") or "").partition(",")[0]
    with tempfile.TemporaryDirectory(
        "", "kerchive-", local if os.path.isdir(local) else None
    ) as at:
        spills = Spill(Path(at, "training")), Spill(Path(at, "validation"))
        try:
            peers = _meet(context, job, spills, _spill(job, batches, spills))
        except KerchiveError as error:
            raise RuntimeError(encode_failure(error, str(error))) from None
        rank = context.partitionId()
        work = job, parcel.value, spills, peers, rank, Path(at, "outcome.json")
        outcome = _train(work, job.environment | _devices(context, job, peers), work[-1])
    yield pa.RecordBatch.from_pydict({"rank": [rank], "outcome": [json.dumps(outcome)]})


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


def _meet(context: Any, job: Job, spills: tuple[Spill, Spill], hashes: int) -> list[dict[str, Any]]:
    host = context.getTaskInfos()[context.partitionId()].address.rpartition(":")[0]
    with socket.create_server((host, 0)) as reserved:
        own = {"host": host, "port": reserved.getsockname()[1], "rows": [s.rows for s in spills]}
        peers = [
            json.loads(message)
            for message in context.allGather(json.dumps(own | {"hashes": hashes}))
        ]
    for side, kind in enumerate(("training", "validation")[: 1 + bool(job.validation)]):
        counts = [peer["rows"][side] for peer in peers]
        if not all(counts):
            raise UsageError(
                f"There are {sum(counts)} {kind} rows, which leaves none for one of {len(peers)} "
                "workers. Give it more rows, or lower num_proc."
            )
    return peers


def _devices(context: Any, job: Job, peers: list[dict[str, Any]]) -> dict[str, str]:
    if not job.use_gpu:
        return {"CUDA_VISIBLE_DEVICES": "", "JAX_PLATFORMS": "cpu"}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if "CUDA_VISIBLE_DEVICES" in job.environment or visible == "":
        return {}
    if "gpu" in context.resources():
        return {"CUDA_VISIBLE_DEVICES": context.resources()["gpu"].addresses[0]}
    rank = context.partitionId()
    on_host = sum(peer["host"] == peers[rank]["host"] for peer in peers[:rank])
    devices = visible.split(",") if visible else [str(on_host)]
    return {"CUDA_VISIBLE_DEVICES": devices[on_host % len(devices)]}


def _train(work: tuple[Any, ...], environment: dict[str, str], outcome_file: Path) -> Any:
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
    outcome = json.loads(outcome_file.read_text()) if outcome_file.exists() else {}
    if "history" not in outcome:
        raise RuntimeError(outcome.get("failure", f"The training process ended with {status}."))
    return outcome
