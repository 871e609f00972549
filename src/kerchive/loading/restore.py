"""`restore`."""

import contextlib
import logging
from collections.abc import Callable, Iterable, Mapping, MutableMapping
from typing import Any

from kerchive import frameworks
from kerchive.distributed import TIMEOUT_SECONDS, ClusterChoice, WorkerGroup, calls, worker_group
from kerchive.errors import UsageError
from kerchive.formats.base import ModelFile
from kerchive.legacy import importing
from kerchive.legacy.readers.file import KerasFile
from kerchive.loading import checks, sources
from kerchive.locations import PathOrFile, label, options_for_each
from kerchive.reports import RestoreReport
from kerchive.snapshot import Snapshot, paths, rank_view, settings
from kerchive.snapshot.codec import Decoder
from kerchive.snapshot.manifest import Manifest
from kerchive.state.restore import apply

_log = logging.getLogger(__name__)


def restore(
    obj: Any,
    source: PathOrFile,
    *,
    state: MutableMapping[str, Any] | None = None,
    only: str | Iterable[str] | None = None,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    cast: bool = False,
    generators: bool = False,
    base: "PathOrFile | None" = None,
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
        cast: Round stored floats to fit variables of a narrower type. An overflow is refused.
        generators: Also set the process's random generators that the file holds, so that training
            goes on bit for bit where it draws from them.
        base: The file that was `save`'s `base=`, if it is not in the same folder.
        storage_options: Options for the driver of a URL's store.
        cluster: As for `save`.
        timeout: Seconds to wait for another worker.

    Examples:
        >>> report = kerchive.save(model, "model.h5", state={"epoch": 3})
        >>> state = {"epoch": 0}
        >>> report = kerchive.restore(model, "model.h5", state=state)
        >>> state
        {'epoch': 3}
        >>> sorted(kerchive.restore(model, "model.h5", only="head").restored)
        ['head/bias', 'head/kernel']

    What is filled:
        - Variables, the constants of a functional graph, and your objects' attributes that are
          arrays or that their methods change. Functions under `jax.jit` or `tf.function` trace
          again if they might hold old values.
        - The model may be uncompiled, or frozen differently. The report then lists the unused
          optimizer state. Another class of optimizer is a mismatch. An optimizer that is not built
          takes its state when it first sees its variables.
        - A pattern in `only` is tried on the file's paths, and then on the model's.
        - In `state`, objects, containers, arrays, PyTorch tensors, dataclasses and namespaces are
          filled in place. An empty container or None takes whatever was saved. A tensor keeps the
          device and the sharding of the one that it replaces.
        - The class of an enum or a dataclass must already be defined, and its constructor is not
          run. For a named tuple, and in metadata, a missing class gets a stand-in.

    Which settings are compared:
        - The config of each layer and optimizer, with objects such as regularizers and schedules,
          and the class of each of Keras's layers. An optimizer's settings are listed with no
          warning.
        - Your objects' other plain attributes, class attributes and functions.
        - A lambda's source, and the numbers, arrays and functions that a lambda or a nested
          function takes from its globals, closure and defaults.
        - The floats in a functional graph, and the arrays in a library's object.
        - The classes of a network's layers, in order, as `@layers`. This is skipped with `only`,
          `rename` or `strict=False`, and between Keras 2 and 3.

        Not compared are names, seeds, initialisers, dtype policies, `trainable`, input shapes, the
        loss, a graph's operations and integers, and settings that only one side has. A file that
        release 0.1 wrote with `architecture=False` has no settings.

    Large files:
        A file of more than 48 MB is read twice: to verify it, and then to fill the model. In
        between, a remote file waits in `TMPDIR` if there is room. Your `set_state` methods run both
        before and after the variables are filled. If the file is overwritten in place or the disk
        fails during the second pass, the error says that the model is partly changed. On JAX,
        variables whose arrays were deleted are filled too.
    """
    workers = worker_group(cluster, timeout)
    with calls.on_all_workers(workers, f"restore from {label(source)}"):
        action = restorer(
            workers,
            obj,
            state=state,
            only=only,
            rename=rename,
            strict=strict,
            cast=cast,
            generators=generators,
        )
        for_source, for_base = options_for_each(storage_options, source, base or source)
        found = sources.find_to_read(workers, source, for_source, base, for_base)
        return sources.use(workers, found, action)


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
    cast: bool = False,
    generators: bool = False,
) -> Callable[[ModelFile], RestoreReport]:
    """Check the arguments of `restore`, and return what restores from a file and closes it."""
    frameworks.of(frameworks.unwrapped(obj))
    if state is not None and not isinstance(state, MutableMapping):
        raise UsageError('state= takes a dict with text keys, such as state={"rng": rng}.')
    check_rename(rename)
    selected = None if only is None else checks.names_in(only, "only")

    def action(file: ModelFile) -> RestoreReport:
        with checks.explaining_failures(file), contextlib.closing(file):
            if file.is_native:
                snapshot = rank_view.view(file.snapshot(), *workers.seat)
            else:
                snapshot = importing.snapshot_for(frameworks.unwrapped(obj), file, state, rename)
            left_to_rename = None if isinstance(file, KerasFile) else rename
            options = apply.RestoreOptions(
                selected, left_to_rename, strict, cast, generators, compares_settings=file.is_native
            )
            report = restore_snapshot(workers, snapshot, obj, state, options)
        if file.is_native:
            _warn_of_settings(report, snapshot.manifest)
        _log.info("Restored %d tensors from %s.", len(report.restored), report.source)
        return report

    return action


def _warn_of_settings(report: RestoreReport, manifest: Manifest) -> None:
    """Warn of the other settings that bear on predictions. An optimizer's are only reported."""
    unwarned = {paths.STATE, paths.OPTIMIZER, *manifest.state.optimizers}
    found = [path for path in report.other_settings if unwarned.isdisjoint(paths.lineage(path))]
    settings.warn_of_other_settings(report.source, found)


def restore_snapshot(
    workers: WorkerGroup,
    snapshot: Snapshot,
    obj: Any,
    state: MutableMapping[str, Any] | None,
    options: apply.RestoreOptions,
) -> RestoreReport:
    """Put a snapshot into live objects on all workers, and say what was done."""
    obj, manifest = frameworks.unwrapped(obj), snapshot.manifest
    metadata = Decoder(snapshot.tensor).decode(manifest.metadata)

    def agree(own: list[str]) -> list[str]:
        return list(workers.exchange(own, lambda sent: sorted(set().union(*sent))))

    # No worker changes anything until all have read and checked everything.
    outcome = apply.restore(frameworks.of(obj), snapshot, obj, state, options, agree=agree)
    notes = []
    if (saved_by := max(1, len(manifest.ranks))) != workers.size:
        notes.append(f"the number of workers was {saved_by}, and is now {workers.size}")
    elif outcome.is_resharded:
        notes.append("the variables are spread over the devices in another way")
    plan, spec = outcome.plan, frameworks.of(obj).variables.spec
    was_rounded = manifest.state.cast_from or (
        options.cast
        and any(
            "float" in (stored := manifest.tensors[node.stored or ""].dtype)
            and stored != spec(node.obj).dtype
            for node in plan.variables
        )
    )
    if was_rounded:
        notes.append("values have been cast to another float type")
    restored = [node.path for node in (*plan.variables, *plan.accessors)]
    filled = set(restored)
    return RestoreReport(
        source=snapshot.name,
        restored=tuple(path for path in restored if paths.is_counted(path)),
        missing=tuple(plan.missing),
        unused=tuple(plan.unused),
        mismatched=plan.mismatched,
        deferred=tuple(path for tensors in plan.deferred.values() for path in tensors),
        other_settings=tuple(dict.fromkeys((*outcome.other_settings, *snapshot.other_settings))),
        state={key: value for key, value in (state or {}).items() if paths.of_entry(key) in filled},
        metadata={} if metadata is None else metadata,
        step=manifest.mark.step if manifest.mark else None,
        notes=tuple(notes),
    )
