"""What a checkpoint of a `fit` holds beside the model. Files hold these names: never change one."""

from typing import Any, Literal

from msgspec import Struct, field

from kerchive.snapshot.manifest import PhaseInfo
from kerchive.state.tracking.changes import ObjectState
from kerchive.training.loops.csv_log import LogState
from kerchive.training.loops.schema import Position
from kerchive.training.start import Start

KEY = "kerchive.fit"
CALLBACK_KEY = "kerchive.callback.{}"


class CallbackRecord(Struct):
    """One callback. Its values and its variables are in an entry of its own."""

    # Its class, its name, its monitor, and what else tells it from a twin.
    identity: list[str]
    has_state: bool = field(name="has state")
    log: LogState | None
    # All but the values.
    state: ObjectState
    # Whether its monitor is better when low or when high.
    mode: Literal["auto", "min", "max"] = "auto"


class Shared(Struct):
    """One container or array in `state=`, and all the paths that lead to it."""

    paths: list[str]
    # A path at which it has been since training began, if there is one.
    first: str | None


class BestScore(Struct):
    """The score of the model in the file of `best=`."""

    monitor: str
    # 1 if the metric is better when low, and -1 if when high.
    sign: int
    value: float
    # Whether the model has NaN or infinite weights.
    has_diverged: bool = False
    # The digest of the file. Empty in a checkpoint of release 0.1.
    digest: str = ""

    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        return self.has_diverged, self.sign * self.value


class Phase(Struct):
    """Where in its run a `fit` stands, and how it began."""

    info: PhaseInfo = PhaseInfo()
    # The id of the phase before it, which may be that of the run above.
    previous: str = ""
    # What to add to its own epochs to count them along the run.
    epoch_offset: int = 0
    # The history of the earlier phases: each metric's values, as pairs of an epoch and a number.
    earlier: dict[str, list[list[Any]]] = {}
    # None if it is not to be compared, as in a run of release 0.1.
    start: Start | None = None


class Progress(Struct):
    """The entry of `state=` under `KEY`: all that a resume needs beside the model."""

    position: Position
    random: dict[str, Any]
    callbacks: list[CallbackRecord]
    # The `epochs` of its `fit`, and whether a callback had stopped that.
    epochs: int
    is_stopped: bool = False
    # Why the run cannot go on bit for bit, as far as was known when it was saved.
    reasons: list[str] = []
    # By index, the weights that the end of `fit` replaced, as with their average or their best.
    before_end: dict[int, Any] = {}
    # Ties the checkpoint to the digest of its next step.
    id: str = ""
    # The script's settings when training began, as `Script.packed` gives them.
    script: bytes = b""
    # What has changed on the model's layers and optimizers since.
    model: ObjectState = field(default_factory=ObjectState)
    # For each compiled step function, those changes as they stood when it was traced.
    traced: dict[str, dict[str, Any]] = {}
    # The `rename=` that its names already follow.
    renamed: dict[str, str] = {}
    # None if it is not known.
    shared: list[Shared] | None = None
    best: BestScore | None = None
    # The epochs that ended in a validation, from 1, which Keras's history does not say.
    validated: list[int] = []
    phase: Phase = field(default_factory=Phase)
    # The order in which PyTorch's DistributedDataParallel sums the gradients.
    reduction_order: list[int] = []
