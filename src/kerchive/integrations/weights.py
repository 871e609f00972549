"""`load_weights` with Keras's meaning: all of it or nothing, and no more than Keras would set."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from kerchive import frameworks
from kerchive.display import table
from kerchive.distributed import WorkerGroup
from kerchive.errors import FormatWarning, MismatchError
from kerchive.formats.base import ModelFile
from kerchive.frameworks.kinds import Role
from kerchive.integrations import local_copies
from kerchive.integrations.rollback import all_or_nothing
from kerchive.legacy import importing
from kerchive.loading.restore import restore_snapshot
from kerchive.snapshot import paths, rank_view
from kerchive.state.locate import Locator
from kerchive.state.restore.apply import RestoreOptions
from kerchive.state.walk import Walk, synchronising

# Keras's own function, with the caller's arguments, on a local path.
StockLoad = Callable[[str], Any]


class WeightsMismatchError(MismatchError, ValueError):
    """Also what Keras raises for weights that do not fit."""


def _walk(model: Any, locator: Locator | None = None) -> Walk:
    fw = frameworks.of(model)
    return Walk(fw, locate=locator, enter=synchronising(fw)).visit({"": model})


def load_from(
    workers: WorkerGroup,
    model: Any,
    file: ModelFile,
    stock: StockLoad,
    *,
    by_name: bool,
    skip_mismatch: bool,
) -> None:
    """Fill a model's layers from a file that Keras did not write.

    Where the model is not the stored one, Keras's own rules match the layers if they can.
    """
    has_view = file.is_native and file.stock_view() is not None
    with contextlib.closing(file):
        is_reordered = not by_name and file.is_native and _is_reordered(model, file)
        if not (has_view and (by_name or is_reordered)):
            try:
                skip = skip_mismatch and not has_view
                _restore(workers, model, file, by_name=by_name, skip_mismatch=skip)
            except MismatchError as error:
                if not has_view:
                    raise WeightsMismatchError(str(error), error.problems) from None
            else:
                if is_reordered:
                    _warn(f"{file.name} has its layers in another order. They went by name.")
                return
        with local_copies.of_archive(file) as path, all_or_nothing(model):
            stock(path)


def _warn(message: str) -> None:
    warnings.warn(message, FormatWarning, stacklevel=1)


def _is_reordered(model: Any, file: ModelFile) -> bool:
    """Whether matching by order, as Keras does, would pair other weights than names do."""
    live = dict.fromkeys(node.path for node in _walk(model) if node.role is Role.VARIABLE)
    state = file.manifest.state
    stored = [p for p in state.variables if state.optimizers.keys().isdisjoint(paths.lineage(p))]
    common = live.keys() & stored
    return [path for path in live if path in common] != [path for path in stored if path in common]


def _restore(
    workers: WorkerGroup, model: Any, file: ModelFile, *, by_name: bool, skip_mismatch: bool
) -> None:
    """Restore all but the optimizers, the metrics and the seed generators."""
    if file.is_native:
        snapshot = rank_view.view(file.snapshot(), *workers.seat)
    else:
        snapshot = importing.snapshot_for(model, file, None, None)
    state = snapshot.manifest.state
    of_training = {paths.RANDOM, paths.GRADIENTS, *state.optimizers, *state.metrics}
    walk = _walk(model, Locator(state))
    for node in walk:
        if node.role in (Role.OPTIMIZER, Role.METRIC):
            of_training.add(node.path)
        elif walk.fw.seeds.is_generator(node.obj):
            of_training.update(filter(None, (node.path, node.stored)))

    def is_left_out(path: str) -> bool:
        return not of_training.isdisjoint(paths.lineage(path))

    def kept(by_path: dict[str, Any]) -> dict[str, Any]:
        return {path: item for path, item in by_path.items() if not is_left_out(path)}

    state = replace(
        state, variables=kept(state.variables), values=kept(state.values), optimizers={}, metrics=[]
    )
    snapshot = dataclasses.replace(snapshot, manifest=replace(snapshot.manifest, state=state))
    options = RestoreOptions(strict=not (by_name or skip_mismatch), may_differ=is_left_out)
    with contextlib.nullcontext() if options.strict else all_or_nothing(model):
        report = restore_snapshot(workers, snapshot, model, None, options)
        unfit = kept(report.mismatched)
        absent = kept(dict.fromkeys(report.missing, "is not in the file under this name"))
        if refused := ({} if skip_mismatch else unfit) | ({} if by_name else absent):
            raise MismatchError(
                f"{file.name} does not fit the model. Nothing was changed.\n{table(refused)}\n"
                "To leave these as they are, pass by_name=True and skip_mismatch=True. For layers "
                "that have other names now, use kerchive.restore with rename=.",
                refused,
            )
    if left := unfit | absent:
        _warn(f"These were not loaded from {file.name}:\n{table(left)}")
