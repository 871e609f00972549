"""An architecture as layers with their settings in words, for showing and comparing."""

import collections
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from kerchive.snapshot import paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Code, Import, Instance, Made, Node, Part, Record, Symbol
from kerchive.snapshot.settings import differences, shortened
from kerchive.snapshot.values import (
    Compound,
    Fields,
    Items,
    Pairs,
    Ref,
    Scalar,
    Serialized,
    Text,
    Value,
    Wire,
)

_DEEPEST = 12
_SHOWN_ELSEWHERE = ("name", "trainable", "layers")
COMPILE_SETTINGS = ("optimizer", "loss", "loss_weights", "metrics", "weighted_metrics")


@dataclass(frozen=True)
class LayerSummary:
    """One layer of a stored model, or, with an empty path, the model itself."""

    path: str
    name: str
    cls: str
    trainable: bool = True
    settings: dict[str, str] = field(default_factory=dict, repr=False)
    # The paths of the tensors that it holds itself.
    tensors: list[str] = field(default_factory=list)


def listed(items: Iterable[str]) -> str:
    """Items in brackets, shortened."""
    return shortened(f"({', '.join(items)})")


class _Formatter:
    """Spells values and records as short texts."""

    def __init__(self, records: list[Record], layers: Mapping[str, object]) -> None:
        self._records, self._layers = records, layers
        self._spelled: dict[int, str] = {}
        self._calls = collections.Counter[int]()

    def value(self, value: Value, depth: int = 0) -> str:
        if depth > _DEEPEST:
            return "..."
        if isinstance(value, Ref | Wire):
            found = self.record(value.id if isinstance(value, Ref) else value.node, depth)
            return f"{found}[{value.index}]" if isinstance(value, Wire) and value.index else found
        if isinstance(value, Serialized):
            return self.value(value.value, depth)
        if isinstance(value, Items):
            return listed(self.value(item, depth + 1) for item in value.items)
        if isinstance(value, Compound):
            return value.kind + listed(self.value(part, depth + 1) for part in value.parts)
        if isinstance(value, Fields):
            return listed(f"{k}={self.value(v, depth + 1)}" for k, v in value.items.items())
        if isinstance(value, Pairs):
            return listed("=".join(self.value(v, depth + 1) for v in pair) for pair in value.items)
        if isinstance(value, Text | Scalar):
            return value.text if isinstance(value, Text) else f"{value.dtype} 0x{value.hex}"
        return shortened(str(getattr(value, "path", value)))

    def record(self, index: int, depth: int = 0) -> str:
        if index not in self._spelled:
            self._spelled[index] = "..."
            self._spelled[index] = shortened(self._spell(self._records[index], depth + 1))
        return self._spelled[index]

    def is_layer(self, index: int) -> bool:
        return getattr(self._records[index], "place", None) in self._layers

    def arguments(self, node: Node, depth: int = 0) -> str:
        return "".join(self.value(v, depth) for v in (node.args, node.kwargs) if v is not None)

    def _spell(self, record: Record, depth: int) -> str:
        if isinstance(record, Node):
            called = self.record(record.operation, depth)
            if not self.is_layer(record.operation):
                return called + self.arguments(record, depth)
            self._calls[record.operation] += 1
            count = self._calls[record.operation]
            return called if count == 1 else f"{called}(call {count})"
        if isinstance(record, Instance) and record.place in self._layers:
            return record.place or "the model"
        if isinstance(record, Instance):
            settings = self.settings(record, depth).items()
            return self.record(record.cls, depth) + listed(f"{k}={v}" for k, v in settings)
        if isinstance(record, Code):
            used = Fields(record.globals | record.closure), record.defaults, record.keyword_defaults
            values = (self.value(value, depth) for value in used if value and value != Fields({}))
            return " ".join([record.source or record.bytecode or "", *values])
        if isinstance(record, Made):
            return record.maker + listed(self.value(value, depth) for value in record.args)
        if isinstance(record, Part):
            return "/".join([self.record(record.owner, depth), *record.steps])
        if isinstance(record, Symbol | Import):
            return record.name if isinstance(record, Symbol) else record.module
        return record.path

    def settings(self, record: Instance, depth: int = 0) -> dict[str, str]:
        found = dict(record.config.items) if isinstance(record.config, Fields) else {}
        if record.attached is not None:
            found |= record.attached.attributes
            if isinstance(compiled := record.attached.compile, Fields):
                found |= {k: v for k in COMPILE_SETTINGS if (v := compiled.items.get(k))}
        if record.graph is not None:
            found |= {"input layers": record.graph.inputs, "outputs": record.graph.outputs}
        return {k: self.value(v, depth) for k, v in found.items() if k not in _SHOWN_ELSEWHERE}


def of(manifest: Manifest) -> list[LayerSummary]:
    """The model and the layers that a manifest describes."""
    infos = {
        path: info
        for path, info in manifest.state.layers.items()
        if not path.startswith((paths.STATE, paths.CAPTURED))
    }
    layers = {path: LayerSummary(path, i.name, i.cls, i.trainable) for path, i in infos.items()}
    records = manifest.records()
    formatter = _Formatter(records, manifest.state.layers)
    instances = [record for record in records if isinstance(record, Instance)]
    # In the graph's order, so that a long chain of operations is not spelled by recursion.
    for index in (n for record in instances if record.graph for n in record.graph.nodes):
        formatter.record(index)
        node = records[index]
        if isinstance(node, Node) and node.args is not None:
            place = getattr(records[node.operation], "place", None)
            if place in layers:
                settings = layers[place].settings
                settings["inputs"] = shortened(
                    settings.get("inputs", "") + formatter.arguments(node)
                )
    for record in instances:
        if record.place is not None and record.place in layers:
            layers[record.place].settings.update(formatter.settings(record))
    for path, info in infos.items():
        if info.lora:
            layers[path].settings["lora"] = str(info.lora)
    others = {*manifest.state.optimizers, *manifest.state.metrics}
    for path in manifest.state.variables:
        lineage = list(paths.lineage(path))
        if others.isdisjoint(lineage) and not path.startswith("@"):
            owner = next((step for step in lineage if step in layers), "")
            if owner in layers:
                layers[owner].tensors.append(path)
    return list(layers.values())


def changes(before: list[LayerSummary], after: list[LayerSummary]) -> list[str]:
    """The differences between two models' layers, each in words."""
    old, new = ({layer.path: layer for layer in layers} for layers in (before, after))
    found = [f"{p or 'the model'}: {old[p].cls} removed" for p in old if p not in new]
    found += [f"{p or 'the model'}: {new[p].cls} added" for p in new if p not in old]
    for path, (was, now) in ((path, (old[path], new[path])) for path in old if path in new):
        first, second = ({"class": x.cls, "trainable": str(x.trainable)} for x in (was, now))
        if was.cls == now.cls:
            unset = dict.fromkeys(was.settings | now.settings, "unset")
            first, second = first | unset | was.settings, second | unset | now.settings
        for key, texts in differences(first, second).items():
            found.append(f"{path or 'the model'}: {key} was {texts[0]}, is {texts[1]}")
    return found
