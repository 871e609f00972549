"""What `save`, `restore` and `verify` return."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal

from kerchive.errors import printable, table

StockSupport = Literal["model", "weights"] | None


def _size(nbytes: int) -> str:
    size = float(nbytes)
    for unit in ("bytes", "kB", "MB", "GB"):
        if size < 1000 or unit == "GB":
            break
        size /= 1000
    return f"{size:.{0 if unit == 'bytes' else 1}f} {unit}"


@dataclass(frozen=True)
class SaveReport:
    target: str
    tensors: int
    nbytes: int
    seconds: float
    # What stock Keras can open: the whole "model", only its "weights", or nothing.
    stock_view: StockSupport
    # What was left out of the stock view, and random state that cannot be saved.
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        saved = f"Saved {self.tensors} tensors ({_size(self.nbytes)}) to {self.target}"
        return "\n".join([f"{saved} in {self.seconds:.2f} s.", *self.notes])


@dataclass(frozen=True)
class RestoreReport:
    source: str
    # Paths in the model that were filled.
    restored: tuple[str, ...]
    # Paths in the model that were left as they were, and paths in the file that were not used.
    missing: tuple[str, ...]
    unused: tuple[str, ...]
    # Paths that both have, but which do not fit, with the reasons.
    mismatched: dict[str, str]
    # Paths in the file that an optimizer will take when it is first given its variables.
    deferred: tuple[str, ...]
    # Plain attributes that differ from the stored ones, and were left as they are.
    other_settings: tuple[str, ...]
    # The entries of `state=` that were asked for and are plain data.
    state: dict[str, Any] = field(repr=False)
    metadata: Any = field(repr=False)
    # The step, if a run saved the file.
    step: int | None = None
    # Why training will not go on bit for bit, such as another number of workers.
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        left_out = {
            **dict.fromkeys(self.missing, "left as it was"),
            **dict.fromkeys(self.unused, "in the file, but not used"),
            **self.mismatched,
            **dict.fromkeys(self.other_settings, "differs from the stored setting, and was kept"),
        }
        lines = [f"Restored {len(self.restored)} tensors from {self.source}."]
        if self.deferred:
            lines.append(f"{len(self.deferred)} more follow when the optimizer is built.")
        if left_out:
            lines += ("Left out:", table(left_out))
        lines += (f"Not exact: {note}." for note in self.notes)
        return "\n".join(lines)


@dataclass(frozen=True)
class Saved:
    """One checkpoint of a run. `load`, `restore`, `open` and `verify` take it as their source."""

    step: int
    epoch: int | None
    metrics: dict[str, float]
    time: datetime
    nbytes: int
    name: str
    url: str = field(repr=False)
    storage_options: Mapping[str, Any] | None = field(repr=False, compare=False)


@dataclass(frozen=True)
class VerifyReport:
    source: str
    tensors: int
    nbytes: int

    def __str__(self) -> str:
        checked = f"{self.tensors} tensors, {_size(self.nbytes)}"
        return f"{printable(self.source, 400)} is whole: {checked}."
