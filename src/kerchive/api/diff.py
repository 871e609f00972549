"""`diff`, which needs no ML framework and runs nothing from the files."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

from kerchive.distributed import ALONE
from kerchive.formats import statistics
from kerchive.formats.native import ModelFile
from kerchive.locations import PathOrFile
from kerchive.reports import DiffReport
from kerchive.runs import sources
from kerchive.snapshot import paths, summary


def diff(
    a: PathOrFile, b: PathOrFile, *, storage_options: Mapping[str, Any] | None = None
) -> DiffReport:
    """What changed from `a` to `b`. The report is false if nothing did."""
    with contextlib.ExitStack() as files:

        def hold(file: ModelFile) -> ModelFile:
            return files.enter_context(contextlib.closing(file))

        first, second = (
            sources.use(ALONE, source, storage_options if is_for else None, hold)
            for source, is_for in zip((a, b), sources.taking_options(a, b), strict=True)
        )
        return _compare(first, second)


def _compare(a: ModelFile, b: ModelFile) -> DiffReport:
    old, new = a.manifest.tensors, b.manifest.tensors
    shared = {path: statistics.change(a, b, path) for path in old if path in new}
    removed, added = [p for p in old if p not in new], [p for p in new if p not in old]
    renamed = _renamed(a, removed, b, added) if removed and added else {}
    targets = set(renamed.values())
    layers = a.outline(), b.outline()
    architecture = summary.changes(*layers) if all(layers) else []
    if any(layers) and not all(layers):
        architecture.append(f"only {a.name if layers[0] else b.name} describes layers")
    if a.is_ours != b.is_ours:
        # The formats spell the same settings in other words.
        bare = (
            [summary.LayerSummary(x.path, x.name, x.cls, x.trainable) for x in side]
            for side in layers
        )
        architecture = summary.changes(*bare) if all(layers) else architecture
    return DiffReport(
        a=a.name,
        b=b.name,
        architecture=tuple(architecture),
        added={path: new[path] for path in added if path not in targets},
        removed={path: old[path] for path in removed if path not in renamed},
        renamed=renamed,
        changed={path: change for path, change in shared.items() if change},
        values=tuple(_other_values(a, b)) if a.is_ours and b.is_ours else (),
        unchanged=sum(change is None for change in shared.values()),
    )


def _renamed(a: ModelFile, removed: list[str], b: ModelFile, added: list[str]) -> dict[str, str]:
    waiting: dict[Any, collections.deque[str]] = collections.defaultdict(collections.deque)
    for path in added:
        waiting[statistics.fingerprint(b, path)].append(path)
    found = ((path, waiting[statistics.fingerprint(a, path)]) for path in removed)
    return {path: equals.popleft() for path, equals in found if equals}


def _other_values(a: ModelFile, b: ModelFile) -> list[str]:
    old, new = (
        {**file.manifest.state.values, paths.METADATA: file.manifest.metadata} for file in (a, b)
    )
    return [path for path in old | new if repr(old.get(path)) != repr(new.get(path))]
