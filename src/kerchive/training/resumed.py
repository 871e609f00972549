"""What a Checkpoint tells of a resume."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Resumed:
    """Where a `fit` went on from."""

    source: str
    # Batches trained in all, whole epochs done, and batches done in the next.
    step: int
    epoch: int
    batch: int
    # Whether there was nothing left to train.
    finished: bool
    # Why it does not go on bit for bit, each with what to change.
    reasons: tuple[str, ...]
    # Newer checkpoints that were damaged, or held NaN or infinite weights.
    passed_over: tuple[str, ...]
    # Whether the first step equalled the one that followed the checkpoint. None if that is unknown.
    confirmed: bool | None = None
    # What the script now sets otherwise, each as "name: old -> new".
    changes: tuple[str, ...] = ()

    @property
    def exact(self) -> bool:
        return not (self.reasons or self.changes) and self.confirmed is not False

    def __str__(self) -> str:
        where = f"step {self.step} ({self.source})"
        if self.finished:
            return f"Training had finished at {where}. Raise epochs to go on."
        when = (
            f"batch {self.batch} of epoch {self.epoch + 1}" if self.batch else f"epoch {self.epoch}"
        )
        if not self.exact:
            verdict = f"not exact: {'. Also, '.join(self.reasons)}"
        elif self.confirmed:
            verdict = "exact, confirmed by the next step"
        else:
            verdict = "exact, but not confirmed"
        return f"Resumed from {where}, after {when}: {verdict}."
