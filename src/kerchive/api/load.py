"""`load` and `restore`."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from numpy.typing import NDArray

from kerchive import frameworks
from kerchive.capture.load import model as loader
from kerchive.capture.load.trust import Consent
from kerchive.capture.restore import apply
from kerchive.display import printable
from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice, WorkerGroup, gather, worker_group
from kerchive.errors import KerchiveError, RebuildError, UsageError
from kerchive.formats.keras import file as old_files
from kerchive.formats.native import ModelFile
from kerchive.interop import importing
from kerchive.locations import PathOrFile, label
from kerchive.reports import RestoreReport
from kerchive.runs import sources
from kerchive.saving import collector
from kerchive.snapshot import Snapshot, paths, rank_view
from kerchive.snapshot.codec import Decoder


class _ReadAhead:
    """Reads a model's variables on other threads while its layers are being built."""

    def __init__(self, file: ModelFile, pool: ThreadPoolExecutor, *, compile: bool) -> None:
        self._file = file
        self._pool = pool
        state = file.manifest.state
        unwanted = {paths.STATE, paths.METADATA, paths.RANKS}
        unwanted.update(() if compile else state.optimizers)
        wanted = [p for p in file.manifest.tensors if unwanted.isdisjoint(paths.lineage(p))]
        # Constants go first, as the layers are built from them.
        self._batches = [
            [path for path in wanted if (path in state.variables) is are_variables]
            for are_variables in (False, True)
        ]
        self._coming: dict[str, tuple[Future[list[NDArray[Any]]], int]] = {}

    def start(self) -> None:
        for batch in self._batches:
            future = self._pool.submit(self._file.read, batch)
            self._coming |= {path: (future, index) for index, path in enumerate(batch)}

    def read(self, paths: Sequence[str]) -> list[NDArray[Any]]:
        rest = [path for path in paths if path not in self._coming]
        ready = dict(zip(rest, self._file.read(rest), strict=True))
        for path in self._coming.keys() & paths:
            # Handed out once, since whoever takes an array may change it.
            future, index = self._coming.pop(path)
            ready[path] = future.result()[index]
        return [ready[path] for path in paths]


@contextlib.contextmanager
def _explained(file: ModelFile) -> Iterator[None]:
    """Not a FormatError, for which a run would go back to an earlier checkpoint."""
    try:
        yield
    except KerchiveError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError, AssertionError) as error:
        raise RebuildError(
            f"An unforeseen {type(error).__name__} came up with {file.name}: "
            f"{printable(error, 600)}. If the file was edited, use the original."
        ) from error


def _names(given: str | Iterable[Any], argument: str) -> tuple[str, ...]:
    items = [given] if isinstance(given, str) else given
    if isinstance(items, Iterable):
        names = tuple(getattr(item, "__name__", item) for item in items)
        if all(isinstance(name, str) for name in names):
            return names
    raise UsageError(f"{argument}= takes a list of names, but got {given!r}.")


def _by_name(custom_objects: Mapping[str, Any] | Iterable[Any] | None) -> dict[str, Any]:
    if custom_objects is None or isinstance(custom_objects, Mapping):
        return dict(custom_objects or {})
    if isinstance(custom_objects, Iterable):
        items: list[Any] = list(custom_objects)
        if all(hasattr(item, "__name__") for item in items):
            return {item.__name__: item for item in items}
    raise UsageError("custom_objects= takes a dict of classes and functions by name, or a list.")


def load(
    source: PathOrFile,
    *,
    custom_objects: Mapping[str, Any] | Iterable[Any] | None = None,
    trusted: str | Iterable[str] = (),
    run_code: bool = False,
    compile: bool = True,
    into: str | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cluster: ClusterChoice = None,
    timeout: float = TIMEOUT_SECONDS,
) -> Any:
    """Build the model in a file, ready to predict and to go on training.

    Nothing is built until the whole file has passed the trust check.

    Args:
        source: A path, a URL, an open binary file, or an open h5py file or group. A run's
            folder stands for its latest checkpoint.
        custom_objects: Classes and functions that the model uses, by name.
        trusted: Modules and packages from which the file may import classes and functions.
        run_code: Let the file run code that it stores: lambdas, and what `code=True` stored.
        compile: False leaves out the optimizer, the loss and the metrics.
        into: "keras3" or "tf_keras". By default, a kerchive file loads into the Keras that wrote
            it, and a file of Keras's own into Keras 3.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`.
        timeout: Seconds to wait for another worker.
    """
    if not isinstance(run_code, bool):
        raise UsageError(f"run_code= takes True or False, but got {run_code!r}.")
    consent = Consent(_by_name(custom_objects), _names(trusted, "trusted"), run_code)
    workers = worker_group(cluster, timeout)

    generation = importing.generation(into)

    def build(file: ModelFile) -> Any:
        with _explained(file):
            return build_from(file)

    def build_from(file: ModelFile) -> Any:
        if isinstance(file, old_files.KerasFile):
            with collector.paused(), contextlib.closing(file):
                return importing.load_old(file.stored, generation, consent, compile=compile)
        with (
            collector.paused(),
            ThreadPoolExecutor(1, "kerchive-read-ahead") as pool,
            # Closed first, so that a failed load does not wait for the rest of a download.
            contextlib.closing(file),
        ):
            tensors = _ReadAhead(file, pool, compile=compile)
            snapshot = dataclasses.replace(file.snapshot(), tensors=tensors)
            snapshot = rank_view.view(snapshot, workers.rank, workers.size)
            loader.architecture_of(snapshot)
            written_by = file.manifest.writer.framework
            if (written_by, generation) == ("keras2", "keras3"):
                return importing.load_from_tf_keras(snapshot, consent, compile=compile)
            if generation not in (None, written_by):
                raise UsageError(f"Keras 3 wrote {file.name}, so it does not load into tf_keras.")
            fw = frameworks.named(written_by)
            return loader.load(
                fw,
                snapshot,
                consent,
                compile=compile,
                stored_bytes=file.manifest.tensor_bytes(),
                on_cleared=tensors.start,
            )

    with gather.task(workers, f"load {label(source)}"):
        try:
            return sources.use(workers, source, storage_options, build)
        except old_files.SavedModelFound as found:
            if workers.size > 1 or generation == "keras3":
                raise
            return importing.load_saved_model(found, consent, compile=compile)


def restore(
    obj: Any,
    source: PathOrFile,
    *,
    state: MutableMapping[str, Any] | None = None,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    cluster: ClusterChoice = None,
    timeout: float = TIMEOUT_SECONDS,
) -> RestoreReport:
    """Fill an existing model or optimizer. If that fails, nothing has been changed.

    It builds nothing that the file names, and so needs no trust.

    Args:
        obj: A Keras model or optimizer.
        source: A path, a URL, an open binary file, or an open h5py file or group. A run's
            folder stands for its latest checkpoint.
        state: The objects to fill, under the names that `save` was given. Entries that are plain
            data are replaced in this dict.
        only: Paths or glob patterns; all else is left as it is.
        rename: Maps a path in the file to the path in the model that it should fill, or the old
            name of a class or an attribute to its new one.
        strict: False restores what fits, and lists the rest in the report.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`.
        timeout: Seconds to wait for another worker.
    """
    workers = worker_group(cluster, timeout)
    with gather.task(workers, f"restore from {label(source)}"):
        action = restorer(workers, obj, state=state, only=only, rename=rename, strict=strict)
        return sources.use(workers, source, storage_options, action)


def check_rename(rename: Any) -> None:
    if rename is not None and not (
        isinstance(rename, Mapping) and all(isinstance(n, str) for n in (*rename, *rename.values()))
    ):
        raise UsageError('rename= takes a dict of paths, such as rename={"old_head": "head"}.')


def restorer(
    workers: WorkerGroup,
    obj: Any,
    *,
    state: MutableMapping[str, Any] | None,
    only: str | Iterable[str] | None,
    rename: Mapping[str, str] | None,
    strict: bool,
) -> Callable[[ModelFile], RestoreReport]:
    """Check the arguments of `restore`, and return what restores from a file and closes it."""
    frameworks.of(frameworks.unwrapped(obj))
    if state is not None and not isinstance(state, MutableMapping):
        raise UsageError('state= takes a dict with text keys, such as state={"rng": rng}.')
    check_rename(rename)
    terms = apply.RestoreOptions(None if only is None else _names(only, "only"), rename, strict)

    def action(file: ModelFile) -> RestoreReport:
        with _explained(file), contextlib.closing(file):
            if isinstance(file, old_files.KerasFile):
                bound = importing.for_restoring(
                    file.stored, frameworks.unwrapped(obj), state, terms
                )
                return restore_snapshot(workers, bound[0], obj, state, bound[1])
            snapshot = rank_view.view(file.snapshot(), workers.rank, workers.size)
            return restore_snapshot(workers, snapshot, obj, state, terms)

    return action


def restore_snapshot(
    workers: WorkerGroup,
    snapshot: Snapshot,
    obj: Any,
    state: MutableMapping[str, Any] | None,
    terms: apply.RestoreOptions,
) -> RestoreReport:
    obj, manifest = frameworks.unwrapped(obj), snapshot.manifest
    metadata = Decoder(snapshot.tensor).decode(manifest.metadata)
    # No worker changes anything until all have read and checked everything.
    outcome = apply.restore(frameworks.of(obj), snapshot, obj, state, terms, agree=workers.exchange)
    notes = []
    if (saved_by := max(1, len(manifest.ranks))) != workers.size:
        notes.append(f"the number of workers was {saved_by}, and is now {workers.size}")
    elif outcome.sharding != manifest.sharding:
        notes.append("the variables are spread over the devices in another way")
    plan = outcome.plan
    restored = [place.path for place in (*plan.variables, *plan.accessors)]
    filled = set(restored)
    return RestoreReport(
        source=snapshot.name,
        restored=tuple(path for path in restored if not path.endswith(paths.ATTRIBUTES)),
        missing=tuple(plan.missing),
        unused=tuple(plan.unused),
        mismatched=plan.mismatched,
        deferred=tuple(path for tensors in plan.deferred.values() for path in tensors),
        other_settings=tuple(outcome.other_settings),
        state={key: value for key, value in (state or {}).items() if paths.of_entry(key) in filled},
        metadata={} if metadata is None else metadata,
        step=manifest.mark.step if manifest.mark else None,
        notes=tuple(notes),
    )
