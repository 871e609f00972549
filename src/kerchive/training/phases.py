"""What this process remembers of each model's last `fit` on a URL.

That tells a run's next phase, and a `fit` that was just interrupted, from a restart.
"""

import weakref
from dataclasses import dataclass
from typing import Any

from kerchive.snapshot.manifest import PhaseInfo
from kerchive.training.loops import Position
from kerchive.training.progress import Phase


@dataclass(frozen=True, kw_only=True)
class LastFit:
    """A model's last `fit` on one URL."""

    # The folder below the URL that has its run, or "".
    subfolder: str
    phase: Phase
    is_finished: bool
    # Where it stands, which follows it as it trains.
    position: Position
    # The steps that its optimizer has taken beyond the run's.
    steps_before: int
    # The run's history, as in `Phase.earlier`.
    history: dict[str, list[list[Any]]]
    # A digest of each layer's weights as it left them. None if its end was not seen.
    weights: list[str] | None
    # Why its replay is not what the `fit` itself would have left.
    left_behind: tuple[str, ...]
    # Its `resume_from=`, and what its checkpoints record of that.
    source: str
    origin: str

    def next_phase(self, id: str, initial_epoch: int) -> Phase:
        """The phase of a `fit` that follows this one."""
        info = PhaseInfo(self.phase.info.number + 1, id, self.position.step)
        offset = max(0, self.phase.epoch_offset + self.position.epoch - initial_epoch)
        return Phase(info, self.phase.info.id, offset, self.history)

    def has_left(self, weights: list[str], steps: int) -> bool:
        """Whether a model with these weights and optimizer's steps is as this `fit` left it."""
        if self.weights is not None:
            return weights == self.weights
        # An exception may have cut a step short, and a GAN's own optimizer never counts.
        expected = self.steps_before + self.position.step
        return steps in (0, expected, expected + 1)


_last_fits: weakref.WeakKeyDictionary[Any, dict[str, LastFit | None]] = weakref.WeakKeyDictionary()


def last_fit(model: Any, run: str) -> LastFit | None:
    """The model's last `fit` on the run of that name."""
    return _last_fits.get(model, {}).get(run)


def remember(model: Any, run: str, fit: LastFit | None) -> None:
    _last_fits.setdefault(model, {})[run] = fit
