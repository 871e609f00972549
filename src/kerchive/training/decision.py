"""What a `fit` does with the checkpoint that it has found: go on, train nothing, or refuse."""

from dataclasses import dataclass

from kerchive.errors import MismatchError

_MOST_CHANGES_SHOWN = 20
_NEW = (
    'To train this model as a new experiment and keep the old one, pass on_change="new" to '
    "Checkpoint, or use another URL. To delete the old one, call Run(url).clear()."
)


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The facts about a checkpoint and a script, and what follows from them."""

    # The checkpoint's name, its step, its whole epochs, and the batches of the next.
    name: str
    step: int
    epoch: int
    batch: int
    # The `epochs` of the `fit` that saved it, and of this one.
    stored_epochs: int
    epochs: int
    # Whether a callback had stopped the run, and this `fit` has all the same callbacks.
    was_stopped: bool = False
    # Whether the run has a later phase, which began at this checkpoint.
    is_followed: bool = False
    phase: int = 1
    # What the script now sets otherwise, each as "name: old -> new".
    edits: tuple[str, ...] = ()
    edits_only_callbacks: bool = False
    # Whether the model in memory has been trained, and neither to this checkpoint nor to its start.
    has_other_training: bool = False
    # Whether the changes only warn, as with `on_change="warn"`.
    is_lenient: bool = False
    # What to say of a seed that may be missing.
    seed_advice: str = ""

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to train. Editing what stopped a run lets it go on."""
        has_ended = self.is_followed or (self.was_stopped and not self.edits_only_callbacks)
        return self.epoch >= self.epochs or (has_ended and self.epochs <= self.stored_epochs)

    @property
    def is_past_the_end(self) -> bool:
        """Whether the run has gone further than this `fit` goes."""
        return (self.epoch, self.batch) > (self.epochs, 0)

    @property
    def changes(self) -> tuple[str, ...]:
        """The edits, and the number of epochs if the run cannot be that of so many."""
        is_other = self.is_past_the_end or (self.is_followed and not self.is_finished)
        epochs = f"fit.epochs: {self.stored_epochs} -> {self.epochs}"
        return (*self.edits, epochs) if is_other else self.edits

    @property
    def _has_other_result(self) -> bool:
        return bool(self.edits) and self.is_finished and not self.is_past_the_end

    @property
    def is_refused(self) -> bool:
        is_strict = bool(self.changes) and not self.is_lenient
        return self.has_other_training or self._has_other_result or is_strict

    def reasons(self) -> list[str]:
        """Why going on is not exact, apart from the changes."""
        if self.was_stopped and not (self.changes or self.is_finished):
            return ["a callback had stopped the run, and one left alone would have ended there"]
        return []

    def _listed(self) -> str:
        listed = "".join(f"\n  {change}" for change in self.changes[:_MOST_CHANGES_SHOWN])
        more = len(self.changes) - _MOST_CHANGES_SHOWN
        return listed + (f"\n  and {more:,} more" if more > 0 else "")

    def refusal(self, misfit: MismatchError | None = None) -> MismatchError:
        """The error of a resume that is refused. `misfit`: the checkpoint cannot be restored."""
        cause = f"This script differs from the one that saved {self.name}"
        go_on = 'To go on from that checkpoint with the new values, pass on_change="warn".'
        if self.has_other_training:
            cause = f"The model has been trained, and its weights are not those of {self.name}"
            go_on = (
                f"To give up these weights and go on from the run, pass resume_from={self.step}. "
                "resume_from= also takes any other step that the run has kept."
            )
        elif self._has_other_result:
            cause = f"The run of {self.name} has finished, and this script differs from it"
            go_on = (
                'To train that result further with the new values, pass on_change="warn" and '
                "raise epochs. To use it as it is, call kerchive.load(url)."
            )
        elif self.is_past_the_end:
            go_on = 'To take its later weights and train nothing, pass on_change="warn".'
        elif self.is_followed:
            go_on += (
                " That gives up the run's later fits. To go on from the last of those, train "
                "kerchive.load(url)."
            )
        if misfit is not None and not self.has_other_training:
            go_on = f'on_change="warn" cannot go on from it. {misfit}'
        if self.phase > 1:
            cause += f". That is phase {self.phase}: a restart must repeat the run's fits in order"
        problems = dict(change.partition(": ")[::2] for change in self.changes)
        lines = [f"{cause}. Nothing was changed.{self._listed()}", self.seed_advice, _NEW, go_on]
        return MismatchError("\n".join(filter(None, lines)), problems)

    def warnings(self, *, has_generator: bool) -> list[str]:
        """What to warn of in a resume that goes ahead. A generator's data cannot be compared."""
        if self.is_past_the_end:
            return [
                f"{self.name} lies past the last epoch of this fit, which trains nothing and "
                f"leaves the model with those later weights.{self._listed()}\n{_NEW}"
            ]
        if self.changes:
            changed = f"The script has changed since {self.name}. The new values hold."
            return [changed + self._listed()]
        if self.is_finished and has_generator:
            return [
                f"The run of {self.name} has finished, so this fit trains nothing. Its data comes "
                "from a Python generator, and cannot be compared with that run's. If it is other "
                "data, use another URL."
            ]
        return []
