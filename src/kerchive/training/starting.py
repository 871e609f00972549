"""Choose the checkpoint that a `fit` goes on from."""

import numbers
from collections.abc import Callable

from kerchive import locations
from kerchive.display import printable
from kerchive.distributed import WorkerGroup
from kerchive.errors import ExistsError, NotFoundError
from kerchive.formats.base import ModelFile
from kerchive.loading import sources
from kerchive.reports import Saved
from kerchive.runs.directory import Entry
from kerchive.runs.newest import Found
from kerchive.training.resume import Resumption
from kerchive.training.settings import CheckpointSettings


def origin_of(settings: CheckpointSettings, script_digest: str) -> str:
    """What a run's checkpoints record of `resume_from=`, and of the settings that went with it."""
    source = settings.resume_from
    if source is None:
        return ""
    name = f"step {source}" if isinstance(source, numbers.Integral) else locations.label(source)
    return f"{name} {script_digest}"


def find(
    settings: CheckpointSettings,
    workers: WorkerGroup,
    origin: str,
    read: Callable[[ModelFile], Resumption],
    is_model_finite: Callable[[], bool],
) -> Found[Resumption] | None:
    """The checkpoint, read but not yet restored. None if training starts afresh."""
    run = settings.run
    run.writer.settle()
    if not settings.resume:
        if names := workers.from_chief(run.directory.names):
            raise ExistsError(
                f"{run.folder.name} already has checkpoints, such as {printable(names[-1])}, and "
                "resume=False would mix a new run with them. Call Run(url).clear() first, or use "
                "another URL."
            )
        return None
    if origin:
        entries = workers.from_chief(run.directory.newest_first, list[Entry])
        latest = next((entry.mark.origin for entry in entries if entry.mark), "")
        # The same script, started again, goes on with the branch that it began.
        if latest != origin:
            try:
                return _named(settings, workers, read)
            except NotFoundError:
                # The branch that began at that source may have pruned it since.
                if latest.rpartition(" ")[0] != origin.rpartition(" ")[0]:
                    raise
    found = run.resume(workers, read, is_model_finite)
    # Whatever lies after it has diverged, or comes from a fit that this one is taking over from.
    run.go_back(found.result.progress.position.step if found else -1, is_certain=True)
    return found


def _named(
    settings: CheckpointSettings, workers: WorkerGroup, read: Callable[[ModelFile], Resumption]
) -> Found[Resumption]:
    """The checkpoint that `resume_from=` names."""
    run, source = settings.run, settings.resume_from
    if isinstance(source, numbers.Integral):
        found = run.resume_at(workers, int(source), read)
    else:
        options = None if isinstance(source, Saved) else _options_for(settings)
        resumption = sources.use(workers, sources.find_to_read(workers, source, options), read)
        found = Found(resumption, "", {}, {})
    mark = found.result.mark
    is_own = workers.from_chief(
        lambda: mark is not None and mark.time in {m.time for m in run.directory.marks.values()}
    )
    # A checkpoint of another run shares no history with those that this folder holds.
    run.go_back(found.result.progress.position.step if is_own else -1, is_certain=True)
    return found


def _options_for(settings: CheckpointSettings) -> locations.StorageOptions:
    """The run's `storage_options`, if `resume_from=` lies on a store of the same kind."""
    schemes = {
        locations.label(p).rpartition("://")[0]
        for p in (settings.run.folder.url, settings.resume_from)
    }
    return settings.run.folder.options if len(schemes) == 1 else None
