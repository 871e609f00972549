"""What a Checkpoint tells of a resume."""

from dataclasses import dataclass

from kerchive.training.loops.loop import NEW_DRAWS


@dataclass(frozen=True)
class Resumed:
    """Where a `fit` went on from.

    Attributes:
        source: The checkpoint's path or URL.
        step: Batches trained in all.
        epoch: Whole epochs done.
        batch: Batches done in the next epoch.
        finished: Whether there was nothing left to train.
        reasons: Why it does not go on bit for bit, each with what to change.
        passed_over: Newer checkpoints that were damaged, or held NaN or infinite weights.
        confirmed: Whether the first step equalled the one that followed the checkpoint. None if
            that is unknown.
        changes: The script's edits, each as "name: old -> new".
        phase: Which of the model's `fit`s on this URL it is, from 1.
        phases: How many phases the run has.

    Examples:
        >>> checkpoint = kerchive.Checkpoint("run")
        >>> history = model.fit(x, y, verbose=0, callbacks=[checkpoint])
        >>> history = kerchive.load("run").fit(x, y, verbose=0, callbacks=[checkpoint])
        >>> checkpoint.resumed.step, checkpoint.resumed.finished
        (1, True)
    """

    source: str
    step: int
    epoch: int
    batch: int
    finished: bool
    reasons: tuple[str, ...]
    passed_over: tuple[str, ...]
    confirmed: bool | None = None
    changes: tuple[str, ...] = ()
    phase: int = 1
    phases: int = 1

    @property
    def exact(self) -> bool | None:
        """True if the next step was compared and matched. None if nothing could be compared."""
        return False if self.reasons or self.changes else self.confirmed

    def __str__(self) -> str:
        where = f"step {self.step} ({self.source})"
        if self.phase < self.phases and self.finished:
            return (
                f"Phase {self.phase} of {self.phases} had finished at {where}. The model is as "
                "that fit left it, and its next fit goes on with the run."
            )
        if self.finished:
            return f"Training had finished at {where}. The model is as it was left there."
        when = (
            f"batch {self.batch} of epoch {self.epoch + 1}" if self.batch else f"epoch {self.epoch}"
        )
        if self.phase > 1:
            when = (
                f"{when} of phase {self.phase}"
                if self.epoch or self.batch
                else f"phase {self.phase - 1}"
            )
        return f"Resumed from {where}, after {when}: {self._verdict()}."

    def _verdict(self) -> str:
        if self.exact:
            return "exact, confirmed by the next step"
        if self.exact is None:
            return "nothing is known to differ, but no step was recorded to compare with"
        if not all(reason.startswith(NEW_DRAWS) for reason in self.reasons):
            return f"not exact: {'. Also, '.join(self.reasons)}"
        parts = [reason.removeprefix(NEW_DRAWS).partition("; ") for reason in self.reasons]
        places = ", and in ".join(place for place, _, _ in parts)
        advice = "; ".join(dict.fromkeys(way_out for _, _, way_out in parts))
        return (
            f"no progress is lost, but it is not exact, as {NEW_DRAWS}{places}. To repeat those "
            f"too: {advice}"
        )
