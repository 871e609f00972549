"""Upgrades of an older file's state."""

import collections
from collections.abc import Iterator

from kerchive.snapshot import paths
from kerchive.snapshot.manifest import Manifest
from kerchive.snapshot.records import Code, Instance, Node, Record, Variable, reachable
from kerchive.snapshot.values import Array, Fields, Items, Scalar, Value


def add_graph_constants(manifest: Manifest) -> None:
    """Add to the state the constants that the first release kept only in its graphs."""
    records = manifest.records()
    for record in records:
        if not isinstance(record, Instance) or not record.graph or record.place is None:
            continue
        path = paths.join(record.place, paths.GRAPH_CONSTANTS)
        if path in manifest.state.values:
            continue
        counts, found = collections.Counter[str](), {}
        for node in map(records.__getitem__, record.graph.nodes):
            if isinstance(node, Node):
                for constant in _constants_in(Items("list", [node.args, node.kwargs])):
                    kind = _class_called(node, records)
                    found[f"{kind}.{counts[kind]}"] = constant
                    counts[kind] += 1
        if found:
            manifest.state.values[path] = Fields(found)


def _constants_in(value: Value) -> Iterator[Value]:
    if isinstance(value, Fields | Items):
        for item in value.items.values() if isinstance(value, Fields) else value.items:
            yield from _constants_in(item)
    elif isinstance(value, Array | float) or (
        isinstance(value, Scalar) and value.dtype.startswith("float")
    ):
        yield value


def _class_called(node: Node, records: list[Record]) -> str:
    operation = records[node.operation]
    if isinstance(operation, Instance):
        return str(getattr(records[operation.cls], "name", "")).rpartition(".")[2]
    return ""


def mark_unknown_splits(manifest: Manifest) -> None:
    """The first release recorded that variables were spread over devices, but not their splits."""
    if manifest.sharding and not manifest.splits:
        manifest.splits = None


def mark_gaps(manifest: Manifest) -> None:
    """Name the kinds of state that older releases did not look for."""
    manifest.state.gaps = ["helpers", "container_attributes"]


def mark_library_caches(manifest: Manifest) -> None:
    """The first release stored the lookup tables that a layer's own save hooks make again."""
    state = manifest.state
    hooks = (path for path in state.values if path.endswith(("@assets", "@own_variables")))
    owners = {path.rpartition("/")[0] for path in hooks}
    for path in state.values:
        if path.endswith("@table") and not owners.isdisjoint(("", *paths.lineage(path))):
            state.spare.append(path)


def mark_state_under_functions(manifest: Manifest) -> None:
    """Older releases stored all the state in a function's globals, and not only what it names."""
    state, records = manifest.state, manifest.records()
    code = [index for index, record in enumerate(records) if isinstance(record, Code)]
    places = {
        record.path if isinstance(record, Variable) else getattr(record, "place", None)
        for record in reachable(records, code).values()
    }
    places |= {
        paths.join(p, "function") for p, info in state.layers.items() if info.cls == "Lambda"
    }
    if places:
        leaves = (*state.variables, *state.values)
        state.spare += (path for path in leaves if not places.isdisjoint(paths.lineage(path)))
