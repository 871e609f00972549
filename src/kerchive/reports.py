"""What the public calls return."""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import TYPE_CHECKING, Any, Literal

from kerchive import display
from kerchive.display import printable, size, table
from kerchive.snapshot.manifest import StockSupport, TensorInfo

if TYPE_CHECKING:
    from kerchive.formats.statistics import TensorChange


@dataclass(frozen=True)
class SaveReport:
    """What a save wrote.

    Attributes:
        target: The file's path or URL.
        tensors: How many tensors it holds.
        nbytes: Its size.
        seconds: How long the save took.
        stock_view: What stock Keras can open: the whole "model", only its "weights", or nothing.
        notes: What the file or its stock view lacks, why the save is not exact, and what made it
            large.
        exact: Whether a copy takes the same next step, as far as is known. It is False for every
            format but kerchive's.
        writers: How many workers wrote a part of the file.
        largest_change: With `dtype=`, the most by which a number was rounded.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> report.exact, report.notes
        (True, ())
    """

    target: str
    tensors: int
    nbytes: int
    seconds: float
    stock_view: StockSupport
    notes: tuple[str, ...] = ()
    exact: bool = True
    writers: int = 1
    largest_change: float | None = None

    def __str__(self) -> str:
        saved = f"Saved {self.tensors} tensors ({size(self.nbytes)}) to {self.target}"
        return "\n".join([f"{saved} in {self.seconds:.2f} s.", *self.notes])

    def _repr_html_(self) -> str:
        facts = {"Tensors": self.tensors, "Size": size(self.nbytes)}
        facts |= {
            "Seconds": f"{self.seconds:.2f}",
            "Stock Keras opens": self.stock_view or "nothing",
        }
        rows = [*facts.items(), *(("Note", note) for note in self.notes)]
        return display.html_table(f"Saved to {self.target}", (), rows)


@dataclass(frozen=True)
class RestoreReport:
    """What a restore filled, and what it left out.

    Attributes:
        source: The file's path or URL.
        restored: Paths in the model that were filled.
        missing: Paths in the model that were left as they were.
        unused: Paths in the file that were not used.
        mismatched: Paths that both have, but which do not fit, with the reasons.
        deferred: Paths in the file that an optimizer will take when it first gets its variables.
        other_settings: Settings that differ from the stored ones, and were left as they are.
        state: The entries of `state=` that were asked for and are plain data.
        metadata: What was saved as `metadata=`.
        step: The step, if a run saved the file.
        notes: Why training will not go on bit for bit, such as another number of workers.

    Examples:
        >>> saved = kerchive.save(model, "head.h5", only="head")
        >>> "body/kernel" in kerchive.restore(model, "head.h5").missing
        True
    """

    source: str
    restored: tuple[str, ...]
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    mismatched: dict[str, str]
    deferred: tuple[str, ...]
    other_settings: tuple[str, ...]
    state: dict[str, Any] = field(repr=False)
    metadata: Any = field(repr=False)
    step: int | None = None
    notes: tuple[str, ...] = ()

    def _left_out(self) -> dict[str, str]:
        return {
            **dict.fromkeys(self.missing, "left as it was"),
            **dict.fromkeys(self.unused, "in the file, but not used"),
            **self.mismatched,
            **dict.fromkeys(self.other_settings, "differs from the stored setting, and was kept"),
        }

    def _repr_html_(self) -> str:
        rows = [*self._left_out().items(), *(("Not exact", note) for note in self.notes)]
        return display.html_table(str(self).partition("\n")[0], ("Left out", "Why"), rows)

    def __str__(self) -> str:
        left_out = self._left_out()
        lines = [f"Restored {len(self.restored)} tensors from {self.source}."]
        if self.deferred:
            lines.append(f"{len(self.deferred)} more follow when the optimizer is built.")
        if left_out:
            lines += ("Left out:", table(left_out))
        lines += (f"Not exact: {note}." for note in self.notes)
        return "\n".join(lines)


@dataclass(frozen=True)
class Saved:
    """One checkpoint of a run. `load`, `restore`, `open` and `verify` take it as their source.

    Attributes:
        step: Its step.
        epoch: Its epoch, if one was given.
        metrics: The metrics that were saved with it.
        time: When it was saved.
        nbytes: Its size, without its bases.
        name: Its file's name.
        url: Its path or URL.
        best_by: The metric by which its run kept the best, and the mode.
        bases: In an incremental run, the files in its folder that it needs.
        directions: Which way each metric is better, as far as the live metrics said.

    Examples:
        >>> run = kerchive.Run("run")
        >>> report = run.save(7, model, metrics={"loss": 0.5})
        >>> saved = run.latest()
        >>> saved.step, saved.metrics
        (7, {'loss': 0.5})
        >>> model = kerchive.load(saved)
    """

    step: int
    epoch: int | None
    metrics: dict[str, float]
    time: datetime
    nbytes: int
    name: str
    url: str = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(repr=False, compare=False)
    best_by: tuple[str, Literal["auto", "min", "max"]] | None = field(default=None, repr=False)
    bases: tuple[str, ...] = field(default=(), repr=False)
    directions: dict[str, Literal["min", "max"]] = field(default_factory=dict, repr=False)


def metric_names(checkpoints: Iterable[Saved]) -> list[str]:
    """The names of the metrics that any of the checkpoints has."""
    return list({name: None for saved in checkpoints for name in saved.metrics})


@dataclass(frozen=True)
class VerifyReport:
    """What `verify` read and found whole.

    Attributes:
        source: The path or URL of the file or the run.
        tensors: How many tensors were read.
        nbytes: How many bytes were read.
        files: How many files were read.
        unchecked: What the format has no checksums for.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> checked = kerchive.verify("model.h5")
        >>> checked.files, checked.unchecked
        (1, ())
    """

    source: str
    tensors: int
    nbytes: int
    files: int = 1
    unchecked: tuple[str, ...] = ()

    def __str__(self) -> str:
        checked = f"{self.tensors} tensors, {size(self.nbytes)}"
        if self.files != 1:
            checked = f"{self.files} files, {checked}"
        verdict = "can be read" if self.unchecked else "is whole"
        limits = "".join(f" Not checked: {what}." for what in self.unchecked)
        return f"{printable(self.source, 400)} {verdict}: {checked}.{limits}"

    def _repr_html_(self) -> str:
        rows = [("Files", self.files), ("Tensors", self.tensors), ("Size", size(self.nbytes))]
        unchecked = (("Not checked", what) for what in self.unchecked)
        verdict = "can be read" if self.unchecked else "is whole"
        return display.html_table(f"{self.source} {verdict}", (), [*rows, *unchecked])


def _described(info: TensorInfo) -> str:
    return f"{info.dtype} {info.shape}"


def _explained(change: "TensorChange") -> str:
    before, after = _described(change.before), _described(change.after)
    parts = []
    if before != after:
        parts.append(f"was {before}, is {after}")
    if change.elements is not None:
        parts.append(f"{change.elements:,} of {math.prod(change.after.shape):,} differ")
    if change.largest is not None:
        parts.append(
            "NaN among them" if math.isnan(change.largest) else f"by up to {change.largest:.3g}"
        )
    return ", ".join(parts)


@dataclass(frozen=True)
class DiffReport:
    """How two files differ. It is false if they hold the same.

    Attributes:
        architecture: The differences in layers and their settings.
        added: The tensors that only `b` has, by path.
        removed: The tensors that only `a` has.
        renamed: The tensors that have the same values under another path.
        changed: The tensors that differ, each with `elements`, `largest`, `distance` and `norm`.
        values: The paths of plain data that differs, such as "@metadata".
        unchanged: How many tensors are the same.
        training_state: Which of these paths are not weights, but an optimizer's slots, seeds or
            plain data.

    Examples:
        >>> report = kerchive.save(model, "model.h5")
        >>> _ = model.get_layer("head").bias.assign([3.0, 4.0])
        >>> report = kerchive.save(model, "edited.h5")
        >>> change = kerchive.diff("model.h5", "edited.h5").changed["head/bias"]
        >>> change.elements, change.largest, change.distance
        (2, 4.0, 5.0)
    """

    a: str
    b: str
    architecture: tuple[str, ...]
    added: dict[str, TensorInfo]
    removed: dict[str, TensorInfo]
    renamed: dict[str, str]
    changed: "dict[str, TensorChange]"
    values: tuple[str, ...]
    unchanged: int
    training_state: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.architecture or self.rows())

    def rows(self) -> list[tuple[str, str, str]]:
        """What happened, to which path, and the details. Weights come first."""
        state = set(self.training_state)
        rows = [
            *(("removed", path, _described(info)) for path, info in self.removed.items()),
            *(("added", path, _described(info)) for path, info in self.added.items()),
            *(("renamed", path, f"is now {other}") for path, other in self.renamed.items()),
            *(("changed", path, _explained(change)) for path, change in self.changed.items()),
            *(("changed", path, "plain data") for path in self.values),
        ]
        return sorted(rows, key=lambda row: row[1] in state)

    def summary(self, name_of: Callable[[str], str] = str) -> str:
        """The counts, and the largest change of a weight, which is called by `name_of`."""
        if not self:
            return f"No differences in {self.unchanged:,} tensors."
        kinds = "changed", "added", "removed", "renamed"
        counts = [f"{len(getattr(self, k)):,} {k}" for k in kinds if getattr(self, k)]
        state, largest = set(self.training_state), ""
        gaps = {p: c.largest for p, c in self.changed.items() if c.largest and p not in state}
        if gaps:
            path = max(gaps, key=lambda p: math.inf if math.isnan(gaps[p]) else gaps[p])
            name = printable(name_of(path))
            largest = f" The largest difference in a weight is {gaps[path]:.3g}, in {name}."
        elif state and all(path in state for _, path, _ in self.rows()):
            largest = " No weight differs."
        return f"Tensors: {', '.join([*counts, f'{self.unchanged:,} unchanged'])}.{largest}"

    def __str__(self) -> str:
        lines = [printable(change, 800) for change in self.architecture]
        rows = {f"{kind} {path}": details for kind, path, details in self.rows()}
        if rows:
            lines.append(table(rows))
        return "\n".join([*lines, self.summary()])

    def _repr_html_(self) -> str:
        rows = [*(("layers", *change.split(": ", 1)) for change in self.architecture), *self.rows()]
        return display.html_table(self.summary(), ("Change", "Path", "Details"), rows)
