"""One `fit` under a Checkpoint: resume it, save it, and end it."""

import contextlib
import dataclasses
import functools
import logging
import sys
from collections.abc import Callable
from typing import Any

import msgspec
import numpy as np

from kerchive import frameworks
from kerchive.display import printable
from kerchive.distributed import calls, require_one_writer
from kerchive.errors import KerchiveError, UsageError
from kerchive.frameworks import Framework
from kerchive.frameworks.metrics import LiveMetrics
from kerchive.runs import history
from kerchive.runs.newest import Found
from kerchive.saving import self_test
from kerchive.saving.request import SaveRequest
from kerchive.snapshot import finite
from kerchive.snapshot.manifest import CheckpointInfo
from kerchive.training import phases, starting, tracing
from kerchive.training.best import BestModel
from kerchive.training.final_weights import FinalWeights
from kerchive.training.fit_state import FitState
from kerchive.training.journal import Journal
from kerchive.training.loops import Loop, Position
from kerchive.training.loops.schema import DataPosition
from kerchive.training.manager import as_number
from kerchive.training.resume import Resumption
from kerchive.training.resume_check import ResumeCheck
from kerchive.training.run import public_run
from kerchive.training.saver import Saver
from kerchive.training.schedule import Clock, Due
from kerchive.training.settings import CheckpointSettings
from kerchive.training.stopping import Stopper

_log = logging.getLogger(__name__)


class Session:
    """The `Listener` of one `fit`. `Listener` says when each public method is called."""

    def __init__(
        self,
        fw: Framework,
        loop: Loop,
        owner: Any,
        settings: CheckpointSettings,
        take_epoch_logs: Callable[[], dict[str, Any]],
    ) -> None:
        self._take_epoch_logs = take_epoch_logs
        self._fw, self._loop, self._owner = fw, loop, owner
        # Those that were given, until the `fit` has found its run.
        self._settings, self._run = settings, settings.run
        self._workers, self._identity = self._run.workers(), settings.identity
        on_resumed = functools.partial(setattr, owner, "resumed")
        self._check = ResumeCheck(fw, loop, self._workers, on_resumed, self._say)
        self._position = Position(epoch=loop.initial_epoch)
        self._logs: Any = {}
        self._is_overdue = self._is_over = self._has_begun = self._has_stepped = False
        self._is_finished = False
        self._validated: list[int] = []
        self._found: Found[Resumption] | None = None
        self._journal: Journal | None = None
        self._best: BestModel | None = None
        self._final: FinalWeights | None = None
        self._stopper: Stopper | None = None

    def training_began(self) -> None:
        """Find the checkpoint to resume, restore it, claim the run, and move the loop there."""
        loop, settings, workers = self._loop, self._settings, self._workers
        with calls.on_all_workers(workers, f"start training with {self._run.folder.name}"):
            # What would fail each save should show now, and not after an epoch.
            require_one_writer(workers)
            self_test.require_working(self._fw)
            self._run.best_by(self._metrics())
            self._live = live = FitState(
                self._fw, loop, self._owner, settings.state, settings.metadata, settings.rename
            )
            loop.install(live.source_states)
            self._begin(starting.Finder(settings, workers, live, self._is_finite).find())
            settings, found = self._settings, self._found
            if found is not None:
                found.result.refuse_if_changed()
            if workers.is_chief:
                self._journal = Journal(self._run.directory)
            # A fit that had finished writes no best file, so it does not matter whose that is.
            if settings.best is not None and not (found and found.result.is_finished):
                score = found.result.progress.best if found else None
                self._best = BestModel(
                    settings,
                    workers,
                    self._journal,
                    score,
                    self._metrics(),
                    self._is_finite,
                    is_own_checkpoint=bool(found and found.name),
                )
            if found is not None:
                found.result.start()
            # What cannot be saved should show now, and not hours in.
            entries, _ = live.callbacks.take(copied=False)
            self._saver.request(entries, None).snapshot()
            if self._journal is not None and not (found and found.result.is_finished):
                self._journal.claim()
                if found is None:
                    self._run.keep_end_of_phase(self._phase.info.number - 1)
            if found is not None:
                self._position = found.result.progress.position
                self._validated = list(found.result.progress.validated)
            self._prepare_logs()
            live.script.release()
        self._stopper = Stopper(
            loop, workers, settings.signals, self._saver, self._journal, self._say_last
        )
        seconds = settings.schedule.longest_gap(self._run.template)
        self._clock = Clock(seconds, workers, self._stopper.signals)
        self._has_begun, self._saver.step = True, self._position.step
        self._steps_before = live.steps() - self._position.step
        # An exception in a step may end `fit` with no word to any callback.
        self._remember(weights=None)
        loop.mark_data_used()
        if found is not None:
            if found.result.is_finished:
                loop.skip_to_end(self._position, is_stopped=found.result.progress.is_stopped)
            else:
                loop.go_to(self._position)
            return
        self._check.phase_began(self._run.folder.name, self._position, self._phase.info.number)
        if settings.saves_at_start and loop.epochs > loop.initial_epoch:
            loop.build()
            self._save({})

    def _begin(self, beginning: starting.Beginning) -> None:
        """Take the run, the phase and the checkpoint that were found."""
        self._beginning, self._phase, self._found = beginning, beginning.phase, beginning.found
        self._settings, self._run = beginning.settings, beginning.settings.run
        self._position.step = self._phase.info.first_step
        self._is_past_the_end = bool(self._found and self._found.result.is_past_the_end)
        self._owner.run = public_run(self._run)
        self._check.left_behind = beginning.last.left_behind if beginning.last else ()
        if beginning.subfolder and beginning.found is None and beginning.phases == 0:
            self._say(f"This script is a new experiment, and saves to {self._run.folder.name}.")
        told = [callback for callback in self._loop.callbacks if callback is not self._owner]
        self._saver = Saver(
            self._settings, self._loop.model, [*told, self._owner], self._check_owner
        )

    def _metrics(self) -> LiveMetrics:
        return LiveMetrics(self._loop.model, self._settings.state.values(), self._loop.callbacks)

    def _is_finite(self) -> bool:
        """Whether the model is. Some hold an infinity on purpose, as the script makes them."""
        snapshot = SaveRequest(self._loop.model, architecture=False).snapshot()
        tensors = snapshot.tensors
        # Each worker looks at its own shards, as reading a whole tensor would take them all.
        found = frozenset(
            path
            for path, is_trainable in snapshot.manifest.state.variables.items()
            if finite.is_float(tensors.infos[path].dtype)
            for part in tensors.read_regions(tensors.local_regions(path))
            if finite.has_diverged(part, is_trainable=is_trainable)
        )
        snapshot = dataclasses.replace(snapshot, non_finite=found)
        return bool(self._workers.exchange(not finite.first_non_finite(snapshot), all))

    def _check_owner(self) -> None:
        assert self._journal is not None
        self._journal.check_owner()

    def _prepare_logs(self) -> None:
        """Take this run's later rows out of each CSV log, and record those that it adds."""
        journal, number = self._journal, self._phase.info.number
        pairs = self._found.result.stored.callbacks.pairs if self._found else []
        for other in self._live.callbacks.all:
            if (log := other.log) is None:
                continue
            stored = next((pair.record.log for pair in pairs if pair.live is other), None)
            if journal is None or not log.appends:
                log.put(stored, None)
                log.watch(lambda row: None)
                continue
            # Each phase counts its own epochs.
            name = log.filename if number == 1 else f"{log.filename} in phase {number}"
            log.put(stored, journal.take_rows_from(name, self._position.epoch))
            journal.flush()
            log.watch(functools.partial(journal.add_row, name))

    def positioned(self) -> None:
        """Complete a resume, now that the loop is in position, and work out its verdict."""
        assert self._found is not None
        found, self._found = self._found, None
        self._check.resumed(found, self._run.folder.name, self._position, self._beginning.phases)
        self._clock.restart()

    def _say(self, line: str) -> None:
        _log.info("%s", line)
        if self._settings.verbose and self._workers.is_chief:
            print(f"kerchive: {line}", file=sys.stderr, flush=True)

    def _say_last(self, line: str) -> None:
        self._check.announce()
        self._say(line)

    def step_computed(self, logs: Any) -> None:
        if not self._has_stepped:
            self._has_stepped = True
            self._live.model_was_built()
        self._live.traced.note(tracing.TRAIN)
        self._check.step_computed(logs, self._journal, wait=not self._settings.background)
        assert self._stopper is not None
        self._stopper.step_computed()

    def step_ended(self, batch: int, logs: Any) -> None:
        position, length = self._position, self._loop.steps_in_epoch
        earlier, done = position.step, min(batch, length) if length else batch
        # The epoch has started again if Keras has not heeded the position.
        position.step += done - position.batch if batch > position.batch else done
        position.batch, self._logs = batch, logs or {}
        is_due, signal = self._look()
        self._is_overdue |= is_due or self._settings.schedule.is_due_between(earlier, position.step)
        if not (self._is_overdue or signal):
            return
        self._loop.settle()
        # At an epoch's end, the same step has validation metrics as well.
        if not (self._loop.model.stop_training or (length and batch >= length and not signal)):
            self._save(logs or {}, signal=signal)

    def _look(self, *, now: bool = False) -> Due:
        """Whether it is time to save, and the signal that has come."""
        due = self._clock.look(is_writing=self._saver.is_writing(), now=now)
        # Several workers learn of a failure at different steps, and so raise at the next save.
        if self._saver.error is not None and self._workers.size == 1 and not due.signal:
            self._saver.raise_if_fatal()
        return due

    def validation_began(self) -> None:
        self._live.traced.note(tracing.TEST)

    def validation_step_ended(self) -> None:
        assert self._stopper is not None
        self._stopper.validation_step_ended()

    def steps_ended(self) -> None:
        self._live.traced.steps_ended()

    def epoch_ended(self, epoch: int, logs: dict[str, Any] | None = None) -> None:
        position, keep = self._position, self._run.keep
        # Keras gives the callbacks a copy, so only that has the metrics which they work out.
        logs = {**(logs or {}), **self._take_epoch_logs()}
        is_stopped = bool(self._loop.model.stop_training)
        is_cut_short = is_stopped and position.batch < (self._loop.steps_in_epoch or 0)
        position.epoch, position.batch = epoch + 1, 0
        if _has_validation(logs):
            self._validated.append(position.epoch)
        is_due, signal = self._look(now=True)
        is_last = is_stopped or position.epoch >= self._loop.epochs
        is_rated = bool(keep and keep.best and keep.monitor in logs)
        monitors = {"Keep": keep.monitor} if keep and keep.best else {}
        if self._best is not None:
            monitors["best="] = self._settings.monitor
            architecture = self._saver.has_architecture
            self._best.consider(self._loop.model, self._mark(logs), architecture=architecture)
        lacking = [(who, name) for who, name in monitors.items() if self._lacks(logs, name)]
        is_due = is_due or self._is_overdue or self._settings.schedule.is_due_after(position.epoch)
        # Saves by steps or seconds would seldom meet a validation.
        is_due |= is_rated and self._settings.schedule.epochs is None
        if is_due or is_last or signal or lacking:
            skipped = "a callback stopped the last epoch early, and its rest is skipped"
            self._save(
                logs,
                signal=signal,
                is_last=is_last,
                prunes=not lacking,
                inexact=skipped if is_cut_short else "",
            )
        if lacking:
            self._saver.finish()
            who, name = lacking[0]
            raise UsageError(
                f"{who} monitors {name!r}, but there are only {printable([*logs], 400)}. "
                "Correct it and run again: the epoch is saved."
            )

    def _lacks(self, logs: dict[str, Any], monitor: str) -> bool:
        """Whether a metric is not among these logs, and would be if it existed."""
        is_validated = self._loop.validates and monitor.startswith("val_")
        is_still_to_come = is_validated and not _has_validation(logs)
        return monitor not in logs and not is_still_to_come

    def _save(
        self,
        logs: dict[str, Any],
        *,
        signal: int = 0,
        is_last: bool = False,
        prunes: bool = True,
        inexact: str = "",
    ) -> None:
        """Take a checkpoint, and then obey `signal`. `inexact` says why it will not be exact."""
        self._saver.wait()
        self._settle_other_saves(is_urgent=bool(signal))
        if not (signal or is_last):
            self._saver.raise_if_fatal()
        self._fw.layers.synchronise(self._loop.model)
        position = msgspec.structs.replace(self._position, logs={}, data=DataPosition())
        if position.batch:
            position.logs = _plain(logs)
        if position.batch or (self._has_trained and not inexact):
            position.data = self._loop.data_position()
        stored, entries = self._live.take(position, copied=is_last)
        stored.validated, stored.phase = list(self._validated), self._phase
        stored.best = self._best.score if self._best else None
        if inexact:
            stored.reasons.append(inexact)
        mark = self._mark(logs)
        mark.origin, mark.phase = self._beginning.origin, self._phase.info
        if self._best is not None and mark.best_by is None:
            mark.best_by = self._settings.monitor, self._best.direction
        self._saver.save(stored, entries, mark, prunes=prunes)
        self._is_overdue = False
        if is_last:
            self._final = FinalWeights(self._fw, self._workers, self._loop, stored, entries, mark)
        elif self._loop.sees_steps:
            name = self._run.template.name(mark.step, mark.epoch, mark.numbers())
            self._check.saved(stored.id, name)
        self._clock.restart()
        assert self._stopper is not None
        # After the last epoch, `training_ended` obeys the signal.
        if signal and not is_last:
            self._stopper.after_next_step(signal)
        elif not (is_last or self._saver.is_writing() or self._workers.size > 1):
            self._saver.raise_if_fatal()

    @property
    def _has_trained(self) -> bool:
        """Whether this phase has taken a step, in this process or before."""
        return self._position.step > self._phase.info.first_step

    def _mark(self, logs: dict[str, Any]) -> CheckpointInfo:
        """The run's step and epoch, and the numbers among the logs."""
        position = self._position
        numbers = {name: as_number(value) for name, value in logs.items()}
        metrics = {name: number for name, number in numbers.items() if number is not None}
        epoch = self._phase.epoch_offset + position.epoch + bool(position.batch)
        return self._run.mark(position.step, epoch, metrics, self._metrics())

    def _settle_other_saves(self, *, is_urgent: bool) -> None:
        """Raise the failure of a save that the user made in the background, as any save does."""
        try:
            with self._workers.together("save a checkpoint"):
                self._run.writer.finish()
        except KerchiveError as error:
            if not is_urgent:
                raise
            print(f"kerchive: A save in the background failed: {error}", file=sys.stderr)

    def loading_failed(self, *, in_validation: bool) -> None:
        """Save the last step that ended, if a signal or the death of a data worker is the cause."""
        assert self._stopper is not None
        loop, position, signals = self._loop, self._position, self._stopper.signals
        death = loop.workers.death if loop.workers is not None else None
        if self._is_over or self._workers.size > 1 or not (death or signals.pending):
            return
        if death is not None and (error := sys.exception()) is not None:
            error.add_note(str(death))
        is_inside = not in_validation and 0 < position.batch < (loop.steps_in_epoch or sys.maxsize)
        if position.step != self._saver.step:
            if position.batch and not is_inside:
                position.epoch, position.batch = min(position.epoch + 1, loop.epochs - 1), 0
            # Only on PyTorch is a batch loaded before the callbacks hear of its step.
            is_exact = is_inside and death is not None and self._fw.backend == "torch"
            inexact = (
                "it was saved while the data had failed or stalled, and not at the end of a step"
            )
            self._save(self._logs, inexact="" if is_exact else inexact)
        self._saver.wait()
        if signals.pending:
            self._stopper.obey(signals.pending)

    def training_ended(self) -> None:
        if self._best is not None:
            self._best.training_ended()
        if self._has_trained and self._final is None and self._logs:
            # The data ran out, so no epoch was known to be the last.
            self._save({})
        elif self._final is not None and self._final.note_changes():
            self._saver.wait()
            final, mark = self._final, msgspec.structs.replace(self._final.mark)
            self._saver.save(final.progress, final.entries, mark, is_final=True)
        self._saver.wait()
        with self._workers.together("end training"):
            signal = self._clock.look(is_writing=False, now=True).signal
        self._is_finished = self._saver.error is None and not self._is_past_the_end
        if signal:
            assert self._stopper is not None
            self._stopper.obey(signal)
        self._saver.finish()
        self._close(wait=True)

    def failed(self) -> None:
        if self._is_over:
            return
        error = sys.exception()
        is_patient = not isinstance(error, KeyboardInterrupt)
        try:
            if self._stopper is not None and is_patient:
                # Its checkpoint is taken, and the step after it was only to check a resume.
                self._stopper.obey_if_waiting()
            lost = self._saver.last_failure() if is_patient and self._has_begun else None
            if error is not None and lost is not None and lost is not error:
                error.add_note(f"The last checkpoint also failed: {lost}")
        finally:
            self._close(wait=is_patient)

    def _close(self, *, wait: bool) -> None:
        self._is_over, self._final, self._found = True, None, None
        self._loop.detach()
        self._check.announce()
        if self._journal is not None:
            self._journal.close(wait=wait)
        if self._has_begun:
            # A replay has traced nothing, and leaves that to the model's next `fit`.
            if self._has_stepped:
                self._live.traced.release()
            for log in filter(None, (other.log for other in self._live.callbacks.all)):
                log.release()
            # In mid-step, JAX's variables have no values.
            with contextlib.suppress(KerchiveError):
                self._fw.layers.synchronise(self._loop.model)
                self._live.remember_how_left()
                self._remember(self._live.weights())
        if self._stopper is not None:
            self._stopper.signals.pass_on()

    def _remember(self, weights: list[str] | None) -> None:
        """Note this `fit` for the model's next one on the same URL."""
        phase, model = self._phase, self._loop.model
        if self._is_finished and not self._has_trained:
            phases.remember(model, self._identity, self._beginning.last)
            return
        logged = getattr(model, "history", None) if self._is_finished else None
        last = phases.LastFit(
            subfolder=self._beginning.subfolder,
            phase=phase,
            is_finished=self._is_finished,
            position=self._position,
            steps_before=self._steps_before,
            history=history.joined(
                phase.earlier, vars(logged) if logged else {}, self._validated, phase.epoch_offset
            ),
            weights=weights,
            left_behind=self._check.left_behind,
            source=self._settings.source,
            origin=self._beginning.origin,
        )
        phases.remember(model, self._identity, last)


def _has_validation(logs: dict[str, Any]) -> bool:
    return any(name.startswith("val_") for name in logs)


def _plain(logs: Any) -> Any:
    """Logs with NumPy values in place of tensors."""
    if isinstance(logs, dict):
        return {name: _plain(value) for name, value in logs.items()}
    found = frameworks.as_numpy(logs)
    return found[()] if isinstance(found, np.ndarray) and not found.ndim else found
