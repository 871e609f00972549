"""Show one file under another's generated names, so that `diff` pairs layers as `restore` does."""

import collections
import copy
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from numpy.typing import NDArray

from kerchive.formats.base import ModelFile
from kerchive.legacy.readers import summary as keras_summary
from kerchive.legacy.readers.file import KerasFile
from kerchive.snapshot import paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Instance, Variable, values_of
from kerchive.snapshot.regions import Region
from kerchive.snapshot.summary import LayerSummary
from kerchive.snapshot.values import Array, Fields, descend

# The keys under which a config of Keras's has the names of layers.
_NAMING_KEYS = ("name", "inbound_nodes", "input_layers", "output_layers")
# The classes and names of the inputs and operations that Keras 2 names after something else.
_KERAS2_NAME = re.compile(r"InputLayer (input_\d+|\w+_input)|\w+ tf\..*")


def named_like(file: ModelFile, other: ModelFile) -> ModelFile:
    """`file`, with each layer whose name is generated under that of its counterpart in `other`."""
    moved = _counterparts(_aliases(file), _aliases(other))
    moved |= _constants(file.manifest, other.manifest, moved)
    if all(old == new for old, new in moved.items()):
        return file
    return _Renamed(file, moved, other)


def _aliases(file: ModelFile) -> dict[str, str]:
    """The path of each layer with a generated name, by its parent's path, class and position."""
    links = file.manifest.state.links
    found = {alias: path for alias, path in links.items() if paths.is_unnamed(alias)}
    counts, layers = collections.Counter[tuple[str, str]](), file.layers()
    parents = {layer.path.rpartition("/")[0] for layer in layers}
    for layer in layers:
        # Our own files have links for all the layers that a restore needs to find.
        is_generated = bool(_KERAS2_NAME.fullmatch(f"{layer.cls} {layer.name}")) or (
            not links and paths.is_generated(layer.name, layer.cls, layer.path in parents)
        )
        if layer.path and is_generated:
            kind = parent, _ = layer.path.rpartition("/")[0], layer.cls
            found.setdefault(paths.join(parent, paths.alias(layer.cls, counts[kind])), layer.path)
            counts[kind] += 1
    return found


def _counterparts(ours: dict[str, str], theirs: dict[str, str]) -> dict[str, str]:
    """For the paths that our aliases lead to, those that theirs do."""
    moved: dict[str, str] = {}
    their_paths, taken = set(theirs.values()), set[str]()
    for alias in sorted(ours, key=lambda alias: alias.count("/")):
        if (path := ours[alias]) in moved:
            continue
        new = theirs.get(_translated(alias, moved))
        if new is None or new in taken:
            # It has no counterpart, and its name may be that of another layer's.
            new = _translated(path, moved)
            new += "~1" if new in their_paths else ""
        moved[path] = new
        taken.add(new)
    return moved


def _constants(ours: Manifest, theirs: Manifest, moved: dict[str, str]) -> dict[str, str]:
    """The same for a graph's arrays, whose paths have the generated names of operations."""

    def by_position(manifest: Manifest, moves: dict[str, str]) -> dict[str, str]:
        return {
            f"{_translated(path, moves)}/{position}": item.path
            for path, value in manifest.state.values.items()
            if path.endswith(paths.GRAPH_CONSTANTS) and isinstance(value, Fields)
            for position, item in value.items.items()
            if isinstance(item, Array)
        }

    return _counterparts(by_position(ours, moved), by_position(theirs, {}))


def _translated(path: str, moved: dict[str, str]) -> str:
    """A path with the nearest layer above it moved."""
    above = next((step for step in paths.lineage(path) if step in moved), None)
    return path if above is None else moved[above] + path[len(above) :]


def _top_names(file: KerasFile) -> tuple[str, str]:
    """The names of the model and its optimizer, which a classic file has in its slots' paths."""
    layers, optimizer = file.layers(), file.stored.optimizer
    return layers[0].name if layers else "", str(optimizer.config.get("name")) if optimizer else ""


class _Renamed(ModelFile):
    """A file whose layers, and all that is stored for them, have other paths."""

    def __init__(self, file: ModelFile, moved: dict[str, str], other: ModelFile) -> None:
        self._file, self._moved = file, moved
        self.name, self.size, self.format = file.name, file.size, file.format
        self._names = {old.rpartition("/")[2]: new.rpartition("/")[2] for old, new in moved.items()}
        if isinstance(file, KerasFile) and isinstance(other, KerasFile):
            self._names = dict(zip(_top_names(file), _top_names(other), strict=True)) | self._names
        self._sources = {self._path(path): path for path in file.manifest.tensors}
        self.manifest = self._renamed(copy.deepcopy(file.manifest))

    def _path(self, path: str) -> str:
        """The new path of anything. That of a slot or a constant ends in its layer's path."""
        if isinstance(self._file, KerasFile):
            # A `.keras` file has weights under classes and positions already.
            return path if self._file.stored.tree is not None else self._with_new_names(path)
        if path in self._moved:
            return self._moved[path]
        owner, metrics, metric = path.partition(f"{paths.METRICS}/")
        if metrics:
            # Keras names the metrics of several outputs after the outputs' layers.
            name, slash, rest = metric.partition("/")
            path = owner + metrics + self._with_new_names(name) + slash + rest
        optimizers = self._file.manifest.state.optimizers
        head = next((p for p in paths.lineage(path) if p.rpartition("/")[0] in optimizers), "")
        if path.startswith((paths.CONSTANTS, paths.GRADIENTS)):
            head = path.partition("/")[0]
        if not head or head == path:
            return _translated(path, self._moved)
        parts = head, path[len(head) + 1 :]
        return "/".join(_translated(part, self._moved) for part in parts)

    def _with_new_names(self, path: str) -> str:
        """A classic file's path or a metric's name, which have names between underscores."""
        names = "|".join(map(re.escape, sorted(filter(None, self._names), key=len, reverse=True)))
        pattern = rf"(?<![^/_])({names})(?![^/_]|_\d)"
        return re.sub(pattern, lambda found: self._names[found[0]], path)

    def _renamed(self, manifest: Manifest) -> Manifest:
        state = manifest.state
        for mapping in (manifest.tensors, manifest.settings, state.variables, state.values):
            self._rename_keys(mapping)
        self._rename_keys(state.layers)
        self._rename_keys(state.optimizers)
        state.metrics = list(map(self._path, state.metrics))
        values = list(state.values.values())
        for record in manifest.records():
            values += values_of(record)
            if isinstance(record, Instance) and record.place:
                record.place = self._path(record.place)
            elif isinstance(record, Variable):
                record.path = self._path(record.path)
        for part in descend(*values):
            if isinstance(part, Array):
                part.path = self._path(part.path)
        return manifest

    def _rename_keys(self, mapping: dict[str, Any]) -> None:
        items = {self._path(path): item for path, item in mapping.items()}
        mapping.clear()
        mapping.update(items)

    def layers(self) -> list[LayerSummary]:
        if not isinstance(self._file, KerasFile):
            return super().layers()
        config = self._in_config(self._file.stored.config, is_name=False)
        stored = dataclasses.replace(self._file.stored, config=config)
        return keras_summary.of(stored, list(self.manifest.tensors))

    def _in_config(self, value: Any, *, is_name: bool) -> Any:
        if isinstance(value, dict):
            return {
                key: self._in_config(item, is_name=is_name or key in _NAMING_KEYS)
                for key, item in value.items()
            }
        if isinstance(value, list):
            return [self._in_config(item, is_name=is_name) for item in value]
        return self._names.get(value, value) if is_name and isinstance(value, str) else value

    def pieces(self, path: str) -> Iterator[NDArray[Any]]:
        return self._file.pieces(self._sources[path])

    def read_regions(self, wanted: Sequence[Region]) -> list[NDArray[Any]]:
        return self._file.read_regions([Region(self._sources[path], box) for path, box in wanted])

    @property
    def has_architecture(self) -> bool:
        return self._file.has_architecture

    @property
    def identity(self) -> int:
        return self._file.identity

    def verify(self) -> None:
        self._file.verify()

    def close(self) -> None:
        self._file.close()
