"""Find out whether a source is a file or a run, and use it as one file."""

import contextlib
from collections.abc import Callable
from typing import TypeAlias, TypeVar

from kerchive import background, detect, locations
from kerchive.detect import NotAFile
from kerchive.display import on_one_line, printable, table
from kerchive.distributed import ALONE, WorkerGroup, relay
from kerchive.errors import (
    ChangedError,
    CorruptError,
    FormatError,
    NotFoundError,
    StoreError,
    VersionError,
)
from kerchive.formats.base import ModelFile
from kerchive.formats.native.file import NativeFile
from kerchive.locations import Folder, PathOrFile, StorageOptions, options_for_each
from kerchive.reports import Saved
from kerchive.runs import newest
from kerchive.runs.directory import ATTEMPTS, RunDirectory, discover
from kerchive.runs.naming import FilenameTemplate

Result = TypeVar("Result")
Source: TypeAlias = ModelFile | RunDirectory


def find(workers: WorkerGroup, source: PathOrFile, options: StorageOptions) -> Source:
    """What `source` is, as the chief sees it. A file comes back open, on every worker."""
    background.settle_before_using(source, options)
    if workers.size == 1:
        return _find_alone(source, options)
    with contextlib.ExitStack() as on_failure:
        with workers.together(f"open {locations.label(source)}"):
            found = _find_alone(source, options) if workers.is_chief else None
            if isinstance(found, ModelFile):
                on_failure.callback(found.close)
            template = workers.from_chief(
                lambda: found.template.text if isinstance(found, RunDirectory) else None
            )
            if template is not None:
                return RunDirectory(Folder(source, options), FilenameTemplate(template))

            def own_view() -> ModelFile | None:
                seen = found if workers.is_chief else _find_alone(source, options)
                return seen if isinstance(seen, ModelFile) else None

            file = relay.open_everywhere(workers, own_view)
        on_failure.pop_all()
    return file


def find_to_read(
    workers: WorkerGroup,
    source: PathOrFile,
    options: StorageOptions,
    base: "PathOrFile | None" = None,
    for_base: StorageOptions = None,
) -> Source:
    """`find`, with a file's bases open on every worker. `base` names the first of them."""
    found = find(workers, source, options)
    if isinstance(found, NativeFile):
        with newest.closed_on_failure(found), workers.together(f"open {locations.label(source)}"):
            _set_base(found, base, for_base)
            relay.open_bases_everywhere(workers, found)
    return found


def find_with_base(
    source: PathOrFile, base: "PathOrFile | None", options: StorageOptions
) -> Source:
    """`find` on this worker alone. A file's bases are opened only when they are read from."""
    for_source, for_base = options_for_each(options, source, base or source)
    found = find(ALONE, source, for_source)
    if isinstance(found, NativeFile):
        _set_base(found, base, for_base)
    return found


def open_file(source: PathOrFile, options: StorageOptions) -> ModelFile:
    """A file, or a run's latest checkpoint, on this worker alone."""
    return use(ALONE, find(ALONE, source, options), lambda file: file)


def _set_base(file: NativeFile, base: "PathOrFile | None", options: StorageOptions) -> None:
    """Have `base` stand for the file that the save was given. Its own bases lie beside it."""
    if base is None:
        return
    names, beside_file = file.manifest.bases, file.bases.opener

    def open_base(name: str) -> ModelFile:
        found = find(ALONE, base, options)
        if isinstance(found, RunDirectory):
            # By its name, as the run may have gone on since.
            return found.open(name)
        given = use(ALONE, found, lambda file: file)
        if name == names[0] and name not in given.manifest.bases:
            return given
        given.close()
        for opener in given.bases.opener if isinstance(given, NativeFile) else None, beside_file:
            with contextlib.suppress(NotFoundError):
                if opener is not None:
                    return opener(name)
        raise NotFoundError(f"There is no {printable(name)} beside {given.name} either.")

    file.bases.opener = open_base


def _find_alone(source: PathOrFile, options: StorageOptions) -> Source:
    if isinstance(source, Saved):
        found = detect.detect(source.url, options or source.storage_options)
        if isinstance(found, NotAFile):
            raise found.error
        return found
    found = detect.detect(source, options)
    if not isinstance(found, NotAFile):
        return found
    # A run comes first: its folder may still hold the checkpoints of TensorFlow's own callback.
    with contextlib.suppress(StoreError):
        if (run := discover(Folder(source, options))) is not None:
            return run
    return found.other_model()


def use(workers: WorkerGroup, source: Source, action: Callable[[ModelFile], Result]) -> Result:
    """Run `action` on a file, or on a run's latest checkpoint. The action closes the file."""
    if isinstance(source, RunDirectory):
        found = newest.use_newest(workers, source, action)
        if found is None:
            raise NotFoundError(f"There is no checkpoint in {source.folder.name}.")
        return found.result
    with newest.closed_on_failure(source):
        return action(source)


def use_each(source: Source, action: Callable[[ModelFile], None]) -> None:
    """Run `action` on a file, or on every checkpoint of a run. The action closes each."""
    if not isinstance(source, RunDirectory):
        use(ALONE, source, action)
        return
    for _ in range(ATTEMPTS):
        is_done = False
        damaged: dict[str, str] = {}
        for name in source.names():
            try:
                action(source.open(name))
            except (NotFoundError, ChangedError):
                continue  # A trainer has pruned or replaced it.
            except VersionError:
                raise
            except FormatError as error:
                damaged[name] = on_one_line(error)
            is_done = True
        if damaged:
            raise CorruptError(
                f"{source.folder.name} has damaged files:\n{table(damaged)}", list(damaged)
            )
        if is_done:
            return
    raise source.changing_error()
