"""What the driver sends to each worker, and how a failure finds its way back."""

import base64
import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

import msgspec

from kerchive import errors
from kerchive.errors import KerchiveError
from kerchive.spark.column_mapping import ColumnMapping
from kerchive.spark.spill import Spill
from kerchive.training.resumed import Resumed

_MARK = "kerchive-failure:"


@dataclass(frozen=True)
class Job:
    """The settings of one `fit`, the same for every worker."""

    mapping: ColumnMapping
    # The DataFrame's names for the columns that arrive, in their order.
    columns: list[str]
    weight: str | None
    # What errors call the column that marks validation rows; None if there is no validation.
    validation: str | None
    batch_size: int
    val_batch_size: int
    epochs: int
    train_steps: int | None
    validation_steps: int | None
    shuffle: bool
    seed: int
    use_gpu: bool
    verbose: int
    environment: dict[str, str] = field(repr=False)
    # The URL of the run's folder for logs.
    logs: str = field(repr=False)
    # The arguments of Checkpoint.
    checkpoint: Mapping[str, Any] = field(repr=False)
    # The callbacks and the transformation. Only the process that trains may import Keras for them.
    pickled: bytes = field(repr=False)


class Peer(msgspec.Struct):
    """What one barrier task tells the others before training."""

    host: str
    port: int
    # The numbers of its training rows and of its validation rows.
    rows: list[int]
    # The sum of its rows' hashes.
    hashes: int


class Assignment(NamedTuple):
    """What a task gives to the child process that trains."""

    job: Job
    serialized: Any
    spills: tuple[Spill, Spill]
    peers: list[Peer]
    rank: int
    outcome_file: Path


class TrainingOutcome(msgspec.Struct):
    """What that process gives back."""

    history: dict[str, list[float | None]] = {}
    resumed: Resumed | None = None
    failure: str | None = None

    def to_json(self) -> str:
        # Not msgspec's JSON, which has no NaN.
        return json.dumps(msgspec.to_builtins(self))

    @classmethod
    def from_json(cls, text: str) -> Self:
        return msgspec.convert(json.loads(text), cls)


def encode_failure(error: BaseException, text: str) -> str:
    """A failure that another try would meet again, in a form that survives Spark's wrapping."""
    kind = type(error).__name__ if type(error).__module__ == errors.__name__ else ""
    return _MARK + base64.b64encode(json.dumps([kind, text]).encode()).decode()


def decode_failure(message: str) -> KerchiveError | None:
    if (found := re.search(rf"{_MARK}([A-Za-z0-9+/=]+)", message)) is None:
        return None
    kind, text = json.loads(base64.b64decode(found[1]))
    failure: KerchiveError = getattr(errors, kind, errors.ClusterError)(text)
    return failure
