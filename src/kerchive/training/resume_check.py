"""Say whether a resume is exact, by comparing its first step with the one after its checkpoint."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import msgspec

from kerchive.display import printable
from kerchive.distributed import WorkerGroup, calls
from kerchive.errors import CheckpointWarning
from kerchive.frameworks import Framework
from kerchive.runs.newest import Found
from kerchive.training.journal import Journal
from kerchive.training.loops import Loop, Position
from kerchive.training.next_step import WeightSample
from kerchive.training.resume import Resumption
from kerchive.training.resumed import Resumed

_OTHER_STEP = (
    "the first step differs from the one that followed the checkpoint, so something that training "
    "depends on was not restored or does not repeat, such as a global variable, a file, or a "
    "kernel on a GPU; put such state in state="
)


class _FirstStep(msgspec.Struct):
    """One worker's first step after a resume."""

    digest: str
    # Why it will not be exact, as far as that step has shown.
    reasons: list[str]


class _Verdict(msgspec.Struct):
    """What the chief makes of all workers' first steps. `Resumed` explains the fields."""

    confirmed: bool | None
    reasons: list[str]


class ResumeCheck:
    """Notes the step after each checkpoint of one `fit`, and judges that `fit`'s own resume."""

    def __init__(
        self,
        fw: Framework,
        loop: Loop,
        workers: WorkerGroup,
        on_resumed: Callable[[Resumed], None],
        say: Callable[[str], None],
    ) -> None:
        self._fw, self._loop, self._workers = fw, loop, workers
        self._on_resumed, self._say = on_resumed, say
        # What the replay of a finished `fit` has not brought back. It matters to the next phases.
        self.left_behind: tuple[str, ...] = ()
        # A resume whose first step is still to come, and the id of its checkpoint.
        self._unconfirmed: tuple[Resumed, str] | None = None
        # The id and the name of a checkpoint whose next step is still to come.
        self._awaiting_step: tuple[str, str] | None = None

    def resumed(self, found: Found[Resumption], run: str, position: Position, phases: int) -> None:
        """Complete a resume, and work out all that is known of it before its first step."""
        resumption, changes = found.result, found.result.stored.decision.changes
        phase = resumption.progress.phase.info.number
        with calls.on_all_workers(self._workers, "resume training"):
            every = self._workers.exchange(
                resumption.complete() + self._loop.reasons, lambda sent: sent
            )
        reasons = list(dict.fromkeys(reason for sent in every for reason in sent))
        if resumption.is_finished:
            self.left_behind, reasons = (*self.left_behind, *reasons), []
        else:
            reasons, self.left_behind = list(dict.fromkeys([*self.left_behind, *reasons])), ()
        if changes:
            more = len(changes) - 1
            listed = changes[0] + (f", and {more} more" if more else "")
            reasons.insert(0, f"the script has changed ({listed})")
        folder = run.rstrip("/")
        resumed = Resumed(
            f"{folder}/{printable(found.name)}" if found.name else resumption.stored.name,
            step=position.step,
            epoch=position.epoch,
            batch=position.batch,
            finished=resumption.is_finished,
            reasons=tuple(reasons),
            passed_over=(*found.damaged, *found.diverged),
            changes=changes,
            phase=phase,
            phases=max(phase, phases),
        )
        self._on_resumed(resumed)
        self._unconfirmed = resumed, resumption.progress.id
        if resumed.finished or not self._loop.sees_steps:
            self.announce()
        else:
            self._sample = WeightSample(self._fw, self._loop.model)

    def phase_began(self, run: str, position: Position, phase: int) -> None:
        """Say so if a phase begins after a replay that has not brought everything back."""
        if self.left_behind:
            reasons, self.left_behind = tuple(dict.fromkeys(self.left_behind)), ()
            where = position.step, position.epoch, position.batch
            resumed = Resumed(run, *where, False, reasons, (), phase=phase, phases=phase)
            self._on_resumed(resumed)
            self._say(str(resumed))

    def saved(self, checkpoint: str, name: str) -> None:
        """Have the next step noted for the checkpoint of this id and name."""
        self._awaiting_step = checkpoint, name
        self._sample = WeightSample(self._fw, self._loop.model)

    def step_computed(self, logs: Any, journal: Journal | None, *, wait: bool) -> None:
        """Compare this step or note it, if it follows a checkpoint. The chief has the `journal`."""
        if self._unconfirmed is not None:
            self._confirm(logs, journal, *self._unconfirmed)
        if self._awaiting_step is not None:
            (checkpoint, name), self._awaiting_step = self._awaiting_step, None
            digest = self._workers.poll("train", self._sample.digest(logs), " ".join)
            if journal is not None:
                journal.add_next_step(checkpoint, name, digest, wait=wait)

    def _confirm(
        self, logs: Any, journal: Journal | None, resumed: Resumed, checkpoint: str
    ) -> None:
        """Compare a resume's first step with the one that followed its checkpoint."""

        def compare(steps: list[_FirstStep]) -> _Verdict:
            assert journal is not None
            expected = journal.next_step(checkpoint)
            digest = " ".join(step.digest for step in steps)
            confirmed = None if expected is None else expected == digest
            return _Verdict(confirmed, [reason for step in steps for reason in step.reasons])

        own = _FirstStep(self._sample.digest(logs), self._loop.reasons)
        verdict = self._workers.poll("train", own, compare, sends=_FirstStep, returns=_Verdict)
        confirmed = verdict.confirmed
        reasons = tuple(dict.fromkeys([*resumed.reasons, *verdict.reasons]))
        is_unexplained = confirmed is False and not reasons
        reasons = (_OTHER_STEP,) if is_unexplained else reasons
        resumed = dataclasses.replace(resumed, confirmed=confirmed, reasons=reasons)
        self._on_resumed(resumed)
        self._unconfirmed = None if is_unexplained else (resumed, checkpoint)
        if is_unexplained:
            warnings.warn(str(resumed), CheckpointWarning, stacklevel=1)
        self.announce()

    def announce(self) -> None:
        """Say how the resume went, once."""
        if self._unconfirmed is not None:
            (resumed, _), self._unconfirmed = self._unconfirmed, None
            self._say(str(resumed))
