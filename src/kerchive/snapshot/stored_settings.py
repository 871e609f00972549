"""The table of settings of a file: what its records hold, and what its manifest lists beside."""

from collections.abc import Container
from typing import Any

import numpy as np

from kerchive.snapshot import codec, paths, settings
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Code, Instance, Record, Symbol
from kerchive.snapshot.settings import Described, Table
from kerchive.snapshot.values import Fields, Items, Ref, Scalar, Serialized, Value


def of(manifest: Manifest, places: Container[str] | None = None) -> Table:
    """The file's whole table. With `places`, only the records at those paths are read."""
    state, records = manifest.state, manifest.records()
    table = {paths.join(path, "class"): info.cls for path, info in state.layers.items()}
    reader = _Reader(records)
    for record in records:
        if not isinstance(record, Instance) or record.place is None:
            continue
        has_settings = record.place in state.layers or record.place in state.optimizers
        if has_settings and (places is None or record.place in places):
            table |= settings.tabulate(record.place, _members(record), reader.describe)
    return table | manifest.settings


def _members(record: Instance) -> dict[str, Value]:
    """An object's config, and those attributes that are objects. The state has the plain ones."""
    attributes = record.attached.attributes if record.attached else {}
    found: dict[str, Value] = {n: v for n, v in attributes.items() if isinstance(v, Ref)}
    if record.graph is None and isinstance(record.config, Fields):
        found |= record.config.items
    return found


class _Reader:
    """Describes stored values as `state/live_settings.py` does live ones."""

    def __init__(self, records: list[Record]) -> None:
        self._records = records

    def describe(self, value: Value) -> Any:
        if isinstance(value, Serialized):
            return self.describe(value.value)
        if isinstance(value, Items) and value.kind in ("list", "tuple"):
            return [self._number(x) if isinstance(x, Scalar) else x for x in value.items]
        if isinstance(value, Fields):
            return value.items
        if isinstance(value, Scalar):
            return self._number(value)
        return self._object(self._records[value.id]) if isinstance(value, Ref) else None

    def _number(self, value: Scalar) -> Any:
        number = codec.decode_small(value)
        return number.item() if isinstance(number, np.generic) else number

    def _object(self, record: Record) -> Described | None:
        if isinstance(record, Symbol):
            return Described(record.name.rpartition(".")[2])
        if isinstance(record, Code) and record.source is not None:
            return Described(settings.digest(record.source), record.globals | record.closure)
        if isinstance(record, Instance) and isinstance(cls := self._records[record.cls], Symbol):
            return Described(cls.name.rpartition(".")[2], _members(record))
        return None
