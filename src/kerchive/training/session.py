"""One `fit` under a Checkpoint: resume it, save it, and end it."""

import dataclasses
import sys
import warnings
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from kerchive import frameworks
from kerchive.api import background, sharing
from kerchive.api.publishing import Cargo
from kerchive.api.reports import Saved, SaveReport
from kerchive.api.shelf import Entry, Shelf
from kerchive.errors import CheckpointWarning, ExistsError, UnsavableError, UsageError, printable
from kerchive.frameworks import Framework
from kerchive.frameworks.training import Loop, Position, randomness
from kerchive.snapshot.manifest import Mark
from kerchive.training import progress, starting
from kerchive.training.cadence import Cadence, Clock
from kerchive.training.companions import Companions
from kerchive.training.ending import Ending
from kerchive.training.progress import Progress
from kerchive.training.resuming import Resumed, Resumption
from kerchive.training.run import Run, as_number
from kerchive.training.termination import Termination


@dataclass(frozen=True)
class Settings:
    run: Run
    cadence: Cadence
    state: MutableMapping[str, Any]
    metadata: Any
    code: bool
    architecture: bool
    background: bool
    resume: bool
    verbose: bool


class Session:
    def __init__(
        self,
        fw: Framework,
        loop: Loop,
        owner: Any,
        settings: Settings,
        on_resumed: Callable[[Resumed], None],
    ) -> None:
        self._fw, self._loop, self._owner = fw, loop, owner
        self._settings, self._run = settings, settings.run
        self._on_resumed = on_resumed
        self._team = self._run.team()
        self._architecture = settings.architecture
        self._position = Position(epoch=loop.initial_epoch)
        self._logs: Any = {}
        self._is_owed = self._has_note = self._is_over = False
        self._writing: list[tuple[background.Write[SaveReport], Mark]] = []
        self._resuming: tuple[Resumption, str, dict[str, str]] | None = None
        self._ending: Ending | None = None
        self._termination: Termination | None = None

    def training_began(self) -> None:
        others = [callback for callback in self._loop.callbacks if callback is not self._owner]
        self._told = [c for c in (*others, self._owner) if hasattr(c, "on_checkpoint")]
        self._companions = Companions(self._fw, others)
        with sharing.task(self._team, f"start training with {self._run.folder.name}"):
            self._find_checkpoint()
            logs = [] if self._resuming else self._companions.logs
            self._has_note = self._team.from_chief(
                lambda: starting.begin(self._run.folder.at, logs), bool
            )
            # What cannot be saved should show now, and not hours in.
            self._cargo(self._companions.take(frozen=False)[0], None).snapshot()
        self._termination = termination = Termination(self._loop.is_running)
        self._loop.when_gone(termination.release)
        self._clock = Clock(self._settings.cadence.seconds, self._team, termination)
        if self._resuming is not None:
            resumption = self._resuming[0]
            resumption.start()
            self._position = resumption.progress.position
            finished = Position(self._position.step, max(self._position.epoch, self._loop.epochs))
            self._loop.go_to(finished if resumption.is_finished else self._position)

    def _find_checkpoint(self) -> None:
        run, team = self._run, self._team
        if self._settings.resume:
            parts = self._fw, team, self._loop, self._companions, self._settings.state
            self._resuming = run.use_newest(team, lambda file: Resumption(*parts, file))
            return
        background.settle()
        if names := team.from_chief(lambda: Shelf(run.folder.at, run.template).names()):
            raise ExistsError(
                f"{run.folder.name} already has checkpoints, such as {printable(names[-1])}, and "
                "resume=False would mix a new run with them. Remove them, or use another URL."
            )

    def positioned(self) -> None:
        assert self._resuming is not None
        (resumption, name, damaged), self._resuming = self._resuming, None
        with sharing.task(self._team, "resume training"):
            every = self._team.meet(resumption.complete(), lambda found: found)
        position, is_finished = self._position, resumption.is_finished
        reasons = dict.fromkeys(reason for found in every for reason in found)
        resumed = Resumed(
            f"{self._run.folder.name.rstrip('/')}/{printable(name)}",
            *(position.step, position.epoch, position.batch, is_finished),
            () if is_finished else tuple(reasons),
            tuple(damaged),
        )
        self._on_resumed(resumed)
        self._say(str(resumed))
        self._clock.restart()

    def _say(self, line: str) -> None:
        if self._settings.verbose and self._team.is_chief:
            print(f"kerchive: {line}", file=sys.stderr, flush=True)

    def step_ended(self, batch: int, logs: Any) -> None:
        position, length = self._position, self._loop.steps_in_epoch
        earlier = position.step
        position.step += (min(batch, length) if length else batch) - position.batch
        position.batch, self._logs = batch, logs
        is_due, must_exit = self._clock.look(is_writing=self._is_writing())
        self._is_owed |= is_due or self._settings.cadence.is_due_between(earlier, position.step)
        if not (self._is_owed or must_exit):
            return
        self._loop.settle()
        # At an epoch's end, the same step has validation metrics as well.
        if not (self._loop.model.stop_training or (length and batch >= length and not must_exit)):
            self._save(logs or {})
            if must_exit:
                self._exit()

    def epoch_ended(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        position, logs, keep = self._position, logs or {}, self._run.keep
        is_stopped = bool(self._loop.model.stop_training)
        is_cut_short = is_stopped and position.batch < (self._loop.steps_in_epoch or 0)
        position.epoch, position.batch = epoch + 1, 0
        is_due, must_exit = self._clock.look(is_writing=self._is_writing(), now=True)
        is_last = is_stopped or position.epoch >= self._loop.epochs
        is_rated = bool(keep and keep.best and keep.monitor in logs)
        lacks_metric = bool(keep and keep.best) and not is_rated and self._would_have(logs)
        is_due = is_due or self._is_owed or self._settings.cadence.is_due_after(position.epoch)
        # Saves by steps or seconds would seldom meet a validation.
        is_due |= is_rated and self._settings.cadence.epochs is None
        if is_due or is_last or must_exit or lacks_metric:
            self._save(logs, is_last=is_last, is_cut_short=is_cut_short, prunes=not lacks_metric)
        if lacks_metric and keep is not None:
            self._wait()
            raise UsageError(
                f"Keep monitors {keep.monitor!r}, but there are only {printable([*logs], 400)}. "
                "Correct it and run again: the epoch is saved."
            )
        if must_exit:
            self._exit()

    def _would_have(self, logs: dict[str, Any]) -> bool:
        """Whether the monitored metric would be among these logs, if it existed."""
        assert self._run.keep is not None
        is_validated = any(name.startswith("val_") for name in logs)
        return is_validated or not (
            self._loop.validates and self._run.keep.monitor.startswith("val_")
        )

    def _cargo(self, entries: dict[str, Any], mark: Mark | None) -> Cargo:
        settings = self._settings
        return Cargo(
            self._loop.model,
            dict(settings.state) | entries,
            *(settings.metadata, settings.code, self._architecture, mark),
            without_architecture=self._leave_architecture_out,
        )

    def _leave_architecture_out(self, error: UnsavableError) -> None:
        self._architecture = False
        warnings.warn(
            "Checkpoints will hold the state without the architecture: they resume and restore, "
            f"but do not load. {error}",
            CheckpointWarning,
            stacklevel=1,
        )

    def _save(
        self,
        logs: dict[str, Any],
        *,
        is_last: bool = False,
        is_cut_short: bool = False,
        prunes: bool = True,
    ) -> None:
        self._fw.layers.synchronise(self._loop.model)
        position = dataclasses.replace(
            self._position,
            logs=_plain(logs) if self._position.batch else {},
            data={} if is_cut_short else self._loop.data_state(),
        )
        entries, records = self._companions.take(frozen=is_last)
        stored = Progress(position, randomness.of_all(self._fw), records, self._loop.epochs)
        stored.is_stopped = bool(self._loop.model.stop_training)
        if is_cut_short:
            stored.reasons.append(
                "a callback stopped the last epoch early, and its rest is skipped"
            )
        numbers = {name: as_number(value) for name, value in logs.items()}
        metrics = {name: number for name, number in numbers.items() if number is not None}
        mark = self._run.mark(position.step, position.epoch + bool(position.batch), metrics)
        self._publish(stored, entries, mark, prunes=prunes)
        if is_last:
            self._ending = Ending(self._fw, self._team, self._loop, stored, entries, mark)
        self._is_owed = False
        self._clock.restart()

    def _publish(self, stored: Progress, entries: dict[str, Any], mark: Mark, prunes: bool) -> None:
        cargo = self._cargo({progress.KEY: stored.as_data(), **entries}, mark)
        write = self._run.publish(
            cargo, in_background=self._settings.background, prunes=prunes, after=self._drop_note
        )
        self._writing.append((write, mark))
        self._is_writing()

    def _drop_note(self) -> None:
        if self._has_note:
            starting.end(self._run.folder.at)
            self._has_note = False

    def _is_writing(self) -> bool:
        """Also tells the callbacks of each checkpoint that has been committed since."""
        while self._writing and self._writing[0][0].done():
            write, mark = self._writing.pop(0)
            if (report := write.peek()) is not None:
                name = self._run.template.name(mark.step, mark.epoch, mark.numbers())
                saved: Saved = self._run.describe(Entry(name, mark, report.nbytes))
                for callback in self._told:
                    callback.on_checkpoint(saved)
        return bool(self._writing)

    def _wait(self) -> None:
        background.finish()
        self._is_writing()

    def _exit(self) -> None:
        assert self._termination is not None
        self._wait()
        self._say(f"Saved step {self._position.step} on SIGTERM.")
        self._termination.exit()

    def training_ended(self) -> None:
        assert self._termination is not None
        if self._position.step and self._ending is None and self._logs:
            # The data ran out, so no epoch was known to be the last.
            self._save({})
        elif self._ending is not None and self._ending.note_changes():
            self._publish(self._ending.progress, self._ending.entries, self._ending.mark, True)
        self._wait()
        with self._team.together("end training"):
            must_exit = self._clock.look(is_writing=False, now=True)[1]
        if must_exit:
            self._exit()
        self._close()

    def failed(self) -> None:
        if self._is_over:
            return
        if not isinstance(error := sys.exception(), KeyboardInterrupt):
            try:
                background.finish()
            except Exception as lost:
                if error is not None and error is not lost:
                    error.add_note(f"The last checkpoint also failed: {lost}")
        self._close()

    def _close(self) -> None:
        self._is_over, self._ending, self._resuming = True, None, None
        self._loop.detach()
        if self._termination is not None:
            self._termination.pass_on()


def _plain(logs: Any) -> Any:
    if isinstance(logs, dict):
        return {name: _plain(value) for name, value in logs.items()}
    found = frameworks.as_numpy(logs)
    return found[()] if isinstance(found, np.ndarray) and not found.ndim else found
