"""What a `fit` does with the checkpoint that it has found: go on, train nothing, or refuse."""

from dataclasses import dataclass

from kerchive.errors import MismatchError

_MOST_CHANGES_SHOWN = 20
_AFRESH = "For a new run, use another URL, or call Run(url).clear() first"


@dataclass(frozen=True, kw_only=True)
class Decision:
    """The facts about a checkpoint and a script, and what follows from them."""

    # The checkpoint's name, its whole epochs, and the batches of the next.
    name: str
    epoch: int
    batch: int
    # The `epochs` of the `fit` that saved it, and of this one.
    stored_epochs: int
    epochs: int
    # Whether a callback had stopped the run, and this `fit` has all the same callbacks.
    was_stopped: bool = False
    # What the script now sets otherwise, each as "name: old -> new".
    edits: tuple[str, ...] = ()
    edits_only_callbacks: bool = False
    # Whether `on_change="error"` was given.
    is_strict: bool = False

    @property
    def is_finished(self) -> bool:
        """Whether nothing is left to train. Editing what stopped a run lets it go on."""
        is_stopped = self.was_stopped and not self.edits_only_callbacks
        return self.epoch >= self.epochs or (is_stopped and self.epochs <= self.stored_epochs)

    @property
    def is_past_the_end(self) -> bool:
        """Whether the run has gone further than this `fit`, which may be one of several, goes."""
        return (self.epoch, self.batch) > (self.epochs, 0)

    @property
    def changes(self) -> tuple[str, ...]:
        """The edits, and the number of epochs if that is too low."""
        fewer = f"fit.epochs: {self.stored_epochs} -> {self.epochs}"
        return (*self.edits, fewer) if self.is_past_the_end else self.edits

    def reasons(self) -> list[str]:
        """Why going on is not exact, apart from the changes."""
        if self.was_stopped and not self.changes:
            return ["a callback had stopped the run, and one left alone would have ended there"]
        return []

    def check(self, *, has_trained_further: bool, has_generator: bool) -> list[str]:
        """Raise a `MismatchError` if the resume is refused, and else return what to warn of.

        `has_trained_further`: the model in memory is ahead of the checkpoint. `has_generator`: the
        data comes from a Python generator, and cannot be compared.
        """
        changes, name, warnings = self.changes, self.name, []
        listed = "".join(f"\n  {change}" for change in changes[:_MOST_CHANGES_SHOWN])
        if len(changes) > _MOST_CHANGES_SHOWN:
            listed += f"\n  and {len(changes) - _MOST_CHANGES_SHOWN:,} more"
        problems = dict(change.partition(": ")[::2] for change in changes)
        if changes and self.is_finished and not self.is_past_the_end:
            raise MismatchError(
                f"The run of {name} has finished, and this fit has other data or settings, so "
                f"that result is not this one's. Nothing was changed.{listed}\n{_AFRESH}. To train "
                "on with the changes, raise epochs. For the old result, use kerchive.load.",
                problems,
            )
        if changes and self.is_strict:
            raise MismatchError(
                f'The script has changed since {name}, and on_change="error" refuses that. '
                f"Nothing was changed.{listed}\n{_AFRESH}.",
                problems,
            )
        if has_trained_further:
            warnings.append(
                f"The model in memory has changed or trained further since {name}, and "
                "resuming takes it back to that. To keep it, train it with another URL, or call "
                "Run(url).clear() first."
            )
            if self.is_strict:
                raise MismatchError(f"{warnings[0]} Nothing was changed.")
        if self.is_past_the_end:
            warnings.append(
                f"{name} lies past the last epoch of this fit, which trains nothing and "
                f"leaves the model with those later weights.{listed}\n{_AFRESH}."
            )
        elif changes:
            warnings.append(f"The script has changed since {name}. The new values hold.{listed}")
        elif self.is_finished and has_generator:
            warnings.append(
                f"The run of {name} has finished, so this fit trains nothing. Its data comes "
                f"from a Python generator, and cannot be compared with that run's. {_AFRESH}."
            )
        return warnings
