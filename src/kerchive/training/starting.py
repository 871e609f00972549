"""Choose the run, the phase and the checkpoint that a `fit` goes on from."""

import dataclasses
import numbers
import os
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from kerchive import locations
from kerchive.display import natural, printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import ExistsError, MismatchError, NotFoundError
from kerchive.formats.base import ModelFile
from kerchive.loading import sources
from kerchive.reports import Saved
from kerchive.runs import comparison, newest
from kerchive.runs.directory import Entry, phase_ends
from kerchive.runs.newest import Found
from kerchive.snapshot.manifest import PhaseInfo
from kerchive.training import phases
from kerchive.training.fit_state import FitState
from kerchive.training.phases import LastFit
from kerchive.training.progress import Phase
from kerchive.training.resume import Resumption
from kerchive.training.settings import CheckpointSettings
from kerchive.training.start import Start
from kerchive.training.stored_fit import StoredFit


@dataclass(frozen=True)
class Beginning:
    """Where a `fit` begins."""

    # Those of the Checkpoint, with the run that is this `fit`'s.
    settings: CheckpointSettings
    # That run's folder below the URL, or "".
    subfolder: str
    phase: Phase
    # What its checkpoints record of `resume_from=`.
    origin: str
    # The checkpoint, read but not yet restored. None if the phase begins now.
    found: Found[Resumption] | None = None
    # How many phases the run has so far.
    phases: int = 0
    # The model's `fit` before this one on the same URL.
    last: LastFit | None = None


class Finder:
    """Finds the `Beginning` of one `fit`. It changes neither the model nor the folder."""

    def __init__(
        self,
        settings: CheckpointSettings,
        workers: WorkerGroup,
        live: FitState,
        is_model_finite: Callable[[], bool],
    ) -> None:
        self._settings, self._workers, self._live = settings, workers, live
        self._is_model_finite = is_model_finite
        self._last = phases.last_fit(live.loop.model, settings.identity)
        # True after an interruption of this very `fit`, and with `resume_from=`.
        self._may_replace_weights = False

    def find(self) -> Beginning:
        settings, last = self._settings, self._last
        subfolder = last.subfolder if last else ""
        entries = self._entries(own := settings.below(subfolder))
        if last is not None and not self._is_in_run(last, entries):
            last = self._last = None
        phase, origin = self._phase(), last.origin if last else ""
        if not settings.resume and (last is None or _newest_phase(entries) >= phase.info.number):
            _require_empty(own, entries)
        beginning = Beginning(own, subfolder, phase, origin)
        if settings.source and (last is None or last.source != settings.source):
            beginning = self._from_source(beginning, entries)
        else:
            beginning = self._in_run(beginning, entries)
        is_refused = beginning.found and beginning.found.result.stored.decision.is_refused
        if is_refused and settings.on_change == "new":
            beginning = self._in_own_run(phase)
        return dataclasses.replace(beginning, last=last)

    def _entries(self, settings: CheckpointSettings) -> list[Entry]:
        settings.run.writer.settle()
        entries: list[Entry] = self._workers.from_chief(
            settings.run.directory.newest_first, list[Entry]
        )
        return entries

    def _is_in_run(self, last: LastFit, entries: list[Entry]) -> bool:
        """Whether the run is still the one that the model's last `fit` was a part of."""
        info, marks = last.phase.info, [entry.mark for entry in entries if entry.mark]
        steps = [mark.step for mark in marks if mark.phase == info]
        if last.is_finished:
            return max(steps, default=None) == last.position.step
        return bool(steps) or any(mark.phase.id == last.phase.previous != "" for mark in marks)

    def _phase(self) -> Phase:
        """The phase that this `fit` is, with how it begins."""
        last, live = self._last, self._live
        new_id = self._workers.from_chief(lambda: os.urandom(8).hex(), str)
        if last is None:
            phase, start = Phase(PhaseInfo(id=new_id)), live.first_start()
            start = start.like_chiefs(self._workers.from_chief(lambda: start, Start))
        elif last.is_finished:
            phase = last.next_phase(new_id, live.loop.initial_epoch)
            start = live.later_start(last.weights or [], has_best=self._settings.best is not None)
        elif self._workers.exchange(last.has_left(live.weights(), live.steps()), all):
            self._may_replace_weights = True
            return last.phase
        else:
            phase, start = last.phase, live.later_start(last.weights or [], has_best=False)
        return replace(phase, start=start if self._settings.compares_start else None)

    def _reader(
        self, beginning: Beginning, *, is_followed: bool = False, is_named: bool = False
    ) -> Callable[[ModelFile], Resumption | None]:
        """What reads a checkpoint. It gives None for one of a phase before the beginning's."""
        settings, phase = beginning.settings, beginning.phase

        def read(file: ModelFile) -> Resumption | None:
            mark = file.manifest.mark
            if not is_named and mark is not None and mark.phase.number < phase.info.number:
                file.close()
                return None
            stored = StoredFit(
                self._workers,
                self._live,
                settings,
                file,
                phase=None if self._may_replace_weights else phase,
                is_followed=is_followed,
            )
            return Resumption(self._workers, self._live, settings, stored)

        return read

    def _newest(self, beginning: Beginning) -> Found[Resumption] | None:
        run = beginning.settings.run
        return _if_read(run.resume(self._workers, self._reader(beginning), self._is_model_finite))

    def _end_of_phase(self, beginning: Beginning, entries: list[Entry]) -> Found[Resumption] | None:
        """The last checkpoint of the beginning's phase, which a later phase has followed."""
        if (end := phase_ends(entries).get(beginning.phase.info.number)) is None:
            return None
        read, directory = (
            self._reader(beginning, is_followed=True),
            beginning.settings.run.directory,
        )
        result = newest.use_checkpoint(self._workers, directory, end.name, read)
        return _if_read(Found(result, end.name, {}, {}))

    def _in_run(self, beginning: Beginning, entries: list[Entry]) -> Beginning:
        """The beginning, with the checkpoint that its run has for its phase."""
        run, number = beginning.settings.run, beginning.phase.info.number
        if _newest_phase(entries) <= number:
            found = self._newest(beginning)
        else:
            found = self._end_of_phase(beginning, entries)
            if found is None or found.result.stored.has_other_start:
                # A model that was loaded from the run goes on where the run stands.
                latest = self._newest(beginning)
                found = latest if latest and latest.result.stored.is_in_memory else found
            if found is None:
                raise MismatchError(
                    f"{run.folder.name} has {_newest_phase(entries)} phases, one for each fit, and "
                    f"the last checkpoint of phase {number} is gone or damaged. Nothing was "
                    "changed. To go on with the last phase, skip the earlier fits and train "
                    "kerchive.load(url). To start again, use another URL.",
                    {},
                )
        # Whatever lies after it has diverged, or comes from a fit that this one takes over from.
        step = found.result.progress.position.step if found else beginning.phase.info.first_step
        run.go_back(step or -1, is_certain=True)
        return _with(dataclasses.replace(beginning, phases=_newest_phase(entries)), found)

    def _in_own_run(self, phase: Phase) -> Beginning:
        """The run below the URL that this script has begun, or else a new one."""
        folder = self._settings.run.folder
        names = self._workers.from_chief(lambda: list(folder.at.folders()), list[str])
        names = sorted(filter(comparison.EXPERIMENT.fullmatch, names), key=natural)
        for name in names:
            beginning = Beginning(own := self._settings.below(name), name, phase, "")
            entries = self._entries(own)
            if any(
                entry.mark and entry.mark.phase.number == phase.info.number for entry in entries
            ):
                beginning = self._in_run(beginning, entries)
                if beginning.found and not beginning.found.result.stored.decision.is_refused:
                    return beginning
        # With the id, two experiments that begin at the same time get two folders.
        number = max((int(name.split("-")[1]) for name in names), default=1) + 1
        name = f"run-{number}-{phase.info.id[:4] or 0}"
        return Beginning(self._settings.below(name), name, phase, "")

    def _from_source(self, beginning: Beginning, entries: list[Entry]) -> Beginning:
        """The checkpoint that `resume_from=` names, or the branch that has begun there."""
        source, marks = self._settings.source, [entry.mark for entry in entries if entry.mark]
        origin = self._workers.from_chief(lambda: f"{source} {self._live.script.digest()}", str)
        beginning = dataclasses.replace(beginning, origin=origin)
        latest, self._may_replace_weights = marks[0].origin if marks else "", True
        if latest != origin:
            try:
                return _with(beginning, self._named(beginning))
            except NotFoundError:
                # The branch that began at that source may have pruned it since.
                if latest.rpartition(" ")[0] != source:
                    raise
        # The same script, started again, goes on with the branch that it began.
        number = min(mark.phase.number for mark in marks if mark.origin == latest)
        phase = Phase(replace(beginning.phase.info, number=number))
        return self._in_run(dataclasses.replace(beginning, phase=phase), entries)

    def _named(self, beginning: Beginning) -> Found[Resumption] | None:
        """The checkpoint that `resume_from=` names."""
        settings, workers = beginning.settings, self._workers
        run, source, read = (
            settings.run,
            settings.resume_from,
            self._reader(beginning, is_named=True),
        )
        if isinstance(source, numbers.Integral):
            found = _if_read(run.resume_at(workers, int(source), read))
        else:
            options = None if isinstance(source, Saved) else _options_for(settings)
            result = sources.use(workers, sources.find_to_read(workers, source, options), read)
            found = _if_read(Found(result, "", {}, {}))
        assert found is not None
        mark = found.result.stored.mark
        is_own = workers.from_chief(
            lambda: mark is not None and mark.time in {m.time for m in run.directory.marks.values()}
        )
        # A checkpoint of another run shares no history with those that this folder holds.
        run.go_back(found.result.progress.position.step if is_own else -1, is_certain=True)
        return found


def _if_read(found: Found[Resumption | None] | None) -> Found[Resumption] | None:
    if found is None or found.result is None:
        return None
    return Found(found.result, found.name, found.damaged, found.diverged)


def _with(beginning: Beginning, found: Found[Resumption] | None) -> Beginning:
    """The beginning at a checkpoint, whose phase it takes."""
    if found is None:
        return beginning
    phase = found.result.progress.phase
    if found.result.stored.has_other_start:
        # With on_change="warn", the edited script becomes the run's.
        phase = replace(phase, start=beginning.phase.start)
    return dataclasses.replace(beginning, phase=phase, found=found)


def _newest_phase(entries: list[Entry]) -> int:
    return max((entry.mark.phase.number for entry in entries if entry.mark), default=0)


def _require_empty(settings: CheckpointSettings, entries: list[Entry]) -> None:
    if entries:
        raise ExistsError(
            f"{settings.run.folder.name} already has checkpoints, such as "
            f"{printable(entries[0].name)}, and resume=False would mix a new run with them. Call "
            "Run(url).clear() first, or use another URL."
        )


def _options_for(settings: CheckpointSettings) -> locations.StorageOptions:
    """The run's `storage_options`, if `resume_from=` lies on a store of the same kind."""
    schemes = {
        locations.label(p).rpartition("://")[0]
        for p in (settings.run.folder.url, settings.resume_from)
    }
    return settings.run.folder.options if len(schemes) == 1 else None
