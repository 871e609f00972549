"""The state of a `fit`'s other callbacks, and matching it to the callbacks of the next `fit`."""

import os
import urllib.parse
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from msgspec.structs import replace

from kerchive.display import printable
from kerchive.frameworks import Framework
from kerchive.frameworks import callbacks as builtin
from kerchive.frameworks.kinds import StateAccessor
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import State
from kerchive.snapshot.values import Value
from kerchive.state.branches import Branch
from kerchive.state.tracking import restorer
from kerchive.state.tracking.changes import ObjectState
from kerchive.state.tracking.members import Boundary, Kind, RootKind
from kerchive.state.tracking.tracker import Tracker
from kerchive.training.loops.csv_log import CsvLog
from kerchive.training.progress import CALLBACK_KEY, CallbackRecord
from kerchive.training.renaming import Renaming

# What tells two callbacks of one class apart, apart from a name.
_FILES = ("filepath", "filename", "log_dir")


def _identity(callback: Any) -> list[str]:
    """A callback's class, name, monitor and file, by which a later `fit` knows it."""

    def text(name: str) -> str:
        value = getattr(callback, name, None)
        return os.fspath(value) if isinstance(value, str | os.PathLike) else ""

    file = os.path.basename("".join(map(text, _FILES)).rstrip("/"))
    hooks = [
        f"{name}={getattr(hook, '__name__', '')}"
        for name, hook in vars(callback).items()
        if name.startswith("on_") and callable(hook)
    ]
    return [type(callback).__name__, text("name"), text("monitor"), file or " ".join(hooks)]


def _values_name(identity: list[str]) -> str:
    """Where in its entry a callback has its values, so that `ls` finds the history."""
    return f"@{paths.escape(identity[0])}"


def _label(identity: list[str]) -> str:
    cls, name, monitor = identity[:3]
    return printable(f"{cls}({name or monitor})" if name or monitor else cls)


def _tree(leaves: Mapping[str, Any]) -> dict[str, Any]:
    """The children of a Branch that has each of `leaves` at its path."""
    top: dict[str, Any] = {}
    for path, leaf in leaves.items():
        *above, name = (paths.escape(urllib.parse.unquote(part)) for part in path.split("/"))
        children = top
        for part in above:
            children = children.setdefault(part, Branch({})).children
        children[name] = leaf
    return top


class CallbackState:
    """One of the running `fit`'s callbacks."""

    def __init__(self, fw: Framework, callback: Any, boundary: Boundary) -> None:
        self.callback = callback
        self.identity = _identity(callback)
        builtin.prepare(callback)
        self.tracker = Tracker(fw, callback, RootKind.CALLBACK, boundary)
        is_logger = isinstance(callback, fw.objects.keras.callbacks.CSVLogger)
        self.log = CsvLog(fw.objects.keras, callback) if is_logger else None

    def take(self, *, copied: bool) -> tuple[Branch, CallbackRecord]:
        """The callback's entry for `state=`, and its record."""
        state, walked = self.tracker.state(copied=copied), self.tracker.walked()
        values = StateAccessor(lambda: state.values, lambda _: None)
        entry = Branch({_values_name(self.identity): values, **_tree(walked)})
        has_state = bool(walked) or any(paths.SCRIPT not in path for path in state.values)
        log = self.log.state() if self.log else None
        rest, mode = replace(state, values={}), builtin.mode_of(self.callback)
        return entry, CallbackRecord(self.identity, has_state, log, rest, mode=mode)


class OtherCallbacks:
    """All the callbacks of a `fit` but the Checkpoint and the progress bar."""

    def __init__(self, fw: Framework, others: list[Any], boundary: Boundary) -> None:
        self._fw = fw
        bar = fw.objects.keras.callbacks.ProgbarLogger
        self.all = [CallbackState(fw, c, boundary) for c in others if not isinstance(c, bar)]

    def take(self, *, copied: bool) -> tuple[dict[str, Any], list[CallbackRecord]]:
        """Entries for `state=`, and a record of each. `copied`: later changes do not reach them."""
        taken = [other.take(copied=copied) for other in self.all]
        entries = {CALLBACK_KEY.format(number): entry for number, (entry, _) in enumerate(taken)}
        return entries, [record for _, record in taken]

    def match(
        self,
        records: list[CallbackRecord],
        stored: State,
        decode: Callable[[Value], Any],
        renaming: Renaming,
    ) -> "Matches":
        """Pair the callbacks with a checkpoint's."""
        pairs: dict[int, CallbackState] = {}
        free = list(self.all)
        # A folder's name may hold the time, so files count only where they tell twins apart.
        for detail in (4, 3):
            for number, record in enumerate(records):
                identity = [renaming.name(record.identity[0]), *record.identity[1:detail]]
                same = [c for c in free if c.identity[:detail] == identity]
                if same and number not in pairs:
                    pairs[number] = same[0]
                    free.remove(same[0])
        found = []
        for number, other in pairs.items():
            key, record = CALLBACK_KEY.format(number), records[number]
            where = paths.join(paths.of_entry(key), _values_name(record.identity))
            if where in stored.values:
                record.state.values = decode(stored.values[where])
            state = renaming.state(record.state, other.tracker.baseline.by_path)
            found.append(Pair(other, key, record, state))
        reasons = [
            f"the callback {_label(other.identity)} is new, and starts afresh"
            for other in free
            if self._fw.objects.is_keras(type(other.callback)) and hasattr(other.callback, "best")
        ]
        for number, record in enumerate(records):
            name = _label(record.identity)
            if number not in pairs and record.has_state:
                reasons.append(f"the callback {name} is gone")
        return Matches(found, reasons)

    def data_sources(self) -> list[Any]:
        """The objects that the callbacks refer to, among which may be the `fit`'s pipelines."""
        members = (member for c in self.all for member in c.tracker.members().values())
        return [member.value for member in members if member.kind is Kind.OBJECT]


class Pair(NamedTuple):
    """A live callback, and what a checkpoint has for it."""

    live: CallbackState
    # Its entry of `state=`.
    key: str
    record: CallbackRecord
    stored: ObjectState


class Matches(NamedTuple):
    """The callbacks that a checkpoint has too, and what the others mean for a resume."""

    pairs: list[Pair]
    reasons: list[str]

    def targets(self) -> dict[str, Any]:
        """The entries of `state=` that restore the callbacks' variables."""
        return {pair.key: Branch(_tree(pair.live.tracker.walked())) for pair in self.pairs}

    def put(self, left_out: Collection[str]) -> list[str]:
        """Restore their other state. `left_out` are the variables that a restore did not match.

        Returns why they are not what they were.
        """
        reasons: list[str] = []
        for pair in self.pairs:
            tracker, prefix = pair.live.tracker, f"{paths.of_entry(pair.key)}/"
            failed = restorer.put(tracker, pair.stored)
            failed += (p.removeprefix(prefix) for p in left_out if p.startswith(prefix))
            reasons += (_not_restored(tracker.label(path)) for path in failed[:1])
        return reasons


def _not_restored(name: str) -> str:
    return (
        f"{name} changes, and is not plain data of the callback's own; give the callback "
        "get_state and set_state"
    )
