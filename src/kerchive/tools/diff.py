"""`diff`, which needs no ML framework and runs nothing from the files."""

import collections
import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from kerchive.distributed import ALONE
from kerchive.formats import statistics
from kerchive.formats.base import ModelFile
from kerchive.loading import sources
from kerchive.locations import PathOrFile, options_for_each
from kerchive.reports import DiffReport
from kerchive.snapshot import paths, settings, stored_settings, summary
from kerchive.tools import pairing
from kerchive.tools.outline import Outline, require_matches


class Comparison(NamedTuple):
    """How two files differ, and what each calls its layers and tensors."""

    report: DiffReport
    a: Outline
    b: Outline


def diff(
    a: PathOrFile,
    b: PathOrFile,
    *,
    base: "PathOrFile | None" = None,
    storage_options: Mapping[str, Any] | None = None,
) -> DiffReport:
    """What changed from `a` to `b`. The report is false if nothing did.

    Layers with generated names, such as `dense_7`, are paired by class and position, and are
    reported under their names in `b`. `base` is as for `load`.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> _ = model.get_layer("head").bias.assign([3.0, 4.0])
        >>> report = kerchive.save(model, "edited.h5")
        >>> list(kerchive.diff("model.h5", "edited.h5").changed)
        ['head/bias']
    """
    return compare(a, b, (), storage_options, base).report


def compare(
    a: PathOrFile,
    b: PathOrFile,
    only: Sequence[str],
    storage_options: Mapping[str, Any] | None,
    base: "PathOrFile | None" = None,
) -> Comparison:
    """Compare two files, or `only` what some globs match in them."""
    with contextlib.ExitStack() as files:

        def hold(file: ModelFile) -> ModelFile:
            return files.enter_context(contextlib.closing(file))

        first, second = (
            sources.use(ALONE, sources.find_with_base(source, base, options), hold)
            for source, options in zip((a, b), options_for_each(storage_options, a, b), strict=True)
        )
        return _compare(pairing.named_like(first, second), second, only)


def _compare(a: ModelFile, b: ModelFile, only: Sequence[str]) -> Comparison:
    outlines = Outline(a), Outline(b)
    values = [paths.METADATA, *a.manifest.state.values, *b.manifest.state.values]
    require_matches(only, *outlines, values=values)
    chosen = {p for o in outlines for p in o.matching(only, [*o.layers, *o.tensors, *values])}
    old, new = ({p: x for p, x in o.tensors.items() if p in chosen} for o in outlines)
    shared = {path: statistics.change(a, b, path) for path in old if path in new}
    removed, added = [p for p in old if p not in new], [p for p in new if p not in old]
    renamed = _renamed(a, removed, b, added, outlines) if removed and added else {}
    targets = set(renamed.values())
    report = DiffReport(
        a=a.name,
        b=b.name,
        architecture=tuple(_architecture_changes(a, b, outlines, chosen)),
        added={path: new[path] for path in added if path not in targets},
        removed={path: old[path] for path in removed if path not in renamed},
        renamed=renamed,
        changed={path: change for path, change in shared.items() if change},
        values=tuple(filter(chosen.__contains__, _other_values(a, b))),
        unchanged=sum(change is None for change in shared.values()),
    )
    weights = outlines[0].weights | outlines[1].weights
    state = tuple(path for _, path, _ in report.rows() if path not in weights)
    return Comparison(dataclasses.replace(report, training_state=state), *outlines)


def _architecture_changes(
    a: ModelFile, b: ModelFile, outlines: Sequence[Outline], chosen: set[str]
) -> list[str]:
    old, new = (list(outline.layers.values()) for outline in outlines)
    if not old and not new:
        return []
    if not old or not new:
        return [f"only {a.name if old else b.name} describes layers"] if "" in chosen else []
    old, new = ([layer for layer in side if layer.path in chosen] for side in (old, new))
    if a.is_native != b.is_native:
        # The formats spell the same settings in other words, and some list no input layer.
        old, new = (
            [dataclasses.replace(x, settings={}) for x in side if x.cls != "InputLayer"]
            for side in (old, new)
        )
    elif a.has_architecture != b.has_architecture:
        # One has only its table of settings.
        old, new = ([dataclasses.replace(x, settings={}) for x in side] for side in (old, new))
    return [
        *summary.changes(old, new),
        *_unrecorded_changes(a, b, outlines[1], chosen),
        *_policy_changes(a, b, chosen),
        *_flag_changes(a, b, outlines, chosen),
    ]


def _unrecorded_changes(
    a: ModelFile, b: ModelFile, outline: Outline, chosen: set[str]
) -> Iterator[str]:
    """The changes of the settings that one of the files has in its table, and not in a record."""
    # The layers that were added, removed or replaced are reported one by one.
    listed = {p for f in (a, b) for p in f.manifest.settings if not p.endswith(settings.LAYERS)}
    tables = (stored_settings.of(file.manifest) if listed else {} for file in (a, b))
    for path, (was, now) in settings.differences(*tables).items():
        layer = outline.parent(path)
        if path in listed and layer in chosen:
            yield f"{layer or 'the model'}: {path[len(layer) :].lstrip('/')} was {was}, is {now}"


def _flag_changes(
    a: ModelFile, b: ModelFile, outlines: Sequence[Outline], chosen: set[str]
) -> Iterator[str]:
    """The weights that were frozen or thawed by themselves, and not with their layer."""
    for path, was in a.manifest.state.variables.items():
        now = b.manifest.state.variables.get(path, was)
        if path in chosen and was != now:
            first, second = (getattr(o.owners.get(path), "trainable", None) for o in outlines)
            if first == second:
                yield f"{path}: trainable was {was}, is {now}"


def _policy_changes(a: ModelFile, b: ModelFile, chosen: set[str]) -> Iterator[str]:
    """The changes of dtype policy, which our files keep apart from a layer's settings."""
    for path, was in a.manifest.state.layers.items():
        now = b.manifest.state.layers.get(path)
        if path in chosen and now and was.policy and now.policy and was.policy != now.policy:
            yield f"{path or 'the model'}: dtype policy was {was.policy}, is {now.policy}"


def _renamed(
    a: ModelFile, removed: list[str], b: ModelFile, added: list[str], outlines: Sequence[Outline]
) -> dict[str, str]:
    """The added path for each removed one whose tensor has the same values."""
    old, new = (
        {path: statistics.fingerprint(file, path) for path in listed}
        for file, listed in ((a, removed), (b, added))
    )
    layers = outlines[0].layers.keys() & outlines[1].layers.keys()
    counts = collections.Counter([*old.values(), *new.values()])

    def key(outline: Outline, path: str, fingerprint: Any) -> Any:
        # Of several equal tensors, such as biases of zeros, each stays in its layer.
        owner = getattr(outline.owners.get(path), "path", None)
        return fingerprint, owner if counts[fingerprint] > 2 and owner in layers else None

    waiting: dict[Any, collections.deque[str]] = collections.defaultdict(collections.deque)
    for path, fingerprint in new.items():
        waiting[key(outlines[1], path, fingerprint)].append(path)
    found = ((path, waiting[key(outlines[0], path, each)]) for path, each in old.items())
    return {path: equals.popleft() for path, equals in found if equals}


def _other_values(a: ModelFile, b: ModelFile) -> list[str]:
    """The paths of the plain data that differs."""
    if not (a.is_native and b.is_native):
        return []
    old, new = (
        {**file.manifest.state.values, paths.METADATA: file.manifest.metadata} for file in (a, b)
    )
    return [path for path in old | new if repr(old.get(path)) != repr(new.get(path))]
