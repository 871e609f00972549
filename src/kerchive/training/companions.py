"""The other callbacks of a `fit`: their state, and who is who in the next one."""

import io
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import xxhash

from kerchive.capture import callbacks, cells, codec
from kerchive.capture.branches import Branch
from kerchive.errors import printable
from kerchive.frameworks import Framework
from kerchive.frameworks.kinds import Cell, Role
from kerchive.frameworks.training.callbacks import CsvLog

_KEY = "kerchive.callback.{}"
# What tells two callbacks of one class apart, apart from a name.
_FILES = ("filepath", "filename", "log_dir")


def _identity(callback: Any) -> list[str]:
    def text(name: str) -> str:
        value = getattr(callback, name, None)
        return os.fspath(value) if isinstance(value, str | os.PathLike) else ""

    file = os.path.basename("".join(map(text, _FILES)).rstrip("/"))
    return [type(callback).__name__, text("name"), text("monitor"), file]


def _label(identity: list[str]) -> str:
    detail = identity[1] or identity[2]
    return printable(f"{identity[0]}({detail})" if detail else identity[0])


class _Changes:
    """What is as it was when training began will be so again, and need not be saved."""

    def __init__(self, fw: Framework) -> None:
        self._fw = fw
        self._at_first: dict[str, Any] = {}
        self.is_starting = True
        self.changed: set[str] = set()
        # Attributes that changed, and are not plain data.
        self.lost: set[str] = set()

    def __call__(self, path: str, value: Any) -> bool:
        is_data = codec.is_data(self._fw, value)
        if is_data and path in self.changed:
            return True
        # Other objects go by identity; holding them keeps their ids from being used again.
        held = [] if is_data else [leaf for leaf, _ in codec.leaves(self._fw, value)]
        mark = xxhash.xxh3_64_intdigest(b"".join(self._spelled(value))), held
        if self.is_starting:
            self._at_first[path] = mark
        if path in self._at_first and self._at_first[path][0] == mark[0]:
            return False
        if is_data:
            self.changed.add(path)
        elif not (callable(value) or isinstance(value, io.IOBase)):
            self.lost.add(path)
        return True

    def _spelled(self, value: Any) -> Iterator[bytes]:
        role = self._fw.objects.role(value)
        if role is Role.TENSOR:
            value, role = (self._fw.variables.from_tensor(value) or [np.empty(0)])[0], Role.ARRAY
        if role is Role.ARRAY and value.dtype != object:
            flat = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
            yield xxhash.xxh3_64_digest(flat.data) + repr(value.shape).encode()
        elif role in (Role.ARRAY, Role.CONTAINER):
            parts = value.items() if isinstance(value, dict) else getattr(value, "flat", value)
            yield b"["
            for part in parts:
                yield from self._spelled(part)
            yield b"]"
        else:
            yield (repr(value) if role is Role.ATOM else str(id(value))).encode(errors="replace")
            yield b","


class _Companion:
    def __init__(self, fw: Framework, callback: Any) -> None:
        self._fw = fw
        self.callback = callback
        self.identity = _identity(callback)
        self.changes = _Changes(fw)
        is_logger = isinstance(callback, fw.objects.keras.callbacks.CSVLogger)
        self.log = CsvLog(fw.objects.keras, callback) if is_logger else None
        self.branch()
        self.changes.is_starting = False

    def branch(self) -> Branch:
        if own := cells.protocol(self.callback):
            return Branch(own)
        return callbacks.branch(self._fw, self.callback, "", self.changes)


def _frozen(fw: Framework, part: Any) -> Any:
    if isinstance(part, Branch):
        return Branch({name: _frozen(fw, child) for name, child in part.children.items()})
    if isinstance(part, Cell):
        content = codec.detached(fw, part.get())
        return Cell(lambda: content, part.set)
    return part


class Companions:
    def __init__(self, fw: Framework, others: list[Any]) -> None:
        self._fw = fw
        bar = fw.objects.keras.callbacks.ProgbarLogger
        self._all = [_Companion(fw, other) for other in others if not isinstance(other, bar)]
        self._matched: dict[int, _Companion] = {}

    @property
    def logs(self) -> list[CsvLog]:
        return [companion.log for companion in self._all if companion.log is not None]

    def take(self, *, frozen: bool) -> tuple[dict[str, Any], list[dict[str, Any]]]:
        """Entries for `state=`, and a record of each. `frozen`: later changes do not reach them."""
        entries, records = {}, []
        for number, companion in enumerate(self._all):
            branch = companion.branch()
            entries[_KEY.format(number)] = _frozen(self._fw, branch) if frozen else branch
            first, *rest = branch.children.items()
            records.append(
                {
                    "identity": companion.identity,
                    "has state": bool(rest or first[0] == "@get_state" or first[1].get()),
                    "changed": sorted(companion.changes.changed),
                    "lost": sorted(companion.changes.lost),
                    "log": companion.log and companion.log.state(),
                }
            )
        return entries, records

    def match(self, records: list[dict[str, Any]]) -> list[str]:
        """Pair callbacks with stored ones. Returns why the run will not be the same."""
        self._matched, free = {}, list(self._all)
        # A folder's name may hold the time, so files count only where they tell twins apart.
        for detail in (4, 3):
            for number, record in enumerate(records):
                same = [c for c in free if c.identity[:detail] == record["identity"][:detail]]
                if same and number not in self._matched:
                    self._matched[number] = same[0]
                    free.remove(same[0])
        reasons = [
            f"the callback {_label(companion.identity)} is new, and starts afresh"
            for companion in free
            if self._fw.objects.is_keras(type(companion.callback))
            and hasattr(companion.callback, "best")
        ]
        for number, record in enumerate(records):
            name = _label(record["identity"])
            if number not in self._matched:
                reasons += [f"the callback {name} is gone"] * record["has state"]
            elif record["lost"]:
                reasons.append(
                    f"{name}.{printable(record['lost'][0])} changes, and is not plain data; give "
                    "the callback get_state and set_state"
                )
        return reasons

    def has_all(self, records: list[dict[str, Any]]) -> bool:
        return len(self._matched) == len(records)

    def targets(self) -> dict[str, Any]:
        """The entries of `state=` that restore the callbacks that were paired."""
        return {_KEY.format(number): c.branch() for number, c in self._matched.items()}

    def finish_restoring(self, records: list[dict[str, Any]]) -> None:
        for number, companion in self._matched.items():
            companion.changes.changed.update(records[number]["changed"])
            companion.changes.lost = set(records[number]["lost"])
            if companion.log is not None and records[number]["log"] is not None:
                companion.log.put(records[number]["log"])
